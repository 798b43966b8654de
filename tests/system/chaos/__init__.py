"""Runs under a seeded mix of errors, kills, freezes and server restarts, and then has the log checked."""

import asyncio
import contextlib
import random
import signal
import sys
import time

from handfast.bus.server import child
from handfast.contracts.exceptions import AlreadyAnswered, BusUnavailable

from support import TESTS, restart, until
from system.chaos import checker
from teams.renewal import Requested, Reviewed

SERVICES = ["sales", "finance", "finance", "legal", "legal", "legal_basic", "support", "renewal", "renewal"]
ACK_WAIT = 1.5
RUNS_BETWEEN_FAULTS = 40


class Chaos:
    def __init__(self, stack, server, seed, *, guard=True):
        self.stack, self.server, self.seed, self.guard = stack, server, seed, guard
        self.chance = random.Random(seed)
        self.faults = {"kill": 0, "freeze": 0, "drain": 0, "restart": 0}
        self.services, self.accepted = [], []

    def start(self, name):
        log = self.stack.folder / f"{name}-{len(self.stack.processes)}.log"
        environment = self.stack.environment(ack_wait=ACK_WAIT) | {"CHAOS_GUARD": str(int(self.guard))}
        with log.open("wb") as output:
            command = [sys.executable, "-m", "system.chaos.mesh", "serve", f"system.chaos.mesh:{name}"]
            process = child.spawn(command, env=environment, cwd=TESTS, stdout=output, stderr=output)
        process.log = log
        self.stack.processes.append(process)
        return process

    async def serving(self):
        await until(lambda: all("serving" in service.log.read_text() for service in self.services), timeout=120)

    async def publish(self, count):
        for _ in range(count):
            mark = f"{self.seed}-{len(self.accepted)}"
            await self.stack.mesh.publish(Requested(mark=mark), run_id=mark)
            self.accepted.append(mark)

    async def answer_escalations(self):
        while True:
            with contextlib.suppress(BusUnavailable):
                await asyncio.gather(*map(self.answer, await self.stack.mesh.inbox(to="people")))
            await asyncio.sleep(0.2)

    async def answer(self, case):
        with contextlib.suppress(AlreadyAnswered):
            await self.stack.mesh.decide(case.id, result=Reviewed(mark=case.input["mark"]))

    async def strike(self, fault, victim, runs):
        await self.publish(runs // 2)
        service = self.services[victim]
        self.faults[fault] += 1
        if fault == "restart":
            restart(self.server)
        elif fault == "freeze":
            service.send_signal(signal.SIGSTOP)
            await asyncio.sleep(ACK_WAIT * 1.7)  # The fault itself: long enough to be overtaken.
            service.send_signal(signal.SIGCONT)
        else:
            service.kill() if fault == "kill" else service.terminate()
            self.services[victim] = self.start(SERVICES[victim])
        await self.publish(runs - runs // 2)
        await self.serving()

    async def run(self, runs, patience=120):
        """Returns the checker's complaints."""
        self.services = [self.start(name) for name in SERVICES]
        await self.serving()
        people = asyncio.create_task(self.answer_escalations())
        try:
            mix = ["kill", "kill", "kill", "freeze", "freeze", "drain", "restart"]
            while len(self.accepted) < runs:
                for fault in self.chance.sample(mix, len(mix)):
                    if left := min(RUNS_BETWEEN_FAULTS, runs - len(self.accepted)):
                        await self.strike(fault, self.chance.randrange(len(SERVICES)), left)
            give_up = time.monotonic() + patience
            while await self.check() and time.monotonic() < give_up:
                await asyncio.sleep(1)
        finally:
            people.cancel()
        return await self.check()

    async def check(self):
        return checker.complaints(await checker.read_log(self.server.url), self.accepted)
