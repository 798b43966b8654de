"""No call outlives the step that made it, and none that succeeded is made again."""

import asyncio
import functools

import pytest

from handfast import AgentError, Context, Escalate, Fallback, Flow, Retry, agent
from handfast.bus.log import Log
from handfast.bus.stream import Stream
from handfast.contracts.errors import CallFailed, WorkerCrashed
from handfast.engine import invoke, stops, worker

from support import settled, until
from support.events import Answer, Ask, Left, Middle, Right


class Declined(AgentError, code="DECLINED"): ...


@pytest.fixture
def bank():
    @agent(owner="b", subscribe=False)
    async def bank(left: Left) -> Right:
        bank.began.append(left.text)
        try:
            await bank.gate.wait()
        except asyncio.CancelledError:
            bank.stopped.append(left.text)
            raise
        return Right(text=left.text)

    bank.began, bank.stopped, bank.gate = [], [], asyncio.Event()
    return bank


async def decline_once_begun(bank, count):
    await until(lambda: len(bank.began) == count)
    raise Declined


async def test_the_calls_below_a_failed_step_are_stopped(stack, mesh, bank):
    @agent(owner="b", subscribe=False)
    async def broker(middle: Middle, ctx: Context) -> Right:
        return await ctx.call(bank, Left(text=middle.text))

    @agent(owner="a", errors=[Declined])
    async def fan(ask: Ask, ctx: Context) -> None:
        await asyncio.gather(*(ctx.call(broker, Middle(text=text)) for text in "abcd"), decline_once_begun(bank, 4))

    await stack.serve(bank, broker, fan)
    assert (await settled(await mesh.publish(Ask()))).codes == ["DECLINED"]
    await until(lambda: sorted(bank.stopped) == list("abcd"))


@pytest.mark.parametrize("rung", [Retry(2, delay=0), Escalate("people")], ids=["retry", "escalate"])
async def test_a_call_that_an_earlier_attempt_left_open_is_stopped(stack, mesh, bank, rung):
    @agent(owner="a", errors={Declined: rung})
    async def buy(ask: Ask, ctx: Context) -> Answer:
        if ctx.attempt == 1:
            await asyncio.gather(ctx.call(bank, Left(text="pay")), decline_once_begun(bank, 1))
        return Answer(text="declined")

    await stack.serve(bank, buy)
    run = await mesh.publish(Ask())
    if isinstance(rung, Escalate):
        [case] = await until(mesh.inbox)
        await mesh.decide(case.id, reject="do not pay")
    await settled(run)
    await until(lambda: bank.stopped == ["pay"])


async def test_open_calls_are_stopped_though_the_replica_fails_just_after_the_outcome(stack, mesh, bank, monkeypatch):
    stop_open_calls, tries = worker.stop_open_calls, []

    @functools.wraps(stop_open_calls)
    async def failing_once(*arguments):
        tries.append(arguments)
        if len(tries) == 1:
            raise asyncio.CancelledError
        await stop_open_calls(*arguments)

    @agent(owner="a", errors=[Declined])
    async def buy(ask: Ask, ctx: Context) -> None:
        await asyncio.gather(ctx.call(bank, Left(text="pay")), decline_once_begun(bank, 1))

    monkeypatch.setattr(worker, "stop_open_calls", failing_once)
    await stack.serve(bank, buy)
    await mesh.publish(Ask())
    await until(lambda: bank.stopped == ["pay"])
    assert len(tries) >= 2


async def test_a_task_that_outlives_its_handler_makes_no_call(stack, mesh, bank):
    tasks, ended = [], asyncio.Event()

    @agent(owner="a")
    async def buy(ask: Ask, ctx: Context) -> None:
        async def later():
            await ended.wait()
            await ctx.call(bank, Left(text="pay"))

        tasks.append(asyncio.create_task(later()))

    await stack.serve(bank, buy)
    await settled(await mesh.publish(Ask()))
    ended.set()
    await until(tasks[0].done)
    assert tasks[0].cancelled()
    assert await stack.facts(kind="call~bank") == []


async def test_a_late_success_is_taken_by_the_next_attempt(stack, mesh, bank):
    @agent(owner="a", errors={CallFailed: Retry(2, delay=0)})
    async def buy(ask: Ask, ctx: Context) -> Answer:
        return Answer(text=f"{(await ctx.call(bank, Left(text='paid'), within=2)).text} at attempt {ctx.attempt}")

    await stack.register(bank)
    async with stack.service(buy):
        run = await mesh.publish(Ask())
        [request] = await until(lambda: stack.facts(kind="call~bank"))
    await until(lambda: mesh.bus.log.now() > request.at + 2.1)
    bank.gate.set()
    await stack.serve(bank)
    await until(lambda: stack.facts(kind="reply~buy"))
    await stack.serve(buy)
    assert (await run.result(Answer, timeout=30)).text == "paid at attempt 2"
    assert bank.began == ["paid"]


@pytest.mark.parametrize("answerer", ["fallback", "person"])
async def test_an_answer_that_a_stop_overtook_is_taken_when_the_call_is_made_again(stack, mesh, bank, answerer):
    rung, tries, may_fail = Fallback("bank") if answerer == "fallback" else Escalate("people"), [], asyncio.Event()

    @agent(owner="b", subscribe=False, errors={Declined: rung})
    async def card(left: Left) -> Right:
        tries.append(left)
        raise Declined

    @agent(owner="c", subscribe=False, errors=[Declined])
    async def check(middle: Middle) -> Right:
        if not may_fail.is_set():
            await may_fail.wait()
            raise Declined
        return Right()

    made = Flow("buy", owner="a", input=Ask, output=Answer)
    start, end = made.transform("start", {}), made.output("end", {"text": "{{pay.output.text}}"})
    made.chain(start, made.agent("pay", card, {"text": "paid"}), end)
    made.chain(start, made.agent("check", check, {}), end)
    await stack.register(card)
    await stack.serve(bank, check, made)
    async with stack.service(card):
        run = await mesh.publish(Ask())
        found = await until(mesh.inbox if answerer == "person" else lambda: bank.began)
    if answerer == "person":
        await mesh.decide(found[0].id, result=Right(text="paid"))
    else:
        bank.gate.set()
        await until(lambda: stack.facts(kind="reply", agent="bank"))
    may_fail.set()
    assert (await settled(run)).status == "failed"
    await stack.serve(card)
    await mesh.redrive(run.id)
    assert (await run.result(Answer, timeout=30)).text == "paid"
    assert (len(tries), len(bank.began)) == (1, answerer == "fallback")


async def test_a_flows_other_branches_stop_before_its_ladder_goes_on(stack, mesh, bank):
    @agent(owner="c", subscribe=False, errors=[Declined])
    async def check(middle: Middle) -> Right:
        if not bank.gate.is_set():
            await decline_once_begun(bank, 1)
        return Right()

    made = Flow("buy", owner="a", input=Ask, output=Answer, errors={"DECLINED": [{"escalate": "people"}]})
    start, end = made.transform("start", {}), made.output("end", {"text": "{{pay.output.text}}"})
    made.chain(start, made.agent("pay", bank, {"text": "paid"}), end)
    made.chain(start, made.agent("check", check, {}), end)
    await stack.serve(bank, check, made)
    run = await mesh.publish(Ask())
    [case] = await until(mesh.inbox)
    await until(lambda: bank.stopped == ["paid"])
    bank.gate.set()
    await mesh.decide(case.id, retry=True)
    assert (await run.result(Answer, timeout=30)).text == "paid"


def paying_by(kind, bank):
    """Return a fallback that calls the bank or asks a person."""
    if kind == "agent":

        @agent(owner="a", subscribe=False)
        async def spare(middle: Middle, ctx: Context) -> Right:
            return await ctx.call(bank, Left(text="pay"))

        return spare
    spare = Flow("spare", owner="a", input=Middle, output=Right)
    node = spare.agent("pay", bank, {"text": "pay"}) if kind == "flow" else spare.approval("pay", "people")
    spare.chain(node, spare.output("end", {"text": "spare"}))
    return spare


@pytest.mark.parametrize("kind", ["agent", "flow", "approval"])
async def test_the_calls_of_a_fallback_that_ran_out_of_time_are_stopped_before_the_next_rung(stack, mesh, bank, kind):
    @agent(owner="a", errors={Declined: [Fallback("spare", within=1.5), Fallback("last")]})
    async def buy(middle: Middle) -> Right:
        raise Declined

    @agent(owner="a", subscribe=False)
    async def last(middle: Middle) -> Right:
        return Right(text="last")

    await stack.register(bank)
    await stack.serve(buy, last, paying_by(kind, bank))
    run = await mesh.call("buy", Middle())
    assert (await run.result(Right, timeout=30)).text == "last"
    tree = await run.tree()
    [next_rung] = [step for step in tree.calls.values() if step.agent == "last"]
    others = [step for step in tree.calls.values() if step is not next_rung]
    assert [step.stopped and step.end.seq < next_rung.call_fact.seq for step in others] == [True, True]
    await stack.serve(bank)
    await stack.caught_up("bank")
    assert (bank.began, await mesh.inbox()) == ([], [])


async def test_a_call_that_is_stored_just_after_its_step_was_stopped_is_stopped_too(stack, mesh, bank, monkeypatch):
    append, held = Log.append, []

    async def delay_the_request(self, fact, after=0):
        if fact.address.kind != "call~bank":
            return await append(self, fact, after)
        held.append(fact)
        try:
            await asyncio.Event().wait()
        finally:
            await until(lambda: stack.facts(kind="out", agent="buy"))
            await append(self, fact, after)

    @agent(owner="a", errors={Declined: Fallback("spare", within=1)})
    async def buy(middle: Middle) -> Right:
        raise Declined

    monkeypatch.setattr(Log, "append", delay_the_request)
    monkeypatch.setattr(invoke, "_TIME_TO_CLEAN_UP", 30)
    await stack.register(bank)
    await stack.serve(buy, paying_by("agent", bank))
    await mesh.publish(Middle())
    await until(lambda: stack.facts(kind="stop", agent="bank"))
    assert len(held) == 1


async def test_many_fallbacks_that_run_out_of_time_share_their_reads_of_the_run(stack, mesh, monkeypatch):
    listed, listing = [], Stream.list

    async def counting_list(self, pattern):
        listed.append(len((found := await listing(self, pattern)).subjects))
        return found

    @agent(owner="a", emits=[Middle])
    async def split(ask: Ask, ctx: Context) -> None:
        for _ in range(200):
            ctx.emit(Middle())

    @agent(owner="a", errors={Declined: Fallback("spare", within=0.5)})
    async def buy(middle: Middle) -> None:
        raise Declined

    @agent(owner="a", subscribe=False)
    async def spare(middle: Middle) -> None: ...

    async def all_have_failed():
        return (await mesh.bus.log.stream.count(f"{mesh.bus.log.prefix}.*.out.buy.>")).subjects == 200

    await stack.register(spare)
    await stack.serve(split, buy)
    monkeypatch.setattr(Stream, "list", counting_list)
    await mesh.publish(Ask())
    await until(all_have_failed)
    assert len([size for size in listed if size > 200]) < 50


def relaying(name, *callees, takes=Middle, **options):
    """Return a flow that calls agents one after the other."""
    made = Flow(name, owner="a", input=takes, output=Right, **options)
    nodes = [made.agent(f"to_{callee}", callee, {"text": "pay"}) for callee in callees]
    made.chain(*nodes, made.output("end", {"text": name}))
    return made


async def test_a_call_that_a_nested_flow_makes_while_it_is_being_stopped_is_stopped(stack, mesh, bank, monkeypatch):
    go, stop_step = asyncio.Event(), stops.stop_step

    @agent(owner="b", subscribe=False)
    async def nap(left: Left) -> None:
        await go.wait()

    @agent(owner="a")
    async def buy(ask: Ask, ctx: Context) -> Answer:
        with pytest.raises(CallFailed):
            await ctx.call("outer", Middle(), within=1.5)
        return Answer(text="gave up")

    async def let_the_inner_flow_move_first(bus, step, order):
        if step.agent != "outer":
            go.set()
            await until(lambda: stack.facts(kind="call~bank"))
        return await stop_step(bus, step, order)

    monkeypatch.setattr(stops, "stop_step", let_the_inner_flow_move_first)
    await stack.register(bank)
    await stack.serve(nap, relaying("inner", "nap", "bank"), relaying("outer", "inner"), buy)
    await (await mesh.publish(Ask())).result(Answer, timeout=30)
    assert len(await stack.facts(kind="stop", agent="bank")) == 1


async def test_a_flow_finishes_stopping_its_calls_after_it_failed_half_way(stack, mesh, bank, monkeypatch):
    stop_descendants, tries = stops._stop_descendants, []

    async def failing_once(*arguments):
        tries.append(arguments)
        if len(tries) == 1:
            raise RuntimeError("the replica dies here")
        await stop_descendants(*arguments)

    monkeypatch.setattr(stops, "_stop_descendants", failing_once)
    await stack.register(bank)
    await stack.serve(relaying("inner", "bank"), relaying("outer", "inner", takes=Ask, timeout=1), ack_wait=1)
    assert (await settled(await mesh.publish(Ask()))).codes == ["TIMEOUT"]
    assert len(await stack.facts(kind="stop", agent="bank")) == 1


@pytest.mark.parametrize("rung", [Fallback("spare"), Escalate("people")], ids=["fallback", "escalate"])
async def test_an_open_call_is_stopped_before_somebody_else_is_asked_to_do_the_work(stack, mesh, bank, rung):
    @agent(owner="a", errors={Declined: rung})
    async def buy(ask: Ask, ctx: Context) -> Answer:
        await asyncio.gather(ctx.call(bank, Left(text="pay")), decline_once_begun(bank, 1))

    @agent(owner="a", subscribe=False)
    async def spare(ask: Ask) -> Answer: ...

    await stack.register(spare)
    await stack.serve(bank, buy)
    await mesh.publish(Ask())
    where = {"agent": "spare"} if isinstance(rung, Fallback) else {"label": "handfast.escalated"}
    [asked] = await until(lambda: stack.facts(**where))
    [stop] = await stack.facts(kind="stop", agent="bank")
    assert stop.seq < asked.seq


async def test_a_call_that_was_stopped_for_a_crash_is_made_afresh_when_a_person_retries(stack, mesh, bank, monkeypatch):
    @agent(owner="a", errors={WorkerCrashed: Escalate("people")})
    async def buy(ask: Ask, ctx: Context) -> Right:
        return await ctx.call(bank, Left(text="pay"))

    async def without_a_word(*_):
        """A replica that dies does not hand its attempt back."""

    monkeypatch.setattr("handfast.engine.attempts.Attempts._let_go", without_a_word)
    await stack.serve(bank)
    async with stack.service(buy):
        run = await mesh.publish(Ask())
        await until(lambda: bank.began)
    await stack.serve(buy)
    [case] = await until(mesh.inbox)
    await until(lambda: bank.stopped)
    bank.gate.set()
    await mesh.decide(case.id, retry=True)
    assert (await run.result(Right, timeout=30)).text == "pay"
