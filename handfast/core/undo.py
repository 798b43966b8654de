"""Which steps of a cancelled run are undone, and in what order: a pure function of the run's tree.

An undo is a step of the agent that did the work. It begins with a request that the agent stores for itself, and
neither it nor anything that follows from it is stopped by the cancellation.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from handfast.contracts.contract import undo_of
from handfast.contracts.errors import (
    HttpTimeout,
    HttpUnavailable,
    InvalidOutput,
    Timeout,
    UnhandledException,
    WorkerCrashed,
)
from handfast.core.entries import (
    NO_EFFECTS,
    Decided,
    Fact,
    Failed,
    Memo,
    Outcome,
    Released,
    Request,
    Started,
    Stopped,
    Wait,
    draft,
    label_of,
)
from handfast.core.facts import ANSWER, CALL, KEYED, Address, addressed, beside, digest
from handfast.core.run import RunTree
from handfast.core.step import Step

_UNDO = "undo"
_CUT_OFF = [error.__error_code__ for error in (Timeout, WorkerCrashed, InvalidOutput)]
_UNANSWERED = [error.__error_code__ for error in (HttpTimeout, HttpUnavailable, UnhandledException)]
"""After one of these, a write that the handler has made may have arrived."""


class Undoing(NamedTuple):
    """One step that the cancellation of its run takes back."""

    step: Step
    result: Fact | None
    """The outcome that shows what the step did. None means that only a person can tell what is to be undone."""
    undo: Step | None
    """The step that undoes it, once that has begun."""
    is_abandoned: bool
    """Its agent has been retired and removed, so the undo cannot begin."""
    was_done_by_another: bool
    """If there is no result, this says that another did the step's work. Otherwise the step was cut off."""

    @property
    def id(self) -> str:
        return undo_id(self.step)

    @property
    def is_over(self) -> bool:
        return self.undo.end is not None if self.undo else self.is_abandoned


def undo_id(step: Step) -> str:
    """Return the id of a step's undo. A call that was made several times has one undo, as it has one effect."""
    return digest(step.identity, _UNDO)


def undoings(tree: RunTree) -> list[Undoing]:
    """Return what a run has to undo so far: the steps in doubt, and then the ones that succeeded, newest first."""
    if tree.cancellation is None:
        return []
    steps = [step for step in tree.all_steps if not step.is_undoing and _has_an_undo(tree, step)]
    with_an_undo = set(steps)
    tries = defaultdict[str, list[Step]](list)
    for step in tree.all_steps:
        tries[step.identity].append(step)
    nodes = [step for step in tree.all_steps if not step.is_undoing and _is_an_agent_node(tree, step)]
    replaced = {other for node in nodes if node in with_an_undo for other in _replaced_by(tree, node, tries)}
    stood_in_for = {call for node in nodes for call in _stood_in_for(tree, node, with_an_undo, tries)}
    found: dict[str, Undoing] = {}
    for step in (step for step in steps if step not in replaced):
        doers = _doers(tree, step)
        successes = [doer for doer in doers if doer.status == "completed"]
        others = (other for doer in successes if doer is not step for other in _as_one_agent(tree, doer, tries))
        if any(other in with_an_undo and other not in replaced for other in others):
            continue  # Its fallback did the work, and has an undo of its own.
        # A fallback's calls may or may not be the work that this undo would take back.
        below = (
            other for doer in successes if doer.kind == "fallback" and doer is not step for other in doer.descendants
        )
        by_another = any(
            other in with_an_undo and other not in replaced and other.status == "completed" for other in below
        )
        result = successes[0].outcome if successes and not by_another else None
        by_another = by_another or step in stood_in_for
        is_in_doubt = not any(doer.is_finishing for doer in doers) and (
            by_another or any(_was_cut_off(tree, doer) or _has_left_work(tree, doer, with_an_undo) for doer in doers)
        )
        if result or (is_in_doubt and undo_id(step) not in found):
            known = tree.catalog.agents[step.agent]
            is_abandoned = known.is_released or tree.cancellation.seq < known.first_seq
            found[undo_id(step)] = Undoing(step, result, tree.calls.get(undo_id(step)), is_abandoned, by_another)
    return sorted(found.values(), key=lambda one: (bool(one.result), -(one.result or one.step.cause).seq))


class Plan:
    """Follows the undos of a run as its tree grows. It holds while only facts that follow from undos are added."""

    def __init__(self, tree: RunTree) -> None:
        self.undoings = undoings(tree)
        self.is_final = not any(step.is_finishing for step in tree.all_steps) if tree.cancellation else True
        """No step is still finishing. Such a one would be the newest, so all undos wait for it."""
        self._tree, self._size, self._position = tree, tree.size_without_undos, 0

    def holds_for(self, tree: RunTree) -> bool:
        return tree is self._tree and tree.size_without_undos == self._size

    def due(self) -> Iterator[Undoing]:
        """Yield the undos that are to begin now. Over all the calls for one plan, this takes linear time."""
        for position in range(self._position, len(self.undoings)) if self.is_final else ():
            one = self.undoings[position]
            one = one._replace(undo=self._tree.calls.get(one.id))
            if one.undo is None and not one.is_abandoned:
                yield one
            if one.result and not one.is_over:
                return
            if position == self._position and (one.undo or one.is_abandoned):
                self._position += 1


def is_at_rest(tree: RunTree) -> bool:
    """Return whether nothing more will happen in a run, unless somebody redrives it or adds to it."""
    if tree.cancellation is None:
        return tree.status != "waiting"
    return not any(step.is_open() for step in tree.all_steps) and all(one.is_over for one in undoings(tree))


def draft_undo(undoing: Undoing, request: Request, data: bytes) -> Fact:
    """Return the request that begins an undo. `request` and `data` give its input, and this fills in the rest."""
    step = undoing.step
    request.callee, request.undoes = step.agent, step.id
    request.step = request.identity = undoing.id
    request.result_seq = undoing.result.seq if undoing.result else 0
    token = beside(digest(undoing.id), KEYED, _UNDO)
    address = Address(step.run, addressed(CALL, step.agent), step.agent, token, label_of(request, 0))
    return draft(address, request, data, step.cause.child_attributes(locating=True, undoing=True))


def _has_an_undo(tree: RunTree, step: Step) -> bool:
    assert tree.cancellation
    if (known := tree.catalog.agents.get(step.agent)) is None or step.kind == "approval":
        return False
    if step.call and step.call.flow:
        version = known.history.get(step.call.flow)
        return bool(version and version.flow and undo_of(step.call.node) in version.flow.bodies)
    ran = known.history.get(step.end.entry.contract) if step.end and isinstance(step.end.entry, Outcome) else None
    if ran and ran.flow:
        return False
    return any(one and one.has_undo and not one.flow for one in (ran, known.contract_at(tree.cancellation.seq)))


def _is_an_agent_node(tree: RunTree, step: Step) -> bool:
    """Return whether a step only passes a flow's call on to an agent."""
    if not (step.call and step.call.flow):
        return False
    version = tree.catalog.agents[step.agent].history.get(step.call.flow)
    return bool(version and version.flow and step.call.node in version.flow.calls)


def _doers(tree: RunTree, step: Step) -> list[Step]:
    """Return a step and those that were asked to do its work. It may have been stopped before it took their answer."""
    kinds = ("fallback", "call") if _is_an_agent_node(tree, step) else ("fallback",)
    return [step, *(doer for child in step.children if child.kind in kinds for doer in _doers(tree, child))]


def _as_one_agent(tree: RunTree, step: Step, tries: Mapping[str, list[Step]]) -> list[Step]:
    """Return a step and, if it is a flow's, all that was done for it. From outside, their undos are the flow's.

    `tries` has the steps of each identity. A flow that is called again goes on from what the earlier step had done.
    """
    if not _is_a_flow(tree, step):
        return [step]
    return [step, *(other for one in tries[step.identity] for other in one.descendants)]


def _is_a_flow(tree: RunTree, step: Step) -> bool:
    known = tree.catalog.agents.get(step.agent)
    return bool(known and known.contract_at(step.cause.seq).flow and not (step.call and step.call.flow))


def _replaced_by(tree: RunTree, node: Step, tries: Mapping[str, list[Step]]) -> Iterator[Step]:
    """Yield the steps whose undos a node's takes the place of. A flow that has no result undoes its own nodes."""
    for doer in _doers(tree, node)[1:]:
        yield from _as_one_agent(tree, doer, tries) if doer.status == "completed" else [doer]


def _stood_in_for(tree: RunTree, node: Step, with_an_undo: set[Step], tries: Mapping[str, list[Step]]) -> list[Step]:
    """Return a node's calls, if a fallback or a person on the node's own ladder did the work and nothing undoes it.

    The called agent never took that answer for its own, so its undo cannot be given it.
    """
    successes = [doer for doer in _doers(tree, node) if doer.status == "completed"]
    doers = (other for doer in successes for other in _as_one_agent(tree, doer, tries))
    is_left = (successes or _was_cut_off(tree, node)) and with_an_undo.isdisjoint(doers)
    return [child for child in node.children if child.kind == "call"] if is_left else []


def _has_left_work(tree: RunTree, flow: Step, with_an_undo: set[Step]) -> bool:
    """Return whether a flow was stopped halfway, after a call or a request that nothing in it undoes."""
    if not (flow.stopped and _is_a_flow(tree, flow)):
        return False
    for child in (child for child in flow.children if not child.failed):
        version = tree.catalog.agents[flow.agent].history.get(child.call.flow) if child.call else None
        node = version.flow.bodies.get(child.call.node, {}) if version and version.flow and child.call else {}
        if node.get("type", "agent") in ("agent", "http") and with_an_undo.isdisjoint([child, *child.descendants]):
            return True
    return False


def _was_cut_off(tree: RunTree, step: Step) -> bool:
    """Return whether the last that was done for a step has no known result."""
    is_a_relay, later = _is_an_agent_node(tree, step), None
    for fact in reversed([fact for _, journal in sorted(step.journals.items()) for fact in journal]):
        entry = fact.entry
        if isinstance(entry, Decided) and fact.address.kind == ANSWER and isinstance(later, Stopped | None):
            return True  # The agent never took a person's answer, and that person may have done the work by hand.
        if isinstance(entry, Started) and not is_a_relay and not (isinstance(later, Released) and later.is_unused):
            return entry.may_finish
        if isinstance(entry, Wait | Failed) and entry.attempt and not is_a_relay:
            return _may_have_had_its_effect(tree, step, entry.code)
        later = entry
    return False


def _may_have_had_its_effect(tree: RunTree, step: Step, code: str) -> bool:
    """Return whether an attempt's failure is no answer to the question whether the step's work was done."""
    assert tree.cancellation
    for child in (child for child in step.children if child.kind != "fallback" and child.stopped):
        if child.end is None or child.end.seq > tree.cancellation.seq:  # The cancellation made the handler fail.
            return True
    has_written = any(isinstance(memo.entry, Memo) and memo.entry.topic not in NO_EFFECTS for memo in step.memos)
    return code in _CUT_OFF or (has_written and code in _UNANSWERED)


def is_void(tree: RunTree, result: Fact) -> bool:
    """Return whether the cancellation of a run has taken back what an event says, or kept it from taking effect."""
    if tree.cancellation is None or result.is_undoing:
        return False
    return result.seq > tree.cancellation.seq or bool(undoings(tree)) or any(one.is_finishing for one in tree.all_steps)
