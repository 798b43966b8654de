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
from handfast.bus.durability import read_nodes
from handfast.bus.stream import Stream
from handfast.contracts.exceptions import BusError

_TRUSTED_FOR, _SECONDS_BETWEEN_WIDER_LOOKS = 1.0, 60.0
_PART = 1 / 8


class Fill(NamedTuple):
    used: int
    limit: float

    def free_below(self, share: float) -> float:
        return self.limit * share - self.used


class Limit:
    """Reads how full a stream is, by its own limit, or else by that of the account or of a node that can be seen."""

    def __init__(self, stream: Stream) -> None:
        self._stream, self._connection, self._look_further_at = stream, stream.connection, 0.0
        self._of_the_nodes = math.inf
        """This is how much the account could hold before the fullest node was full."""
        self._has_a_wider_limit = False

    async def fill(self) -> Fill:
        info = await self._stream.info()
        config, used = info["config"], info["state"]["bytes"]
        if config["max_bytes"] > 0:
            return Fill(used, config["max_bytes"])
        if (is_due := time.monotonic() >= self._look_further_at) or self._has_a_wider_limit:
            if is_due:
                self._look_further_at = time.monotonic() + _SECONDS_BETWEEN_WIDER_LOOKS
            # Only the cluster's own leader answers for the account, and writes go on while there is none.
            with contextlib.suppress(BusError, TimeoutError):
                async with asyncio.timeout(_TRUSTED_FOR):
                    return await self._wider_fill(config["num_replicas"], with_the_nodes=is_due)
        return Fill(used, math.inf)

    async def _wider_fill(self, replicas: int, *, with_the_nodes: bool) -> Fill:
        account, monitors = await read_account(self._connection, replicas), self._connection.settings.monitors
        if with_the_nodes and monitors:
            reports = [node.report for node in await read_nodes(self._connection, monitors) if node.report]
            left = (report["config"]["max_storage"] - report["storage"] for report in reports)
            self._of_the_nodes = account.stored + min(left, default=math.inf)
        limit = min(account.max_bytes or math.inf, self._of_the_nodes)
        self._has_a_wider_limit = math.isfinite(limit)
        return Fill(account.stored, limit)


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
        self.distrust()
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

    @property
    def is_idle(self) -> bool:
        return self._in_flight < 1

    def distrust(self) -> None:
        """Look again before the next write."""
        self._trusted_until = -math.inf

    def release(self, size: float) -> None:
        self._in_flight -= size

    async def _look(self) -> None:
        in_flight = self._in_flight  # The server may not count these yet.
        self._free = await self._measure() - in_flight
        self._allowance, self._trusted_until = self._free * _PART, time.monotonic() + _TRUSTED_FOR
