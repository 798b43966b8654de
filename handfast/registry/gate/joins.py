"""The gate's checks of joins: inputs that nobody produces, that two produce, or that can come too late."""

from __future__ import annotations

import math
from collections.abc import Iterator
from difflib import get_close_matches

from handfast.contracts.contract import Contract, JoinInput
from handfast.contracts.declarations import spoken
from handfast.contracts.exceptions import suggestion
from handfast.contracts.policies import Retry, WaitingRung
from handfast.core.catalog import Catalog
from handfast.registry.gate.findings import Affected, Finding
from handfast.registry.gate.proposal import Proposal

_TWO_PRODUCERS = "two-producers"


def join_findings(proposal: Proposal) -> Iterator[Finding]:
    for join in (contract for contract in proposal.new.values() if contract.join):
        was = proposal.old.get(join.name)
        now = _Branches(join, proposal.new_wiring)
        before = _Branches(was, proposal.old_wiring) if was and was.join else None
        involved = ({join.name} | now.agents | (before.agents if before else set())) & (
            proposal.checked | proposal.removed
        )
        if not involved:
            continue
        subject = min(
            involved, key=lambda name: (name not in proposal.changed | proposal.removed, name != join.name, name)
        )
        known = {finding.id for finding in before.findings(subject, None)} if before else set()
        if join.name in proposal.checked:
            yield from now.of_external_types(proposal)
        for finding in now.findings(subject, before):
            if finding.id in known:
                finding.verdict = "warning"
            is_a_newcomer = was and subject not in proposal.old and finding.id.startswith(f"{_TWO_PRODUCERS}:")
            if is_a_newcomer:  # The join has had its producer, so this does not depend on who starts first.
                finding.stops = "any start"
            if finding.id not in known or join.name in proposal.checked:
                yield finding


class _Branches:
    """What follows from a join's trigger, and from the events that it expects from a publisher."""

    def __init__(self, join: Contract, wiring: Catalog) -> None:
        assert join.join
        self._join, self._spec = join, join.join
        self._makers: dict[str, list[Contract]] = {}
        self._leads_to = {name: wiring.reach(frozenset([name]), join.input.name) for name in self._spec.external}
        """For each type that a publisher adds, the types that can come of it, with that type itself."""
        types = [join.input.name, *sorted(self._spec.external)]
        for cause in types:
            for contract in (wiring.agents[name].contract for name in wiring.subscribed(cause) if name != join.name):
                for made in {spec.name for spec in contract.writes} - {join.input.name}:
                    types += [made] * (made not in self._makers and made not in self._spec.external)
                    self._makers.setdefault(made, []).append(contract)
        self.agents = {contract.name for makers in self._makers.values() for contract in makers}
        self._longest: dict[str, tuple[float, str]] = {join.input.name: (0, "")}

    def findings(self, subject: str, before: _Branches | None) -> Iterator[Finding]:
        for wanted in self._spec.inputs:
            makers, name = self._makers.get(wanted.event.name, []), wanted.event.name
            is_emitted = any(name in (spec.name for spec in one.emits) for one in makers)
            if self._most(name) < (wanted.quorum or 1) and not is_emitted:
                yield self._too_few(subject, wanted, len(makers), before._most(name) if before else 0)
            elif len(makers) > 1 and wanted.need != "list":
                both = " and ".join(str(Affected.of(maker)) for maker in makers)
                message = f"{both} produce {name}, and the join {self._join.name} would take whichever comes first."
                yield self._finding(
                    _TWO_PRODUCERS, "unproven", subject, wanted, message, "take `list[T]`, or keep one."
                )
            slowest, culprit = self._latest(name)
            if slowest > self._spec.deadline:
                wait = "for ever" if math.isinf(slowest) else f"for {spoken(slowest)}"
                message = (
                    f"the ladder of {culprit} can hold up {name} {wait}, "
                    f"and the join {self._join.name} has a deadline of {spoken(self._spec.deadline)}."
                )
                verdict = "unproven" if wanted.need == "required" else "warning"
                yield self._finding(
                    "deadline", verdict, subject, wanted, message, "shorten the ladder, or move the deadline."
                )

    def _most(self, event_type: str) -> float:
        """Return how many events of a type can come, leaving emits aside. A publisher can add any number."""
        is_external = any(event_type in types for types in self._leads_to.values())
        return math.inf if is_external else len(self._makers.get(event_type, ()))

    def of_external_types(self, proposal: Proposal) -> Iterator[Finding]:
        """Yield warnings, since the agent or the publisher that would explain an entry may be out of sight."""
        join, inputs = self._join.name, self._spec.types
        published = {party.spec.name for party in proposal.base.publishers} - inputs - self._spec.external
        for name in sorted(self._spec.external):
            if not self._leads_to[name] & inputs:
                hint = suggestion(name, {*inputs, *proposal.after.names} - {name})
                message = f"the join {join} has {name} in external=, and no input is that or comes of it.{hint}"
                fix = "name an input of the join, or deploy the agent that derives one from it."
            elif not _is_written(name, proposal) and (near := get_close_matches(name, published, 1, cutoff=0.85)):
                message = f"the join {join} waits for {name}, which nobody has published. A publisher sends {near[0]}."
                fix = "correct the name, unless these are two events."
            else:
                continue
            yield Finding(
                id=f"external:{name}:{join}",
                verdict="warning",
                agent=join,
                message=message,
                fix=fix,
                event=name,
                stops="a change",
            )

    def _too_few(self, subject: str, wanted: JoinInput, now: int, before: float) -> Finding:
        name, needed = wanted.event.name, wanted.need == "required" or bool(wanted.quorum)
        who = f"only {now} of the {wanted.quorum} agents needed produce" if now else "no agent produces"
        message = (
            f"{who} {name} from {self._join.input.name}{' any more' * (before > now)}, for the join {self._join.name}."
        )
        if before > now:
            verdict = "breaking" if needed else "lossy"
            finding = self._finding(
                "no-producer", verdict, subject, wanted, message, "have the join do without it first."
            )
            return finding.model_copy(update={"stops": "any start" if needed else "a change"})
        # With no branch known at all, the rest of the mesh is out of sight or yet to be deployed.
        verdict = "breaking" if needed and self.agents else "warning"
        fix = "deploy its producer before runs begin. If a publisher adds it to the run, give the join external=."
        return self._finding("no-producer", verdict, subject, wanted, message, fix)

    def _finding(self, rule: str, verdict: str, subject: str, wanted: JoinInput, message: str, fix: str) -> Finding:
        return Finding(
            id=f"{rule}:{wanted.event.name}:{self._join.name}",
            verdict=verdict,
            agent=subject,
            message=message,
            fix=fix,
            affects=[Affected.of(self._join)],
            event=wanted.event.name,
            stops="a change",
        )

    def _latest(self, event_type: str) -> tuple[float, str]:
        """How long declared ladders can hold up an event after the trigger, and whose holds it up the longest."""
        if event_type not in self._longest:
            self._longest[event_type] = (0, "")  # A loop is gone round once.
            for maker in self._makers.get(event_type, ()):
                (upstream, culprit), own = self._latest(maker.input.name), longest_wait(maker)
                slower = (upstream + own, maker.name if own >= upstream else culprit)
                self._longest[event_type] = max(self._longest[event_type], slower)
        return self._longest[event_type]


def _is_written(event_type: str, proposal: Proposal) -> bool:
    return any(party.role == "writes" for party in proposal.after[event_type].history)


def longest_wait(contract: Contract) -> float:
    ladders = [sum(_wait(rung, contract.timeout or 0) for rung in error.ladder) for error in contract.errors]
    return max(ladders, default=0)


def _wait(rung: WaitingRung, timeout: float) -> float:
    if not isinstance(rung, Retry):
        return math.inf if rung.within is None else rung.within
    waits = [
        min(rung.delay * rung.backoff**n * (1 + rung.jitter), rung.max_delay)
        for n in range(min(rung.attempts - 1, 100))
    ]
    return sum(waits) + max(rung.attempts - 101, 0) * max(waits, default=0) + rung.attempts * timeout
