"""Services and clients of release 0.2.0 and of today's code work together on one mesh."""

import asyncio
import contextlib
import itertools
import json
import sys
from collections import Counter

import pytest

from handfast.bus.log import MOST_CONSUMERS
from handfast.core.facts import CALL, addressed, matching

from support import EarlierStack, Stack, run_command, settled, until
from teams.releases import Done, ForApproval, ForCaller, ForFallback, ForFlow, ForTraffic, Gathered


def serve(stack, *names, **settings):
    return stack.spawn(*(f"teams.releases:{name}" for name in names), **settings)


async def stop(process):
    process.terminate()
    await until(lambda: process.poll() is not None)


async def escalation_of(mesh, run_id):
    [case] = await until(lambda: mesh.inbox(run_id=run_id))
    return case


def noted(stack, what, run_id):
    return [note for note in stack.notes(what) if note["run"] == run_id]


async def check_every_way_to_answer(stack, given, failure="BROKEN"):
    """Have `worker` succeed, fail, retry and escalate, and be cancelled, behind whoever takes this type of event."""
    mesh, hows = stack.mesh, ("plain", "fail", "retry", "ask", "hang")
    runs = {how: await mesh.publish(given(how=how), run_id=f"{given.__name__}-{how}") for how in hows}
    await mesh.decide((await escalation_of(mesh, runs["ask"].id)).id, result={"text": "decided"})
    hanging = runs.pop("hang")
    await until(lambda: noted(stack, "began", hanging.id))
    await mesh.cancel(hanging.id)
    answers = {how: (await run.result(Done, timeout=30)).text for how, run in runs.items()}
    assert answers == {"plain": "plain", "fail": failure, "retry": "retry", "ask": "decided"}
    keys = {how: [note["key"] for note in noted(stack, "began", run.id)] for how, run in runs.items()}
    assert {how: len(given) for how, given in keys.items()} == {"plain": 1, "fail": 1, "retry": 2, "ask": 1}
    assert len(set(keys["retry"])) == 1
    assert [(await settled(run)).status for run in runs.values()] == ["completed"] * 4
    assert (await settled(hanging)).status == "cancelled"
    await stack.caught_up("worker")


async def test_the_old_stack_runs_the_old_code(old, checkout):
    program = "import handfast; print(handfast.__file__)"
    done = await run_command(sys.executable, "-c", program, env=old.environment(), cwd=old.folder)
    assert done.out.startswith(str(checkout))


async def test_a_new_flow_and_a_new_call_use_an_old_agent(old, new):
    await serve(old, "worker")
    await serve(new, "route", "caller")
    await check_every_way_to_answer(new, ForFlow)
    await check_every_way_to_answer(new, ForCaller)


async def test_an_old_flow_and_an_old_call_and_an_old_fallback_use_a_new_agent(old, new):
    await serve(new, "worker")
    await serve(old, "route", "caller", "deputy", "detour")
    await check_every_way_to_answer(new, ForFlow)
    await check_every_way_to_answer(new, ForCaller)
    await check_every_way_to_answer(new, ForFallback, failure="AWAY")


async def test_a_new_agent_that_a_new_flow_called_falls_back_to_an_old_agent(old, new):
    await serve(old, "worker")
    await serve(new, "deputy", "detour")
    await check_every_way_to_answer(new, ForFallback, failure="AWAY")


async def test_an_old_join_gathers_from_a_new_flow(old, new, mesh):
    await serve(new, "worker", "checked")
    await serve(old, "gather")
    good, bad = [await mesh.publish(ForApproval(how=how)) for how in ("plain", "fail")]
    await mesh.decide((await escalation_of(mesh, good.id)).id, result={"approved": True})
    assert (await good.result(Gathered, timeout=30)).text == "true after"
    assert (await settled(bad)).codes == ["BROKEN", "INPUT_FAILED"]


@pytest.fixture(params=["an old client with a new flow", "a new client with an old flow"])
async def client(request, old, new):
    """Return a function that runs a command of one release, while the other release serves a flow."""
    commands, service = (old, new) if request.param.startswith("an old") else (new, old)
    await serve(service, "worker", "checked")

    async def run(*arguments, data=None):
        done = await commands.cli(*arguments, stdin=json.dumps(data).encode())
        assert done.status == 0, done
        return done

    return run


async def test_a_client_publishes_shows_decides_and_gets_the_result(client, mesh):
    command = ("publish", "release.for_approval", "-", "--run-id", "r", "--wait", "release.done", "--json")
    waiting = asyncio.create_task(client(*command, data={"how": "plain"}))
    await escalation_of(mesh, "r")
    shown, inbox = await asyncio.gather(client("show", "r", "--json"), client("inbox", "--json"))
    assert [(step["agent"], step["status"]) for step in shown.json["steps"]] == [("checked", "waiting")]
    await client("decide", inbox.json[0]["id"], "--result", "-", data={"approved": True})
    assert "true after" in (await waiting).out
    assert (await client("show", "r", "--json")).json["status"] == "completed"


async def test_a_client_cancels_a_run_that_waits_for_a_person_or_an_agent(client, new, mesh):
    asking, hanging = [await mesh.publish(ForApproval(how=how)) for how in ("plain", "hang")]
    await escalation_of(mesh, asking.id)
    await until(lambda: noted(new, "began", hanging.id))
    await asyncio.gather(client("cancel", asking.id), client("cancel", hanging.id))
    shown = await asyncio.gather(client("show", asking.id, "--json"), client("show", hanging.id, "--json"))
    assert [done.json["status"] for done in shown] == ["cancelled", "cancelled"]
    await new.caught_up("worker")  # The handler that hangs has been cancelled.

    async def nothing_is_left():
        calls = [call for run in (asking, hanging) for call in (await run.tree()).calls.values()]
        return all(call.end for call in calls) and not await mesh.inbox_size()

    await until(nothing_is_left)


async def test_a_run_that_an_old_client_cancels_while_the_new_services_are_down_does_no_more_work(old, new, mesh):
    worker, flow = await serve(new, "worker"), await serve(new, "checked")
    asking = await mesh.publish(ForApproval(how="plain"))
    await escalation_of(mesh, asking.id)
    await stop(worker)
    queued = await mesh.publish(ForApproval(how="plain"))
    await until(lambda: new.facts(run=queued.id, kind=addressed(CALL, "worker")))
    await stop(flow)
    await asyncio.gather(old.cli("cancel", asking.id), old.cli("cancel", queued.id))
    await serve(new, "worker", "checked")
    await new.caught_up("worker")
    assert noted(new, "began", queued.id) == []
    assert await mesh.inbox() == []


async def test_a_client_redrives_a_failed_flow(client, new, mesh):
    run = await mesh.publish(ForApproval(how="mend"))
    assert (await settled(run)).codes == ["BROKEN"]
    (new.folder / run.id).touch()
    await client("redrive", run.id)
    await mesh.decide((await escalation_of(mesh, run.id)).id, result={"approved": True})
    assert (await run.result(Done, timeout=30)).text == "true after"


@contextlib.asynccontextmanager
async def steady_traffic(stack):
    """Keep four runs going. On leaving, check that each run did each piece of work once."""
    finished, numbers, is_over = [], itertools.count(), False

    async def lane():
        while not is_over:
            run = await stack.mesh.publish(ForTraffic(items=["a", "b", "c"]), run_id=f"r{next(numbers)}")
            await run.result(Done, timeout=40)
            finished.append(run.id)

    async def some_more_runs():
        wanted = len(finished) + 8
        await until(lambda: len(finished) >= wanted)

    async with asyncio.TaskGroup() as group:
        for _ in range(4):
            group.create_task(lane())
        yield some_more_runs
        is_over = True
    worked = Counter((note["run"], note["how"]) for note in stack.notes("worked"))
    assert worked == Counter(itertools.product(finished, ["first", "a", "b", "c", "last"]))


async def reads_format_2(mesh, name):
    return (await mesh.registry.refresh()).reads_format_2(name)


async def test_an_agent_is_upgraded_under_traffic(old, new, mesh):
    before = await serve(old, "worker")
    await serve(new, "traffic")
    async with steady_traffic(new) as some_more_runs:
        await some_more_runs()
        after = await serve(new, "worker")
        await until(lambda: after.pid in {note["pid"] for note in new.notes()})
        await some_more_runs()
        assert not await reads_format_2(mesh, "worker")
        await stop(before)
        await until(lambda: reads_format_2(mesh, "worker"))
        await some_more_runs()


@pytest.mark.parametrize("ending", ["terminate", "kill"])
async def test_a_flow_is_upgraded_under_traffic(old, new, mesh, ending):
    """The new replica idles until the old one has gone. Only the new one stores requests."""
    requests = matching(kind=addressed(CALL, "worker"), agent="traffic")
    await serve(new, "worker")
    before = await serve(old, "traffic", ack_wait=2, drain_timeout=1)
    async with steady_traffic(new) as some_more_runs:
        await some_more_runs()
        await serve(new, "traffic", ack_wait=2)
        await some_more_runs()
        assert await mesh.bus.log.addresses(requests) == []
        getattr(before, ending)()
        await until(lambda: reads_format_2(mesh, "traffic"))
        await some_more_runs()
    assert await mesh.bus.log.addresses(requests)


async def test_a_join_is_upgraded_under_traffic_and_an_old_client_reads_its_steps(old, new, mesh):
    await serve(new, "worker", "traffic")
    before = await serve(old, "tally")
    async with steady_traffic(new) as some_more_runs:
        await some_more_runs()
        after = await serve(new, "tally")
        await some_more_runs()
        assert {note["pid"] for note in new.notes("tallied")} == {before.pid}
        await stop(before)
        await until(lambda: after.pid in {note["pid"] for note in new.notes("tallied")})
        await some_more_runs()
    await new.caught_up("tally")
    runs = {note["run"] for note in new.notes("worked")}
    assert Counter(note["run"] for note in new.notes("tallied")) == Counter(runs)
    unclosed = next(fact for fact in await new.facts(kind="out", agent="tally") if fact.choice)
    assert (await old.cli("show", unclosed.address.run, "--json")).json["status"] == "completed"


@pytest.mark.parametrize("how", ["admin upgrade", "a service"])
async def test_a_log_that_the_old_release_created_gets_room_for_more_than_1000_consumers(
    server, tmp_path, checkout, how
):
    new = Stack(tmp_path, url=server.url)
    old = EarlierStack(new, checkout)
    assert (await old.cli("runs")).status == 0
    async with new:
        log = new.mesh.bus.log.stream
        assert (await log.info())["config"]["max_consumers"] <= 0
        if how == "a service":
            await serve(new, "worker")
        else:
            assert "now has room" in (await new.cli("admin", "upgrade")).out
        await serve(old, "caller")  # The old release still starts, and leaves the limit as it is.
        assert (await log.info())["config"]["max_consumers"] == MOST_CONSUMERS
        for number in range(1001):
            config = {"durable_name": f"c{number}", "ack_policy": "explicit", "mem_storage": True}
            request = {"stream_name": log.name, "config": config}
            await new.mesh.bus.connection.api(f"CONSUMER.CREATE.{log.name}.c{number}", request)
        assert (await log.info())["state"]["consumer_count"] > 1000
