"""A run as a tree of events and steps: a fold of the run's facts, given the catalog."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import cached_property
from operator import attrgetter
from typing import Literal

from handfast.contracts.contract import JoinSpec
from handfast.contracts.schedule import TICK
from handfast.core.catalog import NEXT, Catalog
from handfast.core.entries import NO_EFFECTS, Call, Decided, Fact, Memo, Outcome, Redriven, Request, Stopped, Wait
from handfast.core.facts import ASK, KEYED, LATER, ROOT, Address, fallback_step_id, parse_token, step_id
from handfast.core.step import Step

Status = Literal["waiting", "failed", "completed", "unhandled", "cancelled"]
_DERIVED = frozenset(("facts", "steps", "shown", "absorbed"))


class RunTree:
    """Facts may be added in any order, and more than once. Adding one costs the same however large the run is."""

    def __init__(self, facts: Iterable[Fact], catalog: Catalog) -> None:
        self.catalog = catalog
        self.root: Fact | None = None
        self.cancellation: Fact | None = None
        self.size_without_undos = 0
        """How many of the facts do not follow from an undo."""
        self.events: dict[str, Fact] = {}
        self.event_counts = Counter[str]()
        """How many events of each type the run has."""
        self.calls: dict[str, Step] = {}
        """The steps that are taken for other steps, by id. They do not keep the run open: their callers do."""
        self._facts: dict[Address, Fact] = {}
        self._causes: dict[str, Fact] = {}
        self.later: list[Fact] = []
        """The events that were published to the run after it began."""
        self._owed: defaultdict[str, dict[str, Step]] = defaultdict(dict)
        self._steps: dict[tuple[str, str], Step] = {}
        self._parents: dict[str, str] = {}
        self._children: defaultdict[str, list[Step]] = defaultdict(list)
        self._memos: defaultdict[str, list[Fact]] = defaultdict(list)
        # A fact that comes before the cause of its step is kept under both until that arrives.
        self._early_by_step: defaultdict[tuple[str, str], list[Fact]] = defaultdict(list)
        self._early_by_cause: defaultdict[str, list[Fact]] = defaultdict(list)
        for fact in facts:
            self.add(fact)

    def add(self, fact: Fact) -> None:
        address = fact.address
        if address in self._facts:
            return
        self._facts[address] = fact
        self.size_without_undos += not fact.is_undoing
        for name in _DERIVED & self.__dict__.keys():
            delattr(self, name)
        if fact.is_event or address.kind == ASK or isinstance(fact.entry, Request):
            self._add_cause(fact)
        if address.agent == ROOT:
            self._add_to_the_run(fact)
        elif address.agent != LATER and (address.kind != ASK or fact.is_malformed):
            self._add_to_its_step(fact)

    def _add_to_the_run(self, fact: Fact) -> None:
        if fact.address.is_root and (self.root is None or fact.seq < self.root.seq):
            self.root = fact
        elif isinstance(fact.entry, Stopped) and not self.cancellation:
            self.cancellation = fact
            for step in self._steps.values():
                step.cancellation = None if step.is_undoing else fact

    def _add_cause(self, fact: Fact) -> None:
        event_id = fact.event_id
        self._causes.setdefault(event_id, fact)
        if isinstance(request := fact.entry, Request):
            if not request.undoes:
                self._link(request.step, request.caller)
            self._begin(request.callee, fact, request.step)
        elif fact.is_event:
            self.events[event_id] = fact
            self.event_counts[fact.address.label] += 1
            if fact.address.agent == LATER and not fact.is_malformed:
                self.later.append(fact)
            for agent in self.catalog.owing(fact.address.label, fact.seq):
                self._begin(agent, fact, step_id(event_id, agent), is_owed=True)
            if fact.event_type == TICK and fact.address.is_root and (called := fact.output.called):
                self._begin(called, fact, step_id(event_id, called), is_owed=True)
        for early in self._early_by_cause.pop(event_id, ()):
            self._begin_from(early, parse_token(early.address.step)[0])

    def _add_to_its_step(self, fact: Fact) -> None:
        (token, _, aside), entry = parse_token(fact.address.step), fact.entry
        if aside == KEYED:
            if isinstance(entry, Memo):
                self._memos[entry.for_step].append(fact)
            return
        if type(entry) is Call and entry.caller:
            self._link(token, entry.caller)
        elif type(entry) is Wait and entry.fallback:
            self._link(fallback_step_id(fact.address), token)
        if step := self._steps.get((fact.address.agent, token)) or self._begin_from(fact, token):
            step.add(fact)
        else:
            self._early_by_step[fact.address.agent, token].append(fact)
            self._early_by_cause[fact.cause_id].append(fact)

    def _begin_from(self, fact: Fact, token: str) -> Step | None:
        """Begin a step that the catalog did not foresee: a call, or one by an agent that had just been retired."""
        if (cause := self._causes.get(fact.cause_id)) is None:
            return None
        is_owed = token == step_id(fact.cause_id, fact.address.agent)
        if is_owed or type(fact.entry) is Call:
            return self._begin(fact.address.agent, cause, token, is_owed=is_owed)
        return None

    def _begin(self, agent: str, cause: Fact, token: str, *, is_owed: bool = False) -> Step:
        if step := self._steps.get((agent, token)):
            return step
        step = self._steps[agent, token] = Step(agent, cause, token, self._early_by_step.pop((agent, token), ()))
        step.children, step.memos = self._children[token], self._memos[token]
        step.cancellation = self.cancellation and (None if step.is_undoing else self.cancellation)
        if is_owed:
            self._owed[cause.event_id][agent] = step
        else:
            self.calls[token] = step
            if token in self._parents:
                self._children[self._parents[token]].append(step)
        return step

    def _link(self, child: str, parent: str) -> None:
        if child not in self._parents:
            self._parents[child] = parent
            if child in self.calls:
                self._children[parent].append(self.calls[child])

    @cached_property
    def facts(self) -> list[Fact]:
        """Every fact, in the log's order."""
        return sorted(self._facts.values(), key=lambda fact: fact.seq)

    @cached_property
    def steps(self) -> list[Step]:
        """The run's own steps, which subscribers owe for its events."""
        owed = (step for steps in self._owed.values() for step in steps.values())
        return sorted(owed, key=lambda step: (step.cause.seq, self.join_of(step) is not None, step.agent))

    @property
    def all_steps(self) -> list[Step]:
        return [*self.steps, *self.calls.values()]

    @property
    def called(self) -> Step | None:
        """For a run that began with a call, the step of the agent that was called."""
        return self.step(self.root.event_id, self.root.output.called) if self.root else None

    @cached_property
    def shown(self) -> dict[str, Fact]:
        """The events in order, with the input and the answer of a call from outside."""
        called = [self.root, self.called and self.called.outcome]
        facts = [*self.events.values(), *(fact for fact in called if fact and fact.event_type)]
        return {fact.event_id: fact for fact in sorted(facts, key=lambda fact: fact.seq)}

    def step(self, event_id: str, agent: str) -> Step | None:
        return self._owed[event_id].get(agent) if event_id in self._owed else None

    def find(self, agent: str, step_id: str) -> Step | None:
        return self._steps.get((agent, step_id))

    def has_a_later(self, event_type: str) -> bool:
        """Return whether an event of this type was published to the run after it began."""
        return any(fact.event_type == event_type for fact in self.later)

    def outermost(self, token: str) -> str:
        """Return the id of the run's own step for which a step is taken, through any number of calls."""
        seen = set[str]()
        while token in self._parents and token not in seen:
            seen.add(token)
            token = self._parents[token]
        return token

    def may_ask_again(self, step: Step, answer: Fact) -> bool:
        """Return whether a person has reopened a step since a model's answer, and no effect of the step followed it."""
        later, own = [fact for fact in self.facts if fact.seq > answer.seq], self.outermost(step.id)
        reopenings = (fact for fact in later if isinstance(fact.entry, Redriven | Decided))
        if not any(self.outermost(parse_token(fact.address.step)[0]) == own for fact in reopenings):
            return False
        tries = {one.id for one in self.all_steps if one.identity == step.identity}
        for entry in (fact.entry for fact in later):
            is_a_memo = isinstance(entry, Memo) and entry.for_step in tries and entry.topic not in NO_EFFECTS
            if is_a_memo or (isinstance(entry, Call) and entry.caller in tries):
                return False
        return True

    def name_of(self, step: Step) -> str:
        """Return the name that the step's agent had when the step ended, or has now."""
        return self.catalog.author_of(step.end) if step.end else self.catalog.name_of(step.agent)

    def join_of(self, step: Step) -> JoinSpec | None:
        """Return the step's inputs and deadline, if its agent is a join."""
        if (agent := self.catalog.agents.get(step.agent)) is None or step.undo_request:
            return None
        if (end := step.end) and isinstance(end.entry, Outcome) and (ran := agent.history.get(end.entry.contract)):
            return ran.join
        contracts = [agent.contract, *reversed(agent.history.values())]
        return next((known.join for known in contracts if known.input.name == step.cause.event_type), None)

    def leads_to(self, step: Step, barrier: str | None = None, at: int = NEXT) -> frozenset[str]:
        """Return the event types that can come of a step, however many hops away."""
        return self.catalog.reach(self.catalog.produces(step.agent, step.cause.address.label), barrier, at)

    def scope(
        self, join: Step, at: float = math.inf, also: Iterable[Fact] | None = None
    ) -> tuple[list[Fact], list[Step]]:
        """Return the events and steps whose nearest trigger is this join's, among the facts stored by that time.

        Later events follow from the run's first event. `also` has those that count for any other trigger, which
        by default are all that the join expects from a publisher.
        """
        trigger = join.cause
        if also is None:
            external = self.catalog.external(join.agent, trigger.seq)
            also = [fact for fact in self.later if fact.event_type in external]
        events: list[Fact] = []
        steps: list[Step] = []
        found = [trigger, *(self.later if trigger.address.agent == ROOT else also)]
        for event in found:  # The list grows meanwhile.
            if event is not trigger:
                if event.at > at or event.address.label == trigger.address.label:
                    continue
                events.append(event)
            if answering := self._owed.get(event.address.step):
                for step in answering.values():
                    if step is not join:
                        steps.append(step)
                        found += step.events
        return sorted(events, key=attrgetter("seq")), steps

    def feeding(self, join: Step) -> list[Step]:
        """Return the steps that can, or could have, led to one of a join's inputs."""
        spec, barrier = self.join_of(join), join.cause.address.label
        at = join.outcome.seq if join.outcome else NEXT  # A later deploy must not change a finished run.
        return [step for step in self.scope(join)[1] if self.leads_to(step, barrier, at) & spec.types] if spec else []

    @cached_property
    def absorbed(self) -> set[Step]:
        """The failed steps that a join has done without, and those for a malformed event, which no redrive can mend."""
        failed = {step for step in self.steps if step.failed}
        if not failed:
            return set()
        succeeded = [step for step in self.steps if step.outcome and not step.failed]
        spurious = {step for step in failed if step.cause.is_malformed and step.cause is not self.root}
        return spurious | {step for join in succeeded for step in self.feeding(join) if step.failed}

    @property
    def failures(self) -> list[Step]:
        """The failed steps that count against the run, in the order in which they failed."""
        failed = [step for step in self.steps if step.failed and step not in self.absorbed and not step.cancellation]
        return sorted(failed, key=lambda step: step.journal[-1].seq)

    @property
    def status(self) -> Status:
        if self.cancellation:
            return "cancelled"
        if any(step.is_open() for step in self.steps):
            return "waiting"
        return "failed" if self.failures else "completed" if self.steps else "unhandled"

    def can_still_come(self, event_type: str) -> bool:
        """Return False once no open step leads to this type, and either the way to it is cut or the run is over."""
        on_the_way = [step for step in self.steps if event_type in self.leads_to(step)]
        return any(step.is_open() for step in on_the_way or self.steps)
