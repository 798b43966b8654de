"""A run as a tree of events and steps: a pure function of its facts and the catalog."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from handfast.contracts.contract import JoinSpec
from handfast.contracts.errors import ForeignMessage
from handfast.core.catalog import NEXT, Catalog
from handfast.core.facts import ASK, FAILED, LATER, OUT, REPLY, ROOT, STOP, Fact, StepToken, step_id
from handfast.core.journal import CALL, GATHER, Turn, call_id

Status = Literal["waiting", "failed", "completed", "unhandled", "cancelled"]
FOREVER = float("inf")


@dataclass(eq=False)
class Step:
    """What one agent did, or still owes, for one event."""

    agent: str
    cause: Fact
    id: str
    generations: dict[int, list[Fact]] = field(default_factory=dict)
    """A journal for each: a failure is final, and a redrive begins the next."""
    generation: int = 0
    emitted: list[Fact] = field(default_factory=list)
    asides: list[Fact] = field(default_factory=list)
    """Other events that came of it: notices of its escalations, and what its fallbacks emitted."""
    calls: list[Step] = field(default_factory=list)
    """The steps that its handler has waited for: calls of other agents, and approvals."""
    notes: list[Fact] = field(default_factory=list)
    """What its handler has kept, and those of its fallbacks and calls."""

    @property
    def journal(self) -> list[Fact]:
        return self.generations.get(self.generation, [])

    @property
    def token(self) -> str:
        return str(StepToken(self.id, self.generation, ""))

    def turn(self) -> Turn:
        """For adding to the journal from outside the agent."""
        return Turn(self.agent, self.cause, self.token, journal=list(self.journal))

    @property
    def is_spoiled(self) -> bool:
        """A foreign message has ended its journal. That counts as a failure, so that a redrive begins the next."""
        return bool(self.journal) and self.journal[-1].is_foreign

    def _last(self, *kinds: str) -> Fact | None:
        journal = self.journal
        return journal[-1] if journal and journal[-1].address.kind in kinds and not self.is_spoiled else None

    @property
    def outcome(self) -> Fact | None:
        return self.journal[-1] if self.is_spoiled else self._last(OUT, REPLY)

    @property
    def stopped(self) -> bool:
        return self._last(STOP) is not None

    @property
    def failed(self) -> bool:
        return self.outcome is not None and (self.outcome.address.label == FAILED or self.is_spoiled)

    @property
    def code(self) -> str | None:
        if self.is_spoiled:
            return ForeignMessage.__error_code__
        return self.journal[-1].attributes.get("code") if self.failed else None

    @property
    def gathering(self) -> bool:
        """For a join: it has yet to choose its inputs, or is to choose them afresh."""
        return not self.journal or (self.journal[-1].address.verb == GATHER and not self.is_spoiled)

    @property
    def events(self) -> list[Fact]:
        facts = (self.outcome, *self.emitted, *self.asides)
        return [fact for fact in facts if fact and fact.address.is_event and not fact.is_foreign]

    def is_open(self, at: float = FOREVER) -> bool:
        """Whether more could come of it at that time: it had not ended, or had events yet to relay."""
        end = self.outcome or self._last(STOP)
        if end is None or end.at > at:
            return True
        return sum(fact.at <= at for fact in self.emitted) < end.number("emitcount")


def _is_stray(fact: Fact, step: Step, generation: int) -> bool:
    """Written with no guard: after the journal's end, or in a generation that no redrive began."""
    journal = step.generations.get(generation)
    return journal[-1].ends_its_journal if journal else fact.is_foreign and generation > step.generation + step.failed


def _is_of_the_run(fact: Fact) -> bool:
    return fact.address.agent == ROOT and (fact.address.is_root or not fact.is_foreign)


class Tree:
    """The order of the facts, and any repeats among them, make no difference."""

    def __init__(self, facts: Iterable[Fact], catalog: Catalog) -> None:
        self.catalog = catalog
        self.facts = sorted({fact.address: fact for fact in facts}.values(), key=lambda fact: fact.seq)
        self.events = {fact.address.step: fact for fact in self.facts if fact.address.is_event}
        of_the_run = {fact.address.kind: fact for fact in reversed(self.facts) if _is_of_the_run(fact)}
        self.root, self.cancellation = of_the_run.get(OUT) or of_the_run.get(ASK), of_the_run.get(STOP)
        self.calls: dict[str, Step] = {}
        """The steps that are taken for others. They are not owed: it is the caller's step that is open."""
        self._steps: defaultdict[str, dict[str, Step]] = defaultdict(dict)
        self._later = [fact for fact in self.events.values() if fact.address.agent == LATER and not fact.is_foreign]
        for event_id, event in self.events.items():
            for agent in catalog.owing(event.address.label, event.seq):
                self._steps[event_id][agent] = Step(agent, event, step_id(event_id, agent))
        self._asks = {fact.address.step: fact for fact in self.facts if fact.address.kind == ASK}
        self._by_id = {step.id: step for step in self._all_steps()}
        self._place_facts()

    def _place_facts(self) -> None:
        by_id = {(step.agent, step.id): step for step in self._by_id.values()}
        callers: dict[str, Step] = {}
        for fact in self.facts:
            token = StepToken.parse(fact.address.step)
            if token.aside == "o":
                if keeper := self._owed_for(fact.attributes.get("forstep", ""), callers):
                    keeper.notes.append(fact)
                continue
            step = by_id.get((fact.address.agent, token.id)) or self._unowed(fact, token)
            if step is None:
                continue
            by_id[step.agent, step.id] = step
            if "caller" in fact.attributes and (caller := self._owed_for(fact.attributes["caller"], callers)):
                callers[step.id] = caller
                caller.calls.append(step)
            owed = callers.get(step.id, step)
            if not token.aside and _is_stray(fact, step, token.generation):
                continue
            if not token.aside:
                step.generations.setdefault(token.generation, []).append(fact)
                step.generation = max(step.generation, token.generation)
            elif token.aside == "e":
                step.emitted.append(fact)
            if token.aside == "n" or (token.aside == "e" and owed is not step):
                owed.asides.append(fact)
            if "fallback" in fact.attributes:
                callers[call_id(fact.address)] = owed
        self.taken_for = callers
        """For each of `calls`, the run's own step that it serves."""

    def _owed_for(self, step_id: str, callers: dict[str, Step]) -> Step | None:
        return callers.get(step_id) or self._by_id.get(step_id)

    def _unowed(self, fact: Fact, token: StepToken) -> Step | None:
        if (cause := self.events.get(fact.cause or "") or self._asks.get(fact.cause or "")) is None:
            return None
        step = Step(fact.address.agent, cause, token.id)
        # A call from outside, or an agent that had not yet heard that it was retired.
        if step.id == step_id(cause.address.step, step.agent):
            return self._steps[cause.address.step].setdefault(step.agent, step)
        return self.calls.setdefault(step.id, step) if fact.address.verb == CALL else None

    def _all_steps(self) -> Iterator[Step]:
        return (step for steps in self._steps.values() for step in steps.values())

    @cached_property
    def steps(self) -> list[Step]:
        return sorted(self._all_steps(), key=lambda step: (step.cause.seq, self.join_of(step) is not None, step.agent))

    @property
    def called(self) -> Step | None:
        """The step that a run which began with a call is about."""
        return self.step(self.root.address.step, self.root.attributes.get("called", "")) if self.root else None

    @cached_property
    def shown(self) -> dict[str, Fact]:
        """The events, with the question and the answer of a call from outside."""
        called = [self.root, self.called and self.called.outcome]
        facts = [*self.events.values(), *(fact for fact in called if fact and fact.address.holds_event)]
        return {fact.address.step: fact for fact in sorted(facts, key=lambda fact: fact.seq)}

    def step(self, event_id: str, agent: str) -> Step | None:
        return self._steps.get(event_id, {}).get(agent)

    def join_of(self, step: Step) -> JoinSpec | None:
        """The step's inputs and deadline, if its agent is a join."""
        agent = self.catalog.agents.get(step.agent)
        if agent and step.outcome and (ran := agent.history.get(step.outcome.attributes.get("contract", ""))):
            return ran.join
        contracts = [agent.contract, *reversed(agent.history.values())] if agent else []
        return next((known.join for known in contracts if known.input.name == step.cause.address.label), None)

    def leads_to(self, step: Step, barrier: str | None = None, at: int = NEXT) -> frozenset[str]:
        """The event types that can come of a step, however many hops away."""
        return self.catalog.reach(self.catalog.produces(step.agent, step.cause.address.label), barrier, at)

    def scope(self, join: Step, at: float = FOREVER) -> tuple[list[Fact], list[Step]]:
        """The events and steps whose nearest trigger is this join's, among the facts stored by that time."""
        trigger = join.cause
        events: list[Fact] = []
        steps: list[Step] = []
        found, causes = self._later if trigger is self.root else [], [trigger]
        while True:
            inside = [event for event in found if event.at <= at and event.address.label != trigger.address.label]
            events += inside
            causes += inside
            if not causes:
                return sorted(events, key=lambda event: event.seq), steps
            answering = [step for step in self._steps.get(causes.pop().address.step, {}).values() if step is not join]
            steps += answering
            found = [event for step in answering for event in step.events]

    def feeding(self, join: Step) -> list[Step]:
        """The steps that can, or could have, led to one of a join's inputs."""
        spec, barrier = self.join_of(join), join.cause.address.label
        at = join.outcome.seq if join.outcome else NEXT  # So that a later deploy does not change a finished run.
        return [step for step in self.scope(join)[1] if self.leads_to(step, barrier, at) & spec.types] if spec else []

    @cached_property
    def absorbed(self) -> set[Step]:
        """Failed steps that a join has done without, and those for a foreign message, which no redrive could mend."""
        if not any(step.failed for step in self.steps):
            return set()
        succeeded = [step for step in self.steps if step.outcome and not step.failed]
        spurious = {
            step for step in self.steps if step.failed and step.cause.is_foreign and step.cause is not self.root
        }
        return spurious | {step for join in succeeded for step in self.feeding(join) if step.failed}

    @property
    def failures(self) -> list[Step]:
        """The failed steps that count against the run, in the order in which they failed."""
        failed = [step for step in self.steps if step.failed and step not in self.absorbed and not self.cancellation]
        return sorted(failed, key=lambda step: step.journal[-1].seq)

    @property
    def status(self) -> Status:
        if any(step.is_open() for step in self.steps):
            return "waiting"
        if self.cancellation:
            return "cancelled"
        return "failed" if self.failures else "completed" if self.steps else "unhandled"

    def can_still_come(self, event_type: str) -> bool:
        """False once no open step leads to this type, and either the way to it is cut or the run is over."""
        on_the_way = [step for step in self.steps if event_type in self.leads_to(step)]
        return any(step.is_open() for step in on_the_way or self.steps)
