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

from handfast.bus.account import Account, probe_the_servers_limit, read_account
from handfast.bus.durability import read_nodes
from handfast.bus.stream import Stream
from handfast.contracts.exceptions import BusError

_TRUSTED_FOR = 1.0
_SECONDS_BETWEEN_WIDER_LOOKS, _SECONDS_BETWEEN_LOOKS_WHEN_HALF_FULL = 60.0, 10.0
_BYTES_BETWEEN_WIDER_LOOKS = 64 * 2**20
_PART = 1 / 8


class Fill(NamedTuple):
    used: int
    limit: float

    def free_below(self, share: float) -> float:
        return self.limit * share - self.used


class Limit:
    """Reads how full a stream is, by its own limit, or else by that of the account or of the server."""

    def __init__(self, stream: Stream) -> None:
        self._stream, self._connection = stream, stream.connection
        self._looked_at, self._used_then, self._epoch_then = -math.inf, 0, 0
        """These say when the server's limit was last read, how many bytes the stream had, and over which link."""
        self._of_the_server = math.inf
        """This is how much the account could hold before the server, or its fullest node, was full."""
        self._has_a_wider_limit = self._is_half_full = False

    async def fill(self) -> Fill:
        info = await self._stream.info()
        config, used = info["config"], info["state"]["bytes"]
        if config["max_bytes"] > 0:
            return Fill(used, config["max_bytes"])
        if is_due := self._is_due(used):
            self._looked_at, self._used_then, self._epoch_then = time.monotonic(), used, self._connection.epoch
        if is_due or self._has_a_wider_limit:
            # Only the cluster's own leader answers for the account, and writes go on while there is none.
            with contextlib.suppress(BusError, TimeoutError):
                async with asyncio.timeout(_TRUSTED_FOR):
                    return await self._wider_fill(config["num_replicas"], with_the_server=is_due)
        return Fill(used, math.inf)

    def _is_due(self, used: int) -> bool:
        """Return whether to read the server's limit again. An operator may raise it, with a restart or without."""
        pause = _SECONDS_BETWEEN_LOOKS_WHEN_HALF_FULL if self._is_half_full else _SECONDS_BETWEEN_WIDER_LOOKS
        return (
            time.monotonic() >= self._looked_at + pause
            or used >= self._used_then + _BYTES_BETWEEN_WIDER_LOOKS
            or self._connection.epoch != self._epoch_then
        )

    async def _wider_fill(self, replicas: int, *, with_the_server: bool) -> Fill:
        account = await read_account(self._connection, replicas)
        if with_the_server:
            self._of_the_server = await self._read_the_servers_limit(account)
        limit = min(account.max_bytes or math.inf, self._of_the_server)
        self._has_a_wider_limit, self._is_half_full = math.isfinite(limit), account.stored > self._of_the_server / 2
        return Fill(account.stored, limit)

    async def _read_the_servers_limit(self, account: Account) -> float:
        monitors = self._connection.settings.monitors
        nodes = await read_nodes(self._connection, monitors) if monitors else []
        if left := [node.report["config"]["max_storage"] - node.report["storage"] for node in nodes if node.report]:
            return float(account.stored + min(left))
        return await probe_the_servers_limit(self._connection, account)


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
