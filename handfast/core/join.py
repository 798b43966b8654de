"""When a join closes, and with which inputs: a pure function of the run's tree and the time.

Only facts stored by the deadline count, so a join that was down decides just as it would have if it had been up.
"""

from __future__ import annotations

from typing import NamedTuple

from pydantic import BaseModel

from handfast.contracts.contract import JoinInput, JoinSpec
from handfast.contracts.declarations import spoken
from handfast.contracts.errors import DeadlineExceeded, Failure, InputFailed
from handfast.contracts.exceptions import listed
from handfast.core.facts import TO, Fact
from handfast.core.journal import CLOSED, due_of
from handfast.core.run import Step, Tree


class Closing(BaseModel, frozen=True):
    """The data of a join's `_closed` fact."""

    inputs: dict[str, list[tuple[str, str, int]]] = {}
    """For each input type, the agent, step and log sequence of the events chosen."""
    failure: Failure | None = None
    needs: str = ""
    """What the closing replica's contract asks for. In a rolling deploy, the one that runs the step may differ."""
    due: float = 0


class Gathered(NamedTuple):
    """How one input stands."""

    wanted: JoinInput
    chosen: list[Fact]
    awaited: list[Step]
    """The open steps that can still lead to it."""
    ended: list[Step]
    """The steps that could have led to it, and are over."""

    @property
    def enough(self) -> int | None:
        return self.wanted.quorum if self.wanted.need == "list" else 1

    @property
    def settled(self) -> bool:
        return len(self.chosen) == self.enough or not self.awaited

    @property
    def certain(self) -> bool:
        """It is complete, and would be the same whatever facts are missing from the tree."""
        return len(self.chosen) == self.enough and not self.awaited

    @property
    def short(self) -> bool:
        return self.wanted.need != "optional" and len(self.chosen) < (self.enough or 0)


def due(spec: JoinSpec, join: Step) -> float:
    afresh = due_of(join.journal[-1]) if join.journal and join.gathering else None
    return afresh or join.cause.at + spec.deadline


def closed(spec: JoinSpec, join: Step, closing: Closing) -> Fact:
    """A draft of the fact that closes a join."""
    return join.turn().entry(TO, CLOSED, closing.model_copy(update={"needs": spec.needs, "due": due(spec, join)}))


def gather(spec: JoinSpec, join: Step, tree: Tree) -> list[Gathered]:
    deadline, barrier = due(spec, join), join.cause.address.label
    events, steps = tree.scope(join, deadline)
    gathered = []
    for wanted in spec.inputs:
        name = wanted.event.name
        arrived = [event for event in events if event.address.label == name]
        sources = [step for step in steps if name in tree.leads_to(step, barrier)]
        chosen = arrived[: wanted.quorum if wanted.need == "list" else 1]
        # A step that was stopped settles nothing: the run is being cancelled, and the join is about to be stopped too.
        awaited = [step for step in sources if step.stopped or step.is_open(deadline)]
        ended = [step for step in sources if not (step.stopped or step.is_open(deadline))]
        gathered.append(Gathered(wanted, chosen, awaited, ended))
    return gathered


def decide(spec: JoinSpec, gathered: list[Gathered], *, overdue: bool) -> Closing | None:
    """None: keep waiting."""
    if lost := [one for one in gathered if one.short and not one.awaited]:
        return Closing(failure=Failure.of(InputFailed(listed([_why_lost(one) for one in lost]))))
    if not overdue and not all(one.settled for one in gathered):
        return None
    if late := [one for one in gathered if one.short]:
        missing = listed([f"{_count(one)} (waited for {_agents(one.awaited)})" for one in late])
        return Closing(failure=Failure.of(DeadlineExceeded(f"missing after {spoken(spec.deadline)}: {missing}")))
    return Closing(
        inputs={
            one.wanted.event.name: [(fact.address.agent, fact.address.step, fact.seq) for fact in one.chosen]
            for one in gathered
        }
    )


def _why_lost(one: Gathered) -> str:
    if failed := [step for step in one.ended if step.failed]:
        codes = {f"{step.agent} failed with {step.code}" for step in failed}
        why = listed(sorted(codes), ", ")
    else:
        why = f"{_agents(one.ended)} finished without it" if one.ended else "no agent produces it from this trigger"
    return f"{_count(one)} cannot come: {why}"


def _count(one: Gathered) -> str:
    name, quorum = one.wanted.event.name, one.wanted.quorum
    return f"{quorum - len(one.chosen)} more of {quorum} {name}" if quorum else name


def _agents(steps: list[Step]) -> str:
    return listed(sorted({step.agent for step in steps}), ", ")
