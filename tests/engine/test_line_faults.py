"""Lines and undos outlast the processes that keep them, and a restored backup takes them up."""

import asyncio
import itertools
import signal
import sys
from collections import Counter, defaultdict

import pytest

from handfast import Mesh
from handfast.core.undo import is_at_rest
from handfast.engine.journal import checkpoint_of
from handfast.ops import backup

from support import Stack, settled, step_when, until
from teams.electing import dispatcher_of
from teams.lines import Entry, Order

pytestmark = pytest.mark.soak
ACK_WAIT = 1.5


def serve(stack, *names):
    targets = (f"teams.lines:{name}" for name in names)
    command = [sys.executable, "-m", "teams.faulty"]
    return stack.serving(stack.start("serve", *targets, program=command, ack_wait=ACK_WAIT))


async def publish(mesh, accounts, numbers, **more):
    """Return the runs, whose ids are an account and a number."""
    entries = [Entry(account=account, number=number, **more) for number in numbers for account in accounts]
    return [await mesh.publish(entry, run_id=f"{entry.account}{entry.number}") for entry in entries]


def posted(stack, *, but_for=None):
    """Return the numbers that were posted to each account. What a faulty process did counts only if no other did it."""
    notes, numbers = stack.notes("posted"), defaultdict(list)
    by_the_others = {note["run"] for note in notes if note["pid"] != but_for}
    for note in notes:
        if note["pid"] != but_for or note["run"] not in by_the_others:
            numbers[note["account"]].append(note["number"])
    return numbers


async def outcomes(stack):
    """Return the numbers of each account's successes, in the log's order."""
    numbers = defaultdict(list)
    for fact in await stack.facts(kind="out", agent="post", label="_none"):
        numbers[fact.address.run[0]].append(int(fact.address.run[1:]))
    return numbers


async def line_is_empty(stack):
    async def holds_nothing():
        checkpoint = await checkpoint_of(stack.mesh.bus.table, "post")
        return not (checkpoint.queues or checkpoint.others)

    await until(holds_nothing)
    await stack.caught_up("post")


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP, signal.SIGUSR1], ids=["killed", "frozen", "blocked"])
async def test_another_replica_takes_over_a_line_with_a_backlog_and_a_failed_holder(stack, mesh, fault):
    replicas = await asyncio.gather(serve(stack, "post"), serve(stack, "post"))
    [holder] = await publish(mesh, "h", [0], is_broken=True)
    await step_when(holder, "post", "failed")
    await publish(mesh, "h", range(1, 5))
    victim = await dispatcher_of(stack, "post", replicas)
    await publish(mesh, "abc", range(30))
    victim.send_signal(fault)
    assert sum(map(len, posted(stack).values())) < 90
    *_, last = await publish(mesh, "habc", range(30, 35))

    [successor] = [replica for replica in replicas if replica is not victim]
    await dispatcher_of(stack, "post", [successor])
    if fault == signal.SIGUSR1:
        # A blocked process keeps its leases, and so the accounts whose steps it has taken. Of so many, some go on.
        await publish(mesh, "ijklmnopqrstuvwxyz", [0])
        await until(lambda: posted(stack).keys() - set("abc"))
        (stack.folder / "unblocked").touch()
    await settled(last)
    if fault == signal.SIGSTOP:
        victim.send_signal(signal.SIGCONT)
    for run in await publish(mesh, "abc", range(35, 40)):
        await settled(run)
    assert "h" not in posted(stack)
    assert (await mesh.run("h34").show()).steps[0].behind == holder.id

    (stack.folder / "mended").touch()
    await mesh.redrive(holder.id)
    await settled(mesh.run("h34"))
    await line_is_empty(stack)
    expected = {account: list(range(40)) for account in "abc"} | {"h": [*range(5), *range(30, 35)]}
    if fault == signal.SIGUSR1:
        expected |= {account: [0] for account in "ijklmnopqrstuvwxyz"}
    assert await outcomes(stack) == expected
    assert posted(stack, but_for=None if fault == signal.SIGUSR1 else victim.pid) == expected
    assert fault == signal.SIGKILL or victim.poll() is None


async def test_a_holder_that_no_checkpoint_lists_keeps_its_value_when_the_dispatcher_dies(stack, mesh):
    victim = await serve(stack, "post")
    await settled(*await publish(mesh, "a", [0]))
    (stack.folder / f"stall-{victim.pid}").touch()
    [holder] = await publish(mesh, "h", [0], is_broken=True)
    await step_when(holder, "post", "failed")
    for number in range(1, 4):  # Meanwhile, the replica sends whatever acknowledgement it has for the holder.
        await settled(*await publish(mesh, "a", [number]))
    victim.kill()

    await serve(stack, "post")
    [behind] = await publish(mesh, "h", [1])
    for number in range(4, 7):
        await settled(*await publish(mesh, "a", [number]))
    assert "h" not in posted(stack)
    (stack.folder / "mended").touch()
    await mesh.redrive(holder.id)
    await settled(behind)
    assert posted(stack) == {"a": list(range(7)), "h": [0, 1]}


async def test_a_backup_under_ordered_load_is_restored_with_its_order_and_its_failed_holder(stack, server, tmp_path):
    async def load():
        for number in itertools.count():
            await publish(stack.mesh, "abc", [number])

    await asyncio.gather(serve(stack, "post"), serve(stack, "post"))
    [holder] = await publish(stack.mesh, "h", [0], is_broken=True)
    await publish(stack.mesh, "h", range(1, 5))
    await step_when(holder, "post", "failed")
    loading = asyncio.create_task(load())
    await until(lambda: len(stack.notes("posted")) >= 15)
    await backup.back_up(stack.mesh.bus, tmp_path / "mesh.zip")
    loading.cancel()
    for process in stack.processes:
        process.kill()

    settings = stack.settings | {"url": server.url}
    async with Mesh(**settings) as mesh:
        await backup.restore(mesh.bus, tmp_path / "mesh.zip")
    (folder := tmp_path / "restored").mkdir()
    async with Stack(folder, **settings) as fresh:
        accepted = Counter(fact.address.run[0] for fact in await fresh.facts(kind="out", agent="_root"))
        before = await outcomes(fresh)
        assert all(0 < len(before[account]) < accepted[account] for account in "abc")
        await asyncio.gather(serve(fresh, "post"), serve(fresh, "post"))
        for account in "abch":
            await publish(fresh.mesh, account, [accepted[account]])
        for account in "abc":
            await settled(fresh.mesh.run(f"{account}{accepted[account]}"))
        assert "h" not in posted(fresh)
        (folder / "mended").touch()
        await fresh.mesh.redrive(holder.id)
        await settled(fresh.mesh.run("h5"))
        await line_is_empty(fresh)
        assert await outcomes(fresh) == {account: list(range(count + 1)) for account, count in accepted.items()}
        assert posted(fresh) == {one: list(range(len(before[one]), count + 1)) for one, count in accepted.items()}


async def undone(run):
    """Return the agents and the states of a run's undos, once it is cancelled and at rest."""

    async def is_over():
        tree = await run.tree()
        return tree.cancellation and is_at_rest(tree)

    await until(is_over)
    return [(step.agent, step.status) for step in (await run.show()).steps if step.undoes]


@pytest.mark.parametrize("payer", ["pay", "pay_by_node", "pay_by_flow"])
@pytest.mark.parametrize("last_fact", ["_undo", "_cancelled"])
async def test_a_run_is_undone_though_the_service_that_reached_the_rung_dies(
    stack, mesh, monkeypatch, payer, last_fact
):
    await serve(stack, "reserve", "book", "card")
    with monkeypatch.context() as environment:
        environment.setenv("DIE_AFTER", last_fact)
        dying = await serve(stack, payer)
    run = await mesh.publish(Order())
    await until(lambda: dying.poll() is not None)
    assert dying.returncode == -signal.SIGKILL
    assert ((await run.tree()).cancellation is None) == (last_fact == "_undo")

    await serve(stack, payer)
    assert await undone(run) == [("book", "completed"), ("reserve", "completed")]
    await stack.caught_up("reserve", "book", payer)
    assert [note["what"] for note in stack.notes()] == ["reserve", "book", "declined", "unbooking", "unbook", "release"]

    async def has_an_end_for_each_step():
        return all(step.end for step in (await run.tree()).all_steps)

    await until(has_an_end_for_each_step)


async def test_an_undo_whose_service_is_killed_runs_again_under_its_key_before_the_older_one(stack, mesh):
    _, dying = await asyncio.gather(serve(stack, "reserve", "pay"), serve(stack, "book"))
    run = await mesh.publish(Order(hangs=True))
    await until(lambda: stack.notes("unbooking"))
    dying.kill()
    await serve(stack, "book")
    await until(lambda: len(stack.notes("unbooking")) == 2)
    assert (await run.show()).waiting_on == ["book"]
    (stack.folder / "go").touch()
    assert await undone(run) == [("book", "completed"), ("reserve", "completed")]
    await stack.caught_up("reserve", "book")
    notes = stack.notes()
    assert [note["what"] for note in notes[3:]] == ["unbooking", "unbooking", "unbook", "release"]
    assert len({note["key"] for note in notes[3:6]}) == 1
    assert len({note["key"] for note in notes}) == 5
    assert await mesh.inbox() == []
