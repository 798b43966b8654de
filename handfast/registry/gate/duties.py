"""The gate's checks of what an agent owes others besides fitting data: its outputs, its codes, its fallbacks."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from datetime import date

from handfast.contracts import compat  # The prover loads on first use, so commands that only read start without it.
from handfast.contracts.contract import Contract, EventSpec
from handfast.contracts.errors import BUILT_IN
from handfast.contracts.versions.changes import Change, MapValues, route
from handfast.contracts.versions.edits import Cast, Relocate, parse_path, path_text
from handfast.contracts.versions.reshape import reshape, values_at
from handfast.core.snapshot import writers_in
from handfast.registry.fit import misfits
from handfast.registry.gate.findings import Affected, Finding
from handfast.registry.gate.proposal import Proposal


def duty_findings(proposal: Proposal, today: date) -> Iterator[Finding]:
    for contract in proposal.contracts:
        yield from _sunsets(contract, proposal, today)
        if contract.name in proposal.changed:
            yield from _fallbacks(contract, proposal)
            yield from _versions(contract, proposal)
            if old := proposal.old.get(contract.name):
                yield from _outputs(old, proposal)
                yield from _errors(old, contract)
    for name in sorted(proposal.removed):
        yield from _removal(proposal.old[name], proposal)


def _removal(old: Contract, proposal: Proposal) -> Iterator[Finding]:
    callers = [Affected.of(other) for other in proposal.new.values() if old.name in other.fallbacks + other.called]
    yield Finding(
        id=f"removed:{old.name}",
        verdict="breaking" if callers else "warning",
        agent=old.name,
        message=f"the agent {old.name} is gone from the code{', and is still called' if callers else ''}.",
        fix="have its callers name another first."
        if callers
        else f"run `handfast retire {old.name}`, or runs wait for it.",
        affects=callers,
    )
    yield from _outputs(old, proposal)


def _outputs(old: Contract, proposal: Proposal) -> Iterator[Finding]:
    for name in sorted({party.spec.name for party in writers_in(old)}):
        parties = proposal.after[name].current
        readers = [Affected.of(party) for party in parties if party.role == "reads"]
        unseen = not proposal.base.whole_mesh and all(party.role == "writes" for party in proposal.before[name].current)
        if len(readers) == len(parties) and (readers or unseen):
            yield Finding(
                id=f"no-producer:{name}",
                verdict="breaking",
                agent=old.name,
                message=f"{old.name} no longer produces {name}, and nothing else does.",
                fix="keep producing it until its readers have moved on.",
                affects=readers,
                event=name,
                stops_a_start=False,
            )


def _errors(old: Contract, new: Contract) -> Iterator[Finding]:
    """Codes and details are read by callers, people and notifiers, none of which is registered."""
    now = {error.code: error for error in new.errors}
    for error in (error for error in old.errors if error.code not in BUILT_IN):
        problems = [("breaking", "", "it is no longer declared.", None)]
        if error.code in now:
            detail = {key: value for key, value in error.detail.items() if key != "additionalProperties"}
            found = (
                compat.compare_stored(now[error.code].detail, detail).findings
                if now[error.code].detail != error.detail
                else ()
            )
            problems = [(one.verdict, one.path, one.message, one.example) for one in found]
        for verdict, path, message, example in problems:
            yield Finding(
                id=":".join(filter(None, ["error", new.name, error.code, path])),
                verdict=verdict,
                agent=new.name,
                message=f"the error {error.code} of {new.name}, for whoever handles it: {message}",
                fix="keep the code and its detail as they were, and add new ones beside them.",
                path=path,
                example=example,
                stops_a_start=False,
            )


def _fallbacks(contract: Contract, proposal: Proposal) -> Iterator[Finding]:
    for caller, cause, fix in fallback_problems(contract, proposal.new):
        identity, affects = f"fallback:{caller.name}:{contract.name}", [Affected.of(caller)]
        yield Finding(id=identity, verdict="breaking", agent=contract.name, message=cause, fix=fix, affects=affects)
    known = proposal.old[contract.name].fallbacks if contract.name in proposal.old else []
    for name in (name for name in contract.fallbacks if name not in proposal.new and name not in proposal.removed):
        yield Finding(
            id=f"fallback:{contract.name}:{name}",
            verdict="breaking" if proposal.old and name not in known else "warning",
            agent=contract.name,
            message=f"{contract.name} falls back to {name}, and there is no such agent.",
            fix=f"deploy {name} first, or correct the name.",
            affects=[Affected.of(contract)],
            stops_a_start=False,
        )


def _versions(contract: Contract, proposal: Proposal) -> Iterator[Finding]:
    """Only a type's owner adds versions, and the changes that it declares must fit the models on both sides."""
    for writer in writers_in(contract):
        spec, before, after = writer.spec, proposal.before[writer.spec.name], proposal.after[writer.spec.name]
        if after.owner != contract.owner:
            owned = [
                party.spec.version for party in after.history if party.role == "writes" and party.owner == after.owner
            ]
            contradicts = any(after.hops()[number] != made for number, made in spec.changes.items())
            if spec.version > max(owned) or contradicts:
                yield Finding(
                    id=f"owner:{spec.name}:{contract.name}",
                    verdict="breaking",
                    agent=contract.name,
                    message=f"team {after.owner} owns the versions of {spec.name}, and has no such v{spec.version}.",
                    fix=f"write its v{max(owned)}, which `handfast pull` gives, or ask it for a new one.",
                    event=spec.name,
                    stops_a_start=contradicts,  # On a new mesh, the first to produce it is whoever started first.
                )
            continue
        old = next((known for known in reversed(after.before(writer)) if known.version == spec.version - 1), None)
        if old and spec.version in spec.changes and before.hops().get(spec.version) != spec.changes[spec.version]:
            edits = route(spec.changes, old.version, spec.version)
            # A cast that fails for some old values matters only to a reader of old events, and is found there.
            touched = {path_text(edit.path) for edit in edits if not isinstance(edit, Cast)}
            idle = [edit.source if isinstance(edit, Relocate) else edit.path for edit in reshape(old.emits, edits).idle]
            backwards = reshape(spec.emits, route(spec.changes, spec.version, old.version)).idle
            idle += [edit.source for edit in backwards if isinstance(edit, Relocate)]
            problems = [(path_text(path), f"there is no field {path_text(path)}.") for path in idle]
            found = [] if idle else misfits(old, spec, spec.changes)
            problems += [(one.path, one.message) for one in found if one.verdict == "breaking" and one.path in touched]
            problems += _merged_values(old, spec.changes[spec.version])
            for path, problem in problems:
                yield Finding(
                    id=f"changes:{spec.name}:{path}",
                    verdict="breaking",
                    agent=contract.name,
                    message=f"the changes of {spec.type} do not lead to it from v{old.version}: {problem}",
                    fix="correct changes=. Its paths are JSON keys, so where a field has an alias, use that.",
                    event=spec.name,
                    path=path,
                )


def _merged_values(old: EventSpec, changes: Sequence[Change]) -> Iterator[tuple[str, str]]:
    """A value that another was mapped to, and that stays itself too, must not go back to the other."""
    for position, change in enumerate(changes):
        if isinstance(change, MapValues):
            before = reshape(old.emits, route({2: changes[:position]}, 1, 2)).schema
            stays = values_at(before, parse_path(change.path))
            for new, former in change.back:
                if new != former and new in stays and new not in [mapped for mapped, _ in change.forward]:
                    yield change.path, f"old readers would get {former!r} for {new!r}. Add back={{{new!r}: {new!r}}}."


def _sunsets(contract: Contract, proposal: Proposal, today: date) -> Iterator[Finding]:
    for spec in {spec.type: spec for spec in contract.reads + contract.writes}.values():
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
                stops_a_start=False,
            )


def fallback_problems(contract: Contract, others: Mapping[str, Contract]) -> Iterator[tuple[Contract, str, str]]:
    """Yield the caller, the cause and the fix for each fallback that cannot work and that the contract has, or is.

    A fallback that is not registered yet is not a problem.
    """
    contracts = {**others, contract.name: contract}
    pairs = [(contract, contracts[name]) for name in contract.fallbacks if name in contracts]
    pairs += [(other, contract) for other in contracts.values() if contract.name in other.fallbacks]
    for caller, fallback in pairs:
        start = f"{fallback.name} cannot be the fallback of {caller.name}:"
        outputs = sorted(spec.name for spec in caller.outputs)
        if fallback.join:
            yield caller, f"{start} it is a join.", "Name an agent."
        elif fallback.input.name != caller.input.name:
            yield caller, f"{start} it takes {fallback.input.name}.", f"Make it take {caller.input.name}."
        elif not any(spec.name in outputs for spec in fallback.outputs) and not (
            fallback.may_return_none and caller.may_return_none
        ):
            yield (
                caller,
                f"{start} it returns nothing that {caller.name} may.",
                f"Make it return {' or '.join(outputs) or None}.",
            )
    if cycle := _way_back(contract.name, contracts):
        yield contract, f"the fallbacks {' → '.join(cycle)} form a cycle.", "Remove one of them."


def _way_back(start: str, contracts: Mapping[str, Contract]) -> list[str] | None:
    paths, seen = [[start]], set()
    while paths:
        path = paths.pop(0)
        for name in contracts[path[-1]].fallbacks if path[-1] in contracts else ():
            if name == start:
                return [*path, name]
            if name not in seen:
                seen.add(name)
                paths.append([*path, name])
    return None
