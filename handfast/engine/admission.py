"""Applies an agent's breaker and rate limit, whose states its replicas share through compare-and-set."""

from __future__ import annotations

import asyncio
import logging
from typing import NamedTuple

from handfast.bus.client import Bus
from handfast.bus.table import Shared, Table
from handfast.contracts.contract import Contract
from handfast.contracts.declarations import spoken
from handfast.contracts.errors import BEFORE_THE_HANDLER
from handfast.core.limits import Circuit, Pace

logger = logging.getLogger("handfast")

_LONGEST_BOOKING = 1.0
_LOOK_AGAIN_DURING_A_TRIAL = 0.5


def state_keys(agent: str) -> tuple[str, str]:
    """Return the table's keys for an agent's breaker and for its rate limit."""
    return f"breaker.{agent}", f"rate.{agent}"


def circuit_of(table: Table, agent: str) -> Shared[Circuit]:
    return Shared(table, state_keys(agent)[0], Circuit)


def pace_of(table: Table, agent: str) -> Shared[Pace]:
    return Shared(table, state_keys(agent)[1], Pace)


class Denied(NamedTuple):
    wait: float
    opened_by: str | None = None
    """The code that opened the breaker, if that is why."""
    is_alone: bool = False
    """Only this step has to wait, so the agent's other work goes on."""


class Admission:
    def __init__(self, contract: Contract, log_name: str, bus: Bus) -> None:
        self._contract, self._now = contract, bus.log.stream.now
        self._circuit, self._pace = circuit_of(bus.table, log_name), pace_of(bus.table, log_name)
        self._trials: set[str] = set()

    async def enter(self, step: str) -> Denied | None:
        """None: the handler may be called now. Call `leave` or `withdraw` afterwards."""
        breaker = self._contract.breaker
        if breaker and not (circuit := (await self._circuit.read()).under(breaker)).admits(step, self._now()):
            return self._denied(circuit)
        if wait := await self._keep_pace():
            return Denied(wait)
        if breaker:
            longest = max(self._contract.timeout or 0, breaker.reset)
            _, circuit = await self._circuit.change(
                lambda old: (
                    old.entered(step, self._now(), longest) if old.under(breaker).admits(step, self._now()) else old
                )
            )
            if circuit.open_until is not None and circuit.trial != step:
                return self._denied(circuit.under(breaker))
            if circuit.trial == step:
                self._trials.add(step)
        return None

    async def leave(self, step: str, code: str | None) -> None:
        """`code` is the attempt's, or None if it succeeded. A business error shows that the agent works."""
        if not (breaker := self._contract.breaker):
            return None
        if code in BEFORE_THE_HANDLER:
            return await self.withdraw(step)
        counted = code if code and self._contract.trips_breaker(code) else None
        was_trial = step in self._trials  # Even if it took so long that another has begun.
        self._trials.discard(step)
        old, new = await self._circuit.change(lambda old: old.left(breaker, self._now(), counted, was_trial=was_trial))
        if new.open_until and new != old:
            logger.warning("%s: the breaker is open for %s, after %s", self._contract.name, spoken(breaker.reset), code)
        elif old.open_until and not new.open_until:
            logger.info("%s: the breaker is closed again", self._contract.name)
        return None

    async def withdraw(self, step: str) -> None:
        self._trials.discard(step)
        if self._contract.breaker:
            await self._circuit.change(lambda old: old.withdrawn(step, self._now()))

    def _denied(self, circuit: Circuit) -> Denied:
        wait = _LOOK_AGAIN_DURING_A_TRIAL if circuit.trial else (circuit.open_until or 0) - self._now()
        return Denied(max(wait, 0.01), circuit.code or "")

    async def _keep_pace(self) -> float:
        """Book a start and sleep until it. If the next free one is far off, book nothing and say how far."""
        if not (limit := self._contract.rate_limit):
            return 0

        def book(pace: Pace) -> Pace:
            return pace.booked(limit, self._now()) if pace.wait(limit, self._now()) <= _LONGEST_BOOKING else pace

        old, new = await self._pace.change(book)
        if old == new:
            return max(old.wait(limit, self._now()) - _LONGEST_BOOKING / 2, 0.01)
        await asyncio.sleep(old.wait(limit, self._now()))
        return 0
