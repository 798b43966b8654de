"""Accounts as hosted servers have them: sizes are required, limits come in tiers, and there may be no memory."""

import asyncio
import contextlib
import json
import math

import httpx
import pytest

from handfast import Mesh, agent
from handfast.bus.account import probe_the_servers_limit, read_account
from handfast.bus.refusals import NoRoomForStream
from handfast.bus.server.embedded import EmbeddedServer
from handfast.contracts.exceptions import BusError, Refusal
from handfast.ops.backup import back_up, restore
from handfast.ops.doctor import examine
from handfast.ops.permissions import Permissions
from handfast.ops.sizes import NO_LIMIT, update_streams

from support import Stack, free_port, restart, until
from support.accounts import account, three_nodes, tiered_account
from support.events import Answer, Ask

MB = 10**6


@agent(owner="a")
async def echo(ask: Ask) -> Answer:
    return Answer(text=ask.text)


async def assert_that_it_works(stack):
    await stack.serve(echo)
    run = await stack.mesh.publish(Ask(text=(text := "x" * 200_000)))
    assert (await run.result(Answer, 60)).text == text
    assert (await stack.agent("echo")).replicas == 1


async def configs(mesh, name):
    return {stream.name.rpartition("_")[2]: (await stream.info())["config"][name] for stream in mesh.bus.streams}


@pytest.mark.parametrize(
    ("config", "presence"),
    [
        (account(max_bytes_required=True, max_file=1000 * MB, max_mem=100 * MB), "memory"),
        (account(max_bytes_required=True, disk_max_stream_bytes=5 * MB, memory_max_stream_bytes=2 * MB), "memory"),
        (account(max_bytes_required=True) | {"jetstream": {"max_file_store": 100 * MB}}, "memory"),
        (account(max_bytes_required=True, max_file=10 * MB, max_mem=0), "file"),
        (account(max_file=1000 * MB, max_mem=0), "file"),
        ({"jetstream": {"max_memory_store": 0}}, "file"),
    ],
    ids=["sizes", "largest stream", "small server", "small account", "no memory", "server without memory"],
)
async def test_a_mesh_starts_with_no_step_by_hand(nats_program, tmp_path, config, presence):
    with EmbeddedServer(nats_program, tmp_path / "nats", **config) as server:
        async with Stack(tmp_path, url=server.url) as stack:
            await assert_that_it_works(stack)
            assert (await configs(stack.mesh, "storage"))["presence"] == presence
            await update_streams(stack.mesh.bus, None, None)
            checks = {check.check for check in await examine(stack.mesh, []) if check.verdict == "warning"}
            assert ("memory" in checks) == (presence == "file")


async def test_meshes_that_start_at_once_share_an_account(nats_program, tmp_path):
    with EmbeddedServer(nats_program, tmp_path, **account(max_bytes_required=True, max_file=1000 * MB)) as server:
        async with contextlib.AsyncExitStack() as cleanup:
            first, *_ = await asyncio.gather(*(cleanup.enter_async_context(Mesh(server.url)) for _ in range(4)))
            sizes = {"log": 200 * MB, "blobs": 200 * MB, "table": 100 * MB, "registry": 20 * MB}
            assert (await configs(first, "max_bytes")).items() >= sizes.items()
            for namespace in ("staging", "review"):
                await (await cleanup.enter_async_context(Mesh(server.url, namespace=namespace))).publish(Ask())


async def test_the_size_can_be_chosen_up_to_what_the_account_allows(nats_program, tmp_path):
    limits = account(max_bytes_required=True, max_file=1000 * MB, disk_max_stream_bytes=600 * MB)
    with EmbeddedServer(nats_program, tmp_path / "nats", **limits) as server:
        async with Stack(tmp_path, url=server.url) as stack:
            listed = (await stack.cli("admin", "streams", "--max-size", "100MB", "--json")).json
            assert [one["max_bytes"] for one in listed[:4]] == [100 * MB, 10 * MB, 50 * MB, 100 * MB]
            await update_streams(stack.mesh.bus, None, 480 * MB)
            before = await configs(stack.mesh, "max_bytes")
            assert (before["log"], before["blobs"]) == (480 * MB, 480 * MB)
            for size, says in ((550 * MB, "lacks the room"), (700 * MB, "600,000,000 bytes"), (NO_LIMIT, "requires")):
                with pytest.raises(Refusal, match=says):
                    await update_streams(stack.mesh.bus, None, size)
                assert await configs(stack.mesh, "max_bytes") == before
            await assert_that_it_works(stack)


async def test_too_few_streams_are_named(nats_program, tmp_path):
    server = EmbeddedServer(nats_program, tmp_path, **account(max_streams=3))
    with server, pytest.raises(BusError, match=r"needs five streams.*max_streams"):
        await Mesh(server.url).__aenter__()


async def test_a_teams_user_brings_the_list_of_replicas_back_with_a_size(nats_program, tmp_path):
    team = {"user": "a", "password": "p"}
    team["permissions"] = Permissions("handfast").of_team([echo.contract], [], "a", [])
    config = account(max_bytes_required=True, max_file=1000 * MB, max_mem=2 * MB)
    config["accounts"]["A"]["users"].append(team)
    with EmbeddedServer(nats_program, tmp_path / "nats", **config) as server:
        async with Stack(tmp_path, url=server.url) as stack:
            await stack.serve(echo, nats_user="a", nats_password="p")
            await asyncio.to_thread(restart, server)
            await until(stack.mesh.replicas)


def tier(size):
    return {"disk_storage": size, "streams": 10, "consumer": 20, "max_bytes_required": True, "max_ack_pending": 100}


async def test_a_single_server_uses_the_tier_of_one_copy(nats_program, tmp_path):
    config = tiered_account(creds := tmp_path / "creds", R1=tier(100 * MB), R3=tier(10 * MB) | {"consumer": 1})
    with EmbeddedServer(nats_program, tmp_path / "nats", **config) as server:
        async with Stack(tmp_path, url=server.url, nats_creds=creds) as stack:
            await assert_that_it_works(stack)
            assert (await configs(stack.mesh, "max_bytes"))["log"] == 20 * MB
            assert (await read_account(stack.mesh.bus.connection, 1)).max_consumers == 20


@pytest.mark.soak
@pytest.mark.parametrize(
    ("tiers", "copies"),
    [
        ({"R1": tier(10 * MB), "R3": tier(100 * MB)}, 3),
        ({"R1": tier(100 * MB)}, 1),
        ({"R1": tier(100 * MB), "R3": tier(0)}, 1),
    ],
)
async def test_a_cluster_keeps_three_copies_if_the_account_has_that_tier(nats_program, tmp_path, caplog, tiers, copies):
    config = tiered_account(creds := tmp_path / "creds", **tiers)
    with three_nodes(nats_program, tmp_path, [config] * 3) as (node, *_):
        async with Stack(tmp_path, url=node.url, nats_creds=creds) as stack:
            await assert_that_it_works(stack)
            assert set((await configs(stack.mesh, "num_replicas")).values()) == {copies}
            assert (await configs(stack.mesh, "max_bytes"))["log"] == 20 * MB
            assert ("has only one copy" in caplog.text) == (copies == 1)
            await update_streams(stack.mesh.bus, None, 45 * MB)
            with pytest.raises(Refusal, match="lacks the room"):
                await update_streams(stack.mesh.bus, None, 60 * MB)


@pytest.mark.soak
async def test_a_cluster_with_no_memory_and_short_queues_works(nats_program, tmp_path):
    config = {"jetstream": {"max_memory_store": 0, "max_buffered_msgs": 3}}
    with three_nodes(nats_program, tmp_path, [config] * 3) as (node, *_):
        async with Stack(tmp_path, url=node.url) as stack:
            await asyncio.gather(*(stack.mesh.publish(Answer()) for _ in range(300)))
            assert len(await stack.facts()) == 300
            await assert_that_it_works(stack)
            assert (await configs(stack.mesh, "storage"))["presence"] == "file"


@pytest.mark.parametrize("limit", [300_000, 70 * MB, 2**30 - MB, 2**31])
async def test_a_single_servers_limit_is_found_if_it_is_near_and_no_stream_is_made(nats_program, tmp_path, limit):
    with EmbeddedServer(nats_program, tmp_path / "nats", jetstream={"max_file_store": limit}) as server:
        async with Mesh(server.url) as mesh:
            connection = mesh.bus.connection
            await mesh.bus.table.stream.change(max_bytes=limit // 4)
            await mesh.bus.presence.stream.delete()
            found = await probe_the_servers_limit(connection, account := await read_account(connection, 1))
            assert found == (pytest.approx(limit * 0.99, rel=0.011) if limit < 2**30 else math.inf)
            assert (await read_account(connection, 1)).streams == account.streams


@contextlib.contextmanager
def a_cluster_of(program, folder, limit, **config):
    with three_nodes(program, folder, [config | {"jetstream": {"max_file_store": limit}}] * 3) as (node, *_):
        yield node.url


@pytest.mark.soak
async def test_a_new_mesh_on_a_cluster_gets_sizes_and_keeps_what_its_operator_chooses(nats_program, tmp_path):
    with a_cluster_of(nats_program, tmp_path, 100 * MB) as url:
        async with Stack(tmp_path, url=url) as stack:
            sizes = await configs(stack.mesh, "max_bytes")
            assert (sizes["log"], sizes["registry"], sizes["table"]) == (pytest.approx(20 * MB, rel=0.03), -1, -1)
            assert 15 * MB < sizes["blobs"] <= 20 * MB
            assert "placement" not in (await stack.mesh.bus.ledger.stream.info())["config"]
            await assert_that_it_works(stack)
            await update_streams(stack.mesh.bus, None, NO_LIMIT)
        async with Mesh(url) as mesh:
            assert (await configs(mesh, "max_bytes"))["log"] == -1
            [check] = [check for check in await examine(mesh, []) if check.check == "headroom"]
            assert (check.verdict, "--max-size" in check.fix) == ("warning", True)


@pytest.mark.soak
async def test_processes_that_start_at_once_on_a_cluster_take_their_share_once(nats_program, tmp_path):
    with a_cluster_of(nats_program, tmp_path, 100 * MB) as url:
        async with contextlib.AsyncExitStack() as cleanup:
            meshes = await asyncio.gather(*(cleanup.enter_async_context(Mesh(url)) for _ in range(4)))
            sizes = await configs(meshes[0], "max_bytes")
        assert 10 * MB < sizes["log"] <= 20 * MB
        assert 10 * MB < sizes["blobs"] <= 20 * MB


@pytest.mark.soak
async def test_a_first_size_fits_the_nodes_when_the_account_allows_more(nats_program, tmp_path):
    with a_cluster_of(nats_program, tmp_path, 20 * MB, **account(max_file=600 * MB)) as url:
        async with Mesh(url) as mesh:
            assert (await configs(mesh, "max_bytes"))["log"] == pytest.approx(4 * MB, rel=0.03)


@pytest.mark.soak
async def test_every_node_has_the_data_when_a_restore_ends(nats_program, tmp_path, stack):
    await assert_that_it_works(stack)
    await stack.mesh.publish(Ask(text="x" * MB))
    saved = await back_up(stack.mesh.bus, backup := tmp_path / "backup.zip")
    monitors = [f"127.0.0.1:{free_port()}" for _ in range(3)]
    with three_nodes(nats_program, tmp_path, [{"http": monitor} for monitor in monitors]) as (node, *_):
        async with Mesh(node.url, namespace=stack.mesh.settings.namespace) as mesh, httpx.AsyncClient() as client:
            await restore(mesh.bus, backup)
            for monitor in monitors:
                [mine] = (await client.get(f"http://{monitor}/jsz?streams=1")).json()["account_details"]
                copied = {stream["name"]: stream["state"]["last_seq"] for stream in mine["stream_detail"]}
                assert not [name for name, info in saved.streams.items() if copied[name] < info["state"]["last_seq"]]


@pytest.mark.soak
async def test_a_backup_is_restored_on_a_cluster_whose_room_is_nearly_all_set_aside(nats_program, tmp_path, stack):
    await assert_that_it_works(stack)
    await back_up(stack.mesh.bus, backup := tmp_path / "backup.zip")
    with a_cluster_of(nats_program, tmp_path, 100 * MB) as url:
        async with Mesh(url, namespace=stack.mesh.settings.namespace) as mesh:
            await update_streams(mesh.bus, None, 45 * MB)
            request = json.dumps({"name": "five", "num_replicas": 5, "max_bytes": 20 * MB}).encode()

            async def the_leader_has_heard_of_the_sizes():
                with pytest.raises(BusError) as refusal:
                    await mesh.bus.connection.ask_once("$JS.API.STREAM.CREATE.five", request, 10)
                return isinstance(refusal.value, NoRoomForStream)

            await until(the_leader_has_heard_of_the_sizes)
            await restore(mesh.bus, backup)
        async with Mesh(url, namespace=stack.mesh.settings.namespace) as mesh:
            assert [run.status for run in await mesh.runs()] == ["completed"]
            assert (await configs(mesh, "max_bytes")).items() >= {"log": 45 * MB, "blobs": 45 * MB}.items()
