"""When a run is cancelled, each step that succeeded is undone once, newest first."""

import asyncio
import threading
from decimal import Decimal
from uuid import UUID, uuid4

import pytest
from aiohttp import web
from pydantic import Field

from handfast import (
    AgentError,
    Context,
    Escalate,
    Escalated,
    Event,
    Fallback,
    Flow,
    Retry,
    RunFailed,
    Undo,
    agent,
    join,
)
from handfast.contracts.errors import HttpUnavailable
from handfast.contracts.exceptions import DeclarationError, InvalidEvent, Refusal
from handfast.core.undo import Plan, is_at_rest
from handfast.engine import attempts, cancellation
from handfast.engine import undos as undos_module
from handfast.flows.format.source import FlowInvalid
from handfast.ops.prune import Pruner
from handfast.ops.replay import Replay

from support import on_loopback, settled, step_when, until
from support.events import Answer, Ask, Left, Middle, Right


class Declined(AgentError, code="DECLINED"):
    score: int = 0


class Busy(AgentError, code="BUSY"): ...


class Held(Event, name="test.held"):
    amount: Decimal


class Saga:
    """Three agents in a row, of which the first two have an undo and the last waits for a person."""

    def __init__(self, policy=None):
        self.log, self.keys, self.failures, self.gate = [], [], 0, asyncio.Event()
        self.gate.set()

        async def release(ask: Ask, held: Held, ctx: Context) -> None:
            self.keys.append(ctx.idempotency_key)
            self.log.append(f"release {ask.text} {held.amount}")

        def unbook(held: Held, ctx: Context) -> None:
            self.keys.append(ctx.idempotency_key)
            if self.failures:
                self.failures -= 1
                raise Declined
            self.log.append("unbook")

        @agent(owner="a", undo=release)
        async def reserve(ask: Ask, ctx: Context) -> Held:
            self.keys.append(ctx.idempotency_key)
            self.log.append("reserve")
            return Held(amount=Decimal("0.10"))

        @agent(owner="b", undo=unbook, errors={Declined: Retry(2, delay=0)})
        async def book(held: Held) -> Middle:
            self.log.append("booking")
            await self.gate.wait()
            self.log.append("book")
            return Middle()

        @agent(owner="c", errors={Declined: policy or Escalate("people")})
        async def pay(middle: Middle) -> Answer:
            raise Declined("no funds", score=7)

        self.reserve, self.book, self.pay = self.agents = reserve, book, pay


WHOLE = ["reserve", "booking", "book", "unbook", "release x 0.10"]


async def at_rest(run):
    async def is_over():
        tree = await run.tree()
        return tree.cancellation and is_at_rest(tree)

    await until(is_over)
    return await run.show()


def undos(view):
    return [(step.agent, step.status) for step in view.steps if step.undoes]


async def test_a_cancellation_undoes_each_step_once_newest_first_under_keys_of_their_own(stack, mesh):
    saga = Saga()
    for one in (*saga.agents, *saga.agents):
        await stack.serve(one)
    run = await mesh.publish(Ask(text="x"))
    await until(mesh.inbox)
    await asyncio.gather(mesh.cancel(run.id), mesh.cancel(run.id))
    view = await at_rest(run)
    await mesh.cancel(run.id)
    await stack.caught_up("reserve", "book")
    assert saga.log == WHOLE
    assert len(set(saga.keys)) == 3
    assert (view.status, view.waiting_on) == ("cancelled", [])
    assert undos(view) == [("book", "completed"), ("reserve", "completed")]
    rows = [row for row in await run.audit(verify=True) if row.kind == "undo"]
    assert [(row.agent, row.status, row.verified) for row in rows] == [
        (a, "completed", True) for a in ("book", "reserve")
    ]
    replay = Replay(mesh.bus, mesh.registry, saga.reserve)
    assert [step.kind for step in replay.steps_in(await run.tree())] == ["step"]
    assert [row.undoes for row in rows] == [step.id for step in view.steps[1::-1]]


async def test_the_rung_cancels_the_run_and_says_why(stack, mesh):
    saga = Saga([Retry(2, delay=0), Undo(when="score > 9"), Undo(when="score > 5"), Escalate("people")])
    await stack.serve(*saga.agents)
    run = await mesh.publish(Ask(text="x"))
    with pytest.raises(RunFailed, match="pay cancelled it: DECLINED: no funds") as raised:
        await run.result(Answer, timeout=20)
    assert raised.value.code == "CANCELLED"
    view = await at_rest(run)
    assert saga.log == WHOLE
    assert [moment.what for moment in view.steps[2].history] == ["retry", "undo", "stopped"]


async def test_a_run_that_is_over_is_not_undone(stack, mesh):
    saga = Saga()
    await stack.serve(saga.reserve)
    await settled(run := await mesh.publish(Ask()))
    with pytest.raises(Refusal, match="already over"):
        await mesh.cancel(run.id)


async def test_undos_need_neither_the_canceller_nor_their_agents_to_be_alive_at_the_time(stack, mesh, monkeypatch):
    monkeypatch.setattr(cancellation, "_PASSES", 0)
    saga = Saga()
    async with stack.service(*saga.agents):
        run = await mesh.publish(Ask(text="x"))
        await until(mesh.inbox)
    await mesh.cancel(run.id)
    await stack.serve(saga.reserve)
    view = await run.show()
    assert view.waiting_on == ["book"]
    assert [(step.wait, step.waits_for) for step in view.steps if step.undoes] == [(None, []), ("undos", ["book"])]
    assert not is_at_rest(await run.tree())
    await stack.serve(saga.book)
    await at_rest(run)
    assert saga.log == WHOLE


@pytest.mark.parametrize("answer", [{"retry": True}, {"result": None}, {"reject": "it is lost"}], ids=str)
async def test_an_undo_is_retried_and_then_a_person_is_asked_and_told(stack, mesh, answer):
    saga, told = Saga(Undo()), []
    saga.failures = 2

    @agent(owner="ops")
    async def notify(case: Escalated) -> None:
        told.append(case.id)

    await stack.serve(*saga.agents, notify)
    run = await mesh.publish(Ask(text="x"))
    [case] = await until(mesh.inbox)
    assert (case.agent, case.to, case.code, case.input) == ("book", "b", "DECLINED", {"amount": "0.10"})
    assert (await mesh.escalation(case.id)).gathered == {"test.middle": [{"text": ""}]}
    await until(lambda: told == [case.id])
    await mesh.cancel(run.id)
    assert saga.log == WHOLE[:3]
    await mesh.decide(case.id, **answer)
    view = await at_rest(run)
    assert saga.log == [entry for entry in WHOLE if entry != "unbook" or "retry" in answer]
    assert len(set(saga.keys)) == 3
    assert view.codes == (["REJECTED"] if "reject" in answer else [])


async def test_a_step_that_finishes_after_the_cancellation_is_undone_first(stack, mesh):
    saga = Saga()
    saga.gate.clear()
    await stack.serve(*saga.agents)
    run = await mesh.publish(Ask(text="x"))
    await until(lambda: "booking" in saga.log)
    assert await mesh.cancel(run.id) == 1
    view = await run.show()
    assert (view.waiting_on, view.steps[1].status) == (["book"], "waiting")
    saga.gate.set()
    view = await at_rest(run)
    assert saga.log == WHOLE
    assert await mesh.inbox() == []
    assert [step.status for step in view.steps[:3]] == ["completed", "completed", "cancelled"]


async def test_a_thread_is_waited_for_however_long_it_takes(stack, mesh, monkeypatch):
    monkeypatch.setattr(attempts, "TIME_TO_FINISH", 0.01)
    gate, log = threading.Event(), []

    def undo(ask: Ask, result: Left | None) -> None:
        log.append(result)

    @agent(owner="a", undo=undo)
    def slow(ask: Ask) -> Left | None:
        log.append("began")
        assert gate.wait(30)

    await stack.serve(slow)
    run = await mesh.publish(Ask())
    await until(lambda: log)
    await mesh.cancel(run.id)
    assert (await run.show()).waiting_on == ["slow"]
    gate.set()
    await at_rest(run)
    assert log == ["began", None]


@pytest.mark.parametrize("how", ["out of time", "its service stops"])
async def test_a_person_is_asked_about_a_step_that_was_cut_off_and_the_others_are_undone(stack, mesh, monkeypatch, how):
    monkeypatch.setattr(attempts, "TIME_TO_FINISH", 0.05 if how == "out of time" else 60)
    saga = Saga()
    saga.gate.clear()
    await stack.serve(saga.reserve)
    async with stack.service(saga.book):
        run = await mesh.publish(Ask(text="x"))
        await until(lambda: "booking" in saga.log)
        await mesh.cancel(run.id)
        if how == "out of time":
            await until(mesh.inbox)
    await stack.serve(saga.book)
    [case] = await until(mesh.inbox)
    assert (case.agent, case.code) == ("book", "CANNOT_UNDO")
    await until(lambda: len(saga.log) == 3)
    await mesh.decide(case.id, result=None)
    await at_rest(run)
    assert saga.log == ["reserve", "booking", "release x 0.10"]


async def test_a_step_that_fails_after_the_cancellation_climbs_no_ladder_and_is_not_undone(stack, mesh):
    gate, log = asyncio.Event(), []

    def undo(ask: Ask) -> None:
        log.append("undone")

    @agent(owner="a", undo=undo, errors={Declined: Escalate("people")})
    async def refuse(ask: Ask) -> None:
        log.append("began")
        await gate.wait()
        raise Declined

    await stack.serve(refuse)
    run = await mesh.publish(Ask())
    await until(lambda: log)
    await mesh.cancel(run.id)
    gate.set()
    view = await at_rest(run)
    await stack.caught_up("refuse")
    assert (log, undos(view), await mesh.inbox()) == (["began"], [], [])
    assert [event.type for event in (await run.show()).events] == ["test.ask"]


async def test_an_undo_calls_agents_whose_events_reach_their_subscribers(stack, mesh):
    log = []

    @agent(owner="bank", subscribe=False, emits=[Right])
    async def refund(left: Left, ctx: Context) -> None:
        ctx.emit(Right(text=left.text))

    @agent(owner="books")
    async def record(right: Right) -> None:
        log.append(right.text)

    async def undo(ask: Ask, result: Middle, ctx: Context) -> None:
        assert await ctx.get(Middle) == result
        await ctx.call(refund, Left(text=result.text))

    @agent(owner="a", undo=undo)
    async def charge(ask: Ask) -> Middle:
        return Middle(text="receipt")

    await stack.serve(refund, record, charge, Saga(Undo()).pay)
    await at_rest(await mesh.publish(Ask()))
    assert log == ["receipt"]


@pytest.mark.parametrize("spare_has_one", [True, False])
async def test_work_that_a_fallback_did_is_undone_once(stack, mesh, spare_has_one):
    log = []

    def undo_of(name):
        def undo(ask: Ask, result: Middle) -> None:
            log.append((name, result.text))

        return undo

    @agent(owner="a", undo=undo_of("main"), errors={Declined: Fallback("spare")})
    async def main(ask: Ask) -> Middle:
        raise Declined

    @agent(owner="b", subscribe=False, undo=undo_of("spare") if spare_has_one else None)
    async def spare(ask: Ask) -> Middle:
        return Middle(text="by the spare")

    await stack.serve(main, spare, Saga(Undo()).pay)
    await at_rest(await mesh.publish(Ask()))
    assert log == [("spare" if spare_has_one else "main", "by the spare")]


@pytest.mark.parametrize(
    ("ladder_of", "by", "undone", "is_asked"),
    [
        ("the node", "a plain fallback", [], True),
        ("the node", "a person", [], True),
        ("the node", "a fallback with an undo", ["spare"], False),
        ("the node", "a retry", ["main"], False),
        ("the agent", "a person", ["main"], False),
        ("the agent", "a fallback's call", ["leaf"], True),
    ],
)
async def test_a_person_is_asked_if_an_undo_may_not_fit_the_work_of_another(
    stack, mesh, ladder_of, by, undone, is_asked
):
    log, attempts = [], []

    def undo_of(name):
        def undo(ask: Ask) -> None:
            log.append(name)

        return undo

    own = Escalate("people") if by == "a person" else Fallback("spare")

    @agent(owner="a", subscribe=False, undo=undo_of("main"), errors={Declined: own if ladder_of == "the agent" else []})
    async def main(ask: Ask) -> None:
        attempts.append(ask)
        if len(attempts) == 1:
            raise Declined

    @agent(owner="b", subscribe=False, undo=undo_of("spare") if by == "a fallback with an undo" else None)
    async def spare(ask: Ask, ctx: Context) -> None:
        if by == "a fallback's call":
            await ctx.call(leaf, ask)

    @agent(owner="b", subscribe=False, undo=undo_of("leaf"))
    async def leaf(ask: Ask) -> None: ...

    @agent(owner="h", subscribe=False, errors=[Declined])
    async def charge(middle: Middle) -> None:
        raise Declined

    rung = {"a person": {"escalate": "people"}, "a retry": {"retry": {"delay": 0}}}.get(by, {"fallback": "spare"})
    flow = trip()
    node = flow.agent("work", "main", {}, **({"errors": {"DECLINED": [rung]}} if ladder_of == "the node" else {}))
    flow.chain(node, flow.agent("pay", "charge", {}, errors=UNDO), flow.output("end", {}))
    await stack.serve(main, spare, leaf, charge, flow)
    run = await mesh.publish(Ask())
    if by == "a person":
        await mesh.decide((await until(mesh.inbox))[0].id, result=None)
    if is_asked:

        async def asked():
            return [case for case in await mesh.inbox() if case.code == "CANNOT_UNDO"]

        [case] = await until(asked)
        assert (case.agent, "a fallback or a person did" in case.reason) == ("main", True)
        await mesh.decide(case.id, result=None)
    view = await at_rest(run)
    assert log == undone
    assert {step.node for step in view.steps if step.undoes} == {None}


async def test_a_join_has_an_undo(stack, mesh):
    log = []

    def undo(ask: Ask, result: Middle) -> None:
        log.append(result.text)

    @join(owner="a", deadline=60, undo=undo)
    def both(ask: Ask, held: Held) -> Middle:
        return Middle(text=str(held.amount))

    saga = Saga(Undo())
    await stack.serve(saga.reserve, both, saga.pay)
    view = await at_rest(await mesh.publish(Ask()))
    assert log == ["0.10"]
    assert undos(view) == [("both", "completed"), ("reserve", "completed")]


async def test_an_agent_that_has_dropped_its_undo_asks_a_person(stack, mesh):
    saga = Saga()
    async with stack.service(*saga.agents):
        run = await mesh.publish(Ask())
        await until(mesh.inbox)
    await stack.serve(agent(owner="a", name="reserve")(saga.reserve.handler), saga.book)
    await mesh.cancel(run.id)
    [case] = await until(mesh.inbox)
    assert (case.agent, case.code) == ("reserve", "CANNOT_UNDO")


async def test_a_run_with_an_undo_to_come_is_not_pruned(stack, mesh):
    saga = Saga()
    async with stack.service(*saga.agents):
        run = await mesh.publish(Ask())
        await until(mesh.inbox)
    await mesh.cancel(run.id)
    pruned = await Pruner(mesh.bus, mesh.registry, 0, failed_too=True).prune(dry_run=True)
    assert (pruned.runs, pruned.held_back_by[0].why) == (0, "waiting")


def test_an_undo_that_does_not_fit_its_step_is_refused_where_it_is_declared():
    def undo(ask: Ask, result: Left) -> None: ...

    with pytest.raises(DeclarationError, match=r"Write `def undo\(ask: Ask, result: Left \| Right, ctx: Context\)"):

        @agent(owner="a", undo=undo)
        def either(ask: Ask) -> Left | Right: ...


class Hotel:
    """Agents for a flow to call, which have no undo of their own."""

    def __init__(self, **options):
        self.log, self.gate = [], asyncio.Event()
        self.gate.set()

        @agent(owner="h", subscribe=False, **options)
        async def hold(left: Left) -> Right:
            self.log.append(f"hold {left.text}")
            await self.gate.wait()
            return Right(text=left.text.upper())

        @agent(owner="h", subscribe=False)
        async def free(right: Right) -> None:
            self.log.append(f"free {right.text}")

        @agent(owner="h", subscribe=False, errors=[Declined])
        async def charge(middle: Middle) -> None:
            await until(lambda: self.log)
            raise Declined

        self.agents = hold, free, charge


def call(name, text):
    return {"type": "agent", "params": {"agent": name, "input": {"text": text}}}


def trip(**options):
    return Flow("trip", owner="t", input=Ask, output=Answer, **options)


UNDO = {"DECLINED": [{"undo": True}]}


async def test_a_flow_undoes_its_nodes_and_items_with_what_each_saw(stack, mesh):
    requests = []

    async def cars(request):
        requests.append((request.method, request.path, request.headers["Idempotency-Key"]))
        return web.json_response({"id": "car7"})

    hotel = Hotel()
    async with on_loopback(cars) as url:
        flow = trip()
        give_back = {"type": "http", "params": {"url": f"{url}/cars/{{{{car.output.body.id}}}}", "method": "DELETE"}}
        rooms = call("hold", "{{item}}") | {
            "undo": call("free", "{{rooms.output.text}} {{index}} of {{first.output.text}}")
        }
        flow.chain(
            flow.agent("first", "hold", {"text": "a"}, undo=call("free", "{{first.output.text}} for {{input.text}}")),
            flow.http("car", f"{url}/cars", method="POST", undo=give_back),
            flow.loop("rooms", ["b", "c"], rooms, concurrency=1),
            flow.agent("pay", "charge", {}, errors=UNDO),
            flow.output("end", {}),
        )
        await stack.serve(*hotel.agents, flow)
        view = await at_rest(await mesh.publish(Ask(text="me")))
    assert hotel.log == ["hold a", "hold b", "hold c", "free C 1 of A", "free B 0 of A", "free A for me"]
    assert [request[:2] for request in requests] == [("POST", "/cars"), ("DELETE", "/cars/car7")]
    assert requests[0][2] != requests[1][2]
    assert [step.node for step in view.steps if step.undoes] == ["rooms", "rooms", "car", "first"]


@pytest.mark.parametrize("rung_of", ["the node", "the flow"])
async def test_a_parallel_node_finishes_and_its_undo_takes_the_place_of_its_agents(stack, mesh, rung_of):
    def never(left: Left) -> None:
        hotel.log.append("the agent's own undo")

    hotel = Hotel(undo=never) if rung_of == "the node" else Hotel()
    hotel.gate.clear()
    flow = trip(errors=UNDO if rung_of == "the flow" else {})
    start, end = flow.transform("start", 0), flow.output("end", {})
    flow.chain(start, flow.agent("room", "hold", {"text": "a"}, undo=call("free", "{{room.output.text}}")), end)
    flow.chain(start, flow.agent("pay", "charge", {}, errors=UNDO if rung_of == "the node" else {}), end)
    await stack.serve(*hotel.agents, flow)
    run = await mesh.publish(Ask())
    await step_when(run, "trip", "cancelled")
    hotel.gate.set()
    await at_rest(run)
    assert hotel.log == ["hold a", "free A"]
    assert await mesh.inbox() == []


async def test_an_ordered_flow_that_is_cancelled_keeps_its_value_until_it_is_undone(stack, mesh):
    hotel, flow = Hotel(), trip(ordered_by="text")
    room = flow.agent("room", "hold", {"text": "a"}, undo=call("free", "{{room.output.text}}"))
    flow.chain(room, flow.agent("pay", "charge", {}, errors=UNDO), flow.output("end", {}))
    await stack.serve(*hotel.agents, flow)
    runs = [await mesh.publish(Ask()) for _ in range(3)]
    await at_rest(runs[-1])
    assert hotel.log == ["hold a", "free A"] * 3


async def test_the_undos_of_an_ordered_flow_that_had_finished_take_their_places_in_the_line(stack, mesh):
    @agent(owner="c", errors={Declined: Escalate("people")})
    async def send(answer: Answer) -> None:
        raise Declined

    hotel, flow = Hotel(), trip(ordered_by="text")
    rooms = call("hold", "{{item}}") | {"undo": call("free", "{{rooms.output.text}}")}
    flow.chain(flow.loop("rooms", ["a", "b"], rooms, concurrency=1), flow.output("end", {}))
    await stack.serve(*hotel.agents, flow, send)
    first = await mesh.publish(Ask())
    await until(mesh.inbox)
    hotel.gate.clear()
    second = await mesh.publish(Ask())
    await until(lambda: len(hotel.log) == 3)
    await mesh.cancel(first.id)

    async def is_behind():
        return any(step.undoes and step.behind == second.id for step in (await first.show()).steps)

    await until(is_behind, 10)
    hotel.gate.set()
    await at_rest(first)
    assert hotel.log == ["hold a", "hold b", "hold a", "hold b", "free B", "free A"]


async def test_an_ordered_flow_that_has_failed_keeps_its_value_until_it_is_undone(stack, mesh):
    hotel, flow = Hotel(), trip(ordered_by="text")
    rooms = call("hold", "{{item}}") | {"undo": call("free", "{{rooms.output.text}}")}
    flow.chain(
        flow.loop("rooms", ["a", "b"], rooms, concurrency=1), flow.agent("pay", "charge", {}), flow.output("end", {})
    )
    await stack.serve(*hotel.agents, flow)
    first, second = await mesh.publish(Ask()), await mesh.publish(Ask())
    await step_when(first, "trip", "failed")
    await mesh.cancel(first.id)
    await step_when(second, "trip", "failed")
    assert hotel.log == ["hold a", "hold b", "free B", "free A", "hold a", "hold b"]


async def test_the_undo_of_an_ordered_agent_takes_its_place_in_the_line(stack, mesh):
    gate, log = asyncio.Event(), []

    async def undo(ask: Ask) -> None:
        log.append("undo")

    @agent(owner="a", ordered_by="text", undo=undo)
    async def post(ask: Ask) -> Middle:
        log.append("post")
        if len(log) == 2:
            await gate.wait()
            log.append("posted")
        return Middle()

    await stack.serve(post, Saga().pay)
    first, second = await mesh.publish(Ask()), await mesh.publish(Ask())
    await until(lambda: len(log) == 2)
    await mesh.cancel(first.id)

    async def is_behind():
        return any(step.undoes and step.behind == second.id for step in (await first.show()).steps)

    await until(is_behind)
    gate.set()
    await at_rest(first)
    assert log == ["post", "post", "posted", "undo"]


async def test_a_nodes_undo_is_checked_like_any_node(stack):
    flow = trip()
    flow.chain(flow.agent("room", "hold", {}, undo=call("free", "{{room.output.txt}}")), flow.output("end", {}))
    with pytest.raises(FlowInvalid, match="room.output has no field 'txt'"):
        await stack.serve(*Hotel().agents, flow)


async def test_the_test_mesh_settles_once_the_undos_are_done(handfast_mesh):
    saga = Saga(Undo())
    async with handfast_mesh(*saga.agents) as mesh:
        await mesh.publish(Ask(text="x"))
        await mesh.settle()
        assert saga.log == WHOLE


async def test_a_run_that_is_undone_has_no_result(stack, mesh):
    saga = Saga()
    saga.gate.clear()
    await stack.serve(*saga.agents)
    run = await mesh.publish(Ask())
    waiting = asyncio.create_task(run.result(Middle, timeout=20))
    await until(lambda: "booking" in saga.log)
    await mesh.cancel(run.id)
    saga.gate.set()
    await at_rest(run)
    for asking in (waiting, mesh.run(run.id).result(Middle), mesh.run(run.id).result(Held)):
        with pytest.raises(RunFailed, match="CANCELLED"):
            await asking


async def test_a_rejection_can_undo_the_run(stack, mesh):
    saga = Saga()
    pay = agent(owner="c", errors={Declined: Escalate("people"), "REJECTED": Undo()})(saga.pay.handler)
    await stack.serve(saga.reserve, saga.book, pay)
    run = await mesh.publish(Ask(text="x"))
    await mesh.decide((await until(mesh.inbox))[0].id, reject="fraud")
    assert "fraud" in (await at_rest(run)).cancellation.reason
    assert saga.log == WHOLE


@pytest.mark.parametrize("trouble", ["a call is refused", "a write has no answer"])
async def test_a_person_is_asked_about_a_step_that_failed_after_it_may_have_paid(stack, mesh, trouble):
    hotel, gate, began = Hotel(), asyncio.Event(), []

    async def undo(ask: Ask) -> None: ...

    @agent(owner="a", undo=undo, errors={HttpUnavailable: Undo()})
    async def pay(ask: Ask, ctx: Context) -> None:
        began.append(await ctx.once("pay", lambda: 1))
        if trouble == "a write has no answer":
            raise HttpUnavailable
        await gate.wait()
        await ctx.call("free", Right())

    await stack.serve(*hotel.agents, pay)
    run = await mesh.publish(Ask())
    await until(lambda: began)
    if trouble == "a call is refused":
        await mesh.cancel(run.id)
        gate.set()
    [case] = await until(mesh.inbox)
    assert (case.agent, case.code, hotel.log) == ("pay", "CANNOT_UNDO", [])


async def cannot_undo(mesh, run):
    """Return who is asked about a cancelled run, and answer them."""
    asked = []

    async def is_over():
        for case in await mesh.inbox():
            asked.append((case.agent, case.code))
            await mesh.decide(case.id, result=None)
        return is_at_rest(await run.tree())

    await until(is_over)
    assert {code for _, code in asked} <= {"CANNOT_UNDO"}
    return [name for name, _ in asked]


@pytest.mark.parametrize("by", ["a handler", "a node"])
@pytest.mark.parametrize(
    ("answers", "is_asked"),
    [([402], False), ([429, 402], False), ([409], True), ([503, 429], True), ([503, 402], True), ([200], True)],
)
async def test_a_person_is_asked_unless_every_write_of_a_failed_step_was_refused(stack, mesh, by, answers, is_asked):
    statuses, again = iter(answers), ("HTTP_UNAVAILABLE", "HTTP_RATE_LIMIT")

    async def bank(_):
        return web.json_response({}, status=next(statuses))

    async def undo(ask: Ask) -> None: ...

    @agent(owner="a", name="trip", undo=undo, errors=dict.fromkeys(again, Retry(2, delay=0)))
    async def pay(ask: Ask, ctx: Context) -> None:
        (await ctx.http.post(url)).json()["id"]

    async with on_loopback(bank) as url:
        flow, errors = trip(), {code: [{"retry": {"attempts": 2, "delay": 0}}] for code in again}
        response = {"type": "object", "properties": {"id": {"type": "string"}}, "required": ["id"]}
        node = flow.http("pay", url, method="POST", response=response, errors=errors, undo=call("free", "a"))
        flow.chain(node, flow.output("end", {}))
        await stack.serve(*Hotel().agents, flow if by == "a node" else pay)
        await step_when(run := await mesh.publish(Ask()), "trip", "failed")
    await mesh.cancel(run.id)
    assert await cannot_undo(mesh, run) == ["trip"] * is_asked


@pytest.mark.parametrize(
    ("errors", "has_a_fallback", "asked", "undone"),
    [
        ([TimeoutError], False, ["pay"], []),
        ([Declined], False, [], []),
        ([HttpUnavailable, Declined], False, [], []),
        ([HttpUnavailable, Busy], False, ["pay"], []),
        ([Busy, Busy], False, [], []),
        ([TimeoutError], True, ["pay"], ["spare"]),
        ([Declined], True, [], ["spare"]),
    ],
)
async def test_only_an_error_of_its_own_says_that_a_step_has_left_nothing(
    stack, mesh, errors, has_a_fallback, asked, undone
):
    log, then = [], [Fallback("spare")] * has_a_fallback

    def fail(attempt):
        raise errors[min(attempt, len(errors)) - 1]

    async def undo(ask: Ask) -> None:
        log.append("pay")

    async def undo_of_the_spare(ask: Ask) -> None:
        log.append("spare")

    ladders = {Declined: then, "UNHANDLED_EXCEPTION": then} | dict.fromkeys((Busy, HttpUnavailable), Retry(2, delay=0))

    @agent(owner="a", undo=undo, errors=ladders)
    async def pay(ask: Ask, ctx: Context) -> Middle:
        return await ctx.once("pay", lambda: fail(ctx.attempt))

    @agent(owner="b", subscribe=False, undo=undo_of_the_spare)
    async def spare(ask: Ask) -> Middle:
        return Middle()

    await stack.serve(pay, spare, agent(owner="c", name="last", errors=[Declined])(Saga().pay.handler))
    run = await mesh.publish(Ask())
    assert (await settled(run)).status == "failed"
    await mesh.cancel(run.id)
    assert (await cannot_undo(mesh, run), log) == (asked, undone)


async def test_a_nodes_call_that_ran_out_of_time_is_put_to_a_person_beside_the_undo_of_its_fallback(stack, mesh):
    @agent(owner="b", subscribe=False)
    async def spare(left: Left) -> Right:
        return Right(text="the spare's")

    hotel, flow = Hotel(), trip()
    hotel.gate.clear()
    errors, undo = {"TIMEOUT": [{"fallback": "spare"}]}, call("free", "{{room.output.text}}")
    room = flow.agent("room", "hold", {"text": "a"}, timeout=1, errors=errors, undo=undo)
    flow.chain(room, flow.agent("pay", "charge", {}), flow.output("end", {}))
    await stack.serve(*hotel.agents, spare, flow)
    await step_when(run := await mesh.publish(Ask()), "trip", "failed")
    await mesh.cancel(run.id)
    assert (await cannot_undo(mesh, run), hotel.log) == (["trip"], ["hold a", "free the spare's"])


@pytest.mark.parametrize(("nodes", "asked"), [(["hold", "charge"], ["trip"]), (["charge"], [])])
async def test_a_nested_flow_that_fails_after_work_that_has_no_undo_is_put_to_a_person(stack, mesh, nodes, asked):
    hotel, inner, outer = Hotel(), Flow("inner", owner="i", input="stay.wanted", output="stay.made"), trip()
    hotel.log.append("open")
    inner.chain(*(inner.agent(name, name, {}) for name in nodes), inner.output("end", {}))
    outer.chain(outer.agent("stay", "inner", {}, undo=call("free", "outer")), outer.output("end", {}))
    await stack.serve(*hotel.agents, inner, outer)
    await step_when(run := await mesh.publish(Ask()), "trip", "failed")
    await mesh.cancel(run.id)
    assert await cannot_undo(mesh, run) == asked


@pytest.mark.soak
@pytest.mark.parametrize("ladder_of", ["the node", "the nested flow"])
@pytest.mark.parametrize(
    ("by", "asked", "undone"),
    [("a fallback", [], ["free outer", "free inner"]), ("a person", ["trip"], ["free inner"])],
)
async def test_a_nested_flow_that_another_has_answered_for_undoes_its_own_nodes(
    stack, mesh, ladder_of, by, asked, undone
):
    @agent(owner="b", subscribe=False)
    async def spare(left: Left) -> Right:
        return Right()

    ladder = {"errors": {"DECLINED": [{"escalate": "people"} if by == "a person" else {"fallback": "spare"}]}}
    of_the_node, of_the_flow = (ladder, {}) if ladder_of == "the node" else ({}, ladder)
    hotel, inner, outer = Hotel(), Flow("inner", owner="i", input=Left, output=Right, **of_the_flow), trip()
    room = inner.agent("room", "hold", {"text": "a"}, undo=call("free", "inner"))
    inner.chain(room, inner.agent("pay", "charge", {}), inner.output("end", "{{room.output}}"))
    stay = outer.agent("stay", "inner", {}, undo=call("free", "outer"), **of_the_node)
    outer.chain(stay, outer.agent("pay", "charge", {}), outer.output("end", {}))
    await stack.serve(*hotel.agents, spare, inner, outer)
    run = await mesh.publish(Ask())
    if by == "a person":
        await mesh.decide((await until(mesh.inbox))[0].id, result=Right())
    await step_when(run, "trip", "failed")
    await mesh.cancel(run.id)
    assert (await cannot_undo(mesh, run), hotel.log) == (asked, ["hold a", *undone])


async def test_a_person_gives_a_node_its_agents_whole_output_and_the_undo_gets_it(stack, mesh):
    class Booking(Event, name="test.booking"):
        reference: str
        nights: int

    @agent(owner="a", subscribe=False, errors=[Declined])
    async def book(left: Left) -> Booking:
        raise Declined

    hotel, flow = Hotel(), trip()
    hotel.log.append("open")
    errors, undo = {"DECLINED": [{"escalate": "people"}]}, call("free", "{{room.output.reference}}")
    room = flow.agent("room", "book", {}, errors=errors, undo=undo)
    flow.chain(room, flow.agent("pay", "charge", {}, errors=UNDO), flow.output("end", {}))
    await stack.serve(*hotel.agents, book, flow)
    run = await mesh.publish(Ask())
    [case] = await until(mesh.inbox)
    with pytest.raises(InvalidEvent, match="nihgts: is not a field"):
        await mesh.decide(case.id, result=b'{"reference": "B-7", "nihgts": 2}')
    await mesh.decide(case.id, result=Booking(reference="B-7", nights=2))
    await at_rest(run)
    assert hotel.log == ["open", "free B-7"]


async def test_cancelling_again_gives_up_a_failure_that_follows_from_an_undo(stack, mesh):
    posted = []

    async def refund(ask: Ask, ctx: Context) -> None:
        ctx.emit(Held(amount=0))

    @agent(owner="a", undo=refund, emits=[Held])
    async def debit(ask: Ask) -> Middle:
        return Middle()

    @agent(owner="b", ordered_by="amount", errors=[Declined])
    async def ledger(held: Held, ctx: Context) -> None:
        if ctx.run_id == "first":
            raise Declined
        posted.append(ctx.run_id)

    await stack.serve(debit, ledger, Saga(Undo()).pay)
    await step_when(first := await mesh.publish(Ask(), run_id="first"), "ledger", "failed")
    await mesh.publish(Ask(), run_id="second")
    assert [run.run_id for run in await mesh.runs(failed=True)] == ["first"]
    assert await mesh.cancel("first", by="ann") == 1
    assert await until(lambda: posted) == ["second"]
    assert (await step_when(first, "ledger", "cancelled")).history[-1].by == "ann"
    assert (await mesh.runs(failed=True), await mesh.redrive("first"), await mesh.cancel("first")) == ([], [], 0)
    assert "ledger" in (await stack.cli("show", "first")).out
    assert all(row.verified is not False for row in await first.audit(verify=True))


async def test_a_step_that_emits_and_finishes_after_the_cancellation_replays_as_the_same(stack, mesh):
    gate, began = asyncio.Event(), asyncio.Event()

    async def undo(ask: Ask) -> None: ...

    @agent(owner="a", undo=undo, emits=[Left])
    async def split(ask: Ask, ctx: Context) -> None:
        began.set()
        await gate.wait()
        ctx.emit(Left())

    await stack.serve(split)
    run = await mesh.publish(Ask())
    await until(began.is_set)
    await mesh.cancel(run.id)
    gate.set()
    await at_rest(run)
    replay, tree = Replay(mesh.bus, mesh.registry, split), await run.tree()
    assert (await replay.step(tree, *replay.steps_in(tree))).verdict == "same"


async def test_an_undo_gets_the_defaults_that_were_generated_for_its_step(stack, mesh):
    class Order(Event, name="test.order"):
        reference: UUID = Field(default_factory=uuid4)

    seen = []

    def undo(order: Order) -> None:
        seen.append(order.reference)

    @agent(owner="a", undo=undo, errors={Declined: Retry(delay=0)})
    def reserve(order: Order, ctx: Context) -> Middle:
        seen.append(order.reference)
        if ctx.attempt == 1:
            raise Declined
        return Middle()

    await stack.serve(reserve, Saga(Undo()).pay)
    await at_rest(await mesh.publish_json("test.order", b"{}"))
    assert seen == [seen[0]] * 3


@pytest.mark.parametrize(
    ("inner_has_one", "is_halfway", "freed"),
    [(True, False, ["free outer"]), (True, True, ["free inner"]), (False, True, [])],
)
async def test_work_in_a_nested_flow_is_undone_once_or_put_to_a_person(stack, mesh, inner_has_one, is_halfway, freed):
    hotel, inner, outer = Hotel(), Flow("inner", owner="i", input="stay.wanted", output="stay.made"), trip()
    room = inner.agent("room", "hold", {"text": "a"}, **({"undo": call("free", "inner")} if inner_has_one else {}))
    inner.chain(room, inner.wait("nap", duration=600 if is_halfway else 0), inner.output("end", {}))
    stay = outer.agent("stay", "inner", {}, undo=call("free", "outer"))
    outer.chain(stay, outer.agent("pay", "charge", {}, errors=UNDO), outer.output("end", {}))
    await stack.serve(*hotel.agents, inner, outer)
    run = await mesh.publish(Ask())
    if is_halfway:
        await until(lambda: stack.facts(kind="parked", agent="inner"))
        await mesh.cancel(run.id)
    if not freed:
        [case] = await until(mesh.inbox)
        assert (case.agent, case.code) == ("trip", "CANNOT_UNDO")
        await mesh.decide(case.id, result=None)
    await at_rest(run)
    assert hotel.log == ["hold a", *freed]


async def test_a_retired_agent_holds_up_no_undo_and_does_its_own_if_it_comes_back(stack, mesh):
    saga = Saga()
    await stack.serve(saga.reserve, saga.pay)
    async with stack.service(saga.book, drain_timeout=5):
        run = await mesh.publish(Ask(text="x"))
        await until(mesh.inbox)
    await mesh.retire("book")
    await mesh.cancel(run.id)
    assert (await at_rest(run)).codes == ["RETIRED"]
    await stack.serve(saga.book)
    await until(lambda: "unbook" in saga.log)
    assert (await at_rest(run)).codes == []


async def test_many_undos_in_one_run_are_planned_only_a_few_times_and_may_emit(stack, mesh, monkeypatch):
    plans, undone = [], []
    monkeypatch.setattr(undos_module, "Plan", lambda tree: plans.append(plan := Plan(tree)) or plan)

    @agent(owner="a", emits=[Left])
    async def split(ask: Ask, ctx: Context) -> Middle:
        for number in range(60):
            ctx.emit(Left(text=str(number)))
        return Middle()

    async def undo(left: Left, ctx: Context) -> None:
        ctx.emit(Right(text=left.text))

    @agent(owner="a", undo=undo, emits=[Right], concurrency=1)
    async def take(left: Left) -> None: ...

    @agent(owner="b")
    async def note(right: Right) -> None:
        undone.append(int(right.text))

    await stack.serve(split, take, note, Saga().pay)
    run = await mesh.publish(Ask())
    await until(mesh.inbox)
    await stack.caught_up("split", "take")
    await mesh.cancel(run.id)
    await at_rest(run)
    assert sorted(undone) == list(range(60))
    assert len(plans) < 10


@pytest.mark.parametrize("again", ["retry", "redrive"])
async def test_a_nested_flow_that_was_called_twice_is_undone_once(stack, mesh, again):
    hotel, inner, outer, failures = (
        Hotel(),
        Flow("inner", owner="i", input="stay.wanted", output="stay.made"),
        trip(),
        [1],
    )

    @agent(owner="h", subscribe=False, errors=[Declined])
    async def confirm(answer: Answer) -> None:
        if failures and failures.pop():
            raise Declined

    room = inner.agent("room", "hold", {"text": "a"}, undo=call("free", "inner"))
    inner.chain(room, inner.agent("confirm", "confirm", {}), inner.output("end", {}))
    errors = {"DECLINED": [{"retry": {"delay": 0}}]} if again == "retry" else {}
    stay = outer.agent("stay", "inner", {}, undo=call("free", "outer"), errors=errors)
    outer.chain(stay, outer.agent("pay", "charge", {}, errors=UNDO), outer.output("end", {}))
    await stack.serve(*hotel.agents, confirm, inner, outer)
    run = await mesh.publish(Ask())
    if again == "redrive":
        await settled(run)
        await mesh.redrive(run.id)
    await at_rest(run)
    assert hotel.log == ["hold a", "free outer"]
