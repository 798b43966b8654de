"""Turns stored facts into the models that a reader declares, or says why it cannot."""

from __future__ import annotations

import asyncio
import contextlib
from typing import Any
from weakref import WeakValueDictionary

from handfast.bus.log import Log
from handfast.contracts.errors import InvalidInput, NoConverter, carry_over
from handfast.contracts.events import ESCALATED, E, EventType, decode, type_of
from handfast.contracts.exceptions import InvalidEvent
from handfast.core.catalog import Catalog
from handfast.core.entries import Fact
from handfast.core.facts import LATER, ROOT, Address
from handfast.registry.conversions import Conversions
from handfast.registry.store import Registry
from handfast.telemetry.secrets import redact


class Reader:
    def __init__(self, log: Log, registry: Registry, conversions: Conversions | None = None) -> None:
        """With `conversions`, those are used instead of the registry's."""
        self.log, self.registry = log, registry
        self._fixed, self._conversions = conversions, conversions
        self.once_locks: WeakValueDictionary[Address, asyncio.Lock] = WeakValueDictionary()

    async def event(self, fact: Fact, model: type[E]) -> E:
        """Raises InvalidInput or NoConverter."""
        wanted, author = type_of(model), fact.address.agent
        origin = f"{wanted.name} from {'a publisher' if author in (ROOT, LATER) else author}"
        if fact.event_type != wanted.name:
            raise InvalidInput(f"this step is for {fact.event_type}, and the agent now takes {wanted.name}")
        is_foreseen = author == ROOT or wanted.name in self.registry.catalog.writes(author)
        if defect := fact.defect or (not is_foreseen and await self._not_in_contract(fact)):
            raise InvalidInput(f"{origin} cannot be read: {defect}")
        try:
            data = await self.log.data(fact)
        except InvalidEvent as error:
            raise InvalidInput(f"{origin} cannot be read: {error}") from None
        sent = wanted if fact.event_version == wanted.version else EventType(wanted.name, fact.event_version)
        return await self.convert(data, sent, model, origin)

    async def convert(self, data: bytes, sent: EventType, model: type[E], origin: str) -> E:
        """An error may quote what a validator or a converter raised, so its secrets are masked."""
        try:
            return decode(model, data) if sent == model.__event__ else await self._convert(data, sent, model, origin)
        except InvalidEvent as error:
            raise carry_over(error, InvalidInput(redact(f"{origin} is {error}"))) from None
        except InvalidInput as error:
            raise carry_over(error, InvalidInput(redact(str(error)))) from None

    async def _convert(self, data: bytes, sent: EventType, model: type[E], origin: str) -> E:
        conversions = self._for(await self.registry.current())
        if any(party.spec.version == sent.version for party in conversions.lineages[sent.name].history):
            with contextlib.suppress(NoConverter, InvalidInput):
                return conversions.read(data, sent.version, model, origin)
        # The writer may have registered a moment ago.
        return self._for(await self.registry.refresh()).read(data, sent.version, model, origin)

    async def with_types(self, value: Any, fact: Fact, read_as: EventType) -> Any:
        """Give an event's JSON the types that its writer's model declares, or else the type's registered models."""
        catalog = self.registry.catalog
        if (writer := catalog.writer_of(fact)) is None and fact.output.publisher:  # It registered a moment ago.
            writer = (catalog := await self.registry.refresh()).writer_of(fact)
        if writer and writer.spec.type == read_as:
            return self._for(catalog).typing_of(writer.spec)(value)
        return self._for(catalog).with_types(value, read_as.name, [read_as.version])

    def _for(self, catalog: Catalog) -> Conversions:
        if self._conversions is None or not (self._fixed or self._conversions.lineages is catalog.lineages):
            self._conversions = Conversions(catalog.lineages)
        return self._conversions

    async def _not_in_contract(self, fact: Fact) -> str | None:
        author, event_type = fact.address.agent, fact.event_type
        if not fact.address.is_outcome or author == LATER or event_type == ESCALATED:
            return None
        if event_type in (await self.registry.refresh()).writes(author):
            return None
        return f"no contract of {author} has that output"
