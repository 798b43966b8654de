"""This module builds the views of an event type's versions: their readers, writers, changes and history."""

from __future__ import annotations

import math
from collections.abc import Sequence
from datetime import date, datetime

from pydantic import BaseModel

from handfast.contracts.schema.json_schema import Schema, plain
from handfast.contracts.schema.outline import outline
from handfast.coordinator.views.models import UseView, moment
from handfast.core.catalog import Catalog
from handfast.core.lineage import Lineage
from handfast.core.snapshot import Party
from handfast.core.uses import Sighting
from handfast.engine.publisher import model_of
from handfast.registry.gate.calls import links_of
from handfast.registry.gate.findings import Affected
from handfast.registry.gate.proposal import Proposal


class Registration(BaseModel):
    agent: str
    team: str | None
    role: str
    model: str
    """This is the digest of the event's schema."""
    since: datetime | None


class VersionView(BaseModel):
    """This view summarises one version of an event type."""

    type: str
    version: int
    owner: str | None
    writers: list[Affected]
    readers: list[Affected]
    """These agents read this version, in their current contract, on a replica that is still live, or in a use."""
    changes: list[str] | None
    """These are the declared changes since the previous version, or None if none are declared."""
    sunset: date | None
    history: list[Registration]


class FieldChange(BaseModel):
    path: str
    before: str | None
    after: str | None


class Converter(BaseModel):
    agent: str
    from_version: int


class VersionDetail(VersionView):
    """This view adds a version's schema, and how it differs from the previous version, to the summary."""

    json_schema: Schema
    fields: dict[str, str]
    differences: list[FieldChange]
    """These fields differ from the previous version."""
    converters: list[Converter]
    """These readers convert another version to this one with Python code."""


class TypeView(BaseModel):
    """This view describes one event type with all its versions."""

    type: str
    owner: str | None
    current: int
    """JSON is published as this version by default."""
    versions: list[VersionDetail]


def type_view(catalog: Catalog, views: Sequence[VersionView]) -> TypeView:
    """Return the view of an event type, given the views of all its versions."""
    name, details = views[0].type, list[VersionDetail]()
    for view in views:
        schema = model_of(catalog, name, view.version).accepts
        before, fields = details[-1].fields if details else None, outline(schema)
        readers = [party for party in catalog.lineages[name].current if party.spec.version == view.version]
        details.append(
            VersionDetail(
                **dict(view),
                json_schema=plain(schema),
                fields=fields,
                differences=[
                    FieldChange(path=path, before=before.get(path), after=fields.get(path))
                    for path in (before or {}) | fields
                    if before is not None and before.get(path) != fields.get(path)
                ],
                converters=[
                    Converter(agent=party.name, from_version=source.version)
                    for party in readers
                    for source in party.spec.converts
                ],
            )
        )
    return TypeView(type=name, owner=views[0].owner, current=model_of(catalog, name).version, versions=details)


def others_of(proposal: Proposal) -> list[Party]:
    """Return who uses event types besides the current subscribers and producers."""
    parties = [party for lingering in proposal.lingering.values() for party in lingering]
    for link in links_of(proposal):
        parties += [link.party(link.sends, "writes")] if link.sends else []
        parties += [link.party(spec, "reads") for spec in link.reads if link.kind != "fallback"]
    answering = (one for one in proposal.new.values() if not one.publishes_outputs)
    return parties + [Party(name=one.name, owner=one.owner, spec=spec) for one in answering for spec in one.outputs]


def versions(
    event_type: str, lineage: Lineage, history: Sequence[Party], running: Sequence[Party]
) -> list[VersionView]:
    active = [party for party in (*lineage.current, *running) if party.spec.name == event_type]
    hops = lineage.hops()

    def using(version: int, role: str) -> list[Affected]:
        return list(dict.fromkeys(Affected.of(p) for p in active if (p.spec.version, p.role) == (version, role)))

    return [
        VersionView(
            type=event_type,
            version=version,
            owner=lineage.owner,
            writers=using(version, "writes"),
            readers=using(version, "reads"),
            changes=list(map(repr, hops[version])) if version in hops else None,
            sunset=lineage.sunsets.get(version),
            history=[
                Registration(
                    agent=party.name, team=party.owner, role=party.role, model=party.spec.digest, since=party.since
                )
                for party in history
                if party.spec.type == (event_type, version)
            ],
        )
        for version in sorted({party.spec.version for party in lineage.history})
    ]


def use_view(catalog: Catalog, sighting: Sighting) -> UseView:
    """Return the view of a reader or a writer that no contract declares."""
    use = sighting.use
    return UseView(
        id=use.id,
        name=use.user if use.program else catalog.name_of(use.user),
        program=use.program or None,
        kind=use.kind,
        agent=catalog.name_of(use.callee) or None,
        types=[f"{spec.name}@{spec.version}" for spec in use.models],
        first_used=moment(sighting.first),
        last_used=moment(sighting.last),
        protected_until=None if math.isinf(sighting.lapses_at) else moment(sighting.lapses_at),
    )
