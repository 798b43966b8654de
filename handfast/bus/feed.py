"""Reads several kinds of fact as one sequence in the log's order, with none left out.

Consumers bring the facts quickly, but each in an order of its own, and a delivery can go to another replica or be
lost. So a delivery counts only if it directly follows one that did, and the log is asked for whatever lies between.
"""

from __future__ import annotations

import asyncio
import functools
import heapq
import time
from collections import deque
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from handfast.bus.consumer import Consumer
from handfast.bus.heartbeat import Heartbeat
from handfast.bus.log import Log
from handfast.bus.pull import LARGEST_PULL, Arrival, Delivery, Puller, Slots
from handfast.bus.stalls import Stalls
from handfast.core.entries import Fact
from handfast.core.facts import Address

_MOST_UNREAD = 256
_MOST_UNREAD_BYTES = 16 * 1024 * 1024


class Delivered(NamedTuple):
    """A delivery that has no lease. Whoever takes it from the feed answers it, or passes it to a pull loop soon."""

    arrival: Arrival
    deliveries: int
    is_old: bool
    at: float
    """When it arrived, by the monotonic clock."""


class _Source:
    def __init__(self, pattern: Address, through: int) -> None:
        self.pattern, self.through = pattern, through
        self.delivered: deque[tuple[int | None, Fact]] = deque()
        """Each first delivery, after the sequence of the one that it directly follows."""
        self.previous: int | None = None
        self.slots = Slots(LARGEST_PULL)
        self.unread = self.unread_bytes = 0

    def count(self, fact: Fact, change: int) -> None:
        """Pull no more while much is unread."""
        self.unread += change
        self.unread_bytes += change * len(fact.data or b"")
        is_full = self.unread >= _MOST_UNREAD or self.unread_bytes >= _MOST_UNREAD_BYTES
        self.slots.limit = 0 if is_full else LARGEST_PULL
        if not is_full:
            self.slots.freed.set()


class _RawPuller(Puller):
    """Passes each delivery on as it is, and says whether it directly follows the last."""

    take: Callable[[Delivered, bool], None]

    def deliver(self, arrival: Arrival, deliveries: int, is_old: bool) -> None:
        self.take(Delivered(arrival, deliveries, is_old, time.monotonic()), self._in_a_row > 0)


async def _never(_: Delivery) -> None:
    raise AssertionError


class Feed:
    def __init__(self, log: Log, through: int) -> None:
        self.through = through
        """Every fact up to this sequence has been given out by `read`."""
        self.deliveries: dict[int, Delivered] = {}
        """The deliveries that nobody has taken from here, by sequence."""
        self.late: deque[Fact] = deque()
        """The deliveries of facts that had been given out already."""
        self.has_news = asyncio.Event()
        self._log, self._target = log, through
        self._sources: list[_Source] = []
        self._pullers: list[Puller] = []
        self._known: list[tuple[int, _Source, Fact]] = []

    def follow(self, pattern: Address, after: int) -> None:
        """Add the facts after a sequence that no consumer brings. Call `expect` when there may be a new one."""
        self._sources.append(_Source(pattern, max(after, self.through)))

    async def pull(
        self,
        consumer: Consumer,
        after: int,
        start: Callable[[], Awaitable[int | None]],
        heartbeat: Heartbeat,
        stalls: Stalls,
    ) -> None:
        """Add a consumer's facts, also those that have been acknowledged. `start` is as for `Consumer.ensure`."""
        self.follow(consumer.patterns[0], after)
        source = self._sources[-1]
        self._pullers.append(puller := _RawPuller(consumer, start, source.slots, heartbeat, stalls, _never))
        puller.take = functools.partial(self._take, source)
        await puller.start()

    async def stop(self) -> None:
        await asyncio.gather(*(puller.stop() for puller in self._pullers))

    def expect(self, seq: int) -> None:
        """Have `read` go at least as far as a sequence that is stored."""
        if seq > self._target:
            self._target = seq
            self.has_news.set()

    def _take(self, source: _Source, delivered: Delivered, is_in_a_row: bool) -> None:
        arrival, seq, is_first = delivered.arrival, delivered.arrival.seq, delivered.deliveries == 1
        if not is_in_a_row:
            source.previous = None
        self.deliveries[seq] = delivered
        if seq <= self.through:
            self.late.append(arrival.fact())
        elif is_first:
            source.delivered.append((source.previous, fact := arrival.fact()))
            source.count(fact, 1)
        if is_first:
            source.previous = seq
        self._target = max(self._target, seq)
        self.has_news.set()

    @property
    def is_behind(self) -> bool:
        return self.through < self._target

    async def read(self) -> tuple[list[Fact], int]:
        """Return the next facts, and the sequence that they go up to. Call `advance` as each is dealt with."""
        target = self._target
        for source in self._sources:
            self._take_deliveries(source)
        # A source whose facts still wait for those of another has no need to ask for more.
        horizon = min(source.through for source in self._sources)
        has_facts = {source for seq, source, _ in self._known if seq > horizon}
        lagging = (source for source in self._sources if source.through < target and source not in has_facts)
        await asyncio.gather(*(self._ask(source, target) for source in lagging))
        horizon = min(source.through for source in self._sources)
        return [fact for seq, _, fact in sorted(self._known) if seq <= horizon], horizon

    def advance(self, seq: int) -> None:
        self.through = max(self.through, seq)
        while self._known and self._known[0][0] <= seq:
            _, source, fact = heapq.heappop(self._known)
            source.count(fact, -1)

    def _take_deliveries(self, source: _Source) -> None:
        while source.delivered:
            previous, fact = source.delivered[0]
            if fact.seq > source.through and (previous is None or previous > source.through):
                return
            source.delivered.popleft()
            if fact.seq > source.through:
                source.through = fact.seq
                heapq.heappush(self._known, (fact.seq, source, fact))
            else:
                source.count(fact, -1)
                if fact.seq <= self.through and fact.seq in self.deliveries:
                    self.late.append(fact)

    async def _ask(self, source: _Source, target: int) -> None:
        if fact := await self._log.next(source.pattern, source.through):
            source.through = fact.seq
            source.count(fact, 1)
            heapq.heappush(self._known, (fact.seq, source, fact))
        else:
            source.through = target
        self._take_deliveries(source)
