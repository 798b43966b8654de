"""`handfast admin upgrade` rebuilds a log that release 0.2.0 wrote, and loses nothing wherever it is killed."""

import asyncio
import contextlib
import itertools
import os
import sys

import pytest

from handfast import Mesh
from handfast.bus import scrub
from handfast.bus.client import Bus
from handfast.bus.server.embedded import EmbeddedServer
from handfast.contracts.exceptions import BusError
from handfast.core.facts import matching
from handfast.ops import backup
from handfast.settings import Settings

from support import TESTS, EarlierStack, Stack, restart, until
from support.upgrading import KILLED_AFTER, everything_in, park_runs
from teams import parked

AGENTS = (parked.check, parked.joined, parked.last)


@pytest.fixture
async def old(server, tmp_path, checkout, monkeypatch):
    monkeypatch.setenv("TEST_FOLDER", str(tmp_path))
    stack = EarlierStack(Stack(tmp_path, url=server.url), checkout)
    yield stack
    for process in stack.processes:
        process.kill()
        process.wait()


async def finish_the_parked_runs(stack):
    (stack.folder / "go").touch()
    await stack.serve(*AGENTS)
    assert await parked.finish(stack.mesh) == parked.SIZES
    assert all([row.verified async for row in stack.mesh.audit(0, 2**40, verify=True)])


async def test_the_log_is_rebuilt_as_it_was_and_its_runs_go_on(old, server):
    await park_runs(old)
    async with Stack(old.folder, url=server.url) as new:
        bus, log = new.mesh.bus, new.mesh.bus.log.stream
        for run in ("middle", "kept", "end"):
            await new.mesh.publish(parked.Ask(how="finished"), run_id=run)
        for run in ("middle", "end"):
            await log.purge(filter=matching(run).subject(bus.log.prefix))
        await log.change(max_bytes=50_000_000)
        await bus.log.upgrade()
        restart(server)  # After a purge, the server miscounts what its consumers have left.
        before = await everything_in(log)
        assert before.config.pop("deny_delete")
        done = await new.cli("admin", "upgrade")
        assert (done.status, "has been rebuilt" in done.out) == (0, True)
        restart(server)
        after = await everything_in(log)
        assert not after.config.pop("deny_delete")
        assert after == before
        assert (await new.cli("admin", "upgrade")).out == "The store is up to date.\n"
        assert (await old.cli("runs")).status == 0
        await scrub.refuse_unless_erasable(bus)
        await finish_the_parked_runs(new)
        await new.mesh.run("kept").result(parked.Done, timeout=60)


@pytest.mark.parametrize("pruned", [0, 3])
async def test_an_empty_log_is_rebuilt(old, server, pruned):
    assert (await old.cli("runs")).status == 0
    async with Stack(old.folder, url=server.url) as new:
        log = new.mesh.bus.log.stream
        for _ in range(pruned):
            await new.mesh.publish(parked.Ask(how="finished"))
        await log.purge(filter="handfast.run.>")
        done = await new.cli("admin", "upgrade", bus_timeout=3)
        assert done.status == 0, done.err
        await scrub.refuse_unless_erasable(new.mesh.bus)
        await new.mesh.publish(parked.Ask(how="finished"))
        assert [fact.seq for fact in await new.facts()] == [pruned + 1]


async def test_the_rebuild_waits_until_the_services_are_stopped(old, server):
    service = await old.spawn("teams.parked:check")
    async with Stack(old.folder, url=server.url) as new:
        done = await new.cli("admin", "upgrade")
        assert (done.status, "now announces each fact" in done.out) == (1, True)
        assert "(check). Stop the services" in " ".join(done.err.split())
        await (await new.mesh.publish(parked.Ask(how="finished"))).result(parked.Checked)
        service.kill()
        assert "has been rebuilt" in (await new.cli("admin", "upgrade")).out


async def test_no_acknowledged_write_is_lost(old, server):
    assert (await old.cli("runs")).status == 0
    acknowledged, numbers, is_over = [], itertools.count(), False

    async def keep_publishing():
        while not is_over:
            with contextlib.suppress(BusError):  # A read fails while there is no log.
                run = await new.mesh.publish(parked.Ask(how="finished"), run_id=f"run-{next(numbers)}")
                acknowledged.append(run.id)

    async with Stack(old.folder, url=server.url) as new:
        lanes = asyncio.gather(*(keep_publishing() for _ in range(8)))
        try:
            done, so_far = await new.cli("admin", "upgrade"), len(acknowledged)
            assert done.status == 0, done.err
            await until(lambda: len(acknowledged) > so_far + 20)
        finally:
            is_over = True
            await lanes
        assert set(acknowledged) <= {fact.address.run for fact in await new.facts()}


@pytest.mark.usefixtures("unseen_limit")
async def test_a_server_without_room_for_a_copy_keeps_its_log_as_it_was(nats_program, tmp_path, checkout):
    with EmbeddedServer(nats_program, tmp_path / "nats", jetstream={"max_file_store": 3_000_000}) as server:
        new = Stack(tmp_path, url=server.url)
        assert (await EarlierStack(new, checkout).cli("runs")).status == 0
        async with new:
            for _ in range(20):
                await new.mesh.publish(parked.Ask(how="finished", padding=os.urandom(50_000).hex()))
            await new.mesh.bus.log.upgrade()
            before = await everything_in(new.mesh.bus.log.stream)
            done = await new.cli("admin", "upgrade")
            assert (done.status, "works as before" in " ".join(done.err.split())) == (1, True)
            assert await everything_in(new.mesh.bus.log.stream) == before
            await new.mesh.publish(parked.Ask(how="finished"))


async def test_the_log_is_rebuilt_in_an_account_that_requires_sizes(nats_program, tmp_path):
    limits = {"max_file": 100_000_000, "max_mem": 20_000_000, "max_bytes_required": True}
    accounts = {"hosted": {"jetstream": limits, "users": [{"user": "u", "password": "p"}]}}
    with EmbeddedServer(nats_program, tmp_path / "nats", accounts=accounts) as server:
        async with Stack(tmp_path, url=server.url, nats_user="u", nats_password="p") as new:
            await new.mesh.bus.log.stream.change(deny_delete=True)
            for _ in range(40):
                await new.mesh.publish(parked.Ask(how="finished", padding=os.urandom(50_000).hex()))
            before = await everything_in(new.mesh.bus.log.stream)
            assert "has been rebuilt" in (await new.cli("admin", "upgrade")).out
            after = await everything_in(new.mesh.bus.log.stream)
            assert after == before._replace(config=before.config | {"deny_delete": False})


@pytest.mark.timeout(900)
async def test_an_upgrade_that_is_killed_at_any_step_is_finished_by_the_next(old, server, checkout):
    refusals = set()
    await park_runs(old)
    await old.cli("admin", "backup", "old.zip")
    for steps in itertools.count(1):
        async with Mesh(server.url) as mesh:
            await mesh.bus.delete_streams()
        assert (await old.cli("admin", "restore", "old.zip")).status == 0
        async with Stack(old.folder, url=server.url) as new:
            await new.mesh.bus.log.upgrade()
            before = await everything_in(new.mesh.bus.log.stream)
            killed = new.start(steps, program=[sys.executable, "-c", KILLED_AFTER])
            if await asyncio.to_thread(killed.wait) == 0:
                break
            assert killed.returncode == -9, killed.log.read_text()
            if steps % 3 == 0:
                restart(server)
            else:
                await new.mesh.bus.presence.stream.purge(filter="handfast.alive.>")  # The lock would soon expire.
            try:
                await (bus := Bus(Settings.load(url=server.url))).open()
                await bus.close()
            except BusError as error:
                assert "`handfast admin upgrade`" in str(error)  # noqa: PT017
                refusals.add(str(error))
                assert (await old.cli("runs")).status != 0
            done = await new.cli("admin", "upgrade")
            assert done.status == 0, (steps, done.err)
            after = await everything_in(new.mesh.bus.log.stream)
            assert after == before._replace(config=before.config | {"deny_delete": False}), steps
            assert len((await new.mesh.bus.connection.api("STREAM.NAMES"))["streams"]) == 5
    assert steps > 10
    assert len(refusals) >= 2
    async with Stack(old.folder, url=server.url) as new:
        await finish_the_parked_runs(new)


async def test_an_old_backup_is_restored_to_a_log_that_can_be_erased(own_stack):
    bus = own_stack.mesh.bus
    await backup.restore(bus, TESTS / "stores/0.2.0.zip")
    await scrub.refuse_unless_erasable(bus)
    await scrub.overwrite(bus.log.stream, [fact.seq for fact in await own_stack.facts(run="finished")])
    assert await own_stack.facts(run="finished") == []
