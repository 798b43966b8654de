"""Keeps `prune` and whoever adds to an ended run out of each other's way.

`prune` raises the fence and then looks for additions. A writer adds its fact and then looks at the fence. So at least
one of them sees the other, and no addition is confirmed and then removed.
"""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from handfast.bus.facts import Fact
from handfast.bus.table import Table
from handfast.contracts.exceptions import NotFound, Refusal

_KEY = "pruned"


@asynccontextmanager
async def raised(table: Table, first: int, cut: int) -> AsyncIterator[None]:
    """Shuts the runs that began before `cut`, for good unless the block fails. The log now begins at `first`."""
    if not (row := await table.replace(await table.get(_KEY), b"%d" % max(first, cut))):
        raise Refusal("another prune is under way, so nothing was removed.")
    try:
        yield
    except Refusal:
        await table.replace(row, b"%d" % first)
        raise


@asynccontextmanager
async def adding_to(table: Table, root: Fact) -> AsyncIterator[None]:
    async def check() -> None:
        if (fence := (await table.get(_KEY)).value).isdigit() and root.seq < int(fence):
            raise NotFound("the run has been pruned, or is being pruned. Start a new one.")

    await check()
    yield
    await check()
