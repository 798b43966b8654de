"""A mesh as it is, and as it would be once some contracts are deployed."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

from handfast.contracts.contract import Contract, EventSpec
from handfast.core.catalog import Catalog
from handfast.core.lineage import Lineages, by_type
from handfast.core.records import Deployed
from handfast.core.snapshot import (
    Party,
    Snapshot,
    callers_in,
    declarations_in,
    parties_in,
    party_of,
    readers_in,
    writers_in,
)
from handfast.core.uses import Use, loaded_models


@dataclass
class Proposal:
    given: Snapshot
    contracts: Sequence[Contract] = ()
    publishers: Sequence[Party] = ()
    removed: frozenset[str] = frozenset()
    running: Sequence[Contract] = ()
    """Replicas that are alive run these contracts, which are not current or would no longer be."""
    stored: Sequence[Party] = ()
    """These are the writers of stored events for which a step is still owed."""
    elsewhere: frozenset[str] = frozenset()
    """The checked files declare these agents too, which were not picked, and so are not gone."""
    returning: frozenset[str] = frozenset()
    """These checked agents return to a contract that they have had before."""
    at_once: bool = False
    """The contracts start together in one process, so there is no order to choose among them."""

    @cached_property
    def _renames(self) -> dict[str, str]:
        return self.given.renames_by(self.contracts)

    @cached_property
    def base(self) -> Snapshot:
        """Here an agent that is being renamed has its new name, and so is compared with its new contract."""
        return self.given.renamed(self._renames)

    @cached_property
    def old(self) -> dict[str, Contract]:
        return {contract.name: contract for contract in self.base.agents}

    @cached_property
    def new(self) -> dict[str, Contract]:
        kept = {name: contract for name, contract in self.old.items() if name not in self.removed}
        return kept | {contract.name: contract for contract in self.contracts}

    @cached_property
    def by_any_name(self) -> dict[str, Contract]:
        """This has the new contracts, each under every name by which others may call it."""
        return Snapshot(agents=tuple(self.new.values()), former_names=self.base.former_names).by_any_name

    @cached_property
    def checked(self) -> set[str]:
        return {contract.name for contract in self.contracts} | {party.name for party in self.publishers}

    @cached_property
    def changed(self) -> set[str]:
        known = {contract.name: contract.digest for contract in self.given.agents}
        return self.checked - {one.name for one in self.contracts if known.get(one.name) == one.digest}

    @cached_property
    def older_replicas(self) -> list[Contract]:
        return [one.but(name=self._renames.get(one.name, one.name)) for one in self.running]

    @cached_property
    def uses(self) -> list[tuple[Use, Contract | None]]:
        """This has each use that no contract declares, with its user's contract unless that is a client."""
        found = [(use, None if use.program else self.base.agent(use.user)) for use in self.base.uses]
        return [(use, user) for use, user in found if not (user and user.name in self.removed)]

    def models_before(self, name: str, event_type: str) -> list[EventSpec]:
        """Return the models of a type that an agent has read or called with until now, declared or not."""
        old = self.old.get(name)
        specs = [party.spec for party in (*readers_in(old), *callers_in(old))] if old else []
        specs += [spec for use, user in self.uses if user and user.name == name for spec in use.models]
        return [spec for spec in specs if spec.name == event_type]

    @cached_property
    def declarations(self) -> dict[str, list[Party]]:
        """By event type, these are the declarations of the checked contracts."""
        return by_type(party for contract in self.contracts for party in declarations_in(contract))

    @cached_property
    def present(self) -> dict[str, list[Party]]:
        """By event type, these are the models that will be deployed or in use after the change."""
        parties = [party for one in (*self.new.values(), *self.older_replicas) for party in declarations_in(one)]
        parties += [party_of(use, spec, "reads", user) for use, user in self.uses for spec in use.models]
        return by_type(parties)

    @cached_property
    def lingering(self) -> dict[str, list[Party]]:
        """By event type, these are the readers and writers that matter although no current contract has them."""
        parties = [
            *parties_in(self.older_replicas),
            *(one.renamed(self._renames) for one in self.stored if one.role == "writes"),
        ]
        for flow in self.base.flows_with_runs:  # Their runs have their inputs already.
            awaiting = (party for party in readers_in(flow) if party.spec in flow.context)
            parties += [party.model_copy(update={"has_runs": True}) for party in (*writers_in(flow), *awaiting)]
        for use, user in self.uses:
            if not use.callee:
                parties += [party_of(use, spec, "writes" if use.sends else "reads", user) for spec in use.models]
        return by_type(parties)

    @cached_property
    def _old_parties(self) -> list[Party]:
        return [*self._named_publishers, *parties_in(self.old.values())]

    @cached_property
    def _named_publishers(self) -> list[Party]:
        """A client with the default name counts through its uses, which lapse."""
        return [party for party in self.base.publishers if not party.program]

    @cached_property
    def before(self) -> Lineages:
        return Lineages(self.base.history, self._old_parties)

    @cached_property
    def after(self) -> Lineages:
        publishers = {(one.name, one.use, one.spec.name): one for one in (*self._named_publishers, *self.publishers)}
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
    """Return the baseline's agents that shared a file or a service with the checked code, and are no longer in it."""
    kept = {old.name for one in mine.agents for old in base.taken_over_by(one)}
    owners = {one.owner for one in mine.agents}
    teams_in: dict[str | None, set[str]] = {source: set() for source in mine.sources.values()}
    for one in base.agents:
        if one.name in kept and one.name in base.sources:
            teams_in.setdefault(base.sources[one.name], set()).add(one.owner)

    def is_removed(one: Contract) -> bool:
        teams = teams_in.get(base.sources.get(one.name))
        return teams is not None and (one.owner in owners or len(teams) > 1)

    return frozenset(one.name for one in base.agents if one.name not in kept and is_removed(one))


def as_loaded(uses: Sequence[Use], users: Collection[str]) -> tuple[Use, ...]:
    """Leave out the uses of these agents whose models are not in this process, which has the agents' new code."""

    def is_own(use: Use) -> bool:
        return use.user in users and not use.program

    loaded = loaded_models({spec.name for use in filter(is_own, uses) for spec in use.own_models})
    return tuple(use for use in uses if not is_own(use) or use.is_among(loaded))
