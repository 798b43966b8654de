"""The prune lock keeps `prune` and `erase` from removing a run while somebody adds to it.

A remover has the lock cover some runs, and then looks for additions to them. A writer adds its fact and then checks the
lock. So at least one of them sees the other, and no addition is confirmed and then pruned.

The server keeps the lock in memory and lets it expire. So it needs no room in a full store, and does not outlast its
holder.
"""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator

from handfast.bus.client import Bus
from handfast.contracts.exceptions import BusError, NotFound, Refusal
from handfast.core.entries import Fact

_RENEWED_AFTER, _SURELY_HELD_FOR = 2.0, 9.0
_BETWEEN_LOOKS = 0.1
_LONGEST_WAIT = 12.0
"""This is longer than a dead holder's lock lasts."""
_NO_RUNS = range(1, 1)


class PruneLock:
    def __init__(self, bus: Bus) -> None:
        self._presence, self._runs, self._revision = bus.presence, _NO_RUNS, 0
        self._writing, self._held_until = asyncio.Lock(), 0.0

    async def __aenter__(self) -> PruneLock:
        give_up_at = time.monotonic() + _LONGEST_WAIT
        while True:
            standing, self._revision = await self._presence.prune_lock()
            if not standing.stop and await self._write():
                self._renewing = asyncio.create_task(self._renew())
                return self
            if time.monotonic() > give_up_at:
                raise Refusal("another prune, erase or backup is under way, so this did nothing. Try again after it.")
            await asyncio.sleep(_BETWEEN_LOOKS)

    async def __aexit__(self, *_: object) -> None:
        async with self._writing:
            self._renewing.cancel()
        self._runs = range(0)
        with contextlib.suppress(BusError):
            await self._write()

    async def cover(self, runs: range = _NO_RUNS) -> None:
        """Let nothing be added to the runs that began at these sequences, and let go of any others."""
        self._runs = runs or _NO_RUNS
        await self.confirm()

    async def confirm(self) -> None:
        """Check that the lock has been held all along, and renew it for some seconds more."""
        await self._write()
        self.check()

    def check(self) -> None:
        """Do as `confirm` does, without asking the server."""
        if time.monotonic() > self._held_until:
            raise Refusal("the command was held up for so long that it lost its lock. Run it again.")

    async def _renew(self) -> None:
        with contextlib.suppress(BusError):
            while await self._write():
                await asyncio.sleep(_RENEWED_AFTER)

    async def _write(self) -> bool:
        async with self._writing:
            asked_at = time.monotonic()
            revision = await self._presence.set_prune_lock(self._runs, self._revision)
            self._held_until = asked_at + _SURELY_HELD_FOR if revision else 0
            self._revision = revision or self._revision
            return revision is not None


@contextlib.asynccontextmanager
async def adding_to(bus: Bus, root: Fact) -> AsyncIterator[None]:
    """Guard a write to the run that begins with `root`. Raise if the run is being removed or has been removed."""

    async def wait_for_the_lock(seconds: float) -> None:
        give_up_at = time.monotonic() + seconds
        while root.seq in (await bus.presence.prune_lock())[0]:
            if time.monotonic() > give_up_at:
                raise Refusal("the run is being pruned or erased, so nothing was added to it. Try again after that.")
            await asyncio.sleep(_BETWEEN_LOOKS)
        # The lock lets go of a run only once that is gone, or is to stay.
        if not await bus.log.at(root.address.run, root.seq):
            raise NotFound("the run has been pruned or erased. Start a new one.")

    await wait_for_the_lock(_LONGEST_WAIT)
    yield
    await wait_for_the_lock(float("inf"))
