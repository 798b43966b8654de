"""Follows the steps that have been taken from an agent's line, and says when each has let go of its key.

A plain success shows in the server's notification. Anything else, and anything that may have been missed, is read from
the log.
"""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import NoReturn

from handfast.bus.log import Notification
from handfast.contracts.exceptions import NotFound
from handfast.core.entries import Call, Fact, InLine, Output, Stopped, Wait
from handfast.core.facts import EMITTED, NOTE, ROOT, STOP, beside, matching, parse_token
from handfast.core.line import Place, keeps_its_key
from handfast.core.run import RunTree
from handfast.core.step import Step, draft_dispatch, draft_second_dispatch
from handfast.engine.journal import read_latest_generation, step_begun_by
from handfast.engine.overruns import TIME_TO_STOP
from handfast.engine.runner import Runner

_FIRST_ROUTINE_LOOK = 2.0
_LONGEST_BETWEEN_LOOKS = 60.0
_ROUTINE_LOOKS_A_SECOND = 50
_LOOKS_AT_ONCE = 32
_SOON = 0.25


@dataclass(slots=True, eq=False)
class _Holder:
    place: Place
    run: str
    step_id: str
    since: float
    timer: asyncio.TimerHandle | None = None
    last_emitted: str = ""
    """The token of the last event that its outcome emits. The next step's events must not be stored before that."""


class Holders:
    def __init__(self, runner: Runner, agent: str, leave: Callable[[Place], None]) -> None:
        self._runner, self._log, self._agent, self._leave = runner, runner.log, agent, leave
        self._by_place: dict[Place, _Holder] = {}
        self._by_run: defaultdict[str, defaultdict[str, list[_Holder]]] = defaultdict(lambda: defaultdict(list))
        self._urgent: dict[_Holder, None] = {}
        self._routine: dict[_Holder, None] = {}
        self._has_work = asyncio.Event()
        self._loop = asyncio.get_running_loop()

    def __len__(self) -> int:
        return len(self._by_place)

    def add(self, place: Place, step: Step) -> None:
        holder = self._by_place[place] = _Holder(place, step.run, step.id, time.monotonic())
        self._by_run[step.run][step.id].append(holder)
        self._look_later(holder, _FIRST_ROUTINE_LOOK, self._routine)

    def remove(self, place: Place) -> None:
        if self.forget(place):
            self._leave(place)

    def forget(self, place: Place) -> bool:
        """Stop following a place, which stays in the line. Returns False if it has not been taken."""
        if (holder := self._by_place.pop(place, None)) is None:
            return False
        if holder.timer:
            holder.timer.cancel()
        in_the_run = self._by_run[holder.run]
        in_the_run[holder.step_id].remove(holder)
        if not in_the_run[holder.step_id]:
            del in_the_run[holder.step_id]
        if not in_the_run:
            del self._by_run[holder.run]
        return True

    def look_at(self, place: Place) -> None:
        if holder := self._by_place.get(place):
            self._want_a_look(holder, self._urgent)

    def look_at_all(self) -> None:
        for place in self._by_place:
            self.look_at(place)

    def close(self) -> None:
        for holder in self._by_place.values():
            if holder.timer:
                holder.timer.cancel()

    def hear(self, notification: Notification) -> None:
        """Take in one of the agent's own facts, or the cancellation of a run."""
        address = notification.address
        if (in_the_run := self._by_run.get(address.run)) is None:
            return
        if address.agent == ROOT:
            for holder in itertools.chain(*in_the_run.values()):
                self._want_a_look(holder, self._urgent)
            return
        step_id, _, aside = parse_token(address.step)
        for holder in list(in_the_run.get(step_id, ())):
            if address.is_outcome and not aside:
                self._hear_of_an_outcome(holder, notification.fact())
            elif address.step == holder.last_emitted:
                self.remove(holder.place)
            elif address.kind == STOP or (address.kind == NOTE and address.verb == InLine.verb):
                self._want_a_look(holder, self._urgent)

    def _hear_of_an_outcome(self, holder: _Holder, outcome: Fact) -> None:
        entry = outcome.entry
        # Only after a failed attempt can a thread of the step still be running.
        if not isinstance(entry, Output) or entry.attempt > 1 or entry.answered_by or "-" in outcome.address.step:
            self._want_a_look(holder, self._urgent)
        elif entry.emit_count:
            holder.last_emitted = beside(outcome.address.step, EMITTED, entry.emit_count - 1)
        else:
            self.remove(holder.place)

    def _want_a_look(self, holder: _Holder, wanted: dict[_Holder, None]) -> None:
        wanted[holder] = None
        self._has_work.set()

    def _look_later(self, holder: _Holder, delay: float, wanted: dict[_Holder, None]) -> None:
        if holder.timer:
            holder.timer.cancel()
        holder.timer = self._loop.call_later(delay, self._want_a_look, holder, wanted)

    async def keep_looking(self) -> NoReturn:
        """Routine looks only make up for a missed notification, so however many steps wait, they cost little."""
        routine_at = 0.0
        while True:
            self._has_work.clear()
            batch = _take(self._urgent, _LOOKS_AT_ONCE)
            if self._routine and time.monotonic() >= routine_at:
                batch += _take(self._routine, int(_ROUTINE_LOOKS_A_SECOND * _SOON))
                routine_at = time.monotonic() + _SOON
            trees: dict[str, asyncio.Task[RunTree]] = {}
            await asyncio.gather(*(self._look(one, trees) for one in set(batch) if self._follows(one)))
            if not self._urgent:
                await wait_at_most(self._has_work, _SOON if self._routine else None)

    def _follows(self, holder: _Holder) -> bool:
        return self._by_place.get(holder.place) is holder

    async def _look(self, holder: _Holder, trees: dict[str, asyncio.Task[RunTree]]) -> None:
        try:
            delay = await self._time_to_hold(holder, trees)
        except NotFound:  # The run has just been pruned.
            delay = None
        if not self._follows(holder):
            return
        if delay is None:
            self.remove(holder.place)
        else:
            routine = min(max((time.monotonic() - holder.since) / 4, _FIRST_ROUTINE_LOOK), _LONGEST_BETWEEN_LOOKS)
            self._look_later(holder, delay or routine, self._urgent if delay else self._routine)

    async def _time_to_hold(self, holder: _Holder, trees: dict[str, asyncio.Task[RunTree]]) -> float | None:
        """Return None if a step has let go, and otherwise when to look again. With 0, a notification will say."""
        if (step := await self._read(holder)) is None:
            return None
        is_claimed = holder.place.is_claimed
        if isinstance(step.journal[-1].entry, InLine) if step.journal else is_claimed:
            step.add((await self._log.append(draft_dispatch(step), step.last_seq)).fact)
        was_passed_over = len(step.journal) == 1 and isinstance(step.journal[0].entry, Stopped)
        if is_claimed and not (step.dispatch or step.generation or was_passed_over):
            # A replica began the step under its input's delivery and died, perhaps before it had done what follows.
            await self._log.append(draft_second_dispatch(step))
        if holder.place.key is None:
            return None if step.dispatch or step.response_to(step.prompt) else 0
        if not step.is_undoing:
            step.cancellation = await self._log.cancellation(step.run)
        if step.end and (count := step.end.output.emit_count) and not step.cancellation:
            holder.last_emitted = beside(step.token, EMITTED, count - 1)
            if not await self._log.addresses(matching(step.run, agent=self._agent, step=holder.last_emitted)):
                return 0
        elif step.is_open():
            return 0
        never_ran = (is_claimed and was_passed_over and not holder.place.was_redelivered) or type(step.call) is Call
        if step.stopped and never_ran and not step.dispatch:
            return None
        if (left := self._time_to_stop(step)) > 0:
            return left
        if await self._runner.overruns.holds_up_any_part(step):
            return _SOON
        tree = await self._tree_if_it_matters(step, trees)
        if not keeps_its_key((tree and tree.find(step.agent, step.id)) or step, tree):
            return None
        # No fact of this agent tells of a join that does without the step, or of another agent's undo.
        return min(max((time.monotonic() - holder.since) / 20, _SOON), _LONGEST_BETWEEN_LOOKS) if tree else 0

    def _time_to_stop(self, step: Step) -> float:
        last = next((fact.entry for fact in reversed(step.journal) if fact is not step.end), None)
        if not step.stopped or (isinstance(last, Wait) and not last.fallback):
            return 0
        return (step.ended_at or 0) + TIME_TO_STOP - self._log.now()

    async def _read(self, holder: _Holder) -> Step | None:
        """Return the step as its latest generation has it, or None if its run has been pruned."""
        fact = await self._log.by_seq(holder.place.seq)
        if (step := await step_begun_by(self._log, self._agent, fact)) is None:
            return None
        await read_latest_generation(self._log, step)
        return step

    async def _tree_if_it_matters(self, step: Step, trees: dict[str, asyncio.Task[RunTree]]) -> RunTree | None:
        catalog = self._runner.registry.catalog
        contracts = [agent.contract for agent in catalog.agents.values()]
        if step.cancellation:
            matters = any(contract.has_undo for contract in contracts)
        else:
            follows = catalog.reach(catalog.writes(self._agent))
            matters = step.failed and any(contract.join and contract.join.types & follows for contract in contracts)
        if matters and step.run not in trees:
            trees[step.run] = asyncio.create_task(self._log.tree(step.run, catalog))
        return await trees[step.run] if matters else None


async def wait_at_most(event: asyncio.Event, seconds: float | None) -> bool:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
    return event.is_set()


def _take(wanted: dict[_Holder, None], most: int) -> list[_Holder]:
    taken = list(itertools.islice(wanted, most))
    for holder in taken:
        del wanted[holder]
    return taken
