"""After a scrub, no node of a cluster has a file with what was removed. An old log is rebuilt so that it can be."""

import asyncio
import itertools
import sys

import pytest
from nodes import Cluster

from handfast.bus import scrub
from handfast.contracts.exceptions import Refusal
from handfast.ops.permissions import Permissions

from support import Stack, until
from support.erasing import EVERYTHING, RUN, VALUE, erase_the_customer, found_in, messages, store_the_customer
from support.upgrading import KILLED_AFTER, everything_in
from teams import lines, parked


@pytest.fixture
async def cluster(nats_program, tmp_path):
    admin = {"user": "admin", "password": "p", "permissions": Permissions("handfast").of_role("admin")}
    async with Cluster(nats_program, tmp_path / "nodes", [admin, {"user": "anything", "password": "p"}]) as cluster:
        yield cluster


@pytest.fixture
def tmp_path(tmp_path):
    (tmp_path / "nodes").mkdir()
    return tmp_path


def stack_of(cluster, folder, user, **settings):
    return Stack(folder, url=cluster.url, nats_user=user, nats_password="p", tls_ca=cluster.ca, **settings)


async def start_again(node):
    await asyncio.to_thread(node.stop)
    await asyncio.to_thread(node.start)


@pytest.mark.timeout(400)
async def test_no_node_keeps_what_was_erased_under_load(cluster, tmp_path):
    numbers, is_over = itertools.count(), False

    async def keep_publishing():
        while not is_over:
            await stack.mesh.publish(lines.Entry(account="other", number=next(numbers)))
            await asyncio.sleep(0.05)  # The load itself.

    def every_node_has_everything():
        return all(found_in(node.folder).keys() == EVERYTHING for node in cluster.nodes)

    async with stack_of(cluster, tmp_path, "anything") as stack, stack_of(cluster, tmp_path, "admin") as admin:
        await store_the_customer(stack.mesh)
        await until(every_node_has_everything)
        await start_again(cluster.nodes[0])  # It writes its indexes, and compacts its Raft logs.
        await stack.mesh.bus.table.put("test.shared", VALUE.encode())
        await until(lambda: all("_js_" in str(found_in(node.folder)[VALUE]) for node in cluster.nodes))
        assert "index.db" in str(found_in(cluster.nodes[0].folder)[RUN])
        await stack.spawn("teams.lines:post")
        load = asyncio.create_task(keep_publishing())
        await until(lambda: stack.notes("posted"))
        await erase_the_customer(admin.mesh.bus)
        assert found_in(tmp_path / "nodes") == {}
        is_over = True
        await load
        count = next(numbers)
        await until(lambda: len(stack.notes("posted")) >= count)
        assert [note["number"] for note in stack.notes("posted")] == list(range(count))


@pytest.mark.timeout(400)
async def test_overwriting_outlasts_its_leader_and_an_offline_node_is_refused(cluster, tmp_path):
    async with stack_of(cluster, tmp_path, "admin", bus_timeout=30) as admin:
        bus, log = admin.mesh.bus, admin.mesh.bus.log.stream
        for number in range(20):
            await admin.mesh.publish(lines.Entry(account=RUN, number=number))
        leader, restarts = cluster.nodes[int((await log.info())["cluster"]["leader"][-1])], []

        def killing_the_leader(seqs):
            for nth, seq in enumerate(seqs):
                if nth == 10:
                    leader.process.kill()
                    restarts.append(asyncio.create_task(start_again(leader)))
                yield seq

        await scrub.overwrite(log, killing_the_leader([message.seq for message in await messages(log)]))
        await asyncio.gather(*restarts)
        await scrub.scrub(bus)
        assert await messages(log) == []
        assert found_in(tmp_path / "nodes") == {}
        await asyncio.to_thread(leader.stop)
        await admin.mesh.publish(lines.Entry(account="other", number=0))
        with pytest.raises(Refusal, match=f"{leader.config['server_name']} is offline"):
            await scrub.refuse_unless_erasable(bus)


@pytest.mark.timeout(400)
async def test_a_log_is_rebuilt_with_its_gaps_on_every_node(cluster, tmp_path):
    async with stack_of(cluster, tmp_path, "anything") as stack:
        log = stack.mesh.bus.log.stream
        for published, pruned in (("", ""), ("abcde", "ace"), ("", "bd")):
            for run in published:
                await stack.mesh.publish(parked.Ask(how="finished"), run_id=run)
            for run in pruned:
                await log.purge(filter=f"handfast.run.{run}.>")
            before = await messages(log), (await log.bounds())[1]
            await log.change(deny_delete=True)
            done = await stack.cli("admin", "upgrade", nats_user="admin")
            assert "has been rebuilt" in done.out, done.err
            await start_again(cluster.nodes[int((await log.info())["cluster"]["leader"][-1])])
            assert (await messages(log), (await log.bounds())[1]) == before


@pytest.mark.timeout(900)
async def test_a_log_that_denies_deleting_is_rebuilt_wherever_that_is_killed(cluster, tmp_path, monkeypatch):
    monkeypatch.setenv("TEST_FOLDER", str(tmp_path))
    agents = (parked.check, parked.joined, parked.last)

    async def what_is_kept():
        """A cluster restores a consumer at its first unacknowledged fact, and delivers the later ones again."""
        kept = await everything_in(log)
        return kept._replace(consumers={name: place[:2] for name, place in kept.consumers.items()})

    async with stack_of(cluster, tmp_path, "anything") as stack:
        log = stack.mesh.bus.log.stream
        async with stack.service(*agents):
            await parked.park(stack.mesh, until)
        before = await what_is_kept()
        for steps in itertools.count(1):
            await log.change(deny_delete=True)
            killed = stack.start(steps, program=[sys.executable, "-c", KILLED_AFTER], nats_user="admin")
            if await asyncio.to_thread(killed.wait):
                assert killed.returncode == -9, killed.log.read_text()
                await stack.mesh.bus.presence.stream.purge(filter="handfast.alive.>")  # The lock would soon expire.
                done = await stack.cli("admin", "upgrade", nats_user="admin")
                assert done.status == 0, (steps, done.err)
            assert await what_is_kept() == before, steps
            if killed.returncode == 0:
                break
        assert steps > 10
        assert {len(one["cluster"]["replicas"]) for one in await log.consumers() if "~" in one["name"]} == {2}
        await start_again(cluster.nodes[int((await log.info())["cluster"]["leader"][-1])])
        assert (await everything_in(log)).messages == before.messages
        (tmp_path / "go").touch()
        await stack.serve(*agents)
        assert await parked.finish(stack.mesh) == parked.SIZES
