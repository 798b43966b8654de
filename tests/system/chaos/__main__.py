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
from system.chaos.line_storm import LineStorm

STORMS = {"flows": Chaos, "lines": LineStorm}


async def storm(name, options, folder):
    """Return whether the checker has complaints."""
    with EmbeddedServer(find_server(os.environ.get("HANDFAST_NATS_SERVER"), print), folder / "nats") as server:
        async with Stack(folder, url=server.url) as stack:
            chaos = STORMS[name](stack, server, options.seed, guard=not options.without_guard)
            complaints = await chaos.run(
                options.runs, options.between, 10 if options.without_guard else options.patience
            )
            messages = await checker.read_log(server.url)
    redrives = [one.subject.split(".")[2] for one in messages if one.subject.endswith("._redrive-0")]
    done = [effect.key for effect in chaos.effects() if not effect.refused]
    aimed = {fault: count for (fault, victim), count in chaos.hits.items() if victim == "dispatcher"}
    print(f"{name}, seed {options.seed}: {chaos.published} runs", *chaos.figures(messages), sep="\n")
    print(f"{len(redrives)} redrives of {len(set(redrives))} runs")
    print(f"faults: {dict(Counter(fault.kind for fault in chaos.faults))}", f"on a dispatcher: {aimed}" * bool(aimed))
    print(f"{len(set(done))} effects, {len(done) - len(set(done))} repeats, {len(complaints)} complaints")
    print(*complaints[:20], sep="\n", flush=True)
    if options.keep:
        (folder / "log.txt").write_text(
            "".join(f"{one.at:.6f} {one.subject} {one.headers} {one.data}\n" for one in messages)
        )
        (folder / "faults.txt").write_text("".join(f"{fault}\n" for fault in chaos.faults))
    return bool(complaints)


def main(options):
    failures = 0
    with tempfile.TemporaryDirectory(prefix="handfast-chaos-") as temporary:
        for name in [options.storm] if options.storm else STORMS:
            (folder := Path(options.keep or temporary, f"{name}-{options.seed}").absolute()).mkdir(parents=True)
            failures += asyncio.run(storm(name, options, folder))
    return int(bool(failures))


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--storm", choices=STORMS, help="run only this storm")
parser.add_argument("--runs", type=int, default=1200, help="how many runs each storm has")
parser.add_argument("--between", type=int, default=40, help="how many runs are published for each fault")
parser.add_argument("--seed", type=int, default=1)
parser.add_argument("--patience", type=float, default=180, help="how many seconds the runs get to end after the storm")
parser.add_argument("--without-guard", action="store_true", help="remove the write guard, to see the checker fail")
parser.add_argument("--keep", metavar="FOLDER", help="keep the log, the faults and the handlers' records there")
sys.exit(main(parser.parse_args()))
