"""Refuses new runs while the store still has room for the open ones to finish.

A run is expected to grow as the completed runs of its type did, which the index of runs knows.
"""

from __future__ import annotations

import asyncio
import contextlib
import math
from collections.abc import AsyncIterator, Callable, Iterable

from handfast.bus.client import Bus
from handfast.bus.gauge import Gauge, Limit
from handfast.bus.lock import Lock
from handfast.bus.refusals import TO_MAKE_ROOM, NotPermitted
from handfast.contracts.blobs import attached_size
from handfast.contracts.exceptions import StoreFull
from handfast.core.summary import IN_THE_OBJECT_STORE, PLACES, Place, stored_size
from handfast.engine.index import RunIndex

SHARE_FOR_RUNS = 0.8
"""The stored runs, and what the open ones have yet to add, may take this share of a limit."""
_LARGE_SHARE = 1 / 64
"""A few runs above this share of a limit would overfill it, if several processes each admitted one at once."""
_IN_THE_LOG: tuple[Place, ...] = ("log",)
_FACTS_READ_FOR_A_NEW_TYPE = 2000
_NEGLIGIBLE = 64
"""A run that is expected to add no more bytes than this to the object store is admitted even if that is full."""


class Room:
    def __init__(self, bus: Bus, index: RunIndex) -> None:
        self._bus, self._index, self._blob_limit = bus, index, bus.log.limit_of_objects
        self._needed_for_blobs, self._our_turn = 0.0, asyncio.Lock()
        self._log, self._blobs = Gauge(self._free_in_the_log), Gauge(self._free_for_blobs)
        self._limits = {self._log: math.inf, self._blobs: math.inf}
        self._types_looked_for, self._looking_for_a_type = set[str](), asyncio.Lock()
        self._sends_objects = False
        """This process has published a first event that takes room in the object store."""

    @contextlib.asynccontextmanager
    async def for_a_run(self, run: str, event_type: str, data: bytes, texts: Iterable[str]) -> AsyncIterator[None]:
        """Hold room while a run's first event is stored. `texts` are the values of its attributes that can be long.

        Raises StoreFull, unless the run has begun already.
        """
        sizes = self._sizes_of(data, texts)
        own = {self._log: sizes["log"], self._blobs: sizes["objects"] + sizes["attachments"]}

        def expected(gauge: Gauge) -> float:
            head, places = self._index.head, _IN_THE_LOG if gauge is self._log else IN_THE_OBJECT_STORE
            return sum(head.expected_size(place, event_type, max(sizes[place], 1)) for place in places)

        if own[self._blobs] and not self._sends_objects:
            self._sends_objects = True
            await self._blobs.look_again()
        for gauge in own:
            await gauge.refresh()
        is_new = not self._index.head.knows(event_type) and event_type not in self._types_looked_for
        if is_new and math.isfinite(self._limits[self._blobs]):
            await self._look_for_a_completed_run(event_type)
        gauges = [gauge for gauge in own if own[gauge] or expected(gauge) > _NEGLIGIBLE]
        is_large = any(expected(gauge) > self._limits[gauge] * _LARGE_SHARE for gauge in gauges)
        held: dict[Gauge, float] = {}
        async with self._in_turn(gauges) if is_large else contextlib.nullcontext():
            try:
                for gauge in gauges:
                    if (need := await self._take(gauge, expected, own[gauge])) is not None:
                        held[gauge] = need
                    elif not await self._bus.log.count(run):
                        raise StoreFull(self._why_not(gauge, expected(gauge)))
                yield
            finally:
                for gauge, need in held.items():
                    gauge.release(need)

    def _sizes_of(self, data: bytes, texts: Iterable[str]) -> dict[Place, int]:
        """Return what a first event itself takes in each place."""
        sizes: dict[Place, int] = {"log": stored_size(0), "objects": 0, "attachments": attached_size(data)}
        sizes["objects" if len(data) > self._bus.blobs.largest_body else "log"] += len(data)
        for text in texts:
            sizes["log" if self._bus.log.fits_in_a_header(text) else "objects"] += len(text)
        return sizes

    async def _look_for_a_completed_run(self, event_type: str) -> None:
        """The services may have stopped before they had put the first run of a type in the index."""
        async with self._looking_for_a_type:
            if event_type in self._types_looked_for:
                return
            if 0 < (await self._unseen_facts())[0] <= _FACTS_READ_FOR_A_NEW_TYPE:
                await self._index.catch_up(longest_tail=0)
                await self._blobs.look_again()
            self._types_looked_for.add(event_type)

    async def _take(self, gauge: Gauge, expected: Callable[[Gauge], float], first_event: float) -> float | None:
        """Set aside what a run is expected to need and return that amount, or return None if there is no room."""
        if await gauge.take(need := expected(gauge)):
            return need
        # The refusal has read the index, which may since know a smaller size for runs of this type.
        if expected(gauge) < need and await gauge.take(need := expected(gauge)):
            return need
        if self._may_try_alone(gauge, need) and await gauge.take(need, must_fit=first_event):
            return need
        return None

    @contextlib.asynccontextmanager
    async def _in_turn(self, gauges: Iterable[Gauge]) -> AsyncIterator[None]:
        """Wait until no other large run is being stored, and read the room that the last one has left.

        A process goes ahead without the lock if its holder is slow, or if its NATS user may not take it.
        """
        async with self._our_turn, contextlib.AsyncExitStack() as cleanup:
            await self._bus.presence.stream.ensure()  # A restart of the server removes it.
            with contextlib.suppress(NotPermitted):
                if await (lock := Lock(self._bus.presence, "room")).acquire():
                    cleanup.push_async_callback(lock.release)
            for gauge in gauges:
                await gauge.look_again()
            yield

    def _may_try_alone(self, gauge: Gauge, need: float) -> bool:
        """Return whether not even an empty object store would admit a run, and no other run needs room there."""
        is_alone = gauge.is_idle and self._needed_for_blobs < self._bus.blobs.largest_body
        return gauge is self._blobs and need > self._limits[gauge] * SHARE_FOR_RUNS and is_alone

    def _why_not(self, gauge: Gauge, need: float) -> str:
        if gauge is self._blobs:
            what = f"the run is expected to need {need:,.0f} bytes in the object store, which is too full for that"
        else:
            what = "the NATS store is full, and takes no new run"
        why = "The room that is left is for the open runs to finish, and nothing stored is lost."
        return f"{what}. {why} {TO_MAKE_ROOM}"

    async def _free_in_the_log(self) -> float:
        index = self._index
        fill = await self._bus.log.limit.fill()
        free, self._limits[self._log] = fill.free_below(SHARE_FOR_RUNS), fill.limit
        if math.isinf(free) or free <= 0:
            return free
        places = self._sharing_with(_IN_THE_LOG)
        needed = await index.room_needed(places, exactly=False)
        unseen, mean_size = await self._unseen_facts()
        if self._is_ample(free, needed := needed + unseen * mean_size * index.head.highest_growth):
            return free - needed
        return await self._free_beside(await index.room_needed(places, exactly=True), self._bus.log.limit)

    async def _free_for_blobs(self) -> float:
        fill = await self._blob_limit.fill()
        free, self._limits[self._blobs] = fill.free_below(SHARE_FOR_RUNS), fill.limit
        if math.isinf(free):
            return free
        index, places = self._index, self._sharing_with(IN_THE_OBJECT_STORE)
        if not self._sends_objects:  # Nothing but the index shows how large the objects of unseen first events are.
            needed = await index.room_needed(places, exactly=False)
            if not (most := index.head.most_in_objects):
                return free - needed
            if self._is_ample(free, needed := needed + (await self._unseen_facts())[0] * most):
                return free - needed
        self._needed_for_blobs = await index.room_needed(places, exactly=True)
        return await self._free_beside(self._needed_for_blobs, self._blob_limit)

    async def _unseen_facts(self) -> tuple[int, float]:
        """Return how many facts the index has yet to see, and a fact's mean size.

        An estimate takes each for the first event of an open run.
        """
        state = (await self._bus.log.stream.info())["state"]
        facts, size, last = (int(state[name]) for name in ("messages", "bytes", "last_seq"))
        return min(last - self._index.head.through, facts), size / max(facts, 1)

    def _is_ample(self, free: float, estimated_need: float) -> bool:
        """Return whether an estimate is enough. For a large run, it never is."""
        return estimated_need < free / 2 and not self._our_turn.locked()

    @staticmethod
    async def _free_beside(needed: float, limit: Limit) -> float:
        """The fill is read after the need, or what the steps store in between would count as neither."""
        return (await limit.fill()).free_below(SHARE_FOR_RUNS) - needed

    def _sharing_with(self, places: tuple[Place, ...]) -> tuple[Place, ...]:
        """Return the places that count against the same limit as these."""
        return PLACES if self._bus.log.limit.is_shared and self._blob_limit.is_shared else places
