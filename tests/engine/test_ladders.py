"""Each rung and each built-in code across real processes, with the service killed in the middle."""

import asyncio
import signal
import subprocess
import sys
from collections import Counter

import pytest

from handfast import Event
from handfast.bus.server import child
from handfast.engine.publisher import Start

from support import TESTS, restart, settled, until
from support.events import Answer, Ask, Left, Right
from teams import crashing, fatal_flow, ladders


class Wordy(Event, name="test.count"):
    count: str


class Newer(Event, name="test.count", version=2):
    count: int


@pytest.mark.soak
async def test_each_built_in_code_climbs_its_ladder_through_kills(own_stack, server):
    stack, mesh = own_stack, own_stack.mesh
    targets = [f"teams.ladders:{name}" for name in ("faulty", "picky", "late", "starved")]
    events = {code.code: Ask(text=code.code) for code in ladders.CODES} | {
        "DEADLINE_EXCEEDED": Left(),
        "INPUT_FAILED": Right(),
        "INVALID_INPUT": Wordy(count="many"),
        "NO_CONVERTER": Newer(count=1),
    }
    await stack.register(ladders.absent)
    service = await stack.spawn(*targets)
    # The gate would refuse the two wrong counts, so they are stored as a publisher that does not register would.
    runs = {code: mesh.run(code) for code in events}
    for code, event in events.items():
        await mesh.publisher.start_run(Start(code), event.__event__, event.model_dump_json().encode())

    async def all_wait_to_retry():
        waits = await stack.facts(kind="wait")
        return {fact.address.run for fact in waits if fact.address.verb == "retry"} == set(events)

    async def all_escalated():
        return found if len(found := await mesh.inbox()) == len(events) else None

    await until(all_wait_to_retry)
    service.kill()
    restart(server)
    service = await stack.spawn(*targets)
    cases = await until(all_escalated)
    service.kill()
    assert {case.run_id: case.code for case in cases} == {code: code for code in events}
    assert Counter(note["attempt"] for note in stack.notes()) == {1: 4, 2: 4}
    for case in cases:
        await mesh.decide(case.id, result=Answer(text=case.code))
    await stack.spawn(*targets)
    assert [(await run.result(Answer, timeout=30)).text for run in runs.values()] == list(events)


@pytest.mark.soak
async def test_a_fallback_and_an_open_breaker_survive_the_death_of_both_services(stack, mesh):
    targets = ["teams.ladders:primary", "teams.ladders:backup"]
    services = await asyncio.gather(*(stack.spawn(target, ack_wait=1) for target in targets))
    first = await mesh.publish(Ask())
    await until(lambda: stack.notes("backup"))
    for service in services:
        service.kill()
    (stack.folder / "go").touch()
    await asyncio.gather(*(stack.spawn(target, ack_wait=1) for target in targets))
    second = await mesh.publish(Ask())
    steps = [(await settled(run)).steps[0] for run in (first, second)]
    assert [(step.answered_by, step.history[0].code) for step in steps] == [
        ("backup", "DOWN"),
        ("backup", "CIRCUIT_OPEN"),
    ]
    assert len(stack.notes("primary")) == 1


async def supervise(stack, done, *targets):
    """Start the service again whenever it dies, until the condition holds. Returns how many times it died."""
    services = [stack.start("serve", *targets, ack_wait=1)]

    async def check():
        if services[-1].poll() is not None:
            services.append(stack.start("serve", *targets, ack_wait=1))
        return await done()

    await until(check, timeout=120)
    return len(services) - 1


@pytest.mark.soak
async def test_a_message_that_kills_its_worker_is_set_aside_and_blocks_nothing(stack, mesh):
    await stack.register(ladders.by_default, ladders.neighbour)
    poison = await mesh.publish(Ask(text="poison"), run_id="poison")
    for _ in range(20):
        await mesh.publish(Ask())

    async def all_over():
        return all(run.status != "waiting" for run in await mesh.runs())

    assert await supervise(stack, all_over, "teams.ladders:by_default", "teams.ladders:neighbour") >= 5
    assert sum(note["run"] == "poison" for note in stack.notes()) <= 5
    assert Counter(run.status for run in await mesh.runs()) == {"completed": 20, "failed": 1}
    view = await poison.show()
    assert (view.codes, view.events[0].data) == (["WORKER_CRASHED"], {"text": "poison"})
    assert {step.agent: step.status for step in view.steps} == {"by_default": "failed", "neighbour": "completed"}


@pytest.mark.soak
async def test_a_long_step_outlives_any_number_of_fatal_messages_beside_it(stack, mesh):
    await stack.register(ladders.by_default, ladders.patient)
    innocent = await mesh.publish(Left(), run_id="innocent")
    poisons = [await mesh.publish(Ask(text="poison"), run_id=f"poison{number}") for number in range(2)]

    async def on_its_last_try_or_failed():
        [step] = (await innocent.tree()).steps
        if step.crashes == 2 and step.journal[-1].address.verb == "started" and len(poisons) == 2:
            poisons.append(await mesh.publish(Ask(text="poison"), run_id="poison2"))
        if step.crashes == 3 and step.journal[-1].address.verb == "started" and len(poisons) == 3:
            poisons.append(await mesh.publish(Ask(text="poison"), run_id="poison3"))
            (stack.folder / "go").touch()
        return not step.is_open()

    await supervise(stack, on_its_last_try_or_failed, "teams.ladders:by_default", "teams.ladders:patient")
    assert (len(poisons), (await innocent.show()).status) == (4, "completed")


@pytest.mark.soak
async def test_a_message_that_kills_a_flows_service_is_set_aside(stack, mesh):
    await stack.register(fatal_flow.flow)
    poison, harmless = [await mesh.publish(Ask(text=text)) for text in ("poison", "harmless")]

    async def all_over():
        return all(run.status != "waiting" for run in await mesh.runs())

    assert 5 <= await supervise(stack, all_over, "teams.fatal_flow") <= 6
    assert (await poison.show()).codes == ["WORKER_CRASHED"]
    assert (await harmless.result(Answer, timeout=0)).text == "harmless!"


async def test_a_policy_for_crashes_applies_from_the_first(stack, mesh):
    await stack.register(ladders.at_most_once)
    await mesh.publish(Ask(text="poison"))
    assert await supervise(stack, mesh.inbox, "teams.ladders:at_most_once") == 1
    assert ([case.code for case in await mesh.inbox()], len(stack.notes())) == (["WORKER_CRASHED"], 1)


@pytest.mark.soak
@pytest.mark.timeout(500)
@pytest.mark.skipif(sys.platform != "linux", reason="forks a process that has used the event loop's modules")
async def test_a_crash_at_every_boundary_still_ends_the_run_once(stack, mesh):
    (stack.folder / "crashed").mkdir()
    await stack.register(
        crashing.emitter, crashing.climber, crashing.backup, crashing.notifier, crashing.gather, crashing.pair
    )
    run = await mesh.publish(Ask())
    with (stack.folder / "supervisor.log").open("w") as log:
        command, environment = [sys.executable, "-m", "teams.crashing"], stack.environment(ack_wait=0.5)
        supervisor = child.spawn(command, env=environment, cwd=TESTS, stdout=log, stderr=subprocess.STDOUT)
    try:
        [case] = await until(lambda: mesh.inbox(to="people"), timeout=300)
        await mesh.decide(case.id, result=Right(text="decided"))
        assert (await run.result(Answer, timeout=150)).text == "left emitted decided"
        await stack.caught_up("emitter", "climber", "backup", "notifier", "gather", "pair")
        view = await settled(run)
    finally:
        supervisor.kill()
        supervisor.wait()
    ends = Counter((fact.address.agent, fact.address.label) for fact in await stack.facts(kind="out"))
    assert ends.pop(("backup", "handfast.escalated")) == ends.pop(("notifier", "_none")) == 2
    assert (view.status, len(ends), set(ends.values()), await mesh.inbox()) == ("completed", 6, {1}, [])
    # A crash fell between the effect and its record, and the join's may have too. No later attempt repeated it.
    [record] = [fact for fact in await stack.facts(kind="note") if fact.address.verb == "once"]
    assert len(effects := stack.notes("effect")) >= 2
    assert max(effect["at"] for effect in effects) < record.at
    crashed = {marker.name for marker in (stack.folder / "crashed").iterdir()}
    assert crashed >= {
        "received emitter~input~test~ask ",
        "received gather~mail closed",
        "received backup~soon decision",
        "handler done emitter",
        "handler done gather",
        "handler done pair",
        "before storing pair out _none",
        "after storing pair out _none",
        "after storing emitter out test~left",
        "after storing emitter out test~middle",
        "after storing climber wait _retry",
        "after storing climber to _due",
        "after storing backup to _call",
        "after storing backup parked _escalation",
        "after storing backup reply test~right",
        "after storing climber answer _reply",
        "after storing gather to _closed",
        "before storing gather out test~answer",
        "after storing gather out test~answer",
        "timer armed gather~deadline~test~ask",
        "timer armed climber~parked",
        "acknowledged emitter~input~test~ask",
    }


async def test_a_frozen_replica_cannot_overrule_what_was_decided_meanwhile(stack, mesh):
    frozen = await stack.spawn("teams.slow:held_or_escalated", ack_wait=1)
    run = await mesh.publish(Ask())
    await until(stack.notes)
    frozen.send_signal(signal.SIGSTOP)
    await stack.spawn("teams.slow:held_or_escalated", ack_wait=1)
    [case] = await until(mesh.inbox)
    await until(lambda: stack.facts(label="handfast.escalated"))
    before = [fact.seq for fact in await stack.facts()]
    (stack.folder / "go").touch()
    frozen.send_signal(signal.SIGCONT)
    await until(lambda: stack.notes("ended"))
    frozen.terminate()
    await until(lambda: frozen.poll() is not None)
    assert ([fact.seq for fact in await stack.facts()], await mesh.inbox()) == (before, [case])
    assert (await run.show()).status == "waiting"


async def test_a_drain_is_not_counted_as_a_crash(stack, mesh):
    service = await stack.spawn("teams.slow:held_or_escalated", drain_timeout=0)
    run = await mesh.publish(Ask())
    await until(stack.notes)
    service.terminate()
    await until(lambda: service.poll() is not None)
    (stack.folder / "go").touch()
    await stack.spawn("teams.slow:held_or_escalated")
    assert ((await settled(run)).steps[0].attempts, await mesh.inbox()) == (1, [])
