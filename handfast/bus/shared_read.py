"""Lets callers that need the same fresh read share one."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable


class SharedRead:
    def __init__(self) -> None:
        self._lock = asyncio.Lock()
        self._begun = self._last_whole = 0

    @property
    def is_under_way(self) -> bool:
        return self._lock.locked()

    async def run(
        self, read: Callable[[], Awaitable[None]], prepare: Callable[[], Awaitable[None]] | None = None
    ) -> None:
        """Return once a read that began after this call has ended. Callers that come during `prepare` share it too."""
        begun_before = self._begun
        async with self._lock:
            if self._last_whole <= begun_before:
                if prepare:
                    await prepare()
                self._begun += 1
                await read()
                self._last_whole = self._begun
