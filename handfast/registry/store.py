"""The registry as a process sees it: a catalog that is kept up to date, and changes made by compare-and-set."""

from __future__ import annotations

import asyncio
import functools
import logging
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any, NamedTuple

import pydantic_core

from handfast.bus.client import Bus
from handfast.bus.shared_read import SharedRead
from handfast.contracts.contract import Contract
from handfast.contracts.exceptions import BusError, ContractRefused, NotFound
from handfast.core.catalog import Catalog, Registered
from handfast.core.records import FORMAT, RECORD, Deployed, Published, Record, Retirement
from handfast.core.snapshot import Snapshot
from handfast.core.uses import Use
from handfast.registry.gate.findings import Report, refusal
from handfast.registry.gate.names import name_clashes
from handfast.registry.gate.proposal import Proposal
from handfast.registry.uses import Uses
from handfast.settings import UNNAMED

logger = logging.getLogger("handfast")


Change = Callable[[dict[str, Any]], Awaitable[Record | None]]
"""Is given a record's stamp, and decides from the catalog what to store, if anything."""


class Deployment(NamedTuple):
    """These contracts start together, in one service."""

    contracts: Sequence[Contract]
    log_names: Mapping[str, str]
    """This has the log name under which the service is ready to run each of them."""
    gate: Callable[[], Awaitable[None]] | None = None
    """The gate may refuse. It is asked again if the registry changes meanwhile, so two deploys cannot both pass it."""
    backfill: bool = False
    reads_format_2: Collection[str] = ()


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
        self.uses = Uses(bus, self.catalog)
        self._bus = bus
        self._reading = SharedRead()
        self._has_grown = asyncio.Event()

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

    def next_change(self) -> Awaitable[object]:
        """Wait until the catalog has a record that it lacks now. This reads nothing itself."""
        return self._has_grown.wait()

    async def _read_new_records(self) -> None:
        self.changed.clear()
        for revision, key, data in await self._bus.ledger.since(self.revision):
            if record := _decode(revision, key, data):
                self.catalog.apply(record)
                self._has_grown.set()
                self._has_grown = asyncio.Event()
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

    async def snapshot(self) -> Snapshot:
        """Return the catalog's snapshot, with the uses that count."""
        uses = tuple(sighting.use for sighting in await self.uses.counting())
        return self.catalog.snapshot().but(uses=uses)

    async def deploy(self, deployment: Deployment) -> None:
        """Make contracts current, except where a newer one of the same agent has a live replica."""
        await self._change(functools.partial(self.record_of, deployment))

    async def record_of(self, deployment: Deployment, stamp: dict[str, Any]) -> Record | None:
        catalog, contracts, log_names = self.catalog, deployment.contracts, deployment.log_names
        changed = [one for one in contracts if not catalog.is_current(one)]
        if changed and (clashes := list(name_clashes(self.proposal(contracts)))):
            raise refusal(Report(findings=clashes))
        for contract in (one for one in changed if catalog.log_name_for(one) != log_names[one.name]):
            raise ContractRefused(
                f"{contract.name} is a name of {catalog.name_of(catalog.log_name_for(contract))}, which was registered "
                "under another. If that agent has only just started, start this service again."
            )
        new = [one for one in changed if not await self.superseded(one)]
        if changed and deployment.gate:
            await deployment.gate()
        if not new:
            return None
        return Deployed.of(
            new,
            log_names,
            service=tuple(log_names[one.name] for one in contracts) if deployment.gate else (),
            backfill=deployment.backfill,
            reads_format_2=tuple(
                log_names[one.name] for one in new if log_names[one.name] in deployment.reads_format_2
            ),
            **stamp,
        )

    def proposal(self, contracts: Sequence[Contract], base: Snapshot | None = None, **more: Any) -> Proposal:
        """Return the proposal to start these contracts together on this mesh."""
        known = ((one, self.catalog.continued_by(one)) for one in contracts)
        returning = frozenset(one.name for one, agent in known if agent and agent.is_a_return_of(one))
        return Proposal(base or self.catalog.snapshot(), contracts, returning=returning, at_once=True, **more)

    async def allow_format_2(self, log_names: Collection[str]) -> None:
        """Record that every replica of these agents reads facts of format 2. Their contracts stay as they are."""

        async def change(stamp: dict[str, Any]) -> Record | None:
            agents = [self.catalog.agents[name] for name in log_names]
            lacking = {one.contract.name: one for one in agents if not (one.retired or one.reads_format_2)}
            names = {name: one.log_name for name, one in lacking.items()}
            contracts = [one.contract for one in lacking.values()]
            return Deployed.of(contracts, names, reads_format_2=tuple(names.values()), **stamp) if names else None

        await self._change(change)

    async def promote(self, flow: Registered, contract: Contract, gate: Callable[[], Awaitable[None]]) -> None:
        """Make one of a flow's registered versions the current one."""

        async def change(stamp: dict[str, Any]) -> Record | None:
            if self.catalog.is_current(contract):
                return None
            if self.catalog.continued_by(contract) not in (flow, None):
                raise ContractRefused(f"that version is named {contract.name}, which is now another agent's name.")
            await gate()
            taking = (flow.log_name,) if flow.reads_format_2 else ()
            return Deployed.of([contract], {contract.name: flow.log_name}, reads_format_2=taking, **stamp)

        await self._change(change)

    async def alive_contracts(self, agent: Registered) -> set[str]:
        """Return the digests of the contracts that an agent's live replicas run."""
        return {replica.contract for replica in await self._bus.presence.alive(agent.log_name)}

    async def running(self, replaced_by: Sequence[Contract] = ()) -> list[Contract]:
        """Return the contracts that live replicas run and that are not current, or would not be after a deploy.

        Each has the name that its agent has now.
        """
        agents, found = self.catalog.agents, []
        wanted = {self.catalog.log_name_for(one): one.digest for one in replaced_by}
        for name, digest in sorted({(one.agent, one.contract) for one in await self._bus.presence.alive()}):
            if (agent := agents.get(name)) and (contract := agent.history.get(digest)):
                is_current = not agent.retired and digest == agent.contract.digest
                # Any replica of a flow runs any version, so only the version that new runs take is running.
                if digest != wanted.get(name, digest if is_current else "") and (is_current or not contract.flow):
                    found.append(contract.but(name=agent.contract.name))
        return found

    async def superseded(self, contract: Contract) -> bool:
        """Whether a live replica runs a contract that was first registered after this one."""
        if (agent := self.catalog.continued_by(contract)) is None or agent.retired:
            return False
        history = list(agent.history)
        newer = history[history.index(contract.digest) + 1 :] if contract.digest in history else []
        return bool(newer) and not (await self.alive_contracts(agent)).isdisjoint(newer)

    async def retire(self, name: str) -> Registered | None:
        """Retire an agent, a client, or one use, and return the agent. Raises NotFound if the name is none of those."""
        catalog, stored = await self.refresh(), [sighting.use for sighting in await self.uses.stored()]
        agent = catalog.find(name)
        if agent and agent.contract.name != name:
            return None
        uses = [use for use in stored if use.id == name or (use.program and use.user == name)]
        publishes = any(publisher == name for publisher, _ in catalog.publishers)
        if not (agent or uses or publishes):
            if "@" in name:
                raise NotFound(f"there is no use {name!r:.100}. `handfast readers` lists them.")
            catalog.agent(name)
        await asyncio.gather(*map(self.uses.remove, uses))

        async def change(stamp: dict[str, Any]) -> Record | None:
            is_news = uses or publishes or (agent and not agent.retired)
            return Retirement(agent=agent.log_name if agent else name, **stamp) if is_news else None

        await self._change(change)
        return agent

    async def release(self, agent: Registered) -> bool:
        """Record that a retired agent owes nothing more. Returns False if it has been deployed again meanwhile."""

        async def change(stamp: dict[str, Any]) -> Record | None:
            is_due = agent.retired and not agent.is_released
            return Retirement(agent=agent.log_name, released=True, **stamp) if is_due else None

        await self._change(change)
        if agent.is_released:
            for one in await self.uses.stored(agent.log_name):
                if not one.use.program:
                    await self.uses.remove(one.use)
        return agent.is_released

    async def add_publisher(self, use: Use, gate: Callable[[], Awaitable[None]]) -> None:
        """Register a client's model of an event type, unless it is registered.

        A client with a name has one model of each type. Any number of programs may have the default name, so there
        each model is a use of its own, which no other replaces.
        """
        name, event = use.user, use.sends
        assert event

        async def change(stamp: dict[str, Any]) -> Record | None:
            known = self.catalog.publishers.get((name, event.name))
            is_latest = known is not None and known.spec.digest == event.digest
            if not (await self.uses.counts(use) if name == UNNAMED else is_latest):
                await gate()
            # If the row cannot be written, the record alone stands for the model, as it does for a named client.
            program = use.program if name == UNNAMED and await self.uses.store(use) else ""
            is_recorded = is_latest or (program and (name, "writes", event.digest) in self.catalog.history)
            if known and is_recorded and (known.spec.version, bool(known.program)) == (event.version, bool(program)):
                return None
            return Published(publisher=name, event=event, program=program, **stamp)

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
