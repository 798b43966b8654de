"""What the benchmarks share: a server that syncs every write, services as processes, load, and a store full of runs."""

import asyncio
import contextlib
import itertools
import os
import re
import statistics
import sys
import tempfile
import time
import uuid
from pathlib import Path

from handfast import Mesh
from handfast.bus.server import child
from handfast.bus.server.binary import find_server
from handfast.bus.server.embedded import EmbeddedServer
from handfast.core.facts import ROOT, digest, matching, step_id

import teams

HERE = Path(__file__).parent


class Rig(contextlib.AsyncExitStack):
    """One server, a client of it, and the processes that a benchmark starts."""

    def __init__(self, folder=None):
        super().__init__()
        self.folder = folder

    async def __aenter__(self):
        self.folder = self.folder or Path(self.enter_context(tempfile.TemporaryDirectory()))
        self.server = self.enter_context(EmbeddedServer(find_server(None, print), self.folder / "nats"))
        self.mesh = await self.enter_async_context(Mesh(self.server.url))
        return self

    def environment(self, **settings):
        return os.environ | {f"HANDFAST_{k.upper()}": str(v) for k, v in ({"url": self.server.url} | settings).items()}

    async def start(self, *command, ready, **settings):
        """A Python process, once it has printed `ready`."""
        log = self.folder / f"{uuid.uuid4().hex}.log"
        with log.open("wb") as output:
            options = {"env": self.environment(**settings), "stdout": output, "stderr": output, "cwd": HERE}
            self.callback(child.stop, process := child.spawn([sys.executable, "-u", *command], **options))
        while ready not in (said := log.read_text()):
            assert process.poll() is None, said
            await asyncio.sleep(0.05)
        process.log = log
        return process

    async def serve(self, target, **settings):
        return await self.start("-m", "handfast", "serve", target, ready="serving", **settings)

    async def serve_teams(self, **settings):
        return await asyncio.gather(*(self.serve(f"teams.py:{name}", **settings) for name in teams.NAMES))

    async def fill(self, runs, name="old-{}".format, between=None):
        """Store finished runs of workload R, as copies of a real one's facts with ids and labels of their own.

        Running them all would take a quarter of an hour for each 200,000. Call this before its agents are registered.
        `name` gives each run's id from its number, and `between` is awaited before each ten thousand.
        """
        messages, ids = await self._template()
        self.restart(jetstream={"sync_interval": "2m"})
        await self.mesh.bus.log.stream.bounds()
        connection = self.mesh.bus.connection

        def copy(number):
            new = {"template": name(number), "thecustomer": f"C-{number % 20_000}", "theregion": f"R-{number % 4}"}
            for old, (cause, agent) in ids.items():
                new[old] = step_id(new[cause], agent) if cause else digest(new["template"], ROOT)
            for text, data in messages:
                for old, replacement in new.items():
                    text = text.replace(old, replacement)
                subject, headers = text.split("\r\n", 1)
                yield subject, data, headers

        for start in range(0, runs, 100):
            if between and not start % 10_000:
                await between(start // 10_000)
            writes = [write for number in range(start, min(start + 100, runs)) for write in copy(number)]
            assert all(await connection.try_writes(writes))
        self.restart()
        await self.mesh.bus.log.stream.bounds()

    def restart(self, **config):
        self.server.stop()
        self.server.config = config
        self.server.start()

    async def _template(self):
        async with Rig() as other:
            await other.serve(str(HERE / "teams.py"))
            labels = {"customer": "thecustomer", "region": "theregion"}
            run = await other.mesh.publish(teams.Requested(), run_id="template", labels=labels)
            await run.result(teams.Packaged)
            log, tree = other.mesh.bus.log, await run.tree()
            ids = {tree.root.address.step: (None, ROOT)} | {s.id: (s.cause.address.step, s.agent) for s in tree.steps}
            messages = [
                (f"{one.subject}\r\n" + "".join(re.findall("(?m)^ce-.*\n", one.headers)), one.data)
                async for one in log.stream.walk(matching().subject(log.prefix))
            ]
        return messages, ids


async def in_lanes(work, items, lanes=64):
    remaining = iter(items)

    async def lane():
        for item in remaining:
            await work(item)

    await asyncio.gather(*(lane() for _ in range(lanes)))


async def measure(one_run, seconds, lanes=64):
    """Runs a second with so many in flight, and their median time in milliseconds."""
    began, took = time.perf_counter(), []

    async def timed(_):
        start = time.perf_counter()
        await one_run()
        took.append(time.perf_counter() - start)

    await in_lanes(
        timed, itertools.takewhile(lambda _: time.perf_counter() < began + seconds, itertools.count()), lanes
    )
    return len(took) / (time.perf_counter() - began), statistics.median(took) * 1000
