"""Each version of an event type: who reads and writes it, what changed, and its history."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import date, datetime

from pydantic import BaseModel

from handfast.registry.findings import Affected
from handfast.registry.lineage import Lineage
from handfast.registry.snapshot import Party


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
