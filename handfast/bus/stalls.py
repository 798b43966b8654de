"""This module measures how long the event loop stands still, as when a handler blocks it or holds the GIL."""

from __future__ import annotations

import asyncio
import logging
import time

logger = logging.getLogger("handfast")

_BETWEEN_TICKS = 0.1
_SHORTEST_STALL = 0.1


class Stalls:
    def __init__(self, lease: float) -> None:
        self._lease, self._ended = lease, 0.0
        self._ran_at = self._long_one_ended_at = 0.0
        self._timer: asyncio.TimerHandle | None = None

    def start(self) -> None:
        self._ran_at = time.monotonic()
        self._timer = asyncio.get_running_loop().call_later(_BETWEEN_TICKS, self._tick)

    def stop(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = None

    @property
    def current(self) -> float:
        """Return how long the loop has stood still by now. Any thread may ask."""
        return max(time.monotonic() - self._ran_at - _BETWEEN_TICKS, 0) if self._timer else 0

    @property
    def total(self) -> float:
        """Return the length of all stalls so far, in seconds."""
        return self._ended + (stall if (stall := self.current) > _SHORTEST_STALL else 0)

    def any_since(self, moment: float) -> bool:
        """Return whether the loop has stood still for half a lease, as in a frozen process, since that moment."""
        return self._long_one_ended_at > moment or self.current > self._lease / 2

    def _tick(self) -> None:
        stall, self._ended = self.current, self.total
        self.start()
        if stall > self._lease / 2:
            self._long_one_ended_at = time.monotonic()
        if stall > self._lease:
            logger.warning(
                "the event loop stood still for %.1f s, and every step in this process with it. If an async handler is "
                "blocking the event loop, make it a plain def. Run work that holds the GIL in a process of its own.",
                stall,
            )
