"""The commands about contracts (`check`, `export` and `versions`), and the gate's report in each output format."""

from __future__ import annotations

import asyncio
import gc
import os
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal
from xml.etree import ElementTree

from rich.text import Text

from handfast.agents.agent import Agent
from handfast.cli.baselines import baseline, check_the_flows_in, committed_snapshot
from handfast.cli.exit_status import Reported
from handfast.cli.files import File, write_text
from handfast.cli.output import (
    AsJson,
    complain,
    local_time,
    one_line,
    plural,
    print_json,
    print_table,
    printable,
    say,
    show,
)
from handfast.cli.targets import SNAPSHOT, Declared, Project, Target, compiled, load_apart, or_default
from handfast.contracts.exceptions import Refusal
from handfast.coordinator.baseline import Baseline
from handfast.coordinator.live_gate import LiveGate
from handfast.coordinator.mesh import Mesh
from handfast.coordinator.progress import reporting
from handfast.coordinator.service import distinct
from handfast.core.snapshot import Snapshot
from handfast.flows.builder import Flow
from handfast.flows.check.compiling import is_an_earlier_version
from handfast.registry.gate import Progress, review
from handfast.registry.gate.findings import Finding, Report, Upcoming, lines_of
from handfast.registry.gate.proposal import Proposal, as_loaded, removed_agents


def check(
    *targets: str,
    against: str | None = None,
    format: Literal["text", "json", "junit", "github"] = "text",
    json: AsJson = False,
) -> None:
    """Check that these agents' contracts would break nobody. Exits with 1 if they would, or might.

    Args:
        targets: Files or modules, each with :name to pick one agent. By default, the project's.
        against: A snapshot, a Python file, a folder, git:REF, or live. By default handfast.json, if there is one.
        format: How to print the report.
    """
    chosen, accepted = or_default(targets), Project.load().accepted
    sources = _load(chosen)

    def removed(base: Snapshot, mine: Snapshot) -> frozenset[str]:
        """Return the names of the agents that are gone from the code."""
        if any(Target.parse(target).name for target in chosen):
            return frozenset()
        kept = {old.name for one in mine.agents for old in base.taken_over_by(one)}
        return removed_agents(base, mine) | ({name for name, source in base.sources.items() if source == "git"} - kept)

    async def live(progress: Progress) -> tuple[list[Agent[..., Any]], Report]:
        async with Mesh() as mesh:
            catalog = await mesh.registry.refresh()
            agents, mine = _contracts(compiled(sources, catalog))
            deployed = [agent for agent in agents if not is_an_earlier_version(agent.contract, catalog)]
            gate = LiveGate(mesh.bus, mesh.registry, deployed)
            return agents, await gate.check(removed(catalog.snapshot(), mine), progress)

    with reporting(say) as progress:
        if against == "live":
            agents, report = asyncio.run(live(progress))
        else:
            base = baseline(against, chosen)
            if not base.agents:
                complain("the baseline has no agents, so these are checked only against each other.", "warning")
            agents, mine = _contracts(compiled(sources, base))
            check_the_flows_in(against, base, [agent.contract for agent in agents])
            own = {name for name, old in base.by_any_name.items() if any(old.name in one.names for one in mine.agents)}
            elsewhere = frozenset(name for agent in agents for name in agent.siblings)
            base = base.but(uses=as_loaded(base.uses, own))
            report = review(
                Proposal(base, [agent.contract for agent in agents], removed=removed(base, mine), elsewhere=elsewhere),
                progress=progress,
            )
    now, contracts = datetime.now(UTC), [agent.contract for agent in agents]
    report.schedules = [Upcoming.of(one.name, one.any_schedule, now) for one in contracts if one.any_schedule]
    _print(report.accepting(accepted), "json" if json else format, {agent.name: agent.site for agent in agents})


def _load(targets: Sequence[str]) -> dict[str, list[Declared]]:
    gc.disable()  # The process is short, and collecting among thousands of schemas takes a third of its time.
    return load_apart(targets)


def _contracts(sources: dict[str, list[Agent[..., Any]]]) -> tuple[list[Agent[..., Any]], Snapshot]:
    agents = distinct(agent for found in sources.values() for agent in found)
    return agents, Snapshot.of({source: [agent.contract for agent in found] for source, found in sources.items()})


def _print(report: Report, format: str, sites: dict[str, str]) -> None:
    if format == "json":
        print_json(report.model_dump(mode="json"))
    elif format == "text":
        show(as_text(report))
    else:
        print((as_junit if format == "junit" else as_github)(report, sites))
    if not report.ok:
        raise Reported


def export(*targets: str, output: File = SNAPSHOT) -> None:
    """Write a snapshot for `check`: of the whole live mesh or, given targets, of those agents.

    Args:
        targets: Files or modules.
        output: Where to write it. - is standard output.
    """

    async def live() -> Snapshot:
        async with Mesh() as mesh:
            return await Baseline(mesh.bus, mesh.registry).whole()

    def of_the_targets() -> Snapshot:
        """A flow keeps the event versions that it has in the last snapshot."""
        declared = _load(targets)
        has_flows = any(isinstance(one, Flow) for found in declared.values() for one in found)
        return _contracts(compiled(declared, committed_snapshot() if has_flows else Snapshot()))[1]

    snapshot = of_the_targets() if targets else asyncio.run(live())
    if not snapshot.agents:
        raise Refusal("the registry has no agents, so nothing was written. Check HANDFAST_URL, or name targets.")
    write_text(output, snapshot.text())
    if output != "-":
        say(f"Wrote {plural(len(snapshot.agents), 'agent')} to {Path(output)}. Commit it.")


async def versions(type: str | None = None, /, *, json: AsJson = False) -> None:
    """Show who reads and writes each version of each event type or, given one type, each version's history too.

    Args:
        type: An event type.
    """
    async with Mesh() as mesh:
        found = await mesh.versions(type)
    if json:
        return print_json(found)
    rows = [
        [
            one.type,
            one.version,
            one.owner or "-",
            *(", ".join(party.agent for party in parties) or "-" for parties in (one.writers, one.readers)),
            one.sunset or "-",
        ]
        for one in found
    ]
    print_table(["type", "version", "owner", "writers", "readers", "sunset"], rows, empty="The registry is empty.")
    for one in found if type else ():
        show("")
        show(one_line(f"v{one.version}" + (f": [{', '.join(one.changes)}]" if one.changes is not None else ""), "bold"))
        for entry in one.history:
            when = local_time(entry.since) if entry.since else "?"
            show(one_line(f"  {when}  {entry.agent} {entry.role} the model {entry.model}"))
    return None


def summary(report: Report) -> list[str]:
    blocking = [finding for finding in report.findings if finding.blocks]
    changed = ", ".join(report.changed[:10]) + (" and more" if len(report.changed) > 10 else "")
    lines = [
        f"The change is {report.change}" if report.change != "needs a converter" else "The change needs a converter"
    ]
    lines[0] += f": {plural(len(blocking), 'finding')}." if blocking else f" ({changed or 'no contract differs'})."
    if affected := dict.fromkeys(str(one) for finding in blocking for one in finding.affects):
        lines.append(f"It {'might' if report.change == 'unproven' else 'would'} break {', '.join(affected)}.")
    if report.order:
        lines.append(
            f"Deploy in this order, letting each handle its backlog before the next: {', '.join(report.order)}."
        )
    return lines


def as_text(report: Report) -> Text:
    lines = []
    for finding in report.findings:
        first, *rest = lines_of(finding)
        lines += [one_line(first, "red" if finding.blocks else "yellow"), *map(one_line, rest), Text()]
    lines += [one_line(str(schedule)) for schedule in report.schedules]
    lines += [one_line(line, "bold green" if report.ok else "bold red") for line in summary(report)]
    if any(finding.blocks and finding.can_be_accepted for finding in report.findings):
        lines.append(
            Text(
                "To accept a finding that is intended, give its id and a reason under [[tool.handfast.accept]].", "dim"
            )
        )
    return Text("\n").join(lines)


def as_junit(report: Report, sites: Mapping[str, str]) -> str:
    """A case for each finding, and a passing one for each schedule and for each agent that has no finding."""
    failures = sum(finding.blocks for finding in report.findings)
    clean = [name for name in sites if name not in {finding.agent for finding in report.findings}]
    cases = len(report.findings) + len(clean) + len(report.schedules)
    counts = {"tests": str(cases), "failures": str(failures), "errors": "0"}
    suites = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(suites, "testsuite", {"name": "handfast check", **counts})
    for finding in report.findings:
        case = ElementTree.SubElement(suite, "testcase", classname=finding.agent, name=printable(finding.id))
        tag, attributes = "system-out", {}
        if finding.blocks:
            tag, attributes = "failure", {"type": finding.verdict, "message": printable(finding.message)}
        ElementTree.SubElement(case, tag, attributes).text = printable("\n".join(lines_of(finding)))
    for name in clean:
        ElementTree.SubElement(suite, "testcase", classname=name, name="contract")
    for schedule in report.schedules:
        case = ElementTree.SubElement(suite, "testcase", classname=schedule.agent, name="schedule")
        ElementTree.SubElement(case, "system-out").text = printable(str(schedule))
    ElementTree.indent(suites)
    return ElementTree.tostring(suites).decode()


def as_github(report: Report, sites: Mapping[str, str]) -> str:
    annotations = [_annotation(finding, sites.get(finding.agent)) for finding in report.findings]
    notices = [*map(str, report.schedules), *summary(report)]
    return "\n".join([*annotations, *(f"::notice::{_escaped(line)}" for line in notices)])


def _annotation(finding: Finding, site: str | None) -> str:
    properties = {"title": finding.id}
    if site:
        file, _, line = site.rpartition(":")
        properties = {"file": os.path.relpath(file, os.environ.get("GITHUB_WORKSPACE")), "line": line, **properties}
    listed = ",".join(
        f"{name}={_escaped(value).replace(':', '%3A').replace(',', '%2C')}" for name, value in properties.items()
    )
    return f"::{'error' if finding.blocks else 'warning'} {listed}::{_escaped(chr(10).join(lines_of(finding)))}"


def _escaped(text: str) -> str:
    return printable(text).replace("%", "%25").replace("\n", "%0A")
