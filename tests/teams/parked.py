"""A mesh whose runs stop in every kind of wait. Stores in tests/stores were written with it, so its contracts stay."""

from handfast import AgentError, Context, Escalate, Event, Flow, Retry, agent, join

from teams import released


class Ask(Event, name="parked.ask"):
    how: str
    padding: str = ""


class Checked(Event, name="parked.checked"):
    size: int


class Joined(Event, name="parked.joined"):
    size: int


class Done(Event, name="parked.done"):
    size: int


class Unsure(AgentError, code="UNSURE"): ...


class Busy(AgentError, code="BUSY"): ...


class Broken(AgentError, code="BROKEN"): ...


@agent(owner="a", errors={Unsure: Escalate("people"), Busy: Retry(attempts=1000, delay=1, backoff=1), Broken: []})
async def check(ask: Ask, ctx: Context) -> Checked:
    size = await ctx.once("size", lambda: -1 if released() else len(ask.padding))
    if not released() and (error := {"person": Unsure, "retry": Busy, "failed": Broken}.get(ask.how)):
        raise error
    return Checked(size=size)


@join(owner="b", deadline=10 * 365 * 86_400)
def joined(ask: Ask, checked: Checked) -> Joined:
    return Joined(size=checked.size)


last = Flow("last", owner="b", input=Joined, output=Done)
start = last.transform("start", {"size": "{{input.size}}"})
last.edge(start, last.approval("ask", "people"), condition="input.size == 7")
last.edge(start, last.output("plain", "{{start.output}}"), default=True)
last.edge("ask", last.output("approved", "{{start.output}}"))

SIZES = {"finished": 1, "person": 200_000, "retry": 3, "failed": 4, "flow": 7}


async def park(mesh, until):
    for how, size in SIZES.items():
        await mesh.publish(Ask(how=how, padding="x" * size), run_id=how)

    async def all_in_place():
        runs = {run.run_id: run.status for run in await mesh.runs()}
        retrying = (await mesh.run("retry").show(data=False)).steps[0].history
        return (runs["finished"], runs["failed"], len(await mesh.inbox()), bool(retrying)) == (
            "completed",
            "failed",
            2,
            True,
        )

    await until(all_in_place)


async def finish(mesh):
    """Once `released`. Each run's result shows that what `ctx.once` had stored was kept."""
    for case in await mesh.inbox():
        await mesh.decide(case.id, **{"retry": True} if case.agent == "check" else {"result": {"approved": True}})
    assert {step.agent for step in await mesh.redrive(code="BROKEN")} == {"check", "joined"}
    return {how: (await mesh.run(how).result(Done, timeout=60)).size for how in SIZES}
