"""How the mesh holds up at size: a service's memory, replicas, and the limit of one stream's leader."""

import argparse
import asyncio
import gc
import time
import uuid

import psutil
from rig import Rig, in_lanes, measure

from handfast import Event, Mesh, agent
from handfast.core.encoding import draft
from handfast.core.entries import Output
from handfast.core.facts import OUT, Address

import teams


class Nap(Event, name="nap"): ...


class Rested(Event, name="rested"): ...


@agent(owner="a", concurrency=16)
async def sleeper(nap: Nap) -> Rested:
    await asyncio.sleep(0.2)
    return Rested()


def megabytes(process):
    parent = psutil.Process(process.pid)
    return sum(one.memory_info().rss for one in (parent, *parent.children())) / 1e6


async def memory(runs):
    """One service with all five agents of workload R, which starts under a backlog of every run. Without fsync."""
    async with Rig() as rig:
        rig.restart(jetstream={"sync_interval": "2m"})
        await rig.mesh.bus.log.stream.bounds()
        service = await rig.serve("teams.py")
        print(f"idle: {megabytes(service):.0f} MB")
        service.terminate()
        service.wait()
        await in_lanes(lambda _: rig.mesh.publish(teams.Requested()), range(runs))
        service, log, tenth = await rig.serve("teams.py"), rig.mesh.bus.log.stream, 0
        while tenth < 10:
            if (await log.bounds())[1] - runs >= (tenth + 1) * runs * 5 / 10:  # Five facts follow each first event.
                print(f"{(tenth := tenth + 1) * 10}% of {runs:,} runs: {megabytes(service):.0f} MB", flush=True)
            await asyncio.sleep(0.5)


async def replicas(_):
    """An agent with 16 slots whose handler waits for 0.2 s, working through a backlog for 6 s."""
    async with Rig() as rig:
        rates, log = [], rig.mesh.bus.log.stream
        for more in (1, 3):
            await asyncio.gather(*(rig.serve("scale.py") for _ in range(more)))
            await in_lanes(lambda _: rig.mesh.publish(Nap()), range(1500 * more))
            before, began = (await log.bounds())[1], time.perf_counter()
            await asyncio.sleep(6)
            rates.append(((await log.bounds())[1] - before) / (time.perf_counter() - began))
        print(f"one replica {rates[0]:.0f} steps/s, four {rates[1]:.0f}: {rates[1] / rates[0]:.2f} times")


async def leader(_):
    """Guarded 1 KB writes with nothing reading them, 256 at once: to one log, and to two namespaces on one server."""

    async def write(mesh):
        await mesh.bus.log.append(
            draft(Address(uuid.uuid4().hex, OUT, "a", "s", "t"), Output(), teams.NOTES.encode(), {})
        )

    async with Rig() as rig, Mesh(rig.server.url, namespace="second") as second:
        for meshes in ([rig.mesh], [rig.mesh, second]):
            rates = await asyncio.gather(*(measure(lambda mesh=mesh: write(mesh), 6, lanes=256) for mesh in meshes))
            print(f"{len(meshes)} stream(s): {sum(rate for rate, _ in rates):,.0f} writes/s")
        rig.restart(jetstream={"sync_interval": "2m"})
        await rig.mesh.bus.log.stream.bounds()
        print(f"one stream without fsync: {(await measure(lambda: write(rig.mesh), 6, lanes=256))[0]:,.0f} writes/s")


if __name__ == "__main__":
    parts = {"memory": (memory, 100_000), "replicas": (replicas, 0), "leader": (leader, 0)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--runs", type=int)
    arguments = parser.parse_args()
    gc.freeze()
    asyncio.run(parts[arguments.part][0](arguments.runs or parts[arguments.part][1]))
