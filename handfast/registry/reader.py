"""This module turns stored facts into the models that a reader declares, or says why it cannot."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
from collections.abc import Collection, Hashable
from typing import Any
from weakref import WeakValueDictionary

from handfast.bus.log import Log
from handfast.contracts.blobs import JsonWithBlobs, reading_from
from handfast.contracts.contract import EventSpec
from handfast.contracts.converters import spec_for_reading
from handfast.contracts.errors import InvalidInput, NoConverter, carry_over
from handfast.contracts.events import ESCALATED, E, Event, EventType, decode, type_of
from handfast.contracts.exceptions import InvalidEvent
from handfast.core.catalog import Catalog, Registered
from handfast.core.entries import Fact
from handfast.core.facts import LATER, ROOT, Address
from handfast.core.snapshot import Party, callers_in, readers_in
from handfast.registry.conversions import Conversions
from handfast.registry.fit import Misfit
from handfast.registry.gate.findings import misfit_id
from handfast.registry.losses import (
    between,
    losses_of_a_read,
    misfits_of_a_request,
    misfits_of_plain_json,
    redefinitions,
    silent,
)
from handfast.registry.store import Registry
from handfast.telemetry.secrets import redact


class Reader:
    def __init__(
        self, log: Log, registry: Registry, conversions: Conversions | None = None, *, accepted: Collection[str] = ()
    ) -> None:
        """With `conversions`, those are used instead of the registry's. `accepted` has the ids of findings."""
        self.log, self.registry, self._accepted = log, registry, accepted
        self._without_loss: set[Hashable] = set()
        """These reads and requests are known to lose nothing, as the catalog was at the revision below."""
        self._revision = 0
        self._fixed, self._conversions = conversions, conversions
        self.once_locks: WeakValueDictionary[Address, asyncio.Lock] = WeakValueDictionary()

    async def event(self, fact: Fact, model: type[E]) -> E:
        """Raises InvalidInput or NoConverter."""
        wanted, author = type_of(model), fact.address.agent
        origin = (
            f"{wanted.name} from {'a publisher' if author in (ROOT, LATER) else self.registry.catalog.name_of(author)}"
        )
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
            if sent == model.__event__:
                return decode(model, data)
            with reading_from(data.source) if isinstance(data, JsonWithBlobs) else contextlib.nullcontext():
                return await self._convert(data, sent, model, origin)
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

    async def as_json(self, data: bytes, sent: EventType, wanted: EventSpec) -> bytes:
        """Convert an event for a reader that has a schema and no model. Raises InvalidInput or NoConverter."""
        if sent == wanted.type:
            return data
        return self._for(await self.registry.refresh()).as_json(data, sent.version, wanted)

    async def refuse_a_lossy_read(self, fact: Fact, model: type[Event], user: Registered | str) -> None:
        """Raise InvalidInput if a reader that the gate may not have seen would take a default for a value.

        `user` is an agent, or a client's name.
        """
        output, name = fact.output, user if isinstance(user, str) else user.contract.name
        if self._is_without_loss(key := (fact.address.agent, output.contract, output.publisher, model, name)):
            return
        if writer := await self._writer_of(fact):
            spec = spec_for_reading(model)
            was = [] if isinstance(user, str) or spec.digest == writer.spec.digest else await self._before(user, spec)
            lost = losses_of_a_read(writer, spec, self._for(self.registry.catalog).lineages[spec.name], was)
            if problems := self._unaccepted(lost, writer.spec, name):
                raise InvalidInput(
                    f"reading {writer.spec.type} from {writer.name} as {model.__name__} would lose data. {problems} "
                    + _fix_for(writer.spec)
                )
        self._without_loss.add(key)

    async def refuse_a_lossy_old_event(self, fact: Fact, model: type[Event], user: Registered) -> None:
        """Do the same for a declared read, if the gate has forgotten the event's model because nobody writes it now."""
        writer, current = await self._writer_of(fact), self.registry.catalog.lineages[fact.event_type].current
        if writer and not any(one.role == "writes" and one.spec.digest == writer.spec.digest for one in current):
            await self.refuse_a_lossy_read(fact, model, user)

    async def why_a_request_loses(
        self, model: type[Event], callee: Registered, caller: Registered | None
    ) -> str | None:
        """Return what a called agent, or one of its fallbacks, would silently lose of an event of this model."""
        if self._is_without_loss(key := (callee.log_name, model, caller and caller.log_name)):
            return None
        takers = [callee]
        for taker in takers:  # The list grows meanwhile.
            if problem := await self._why_it_loses(model, taker, caller):
                return problem
            fallbacks = filter(None, map(self.registry.catalog.find, taker.contract.fallbacks))
            takers += [one for one in fallbacks if not one.retired and one not in takers]
        self._without_loss.add(key)
        return None

    async def _why_it_loses(self, model: type[Event], taker: Registered, caller: Registered | None) -> str | None:
        """Any of the agent's live replicas may be given the event."""
        sent, name = EventSpec.of(model), taker.contract.name
        inputs = {digest: one.input for digest, one in taker.history.items() if one.input.name == sent.name}
        lineage, running = self._for(self.registry.catalog).lineages[sent.name], {taker.contract.digest}
        if len({spec.digest for spec in inputs.values()}) > 1 and not taker.contract.flow:
            running |= await self.registry.alive_contracts(taker)
        for taken in (inputs[digest] for digest in sorted(running & inputs.keys())):
            hops = lineage.hops(taken)
            if between({n: made for n, made in sent.changes.items() if n not in hops}, sent.version, taken.version):
                fix = "Declare the call with calls=" if caller else f"Send it {taken.type}"
                return f"{name} does not know the changes that lead to {sent.type}. {fix}."
            was = await self._before(caller, sent) if caller and sent.digest != taken.digest else []
            found = misfits_of_a_request(sent, taken, hops, list(inputs.values()), was)
            if problems := self._unaccepted(silent([*found, *redefinitions(sent, hops)]), sent, name):
                return f"{name} would lose data of this {model.__name__}. {problems} {_fix_for(sent)}"
        return None

    def why_plain_json_misleads(self, callee: Registered, caller: Registered) -> str | None:
        """Return which declared change the answers have gone through since the caller's contract was deployed."""
        for old, new in itertools.product(callee.contract_known_to(caller).outputs, callee.contract.outputs):
            hops = self.registry.catalog.lineages[new.name].hops() if old.name == new.name and old != new else {}
            if problems := self._unaccepted(
                misfits_of_plain_json(hops, new.version, old.version), new, caller.contract.name
            ):
                return (
                    f"{callee.contract.name} has moved to {new.type}. {problems} Name the answer's model with returns=."
                )
        return None

    async def _before(self, agent: Registered, spec: EventSpec) -> list[EventSpec]:
        """Return the last other model of a type that an agent has declared, and the last that it was seen to use."""
        declared = [one.spec for old, _, _ in agent.deploys for one in (*readers_in(old), *callers_in(old))]
        sightings = sorted(await self.registry.uses.stored(agent.log_name), key=lambda one: one.last)
        used = [model for one in sightings if not one.use.program for model in one.use.models]
        others = (
            [one for one in specs if one.name == spec.name and one.digest != spec.digest] for specs in (declared, used)
        )
        return [specs[-1] for specs in others if specs]

    def _is_without_loss(self, key: Hashable) -> bool:
        if self._revision != self.registry.catalog.revision:
            self._without_loss, self._revision = set(), self.registry.catalog.revision
        return key in self._without_loss

    def _unaccepted(self, lost: list[Misfit], written: EventSpec, reader: str) -> str:
        found = {misfit_id(one, written.name, reader): one.message for one in lost}
        return " ".join(
            f"{message[:-1]} (finding {name})." for name, message in found.items() if name not in self._accepted
        )

    async def _writer_of(self, fact: Fact) -> Party | None:
        writer = self.registry.catalog.writer_of(fact)
        if writer is None and (fact.output.publisher or fact.output.contract):  # It may have registered a moment ago.
            return (await self.registry.refresh()).writer_of(fact)
        return writer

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


def _fix_for(spec: EventSpec) -> str:
    return f"Correct the model, as `handfast pull {spec.name}` shows it. If nothing is lost, accept that finding."
