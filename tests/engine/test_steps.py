"""One agent, one step: what a handler sees, and how each way of ending gets its code."""

import asyncio
import sys
import threading
import time
from datetime import timedelta

import pytest

from handfast import AgentError, Context, Event, RunFailed, agent
from handfast.contracts.errors import Timeout, UnhandledException

from support import settled, until
from support.events import Answer, Ask, Left, Middle, Right


class Declined(AgentError, code="DECLINED"):
    score: float


class Surprise(AgentError, code="SURPRISE"): ...


class Named(AgentError, code="NAMED"):
    name: str


def raising(error):
    def handler():
        raise error

    return handler


def changed_after_validation():
    answer = Answer()
    answer.text = 7
    return answer


ENDINGS = {
    "declared": (raising(Declined("too risky", score=0.9)), "DECLINED", "too risky (score=0.9)"),
    "in a group": (raising(ExceptionGroup("tasks", [Declined(score=1)])), "DECLINED", "score=1"),
    "undeclared": (raising(Surprise("boo")), "UNDECLARED_ERROR", "SURPRISE is not in the contract"),
    "exception": (lambda: 1 / 0, "UNHANDLED_EXCEPTION", "ZeroDivisionError: division by zero (at test_steps.py:"),
    "own timeout": (raising(TimeoutError("the database")), "UNHANDLED_EXCEPTION", "the database"),
    "exit": (lambda: sys.exit(3), "UNHANDLED_EXCEPTION", "SystemExit: 3"),
    "cancelled": (raising(asyncio.CancelledError()), "UNHANDLED_EXCEPTION", "CancelledError"),
    "stop iteration": (lambda: next(iter([])), "UNHANDLED_EXCEPTION", "StopIteration"),
    "huge message": (raising(ValueError("\ud800" * 2_000_000)), "UNHANDLED_EXCEPTION", "\\ud800"),
    "unstorable": (raising(Named(name="caf\udce9")), "INVALID_OUTPUT", "whose detail cannot be sent"),
    "none": (lambda: None, "INVALID_OUTPUT", "returned None, but its signature declares test.answer v1"),
    "dict": (lambda: {"text": ""}, "INVALID_OUTPUT", "returned a dict"),
    "other event": (Left, "INVALID_OUTPUT", "returned test.left v1"),
    "changed": (changed_after_validation, "INVALID_OUTPUT", "text: Input should be a valid string"),
    "too big": (lambda: Answer(text="x" * 5000), "INVALID_OUTPUT", "over the limit of 4,096 bytes"),
}


@pytest.mark.parametrize("kind", ["async", "plain"])
async def test_each_way_of_failing_has_a_code_and_a_reason(stack, mesh, kind, caplog):
    caplog.set_level("CRITICAL", "handfast")  # pytest-xdist cannot carry a log line with half a surrogate pair.

    async def awaited(ask: Ask) -> Answer:
        return ENDINGS[ask.text][0]()

    def plain(ask: Ask) -> Answer:
        return ENDINGS[ask.text][0]()

    handler = agent(owner="a", name="worker", errors=[Declined, Named, UnhandledException])(
        awaited if kind == "async" else plain
    )
    await stack.serve(handler, max_event_bytes=4096)
    for ending, (_, code, reason) in ENDINGS.items():
        run = await mesh.publish(Ask(text=ending), run_id=ending)
        with pytest.raises(RunFailed) as failed:
            await run.result(Answer, timeout=30)
        assert (failed.value.code, failed.value.agent) == (code, "worker"), ending
        assert reason in failed.value.reason
        assert (await run.show()).status == "failed"
    assert (await mesh.run("declared").show()).steps[0].detail == {"score": 0.9}


@pytest.mark.parametrize("kind", ["async", "stubborn", "blocking", "plain"])
async def test_a_timeout_ends_the_step_and_frees_its_slot(stack, mesh, kind):
    release, contexts = threading.Event(), []

    async def awaited(ask: Ask, ctx: Context) -> Answer:
        contexts.append(ctx)
        if kind == "blocking":
            release.wait(0.6 if ask.text else 0)
            return Answer()
        while ask.text and not release.is_set():
            try:
                await asyncio.sleep(0.05)
            except asyncio.CancelledError:
                if kind != "stubborn":
                    raise
        return Answer()

    def plain(ask: Ask, ctx: Context) -> Answer:
        contexts.append(ctx)
        release.wait(60 if ask.text else 0)
        return Answer()

    declare = agent(owner="a", concurrency=1, errors=[Timeout], timeout=timedelta(milliseconds=500))
    await stack.serve(declare(plain if kind == "plain" else awaited))
    try:
        with pytest.raises(RunFailed, match="TIMEOUT: .*500 ms"):
            await (await mesh.publish(Ask(text="hang"))).result(Answer, timeout=30)
        assert contexts[0].stopped or kind == "blocking"
        if kind == "plain":  # Its thread keeps the slot until it returns.
            release.set()
        assert await (await mesh.publish(Ask())).result(Answer, timeout=30) == Answer()
    finally:
        release.set()


async def test_an_input_that_is_invalid_for_the_reader_is_kept_with_the_reason(stack, mesh):
    class Stricter(Event, name="test.ask", version=1):
        text: int

    class Newer(Event, name="test.ask", version=2):
        words: str

    @agent(owner="a")
    async def strict(ask: Stricter) -> None:
        pytest.fail("saw invalid data")

    @agent(owner="a")
    async def newer(ask: Newer) -> None:
        pytest.fail("saw another version")

    run = await mesh.publish(Ask(text="seven"))
    await stack.serve(strict, newer, backfill=True, enforce=False)
    view = await settled(run)
    assert {step.agent: step.code for step in view.steps} == {"strict": "INVALID_INPUT", "newer": "NO_CONVERTER"}
    assert "text: Input should be a valid integer" in view.steps[1].reason
    assert view.events[0].data == {"text": "seven"}


async def test_a_union_is_told_apart_by_type_and_never_by_shape(stack, mesh):
    @agent(owner="a")
    async def choose(ask: Ask) -> Left | Right | None:
        return {"left": Left(), "right": Right()}.get(ask.text)

    await stack.serve(choose)
    outputs = [(await settled(await mesh.publish(Ask(text=text)))).steps[0].output for text in ("right", "left", "")]
    assert outputs == ["test.right", "test.left", None]
    with pytest.raises(RunFailed, match="NO_RESULT"):
        await (await mesh.publish(Ask(text="right"))).result(Left)


async def test_a_context_holds_its_own_run_and_no_other(stack, mesh):
    keys = set()

    @agent(owner="a")
    async def first(ask: Ask) -> Middle:
        return Middle(text=ask.text)

    @agent(owner="b")
    def second(middle: Middle, *, ctx: Context) -> Answer:
        keys.add(ctx.idempotency_key)
        asks, ask, left = ctx.wait(ctx.all(Ask)), ctx.wait(ctx.get(Ask)), ctx.wait(ctx.get(Left))
        return Answer(text=f"{ctx.run_id} {ctx.attempt} {dict(ctx.metadata)} {len(asks)} {ask.text} {left}")

    await stack.serve(first, second)
    runs = [await mesh.publish(Ask(text=f"t{n}"), run_id=f"r{n}", metadata={"n": n}) for n in range(20)]
    for n, run in enumerate(runs):
        assert (await run.result(Answer, timeout=30)).text == f"r{n} 1 {{'n': {n}}} 1 t{n} None"
    assert len(keys) == 20


async def test_emitted_events_go_out_in_order_and_only_if_the_step_succeeds(stack, mesh):
    @agent(owner="a", emits=[Left], errors=[Declined])
    async def split(ask: Ask, ctx: Context) -> None:
        for size in (1, 20_000, 2_000_000):
            ctx.emit(Left(text="é" * size))
        if ask.text == "fail":
            raise Declined(score=0)
        if ask.text == "undeclared":
            ctx.emit(Right())

    @agent(owner="b")
    async def measure(left: Left) -> Answer:
        return Answer(text=str(len(left.text)))

    await stack.serve(split, measure)
    good, failed, wrong = [await settled(await mesh.publish(Ask(text=text))) for text in ("", "fail", "undeclared")]
    assert [len(event.data["text"]) for event in good.events if event.type == "test.left"] == [1, 20_000, 2_000_000]
    assert {event.data["text"] for event in good.events if event.type == "test.answer"} == {"1", "20000", "2000000"}
    assert (len(failed.events), failed.codes) == (1, ["DECLINED"])
    assert (len(wrong.events), wrong.codes) == (1, ["INVALID_OUTPUT"])


async def test_a_replica_takes_no_more_than_its_free_slots(stack, mesh):
    running, release = [], asyncio.Event()

    @agent(owner="a", concurrency=3)
    async def slow(ask: Ask) -> Answer:
        running.append(ask.text)
        await release.wait()
        return Answer()

    await stack.register(slow)
    runs = [await mesh.publish(Ask(text=str(n))) for n in range(10)]
    await stack.serve(slow)
    await until(lambda: len(running) == 3)
    info = await mesh.bus.connection.api(f"CONSUMER.INFO.{mesh.bus.log.stream.name}.slow~input~test~ask")
    assert (info["num_ack_pending"], info["num_pending"], len(running)) == (3, 7, 3)
    release.set()
    await asyncio.gather(*(run.result(Answer, timeout=30) for run in runs))
    assert sorted(running) == [str(n) for n in range(10)]


async def test_agents_that_trigger_each_other_stop_at_the_hop_limit(stack, mesh):
    @agent(owner="a")
    async def ping(left: Left) -> Right:
        return Right()

    @agent(owner="b")
    async def pong(right: Right) -> Left:
        return Left()

    await stack.serve(ping, pong)
    run = await mesh.publish(Left())
    with pytest.raises(RunFailed, match="HOP_LIMIT"):
        await run.result(Answer, timeout=60)
    assert len((await run.show()).steps) == 101


async def test_a_loop_that_branches_stops_long_before_the_hop_limit(stack, mesh):
    @agent(owner="a", emits=[Left], concurrency=2)
    async def again(left: Left, ctx: Context) -> None:
        for _ in range(20):
            ctx.emit(left)

    await stack.serve(again, max_loop_facts=50)
    view = await settled(await mesh.publish(Left()))
    assert (view.status, view.codes) == ("failed", ["HOP_LIMIT"])
    assert len(view.events) < 20**3


async def test_the_time_in_which_other_handlers_block_the_loop_is_not_counted_before_a_handler_starts(stack, mesh):
    ran = []

    @agent(owner="a", emits=[Left])
    async def split(ask: Ask, ctx: Context) -> None:
        for number in range(15):
            ctx.emit(Left(text=str(number)))

    @agent(owner="a", timeout=0.5)
    async def pay(left: Left) -> None:
        ran.append(int(left.text))
        time.sleep(0.1)

    await stack.serve(split, pay)
    assert (await settled(await mesh.publish(Ask()))).status == "completed"
    assert sorted(ran) == list(range(15))


@pytest.mark.parametrize("is_async", [True, False])
async def test_a_handler_that_ended_in_time_keeps_its_result_while_the_loop_is_blocked(stack, mesh, is_async):
    loop, ran = asyncio.get_running_loop(), []

    def plain(ask: Ask) -> Answer:
        ran.append(ask)
        loop.call_soon_threadsafe(time.sleep, 1.2)
        return Answer()

    async def awaited(ask: Ask) -> Answer:
        await asyncio.sleep(0.01)
        return plain(ask)

    await stack.serve(agent(owner="a", timeout=1)(awaited if is_async else plain))
    await (await mesh.publish(Ask())).result(Answer, timeout=30)
    assert len(ran) == 1


async def test_a_handler_that_returns_while_its_task_is_being_cancelled_has_its_result(stack, mesh):
    ran = []

    @agent(owner="a")
    async def pay(ask: Ask) -> Answer:
        ran.append(asyncio.current_task().cancel())
        return Answer()

    await stack.serve(pay)
    await (await mesh.publish(Ask())).result(Answer, timeout=30)
    assert len(ran) == 1
