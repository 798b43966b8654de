import asyncio
import random
from datetime import timedelta

import pytest

from handfast import Context, Mesh, agent
from handfast.contracts.exceptions import BusError, RunConflict, UsageError
from handfast.core.summary import Search
from handfast.engine.index import RunIndex

from support import settled, until
from support.events import Answer, Ask, Left, Right
from teams import parked


@pytest.fixture(autouse=True)
def _small_pages(monkeypatch, request, tmp_path):
    monkeypatch.setenv("TEST_FOLDER", str(tmp_path))
    if "cli" not in request.node.name:
        monkeypatch.setattr("handfast.core.index.FACTS_IN_A_PAGE", 8)
        monkeypatch.setattr("handfast.engine.index.FACTS_IN_A_PAGE", 8)


@agent(owner="a")
async def echo(ask: Ask) -> Answer:
    return Answer()


async def ids(mesh, limit=50, **filters):
    return [run.run_id for run in await mesh.runs(limit, **filters)]


async def agrees_with_the_log(stack):
    """A new client has only the stored index, and `show` reads only the log."""
    async with Mesh(**stack.settings) as mesh:
        listed = await mesh.runs(1000)
        roots = [fact for fact in await stack.facts(agent="_root") if fact.address.is_root]
        shown = [await mesh.run(await mesh.bus.log.run_id(root)).show(data=False) for root in reversed(roots)]
    fields = {"run_id", "type", "status", "started", "waiting_on", "codes", "labels"}
    assert [one.model_dump(include=fields) for one in listed] == [one.model_dump(include=fields) for one in shown]
    return listed


async def stop_in_every_way(stack):
    mesh = stack.mesh
    await stack.serve(parked.check, parked.joined)
    for number, how in enumerate(["finished", "failed", "person", "finished", "person"]):
        labels = {"customer": f"C-{number % 2}", "region": "eu"}
        await mesh.publish(parked.Ask(how=how), run_id=f"{how}.{number}", labels=labels)
    await mesh.publish(Left(), run_id="nobody's")

    async def are_in_place():
        return len(await mesh.inbox()) == 2 and len(await ids(mesh, status="waiting")) == 2

    await until(are_in_place)
    await mesh.cancel("person.4")


@pytest.mark.parametrize("is_stored", [False, True])
async def test_each_filter_finds_its_runs(stack, mesh, is_stored):
    await stop_in_every_way(stack)
    if is_stored:
        await mesh.index.catch_up(longest_tail=0)
    everything = await agrees_with_the_log(stack)
    started = {run.run_id: run.started for run in everything}
    for filters, expected in [
        ({"labels": {"customer": "C-1"}}, ["finished.3", "failed.1"]),
        ({"labels": {"customer": "C-1", "region": "us"}}, []),
        ({"labels": {"customer": "C-0"}, "status": "completed"}, ["finished.0"]),
        ({"status": "cancelled"}, ["person.4"]),
        ({"status": "unhandled"}, ["nobody's"]),
        ({"type": "test.left"}, ["nobody's"]),
        ({"waiting_on": "check"}, ["person.2"]),
        ({"code": "BROKEN"}, ["failed.1"]),
        ({"code": "BROKEN", "failed": True}, ["failed.1"]),
        ({"labels": {"customer": "C-0"}, "failed": True}, []),
        ({"id_prefix": "f"}, ["finished.3", "failed.1", "finished.0"]),
        ({"id_prefix": "finished.", "before": "finished.3"}, ["finished.0"]),
        ({"since": started["finished.3"]}, ["nobody's", "person.4", "finished.3"]),
        ({"since": started["failed.1"], "until": started["finished.3"].timestamp()}, ["person.2", "failed.1"]),
        ({"since": started["nobody's"] + timedelta(seconds=1)}, []),
    ]:
        assert await ids(mesh, **filters) == expected, filters


async def test_a_search_follows_a_decision_and_a_late_event_at_once(stack, mesh):
    await stop_in_every_way(stack)
    await mesh.index.catch_up(longest_tail=0)
    await mesh.decide((await mesh.inbox())[0].id, result=parked.Checked(size=1))
    await settled(mesh.run("person.2"))
    assert await ids(mesh, status="waiting") == []
    await stack.register(echo)
    await mesh.run("finished.0").publish(Ask(), key="more")
    assert await ids(mesh, waiting_on="echo") == ["finished.0"]
    await agrees_with_the_log(stack)


async def test_an_agent_that_was_called_counts_as_waited_on(stack, mesh):
    @agent(owner="b", subscribe=False)
    async def slow(left: Left) -> Right: ...

    @agent(owner="a")
    async def caller(ask: Ask, ctx: Context) -> None:
        await ctx.call(slow, Left())

    await stack.register(slow)
    await stack.serve(caller)
    await mesh.call("caller", Ask(), run_id="r", labels={"customer": "C-7"})
    assert await until(lambda: ids(mesh, waiting_on="slow", labels={"customer": "C-7"})) == ["r"]


async def test_a_backfill_reopens_the_runs_that_the_index_had_as_over(stack, mesh):
    for number in range(20):
        await mesh.publish(Ask(), run_id=str(number))
    await mesh.index.catch_up(longest_tail=0)
    assert len(await ids(mesh, status="unhandled")) == 20

    @agent(owner="a")
    async def late(ask: Ask) -> None:
        await asyncio.Event().wait()

    await stack.serve(late, backfill=True)
    assert len(await ids(mesh, waiting_on="late")) == 20
    await agrees_with_the_log(stack)


async def test_a_crash_at_any_write_leaves_the_index_right(stack, mesh, monkeypatch):
    class Crash(BaseException): ...

    async def crash_after(writes):
        index, replace = RunIndex(mesh.bus, mesh.registry), mesh.bus.table.replace

        async def counted(*given):
            nonlocal writes
            if (writes := writes - 1) < 0:
                raise Crash
            return await replace(*given)

        with monkeypatch.context() as patch:
            patch.setattr(mesh.bus.table, "replace", counted)
            await index.catch_up(longest_tail=0)

    await stack.register(echo)
    for writes in range(6):
        for number in range(10):
            await mesh.publish(Ask(), run_id=f"{writes}-{number}", labels={"n": str(number)})
        await mesh.cancel(f"0-{writes}")
        with pytest.raises(Crash):
            await crash_after(writes)
        await agrees_with_the_log(stack)
        assert len(await ids(mesh, status="cancelled")) == len(await ids(mesh, labels={"n": "0"})) == writes + 1
        await mesh.index.catch_up(longest_tail=0)


async def test_processes_that_write_the_index_at_once_leave_it_right(stack, mesh):
    async def keep_storing(seed):
        index, chance = RunIndex(mesh.bus, mesh.registry), random.Random(seed)
        while not done.is_set():
            await index.catch_up(longest_tail=0)
            await asyncio.sleep(chance.random() / 100)

    done = asyncio.Event()
    await stack.serve(echo)
    async with asyncio.TaskGroup() as group:
        for seed in range(3):
            group.create_task(keep_storing(seed))
        for run in [await mesh.publish(Ask()) for _ in range(100)]:
            await run.result(Answer, 30)
        done.set()
    assert {run.status for run in await agrees_with_the_log(stack)} == {"completed"}


async def test_a_service_keeps_the_index_and_another_takes_that_over(stack, mesh):
    async def is_up_to_date():
        await mesh.index.room_needed(["log"], exactly=False)
        return mesh.index.head.through == (await mesh.bus.log.stream.bounds())[1] and mesh.index.head.keeper

    keepers = set()
    for _ in range(2):
        async with stack.service(echo):
            await settled(await mesh.publish(Ask()))
            keepers.add(await until(is_up_to_date))
    assert len(keepers) == 2


async def test_a_damaged_index_says_so_and_is_rebuilt_from_the_log(stack, mesh):
    for number in range(40):
        await mesh.publish(Ask(), labels={"n": str(number)})
    await mesh.index.catch_up(longest_tail=0)
    await mesh.bus.table.put("index.outline.0", b"?")
    assert len(await ids(mesh, labels={"n": "0"})) == 1
    await mesh.bus.table.put("index.page.1", b"?")
    await mesh.bus.table.remove("index.page.2")
    with pytest.raises(BusError, match="admin reindex"):
        await mesh.runs()
    assert await mesh.index.rebuild() == len(await agrees_with_the_log(stack)) == 40


async def test_long_ids_and_labels_that_a_page_has_no_room_for_are_still_found(stack, mesh, monkeypatch):
    monkeypatch.setattr("handfast.bus.table._LARGEST_VALUE", 600)
    chance = random.Random(1)
    given = [{f"k{n}": "é\n" + chance.randbytes(99).hex() for n in range(16)} for _ in range(30)]
    for number, labels in enumerate(given):
        await mesh.publish(Ask(), run_id=f"{number}/{chance.randbytes(60).hex()}", labels=labels)
        await mesh.index.catch_up(longest_tail=0)
    assert [run.labels for run in await mesh.runs(labels=given[2])] == [given[2]]
    assert [run.labels for run in await mesh.runs(id_prefix="3/")] == [given[3]]
    await agrees_with_the_log(stack)


async def test_a_store_that_cannot_be_read_in_batches_is_searched_all_the_same(stack, mesh):
    for stream in (mesh.bus.log.stream, mesh.bus.table.stream):
        await stream.change(allow_direct=False)
    for number in range(100):
        await mesh.publish(Ask(), run_id=str(number), labels={"n": str(number)})
    await mesh.index.catch_up(longest_tail=0)
    found = RunIndex(mesh.bus, mesh.registry).find(Search({"n": "3"}))
    assert [summary.run_id async for summary in found] == ["3"]


async def test_an_event_that_is_sent_again_cannot_bring_labels_that_its_run_lacks(mesh):
    for labels in ({"a": "1", "b": "2"}, {"b": "2"}, None):
        await mesh.publish(Ask(), run_id="r", labels=labels)
    with pytest.raises(RunConflict, match="published already"):
        await mesh.publish(Ask(), run_id="r", labels={"a": "2"})


@pytest.mark.parametrize(
    "filters",
    [{"status": "faild"}, {"labels": {"n": 7}}, {"labels": ["a"]}, {"since": "1d"}, {"code": 5}, {"limit": 0}],
)
async def test_a_filter_that_makes_no_sense_is_refused(mesh, filters):
    with pytest.raises(UsageError):
        await mesh.runs(**filters)


@pytest.mark.soak
async def test_the_cli_labels_a_run_and_finds_it(stack):
    await stack.register(echo)
    for run_id, label in (("one", "customer=C=7\x1b"), ("two", "customer=C-8")):
        done = await stack.cli("publish", "test.ask", "-", "--run-id", run_id, "--label", label, stdin=b"{}")
        assert done.status == 0, done.err
    filters = ["--label", "customer=C=7\x1b", "--status", "waiting", "--waiting-on", "echo", "--since", "1h"]
    [found] = (await stack.cli("runs", *filters, "--json")).json
    assert (found["run_id"], found["labels"]) == ("one", {"customer": "C=7\x1b"})
    assert (await stack.cli("runs", *filters)).out.endswith("\tcustomer=C=7\\u001b\n")
    assert "Did you mean" in (await stack.cli("runs", "--type", "test.aks")).err
    assert (await stack.cli("runs", "--label", "customer")).status == 2
