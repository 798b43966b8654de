"""An attempt's place among the ones that may run at once. It gives that up while it waits for others."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Sequence

from handfast.bus.pull import stepping_aside


class Seat:
    def __init__(self, locks: Sequence[asyncio.Lock | asyncio.Semaphore]) -> None:
        self._locks = locks
        self._held: list[asyncio.Lock | asyncio.Semaphore] = []
        self._task = asyncio.current_task()
        self._waits = 0
        self._left_at: float | None = None
        self._time_away = 0.0
        self._changing = asyncio.Lock()
        self._pull_slot = contextlib.ExitStack()
        self._over = False
        self._returns: set[asyncio.Task[None]] = set()

    @property
    def is_away(self) -> bool:
        return self._left_at is not None

    def clock(self) -> float:
        return (self._left_at or time.monotonic()) - self._time_away

    async def __aenter__(self) -> None:
        try:
            await self._sit()
        except BaseException:
            self._stand()
            raise

    async def __aexit__(self, *_: object) -> None:
        self._over = True
        for returning in self._returns:
            returning.cancel()
        self._stand()
        self._pull_slot.close()

    @contextlib.asynccontextmanager
    async def away(self) -> AsyncIterator[None]:
        """Whoever is waited for may need this very slot. Of several waits at once, the last takes it back."""
        self._waits += 1
        try:
            async with self._changing:
                if not self.is_away and not self._over:
                    self._left_at = time.monotonic()
                    self._stand()
                    self._pull_slot.enter_context(stepping_aside(self._task))
            yield
        finally:
            self._waits -= 1
            if not (self._task and self._task.cancelling()):
                # The seat's own task, or a handler that gave up just now would go on with no slot and no clock.
                self._returns.add(returning := asyncio.create_task(self._come_back()))
                returning.add_done_callback(self._returns.discard)
                await asyncio.shield(returning)

    async def _come_back(self) -> None:
        async with self._changing:
            if self._left_at is not None and not self._waits and not self._over:
                self._pull_slot.close()
                await self._sit()
                self._time_away, self._left_at = self._time_away + time.monotonic() - self._left_at, None

    async def _sit(self) -> None:
        for lock in self._locks[len(self._held) :]:
            await lock.acquire()
            self._held.append(lock)
        if self._over:
            self._stand()

    def _stand(self) -> None:
        while self._held:
            self._held.pop().release()
