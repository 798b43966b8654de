"""How long one replica takes over 500 steps that each wait 2 seconds for a model, all at once.

The time runs from the first publish until the last result is stored.
The model's server is a stand-in on loopback, in this process.
"""

import asyncio
import gc
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import uvloop
from aiohttp import web

from handfast import Context, Event, Mesh, agent
from handfast.bus.server import child
from handfast.bus.server.binary import find_server
from handfast.bus.server.embedded import EmbeddedServer
from handfast.core.facts import OUT, matching

CALLS, SECONDS = 500, 2
CHUNKS = [{"choices": [{"delta": {"content": "word "}}]}] * 10 + [
    {"choices": [{"delta": {}, "finish_reason": "stop"}]},
    {"choices": [], "usage": {"prompt_tokens": 10, "completion_tokens": 10}},
]
STREAM = "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in CHUNKS) + "data: [DONE]\n\n"


class Ask(Event, name="ask"): ...


class Answer(Event, name="answer"):
    text: str


@agent(owner="a", concurrency=CALLS)
async def thinker(ask: Ask, ctx: Context) -> Answer:
    return Answer(text=await ctx.llm.ask("Say something."))


async def main(url):
    open_now, most = 0, 0

    async def complete(request):
        nonlocal open_now, most
        most = max(most, open_now := open_now + 1)
        await asyncio.sleep(SECONDS)
        open_now -= 1
        return web.Response(text=STREAM, content_type="text/event-stream")

    app = web.Application()
    app.router.add_post("/chat/completions", complete)
    await (runner := web.AppRunner(app, access_log=None)).setup()
    await web.TCPSite(runner, "127.0.0.1", 0, backlog=1024).start()
    settings = {
        "HANDFAST_URL": url,
        "HANDFAST_MODEL": "m",
        "OPENAI_BASE_URL": f"http://127.0.0.1:{runner.addresses[0][1]}",
    }
    command = [sys.executable, "-m", "handfast", "serve", __file__]
    service = child.spawn(command, env=os.environ | settings, stderr=subprocess.DEVNULL)
    async with Mesh(url) as mesh:

        async def batch(size):
            stored = asyncio.Queue()
            listener = mesh.bus.log.watch(matching(kind=OUT, agent="thinker"), stored.put_nowait)
            began = time.perf_counter()
            runs = await asyncio.gather(*(mesh.publish(Ask()) for _ in range(size)))
            for _ in runs:
                await stored.get()
            took = time.perf_counter() - began
            listener.stop()
            assert {(await run.result(Answer)).text for run in runs} == {"word " * 10}
            return took

        while not await mesh.agents():
            await asyncio.sleep(0.1)
        await batch(1)
        took = [await batch(CALLS) for _ in range(5)]
        sustained = await batch(4 * CALLS)
    child.stop(service)
    await runner.cleanup()
    print(f"{most} calls at once; seconds:", *(f"{each:.2f}" for each in took))
    print(f"median {statistics.median(took) / SECONDS:.2f} times the ideal")
    print(f"{4 * CALLS} steps through the same {CALLS} slots: {sustained / 4 / SECONDS:.2f} times the ideal")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, EmbeddedServer(find_server(None, print), Path(folder)) as server:
        gc.disable()  # Of the driver, which shares the machine with what it measures.
        uvloop.run(main(server.url))
