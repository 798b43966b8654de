"""Bounds the bytes of large events that a replica's attempts have in hand. The slots bound the smaller events."""

from __future__ import annotations

import asyncio
import logging
from collections import Counter, defaultdict

from handfast.bus.pull import holding_back
from handfast.core.step import Step
from handfast.engine.slots import Slot

logger = logging.getLogger("handfast")

_LONGEST_SILENT_WAIT = 60


class BytesInHand:
    """Attempts wait their turn for room, and one that is alone always has it.

    Two rules prevent deadlock. An attempt that already holds bytes never waits for more. And each depth of calls has
    the limit to itself, so a step never waits for the bytes of the caller that is waiting for it.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._held = Counter[int]()
        self._queues: defaultdict[int, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._freed = asyncio.Event()

    async def make_room(self, step: Step, slot: Slot, size: int) -> None:
        """Count data that an attempt is about to fetch, until `give_back`."""
        depth = _depth(step)
        async with slot.fetching:
            if slot.bytes_in_hand or slot.is_over or (not self._queues[depth].locked() and self._fits(depth, size)):
                return self._take(depth, slot, size)
            async with slot.away():
                with holding_back():
                    async with self._queues[depth]:
                        await self._wait_for_room(step, size)
                        return self._take(depth, slot, size)

    async def _wait_for_room(self, step: Step, size: int) -> None:
        warning = asyncio.get_running_loop().call_later(
            _LONGEST_SILENT_WAIT,
            logger.warning,
            "%s waits in run %.200r for other steps to let go of large events. Raise HANDFAST_MAX_BYTES_IN_HAND.",
            step.agent,
            step.cause.short_run_id,
        )
        try:
            while not self._fits(_depth(step), size):
                self._freed.clear()
                await self._freed.wait()
        finally:
            warning.cancel()

    def _fits(self, depth: int, size: int) -> bool:
        return not self._held[depth] or self._held[depth] + size <= self._limit

    def _take(self, depth: int, slot: Slot, size: int) -> None:
        if not slot.is_over:
            self._held[depth] += size
            slot.bytes_in_hand += size

    def give_back(self, step: Step, slot: Slot) -> None:
        self._held[_depth(step)] -= slot.bytes_in_hand
        self._freed.set()


def _depth(step: Step) -> int:
    return 0 if step.cause.is_event else step.cause.hops + 1
