"""A join's trigger is reserved for the replica that holds its delivery, until that replica closes or releases it."""

import asyncio
import contextlib
from collections import Counter

import pytest

from handfast import AgentError, Context, Escalate, Retry, RunFailed, agent, join
from handfast.bus.consumer import Consumer
from handfast.bus.stream import Stream
from handfast.contracts.errors import WorkerCrashed
from handfast.engine import joins, matcher
from handfast.engine.overruns import Overruns

from support import settled, until
from support.events import Answer, Ask, Left, Middle, Right
from teams.joining import bidder, left


class Declined(AgentError, code="DECLINED"): ...


@pytest.fixture(autouse=True)
def _patient(monkeypatch):
    """On a busy machine, inputs and handlers that are quick must still count as quick."""
    monkeypatch.setattr(matcher, "_LONGEST_RESERVATION", 600)
    monkeypatch.setattr(joins, "_LONGEST_UNRECORDED_CHOICE", 600)


def joining(ran, act=None, **options):
    @join(owner="c", **{"deadline": 600} | options)
    async def both(ask: Ask, one: Left, other: Right, ctx: Context) -> Answer:
        ran.append((ctx.run_id, other.text))
        if act:
            await act(ctx)
        return Answer(text=other.text)

    return both


async def verbs(stack, name="both"):
    return [fact.address.verb or fact.address.label for fact in await stack.facts(agent=name)]


async def gathered(run):
    view = await run.show()
    types = {event.id: event.type for event in view.events}
    return [types[event] for step in view.steps if step.agent == "both" for event in step.gathered]


async def test_a_join_whose_inputs_come_at_once_stores_only_its_outcome(stack, mesh):
    await stack.serve(left, bidder("one"), joining([]))
    run = await mesh.publish(Ask())
    await run.result(Answer, timeout=20)
    await stack.caught_up("both")
    assert await verbs(stack) == ["test.answer"]
    assert await gathered(run) == ["test.left", "test.right"]
    assert [len(row.gathered_sha256) for row in await run.audit(verify=True) if row.agent == "both"] == [2]


@pytest.mark.parametrize("reservation", [0, 0.01, 0.05, 600])
async def test_on_three_replicas_the_handler_runs_once_however_soon_triggers_are_released(
    stack, mesh, monkeypatch, reservation
):
    monkeypatch.setattr(matcher, "_LONGEST_RESERVATION", reservation)
    await stack.serve(left, bidder("one"), bidder("two"))
    ran = []
    for _ in range(3):
        await stack.serve(joining(ran))

    async def lane():
        return [await (await mesh.publish(Ask())).result(Answer, timeout=30) for _ in range(10)]

    await asyncio.gather(*(lane() for _ in range(8)))
    await stack.caught_up("both", "one", "two")
    first = {fact.address.run: fact.address.agent for fact in reversed(await stack.facts(label="test.right"))}
    assert Counter(ran) == Counter(first.items())
    assert len(ran) == 80


async def test_a_replica_that_stops_releases_its_triggers_for_another_to_close(stack, mesh):
    await stack.register(bidder("one"))
    await stack.serve(left)
    async with stack.service(joining(ran := []), drain_timeout=600):
        run = await mesh.publish(Ask())
        inputs = Consumer(mesh.bus.log, "both", "input", "test.ask")

        async def is_delivered():
            return (await inputs._info())["num_ack_pending"]

        await until(is_delivered)
    assert await verbs(stack) == ["gathering"]
    await stack.serve(joining(ran), bidder("one"))
    await run.result(Answer, timeout=20)
    assert (await verbs(stack), len(ran)) == (["gathering", "closed", "test.answer"], 1)


async def test_a_deadline_ends_the_reservation(stack, mesh):
    await stack.register(bidder("one"))
    await stack.serve(left, joining([], deadline=0.5))
    with pytest.raises(RunFailed) as caught:
        await (await mesh.publish(Ask())).result(Answer, timeout=20)
    assert caught.value.code == "DEADLINE_EXCEEDED"


async def test_a_cancellation_ends_the_reservation(stack, mesh):
    await stack.register(bidder("one"))
    await stack.serve(left, joining(ran := []))
    run = await mesh.publish(Ask())
    await run.result(Left, timeout=20)
    await mesh.cancel(run.id)
    await until(lambda: no_backlog(Consumer(mesh.bus.log, "both", "input", "test.ask")))
    assert (await verbs(stack), ran) == (["stopped"], [])


async def no_backlog(consumer):
    return not (await consumer.progress()).backlog


async def test_a_retry_and_a_person_are_given_the_inputs_of_the_first_attempt(stack, mesh):
    async def decline(ctx):
        raise Declined

    ladder = [Retry(attempts=2, delay=0), Escalate("people")]
    await stack.serve(left, bidder("one"), joining(ran := [], decline, errors={Declined: ladder}))
    run = await mesh.publish(Ask(), run_id="r")
    [case] = await until(mesh.inbox)
    assert (await mesh.escalation(case.id)).gathered == {
        "test.left": [{"text": "left"}],
        "test.right": [{"text": "one"}],
    }
    assert (ran, (await verbs(stack))[:3]) == ([("r", "one")] * 2, ["retry", "due", "escalation"])
    await mesh.decide(case.id, result=Answer(text="by hand"))
    await settled(run)
    assert await gathered(run) == ["test.left", "test.right"]


async def test_a_handler_that_waits_shows_its_inputs_and_what_it_waits_for(stack, mesh, monkeypatch):
    monkeypatch.setattr(joins, "_LONGEST_UNRECORDED_CHOICE", 0.05)

    @agent(owner="d", subscribe=False)
    async def teller(middle: Middle) -> None: ...

    await stack.register(teller)
    await stack.serve(left, bidder("one"), joining(ran := [], lambda ctx: ctx.call("teller", Middle())))
    run = await mesh.publish(Ask())
    await until(lambda: no_backlog(Consumer(mesh.bus.log, "both", "deadline", "test.ask")) if ran else None)

    async def waits_for():
        return (await run.show()).steps[-1].waits_for == ["teller"]

    await until(waits_for)
    assert await gathered(run) == ["test.left", "test.right"]
    await stack.serve(teller)
    await run.result(Answer, timeout=20)
    assert len(ran) == 1


@pytest.mark.parametrize("backlog", [0, 20])
async def test_steps_beyond_the_concurrency_are_queued_for_any_replica(stack, mesh, monkeypatch, backlog):
    go, holds_up = asyncio.Event(), Overruns.holds_up

    async def the_rest_are_closed():
        return (await verbs(stack)).count("closed") >= 18

    async def slowly(self, step):
        """A step from the backlog reads the log before it takes its slot, and must be counted meanwhile."""
        await until(the_rest_are_closed)
        return await holds_up(self, step)

    monkeypatch.setattr(Overruns, "holds_up", slowly)
    await stack.register(both := joining(ran := [], lambda _: go.wait(), concurrency=3))
    await stack.serve(left, bidder("one"))
    runs = [await mesh.publish(Ask()) for _ in range(backlog)]
    await stack.caught_up("left", "one")
    await stack.serve(both)
    runs = runs or [await mesh.publish(Ask()) for _ in range(20)]
    await until(the_rest_are_closed)
    await until(lambda: len(ran) == 3)
    go.set()
    await asyncio.gather(*(run.result(Answer, timeout=20) for run in runs))
    assert len(set(ran)) == len(ran) == 20


async def test_after_a_crash_the_handler_has_the_same_key_and_the_same_inputs(stack, mesh):
    await stack.serve(left, bidder("one"), bidder("two"))
    first = await stack.spawn("teams.joining:pay", ack_wait=1)
    run = await mesh.publish(Ask())
    await until(stack.notes)
    first.kill()
    (stack.folder / "go").touch()
    await stack.spawn("teams.joining:pay", ack_wait=1)
    answer = await run.result(Answer, timeout=20)
    before, after = stack.notes()
    assert (before["key"], before["other"]) == (after["key"], after["other"]) == (after["key"], answer.text)


async def test_a_trigger_that_was_acknowledged_without_a_release_is_released_by_its_timer(stack, mesh, monkeypatch):
    async def acknowledge(*_):
        return None

    monkeypatch.setattr(joins, "_LONGEST_SLEEP", 0.2)
    monkeypatch.setattr(joins.JoinDecider, "_on_trigger", acknowledge)
    await stack.serve(left, bidder("one"), joining([]))
    await (await mesh.publish(Ask())).result(Answer, timeout=60)
    assert await verbs(stack) == ["gathering", "closed", "test.answer"]


async def test_many_triggers_in_one_run_share_their_reads_of_it(stack, mesh, monkeypatch):
    monkeypatch.setattr(matcher, "_LONGEST_RESERVATION", 2)

    @agent(owner="d", emits=[Ask])
    async def split(middle: Middle, ctx: Context) -> None:
        for _ in range(600):
            ctx.emit(Ask())

    await stack.register(both := joining(ran := []))
    await stack.serve(split, left, bidder("one"))
    await mesh.publish(Middle())
    await until(lambda: stack.facts(label="test.right"))
    reads, get = Counter(), Stream.get
    monkeypatch.setattr(Stream, "get", lambda self, **request: reads.update([self.connection]) or get(self, **request))
    service = await stack.serve(both)
    await until(lambda: len(ran) == 600, timeout=90)
    assert reads[service._bus.connection] < 10 * 600


async def test_a_step_that_an_agent_handed_back_is_gathered_once_the_agent_has_become_a_join(stack, mesh):
    began = []

    @agent(owner="c", name="both", errors={WorkerCrashed: Retry()})
    async def plain(ask: Ask) -> Answer:
        began.append(ask)
        await asyncio.Event().wait()

    await stack.serve(left, bidder("one"))
    async with stack.service(plain):
        run = await mesh.publish(Ask())
        await until(lambda: began)
    await stack.serve(joining([]))
    assert (await run.result(Answer, timeout=20)).text == "one"


@contextlib.asynccontextmanager
async def busy(mesh):
    """Keep runs going through the join, from when it has found that it is alone."""
    results = []

    async def lane():
        while True:
            results.append(await (await mesh.publish(Ask())).result(Answer, timeout=30))

    async with asyncio.TaskGroup() as group:
        lanes = [group.create_task(lane()) for _ in range(4)]
        await until(lambda: len(results) > 40)
        yield results
        for task in lanes:
            task.cancel()


async def test_a_busy_replica_finds_the_inputs_that_go_to_a_new_one(stack, mesh):
    await stack.serve(left, bidder("one"), joining(ran := []))
    async with busy(mesh) as results:
        await stack.serve(joining(ran))
        before = len(results)
        await until(lambda: len(results) > before + 100)
    assert set(Counter(ran).values()) == {1}


async def test_a_deadline_passes_while_other_triggers_close_at_once(stack, mesh, monkeypatch):
    @agent(owner="b")
    async def choosy(ask: Ask) -> Right:
        if ask.text == "never":
            await asyncio.Event().wait()
        return Right()

    monkeypatch.setattr(matcher, "_LONGEST_RESERVATION", 0.5)  # The trigger is released, so its timer must close it.
    await stack.serve(left, choosy, joining([], deadline=4))
    async with busy(mesh):
        run = await mesh.publish(Ask(text="never"))
        await run.result(Left, timeout=20)
        with pytest.raises(RunFailed) as caught:
            await run.result(Answer, timeout=30)
    assert caught.value.code == "DEADLINE_EXCEEDED"
