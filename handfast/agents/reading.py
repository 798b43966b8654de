"""Turns stored facts into the models that a reader declares, or says why it cannot."""

from __future__ import annotations

import asyncio
import contextlib
from weakref import WeakValueDictionary

from handfast.agents.conversions import Conversions
from handfast.agents.journal import Turn
from handfast.agents.once import LOST
from handfast.bus.facts import LATER, NOTE, OUT, ROOT, Address, Fact, digest, draft, matching
from handfast.bus.log import Log
from handfast.contracts.errors import InvalidInput, NoConverter
from handfast.contracts.escalated import ESCALATED
from handfast.contracts.events import E, EventType, decode, type_of
from handfast.contracts.exceptions import InvalidEvent
from handfast.registry.catalog import Catalog
from handfast.registry.store import Registry


class Reader:
    def __init__(self, log: Log, registry: Registry, conversions: Conversions | None = None) -> None:
        """With `conversions`, those are used instead of the registry's."""
        self.log, self._registry = log, registry
        self._fixed, self._conversions = conversions, conversions
        self.once_locks: WeakValueDictionary[Address, asyncio.Lock] = WeakValueDictionary()

    async def event(self, fact: Fact, model: type[E]) -> E:
        """Raises InvalidInput or NoConverter."""
        wanted, author = type_of(model), fact.address.agent
        origin = f"{wanted.name} from {'a publisher' if author in (ROOT, LATER) else author}"
        if fact.address.label != wanted.name:
            raise InvalidInput(f"this step is for {fact.address.label}, and the agent now takes {wanted.name}")
        if defect := fact.defect or await self._not_in_contract(author, wanted.name):
            raise InvalidInput(f"{origin} cannot be read: {defect}")
        try:
            data = await self.log.data(fact)
        except InvalidEvent as error:
            raise InvalidInput(f"{origin} cannot be read: {error}") from None
        return await self.convert(data, EventType(wanted.name, fact.number("dataversion")), model, origin)

    async def convert(self, data: bytes, sent: EventType, model: type[E], origin: str) -> E:
        if sent == type_of(model):
            try:
                return decode(model, data)
            except InvalidEvent as error:
                raise InvalidInput(f"{origin} is {error}") from None
        conversions = self._for(await self._registry.current())
        if any(party.spec.version == sent.version for party in conversions.lineages[sent.name].history):
            with contextlib.suppress(NoConverter, InvalidInput):
                return conversions.read(data, sent.version, model, origin)
        # The writer may have registered a moment ago.
        return self._for(await self._registry.refresh()).read(data, sent.version, model, origin)

    def _for(self, catalog: Catalog) -> Conversions:
        if self._conversions is None or not (self._fixed or self._conversions.lineages is catalog.lineages):
            self._conversions = Conversions(catalog.lineages)
        return self._conversions

    async def _not_in_contract(self, author: str, event_type: str) -> str | None:
        if author in (ROOT, LATER) or event_type == ESCALATED or event_type in self._registry.catalog.writes(author):
            return None
        if event_type in (await self._registry.refresh()).writes(author):
            return None
        return f"no contract of {author} has that output"


class StepStore:
    """What a `Context` reads and keeps: one run, as seen from one step."""

    def __init__(self, reader: Reader, turn: Turn) -> None:
        self._reader, self._turn, self._cause = reader, turn, turn.cause

    def lock(self, key: str) -> asyncio.Lock:
        """Shared by the step's attempts in this process: a thread that timed out may still be at it."""
        return self._reader.once_locks.setdefault(self._memo(key), asyncio.Lock())

    async def recall(self, key: str) -> bytes | None:
        log = self._reader.log
        found = (await log.read(self._memo(key))).facts
        return await log.data(found[0]) if found else None

    async def keep(self, key: str, value: bytes) -> bytes:
        log = self._reader.log
        try:
            log.check_size(len(value))
        except InvalidEvent:
            value = LOST
        return await log.data((await log.append(draft(self._memo(key), value, self._cause.heritage()))).fact)

    def _memo(self, key: str) -> Address:
        """Outside the journal, and the same in every generation of the step."""
        turn = self._turn
        return Address(turn.run, NOTE, turn.agent, f"{turn.identity}-o{digest(key)}", "_once")

    async def nearest(self, model: type[E]) -> E | None:
        name, cause = type_of(model).name, self._cause
        ancestor = cause.address.step if cause.address.label == name else cause.lineage.get(name)
        facts = await self._facts(name, ancestor or "*")
        return await self._reader.event(facts[-1], model) if facts else None

    async def every(self, model: type[E]) -> list[E]:
        return [await self._reader.event(fact, model) for fact in await self._facts(type_of(model).name, "*")]

    async def _facts(self, name: str, step: str) -> list[Fact]:
        return (await self._reader.log.read(matching(self._cause.address.run, OUT, step=step, label=name))).facts
