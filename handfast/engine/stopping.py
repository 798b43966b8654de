"""Stops steps: a last fact in the journal, which no outcome can follow, and a notice to whoever is running it."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Iterator

from handfast.bus.client import Bus
from handfast.bus.log import Notice
from handfast.bus.wire import header
from handfast.contracts.exceptions import BusError
from handfast.core.facts import STOP, Fact, matching
from handfast.core.journal import ESCALATION, FALLBACK, STOPPED, Order, Turn, call_id, is_wait
from handfast.engine import index

_STOPS_REMEMBERED = 50_000


async def stop_step(bus: Bus, turn: Turn, order: Order) -> bool:
    """Stop a step, take it out of the inbox, and stop its fallback. False if it had an outcome already."""
    while not (turn.journal and turn.journal[-1].ends_its_journal):
        turn.journal.append((await bus.log.append(turn.entry(STOP, STOPPED, order), turn.after)).fact)
    if turn.journal[-1].address.kind != STOP:
        return False
    for wait in list(filter(is_wait, turn.journal))[-1:]:
        await withdraw(bus, turn.cause, wait, order)
    return True


async def is_stopped(bus: Bus, turn: Turn) -> bool:
    return bool(await bus.log.addresses(matching(turn.run, STOP, turn.agent, turn.step)))


async def withdraw(bus: Bus, cause: Fact, wait: Fact, order: Order) -> None:
    """Take back what a wait asked of a person or a fallback."""
    if wait.address.verb == ESCALATION:
        await bus.table.remove(index.key_of(wait))
    elif wait.address.verb == FALLBACK and "fallback" in wait.attributes:
        await stop_step(bus, Turn(wait.attributes["fallback"], cause, call_id(wait.address)), order)


class Stops:
    """What one replica has heard of its agent's stopped steps. It spares reading each new step's journal."""

    def __init__(self, bus: Bus, agent: str) -> None:
        self._bus, self._agent = bus, agent
        self._heard: dict[str, int] = {}
        """With the stop's sequence: one from before a step's cause was for a run that has since been pruned."""
        self._forgotten_through = 0
        self._running: dict[asyncio.Task[object], Turn] = {}
        self._checks: set[asyncio.Task[None]] = set()

    async def listen(self) -> None:
        await self._bus.log.watch(matching(kind=STOP, agent=self._agent), self._hear)
        self._bus.connection.on_reconnect.append(self._check_all)

    def may_be_stopped(self, turn: Turn) -> bool:
        return self._is_heard(turn) or turn.cause.seq <= self._forgotten_through

    def _is_heard(self, turn: Turn) -> bool:
        return self._heard.get(turn.step, 0) > turn.cause.seq

    @contextlib.contextmanager
    def running(self, turn: Turn) -> Iterator[None]:
        """Cancel the current task if the step is stopped meanwhile."""
        task = asyncio.current_task()
        assert task
        if self._is_heard(turn):
            raise asyncio.CancelledError
        self._running[task] = turn
        try:
            yield
        finally:
            del self._running[task]

    def _hear(self, notice: Notice) -> None:
        if len(self._heard) >= _STOPS_REMEMBERED:
            self._heard, self._forgotten_through = {}, notice.seq
        if header(notice.headers, "ce-format") is None:  # The step's own write will find it.
            return
        self._heard[notice.address.step] = notice.seq
        self._cancel(notice.address.step)

    def _cancel(self, step: str) -> None:
        for task, turn in self._running.items():
            if turn.step == step:
                task.cancel()

    def _check_all(self) -> None:
        for turn in self._running.values():
            self._checks.add(check := asyncio.create_task(self._check(turn)))
            check.add_done_callback(self._checks.discard)

    async def _check(self, turn: Turn) -> None:
        with contextlib.suppress(BusError):
            if await is_stopped(self._bus, turn):
                self._cancel(turn.step)
