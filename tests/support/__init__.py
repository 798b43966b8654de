"""Real servers, real services and the real command, for tests."""

import asyncio
import contextlib
import json
import os
import random
import socket
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from aiohttp import web

from handfast import Mesh, Service
from handfast.bus.server import child
from handfast.core.facts import matching

from teams.waiting import until

TESTS = Path(__file__).parents[1]
ROOT = TESTS.parent
HANDFAST = [sys.executable, "-m", "handfast"]
_PORTS = iter(random.SystemRandom().sample(range(10_000, 32_000), 22_000))


def free_port():
    """From below the range that the system hands out, so that no outgoing connection takes it before it is used."""
    for port in _PORTS:
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port
    raise AssertionError("no port is free")


@contextlib.asynccontextmanager
async def on_loopback(handler):
    """The URL of an HTTP server that gives every request to a handler."""
    app = web.Application(client_max_size=2**26)
    app.router.add_route("*", r"/{path:[\s\S]*}", handler)
    runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1, access_log=None)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0, backlog=1024).start()
    try:
        yield f"http://127.0.0.1:{runner.addresses[0][1]}"
    finally:
        await runner.cleanup()


def restart(server):
    server.process.kill()
    server.stop()
    server.start()


class Done(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


async def run_command(*command, stdin=b"", **options):
    process = await asyncio.create_subprocess_exec(
        *map(str, command), stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE, **options
    )
    try:
        out, err = await process.communicate(stdin)
    finally:
        if process.returncode is None:
            process.kill()
    done = Done(process.returncode, out.decode(), err.decode())
    assert "Traceback" not in done.err, done.err
    return done


class Stack:
    """A client of one mesh, and everything that a test starts on it."""

    def __init__(self, folder, **settings):
        self.folder, self.settings = folder, settings
        self.mesh = Mesh(**settings)
        self.processes = []
        self._cleanup = contextlib.AsyncExitStack()

    async def __aenter__(self):
        await self._cleanup.enter_async_context(self.mesh)
        return self

    async def __aexit__(self, *_):
        for process in self.processes:
            process.kill()
            process.wait()
            if "PYTEST_CURRENT_TEST" in os.environ:  # Shown if the test has failed.
                print(process.log.read_text()[-3000:])
        await self._cleanup.aclose()

    def environment(self, **settings):
        ours = {f"HANDFAST_{name.upper()}": str(value) for name, value in (self.settings | settings).items()}
        path = os.pathsep.join([str(TESTS), str(ROOT)])  # The installed package may be another checkout's.
        return os.environ | ours | {"TEST_FOLDER": str(self.folder), "PYTHONPATH": path}

    def service(self, *agents, **settings):
        return Service(*agents, **{"drain_timeout": 0} | self.settings | settings)

    async def serve(self, *agents, **settings):
        """Serve agents in this process until the test ends."""
        return await self._cleanup.enter_async_context(self.service(*agents, **settings))

    async def register(self, *agents):
        """Leave agents registered, with no replica alive."""
        async with self.service(*agents):
            pass

    def start(self, *arguments, cwd=TESTS, program=HANDFAST, **settings):
        """Start the command as a process of its own."""
        log = self.folder / f"process-{len(self.processes)}.log"
        with log.open("wb") as output:
            command = [*program, *map(str, arguments)]
            process = child.spawn(command, env=self.environment(**settings), cwd=cwd, stdout=output, stderr=output)
        process.log = log
        self.processes.append(process)
        return process

    async def spawn(self, *targets, **settings):
        """Start `handfast serve`, and wait until it serves."""
        return await self.serving(self.start("serve", *targets, **settings))

    async def serving(self, process):
        await until(lambda: "serving" in process.log.read_text() or process.poll() is not None)
        assert process.poll() is None, process.log.read_text()
        return process

    async def cli(self, *arguments, stdin=b"", cwd=None, **settings):
        environment = self.environment(**settings)
        return await run_command(*HANDFAST, *arguments, stdin=stdin, env=environment, cwd=cwd or self.folder)

    def notes(self, what=None):
        """What the agents in tests/teams have noted down, oldest first."""
        path = self.folder / "notes.jsonl"
        lines = path.read_text().splitlines(keepends=True) if path.exists() else []
        notes = [json.loads(line) for line in lines if line.endswith("\n")]
        return [note for note in notes if what in (None, note["what"])]

    async def facts(self, **pattern):
        return [fact async for fact in self.mesh.bus.log.walk(matching(**pattern))]

    async def agent(self, name):
        return next(agent for agent in await self.mesh.agents(retired=True) if agent.name == name)

    async def caught_up(self, *names):
        async def no_backlog():
            return not any([(await self.agent(name)).backlog for name in names])

        await until(no_backlog)


class EarlierStack(Stack):
    """Starts the processes of an earlier release, whose code is in `checkout`, on the mesh of another stack."""

    def __init__(self, stack, checkout):
        super().__init__(stack.folder, **stack.settings)
        self.checkout, self.processes = checkout, stack.processes

    def environment(self, **settings):
        return super().environment(**settings) | {"PYTHONPATH": os.pathsep.join([str(self.checkout), str(TESTS)])}


async def settled(run):
    """The run's view once no step is open."""

    async def over():
        view = await run.show()
        return view if view.status != "waiting" else None

    return await until(over)


async def step_when(run, agent, status):
    async def reached():
        return next((step for step in (await run.show()).steps if (step.agent, step.status) == (agent, status)), None)

    return await until(reached)
