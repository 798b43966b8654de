"""The gate's checks of names: who may take over an agent, and a new agent that would do an old one's work again."""

from __future__ import annotations

from collections.abc import Iterator

from handfast.contracts.contract import Contract
from handfast.contracts.exceptions import listed
from handfast.core.snapshot import Snapshot
from handfast.registry.gate.calls import callers_of
from handfast.registry.gate.findings import Affected, Finding
from handfast.registry.gate.proposal import Proposal, removed_agents


def name_clashes(proposal: Proposal) -> Iterator[Finding]:
    """Yield what no reason can excuse, because two agents would share one queue."""
    claimed: dict[str, Contract] = {}
    for contract in proposal.contracts:
        old = proposal.given.taken_over_by(contract)
        for name in {*contract.names, *(one.name for one in old)}:
            if (rival := claimed.setdefault(name, contract)) is not contract:
                yield _clash(
                    contract,
                    f"{rival.name} and {contract.name} would both be the agent {name}, and only one can take it over.",
                    "keep that name, and formerly=, for one of them. Let the other start from an event of the first.",
                )
        if old and contract.name in proposal.changed and contract.name not in proposal.returning:
            yield from _takeover(contract, *old)


def _takeover(contract: Contract, old: Contract, *more: Contract) -> Iterator[Finding]:
    if more:
        other = more[0].name
        message = f"{old.name} and {other} are two registered agents, and {contract.name} can take over only one."
        yield _clash(contract, message, f"run `handfast retire {other}`, or take it out of formerly=.")
    elif old.name not in contract.names:
        message = (
            f"{' or '.join(contract.names)} is a former name of {Affected.of(old)}, whose callers may still use it."
        )
        yield _clash(
            contract, message, f"to replace that agent, {declaring(contract, old)}. For a new one, choose another name."
        )
    elif old.owner != contract.owner and old.name not in contract.formerly:
        message = f"the name {contract.name!r} belongs to an agent of {old.owner}."
        yield _clash(
            contract, message, f"choose another name. To hand it over to {contract.owner}, {declaring(contract, old)}."
        )


def _clash(contract: Contract, message: str, fix: str) -> Finding:
    return Finding(
        id=f"name:{contract.name}",
        verdict="breaking",
        agent=contract.name,
        message=message,
        fix=fix,
        can_be_accepted=False,
        is_a_cause=True,
    )


def declaring(contract: Contract, old: Contract) -> str:
    """Return the words that tell an author how to take over an agent."""
    names = [*contract.formerly, old.name]
    if contract.flow:
        return f"add `formerly: [{', '.join(names)}]` to the flow"
    quoted = ", ".join(f'"{name}"' for name in names)
    return f"declare it with formerly={quoted if len(names) == 1 else f'[{quoted}]'}"


def name_findings(proposal: Proposal) -> Iterator[Finding]:
    yield from name_clashes(proposal)
    given = proposal.given
    gone = proposal.removed | removed_agents(given, Snapshot(agents=tuple(proposal.contracts)))
    in_the_code = proposal.checked | proposal.elsewhere
    absent = [one for one in proposal.base.agents if one.name not in in_the_code]
    altered = [proposal.old[name] for name in sorted(proposal.changed & proposal.old.keys())]
    for contract in (one for one in proposal.contracts if one.name in proposal.changed):
        known = next(iter(given.taken_over_by(contract)), None)
        if known and (
            contract.name in proposal.returning or (known.name, known.owner) == (contract.name, contract.owner)
        ):
            continue
        similar = [old for old in absent if _starts_alike(contract, old)]
        alike = [old for old in similar if old.name in gone]
        if known:
            yield from _handover(contract, known)
            alike = [old for old in alike if does_the_job_of(contract, old)]
        else:
            apart = [old for old in similar if not _belong_together(contract, old, proposal)]
            alike = alike or [old for old in apart if does_the_job_of(contract, old)]
            yield from _of_other_teams(contract, apart)
            yield from _split(contract, altered, proposal)
        yield from _replacement(contract, alike, proposal)


def does_the_job_of(contract: Contract, old: Contract) -> bool:
    return contract.owner == old.owner and _has_the_same_job(contract, old)


def _has_the_same_job(contract: Contract, old: Contract) -> bool:
    """One of the two may have further outputs, as when an agent is renamed and gains one."""
    fewer, more = sorted(({spec.name for spec in one.outputs} for one in (contract, old)), key=len)
    return _starts_alike(contract, old) and fewer <= more and bool(fewer) == bool(more)


def _belong_together(contract: Contract, old: Contract, proposal: Proposal) -> bool:
    """One of the two relies on the other, or a join beside the new one gathers their outputs as a list."""
    if old.name in contract.fallbacks + contract.called or contract.name in old.fallbacks + old.called:
        return True
    if not old.subscribes and any(old.name in one.called for one in proposal.contracts):
        return True  # Code that is deployed with the new agent still means the old one.
    joins = (one.join for one in proposal.contracts if one.join)
    lists = {wanted.event.name for join in joins for wanted in join.inputs if wanted.need == "list"}
    return any(spec.name in lists for spec in contract.outputs)


def _starts_alike(contract: Contract, old: Contract) -> bool:
    """A schedule says more than the input type, which a flow names freely and every scheduled agent shares."""
    if contract.any_schedule and contract.any_schedule.has_the_times_of(old.any_schedule):
        return True
    if contract.schedule or old.schedule:
        return False
    return (contract.input.name, contract.subscribes) == (old.input.name, old.subscribes)


def _replacement(contract: Contract, alike: list[Contract], proposal: Proposal) -> Iterator[Finding]:
    callers = list(dict.fromkeys(caller for old in alike for caller in callers_of(old.name, proposal)))
    if alike and contract.schedule:
        yield replacement(contract, alike, "both would run at each tick", callers)
    elif alike and (contract.subscribes or callers):
        harm = (
            f"both would handle each {alike[0].input.name}"
            if contract.subscribes
            else "the callers would wait for the old one"
        )
        yield replacement(contract, alike, harm, callers)


def replacement(contract: Contract, alike: list[Contract], harm: str, callers: list[Affected]) -> Finding:
    """Taking over the wrong agent would give its work to this one, so the fix names an agent only if that is sure."""
    names = sorted(old.name for old in alike)
    fix = f"{declaring(contract, alike[0])}" if len(alike) == 1 else "name the one that it replaces in formerly"
    return Finding(
        id=f"replaces:{contract.name}",
        verdict="breaking",
        agent=contract.name,
        message=f"{contract.name} seems to replace {listed(names, ' or ')}, and {harm}.",
        fix=f"{fix}. If it is another agent, accept this finding.",
        affects=callers,
        is_a_cause=True,
    )


def _split(contract: Contract, altered: list[Contract], proposal: Proposal) -> Iterator[Finding]:
    """The new agent takes over a part of another's work. Old replicas would do it too, or nobody would."""
    for old in (one for one in altered if contract.subscribes and _starts_alike(contract, one)):
        given_up = {spec.name for spec in old.outputs} - {spec.name for spec in proposal.new[old.name].outputs}
        if given_up & {spec.name for spec in contract.outputs}:
            yield Finding(
                id=f"replaces:{contract.name}",
                verdict="breaking",
                agent=contract.name,
                message=f"{contract.name} takes over a part of the work of {old.name}, so during the deploy "
                f"a {old.input.name} could have that part done twice, or not at all.",
                fix=f"have {contract.name} start from an event that only the new code of {old.name} sends.",
                is_a_cause=True,
            )


def _of_other_teams(contract: Contract, others: list[Contract]) -> Iterator[Finding]:
    """Several teams may well answer one event in the same way, so this is only a warning."""
    rivals = [old for old in others if old.owner != contract.owner and _has_the_same_job(contract, old)]
    if len(rivals) == 1 and contract.subscribes and contract.outputs:
        yield Finding(
            id=f"handover:{contract.name}:{rivals[0].name}",
            verdict="warning",
            agent=contract.name,
            message=f"{contract.name} has the same job as {Affected.of(rivals[0])}, "
            f"and both will handle each {contract.input.name}.",
            fix=f"none is needed if both are meant to run. To take it over, {declaring(contract, rivals[0])}.",
            stops="only CI",
        )


def _handover(contract: Contract, old: Contract) -> Iterator[Finding]:
    is_the_same_job = _starts_alike(contract, old) or contract.input.name == old.input.name
    other_job = "" if is_the_same_job else f" That agent takes {old.input.name}, and this one {contract.input.name}."
    if old.name in contract.formerly and (old.owner != contract.owner or other_job):
        taker = contract.name if old.owner == contract.owner else f"team {contract.owner}"
        yield Finding(
            id=f"handover:{contract.name}:{old.name}",
            verdict="breaking" if other_job else "warning",
            agent=contract.name,
            message=f"{taker} takes over {Affected.of(old)}, with its backlog and its callers.{other_job}",
            fix=f"if you mean another agent, correct formerly. Otherwise stop the service of {old.name} afterwards.",
            affects=[Affected.of(old)],
        )
