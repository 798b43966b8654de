"""Puts events from outside into the log, once each."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any, NamedTuple

from handfast.bus.attachments import Upload
from handfast.bus.client import Bus
from handfast.bus.log import Written
from handfast.contracts import jsontext
from handfast.contracts.blobs import JsonWithBlobs
from handfast.contracts.contract import Contract, EventSpec
from handfast.contracts.equality import Comparison
from handfast.contracts.errors import storable
from handfast.contracts.events import Event, EventType, decode, encode, type_of
from handfast.contracts.exceptions import (
    FieldProblem,
    InvalidEvent,
    NotFound,
    RunConflict,
    StoreFull,
    UsageError,
    field_path,
    listed,
    suggestion,
)
from handfast.contracts.ids import LONGEST_ID, too_long
from handfast.contracts.references import may_hold_files, with_inline_files
from handfast.contracts.schema import documents
from handfast.contracts.versions.changes import is_declared
from handfast.core import labels
from handfast.core.bodies import CallDetail
from handfast.core.catalog import Catalog
from handfast.core.encoding import draft
from handfast.core.entries import Call, Fact, Output, run_attributes
from handfast.core.facts import ASK, OUT, ROOT, TO, Address, input_id, matching, root_id, run_token
from handfast.core.snapshot import Party
from handfast.core.step import Step
from handfast.core.uses import Use
from handfast.engine import spans
from handfast.engine.index import RunIndex
from handfast.engine.room import Room
from handfast.registry.conversions import Conversions
from handfast.registry.store import Registry
from handfast.registry.uses import Renewals, program_name
from handfast.settings import UNNAMED

LARGEST_METADATA = 64 * 1024

Gate = Callable[[Use], Awaitable[None]]
"""This raises ContractRefused if a model may not be published."""


class Start(NamedTuple):
    """What a run begins with, besides its event."""

    run_id: str
    metadata: Mapping[str, Any] | None = None
    token_budget: int | None = None
    by: str | None = None
    called: Contract | None = None
    is_a_tick: bool = False
    """The event is for the `called` agent alone, and yet subscribers receive what comes of it."""
    labels: Mapping[str, str] | None = None


class Publisher:
    def __init__(self, bus: Bus, registry: Registry, name: str, gate: Gate | None = None) -> None:
        """Without a `gate`, this publishes only JSON."""
        self._log, self._registry, self.name, self._gate = bus.log, registry, name, gate
        self.index = RunIndex(bus, registry)
        self._room = Room(bus, self.index)
        self.program = program_name()
        self._registered: set[type[Event]] = set()
        self._renewals = Renewals(registry.catalog)

    async def encode(self, event: Event) -> tuple[EventType, bytes]:
        """Check an event, and register its model the first time."""
        model = type(event)
        if not isinstance(event, Event):
            raise InvalidEvent(f"only an instance of an Event can be published, and this is a {model.__name__}.")
        data = encode(event)
        self._log.check_size(len(data))
        if (self.name == UNNAMED and self._renewals.take_if_due(model)) or model not in self._registered:
            assert self._gate
            self._registered.discard(model)
            use = Use(kind="publishes", user=self.name, program=self.program, sends=EventSpec.of(model))
            await self._registry.add_publisher(use, functools.partial(self._gate, use))
            self._registered.add(model)
        return type_of(model), data

    async def accept_json(
        self, event_type: str, data: bytes, version: int | None, only: Contract | None = None
    ) -> tuple[EventType, bytes]:
        """Check JSON against the registry: the models of those who read the type, or else of those who write it.

        Return its type, and the JSON with references for the files that it holds. With `only`, no other agent will
        see it.
        """
        if not isinstance(data, bytes):
            raise UsageError(
                f"the data must be JSON as bytes, and is a {type(data).__name__}. Use json.dumps(...).encode()."
            )
        catalog = await self._registry.refresh()
        if may_hold_files(data):
            chosen = version or (only.input if only else model_of(catalog, event_type)).version
            data = with_inline_files(data, *catalog.lineages[event_type].schemas_of(chosen))
        return self._checked(catalog, event_type, data, version, only), data

    def _checked(
        self, catalog: Catalog, event_type: str, data: bytes, version: int | None, only: Contract | None
    ) -> EventType:
        self._log.check_size(len(data))
        if only and version and is_declared(catalog.lineages[event_type].hops(only.input), version, only.input.version):
            documents.parse(data)  # That version needs no model, since the declared changes say how to read it.
            _refuse(
                Conversions(catalog.lineages).problems(data, version, only.input, is_lax=only.is_lax_about(event_type)),
                EventType(event_type, version),
            )
            return EventType(event_type, version)
        is_own = only is not None and version is None
        spec = only.input if only and is_own else model_of(catalog, event_type, version)
        agents = [(only, only.input)] if only else catalog.readers(event_type)
        readers = {(one.digest, lax := agent.is_lax_about(event_type)): (one, lax) for agent, one in agents}
        own = [(one, lax) for one, lax in readers.values() if one.version == spec.version] or [(spec, False)]
        documents.parse(data)
        conversions = Conversions(catalog.lineages)
        for alike in (own, [(one, lax) for one, lax in readers.values() if one.version != spec.version]):
            problems = (conversions.problems(data, spec.version, one, is_lax=lax) for one, lax in alike)
            _refuse(itertools.chain.from_iterable(problems), spec.type)
        return spec.type

    async def unknown_fields(self, event_type: str, data: bytes) -> list[str]:
        """A remark for each top-level key that no registered model has: allowed, but probably misspelt."""
        models = [party.spec for party in (await self._registry.current()).lineages[event_type].history]
        unknown = documents.unknown_keys(jsontext.loads(data), [spec.accepts for spec in models])
        return [f"no agent reads the field {key!r}.{hint}" for key, hint in unknown]

    async def start_run(self, start: Start, sent: EventType, data: bytes, model: type[Event] | None = None) -> Written:
        run_id, token_budget = start.run_id, start.token_budget
        if token_budget is not None and (type(token_budget) is not int or not 0 <= token_budget < 10**15):
            raise UsageError(f"the token budget is {token_budget!r}, and must be a whole number, zero or more.")
        if not isinstance(run_id, str):
            raise UsageError(f"run_id={run_id!r} must be text. Pass it through str().")
        if len(run_id) > LONGEST_ID and not await self._log.count(run_token(run_id)):  # A stored id may be longer.
            raise too_long("the run id", run_id)
        given, metadata = labels.checked(start.labels), metadata_json(start.metadata) if start.metadata else ""
        texts = {"metadata": metadata} if metadata else {}
        texts |= {"correlationid": run_id} | ({"labels": labels.to_text(given)} if given else {})
        async with self._room.for_a_run(run_token(run_id), sent.name, data, texts.values()):
            return await self._begin(start, given, texts, sent, data, model)

    async def _begin(
        self,
        start: Start,
        given: labels.Labels,
        texts: dict[str, str],
        sent: EventType,
        data: bytes,
        model: type[Event] | None,
    ) -> Written:
        run_id, token, called = start.run_id, run_token(start.run_id), start.called
        attributes: dict[str, str] = {}
        for name, text in texts.items():
            attributes |= await self._log.stash(token, name, text)
        attributes |= run_attributes(start.token_budget)
        entry = Output(
            type=sent.name, version=sent.version, called=self._registry.catalog.log_name(called.name) if called else ""
        )
        entry.published_by = storable(start.by or "", 200)
        address = Address(token, OUT, ROOT, root_id(token, sent.name, sent.version, data), sent.name)
        is_private = called and not (called.join or start.is_a_tick)
        if is_private:
            address = address._replace(kind=ASK, step=input_id(address.step))
        with spans.sending(token, sent.name, run_id):
            written = await self.store(address, entry, data, attributes, f"the run id {run_id!r:.200}", model)
        if is_private:
            await self._log.append(Step(entry.called, written.fact).draft(TO, Call(), CallDetail()))
        if given and not written.ours and not given.items() <= (await self._log.labels(written.fact)).items():
            raise RunConflict(
                f"this event is published already as run {run_id!r:.200}, but with other labels, and a run's labels "
                "never change. Do not send it again."
            )
        return written

    async def store(
        self,
        address: Address,
        entry: Output,
        data: bytes,
        attributes: dict[str, str],
        subject: str,
        model: type[Event] | None,
    ) -> Written:
        """Store an event, or find the same one stored. `subject` names what must be unique, for the error."""
        if model:
            entry.publisher = f"{self.name}/{EventSpec.of(model).digest}"
        fact = draft(address, entry, data, attributes)
        appending = self._append_with_attachments(fact, data) if type(data) is JsonWithBlobs else self._log.append(fact)
        standing, ours = written = await appending
        if ours:
            return written
        sent, stored = EventType(entry.type, entry.version), EventType(standing.address.label, standing.event_version)
        if (called := standing.output.called) != entry.called:
            raise RunConflict(f"{subject} was already used for {f'a call of {called}' if called else f'a {stored}'}.")
        if len({standing.output.published_by, entry.published_by} - {""}) > 1:
            raise RunConflict(f"{subject} was already used by somebody else. Use another.")
        if stored != sent:
            raise RunConflict(f"{subject} was already used for a {stored}. Use another for this {sent}.")
        if not _same(await self._log.data(standing), data, model):
            raise RunConflict(
                f"{subject} was already used for a {sent} with other data. If this is that event written in another "
                "way, it is published already, so do not send it again. Only a new event needs another id or key."
            )
        await self._log.attachments.keep(address.run, data)  # An earlier try may have died before it confirmed them.
        return written

    async def _append_with_attachments(self, fact: Fact, data: bytes) -> Written:
        """Store an event after its attachments. If another event has its place, return that one, and store nothing."""
        log, address = self._log, fact.address
        place = matching(address.run, agent=ROOT) if address.is_root else address.journal
        if facts := [one for one in (await log.read(place)).facts if not one.is_malformed]:
            return Written(facts[0], False)
        if not address.is_root:
            await log.attachments.keep(address.run, data)
            return await log.append(fact)
        upload = Upload(log.attachments, address.run, data)
        try:
            await upload.store()
            written = await log.append(fact, upload=upload)
        except (StoreFull, InvalidEvent):  # After any other error, the fact may yet be stored.
            if not await log.count(address.run):
                await upload.withdraw()
            raise
        if written.ours:
            await upload.confirm()
        return written


def _refuse(problems: Iterable[FieldProblem], sent: EventType) -> None:
    if found := dict.fromkeys(problems):
        lines = listed(list(found), "\n  ")
        raise InvalidEvent(f"not a valid {sent}:\n  {lines}", found)


def model_of(catalog: Catalog, event_type: str, version: int | None = None) -> EventSpec:
    """The fullest model of a version, by default of the highest that is written now: its owner's, if it has one."""
    lineage, names = catalog.lineages[event_type], catalog.lineages.names
    if not lineage.history:
        known = (
            f" It has: {listed(names, ', ')}."
            if names
            else " It is empty: start agents with `handfast dev` or `serve`."
        )
        raise NotFound(f"the registry has no event type {event_type!r:.200}.{suggestion(event_type, names) or known}")

    def standing(party: Party) -> tuple[bool, bool, int, bool]:
        is_current = any(other.spec.digest == party.spec.digest for other in lineage.current)
        by_owner = party.owner == lineage.owner
        return (
            is_current and party.role == "writes",
            is_current or bool(version and party.role == "writes"),
            party.spec.version,
            by_owner,
        )

    parties = [party for party in reversed(lineage.history) if version in (None, party.spec.version)]
    if not parties:
        versions = sorted({party.spec.version for party in lineage.history})
        raise NotFound(f"nobody reads or writes {event_type} v{version}. The registry has versions {versions}.")
    return max(parties, key=standing).spec


def _same(stored: bytes, data: bytes, model: type[Event] | None) -> bool:
    with contextlib.suppress(ValueError):
        # Comparing models as well allows for sets, which each process writes in an order of its own.
        return documents.same_json(stored, data) or (model is not None and decode(model, stored) == decode(model, data))
    return False


def metadata_json(metadata: Mapping[str, Any]) -> str:
    try:
        text = jsontext.as_text(given := {**metadata}, separators=(",", ":"))
        if change := Comparison().change(given, documents.parse(text.encode())):
            raise ValueError(f"{field_path(change.path)} would arrive as another type or value. Make it plain JSON")
    except (TypeError, ValueError, RecursionError) as error:
        raise UsageError(f"metadata must be a mapping that JSON can carry: {error}") from None
    if len(text) > LARGEST_METADATA:
        raise UsageError(f"metadata is over the limit of {LARGEST_METADATA:,} bytes. Put large data in the event.")
    return text
