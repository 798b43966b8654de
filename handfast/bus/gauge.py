"""Keeps writers within the room that a store has left, while seldom asking the server.

A process spends only a part of the room that it last saw before it looks again. So it asks often only near the limit,
and several processes together still do not go far past it.
"""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from handfast.bus.stream import Stream

_TRUSTED_FOR = 1.0
_PART = 1 / 8


class Fill(NamedTuple):
    used: int
    limit: float

    def free_below(self, share: float) -> float:
        return self.limit * share - self.used


async def fill_of(stream: Stream) -> Fill:
    """Return how many bytes a stream holds, and how many it could."""
    info = await stream.info()
    limit = info["config"]["max_bytes"]
    return Fill(info["state"]["bytes"], limit if limit > 0 else math.inf)


class Gauge:
    """`measure` returns how many bytes are free. Call `release` when a write that was given room has ended."""

    def __init__(self, measure: Callable[[], Awaitable[float]]) -> None:
        self._measure = measure
        self._free = self._allowance = self._in_flight = self._trusted_until = 0.0
        self._measuring: asyncio.Task[None] | None = None

    def take_at_once(self, size: float) -> bool:
        if size > self._allowance or time.monotonic() > self._trusted_until:
            return False
        return self._take(size)

    async def take(self, size: float) -> bool:
        """Set room aside for a write, and return False if there is not enough."""
        if self.take_at_once(size):
            return True
        if self._measuring is None or self._measuring.done():
            self._trusted_until, self._measuring = 0, asyncio.create_task(self._look())
            self._measuring.add_done_callback(lambda task: task.cancelled() or task.exception())
        await asyncio.shield(self._measuring)
        return size <= self._free and self._take(size)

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
