"""Keeps writers within the room that a store has left, while seldom asking the server.

A process spends only a part of the room that it last saw before it looks again. So it asks often only near the limit,
and several processes together still do not go far past it.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import math
import time
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from handfast.bus.account import Account, probe_the_servers_limit, read_account
from handfast.bus.durability import read_nodes
from handfast.bus.refusals import store_full
from handfast.bus.stream import Stream
from handfast.contracts.exceptions import BusError

_TRUSTED_FOR = 1.0
_SECONDS_BETWEEN_WIDER_LOOKS, _SECONDS_BETWEEN_LOOKS_WHEN_HALF_FULL = 60.0, 10.0
_BYTES_BETWEEN_WIDER_LOOKS = 64 * 2**20
_PART = 1 / 8
_SHARE_FOR_STEPS = 0.95


class Fill(NamedTuple):
    used: int
    limit: float

    def free_below(self, share: float) -> float:
        return self.limit * share - self.used


class Limit:
    """Reads how full a stream is, by its own size and by the limit of the account or of the server.

    `others` are the other streams that hold the data of runs.
    """

    def __init__(self, stream: Stream, *others: Stream) -> None:
        self._stream, self._others, self._connection, self._looking = stream, others, stream.connection, asyncio.Lock()
        self.is_shared = True
        """The stream had no size when it was last read, so it shares its room with the others that have none."""
        self._looked_at, self._used_then, self._epoch_then = -math.inf, 0, 0
        """These say when the server's limit was last read, how many bytes the stream had, and over which link."""
        self._of_the_server = math.inf
        """This is how much the account could hold before the server, or its fullest node, was full."""
        self._has_a_wider_limit = self._is_half_full = False

    async def fill(self) -> Fill:
        info = await self._stream.info()
        config, used = info["config"], info["state"]["bytes"]
        self.is_shared = config["max_bytes"] <= 0
        wider = await self._fill_of_all(used, config["num_replicas"])
        if self.is_shared:
            return wider
        # A stream with no size can take what a server has set aside. The log and the large events halve what is left.
        return Fill(used, min(config["max_bytes"], used + wider.free_below(1) / 2))

    async def _fill_of_all(self, used: int, replicas: int) -> Fill:
        async with self._looking:  # Nobody may take the limit for infinite while the first look is under way.
            if is_due := self._is_due(used):
                self._looked_at, self._used_then, self._epoch_then = time.monotonic(), used, self._connection.epoch
            if is_due or self._has_a_wider_limit:
                with contextlib.suppress(BusError, TimeoutError):
                    return await self._read_the_account(used, replicas, with_the_server=is_due)
        return Fill(used, math.inf)

    def _is_due(self, used: int) -> bool:
        """Return whether to read the server's limit again. An operator may raise it, with a restart or without."""
        pause = _SECONDS_BETWEEN_LOOKS_WHEN_HALF_FULL if self._is_half_full else _SECONDS_BETWEEN_WIDER_LOOKS
        return (
            time.monotonic() >= self._looked_at + pause
            or used >= self._used_then + _BYTES_BETWEEN_WIDER_LOOKS
            or self._connection.epoch != self._epoch_then
        )

    async def _read_the_account(self, used: int, replicas: int, *, with_the_server: bool) -> Fill:
        # Only a cluster's own leader answers for the account, and writes go on while there is none.
        async with asyncio.timeout(_TRUSTED_FOR if self._connection.is_clustered or replicas > 1 else None):
            account = await read_account(self._connection, replicas)
            if self._connection.is_clustered:  # Nodes tell each other what an account has stored a second or two late.
                of_runs = used + sum([(await other.info())["state"]["bytes"] for other in self._others])
                account = account._replace(stored=max(account.stored, of_runs))
        if with_the_server:
            self._of_the_server = await self._read_the_servers_limit(account)
        limit = min(account.max_bytes or math.inf, self._of_the_server)
        self._has_a_wider_limit, self._is_half_full = math.isfinite(limit), account.stored > self._of_the_server / 2
        return Fill(account.stored, limit)

    async def _read_the_servers_limit(self, account: Account) -> float:
        monitors = self._connection.settings.monitors
        nodes = await read_nodes(self._connection, monitors, _TRUSTED_FOR) if monitors else []
        if reports := [node.report for node in nodes if node.report]:
            return float(min(one["config"]["max_storage"] - max(one["storage"] - account.stored, 0) for one in reports))
        return await probe_the_servers_limit(self._connection, account)


class Gauge:
    """`measure` returns how many bytes are free. Call `release` when a write that was given room has ended."""

    def __init__(self, measure: Callable[[], Awaitable[float]]) -> None:
        self._measure = measure
        self._free = self._allowance = self._trusted_until = 0.0
        self._taken = self._released = 0
        self._measuring: asyncio.Task[None] | None = None

    def take_at_once(self, size: float) -> bool:
        if (overdue := time.monotonic() - self._trusted_until) > 0:
            if math.isfinite(self._free) or overdue > _TRUSTED_FOR:
                return False
            self._start_to_look()  # While there is no limit, a busy process need not wait for the answer.
        return size <= self._allowance and self._take(size)

    async def take(self, size: float, *, must_fit: float = math.inf) -> bool:
        """Set room aside for a write, and return False if there is not enough.

        If only a part `must_fit`, the whole is still set aside, so nobody else gets room meanwhile.
        """
        if self.take_at_once(size):
            return True
        self._trusted_until = -math.inf
        await asyncio.shield(self._start_to_look())
        return min(size, must_fit) <= self._free and self._take(size)

    async def refresh(self) -> None:
        """Look, unless the last look can still be trusted."""
        if not self.take_at_once(0):
            await asyncio.shield(self._start_to_look())

    async def look_again(self) -> None:
        """Wait for a look that begins after this call."""
        if self._measuring:
            await asyncio.wait([self._measuring])
        await asyncio.shield(self._start_to_look())

    def _start_to_look(self) -> asyncio.Task[None]:
        if self._measuring is None or self._measuring.done():
            self._measuring = asyncio.create_task(self._look())
            self._measuring.add_done_callback(lambda task: task.cancelled() or task.exception())
        return self._measuring

    def _take(self, size: float) -> bool:
        self._free -= size
        self._allowance -= size
        self._taken += math.ceil(size)
        return True

    @property
    def is_idle(self) -> bool:
        return self._taken == self._released

    def release(self, size: float) -> None:
        self._released += math.ceil(size)

    async def _look(self) -> None:
        released = self._released  # The server may count no write that had not ended by now.
        self._free = await self._measure() - (self._taken - released)
        self._allowance, self._trusted_until = self._free * _PART, time.monotonic() + _TRUSTED_FOR


class RoomForSteps:
    """Has steps wait when they would fill the end of the log's limit, which is for what lets runs end."""

    def __init__(self, log: Stream, blobs: Stream) -> None:
        self.limit, self._connection, self._gauge = Limit(log, blobs), log.connection, Gauge(self._free)
        self.release = self._gauge.release

    async def take(self, size: int) -> None:
        """Set room aside, until `release` is called. A service waits for it, and a client gets StoreFull."""
        if size and not self._gauge.take_at_once(size) and not await self._gauge.take(size):
            await self._connection.retry(functools.partial(self._take_or_raise, size))

    async def _take_or_raise(self, size: int) -> None:
        if not await self._gauge.take(size):
            raise store_full("the room that is left is for deciding, cancelling and erasing")

    async def _free(self) -> float:
        return (await self.limit.fill()).free_below(_SHARE_FOR_STEPS)
