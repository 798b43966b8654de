import asyncio
import contextlib
import itertools
import os
import threading
from unittest.mock import Mock

import pytest

from handfast import AgentError, Escalate, Event, agent
from handfast.bus import attachments, scrub, stream
from handfast.bus.server.embedded import EmbeddedServer
from handfast.contracts.exceptions import BusError, Refusal, StoreFull
from handfast.coordinator.recovery import Recovery
from handfast.engine.journal import FAILURES
from handfast.ops.doctor import examine
from handfast.ops.erase import Eraser, erasures
from handfast.ops.prune import Pruner

from support import Stack, settled, until
from support.attachments import stored
from support.customers import AGENTS, CUSTOMER, files_with, publish_for
from support.events import Answer, Ask, Left, Middle


async def erase(mesh, wait=30, **labels):
    eraser = Eraser(mesh.bus, mesh.registry)
    return await eraser.erase(await eraser.find(None, labels), "dpo", wait)


async def test_after_an_erase_the_servers_files_have_none_of_the_customers_text(own_stack, tmp_path):
    stack, mesh = own_stack, own_stack.mesh
    await stack.serve(*AGENTS)
    await publish_for(mesh, "Someone-Else")
    runs = await publish_for(mesh, CUSTOMER)
    await publish_for(mesh, "Another")
    assert files_with(tmp_path / "nats", CUSTOMER)
    label = f"customer={CUSTOMER}"
    facts = len(await stack.facts())
    for answer in (b"", b"no\n"):
        refused = await stack.cli("erase", "--label", label, stdin=answer)
        assert refused.status == 1
    assert f"erase {len(runs)} runs for good" in refused.err
    assert "cancel 1 open run" in refused.err
    shown = (await stack.cli("erase", "--label", label, "--dry-run", "--json")).json
    assert (shown["runs"], shown["inbox_cases"], len(await stack.facts())) == (len(runs), 1, facts)
    done = await stack.cli("erase", "--label", label, "--by", "dpo", stdin=b"y\n")
    assert (done.status, done.out.startswith(f"Erased {len(runs)} runs")) == (0, True), done.err
    assert files_with(tmp_path / "nats", CUSTOMER) == []
    [record] = (await stack.cli("erasures", "--json")).json
    assert (record["by"], record["runs"], record["is_finished"]) == ("dpo", len(runs), True)
    assert record["objects"] == shown["objects"] > 0
    assert len(await mesh.runs()) == 2 * len(runs)
    assert len(await mesh.runs(failed=True)) == len(await mesh.inbox()) == 2
    for case in await mesh.inbox():
        await mesh.decide(case.id, reject="no")
    assert (await stack.cli("erase", "--label", label, "--yes")).out.startswith("Erased 0 runs")
    assert (await stack.cli("erase", runs[0].id, "--yes")).status == 2
    assert (await stack.cli("erase", "Another-plain", "--yes", "--json")).json["runs"] == 1


async def publish_and_die(mesh, monkeypatch, text):
    """Store two chunks of a large event, and stop as a killed publisher does."""
    write, allowed = mesh.bus.blobs.stream.write, iter(range(3))

    async def die(*given, **options):
        if next(allowed, None) is None:
            raise BusError("died")
        return await write(*given, **options)

    with monkeypatch.context() as patch:
        patch.setattr(mesh.bus.blobs.stream, "write", die)
        with pytest.raises(BusError, match="died"):
            await mesh.publish(Ask(text=text * 100_000), run_id="cut-short")


@pytest.mark.parametrize("then", ["erase", "an erase that dies", "prune"])
async def test_what_a_killed_publisher_left_is_removed_after_a_minute(own_stack, tmp_path, monkeypatch, then):
    mesh = own_stack.mesh
    eraser = Eraser(mesh.bus, mesh.registry)
    await mesh.publish(Ask(text="kept" * 100_000), run_id="kept")
    await publish_and_die(mesh, monkeypatch, CUSTOMER)
    assert (await eraser.contents([])).abandoned_uploads == 0
    too_early = await own_stack.cli("erase", "cut-short", "--yes")
    assert (too_early.status, "data of an upload" in too_early.err) == (1, True)
    with monkeypatch.context() as patch:
        patch.setattr(attachments, "ABANDONED_AFTER", -1)
        assert (await eraser.contents([])).abandoned_uploads == 1
        if then == "prune":
            await Pruner(mesh.bus, mesh.registry, 3600, failed_too=False).prune(dry_run=False)
        elif then == "erase":
            assert (await erase(mesh, customer=CUSTOMER))[0].objects == 1
        else:
            patch.setattr(scrub, "overwrite", Mock(side_effect=BusError("died")))
            with pytest.raises(BusError, match="died"):
                await erase(mesh, customer=CUSTOMER)
    if then == "an erase that dies":
        assert (await own_stack.cli("erase", "cut-short", "--yes")).status == 0
    assert list(await stored(mesh)) == ["kept"]
    assert len(await mesh.bus.blobs.chunk_subjects()) == 1
    assert then == "prune" or files_with(tmp_path / "nats", CUSTOMER) == []
    assert (await mesh.run("kept").result(Ask)).text == "kept" * 100_000


async def test_a_retry_leaves_an_upload_that_is_being_erased_to_the_erasure(mesh, monkeypatch):
    blobs, data = mesh.bus.blobs, os.urandom(300_000)
    await mesh.bus.attachments.put("r", data)
    [old] = await blobs.last_written((await blobs.names_by_run())["r"])
    overwrite, overwritten = scrub.overwrite, []

    async def after_a_retry(stream, seqs):
        await mesh.bus.attachments.put("r", data)
        overwritten.extend([(await stream.get(seq=seq)).data for seq in seqs])
        await overwrite(stream, seqs)

    monkeypatch.setattr(scrub, "overwrite", after_a_retry)
    assert await scrub.overwrite_abandoned(mesh.bus, old)
    assert b"".join(overwritten).startswith(data)
    assert await blobs.get(old.info["name"]) == data


@pytest.mark.parametrize("remover", ["erase", "prune"])
async def test_a_large_event_arrives_whole_if_its_publisher_was_taken_for_dead(own_stack, monkeypatch, remover):
    mesh, writes = own_stack.mesh, itertools.count()
    write = mesh.bus.blobs.stream.write

    async def stand_still(*given, **options):
        if next(writes) == 2:
            if remover == "erase":
                await erase(mesh, customer=CUSTOMER)
            else:
                await Pruner(mesh.bus, mesh.registry, 3600, failed_too=False).prune(dry_run=False)
            assert await stored(mesh) == {}
        return await write(*given, **options)

    monkeypatch.setattr(attachments, "ABANDONED_AFTER", -1)
    monkeypatch.setattr(mesh.bus.blobs.stream, "write", stand_still)
    await mesh.publish(event := Ask(text=os.urandom(200_000).hex()), run_id="slow")
    assert await mesh.run("slow").result(Ask) == event
    assert len(await mesh.bus.blobs.chunk_subjects()) == 1


@pytest.mark.soak
@pytest.mark.parametrize("deletes", [0, 2, 9])
@pytest.mark.parametrize("then", ["erase", "prune"])
async def test_an_erase_that_dies_is_finished_by_the_next_erase_or_prune(
    own_stack, tmp_path, monkeypatch, deletes, then
):
    stack, mesh = own_stack, own_stack.mesh
    await stack.serve(*AGENTS)
    await publish_for(mesh, "Another")
    runs = await publish_for(mesh, CUSTOMER)
    monkeypatch.setattr("handfast.ops.erase._RUNS_IN_A_BATCH", 2)
    delete, allowed = scrub.delete, iter(range(deletes))

    async def die(*given, **options):
        if next(allowed, None) is None:
            raise BusError("died")
        await delete(*given, **options)

    with monkeypatch.context() as patch:
        patch.setattr(scrub, "delete", die)
        with pytest.raises(BusError, match="died"):
            await erase(mesh, customer=CUSTOMER)
    roots = [fact for fact in await stack.facts(agent="_root") if fact.address.is_root]
    assert len(await mesh.runs()) == len(roots) > len(runs)
    assert [one.is_finished for one in await erasures(mesh.bus)] == [False]
    assert [check.verdict for check in await examine(mesh, []) if check.check == "erasures"] == ["warning"]
    again = ["erase", runs[0].id, "--yes"] if then == "erase" else ["prune", "--older-than", "1d"]
    done = await stack.cli(*again)
    assert (done.status, "Finished the erasure that dpo began" in done.err) == (0, True)
    assert files_with(tmp_path / "nats", CUSTOMER) == []
    assert [(one.runs, one.is_finished) for one in await erasures(mesh.bus)] == [(len(runs), True)]
    assert len(await mesh.runs()) == len(runs)


async def test_an_open_run_is_undone_before_it_is_erased_and_an_ended_one_is_not(stack, mesh):
    released = []

    class Declined(AgentError, code="DECLINED"): ...

    async def release(ask: Ask, held: Middle) -> None:
        released.append(ask.text)

    @agent(owner="a", undo=release)
    async def reserve(ask: Ask) -> Middle:
        return Middle(text=ask.text)

    @agent(owner="b", errors={Declined: []})
    async def pay(middle: Middle) -> Answer:
        if middle.text == "failed":
            raise Declined
        if middle.text == "open":
            await asyncio.Event().wait()
        return Answer()

    await stack.serve(pay)
    async with stack.service(reserve):
        for how in ("completed", "failed"):
            await settled(await mesh.publish(Ask(text=how), run_id=how, labels={"c": "7"}))
        await (await mesh.publish(Ask(text="open"), run_id="open", labels={"c": "7"})).result(Middle)
    done = await stack.cli("erase", "--label", "c=7", "--yes", "--wait", "0")
    assert (done.status, done.out.startswith("Erased 2 runs")) == (1, True)
    assert "Run open stays, because it is waiting on reserve" in done.err
    await stack.serve(reserve)
    record, left = await erase(mesh, c="7")
    assert (record.runs, left, released, await stack.facts()) == (1, [], ["open"], [])


async def test_a_thread_that_outlives_its_erased_run_stores_nothing(stack, mesh):
    began, go, ended = (threading.Event() for _ in range(3))

    @agent(owner="a")
    def stubborn(ask: Ask) -> Left:
        began.set()
        go.wait(60)
        ended.set()
        return Left(text=ask.text)

    async with stack.service(stubborn, drain_timeout=10):
        await mesh.publish(Ask(text=CUSTOMER), labels={"c": "7"})
        await until(began.is_set)
        await erase(mesh, c="7")
        go.set()
        await until(ended.is_set)
    assert await stack.facts() == []


async def test_erasing_a_failed_run_frees_its_place_in_an_ordered_line(stack, mesh):
    class Declined(AgentError, code="DECLINED"): ...

    class Payment(Event, name="test.payment"):
        account: str
        amount: int

    @agent(owner="a", ordered_by="account", errors={Declined: []})
    async def book(payment: Payment) -> Answer:
        if not payment.amount:
            raise Declined
        return Answer()

    await stack.serve(book)
    await settled(await mesh.publish(Payment(account="a", amount=0), labels={"c": "7"}))
    behind = await mesh.publish(Payment(account="a", amount=1))
    await erase(mesh, c="7")
    assert await behind.result(Answer, 60)


@pytest.mark.parametrize("line", ["ordered_by", "fair_by"])
async def test_a_run_that_waited_in_a_line_is_not_written_to_after_it_is_erased(stack, mesh, line):
    go = asyncio.Event()

    @agent(owner="a", concurrency=1, **{line: "text"})
    async def slow(ask: Ask) -> Answer:
        await go.wait()
        return Answer()

    await stack.serve(slow)
    others = [await mesh.publish(Ask(text="one")) for _ in range(4)]
    for number in range(3):
        await mesh.publish(Ask(text="one"), run_id=f"erased{number}", labels={"c": "7"})
    others.append(await mesh.publish(Ask(text="one")))
    await erase(mesh, c="7")
    go.set()
    for run in others:
        await run.result(Answer, 60)
    assert {fact.address.run for fact in await stack.facts()} == {run.id for run in others}


async def test_on_a_server_that_others_have_filled_an_erase_changes_nothing_and_says_so(nats_program, tmp_path):
    with EmbeddedServer(nats_program, tmp_path / "nats", jetstream={"max_file_store": 500_000}) as server:
        async with Stack(tmp_path, url=server.url) as stack:
            await stack.mesh.publish(Ask(), run_id="r")
            for size in (50_000, 0):
                with contextlib.suppress(StoreFull):
                    for number in itertools.count():
                        await stack.mesh.bus.table.put(f"{size}.{number}", bytes(size))
            refused = await stack.cli("erase", "r", "--yes")
            assert (refused.status, "no room to record" in refused.err, len(await stack.facts())) == (1, True, 1)


async def test_an_erase_clears_a_batch_that_was_staged_and_never_stored(own_stack, tmp_path):
    mesh = own_stack.mesh
    await mesh.publish(Ask(), labels={"customer": CUSTOMER})
    headers = "Nats-Batch-Id: cut-short\r\nNats-Batch-Sequence: 1\r\n"
    await mesh.bus.connection.request(mesh.bus.log.stream.spare_subject, b"Staged-Text", headers)
    await until(lambda: files_with(tmp_path / "nats", "Staged-Text"))
    await erase(mesh, customer=CUSTOMER)
    assert files_with(tmp_path / "nats", "Staged-Text") == []
    assert (await mesh.bus.log.stream.info())["config"]["allow_atomic"]


async def test_a_list_that_an_erase_reorders_loses_nothing_in_silence(own_stack, monkeypatch):
    class Broken(AgentError, code="BROKEN"): ...

    @agent(owner="a", errors=[Broken])
    async def fails(ask: Ask) -> None:
        raise Broken

    @agent(owner="a", errors={Broken: Escalate("people")})
    async def asks(left: Left) -> None:
        raise Broken

    async def failed_ids():
        first = await mesh.runs(3, failed=True)
        return [run.run_id for run in first + await mesh.runs(9, failed=True, position=first[-1].position)]

    mesh, ids = own_stack.mesh, [str(number) for number in range(6)]
    await own_stack.serve(fails, asks)
    for run_id in reversed(ids):
        await settled(await mesh.publish(Ask(), run_id=run_id))
    await mesh.publish(Left())
    [case], [*_, last] = await until(mesh.inbox), await mesh.runs(3, failed=True)

    write_again, seen = scrub._write_again, []

    async def listing_meanwhile(table, row):
        await write_again(table, row)
        if f".{FAILURES}." in row.subject and len(seen) < 4:
            seen.append({run.run_id for run in await mesh.runs(failed=True)})
            with pytest.raises(Refusal, match="Start from the first page"):
                await failed_ids()

    monkeypatch.setattr(scrub, "_write_again", listing_meanwhile)
    await scrub.scrub(mesh.bus)
    assert seen == [set(ids)] * 4
    for next_page in (mesh.runs(failed=True, position=last.position), mesh.inbox(after=case.position)):
        with pytest.raises(Refusal, match="Start from the first page"):
            await next_page
    assert await failed_ids() == ids

    monkeypatch.undo()
    monkeypatch.setattr(stream, "_MOST_IN_A_WINDOW", 2)
    walk = Recovery(mesh.bus, mesh.registry).failed_runs()
    found = [await anext(walk)]
    await mesh.redrive("0")
    await settled(mesh.run("0"))
    await scrub.scrub(mesh.bus)
    assert sorted(tree.root.address.run for tree, _ in found + [one async for one in walk]) == ids
    assert await failed_ids() == ids
