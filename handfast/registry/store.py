"""The registry as a process sees it: a catalog that is kept up to date, and changes made by compare-and-set."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Awaitable, Callable

import pydantic_core

from handfast.bus.client import Bus
from handfast.contracts.contract import Contract, EventSpec
from handfast.contracts.exceptions import BusError, ContractRefused
from handfast.registry.catalog import Catalog
from handfast.registry.fallbacks import fallback_problems
from handfast.registry.records import FORMAT, RECORD, Deployed, Published, Record, Retirement

logger = logging.getLogger("handfast")


class Registry:
    def __init__(self, bus: Bus) -> None:
        self.catalog = Catalog()
        """May lag a moment. Call `refresh` before concluding from it that something is absent."""
        self.revision = 0
        self.changed = asyncio.Event()
        """Set while the catalog is known to lag."""
        self.changed.set()
        self._bus = bus
        self._reading = asyncio.Lock()
        self._reads_begun = self._last_whole_read = 0

    async def watch(self) -> None:
        self._bus.connection.on_reconnect.append(self.changed.set)
        await self._bus.ledger.watch(self.changed.set)

    async def current(self) -> Catalog:
        """The catalog, read again only if there has been notice of a change."""
        return await self.refresh() if self.changed.is_set() or self._reading.locked() else self.catalog

    async def refresh(self) -> Catalog:
        """The catalog, with every record that was stored before this call. Callers at the same time share a read."""
        begun_before = self._reads_begun
        async with self._reading:
            if self._last_whole_read <= begun_before:
                self._reads_begun += 1
                self.changed.clear()
                for revision, data in await self._bus.ledger.since(self.revision):
                    if record := _decode(revision, data):
                        self.catalog.apply(record)
                    self.revision = revision
                self._last_whole_read = self._reads_begun
        return self.catalog

    async def deploy(self, contract: Contract, *, backfill: bool = False) -> None:
        """Make a contract current, unless a newer one of the same agent has a live replica."""

        async def change(at: int) -> Record | None:
            known = self.catalog.agents.get(contract.name)
            if known and not known.retired:
                if known.contract.digest == contract.digest or await self.superseded(contract):
                    return None
                if known.contract.owner != contract.owner:
                    raise ContractRefused(
                        f"the name {contract.name!r} belongs to an agent of {known.contract.owner}. Choose another "
                        f"with name=, or hand it over to {contract.owner} with `handfast retire {contract.name}`."
                    )
            if problems := list(fallback_problems(contract, self.catalog.current())):
                raise ContractRefused(" ".join(problems))
            return Deployed(at=at, contract=contract, backfill=backfill)

        await self._change(change)

    async def superseded(self, contract: Contract) -> bool:
        """Whether a live replica runs a contract that was first registered after this one."""
        history = list(self.catalog.agent(contract.name).history)
        newer = history[history.index(contract.digest) + 1 :] if contract.digest in history else []
        return bool(newer) and any(live.contract in newer for live in await self._bus.presence.alive(contract.name))

    async def retire(self, agent: str) -> None:
        async def change(at: int) -> Record | None:
            return None if self.catalog.agent(agent).retired else Retirement(at=at, agent=agent)

        await self._change(change)

    async def add_publisher(self, event: EventSpec) -> None:
        async def change(at: int) -> Record | None:
            return None if event.digest in self.catalog.publishers else Published(at=at, event=event)

        await self._change(change)

    async def _change(self, decide: Callable[[int], Awaitable[Record | None]]) -> None:
        """Decide again until the decision is stored on top of the very state that it was made from."""
        while True:
            await self.refresh()
            revision = self.revision
            _, at = await self._bus.log.stream.bounds()
            record = await decide(at)
            if record is None:
                return
            if await self._bus.ledger.append(record.key, record.model_dump_json().encode(), revision):
                await self.refresh()
                return


def _decode(revision: int, data: bytes) -> Record | None:
    try:
        stored = pydantic_core.from_json(data)
        if isinstance(stored, dict) and isinstance(stored.get("format"), int) and stored["format"] > FORMAT:
            raise BusError(
                f"the registry holds a record in format {stored['format']}, and this release reads format {FORMAT}. "
                "Upgrade handfast."
            )
        return RECORD.validate_python(stored)
    except ValueError:
        logger.warning("message %d in the registry's stream is not a record, and is ignored", revision)
        return None
