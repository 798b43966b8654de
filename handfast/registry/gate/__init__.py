"""The gate: whether some contracts can be deployed into a mesh. A pure function, the same in CI and at start-up."""

from __future__ import annotations

import graphlib
import itertools
from collections.abc import Iterable
from datetime import UTC, datetime

from handfast.registry.gate.duties import duty_findings
from handfast.registry.gate.findings import Finding, Report
from handfast.registry.gate.joins import join_findings
from handfast.registry.gate.pairs import Pairs
from handfast.registry.gate.proposal import Proposal

_WORST_FIRST = ("breaking", "lossy", "unproven", "warning")


def review(proposal: Proposal, more: Iterable[Finding] = ()) -> Report:
    pairs = Pairs(proposal)
    findings = [*pairs.findings(), *join_findings(proposal), *duty_findings(proposal, datetime.now(UTC).date()), *more]
    sorter: graphlib.TopologicalSorter[str] = graphlib.TopologicalSorter()
    for first, second in sorted(pairs.first):
        sorter.add(second, first)
    try:
        order = list(sorter.static_order())
    except graphlib.CycleError as error:
        order, cycle = [], error.args[1]
        message = f"there is no safe order to deploy in: {' before '.join(cycle)}."
        fix = "make the change in two releases, or bridge it with changes= in a new version."
        findings.append(Finding(id=f"order:{min(cycle)}", verdict="breaking", agent=cycle[0], message=message, fix=fix))
    findings.sort(key=lambda finding: (finding.id, _WORST_FIRST.index(finding.verdict)))
    distinct = [next(same) for _, same in itertools.groupby(findings, key=lambda finding: finding.id)]
    distinct.sort(key=lambda finding: _WORST_FIRST.index(finding.verdict))
    return Report(findings=distinct, changed=sorted(proposal.changed), order=order)
