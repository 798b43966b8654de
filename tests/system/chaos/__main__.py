"""`make chaos`. Its options go in ARGS."""

import argparse
import asyncio
import os
import sys
import tempfile
from pathlib import Path

from handfast.bus.server.binary import find_server
from handfast.bus.server.embedded import EmbeddedServer

from support import Stack
from system.chaos import Chaos


async def main(options, folder):
    with EmbeddedServer(find_server(os.environ.get("HANDFAST_NATS_SERVER"), print), folder / "nats") as server:
        async with Stack(folder, url=server.url) as stack:
            chaos = Chaos(stack, server, options.seed, guard=not options.without_guard)
            complaints = await chaos.run(options.runs, patience=10 if options.without_guard else 180)
    print(f"seed {options.seed}: {len(chaos.accepted)} runs, faults {chaos.faults}, {len(complaints)} complaints")
    print(*complaints[:20], sep="\n")
    return int(bool(complaints))


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--runs", type=int, default=5000)
parser.add_argument("--seed", type=int, default=1)
parser.add_argument("--without-guard", action="store_true", help="remove the write guard, to see the checker fail")
with tempfile.TemporaryDirectory(prefix="handfast-chaos-") as folder:
    sys.exit(asyncio.run(main(parser.parse_args(), Path(folder))))
