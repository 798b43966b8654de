"""The models of the bodies of handfast's own facts. `Log.body` reads one."""

from __future__ import annotations

from typing import Literal

from pydantic import BaseModel

from handfast.contracts.errors import Failure
from handfast.contracts.exceptions import FieldProblem
from handfast.contracts.policies import Escalate
from handfast.core.facts import Address

Ruling = Literal["same", "new"]
"""After EFFECT_MISMATCH, a person who redrives the run says whether the effect is the earlier one or not."""


class WaitDetail(BaseModel, frozen=True):
    """The body of a wait that a ladder chose."""

    failure: Failure
    target: str | None = None
    """The fallback's name, or the group that is asked."""
    note: str | None = None
    """Why the rung before this one did not help."""
    problems: tuple[FieldProblem, ...] | None = None
    """If a person's answer was refused, what was wrong with its fields."""


class CallDetail(BaseModel, frozen=True):
    """The body of a `Call`."""

    wait: Address | None = None
    """For a fallback, the wait that it answers once it has an outcome."""
    wait_seq: int = 0
    label: str | None = None
    """The label of that answer. It is one of few, so that permissions can allow those and no decision."""
    callers: tuple[str, ...] = ()
    approval: Escalate | None = None
    asked: Failure | None = None


class ReplyLocation(BaseModel, frozen=True):
    """The body of `Replied`: where the fallback's outcome is."""

    answer: Address
    seq: int


class Decision(BaseModel, frozen=True):
    """The body of `Decided`."""

    action: Literal["result", "retry", "reject", "approve"]
    by: str
    reason: str = ""
    type: str | None = None
    version: int | None = None
    result: str | None = None
    """The result as JSON. With the action "result", None means that the step returns nothing."""


class Order(BaseModel, frozen=True):
    """The body of `Redriven`, `Stopped` and `Cancelled`."""

    by: str
    reason: str = ""
    effects: Ruling | None = None


class Closing(BaseModel, frozen=True):
    """A join's choice of inputs. It is the body of `Closed`, or else an attribute of the step's first fact."""

    inputs: dict[str, list[tuple[str, str, int]]] = {}
    """For each input type, the agent, step and log sequence of the events that were chosen."""
    failure: Failure | None = None
    needs: str = ""
    """The inputs that the closing replica's contract asks for. In a rolling deploy, another may run the handler."""
    due: float = 0

    def as_attribute(self) -> str:
        events = (f"{name}:{agent}:{step}:{seq}" for name, found in self.inputs.items() for agent, step, seq in found)
        return ";".join([self.needs, *events])

    @classmethod
    def from_attribute(cls, text: str) -> Closing:
        """Raises ValueError."""
        needs, *events = text.split(";")
        inputs: dict[str, list[tuple[str, str, int]]] = {}
        for name, agent, step, seq in (event.split(":") for event in events):
            inputs.setdefault(name, []).append((agent, step, int(seq)))
        return cls(inputs=inputs, needs=needs)


def to_bytes(body: BaseModel | None) -> bytes:
    return body.model_dump_json(exclude_defaults=True).encode() if body else b"null"
