"""This module defines the uses that no contract declares, and decides which of them the gate still protects.

A handler's `ctx.call` or `ctx.get`, and a client's `publish` or `run.result`, is registered when it first happens.
Nobody says when such a use has ended, so that is worked out from when it was last seen.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import Literal

from pydantic import BaseModel, Field

from handfast.contracts.contract import Contract, EventSpec, Stored
from handfast.contracts.declarations import AGENT_NAME
from handfast.contracts.events import Event

DAY = 86_400.0
ONE_OFF = 2 * DAY
"""A client's use counts for this long if it was made on one occasion only."""
RECURRING = 40 * DAY
"""A client's use that has come back counts for this long after it was last seen, which covers a monthly job."""
_ONE_OCCASION = DAY / 2


class Use(Stored, frozen=True):
    """One agent or client relies on these models."""

    kind: Literal["reads", "calls", "publishes"]
    user: str = Field(pattern=f"^{AGENT_NAME}$")
    """An agent's log name, or a client's name."""
    program: str = ""
    """A client has the name of its script here, and an agent has none."""
    callee: str = ""
    """For a call, the log name of the agent that is called."""
    sends: EventSpec | None = None
    reads: tuple[EventSpec, ...] = ()
    may_return_none: bool = False
    is_untyped: bool = False
    """The caller takes the answer's JSON as it was written, so no declared change is applied for it."""
    is_a_tool: bool = False
    """A language model makes the call, with the called agent's own schemas."""

    @property
    def id(self) -> str:
        """This is what `handfast retire` takes."""
        return f"{self.user}@{self.digest[:8]}"

    @property
    def models(self) -> tuple[EventSpec, ...]:
        return (self.sends, *self.reads) if self.sends else self.reads

    @property
    def own_models(self) -> tuple[EventSpec, ...]:
        """These are in the user's code. Any others were taken from the contract of the agent that is called."""
        return () if self.is_a_tool else self.models[:1] if self.is_untyped else self.models

    def is_among(self, loaded: Mapping[str, Collection[str]]) -> bool:
        """Return whether a process with these models could make this use. It may have any of an unlisted type."""
        own = (spec.but(converts=()) for spec in self.own_models)
        return all(spec.name not in loaded or spec.digest in loaded[spec.name] for spec in own)

    @property
    def target(self) -> tuple[object, ...]:
        """Two uses with the same target do the same thing with different models."""
        return (
            self.kind,
            self.user,
            self.program,
            self.callee,
            bool(self.sends),
            bool(self.reads),
            self.is_a_tool,
            self._event_type,
        )

    @property
    def _event_type(self) -> str:
        return "" if self.callee and not self.program else self.models[0].name

    def is_declared_in(self, contract: Contract, callees: Collection[str]) -> bool:
        """Return whether a contract declares this target. `callees` are the log names of the agents that it calls."""
        return self.callee in callees if self.callee else any(one.name == self._event_type for one in contract.context)


class Sighting(BaseModel, frozen=True):
    """A sighting says when a use was first and last made, and where."""

    use: Use
    first: float
    last: float
    process: str = ""
    contract: str = ""
    """For an agent, the digest of the contract that it ran when it last made the use."""
    loaded: dict[str, list[str]] = {}
    """That process had these models of the use's event types."""

    @property
    def lapses_at(self) -> float:
        """An agent may take a rare branch once a year, so its uses do not lapse."""
        if not self.use.program:
            return math.inf
        return self.last + (RECURRING if self.last - self.first >= _ONE_OCCASION else ONE_OFF)


def replaced(sightings: Iterable[Sighting], unnamed: str) -> list[Sighting]:
    """Return the uses whose user has since done the same thing in a process that does not have their models.

    Any number of programs may have the name `unnamed`, so none of those replaces another.
    """
    by_target = defaultdict[tuple[object, ...], list[Sighting]](list)
    for one in sightings:
        if not (one.use.program and one.use.user == unnamed):
            by_target[one.use.target].append(one)
    return [
        one
        for rivals in by_target.values()
        for one in rivals
        if any(other.last > one.last and not one.use.is_among(other.loaded) for other in rivals)
    ]


def loaded_models(event_types: Collection[str]) -> dict[str, list[str]]:
    """Return the digests of this process's models of these event types."""
    found, todo = {name: list[str]() for name in event_types}, [Event]
    for model in todo:
        todo += model.__subclasses__()
        if model.__event__ and model.__event__.name in found and model.__pydantic_complete__:
            found[model.__event__.name].append(EventSpec.of(model).digest)
    return found
