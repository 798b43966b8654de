"""Under load on three nodes, with TLS and each team's generated permissions."""

import asyncio
import contextlib
import itertools
import os
import ssl
import time

import pytest
from nodes import Cluster

from handfast import Mesh
from handfast.contracts.exceptions import BusError
from handfast.core.entries import Fact
from handfast.core.facts import DISPATCH, ROOT, Address, matching, parse_token
from handfast.ops import backup
from handfast.ops.doctor import examine
from handfast.ops.permissions import Permissions

from support import TESTS, Stack, until
from system.chaos import checker
from teams import lines, parked, renewal

PROMISED = float(os.environ.get("RESUME_WITHIN", 15))
AGENTS = [renewal.sales, renewal.finance, renewal.legal, renewal.support, renewal.renewal]
ORDERED = lines.post


def users():
    making, contracts = Permissions("handfast"), [one.contract for one in (*AGENTS, ORDERED)]
    shop = making.of_team([], contracts, "shop", ["renewal.requested", "line.entry"])
    blocks = {"admin": making.of_role("admin"), "shop": shop}
    for own in contracts:
        blocks[own.owner] = making.of_team([own], [one for one in contracts if one is not own], "", [])
    named = [{"user": name, "password": "p", "permissions": block} for name, block in blocks.items()]
    return [*named, {"user": "anything", "password": "p"}]


@pytest.fixture
async def cluster(nats_program, tmp_path):
    async with Cluster(nats_program, tmp_path, users()) as cluster:
        cluster.user = lambda name: {"url": cluster.url, "nats_user": name, "nats_password": "p", "tls_ca": cluster.ca}
        yield cluster


@pytest.mark.timeout(900)
async def test_no_loss_no_second_outcome_and_work_resumes(cluster, tmp_path):
    accepted, finished, entries = [], [], {account: [] for account in "abc"}

    async def keep_publishing(lane):
        for number in range(10**6):
            began, mark = time.monotonic(), f"{lane}-{number}"
            run = await shop.publish(renewal.Requested(mark=mark), run_id=mark)
            accepted.append(mark)
            waits.add(asyncio.create_task(finish(run, began)))
            await asyncio.sleep(0.25)  # The load itself.

    async def keep_posting(account):
        for number in range(10**6):
            await shop.publish(lines.Entry(account=account, number=number), run_id=f"{account}{number}")
            entries[account].append(number)
            await asyncio.sleep(0.25)  # The load itself.

    async def finish(run, began):
        assert (await run.result(renewal.Packaged)).marks == [run.id] * 5
        finished.append((began, time.monotonic()))

    async def leader():
        return int((await admin.mesh.bus.log.stream.info())["cluster"]["leader"][-1])

    async def healthy():
        with contextlib.suppress(BusError):
            return ("replicas", "ok") in [(one.check, one.verdict) for one in await examine(admin.mesh, [])]

    async def resumes(what, fault):
        """The time is the promise itself: until a run that began after the fault has ended."""
        fault()
        struck = time.monotonic()

        def ended():
            for wait in waits:
                if wait.done():
                    wait.result()  # Says why, if one has failed.
            return [end for began, end in finished if began > struck]

        took = (await until(ended, timeout=90))[0] - struck
        print(f"\n{what}: work resumed after {took:.1f} s", end="")
        assert took < PROMISED
        await until(lambda: sum(began > struck for began, _ in finished) >= 40)

    def stop(node, *, hard):
        node.process.kill() if hard else node.process.terminate()

    async def start(node):
        await asyncio.to_thread(node.stop)
        await asyncio.to_thread(node.start)
        await until(healthy, timeout=180)

    async with (
        Stack(tmp_path, **cluster.user("admin")) as admin,
        Mesh(**cluster.user("shop"), publisher="shop") as shop,
    ):
        assert {(await one.info())["config"]["num_replicas"] for one in admin.mesh.bus.streams} == {3}
        await asyncio.gather(*(admin.spawn(f"teams.renewal:{one.name}", nats_user=one.owner) for one in AGENTS))
        await asyncio.gather(*(admin.spawn("teams.lines:post", nats_user=ORDERED.owner) for _ in range(2)))
        waits, load = set(), [asyncio.create_task(keep_publishing(lane)) for lane in range(4)]
        load += [asyncio.create_task(keep_posting(account)) for account in entries]
        await until(lambda: len(finished) >= 40)
        node = cluster.nodes[await leader()]
        await resumes("the leader is killed", lambda: stop(node, hard=True))
        assert ("replicas", "problem") in [(one.check, one.verdict) for one in await examine(admin.mesh, [])]
        await start(node)
        for node in cluster.nodes:
            await resumes("a node is restarted", lambda node=node: stop(node, hard=False))
            await start(node)
        isolated = await leader()
        await resumes("the leader is cut off", lambda: setattr(cluster, "cut_off", isolated))
        await resumes("the cut heals", lambda: setattr(cluster, "cut_off", None))
        await until(healthy, timeout=180)
        assert not [lane for lane in load if lane.done()]
        for lane in load:
            lane.cancel()
        await asyncio.wait_for(asyncio.gather(*waits), 120)
        await admin.caught_up(*(one.name for one in (*AGENTS, ORDERED)))
        assert [process.poll() for process in admin.processes] == [None] * 7
        assert not [process for process in admin.processes if "no permission" in process.log.read_text()]
    options = {"user": "anything", "password": "p", "tls": ssl.create_default_context(cafile=cluster.ca)}
    messages = await checker.read_log(cluster.nodes[0].url, **options)
    print(f"\n{len(accepted)} runs, {len(messages)} facts")
    assert checker.complaints(messages, accepted, emitter="legal") == []
    # A step whose acknowledgement was lost is dispatched again beside its journal. That may be late, and runs nothing.
    of_the_agent = [fact for message in messages if (fact := Address.parse(message.subject)).agent == "post"]
    journals = [fact for fact in of_the_agent if not (fact.kind == DISPATCH and parse_token(fact.step)[2])]
    for account, numbers in entries.items():
        # One more entry may have been stored as its publisher was cancelled.
        of_its_steps = [fact.run for fact in journals if fact.run[0] == account]
        turns = [run for run, _ in itertools.groupby(of_its_steps)]
        assert turns[: len(numbers)] == [f"{account}{number}" for number in numbers]
        posted = [note["number"] for note in admin.notes("posted") if note["account"] == account]
        assert list(dict.fromkeys(posted))[: len(numbers)] == numbers


async def lead_from_the_first_node(stream):
    async def is_led_from_there():
        if (await stream.info())["cluster"]["leader"] == "node-0":
            return True
        with contextlib.suppress(BusError):
            await stream.connection.api(f"STREAM.LEADER.STEPDOWN.{stream.name}", {"placement": {"preferred": "node-0"}})
        return False

    await until(is_led_from_there, timeout=120)


@pytest.mark.timeout(600)
async def test_nothing_is_missed_that_was_stored_while_the_leader_was_cut_off(cluster, tmp_path):
    """When the cut heals, a process hears of the new facts while the old leader still answers its reads."""

    def posted(account):
        return [note["number"] for note in stack.notes("posted") if note["account"] == account]

    def read_at_once(notification):
        reads.append(asyncio.create_task(reader.bus.log.next(notification.address, 0)))

    near, far = (cluster.user("anything") | {"url": node.url, "bus_timeout": 120} for node in cluster.nodes[:2])
    async with Stack(tmp_path, **far) as stack, Mesh(**near) as reader:
        mesh, reads = stack.mesh, []
        await stack.spawn("teams.lines:post", url=near["url"])
        reader.bus.log.watch(matching(agent=ROOT), read_at_once)
        for account in "abc":
            await lead_from_the_first_node(mesh.bus.log.stream)
            await (await mesh.call("post", lines.Entry(account="other", number=0))).answer(90)
            await asyncio.gather(*reads)
            cluster.cut_off = 0
            for number in range(3):
                await mesh.publish(lines.Entry(account=account, number=number))
            await mesh.call("post", lines.Entry(account=account, number=3))
            cluster.cut_off = None
            await until(lambda account=account: len(posted(account)) >= 4, timeout=90)
            assert posted(account) == [0, 1, 2, 3]
            assert {type(fact) for fact in await asyncio.gather(*reads)} == {Fact}


async def test_no_read_is_answered_without_a_fact_that_has_been_delivered(cluster):
    """A follower's consumer can deliver a fact before a leader with a slow disk has written it."""
    async with Mesh(**cluster.user("anything")) as mesh, Mesh(**cluster.user("anything")) as other:
        log, whole_run = mesh.bus.log, matching("late")
        log.stream.freshness.note_heard(seq := (await log.stream.bounds())[1] + 1)
        reads = asyncio.gather(log.at("late", seq), log.next(whole_run, 0), log.last(whole_run))
        await until(lambda: reads.done() or log.stream.freshness._behind_since)
        root = await (await other.publish(lines.Entry(account="a", number=0), run_id="late")).root()
        assert [fact and fact.address for fact in await reads] == [root.address] * 3


async def test_a_process_that_moves_to_a_leader_that_is_cut_off_does_not_unlearn_a_fact(cluster):
    behind, current, _ = cluster.nodes
    cluster.chosen, large = current, lines.Entry(account="a" * 2**20, number=1)
    settings = cluster.user("anything") | {"url": await cluster.balancer(), "bus_timeout": 120}
    async with Mesh(**settings) as mesh, Mesh(**settings | {"url": current.url}) as other:
        log, connection, heard = mesh.bus.log, mesh.bus.connection, []
        await other.publish(large, run_id="before")
        for stream in (log.stream, mesh.bus.blobs.stream):
            await lead_from_the_first_node(stream)
        log.watch(matching("after"), heard.append)
        await connection.flush()
        cluster.cut_off = 0
        await other.publish(large, run_id="after")
        root = (await until(lambda: heard))[0].fact()

        cluster.chosen = behind
        await connection.client.force_reconnect()
        await until(lambda: connection.client.is_connected and connection.server["server_name"] == "node-0")
        cluster.chosen, whole_run = current, matching("after")
        by_sequence, the_next, listed, data = await asyncio.gather(
            log.at("after", root.seq), log.next(whole_run, 0), log.addresses(whole_run), log.data(root)
        )
        assert [by_sequence and by_sequence.address, the_next and the_next.address, *listed] == [root.address] * 3
        assert lines.Entry.model_validate_json(data) == large
        cluster.cut_off = None


async def test_a_service_behind_a_balancer_leaves_a_node_that_is_cut_off(cluster, tmp_path):
    async with Stack(tmp_path, **cluster.user("anything") | {"url": cluster.nodes[2].url, "bus_timeout": 120}) as stack:
        await stack.spawn("teams.renewal", url=await cluster.balancer())
        refused = await stack.cli("admin", "streams", "--replicas", "5")
        assert ("too few nodes" in refused.err, refused.err.count("\n")) == (True, 1), refused.err
        cluster.cut_off = 0
        run = await stack.mesh.publish(renewal.Requested(mark="a"), run_id="a")
        assert (await run.result(renewal.Packaged, 90)).marks == ["a"] * 5
        cluster.cut_off = None


async def test_a_single_servers_backup_is_restored_with_three_copies(cluster, tmp_path, monkeypatch):
    monkeypatch.setenv("TEST_FOLDER", str(tmp_path))
    (tmp_path / "go").touch()
    async with Mesh(**cluster.user("admin")) as mesh:
        await backup.restore(mesh.bus, max((TESTS / "stores").glob("*.zip")))
    async with Stack(tmp_path, **cluster.user("anything")) as stack:
        assert (await stack.mesh.bus.log.stream.info())["config"]["num_replicas"] == 3
        await stack.serve(parked.check, parked.joined, parked.last)
        assert await parked.finish(stack.mesh) == parked.SIZES
        await backup.back_up(stack.mesh.bus, tmp_path / "again.zip")
