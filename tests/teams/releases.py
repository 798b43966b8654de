"""Agents and flows that both today's code and release 0.2.0 serve. A test chooses which release serves which."""

from handfast import AgentError, Context, Escalate, Escalated, Event, Fallback, Flow, Retry, agent, join
from handfast.contracts.errors import CallFailed

from teams import note, released
from teams.waiting import until


class Job(Event, name="release.job"):
    how: str


class Worked(Event, name="release.worked"):
    text: str


class ForFlow(Event, name="release.for_flow"):
    how: str


class ForCaller(Event, name="release.for_caller"):
    how: str


class ForFallback(Event, name="release.for_fallback"):
    how: str


class ForApproval(Event, name="release.for_approval"):
    how: str


class Done(Event, name="release.done"):
    text: str


class Gathered(Event, name="release.gathered"):
    text: str


class Broken(AgentError, code="BROKEN"): ...


class Busy(AgentError, code="BUSY"): ...


class Unsure(AgentError, code="UNSURE"): ...


class Away(AgentError, code="AWAY"): ...


@agent(owner="b", subscribe=False, errors={Broken: [], Busy: Retry(attempts=2, delay=0.05), Unsure: Escalate("people")})
async def worker(job: Job, ctx: Context) -> Worked:
    note("began", ctx, how=job.how)
    if job.how == "fail" or (job.how == "mend" and not released(ctx.run_id)):
        raise Broken
    if job.how == "retry" and ctx.attempt == 1:
        raise Busy
    if job.how == "ask":
        raise Unsure
    if job.how == "hang":
        await until(lambda: released(ctx.run_id))
    note("worked", ctx, how=job.how)
    return Worked(text=job.how)


@agent(owner="a", subscribe=False, errors={Away: Fallback("worker")})
async def deputy(job: Job) -> Worked:
    raise Away


async def _answer_of(name, how, ctx):
    try:
        return Done(text=(await ctx.call(name, Job(how=how), returns=Worked)).text)
    except CallFailed as error:
        return Done(text=error.with_code)


@agent(owner="a")
async def caller(asked: ForCaller, ctx: Context) -> Done:
    return await _answer_of("worker", asked.how, ctx)


def _calling(name, given, callee):
    made = Flow(name, owner="a", input=given, output=Done)
    made.chain(made.agent("work", callee, {"how": "{{input.how}}"}), made.output("end", "{{work.output}}"))
    made.edge("work", made.output("bad", {"text": "{{work.error.code}}"}), error="*")
    return made


route = _calling("route", ForFlow, "worker")
detour = _calling("detour", ForFallback, "deputy")

checked = Flow("checked", owner="a", input=ForApproval, output=Done)
checked.chain(
    checked.agent("before", "worker", {"how": "{{input.how}}"}),
    checked.approval("ask", "people"),
    checked.agent("after", "worker", {"how": "after"}),
    checked.output("end", {"text": "{{ask.output.approved}} {{after.output.text}}"}),
)


@join(owner="c", deadline=600)
def gather(asked: ForApproval, done: Done) -> Gathered:
    return Gathered(text=done.text)


class ForTraffic(Event, name="release.for_traffic"):
    items: list[str]


@join(owner="c", deadline=600)
def tally(asked: ForTraffic, done: Done, ctx: Context) -> Gathered:
    note("tallied", ctx)
    return Gathered(text=done.text)


traffic = Flow("traffic", owner="a", input=ForTraffic, output=Done)
traffic.chain(
    traffic.agent("first", "worker", {"how": "first"}),
    traffic.loop(
        "each", "{{input.items}}", {"type": "agent", "params": {"agent": "worker", "input": {"how": "{{item}}"}}}
    ),
    traffic.wait("pause", duration=0.3),
    traffic.agent("last", "worker", {"how": "last"}),
    traffic.output("end", "{{last.output}}"),
)


class Entry(Event, name="release.entry"):
    account: str
    number: int


@agent(owner="b", errors={Broken: [], Busy: Retry(attempts=2, delay=0.05), Unsure: Escalate("people")})
async def post(entry: Entry, ctx: Context) -> None:
    if entry.number % 5 == 0 and ctx.attempt == 1:
        raise Busy
    note("posted", ctx, account=entry.account, number=entry.number)


class Order(Event, name="release.order"):
    how: str


class Paid(Order, name="release.paid"): ...


class ForTrip(Order, name="release.for_trip"): ...


@join(owner="c", deadline=600)
def receipt(order: Order, paid: Paid) -> Gathered:
    return Gathered(text=paid.how)


@agent(owner="c")
async def notify(case: Escalated, ctx: Context) -> None:
    note("told", ctx, id=case.id)
