"""The store of attachments keeps one copy for a run, whoever races or dies, and pruning and backups cover it."""

import asyncio
import hashlib

import pytest
from nats.js.object_store import ObjectStore

from handfast import Blob, Event, Mesh, agent
from handfast.bus import attachments
from handfast.bus.connection import NotPermitted
from handfast.contracts.exceptions import InvalidEvent, NotFound, StoreFull, TooLarge, UsageError
from handfast.ops import backup
from handfast.ops.prune import Pruner

from support.attachments import PDF, Read, Upload, bytes_stored, objects_by_run, stored

DATA = bytes(range(256)) * 2000
SHA256 = hashlib.sha256(DATA).hexdigest()


class Crash(Exception): ...


def crash_at(monkeypatch, stream, method, number):
    """Let a process get no further than its nth call of one of a stream's methods."""
    real, calls = getattr(stream, method), iter(range(1, 1000))

    async def dying(*arguments, **options):
        if next(calls) == number:
            raise Crash
        return await real(*arguments, **options)

    monkeypatch.setattr(stream, method, dying)


async def subjects_and_chunks(stream):
    """An object has one subject for its chunks, and one for the versions of its metadata."""
    return (await stream.info())["state"]["num_subjects"], len([chunk async for chunk in stream.walk("$O.*.C.*")])


async def test_racing_writers_leave_one_copy_that_any_nats_client_reads(stack, mesh):
    async with Mesh(**stack.settings) as other:
        puts = [one.bus.attachments.put("r", DATA) for one in (mesh, other) * 4]
        assert await asyncio.gather(*puts) == [SHA256] * 8
    assert await mesh.bus.attachments.get("r", SHA256) == DATA
    assert await subjects_and_chunks(mesh.bus.blobs.stream) == (2, 4)
    name = mesh.bus.blobs.stream.name
    plain = ObjectStore(name.removeprefix("OBJ_"), name, mesh.bus.connection.client.jetstream())
    assert (await plain.get_info(f"r/sha256-{SHA256}")).chunks == 4
    assert await mesh.bus.attachments.get("r", await mesh.bus.attachments.put("r", b"")) == b""


async def test_only_the_runs_own_attachment_is_found(stack, mesh):
    await mesh.bus.attachments.put("r", DATA)
    for run, sha256 in (("other", SHA256), ("r", "0" * 64), ("other", f"../r/sha256-{SHA256}")):
        with pytest.raises(NotFound, match="no attachment"):
            await mesh.bus.attachments.get(run, sha256)
    with pytest.raises(UsageError, match="not a run's token"):
        await mesh.bus.attachments.put("a/b", DATA)
    async with Mesh(**stack.settings, max_event_bytes=1024) as small:
        with pytest.raises(TooLarge, match="over the limit of 1,024"):
            await small.bus.attachments.put("r", DATA)


@pytest.mark.parametrize("writes", [2, 4, 6])
async def test_a_put_goes_on_from_a_crash_and_pruning_finds_what_that_left(mesh, monkeypatch, writes):
    blobs = mesh.bus.blobs
    for run in ("abandoned", "r"):
        crash_at(monkeypatch, blobs.stream, "write", writes)
        with pytest.raises(Crash):
            await mesh.bus.attachments.put(run, DATA)
        with pytest.raises(NotFound):
            await mesh.bus.attachments.get(run, SHA256)
    await blobs.purge((await objects_by_run(blobs))["abandoned"])
    assert await mesh.bus.attachments.get("r", await mesh.bus.attachments.put("r", DATA)) == DATA
    assert await subjects_and_chunks(blobs.stream) == (2, 4)


async def test_pruning_takes_nothing_from_a_new_run_with_an_old_id(mesh, monkeypatch):
    blobs = mesh.bus.blobs
    await mesh.bus.attachments.put("r", content := await PDF.read())
    listed = (await objects_by_run(blobs))["r"]
    await mesh.publish(Upload(document=PDF), run_id="r")
    await blobs.purge(listed)
    assert await mesh.bus.attachments.get("r", PDF.sha256) == content

    crash_at(monkeypatch, blobs.stream, "purge", 2)
    with pytest.raises(Crash):
        await blobs.purge((await objects_by_run(blobs))["r"])
    assert await mesh.bus.attachments.get("r", await mesh.bus.attachments.put("r", content)) == content


async def test_a_full_store_refuses_the_event_and_can_still_be_emptied(stack, mesh):
    blobs = mesh.bus.blobs
    await mesh.bus.attachments.put("old", DATA)
    await blobs.stream.change(max_bytes=await bytes_stored(mesh))
    with pytest.raises(StoreFull):
        await mesh.publish(Upload(document=PDF))
    assert await stack.facts() == []
    await blobs.purge((await objects_by_run(blobs))["old"])
    assert await bytes_stored(mesh) == 0


class Pair(Event, name="doc.pair"):
    documents: list[Blob]


async def prune_nothing_by_age(mesh):
    await Pruner(mesh.bus, mesh.registry, 90 * 86_400, failed_too=False).prune(dry_run=False)


@pytest.mark.parametrize("may_purge", [True, False])
async def test_an_upload_that_a_full_store_refuses_gives_its_room_back(mesh, monkeypatch, may_purge):
    async def forbidden(**_):
        raise NotPermitted

    if not may_purge:
        monkeypatch.setattr(mesh.bus.blobs.stream, "purge", forbidden)
    await mesh.bus.blobs.stream.change(max_bytes=400_000)
    with pytest.raises(StoreFull):
        await mesh.publish(Pair(documents=[Blob(b"whole" * 2000), Blob(DATA)]))
    assert await bytes_stored(mesh) <= (0 if may_purge else 3000)
    await mesh.publish(Upload(document=PDF))


async def test_pruning_removes_what_a_dead_upload_left_and_spares_a_slow_one(mesh, monkeypatch):
    blobs, write = mesh.bus.blobs, mesh.bus.blobs.stream.write
    await mesh.publish(Upload(document=PDF), run_id="begun")
    await mesh.bus.attachments.put("dead", b"whole")
    crash_at(monkeypatch, blobs.stream, "write", 3)
    with pytest.raises(Crash):
        await mesh.bus.attachments.put("dead", DATA)
    await prune_nothing_by_age(mesh)
    assert await stored(mesh) == {"begun": [PDF.size], "dead": [0, 5]}

    async def prune_after_a_chunk(subject, *arguments, **options):
        seq = await write(subject, *arguments, **options)
        if ".C." in subject:  # All but this chunk is older than the grace.
            now = (await blobs.stream.get(seq=seq)).at + attachments.ABANDONED_AFTER - 1e-5
            monkeypatch.setattr(mesh.bus.log, "now", lambda: now)
            await prune_nothing_by_age(mesh)
        return seq

    await mesh.bus.attachments.put("slow", b"first")
    monkeypatch.setattr(blobs.stream, "write", prune_after_a_chunk)
    await mesh.bus.attachments.put("slow", DATA)
    assert await stored(mesh) == {"begun": [PDF.size], "slow": [5, len(DATA)]}


async def test_a_publisher_that_stood_still_stores_again_what_was_pruned(mesh, monkeypatch):
    append = mesh.bus.log.append

    async def late(fact, **_):
        await prune_nothing_by_age(mesh)
        assert await stored(mesh) == {}
        return await append(fact)

    monkeypatch.setattr(attachments, "ABANDONED_AFTER", -1)
    monkeypatch.setattr(mesh.bus.log, "append", late)
    await mesh.publish(Upload(document=PDF), run_id="r")
    assert await mesh.bus.attachments.get("r", PDF.sha256) == await PDF.read()


async def test_attachments_that_were_pruned_during_a_large_event_are_back_before_its_fact(mesh, monkeypatch):
    put, write = mesh.bus.blobs.put, mesh.bus.log.stream.write

    async def slow(*given, **options):
        await prune_nothing_by_age(mesh)
        assert await stored(mesh) == {}
        return await put(*given, **options)

    async def checked(*given, **options):
        assert await mesh.bus.attachments.has("r", PDF)
        return await write(*given, **options)

    monkeypatch.setattr(attachments, "ABANDONED_AFTER", -1)
    monkeypatch.setattr(mesh.bus.blobs, "put", slow)
    monkeypatch.setattr(mesh.bus.log.stream, "write", checked)
    await mesh.publish(Upload(document=PDF, note="x" * 200_000), run_id="r")
    assert len(await mesh.runs()) == 1


async def test_publishing_again_stores_an_attachment_that_the_run_lacks(mesh):
    await mesh.publish(Upload(document=PDF), run_id="r")
    await mesh.bus.blobs.stream.purge()
    await mesh.publish(Upload(document=PDF), run_id="r")
    assert await mesh.bus.attachments.get("r", PDF.sha256) == await PDF.read()


async def test_a_backup_has_an_attachment_and_a_copy_outlives_the_pruning_of_its_first_run(stack, mesh, server):
    @agent(owner="a")
    async def away(read: Read) -> None: ...

    await stack.register(away)
    taken = (await (await mesh.publish(Upload(document=PDF), run_id="first")).result(Upload)).document
    second = await mesh.publish(Read(document=taken), run_id="second")
    assert (await Pruner(mesh.bus, mesh.registry, 0, failed_too=False).prune(dry_run=False)).runs == 1
    assert await stored(mesh) == {"second": [PDF.size]}
    assert await (await second.result(Read)).document.read() == await PDF.read()
    with pytest.raises(NotFound, match="pruned"):
        await taken.read()
    with pytest.raises(InvalidEvent, match="document: refers to the attachment 'claim.pdf'"):
        await mesh.publish(Upload(document=taken))

    await backup.back_up(mesh.bus, stack.folder / "backup")
    async with Mesh(**stack.settings | {"url": server.url}) as fresh:
        await backup.restore(fresh.bus, stack.folder / "backup")
    async with Mesh(**stack.settings | {"url": server.url}) as restored:
        document = (await restored.run("second").result(Read)).document
        assert await document.read() == await PDF.read()
    with pytest.raises(UsageError, match="before its Mesh is closed"):
        await document.read()
