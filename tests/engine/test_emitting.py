"""A step's emitted events are stored once each and in order, whatever the server drops."""

import asyncio
import random

import pytest

from handfast import Context, agent
from handfast.bus.server.embedded import EmbeddedServer
from handfast.bus.stream import Stream

from support import Stack, restart, settled, until
from support.customers import files_with
from support.events import Ask, Middle


def emitter(sizes):
    @agent(owner="a", emits=[Middle])
    async def split(ask: Ask, ctx: Context) -> None:
        for number, size in enumerate(sizes):
            ctx.emit(Middle(text=f"{number:<{size}}"))

    return split


async def stored_numbers(stack):
    facts = await stack.facts(kind="out", label="test.middle")
    return [int(Middle.model_validate_json(await stack.mesh.bus.log.data(fact)).text) for fact in facts]


async def test_events_of_any_size_keep_their_order_through_a_restart(own_stack, server, monkeypatch):
    sizes = random.Random(1).choices([5, 40, 300, 3000, 700_000], weights=[20, 20, 20, 5, 0.5], k=400)
    write_in_order, bursts = Stream.write_in_order, []

    async def interrupted(self, messages):
        bursts.append(len(messages))
        if len(bursts) == 3:
            asyncio.get_running_loop().call_soon(restart, server)
        await write_in_order(self, messages)

    monkeypatch.setattr(Stream, "write_in_order", interrupted)
    await own_stack.serve(emitter(sizes))
    await settled(await own_stack.mesh.publish(Ask()))
    assert max(sizes) > 500_000
    assert len(bursts) > 3
    assert await stored_numbers(own_stack) == list(range(400))


@pytest.mark.parametrize("count", [2, 20])
async def test_a_nearly_full_store_takes_no_small_event_before_a_larger_one(stack, mesh, monkeypatch, caplog, count):
    log, write_in_order = mesh.bus.log.stream, Stream.write_in_order

    async def with_room_for_the_small_one(self, messages):
        subject, data, headers, guard = messages[1]
        size = len(subject) + len(data) + len(headers) + len(guard)
        await log.change(max_bytes=(await log.info())["state"]["bytes"] + size + 350)
        await write_in_order(self, messages)

    monkeypatch.setattr(Stream, "write_in_order", with_room_for_the_small_one)
    await stack.serve(emitter([450, *[1] * (count - 1)]))
    run = await mesh.publish(Ask())
    await until(lambda: "the NATS store is full" in caplog.text)
    await log.change(max_bytes=-1)
    await settled(run)
    assert await stored_numbers(stack) == list(range(count))


async def test_events_keep_their_order_on_a_server_that_drops_what_it_cannot_queue(nats_program, tmp_path):
    with EmbeddedServer(nats_program, tmp_path / "nats", jetstream={"max_buffered_msgs": 2}) as server:
        async with Stack(tmp_path, url=server.url) as stack:
            await stack.serve(emitter([5] * 100))
            runs = await asyncio.gather(*(stack.mesh.publish(Ask()) for _ in range(8)))
            for run in runs:
                await settled(run)
                facts = await stack.facts(run=run.id, kind="out", label="test.middle")
                assert [int(Middle.model_validate_json(fact.data).text) for fact in facts] == list(range(100))
        assert "Dropping messages" in server.log.read_text()


async def test_events_that_went_as_a_batch_are_restored_from_a_backup_and_erased(own_stack, server, tmp_path):
    @agent(owner="a", emits=[Middle])
    async def split(ask: Ask, ctx: Context) -> None:
        for number in range(40):
            ctx.emit(Middle(text=f"{number} {ask.text}"))

    async with own_stack.service(split):
        run = await own_stack.mesh.publish(Ask(text="Some-Customer"))
        await settled(run)
    assert files_with(tmp_path / "nats", "Nats-Batch-Commit")
    assert (await own_stack.cli("admin", "backup", str(backup := tmp_path / "backup.zip"))).status == 0
    assert (await own_stack.cli("erase", run.id, "--yes")).status == 0
    assert files_with(tmp_path / "nats", "Some-Customer") == []

    await own_stack.mesh.bus.delete_streams()
    assert (await own_stack.cli("admin", "restore", str(backup))).status == 0
    restart(server)
    async with Stack(tmp_path, url=server.url, namespace=own_stack.mesh.settings.namespace) as restored:
        facts = await restored.facts(kind="out", label="test.middle")
        assert [Middle.model_validate_json(fact.data).text for fact in facts] == [
            f"{number} Some-Customer" for number in range(40)
        ]
