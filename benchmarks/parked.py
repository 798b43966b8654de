"""Whether parked retries and escalations slow fresh work, and how long `handfast inbox` takes among them.

Two servers run the same agent, one with steps parked and one without. They are measured in turn, since a machine's
speed drifts.
"""

import argparse
import asyncio
import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from handfast import AgentError, Escalate, Event, Mesh, Retry, agent
from handfast.bus.server import child
from handfast.bus.server.binary import find_server
from handfast.bus.server.embedded import EmbeddedServer


class Ask(Event, name="ask"):
    text: str


class Answer(Event, name="answer"): ...


class Down(AgentError, code="DOWN"): ...


class Unsure(AgentError, code="UNSURE"): ...


@agent(owner="a", concurrency=64, errors={Down: Retry(delay=3600), Unsure: Escalate("people", within=86_400)})
async def worker(ask: Ask) -> Answer:
    if ask.text:
        raise Down if ask.text == "retry" else Unsure
    return Answer()


async def in_lanes(work, items):
    async def lane():
        for item in items:
            await work(item)

    await asyncio.gather(*(lane() for _ in range(64)))


async def rate(mesh, runs=2000):
    async def one(_):
        await (await mesh.publish(Ask(text=""))).result(Answer)

    began = time.perf_counter()
    await in_lanes(one, iter(range(runs)))
    return runs / (time.perf_counter() - began)


def command(url, *arguments):
    return {"args": [sys.executable, "-m", "handfast", *arguments], "env": os.environ | {"HANDFAST_URL": url}}


async def start(stack):
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    url = stack.enter_context(EmbeddedServer(find_server(None, print), folder)).url
    serve = command(url, "serve", __file__)
    stack.callback(child.stop, child.spawn(serve["args"], env=serve["env"], stderr=subprocess.DEVNULL))
    mesh = await stack.enter_async_context(Mesh(url))
    while not await mesh.agents():
        await asyncio.sleep(0.1)
    return mesh


async def main(parked):
    async with contextlib.AsyncExitStack() as stack:
        empty, full = await start(stack), await start(stack)
        await in_lanes(lambda n: full.publish(Ask(text=("retry", "escalate")[n % 2])), iter(range(parked)))
        consumer = f"CONSUMER.INFO.{full.bus.log.stream.name}.worker~parked"
        while (await full.bus.connection.api(consumer))["num_ack_pending"] < parked:
            await asyncio.sleep(0.5)
        pairs = [(await rate(empty), await rate(full)) for _ in range(5)]
        print(f"runs/s with none and with {parked:,} parked:", *(f"{one:.0f}/{other:.0f}" for one, other in pairs))
        print(f"median ratio: {statistics.median(other / one for one, other in pairs):.2f}")
        for mesh, label in ((empty, "none"), (full, f"{await full.inbox_size():,}")):
            took = []
            for _ in range(5):
                began = time.perf_counter()
                subprocess.run(**command(mesh.settings.url, "inbox", "--json"), check=True, capture_output=True)
                took.append(time.perf_counter() - began)
            print(f"handfast inbox --json with {label} open: {statistics.median(took):.2f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parked", type=int, default=20_000)
    asyncio.run(main(parser.parse_args().parked))
