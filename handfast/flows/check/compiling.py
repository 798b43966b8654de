"""Turns a flow into a contract, so that the registry and the gate treat it as they do any agent."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from handfast.agents.agent import Agent
from handfast.contracts.contract import Contract, ErrorSpec, EventSpec, FlowSpec
from handfast.contracts.exceptions import listed
from handfast.contracts.schema import navigation
from handfast.core.catalog import Catalog
from handfast.core.lineage import Lineages
from handfast.core.snapshot import Snapshot, parties_in
from handfast.flows import shapes
from handfast.flows.builder import Flow
from handfast.flows.check.pins import Pins, places_of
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
    return _agents(flows, base, beside, lambda _: (), is_dev=False)


def as_served(
    flows: Sequence[Flow], catalog: Catalog, beside: Sequence[Contract], *, is_dev: bool = False
) -> list[Agent[..., Any]]:
    """Do as `flow_agents` does on a live mesh, which also knows each flow's earlier versions."""

    def versions_of(flow: Flow) -> Iterable[Contract]:
        known = next(filter(None, map(catalog.find, (flow.name, *flow.formerly))), None)
        return known.history.values() if known else ()

    return _agents(flows, catalog.snapshot(), beside, versions_of, is_dev=is_dev) if flows else []


def is_an_earlier_version(contract: Contract, catalog: Catalog) -> bool:
    """Serving such a version's file leaves the current one as it is, so that a restart undoes no promotion."""
    known = catalog.continued_by(contract)
    if not (contract.flow and known and (current := known.contract).flow) or known.retired:
        return False
    assert current.flow
    same_versions = all(
        spec.version == places_of(current).get(key, spec).version for key, spec in places_of(contract).items()
    )
    return contract.digest in known.history and not (contract.flow.document == current.flow.document and same_versions)


def _agents(
    flows: Sequence[Flow],
    base: Snapshot,
    beside: Sequence[Contract],
    versions_of: Callable[[Flow], Iterable[Contract]],
    *,
    is_dev: bool,
) -> list[Agent[..., Any]]:
    agents: list[Agent[..., Any]] = []
    for flow in flows:
        graph, mesh = checked_graph(flow.source), Proposal(base, [*beside, *(agent.contract for agent in agents)])
        current = next(filter(None, map(base.agent, (flow.name, *flow.formerly))), None)
        versions = [*versions_of(flow), *([current] if current else [])]
        same = next((one for one in reversed(versions) if _is_built_from(one, flow, graph.document)), None)
        if same and not is_dev and (same is not (current or same) or not _is_touched(same, mesh)):
            contract = same  # An unchanged file is the registered version, whatever the other teams have done since.
        else:
            try:
                contract = _compiled(flow, graph, mesh, [same, *versions[::-1]] if same else versions[::-1])
            except FlowInvalid:
                if is_dev or not same:
                    raise
                contract = same  # The gate then says what the agents beside it would break.
        agents.append(flow_agent(contract))
        agents[-1].site, agents[-1].siblings = flow.source.at(("id",)).rstrip(":"), flow.siblings
    return agents


def _is_built_from(contract: Contract, flow: Flow, document: Document) -> bool:
    if not (contract.flow and contract.flow.document == document.data()):
        return False
    used = {spec.type for spec in (contract.input, *contract.outputs, *contract.context)}
    return used.issuperset(flow.versions.items())


def _is_touched(flow: Contract, mesh: Proposal) -> bool:
    """Return whether an agent that is deployed beside a flow changes one of the flow's event types."""
    types = {name for _, name in places_of(flow)}
    changed = (one for one in mesh.contracts if one.name in mesh.changed)
    return any(spec.name in types for one in changed for spec in (one.input, *one.writes))


def _compiled(flow: Flow, graph: Graph, mesh: Proposal, registered: Sequence[Contract]) -> Contract:
    lineages = Lineages(
        [*mesh.base.history, *parties_in(mesh.old.values())], [*mesh.base.publishers, *parties_in(mesh.new.values())]
    )
    typing = Typing(graph, mesh.by_any_name, lineages, Pins(graph.document, registered, flow.versions, lineages))
    _refuse(flow.source, typing.problems, UnknownAgent if typing.names_unknown_agent else FlowInvalid)
    return _contract(graph.document, typing)


def _refuse(source: Source, problems: Iterable[Problem], error: type[FlowInvalid] = FlowInvalid) -> None:
    lines = [f"{source.at(place)} {message}" for place, message in problems]
    if lines:
        raise error(listed(list(dict.fromkeys(lines)), "\n"))


def _contract(document: Document, typing: Typing) -> Contract:
    def relied_on(spec: EventSpec, paths: Iterable[tuple[str, ...]]) -> EventSpec:
        return plain_spec(spec.name, shapes.reading(navigation.inlined(spec.emits), set(paths)), spec.version)

    calls = {}
    for node, call in typing.called.items():
        # What a loop's items are used for is not followed, so all of each counts.
        paths = {()} if typing.used[node] and typing.graph.nodes[node].type == "loop" else typing.used[node]
        calls[node] = call.model_copy(update={"reads": tuple(relied_on(spec, paths) for spec in call.reads)})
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
        input=relied_on(typing.input, {()} if typing.input.name in document.schemas else typing.used["input"]),
        outputs=(plain_spec(typing.output.name, written or {"type": "object"}, typing.output.version),),
        context=tuple(awaited.values()),
        errors=tuple(
            ErrorSpec.of(code, [step.rung() for step in steps]) for code, steps in sorted(document.errors.items())
        ),
        formerly=tuple(document.formerly),
        exposed=document.expose,
        retries_by_default=False,
        ordered_by=document.ordered_by,
        has_undo=typing.graph.has_undo,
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
