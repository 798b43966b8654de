"""A contract: all that other teams may know of an agent, as plain data that the registry can keep."""

from __future__ import annotations

import hashlib
import json
from functools import cached_property
from typing import Any, Literal, Self

from pydantic import BaseModel, Field

from handfast.contracts.declaring import AGENT_NAME, EVENT_NAME
from handfast.contracts.events import Event, EventType, type_of

Schema = dict[str, Any]


class Stored(BaseModel, frozen=True):
    """A value that is known by the hash of its content."""

    @cached_property
    def digest(self) -> str:
        # Defaults are left out, so that a field added in a later release changes no existing hash.
        content = json.dumps(self.model_dump(mode="json", exclude_defaults=True), sort_keys=True)
        return hashlib.sha256(content.encode()).hexdigest()[:16]


class EventSpec(Stored, frozen=True):
    """One team's model of one version of an event."""

    name: str = Field(pattern=f"^{EVENT_NAME}$")
    version: int
    accepts: Schema
    """The JSON Schema of what the model reads."""
    emits: Schema
    """The JSON Schema of what the model writes."""

    @classmethod
    def of(cls, model: type[Event]) -> Self:
        name, version = type_of(model)
        accepts, emits = (model.model_json_schema(mode=mode) for mode in ("validation", "serialization"))
        return cls(name=name, version=version, accepts=accepts, emits=emits)

    @property
    def type(self) -> EventType:
        return EventType(self.name, self.version)


class ErrorSpec(BaseModel, frozen=True):
    code: str
    detail: Schema


class JoinInput(BaseModel, frozen=True):
    event: EventSpec
    need: Literal["required", "optional", "list"]
    quorum: int | None = None


class JoinSpec(BaseModel, frozen=True):
    inputs: tuple[JoinInput, ...]
    deadline: float

    @cached_property
    def types(self) -> frozenset[str]:
        return frozenset(wanted.event.name for wanted in self.inputs)


class Contract(Stored, frozen=True):
    name: str = Field(pattern=f"^{AGENT_NAME}$")
    owner: str
    description: str = ""
    input: EventSpec
    """What starts a step: an agent's input, or a join's trigger."""
    subscribes: bool = True
    outputs: tuple[EventSpec, ...] = ()
    may_return_none: bool = False
    emits: tuple[EventSpec, ...] = ()
    errors: tuple[ErrorSpec, ...] = ()
    timeout: float | None = None
    join: JoinSpec | None = None

    @property
    def reads(self) -> tuple[EventSpec, ...]:
        return (self.input, *(wanted.event for wanted in (self.join.inputs if self.join else ())))

    @property
    def writes(self) -> tuple[EventSpec, ...]:
        return self.outputs + self.emits
