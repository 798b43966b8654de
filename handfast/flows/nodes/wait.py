"""A wait for a length of time, until a moment, or for an event in the run, whose data is then the output."""

from __future__ import annotations

from datetime import datetime
from typing import Any, Literal

from pydantic import model_validator

from handfast.contracts.errors import FlowError
from handfast.contracts.schema.json_schema import Schema
from handfast.flows.nodes.base import NamedType, Node, Part, Seconds, TypeChecker, type_in
from handfast.flows.templates import Lookup, fill


class WaitParams(Part, frozen=True):
    duration: Seconds | None = None
    until: str | None = None
    """A time with a zone, in ISO 8601."""
    event: NamedType | None = None

    @property
    def event_type(self) -> str:
        return type_in(self.event or "")

    @model_validator(mode="after")
    def _one(self) -> WaitParams:
        if [self.duration, self.until, self.event].count(None) != 2:
            raise ValueError("a wait has exactly one of duration, until and event")
        return self


class WaitNode(Node, frozen=True):
    type: Literal["wait"]
    params: WaitParams
    waits_long = True

    def templates(self) -> dict[str, Any]:
        return {"until": self.params.until}

    def typed(self, typing: TypeChecker) -> Schema:
        if "{{" not in (self.params.until or ""):
            try:
                self.due(str, 0)
            except FlowError as error:
                typing.problem(str(error), ("params", "until"))
        return typing.awaits(self.params.event) if self.params.event else {"type": "object", "properties": {}}

    def due(self, lookup: Lookup, began: float) -> float:
        if self.params.until is None:
            return began + (self.params.duration or 0)
        try:
            moment = datetime.fromisoformat(fill(self.params.until, lookup))
        except ValueError:
            moment = None
        if moment is None or moment.tzinfo is None:
            raise FlowError("until must be a time with a zone, like 2030-01-31T09:00:00+01:00")
        return moment.timestamp()
