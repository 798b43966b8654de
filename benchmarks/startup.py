"""Measure how long the command takes to start, as a multiple of the time that importing NATS and Pydantic takes.

    python benchmarks/startup.py [--rounds 15] [--without-aiohttp]

The figures are medians of CPU time, and the commands take turns, so that other work on the machine matters little.
nats-py imports aiohttp if it is installed, which adds the same time to the baseline and to each command that connects.
"""

import argparse
import asyncio
import compileall
import resource
import statistics
import subprocess
import sys
from pathlib import Path

from rig import Rig

import handfast
from handfast import Event, Service, agent

BASELINE = "import nats; from pydantic import BaseModel"
# Each command has the highest ratio that we accept, if there is one.
COMMANDS = {
    "--version": 1,
    "--help": 1,
    "runs": 2,
    "runs --json": 2,
    "agents": None,
    "show first": None,
    "inbox": None,
    "publish startup.ping - --run-id first": None,
}


class Ping(Event, name="startup.ping"): ...


class Pong(Event, name="startup.pong"): ...


@agent(owner="benchmarks")
async def answer(ping: Ping) -> Pong:
    return Pong()


def cpu_seconds(arguments, environment):
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run([sys.executable, *arguments], env=environment, input=b"{}", capture_output=True, check=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime - before.ru_utime + after.ru_stime - before.ru_stime


async def main(rounds, without_aiohttp):
    compileall.compile_dir(Path(handfast.__file__).parent, quiet=1)
    programs = {BASELINE: ["-c", BASELINE]} | {name: ["-m", "handfast", *name.split()] for name in COMMANDS}
    times = {name: [] for name in programs}
    async with Rig() as rig:
        async with Service(answer, url=rig.server.url):
            for run_id in ["first", *[None] * 49]:  # Fifty runs fill the list that `handfast runs` prints.
                await (await rig.mesh.publish(Ping(), run_id=run_id)).result(Pong)
        environment = rig.environment()
        if without_aiohttp:
            (rig.folder / "aiohttp.py").write_text("raise ImportError")
            environment["PYTHONPATH"] = str(rig.folder)
        for _ in range(rounds):
            for name, arguments in programs.items():
                times[name].append(await asyncio.to_thread(cpu_seconds, arguments, environment))
    baseline = statistics.median(times[BASELINE])
    print(f"{BASELINE:50}{baseline * 1000:5.0f} ms")
    for name, limit in COMMANDS.items():
        median = statistics.median(times[name])
        target = f" (limit {limit})" if limit else ""
        print(f"{'handfast ' + name:50}{median * 1000:5.0f} ms {median / baseline:5.2f}{target}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--without-aiohttp", action="store_true", help="hide aiohttp, as a plain install lacks it")
    asyncio.run(main(**vars(parser.parse_args())))
