"""Release 0.2.0 knows nothing of order, fairness, undos or reminders, and goes on beside agents that use them."""

import asyncio
import itertools
from collections import Counter

import pytest
from test_side_by_side import check_every_way_to_answer, escalation_of, noted, serve, steady_traffic, stop

from handfast.core.undo import is_at_rest

from support import until
from teams.releases import Entry, ForCaller, ForFallback, ForFlow, ForTrip, Gathered, Order

SAGA = [f"teams.sagas:{name}" for name in ("reserve", "book", "pay")]


async def at_rest(run):
    async def is_over():
        tree = await run.tree()
        return tree.cancellation and is_at_rest(tree)

    await until(is_over, timeout=30)


def undone(stack, run):
    return [note["by"] for note in noted(stack, "undone", run.id)]


async def succeeds(stack, *arguments, **options):
    done = await stack.cli(*arguments, **options)
    assert done.status == 0, done
    return done


async def test_old_services_and_clients_read_the_registry_and_the_runs(old, new, mesh):
    running = await serve(old, "worker")
    await new.spawn(*SAGA, "teams.sagas:trip")
    started_later = await serve(old, "receipt", "notify")
    plain, declined, asking = [await mesh.publish(Order(how=how)) for how in ("plain", "declined", "ask")]
    trip = await mesh.publish(ForTrip(how="fail"))
    assert (await plain.result(Gathered, timeout=30)).text == "plain"
    await asyncio.gather(at_rest(declined), at_rest(trip))
    assert undone(new, declined) == ["book", "reserve"]
    assert [note["how"] for note in noted(new, "worked", trip.id)] == ["there", "back from there"]
    case = await escalation_of(mesh, asking.id)
    await until(lambda: len(new.notes("told")) >= 3)
    assert {note["id"] for note in new.notes("told")} == {case.id}

    agents = {one["name"] for one in (await succeeds(old, "agents", "--json")).json}
    assert agents == {"worker", "receipt", "notify", "reserve", "book", "pay", "trip"}
    expected = {plain.id: "completed", declined.id: "cancelled", trip.id: "cancelled", asking.id: "waiting"}
    assert {one["run_id"]: one["status"] for one in (await succeeds(old, "runs", "--json")).json} == expected
    assert {run: (await old.cli("show", run, "--json")).json["status"] for run in expected} == expected
    assert [one["id"] for one in (await succeeds(old, "inbox", "--json")).json] == [case.id]
    await succeeds(old, "decide", case.id, "--result", "-", stdin=b'{"how": "decided"}')
    assert (await asking.result(Gathered, timeout=30)).text == "decided"
    assert (running.poll(), started_later.poll()) == (None, None)


async def test_an_old_flow_and_an_old_call_and_an_old_fallback_use_an_ordered_agent(old, new):
    await new.spawn("teams.ordered:worker")
    await serve(old, "route", "caller", "deputy", "detour")
    await check_every_way_to_answer(new, ForFlow)
    await check_every_way_to_answer(new, ForCaller)
    await check_every_way_to_answer(new, ForFallback, failure="AWAY")
    assert len(await new.facts(kind="go", agent="worker")) == 15


async def test_a_cancellation_by_an_old_client_leads_to_undos(old, new, mesh):
    await serve(new, "worker")
    await new.spawn(*SAGA, "teams.sagas:trip")
    order, trip = await mesh.publish(Order(how="ask")), await mesh.publish(ForTrip(how="ask"))
    for run in (order, trip):
        await escalation_of(mesh, run.id)
        await succeeds(old, "cancel", run.id)
        await at_rest(run)
    assert undone(new, order) == ["book", "reserve"]
    assert [note["how"] for note in noted(new, "worked", trip.id)] == ["there", "back from there"]
    assert await mesh.inbox() == []


async def test_a_step_that_an_old_client_cuts_off_is_put_to_a_person(old, new, mesh):
    """That client stops every open step, and so leaves no attempt to finish."""
    await new.spawn(*SAGA)
    run = await mesh.publish(Order(how="slow"))
    await until(lambda: new.notes("booking"))
    await succeeds(old, "cancel", run.id)
    case = await escalation_of(mesh, run.id)
    assert (case.agent, case.code) == ("book", "CANNOT_UNDO")
    await mesh.decide(case.id, result=None)
    await at_rest(run)
    assert undone(new, run) == ["reserve"]


async def test_an_old_client_that_cancels_a_run_again_does_not_stop_its_undos(old, new, mesh):
    await new.spawn(*SAGA)
    run = await mesh.publish(Order(how="slow undo"))
    await escalation_of(mesh, run.id)
    await mesh.cancel(run.id)
    await until(lambda: new.notes("unbooking"))
    await old.cli("cancel", run.id)
    (new.folder / "go").touch()
    await at_rest(run)
    assert undone(new, run) == ["book", "reserve"]


async def test_an_old_client_lists_the_inbox_while_an_undo_waits_for_a_person(old, new, mesh):
    await new.spawn(*SAGA)
    run, other = await mesh.publish(Order(how="stubborn")), await mesh.publish(Order(how="ask"))
    case, other_case = await escalation_of(mesh, run.id), await escalation_of(mesh, other.id)
    assert other_case.id in [one["id"] for one in (await succeeds(old, "inbox", "--json")).json]
    assert (await old.cli("show", run.id, "--json")).json["status"] == "cancelled"
    assert [one.id for one in await mesh.inbox(run_id=run.id)] == [case.id]
    await mesh.decide(case.id, result=None)
    await at_rest(run)
    assert undone(new, run) == ["reserve"]


async def test_an_old_subscriber_is_replaced_by_an_ordered_one_under_traffic(old, new, mesh):
    published, is_over = [], False

    async def traffic():
        for number in itertools.takewhile(lambda _: not is_over, itertools.count()):
            await mesh.publish(Entry(account="abc"[number % 3], number=number))
            published.append(number)
            await asyncio.sleep(0.03)  # The load itself.

    async def some_more():
        wanted = len(published) + 20
        await until(lambda: len(new.notes("posted")) >= wanted)

    before = await serve(old, "post")
    async with asyncio.TaskGroup() as group:
        group.create_task(traffic())
        await some_more()
        await new.spawn("teams.ordered:post")
        await some_more()
        await stop(before)
        first_in_order = len(published) + 1
        await some_more()
        await some_more()
        is_over = True
    await until(lambda: len(new.notes("posted")) >= len(published))
    await new.caught_up("post")
    assert Counter(note["number"] for note in new.notes("posted")) == Counter(published)
    for account in "abc":
        numbers = [note["number"] for note in new.notes("posted") if note["account"] == account]
        since = [number for number in numbers if number >= first_in_order]
        assert len(since) > 10
        assert since == sorted(since)


@pytest.mark.parametrize("caller", ["old", "new"])
async def test_an_old_agent_that_a_flow_calls_is_replaced_by_an_ordered_one_under_traffic(old, new, caller):
    before = await serve(old, "worker")
    await serve(old if caller == "old" else new, "traffic")
    async with steady_traffic(new) as some_more_runs:
        await some_more_runs()
        after = await new.spawn("teams.ordered:worker")
        await some_more_runs()
        await stop(before)
        await some_more_runs()
    assert {note["pid"] for note in new.notes("worked")} == {before.pid, after.pid}
