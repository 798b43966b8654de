"""Backups and the doctor, on servers of other versions and with other limits."""

import json
import zipfile

import pytest

from handfast import Mesh, RateLimit, agent
from handfast.bus import versions
from handfast.bus.server.embedded import EmbeddedServer
from handfast.bus.versions import NEW_SNAPSHOTS, OLDEST_SERVER, Version, check_version, faults_of
from handfast.contracts.exceptions import BusError, Refusal
from handfast.ops import backup
from handfast.ops.doctor import examine
from handfast.ops.sizes import update_streams

from support import TESTS, Stack, until
from support.accounts import account, tiered_account
from support.events import Answer, Ask
from teams import parked

AGENTS = (parked.check, parked.joined, parked.last)
RELEASED = TESTS / "stores/0.2.0.zip"


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TEST_FOLDER", str(tmp_path))


@pytest.fixture
def older_server(older_nats_program, tmp_path):
    with EmbeddedServer(older_nats_program, tmp_path / "older") as server:
        yield server


async def streams_of(mesh):
    return [
        (info["config"], info["state"]["last_seq"]) for info in [await one.info() for one in mesh.bus.lasting_streams]
    ]


async def found(mesh, check):
    return [(one.verdict, one.found) for one in await examine(mesh, []) if one.check == check]


async def assert_restores(path, folder, **settings):
    async with Mesh(**settings) as mesh:
        await backup.restore(mesh.bus, path)
    (folder / "go").touch()
    async with Stack(folder, **settings) as stack:
        await stack.serve(*AGENTS)
        assert await parked.finish(stack.mesh) == parked.SIZES


async def back_up_parked_runs(folder, url):
    async with Stack(folder, url=url) as stack:
        await stack.serve(*AGENTS)
        await parked.park(stack.mesh, until)
        await backup.back_up(stack.mesh.bus, folder / "mesh.zip")
    return folder / "mesh.zip"


@pytest.mark.parametrize("version", ["2.10.27", "2.11.9", "2.12.0", "2.12.1-RC.2"])
def test_a_version_that_could_store_two_outcomes_is_refused(version):
    with pytest.raises(BusError, match=r"Upgrade it to 2\.12\.2 or newer"):
        check_version(Version.parse(version), "here")


@pytest.mark.parametrize(
    ("version", "alone", "clustered"),
    [("2.12.2", 2, 5), ("2.12.5", 2, 5), ("2.12.15", 1, 1), ("2.14.2", 2, 3), ("2.14.5", 1, 1), ("2.15.1", 0, 0)],
)
def test_each_version_has_its_own_faults(version, alone, clustered):
    counts = [len(faults_of(Version.parse(version), is_clustered=one)) for one in (False, True)]
    assert counts == [alone, clustered]


async def test_the_doctor_names_a_fault_of_the_version_that_it_finds(mesh, monkeypatch):
    version = mesh.bus.connection.version
    monkeypatch.setattr(versions, "_FAULTS", [versions.Fault("it is slow", {version.minor: version.patch})])
    assert await found(mesh, "version") == [("warning", f"nats-server {version} has a known fault: it is slow")]


async def test_a_backup_names_its_server_and_where_it_restores(stack, mesh):
    await mesh.publish(Ask())
    version = mesh.bus.connection.version
    oldest = NEW_SNAPSHOTS if version >= NEW_SNAPSHOTS else OLDEST_SERVER
    said = (await stack.cli("admin", "backup", "mesh.zip")).err
    assert f"taken on nats-server {version}, and restores on {oldest} or newer" in said
    assert json.loads(zipfile.ZipFile(stack.folder / "mesh.zip").read("manifest.json"))["server"] == str(version)


@pytest.mark.parametrize("taken_by", ["this release", "0.2.0"])
async def test_a_backup_that_an_older_server_cannot_read_changes_nothing(server, older_server, tmp_path, taken_by):
    path = RELEASED if taken_by == "0.2.0" else await back_up_parked_runs(tmp_path, server.url)
    async with Mesh(older_server.url) as mesh:
        before = await streams_of(mesh)
        with pytest.raises(Refusal, match=r"taken on nats-server 2\.15.* Restore it on 2\.15\.0 or newer"):
            await backup.restore(mesh.bus, path)
        assert await streams_of(mesh) == before
        assert "power failure can lose" in (await found(mesh, "version"))[0][1]


@pytest.mark.parametrize("target", ["older", "newer"])
async def test_an_older_servers_backup_restores_anywhere(
    older_server, older_nats_program, nats_program, tmp_path, target
):
    path = await back_up_parked_runs(tmp_path, older_server.url)
    with EmbeddedServer(older_nats_program if target == "older" else nats_program, tmp_path / "target") as server:
        await assert_restores(path, tmp_path, url=server.url)


async def test_a_backup_moves_a_mesh_to_an_account_with_lower_limits(nats_program, tmp_path):
    with EmbeddedServer(nats_program, tmp_path / "own", jetstream={"limits": {"max_request_batch": 500}}) as own:
        path = await back_up_parked_runs(tmp_path, own.url)
    limits = account(max_bytes_required=True, max_file=10**8, max_mem=0, max_ack_pending=100, max_consumers=50)
    with EmbeddedServer(
        nats_program, tmp_path / "hosted", jetstream={"limits": {"max_request_batch": 9}}, **limits
    ) as hosted:
        await assert_restores(path, tmp_path, url=hosted.url)


@pytest.mark.parametrize(
    ("limits", "says"), [({"max_file": 100_000}, "has room for"), ({"max_consumers": 3}, "max_consumers")]
)
async def test_a_backup_that_the_account_has_no_room_for_changes_nothing(nats_program, tmp_path, limits, says):
    with EmbeddedServer(nats_program, tmp_path / "nats", **account(**limits)) as server:
        async with Mesh(server.url) as mesh:
            before = await streams_of(mesh)
            with pytest.raises(Refusal, match=says):
                await backup.restore(mesh.bus, RELEASED)
            assert await streams_of(mesh) == before


async def test_a_restore_that_fails_leaves_the_empty_streams_and_their_limits(nats_program, tmp_path):
    with EmbeddedServer(nats_program, tmp_path / "nats", max_payload=64 * 1024) as server:
        async with Mesh(server.url) as mesh:
            await update_streams(mesh.bus, None, 10**8)
            before = await streams_of(mesh)
            with pytest.raises(BusError, match=r"nothing was restored.*payload"):
                await backup.restore(mesh.bus, RELEASED)
            assert await streams_of(mesh) == before


async def test_the_doctor_names_each_limit_that_is_near(nats_program, tmp_path):
    @agent(owner="a")
    async def away(ask: Ask) -> Answer: ...

    tier = {"disk_storage": 1_000_000, "mem_storage": 10**7, "streams": 6, "consumer": 6}
    with EmbeddedServer(nats_program, tmp_path / "nats", **tiered_account(tmp_path / "creds", R1=tier)) as server:
        async with Stack(tmp_path, url=server.url, nats_creds=tmp_path / "creds") as stack:
            await stack.register(away)
            await stack.mesh.bus.table.stream.change(max_bytes=850_000)
            for number in range(7):
                await stack.mesh.bus.table.put(f"row.{number}", bytes(120_000))
            near = [(one.verdict, one.found) for one in await examine(stack.mesh, []) if one.verdict != "ok"]
    assert ("problem", "handfast_table is 99% full") in near
    assert any(verdict == "problem" and said.startswith("the account is 8") for verdict, said in near)
    assert ("warning", "the account has 5 streams, and room for 6") in near
    assert any(said.endswith("consumers, and room for 6") for _, said in near)


@pytest.mark.parametrize("options", [{}, {"ordered_by": "text"}])
async def test_the_doctor_names_a_rate_limit_only_while_it_holds_work_back(stack, mesh, options):
    @agent(owner="a", rate_limit=RateLimit(1, per=3600), **options)
    async def paced(ask: Ask) -> Answer:
        return Answer()

    await stack.serve(paced)
    await (await mesh.publish(Ask())).result(Answer, 60)
    await stack.caught_up("paced")
    assert await found(mesh, "rate limits") == []
    for _ in range(3):
        await mesh.publish(Ask())

    async def is_named():
        return [one for one in await found(mesh, "rate limits") if "backlog of 3" in one[1]]

    [(verdict, said)] = await until(is_named)
    assert verdict == "warning"
    assert said.startswith("paced may start 1 in 1 h, so its backlog of 3 takes")
