"""This module defines the Python side of a call: the event models with which a handler calls an agent."""

from __future__ import annotations

import types
from typing import Any, NamedTuple

from handfast.contracts.contract import CallSpec, EventSpec
from handfast.contracts.converters import spec_for_reading
from handfast.contracts.events import Event
from handfast.contracts.signature import union_members


class CallModels(NamedTuple):
    agent: str
    sends: type[Event]
    answers: tuple[type[Event], ...]
    may_return_none: bool

    @classmethod
    def of(cls, agent: str, sends: type[Event], returns: Any) -> CallModels:
        """`returns` is a model, None, or a union of those."""
        members = union_members(types.NoneType if returns is None else returns)
        return cls(agent, sends, tuple(one for one in members if one is not types.NoneType), types.NoneType in members)

    def spec(self) -> CallSpec:
        reads = tuple(map(spec_for_reading, self.answers))
        return CallSpec(
            agent=self.agent, sends=EventSpec.of(self.sends), reads=reads, may_return_none=self.may_return_none
        )
