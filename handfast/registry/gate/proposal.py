"""A mesh as it is, and as it would be once some contracts are deployed."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from handfast.contracts.contract import Contract
from handfast.core.catalog import Catalog
from handfast.core.lineage import Lineages
from handfast.core.records import Deployed
from handfast.core.snapshot import Party, Snapshot, parties_in


@dataclass
class Proposal:
    base: Snapshot
    contracts: Sequence[Contract] = ()
    publishers: Sequence[Party] = ()
    removed: frozenset[str] = frozenset()
    lingering: Sequence[Party] = ()
    """Models that are not current and still matter: older replicas', and those of stored events that are owed."""
    at_once: bool = False
    """The contracts start together in one process, so there is no order to choose among them."""

    @cached_property
    def old(self) -> dict[str, Contract]:
        return {contract.name: contract for contract in self.base.agents}

    @cached_property
    def new(self) -> dict[str, Contract]:
        kept = {name: contract for name, contract in self.old.items() if name not in self.removed}
        return kept | {contract.name: contract for contract in self.contracts}

    @cached_property
    def checked(self) -> set[str]:
        return {contract.name for contract in self.contracts} | {party.name for party in self.publishers}

    @cached_property
    def changed(self) -> set[str]:
        same = {one.name for one in self.contracts if one.name in self.old and self.old[one.name].digest == one.digest}
        return self.checked - same

    @cached_property
    def _old_parties(self) -> list[Party]:
        return [*self.base.publishers, *parties_in(self.old.values())]

    @cached_property
    def before(self) -> Lineages:
        return Lineages(self.base.history, self._old_parties)

    @cached_property
    def after(self) -> Lineages:
        publishers = {(party.name, party.spec.name): party for party in (*self.base.publishers, *self.publishers)}
        current = [*publishers.values(), *parties_in(self.new.values())]
        current.sort(key=lambda party: party.name in self.changed)  # What is declared now is the latest word.
        return Lineages([*self.base.history, *self._old_parties], current)

    @cached_property
    def old_wiring(self) -> Catalog:
        return Catalog([Deployed(at=0, contracts=tuple(self.old.values()))])

    @cached_property
    def new_wiring(self) -> Catalog:
        return Catalog([Deployed(at=0, contracts=tuple(self.new.values()))])


def removed_agents(base: Snapshot, mine: Snapshot) -> frozenset[str]:
    """The baseline's agents that the checked code no longer has, as opposed to those that live somewhere else.

    One is taken for removed if it shared a file or service with a checked agent, or if a new one does its job.
    """
    names, owners = {one.name for one in mine.agents}, {one.owner for one in mine.agents}
    known = {one.name for one in base.agents}
    successors = {_job(one) for one in mine.agents if one.name not in known}
    teams_in: dict[str | None, set[str]] = {source: set() for source in mine.sources.values()}
    for one in base.agents:
        if one.name in names and one.name in base.sources:
            teams_in.setdefault(base.sources[one.name], set()).add(one.owner)

    def is_removed(one: Contract) -> bool:
        teams = teams_in.get(base.sources.get(one.name))
        return _job(one) in successors or (teams is not None and (one.owner in owners or len(teams) > 1))

    return frozenset(one.name for one in base.agents if one.name not in names and is_removed(one))


def _job(contract: Contract) -> object:
    return contract.owner, contract.subscribes, contract.input.name, frozenset(spec.name for spec in contract.outputs)
