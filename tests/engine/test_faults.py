"""Services as real processes: killed, frozen, drained and slow."""

import asyncio
import signal

import pytest

from support import settled, until
from support.events import Answer, Ask
from support.killing import renew_while_killing


@pytest.mark.timeout(400)
@pytest.mark.soak
async def test_500_runs_give_500_packages_whatever_is_killed(own_stack, server):
    await renew_while_killing(own_stack, server, lambda name: own_stack.spawn(f"teams.renewal:{name}"))


@pytest.mark.soak
async def test_a_killed_replicas_step_moves_on_with_the_same_key(stack, mesh):
    """The time is the promise itself: with default settings, 10 seconds, though the timeout is an hour."""
    replicas = {process.pid: process for process in [await stack.spawn("teams.slow:held") for _ in range(2)]}
    run = await mesh.publish(Ask())
    [first] = await until(stack.notes)
    replicas.pop(first["pid"]).kill()
    [second] = await until(lambda: stack.notes()[1:], timeout=10)
    assert (second["pid"], second["key"]) == (*replicas, first["key"])
    (stack.folder / "go").touch()
    assert (await run.result(Answer, timeout=30)).text == str(second["pid"])
    assert (await stack.agent("held")).replicas == 1


@pytest.mark.soak
@pytest.mark.parametrize("name", ["awaits", "blocks_a_thread", "blocks_the_loop"])
async def test_handlers_that_outlast_the_acknowledgement_wait_run_once(stack, mesh, name):
    await asyncio.gather(*(stack.spawn(f"teams.slow:{name}", ack_wait=1.5) for _ in range(2)))
    runs = [await mesh.publish(Ask(text="5"), run_id=str(number)) for number in range(8)]
    await asyncio.gather(*(run.result(Answer, timeout=90) for run in runs))
    await stack.caught_up(name)
    assert sorted(note["run"] for note in stack.notes()) == [run.id for run in runs]
    assert len({note["pid"] for note in stack.notes()}) == 2


async def test_a_replica_that_is_frozen_overtaken_and_woken_changes_nothing(stack, mesh):
    frozen = await stack.spawn("teams.slow:held", ack_wait=1)
    run = await mesh.publish(Ask())
    await until(stack.notes)
    frozen.send_signal(signal.SIGSTOP)
    (stack.folder / "go").touch()
    other = await stack.spawn("teams.slow:held", ack_wait=1)
    assert (await run.result(Answer, timeout=30)).text == str(other.pid)
    before = [fact.seq for fact in await stack.facts()]
    frozen.send_signal(signal.SIGCONT)
    await until(lambda: len(stack.notes("ended")) == 2)
    frozen.terminate()
    await until(lambda: frozen.poll() is not None)
    assert [fact.seq for fact in await stack.facts()] == before


async def test_sigterm_finishes_the_work_in_hand_and_takes_no_more(stack, mesh):
    service = await stack.spawn("teams.slow:held")
    first, second = await mesh.publish(Ask()), await mesh.publish(Ask())
    await until(stack.notes)
    service.terminate()
    await until(lambda: "stopping" in service.log.read_text())
    (stack.folder / "go").touch()
    await until(lambda: service.poll() is not None)
    assert service.returncode == 0
    assert [(await run.show()).status for run in (first, second)] == ["completed", "waiting"]
    assert (await stack.agent("held")).backlog == 1


async def test_what_outlasts_the_drain_goes_to_another_replica_at_once(stack, mesh):
    service = await stack.spawn("teams.slow:held", drain_timeout=0.2, ack_wait=600)
    run = await mesh.publish(Ask())
    await until(stack.notes)
    service.terminate()
    await until(lambda: service.poll() is not None)
    assert service.returncode == 0
    (stack.folder / "go").touch()
    await stack.spawn("teams.slow:held", ack_wait=600)
    assert (await settled(run)).status == "completed"


async def test_a_service_waits_for_a_server_that_is_not_there_yet(own_stack, server):
    server.stop()
    service = own_stack.start("serve", "teams.slow:awaits")
    await until(lambda: "waiting: cannot connect" in service.log.read_text())
    server.start()
    await until(lambda: "serving" in service.log.read_text())
    assert await (await own_stack.mesh.publish(Ask(text="0"))).result(Answer, timeout=30) == Answer()
