"""A lock that one process of a mesh holds at a time.

The server keeps it in memory and lets it expire. So it needs no room in a full store, and does not outlast its holder.
"""

from __future__ import annotations

import asyncio
import contextlib
import time

from handfast.bus.presence import Presence
from handfast.contracts.exceptions import BusError

_RENEWED_AFTER, _SURELY_HELD_FOR = 2.0, 9.0
BETWEEN_LOOKS = 0.1
LONGEST_WAIT = 12.0
"""This is longer than a dead holder's lock lasts."""
_NO_RUNS = range(1, 1)


class Lock:
    def __init__(self, presence: Presence, name: str) -> None:
        self._presence, self._name, self._runs, self._revision = presence, name, _NO_RUNS, 0
        self._writing, self._held_until = asyncio.Lock(), 0.0

    async def acquire(self) -> bool:
        """Take the lock and keep renewing it. Return False if another process holds it for too long."""
        self._runs, give_up_at = _NO_RUNS, time.monotonic() + LONGEST_WAIT
        while True:
            standing, self._revision = await self._presence.lock(self._name)
            if not standing.stop and await self._write():
                self._renewing = asyncio.create_task(self._keep_renewing())
                return True
            if time.monotonic() > give_up_at:
                return False
            await asyncio.sleep(BETWEEN_LOOKS)

    async def release(self) -> None:
        async with self._writing:
            self._renewing.cancel()
        self._runs = range(0)
        with contextlib.suppress(BusError):
            await self._write()

    async def renew(self, runs: range | None = None) -> None:
        """Hold the lock for some seconds more. It shows other processes `runs`, which are sequences of the log."""
        if runs is not None:
            self._runs = runs or _NO_RUNS
        await self._write()

    @property
    def is_held(self) -> bool:
        """This is true if the lock has been held all along. The server is not asked."""
        return time.monotonic() <= self._held_until

    async def _keep_renewing(self) -> None:
        with contextlib.suppress(BusError):
            while await self._write():
                await asyncio.sleep(_RENEWED_AFTER)

    async def _write(self) -> bool:
        async with self._writing:
            asked_at = time.monotonic()
            revision = await self._presence.set_lock(self._name, self._runs, self._revision)
            self._held_until = asked_at + _SURELY_HELD_FOR if revision else 0
            self._revision = revision or self._revision
            return revision is not None
