"""After a scrub, a search of the server's files finds nothing of what was removed, and everything else stands."""

import asyncio
import contextlib
import itertools
import os

import pytest
from pydantic import BaseModel

from handfast import Mesh
from handfast.bus import scrub
from handfast.bus.connection import Refused
from handfast.bus.server.embedded import EmbeddedServer
from handfast.bus.table import Shared
from handfast.bus.wire import header
from handfast.contracts.exceptions import Refusal
from handfast.core.line import Checkpoint
from handfast.engine.journal import line_key

from support import restart, until
from support.erasing import EVERYTHING, RUN, erase_the_customer, found_in, messages, rows, store_the_customer
from teams import lines


class Counter(BaseModel):
    count: int = 0


async def store_others(mesh, name):
    await mesh.publish(lines.Entry(account=name, number=0), run_id=name)
    await mesh.bus.blobs.put(name, os.urandom(200_000))
    await mesh.bus.table.put(f"test.{name}", name.encode())


async def write_the_indexes(server):
    """A server writes each stream's index every two minutes, and when it stops."""
    await asyncio.to_thread(server.stop)
    await asyncio.to_thread(server.start)
    assert any(path.endswith("index.db") for path in found_in(server.folder)[RUN])


async def test_no_file_holds_what_was_erased_and_the_rest_survives_a_crash(own_stack, server):
    mesh, bus = own_stack.mesh, own_stack.mesh.bus
    await store_others(mesh, "before")
    await store_the_customer(mesh)
    await store_others(mesh, "after")
    await write_the_indexes(server)
    assert found_in(server.folder).keys() == EVERYTHING
    await erase_the_customer(bus)
    assert found_in(server.folder) == {}
    left = await messages(bus.log.stream), await messages(bus.blobs.stream), await rows(bus.table)
    assert [message.subject.split(".")[2] for message in left[0]] == ["before", "after"]
    assert [key for key, _ in left[2]] == ["test.before", "test.after", "test.shared"]
    restart(server)
    assert (await messages(bus.log.stream), await messages(bus.blobs.stream), await rows(bus.table)) == left
    (name,) = (await bus.blobs.names_by_run())["after"]
    assert len(await bus.blobs.get(name)) == 200_000


async def test_a_mesh_that_holds_nothing_else_is_scrubbed(own_stack, server):
    await scrub.scrub(own_stack.mesh.bus)
    await store_the_customer(own_stack.mesh)
    await write_the_indexes(server)
    await erase_the_customer(own_stack.mesh.bus)
    assert found_in(server.folder) == {}


@pytest.mark.soak
@pytest.mark.timeout(400)
async def test_the_index_is_cleared_while_the_very_first_message_stands(own_stack, server):
    mesh, log = own_stack.mesh, own_stack.mesh.bus.log.stream
    config = (await log.info())["config"]
    await log.delete()
    await mesh.bus.connection.api(f"STREAM.CREATE.{log.name}", config)  # It begins at 1, as in release 0.2.0.
    await store_others(mesh, "first")
    await store_the_customer(mesh)
    await until(lambda: any(path.endswith("_log/msgs/index.db") for path in found_in(server.folder)[RUN]), 180)
    await erase_the_customer(mesh.bus)
    assert found_in(server.folder) == {}


async def test_a_small_store_that_is_nearly_full_is_scrubbed(own_stack, server):
    mesh, bus, limit = own_stack.mesh, own_stack.mesh.bus, 4_000_000
    await store_the_customer(mesh)
    for number in range(7):
        await bus.table.replace(await bus.table.get(f"test.large.{number}"), os.urandom(500_000))
    fillers = {bus.table.stream: "handfast.table.test.small", bus.log.stream: "handfast.run.filler"}
    for stream, subject in (fillers | {bus.blobs.stream: "$O.handfast_blobs.C.filler"}).items():
        await stream.update(None, limit)
        for number in itertools.count():
            if (await stream.info())["state"]["bytes"] > limit * 0.97:
                break
            await bus.connection.jetstream(f"{subject}.{number}", os.urandom(30_000))
    before = await rows(bus.table, "test.*.*")
    await erase_the_customer(bus)
    await scrub.scrub(bus)
    assert found_in(server.folder) == {}
    assert await rows(bus.table, "test.*.*") == before


async def test_a_server_that_is_nearly_full_is_scrubbed(nats_program, tmp_path):
    with EmbeddedServer(nats_program, tmp_path, jetstream={"max_file_store": 4_000_000}) as server:
        async with Mesh(url=server.url) as mesh:
            await store_the_customer(mesh)
            for number in range(8):
                await mesh.bus.table.put(f"test.large.{number}", os.urandom(475_000))
            before = await rows(mesh.bus.table, "test.*.*")
            await erase_the_customer(mesh.bus)
            assert found_in(server.folder) == {}
            assert await rows(mesh.bus.table, "test.*.*") == before


async def test_a_row_keeps_the_time_that_it_has_left(mesh):
    table = mesh.bus.table
    await table.put("test.soon", b"1", kept_for=3)
    await table.put("test.later", b"2", kept_for=1000)
    await table.put("test.never", b"3")
    soon, later, _ = await messages(table.stream)
    await until(lambda: table.stream.now() > soon.at + 1.5)
    await scrub.scrub(mesh.bus)
    *_, moved, never = await messages(table.stream)
    assert moved.seq > later.seq
    assert moved.at + int(header(moved.headers, "Nats-TTL")[:-1]) == pytest.approx(later.at + 1000, abs=1.2)
    assert header(never.headers, "Nats-TTL") is None

    async def has_expired():
        return not (await table.get("test.soon")).value

    await until(has_expired)


@pytest.mark.soak
async def test_a_scrub_that_is_cut_short_at_any_request_is_finished_by_the_next(own_stack, server, monkeypatch):
    mesh, bus = own_stack.mesh, own_stack.mesh.bus
    await store_the_customer(mesh)
    await store_others(mesh, "other")
    async with Mesh(url=server.url) as eraser:
        request, cuts = eraser.bus.connection.request, 0

        def cut_short(subject, *arguments):
            nonlocal requests
            answer = request(subject, *arguments)
            if not subject.endswith("_scrub") and (requests := requests + 1) > cuts:
                raise InterruptedError  # The request has been sent.
            return answer

        monkeypatch.setattr(eraser.bus.connection, "request", cut_short)
        for cuts in itertools.count():  # noqa: B007
            requests = 0
            with contextlib.suppress(InterruptedError):
                await erase_the_customer(eraser.bus)
                break
    assert cuts > 20
    assert found_in(server.folder) == {}
    assert [key for key, _ in await rows(bus.table, ">") if not key.startswith("uses")] == [
        "moved",
        "test.other",
        "test.shared",
    ]


@pytest.mark.soak
async def test_no_change_of_a_row_is_lost_and_a_line_keeps_its_dispatcher(stack):
    mesh, table, numbers = stack.mesh, stack.mesh.bus.table, itertools.count()
    await stack.spawn("teams.lines:post")

    async def post_and_count():
        await mesh.publish(lines.Entry(account="a", number=next(numbers)))
        for key in "abc":
            await Shared(table, f"test.{key}", Counter).change(lambda old: Counter(count=old.count + 1))

    async def keep_working():
        while not is_over:
            await post_and_count()

    async def dispatcher():
        return Checkpoint.parse((await table.get(line_key("post"))).value).dispatcher

    first, is_over, work = await until(dispatcher), False, asyncio.create_task(keep_working())
    for _ in range(3):
        await scrub.scrub(mesh.bus)
    is_over = True
    await work
    count = next(numbers)
    await until(lambda: len(stack.notes("posted")) == count)
    assert [note["number"] for note in stack.notes("posted")] == list(range(count))
    assert [(await Shared(table, f"test.{key}", Counter).read()).count for key in "abc"] == [count] * 3
    await scrub.scrub(mesh.bus)
    asked = asyncio.Event()  # An idle dispatcher reads its row from time to time.
    listener = mesh.bus.connection.listen(
        f"$JS.API.STREAM.MSG.GET.{table.stream.name}", lambda read: b"line.post" in read.data and asked.set()
    )
    for _ in range(2):
        await asked.wait()
        asked.clear()
    listener.stop()
    assert await dispatcher() == first


async def test_overwriting_passes_over_what_is_gone_and_spares_later_objects(mesh):
    bus = mesh.bus
    await store_others(mesh, "other")
    await bus.blobs.put(RUN, b"old")
    await bus.blobs.put(RUN, os.urandom(300_000))
    _, through = await bus.blobs.stream.bounds()
    later = await bus.blobs.put(RUN, b"of a new run")
    assert await scrub.overwrite_objects(bus, [RUN, "unknown"], through) == 2
    assert await scrub.overwrite_objects(bus, [RUN], through) == 0
    names = await bus.blobs.names_by_run()
    assert names[RUN] == [later]
    assert await bus.blobs.get(later) == b"of a new run"
    assert len(await bus.blobs.get(*names["other"])) == 200_000
    (fact,) = await messages(bus.log.stream)
    await scrub.overwrite(bus.log.stream, [fact.seq, fact.seq, 1000])
    assert await messages(bus.log.stream) == []


async def test_a_log_that_denies_deleting_is_refused(mesh):
    await store_others(mesh, "other")
    await mesh.bus.log.stream.change(deny_delete=True)
    with pytest.raises(Refusal, match="handfast admin upgrade"):
        await scrub.refuse_unless_erasable(mesh.bus)
    with pytest.raises(Refused):
        await scrub.overwrite(mesh.bus.log.stream, await mesh.bus.log.stream.bounds())
