"""Works out the input of a node's undo, from the flow's state as it was when the node began."""

from __future__ import annotations

from typing import Any, NamedTuple

from cachetools import TTLCache

from handfast.contracts.contract import undo_of
from handfast.contracts.errors import InvalidInput, RemoteFailure
from handfast.core.entries import Request
from handfast.core.line import held_its_key_when_cancelled
from handfast.core.run import RunTree
from handfast.core.step import Step
from handfast.core.undo import Undoing
from handfast.flows.advance import input_of
from handfast.flows.path import changes_of
from handfast.flows.records import read_ending, read_replies, read_variables
from handfast.flows.scope import Scope
from handfast.flows.state import Called, FlowState, LoopBegan, NodeResult, apply
from handfast.flows.versions import Version
from handfast.registry.reader import Reader

_FLOWS_KEPT, _SECONDS_KEPT = 16, 60


class _Past(NamedTuple):
    variables: dict[str, Any]
    calls: dict[str, tuple[FlowState, int | None]]
    """For the id of each step that has an undo, the state that its node saw, and the index of its item."""


class UndoInputs:
    """A flow's records are folded once for all the undos of its nodes."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._pasts: TTLCache[tuple[str, str], _Past] = TTLCache(_FLOWS_KEPT, _SECONDS_KEPT)
        reader.log.on_pruning.append(self._pasts.clear)

    async def of(self, version: Version, tree: RunTree, undoing: Undoing, request: Request) -> bytes:
        """Return the input, and say in `request` which node it is for. Raises an AgentError or InvalidEvent."""
        step, result, log = undoing.step, undoing.result, self._reader.log
        assert step.call
        node, request.flow = step.call.node, step.call.flow
        request.node = undo_of(node)
        if result is None:  # A person is shown what the node was given.
            return await log.data(step.cause)
        flow = tree.find(step.agent, step.call.caller)
        if flow and not held_its_key_when_cancelled(flow, tree):
            request.flow_input_seq = flow.cause.seq
        request.type, request.version = version.node_contract(request.node).input.type
        past = self._pasts.get((step.run, step.call.caller))
        if flow and (past is None or step.id not in past.calls):
            past = self._pasts[step.run, flow.id] = await self._fold(version, flow)
        if past is None or step.id not in past.calls:
            raise InvalidInput("a record of the flow's progress is not in the log")
        ending, (state, index) = await read_ending(self._reader, version, node, result), past.calls[step.id]
        if ending.failure:
            raise RemoteFailure(ending.failure)
        scope = Scope(version.graph, state, past.variables, node, index)
        scope.own_result = NodeResult(ending.output, ending.type, None, 0, 0)
        return input_of(version.graph.body_of(request.node), scope)

    async def _fold(self, version: Version, flow: Step) -> _Past:
        graph, changes = version.graph, [change for _, change in await changes_of(self._reader.log, flow)]
        past = _Past(await read_variables(self._reader, version, flow.cause), {})
        replies = await read_replies(self._reader, version, flow.run, changes)
        state, at_the_start = FlowState(flow.identity), dict[str, FlowState]()
        for change in changes:
            call = apply(graph, state, change, replies)
            if isinstance(change, Called | LoopBegan) and graph.body_of(change.node).undone_by():
                if call is None or call.index is None:  # The items of a loop share its state.
                    at_the_start[change.node] = state.copy()
                if call:
                    past.calls[call.step] = at_the_start[change.node], call.index
        return past
