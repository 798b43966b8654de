"""Where a run of a flow stands: a pure fold of its nodes' endings, which gives the same in whatever order they come.

A node runs once every edge into it is decided, if any was taken; otherwise it is skipped, and so are its edges.
A cycle goes in rounds. When a round is over, the next starts from the back edges that were taken. If there are none,
the edges into the rest of the flow are decided.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from handfast.contracts.errors import Failure, FlowError, RemoteFailure, StepLimit
from handfast.flows import templates
from handfast.flows.format.graph import Graph
from handfast.flows.nodes.condition import holds
from handfast.flows.templates import Lookup


class Visit(NamedTuple):
    node: str
    number: int
    """1 the first time that this node runs."""


class Ending(NamedTuple):
    output: Any = None
    type: str | None = None
    failure: Failure | None = None

    def variable(self) -> dict[str, Any]:
        error = self.failure and self.failure.model_dump(include={"code", "reason", "detail"})
        return {"output": self.output, "type": self.type, "error": error}


@dataclass
class Passage:
    """One visit that has ended, and why each edge was or was not taken."""

    visit: Visit
    ending: Ending
    round: int
    edges: list[tuple[str, bool, str]] = field(default_factory=list)
    writes: dict[str, Any] = field(default_factory=dict)


class Progress:
    def __init__(self, graph: Graph, variables: Mapping[str, Any]) -> None:
        self._graph, self._variables = graph, variables
        self.passages: list[Passage] = []
        self.ready: list[Visit] = []
        """The caller takes visits from here, and reports each to `end`."""
        self._by_node: dict[str, list[Passage]] = {name: [] for name in graph.order}
        self._writers = [name for name in graph.order if graph.nodes[name].set]
        self._taken: dict[int, bool] = {}
        self._running: set[Visit] = set()
        self._round, self._left, self._undecided = Counter[str](), Counter[str](), Counter[str]()
        self._activated: set[str] = {graph.order[0]}
        self._entries = Counter(graph.cycle[edge.to][0] for n, edge in self._live_edges() if not self._is_inner(n))
        self._settle(self._begin_round(graph.order[0]))

    def _live_edges(self) -> list[tuple[int, Any]]:
        return [
            (number, self._graph.edges[number]) for name in self._graph.order for number in self._graph.leaving[name]
        ]

    def _is_inner(self, number: int) -> bool:
        edge = self._graph.edges[number]
        return self._graph.cycle[edge.source] is self._graph.cycle[edge.to]

    def result(self) -> Any:
        """Once nothing is ready or running: the value of the first output node, in the document, that was reached."""
        for node in self._graph.document.nodes:
            if node.type == "output" and (passages := self._by_node.get(node.id)):
                return passages[-1].ending.output
        ends = [one.visit.node for one in self.passages if not any(taken for _, taken, _ in one.edges)]
        raise FlowError(f"no output was reached: no edge was taken from {', '.join(sorted(ends))}. Add a default edge")

    def end(self, visit: Visit, ending: Ending) -> None:
        """Raises the node's failure if no edge takes it. Hearing of a visit twice changes nothing."""
        if visit not in self._running:
            return
        self._running.remove(visit)
        graph, name = self._graph, visit.node
        passage = Passage(visit, ending, self._round[graph.cycle[name][0]])
        self.passages.append(passage)
        self._by_node[name].append(passage)
        lookup = self.lookup(name, ended=True)
        try:
            if not ending.failure:
                passage.writes = templates.render(graph.nodes[name].set, lookup)
            self._choose_edges(passage, lookup)
        except FlowError as error:
            raise FlowError(f"after the node {name}: {error}") from None
        if ending.failure and not any(taken for _, taken, _ in passage.edges):
            raise RemoteFailure(ending.failure.prefixed(f"in the node {name}: "))
        self._settle(self._resolved(name, ran=True))

    def handles(self, node: str, code: str) -> bool:
        return any(self._graph.edges[number].error in (code, "*") for number in self._graph.leaving[node])

    def _choose_edges(self, passage: Passage, lookup: Lookup) -> None:
        edges = {number: self._graph.edges[number] for number in self._graph.leaving[passage.visit.node]}
        failure = passage.ending.failure
        held = {n: holds(edge.condition, lookup) for n, edge in edges.items() if edge.condition and not failure}
        for number, edge in edges.items():
            if failure:
                has_its_own = any(other.error == failure.code for other in edges.values())
                taken, why = edge.error == (failure.code if has_its_own else "*"), f"it failed with {failure.code}"
            elif edge.condition:
                taken, why = held[number], f"{edge.condition} is {str(held[number]).lower()}"
            elif edge.default:
                taken, why = not any(held.values()), f"{'a' if any(held.values()) else 'no'} condition held"
            else:
                taken, why = edge.error is None, "it succeeded"
            # An edge out of a cycle stays taken, whatever later rounds do.
            self._taken[number] = taken or (not self._is_inner(number) and self._taken.get(number, False))
            passage.edges.append((edge.to, taken, why))

    def _begin_round(self, head: str) -> list[str]:
        members = self._graph.cycle[head]
        self._round[head] += 1
        self._left[head] = len(members)
        for name in members:
            inner = [number for number in self._graph.entering[name] if self._is_inner(number)]
            self._undecided[name] = sum(number not in self._graph.back for number in inner)
        return [name for name in members if not self._undecided[name]]

    def _settle(self, decided: list[str]) -> None:
        """Start or skip each node whose edges are all decided."""
        while decided:
            name = decided.pop(0)
            if name not in self._activated:
                decided += self._resolved(name, ran=False)
                continue
            self._activated.remove(name)
            limit = self._graph.document.max_steps
            if limit and len(self.passages) + len(self._running) >= limit:
                raise StepLimit(f"the flow has run its max_steps of {limit} nodes")
            self.ready.append(visit := Visit(name, len(self._by_node[name]) + 1))
            self._running.add(visit)

    def _resolved(self, name: str, *, ran: bool) -> list[str]:
        graph, decided = self._graph, []
        for number in (n for n in graph.leaving[name] if self._is_inner(n) and n not in graph.back):
            target = graph.edges[number].to
            if ran and self._taken[number]:
                self._activated.add(target)
            self._undecided[target] -= 1
            decided += [target] * (not self._undecided[target])
        self._left[head := graph.cycle[name][0]] -= 1
        return decided if self._left[head] else self._end_round(head)

    def _end_round(self, head: str) -> list[str]:
        graph, decided = self._graph, []
        leaving = [number for member in graph.cycle[head] for number in graph.leaving[member]]
        if again := {graph.edges[n].to for n in leaving if n in graph.back and self._taken.pop(n, False)}:
            self._activated |= again
            return self._begin_round(head)
        for number in (number for number in leaving if not self._is_inner(number)):
            target = graph.edges[number].to
            if self._taken.get(number):
                self._activated.add(target)
            self._entries[theirs := graph.cycle[target][0]] -= 1
            decided += [] if self._entries[theirs] else self._begin_round(theirs)
        return decided

    def lookup(self, node: str, *, ended: bool = False, **more: Any) -> Lookup:
        """Expressions as a node sees them: only what is over whenever it runs, so that timing changes nothing."""

        def variable(name: str) -> Any:
            if name in more or name in self._variables:
                return more[name] if name in more else self._variables[name]
            if name == "state":
                return self._state(node, ended)
            if name == "ran":
                return {
                    other: bool((seen := self._seen(other, node, ended)) and not seen[-1].ending.failure)
                    for other in named
                }
            return (seen[-1].ending if (seen := self._seen(name, node, ended)) else Ending()).variable()

        def value_of(expression: str) -> Any:
            paths = [path[1:2] for path in templates.references(expression) if path[0] == "ran"]
            named[:] = [path[0] for path in paths] if all(paths) else self._graph.order
            return templates.evaluate(expression, variable)

        named: list[str] = []
        return value_of

    def _seen(self, other: str, node: str, ended: bool) -> list[Passage]:
        graph, passages = self._graph, self._by_node[other]
        if graph.precedes(other, node) or (ended and other == node):
            return passages
        current = self._round[graph.cycle[node][0]]
        return [one for one in passages if one.round < current] if graph.cycle[other] is graph.cycle[node] else []

    def _state(self, node: str, ended: bool) -> dict[str, Any]:
        graph = self._graph
        seen = [passage for writer in self._writers for passage in self._seen(writer, node, ended)]
        seen.sort(key=lambda one: (graph.rank[graph.cycle[one.visit.node][0]], one.round, graph.rank[one.visit.node]))
        state: dict[str, Any] = {}
        for name, shared in graph.document.state.items():
            values = [passage.writes[name] for passage in seen if name in passage.writes]
            if shared.reducer == "append":
                state[name] = [*(shared.initial or ()), *values]
            elif shared.reducer == "merge":
                state[name] = _merged(name, [shared.initial or {}, *values])
            else:
                state[name] = values[-1] if values else shared.initial
        return state


def _merged(name: str, values: list[Any]) -> dict[str, Any]:
    if not all(isinstance(value, dict) for value in values):
        raise FlowError(f"state.{name} is merged, so each value written to it must be an object")
    return {key: item for value in values for key, item in value.items()}
