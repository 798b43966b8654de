"""The gate's checks of versions: who may add one, that it keeps its meaning, and that flows know of newer ones."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from datetime import date

from handfast.contracts.contract import Contract, EventSpec
from handfast.contracts.versions.changes import Change, MapValues, as_code, route
from handfast.contracts.versions.edits import Cast, Relocate, parse_path, path_text
from handfast.contracts.versions.reshape import reshape, values_at
from handfast.core.lineage import Lineage
from handfast.core.snapshot import Party, callers_in, party_of, readers_in, writers_in
from handfast.registry.fit import misfits
from handfast.registry.gate.advice import note_on
from handfast.registry.gate.findings import Affected, Finding
from handfast.registry.gate.proposal import Proposal
from handfast.registry.gate.suggestions import guess_changes
from handfast.registry.losses import alters_values, are_the_same, disagreements


def version_findings(proposal: Proposal, event_type: str, today: date) -> Iterator[Finding]:
    mine = [party for party in proposal.publishers if party.spec.name == event_type]
    for contract in proposal.contracts:
        own = [party for party in _declarations_in(contract) if party.spec.name == event_type]
        yield from _sunsets(contract, own, proposal, today)
        yield from _newer(contract, own, proposal)
        if contract.name in proposal.changed:
            mine += own
            for writer in (party for party in writers_in(contract) if party.spec.name == event_type):
                yield from _of_a_writer(writer, proposal)
    for party in mine:
        yield from _Meanings(proposal, event_type).findings(party)


def _declarations_in(contract: Contract) -> list[Party]:
    """An answer that only callers see has versions too."""
    written = (Party(name=contract.name, owner=contract.owner, spec=spec) for spec in contract.writes)
    return [*written, *readers_in(contract), *callers_in(contract)]


class _Meanings:
    """A version means one thing for everybody, because stored events and deployed readers cannot be told otherwise."""

    def __init__(self, proposal: Proposal, event_type: str) -> None:
        before, stored = proposal.before[event_type], [one for one in proposal.stored if one.spec.name == event_type]
        self._proposal, self._before = (
            proposal,
            Lineage([*(one for one in stored if one.is_a_request), *before.history], before.current),
        )
        self._flows = {name for name, contract in proposal.new.items() if contract.flow}
        contracts = (*proposal.new.values(), *proposal.older_replicas)
        parties = [party for contract in contracts for party in _declarations_in(contract)]
        parties += [
            party_of(use, spec, "reads", user)
            for use, user in proposal.uses
            for spec in use.models
            if use.kind != "publishes"
        ]
        self._readers = [party for party in parties if party.role == "reads" and party.spec.name == event_type]
        self._writers = [party for party in parties if party.role == "writes" and party.spec.name == event_type]

    def findings(self, party: Party) -> Iterator[Finding]:
        old = self._proposal.old.get(party.name) if party.owner else None
        were = [one.spec for one in (_declarations_in(old) if old else ()) if one.spec.name == party.spec.name]
        for version, message, other in self._of_a_writer(party) if party.role == "writes" else self._of_a_reader(party):
            finding = Finding(
                id=f"version:{party.spec.name}:{version}:{party.name}",
                verdict="breaking",
                agent=party.name,
                message=f"{party.spec.name}: {message}",
                fix=self._fix(party, version, other),
                note=note_on(other) if other.use else None,
                affects=[Affected.of(other if other.role == "reads" else party)],
                event=party.spec.name,
                is_a_cause=True,
            )
            declared = party.spec.changes.get(version)
            if any(spec.version >= version and spec.changes.get(version) == declared for spec in were):
                finding.as_known()
            yield finding

    def _of_a_writer(self, writer: Party) -> Iterator[tuple[int, str, Party]]:
        spec, standing = writer.spec, self._before.written_hops
        earlier = [one for one in self._before.history if one.stores_events]
        for version in sorted(self._proposal.after[spec.name].hops()):
            changes = spec.changes.get(version)
            if changes is not None and version in standing and not are_the_same(changes, standing[version]):
                first = next(one for one in reversed(earlier) if one.spec.changes.get(version) == standing[version])
                yield version, _taken(version, first), first
            elif changes is not None and version not in standing:
                yield from self._of_a_first_declaration(writer, version, earlier)
            elif version <= spec.version and version not in standing and writer.name not in self._flows:
                for reader in (one for one in self._readers if alters_values(one.spec.changes.get(version, ()))):
                    if not any(version in one.spec.changes for one in self._writers):
                        yield version, f"{_taken(version, reader)} This model declares none.", reader

    def _of_a_first_declaration(
        self, writer: Party, version: int, earlier: list[Party]
    ) -> Iterator[tuple[int, str, Party]]:
        changes = writer.spec.changes[version]
        for other in (*self._readers, *(one for one in self._writers if one.name != writer.name)):
            if disagreements(other.spec, {version: changes}):
                yield version, _taken(version, other), other
        if alters_values(changes) and not are_the_same(changes, self._before.hops().get(version, ())):
            for other in [one for one in earlier if one.spec.version == version and one.name not in self._flows][-1:]:
                yield version, f"version {version} is taken. {other} has written it with no declared changes.", other

    def _of_a_reader(self, reader: Party) -> Iterator[tuple[int, str, Party]]:
        history = [*self._before.history, *self._writers]
        standing = self._before.written_hops | {
            n: made for one in self._writers for n, made in one.spec.changes.items()
        }
        for version in disagreements(reader.spec, standing):
            first = next(one for one in reversed(history) if one.stores_events and version in one.spec.changes)
            yield version, _taken(version, first), first
        # A reader's declaration serves the other readers too, where no writer has made one.
        for version, changes in reader.spec.changes.items():
            known = self._before.hops().get(version, ())
            if version in standing or are_the_same(changes, known) or not alters_values([*changes, *known]):
                continue
            versions = {one.spec.version for one in history if one.role == "writes"}
            for other in (one for one in self._readers if one.name != reader.name):
                if disagreements(other.spec, {version: changes}):
                    yield version, _taken(version, other), other
                elif version not in other.spec.changes and any(
                    (one < version) != (other.spec.version < version) for one in versions
                ):
                    yield version, f"these changes for version {version} would alter what {other} reads now.", other

    def _fix(self, party: Party, version: int, other: Party) -> str:
        spec, lineage = party.spec, self._proposal.after[party.spec.name]
        if party.role == "reads":
            return f"declare the changes that `handfast versions {spec.name}` shows, or none, or write a @converter."
        free = max(self._before.highest_version, other.spec.version, version) + 1
        hops = {n: made for n, made in (self._before.hops() | other.spec.changes).items() if n < free}
        latest = next(
            (one for one in reversed(lineage.history) if one.spec.version == free - 1 and one.spec != spec), other
        )
        if latest.role == "writes" and not alters_values([*spec.changes.get(version, ()), *hops.get(version, ())]):
            hops[free] = tuple(guess_changes(latest.spec, spec))
            return f"use version {free}. If the meanings are unchanged, declare it with version={free}, {as_code(hops)}"
        return f"use version {free}. Keep {as_code(hops)}, and add what has changed since version {free - 1}."


def _taken(version: int, first: Party) -> str:
    return f"version {version} is taken. {first} has declared it as {list(first.spec.changes[version])!r}."


def _of_a_writer(writer: Party, proposal: Proposal) -> Iterator[Finding]:
    """Only a type's owner adds versions, and the changes that it declares must fit the models on both sides."""
    spec, before, after = writer.spec, proposal.before[writer.spec.name], proposal.after[writer.spec.name]
    if after.owner != writer.owner:
        highest = max(
            party.spec.version for party in after.history if party.role == "writes" and party.owner == after.owner
        )
        if spec.version > highest:
            yield Finding(
                id=f"owner:{spec.name}:{writer.name}",
                verdict="breaking",
                agent=writer.name,
                message=f"team {after.owner} owns the versions of {spec.name}, and has no such v{spec.version}.",
                fix=f"write its v{highest}, which `handfast pull` gives, or ask it for a new one.",
                event=spec.name,
                stops="a change",  # On a new mesh, the first to produce it is whoever started first.
            )
        return
    old = next((known for known in reversed(after.before(writer)) if known.version == spec.version - 1), None)
    if old and spec.version in spec.changes and before.hops().get(spec.version) != spec.changes[spec.version]:
        for path, problem in _wrong_changes(old, spec):
            yield Finding(
                id=f"changes:{spec.name}:{path}",
                verdict="breaking",
                agent=writer.name,
                message=f"the changes of {spec.type} do not lead to it from v{old.version}: {problem}",
                fix="correct changes=. Its paths are JSON keys, so where a field has an alias, use that.",
                event=spec.name,
                path=path,
            )


def _wrong_changes(old: EventSpec, spec: EventSpec) -> list[tuple[str, str]]:
    edits = route(spec.changes, old.version, spec.version)
    # A cast that fails for some old values matters only to a reader of old events, and is found there.
    touched = {path_text(edit.path) for edit in edits if not isinstance(edit, Cast)}
    idle = [edit.source if isinstance(edit, Relocate) else edit.path for edit in reshape(old.emits, edits).idle]
    backwards = reshape(spec.emits, route(spec.changes, spec.version, old.version)).idle
    idle += [edit.source for edit in backwards if isinstance(edit, Relocate)]
    problems = [(path_text(path), f"there is no field {path_text(path)}.") for path in idle]
    found = [] if idle else misfits(old, spec, spec.changes)
    problems += [(one.path, one.message) for one in found if one.verdict == "breaking" and one.path in touched]
    return [*problems, *_merged_values(old, spec.changes[spec.version])]


def _merged_values(old: EventSpec, changes: Sequence[Change]) -> Iterator[tuple[str, str]]:
    """A value that another was mapped to, and that stays itself too, must not go back to the other."""
    for position, change in enumerate(changes):
        if isinstance(change, MapValues):
            before = reshape(old.emits, route({2: changes[:position]}, 1, 2)).schema
            stays = values_at(before, parse_path(change.path))
            for new, former in change.back:
                if new != former and new in stays and new not in [mapped for mapped, _ in change.forward]:
                    yield change.path, f"old readers would get {former!r} for {new!r}. Add back={{{new!r}: {new!r}}}."


def _sunsets(contract: Contract, own: list[Party], proposal: Proposal, today: date) -> Iterator[Finding]:
    for spec in {party.spec.type: party.spec for party in own}.values():
        lineage = proposal.after[spec.name]
        if sunset := lineage.sunsets.get(spec.version):
            yield Finding(
                id=f"sunset:{spec.name}:{contract.name}",
                verdict="breaking" if today >= sunset else "warning",
                agent=contract.name,
                message=f"{contract.name} uses {spec.type}, which team {lineage.owner} deprecates: sunset {sunset}.",
                fix=f"move to the current version, which `handfast pull {spec.name}` gives.",
                affects=[Affected.of(contract)],
                event=spec.name,
                stops="a change",
            )


def _newer(flow: Contract, own: list[Party], proposal: Proposal) -> Iterator[Finding]:
    """A flow stays with its versions until its author moves it, so the author has to hear of a newer one."""
    if not (flow.flow and own):
        return
    name, used = own[0].spec.name, min(party.spec.version for party in own)
    callees = filter(None, map(proposal.by_any_name.get, flow.called))
    specs = [party.spec for party in proposal.after[name].current if party.role == "writes"]
    specs += [party.spec for party in proposal.lingering.get(name, ()) if party.role == "writes"]
    specs += [spec for callee in callees for spec in (callee.input, *callee.outputs) if spec.name == name]
    if (newest := max((spec.version for spec in specs), default=0)) > used:
        yield Finding(
            id=f"newer:{name}:{flow.name}",
            verdict="warning",
            agent=flow.name,
            message=f"the flow {flow.name} uses {name} v{used}, and there is a newer version, v{newest}.",
            fix=f"none is needed, since events are converted. To move, write {name}@{newest} and adapt the flow.",
            event=name,
        )
