"""Joins on a real server."""

import asyncio
import re
from collections import Counter

import pytest

from handfast import AgentError, Context, Event, RunFailed, agent, join
from handfast.core.facts import matching

from support import settled, step_when, until
from support.events import Answer, Ask, Left, Middle, Right


class Broken(AgentError, code="BROKEN"): ...


class Other(Event, name="test.other"): ...


@agent(owner="a")
async def left(ask: Ask) -> Left:
    return Left(text=ask.text)


@agent(owner="b", errors=[Broken])
async def first_half(ask: Ask) -> Middle | Other | None:
    if ask.text == "fail early":
        raise Broken
    return {"none early": None, "other": Other()}.get(ask.text, Middle(text=ask.text))


@agent(owner="b", errors=[Broken])
async def second_half(middle: Middle) -> Right | None:
    if middle.text == "fail":
        raise Broken
    return None if middle.text == "none" else Right(text=middle.text)


def joining(annotation, deadline=3600, **options):
    def both(ask: Ask, one: Left, other: annotation) -> Answer:
        texts = [item.text for item in other] if isinstance(other, list) else other and other.text
        return Answer(text=f"{ask.text} {one.text} {texts}")

    return join(owner="c", deadline=deadline, **options)(both)


def bidder(name):
    @agent(owner="b", name=name, errors=[Broken])
    async def bid(ask: Ask) -> Right:
        if name in ask.text:
            raise Broken
        return Right(text=name)

    return bid


async def answer(mesh, text=""):
    return (await (await mesh.publish(Ask(text=text))).result(Answer, timeout=20)).text


async def past_deadline(run, mesh, deadline):
    started = (await run.show()).started.timestamp()
    await until(lambda: mesh.bus.log.stream.now() > started + deadline + 0.05)


async def test_uneven_branches_are_matched_by_type_on_two_replicas(stack, mesh):
    await stack.serve(left, first_half, second_half, joining(Right))
    await stack.serve(joining(Right))
    assert await asyncio.gather(*(answer(mesh, str(n)) for n in range(50))) == [f"{n} {n} {n}" for n in range(50)]
    assert len(await stack.facts(label="test.answer")) == 50


ENDS = ["none early", "none", "other", "fail early", "fail"]


async def test_an_optional_input_is_settled_as_soon_as_its_branch_ends(stack, mesh):
    await stack.serve(left, first_half, second_half, joining(Right | None))
    for text in ENDS:
        run = await mesh.publish(Ask(text=text))
        assert (await run.result(Answer, timeout=20)).text == f"{text} {text} None"
        view = await settled(run)
        assert (view.status, any(step.absorbed for step in view.steps)) == ("completed", text.startswith("fail"))


async def test_a_required_input_that_cannot_come_fails_the_join_without_waiting_for_the_others(stack, mesh):
    await stack.register(left)
    await stack.serve(first_half, second_half, joining(Right))
    for text in ENDS:
        with pytest.raises(RunFailed, match="in both with INPUT_FAILED: test.right cannot come") as failed:
            await answer(mesh, text)
        assert ("_half failed with BROKEN" in failed.value.reason) == text.startswith("fail")


async def test_an_input_that_nobody_produces_is_settled_at_once(stack, mesh):
    await stack.serve(joining(Right))
    with pytest.raises(RunFailed, match="no agent produces it"):
        await answer(mesh)


async def test_a_branch_that_is_deployed_after_the_join_still_settles_it(stack, mesh):
    await stack.serve(left, joining(Right | None))
    assert await answer(mesh, "x") == "x x None"
    await stack.register(first_half, second_half)
    run = await mesh.publish(Ask(text="other"))
    await step_when(run, "left", "completed")
    await stack.serve(first_half)
    assert (await run.result(Answer, timeout=20)).text == "other other None"


async def test_a_failure_that_feeds_no_input_is_not_absorbed(stack, mesh):
    @agent(owner="d")
    async def bystander(ask: Ask) -> Other:
        raise ValueError

    await stack.serve(left, bystander, bidder("one"), joining(Right))
    run = await mesh.publish(Ask())
    assert await run.result(Answer, timeout=20)
    assert (await settled(run)).status == "failed"


async def test_results_that_arrive_before_the_joins_service_starts(stack, mesh):
    await stack.register(joining(Right))
    await stack.serve(left, first_half, second_half)
    run = await mesh.publish(Ask(text="x"))
    await run.result(Right, timeout=20)
    await run.result(Left, timeout=20)
    assert (await run.show()).waiting_on == ["both"]
    await stack.serve(joining(Right))
    assert (await run.result(Answer, timeout=20)).text == "x x x"


async def test_at_the_deadline_an_optional_input_is_none_and_its_late_result_changes_nothing(stack, mesh):
    await stack.register(bidder("slow"))
    await stack.serve(left, joining(Right | None, deadline=1.5))
    run = await mesh.publish(Ask(text="x"))
    assert (await run.result(Answer, timeout=20)).text == "x x None"
    assert (await run.show()).waiting_on == ["slow"]
    await stack.serve(bidder("slow"))
    view = await settled(run)
    assert [event.type for event in view.events] == ["test.ask", "test.left", "test.answer", "test.right"]
    assert (view.status, len(await stack.facts(kind="to"))) == ("completed", 1)


async def test_at_the_deadline_a_required_input_fails_the_join(stack, mesh):
    await stack.register(bidder("gone"))
    await stack.serve(left, joining(Right, deadline=1))
    with pytest.raises(RunFailed, match=r"DEADLINE_EXCEEDED: .*test.right \(waited for gone\)"):
        await answer(mesh)


async def test_a_deadline_that_passes_while_the_join_is_down_counts_only_what_came_in_time(stack, mesh):
    await stack.register(joining(Right, deadline=2))
    await stack.serve(left)
    async with stack.service(bidder("one")):
        in_time = await mesh.publish(Ask(text="x"))
        await in_time.result(Right, timeout=20)
    too_late = await mesh.publish(Ask(text="y"))
    await past_deadline(too_late, mesh, 2)
    await stack.serve(bidder("one"))
    await too_late.result(Right, timeout=20)
    await stack.serve(joining(Right, deadline=2))
    assert (await in_time.result(Answer, timeout=20)).text == "x x one"
    with pytest.raises(RunFailed, match="DEADLINE_EXCEEDED"):
        await too_late.result(Answer, timeout=20)


@pytest.mark.soak
async def test_more_triggers_than_there_are_timers_all_meet_their_deadline(stack, mesh):
    await stack.register(left, bidder("gone"))
    await stack.serve(joining(Right, deadline=2))
    await asyncio.gather(*(mesh.publish(Ask()) for _ in range(600)))

    async def all_failed():
        return len(await mesh.bus.log.addresses(matching(kind="out", agent="both", label="_failed"))) == 600

    assert await until(all_failed)


async def test_a_list_gathers_from_every_producer(stack, mesh):
    await stack.serve(left, bidder("one"), bidder("two"), bidder("three"), joining(list[Right]))
    assert sorted(re.findall(r"\w+", await answer(mesh))) == ["one", "three", "two"]
    assert await answer(mesh, "one two") == "one two one two ['three']"
    assert await answer(mesh, "one two three") == "one two three one two three []"


async def test_a_quorum_closes_a_list_early_and_fails_when_it_cannot_be_met(stack, mesh):
    await stack.register(bidder("three"))
    await stack.serve(left, bidder("one"), bidder("two"), joining(list[Right], quorum=2))
    assert await answer(mesh) in ("  ['one', 'two']", "  ['two', 'one']")
    await stack.serve(bidder("three"))
    with pytest.raises(RunFailed, match="INPUT_FAILED: 1 more of 2 test.right"):
        await answer(mesh, "one two")


async def test_each_of_many_triggers_in_one_run_gets_its_own_inputs(stack, mesh):
    @agent(owner="d", emits=[Ask])
    async def split(other: Other, ctx: Context) -> None:
        for number in range(40):
            ctx.emit(Ask(text=str(number)))

    await stack.serve(split, left, first_half, second_half, joining(Right))
    view = await settled(await mesh.publish(Other()))
    answers = [event.data["text"] for event in view.events if event.type == "test.answer"]
    assert sorted(answers) == sorted(f"{n} {n} {n}" for n in range(40))


async def test_in_a_loop_an_input_belongs_to_its_nearest_trigger(stack, mesh):
    @agent(owner="d")
    async def revise(ask: Ask) -> Ask | Right:
        return Right(text=ask.text) if len(ask.text) == 3 else Ask(text=ask.text + "x")

    await stack.serve(left, revise, joining(Right | None))
    run = await mesh.publish(Ask(text="x"))
    answers = sorted(event.data["text"] for event in (await settled(run)).events if event.type == "test.answer")
    assert answers == ["x x None", "xx xx None", "xxx xxx xxx"]


async def test_one_join_can_feed_another(stack, mesh):
    @join(owner="d", deadline=3600)
    async def outer(ask: Ask, inner: Answer, also: Left) -> Middle:
        return Middle(text=f"[{inner.text}] {also.text}")

    await stack.serve(left, bidder("one"), joining(Right), outer)
    assert (await (await mesh.publish(Ask(text="x"))).result(Middle, timeout=20)).text == "[x x one] x"


async def test_show_says_whom_a_join_waits_for(stack, mesh):
    await stack.register(bidder("gone"))
    await stack.serve(left, joining(Right))
    run = await mesh.publish(Ask())
    await run.result(Left, timeout=20)
    view = await run.show()
    assert view.waiting_on == ["gone"]
    assert (view.steps[-1].waits_for, view.steps[-1].replicas) == (["gone"], 1)
    assert (view.steps[-1].deadline - view.started).total_seconds() == pytest.approx(3600, abs=1)


async def test_replicas_with_different_inputs_each_run_with_what_their_own_contract_needs(stack, mesh):
    @join(owner="c", name="both", deadline=3600)
    def old(ask: Ask, one: Left) -> Answer:
        return Answer(text="old")

    await stack.serve(left, bidder("one"), old)
    await stack.serve(joining(Right | None))
    assert set(await asyncio.gather(*(answer(mesh, "x") for _ in range(60)))) <= {"old", "x x one"}
    closings = Counter(fact.address.run for fact in await stack.facts(kind="to", agent="both"))
    assert max(closings.values(), default=0) < 20


async def test_a_later_retirement_does_not_change_a_finished_run(stack, mesh):
    await stack.serve(left, first_half, second_half, joining(Right | None))
    run = await mesh.publish(Ask(text="fail early"))
    assert (await settled(run)).status == "completed"
    await mesh.retire("second_half")
    assert (await run.show()).status == "completed"


async def test_a_long_list_is_whole_and_its_run_is_not_read_for_each_item(stack, mesh, monkeypatch):
    @agent(owner="d", emits=[Middle])
    async def split(ask: Ask, ctx: Context) -> None:
        for number in range(400):
            ctx.emit(Middle(text=str(number)))

    @agent(owner="d", concurrency=1)
    async def each(middle: Middle) -> Right:
        return Right(text=middle.text)

    await stack.serve(left, split, each)
    log, reads = (await stack.serve(joining(list[Right])))._bus.log, []
    monkeypatch.setattr(log, "read", lambda *given, read=log.read: reads.append(given) or read(*given))
    assert await answer(mesh) == f"  {[str(number) for number in range(400)]}"
    assert len(reads) < 40
