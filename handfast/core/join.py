"""When a join closes, and with which inputs: a pure function of the run's tree and the time.

Only facts that were stored by the deadline count, so a join that was down decides as it would have if it had been up.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

from handfast.contracts.contract import JoinInput, JoinSpec
from handfast.contracts.declarations import spoken
from handfast.contracts.errors import DeadlineExceeded, Failure, InputFailed, InvalidInput, NoConverter
from handfast.contracts.exceptions import listed
from handfast.core.bodies import Closing
from handfast.core.catalog import Catalog
from handfast.core.encoding import draft, label_of
from handfast.core.entries import GATHER, GATHERING, Closed, Fact, Failed, Memo, Wait
from handfast.core.facts import KEYED, NOTE, TO, Address, beside, digest
from handfast.core.late import late_events_for
from handfast.core.run import RunTree
from handfast.core.step import Step, latest_choice

Naming = Callable[[str], str]
_UNREADABLE = (InvalidInput.__error_code__, NoConverter.__error_code__)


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
    external: tuple[str, ...] = ()
    """The types that a publisher may add to the run, and that are the input or can lead to it."""

    @property
    def can_come(self) -> bool:
        """Whether more events may come. Only the deadline tells that a publisher will add none."""
        return bool(self.awaited or self.external)

    @property
    def settled(self) -> bool:
        return len(self.chosen) == self.enough or not self.can_come

    @property
    def certain(self) -> bool:
        """Whether the input is complete, and would be the same whatever facts are missing from the tree."""
        return len(self.chosen) == self.enough and not self.can_come

    @property
    def short(self) -> bool:
        return self.wanted.need != "optional" and len(self.chosen) < (self.enough or 0)


class Obstacle(NamedTuple):
    """A proof that an input is unsettled. Checking it spares gathering a long run again for each of its events."""

    steps: tuple[Step, Step] | None
    """Open steps that can lead to the input. With None, a publisher can bring it whatever steps end."""
    event_type: str
    enough: float
    """How many events of that type the run must have before the input can be complete."""

    def stands(self, tree: RunTree) -> bool:
        can_come = self.steps is None or self.steps[0].is_open() or self.steps[1].is_open()
        return can_come and tree.event_counts[self.event_type] < self.enough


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


def has_refused_an_input(facts: Iterable[Fact]) -> bool:
    """Return whether one of a join's facts says that an attempt could not read its inputs."""
    return any(isinstance(fact.entry, Wait | Failed) and fact.entry.code in _UNREADABLE for fact in facts)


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
    """Return how each of a join's inputs stands."""
    late = late_events_for(join, tree, lambda earlier, events: _taken(spec, earlier, tree, events))
    return _gather(spec, join, tree, due(spec, join), late)


def _taken(spec: JoinSpec, join: Step, tree: RunTree, late: list[Fact]) -> list[Fact]:
    """Return the events that a join takes or refuses by its last deadline, whether or not it has closed."""
    afresh = _gathering_afresh(join)
    gathered, refused = _gather(spec, join, tree, afresh.due or due(spec, join), late), _refused(afresh)
    return [fact for one in gathered for fact in one.chosen] + [fact for fact in late if str(fact.seq) in refused]


def _gathering_afresh(join: Step) -> Wait:
    """Return the wait with which a join last began to gather afresh, or else an empty one."""
    waits = (fact.entry for fact in reversed(join.journal) if isinstance(fact.entry, Wait))
    return next((wait for wait in waits if wait.reason == GATHER), Wait(reason=GATHER))


def _refused(afresh: Wait) -> set[str]:
    return set(afresh.refused.split(","))


def _gather(spec: JoinSpec, join: Step, tree: RunTree, deadline: float, late: list[Fact]) -> list[Gathered]:
    barrier = join.cause.address.label
    (events, steps), afresh = tree.scope(join, deadline, late), _gathering_afresh(join)
    if afresh.refused:
        refused = _refused(afresh)
        events = [event for event in events if str(event.seq) not in refused]
    gathered = {wanted.event.name: Gathered(wanted, [], [], [], _enough(wanted)) for wanted in spec.inputs}
    for source in sorted(tree.catalog.external(join.agent, (join.wait or join.cause).seq)):
        for name in tree.catalog.reach(frozenset([source]), barrier) & spec.types:
            gathered[name] = gathered[name]._replace(external=(*gathered[name].external, source))
    for event in dict.fromkeys(events) if late else events:  # The trigger may itself follow from a late event.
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
    return [one._replace(external=()) if afresh.has_waited and not one.short else one for one in gathered.values()]


def waits_for(spec: JoinSpec, join: Step, tree: RunTree) -> list[str]:
    """Return what a gathering join is waiting for: the names of agents, and then the types that a publisher adds."""
    unsettled = [one for one in gather(spec, join, tree) if not one.settled]
    agents = sorted({tree.name_of(other) for one in unsettled for other in one.awaited})
    return agents + sorted({name for one in unsettled for name in one.external})


def waits_only_for_agents(spec: JoinSpec, join: Step, tree: RunTree) -> bool:
    """Return whether a gathering join is waiting, and other open steps account for all that it lacks."""
    unsettled = [one for one in gather(spec, join, tree) if not one.settled]
    return bool(unsettled) and not any(one.external for one in unsettled)


def obstacles(gathered: list[Gathered], tree: RunTree) -> list[Obstacle]:
    """Return a proof for each unsettled input. The decision cannot change while all of them stand.

    The newest step usually ends last. Step ids are hashes, so the step with the highest is a random one, and whatever
    the order, about half of the others end before it does.
    """
    return [
        Obstacle(
            None if one.external else (max(one.awaited, key=_cause_seq), max(one.awaited, key=lambda step: step.id)),
            name := one.wanted.event.name,
            tree.event_counts[name] + (one.enough or math.inf) - len(one.chosen),
        )
        for one in gathered
        if not one.settled
    ]


def _cause_seq(step: Step) -> int:
    return step.cause.seq


def decide(spec: JoinSpec, gathered: list[Gathered], *, overdue: bool, name_of: Naming = str) -> Closing | None:
    """Return how the join closes, or None if it keeps waiting. `name_of` gives the name for a log name."""
    if lost := [one for one in gathered if one.short and not one.can_come]:
        return Closing(failure=Failure.of(InputFailed(listed([_why_lost(one, name_of) for one in lost]))))
    if not overdue and not all(one.settled for one in gathered):
        return None
    if late := [one for one in gathered if one.short]:
        missing = listed([_why_late(one, name_of) for one in late])
        return Closing(failure=Failure.of(DeadlineExceeded(f"missing after {spoken(spec.deadline)}: {missing}")))
    return Closing(
        inputs={
            one.wanted.event.name: [(fact.address.agent, fact.address.step, fact.seq) for fact in one.chosen]
            for one in gathered
        },
        needs=spec.needs,
    )


def _why_lost(one: Gathered, name_of: Naming) -> str:
    if one.ended:
        why = _failures(one, name_of) or f"{_agents(one.ended, name_of)} finished without it"
    else:
        why = "no agent produces it from this trigger. If a publisher adds it to the run, give the join external="
    return f"{_count(one)} cannot come: {why}"


def _why_late(one: Gathered, name_of: Naming) -> str:
    awaited = [_agents(one.awaited, name_of)] if one.awaited else []
    if not one.external:
        return f"{_count(one)} (waited for {awaited[0]})"
    awaited.append(f"a publisher to add {' or '.join(one.external)}")
    failures = _failures(one, name_of)
    return f"{_count(one)} (waited for {' and for '.join(awaited)}{failures and f'; {failures}'})"


def _failures(one: Gathered, name_of: Naming) -> str:
    return listed(sorted({f"{name_of(step.agent)} failed with {step.code}" for step in one.ended if step.failed}), ", ")


def _count(one: Gathered) -> str:
    name, quorum = one.wanted.event.name, one.wanted.quorum
    return f"{quorum - len(one.chosen)} more of {quorum} {name}" if quorum else name


def _agents(steps: list[Step], name_of: Naming) -> str:
    return listed(sorted({name_of(step.agent) for step in steps}), ", ")
