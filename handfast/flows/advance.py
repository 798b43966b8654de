"""Advances a flow: takes in the calls that have ended, computes what follows, and returns the calls to start.

This is pure. It is also the only place where a flow's expressions are evaluated. Each value goes into a change, which
the flow's decider stores before anything that depends on it, so nothing that a flow computed is computed again.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from handfast.contracts import jsontext
from handfast.contracts.errors import AgentError, Failure, FlowError, RemoteFailure, StepLimit, Timeout
from handfast.flows import templates
from handfast.flows.format.graph import Graph
from handfast.flows.nodes.agent import AgentNode
from handfast.flows.nodes.base import Node
from handfast.flows.nodes.condition import holds
from handfast.flows.nodes.loop import MOST_ITEMS, Loop
from handfast.flows.nodes.wait import WaitNode
from handfast.flows.scope import Scope
from handfast.flows.state import (
    Aborted,
    Called,
    Change,
    Ended,
    FlowState,
    ItemEnded,
    LoopBegan,
    LoopState,
    NodeResult,
    OpenCall,
    apply,
)

CHANGES_IN_A_MOVE = 400
"""A long computation is stored in several moves, and between them the service's other agents get their turn."""


class Ending(NamedTuple):
    """How a call or a computation ended."""

    output: Any = None
    type: str | None = None
    failure: Failure | None = None
    reply: int = 0
    """The sequence of the reply, if the output can be read from there again as it is."""
    at: float = 0
    awaited_seq: int = 0


class Start(NamedTuple):
    call: OpenCall
    data: bytes | None
    """The call's input, or None if it is made again with the input that it had."""


@dataclass
class Move:
    state: FlowState
    """The state after the changes."""
    changes: list[Change] = field(default_factory=list)
    starts: list[Start] = field(default_factory=list)
    is_finished: bool = False
    output: Any = None
    has_more: bool = False
    """There is more to compute, once this move is stored."""


class Advance:
    """Makes one move from a state, which it leaves as it is."""

    def __init__(
        self, graph: Graph, state: FlowState, variables: Mapping[str, Any], callee_of: Callable[[str], str]
    ) -> None:
        """`callee_of` names the agent that a node calls directly, or gives "" if the flow runs the node itself."""
        self.graph, self.state = graph, state.copy()
        self._variables, self._callee_of = variables, callee_of
        self._replies: dict[int, Any] = {}
        self._move = Move(self.state)
        self._at_node = ""

    def move(self, endings: Iterable[tuple[OpenCall, Ending]] = (), *, is_overdue: bool = False) -> Move:
        """A flow that is overdue may still finish with what was stored in time, but starts nothing except waits."""
        move = self._move
        try:
            for call, ending in endings:
                self._at_node = call.node
                self._end_call(call, ending)
            while self.has_room() and self._take_a_step():
                pass
            self._at_node = ""
            move.has_more = can_move(self.graph, self.state)
            starts_work = any(not isinstance(self.graph.body_of(one.call.node), WaitNode) for one in move.starts)
            if is_overdue and (move.has_more or starts_work):
                raise Timeout("the flow ran past its timeout")
            if not (move.has_more or self.state.calls):
                move.output, move.is_finished = self._output(), True
        except AgentError as error:
            self.abort(Failure.of(error))
        return move

    def has_room(self) -> bool:
        return len(self._move.changes) < CHANGES_IN_A_MOVE

    def abort(self, failure: Failure) -> Move:
        self.change(Aborted(failure, self._at_node))
        self._move.starts, self._move.has_more, self._move.is_finished = [], False, False
        return self._move

    def change(self, change: Change, data: bytes | None = None) -> None:
        self._move.changes.append(change)
        if call := apply(self.graph, self.state, change, self._replies):
            self._move.starts.append(Start(call, data))

    def call_again(self, call: OpenCall, input_seq: int) -> None:
        """Make a call that failed or was stopped again, with the same input and the same idempotency key."""
        self.change(Called(call.node, self._callee_of(call.node), call.index, call.number + 1, input_seq))

    def start_again(self, call: OpenCall) -> None:
        """Start a call that a move which failed had opened, and that was therefore never stored."""
        self._move.starts.append(Start(call, None))

    def retry_item(self, node: str, index: int) -> None:
        """Try an item of a loop again that failed before any step was called for it."""
        self._start_item(node, index)

    def _scope(self, node: str, index: int | None = None) -> Scope:
        return Scope(self.graph, self.state, self._variables, node, index)

    def _take_a_step(self) -> bool:
        for name, loop in self.state.loops.items():
            self._at_node = name
            if _may_start_an_item(self.graph, name, loop):
                self._start_item(name, loop.started)
                return True
            if not loop.open:
                self._end_loop(name, loop)
                return True
        if self.state.ready:
            self._start(self.state.ready[0])
            return True
        return False

    def _start(self, name: str) -> None:
        node, scope, limit = self.graph.nodes[name], self._scope(name), self.graph.document.max_steps
        self._at_node = ""
        if limit and self.state.nodes_run >= limit:
            raise StepLimit(f"the flow has run its max_steps of {limit} nodes")
        self._at_node = name
        try:
            if isinstance(node, Loop):
                return self.change(LoopBegan(name, self.items_of(node, scope)))
            if node.is_step:
                return self.change(Called(name, self._callee_of(name)), input_of(node, scope))
            ending = Ending(node.evaluate(scope))
        except AgentError as error:
            ending = Ending(failure=Failure.of(error))
        return self._end_visit(name, ending)

    def items_of(self, node: Loop, scope: Scope) -> list[Any]:
        items = templates.render(node.params.over, scope)
        if not isinstance(items, list) or len(items) > MOST_ITEMS:
            raise FlowError(f"a loop goes over a list of up to {MOST_ITEMS:,} items")
        return items

    def _start_item(self, name: str, index: int) -> None:
        body, scope = self.graph.body_of(name), self._scope(name, index)
        try:
            if body.is_step:
                self.change(Called(name, self._callee_of(name), index), input_of(body, scope))
            else:
                self.change(ItemEnded(name, index, output=body.evaluate(scope)))
        except AgentError as error:
            self.change(ItemEnded(name, index, failure=Failure.of(error)))

    def _end_loop(self, name: str, loop: LoopState) -> None:
        """A loop fails as its earliest failed item did."""
        if loop.failures:
            index = min(loop.failures)
            self._end_visit(name, Ending(failure=loop.failures[index].prefixed(f"item {index}: "), at=loop.at))
        else:
            self._end_visit(name, Ending(loop.outputs, at=loop.at))

    def _end_call(self, call: OpenCall, ending: Ending) -> None:
        if (step := call.step) not in self.state.calls:  # The same ending can be heard of twice.
            return None
        if ending.reply:
            self._replies[ending.reply] = ending.output
        if call.index is None:
            return self._end_visit(call.node, ending, step)
        output = None if ending.reply else ending.output
        return self.change(ItemEnded(call.node, call.index, step, ending.reply, output, ending.failure, ending.at))

    def _end_visit(self, name: str, ending: Ending, call: str = "") -> None:
        """Raises the node's failure if no edge takes it."""
        scope, failure = self._scope(name), ending.failure
        scope.own_result = NodeResult(ending.output, ending.type, failure, 0, 0)
        try:
            scope.own_writes = writes = {} if failure else self._writes(name, scope)
            taken = self._edges_taken(name, scope, failure)
        except FlowError as error:
            raise FlowError(f"after the node {name}: {error}") from None
        if failure and not any(taken):
            raise RemoteFailure(failure.prefixed(f"in the node {name}: "))
        output = None if ending.reply or name in self.state.loops else ending.output
        self.change(
            Ended(name, taken, call, ending.reply, output, ending.type, failure, writes, ending.at, ending.awaited_seq)
        )

    def _writes(self, name: str, scope: Scope) -> dict[str, Any]:
        if not self.graph.nodes[name].set:
            return {}
        writes: dict[str, Any] = templates.render(self.graph.nodes[name].set, scope)
        for shared, value in writes.items():
            if self.graph.document.state[shared].reducer == "merge" and not isinstance(value, dict):
                raise FlowError(f"state.{shared} is merged, so each value written to it must be an object")
        return writes

    def _edges_taken(self, name: str, scope: Scope, failure: Failure | None) -> list[bool]:
        edges = [self.graph.edges[number] for number in self.graph.leaving[name]]
        if failure:
            code = failure.code if any(edge.error == failure.code for edge in edges) else "*"
            return [edge.error == code for edge in edges]
        held = [edge.condition is not None and holds(edge.condition, scope) for edge in edges]
        return [
            is_true if edge.condition else not any(held) if edge.default else edge.error is None
            for edge, is_true in zip(edges, held, strict=True)
        ]

    def _output(self) -> Any:
        """Return the value of the first output node, in the document, that was reached."""
        for node in self.graph.document.nodes:
            if node.type == "output" and node.id in self.state.latest:
                return self.state.latest[node.id].output
        ends = ", ".join(sorted(self.state.dead_ends))
        raise FlowError(f"no output was reached: no edge was taken from {ends}. Add a default edge")


def can_move(graph: Graph, state: FlowState) -> bool:
    """Return whether a flow has something to compute or to start, without waiting for a call."""
    loops = state.loops.items()
    return bool(state.ready) or any(not loop.open or _may_start_an_item(graph, name, loop) for name, loop in loops)


def only_awaits_one_loop(state: FlowState) -> bool:
    """Return whether nothing can start until every open call has ended, since they are the last items of one loop."""
    return any(loop.open == len(state.calls) and loop.started == len(loop.items) for loop in state.loops.values())


def _may_start_an_item(graph: Graph, name: str, loop: LoopState) -> bool:
    """After a failure, no further item starts."""
    node = graph.nodes[name]
    assert isinstance(node, Loop)
    return loop.started < len(loop.items) and loop.open < node.params.concurrency and not loop.failures


def input_of(node: Node, scope: Scope) -> bytes:
    """Return what a node's step is given: an agent's input, or else the value of each of the node's expressions."""
    if isinstance(node, AgentNode):
        given = templates.render(node.params.input, scope)
    else:
        found = (expression for expression, _ in templates.expressions(node.templates()))
        given = {expression: scope(expression) for expression in found if not templates.outside(expression)}
    try:
        return jsontext.dumps(given)
    except ValueError as error:
        raise FlowError(f"the node's input cannot be written as JSON: {error}") from None


def started_at(graph: Graph, state: FlowState, node: str) -> float:
    """Return when a node became ready, by when the facts that led there were stored."""
    before = (result.at for name, result in state.latest.items() if graph.upstream[node] & graph.bit[name])
    return max(state.began, max(before, default=0))
