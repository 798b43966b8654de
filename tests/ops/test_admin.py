"""Streams, backups, the stores of earlier releases, pruning and the doctor."""

import asyncio
import json
import zipfile

import pytest

from handfast import Flow, Mesh, agent
from handfast.bus.server.embedded import EmbeddedServer
from handfast.contracts.exceptions import Refusal, UsageError
from handfast.ops import backup
from handfast.ops.doctor import examine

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


async def test_a_mistyped_namespace_is_named(stack, tmp_path):
    assert ("agents", "warning") in {(one.check, one.verdict) for one in await examine(stack.mesh, [])}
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
    assert ".route." in str(made["allow"])
    assert "helper" not in str(made["allow"])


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
