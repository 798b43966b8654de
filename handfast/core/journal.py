"""What a step's journal holds besides its outcome, and one turn at adding to it. No I/O.

    (input) ─┬─ outcome
             ├─ retry ────── due ──────────────┐
             ├─ fallback ─── reply or due ─────┼─ the next turn, which ends in the same ways
             └─ escalation ─ decision or due ──┘

A wait is answered by one fact, so a race between two people, or a person and the clock, has one winner.
"""

from __future__ import annotations

import time
from dataclasses import dataclass, field
from typing import Literal

from pydantic import BaseModel

from handfast.contracts.errors import Failure
from handfast.contracts.exceptions import FieldProblem
from handfast.contracts.policies import Escalate
from handfast.core.facts import ASK, NOTE, OUT, PARKED, WAIT, Address, Fact, StepToken, digest, draft, step_id

# Waits.
RETRY, FALLBACK, ESCALATION, GATHER = "retry", "fallback", "escalation", "gather"
# A flow's waits: for its nodes, for a time, and for an event.
NODES, SLEEP, EVENT = "nodes", "sleep", "event"
# What gives a step its next turn.
CLOSED, CALL, REDRIVE, RESUME = "closed", "call", "redrive", "resume"
DUE, REPLIED, DECISION = "due", "reply", "decision"
# Notes.
STARTED, RELEASED = "started", "released"
# The end of a step that has no outcome, and of a run.
STOPPED, CANCELLED = "stopped", "cancelled"

_LONGEST_SHORT_WAIT = 60
_LATEST_DUE = 2e11


class Wait(BaseModel, frozen=True):
    """The data of a wait. What the ladder needs is also in its attributes: `code`, `rung` and `due`."""

    failure: Failure
    target: str | None = None
    """The fallback's name, or the group that is asked."""
    note: str | None = None
    """Why what was tried before did not help."""
    problems: tuple[FieldProblem, ...] | None = None
    """This lists the bad fields of a person's answer, if the agent refused it and opened the escalation again."""


class Suspended(Exception):
    """A flow has only long waits left, and steps out of memory until one of these steps ends."""

    def __init__(self, steps: list[str], deadline: float) -> None:
        self.steps, self.deadline = steps, deadline


class Call(BaseModel, frozen=True):
    """Begins a step that is taken for another: as its fallback, for `ctx.call`, or to have a tool call approved."""

    wait: Address | None = None
    """For a fallback, the wait to answer. A handler that calls watches for the outcome itself."""
    wait_seq: int = 0
    label: str | None = None
    """Of the fact that answers the wait. It is one of few, so that permissions can name them and no decision."""
    callers: tuple[str, ...] = ()
    approval: Escalate | None = None
    asked: Failure | None = None


class Reply(BaseModel, frozen=True):
    """Tells the agent that called where its fallback's answer is."""

    answer: Address
    seq: int


class Decision(BaseModel, frozen=True):
    action: Literal["result", "retry", "reject", "approve"]
    by: str
    reason: str = ""
    type: str | None = None
    version: int | None = None
    result: str | None = None
    """JSON. With the action "result", None means that the step returns nothing."""


class Order(BaseModel, frozen=True):
    """The data of a redrive, a cancellation or a stop."""

    by: str
    reason: str = ""


@dataclass
class Turn:
    """One go at a step: from the fact that prompts it to the fact that it adds to the step's journal."""

    agent: str
    cause: Fact
    step: str
    prompt: Fact | None = None
    """None at the first turn of a step that the cause itself starts."""
    journal: list[Fact] = field(default_factory=list)
    began: float = field(default_factory=time.monotonic)
    fresh: bool = False
    """Nothing of this step has been delivered before."""
    awaited: list[Turn] = field(default_factory=list)
    """The calls and approvals that its handler asked for, and has not seen the end of."""

    @classmethod
    def first(cls, agent: str, cause: Fact) -> Turn:
        return cls(agent, cause, step_id(cause.address.step, agent))

    @property
    def run(self) -> str:
        return self.cause.address.run

    @property
    def after(self) -> int:
        return self.journal[-1].seq if self.journal else 0

    @property
    def taken(self) -> Fact | None:
        """The fact that this turn has already ended in, on any replica."""
        since = self.prompt.seq if self.prompt else 0
        return next(
            (fact for fact in self.journal if fact.seq > since and (fact.address.kind != NOTE or fact.is_foreign)), None
        )

    @property
    def answered(self) -> Fact | None:
        """The wait that the prompt answers."""
        before = [fact for fact in self.journal if self.prompt and fact.seq < self.prompt.seq]
        return before[-1] if before and is_wait(before[-1]) else None

    @property
    def call(self) -> Fact | None:
        """What began the step, if it is taken for another."""
        return self.journal[0] if self.journal and self.journal[0].address.verb == CALL else None

    @property
    def replies(self) -> bool:
        """Whether its outcome is for a caller only. A call from outside has no `call` once it is redriven."""
        return self.call is not None or self.cause.address.kind == ASK

    @property
    def is_owed(self) -> bool:
        """Whether it is one of the run's own steps, and not taken for another step."""
        return StepToken.parse(self.step).id == step_id(self.cause.address.step, self.agent)

    @property
    def identity(self) -> str:
        """The same in every generation of the step and, for a fallback, each time that one step calls it."""
        return self.call.attributes.get("identity", self.step) if self.call else StepToken.parse(self.step).id

    def draft(self, kind: str, label: str, data: bytes, **attributes: str) -> Fact:
        if kind != OUT:  # Whoever takes the next turn needs to find the cause.
            attributes |= {"causationagent": self.cause.address.agent, "causationseq": str(self.cause.seq)}
        return draft(Address(self.run, kind, self.agent, self.step, label), data, self.cause.heritage() | attributes)

    def entry(self, kind: str, verb: str, data: BaseModel | None = None, **attributes: str) -> Fact:
        """A draft of the journal's next fact."""
        return self.draft(kind, f"_{verb}-{len(self.journal)}", _json(data), **attributes)

    def wait(self, verb: str, data: Wait | None, due: float | None, now: float, **attributes: str) -> Fact:
        """Long waits are kept apart, since each firing costs the server more the more timers its consumer holds."""
        if due is not None:
            attributes["due"] = f"{due:.3f}"
        return self.entry(
            WAIT if due is not None and due - now < _LONGEST_SHORT_WAIT else PARKED, verb, data, **attributes
        )


def answer(wait: Fact, kind: str, verb: str, data: BaseModel | None = None, label: str | None = None) -> Fact:
    """A draft of the fact that ends a wait. Append it after the wait's sequence."""
    address = wait.address._replace(kind=kind, label=label or f"_{verb}-{wait.address.position + 1}")
    return draft(address, _json(data), wait.siblings_heritage())


def reply_label(nth_fallback: int) -> str:
    return f"_{REPLIED}-0{nth_fallback}"


def is_wait(fact: Fact) -> bool:
    return fact.address.kind in (WAIT, PARKED)


def due_of(wait: Fact) -> float | None:
    try:
        return due if abs(due := float(wait.attributes["due"])) < _LATEST_DUE else None
    except (KeyError, ValueError):
        return None


def call_id(wait: Address) -> str:
    """The id of the step in which a fallback answers this wait."""
    return digest(wait.step, wait.label)


def escalation_id(run: str, step: str, position: int) -> str:
    """Short enough to type, and enough to find the step by."""
    return f"{digest(step, str(position))[:10]}@{run}"


def attempts_made(journal: list[Fact]) -> int:
    """Counted from the log, never from deliveries."""
    return max((fact.number("attempt") for fact in journal), default=0)


def _json(data: BaseModel | None) -> bytes:
    return data.model_dump_json(exclude_defaults=True).encode() if data else b"null"
