"""When a join closes, and with which inputs: a pure function of the run's tree and the time.

Only facts that were stored by the deadline count, so a join that was down decides as it would have if it had been up.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from handfast.contracts.contract import JoinInput, JoinSpec
from handfast.contracts.declarations import spoken
from handfast.contracts.errors import DeadlineExceeded, Failure, InputFailed
from handfast.contracts.exceptions import listed
from handfast.core.bodies import Closing
from handfast.core.catalog import Catalog
from handfast.core.entries import GATHERING, Closed, Fact, Memo, Wait, draft, label_of
from handfast.core.facts import KEYED, NOTE, TO, Address, beside, digest
from handfast.core.run import RunTree
from handfast.core.step import Step, latest_choice

Naming = Callable[[str], str]


class Gathered(NamedTuple):
    """How one of a join's inputs stands."""

    wanted: JoinInput
    chosen: list[Fact]
    awaited: list[Step]
    """The open steps that can still lead to the input."""
    ended: list[Step]
    """The steps that could have led to the input, and are over."""
    enough: int | None
    """How many events complete the input, unless it takes all that come."""

    @property
    def settled(self) -> bool:
        return len(self.chosen) == self.enough or not self.awaited

    @property
    def certain(self) -> bool:
        """Whether the input is complete, and would be the same whatever facts are missing from the tree."""
        return len(self.chosen) == self.enough and not self.awaited

    @property
    def short(self) -> bool:
        return self.wanted.need != "optional" and len(self.chosen) < (self.enough or 0)


class Obstacle(NamedTuple):
    """A proof that an input is unsettled. Checking it spares gathering a long run again for each of its events."""

    steps: tuple[Step, Step]
    """Open steps that can lead to the input."""
    event_type: str
    enough: float
    """How many events of that type the run must have before the input can be complete."""

    def stands(self, tree: RunTree) -> bool:
        return (self.steps[0].is_open() or self.steps[1].is_open()) and tree.event_counts[self.event_type] < self.enough


def due(spec: JoinSpec, join: Step) -> float:
    afresh = join.wait.entry if join.wait and join.gathering else None
    return (afresh.due if isinstance(afresh, Wait) else None) or join.cause.at + spec.deadline


def draft_closed(spec: JoinSpec, join: Step, closing: Closing) -> Fact:
    return join.draft(TO, Closed(), closing.model_copy(update={"needs": spec.needs, "due": due(spec, join)}))


def is_reserved(join: Step, catalog: Catalog) -> bool:
    """Return whether only the replica that holds the trigger's delivery may close a join.

    That ends with the step's first fact, or with the note that releases the trigger.
    """
    since = catalog.agents[join.agent].format_2_since
    if since is None or join.cause.seq < since or join.journal or join.generation:
        return False
    return not any(isinstance(memo.entry, Memo) and memo.entry.topic == GATHERING for memo in join.memos)


def draft_release(join: Step) -> Fact:
    memo = Memo(topic=GATHERING, for_step=join.id)
    address = Address(join.run, NOTE, join.agent, beside(join.id, KEYED, digest(GATHERING)), label_of(memo))
    return draft(address, memo, b"null", join.cause.child_attributes())


def choice_with_effects(join: Step) -> Fact | None:
    """Return a join's last choice of inputs, if its handler has called an agent or stored an effect.

    Those effects were made for these inputs and are not made again, so other inputs would not fit them.
    """
    if not join.has_effects:
        return None
    return latest_choice([fact for _, journal in sorted(join.journals.items()) for fact in journal])


def can_run_with(spec: JoinSpec, closing: Closing) -> bool:
    """Return whether inputs that were chosen for another contract can be given to this one's handler."""
    counts = ((wanted, len(closing.inputs.get(wanted.event.name, ()))) for wanted in spec.inputs)
    return all(
        count >= (wanted.quorum or 0) if wanted.need == "list" else (wanted.need == "required") <= count <= 1
        for wanted, count in counts
    )


def is_final(spec: JoinSpec, closing: Closing) -> bool:
    """Return whether every input has all the events that it takes, so that no later fact could change the choice."""
    return not closing.failure and all(
        len(closing.inputs.get(wanted.event.name, ())) == _enough(wanted) for wanted in spec.inputs
    )


def _enough(wanted: JoinInput) -> int | None:
    return wanted.quorum if wanted.need == "list" else 1


def gather(spec: JoinSpec, join: Step, tree: RunTree) -> list[Gathered]:
    deadline, barrier = due(spec, join), join.cause.address.label
    events, steps = tree.scope(join, deadline)
    gathered = {wanted.event.name: Gathered(wanted, [], [], [], _enough(wanted)) for wanted in spec.inputs}
    for event in events:
        if (one := gathered.get(event.address.label)) and len(one.chosen) != one.enough:
            one.chosen.append(event)
    leads_to: dict[tuple[str, str], frozenset[str]] = {}
    for step in steps:
        if (alike := (step.agent, step.cause.address.label)) not in leads_to:
            leads_to[alike] = tree.leads_to(step, barrier) & spec.types
        # A step that was stopped settles nothing: the run is being cancelled, and the join will be stopped too.
        is_awaited = step.is_open(deadline) or step.stopped
        for name in leads_to[alike]:
            (gathered[name].awaited if is_awaited else gathered[name].ended).append(step)
    return list(gathered.values())


def waits_for(spec: JoinSpec, join: Step, tree: RunTree) -> list[str]:
    """Return the names of the agents that a gathering join is waiting for."""
    unsettled = [one for one in gather(spec, join, tree) if not one.settled]
    return sorted({tree.name_of(other) for one in unsettled for other in one.awaited})


def obstacles(gathered: list[Gathered], tree: RunTree) -> list[Obstacle]:
    """Return a proof for each unsettled input. The decision cannot change while all of them stand.

    The newest step usually ends last. Step ids are hashes, so the step with the highest is a random one, and whatever
    the order, about half of the others end before it does.
    """
    return [
        Obstacle(
            (max(one.awaited, key=lambda step: step.cause.seq), max(one.awaited, key=lambda step: step.id)),
            name := one.wanted.event.name,
            tree.event_counts[name] + (one.enough or math.inf) - len(one.chosen),
        )
        for one in gathered
        if not one.settled
    ]


def decide(spec: JoinSpec, gathered: list[Gathered], *, overdue: bool, name_of: Naming = str) -> Closing | None:
    """Return how the join closes, or None if it keeps waiting. `name_of` gives the name for a log name."""
    if lost := [one for one in gathered if one.short and not one.awaited]:
        return Closing(failure=Failure.of(InputFailed(listed([_why_lost(one, name_of) for one in lost]))))
    if not overdue and not all(one.settled for one in gathered):
        return None
    if late := [one for one in gathered if one.short]:
        missing = listed([f"{_count(one)} (waited for {_agents(one.awaited, name_of)})" for one in late])
        return Closing(failure=Failure.of(DeadlineExceeded(f"missing after {spoken(spec.deadline)}: {missing}")))
    return Closing(
        inputs={
            one.wanted.event.name: [(fact.address.agent, fact.address.step, fact.seq) for fact in one.chosen]
            for one in gathered
        },
        needs=spec.needs,
    )


def _why_lost(one: Gathered, name_of: Naming) -> str:
    if failed := [step for step in one.ended if step.failed]:
        codes = {f"{name_of(step.agent)} failed with {step.code}" for step in failed}
        why = listed(sorted(codes), ", ")
    else:
        why = (
            f"{_agents(one.ended, name_of)} finished without it"
            if one.ended
            else "no agent produces it from this trigger"
        )
    return f"{_count(one)} cannot come: {why}"


def _count(one: Gathered) -> str:
    name, quorum = one.wanted.event.name, one.wanted.quorum
    return f"{quorum - len(one.chosen)} more of {quorum} {name}" if quorum else name


def _agents(steps: list[Step], name_of: Naming) -> str:
    return listed(sorted({name_of(step.agent) for step in steps}), ", ")
