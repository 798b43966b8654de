"""`make chaos`. Its options go in ARGS."""

import argparse
import asyncio
import os
import sys
import tempfile
from collections import Counter
from pathlib import Path

from handfast.bus.server.binary import find_server
from handfast.bus.server.embedded import EmbeddedServer

from support import Stack
from system.chaos import Chaos, checker


async def main(options, folder):
    with EmbeddedServer(find_server(os.environ.get("HANDFAST_NATS_SERVER"), print), folder / "nats") as server:
        async with Stack(folder, url=server.url) as stack:
            chaos = Chaos(stack, server, options.seed, guard=not options.without_guard)
            complaints = await chaos.run(options.runs, patience=10 if options.without_guard else 180)
            messages = await checker.read_log(server.url)
    cancelled = sum(one.subject.endswith("._cancelled") for one in messages)
    redrives = [one.subject.split(".")[2] for one in messages if one.subject.endswith("._redrive-0")]
    done = [effect.key for effect in chaos.effects() if not effect.refused]
    print(f"seed {options.seed}: {chaos.published} runs, {len(chaos.flow_runs)} of flows, {cancelled} cancelled")
    print(f"{len(redrives)} redrives of {len(set(redrives))} runs")
    print(f"joins: {dict(checker.join_paths(messages))}")
    print(f"faults: {dict(Counter(fault.kind for fault in chaos.faults))}")
    print(f"{len(set(done))} effects, {len(done) - len(set(done))} repeats, {len(complaints)} complaints")
    print(*complaints[:20], sep="\n")
    return int(bool(complaints))


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--runs", type=int, default=1200)
parser.add_argument("--seed", type=int, default=1)
parser.add_argument("--without-guard", action="store_true", help="remove the write guard, to see the checker fail")
with tempfile.TemporaryDirectory(prefix="handfast-chaos-") as folder:
    sys.exit(asyncio.run(main(parser.parse_args(), Path(folder))))
