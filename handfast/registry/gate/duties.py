"""The gate's checks of what an agent owes others besides fitting data: its outputs, its codes, its fallbacks."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from handfast.contracts import compat  # The prover loads on first use, so commands that only read start without it.
from handfast.contracts.contract import Contract
from handfast.contracts.errors import BUILT_IN
from handfast.core.snapshot import writers_in
from handfast.registry.gate.advice import note_on
from handfast.registry.gate.calls import callers_of, links_to
from handfast.registry.gate.findings import Affected, Finding
from handfast.registry.gate.proposal import Proposal


def duty_findings(proposal: Proposal) -> Iterator[Finding]:
    for contract in (one for one in proposal.contracts if one.name in proposal.changed):
        yield from _fallbacks(contract, proposal)
        if old := proposal.old.get(contract.name):
            yield from _outputs(old, proposal)
            yield from _errors(old, contract, proposal)
    for name in sorted(proposal.removed):
        yield removal(proposal.old[name], callers_of(name, proposal))
        yield from _outputs(proposal.old[name], proposal)


def removal(old: Contract, callers: list[Affected]) -> Finding:
    retiring = f"run `handfast retire {old.name}`, or runs wait for it."
    return Finding(
        id=f"removed:{old.name}",
        verdict="breaking" if callers else "warning",
        agent=old.name,
        message=f"the agent {old.name} is gone from the code{', and is still called' if callers else ''}.",
        fix=f'if it has a new name, give that agent formerly="{old.name}". Otherwise '
        + ("have its callers name another first." if callers else retiring),
        affects=callers,
        stops="only CI",  # It stays registered, and a service cannot know whether another one now runs it.
    )


def _outputs(old: Contract, proposal: Proposal) -> Iterator[Finding]:
    for name in sorted({party.spec.name for party in writers_in(old)}):
        others = [
            party
            for party in proposal.lingering.get(name, ())
            if party.use or (party.has_runs and party.role == "reads")
        ]
        served = {one.name for one in proposal.new.values() if one.join and name in one.join.external}
        parties = [*proposal.after[name].current, *others]
        parties = [party for party in parties if party.role == "writes" or party.name not in served]
        readers = [party for party in parties if party.role == "reads"]
        unseen = not proposal.base.whole_mesh and all(party.role == "writes" for party in proposal.before[name].current)
        if len(readers) == len(parties) and (readers or unseen):
            yield Finding(
                id=f"no-producer:{name}",
                verdict="breaking",
                agent=old.name,
                message=f"{old.name} no longer produces {name}, and nothing else does.",
                fix="keep producing it until its readers have moved on, or another agent produces it.",
                note=next(filter(None, map(note_on, readers)), None),
                affects=list(dict.fromkeys(map(Affected.of, readers))),
                event=name,
                stops="a change",
            )


def _errors(old: Contract, new: Contract, proposal: Proposal) -> Iterator[Finding]:
    """Callers read codes and details. So do people and notifiers, which are not registered."""
    now = {error.code: error for error in new.errors}
    has_a_new_code = bool(now.keys() - BUILT_IN.keys() - {error.code for error in old.errors})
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
            # An error that is simply never raised again harms no caller. One that has another code now does.
            links = links_to(new.name, proposal) if error.code in now or has_a_new_code else []
            callers = [link.caller for link in links if link.codes is None or error.code in link.codes]
            yield Finding(
                id=":".join(filter(None, ["error", new.name, error.code, path])),
                verdict=verdict,
                agent=new.name,
                message=f"the error {error.code} of {new.name}, for whoever handles it: {message}",
                fix="keep the code and its detail as they were, and add new ones beside them.",
                affects=list(dict.fromkeys(map(Affected.of, callers))),
                path=path,
                example=example,
                stops="a change" if callers else "only CI",
            )


def _fallbacks(contract: Contract, proposal: Proposal) -> Iterator[Finding]:
    for caller, cause, fix in _fallback_problems(contract, proposal.by_any_name):
        identity, affects = f"fallback:{caller.name}:{contract.name}", [Affected.of(caller)]
        yield Finding(id=identity, verdict="breaking", agent=contract.name, message=cause, fix=fix, affects=affects)
    known = proposal.old[contract.name].fallbacks if contract.name in proposal.old else []
    for name in (
        name for name in contract.fallbacks if name not in proposal.by_any_name and name not in proposal.removed
    ):
        yield Finding(
            id=f"fallback:{contract.name}:{name}",
            verdict="breaking" if proposal.old and name not in known else "warning",
            agent=contract.name,
            message=f"{contract.name} falls back to {name}, and there is no such agent.",
            fix=f"deploy {name} first, or correct the name.",
            affects=[Affected.of(contract)],
            stops="a change",
        )


def _fallback_problems(contract: Contract, contracts: Mapping[str, Contract]) -> Iterator[tuple[Contract, str, str]]:
    """Yield the caller, the cause and the fix for each fallback that cannot work and that the contract has, or is.

    A fallback that is not registered yet is not a problem.
    """
    everybody = {one.name: one for one in contracts.values()}.values()
    pairs = [(contract, contracts[name]) for name in contract.fallbacks if name in contracts]
    pairs += [(other, contract) for other in everybody if contract in map(contracts.get, other.fallbacks)]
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
            if name in contracts and contracts[name].name == start:
                return [*path, name]
            if name not in seen:
                seen.add(name)
                paths.append([*path, name])
    return None
