"""What every kind of node has."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Protocol

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, WithJsonSchema, model_validator

from handfast.agents.context import Context
from handfast.contracts import jsontext
from handfast.contracts.declarations import AGENT_NAME, EVENT_NAME, LONGEST_DURATION
from handfast.contracts.events import decode
from handfast.contracts.exceptions import DeclarationError
from handfast.contracts.policies import Escalate, Fallback, Retry, Rung, Undo
from handfast.contracts.schema.json_schema import Schema
from handfast.flows.templates import Lookup, Place

IDENTIFIER = r"^[A-Za-z_][A-Za-z0-9_]{0,63}$"
_UNITS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86_400}
_DURATION = r"^([0-9]+(?:\.[0-9]+)?) ?(ms|s|m|h|d)$"


def _in_seconds(value: Any) -> Any:
    if not isinstance(value, str):
        return value.total_seconds() if hasattr(value, "total_seconds") else value
    if not (found := re.match(_DURATION, value)):
        raise ValueError("a duration is seconds, or a number with ms, s, m, h or d")
    return float(found[1]) * _UNITS[found[2]]


def _above_zero(seconds: float) -> float:
    if not seconds:
        raise ValueError("a time limit must be above zero. For none, leave it out")
    return seconds


Seconds = Annotated[
    float,
    Field(ge=0, le=LONGEST_DURATION.total_seconds()),
    BeforeValidator(_in_seconds),
    WithJsonSchema({"anyOf": [{"type": "number", "minimum": 0}, {"type": "string", "pattern": _DURATION}]}),
]
Limit = Annotated[Seconds, AfterValidator(_above_zero)]

NamedType = Annotated[str, Field(pattern=f"^{EVENT_NAME}(@[1-9][0-9]{{0,8}})?$")]
"""This is an event type's name, which may be followed by an event version, as in `claim.extracted@1`."""


def type_in(named: str) -> str:
    return named.partition("@")[0]


def version_in(named: str) -> int | None:
    return int(version) if (version := named.partition("@")[2]) else None


def _as_a_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def one_or_more(name: Any) -> BeforeValidator:
    """Return the validator of a list of names, in whose place a file may have a single one."""
    return BeforeValidator(_as_a_list, json_schema_input_type=name | list[name])


class Part(BaseModel, extra="forbid", frozen=True, validate_by_name=True, use_attribute_docstrings=True): ...


class RetryRung(Part, frozen=True):
    attempts: int = Field(default=3, ge=1)
    delay: Seconds = 1
    backoff: float = Field(default=2, ge=1, le=100)
    max_delay: Seconds | None = None


class RungSpec(Part, frozen=True):
    """One rung of a ladder: exactly one of retry, fallback, escalate and undo."""

    retry: RetryRung | None = None
    fallback: str | None = Field(default=None, pattern=f"^{AGENT_NAME}$")
    escalate: str | None = None
    undo: Literal[True] | None = None
    """Cancel the run, so that what has succeeded in it is undone."""
    within: Limit | None = None
    remind: Limit | None = None
    """With escalate, how often the case is announced again while it waits."""
    when: str | None = None

    @model_validator(mode="after")
    def _is_a_rung(self) -> RungSpec:
        if [self.retry, self.fallback, self.escalate, self.undo].count(None) != 3:
            raise ValueError("a rung has exactly one of retry, fallback, escalate and undo")
        if self.remind and self.escalate is None:
            raise ValueError("remind goes with escalate")
        try:
            self.rung()
        except DeclarationError as mistake:
            raise ValueError(mistake.problem) from None
        return self

    def rung(self) -> Rung:
        if self.retry:
            return Retry(**dict(self.retry), when=self.when)
        if self.fallback:
            return Fallback(self.fallback, within=self.within or 300, when=self.when)
        if self.undo:
            return Undo(when=self.when)
        return Escalate(self.escalate or "", within=self.within, remind=self.remind, when=self.when)


Ladders = dict[str, list[RungSpec]]


class TypeChecker(Protocol):
    """What a node asks of the flow's type check, which is in `flows.check.types`."""

    @property
    def hosts(self) -> list[str]: ...

    def problem(self, message: str, place: Place = ()) -> None: ...

    def declared(self, schema: Schema, place: Place) -> Schema: ...

    def of(self, value: Any) -> Schema: ...

    def test(self, expression: str, place: Place) -> None: ...

    def calls(self, agent: str, value: Any, sends: str | None, returns: Sequence[str]) -> Schema: ...

    def awaits(self, event_type: str) -> Schema: ...

    def for_each(self, over: Any, body: Node) -> Schema: ...

    def returns(self, value: Any) -> Schema: ...


class NodeContext(NamedTuple):
    """What a node that is a step of its own runs with."""

    context: Context
    lookup: Lookup
    returns: Any
    """The model of its output."""
    hosts: list[str]
    schema_of: Callable[[str], Schema]
    """This gives the schema of an expression, which is empty if the flow's contract does not say."""

    def output(self, **fields: Any) -> Any:
        """Return the node's output with these fields. Raises InvalidEvent."""
        return decode(self.returns, jsontext.dumps(fields))


class Node(Part, frozen=True):
    id: str = Field(default="body", pattern=IDENTIFIER)
    timeout: Limit | None = None
    errors: Ladders = {}
    """For each error code, the rungs to climb before the node fails."""
    set: dict[str, Any] = {}
    """Shared fields to write once the node has succeeded."""

    is_step: ClassVar[bool] = True
    """The node has effects or waits, so it runs as a step. The value of any other is stored with the flow's move."""
    waits_long: ClassVar[bool] = False
    may_use_secrets: ClassVar[bool] = False

    def templates(self) -> dict[str, Any]:
        """The parameters that may hold references."""
        return {}

    def typed(self, typing: TypeChecker) -> Schema:
        """Check the parameters, and give the schema of the output."""
        raise NotImplementedError

    def evaluate(self, lookup: Lookup) -> Any:
        raise NotImplementedError

    async def perform(self, given: NodeContext) -> Any:
        raise NotImplementedError

    def undone_by(self) -> Node | None:
        return None

    def ladders(self) -> dict[str, tuple[Rung, ...]]:
        return {code: tuple(step.rung() for step in steps) for code, steps in self.errors.items()}
