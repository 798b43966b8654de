"""The prune lock keeps `prune` from removing an ended run while somebody adds to it.

`prune` takes the lock and then looks for additions. A writer adds its fact and then checks the lock. So at least one of
them sees the other, and no addition is confirmed and then removed.

The server keeps the lock in memory and lets it expire. So it needs no room in a full store, and does not outlast its
prune.
"""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator

from handfast.bus.client import Bus
from handfast.contracts.exceptions import BusError, NotFound, Refusal
from handfast.core.entries import Fact

_RENEWED_AFTER = 2.0
_BETWEEN_LOOKS = 0.1
GRACE = 1.0
"""`prune` waits this many seconds for writers that checked the lock just before it was taken.

A write that lands later than that may be left behind when its run is removed.
"""


class PruneLock:
    """While this lock is held, nothing can be added to the runs that began before `cut`."""

    def __init__(self, bus: Bus, cut: int) -> None:
        self._presence, self._cut, self._revision = bus.presence, cut, 0
        self._writing = asyncio.Lock()

    async def __aenter__(self) -> PruneLock:
        standing, self._revision = await self._presence.prune_lock()
        if standing or not await self._write(self._cut):
            raise Refusal("another prune is under way, so nothing was removed.")
        self._renewing = asyncio.create_task(self._renew())
        return self

    async def __aexit__(self, *_: object) -> None:
        async with self._writing:
            self._renewing.cancel()
        with contextlib.suppress(BusError):
            await self._write(0)

    async def confirm(self) -> None:
        """Check that the lock has been held all along, and renew it for some seconds more."""
        if not await self._write(self._cut):
            raise Refusal("the prune was interrupted, and has removed only whole runs. Prune again.")

    async def _renew(self) -> None:
        with contextlib.suppress(BusError):
            while await self._write(self._cut):
                await asyncio.sleep(_RENEWED_AFTER)

    async def _write(self, cut: int) -> bool:
        async with self._writing:
            revision = await self._presence.set_prune_lock(cut, self._revision)
            self._revision = revision or self._revision
            return revision is not None


@contextlib.asynccontextmanager
async def adding_to(bus: Bus, root: Fact) -> AsyncIterator[None]:
    """Guard a write to the run that begins with `root`. Raise if the run is being pruned or has been pruned."""

    async def is_locked() -> bool:
        return root.seq < (await bus.presence.prune_lock())[0]

    async def refuse_if_gone() -> None:
        """Call this after `is_locked`, since the lock is released only once its runs are gone."""
        if not await bus.log.at(root.address.run, root.seq):
            raise NotFound("the run has been pruned. Start a new one.")

    if await is_locked():
        raise Refusal("the run is being pruned, so nothing was added to it. Try again when the prune has ended.")
    await refuse_if_gone()
    yield
    while await is_locked():  # If the prune has seen the addition, it removes nothing.
        await asyncio.sleep(_BETWEEN_LOOKS)
    await refuse_if_gone()
