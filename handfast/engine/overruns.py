"""Keeps track of threads that outlive their attempt, as that of a plain `def` does when it passes its timeout.

A thread cannot be cancelled. So until it returns it keeps its slot, and a note beside its step's journal names this
process. No replica attempts the step again while that note stands and the process answers a ping. It does so until the
thread or the process ends, even if its service has stopped by then.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
import time
from typing import TYPE_CHECKING, Any

from handfast.bus.client import Bus
from handfast.bus.pull import occupy
from handfast.contracts.declarations import spoken
from handfast.contracts.exceptions import HandfastError
from handfast.core.encoding import draft, label_of
from handfast.core.entries import Fact, Memo, Wait
from handfast.core.facts import KEYED, NOTE, Address, beside, digest
from handfast.core.step import Step
from handfast.engine.slots import Slot
from handfast.threads import is_running, wait_for_all

if TYPE_CHECKING:
    from handfast.agents.agent import Agent

logger = logging.getLogger("handfast")

_RUNNING = "running"
_NOBODY = b'""'
_LEAST_PATIENCE = 10.0
_TIME_TO_RECONNECT = 1.0
TIME_TO_STOP = 2.0
"""By so many seconds after a stop, the step's handler has ended, or its replica has noted that it runs on."""


class Overruns:
    """The overruns of one service."""

    def __init__(self, bus: Bus, process: str) -> None:
        self._bus, self._log, self._process = bus, bus.log, process
        self._tasks: set[asyncio.Task[None]] = set()
        self._slots: set[Slot] = set()
        self.stuck: dict[Slot, str] = {}
        """This has a sentence for each thread that seems never to return."""

    def are_running(self) -> bool:
        """Return whether any thread still runs. Any thread may ask this, also after `close`."""
        return any(is_running(work) for slot in self._slots.copy() for work in slot.unfinished.copy())

    async def holds_up(self, step: Step) -> bool:
        """Return whether a thread of an earlier attempt at a step is still running, on any replica."""
        if (last := await self._last(step)) is None or (holder := await self._log.data(last)) == _NOBODY:
            return False
        process = holder.decode(errors="replace").strip('"')
        if not process.replace("-", "").isalnum():
            return False
        asked_at = time.monotonic()
        if (is_alive := await self._bus.presence.answers(process)) or time.monotonic() - asked_at > _TIME_TO_RECONNECT:
            return is_alive
        await asyncio.sleep(_TIME_TO_RECONNECT)  # Nobody was listening, but the process may be connecting again.
        return await self._bus.presence.answers(process)

    async def holds_up_any_part(self, step: Step) -> bool:
        """Do as `holds_up` does, for a step and for its fallbacks and calls."""
        has_fallen_back = any(isinstance(fact.entry, Wait) and fact.entry.fallback for fact in step.journal)
        whole = None
        if step.status != "completed" or has_fallen_back:
            whole = (await self._bus.trees.of(step.run)).find(step.agent, step.id)
        parts = [step, *(part for part in (whole.descendants if whole else ()) if part.status != "completed")]
        return any(await asyncio.gather(*map(self.holds_up, parts)))

    async def take_over(self, agent: Agent[..., Any], step: Step, slot: Slot, place: asyncio.Semaphore) -> None:
        """Keep an attempt's place among its agent's steps until its threads end. Returns once that is noted."""
        noted = asyncio.Event()
        self._slots.add(slot)
        self._tasks.add(task := asyncio.create_task(self._outlast(agent, step, slot, noted)))
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(lambda _: noted.set())
        if slot.hand_over(place):
            task.add_done_callback(lambda _: place.release())
        occupy(task)
        await noted.wait()

    async def _outlast(self, agent: Agent[..., Any], step: Step, slot: Slot, noted: asyncio.Event) -> None:
        await self._note(step, f'"{self._process}"'.encode())
        noted.set()
        patience = agent.timeout and max(agent.timeout, _LEAST_PATIENCE)
        try:
            async with asyncio.timeout(patience):
                await wait_for_all(slot.unfinished)
        except TimeoutError:
            self.stuck[slot] = problem = (
                f"{agent.name} has not returned {spoken(patience or 0)} after its attempt in run "
                f"{step.cause.short_run_id!r:.200} ended, and a thread cannot be cancelled. Restart this service"
            )
            logger.error("%s.", problem)
            await wait_for_all(slot.unfinished)
            logger.warning("%s has returned at last in run %.200r.", agent.name, step.cause.short_run_id)
        finally:
            self.stuck.pop(slot, None)
        self._slots.discard(slot)
        await self._note(step, _NOBODY)

    def _journal(self, step: Step) -> Address:
        return Address(step.run, "*", step.agent, beside(step.identity, KEYED, digest(_RUNNING)), "*")

    async def _last(self, step: Step) -> Fact | None:
        facts = (await self._log.read(self._journal(step))).facts
        return facts[-1] if facts else None

    async def _note(self, step: Step, holder: bytes) -> None:
        memo = Memo(topic=_RUNNING, for_step=step.id)
        with contextlib.suppress(HandfastError):  # The run has been pruned, or the service is stopping.
            last = await self._last(step)
            label = label_of(memo, last.address.position + 1 if last else 0)
            fact = draft(
                self._journal(step)._replace(kind=NOTE, label=label), memo, holder, step.cause.child_attributes()
            )
            if last or holder != _NOBODY:
                await self._log.append(fact, last.seq if last else 0)

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()
