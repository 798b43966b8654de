"""Skips waits by ending them early, as their timers would have. The agents under test run unchanged."""

from __future__ import annotations

import asyncio
import functools
import math
from collections import defaultdict
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from handfast.contracts.errors import CircuitOpen, Failure
from handfast.contracts.events import ESCALATED
from handfast.coordinator.mesh import Mesh
from handfast.coordinator.service import Service
from handfast.core import undo
from handfast.core.catalog import Catalog
from handfast.core.entries import DEADLINE, SLEEP, UNDO, Fact, Wait
from handfast.core.facts import TO, fallback_step_id, matching
from handfast.core.join import decide, draft_closed, due, gather
from handfast.core.line import keeps_its_key
from handfast.core.run import RunTree
from handfast.core.step import Step, draft_due, opens_a_step
from handfast.core.transition import ApplyDecision, Attempt, climb, next_action
from handfast.engine.admission import circuit_of, pace_of
from handfast.engine.announcements import announce, announcement_token
from handfast.engine.journal import checkpoint_of
from handfast.flows.path import visits_of
from handfast.flows.waits import has_come

_LONGEST_SETTLING = 60


class _Timer(NamedTuple):
    remaining: float
    draft: Fact | None = None
    """The fact that ends the wait."""
    after: int = 0
    action: Callable[[], Awaitable[None]] | None = None
    """What falls due, if that is not a fact of the journal."""


class _Skip(NamedTuple):
    seconds: float
    last_seq: int
    at: float


class Clock:
    def __init__(self, mesh: Mesh, services: list[Service]) -> None:
        self._services = services
        self._mesh, self._log = mesh, mesh.bus.log
        self._facts: defaultdict[str, list[Fact]] = defaultdict(list)
        self._read_through = 0
        self._skips: list[_Skip] = []

    async def skip(self, seconds: float) -> None:
        while (
            first := min(await self.settle(), key=lambda timer: timer.remaining, default=None)
        ) and first.remaining <= seconds:
            await self._advance(first.remaining)
            seconds -= max(first.remaining, 0)
            if first.draft:
                await asyncio.gather(*(service.stop_waiting() for service in self._services))
                await self._log.append(first.draft, first.after)
            elif first.action:
                await first.action()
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
        timers, busy = list[_Timer](), list[str]()
        trees = [RunTree(facts, catalog) for facts in self._facts.values()]
        held_up = await self._held_up_in_line(trees, catalog)
        for tree in trees:
            starting = (catalog.name_of(one.step.agent) for one in undo.Plan(tree).due())
            busy += filter(alive.get, starting)
            for step in tree.all_steps:
                if not (step.is_open() and alive[tree.name_of(step)]) or step in held_up:
                    continue
                if timer := await self._timer(step, tree):
                    timers += filter(None, [timer, self._reminder(step, catalog)])
                else:
                    busy.append(tree.name_of(step))
        return [timer for timer in timers if timer.remaining < math.inf], busy

    async def _held_up_in_line(self, trees: list[RunTree], catalog: Catalog) -> set[Step]:
        """Return the steps that wait behind one which has their key, and is not about to let go of it."""
        held_up = set[Step]()
        for name in (name for name, agent in catalog.agents.items() if agent.contract.ordered_by):
            heads = (await checkpoint_of(self._mesh.bus.table, name)).heads()
            places: dict[int, tuple[RunTree, Step]] = {}
            own = [(tree, step) for tree in trees for step in tree.all_steps if step.agent == name]
            for tree, step in own:
                openings = [journal[0] for journal in step.journals.values() if opens_a_step(journal[0])]
                own_input = [step.cause] if step.is_owed or not openings else []
                places |= {fact.seq: (tree, step) for fact in (*own_input, *openings)}
            for seq, first in heads.items():
                if seq in places and first in places and places[seq] != places[first]:
                    tree, holder = places[first]
                    if holder.is_open() or keeps_its_key(holder, tree):
                        held_up.add(places[seq][1])
        return held_up

    def _reminder(self, step: Step, catalog: Catalog) -> _Timer | None:
        wait = step.wait
        if not (wait and isinstance(entry := wait.entry, Wait) and entry.remind) or step.cause.event_type == ESCALATED:
            return None
        first, announced = step.first_wait_of(entry), {fact.address.step for fact in step.announcements}
        waited = -self._remaining(first.at, first)
        number = max(int(waited // entry.remind), 1)
        while announcement_token(step, entry, number) in announced:
            number += 1
        if entry.due and first.at + number * entry.remind >= entry.due:
            return None
        remind = functools.partial(announce, self._mesh.bus, catalog, step, wait, number)
        return _Timer(number * entry.remind - waited, action=remind)

    async def _timer(self, step: Step, tree: RunTree) -> _Timer | None:
        """None if the step's agent has something to do for it now."""
        contract, now, table = tree.catalog.agents[step.agent].contract, self._log.now(), self._mesh.bus.table
        contract = contract.of_its_undo() if step.undo_request else contract
        if step.is_finishing and step.cancellation:
            return None
        action = next_action(step, contract, now)
        if (spec := tree.join_of(step)) and step.gathering:
            gathered = gather(spec, step, tree)
            if decide(spec, gathered, overdue=False) or not (closing := decide(spec, gathered, overdue=True)):
                return None
            remaining = self._remaining(due(spec, step), step.wait or step.cause)
            return _Timer(remaining, draft_closed(spec, step, closing), step.last_seq)
        if step.wait:
            return self._timer_of(step.wait, step) if await self._has_asked(step, step.wait, tree) else None
        if not isinstance(action, Attempt | ApplyDecision):
            return None
        if any(called.is_open() and called.kind != "fallback" for called in step.children):
            return await self._timer_while_calling(step, tree)
        if isinstance(action, ApplyDecision) and action.decision.address.kind != TO:  # It needs no handler.
            return None
        circuit = await circuit_of(table, step.agent).read()
        if not circuit.admits(step.token, now) and not circuit.trial:
            ladder = contract.while_open(circuit.code or "")
            if not climb(ladder, Failure.of(CircuitOpen()), step):
                return _Timer((circuit.open_until or 0) - now)
        limit = contract.rate_limit
        wait = (await pace_of(table, step.agent).read()).wait(limit, now) if limit else 0
        return _Timer(wait) if wait else None

    def _remaining(self, due_at: float, since: Fact, began: float = math.inf) -> float:
        skipped = sum(skip.seconds for skip in self._skips if skip.last_seq >= since.seq or skip.at > began)
        return due_at - self._log.now() - skipped

    async def _advance(self, seconds: float) -> None:
        if seconds <= 0:
            return
        self._skips.append(_Skip(seconds, self._read_through, self._log.now()))
        for name in self._mesh.registry.catalog.agents:
            await circuit_of(self._mesh.bus.table, name).change(
                lambda old: old.model_copy(update={"open_until": old.open_until - seconds}) if old.open_until else old
            )
            await pace_of(self._mesh.bus.table, name).change(
                lambda old: old.model_copy(update={"booked_until": max(old.booked_until - seconds, 0)})
            )

    def _timer_of(self, wait: Fact, step: Step) -> _Timer:
        """A sleep that is called again counts from when it first began, and so do the skips that shorten it."""
        assert isinstance(wait.entry, Wait)
        is_a_sleep = wait.entry.reason == SLEEP and not wait.entry.times_out
        began = (is_a_sleep and step.call and step.call.since) or math.inf
        return _Timer(self._remaining(wait.entry.due or math.inf, wait, began), draft_due(wait), wait.seq)

    async def _timer_while_calling(self, step: Step, tree: RunTree) -> _Timer | None:
        """A flow has something to do if a call has ended that it has not taken in, and it may have a deadline."""
        for visit in await visits_of(self._mesh.reader, step, with_data=False):
            called = tree.calls.get(visit.calls[-1]) if visit.calls and not visit.has_ended else step
            if called is None or not called.is_open():
                return None
        of_deadlines = [fact for fact in tree.facts if getattr(fact.entry, "for_step", "") == step.id]
        waits = [fact for fact in of_deadlines if isinstance(fact.entry, Wait) and fact.entry.reason == DEADLINE]
        if not waits:
            return _Timer(math.inf)
        has_fired = any(
            fact.address.step == waits[-1].address.step and fact.seq > waits[-1].seq for fact in of_deadlines
        )
        return None if has_fired else self._timer_of(waits[-1], step)

    async def _has_asked(self, step: Step, wait: Fact, tree: RunTree) -> bool:
        """Return whether what follows from a wait has been done, and no answer is on its way."""
        assert isinstance(wait.entry, Wait)
        if wait.entry.reason == UNDO:
            return False
        if wait.entry.fallback:
            called = tree.calls.get(fallback_step_id(wait.address))
            return called is not None and called.is_open()
        if wait.entry.escalation and step.cause.event_type != ESCALATED:
            return any(fact.address.step == announcement_token(step, wait.entry) for fact in step.announcements)
        return not await has_come(self._log, step)
