"""Skips waits by ending them early, as their timers would have. The agents under test run unchanged."""

from __future__ import annotations

import asyncio
import json
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from handfast.contracts.errors import CircuitOpen, Failure
from handfast.contracts.events import ESCALATED
from handfast.coordinator.mesh import Mesh
from handfast.coordinator.service import Service
from handfast.core.facts import Fact, matching
from handfast.core.join import closed, decide, due, gather
from handfast.core.journal import EVENT, FALLBACK, NODES, call_id, due_of, is_wait
from handfast.core.ladder import climb
from handfast.core.run import Step, Tree
from handfast.engine.admission import circuit_of, pace_of
from handfast.engine.worker import time_up

_LONGEST_SETTLING = 60


class _Timer(NamedTuple):
    remaining: float
    step: Step | None = None
    tree: Tree | None = None


class Clock:
    def __init__(self, mesh: Mesh, services: list[Service]) -> None:
        self._services = services
        self._mesh, self._log = mesh, mesh.bus.log
        self._facts: defaultdict[str, list[Fact]] = defaultdict(list)
        self._read_through = 0
        self._skips: list[tuple[int, float]] = []
        """Each skip's length, with the log's last sequence at the time."""

    async def skip(self, seconds: float) -> None:
        while (
            first := min(await self.settle(), key=lambda timer: timer.remaining, default=None)
        ) and first.remaining <= seconds:
            await self._advance(first.remaining)
            seconds -= max(first.remaining, 0)
            if first.step and first.tree:
                await self._fire(first.step, first.tree)
        await self._advance(seconds)

    async def settle(self) -> list[_Timer]:
        """Wait until nothing more will happen without time passing, a person, or an agent that is not running."""
        busy: list[str] = []
        try:
            async with asyncio.timeout(_LONGEST_SETTLING):
                while True:
                    before = await self._read()
                    timers, busy = await self._survey()
                    if not busy and await self._stays_idle(before):
                        return timers
                    await asyncio.sleep(0.002)
        except TimeoutError:
            raise TimeoutError(f"still running after {_LONGEST_SETTLING} s: {', '.join(sorted(set(busy)))}") from None

    async def _stays_idle(self, through: int) -> bool:
        """The log does not show a handler that a limit has just let in. Its outcome is stored just after it ends."""
        if any(service.attempts_under_way for service in self._services):
            return False
        return through == await self._read()

    async def _read(self) -> int:
        async for fact in self._log.walk(matching(), self._read_through + 1):
            self._facts[fact.address.run].append(fact)
            self._read_through = fact.seq
        return self._read_through

    async def _survey(self) -> tuple[list[_Timer], list[str]]:
        catalog, alive = await self._mesh.registry.refresh(), await self._mesh.replicas()
        timers, busy = [], []
        for tree in (Tree(facts, catalog) for facts in self._facts.values()):
            for step in _open_steps(tree):
                timer = await self._timer(step, tree) if alive[step.agent] else _Timer(float("inf"))
                timers += [timer] if timer else []
                busy += [] if timer else [step.agent]
        return [timer for timer in timers if timer.remaining < float("inf")], busy

    async def _timer(self, step: Step, tree: Tree) -> _Timer | None:
        """None if the step's agent has something to do for it now."""
        last = step.journal[-1] if step.journal else step.cause
        if (spec := tree.join_of(step)) and step.gathering:
            undecided = decide(spec, gather(spec, step, tree), overdue=False) is None
            return _Timer(self._remaining(due(spec, step), last), step, tree) if undecided else None
        if is_wait(last):
            return (
                _Timer(self._remaining(due_of(last) or float("inf"), last), step, tree)
                if _has_asked(step, tree)
                else None
            )
        if any(call.journal[0].attributes.get("caller") == step.id for call in _open_steps(tree) if call.journal):
            return _Timer(float("inf"))
        contract, now, table = tree.catalog.agents[step.agent].contract, self._log.stream.now(), self._mesh.bus.table
        circuit = await circuit_of(table, step.agent).read()
        if not circuit.admits(step.token, now) and not circuit.trial:
            ladder = contract.while_open(circuit.code or "")
            if not climb(ladder, Failure.of(CircuitOpen()), step.journal, step.token):
                return _Timer((circuit.open_until or 0) - now)
        limit = contract.rate_limit
        wait = (await pace_of(table, step.agent).read()).wait(limit, now) if limit else 0
        return _Timer(wait) if wait else None

    def _remaining(self, due_at: float, since: Fact) -> float:
        return due_at - self._log.stream.now() - sum(length for seq, length in self._skips if seq >= since.seq)

    async def _advance(self, seconds: float) -> None:
        if seconds <= 0:
            return
        self._skips.append((self._read_through, seconds))
        for name in self._mesh.registry.catalog.agents:
            await circuit_of(self._mesh.bus.table, name).change(
                lambda old: old.model_copy(update={"open_until": old.open_until - seconds}) if old.open_until else old
            )
            await pace_of(self._mesh.bus.table, name).change(
                lambda old: old.model_copy(update={"booked_until": max(old.booked_until - seconds, 0)})
            )

    async def _fire(self, step: Step, tree: Tree) -> None:
        if (spec := tree.join_of(step)) and step.gathering:
            closing = decide(spec, gather(spec, step, tree), overdue=True)
            assert closing
            await self._log.append(closed(spec, step, closing), step.turn().after)
        else:
            await self._log.append(time_up(step.journal[-1]), step.journal[-1].seq)


def _open_steps(tree: Tree) -> Iterator[Step]:
    return (step for step in (*tree.steps, *tree.calls.values()) if step.is_open())


def _has_asked(step: Step, tree: Tree) -> bool:
    """Whether what follows from a wait has been done, and no answer is on its way."""
    wait = step.journal[-1]
    if wait.address.verb == FALLBACK and "fallback" in wait.attributes:
        call = tree.calls.get(call_id(wait.address))
        return call is not None and call.is_open()
    if wait.address.verb == NODES:
        return all(tree.calls[one].is_open() for one in json.loads(wait.data or b"[]") if one in tree.calls)
    if wait.address.verb == EVENT:
        come = [event for event in tree.events.values() if event.address.label == wait.attributes["event"]]
        return len(come) < wait.number("visit")
    notice = f"{step.token}-n{wait.attributes.get('escalation', '').partition('@')[0]}"
    return "escalation" not in wait.attributes or notice in tree.events or step.cause.address.label == ESCALATED
