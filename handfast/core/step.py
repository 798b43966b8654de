"""A step: one agent's work for one event, as a fold of the step's facts.

    (input) ─┬─ outcome
             ├─ wait for a retry ──── due ──────────────┐
             ├─ wait for a fallback ─ replied or due ───┼─ the agent acts again, and ends in the same ways
             └─ wait for a person ─── decided or due ───┘

The engine, the views, the audit, the inbox and the test clock all read a step's state from here.
"""

from __future__ import annotations

import bisect
import math
from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import Literal

from pydantic import BaseModel

from handfast.contracts.errors import ForeignMessage, WorkerCrashed
from handfast.contracts.exceptions import Refusal
from handfast.core.bodies import Closing, Decision, to_bytes
from handfast.core.encoding import draft, label_of
from handfast.core.entries import (
    ESCALATION,
    FALLBACK,
    GATHER,
    NO_EFFECTS,
    RETRY,
    Call,
    Closed,
    Decided,
    Dispatched,
    Due,
    Entry,
    Fact,
    Failed,
    InLine,
    Memo,
    Outcome,
    Output,
    Prompt,
    Redriven,
    Request,
    Started,
    Stopped,
    Wait,
)
from handfast.core.facts import (
    ANNOUNCED,
    ANSWER,
    ASK,
    DECISION_LABELS,
    DISPATCH,
    EMITTED,
    KEYED,
    OUT,
    PARKED,
    REPLY,
    TO,
    WAIT,
    Address,
    addressed,
    beside,
    parse_token,
    step_id,
    step_token,
)

Kind = Literal["step", "fallback", "call", "node", "approval", "undo"]
Status = Literal["waiting", "completed", "failed", "cancelled"]
_LONGEST_SHORT_WAIT = 60


class Step:
    """Facts may be added in any order, and more than once."""

    end: Fact | None
    """The fact that ends the current journal."""
    call_fact: Fact | None
    """The fact that called for this step, if it is taken for another step or for a caller outside the mesh."""
    call: Call | None
    """The entry of that fact."""
    notes_left_out = 0
    """How many of the journal's notes are not in the list, since a flow does not keep its old moves in memory."""
    open_calls = 0
    """How many calls this replica has begun for the step, and not seen the end of."""
    left_effects = False
    """The attempt that this replica has just made began an effect which was not certainly refused."""
    cancellation: Fact | None = None
    """The cancellation of its run, unless the step follows from an undo. Only a `RunTree` knows it."""
    is_fresh = False
    """The worker knows that nothing of this step was delivered before, so the log need not be asked."""
    decided_at: float | None = None
    """When the fact that decides the step's outcome was stored, if the step has only to take note of that."""
    choice: Closing | None = None
    """For a join, the inputs that this replica runs the handler with."""

    def __init__(self, agent: str, cause: Fact, token: str | None = None, facts: Iterable[Fact] = ()) -> None:
        """Without a `token`, this is the step that the cause itself starts."""
        if token is None:
            token = cause.entry.step if type(cause.entry) is Request else step_id(cause.event_id, agent)
        self.agent, self.cause, self.run = agent, cause, cause.address.run
        self.id, self._first_generation, _ = parse_token(token)
        self.journals: dict[int, list[Fact]] = {}
        """The journal of each generation. A failure is final, and a redrive begins the next generation."""
        self.emitted: list[Fact] = []
        self.announcements: list[Fact] = []
        """The events that announce its escalations."""
        self.memos: list[Fact] = []
        self.children: list[Step] = []
        """The steps that were taken for this one. Only a `RunTree` knows them."""
        self._facts: list[Fact] = []
        self._turn_to(self._first_generation, [])
        for fact in facts:
            self.add(fact)

    def add(self, fact: Fact) -> None:
        _, generation, aside = parse_token(fact.address.step)
        if aside:
            if aside in (EMITTED, ANNOUNCED):
                _insert(self.emitted if aside == EMITTED else self.announcements, fact)
        elif not self._facts or fact.seq > self._facts[-1].seq:
            self._facts.append(fact)
            self._fold(fact, generation)
        elif _insert(self._facts, fact):
            self.journals = {}
            self._turn_to(self._first_generation, [])
            for one in self._facts:
                self._fold(one, parse_token(one.address.step)[1])

    def _fold(self, fact: Fact, generation: int) -> None:
        # A message that was written with no guard may follow a journal's end, or open a generation with no redrive.
        if journal := self.journals.get(generation):
            if journal[-1].entry.ends_journal:
                return
            journal.append(fact)
        elif fact.is_malformed and generation > self.generation + self.failed:
            return
        else:
            self.journals[generation] = journal = [fact]
            if generation >= self.generation:
                self._turn_to(generation, journal)
        if fact.entry.ends_journal and journal is self.journal:
            self.end = fact

    def _turn_to(self, generation: int, journal: list[Fact]) -> None:
        self.generation, self.token = generation, step_token(self.id, generation)
        self.journal = journal
        """The journal of the current generation."""
        self.end = None
        if journal and type(call := journal[0].entry) is Call:
            self.call_fact, self.call = journal[0], call
        elif type(request := self.cause.entry) is Request and request.step == self.id:
            self.call_fact, self.call = self.cause, request
        else:
            self.call_fact = self.call = None

    def leave_out_notes(self, length: int) -> None:
        """Forget the journal's notes, except its last fact. `length` is how many facts the journal really has."""
        self.journal[:-1] = [fact for fact in self.journal[:-1] if not fact.entry.is_note]
        self._facts, self.notes_left_out = list(self.journal), length - len(self.journal)

    # Which step this is.

    @property
    def pattern(self) -> Address:
        """The pattern that matches the current journal."""
        return Address(self.run, "*", self.agent, self.token, "*")

    @property
    def is_owed(self) -> bool:
        """Whether this is one of the run's own steps, and not taken for another step."""
        return self.id == step_id(self.cause.event_id, self.agent)

    @property
    def kind(self) -> Kind:
        if (call := self.call) is None or self.is_owed:
            return "step"
        if self.undo_request:
            return "undo"
        return "node" if call.node else "approval" if call.approval else "call" if call.caller else "fallback"

    @property
    def identity(self) -> str:
        """The source of the idempotency key. It is the same in every generation, and each time that a call is made."""
        return call.identity or self.id if (call := self.call) else self.id

    @property
    def is_undoing(self) -> bool:
        """Whether the step is an undo or follows from one, so that the cancellation of its run does not stop it."""
        return self.cause.is_undoing

    @property
    def undo_request(self) -> Request | None:
        """The request that began this step, if it is an undo."""
        return call if type(call := self.call) is Request and call.undoes else None

    # Where it stands.

    @property
    def is_finishing(self) -> bool:
        """Whether an attempt is under way that a cancellation leaves to finish."""
        return bool(self.journal) and type(last := self.journal[-1].entry) is Started and last.may_finish

    def may_have_finished(self, response: Fact) -> bool:
        """Return whether a fact ends an attempt that a cancellation would have left to finish."""
        before = [fact.entry for fact in self.journal if fact.seq < response.seq]
        return bool(before) and isinstance(before[-1], Started) and before[-1].may_finish

    @property
    def dispatch(self) -> Fact | None:
        """The fact that took the step out of its agent's line. It is among the first three of a journal."""
        return next((fact for fact in self.journal[:3] if type(fact.entry) is Dispatched), None)

    @property
    def has_begun(self) -> bool:
        """Whether the step has more than its input. Only a step in a `RunTree` knows of its effects."""
        own = (fact for fact in self.journal if not isinstance(fact.entry, InLine | Dispatched))
        return self.generation > 0 or any(fact is not self.call_fact for fact in own) or self.has_effects

    @property
    def has_effects(self) -> bool:
        """Whether its handler has called an agent or stored an effect. Only a step in a `RunTree` knows that."""
        topics = {memo.entry.topic for memo in self.memos if isinstance(memo.entry, Memo)}
        return bool(topics - NO_EFFECTS) or any(child.kind == "call" for child in self.children)

    @property
    def outcome(self) -> Fact | None:
        """A malformed message counts as a failure, so that a redrive can begin the next generation."""
        return end if (end := self.end) and not isinstance(end.entry, Stopped) else None

    @property
    def stopped(self) -> bool:
        return (
            isinstance(end.entry, Stopped) if (end := self.end) else bool(self.cancellation and not self.is_finishing)
        )

    @property
    def failed(self) -> bool:
        return (outcome := self.outcome) is not None and not isinstance(outcome.entry, Output)

    @property
    def code(self) -> str | None:
        if not self.failed:
            return None
        entry = self.journal[-1].entry
        return entry.code if isinstance(entry, Failed) else ForeignMessage.__error_code__

    @property
    def status(self) -> Status:
        return (
            "waiting" if self.is_open() else "cancelled" if self.stopped else "failed" if self.failed else "completed"
        )

    @property
    def ended_at(self) -> float | None:
        return end.at if (end := self.end or self.cancellation) else None

    def is_open(self, at: float = math.inf) -> bool:
        """Whether more could come of the step at that time: it had not ended, or had events yet to relay."""
        if self.cancellation and self.cancellation.at <= at and not self.is_finishing:
            return False
        if (end := self.end) is None or end.at > at:
            return True
        count = end.entry.emit_count if isinstance(end.entry, Output) else 0
        return count > 0 and (len(self.emitted) < count or self.emitted[-1].at > at)

    @property
    def wait(self) -> Fact | None:
        """The wait that the step is in."""
        return self.journal[-1] if self.journal and isinstance(self.journal[-1].entry, Wait) else None

    @property
    def prompt(self) -> Fact | None:
        """The journal's latest prompt."""
        for fact in reversed(self.journal):
            if not fact.entry.is_note and isinstance(fact.entry, Prompt):
                return fact
        return None

    @property
    def closing(self) -> Fact | None:
        """For a join, the fact that holds its latest choice of inputs."""
        return latest_choice(self.journal)

    def first_wait_of(self, escalation: Wait) -> Fact:
        """Return the wait with which an escalation began. An answer that is refused leads to another."""
        waits = ((fact, fact.entry) for fact in self.journal if isinstance(fact.entry, Wait))
        return next(fact for fact, entry in waits if entry.escalation == escalation.escalation)

    def answered_by(self, prompt: Fact | None) -> Fact | None:
        """Return the wait that a prompt answers."""
        before = [fact for fact in self.journal if fact.seq < prompt.seq] if prompt else []
        return before[-1] if before and isinstance(before[-1].entry, Wait) else None

    def response_to(self, prompt: Fact | None) -> Fact | None:
        """Return the wait or the end with which any replica has already responded to a prompt, or to the input."""
        since = prompt.seq if prompt else 0
        for fact in self.journal:
            if fact.seq > since and not fact.entry.is_note:
                return fact
        return None

    @property
    def gathering(self) -> bool:
        """For a join: it has yet to choose its inputs, or is to choose them afresh."""
        if not self.journal:
            return self.choice is None
        return isinstance(last := self.journal[-1].entry, Wait) and last.reason == GATHER

    @property
    def attempts(self) -> int:
        """How many attempts have ended. They are counted from the log, never from deliveries."""
        if not self.journal:
            return 0
        entries = (fact.entry for fact in self.journal)
        return max((entry.attempt for entry in entries if isinstance(entry, Wait | Outcome)), default=0)

    @property
    def crashes(self) -> int:
        count = 0
        for fact in self.journal:
            count += type(fact.entry) is Wait and fact.entry.code == WorkerCrashed.__error_code__
        return count

    @property
    def crashes_retried(self) -> int:
        """How many attempts crashed and were simply tried again. The next attempt takes up the calls of such a one."""
        waits = (fact.entry for fact in self.journal if isinstance(fact.entry, Wait) and fact.entry.attempt)
        return sum((wait.reason, wait.code) == (RETRY, WorkerCrashed.__error_code__) for wait in waits)

    @property
    def descendants(self) -> list[Step]:
        """The steps that were taken for this one, directly or not, in the order in which they began."""
        found, todo = {self}, [self]
        while todo:
            new = [child for child in todo.pop().children if child not in found]
            found.update(new)
            todo += new
        return sorted(found - {self}, key=lambda step: (step.call_fact or step.cause).seq)

    @property
    def events(self) -> list[Fact]:
        """The events that came of this step, including those that its fallbacks and calls emitted."""
        if not (self.emitted or self.announcements or self.children):
            return [end] if (end := self.end) and end.is_event and not end.is_malformed else []
        facts = [*self.journal[-1:], *self.emitted, *self.announcements]
        for other in self.descendants:
            facts += other.emitted + other.announcements
        return [fact for fact in facts if fact.is_event and not fact.is_malformed]

    # Drafts of its next fact.

    @property
    def last_seq(self) -> int:
        return self.journal[-1].seq if self.journal else 0

    @property
    def length(self) -> int:
        return len(self.journal) + self.notes_left_out

    def draft(self, kind: str, entry: Entry, body: BaseModel | bytes | None = None) -> Fact:
        address = Address(self.run, kind, self.agent, self.token, label_of(entry, length := self.length))
        data = body if isinstance(body, bytes) else to_bytes(body)
        attributes = self.cause.child_attributes(locating=kind != OUT)
        if (call := self.call) and call.flow and not length and isinstance(entry, Wait | Started):
            # A client of release 0.2.0 looks in a journal's first fact for the node whose form a decision must fit.
            attributes |= {"node": call.node, "flow": call.flow}
        if self.choice and not self.journal:
            attributes["choice"] = self.choice.as_attribute()
        return draft(address, entry, data, attributes)

    def draft_wait(self, wait: Wait, now: float, body: BaseModel | None = None) -> Fact:
        wait.has_open_calls, wait.left_effects = self.open_calls > 0, self.left_effects
        return self.draft(kind_of_wait(wait, now), wait, body)

    def draft_outcome(self, outcome: Outcome, data: bytes) -> Fact:
        """Only its caller sees the outcome of a step that was called. A flow is woken by the reply's own delivery."""
        if type(outcome) is Failed:
            outcome.left_effects = self.left_effects
        if (fact := self.call_fact) is None:
            return self.draft(REPLY if self.cause.address.kind == ASK else OUT, outcome, data)
        if isinstance(fact.entry, Request) and not fact.entry.flow:
            outcome.for_step = fact.entry.caller if fact.entry.node else ""
            return self.draft(addressed(REPLY, fact.address.agent), outcome, data)
        return self.draft(REPLY, outcome, data)


def latest_choice(facts: Sequence[Fact]) -> Fact | None:
    """Return the last of a join's facts that holds a choice of inputs."""
    return next((fact for fact in reversed(facts) if isinstance(fact.entry, Closed) or fact.choice), None)


def kind_of_wait(wait: Wait, now: float) -> str:
    """Long waits have a consumer of their own, since each firing costs the server more the more timers it holds."""
    return WAIT if wait.due is not None and wait.due - now < _LONGEST_SHORT_WAIT else PARKED


def draft_answer(
    wait: Fact, kind: str, prompt: Prompt, body: BaseModel | None = None, label: str | None = None
) -> Fact:
    """Return a draft of the prompt that ends a wait. Append it after the wait's sequence."""
    address = wait.address._replace(kind=kind, label=label or label_of(prompt, wait.address.position + 1))
    return draft(address, prompt, to_bytes(body), wait.sibling_attributes())


def draft_decision(step: Step, wait: Fact, decision: Decision) -> Fact:
    """Return a draft of a person's answer to a wait. Raises Refusal if the step's journal has no label left for it.

    The label has the fact's position if it can, and is otherwise the first that is free. The last is for a rejection.
    """
    used = {fact.address.label for fact in step.journal}
    free = [label for label in DECISION_LABELS if label not in used]
    if len(free) <= (decision.action != "reject"):
        raise Refusal(
            f"this step has had {len(DECISION_LABELS) - len(free)} decisions, and takes only a rejection now. "
            "Reject it, and then redrive its run."
        )
    label = usual if (usual := label_of(Decided(), wait.address.position + 1)) in free else free[0]
    return draft_answer(wait, TO if decision.action == "retry" else ANSWER, Decided(), decision, label)


def draft_due(wait: Fact) -> Fact:
    assert isinstance(wait.entry, Wait)
    kind = ANSWER if wait.entry.reason in (FALLBACK, ESCALATION) else TO
    return draft_answer(wait, kind, Due(for_step=wait.entry.for_step))


def opens_a_step(prompt: Fact) -> bool:
    """Return whether a prompt begins a step, or begins it again, so that it needs a place in its agent's line."""
    if isinstance(entry := prompt.entry, Redriven):
        return True
    return type(entry) is Call and prompt.address.position == 0 and not (entry.flow or entry.approval)


def draft_dispatch(step: Step, *, is_first: bool = False) -> Fact:
    """A step that another step of its agent waits for goes by mail, which is never held back for want of room."""
    request = step.cause.entry
    is_nested = isinstance(request, Request) and step.agent in request.callers.split(",")
    return step.draft(TO if is_nested else DISPATCH, Dispatched(is_first=is_first))


def draft_second_dispatch(step: Step) -> Fact:
    """Return what stands in for the input of a step that has begun. It is stored beside the journal."""
    address = Address(step.run, DISPATCH, step.agent, beside(step.id, KEYED, DISPATCH), label_of(Dispatched(), 0))
    return draft(address, Dispatched(), b"null", step.cause.child_attributes(locating=True))


def reply_label(nth_fallback: int) -> str:
    return f"_reply-0{nth_fallback}"


def _insert(facts: list[Fact], fact: Fact) -> bool:
    """Keep a list in the log's order. Returns False if the fact was in it."""
    position = bisect.bisect_left(facts, fact.seq, key=attrgetter("seq"))
    if position < len(facts) and facts[position].seq == fact.seq:
        return False
    facts.insert(position, fact)
    return True
