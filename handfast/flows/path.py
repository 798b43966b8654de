"""The path that a run took through a flow, with what each node received and produced, from the records of its moves."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from handfast.bus.log import Log
from handfast.contracts.errors import Failure, FlowError
from handfast.contracts.expressions import references
from handfast.core.entries import Fact
from handfast.core.step import Step
from handfast.flows import templates
from handfast.flows.format.graph import Graph
from handfast.flows.records import has_record, read_record, read_replies, read_variables
from handfast.flows.scope import Scope
from handfast.flows.state import (
    Aborted,
    Began,
    Called,
    Change,
    Ended,
    FlowState,
    ItemEnded,
    LoopBegan,
    TakenOver,
    apply,
)
from handfast.flows.upgrade import pinned_version
from handfast.flows.versions import version_of
from handfast.registry.reader import Reader


class Crossing(NamedTuple):
    to: str
    taken: bool
    why: str


@dataclass
class Visit:
    """One run of a node, or of the body of a loop for one item."""

    node: str
    round: int
    index: int | None
    fact: Fact
    """The fact whose record last changed this visit."""
    has_ended: bool = False
    failure: Failure | None = None
    edges: list[Crossing] = field(default_factory=list)
    calls: list[str] = field(default_factory=list)
    """The ids of the steps that were called for it, which hold its input and output. A redrive adds one."""
    received: dict[str, Any] = field(default_factory=dict)
    """For a node that only computes, the value of each reference in it. It and `output` are only read on request."""
    output: Any = None


async def version_run_by(log: Log, step: Step) -> str | None:
    """Return the digest of the flow version that a step began with. One that took another over has none of its own."""
    facts = (fact for generation in sorted(step.journals) for fact in step.journals[generation])
    if first := next(filter(has_record, facts), None):
        record, _ = await read_record(log, first)
        return next((one.version for one in record.changes if isinstance(one, Began)), None)
    return await pinned_version(log, step)


def _with_records(step: Step) -> list[Fact]:
    return [fact for generation in sorted(step.journals) for fact in step.journals[generation] if has_record(fact)]


async def changes_of(log: Log, step: Step) -> list[tuple[Fact, Change]]:
    """Return every change that led to a flow's state, in order, with the fact that holds it."""
    records = [(fact, (await read_record(log, fact))[0]) for fact in reversed(_with_records(step))]
    while records and (earlier := await log.at(step.run, records[-1][1].previous)):  # It took another over.
        records.append((earlier, (await read_record(log, earlier))[0]))
    return [(fact, change) for fact, record in reversed(records) for change in record.changes]


async def visits_of(reader: Reader, step: Step, *, with_data: bool) -> list[Visit]:
    """Return a flow's visits in the order in which they began. A step that has no records has none."""
    facts, changes = _with_records(step), await changes_of(reader.log, step)
    if not changes or not isinstance(began := changes[0][1], Began):
        return []
    version = version_of(reader.registry.catalog.agents[step.agent].history[began.version])
    variables, replies = None, {}
    if with_data:
        variables = await read_variables(reader, version, step.cause)
        replies = await read_replies(reader, version, step.run, (change for _, change in changes))
    path = _Path(version.graph, FlowState(step.identity), variables, replies)
    for fact, change in changes:
        path.add(fact, change)
    return [visit for visit in path.visits.values() if visit.fact.seq >= facts[0].seq]


class _Path:
    def __init__(
        self, graph: Graph, state: FlowState, variables: Mapping[str, Any] | None, replies: Mapping[int, Any]
    ) -> None:
        self._graph, self._state, self._variables, self._replies = graph, state, variables, replies
        self.visits: dict[tuple[str, int, int | None], Visit] = {}
        self._aborted: Visit | None = None

    def add(self, fact: Fact, change: Change) -> None:
        visit = None
        if isinstance(change, Began):
            if self._aborted:
                self._aborted.has_ended, self._aborted.failure = False, None
        elif isinstance(change, TakenOver):  # The calls that were made so far are shown under the earlier step.
            for earlier in self.visits.values():
                earlier.calls.clear()
        elif change.node:
            visit = self._visit(fact, change.node, change.index if isinstance(change, Called | ItemEnded) else None)
        call = apply(self._graph, self._state, change, self._replies)
        if visit is None:
            return
        if call:
            visit.calls.append(call.step)
            visit.has_ended, visit.failure = False, None
        elif isinstance(change, Ended):
            visit.has_ended, visit.failure, visit.edges = True, change.failure, self._crossings(change)
            visit.output = self._state.latest[change.node].output
        elif isinstance(change, ItemEnded):
            visit.has_ended, visit.failure = True, change.failure
            visit.output = self._state.loops[change.node].outputs[change.index]
        elif isinstance(change, Aborted):
            visit.has_ended, visit.failure, self._aborted = True, change.failure, visit
        elif isinstance(change, LoopBegan):
            visit.received["over"] = change.items

    def _visit(self, fact: Fact, node: str, index: int | None) -> Visit:
        key = node, self._state.round_of(self._graph, node), index
        if key not in self.visits:
            self.visits[key] = Visit(*key, fact, received=self._received(node, index))
        self.visits[key].fact = fact
        return self.visits[key]

    def _received(self, name: str, index: int | None) -> dict[str, Any]:
        """Look the references up. An item shows only its own, and its loop shows those that all items share."""
        node, body = self._graph.nodes[name], self._graph.body_of(name)
        if self._variables is None or (body.is_step and (index is not None or node is body)):
            return {}
        scope, received = Scope(self._graph, self._state, self._variables, name, index), {}
        for expression, _ in templates.expressions([node.templates(), body.templates()]):
            for path in references(expression):
                if (path[0] in ("item", "index")) == (index is not None):
                    try:
                        received[".".join(path)] = scope(".".join(path))
                    except FlowError:  # The expression may have tested for it.
                        continue
        return received

    def _crossings(self, ended: Ended) -> list[Crossing]:
        crossings = []
        for number, taken in zip(self._graph.leaving[ended.node], ended.taken, strict=True):
            edge = self._graph.edges[number]
            if ended.failure:
                why = f"it failed with {ended.failure.code}"
            elif edge.condition:
                why = f"{edge.condition} is {str(taken).lower()}"
            elif edge.default:
                why = f"{'no' if taken else 'a'} condition held"
            else:
                why = "it succeeded"
            crossings.append(Crossing(edge.to, taken, why))
        return crossings
