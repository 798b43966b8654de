"""Keeps writers within the room that a store has left, while seldom asking the server.

A process spends only a part of the room that it last saw before it looks again. So it asks often only near the limit,
and several processes together still do not go far past it.
"""

from __future__ import annotations

import asyncio
import contextlib
import math
import time
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from handfast.bus.account import read_account
from handfast.bus.stream import Stream
from handfast.contracts.exceptions import BusError

_TRUSTED_FOR, _SECONDS_WITHOUT_A_LIMIT = 1.0, 60.0
_PART = 1 / 8


class Fill(NamedTuple):
    used: int
    limit: float

    def free_below(self, share: float) -> float:
        return self.limit * share - self.used


class Limit:
    """Reads how full a stream is, by its own limit or else by that of the NATS account."""

    def __init__(self, stream: Stream) -> None:
        self._stream, self._ask_the_account_at = stream, 0.0

    async def fill(self) -> Fill:
        info = await self._stream.info()
        config, used = info["config"], info["state"]["bytes"]
        if config["max_bytes"] > 0:
            return Fill(used, config["max_bytes"])
        if time.monotonic() >= self._ask_the_account_at:
            # Only the cluster's own leader answers this, and writes go on while there is none.
            with contextlib.suppress(BusError, TimeoutError):
                async with asyncio.timeout(_TRUSTED_FOR):
                    account = await read_account(self._stream.connection, config["num_replicas"])
                if account.max_bytes:
                    return Fill(account.stored, account.max_bytes)
            self._ask_the_account_at = time.monotonic() + _SECONDS_WITHOUT_A_LIMIT
        return Fill(used, math.inf)


class Gauge:
    """`measure` returns how many bytes are free. Call `release` when a write that was given room has ended."""

    def __init__(self, measure: Callable[[], Awaitable[float]]) -> None:
        self._measure = measure
        self._free = self._allowance = self._in_flight = self._trusted_until = 0.0
        self._measuring: asyncio.Task[None] | None = None

    def take_at_once(self, size: float) -> bool:
        if (overdue := time.monotonic() - self._trusted_until) > 0:
            if math.isfinite(self._free) or overdue > _TRUSTED_FOR:
                return False
            self._start_to_look()  # While there is no limit, a busy process need not wait for the answer.
        return size <= self._allowance and self._take(size)

    async def take(self, size: float) -> bool:
        """Set room aside for a write, and return False if there is not enough."""
        if self.take_at_once(size):
            return True
        self._trusted_until = -math.inf
        await asyncio.shield(self._start_to_look())
        return size <= self._free and self._take(size)

    def _start_to_look(self) -> asyncio.Task[None]:
        if self._measuring is None or self._measuring.done():
            self._measuring = asyncio.create_task(self._look())
            self._measuring.add_done_callback(lambda task: task.cancelled() or task.exception())
        return self._measuring

    def _take(self, size: float) -> bool:
        self._free -= size
        self._allowance -= size
        self._in_flight += size
        return True

    def release(self, size: float) -> None:
        self._in_flight -= size

    async def _look(self) -> None:
        in_flight = self._in_flight  # The server may not count these yet.
        self._free = await self._measure() - in_flight
        self._allowance, self._trusted_until = self._free * _PART, time.monotonic() + _TRUSTED_FOR
