"""Slots bound how many attempts run at once, and keep a step that may have caused a crash away from the others."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import time
from collections.abc import AsyncIterator, Sequence
from typing import Protocol

from handfast.bus.pull import stepping_aside
from handfast.threads import Unfinished


class Limit(Protocol):
    def locked(self) -> bool: ...

    async def acquire(self) -> object: ...

    def release(self) -> None: ...


class Isolation:
    """A crash ends every attempt in the process, so it does not show which step was to blame. This finds out.

    Every attempt holds `shared`. After two crashes a step also holds `suspects`, so such steps run one at a time. For
    its last try it holds `exclusive` instead, and runs alone. So a step fails only for a crash that no other can have
    caused.
    """

    def __init__(self) -> None:
        self.door = asyncio.Lock()
        self.running = 0
        self.is_idle = asyncio.Event()
        self.suspects = asyncio.Lock()
        self.shared, self.exclusive = _Shared(self), _Exclusive(self)


class _Shared:
    def __init__(self, isolation: Isolation) -> None:
        self._isolation = isolation

    def locked(self) -> bool:
        return self._isolation.door.locked()

    async def acquire(self) -> None:
        if self.locked():
            async with self._isolation.door:
                pass
        self._isolation.running += 1

    def release(self) -> None:
        self._isolation.running -= 1
        if not self._isolation.running:
            self._isolation.is_idle.set()


class _Exclusive:
    def __init__(self, isolation: Isolation) -> None:
        self._isolation = isolation

    def locked(self) -> bool:
        return self._isolation.door.locked() or self._isolation.running > 0

    async def acquire(self) -> None:
        isolation = self._isolation
        await isolation.door.acquire()
        try:
            while isolation.running:
                isolation.is_idle.clear()
                await isolation.is_idle.wait()
        except BaseException:
            isolation.door.release()
            raise

    def release(self) -> None:
        self._isolation.door.release()


class Slot:
    """An attempt's place among those that may run at once. It gives the place up while it waits for other steps."""

    is_over = False
    is_away = False
    bytes_in_hand = 0
    _waits = 0
    _waits_off_the_clock = 0
    _stopped_at: float | None = None
    _time_stopped = 0.0
    _aside: contextlib.AbstractContextManager[None] | None = None

    def __init__(self, task: asyncio.Task[None] | None, limits: Sequence[Limit]) -> None:
        self._task, self._limits = task, limits
        self._held: list[Limit] = []
        self._returns: set[asyncio.Task[None]] = set()
        self.unfinished: Unfinished = set()

    @functools.cached_property
    def fetching(self) -> asyncio.Lock:
        return asyncio.Lock()

    @functools.cached_property
    def _changing(self) -> asyncio.Lock:
        return asyncio.Lock()

    def clock(self) -> float:
        """Return seconds on a clock that stands still while the attempt waits for other steps, or for its slot."""
        return (self._stopped_at or time.monotonic()) - self._time_stopped

    def _set_the_clock(self) -> None:
        stands_still = self.is_away and (self._waits_off_the_clock or not self._waits)
        if stands_still and self._stopped_at is None:
            self._stopped_at = time.monotonic()
        elif not stands_still and self._stopped_at is not None:
            self._time_stopped, self._stopped_at = self._time_stopped + time.monotonic() - self._stopped_at, None

    def close(self) -> None:
        self.is_over = True
        for returning in self._returns:
            returning.cancel()
        self._release()
        self._step_back()

    @contextlib.asynccontextmanager
    async def away(self, *, stops_the_clock: bool = True) -> AsyncIterator[None]:
        """The step that is awaited may need this very slot. Of several waits at once, the last takes it back."""
        self._waits += 1
        self._waits_off_the_clock += stops_the_clock
        try:
            async with self._changing:
                if not self.is_away and not self.is_over:
                    self.is_away = True
                    self._release()
                    self._aside = stepping_aside(self._task)
                    self._aside.__enter__()
            self._set_the_clock()
            yield
        finally:
            self._waits -= 1
            self._waits_off_the_clock -= stops_the_clock
            self._set_the_clock()
            if not (self._task and self._task.cancelling()):
                await self._return()

    async def _return(self) -> None:
        if not self._changing.locked() and not any(limit.locked() for limit in self._limits):
            return await self._come_back()
        # If the handler gave up while it waited here, it would go on with no slot and no clock. So a task does it.
        self._returns.add(returning := asyncio.create_task(self._come_back()))
        returning.add_done_callback(self._returns.discard)
        return await asyncio.shield(returning)

    async def _come_back(self) -> None:
        async with self._changing:
            if self.is_away and not self._waits and not self.is_over:
                self._step_back()
                await self.take()
                self.is_away = False
                self._set_the_clock()

    def _step_back(self) -> None:
        if aside := self._aside:
            self._aside = None
            aside.__exit__(None, None, None)

    async def take(self) -> None:
        for limit in self._limits[len(self._held) :]:
            await limit.acquire()
            self._held.append(limit)
        if self.is_over:
            self._release()

    def hand_over(self, limit: Limit) -> bool:
        """Leave it to the caller to release a limit. Returns False if the slot does not hold it."""
        if is_held := limit in self._held:
            self._held.remove(limit)
        return is_held

    def _release(self) -> None:
        while self._held:
            self._held.pop().release()
