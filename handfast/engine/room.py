"""Refuses new runs while the store still has room for the open ones to finish.

A run is expected to grow as the completed runs of its type did, which the index of runs knows.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import AsyncIterator

from handfast.bus.client import Bus
from handfast.bus.gauge import Gauge, Limit
from handfast.bus.refusals import TO_MAKE_ROOM
from handfast.contracts.exceptions import StoreFull
from handfast.core.summary import Place, stored_size
from handfast.engine.index import RunIndex

SHARE_FOR_RUNS = 0.8
"""The stored runs, and what the open ones have yet to add, may take this share of a limit."""


class Room:
    def __init__(self, bus: Bus, index: RunIndex) -> None:
        self._bus, self._index, self._blob_limit = bus, index, Limit(bus.blobs.stream)
        self._needed_for_blobs = 0.0
        self._log, self._blobs = Gauge(self._free_in_the_log), Gauge(self._free_for_blobs)

    @contextlib.asynccontextmanager
    async def for_a_run(self, run: str, event_type: str, size: int, attached: int) -> AsyncIterator[None]:
        """Hold room while a run's first event is stored. Raises StoreFull, unless the run has begun already."""
        large, head = size * (size > self._bus.blobs.largest_body), self._index.head
        own = {self._log: stored_size(size - large), self._blobs: large + attached}
        expected = {
            self._log: head.expected_size("log", event_type, own[self._log]),
            self._blobs: (large and max(head.expected_size("objects", event_type, large), large)) + attached,
        }
        held: dict[Gauge, float] = {}
        try:
            for gauge, need in expected.items():
                if not need or await gauge.take(need):
                    held[gauge] = need
                elif self._is_alone(gauge) and await gauge.take(own[gauge]):  # Or it could never be admitted.
                    held[gauge] = own[gauge]
                    gauge.distrust()
                elif not await self._bus.log.count(run):
                    raise StoreFull(self._why_not(gauge, own[gauge]))
            yield
        finally:
            for gauge, need in held.items():
                gauge.release(need)

    def _is_alone(self, gauge: Gauge) -> bool:
        """Return whether a run is the only one that would need room within the object store's limit."""
        return gauge is self._blobs and gauge.is_idle and self._needed_for_blobs < self._bus.blobs.largest_body

    def _why_not(self, gauge: Gauge, need: float) -> str:
        if gauge is self._blobs:
            what = f"the event's {need:,.0f} bytes of large data do not fit in the object store, which is too full"
        else:
            what = "the NATS store is full, and takes no new run"
        why = "The room that is left is for the open runs to finish, and nothing stored is lost."
        return f"{what}. {why} {TO_MAKE_ROOM}"

    async def _free_in_the_log(self) -> float:
        log, index = self._bus.log.stream, self._index
        free = (await self._bus.log.limit.fill()).free_below(SHARE_FOR_RUNS)
        if math.isinf(free) or free <= 0:
            return free
        places = self._sharing_with("log")
        needed = await index.room_needed(places, exactly=False)
        # Each fact that the index has yet to see is taken for the first event of an open run.
        state = (await log.info())["state"]
        facts, size, last = (int(state[name]) for name in ("messages", "bytes", "last_seq"))
        needed += min(last - index.head.through, facts) * size / max(facts, 1) * index.head.highest_growth
        if needed < free / 2:
            return free - needed
        return free - await index.room_needed(places, exactly=True)

    async def _free_for_blobs(self) -> float:
        if math.isinf(free := (await self._blob_limit.fill()).free_below(SHARE_FOR_RUNS)):
            return free
        self._needed_for_blobs = await self._index.room_needed(self._sharing_with("objects"), exactly=True)
        return free - self._needed_for_blobs

    def _sharing_with(self, place: Place) -> list[Place]:
        """Return the places that count against the same limit as this one."""
        return ["log", "objects"] if self._bus.log.limit.is_shared and self._blob_limit.is_shared else [place]
