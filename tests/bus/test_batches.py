"""Many messages go as one atomic batch, and each of them is still stored only if its guard holds."""

import asyncio

import pytest

from handfast import Mesh
from handfast.bus import scrub
from handfast.bus.server.embedded import EmbeddedServer

from support.accounts import three_nodes

COUNT = 30


def writes(stream, run, writer):
    prefix = stream.spare_subject.rpartition(".")[0]
    return [(f"{prefix}.{run}.{place}.{writer}", b"x", "", f"{prefix}.{run}.{place}.*") for place in range(COUNT)]


async def stored(stream, run):
    """Return each message's place and writer, and whether it came in a batch."""
    found = [one async for one in stream.walk(f"{stream.spare_subject.rpartition('.')[0]}.{run}.>")]
    return [
        (int(one.subject.split(".")[-2]), one.subject.split(".")[-1], "Nats-Batch-Id" in one.headers) for one in found
    ]


async def check_the_guards(stream):
    for write in (stream.write_in_order, stream.write_all):
        run = write.__name__
        await write(writes(stream, run, "a"))
        await write(writes(stream, run, "b"))
        assert await stored(stream, run) == [(place, "a", True) for place in range(COUNT)]

        subject, data, headers, guard = writes(stream, f"{run}-taken", "a")[17]
        await stream.write(subject, data, headers, guard=guard, after=0)
        await write(writes(stream, f"{run}-taken", "b"))
        expected = [(place, "a" if place == 17 else "b", False) for place in range(COUNT)]
        assert sorted(await stored(stream, f"{run}-taken")) == expected

    async def singly(messages):
        for subject, data, headers, guard in messages:
            await stream.write(subject, data, headers, guard=guard, after=0)

    for run in range(10):
        writers = [singly, stream.write_in_order, stream.write_in_order]
        writers.insert(run % 3, writers.pop(0))
        await asyncio.gather(*(write(writes(stream, run, name)) for write, name in zip(writers, "abc", strict=True)))
        assert [place for place, _, _ in await stored(stream, run)] == list(range(COUNT))


async def test_a_batch_adds_nothing_where_another_message_stands(mesh):
    await check_the_guards(mesh.bus.log.stream)


@pytest.mark.soak
async def test_a_batch_adds_nothing_where_another_message_stands_on_a_cluster(nats_program, tmp_path):
    with three_nodes(nats_program, tmp_path, [{}] * 3) as (node, *_):
        async with Mesh(node.url) as mesh:
            await check_the_guards(mesh.bus.log.stream)


async def test_a_server_that_takes_only_short_batches_gets_the_messages_one_at_a_time(nats_program, tmp_path):
    with EmbeddedServer(nats_program, tmp_path, jetstream={"limits": {"batch": {"max_msgs": 5}}}) as server:
        async with Mesh(server.url) as mesh:
            await (stream := mesh.bus.log.stream).write_in_order(writes(stream, "run", "a"))
            assert await stored(stream, "run") == [(place, "a", False) for place in range(COUNT)]


async def test_batches_that_an_erase_interrupts_are_still_stored_once_and_in_order(own_stack):
    stream = own_stack.mesh.bus.log.stream

    async def interrupt():
        async with Mesh(**own_stack.settings) as other:
            for _ in range(40):
                await scrub._drop_staged_batches(other.bus.log.stream)

    interrupting, runs = asyncio.create_task(interrupt()), 0
    while not interrupting.done():
        await stream.write_in_order(writes(stream, runs := runs + 1, "a"))
    await interrupting
    for run in range(1, runs + 1):
        assert [place for place, _, _ in await stored(stream, run)] == list(range(COUNT))
