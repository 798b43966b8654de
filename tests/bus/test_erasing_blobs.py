"""Nothing that a run has put in the object store is removed in a way that erasing could not follow."""

import asyncio

from handfast.bus import scrub

from support.erasing import FILE, OBJECT, RUN, found_in, messages
from teams import lines


async def test_the_data_of_writers_that_lost_a_race_is_erased_too(own_stack, server):
    mesh, bus = own_stack.mesh, own_stack.mesh.bus
    await asyncio.gather(*(mesh.publish(lines.Entry(account=FILE * 20_000, number=0), run_id=RUN) for _ in range(3)))
    await bus.blobs.put("other", b"This keeps the block from being removed.")
    assert found_in(server.folder).keys() >= {FILE, OBJECT, RUN}
    await scrub.overwrite(bus.log.stream, [message.seq for message in await messages(bus.log.stream)])
    assert await scrub.overwrite_objects(bus, [RUN], (await bus.blobs.stream.bounds())[1]) == 3
    await scrub.scrub(bus)
    assert found_in(server.folder) == {}
