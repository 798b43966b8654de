"""Streams, backups, the stores of earlier releases, pruning and the doctor."""

import asyncio
import contextlib
import json
import zipfile

import pytest

from handfast import Flow, Mesh, agent, join
from handfast.bus.server.embedded import EmbeddedServer
from handfast.contracts.exceptions import BusError, NotFound, Refusal, StoreFull, UsageError
from handfast.ops import backup
from handfast.ops.doctor import examine
from handfast.ops.prune import Pruner

from support import TESTS, Stack, free_port, settled, until
from support.events import Answer, Ask, Left, Right
from teams import parked

AGENTS = (parked.check, parked.joined, parked.last)


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TEST_FOLDER", str(tmp_path))


async def test_a_backup_restored_to_a_fresh_server_finishes_its_parked_runs(stack, server, tmp_path):
    async with stack.service(*AGENTS):
        await parked.park(stack.mesh, until)
        assert (await stack.cli("admin", "backup", "mesh.zip")).status == 0
    assert (tmp_path / "mesh.zip").stat().st_mode & 0o077 == 0
    assert (await stack.cli("admin", "restore", "mesh.zip", url=server.url)).status == 0
    (tmp_path / "go").touch()
    async with Stack(tmp_path, **stack.settings | {"url": server.url}) as fresh:
        await fresh.serve(*AGENTS)
        assert await parked.finish(fresh.mesh) == parked.SIZES
        with pytest.raises(Refusal, match="is not empty"):
            await backup.restore(fresh.mesh.bus, tmp_path / "mesh.zip")


@pytest.mark.parametrize("store", sorted((TESTS / "stores").glob("*.zip")), ids=lambda path: path.stem)
async def test_a_store_of_an_earlier_release_opens_whole(server, tmp_path, store):
    async with Mesh(server.url) as mesh:
        await backup.restore(mesh.bus, store)
    (tmp_path / "go").touch()
    async with Stack(tmp_path, url=server.url) as stack:
        assert sorted(run.run_id for run in await stack.mesh.runs()) == sorted(parked.SIZES)
        assert len(await stack.mesh.flow_versions("last")) == 1
        await stack.serve(*AGENTS)
        assert await parked.finish(stack.mesh) == parked.SIZES
        assert all([row.verified async for row in stack.mesh.audit(0, 2**40, verify=True)])


async def test_a_backup_under_load_loses_no_step_and_no_escalation(stack, server, tmp_path):
    async def load():
        for number in range(10**6):
            await stack.mesh.publish(parked.Ask(how="person" if number % 2 else "finished"))

    async with stack.service(*AGENTS[:2]):
        loading = asyncio.create_task(load())
        await until(lambda: stack.mesh.inbox_size())
        await backup.back_up(stack.mesh.bus, tmp_path / "mesh.zip")
        loading.cancel()
    async with Mesh(**stack.settings | {"url": server.url}) as mesh:
        await backup.restore(mesh.bus, tmp_path / "mesh.zip")
    async with Stack(tmp_path, **stack.settings | {"url": server.url}) as fresh:
        await fresh.serve(*AGENTS[:2])
        await fresh.caught_up("check", "joined")
        asking = {case.run_id for case in await fresh.mesh.inbox(10**6)}
        for run in await fresh.mesh.runs(10**6):
            assert run.run_id in asking or (await settled(fresh.mesh.run(run.run_id))).status == "completed"


async def test_a_bad_backup_changes_nothing(stack, server, tmp_path):
    await backup.back_up(stack.mesh.bus, good := tmp_path / "good.zip")
    with pytest.raises(UsageError, match="exists"):
        await backup.back_up(stack.mesh.bus, good)
    (tmp_path / "cut.zip").write_bytes(good.read_bytes()[:-30])
    zipfile.ZipFile(tmp_path / "other.zip", "w").close()
    async with Mesh(server.url) as mesh:
        for name, says in (
            ("cut", "damaged"),
            ("other", "not a backup"),
            ("none", "cannot read"),
            ("good", "NAMESPACE"),
        ):
            with pytest.raises(UsageError, match=says):
                await backup.restore(mesh.bus, tmp_path / f"{name}.zip")
        assert await mesh.runs() == []


async def test_prune_stops_at_the_first_run_that_must_stay(stack, mesh):
    async def prune(age=0, **options):
        pruned = await Pruner(mesh.bus, mesh.registry, age, failed_too=options.pop("failed", False)).prune(
            **{"dry_run": False} | options
        )
        return pruned.runs, [(holder.run_id, holder.why) for holder in pruned.held_back_by]

    await stack.serve(*AGENTS[:2])
    early = await mesh.publish(parked.Ask(how="person", padding="x" * 200_000), run_id="early")
    [case] = await until(mesh.inbox)
    await settled(await mesh.publish(parked.Ask(how="failed"), run_id="failed"))
    held = await mesh.publish(parked.Ask(how="person", padding="y" * 200_000), run_id="held")
    await settled(await mesh.publish(parked.Ask(how="finished"), run_id="late"))
    await mesh.decide(case.id, result=parked.Checked(size=1))
    await settled(early)
    assert await prune(3600) == (0, [])
    assert await prune(dry_run=True) == await prune() == (1, [("failed", "failed"), ("held", "waiting")])
    assert (await stack.facts(run="early"), list(await mesh.bus.blobs.older_than(2**40))) == ([], ["held"])
    done = await stack.cli("prune", "--older-than", "0s", "--failed")
    assert done.out == "Removed 1 run.\nHeld back by run held, which is still open. Let it finish, or cancel it.\n"
    assert [run.run_id for run in await mesh.runs()] == ["late", "held"]
    (stack.folder / "go").touch()
    await mesh.decide((await mesh.inbox())[0].id, retry=True)
    assert ((await held.result(parked.Joined)).size, await prune(), await stack.facts()) == (200_000, (2, []), [])
    with pytest.raises(NotFound):
        await early.show()
    assert await (await mesh.publish(parked.Ask(how="finished"))).result(parked.Joined, 30)


async def test_a_run_that_is_reopened_while_prune_looks_is_not_cut(stack, mesh, monkeypatch):
    await settled(run := await mesh.publish(Ask()))
    pruner = Pruner(mesh.bus, mesh.registry, 0, failed_too=False)
    scan = pruner._scan

    async def scan_and_reopen(*given):
        found = await scan(*given)
        await run.publish(Left(), key="late")
        return found

    monkeypatch.setattr(pruner, "_scan", scan_and_reopen)
    with pytest.raises(Refusal, match="was added to just now"):
        await pruner.prune(dry_run=False)
    assert len(await stack.facts()) == 2
    await run.publish(Left(), key="still open to more")


async def test_nothing_is_added_to_a_run_that_is_being_pruned_or_is_gone(stack, mesh, monkeypatch):
    await stack.serve(*AGENTS[:2])
    await settled(run := await mesh.publish(parked.Ask(how="failed")))
    await stack.caught_up("check", "joined")
    purge = mesh.bus.log.stream.purge

    async def add_and_purge(**which):
        for adding in (run.publish(Left(), key="late"), mesh.redrive(run.id)):
            with pytest.raises(Refusal, match="being pruned"):
                await adding
        await purge(**which)

    monkeypatch.setattr(mesh.bus.log.stream, "purge", add_and_purge)
    assert (await Pruner(mesh.bus, mesh.registry, 0, failed_too=True).prune(dry_run=False)).runs == 1
    with pytest.raises(NotFound, match="has been pruned"):
        await run.publish(Left(), key="later")
    assert await stack.facts() == []


async def test_an_addition_that_a_prune_overtakes_is_not_confirmed(mesh, monkeypatch):
    await settled(run := await mesh.publish(Ask()))
    store = mesh.publisher.store

    async def prune_and_store(*given):
        await Pruner(mesh.bus, mesh.registry, 0, failed_too=False).prune(dry_run=False)
        return await store(*given)

    monkeypatch.setattr(mesh.publisher, "store", prune_and_store)
    with pytest.raises(NotFound, match="has been pruned"):
        await run.publish(Left(), key="late")


async def test_an_addition_that_is_under_way_as_the_prune_lock_is_taken_stands(mesh, monkeypatch):
    await settled(run := await mesh.publish(Ask()))
    store, pruning = mesh.publisher.store, []

    async def is_raised():
        return (await mesh.bus.presence.prune_lock())[0]

    async def store_behind_the_lock(*given):
        pruning.append(asyncio.create_task(Pruner(mesh.bus, mesh.registry, 0, failed_too=False).prune(dry_run=False)))
        await until(is_raised)
        return await store(*given)

    monkeypatch.setattr("handfast.ops.prune.GRACE", 5)
    monkeypatch.setattr(mesh.publisher, "store", store_behind_the_lock)
    await run.publish(Left(), key="late")
    with pytest.raises(Refusal, match="was added to just now"):
        await pruning[0]
    assert len((await run.show()).events) == 2


async def test_a_prune_that_fails_leaves_its_runs_open_to_more(mesh, monkeypatch):
    async def refuse(**_):
        with pytest.raises(Refusal, match="another prune"):
            await Pruner(mesh.bus, mesh.registry, 0, failed_too=False).prune(dry_run=False)
        raise BusError("refused")

    await settled(run := await mesh.publish(Ask()))
    monkeypatch.setattr(mesh.bus.log.stream, "purge", refuse)
    with pytest.raises(BusError):
        await Pruner(mesh.bus, mesh.registry, 0, failed_too=False).prune(dry_run=False)
    await run.publish(Left(), key="late")
    assert len((await run.show()).events) == 2


async def test_prune_makes_room_in_a_server_that_is_full(nats_program, tmp_path):
    async def fill(write):
        with contextlib.suppress(StoreFull):
            for number in range(1000):
                await write(number)
            pytest.fail("there is still room")

    with EmbeddedServer(nats_program, tmp_path / "nats", jetstream={"max_file_store": 1_000_000}) as server:
        async with Mesh(server.url) as mesh:
            for size in (50_000, 1000, 0):
                await fill(lambda _, size=size: mesh.publish(Ask(text="x" * size)))
            await fill(lambda number: mesh.bus.table.put(str(number), b""))
            assert (await Pruner(mesh.bus, mesh.registry, 0, failed_too=False).prune(dry_run=False)).runs > 10
            await mesh.publish(Ask(text="x" * 50_000))


async def test_a_pruned_runs_id_starts_a_run_that_has_nothing_of_the_old_one(stack, mesh):
    gate = asyncio.Event()

    @agent(owner="a")
    async def left(ask: Ask) -> Left:
        if ask.text == "new":
            await gate.wait()
        return Left(text=ask.text)

    @agent(owner="a")
    async def right(ask: Ask) -> Right:
        if ask.text == "old":
            await asyncio.Event().wait()
        return Right(text=ask.text)

    @join(owner="b", deadline=60)
    def both(ask: Ask, left: Left, right: Right) -> Answer:
        return Answer(text=f"{ask.text} {left.text} {right.text}")

    await stack.serve(left, right, both)
    await (await mesh.publish(Ask(text="old"), run_id="r")).result(Left)
    await mesh.cancel("r")
    await stack.caught_up("left", "right")
    assert (await stack.cli("prune", "--older-than", "0s")).out == "Removed 1 run.\n"
    run = await mesh.publish(Ask(text="new"), run_id="r")
    assert await run.result(Right, 30) == Right(text="new")
    gate.set()
    assert await run.result(Answer, 30) == Answer(text="new new new")


async def test_a_server_with_no_store_in_memory_and_a_mistyped_namespace_are_named(stack, nats_program, tmp_path):
    monitor = f"127.0.0.1:{free_port()}"
    with EmbeddedServer(nats_program, tmp_path / "other", http=monitor, jetstream={"max_memory_store": 0}) as server:
        assert "max_memory_store" in (await stack.cli("admin", "streams", url=server.url)).err
        verdicts = {(one.check, one.verdict) for one in await examine(stack.mesh, [monitor])}
    assert verdicts >= {("memory", "problem"), ("agents", "warning")}
    refused = await stack.cli("admin", "backup", "mesh.zip")
    assert (refused.status, "HANDFAST_NAMESPACE" in refused.err, (tmp_path / "mesh.zip").exists()) == (1, True, False)


async def test_a_new_flows_permissions_need_only_its_own_file(stack):
    @agent(owner="b", subscribe=False)
    async def helper(left: Left) -> Right: ...

    route = Flow("route", owner="a", input=Left, output=Right)
    route.chain(route.agent("help", "helper", {"text": "a"}), route.output("end", "{{help.output}}"))
    (stack.folder / "route.json").write_text(json.dumps(route.document()))
    await stack.register(helper)
    made = (await stack.cli("admin", "permissions", "a", "route.json")).json["publish"]
    assert (".route." in str(made["allow"]), "helper~mail" in str(made["deny"])) == (True, True)


async def test_size_limits_follow_the_server_at_hand(stack, nats_program, tmp_path):
    await stack.mesh.publish(Ask())
    assert (await stack.cli("admin", "streams", "--max-size", "100MB")).status == 0
    await backup.back_up(stack.mesh.bus, tmp_path / "mesh.zip")
    with EmbeddedServer(nats_program, tmp_path / "small", jetstream={"max_file_store": 50_000_000}) as small:
        refused = await stack.cli("admin", "streams", "--max-size", "40MB", url=small.url)
        assert (refused.status, "twice" in refused.err) == (1, True)
        async with Mesh(**stack.settings | {"url": small.url}) as mesh:
            assert (await mesh.bus.log.stream.info())["config"]["max_bytes"] == -1
            assert (await backup.restore(mesh.bus, tmp_path / "mesh.zip")).facts == len(await mesh.runs()) == 1


@pytest.mark.parametrize("limit", [{"max_age": 10**15}, {"max_msgs_per_subject": 1}])
async def test_a_limit_that_drops_messages_is_found_and_removed(stack, mesh, limit):
    async def dropping():
        return [check.found.split()[0] for check in await examine(mesh, []) if check.check == "retention"]

    registry = mesh.bus.ledger.stream
    await mesh.bus.connection.api(f"STREAM.UPDATE.{registry.name}", (await registry.info())["config"] | limit)
    assert await dropping() == [registry.name]
    assert (await stack.cli("admin", "streams")).status == 0
    assert await dropping() == []


async def test_the_doctor_finds_each_problem_and_its_fix_mends_it(nats_program, tmp_path):
    @agent(owner="team")
    async def dead(ask: Ask) -> Answer: ...

    async def verdicts():
        return {(one.check, one.verdict): one for one in await examine(stack.mesh, [f"127.0.0.1:{port}"])}

    port = free_port()
    config = {"http": f"127.0.0.1:{port}", "jetstream": {"sync_interval": "2m"}}
    with EmbeddedServer(nats_program, tmp_path / "nats", **config) as server:
        async with Stack(tmp_path, url=server.url) as stack:
            await stack.register(dead)
            for _ in range(10):
                await stack.mesh.publish(Ask(text="x" * 99_000))
            log = stack.mesh.bus.log.stream
            unsafe = (await log.info())["config"] | {"discard": "old", "max_bytes": 1_020_000}
            await stack.mesh.bus.connection.api(f"STREAM.UPDATE.{log.name}", unsafe)
            found = await verdicts()
            assert {check for check, verdict in found if verdict == "problem"} == {
                "fsync",
                "retention",
                "headroom",
                "agents",
            }
            assert "loses writes" in found["fsync", "problem"].found
            assert "handfast retire dead" in found["agents", "problem"].fix
            assert found["open steps", "ok"].found.startswith("dead in run")
            streams = (await stack.cli("admin", "streams", "--max-size", "1GB", "--json")).json
            assert (streams[0]["max_bytes"], streams[0]["messages"]) == (10**9, 10)
            await stack.mesh.retire("dead", abandon=True)
            assert {check for check, verdict in await verdicts() if verdict == "problem"} == {"fsync"}
