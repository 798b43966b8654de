"""The gate's report as text, JUnit and GitHub annotations."""

from __future__ import annotations

import os
from collections.abc import Mapping
from xml.etree import ElementTree

from rich.text import Text

from handfast.cli.output import one_line, plural, printable
from handfast.registry.findings import Finding, Report, lines_of


def summary(report: Report) -> list[str]:
    blocking = [finding for finding in report.findings if finding.blocks]
    changed = ", ".join(report.changed[:10]) + (" and more" if len(report.changed) > 10 else "")
    lines = [
        f"The change is {report.change}" if report.change != "needs a converter" else "The change needs a converter"
    ]
    lines[0] += f": {plural(len(blocking), 'finding')}." if blocking else f" ({changed or 'no contract differs'})."
    if affected := dict.fromkeys(str(one) for finding in blocking for one in finding.affects):
        lines.append(f"It would break {', '.join(affected)}.")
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
    lines += [one_line(line, "bold green" if report.ok else "bold red") for line in summary(report)]
    if not report.ok:
        lines.append(
            Text(
                "To accept a finding that is intended, give its id and a reason under [[tool.handfast.accept]].", "dim"
            )
        )
    return Text("\n").join(lines)


def as_junit(report: Report, sites: Mapping[str, str]) -> str:
    """A case for each finding, and a passing one for each agent that has none."""
    failures = sum(finding.blocks for finding in report.findings)
    clean = [name for name in sites if name not in {finding.agent for finding in report.findings}]
    counts = {"tests": str(len(report.findings) + len(clean)), "failures": str(failures), "errors": "0"}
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
    ElementTree.indent(suites)
    return ElementTree.tostring(suites).decode()


def as_github(report: Report, sites: Mapping[str, str]) -> str:
    annotations = [_annotation(finding, sites.get(finding.agent)) for finding in report.findings]
    return "\n".join([*annotations, *(f"::notice::{_escaped(line)}" for line in summary(report))])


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
