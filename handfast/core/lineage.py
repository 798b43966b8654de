"""This module derives an event type's owner, declared changes and deprecations from its registration history."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from datetime import date
from functools import cached_property

from handfast.contracts.contract import EventSpec
from handfast.contracts.schema.json_schema import Schema
from handfast.contracts.versions.changes import Change
from handfast.core.snapshot import Party


class Lineage:
    """A lineage holds the past and current readers and writers of one event type, over all its versions."""

    def __init__(self, history: Sequence[Party], current: Sequence[Party]) -> None:
        self._declarations = [*history, *current]
        self.history = list({party.key: party for party in self._declarations}.values())
        """These are the distinct declarations, in the order in which they first appeared."""
        self.current = current

    @cached_property
    def owner(self) -> str | None:
        """Return the team that owns the event type: of the teams that still write it, the one that wrote it first."""
        writing = {party.owner for party in self.current if party.role == "writes" and party.owner}
        return next((party.owner for party in self.history if party.role == "writes" and party.owner in writing), None)

    @cached_property
    def _by_rank(self) -> list[list[Party]]:
        ranks: list[list[Party]] = [[], [], []]
        for party in self._declarations:
            ranks[party.stores_events + (party.role == "writes" and party.owner == self.owner)].append(party)
        return ranks

    def hops(self, reader: EventSpec | None = None) -> dict[int, tuple[Change, ...]]:
        """Return the declared changes that lead to each event version.

        Where declarations differ, the owner's latest one wins. After it come that of `reader`, those of other writers,
        and those of other readers, in this order.
        """
        readers, writers, owners = ([party.spec for party in rank] for rank in self._by_rank)
        specs = [*readers, *writers, *([reader] if reader else []), *owners]
        return {version: changes for spec in specs for version, changes in spec.changes.items()}

    def hops_up_to(self, version: int) -> dict[int, tuple[Change, ...]]:
        return {number: changes for number, changes in self.hops().items() if number <= version}

    @cached_property
    def written_hops(self) -> dict[int, tuple[Change, ...]]:
        """Return the changes that writers and callers have declared, which say what stored events mean."""
        _, writers, owners = self._by_rank
        return {version: changes for party in (*writers, *owners) for version, changes in party.spec.changes.items()}

    @cached_property
    def highest_version(self) -> int:
        """Return the highest version that has been written, or for which somebody has declared changes."""
        return max((*self.hops(), *(party.spec.version for party in self.history if party.role == "writes")), default=0)

    def is_only_called(self, version: int) -> bool:
        """Return whether no agent or publisher writes this version, so that only callers and JSON bring it."""
        return not any(party.role == "writes" and party.spec.version == version for party in self.history)

    @cached_property
    def sunsets(self) -> dict[int, date]:
        owners = [party for party in self.current if party.role == "writes" and party.owner == self.owner]
        return {version: day for party in owners for version, day in party.spec.deprecated.items()}

    def schemas_of(self, version: int) -> list[Schema]:
        """Return what the current models of an event version accept, or if there are none, what earlier ones did."""
        current, every = (
            {party.spec.digest: party.spec.accepts for party in parties if party.spec.version == version}
            for parties in (self.current, self.history)
        )
        return list((current or every).values())

    def writers_of(self, version: int) -> list[Party]:
        """Return the parties whose schemas an event of this version may have been written with.

        If the version has no writer, its readers stand in, because JSON from outside is checked against a reader's
        schema.
        """
        found = [party for party in self.history if party.spec.version == version]
        written = [party for party in found if party.role == "writes"]
        return written or [Party(name=party.name, owner=None, spec=party.spec.as_writer()) for party in found]

    def kin(self, writer: Party) -> list[EventSpec]:
        """Return the specs that the same agent, program or team has written, oldest first."""
        return [
            party.spec
            for party in self.history
            if party.role == "writes"
            and (
                (party.name, party.program) == (writer.name, writer.program)
                or (party.owner and party.owner == writer.owner)
            )
        ]

    def before(self, writer: Party) -> list[EventSpec]:
        """Return those of its kin that came before this writer's spec."""
        earlier = itertools.takewhile(lambda spec: spec.digest != writer.spec.digest, self.kin(writer))
        return [spec for spec in earlier if spec.version <= writer.spec.version]


class Lineages:
    """This class maps each event type's name to its `Lineage`, which it builds on first use."""

    def __init__(self, history: Iterable[Party], current: Iterable[Party]) -> None:
        self._history, self._current = by_type(history), by_type(current)
        self._made: dict[str, Lineage] = {}

    def __getitem__(self, event_type: str) -> Lineage:
        if event_type not in self._made:
            self._made[event_type] = Lineage(self._history.get(event_type, []), self._current.get(event_type, []))
        return self._made[event_type]

    @property
    def names(self) -> list[str]:
        return sorted({*self._history, *self._current})


def by_type(parties: Iterable[Party]) -> dict[str, list[Party]]:
    grouped = defaultdict(list)
    for party in parties:
        grouped[party.spec.name].append(party)
    return grouped
