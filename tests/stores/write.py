"""Writes a store for later releases to open: `python -m stores.write VERSION`, from tests/.

With a checkout of that release as a second argument, its own code runs the agents.
"""

import asyncio
import os
import sys
import tempfile
from pathlib import Path

from handfast.bus.server.binary import find_server
from handfast.bus.server.embedded import EmbeddedServer
from handfast.ops import backup

from support import TESTS, Stack, run_command

PARK = """
import asyncio, handfast
from support import until
from teams import parked

async def main():
    async with handfast.Service(parked.check, parked.joined, parked.last), handfast.Mesh() as mesh:
        await parked.park(mesh, until)

print(handfast.__file__)
asyncio.run(main())
"""


async def main(version, checkout=TESTS.parent):
    with tempfile.TemporaryDirectory() as folder, EmbeddedServer(find_server(None, print), Path(folder)) as server:
        stack = Stack(Path(folder), url=server.url)
        environment = stack.environment() | {"PYTHONPATH": os.pathsep.join([str(checkout), str(TESTS)])}
        done = await run_command(sys.executable, "-c", PARK, env=environment, cwd=folder)
        assert (done.status, done.out.startswith(str(checkout))) == (0, True), done
        async with stack:
            await backup.back_up(stack.mesh.bus, TESTS / f"stores/{version}.zip")


asyncio.run(main(*sys.argv[1:]))
