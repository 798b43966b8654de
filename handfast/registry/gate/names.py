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
        if old and contract.name in proposal.changed - proposal.returning:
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
    absent = [one for one in proposal.base.agents if one.name not in proposal.checked | proposal.elsewhere]
    for contract in (one for one in proposal.contracts if one.name in proposal.changed - proposal.returning):
        for old in given.taken_over_by(contract)[:1]:
            if old.owner != contract.owner and old.name in contract.formerly:
                yield _handover(contract, old)
        if contract.name not in proposal.old:
            alike = [old for old in absent if old.name in gone and _starts_alike(contract, old)]
            alike += [
                old
                for old in absent
                if does_the_job_of(contract, old) and not _belong_together(contract, old, proposal)
            ]
            yield from _replacement(contract, alike, proposal)


def does_the_job_of(contract: Contract, old: Contract) -> bool:
    outputs, old_outputs = ({spec.name for spec in one.outputs} for one in (contract, old))
    return contract.owner == old.owner and _starts_alike(contract, old) and outputs == old_outputs


def _belong_together(contract: Contract, old: Contract, proposal: Proposal) -> bool:
    """One of the two relies on the other, or a join beside the new one gathers their outputs as a list."""
    if old.name in contract.fallbacks + contract.called or contract.name in old.fallbacks + old.called:
        return True
    joins = (one.join for one in proposal.contracts if one.join)
    lists = {wanted.event.name for join in joins for wanted in join.inputs if wanted.need == "list"}
    return any(spec.name in lists for spec in contract.outputs)


def _starts_alike(contract: Contract, old: Contract) -> bool:
    return (contract.input.name, contract.subscribes) == (old.input.name, old.subscribes)


def _replacement(contract: Contract, alike: list[Contract], proposal: Proposal) -> Iterator[Finding]:
    for old in alike:
        if (callers := callers_of(old.name, proposal)) or old.subscribes:
            harm = (
                f"both would handle each {old.input.name}"
                if old.subscribes
                else f"its callers would wait for {old.name}"
            )
            others = sorted({one.name for one in alike} - {old.name})
            whom = f"{old.name} (or {listed(others, ', ')})" if others else old.name
            yield replacement(contract, old, f"{contract.name} seems to replace {whom}, and {harm}.", callers)
            return


def replacement(contract: Contract, old: Contract, message: str, callers: list[Affected]) -> Finding:
    return Finding(
        id=f"replaces:{contract.name}",
        verdict="breaking",
        agent=contract.name,
        message=message,
        fix=f"{declaring(contract, old)}. If it is another agent, accept this finding.",
        affects=callers,
        is_a_cause=True,
    )


def _handover(contract: Contract, old: Contract) -> Finding:
    is_the_same_job = contract.input.name == old.input.name
    other_job = "" if is_the_same_job else f" That agent takes {old.input.name}, and this one {contract.input.name}."
    return Finding(
        id=f"handover:{contract.name}:{old.name}",
        verdict="warning" if is_the_same_job else "breaking",
        agent=contract.name,
        message=f"team {contract.owner} takes over {Affected.of(old)}, with its backlog and its callers.{other_job}",
        fix=f"have team {old.owner} stop its service afterwards. If you mean another agent, correct formerly.",
        affects=[Affected.of(old)],
    )
