"""One event type over time: who owns it, what changed in each version, and which are deprecated."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from datetime import date
from functools import cached_property

from handfast.contracts.contract import EventSpec
from handfast.contracts.versions.changes import Change
from handfast.core.snapshot import Party


class Lineage:
    def __init__(self, history: Sequence[Party], current: Sequence[Party]) -> None:
        self._declarations = [*history, *current]
        self.history = list({(p.name, p.role, p.spec.digest): p for p in self._declarations}.values())
        """In the order in which they first appeared."""
        self.current = current

    @cached_property
    def owner(self) -> str | None:
        """The first team to produce it, of those that still do."""
        writing = {party.owner for party in self.current if party.role == "writes" and party.owner}
        return next((party.owner for party in self.history if party.role == "writes" and party.owner in writing), None)

    @cached_property
    def _by_rank(self) -> list[list[Party]]:
        ranks: list[list[Party]] = [[], [], []]
        for party in self._declarations:
            ranks[(party.role == "writes") + (party.role == "writes" and party.owner == self.owner)].append(party)
        return ranks

    def hops(self, reader: EventSpec | None = None) -> dict[int, tuple[Change, ...]]:
        """For each version the owner's latest word stands; else the reader's, another writer's, or another reader's."""
        readers, writers, owners = ([party.spec for party in rank] for rank in self._by_rank)
        specs = [*readers, *writers, *([reader] if reader else []), *owners]
        return {version: changes for spec in specs for version, changes in spec.changes.items()}

    @cached_property
    def sunsets(self) -> dict[int, date]:
        owners = [party for party in self.current if party.role == "writes" and party.owner == self.owner]
        return {version: day for party in owners for version, day in party.spec.deprecated.items()}

    def writers_of(self, version: int) -> list[Party]:
        """The models that events of a version may come from. JSON from outside is checked by a reader's."""
        found = [party for party in self.history if party.spec.version == version]
        written = [party for party in found if party.role == "writes"]
        return written or [Party(name=party.name, owner=None, spec=party.spec.as_writer()) for party in found]

    def before(self, writer: Party) -> list[EventSpec]:
        """The models that the same team wrote before this one, oldest first."""
        earlier = []
        for party in self.history:
            if party.role == "writes" and (party.name == writer.name or (party.owner and party.owner == writer.owner)):
                if party.spec.digest == writer.spec.digest:
                    break
                earlier.append(party.spec)
        return [spec for spec in earlier if spec.version <= writer.spec.version]


class Lineages:
    def __init__(self, history: Iterable[Party], current: Iterable[Party]) -> None:
        self._history, self._current = _by_type(history), _by_type(current)
        self._made: dict[str, Lineage] = {}

    def __getitem__(self, event_type: str) -> Lineage:
        if event_type not in self._made:
            self._made[event_type] = Lineage(self._history.get(event_type, []), self._current.get(event_type, []))
        return self._made[event_type]

    @property
    def names(self) -> list[str]:
        return sorted({*self._history, *self._current})


def _by_type(parties: Iterable[Party]) -> dict[str, list[Party]]:
    grouped = defaultdict(list)
    for party in parties:
        grouped[party.spec.name].append(party)
    return grouped
