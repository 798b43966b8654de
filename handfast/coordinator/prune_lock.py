"""The prune lock keeps `prune` and `erase` from removing a run while somebody adds to it.

A remover has the lock cover some runs, and then looks for additions to them. A writer adds its fact and then checks the
lock. So at least one of them sees the other, and no addition is confirmed and then pruned.
"""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator

from handfast.bus.client import Bus
from handfast.bus.lock import BETWEEN_LOOKS, LONGEST_WAIT, Lock
from handfast.contracts.exceptions import NotFound, Refusal
from handfast.core.entries import Fact

_NAME = "prune"


class PruneLock:
    def __init__(self, bus: Bus) -> None:
        self._lock = Lock(bus.presence, _NAME)

    async def __aenter__(self) -> PruneLock:
        if not await self._lock.acquire():
            raise Refusal("another prune, erase or backup is under way, so this did nothing. Try again after it.")
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._lock.release()

    async def cover(self, runs: range = range(0)) -> None:
        """Let nothing be added to the runs that began at these sequences, and let go of any others."""
        await self._lock.renew(runs)
        self.check()

    async def confirm(self) -> None:
        """Check that the lock has been held all along, and renew it for some seconds more."""
        await self._lock.renew()
        self.check()

    def check(self) -> None:
        """Do as `confirm` does, without asking the server."""
        if not self._lock.is_held:
            raise Refusal("the command was held up for so long that it lost its lock. Run it again.")


@contextlib.asynccontextmanager
async def adding_to(bus: Bus, root: Fact) -> AsyncIterator[None]:
    """Guard a write to the run that begins with `root`. Raise if the run is being removed or has been removed."""

    async def wait_for_the_lock(seconds: float) -> None:
        give_up_at = time.monotonic() + seconds
        while root.seq in (await bus.presence.lock(_NAME))[0]:
            if time.monotonic() > give_up_at:
                raise Refusal("the run is being pruned or erased, so nothing was added to it. Try again after that.")
            await asyncio.sleep(BETWEEN_LOOKS)
        # The lock lets go of a run only once that is gone, or is to stay.
        if not await bus.log.at(root.address.run, root.seq):
            raise NotFound("the run has been pruned or erased. Start a new one.")

    await wait_for_the_lock(LONGEST_WAIT)
    yield
    await wait_for_the_lock(float("inf"))
