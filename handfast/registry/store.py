"""The registry as a process sees it: a catalog that is kept up to date, and changes made by compare-and-set."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

import pydantic_core

from handfast.bus.client import Bus
from handfast.bus.shared_read import SharedRead
from handfast.contracts.contract import Contract, EventSpec
from handfast.contracts.exceptions import BusError, ContractRefused
from handfast.core.catalog import Catalog
from handfast.core.records import FORMAT, RECORD, Deployed, Published, Record, Retirement
from handfast.core.snapshot import Party, parties_in
from handfast.registry.gate import review
from handfast.registry.gate.findings import Report
from handfast.registry.gate.proposal import Proposal

logger = logging.getLogger("handfast")


Change = Callable[[dict[str, Any]], Awaitable[Record | None]]
"""Is given a record's stamp, and decides from the catalog what to store, if anything."""


class Registry:
    def __init__(self, bus: Bus) -> None:
        self.catalog = Catalog()
        """May lag a moment. Call `refresh` before concluding from it that something is absent."""
        self.revision = 0
        self.unreadable: list[int] = []
        """The messages in the registry's stream that are not records."""
        self.changed = asyncio.Event()
        """Set while the catalog is known to lag."""
        self.changed.set()
        self._bus = bus
        self._reading = SharedRead()

    def watch(self, on_change: Callable[[], None] = lambda: None) -> None:
        def hear() -> None:
            self.changed.set()
            on_change()

        self._bus.connection.on_reconnect.append(hear)
        self._bus.ledger.watch(hear)

    async def current(self) -> Catalog:
        """The catalog, read again only if there has been notice of a change."""
        return await self.refresh() if self.changed.is_set() or self._reading.is_under_way else self.catalog

    async def refresh(self) -> Catalog:
        """The catalog, with every record that was stored before this call. Callers at the same time share a read."""
        await self._reading.run(self._read_new_records)
        return self.catalog

    async def _read_new_records(self) -> None:
        self.changed.clear()
        for revision, key, data in await self._bus.ledger.since(self.revision):
            if record := _decode(revision, key, data):
                self.catalog.apply(record)
            else:
                self.unreadable.append(revision)
            self.revision = revision

    async def whole(self) -> Catalog:
        """For `check` and `export`, which must not vouch for a mesh of which they have seen only a part."""
        catalog = await self.refresh()
        if self.unreadable:
            raise BusError(
                f"messages {self.unreadable[:5]} of the registry cannot be read, so a check could miss a reader. "
                "If a newer release wrote them, upgrade handfast."
            )
        return catalog

    async def deploy(
        self,
        contracts: Sequence[Contract],
        *,
        backfill: bool = False,
        gate: Callable[[], Awaitable[None]] | None = None,
        reads_format_2: Collection[str] = (),
    ) -> None:
        """Make contracts current, except where a newer one of the same agent has a live replica.

        `gate` may refuse. It is asked again if the registry changes meanwhile, so two deploys cannot both pass it.
        """
        await self._change(self.deployment(contracts, backfill=backfill, gate=gate, reads_format_2=reads_format_2))

    def deployment(
        self,
        contracts: Sequence[Contract],
        *,
        backfill: bool = False,
        gate: Callable[[], Awaitable[None]] | None = None,
        reads_format_2: Collection[str] = (),
    ) -> Change:
        async def change(stamp: dict[str, Any]) -> Record | None:
            current = self.catalog.current()
            changed = [one for one in contracts if one.name not in current or current[one.name].digest != one.digest]
            new = [one for one in changed if one.name not in current or not await self.superseded(one)]
            for contract in new:
                if (owner := current.get(contract.name, contract).owner) != contract.owner:
                    raise ContractRefused(
                        f"the name {contract.name!r} belongs to an agent of {owner}. Choose another with name=, "
                        f"or hand it over to {contract.owner} with `handfast retire {contract.name}`."
                    )
            if changed and gate:
                await gate()
            if not new:
                return None
            service = tuple(contract.name for contract in contracts) if gate else ()
            taking = tuple(contract.name for contract in new if contract.name in reads_format_2)
            return Deployed(contracts=tuple(new), service=service, backfill=backfill, reads_format_2=taking, **stamp)

        return change

    async def allow_format_2(self, names: Collection[str]) -> None:
        """Record that every replica of these agents reads facts of format 2. Their contracts stay as they are."""

        async def change(stamp: dict[str, Any]) -> Record | None:
            found = (self.catalog.contract(name) for name in names if not self.catalog.reads_format_2(name))
            if not (contracts := tuple(filter(None, found))):
                return None
            return Deployed(contracts=contracts, reads_format_2=tuple(one.name for one in contracts), **stamp)

        await self._change(change)

    async def promote(self, contract: Contract, gate: Callable[[], Awaitable[None]]) -> None:
        """Make one of a flow's registered versions the current one."""

        async def change(stamp: dict[str, Any]) -> Record | None:
            if self.catalog.contract(contract.name) == contract:
                return None
            await gate()
            taking = (contract.name,) if self.catalog.reads_format_2(contract.name) else ()
            return Deployed(contracts=(contract,), reads_format_2=taking, **stamp)

        await self._change(change)

    async def running(self) -> list[Party]:
        """The models of live replicas whose contract is not their agent's current one."""
        agents, current = self.catalog.agents, self.catalog.current()
        replicas = {(one.agent, one.contract) for one in await self._bus.presence.alive() if one.agent in agents}
        contracts = (agents[name].history.get(digest) for name, digest in sorted(replicas))
        return parties_in(
            one for one in contracts if one and (one.name not in current or one.digest != current[one.name].digest)
        )

    async def replaced_yet_running(self, contracts: Sequence[Contract]) -> list[Party]:
        """The models of the current contracts that these would replace, where a replica still runs one."""
        alive = {(one.agent, one.contract) for one in await self._bus.presence.alive()}
        olds = [(self.catalog.contract(one.name), one) for one in contracts]
        return parties_in(
            old for old, new in olds if old and old.digest != new.digest and (old.name, old.digest) in alive
        )

    async def superseded(self, contract: Contract) -> bool:
        """Whether a live replica runs a contract that was first registered after this one."""
        history = list(self.catalog.agent(contract.name).history)
        newer = history[history.index(contract.digest) + 1 :] if contract.digest in history else []
        return bool(newer) and any(live.contract in newer for live in await self._bus.presence.alive(contract.name))

    async def retire(self, name: str) -> None:
        """Retire an agent or a publisher."""

        async def change(stamp: dict[str, Any]) -> Record | None:
            publishes = any(publisher == name for publisher, _ in self.catalog.publishers)
            return Retirement(agent=name, **stamp) if publishes or not self.catalog.agent(name).retired else None

        await self._change(change)

    async def release(self, name: str) -> bool:
        """Record that a retired agent owes nothing more. Returns False if it has been deployed again meanwhile."""

        async def change(stamp: dict[str, Any]) -> Record | None:
            known = self.catalog.agent(name)
            return Retirement(agent=name, released=True, **stamp) if known.retired and not known.is_released else None

        await self._change(change)
        return self.catalog.agent(name).is_released

    async def add_publisher(self, name: str, event: EventSpec, accepted: Mapping[str, str]) -> None:
        """A publisher has no check of its own in which to accept a finding, so only a proven one refuses it."""

        async def change(stamp: dict[str, Any]) -> Record | None:
            if (known := self.catalog.publishers.get((name, event.name))) and known.spec.digest == event.digest:
                return None
            publisher = Party(name=name, owner=None, spec=event)
            proposal = Proposal(
                self.catalog.snapshot(), publishers=[publisher], lingering=await self.running(), at_once=True
            )
            findings = [finding for finding in review(proposal).accepting(accepted).findings if finding.blocks]
            if proven := [finding for finding in findings if finding.verdict != "unproven"]:
                raise ContractRefused(f"publishing this {event.type} would break the mesh.\n{Report(findings=proven)}")
            for finding in findings:
                logger.warning("%s", finding.message)
            return Published(publisher=name, event=event, **stamp)

        await self._change(change)

    async def decided(self, change: Change) -> tuple[Record | None, int]:
        """A change's record, and the revision that it must be stored on top of."""
        await self.refresh()
        revision = self.revision
        _, at = await self._bus.log.stream.bounds()
        return await change({"at": at, "time": datetime.now(UTC)}), revision

    async def _change(self, change: Change) -> None:
        """Decide again until the decision is stored on top of the very state that it was made from."""
        while True:
            record, revision = await self.decided(change)
            if record is None:
                return
            if await self._bus.ledger.append(record.key, record.model_dump_json().encode(), revision):
                await self.refresh()
                return


def _decode(revision: int, key: str, data: bytes) -> Record | None:
    try:
        stored = pydantic_core.from_json(data)
        is_ours = isinstance(stored, dict) and {"format", "at", "kind"} <= stored.keys()
        if is_ours and isinstance(stored["format"], int) and stored["format"] > FORMAT:
            raise BusError(
                f"the registry holds a record in format {stored['format']}, and this release reads format {FORMAT}. "
                "Upgrade handfast."
            )
        if (record := RECORD.validate_python(stored)).key != key:  # Permissions are by key.
            raise ValueError
        return record
    except (ValueError, IndexError):
        logger.warning("message %d in the registry's stream is not a record, and is ignored", revision)
        return None
