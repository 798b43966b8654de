"""Where one run of a flow stands, as a fold of the changes that its journal records.

`apply` only keeps the books. It evaluates no expression, so a state that is rebuilt from the log is the state that
was there. A node runs once every edge into it is decided, if any of them was taken. Otherwise it is skipped, and so
are its edges. A cycle goes in rounds: when one is over, the next starts from the back edges that were taken, and if
there are none, the edges into the rest of the flow are decided.
"""

from __future__ import annotations

import dataclasses
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from operator import attrgetter, methodcaller
from typing import Annotated, Any

from pydantic import AfterValidator, ConfigDict, PlainSerializer, TypeAdapter

from handfast.contracts.errors import Failure
from handfast.contracts.expressions import tagged, untagged
from handfast.core.facts import call_identity, call_step_id
from handfast.flows.format.graph import Graph

Value = Annotated[Any, PlainSerializer(tagged), AfterValidator(untagged)]
"""A value that a flow has computed or read. It is stored with its types, so a Decimal does not come back as text."""

# The changes. Each has a required field that no change before it in `Change` has, by which it is told apart in JSON.


@dataclass(slots=True)
class Began:
    """The flow begins, or goes on after a failure."""

    version: str
    """The digest of the flow version, which the run keeps."""
    at: float


@dataclass(slots=True)
class Called:
    """A node, or one item of a loop, is given to a step."""

    node: str
    agent: str
    """The agent that is called directly. It is empty if the flow runs the node as a step of its own."""
    index: int | None = None
    number: int = 0
    """How many times this call was made before."""
    input_seq: int = 0
    """If it was made before, the sequence of the fact that holds its input."""


@dataclass(slots=True)
class LoopBegan:
    node: str
    items: list[Value]


@dataclass(slots=True)
class Ended:
    """A visit of a node is over."""

    node: str
    taken: list[bool]
    """For each edge that leaves the node, whether it is taken."""
    call: str = ""
    """The id of the step that was called."""
    reply: int = 0
    """The sequence of the reply that holds the output. Without one the output is here, or in a loop's items."""
    output: Value = None
    type: str | None = None
    failure: Failure | None = None
    writes: dict[str, Value] = field(default_factory=dict)
    at: float = 0
    awaited_seq: int = 0


@dataclass(slots=True)
class ItemEnded:
    node: str
    index: int
    call: str = ""
    reply: int = 0
    output: Value = None
    failure: Failure | None = None
    at: float = 0


@dataclass(slots=True)
class Aborted:
    """The flow fails. Whatever it had begun stays open, for a retry or a redrive to go on from."""

    failure: Failure
    node: str = ""


@dataclass(slots=True)
class TakenOver:
    """The flow was called again, and this step goes on from the records of the step that answered the call before."""

    from_step: str


Change = Began | Called | LoopBegan | Ended | ItemEnded | Aborted | TakenOver


@dataclass(slots=True)
class OpenCall:
    """A call whose outcome the flow has not yet taken in."""

    node: str
    agent: str
    index: int | None
    number: int
    identity: str
    step: str
    """The id of the step that answers it."""
    input_seq: int = 0

    def stored_at(self, seq: int) -> OpenCall:
        return OpenCall(self.node, self.agent, self.index, self.number, self.identity, self.step, seq)


@dataclass(slots=True)
class NodeResult:
    output: Value
    type: str | None
    failure: Failure | None
    round: int
    at: float


@dataclass(slots=True)
class LoopState:
    items: list[Value]
    outputs: list[Value]
    """Copies of a state share this list. A slot is only read after the change that fills it has been applied."""
    started: int = 0
    open: int = 0
    failures: dict[int, Failure] = field(default_factory=dict)
    failed_calls: dict[int, OpenCall] = field(default_factory=dict)
    at: float = 0


@dataclass(slots=True)
class FlowState:
    """Its size depends on the flow and its data, and not on how many rounds have been run."""

    identity: str
    """The identity of the flow's step, from which those of its calls come."""
    version: str = ""
    began: float = 0
    failure: Failure | None = None
    is_taken_over: bool = False
    """The state is that of an earlier step, and this one has yet to begin."""
    nodes_run: int = 0
    # The fields from here on are lists and dicts, which `copy` copies.
    ready: list[str] = field(default_factory=list)
    """The nodes that are to be started."""
    calls: dict[str, OpenCall] = field(default_factory=dict)
    """The open calls, by the id of the step that answers each."""
    loops: dict[str, LoopState] = field(default_factory=dict)
    visits: dict[str, int] = field(default_factory=dict)
    latest: dict[str, NodeResult] = field(default_factory=dict)
    previous: dict[str, NodeResult] = field(default_factory=dict)
    """For a node in a cycle, the result before its latest. A node that runs beside it sees that one."""
    awaited: dict[str, int] = field(default_factory=dict)
    """For a node that waits for events, the sequence of the last that it took."""
    writes: dict[str, dict[str, Value]] = field(default_factory=dict)
    """What each node wrote to shared fields in the current round of its cycle."""
    earlier_writes: dict[str, dict[str, Value]] = field(default_factory=dict)
    """For each cycle, by its first node, what its earlier rounds wrote, reduced to one value for each field."""
    dead_ends: list[str] = field(default_factory=list)
    """The nodes from which no edge was taken."""
    # These decide which node is next. Cycles are named by their first node, and a node on none is a cycle of one.
    taken: dict[int, bool] = field(default_factory=dict)
    activated: dict[str, bool] = field(default_factory=dict)
    undecided: dict[str, int] = field(default_factory=dict)
    rounds: dict[str, int] = field(default_factory=dict)
    left_in_round: dict[str, int] = field(default_factory=dict)
    entries_decided: dict[str, int] = field(default_factory=dict)

    def copy(self) -> FlowState:
        """Return a state that can be changed while this one stays as it is. The values in it are shared."""
        state = FlowState(*_VALUES(self), *map(_COPY, _COLLECTIONS(self)))
        for name, loop in state.loops.items():
            failures, failed_calls = loop.failures.copy(), loop.failed_calls.copy()
            state.loops[name] = dataclasses.replace(loop, failures=failures, failed_calls=failed_calls)
        return state

    def round_of(self, graph: Graph, node: str) -> int:
        return self.rounds.get(graph.cycle[node][0], 0)

    def open_call(self, change: Called) -> OpenCall:
        """Return the call that a change makes. Its node's visit must have begun."""
        key = f"{change.node}.{self.visits[change.node]}" + ("" if change.index is None else f".{change.index}")
        identity = call_identity(self.identity, key)
        step = call_step_id(identity, change.number)
        return OpenCall(change.node, change.agent, change.index, change.number, identity, step, change.input_seq)


_VALUES = attrgetter(*(one.name for one in dataclasses.fields(FlowState) if not callable(one.default_factory)))
_COLLECTIONS = attrgetter(*(one.name for one in dataclasses.fields(FlowState) if callable(one.default_factory)))
_COPY = methodcaller("copy")


@dataclass(slots=True)
class Record:
    """What one fact of a flow's journal says that the flow did."""

    changes: list[Change]
    previous: int = 0
    """The sequence of the record before this one."""
    others: list[int] = field(default_factory=list)
    """The sequences of the journal's prompts and waits, so that a replica need not read the journal to find them."""
    checkpoint: FlowState | None = None
    """The state after these changes. A replica that wakes the flow reads back no further than this."""

    __pydantic_config__ = ConfigDict(ser_json_inf_nan="constants")

    def to_bytes(self) -> bytes:
        return _RECORD.dump_json(self, exclude_defaults=True)

    @staticmethod
    def parse(data: bytes) -> Record:
        return _RECORD.validate_json(data)


_RECORD = TypeAdapter(Record)


def apply(graph: Graph, state: FlowState, change: Change, replies: Mapping[int, Any]) -> OpenCall | None:
    """Fold one change into a state, and return the call that it opens. `replies` has the outputs by sequence."""
    match change:
        case ItemEnded():
            _end_item(state, change, replies.get(change.reply) if change.reply else change.output)
        case Called():
            return _open(state, change)
        case Ended():
            _end_visit(graph, state, change, replies.get(change.reply) if change.reply else change.output)
        case LoopBegan():
            _begin_visit(state, change.node)
            state.loops[change.node] = LoopState(change.items, [None] * len(change.items))
        case Began():
            if not state.version:
                state.activated[graph.order[0]] = True
                _settle(graph, state, _begin_round(graph, state, graph.order[0]))
            state.version, state.began, state.failure = change.version, change.at, None
            state.is_taken_over = False
        case TakenOver():
            state.failure, state.is_taken_over = None, True
        case Aborted():
            state.failure = change.failure
    return None


def _begin_visit(state: FlowState, node: str) -> None:
    if node in state.ready:
        state.ready.remove(node)
        state.visits[node] = state.visits.get(node, 0) + 1
        state.nodes_run += 1


def _open(state: FlowState, change: Called) -> OpenCall:
    _begin_visit(state, change.node)
    call = state.open_call(change)
    before = state.calls.pop(call_step_id(call.identity, change.number - 1), None) if change.number else None
    if change.index is not None and not before:
        _take_up_item(state.loops[change.node], change.index)
    state.calls[call.step] = call
    return call


def _take_up_item(loop: LoopState, index: int) -> None:
    loop.started, loop.open = max(loop.started, index + 1), loop.open + 1
    loop.failures.pop(index, None)
    loop.failed_calls.pop(index, None)


def _end_item(state: FlowState, change: ItemEnded, output: Any) -> None:
    loop, call = state.loops[change.node], state.calls.pop(change.call, None)
    if call is None:
        _take_up_item(loop, change.index)
    loop.open, loop.at, loop.outputs[change.index] = loop.open - 1, max(loop.at, change.at), output
    if change.failure:
        loop.failures[change.index] = change.failure
        if call:
            loop.failed_calls[change.index] = call


def _end_visit(graph: Graph, state: FlowState, change: Ended, output: Any) -> None:
    node = change.node
    _begin_visit(state, node)
    state.calls.pop(change.call, None)
    if (loop := state.loops.pop(node, None)) and not change.failure:
        output = loop.outputs
    if node in state.latest:
        state.previous[node] = state.latest[node]
    state.latest[node] = NodeResult(output, change.type, change.failure, state.round_of(graph, node), change.at)
    if change.writes:
        state.writes[node] = change.writes
    if change.awaited_seq:
        state.awaited[node] = change.awaited_seq
    if not any(change.taken) and node not in state.dead_ends:
        state.dead_ends.append(node)
    for number, taken in zip(graph.leaving[node], change.taken, strict=True):
        # An edge out of a cycle stays taken, whatever later rounds do.
        state.taken[number] = taken or (number not in graph.inner and state.taken.get(number, False))
    _settle(graph, state, _resolve(graph, state, node, ran=True))


def _settle(graph: Graph, state: FlowState, nodes: list[str]) -> None:
    """Make ready, or skip, each of these nodes whose edges are all decided, and those that follow from that."""
    decided = deque(nodes)
    while decided:
        if state.activated.pop(node := decided.popleft(), False):
            state.ready.append(node)
        else:
            decided += _resolve(graph, state, node, ran=False)


def _resolve(graph: Graph, state: FlowState, node: str, *, ran: bool) -> list[str]:
    """Decide the edges from a node to others in the same round, and return the nodes that have none undecided."""
    decided = []
    for number in graph.leaving[node]:
        if number in graph.inner and number not in graph.back:
            target = graph.edges[number].to
            if ran and state.taken[number]:
                state.activated[target] = True
            state.undecided[target] -= 1
            if not state.undecided[target]:
                decided.append(target)
    state.left_in_round[head := graph.cycle[node][0]] -= 1
    return decided if state.left_in_round[head] else _end_round(graph, state, head)


def _begin_round(graph: Graph, state: FlowState, head: str) -> list[str]:
    members = graph.cycle[head]
    state.rounds[head], state.left_in_round[head] = state.rounds.get(head, 0) + 1, len(members)
    first = []
    for node in members:
        if count := sum(number in graph.inner and number not in graph.back for number in graph.entering[node]):
            state.undecided[node] = count
        else:
            first.append(node)
        for name, value in state.writes.pop(node, {}).items():
            earlier = state.earlier_writes.get(head, {})
            reducer = graph.document.state[name].reducer
            state.earlier_writes[head] = earlier | {name: reduce(reducer, earlier.get(name), lifted(reducer, value))}
    return first


def _end_round(graph: Graph, state: FlowState, head: str) -> list[str]:
    leaving = [number for member in graph.cycle[head] for number in graph.leaving[member]]
    if again := [
        graph.edges[number].to for number in leaving if number in graph.back and state.taken.pop(number, False)
    ]:
        state.activated |= dict.fromkeys(again, True)
        return _begin_round(graph, state, head)
    decided = []
    for number in leaving:
        if number not in graph.inner:
            target = graph.edges[number].to
            if state.taken.pop(number, False):
                state.activated[target] = True
            theirs = graph.cycle[target][0]
            state.entries_decided[theirs] = state.entries_decided.get(theirs, 0) + 1
            if state.entries_decided[theirs] == graph.entries[theirs]:
                decided += _begin_round(graph, state, theirs)
    return decided


def lifted(reducer: str | None, written: Any) -> Any:
    """Return one write to a shared field in the form of the field's value."""
    return [written] if reducer == "append" else written


def reduce(reducer: str | None, before: Any, after: Any) -> Any:
    if reducer == "append":
        return [*(before or ()), *after]
    return {**(before or {}), **after} if reducer == "merge" else after
