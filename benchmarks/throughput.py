"""Workload R on handfast and on bare nats-py, in turn, since a machine's speed drifts. A process for each team."""

import argparse
import asyncio
import statistics

import floor
import nats
import psutil
from rig import Rig, measure

import teams


def cpu(processes):
    return [sum(psutil.Process(pid).cpu_times()[:2]) for pid in processes.values()]


async def main(rounds, seconds):
    async with Rig() as ours, Rig() as bare, await nats.connect(bare.server.url) as client:
        services = await ours.serve_teams()
        systems = {
            "handfast": lambda: teams.one_run(ours.mesh),
            "bare nats-py": await floor.driver(client, teams.NOTES),
        }
        await asyncio.gather(*(bare.start("floor.py", name, ready="serving") for name in teams.NAMES))
        processes = {"nats-server": ours.server.process.pid, "publisher": psutil.Process().pid}
        processes |= {name: service.pid for name, service in zip(teams.NAMES, services, strict=True)}
        rates, times, costs = {name: [] for name in systems}, {name: [] for name in systems}, []
        for one_run in systems.values():
            await measure(one_run, 1)
        for _ in range(rounds):
            for name, one_run in systems.items():
                before = cpu(processes)
                rates[name].append((await measure(one_run, seconds))[0])
                if name == "handfast":
                    runs = rates[name][-1] * seconds
                    costs.append(
                        [(after - start) / runs * 1000 for start, after in zip(before, cpu(processes), strict=True)]
                    )
                times[name].append((await measure(one_run, seconds / 3, lanes=1))[1])
        for name in systems:
            print(f"{name}: {statistics.median(rates[name]):.0f} runs/s, {statistics.median(times[name]):.1f} ms alone")
        for what, figures in (("runs/s", rates), ("time alone", times)):
            print(f"ratio of {what}: {statistics.median(a / b for a, b in zip(*figures.values(), strict=True)):.2f}")
        shares = [
            f"{name} {statistics.median(cost):.2f}"
            for name, cost in zip(processes, zip(*costs, strict=True), strict=True)
        ]
        print("ms of CPU for each run:", ", ".join(shares))
        log = ours.mesh.bus.log
        state, runs = (
            (await log.stream.info())["state"],
            (await log.stream.count(f"{log.prefix}.*.*._root.*.*")).subjects,
        )
        print(f"stored for each run: {state['messages'] / runs:.1f} facts, {state['bytes'] / runs / 1000:.1f} KB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=8)
    asyncio.run(main(**vars(parser.parse_args())))
