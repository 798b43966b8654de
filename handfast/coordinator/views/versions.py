"""Each version of an event type: who reads and writes it, what changed, and its history."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import date, datetime

from pydantic import BaseModel

from handfast.contracts.schema.json_schema import Schema, plain
from handfast.contracts.schema.outline import outline
from handfast.core.catalog import Catalog
from handfast.core.lineage import Lineage
from handfast.core.snapshot import Party
from handfast.engine.publisher import model_of
from handfast.registry.gate.findings import Affected


class Registration(BaseModel):
    agent: str
    team: str | None
    role: str
    model: str
    """The digest of the model."""
    since: datetime | None


class VersionView(BaseModel):
    type: str
    version: int
    owner: str | None
    writers: list[Affected]
    readers: list[Affected]
    """Those whose current contract has it, or that still have a live replica with it."""
    changes: list[str] | None
    """Since the version before. None if nothing is declared."""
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
    json_schema: Schema
    fields: dict[str, str]
    differences: list[FieldChange]
    """From the version before."""
    converters: list[Converter]
    """The readers that bring another version to this one with Python code."""


class TypeView(BaseModel):
    type: str
    owner: str | None
    current: int
    """The version that JSON is published as by default."""
    versions: list[VersionDetail]


def type_view(catalog: Catalog, views: Sequence[VersionView]) -> TypeView:
    """From the views of all of one type's versions."""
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
