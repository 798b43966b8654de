"""Which steps of a cancelled run are undone, and in what order: a pure function of the run's tree.

An undo is a step of the agent that did the work. It begins with a request that the agent stores for itself, and
neither it nor anything that follows from it is stopped by the cancellation.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import Literal, NamedTuple

from handfast.contracts.contract import undo_of
from handfast.contracts.errors import BUILT_IN, InvalidOutput, Timeout, WorkerCrashed
from handfast.core.encoding import draft, label_of
from handfast.core.entries import RETRY, Decided, Fact, Failed, Outcome, Released, Request, Started, Stopped, Wait
from handfast.core.facts import ANSWER, CALL, KEYED, Address, addressed, beside, digest
from handfast.core.run import RunTree
from handfast.core.step import Step

_UNDO = "undo"
_CUT_OFF = [error.__error_code__ for error in (Timeout, WorkerCrashed, InvalidOutput)]
Doubt = Literal["cut off", "done by another", "begun before its fallback"]


class Undoing(NamedTuple):
    """One step that the cancellation of its run takes back."""

    step: Step
    result: Fact | None
    """The outcome that shows what the step did. None means that only a person can tell what is to be undone."""
    undo: Step | None
    """The step that undoes it, once that has begun."""
    is_abandoned: bool
    """Its agent has been retired and removed, so the undo cannot begin."""
    doubt: Doubt | None
    """Why there is no result."""

    @property
    def id(self) -> str:
        return undo_id(self.step, self.doubt)

    @property
    def is_over(self) -> bool:
        return self.undo.end is not None if self.undo else self.is_abandoned


def undo_id(step: Step, doubt: Doubt | None = None) -> str:
    """Return the id of a step's undo. A call that was made several times has one undo, as it has one effect.

    What a step began before its fallback did the work is a second effect, about which a person is asked as well.
    """
    return digest(step.identity, doubt if doubt == "begun before its fallback" else _UNDO)


def undoings(tree: RunTree) -> list[Undoing]:
    """Return what a run has to undo so far: the steps in doubt, and then the ones that succeeded, newest first."""
    if tree.cancellation is None:
        return []
    work, found = _Work(tree), dict[str, Undoing]()
    for step in work.to_undo:
        known = tree.catalog.agents[step.agent]
        is_abandoned = known.is_released or tree.cancellation.seq < known.first_seq
        for result, doubt in work.left_by(step):
            if (own_id := undo_id(step, doubt)) not in found or result:
                found[own_id] = Undoing(step, result, tree.calls.get(own_id), is_abandoned, doubt)
    return sorted(found.values(), key=lambda one: (bool(one.result), -(one.result or one.step.cause).seq))


class _Work:
    """Tells which undo answers for which work, where fallbacks, nodes and nested flows share it."""

    def __init__(self, tree: RunTree) -> None:
        self._tree, steps = tree, [step for step in tree.all_steps if not step.is_undoing]
        self._with_an_undo = {step for step in steps if _has_an_undo(tree, step)}
        self._tries = defaultdict[str, list[Step]](list)
        """The steps of each identity. A flow that is called again goes on from what the earlier step had done."""
        for step in steps:
            self._tries[step.identity].append(step)
        nodes = [step for step in steps if _is_an_agent_node(tree, step)]
        replaced = {other for node in nodes if node in self._with_an_undo for other in self._replaced_by(node)}
        self._undone_by_themselves = self._with_an_undo - replaced
        self._stood_in_for = {call for node in nodes for call in self._calls_stood_in_for(node)}
        self.to_undo = [step for step in steps if step in self._undone_by_themselves]

    def left_by(self, step: Step) -> Iterator[tuple[Fact | None, Doubt | None]]:
        """Yield the result that a step's undo is given, and each reason to ask a person."""
        doers = _doers(self._tree, step)
        successes = [doer for doer in doers if doer.status == "completed"]
        helpers = [doer for doer in successes if doer is not step]
        fallbacks = [doer for doer in helpers if doer.kind == "fallback"]
        is_settled = not any(doer.is_finishing for doer in doers)
        if not successes:
            if is_settled and step in self._stood_in_for:
                yield None, "done by another"
            elif is_settled and any(map(self._is_in_doubt, doers)):
                yield None, "cut off"
            return
        if not any(other in self._undone_by_themselves for doer in helpers for other in self._as_one_agent(doer)):
            # A fallback's calls may or may not be the work that this undo would take back. So may the finished nodes
            # of a flow that a person has answered for, who may have done all of its work or only the rest.
            parts_of = fallbacks or [doer for doer in doers if _is_a_flow(self._tree, doer)]
            calls = (other for doer in parts_of for other in doer.descendants if other.status == "completed")
            is_ambiguous = not self._undone_by_themselves.isdisjoint(calls)
            yield (None, "done by another") if is_ambiguous else (successes[0].outcome, None)
        before = (doer for doer in doers if doer is step or doer not in self._undone_by_themselves)
        if fallbacks and is_settled and any(self._is_in_doubt(doer) for doer in before if not _did_it_itself(doer)):
            yield None, "begun before its fallback"

    def _as_one_agent(self, step: Step) -> list[Step]:
        """Return a step and, if it is a flow's that ran to its end, all that was done for it.

        From outside, their undos are the flow's. A flow that ended halfway undoes its own nodes, whoever answered.
        """
        if not (_is_a_flow(self._tree, step) and _did_it_itself(step)):
            return [step]
        return [step, *(other for one in self._tries[step.identity] for other in one.descendants)]

    def _replaced_by(self, node: Step) -> Iterator[Step]:
        """Yield the steps whose undos a node's takes the place of."""
        for doer in _doers(self._tree, node)[1:]:
            yield from self._as_one_agent(doer)

    def _calls_stood_in_for(self, node: Step) -> list[Step]:
        """Return a node's calls, if a fallback or a person on the node's own ladder did the work and nothing undoes it.

        The called agent never took that answer for its own, so its undo cannot be given it.
        """
        successes = [doer for doer in _doers(self._tree, node) if doer.status == "completed"]
        doers = (other for doer in successes for other in self._as_one_agent(doer))
        is_left = (successes or _was_cut_off(self._tree, node)) and self._with_an_undo.isdisjoint(doers)
        return [child for child in node.children if child.kind == "call"] if is_left else []

    def _is_in_doubt(self, step: Step) -> bool:
        return _was_cut_off(self._tree, step) or (_is_a_flow(self._tree, step) and self._has_left_work(step))

    def _has_left_work(self, flow: Step) -> bool:
        """Return whether a flow that ended halfway had made a call or a request that nothing in it undoes."""
        for child in (child for child in flow.children if child.kind != "fallback"):
            version = self._tree.catalog.agents[flow.agent].history.get(child.call.flow) if child.call else None
            node = version.flow.bodies.get(child.call.node, {}) if version and version.flow and child.call else {}
            is_covered = not self._with_an_undo.isdisjoint([child, *child.descendants])
            may_have_acted = not child.failed or any(map(self._is_in_doubt, _doers(self._tree, child)))
            if node.get("type", "agent") in ("agent", "http") and may_have_acted and not is_covered:
                return True
        return False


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


def _did_it_itself(step: Step) -> bool:
    return step.status == "completed" and not step.journal[-1].output.answered_by


def _is_a_flow(tree: RunTree, step: Step) -> bool:
    known = tree.catalog.agents.get(step.agent)
    return bool(known and known.contract_at(step.cause.seq).flow and not (step.call and step.call.flow))


def _was_cut_off(tree: RunTree, step: Step) -> bool:
    """Return whether something was done for a step that has no known result.

    An error of the agent's own says that its attempt has left nothing to undo. Unless the step has retried on that
    error, it also settles what earlier attempts had left open.
    """
    facts = [fact for _, journal in sorted(step.journals.items()) for fact in journal]
    retried = {fact.entry.code for fact in facts if isinstance(fact.entry, Wait) and fact.entry.reason == RETRY}
    is_a_relay, later = _is_an_agent_node(tree, step), None
    for fact in reversed(facts):
        entry = fact.entry
        if isinstance(entry, Decided) and fact.address.kind == ANSWER and isinstance(later, Stopped | None):
            return True  # The agent never took a person's answer, and that person may have done the work by hand.
        if isinstance(entry, Started) and entry.may_finish and not is_a_relay:
            if not (isinstance(later, Wait | Outcome) or (isinstance(later, Released) and later.is_unused)):
                return True
        elif isinstance(entry, Wait | Failed) and entry.attempt and not is_a_relay:
            is_own = entry.code not in BUILT_IN
            if entry.code in _CUT_OFF or (entry.left_effects and not is_own) or _has_lost_a_call(tree, step):
                return True
            if is_own and entry.code not in retried:
                return False
        if isinstance(entry, Started | Released) or not entry.is_note:
            later = entry
    return False


def _has_lost_a_call(tree: RunTree, step: Step) -> bool:
    """Return whether the cancellation has stopped one of a step's calls, which may be why its handler failed."""
    assert tree.cancellation
    calls = (child for child in step.children if child.kind != "fallback" and child.stopped)
    return any(call.end is None or call.end.seq > tree.cancellation.seq for call in calls)


def has_work_left(tree: RunTree, steps: set[Step]) -> bool:
    """Return whether one of these steps of a cancelled run is still finishing, or has an undo that is not over."""
    is_left = any(one.step in steps and not one.is_over for one in undoings(tree))
    return is_left or any(step.is_finishing for step in steps)


def is_void(tree: RunTree, result: Fact) -> bool:
    """Return whether the cancellation of a run has taken back what an event says, or kept it from taking effect."""
    if tree.cancellation is None or result.is_undoing:
        return False
    return result.seq > tree.cancellation.seq or bool(undoings(tree)) or any(one.is_finishing for one in tree.all_steps)
