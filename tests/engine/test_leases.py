"""A busy process keeps its steps, a thread that outlives its attempt keeps its slot, and large events take turns."""

import asyncio
import contextlib
import gc
import signal
import threading

import httpx
import psutil
import pytest

from handfast import Context, Event, Retry, RunFailed, agent
from handfast.contracts.errors import Timeout
from handfast.engine import overruns
from handfast.engine.slots import Slot

from support import free_port, settled, until
from support.events import Answer, Ask, Left, Right


def keeper_of(service):
    with contextlib.suppress(psutil.NoSuchProcess):  # A killed keeper may vanish between the two questions.
        return next((child for child in psutil.Process(service.pid).children() if child.status() != "zombie"), None)


async def test_a_handler_that_holds_the_gil_is_no_crash_for_itself_or_its_neighbours(stack, mesh):
    busy = await stack.spawn("teams.slow:holds_the_gil", "teams.slow:bystander", ack_wait=1)
    neighbour = await mesh.publish(Left())
    await until(lambda: stack.notes("stood by"))
    holder = await mesh.call("holds_the_gil", Ask(text="4"))
    await until(lambda: stack.notes("began"))
    stack.start("serve", "teams.slow:holds_the_gil", "teams.slow:bystander", ack_wait=1)
    assert (await stack.agent("holds_the_gil")).replicas >= 1
    await asyncio.gather(holder.result(Answer, timeout=60), neighbour.result(Right, timeout=60))
    assert [(note["what"], note["pid"]) for note in stack.notes()] == [("stood by", busy.pid), ("began", busy.pid)]


async def test_a_keeper_that_is_killed_is_replaced_and_one_whose_service_is_killed_ends(stack, mesh):
    service = await stack.spawn("teams.slow:held", ack_wait=4)
    run = await mesh.publish(Ask())
    await until(stack.notes)
    (first := keeper_of(service)).kill()
    second = await until(lambda: (keeper := keeper_of(service)) != first and keeper)

    async def is_announced():
        return (await stack.agent("held")).replicas == 1

    await until(is_announced)
    second.send_signal(signal.SIGTERM)  # A service manager sends this to every process of a service that is to drain.
    (stack.folder / "go").touch()
    await run.result(Answer, timeout=30)
    assert (len(stack.notes("began")), keeper_of(service)) == (1, second)
    service.kill()
    await until(lambda: not second.is_running() or second.status() == "zombie")


async def test_a_plain_handler_past_its_timeout_is_not_run_again_anywhere_and_keeps_its_slot(stack, mesh):
    await asyncio.gather(*(stack.spawn("teams.slow:overruns") for _ in range(2)))
    slow = await mesh.publish(Ask(text="hang"), run_id="slow")

    async def retry_was_handed_back():
        info = await mesh.bus.connection.api(f"CONSUMER.INFO.{mesh.bus.log.stream.name}.overruns~mail")
        return info["delivered"]["consumer_seq"] >= 2

    await until(retry_was_handed_back)
    for run in [await mesh.publish(Ask()) for _ in range(6)]:
        await run.result(Answer, timeout=30)
    [hung] = [note for note in stack.notes("began") if note["run"] == "slow"]
    assert hung["pid"] not in [note["pid"] for note in stack.notes("began") if note != hung]
    (stack.folder / "go").touch()
    await slow.result(Answer, timeout=30)
    assert [note["what"] for note in stack.notes() if note["run"] == "slow"] == ["began", "ended"] * 2


async def test_a_thread_in_a_process_that_was_killed_holds_nothing_up(stack, mesh):
    first = await stack.spawn("teams.slow:overruns")
    run = await mesh.publish(Ask(text="hang"))
    await until(lambda: stack.facts(label="_due-1"))
    first.kill()
    (stack.folder / "go").touch()
    await stack.spawn("teams.slow:overruns")
    await run.result(Answer, timeout=30)


async def deliveries_to(mesh, name):
    api, stream = mesh.bus.connection.api, mesh.bus.log.stream.name
    consumers = (await api(f"CONSUMER.LIST.{stream}"))["consumers"]
    return sum(one["delivered"]["consumer_seq"] for one in consumers if one["name"].split("~")[0] == name)


@pytest.mark.parametrize("how", ["the drain ends", "the drain is cut short", "it timed out before"])
async def test_a_thread_that_outlives_its_service_holds_its_step_and_its_value(stack, mesh, how):
    release, seen = threading.Event(), []
    limit = {"timeout": 0.2, "errors": {Timeout: Retry(2, delay=0)}} if how == "it timed out before" else {}

    @agent(owner="a", ordered_by="text", **limit)
    def writes(ask: Ask, ctx: Context) -> Answer:
        seen.append(f"{ctx.run_id} began")
        release.wait(60)
        seen.append(f"{ctx.run_id} ended")
        return Answer()

    old = await stack.service(writes, drain_timeout=600 if how == "the drain is cut short" else 0).__aenter__()
    runs = [await mesh.publish(Ask(), run_id=run_id) for run_id in "12"]
    await until(lambda: stack.facts(label="_due-1") if limit else seen)
    stopping = asyncio.create_task(old.__aexit__())
    if how == "the drain is cut short":
        await until(lambda: old._workers[0].is_draining)
        stopping.cancel()
    await asyncio.wait([stopping])
    await stack.serve(writes)
    before = await deliveries_to(mesh, "writes")

    async def was_handed_back():
        return len(seen) > 1 or await deliveries_to(mesh, "writes") >= before + 3

    await until(was_handed_back)
    release.set()
    await asyncio.gather(*(run.result(Answer, timeout=30) for run in runs))
    assert seen == ["1 began", "1 ended", "1 began", "1 ended", "2 began", "2 ended"]


@pytest.mark.soak
async def test_a_service_that_has_stopped_is_no_replica_although_its_thread_runs_on(stack, mesh):
    release, began = threading.Event(), threading.Event()

    @agent(owner="a")
    def hangs(ask: Ask) -> None:
        began.set()
        release.wait(60)

    async with stack.service(hangs) as service:
        await mesh.publish(Ask())
        await until(began.is_set)

    async def is_gone():
        return not (await stack.agent("hangs")).replicas

    await until(is_gone)
    assert await mesh.bus.presence.answers(service._heartbeat.process)
    release.set()
    await until(service._heartbeat.ended.done)
    assert not await mesh.bus.presence.answers(service._heartbeat.process)


@pytest.mark.soak
async def test_a_thread_holds_its_step_while_its_process_closes_resources_and_no_longer(stack, mesh):
    old = await stack.spawn("teams.slow:borrows", drain_timeout=0)
    run = await mesh.publish(Ask())
    await until(stack.notes)
    await stack.spawn("teams.slow:borrows")
    old.terminate()
    await until(lambda: len(stack.notes("began")) == 2)
    assert old.poll() == 0
    (stack.folder / "go").touch()
    await run.result(Answer, timeout=30)


async def test_a_handler_that_never_returns_fails_the_health_check_and_holds_up_a_redrive(stack, mesh, monkeypatch):
    monkeypatch.setattr(overruns, "_LEAST_PATIENCE", 0.2)
    release, began, port = threading.Event(), [], free_port()

    @agent(owner="a", timeout=0.2, errors=["TIMEOUT"])
    def hangs(ask: Ask) -> Answer:
        began.append(release.is_set())
        release.wait(60)
        return Answer()

    async def health_is(status):
        response = await client.get(f"http://127.0.0.1:{port}/healthz")
        return response.text if response.status_code == status else None

    await stack.serve(hangs, health_port=port)
    run = await mesh.publish(Ask(), run_id="stuck")
    with pytest.raises(RunFailed, match="TIMEOUT: .* It still runs"):
        await run.result(Answer, timeout=30)
    await mesh.redrive(run.id)
    async with httpx.AsyncClient(verify=False) as client:
        assert "hangs has not returned 200 ms after its attempt in run 'stuck'" in await until(lambda: health_is(503))
        release.set()
        await until(lambda: health_is(200))
    assert ((await settled(run)).status, began) == ("completed", [False, True])


class Large(Event, name="test.large"):
    text: str
    depth: int = 0


async def test_large_events_take_turns_while_small_ones_and_calls_go_on(stack, mesh):
    in_hand, peak, go = set(), [0], asyncio.Event()

    @agent(owner="a", concurrency=8)
    async def take(large: Large, ctx: Context) -> Answer:
        if large.depth or not large.text:
            return Answer(text=large.text)
        in_hand.add(ctx.run_id)
        peak[0] = max(peak[0], len(in_hand))
        await go.wait()
        answer = await ctx.call("take", Large(text=large.text, depth=1), returns=Answer)
        in_hand.remove(ctx.run_id)
        return answer

    await stack.serve(take, max_bytes_in_hand=500_000)
    runs = [await mesh.publish(Large(text="x" * size)) for size in (*[200_000] * 5, 900_000)]
    await (await mesh.publish(Large(text=""))).result(Answer, timeout=30)
    await until(lambda: len(in_hand) == 2)
    await mesh.cancel(runs.pop(next(n for n in range(5) if runs[n].id not in in_hand)).id)
    go.set()
    assert [len((await run.result(Answer, timeout=60)).text) for run in runs] == [*[200_000] * 4, 900_000]
    assert peak == [2]


async def test_an_attempt_lets_go_of_its_data_without_waiting_for_the_garbage_collector(stack, mesh):
    @agent(owner="a")
    async def take(large: Large, ctx: Context) -> Answer:
        if large.depth:
            return Answer(text=large.text)
        return await ctx.call("take", Large(text=large.text, depth=1), returns=Answer)

    def attempts():
        return sum(type(one) is Slot for one in gc.get_objects())

    await stack.serve(take)
    gc.collect()
    before = attempts()
    gc.disable()
    try:
        for _ in range(30):
            await (await mesh.publish(Large(text="x" * 200_000))).result(Answer, timeout=30)
        await until(lambda: attempts() < before + 15, timeout=10)  # Of these 60, a timer may still hold a few.
    finally:
        gc.enable()
