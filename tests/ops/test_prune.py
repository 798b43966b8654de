import asyncio
import contextlib
import os
import signal

import pytest

from handfast import Blob, Event, Mesh, agent, join
from handfast.bus import scrub
from handfast.bus.server.embedded import EmbeddedServer
from handfast.contracts.exceptions import BusError, NotFound, Refusal, StoreFull
from handfast.core.entries import Output
from handfast.core.step import Step
from handfast.engine.index import RunIndex
from handfast.ops.prune import Pruner

from support import settled, until
from support.events import Answer, Ask, Left, Right
from teams import parked


class Upload(Event, name="test.upload"):
    file: Blob


@pytest.fixture(autouse=True)
def _folder(monkeypatch, tmp_path):
    monkeypatch.setenv("TEST_FOLDER", str(tmp_path))


@pytest.fixture
def _as_if_an_agent_were_far_behind(monkeypatch):
    monkeypatch.setattr("handfast.bus.removal._LAG_FOR_PURGING", -1)


async def prune(mesh, age=0, *, failed=False, dry_run=False, **options):
    pruned = await Pruner(mesh.bus, mesh.registry, age, failed_too=failed, **options).prune(dry_run=dry_run)
    return pruned.runs, [(holder.run_id, holder.why) for holder in pruned.held_back_by]


async def ids(mesh):
    return [run.run_id for run in await mesh.runs(1000)]


async def rows_of_runs(mesh):
    keys = [row.key async for row in mesh.bus.table.rows(">")]
    return [
        key for key in keys if key.startswith(("inbox", "failed", "cancelled", "budget", "index.page", "index.out"))
    ]


async def test_prune_removes_each_finished_run_whatever_is_open_before_it(stack, mesh):
    await stack.serve(parked.check, parked.joined)
    early = await mesh.publish(parked.Ask(how="person", padding="x" * 200_000), run_id="early")
    [case] = await until(mesh.inbox)
    await settled(await mesh.publish(parked.Ask(how="failed"), run_id="failed"))
    held = await mesh.publish(parked.Ask(how="person", padding="y" * 200_000), run_id="held")
    await settled(await mesh.publish(parked.Ask(how="finished", padding="z" * 200_000), run_id="late"))
    await mesh.publish(parked.Ask(how="person"), run_id="cancelled", token_budget=5)
    await mesh.cancel("cancelled")
    await mesh.decide(case.id, result=parked.Checked(size=1))
    await settled(early)
    await stack.caught_up("check", "joined")
    assert await prune(mesh, 3600) == (0, [])
    assert await prune(mesh, dry_run=True) == await prune(mesh) == (3, [("failed", "failed"), ("held", "waiting")])
    assert {fact.address.run for fact in await stack.facts()} == {"failed", "held"}
    assert list(await mesh.bus.blobs.names_by_run()) == ["held"]
    done = await stack.cli("prune", "--older-than", "0s", "--failed")
    assert done.out == "Removed 1 run.\nKept run held, which is still open. Let it finish, or cancel it.\n"
    assert await ids(mesh) == ["held"]
    (stack.folder / "go").touch()
    await mesh.decide((await mesh.inbox())[0].id, retry=True)
    assert (await held.result(parked.Joined)).size == 200_000
    assert await prune(mesh) == (1, [])
    assert (await stack.facts(), await rows_of_runs(mesh)) == ([], [])
    assert (await mesh.bus.blobs.stream.info())["state"]["messages"] == 0
    with pytest.raises(NotFound):
        await early.show()
    assert await (await mesh.publish(parked.Ask(how="finished"))).result(parked.Joined, 30)


async def test_each_event_type_can_have_an_age_of_its_own(stack, mesh):
    for number in range(2):
        for event in (Ask(), Left(), Right()):
            await mesh.publish(event, run_id=f"{type(event).__name__}{number}")
    refused = await stack.cli("prune", "--older-than", "0s", "--older-than", "test.lfet=1d")
    assert (refused.status, "Did you mean 'test.left'" in refused.err.replace('"', "'")) == (2, True)
    assert (await stack.cli("prune", "--older-than", "test.right=0s")).out == "Removed 2 runs.\n"
    assert (await stack.cli("prune", "--older-than", "0s", "--older-than", "test.left=never")).status == 0
    assert await ids(mesh) == ["Left1", "Left0"]
    for wrong in (["1x"], ["never"], ["=1d"], ["1d", "--older-than", "2d"]):
        assert (await stack.cli("prune", "--older-than", *wrong)).status == 2


async def finished_runs_around_an_open_one(stack):
    @agent(owner="a")
    async def never(left: Left) -> None: ...

    await stack.register(never)
    for run_id in "abc":
        await stack.mesh.publish(Upload(file=Blob(run_id.encode(), name="f")), run_id=run_id)
    await stack.mesh.publish(Left(), run_id="open")
    for run_id in "def":
        await stack.mesh.publish(Upload(file=Blob(run_id.encode(), name="f")), run_id=run_id)


@pytest.mark.parametrize(("reopened", "hook"), [("b", "_read_the_index"), ("e", "_read_the_index"), ("e", "_cut")])
async def test_a_run_that_is_added_to_while_prune_looks_stays(stack, mesh, monkeypatch, reopened, hook):
    await finished_runs_around_an_open_one(stack)
    step = getattr(Pruner, hook)

    async def and_reopen(self):
        found = await step(self)
        await mesh.run(reopened).publish(Right(), key="late")
        return found

    monkeypatch.setattr(Pruner, hook, and_reopen)
    assert (await prune(mesh))[0] == 5
    assert set(await ids(mesh)) == {reopened, "open"}
    assert len(await stack.facts(run=reopened)) == 2
    assert await (await mesh.attachments(reopened))[0].read() == reopened.encode()


async def test_an_addition_waits_for_a_prune_of_its_run_and_of_no_other(stack, mesh, monkeypatch):
    await finished_runs_around_an_open_one(stack)
    purge, additions = mesh.bus.log.stream.purge, []

    async def add_and_purge(**which):
        if ".e." in which.get("filter", ""):
            additions.append(asyncio.create_task(late.publish(Right(), key="late")))
            await mesh.run("open").publish(Right(), key="late")
            assert not additions[0].done()
        await purge(**which)

    await (late := mesh.run("e")).root()
    monkeypatch.setattr(mesh.bus.log.stream, "purge", add_and_purge)
    assert (await prune(mesh))[0] == 6
    with pytest.raises(NotFound):
        await additions[0]
    assert {fact.address.run for fact in await stack.facts()} == {"open"}


async def test_an_addition_that_a_prune_overtakes_is_neither_confirmed_nor_left_behind(stack, mesh, monkeypatch):
    await settled(run := await mesh.publish(Ask()))
    store = mesh.publisher.store

    async def prune_and_store(*given):
        await prune(mesh)
        return await store(*given)

    monkeypatch.setattr(mesh.publisher, "store", prune_and_store)
    with pytest.raises(NotFound, match="has been pruned"):
        await run.publish(Left(), key="late")
    assert await stack.facts() == []


@pytest.mark.parametrize("purges", range(4))
async def test_a_prune_that_dies_leaves_the_search_right_and_the_next_one_finishes(stack, mesh, monkeypatch, purges):
    await finished_runs_around_an_open_one(stack)
    purge, allowed = mesh.bus.log.stream.purge, iter(range(purges))

    async def die(**which):
        is_last = next(allowed, None) is None
        await purge(**which)
        if is_last:
            raise BusError("died")

    with monkeypatch.context() as patch:
        patch.setattr(mesh.bus.log.stream, "purge", die)
        with pytest.raises(BusError, match="died"):
            await prune(mesh)
    await mesh.publish(Left(), run_id="a")
    async with Mesh(**stack.settings) as other:
        assert await ids(other) == [fact.address.run for fact in reversed(await stack.facts())]
    await prune(mesh)
    assert await ids(mesh) == ["a", "open"]
    assert set(await mesh.bus.blobs.names_by_run()) <= {"a"}
    assert mesh.index.head.in_doubt == 0


@pytest.mark.usefixtures("_as_if_an_agent_were_far_behind")
@pytest.mark.parametrize("scanned", [0, 100])
@pytest.mark.parametrize("deletes", [0, 1, 2, 4, 100])
async def test_a_run_that_is_deleted_fact_by_fact_goes_whole_even_after_a_crash(
    stack, mesh, monkeypatch, deletes, scanned
):
    monkeypatch.setattr("handfast.bus.removal._FACTS_SCANNED_FOR_A_RUN", scanned)
    await stack.serve(parked.check, parked.joined)
    await mesh.publish(parked.Ask(how="person"), run_id="open")
    for run_id in "ab":
        await settled(await mesh.publish(parked.Ask(how="finished", padding="x" * 200_000), run_id=run_id))
    delete, allowed = scrub.delete, iter(range(deletes))

    async def die(*given, **options):
        if next(allowed, None) is None:
            raise BusError("died")
        await delete(*given, **options)

    with monkeypatch.context() as patch, contextlib.suppress(BusError):
        patch.setattr(scrub, "delete", die)
        await prune(mesh)
    roots = [fact.address.run for fact in await stack.facts(agent="_root")]
    assert (len(roots) < 3) == (deletes > 0)
    assert await ids(mesh) == roots[::-1]
    await prune(mesh)
    assert {fact.address.run for fact in await stack.facts()} == {"open"}
    assert (await mesh.bus.blobs.stream.info())["state"]["messages"] == 0


async def test_a_prune_does_not_go_by_an_index_that_a_rebuild_has_set_back(stack, mesh, monkeypatch):
    await finished_runs_around_an_open_one(stack)
    await mesh.run("e").publish(Left(), key="reopened")
    read = Pruner._read_the_index

    async def and_rebuild(self):
        await read(self)
        with monkeypatch.context() as patch:  # The rebuild gets as far as the fact before the one that reopened "e".
            patch.setattr("handfast.engine.index._FACTS_IN_A_ROUND", 6)
            store = RunIndex._store

            async def store_and_die(index):
                await store(index)
                raise BusError("died")

            patch.setattr(RunIndex, "_store", store_and_die)
            with pytest.raises(BusError, match="died"):
                await mesh.index.rebuild()

    with monkeypatch.context() as patch:
        patch.setattr(Pruner, "_read_the_index", and_rebuild)
        with pytest.raises(Refusal, match="Prune again"):
            await prune(mesh)
    await prune(mesh)
    assert await ids(mesh) == ["e", "open"]


async def test_two_prunes_do_not_run_at_once(mesh, monkeypatch):
    async def refuse(**_):
        with pytest.raises(Refusal, match="another prune"):
            await prune(mesh)
        raise BusError("refused")

    await settled(run := await mesh.publish(Ask()))
    monkeypatch.setattr("handfast.bus.lock.LONGEST_WAIT", 0)
    monkeypatch.setattr(mesh.bus.log.stream, "purge", refuse)
    with pytest.raises(BusError):
        await prune(mesh)
    await run.publish(Left(), key="late")
    assert len((await run.show()).events) == 2


async def test_a_cut_spares_a_run_that_the_index_has_lost(stack, mesh):
    await finished_runs_around_an_open_one(stack)
    await mesh.index.catch_up(longest_tail=0)
    await mesh.index.remove([(await mesh.run("open").root()).seq])
    await prune(mesh)
    assert [fact.address.run for fact in await stack.facts()] == ["open"]


async def test_a_fact_that_another_program_wrote_late_is_removed_at_any_age(stack, mesh):
    root = await (await mesh.publish(Ask(), run_id="r")).root()
    await prune(mesh)
    late = Step("frozen", root).draft_outcome(Output(type="test.left", version=1), b"{}")
    late.follows = 0
    await mesh.bus.log.append(late)
    assert await ids(mesh) == []
    assert (await prune(mesh, 3600), await stack.facts()) == ((0, []), [])


async def test_chunks_that_no_metadata_names_are_removed(mesh, monkeypatch):
    await mesh.bus.connection.jetstream(f"$O.{mesh.settings.namespace}_blobs.C.cutshort", b"x" * 1000)
    await mesh.publish(Ask(text="x" * 200_000), run_id="kept")
    monkeypatch.setattr("handfast.ops.leftovers._ORPHANED_AFTER", 0)
    await prune(mesh, 3600)
    assert len(await mesh.bus.blobs.chunk_subjects()) == 1
    assert len((await mesh.run("kept").show()).events[0].data["text"]) == 200_000


@pytest.mark.soak
async def test_a_replica_that_was_frozen_writes_nothing_into_a_run_that_has_been_pruned(stack, mesh):
    (stack.folder / "slow.py").write_text(
        "from handfast import Context, agent\n"
        "from support.events import Ask, Left\n"
        "from teams import note, released\n"
        "from teams.waiting import until\n"
        "@agent(owner='a')\n"
        "async def slow(ask: Ask, ctx: Context) -> Left:\n"
        "    note('began', ctx)\n"
        "    await until(released)\n"
        "    note('ended', ctx)\n"
        "    return Left()\n"
    )
    frozen = await stack.spawn(stack.folder / "slow.py", ack_wait=1)
    run = await mesh.publish(Ask())
    await until(lambda: stack.notes("began"))
    os.kill(frozen.pid, signal.SIGSTOP)
    (stack.folder / "go").touch()
    await stack.spawn(stack.folder / "slow.py", ack_wait=1)
    await run.result(Left, 60)
    assert (await prune(mesh))[0] == 1
    os.kill(frozen.pid, signal.SIGCONT)
    await until(lambda: len(stack.notes("ended")) == 2)
    frozen.terminate()
    await until(lambda: frozen.poll() is not None)
    assert await stack.facts() == []


@pytest.mark.usefixtures("unseen_limit")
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
