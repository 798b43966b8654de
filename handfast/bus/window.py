"""This module bounds the writes that one connection has sent and the server has not yet answered.

A stream queues what it has not stored yet, and drops a message with status 429 when that queue is full. So a burst of
writes waits here, in order, and the window narrows whenever the server says that it is too busy.
"""

from __future__ import annotations

import asyncio
from collections import deque

from handfast.contracts.exceptions import BusUnavailable

_MOST_WRITES = 256
_MOST_BYTES = 8 * 1024 * 1024


class Window:
    """A writer calls `try_enter`, or else awaits `enter`, before it sends. It calls `leave` when it has its answer."""

    def __init__(self) -> None:
        self.round = 0
        """This goes up each time that the window narrows."""
        self._limit: float = _MOST_WRITES
        self._writes = self._bytes = 0
        self._waiting: deque[tuple[asyncio.Future[None], int]] = deque()
        self._queued = 0
        """This also counts the writers that have been let in and have yet to run, so that nobody overtakes them."""

    def try_enter(self, size: int) -> bool:
        return not self._queued and self._take(size)

    async def enter(self, size: int) -> None:
        """Wait for room. Raises BusUnavailable if the server stops answering meanwhile."""
        turn: asyncio.Future[None] = asyncio.Future()
        self._waiting.append((turn, size))
        self._queued += 1
        self._admit()
        try:
            await turn
        except asyncio.CancelledError:
            if not turn.cancelled() and not turn.exception():
                self.leave(size)
            raise
        finally:
            self._queued -= 1

    def leave(self, size: int) -> None:
        self._writes -= 1
        self._bytes -= size
        if self._waiting:
            self._admit()

    def widen(self) -> None:
        """Note that a write was stored. A whole window of those makes room for one more."""
        if self._limit < _MOST_WRITES:
            self._limit += 1 / self._limit

    def narrow(self, sent_in_round: int) -> None:
        """Note that a write was dropped. Of those that were sent together, only the first halves the window."""
        if sent_in_round == self.round:
            self._limit = max(min(self._limit, self._writes) / 2, 1)
            self.round += 1

    def turn_away(self, reason: str) -> None:
        """Fail those who wait, so that each of them counts a silent server against its own time limit."""
        while self._waiting:
            if not (turn := self._waiting.popleft()[0]).done():
                turn.set_exception(BusUnavailable(reason))

    def _take(self, size: int) -> bool:
        if self._writes and (self._writes + 1 > self._limit or self._bytes + size > _MOST_BYTES):
            return False
        self._writes += 1
        self._bytes += size
        return True

    def _admit(self) -> None:
        while self._waiting:
            turn, size = self._waiting[0]
            if not turn.done():
                if not self._take(size):
                    return
                turn.set_result(None)
            self._waiting.popleft()
