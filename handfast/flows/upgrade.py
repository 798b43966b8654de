"""The migration of flows that release 0.2.0 began. Nothing else in the package knows how that release stored them.

That release stored no moves. It kept a run's flow version in a note, ran each node as a step of the flow's own agent,
and worked the rest out again whenever it woke. Those steps have the ids that they would have today, so they simply go
on. When such a flow is first woken, `adopt` folds the outcomes of its nodes into a state, which is stored as a
checkpoint. From then on it is a flow like any other.
"""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

from handfast.bus.log import Log
from handfast.contracts.errors import AgentError
from handfast.core.catalog import Catalog
from handfast.core.entries import Fact, Memo, Prompt, Resumed, Wait
from handfast.core.facts import KEYED, NOTE, OUT, TO, Address, beside, call_step_id, matching
from handfast.core.run import RunTree
from handfast.core.step import Step, draft_answer
from handfast.flows.advance import Advance, Ending, Move, input_of
from handfast.flows.nodes.loop import Loop
from handfast.flows.nodes.wait import WaitNode
from handfast.flows.records import read_ending
from handfast.flows.scope import Scope
from handfast.flows.state import Began, Called, FlowState, LoopState, OpenCall
from handfast.flows.versions import Version
from handfast.registry.reader import Reader

_PARKED_FOR_NODES = "nodes"
_PATH = "path"


async def pinned_version(log: Log, step: Step) -> str | None:
    """Return the digest of the flow version that 0.2.0 chose for a step, if that release began it."""
    note = await log.get(Address(step.run, NOTE, step.agent, beside(step.identity, KEYED, "version"), "_version"))
    return note.entry.flow if note and isinstance(note.entry, Memo) else None


async def cause_of(log: Log, journal: Address) -> Fact | None:
    """Return the cause of a flow's step whose journal is empty, since 0.2.0 stopped before the flow first parked."""
    for note in (await log.read(matching(journal.run, NOTE, journal.agent, label="_version"))).facts:
        if isinstance(note.entry, Memo) and note.entry.for_step == journal.step:
            return next(iter((await log.read(matching(journal.run, OUT, step=note.cause_id))).facts), None)
    return None


async def resume_if_parked(log: Log, step: Step) -> bool:
    """End the wait in which 0.2.0 parked a flow. Today a flow needs none, since a reply wakes it."""
    if not (step.wait and isinstance(step.wait.entry, Wait) and step.wait.entry.reason == _PARKED_FOR_NODES):
        return False
    await log.append(draft_answer(step.wait, TO, Resumed()), step.wait.seq)
    return True


async def stored_path(log: Log, step: Step) -> bytes | None:
    """Return the path that 0.2.0 stored when a flow last parked or ended, as JSON."""
    notes = [memo for memo in step.memos if isinstance(memo.entry, Memo) and memo.entry.topic == _PATH]
    return await log.data(max(notes, key=lambda note: note.seq)) if notes else None


async def adopt(reader: Reader, version: Version, step: Step, variables: Mapping[str, Any]) -> Move | None:
    """Return one move that takes a flow to where 0.2.0 left it, or None if that release did not begin it.

    The move starts nothing. Its open calls are then looked up in the log, and those that are missing are made.
    """
    log = reader.log
    if await pinned_version(log, step) is None:
        return None
    tree = await log.tree(step.run, Catalog())
    advance = _Adoption(version, step, variables, tree)
    advance.inputs = {
        called.id: _canonical(await log.data(called.cause)) for called in tree.calls.values() if called.kind == "node"
    }
    advance.change(Began(version.contract.digest, _began(step)))
    endings: list[tuple[OpenCall, Ending]] = []
    while True:
        move = advance.move(endings)
        if move.state.failure:  # The flow's own attempt will come to the same failure, and store it.
            move.changes.pop()
            move.state.failure = None
            break
        # The outcomes are taken in the order in which they were stored, as they were then.
        ended = [(outcome, call) for call in advance.open_calls() if (outcome := advance.outcome_that_stands(call))]
        if not (ended or move.has_more):
            break
        endings = []
        if ended and not move.has_more:
            outcome, call = min(ended, key=lambda one: one[0].seq)
            ending = await read_ending(reader, version, call.node, outcome)
            endings = [(call, ending._replace(awaited_seq=_awaited_seq(version, tree, call, ending)))]
    return Move(move.state, move.changes)


class _Adoption(Advance):
    def __init__(self, version: Version, step: Step, variables: Mapping[str, Any], tree: RunTree) -> None:
        super().__init__(version.graph, FlowState(step.identity), variables, lambda _: "")
        self._attempt_id, self._tree = f"{step.token}.{step.attempts}", tree
        self.inputs: dict[str, str] = {}

    def has_room(self) -> bool:
        return True

    def open_calls(self) -> list[OpenCall]:
        """Return the open calls, after making again those that failed for an earlier attempt or were stopped."""
        while True:
            steps = [(call, self._tree.calls.get(call.step)) for call in self.state.calls.values()]
            spent = [(call, called) for call, called in steps if called and self._is_spent(call, called)]
            if not spent:
                return [call for call, _ in steps]
            for call, called in spent:
                self.call_again(call, called.cause.seq)

    def _is_spent(self, call: OpenCall, called: Step) -> bool:
        if called.stopped or call_step_id(call.identity, call.number + 1) in self._tree.calls:
            return True
        is_earlier = called.call is not None and called.call.attempt_id != self._attempt_id
        return bool(called.code and is_earlier and not self.graph.handles(call.node, called.code))

    def outcome_that_stands(self, call: OpenCall) -> Fact | None:
        return called.outcome if (called := self._tree.calls.get(call.step)) else None

    def items_of(self, node: Loop, scope: Scope) -> list[Any]:
        """Put the items in the order in which they were called for.

        0.2.0 did not store a loop's list, and a list that comes from an object's keys has a new order each time.
        """
        items = super().items_of(node, scope)
        trial = self.state.copy()
        trial.visits[node.id] = trial.visits.get(node.id, 0) + 1
        called = {
            index: given
            for index in range(len(items))
            if (given := self.inputs.get(trial.open_call(Called(node.id, "", index)).step))
        }

        def input_for(item: Any, index: int) -> str | None:
            trial.loops[node.id] = LoopState({index: item}, [])  # type: ignore[arg-type]
            try:
                return _canonical(input_of(node.params.do, Scope(self.graph, trial, self._variables, node.id, index)))
            except AgentError:
                return None

        if all(input_for(items[index], index) == given for index, given in called.items()):
            return items
        by_input: defaultdict[str | None, list[int]] = defaultdict(list)
        for position, item in enumerate(items):
            by_input[input_for(item, 0)].append(position)
        chosen: dict[int, int] = {}
        used: set[int] = set()
        for index, given in called.items():
            fits = by_input.get(given) or [one for one, item in enumerate(items) if input_for(item, index) == given]
            # An item that 0.2.0 had already run twice takes two places, so that no other item is left out.
            chosen[index] = next((one for one in fits if one not in used), fits[0] if fits else index)
            used.add(chosen[index])
        rest = [item for position, item in enumerate(items) if position not in used]
        arranged = [items[chosen[index]] if index in chosen else rest.pop(0) for index in range(max(called) + 1)]
        return arranged + rest


def _canonical(data: bytes) -> str:
    return json.dumps(json.loads(data, parse_int=Decimal, parse_float=Decimal), sort_keys=True, default=_number)


def _number(number: Decimal) -> list[int]:
    """0.2.0 wrote 10.0 where a flow now passes 10 on, so numbers are compared by value."""
    return list(number.as_integer_ratio())


def _began(step: Step) -> float:
    """Return when the flow was given its input, or was last retried or redriven."""
    began = step.cause.at
    for fact in step.journal:
        wait = step.answered_by(fact)
        was_parked = wait and isinstance(wait.entry, Wait) and wait.entry.reason == _PARKED_FOR_NODES
        if isinstance(fact.entry, Prompt) and not was_parked:
            began = fact.at
    return began


def _awaited_seq(version: Version, tree: RunTree, call: OpenCall, ending: Ending) -> int:
    """0.2.0 did not store which event a wait took. Its first visit took the run's first, and so on."""
    node, called = version.graph.nodes[call.node], tree.calls[call.step]
    if ending.awaited_seq or ending.failure or not (isinstance(node, WaitNode) and node.params.event and called.call):
        return ending.awaited_seq
    events = [fact for fact in tree.facts if fact.is_event and fact.address.label == node.params.event_type]
    return events[called.call.visit - 1].seq if 0 < called.call.visit <= len(events) else 0
