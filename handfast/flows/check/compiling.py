"""Turns a flow into a contract, so that the registry and the gate treat it as they do any agent."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from handfast.agents.agent import Agent
from handfast.contracts.contract import CallSpec, Contract, ErrorSpec, EventSpec, FlowSpec
from handfast.contracts.exceptions import listed
from handfast.contracts.schema import navigation
from handfast.core.snapshot import Snapshot
from handfast.flows import shapes
from handfast.flows.builder import Flow
from handfast.flows.check.structure import Problem, naming_problems, shape_problems
from handfast.flows.check.types import Typing
from handfast.flows.format.document import Document, parse
from handfast.flows.format.graph import Graph
from handfast.flows.format.source import FlowInvalid, Source, UnknownAgent
from handfast.flows.shapes import plain_spec
from handfast.flows.versions import flow_agent
from handfast.registry.gate.proposal import Proposal


def checked_graph(source: Source) -> Graph:
    """Raises FlowInvalid for whatever is wrong without regard to the registry."""
    document = parse(source)
    _refuse(source, naming_problems(document))
    graph = Graph(document)
    _refuse(source, shape_problems(graph))
    return graph


def flow_agents(flows: Sequence[Flow], base: Snapshot, beside: Sequence[Contract]) -> list[Agent[..., Any]]:
    """`beside` are the agents that are deployed with them. A flow may call one that comes before it."""
    agents: list[Agent[..., Any]] = []
    for flow in flows:
        mesh = Proposal(base, [*beside, *(agent.contract for agent in agents)])
        typing = Typing(checked_graph(flow.source), mesh.new, mesh.after)
        _refuse(flow.source, typing.problems, UnknownAgent if typing.names_unknown_agent else FlowInvalid)
        agents.append(flow_agent(_contract(typing.document, typing)))
        agents[-1].site = flow.source.at(("id",)).rstrip(":")
    return agents


def _refuse(source: Source, problems: Iterable[Problem], error: type[FlowInvalid] = FlowInvalid) -> None:
    lines = [f"{source.at(place)} {message}" for place, message in problems]
    if lines:
        raise error(listed(list(dict.fromkeys(lines)), "\n"))


def _contract(document: Document, typing: Typing) -> Contract:
    def relied_on(spec: EventSpec, paths: Iterable[tuple[str, ...]]) -> EventSpec:
        return plain_spec(spec.name, shapes.reading(navigation.inlined(spec.emits), set(paths)), spec.version)

    calls = {}
    for node, (contract, sent) in typing.called.items():
        # What a loop's items are used for is not followed, so all of each counts.
        paths = {()} if typing.graph.nodes[node].type == "loop" and typing.used[node] else typing.used[node]
        calls[node] = CallSpec(
            agent=contract.name,
            sends=plain_spec(contract.input.name, sent, contract.input.version),
            reads=tuple(relied_on(spec, paths) for spec in contract.outputs),
            may_return_none=contract.may_return_none,
        )
    awaited = {
        spec.name: relied_on(
            spec,
            (path for other, one in typing.awaited.items() if one.name == spec.name for path in typing.used[other]),
        )
        for spec in typing.awaited.values()
    }
    written = navigation.union(typing.results)
    return Contract(
        name=document.id,
        owner=document.owner,
        description=document.description,
        input=relied_on(typing.input, {()} if document.input in document.schemas else typing.used["input"]),
        outputs=(plain_spec(document.output, written or {"type": "object"}, typing.output.version),),
        context=tuple(awaited.values()),
        errors=tuple(
            ErrorSpec(code=code, ladder=tuple(step.rung() for step in steps))
            for code, steps in sorted(document.errors.items())
        ),
        exposed=document.expose,
        retries_by_default=False,
        flow=FlowSpec(
            document=document.data(),
            calls=calls,
            outputs={
                name: schema
                for name, schema in typing.bodies.items()
                if name not in calls and name not in typing.awaited
            },
        ),
    )
