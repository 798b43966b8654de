"""Searching, running, erasing and pruning with a million runs stored. It takes 12 GB of disk, and 5 GB of memory.

The store holds finished runs of workload R, with random ids, 20,000 customers and four regions. Before each ten
thousand is a run of another type, which fails or waits for a person. So each customer's 50 runs, and the runs of each
rare status, lie all over the log, and the oldest run of all is open.
"""

import argparse
import asyncio
import gc
import random
import re
import secrets
import statistics
import time
from pathlib import Path

import httpx
import psutil
from rig import Rig, measure

from handfast import AgentError, Escalate, Event, Mesh, Service, agent
from handfast.core.facts import digest
from handfast.ops.erase import Eraser
from handfast.ops.prune import Pruner

import teams

TRIES = 7


class Disputed(Event, name="disputed"):
    is_hopeless: bool


class Hopeless(AgentError, code="HOPELESS"): ...


@agent(owner="disputes", errors={teams.Unsure: Escalate("people"), Hopeless: []})
async def disputes(dispute: Disputed) -> None:
    raise Hopeless if dispute.is_hopeless else teams.Unsure


def run_id(number):
    return digest(str(number)) + digest(str(number), "")[:8]


async def fill(rig, runs):
    async def dispute(number):
        await rig.mesh.publish(Disputed(is_hopeless=bool(number % 2)), labels={"region": f"R-{number % 4}"})

    async with Service(disputes, url=rig.server.url):
        pass
    await rig.fill(runs, run_id, dispute)
    async with Service(disputes, url=rig.server.url):
        while (await rig.mesh.agents())[0].backlog:
            await asyncio.sleep(0.1)


async def reindex(rig, _):
    began = time.perf_counter()
    count = await rig.mesh.index.rebuild()
    print(f"rebuilding the index: {count / (time.perf_counter() - began):,.0f} runs/s")


async def search(rig, runs):
    """Each try asks for other runs, where the filter allows it. A new client has read nothing of the index yet."""
    first = (await rig.mesh.runs(1000, type="disputed"))[-1]
    [last] = await rig.mesh.runs(1, id_prefix=run_id(runs - 1))
    filters = {
        "none": dict,
        "a customer": lambda: {"labels": {"customer": f"C-{random.randrange(20_000)}"}},
        "a label that no run has": lambda: {"labels": {"customer": secrets.token_hex(4)}},
        "a region and a rare status": lambda: {"labels": {"region": "R-1"}, "status": "failed"},
        "a rare status": lambda: {"status": "waiting"},
        "a rare type": lambda: {"type": "disputed"},
        "an agent waited on": lambda: {"waiting_on": "disputes"},
        "an error code": lambda: {"code": "HOPELESS"},
        "a time": lambda: {"until": first.started + (last.started - first.started) * random.uniform(0.01, 1)},
        "three characters of an id": lambda: {"id_prefix": run_id(random.randrange(runs))[:3]},
        "ten characters of an id": lambda: {"id_prefix": run_id(random.randrange(runs))[:10]},
    }
    token = secrets.token_hex(32)
    gateway = await rig.start("-m", "handfast", "gateway", "--port=0", ready="The gateway is at", token=token)
    url = re.search(r"The gateway is at (\S+)", gateway.log.read_text())[1]

    async def as_a_new_client(given):
        gc.collect()  # A new client would not have the garbage of the one before.
        async with Mesh(rig.server.url) as mesh:
            began = time.perf_counter()
            return len(await mesh.runs(**given)), time.perf_counter() - began

    async def over_http(given):
        given["label"] = list(map("=".join, given.pop("labels", {}).items()))
        began = time.perf_counter()
        response = (await client.get("/api/runs", params=given)).raise_for_status()
        return len(response.json()), time.perf_counter() - began

    async with httpx.AsyncClient(base_url=url, headers={"Authorization": f"Bearer {token}"}, timeout=60) as client:
        await client.get("/api/me")
        for name, make in filters.items():
            said = []
            for way in (as_a_new_client, over_http):
                counts, times = zip(*[await way(make()) for _ in range(TRIES)], strict=True)
                said.append(f"{way.__name__} {statistics.median(times) * 1000:.0f} ms, at most {max(times) * 1000:.0f}")
            print(f"{name}, {min(counts)} found:", "; ".join(said), flush=True)
    gateway.terminate()


async def throughput(rig, runs):
    """Workload R on an empty store and on the full one, in turn."""
    async with Rig() as empty:
        await asyncio.gather(empty.serve_teams(), rig.serve_teams())
        pairs = [
            [(await measure(lambda one=one: teams.one_run(one.mesh), seconds))[0] for one in (empty, rig)]
            for seconds in (2, 5, 5, 5, 5, 5)
        ][1:]
        print(f"runs/s with none and with {runs:,} stored:", *(f"{one:.0f}/{other:.0f}" for one, other in pairs))
        print(f"median ratio {statistics.median(other / one for one, other in pairs):.2f}")
        memory = (psutil.Process(one.server.process.pid).memory_info().rss / 1e6 for one in (empty, rig))
        print("nats-server's memory: {:.0f} and {:.0f} MB".format(*memory))


async def erase(rig, _):
    began, eraser = time.perf_counter(), Eraser(rig.mesh.bus, rig.mesh.registry)
    erasure, _ = await eraser.erase(await eraser.find(None, {"customer": f"C-{random.randrange(20_000)}"}), "me", 0)
    print(f"erasing {erasure.runs} runs with {erasure.facts} facts: {time.perf_counter() - began:.0f} s")


async def prune(rig, runs):
    """A fiftieth of the runs, and then up to a fifth, go from behind the open run.

    Then the disputes are cancelled, and the rest go in one cut.
    """

    async def timed(what, age):
        began = time.perf_counter()
        pruned = await Pruner(rig.mesh.bus, rig.mesh.registry, age, failed_too=True).prune(dry_run=False)
        print(f"pruning {pruned.runs:,} runs {what}: {pruned.runs / (time.perf_counter() - began):,.0f} runs/s")

    async def age_of(number):
        [run] = await rig.mesh.runs(1, id_prefix=run_id(number))
        return time.time() - run.started.timestamp()

    await timed("behind an open one, while an agent is down", await age_of(runs // 50))
    await asyncio.gather(rig.serve_teams(), rig.serve("stored.py:disputes"))
    await timed("behind an open one", await age_of(runs // 5))
    for run in await rig.mesh.runs(1000, status="waiting"):
        await rig.mesh.cancel(run.run_id)
    await timed("with none open", 0)


async def main(parts, runs, folder):
    async with Rig(folder) as rig:
        for part in parts:
            await part(rig, runs)


if __name__ == "__main__":
    known = {part.__name__: part for part in (fill, reindex, search, throughput, erase, prune)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=known, default=list(known))
    parser.add_argument("--runs", type=int, default=1_000_000)
    parser.add_argument("--folder", type=Path, help="keep the store here, so that later parts need not fill it again")
    arguments = parser.parse_args()
    gc.freeze()
    asyncio.run(main([known[name] for name in arguments.parts], arguments.runs, arguments.folder))
