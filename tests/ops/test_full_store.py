"""A store with a limit: new runs are refused early, and everything that ends runs or frees room goes on working."""

import asyncio
import contextlib
import functools
import itertools
import os

import pytest

from handfast import AgentError, Blob, Context, Escalate, Event, Mesh, agent
from handfast.bus.account import read_account
from handfast.bus.connection import Connection
from handfast.bus.gauge import Gauge
from handfast.bus.server.embedded import EmbeddedServer
from handfast.contracts.exceptions import StoreFull
from handfast.ops.doctor import examine
from handfast.ops.permissions import Permissions
from handfast.ops.prune import Pruner
from handfast.ops.sizes import NO_LIMIT, update_streams

from support import Stack, free_port, settled, until
from support.accounts import three_nodes
from support.attachments import bytes_stored
from support.events import Answer, Ask, Left, Middle, Right

SIZE = 2_000_000
FILE = Blob(b"x" * 50_000, name="file")


class Risky(AgentError, code="RISKY"): ...


class Upload(Event, name="test.upload"):
    file: Blob
    padding: int = 0


class Scanned(Event, name="test.scanned"):
    file: Blob
    text: str


@agent(owner="a", errors={Risky: Escalate("people")})
async def first(ask: Ask) -> Middle:
    if ask.text == "park":
        raise Risky
    return Middle(text=ask.text)


@agent(owner="a")
async def second(middle: Middle) -> Answer:
    return Answer(text=middle.text)


async def limit(mesh):
    for stream in (mesh.bus.log.stream, mesh.bus.blobs.stream):
        await stream.change(max_bytes=SIZE)


async def fill(mesh, event):
    """Publish many at once until they are refused, and return the runs that were accepted."""
    runs = []
    while True:
        tried = await asyncio.gather(*(mesh.publish(event) for _ in range(20)), return_exceptions=True)
        runs += [one for one in tried if not isinstance(one, StoreFull)]
        if isinstance(tried[0], StoreFull):
            return runs


async def accepted(mesh, event, **options):
    with contextlib.suppress(StoreFull):
        return await mesh.publish(event, **options)


async def prune(mesh):
    return (await Pruner(mesh.bus, mesh.registry, 0, failed_too=False).prune(dry_run=False)).runs


async def test_every_run_that_was_accepted_while_its_agents_were_down_has_room_to_finish(stack, mesh):
    await limit(mesh)
    await stack.register(first, second)
    runs = await fill(mesh, event := Ask(text="x" * 10_000))
    assert len(runs) > 10
    assert (await mesh.publish(event, run_id=runs[0].id)).id == runs[0].id
    async with stack.service(first, second):
        await asyncio.gather(*(run.result(Answer, 60) for run in runs))
    # By now the mesh knows how much such a run grows, and takes as many more as fit.
    runs += await fill(mesh, event)
    await stack.serve(first, second)
    await asyncio.gather(*(run.result(Answer, 60) for run in runs))
    assert 0.7 < (await mesh.bus.log.stream.info())["state"]["bytes"] / SIZE < 0.85
    [check] = [check for check in await examine(mesh, []) if check.check == "headroom"]
    assert (check.verdict, "new runs are refused at 80%" in check.found) == ("problem", True)


async def test_runs_with_large_events_have_room_to_finish_too(stack, mesh):
    await mesh.bus.blobs.stream.change(max_bytes=5 * SIZE)
    async with stack.service(first, second):
        await (await mesh.publish(Ask(text="small"))).result(Answer, 60)
    runs = await fill(mesh, Ask(text="x" * 200_000))
    assert len(runs) > 3
    await stack.serve(first, second)
    await asyncio.gather(*(run.result(Answer, 60) for run in runs))


@pytest.mark.parametrize("size", [120_000, 150_000, 300_000], ids=["in the log", "large", "too large for any room"])
async def test_of_runs_that_each_need_most_of_the_room_one_is_admitted_from_many_clients(stack, mesh, size):
    await limit(mesh)
    await stack.register(first, second)
    async with contextlib.AsyncExitStack() as cleanup:
        clients = [await cleanup.enter_async_context(Mesh(**stack.settings)) for _ in range(4)]
        runs = await asyncio.gather(*(accepted(client, Ask(text="x" * size)) for client in clients * 2))
        [run] = filter(None, runs)
        await stack.serve(first, second)
        await run.result(Answer, 60)


@contextlib.asynccontextmanager
async def as_a_publishing_team(program, folder, denied=()):
    """Yield an unrestricted stack with small streams, and the settings of a user that has generated permissions."""
    block = Permissions("handfast").of_team([], [], "shop", ["test.ask"])
    block["publish"]["deny"] = list(denied)
    users = [{"user": "admin"}, {"user": "shop", "password": "p", "permissions": block}]
    with EmbeddedServer(program, folder / "nats", authorization={"users": users}, no_auth_user="admin") as server:
        async with Stack(folder, url=server.url, namespace="handfast") as stack:
            await limit(stack.mesh)
            await stack.register(first, second)
            yield stack, stack.settings | {"nats_user": "shop", "nats_password": "p", "publisher": "shop"}


async def test_clients_with_generated_permissions_take_turns_with_large_runs(nats_program, tmp_path):
    async with as_a_publishing_team(nats_program, tmp_path) as (stack, shop), contextlib.AsyncExitStack() as cleanup:
        clients = [await cleanup.enter_async_context(Mesh(**shop)) for _ in range(4)]
        runs = await asyncio.gather(*(accepted(client, Ask(text="x" * 120_000)) for client in clients * 2))
        [run] = filter(None, runs)
        refusals = (log := tmp_path / "nats" / "nats.log").read_text().count("Violation")
        for _ in range(5):
            assert await accepted(clients[0], Ask(text="x" * 120_000)) is None
        assert log.read_text().count("Violation") == refusals, "a user who may not write the index does not keep trying"
        await stack.serve(first, second)
        await run.result(Answer, 60)


async def test_a_user_that_may_not_take_the_lock_publishes_large_runs_while_they_have_room(nats_program, tmp_path):
    async with as_a_publishing_team(nats_program, tmp_path, ["handfast.alive._room"]) as (stack, shop):
        async with Mesh(**shop) as client:
            run = await client.publish(event := Ask(text="x" * 120_000))
            assert await accepted(client, event) is None
        assert await stack.mesh.bus.presence.lock("room") == (range(0), 0)
        await stack.serve(first, second)
        await stack.mesh.run(run.id).result(Answer, 60)


@pytest.mark.soak
async def test_a_large_run_is_admitted_after_a_restart_and_after_the_locks_holder_has_died(stack, mesh):
    await limit(mesh)
    await mesh.bus.presence.stream.delete()
    await mesh.publish(Ask(text="x" * 20_000))
    _, revision = await mesh.bus.presence.lock("room")
    assert await mesh.bus.presence.set_lock("room", range(1, 1), revision)
    await mesh.publish(Ask(text="x" * 20_000))
    assert len(await mesh.runs()) == 2


async def test_a_size_does_not_hide_that_another_stream_has_filled_the_server(nats_program, tmp_path):
    async with on_a_small_server(nats_program, tmp_path, 4 * SIZE) as stack:
        await limit(mesh := stack.mesh)
        await mesh.bus.connection.api("STREAM.CREATE.other", {"name": "other", "subjects": ["other"]})
        for _ in range(70):
            await mesh.bus.connection.jetstream("other", b"x" * 100_000, "")
        await stack.register(first, second)
        runs = await fill(mesh, Ask(text="x" * 20_000))
        await stack.serve(first, second)
        assert {(await settled(run)).status for run in runs} == {"completed"}
        assert len(runs) < 5


async def test_a_large_run_is_refused_while_it_would_fit_only_after_pruning(stack, mesh):
    await limit(mesh)
    await stack.serve(first, second)
    event = Ask(text="x" * 190_000)
    for _ in range(2):
        await (await mesh.publish(event)).result(Answer, 60)
    with pytest.raises(StoreFull, match="object store"):
        await mesh.publish(event)
    assert await prune(mesh) == 2
    await (await mesh.publish(event)).result(Answer, 60)


@pytest.mark.soak
@pytest.mark.parametrize("whose", ["account", "node with a monitor", "server without one"])
async def test_room_is_kept_within_the_limit_of_an_account_or_of_the_server(nats_program, tmp_path, whose):
    monitor, account = f"127.0.0.1:{free_port()}", {"users": [{"user": "u"}], "jetstream": {"max_file": SIZE}}
    config = {"accounts": {"A": account}, "no_auth_user": "u"}
    if whose != "account":
        config = {"jetstream": {"max_file_store": SIZE}}
    with EmbeddedServer(nats_program, tmp_path / "nats", http=monitor, **config) as server:
        async with Stack(tmp_path, url=server.url, **({"monitor": monitor} if "monitor" in whose else {})) as stack:
            await stack.serve(first, second)
            parked = await stack.mesh.publish(Ask(text="park"))
            for _ in range(4):
                for run in await fill(stack.mesh, Ask(text="x" * 20_000)):
                    await run.result(Answer, 60)
            if whose == "server without one":
                [check] = [check for check in await examine(stack.mesh, []) if check.check == "headroom"]
                assert check.verdict == "problem"
                assert check.found.startswith("the server is")
            assert await stack.mesh.cancel(parked.id) == 1
            assert (await stack.cli("erase", parked.id, "--yes")).status == 0


@pytest.mark.soak
async def test_deciding_cancelling_pruning_and_erasing_work_when_steps_have_filled_the_store(stack, mesh):
    @agent(owner="a")
    async def greedy(left: Left) -> Answer:
        return Answer(text="x" * int(left.text))

    await limit(mesh)
    await stack.register(greedy)
    await stack.serve(first, second)
    parked = [await mesh.publish(Ask(text="park"), labels={"n": str(number)}) for number in range(3)]
    for run in parked:
        await until(lambda run=run: mesh.inbox(run_id=run.id))
    await asyncio.gather(*(mesh.publish(Left(text=str(size))) for size in [100_000] * 25 + [2000] * 50))
    await stack.serve(greedy)

    async def is_full():
        return (await mesh.bus.log.stream.info())["state"]["bytes"] > 0.9 * SIZE

    await until(is_full)
    refused = await stack.cli("publish", "test.ask", "-", stdin=b"{}")
    assert (refused.status, "takes no new run" in refused.err) == (1, True)
    await mesh.decide((await mesh.inbox(run_id=parked[0].id))[0].id, result=Middle(text="decided"))
    assert await mesh.cancel(parked[1].id) == 1
    assert (await stack.cli("erase", "--label", "n=2", "--yes")).status == 0
    assert await prune(mesh) > 15

    async def all_have_finished():
        return not await mesh.runs(status="waiting") and not await mesh.runs(status="failed")

    await until(all_have_finished)


@contextlib.asynccontextmanager
async def on_a_small_server(program, folder, size=SIZE):
    with EmbeddedServer(program, folder / "nats", jetstream={"max_file_store": size}) as server:
        async with Stack(folder, url=server.url) as stack:
            yield stack


@pytest.mark.soak
@pytest.mark.parametrize(("result", "emitted"), [(20_000, 0), (200_000, 0), (0, 20)])
async def test_steps_leave_the_end_of_a_servers_limit_free(nats_program, tmp_path, caplog, result, emitted):
    @agent(owner="a", emits=[Answer])
    async def greedy(left: Left, ctx: Context) -> Answer:
        for _ in range(emitted):
            ctx.emit(Answer(text="x" * 1000))
        return Answer(text="x" * result)

    async with on_a_small_server(nats_program, tmp_path) as stack:
        mesh, sizes = stack.mesh, [0]
        await stack.register(greedy)
        await stack.serve(first, second)
        parked = [await mesh.publish(Ask(text="park")) for _ in range(3)]
        for run in parked:
            await until(lambda run=run: mesh.inbox(run_id=run.id))
        await asyncio.gather(*(mesh.publish(Left()) for _ in range(120)))
        await stack.serve(greedy)

        async def has_stopped_growing():
            sizes.append((await read_account(mesh.bus.connection, 1)).stored)
            return "waiting: the NATS store is full" in caplog.text and len(set(sizes[-20:])) == 1

        await until(has_stopped_growing)
        assert 0.8 < sizes[-1] / SIZE < 0.97
        await mesh.decide((await mesh.inbox(run_id=parked[0].id))[0].id, reject="no")
        assert await mesh.cancel(parked[1].id) == 1
        assert (await stack.cli("erase", parked[2].id, "--yes")).status == 0


async def test_small_and_large_runs_are_not_promised_the_same_room_on_a_server(nats_program, tmp_path):
    @agent(owner="a")
    async def larger(left: Left) -> Right:
        return Right(text=left.text * 4)

    async with on_a_small_server(nats_program, tmp_path, 4 * SIZE) as stack:
        events, runs = (Ask(text="x" * 20_000), Left(text="x" * 140_000)), []
        async with stack.service(first, second, larger):
            for event in events:
                await settled(await stack.mesh.publish(event))
        for event in events:
            runs += await fill(stack.mesh, event)
        await stack.serve(first, second, larger)
        assert {(await settled(run)).status for run in runs} == {"completed"}
        assert (await read_account(stack.mesh.bus.connection, 1)).stored < 0.85 * 4 * SIZE


async def test_a_servers_limit_is_found_however_long_its_answers_take(nats_program, tmp_path, monkeypatch):
    api = Connection.api

    async def slowly(self, operation, *request):
        await asyncio.sleep(0.15 * operation.startswith("STREAM.CREATE"))
        return await api(self, operation, *request)

    async with on_a_small_server(nats_program, tmp_path) as stack:
        monkeypatch.setattr(Connection, "api", slowly)
        fills = await asyncio.gather(*(stack.mesh.bus.log.limit.fill() for _ in range(2)))
        assert [fill.limit for fill in fills] == pytest.approx([SIZE] * 2, rel=0.02)


async def test_room_that_is_taken_while_a_gauge_looks_is_not_given_out_again():
    stored = 0

    async def free():
        answer = 1000 - stored
        await asyncio.sleep(0)
        return answer

    async def write(turns):
        nonlocal stored
        for _ in range(turns):
            await asyncio.sleep(0)
        if await gauge.take(300):
            await asyncio.sleep(0.01)
            stored += 300
            gauge.release(300)

    gauge = Gauge(free)
    await asyncio.gather(*map(write, range(20)))
    assert stored == 900


@agent(owner="a")
async def scan(upload: Upload) -> Scanned:
    return Scanned(file=Blob(os.urandom(200_000), name="scan"), text="x" * upload.padding)


@agent(owner="a")
async def report(left: Left) -> Right:
    return Right(text="x" * 200_000)


@agent(owner="a", emits=[Scanned])
async def split(right: Right, ctx: Context) -> None:
    for _ in range(0 if right.text else 2):
        ctx.emit(Scanned(file=Blob(os.urandom(150_000), name="page"), text="x" * 135_000))


@pytest.mark.parametrize(
    "event",
    [Upload(file=FILE), Upload(file=FILE, padding=140_000), Right(), Left()],
    ids=["a new attachment", "one in a large result", "equal sizes in large emitted events", "a large result"],
)
async def test_accepted_runs_have_room_for_the_objects_that_their_steps_add(stack, mesh, event):
    await mesh.bus.blobs.stream.change(max_bytes=2 * SIZE)
    async with stack.service(scan, report, split), Mesh(**stack.settings) as other:
        await settled(await other.publish(event, metadata={"unusual": "x" * 5000}))
    runs = await fill(mesh, event)
    assert len(runs) > 1
    await stack.serve(scan, report, split)
    assert {(await settled(run)).status for run in runs} == {"completed"}
    assert 0.5 < await bytes_stored(mesh) / (2 * SIZE) < 0.85
    await mesh.publish(Ask())


async def test_an_attachment_that_is_only_passed_on_needs_room_once(stack, mesh):
    @agent(owner="a")
    async def pass_on(upload: Upload) -> Scanned:
        return Scanned(file=upload.file, text="x" * 10_000)

    await mesh.bus.blobs.stream.change(max_bytes=SIZE)
    await stack.serve(pass_on)
    await settled(await mesh.publish(Upload(file=FILE)))
    await mesh.index.catch_up(longest_tail=0)
    for size in (195_000, 195_001, 900_000):
        assert (await settled(await mesh.publish(Upload(file=Blob(bytes(size)))))).status == "completed"


async def test_a_value_that_only_looks_like_an_attachment_takes_no_room(stack, mesh):
    class Note(Event, name="test.note"):
        anything: dict

    @agent(owner="a")
    async def read(note: Note) -> None: ...

    await limit(mesh)
    await stack.serve(read)
    event = Note(anything=FILE.reference() | {"size": 10**9})
    await settled(await mesh.publish(event))
    await mesh.index.catch_up(longest_tail=0)
    assert mesh.index.head.usual["attachments test.note"] == (1, 0)


async def test_long_metadata_counts_against_the_object_store(stack, mesh):
    await limit(mesh)
    while await accepted(mesh, Ask(), metadata={"text": "x" * 20_000}):
        pass
    assert 0.6 < await bytes_stored(mesh) / SIZE <= 0.8
    await mesh.publish(Ask())


@pytest.mark.soak
async def test_steps_leave_room_for_a_large_decision_in_the_object_store(stack, mesh, caplog):
    await mesh.bus.blobs.stream.change(max_bytes=4 * SIZE)
    await stack.register(report)
    await stack.serve(first, second)
    await mesh.publish(Ask(text="park"))
    [case] = await until(mesh.inbox)
    await asyncio.gather(*(mesh.publish(Left()) for _ in range(50)))
    await stack.serve(report)

    async def is_full():
        return await bytes_stored(mesh) > 0.9 * 4 * SIZE and "waiting: the NATS store is full" in caplog.text

    await until(is_full)
    await mesh.decide(case.id, result=Middle(text="x" * 300_000))
    assert await mesh.inbox() == []


@pytest.mark.soak
async def test_a_small_store_with_a_parked_run_takes_ten_times_its_size_and_loses_nothing(stack, mesh):
    answered, numbers = set(), itertools.count()

    @agent(owner="b")
    async def last(answer: Answer) -> None:
        answered.add(int(answer.text.split()[0]))

    async def publish():
        while (number := next(numbers)) < count:
            event = Ask(text=f"{number} " + "x" * 20_000)
            await until(functools.partial(accepted, mesh, event, run_id=str(number)))

    async def prune_on_a_schedule():
        nonlocal pruned
        while pruned < count:
            pruned += await prune(mesh)
            await asyncio.sleep(0.1)

    count, pruned = 10 * SIZE // 60_000, 0
    await limit(mesh)
    await stack.serve(first, second, last)
    parked = await mesh.publish(Ask(text="park"))
    await asyncio.wait_for(asyncio.gather(prune_on_a_schedule(), *(publish() for _ in range(4))), 120)
    assert (answered, pruned) == (set(range(count)), count)
    await mesh.decide((await mesh.inbox())[0].id, result=Middle(text="-1"))
    assert (await settled(parked)).status == "completed"


@pytest.mark.soak
@pytest.mark.parametrize("seen_by", ["its first sizes", "monitors"])
async def test_a_cluster_refuses_runs_in_time_and_is_pruned(nats_program, tmp_path, seen_by):
    monitors = [f"127.0.0.1:{free_port()}" for _ in range(3)]
    configs = [{"http": monitor, "jetstream": {"max_file_store": 4 * SIZE}} for monitor in monitors]
    settings = {"monitor": ",".join(monitors)} if seen_by == "monitors" else {}
    with three_nodes(nats_program, tmp_path, configs) as (node, *_):
        async with Stack(tmp_path, url=node.url, **settings) as stack:
            mesh, runs = stack.mesh, []
            if seen_by == "monitors":
                await update_streams(mesh.bus, None, NO_LIMIT)
            await stack.serve(first, second)
            parked = await mesh.publish(Ask(text="park"))
            for event in [Ask(text="x" * 30_000), Ask(text="x" * 140_000)] * 2:
                runs += await fill(mesh, event)
                await asyncio.gather(*(run.result(Answer, 60) for run in runs))
            await mesh.decide((await mesh.inbox())[0].id, result=Middle(text="decided"))
            assert {(await settled(run)).status for run in (parked, *runs)} == {"completed"}
            assert await prune(mesh) == 1 + len(runs) > 1
            await until(lambda: accepted(mesh, Ask(text="x" * 30_000)))
