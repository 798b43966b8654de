"""The gate's checks of calls: a caller writes the input of the agent that it calls, and reads its answers.

A call is a flow's node, a handler's declared or observed `ctx.call`, an agent as a tool, a client's `mesh.call`, or a
fallback. They differ only in where the caller's models come from.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Literal, NamedTuple

from handfast.contracts.contract import Contract, EventSpec
from handfast.core.lineage import Lineage
from handfast.core.snapshot import Party, party_of
from handfast.registry.fit import Misfit
from handfast.registry.gate.advice import Meeting, note_on
from handfast.registry.gate.findings import Affected, Finding
from handfast.registry.gate.proposal import Proposal
from handfast.registry.losses import misfits_of_a_request, misfits_of_an_event, misfits_of_plain_json


class Link(NamedTuple):
    """One caller relies on one agent."""

    caller: Party
    """Its spec is any of the call's. `party` gives it the right one."""
    callee: str
    sends: EventSpec | None
    reads: tuple[EventSpec, ...]
    may_return_none: bool = True
    kind: Literal["call", "node", "fallback", "result", "tool", "untyped"] = "call"
    node: str = ""
    codes: frozenset[str] | None = None
    """The caller tells these error codes apart. With None, that is not known."""
    is_current: bool = False
    """The link is in its caller's current contract."""

    def party(self, spec: EventSpec, role: Literal["writes", "reads"]) -> Party:
        return self.caller.model_copy(update={"spec": spec, "role": role})


def _links_in(contract: Contract, *, is_current: bool = False, has_runs: bool = False) -> Iterator[Link]:
    caller = Party(name=contract.name, owner=contract.owner, spec=contract.input, has_runs=has_runs)
    for node, call in contract.calls_by_node():
        link = Link(caller, call.agent, call.sends, call.reads, call.may_return_none, is_current=is_current)
        if contract.flow:
            link = link._replace(kind="node", node=node, codes=frozenset(contract.flow.codes_of(node)))
            yield from (link._replace(callee=name, kind="fallback") for name in contract.flow.fallbacks_of(node))
        yield link
    for name in contract.fallbacks:  # A fallback is given the step's own event, like any other reader of it.
        yield Link(caller, name, None, contract.outputs, kind="fallback", codes=frozenset(), is_current=is_current)


def links_of(proposal: Proposal) -> list[Link]:
    links = [link for one in proposal.new.values() for link in _links_in(one, is_current=True)]
    links += [link for one in proposal.older_replicas for link in _links_in(one)]
    links += [link for one in proposal.base.flows_with_runs for link in _links_in(one, has_runs=True)]
    for use, user in proposal.uses:
        if use.callee:
            link = Link(
                party_of(use, use.models[0], "reads", user), use.callee, use.sends, use.reads, use.may_return_none
            )
            kind = "result" if use.program else "tool" if use.is_a_tool else "untyped" if use.is_untyped else link.kind
            links.append(link._replace(kind=kind))
    # What a caller sends reaches the fallbacks of the agent that it calls.
    for link in [link for link in links if link.sends]:
        names = list(callee.fallbacks) if (callee := proposal.by_any_name.get(link.callee)) else []
        for name in names:
            further = other.fallbacks if (other := proposal.by_any_name.get(name)) else []
            names += [one for one in further if one not in names]
            links.append(link._replace(callee=name, reads=(), kind="fallback", codes=frozenset()))
    return links


def links_to(name: str, proposal: Proposal) -> list[Link]:
    """Return the links that lead to an agent of the baseline."""
    return [link for link in links_of(proposal) if (callee := proposal.base.agent(link.callee)) and callee.name == name]


def callers_of(name: str, proposal: Proposal) -> list[Affected]:
    return list(dict.fromkeys(Affected.of(link.caller) for link in links_to(name, proposal) if not link.caller.program))


class _Side(NamedTuple):
    """This is a call's request or its answer, with what does not fit in it."""

    writer: Party
    reader: Party
    misfits: list[Misfit]


class Calls:
    def __init__(self, proposal: Proposal) -> None:
        self._proposal = proposal
        self._touched: list[tuple[Link, Contract]] = []
        """Each link that the change touches, with each contract of the called agent that may answer it."""
        self._unanswered: list[Link] = []
        for link in links_of(proposal):
            is_new = link.is_current and link.caller.name in proposal.changed
            if (callee := proposal.by_any_name.get(link.callee)) is None:
                self._unanswered += [link] if is_new and link.kind == "call" else []
            elif is_new or callee.name in proposal.changed:
                older = [one for one in proposal.older_replicas if is_new and one.name == callee.name]
                self._touched += [(link, one) for one in (callee, *older)]
        self._by_type: dict[str, list[tuple[Link, Contract]]] = {}
        for link, callee in self._touched:
            for event_type in {spec.name for spec in (link.sends, *link.reads) if spec}:
                self._by_type.setdefault(event_type, []).append((link, callee))

    @property
    def types(self) -> set[str]:
        return set(self._by_type)

    def of_wiring(self) -> Iterator[Finding]:
        """Yield what is wrong with a call whatever the fields of its events are."""
        for link in self._unanswered:
            if link.callee not in self._proposal.removed:
                yield self._no_callee(link)
        for link, callee in self._touched:
            known = {problem for was in self._as_it_was(link, callee) for problem in _wiring_problems(*was)}
            for problem in _wiring_problems(link, callee):
                finding = self._of_wiring(link, callee, problem)
                if problem in known:
                    finding.as_known()
                elif (
                    problem == _NOTHING and not known and link.is_current and callee.name not in self._proposal.changed
                ):
                    finding.verdict = "warning"  # Such a call fails with an error, and the caller may rely on that.
                yield finding

    def _no_callee(self, link: Link) -> Finding:
        return Finding(
            id=f"call:{link.caller.name}:{link.callee}",
            verdict="breaking" if self._proposal.old.keys() - self._proposal.checked else "warning",
            agent=link.caller.name,
            message=f"{link.caller.name} calls {link.callee}, and there is no such agent.",
            fix=f"deploy {link.callee} first, or correct the name.",
            affects=[Affected.of(link.caller)],
            stops="a change",
        )

    def _of_wiring(self, link: Link, callee: Contract, problem: str) -> Finding:
        caller, is_the_callees_doing = link.caller, self._is_the_subject(callee)
        where = f"the node {link.node} of the flow {caller.name}" if link.node else f"the call that {caller} makes"
        return Finding(
            id=f"flow:{caller.name}:{link.node}" if link.node else f"call:{caller.name}:{callee.name}",
            verdict="breaking",
            agent=callee.name if is_the_callees_doing else caller.name,
            message=f"{callee.name} {problem}, which breaks {where}.",
            fix=f"have {caller.name} allow for that first, or give the new behaviour to an agent with another name."
            if is_the_callees_doing
            else f"correct the call, which must fit the contract of {callee.name}.",
            note=note_on(caller),
            affects=[Affected.of(caller)],
        )

    def of_type(self, event_type: str) -> Iterator[Finding]:
        proposal = self._proposal
        for link, callee in self._by_type.get(event_type, ()):
            for side in (self._request, self._answer):
                if not (found := side(link, callee, proposal.after[event_type], event_type)):
                    continue
                earlier = (side(*was, proposal.before[event_type], event_type) for was in self._as_it_was(link, callee))
                known = {misfit[:4] for before in earlier if before for misfit in before.misfits}
                meeting = self._meeting(found, callee, is_an_answer=side == self._answer)
                for misfit in found.misfits:
                    finding = meeting.finding(misfit)
                    finding.affects = [Affected.of(link.caller)]
                    if link.kind == "untyped" and side == self._answer:
                        finding.changes = None
                        finding.fix = f"have {link.caller} name its model first, with calls=."
                    if misfit[:4] in known and (proposal.base.whole_mesh or misfit.verdict == "unproven"):
                        finding.as_known()
                    yield finding

    def _request(self, link: Link, callee: Contract, lineage: Lineage, event_type: str) -> _Side | None:
        if not (link.sends and link.sends.name == callee.input.name == event_type):
            return None
        others = [
            one.spec
            for one in lineage.history
            if (one.name, one.role) == (callee.name, "reads") and not one.is_a_request
        ]
        # A use is not in the registry's history, so the called agent knows nothing of the changes that it declares.
        hops = ({} if link.caller.use else link.sends.changes) | lineage.hops(callee.input)
        found = misfits_of_a_request(link.sends, callee.input, hops, others, self._models_before(link, event_type))
        # What a flow or a language model sends is validated when it is made, so only a sure failure counts.
        is_validated = bool(link.node) or link.kind == "tool"
        found = [one for one in found if one.is_proven or (one.verdict == "unproven" and not is_validated)]
        taker = Party(name=callee.name, owner=callee.owner, spec=callee.input, role="reads")
        return _Side(link.party(link.sends, "writes"), taker, found)

    def _answer(self, link: Link, callee: Contract, lineage: Lineage, event_type: str) -> _Side | None:
        sent, wanted = (
            next((one for one in specs if one.name == event_type), None) for specs in (callee.outputs, link.reads)
        )
        if not (sent and wanted):
            return None
        author = Party(name=callee.name, owner=callee.owner, spec=sent)
        lineage = Lineage(lineage.history, [*lineage.current, author])
        found = misfits_of_plain_json(lineage.hops(), sent.version, wanted.version) if link.kind == "untyped" else []
        found = found or misfits_of_an_event(author, wanted, lineage, self._models_before(link, event_type))
        return _Side(author, link.party(wanted, "reads"), [one for one in found if one.verdict != "warning"])

    def _models_before(self, link: Link, event_type: str) -> list[EventSpec]:
        is_new = link.is_current and link.caller.name in self._proposal.changed
        return self._proposal.models_before(link.caller.name, event_type) if is_new else []

    def _meeting(self, side: _Side, callee: Contract, *, is_an_answer: bool) -> Meeting:
        writer, reader, _ = side
        called, calling = (writer, reader) if is_an_answer else (reader, writer)
        subject, was = calling, None
        if self._is_the_subject(callee):
            old = self._proposal.old.get(callee.name)
            before = () if old is None else old.outputs if is_an_answer else (old.input,)
            subject, was = called, next((spec for spec in before if spec.name == called.spec.name), None)
        return Meeting(writer, reader, subject, was, self._proposal.after[writer.spec.name])

    def _is_the_subject(self, callee: Contract) -> bool:
        return callee.name in self._proposal.changed and callee is self._proposal.new[callee.name]

    def _as_it_was(self, link: Link, callee: Contract) -> list[tuple[Link, Contract]]:
        """Return the same meeting in the baseline, if there was one."""
        proposal = self._proposal
        if (old := proposal.old.get(callee.name) if self._is_the_subject(callee) else callee) is None:
            return []
        if not (link.is_current and link.caller.name in proposal.changed):
            return [(link, old)]
        caller = proposal.old.get(link.caller.name)
        links = _links_in(caller) if caller else ()
        return [(one, old) for one in links if (one.callee, one.kind, one.node) == (link.callee, link.kind, link.node)]


_NOTHING = "may return nothing"


def _wiring_problems(link: Link, callee: Contract) -> Iterator[str]:
    if link.kind == "fallback":  # An answer that does not fit leads to the next rung, and `duties` checks the rest.
        return
    if link.sends and (callee.input.name != link.sends.name or callee.join):
        if not (callee.join and link.kind == "result" and callee.input.name == link.sends.name):
            yield f"cannot be called with {link.sends.name}"
        return
    returned, read = ({spec.name for spec in specs} for specs in (callee.outputs, link.reads))
    if link.kind in ("call", "node"):
        yield from (f"may return {name}" for name in sorted(returned - read))
        if callee.may_return_none and not link.may_return_none:
            yield _NOTHING
    elif link.kind != "tool":
        yield from (f"does not return {name}" for name in sorted(read - returned))
