"""A storm of ordered and fair agents, an ordered flow and sagas. Most of its faults are aimed at a dispatcher."""

import asyncio
import contextlib
import itertools
import json
import random

from handfast.contracts.exceptions import AlreadyAnswered, BusUnavailable, Refusal

from system.chaos import MIX, Chaos, checker, despite_outages, line_checker
from system.chaos.line_checker import Plan
from teams.electing import dispatcher_of

KINDS = {"entry": 4, "call": 1, "deposit": 1, "fallback": 1, "parcel": 3, "order": 4, "statement": 2, "trip": 2}
"""These are the kinds of run, with their weights. The first four are the ways into the line of `post`."""
OF_A_STEP = {"none": 12, "busy": 3, "stubborn": 1, "unsure": 2, "broken": 2}
OF_AN_UNDO = {"none": 6, "busy": 2, "stubborn": 1}
SHARE_CANCELLED = {"order": 0.4, "trip": 0.4, "statement": 0.2}
BETWEEN_RUNS = 0.06


def shop(*names):
    return [f"system.chaos.shop:{name}" for name in names]


def draw(chance, weights):
    return chance.choices(list(weights), weights.values())[0]


def draw_input(kind, chance):
    def troubles(weights, *whats):
        return {what: draw(chance, weights) for what in whats}

    def of_undos(*whats):
        return troubles(OF_AN_UNDO, *(f"undo {what}" for what in whats))

    given = {"account": chance.choice("aaabbc"), "seconds": chance.choice([0.01, 0.05, 0.2])}
    if kind == "order":
        steps = troubles(OF_A_STEP, "reserve", "book", "pack") | troubles({"none": 1, "declined": 1}, "pay")
        return given | {"account": chance.choice("abcdef"), "troubles": steps | of_undos("reserve", "book", "pack")}
    if kind == "statement":
        steps = troubles({"none": 4, "busy": 2, "broken": 2, "declined": 2}, "total")
        return given | {"account": chance.choice("abcd"), "troubles": steps | of_undos("lock")}
    if kind == "trip":
        rooms = [f"room {number}" for number in range(chance.choice([0, 2, 3]))]
        steps = troubles({"none": 3, "busy": 1}, *rooms) | troubles({"none": 3, "broken": 1, "declined": 3}, "charge")
        return {"rooms": rooms, "seconds": given["seconds"], "troubles": steps | of_undos("flight", "car", *rooms)}
    return given | {"trouble": draw(chance, OF_A_STEP)}


class LineStorm(Chaos):
    names = ("depot", "depot", "ledger", "ledger", "ledger", "trips", "trips")
    targets = {
        "depot": shop("book", "pay", "work"),
        "ledger": shop("post", "cashier", "deputy", "sort", "reserve"),
        "trips": [*shop("pack"), "system/chaos/statement.yaml", "system/chaos/trip.yaml"],
    }
    frozen_for = 3.5
    """A dispatcher is replaced only once it has left a ping unanswered for two seconds."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.plans = {}

    @property
    def published(self):
        return len(self.plans)

    async def publish(self, count):
        for _ in range(count):
            run_id = f"{self.seed}-shop-{len(self.plans)}"
            chance = random.Random(run_id)
            kind = draw(chance, KINDS)
            given, cancels = draw_input(kind, chance), chance.random() < SHARE_CANCELLED.get(kind, 0.1)
            gives_up = kind not in ("call", "deposit") and chance.random() < 0.4
            self.plans[run_id] = Plan(kind, given, cancels or gives_up)
            await self.begin(run_id, kind, json.dumps(given).encode())
            if cancels:
                self.customers.create_task(self.cancel(run_id, 2.5 * chance.random() ** 2))
            await asyncio.sleep(BETWEEN_RUNS)  # The load itself, which lets faults find runs of every age.

    async def begin(self, run_id, kind, data):
        if kind in ("call", "fallback"):
            await self.stack.mesh.call("post" if kind == "call" else "deputy", data, run_id=run_id)
        else:
            event_type = f"{kind}.requested" if kind in ("statement", "trip") else f"shop.{kind}"
            await self.stack.mesh.publish_json(event_type, data, run_id=run_id)

    async def cancel(self, run_id, delay=0):
        await asyncio.sleep(delay)
        with contextlib.suppress(Refusal):  # The run has ended.
            await despite_outages(lambda: self.stack.mesh.cancel(run_id))

    async def answer_escalations(self):
        while True:
            with contextlib.suppress(BusUnavailable):
                await asyncio.gather(*map(self.answer, await self.stack.mesh.inbox()))
            await asyncio.sleep(0.2)

    async def answer(self, case):
        """A person does the work by hand, or has the handler try again."""
        mesh = self.stack.mesh
        with contextlib.suppress(AlreadyAnswered):
            if case.code != "CANNOT_UNDO" and random.Random(case.id).random() < 0.6:
                await mesh.decide(case.id, retry=True)
            elif (await mesh.escalation(case.id)).may_return_none:  # Here, only an undo does.
                await mesh.decide(case.id, result=None)
            else:
                passed_on = case.input if case.agent in ("reserve", "book") else {}
                await mesh.decide(case.id, result=passed_on | {"what": case.agent})

    async def redrive_failures(self):
        """Redrive or cancel the runs that are meant to fail. Any other failure stays for the checker."""
        while True:
            with contextlib.suppress(BusUnavailable):
                await asyncio.gather(*map(self.mend, await self.stack.mesh.runs(failed=True)))
            await asyncio.sleep(0.3)

    async def mend(self, run):
        plan = self.plans[run.run_id]
        if set(run.codes) != {"BUSY" if plan.kind == "fallback" else "BROKEN"}:
            return
        if plan.may_be_cancelled:
            await self.cancel(run.run_id)
        else:
            await self.stack.mesh.redrive(run.run_id)

    def plan(self):
        """Yield faults and their victims. An agent's name stands for the process that keeps its line."""
        victims = itertools.cycle(["post", "statement", "reserve", "depot", "sort"])
        for fault in ("kill", "freeze", "drain", "kill", "restart"):  # So even a short storm has each of these.
            yield fault, None if fault == "restart" else next(victims)
        while True:
            for fault in self.chance.sample(MIX, len(MIX)):
                yield fault, None if fault == "restart" else next(victims)

    async def strike(self, fault, victim, runs):
        await self.publish(runs // 2)
        if victim in ("depot", None):
            place = self.chance.randrange(2)
        else:
            place = self.services.index(await dispatcher_of(self.stack, victim, self.services))
            self.hits[fault, "dispatcher"] += 1
        await self.ready_for(fault, place)
        await asyncio.gather(self.hit(fault, place), self.publish(runs - runs // 2))

    def ends(self):
        return checker.read_effects(self.stack.folder / "ends.jsonl")

    async def check(self):
        messages = await checker.read_log(self.server.url)
        found = line_checker.complaints(messages, self.plans, self.effects(), self.ends(), self.faults)
        return checker.complaints(messages, []) + found

    def figures(self, messages):
        return [f"{name}: {count}" for name, count in line_checker.figures(messages).items()]
