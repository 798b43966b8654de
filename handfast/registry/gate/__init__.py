"""The gate: whether some contracts can be deployed into a mesh. A pure function, the same in CI and at start-up."""

from __future__ import annotations

import graphlib
import itertools
from collections.abc import Callable, Iterable
from datetime import UTC, datetime

from handfast.core.snapshot import callers_in
from handfast.registry.fit import one_type
from handfast.registry.gate.calls import Calls
from handfast.registry.gate.duties import duty_findings
from handfast.registry.gate.findings import Finding, Report
from handfast.registry.gate.joins import join_findings
from handfast.registry.gate.names import name_findings
from handfast.registry.gate.pairs import Pairs
from handfast.registry.gate.proposal import Proposal
from handfast.registry.gate.schedules import schedule_findings
from handfast.registry.gate.versions import version_findings

_WORST_FIRST = ("breaking", "lossy", "unproven", "warning")

Progress = Callable[[str], object]
"""This is told which event type the gate turns to."""


def review(proposal: Proposal, more: Iterable[Finding] = (), progress: Progress = str) -> Report:
    pairs, calls, today = Pairs(proposal), Calls(proposal), datetime.now(UTC).date()
    findings = [*name_findings(proposal), *calls.of_wiring(), *join_findings(proposal), *duty_findings(proposal), *more]
    findings += schedule_findings(proposal)
    types = {spec.name for one in proposal.contracts for spec in one.reads + one.writes} | calls.types
    types |= {party.spec.name for one in proposal.contracts for party in callers_in(one)}
    types |= {party.spec.name for party in proposal.publishers}
    for number, event_type in enumerate(sorted(types), 1):
        progress(f"{event_type} ({number} of {len(types)})")
        with one_type():
            findings += version_findings(proposal, event_type, today)
            findings += [*pairs.of_type(event_type), *calls.of_type(event_type)]
    order = _order(pairs.first, findings, at_once=proposal.at_once)
    _point_to_the_causes(findings)
    findings.sort(key=lambda finding: (finding.id, _WORST_FIRST.index(finding.verdict)))
    distinct = [next(same) for _, same in itertools.groupby(findings, key=lambda finding: finding.id)]
    distinct.sort(key=lambda finding: (_WORST_FIRST.index(finding.verdict), not finding.is_a_cause))
    return Report(findings=distinct, changed=sorted(proposal.changed), order=order)


def _order(first: list[tuple[str, str]], findings: list[Finding], *, at_once: bool) -> list[str]:
    """Return the order to deploy in. If there is none, add a finding, unless the agents start together."""
    sorter: graphlib.TopologicalSorter[str] = graphlib.TopologicalSorter()
    for earlier, later in sorted(first):
        sorter.add(later, earlier)
    try:
        return list(sorter.static_order())
    except graphlib.CycleError as error:
        cycle = error.args[1]
    if not at_once:
        message = f"there is no safe order to deploy in: {' before '.join(cycle)}."
        fix = "make the change in two releases, or bridge it with changes= in a new version."
        findings.append(Finding(id=f"order:{min(cycle)}", verdict="breaking", agent=cycle[0], message=message, fix=fix))
    return []


def _point_to_the_causes(findings: list[Finding]) -> None:
    """What follows from a version that is taken has the same fix."""
    causes = {(one.agent, one.event): one for one in findings if one.is_a_cause and one.event and one.blocks}
    for finding in findings:
        if (cause := causes.get((finding.agent, finding.event or ""))) and finding.blocks and not finding.is_a_cause:
            finding.fix, finding.changes = cause.fix, None
