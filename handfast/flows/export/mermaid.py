"""This module draws a flow, or the whole mesh, as a Mermaid flowchart."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable

from handfast.contracts.contract import Contract
from handfast.flows.format.document import Document

_SHAPES = {"condition": "{}", "output": "([])", "loop": "[[]]", "approval": "[//]", "wait": "(())"}


def of_flow(document: Document) -> str:
    ids = {node.id: f"n{number}" for number, node in enumerate(document.nodes)}
    lines = ["flowchart TD", f"  start([{_label(document.input)}]) --> n0"]
    for node in document.nodes:
        shape, what = _SHAPES.get(node.type, "[]"), getattr(node.params, "agent", node.type)
        half = len(shape) // 2
        lines.append(f"  {ids[node.id]}{shape[:half]}{_label(f'{node.id}: {what}')}{shape[half:]}")
    for edge in document.edges:
        arrow = ("-.->" if edge.error else "-->") + (f"|{_label(edge.label)}|" if edge.label else "")
        lines.append(f"  {ids[edge.source]} {arrow} {ids[edge.to]}")
    return "\n".join(lines)


def of_mesh(contracts: Iterable[Contract]) -> str:
    agents = {contract.name: contract for contract in sorted(contracts, key=lambda one: (one.owner, one.name))}
    ids = {name: f"a{number}" for number, name in enumerate(agents)}
    ids |= {old: ids[name] for name, contract in agents.items() for old in contract.formerly}
    events: defaultdict[str, str] = defaultdict(lambda: f"e{len(events)}")
    lines, links = ["flowchart LR"], []
    for number, team in enumerate(dict.fromkeys(contract.owner for contract in agents.values())):
        members = [f"    {ids[name]}[{_label(name)}]" for name, contract in agents.items() if contract.owner == team]
        lines += [f"  subgraph t{number}[{_label(team)}]", *members, "  end"]
    for name, contract in agents.items():
        links += [f"  {events[spec.name]} --> {ids[name]}" for spec in contract.reads if contract.subscribes]
        links += [
            f"  {ids[name]} --> {events[spec.name]}"
            for spec in (contract.writes if contract.publishes_outputs else contract.emits)
        ]
        for verb, others in (("fallback", contract.fallbacks), ("calls", contract.called)):
            links += [f"  {ids[name]} -.->|{verb}| {ids[other]}" for other in dict.fromkeys(others) if other in ids]
    return "\n".join([*lines, *(f"  {node}([{_label(name)}])" for name, node in events.items()), *links])


def _label(text: str) -> str:
    """Return a quoted label, with anything that Mermaid or HTML could read as syntax written as an entity."""
    return '"' + re.sub(r"[^\w .:=,*+/-]", lambda found: f"#{ord(found[0])};", text) + '"'
