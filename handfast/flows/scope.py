"""The variables that a node's expressions see.

They hold only what is over whenever the node runs, so the order in which parallel branches end changes nothing.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from handfast.flows import templates
from handfast.flows.format.graph import Graph
from handfast.flows.state import FlowState, NodeResult, lifted, reduce


class _Lazy(Mapping[str, Any]):
    """A mapping that works out only the values that are asked for."""

    def __init__(self, keys: Collection[str], value_of: Callable[[str], Any]) -> None:
        self._keys, self._value_of = keys, value_of

    def __getitem__(self, key: str) -> Any:
        if key not in self._keys:
            raise KeyError(key)
        return self._value_of(key)

    def __contains__(self, key: object) -> bool:
        return key in self._keys

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)


class Scope:
    def __init__(
        self, graph: Graph, state: FlowState, variables: Mapping[str, Any], node: str, index: int | None = None
    ) -> None:
        """`variables` has `input` and `metadata`. With an `index`, the scope is that of one item of a loop."""
        self._graph, self._state, self._variables, self._node = graph, state, variables, node
        if index is not None:
            self._variables = {**variables, "item": state.loops[node].items[index], "index": index}
        self.own_result: NodeResult | None = None
        """The node's `set` and the conditions on its edges also see its own result."""
        self.own_writes: Mapping[str, Any] = {}

    def __call__(self, expression: str) -> Any:
        """Return the value of an expression. Raises FlowError."""
        return templates.evaluate(expression, self.variable)

    def variable(self, name: str) -> Any:
        if name in self._variables:
            return self._variables[name]
        if name == "state":
            return _Lazy(self._graph.document.state, self._shared)
        if name == "ran":
            return _Lazy(self._graph.rank, lambda node: bool((result := self._result(node)) and not result.failure))
        if name not in self._graph.rank:
            raise KeyError(name)
        if (result := self._result(name)) is None:
            return {"output": None, "type": None, "error": None}
        error = result.failure and result.failure.model_dump(include={"code", "reason", "detail"})
        return {"output": result.output, "type": result.type, "error": error}

    def _result(self, other: str) -> NodeResult | None:
        graph, state = self._graph, self._state
        if other == self._node and self.own_result:
            return self.own_result
        latest = state.latest.get(other)
        if graph.precedes(other, self._node):
            return latest
        if latest is None or graph.cycle[other] is not graph.cycle[self._node]:
            return None
        return latest if latest.round < state.round_of(graph, other) else state.previous.get(other)

    def _shared(self, name: str) -> Any:
        graph, state, declared = self._graph, self._state, self._graph.document.state[name]
        reducer, value = declared.reducer, declared.initial
        if reducer and value is None:
            value = [] if reducer == "append" else {}
        cycles_seen = set()
        for writer in graph.writers.get(name, ()):
            cycle, precedes = graph.cycle[writer], graph.precedes(writer, self._node)
            if cycle[0] not in cycles_seen and (precedes or cycle is graph.cycle[self._node]):
                cycles_seen.add(cycle[0])
                if name in (earlier := state.earlier_writes.get(cycle[0], {})):
                    value = reduce(reducer, value, earlier[name])
            writes = self.own_writes if writer == self._node else state.writes.get(writer, {}) if precedes else {}
            if name in writes:
                value = reduce(reducer, value, lifted(reducer, writes[name]))
        return value
