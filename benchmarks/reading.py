"""How long the gateway takes to answer with many runs stored.

The store holds finished runs of workload R, and then 2,000 open escalations. Each request is for other runs than any
before it, so the gateway has none of their facts in its cache.
"""

import argparse
import asyncio
import random
import re
import secrets
import statistics
import time

import httpx
from rig import Rig, in_lanes

import teams

TRIES = 20


async def main(stored):
    async with Rig() as rig:
        await rig.fill(stored)
        await rig.mesh.index.catch_up(longest_tail=0)
        await rig.serve("teams.py")
        token = secrets.token_hex(32)
        gateway = await rig.start("-m", "handfast", "gateway", "--port=0", ready="The gateway is at", token=token)
        url = re.search(r"The gateway is at (\S+)", gateway.log.read_text())[1]
        async with httpx.AsyncClient(base_url=url, headers={"Authorization": f"Bearer {token}"}) as client:

            async def report(what, paths, check):
                took = []
                async for path in paths:
                    began = time.perf_counter()
                    response = (await client.get(path)).raise_for_status()
                    took.append((time.perf_counter() - began) * 1000)
                    assert check(response.json()), response.text
                    report.last = response
                print(f"{what}: median {statistics.median(took):.0f} ms, slowest {max(took):.0f} ms")

            async def anywhere(path):
                for number in random.sample(range(100, stored), TRIES):
                    yield path.format(number)

            async def inbox():
                await in_lanes(lambda _: rig.mesh.publish(teams.Requested(needs_a_person=True)), range(2000))
                while await rig.mesh.inbox_size() < 2000:
                    await asyncio.sleep(0.2)
                yield "/api/inbox"
                for _ in range(TRIES - 1):
                    yield report.last.links["next"]["url"]

            await client.get("/api/me")
            print(f"With {stored:,} runs stored:")
            await report("one run from anywhere", anywhere("/api/runs/old-{}"), lambda run: len(run["steps"]) == 5)
            await report("50 of the inbox", inbox(), lambda page: len(page) == 50)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=100_000)
    asyncio.run(main(parser.parse_args().runs))
