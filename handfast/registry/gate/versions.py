"""The gate's checks of versions: who may add one, that its changes fit, and who should move to a newer one."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from datetime import date

from handfast.contracts.contract import Contract, EventSpec
from handfast.contracts.versions.changes import Change, MapValues, Scale, route
from handfast.contracts.versions.edits import Cast, Drop, Relocate, parse_path, path_text
from handfast.contracts.versions.reshape import reshape, values_at
from handfast.core.lineage import Lineage
from handfast.core.snapshot import Party, writers_in
from handfast.registry.fit import misfits
from handfast.registry.gate.findings import Affected, Finding
from handfast.registry.gate.meanings import Meanings
from handfast.registry.gate.proposal import Proposal


def version_findings(proposal: Proposal, event_type: str, today: date) -> Iterator[Finding]:
    changed = [party for party in proposal.publishers if party.spec.name == event_type]
    for name, parties in itertools.groupby(proposal.declarations.get(event_type, ()), key=lambda party: party.name):
        contract, own = proposal.new[name], list(parties)
        yield from _sunsets(contract, own, proposal, today)
        yield from _newer(contract, own, proposal)
        if contract.name in proposal.changed:
            changed += own
            for writer in (party for party in writers_in(contract) if party.spec.name == event_type):
                yield from _of_ownership(writer, proposal.after[event_type])
    if changed := [party for party in changed if party.spec.version > 1]:
        meanings = Meanings(proposal, event_type)
        for party in changed:
            yield from meanings.findings(party)
            yield from _of_new_changes(party, proposal)


def _of_ownership(writer: Party, lineage: Lineage) -> Iterator[Finding]:
    """Only a type's owner adds versions."""
    spec, owner = writer.spec, lineage.owner
    highest = max(party.spec.version for party in lineage.history if party.role == "writes" and party.owner == owner)
    if owner != writer.owner and spec.version > highest:
        yield Finding(
            id=f"owner:{spec.name}:{writer.name}",
            verdict="breaking",
            agent=writer.name,
            message=f"team {owner} owns the versions of {spec.name}, and has no such v{spec.version}.",
            fix=f"write its v{highest}, which `handfast pull` gives, or ask it for a new one.",
            event=spec.name,
            stops="a change",  # On a new mesh, the first to produce it is whoever started first.
        )


def _of_new_changes(party: Party, proposal: Proposal) -> Iterator[Finding]:
    """Changes that nobody has registered must fit the models on both sides. One with a wrong path would do nothing."""
    spec, lineage = party.spec, proposal.after[party.spec.name]
    known = proposal.before[spec.name].hops()
    for version in (number for number, changes in spec.changes.items() if known.get(number) != changes):
        old = next((one for one in reversed(lineage.before(party)) if one.version == version - 1), None)
        problems = _wrong_changes(old, spec) if old and party.role == "writes" and version == spec.version else []
        new = [change for change in spec.changes[version] if change not in known.get(version, ())]
        missing = problems or [
            (path, f"there is no field {path}.") for path in _idle_paths(party, version, new, proposal)
        ]
        for path, problem in missing:
            yield Finding(
                id=f"changes:{spec.name}:{path}",
                verdict="breaking",
                agent=party.name,
                message=f"the changes of {spec.name} v{version} do not lead to it from v{version - 1}: {problem}",
                fix="correct changes=. A path has JSON keys, so use a field's alias, and after a Rename its new name.",
                event=spec.name,
                path=path,
            )


def _idle_paths(party: Party, version: int, changes: Sequence[Change], proposal: Proposal) -> Iterator[str]:
    """Yield the paths of the changes of values that find nothing to work on, in this model or in any older one."""
    spec, lineage = party.spec, proposal.after[party.spec.name]
    hops, contract = lineage.hops() | spec.changes, proposal.new.get(party.name)
    older = [one.spec for one in lineage.history if one.spec.version < version]
    # A subscriber may have only some fields, and so may declare a change of one that it lacks.
    is_whole = party.role == "writes" or (contract is not None and not contract.subscribes and spec == contract.input)
    way_back = route(hops, spec.version, version - 1)
    idle = reshape(spec.emits, way_back).idle
    dropped = {edit.path for edit in route(hops, version - 1, spec.version) if isinstance(edit, Drop)}
    moved = {edit.source for edit in route(hops, version - 1, version) if isinstance(edit, Relocate)}
    for change in (one for one in changes if isinstance(one, Scale | MapValues)):
        [up], [down] = change.up(), change.down()
        if down not in idle or any(up.path[: len(path)] == path for path in dropped):
            continue
        is_idle_in = [up in reshape(one.emits, route(hops, one.version, version)).idle for one in older]
        if all(is_idle_in) and (is_whole or older or up.path in moved):
            yield path_text(up.path)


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
