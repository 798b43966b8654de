"""Runs agents and flows under a seeded mix of errors, kills, freezes, drains and server restarts, and checks them."""

import asyncio
import contextlib
import itertools
import json
import random
import signal
import sys
import time
from collections import Counter

from handfast.bus.server import child
from handfast.contracts.exceptions import AlreadyAnswered, BusUnavailable, Refusal

from support import TESTS, restart, until
from system.chaos import checker
from teams.renewal import Requested, Reviewed

RENEWAL = ["lone", "finance", "finance", "legal", "legal", "renewal", "renewal"]
SERVICES = ["bank", "bank", *RENEWAL, "flows", "flows"]
TARGETS = {
    "lone": [f"system.chaos.mesh:{name}" for name in ("sales", "legal_basic", "support", "partner")],
    "bank": ["system.chaos.bank"],
    "flows": [f"system/chaos/{flow}.yaml" for flow in ("transfer", "sweep", *checker.IMPLIED)],
}
"""What each service serves, unless that is the one agent of the renewal mesh that it is named after."""
MIX = ["kill", "kill", "kill", "freeze", "freeze", "drain", "restart"]
ACK_WAIT = 1.5
SHARE_CANCELLED = 0.2


def draw_input(flow, chance):
    if flow == "revision":
        return {"rounds": chance.choice([1, 2, 3, 6])}
    if flow == "loan":
        trouble = chance.choice(["never", "always"])
        return {"approved": chance.random() < 0.6, "signer": f"signer {chance.randrange(1000)}", "trouble": trouble}
    if flow == "settlement":
        move, seal, *troubles = chance.choices(["never", "once", "twice"], [7, 2, 1], k=2 + chance.choice([0, 2, 3]))
        transfers = [{"name": name, "trouble": trouble} for name, trouble in zip("abc", troubles, strict=False)]
        return {"transfers": transfers, "move": move, "seal": seal, "seconds": chance.choice([0.03, 0.5])}
    return {
        "amounts": {account: chance.randrange(100) for account in "abcdefghijkl"[: chance.choice([0, 3, 8, 8, 12])]},
        "seconds": chance.choice([0.3, ACK_WAIT * 1.5]),
        "trouble": chance.choice(["never", "once", "always"]),
    }


async def despite_outages(act):
    while True:
        with contextlib.suppress(BusUnavailable):
            return await act()
        await asyncio.sleep(0.2)


class Chaos:
    names, targets = SERVICES, TARGETS
    """The first two services have the agents that the flows call."""
    frozen_for = ACK_WAIT * 1.7
    """This is long enough for another replica to overtake the one that is frozen."""

    def __init__(self, stack, server, seed, *, guard=True):
        self.stack, self.server, self.seed, self.guard = stack, server, seed, guard
        self.chance = random.Random(seed)
        self.services, self.faults = [], []
        self.hits = Counter()
        """How often each kind of fault has hit each service."""
        self.accepted, self.flow_runs = [], {}
        """These are the runs of the renewal mesh, and those of the flows."""
        self.customers = asyncio.TaskGroup()

    def start(self, name):
        log = self.stack.folder / f"{name}-{len(self.stack.processes)}.log"
        environment = self.stack.environment(ack_wait=ACK_WAIT) | {"CHAOS_GUARD": str(int(self.guard))}
        with log.open("wb") as output:
            targets = self.targets.get(name, [f"system.chaos.mesh:{name}"])
            command = [sys.executable, "-m", "system.chaos.mesh", "serve", *targets]
            process = child.spawn(command, env=environment, cwd=TESTS, stdout=output, stderr=output)
        process.log = log
        self.stack.processes.append(process)
        return process

    async def serving(self, *services):
        """Wait until these services serve, or by default all of them."""

        def all_serve():
            for service in self.services:
                assert service.poll() is None, service.log.read_text()
            return all("serving" in service.log.read_text() for service in services or self.services)

        await until(all_serve, timeout=120)

    @property
    def published(self):
        return len(self.accepted) + len(self.flow_runs)

    async def publish(self, count):
        for _ in range(count):
            await (self.publish_to_a_flow() if self.published % 2 else self.publish_renewal())

    async def publish_renewal(self):
        mark = f"{self.seed}-{len(self.accepted)}"
        await self.stack.mesh.publish(Requested(mark=mark), run_id=mark)
        self.accepted.append(mark)

    async def publish_to_a_flow(self):
        run_id = f"{self.seed}-flow-{len(self.flow_runs)}"
        chance = random.Random(run_id)
        flow = chance.choice(list(checker.IMPLIED))
        given, cancels = draw_input(flow, chance), chance.random() < SHARE_CANCELLED
        self.flow_runs[run_id] = checker.FlowRun(flow, given, cancels)
        run = await self.stack.mesh.publish_json(f"{flow}.requested", json.dumps(given).encode(), run_id=run_id)
        if flow == "loan":
            signed = json.dumps({"signer": given["signer"]}).encode()
            self.later(chance, run_id, lambda: run.publish_json("loan.signed", signed, key="signature"))
        if cancels:
            self.later(chance, run_id, lambda: self.stack.mesh.cancel(run_id))

    def later(self, chance, run_id, act):
        """Act on a run at a random moment of its life, as a customer would."""

        async def customer(delay):
            await asyncio.sleep(delay)
            try:
                await despite_outages(act)
            except Refusal:  # A run that has ended cannot be cancelled, and a cancelled one takes no events.
                if not self.flow_runs[run_id].may_be_cancelled:
                    raise

        self.customers.create_task(customer(2.5 * chance.random() ** 2))

    async def answer_escalations(self):
        while True:
            with contextlib.suppress(BusUnavailable):
                await asyncio.gather(*map(self.answer, await self.stack.mesh.inbox(to=["people", "lenders"])))
            await asyncio.sleep(0.2)

    async def answer(self, case):
        if case.to == "people":
            result = Reviewed(mark=case.input["mark"])
        else:
            result = {"approved": self.flow_runs[case.run_id].input["approved"]}
        with contextlib.suppress(AlreadyAnswered):
            await self.stack.mesh.decide(case.id, result=result)

    async def redrive_failures(self):
        """Redrive the runs that are meant to fail, as an operator would. Any other failure stays for the checker."""
        while True:
            with contextlib.suppress(BusUnavailable):
                for run in await self.stack.mesh.runs(failed=True):
                    if run.type == f"{checker.REDRIVEN}.requested" and set(run.codes) == {"DOWN"}:
                        await self.stack.mesh.redrive(run.run_id)
            await asyncio.sleep(0.2)

    async def strike(self, fault, victim, runs):
        """Other services may still be starting after the faults before this one, so faults overlap."""
        await self.ready_for(fault, victim)
        await self.publish(runs // 2)
        await self.hit(fault, victim)
        await self.publish(runs - runs // 2)

    async def ready_for(self, fault, victim):
        await (self.serving() if fault == "restart" else self.serving(self.services[victim]))

    async def hit(self, fault, victim):
        service, began = self.services[victim], time.time()
        if fault == "restart":
            restart(self.server)
        elif fault == "freeze":
            service.send_signal(signal.SIGSTOP)
            await asyncio.sleep(self.frozen_for)  # The fault itself.
            service.send_signal(signal.SIGCONT)
        else:
            service.kill() if fault == "kill" else service.terminate()
            self.services[victim] = self.start(self.names[victim])
        self.faults.append(checker.Fault(fault, None if fault == "restart" else service.pid, began, time.time()))
        self.hits[fault, "server" if fault == "restart" else self.names[victim]] += 1

    def plan(self):
        """Yield faults and their victims. The flows, their agents and the renewal mesh take turns to be hit."""
        sides = itertools.cycle([["flows"], ["bank"], RENEWAL])
        while True:
            for fault in self.chance.sample(MIX, len(MIX)):
                side = SERVICES if fault == "restart" else next(sides)
                yield fault, self.chance.choice([place for place, name in enumerate(SERVICES) if name in side])

    async def run(self, runs, runs_between_faults=40, patience=120):
        """Return the checker's complaints."""
        # A flow is checked against the agents that it calls, and a second producer against its join, so those go first.
        first = self.names.index("lone") + 1 if "lone" in self.names else 2
        self.services = [self.start(name) for name in self.names[:first]]
        await self.serving()
        self.services += map(self.start, self.names[first:])
        await self.serving()
        plan = self.plan()
        async with asyncio.TaskGroup() as background:
            people = background.create_task(self.answer_escalations())
            operator = background.create_task(self.redrive_failures())
            async with self.customers:
                while left := min(runs_between_faults, runs - self.published):
                    await self.strike(*next(plan), left)
            await self.serving()
            give_up = time.monotonic() + patience
            while (complaints := await self.check()) and time.monotonic() < give_up:
                await asyncio.sleep(1)
            people.cancel()
            operator.cancel()
        return complaints

    def effects(self):
        return checker.read_effects(self.stack.folder / "effects.jsonl")

    async def check(self):
        messages = await checker.read_log(self.server.url)
        effects = self.effects()
        of_joins = checker.join_complaints(messages, self.accepted, effects, self.faults)
        of_flows = checker.flow_complaints(messages, self.flow_runs, effects, self.faults)
        return checker.complaints(messages, self.accepted) + of_joins + of_flows

    def figures(self, messages):
        cancelled = sum(one.subject.endswith("._cancelled") for one in messages)
        return [
            f"{len(self.flow_runs)} runs of flows, {cancelled} cancelled",
            f"joins: {dict(checker.join_paths(messages))}",
        ]
