"""This module decides which event version each place in a flow uses, and finds a model of that version.

A place uses the version that it names. Otherwise it keeps the one that the flow was registered with, so that neither a
restart nor an unrelated edit changes what a value means. Only a flow's first use of a type takes the newest version.
"""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from handfast.contracts.contract import Contract, EventSpec
from handfast.contracts.events import EventType
from handfast.contracts.schema import navigation
from handfast.contracts.schema.json_schema import Schema
from handfast.contracts.versions.changes import is_declared, route
from handfast.contracts.versions.reshape import reshape
from handfast.core.lineage import Lineage, Lineages
from handfast.core.snapshot import Party
from handfast.flows.check.structure import Problem
from handfast.flows.format.document import Document
from handfast.flows.nodes.base import type_in, version_in
from handfast.flows.shapes import plain_spec
from handfast.flows.templates import Place
from handfast.registry.losses import alters_values, between


class Pin(NamedTuple):
    type: EventType
    place: Place
    is_named: bool


def places_of(flow: Contract) -> dict[tuple[str, str], EventSpec]:
    """Return the model at each place of a registered flow, by the place's key and the event type."""
    found = {("input", flow.input.name): flow.input, ("output", flow.outputs[0].name): flow.outputs[0]}
    found |= {("wait", spec.name): spec for spec in flow.context}
    for node, call in flow.calls_by_node():
        found[f"{node} sends", call.sends.name] = call.sends
        found |= {(f"{node} returns", spec.name): spec for spec in call.reads}
    return found


class Pins:
    def __init__(
        self, document: Document, registered: Sequence[Contract], given: Mapping[str, int], lineages: Lineages
    ) -> None:
        """`registered` has the flow's versions, the one to go on from first.

        `given` has the event versions of the models that a flow in Python was built with.
        """
        self._document, self._given, self._lineages = document.data(), given, lineages
        self._versions = [places_of(one) for one in registered if one.flow]
        self._last = next((one.flow.document for one in registered if one.flow), {})
        self.chosen: list[Pin] = []

    def choose(self, key: str, named: str, place: Place, newest: int, *, passed_on: int | None = None) -> int:
        """Return the version for a place. `passed_on` is that of the event which is passed on there unchanged."""
        name = type_in(named)
        is_a_call = key.endswith((" sends", " returns"))
        explicit = version_in(named) or (None if is_a_call else self._given.get(name)) or passed_on
        version = explicit or next(self._had(key, name), newest)
        self.chosen.append(Pin(EventType(name, version), place, explicit is not None))
        return version

    def _had(self, key: str, name: str) -> Iterator[int]:
        """Yield the event version that each flow version has at a place, or else wherever it has the type."""
        for places in self._versions:
            elsewhere = (spec for spec in places.values() if spec.name == name)
            if spec := places.get((key, name)) or next(elsewhere, None):
                yield spec.version

    def used(self, name: str) -> int | None:
        """Return the version of a type that the flow has come to last."""
        return next((pin.type.version for pin in reversed(self.chosen) if pin.type.name == name), None)

    def registered(self, wanted: EventType) -> EventSpec | None:
        return next((spec for places in self._versions for spec in places.values() if spec.type == wanted), None)

    def doubts(self) -> Iterator[Problem]:
        """A place must name its version if it could mean either of two, between which a value differs."""
        for pin in (pin for pin in self.chosen if not pin.is_named):
            name, version = pin.type
            for other, why in self._rivals(pin):
                if alters_values(changes := between(self._lineages[name].hops(), version, other)):
                    yield (
                        pin.place,
                        f"this would use {name} v{version}, and {why} v{other}, which differs by {changes!r:.200}. "
                        f"Name the version here: {name}@{version} or {name}@{other}",
                    )

    def _rivals(self, pin: Pin) -> Iterator[tuple[int, str]]:
        name, current = pin.type.name, self._lineages[pin.type.name].current
        yield from ((one.type.version, "another place uses") for one in self.chosen if one.type.name == name)
        # An edit that drops the version and changes the nodes too may be a return to an earlier file.
        was_named = f'"{name}@' in json.dumps(self._last) and f'"{name}@' not in json.dumps(self._document)
        if was_named and _nodes_of(self._last) != _nodes_of(self._document):
            yield from ((version, "the flow once used") for version in self._had("", name))
        if pin.place == ("output",) and not self.registered(pin.type) and all(one.role == "reads" for one in current):
            yield from ((party.spec.version, f"{party} reads") for party in current)

    def explained(self) -> Iterator[Problem]:
        """Say which versions the flow has been given, since a problem may come from expecting others."""
        for (name, version), place, _ in (pin for pin in self.chosen if not pin.is_named):
            if not self.registered(EventType(name, version)):
                if between(self._lineages[name].hops(), 1, version):
                    yield (
                        place,
                        f"this takes {name} v{version}, the newest. For an earlier one, name it, as in {name}@1",
                    )
            elif (newest := self._lineages[name].highest_version) > version:
                yield (
                    place,
                    f"the flow keeps {name} v{version}, which it was registered with. To move on, name {name}@{newest}",
                )


def _nodes_of(document: dict[str, Any]) -> str:
    return re.sub(r'@[0-9]+"', '"', json.dumps([document.get("nodes"), document.get("edges")]))


def newest_of(parties: Sequence[Party]) -> int:
    """Return the highest version that is written, or else the highest that is read."""
    written = [party for party in parties if party.role == "writes"]
    return max((party.spec.version for party in written or parties), default=1)


def schema_of_version(
    lineage: Lineage, version: int, own: Collection[str], flows: Collection[str], *, is_output: bool
) -> Schema | None:
    """Return the most complete schema of an event version, leaving out what the flow with the names `own` has said."""
    current, past = (
        [one for one in parties if one.name not in own] for parties in (lineage.current, lineage.history[::-1])
    )

    def having(parties: Sequence[Party], role: str) -> list[Party]:
        return [party for party in parties if (party.role, party.spec.version) == (role, version)]

    is_written = any(party.role == "writes" for party in current)
    if writers := having(current, "writes") or having(
        past if is_written or not having(current, "reads") else (), "writes"
    ):
        # A flow's schema is only what it happens to send, such as a literal, and so is no model for other writers.
        if model := next((party.spec for party in writers if party.name not in flows), None):
            return dict(navigation.inlined(model.emits))
        return (
            {"type": "object"}
            if is_output
            else navigation.union([navigation.inlined(one.spec.emits) for one in writers])
        )
    for writer in (party for party in current if party.role == "writes" and party.name not in flows):
        if derived := converted(writer.spec, version, lineage):
            return derived.emits
    if readers := having(current, "reads") or having(past, "reads"):
        read = [navigation.inlined(party.spec.as_writer().emits) for party in readers]
        fields = {key: value for one in read for key, value in one.get("properties", {}).items()}
        required = [key for key in fields if any(key in one.get("required", ()) for one in read)]
        return {"type": "object", "properties": fields, "required": required}
    return None


def in_version(spec: EventSpec, version: int, party: Party, lineage: Lineage) -> EventSpec | None:
    """Return an agent's input or output model in another version: the one that it had, or one worked out for it."""
    if spec.version == version:
        return spec
    own = (one.spec for one in reversed(lineage.history) if (one.name, one.role) == (party.name, party.role))
    had = next((one for one in own if one.version == version), None)
    return had or converted(spec if party.role == "writes" else spec.as_writer(), version, lineage)


def converted(spec: EventSpec, version: int, lineage: Lineage) -> EventSpec | None:
    if not is_declared(hops := lineage.hops() | spec.changes, spec.version, version):
        return None
    return plain_spec(
        spec.name, navigation.inlined(reshape(spec.emits, route(hops, spec.version, version)).schema), version
    )
