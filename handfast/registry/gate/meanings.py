"""The gate's check that an event version means one thing for everybody.

Stored events and deployed readers cannot be told that a version has a new meaning. A change of shape shows when
schemas are compared, but a change of unit does not, so it has to be found by comparing the declarations.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from handfast.contracts.versions.changes import Change, as_code
from handfast.core.lineage import Lineage
from handfast.core.snapshot import Party, declarations_in
from handfast.registry.gate.advice import note_on
from handfast.registry.gate.findings import Affected, Finding
from handfast.registry.gate.proposal import Proposal
from handfast.registry.gate.suggestions import guess_changes
from handfast.registry.losses import alters_values, are_the_same, disagreements


class _Conflict(NamedTuple):
    version: int
    other: Party
    """This party has given the version another meaning."""


class Meanings:
    def __init__(self, proposal: Proposal, event_type: str) -> None:
        before = proposal.before[event_type]
        as_json = [party for party in proposal.stored if party.is_a_request and party.spec.name == event_type]
        self._proposal, self._event_type = proposal, event_type
        self._before = Lineage([*as_json, *before.history], before.current)
        self._storing = [party for party in self._before.history if party.stores_events]
        self._present = proposal.present.get(event_type, [])

    def findings(self, party: Party) -> Iterator[Finding]:
        """`party` is a declaration of an agent or a publisher that has changed."""
        old = self._proposal.old.get(party.name) if party.owner else None
        were = [one for one in (declarations_in(old) if old else ()) if one.spec.name == self._event_type]
        for version, other in (*self._of_its_changes(party), *self._of_what_it_leaves_unsaid(party, were)):
            theirs = other.spec.changes.get(version)
            said = "has used it with no declared changes" if theirs is None else f"has declared it as {list(theirs)!r}"
            unsaid = "" if version in party.spec.changes else " This model declares none for it."
            finding = Finding(
                id=f"version:{self._event_type}:{version}:{party.name}",
                verdict="breaking",
                agent=party.name,
                message=f"{self._event_type}: version {version} is taken. {other} {said}.{unsaid}",
                fix=self._fix(party, version, other),
                note=note_on(other) if other.use else None,
                affects=[Affected.of(party if other.stores_events else other)],
                event=self._event_type,
                is_a_cause=True,
            )
            declared = party.spec.changes.get(version)
            if any(one.spec.version >= version and one.spec.changes.get(version) == declared for one in were):
                finding.as_known()
            yield finding

    def _of_its_changes(self, party: Party) -> Iterator[_Conflict]:
        standing, others = self._before.written_hops, [one for one in self._present if one.name != party.name]
        for version, changes in party.spec.changes.items():
            if version in standing:
                if _differs(party, version, standing[version]):
                    yield _Conflict(version, self._declarer(version, standing[version]))
                continue
            known = self._before.hops().get(version, ())
            is_news = not are_the_same(changes, known) and alters_values([*changes, *known])
            for other in (*others, *self._storing):
                if version not in other.spec.changes:
                    if is_news and other.spec.version >= version and not self._only_now_reads(other, version):
                        yield _Conflict(version, other)
                elif other.role == "writes":  # It is deployed together with this one.
                    if _differs(party, version, other.spec.changes[version]):
                        yield _Conflict(version, other)
                # Each reader goes by its own declaration, and the latest serves those that have none.
                elif (party.stores_events or is_news) and _differs(other, version, changes):
                    yield _Conflict(version, other)

    def _only_now_reads(self, party: Party, version: int) -> bool:
        """A reader that moves to a version in the same deploy as its declaration has never known another meaning."""
        changed = party.name in self._proposal.changed and not party.use and not party.stores_events
        earlier = (
            *self._before.current,
            *(one for old in self._proposal.older_replicas for one in declarations_in(old)),
        )
        own = (one.spec for one in earlier if one.name == party.name and one.spec.name == self._event_type)
        return changed and all(spec.version < version for spec in own)

    def _of_what_it_leaves_unsaid(self, party: Party, were: Sequence[Party]) -> Iterator[_Conflict]:
        """Whoever stores a version takes on its registered changes. That is safe only while they are plain to see."""
        contract = self._proposal.new.get(party.name) if party.owner else None
        if not party.stores_events or (contract and contract.flow):
            return
        lineage = self._proposal.after[self._event_type]
        own = [one for one in self._storing if one.name == party.name and one.spec.digest == party.spec.digest]
        own += [one for one in (*were, *self._before.current) if one.name == party.name and one.stores_events]
        others = [one for one in self._present if one.name != party.name]
        if party.is_a_request:  # The agent that is called shows its version to its callers.
            own += [one for one in others if not one.is_a_request]
        else:  # So does the type's owner, to anybody else who writes it.
            writers = (one for one in (*self._before.current, *others) if one.role == "writes")
            own += [one for one in writers if one.owner and one.owner == lineage.owner]
        in_sight = max((one.spec.version for one in own), default=0)
        for version, changes in lineage.hops_up_to(party.spec.version).items():
            if version > in_sight and version not in party.spec.changes and alters_values(changes):
                yield _Conflict(version, self._declarer(version, changes))

    def _declarer(self, version: int, changes: Sequence[Change]) -> Party:
        parties = (*self._before.history, *self._present, *self._proposal.after[self._event_type].history)
        return next(party for party in parties if party.spec.changes.get(version) == changes)

    def _fix(self, party: Party, version: int, other: Party) -> str:
        spec, history = party.spec, self._proposal.after[self._event_type].history
        free = max(self._before.highest_version, other.spec.version, version) + 1
        hops = {number: made for number, made in (self._before.hops() | other.spec.changes).items() if number < free}
        hops.setdefault(version, ())
        if party.role == "reads" and not party.is_a_request:
            return f"include the registered {as_code(hops)}. For anything else, use version {free} or a @converter."
        latest = next((one for one in reversed(history) if one.spec.version == free - 1 and one.spec != spec), other)
        if latest.role == "writes" and not alters_values([*spec.changes.get(version, ()), *hops[version]]):
            hops[free] = tuple(guess_changes(latest.spec, spec))
            return f"use version {free}. If the meanings are unchanged, declare it with version={free}, {as_code(hops)}"
        return (
            f"if this model means the same, give it {as_code(hops)}. Otherwise use version {free}: "
            f"keep those changes, and add what differs from version {free - 1}."
        )


def _differs(party: Party, version: int, changes: Sequence[Change]) -> bool:
    """A writer declares all of a version's changes. Anybody else may leave out those of the fields that it lacks."""
    if party.role == "writes":
        return not are_the_same(party.spec.changes[version], changes)
    return bool(disagreements(party.spec, {version: changes}))
