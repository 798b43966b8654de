"""A contract: all that other teams may know of an agent, as plain data that the registry can keep."""

from __future__ import annotations

import contextlib
import hashlib
import json
import re
from collections.abc import Iterator, Sequence
from datetime import date
from functools import cached_property
from typing import Any, Literal, Self
from weakref import WeakKeyDictionary

from pydantic import BaseModel, Field

from handfast.contracts.declarations import AGENT_NAME, EVENT_NAME
from handfast.contracts.errors import BUILT_IN, FAULTS, CircuitOpen, Timeout, UnhandledException, WorkerCrashed
from handfast.contracts.events import Event, EventType, type_of
from handfast.contracts.policies import Breaker, Escalate, Fallback, RateLimit, Retry, Rung, Undo, WaitingRung
from handfast.contracts.schedule import TICK_SKIPPED, Schedule
from handfast.contracts.schema.json_schema import Schema
from handfast.contracts.schema.reading import without_code
from handfast.contracts.schema.stored import schemas_of
from handfast.contracts.versions.changes import Change

_SERVER_TROUBLE = ("LLM_UNAVAILABLE", "LLM_TIMEOUT", "HTTP_UNAVAILABLE", "HTTP_TIMEOUT", "TOOL_UNAVAILABLE")

_BEYOND_A_RETRY = ("INVALID_INPUT", "NO_CONVERTER", "EFFECT_MISMATCH", "CANNOT_UNDO")

DEFAULT_CRASH_TRIES = 4
# A crash or a timeout is often transient, and so is an exception from a client library. The rest would only repeat.
DEFAULT_LADDERS: dict[str, tuple[WaitingRung, ...]] = {
    Timeout.__error_code__: (Retry(attempts=3),),
    UnhandledException.__error_code__: (Retry(attempts=3),),
    **{code: (Retry(attempts=5, delay=2),) for code in ("LLM_RATE_LIMIT", "HTTP_RATE_LIMIT")},
    **{code: (Retry(attempts=3),) for code in _SERVER_TROUBLE},
    WorkerCrashed.__error_code__: (Retry(attempts=DEFAULT_CRASH_TRIES, delay=0.5, backoff=1, jitter=1),),
}


class Stored(BaseModel, frozen=True):
    """A value that is known by the hash of its content."""

    @cached_property
    def digest(self) -> str:
        # Defaults are left out, so that a field added in a later release changes no existing hash.
        content = json.dumps(self.model_dump(mode="json", exclude_defaults=True), sort_keys=True)
        return hashlib.sha256(content.encode()).hexdigest()[:16]

    def but(self, **fields: Any) -> Self:
        """Return a copy with other fields, and so another digest."""
        return type(self)(**{name: getattr(self, name) for name in type(self).model_fields} | fields)


class EventSpec(Stored, frozen=True):
    """One team's model of one version of an event."""

    name: str = Field(pattern=f"^{EVENT_NAME}$")
    version: int
    accepts: Schema
    """The JSON Schema of what the model reads."""
    emits: Schema
    """The JSON Schema of what the model writes."""

    changes: dict[int, tuple[Change, ...]] = {}
    deprecated: dict[int, date] = {}
    converts: tuple[EventSpec, ...] = ()
    """For a reader, the models that its Python converters start from."""

    @staticmethod
    def of(model: type[Event]) -> EventSpec:
        if (spec := _SPECS.get(model)) is None:
            (name, version), (emits, accepts) = type_of(model), schemas_of(model)
            spec = _SPECS[model] = EventSpec(
                name=name,
                version=version,
                accepts=accepts,
                emits=emits,
                changes=model.__changes__,
                deprecated=model.__sunsets__,
            )
        return spec

    def as_writer(self) -> EventSpec:
        """Whoever writes JSON for this model to read, and so may leave out what has a default."""

        def loosened(written: Schema, read: Schema) -> Schema:
            return {**written, "required": read.get("required", [])} if "properties" in written else written

        read = self.accepts.get("$defs", {})
        inner = {name: loosened(node, read.get(name, node)) for name, node in self.emits.get("$defs", {}).items()}
        return self.but(emits=loosened(self.emits, self.accepts) | ({"$defs": inner} if inner else {}), converts=())

    def as_plain_reader(self) -> EventSpec:
        """Whoever takes this model's JSON as it is written, and so may rely on all of it."""
        return self.but(accepts=without_code(self.emits), changes={}, deprecated={}, converts=())

    @cached_property
    def has_unknown_parts(self) -> bool:
        """Whether a field or an item may be anything, or an object may have any fields."""
        return bool(re.search(r'(?<!"properties": )\{\}|\{"type": "object"\}', json.dumps(self.accepts)))

    @cached_property
    def has_sets(self) -> bool:
        return "'x-set'" in str(self.emits)

    @property
    def type(self) -> EventType:
        return EventType(self.name, self.version)


_SPECS: WeakKeyDictionary[type[Event], EventSpec] = WeakKeyDictionary()


class ErrorSpec(BaseModel, frozen=True):
    code: str
    detail: Schema = {}
    ladder: tuple[WaitingRung, ...] = ()
    undos: dict[int, Undo] = {}
    """The ladder's `Undo` rungs by position. They stand apart, since release 0.2.0 refuses a rung that is new to it."""

    @classmethod
    def of(cls, code: str, rungs: Sequence[Rung], detail: Schema | None = None) -> ErrorSpec:
        ladder = tuple(rung for rung in rungs if not isinstance(rung, Undo))
        undos = {position: rung for position, rung in enumerate(rungs) if isinstance(rung, Undo)}
        return cls(code=code, detail=detail or {}, ladder=ladder, undos=undos)

    @property
    def rungs(self) -> list[Rung]:
        """The whole ladder."""
        rungs: list[Rung] = list(self.ladder)
        for position in sorted(self.undos):
            rungs.insert(position, self.undos[position])
        return rungs


class JoinInput(BaseModel, frozen=True):
    event: EventSpec
    need: Literal["required", "optional", "list"]
    quorum: int | None = None
    external: bool = False
    """A publisher may add it to the run, so the join waits for it until its deadline."""


class JoinSpec(BaseModel, frozen=True):
    inputs: tuple[JoinInput, ...]
    deadline: float
    external_sources: tuple[str, ...] = ()
    """The types that a publisher may add to the run, and from which agents derive inputs."""

    @cached_property
    def external(self) -> frozenset[str]:
        """All the types that the join expects from a publisher."""
        return frozenset((*self.external_sources, *(one.event.name for one in self.inputs if one.external)))

    @cached_property
    def needs(self) -> str:
        return ",".join(sorted(f"{one.event.name}={one.quorum or one.need}" for one in self.inputs))

    @cached_property
    def types(self) -> frozenset[str]:
        return frozenset(wanted.event.name for wanted in self.inputs)


class CallSpec(BaseModel, frozen=True):
    """What a caller gives an agent, and the models that it reads the answers with."""

    agent: str
    sends: EventSpec
    reads: tuple[EventSpec, ...]
    may_return_none: bool = False


class FlowSpec(BaseModel, frozen=True):
    document: dict[str, Any]
    calls: dict[str, CallSpec] = {}
    outputs: dict[str, Schema] = {}
    """For each of the other nodes, the schema of its output."""

    def fallbacks_of(self, node: str) -> list[str]:
        """Return the agents that a node's own ladders fall back to."""
        rungs = (rung for ladder in self._ladders_of(node).values() for rung in ladder)
        return sorted({rung["fallback"] for rung in rungs if rung.get("fallback")})

    def codes_of(self, node: str) -> set[str]:
        """Return the error codes that the flow tells apart when a node fails."""
        edges = (edge for edge in self.document.get("edges", ()) if edge["from"] == node and "error" in edge)
        return {*self._ladders_of(node), *(edge["error"] for edge in edges), *self.document.get("errors", ())}

    def _ladders_of(self, node: str) -> dict[str, list[dict[str, Any]]]:
        return dict(self.bodies[node].get("errors", {}))

    @cached_property
    def bodies(self) -> dict[str, dict[str, Any]]:
        """Each node as it is written, with a loop's body in the loop's place, and each undo under a name of its own."""
        bodies = {one.get("id", "body"): one["params"].get("do", one) for one in self.document["nodes"]}
        return bodies | {undo_of(name): body["undo"] for name, body in bodies.items() if "undo" in body}


def undo_of(node: str) -> str:
    """Return the name of the node that undoes a flow's node."""
    return f"{node}.undo"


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
    context: tuple[EventSpec, ...] = ()
    """What it reads through `ctx.get` and `ctx.all`."""
    errors: tuple[ErrorSpec, ...] = ()
    timeout: float | None = None
    breaker: Breaker | None = None
    rate_limit: RateLimit | None = None
    join: JoinSpec | None = None
    flow: FlowSpec | None = None
    exposed: bool = False
    """It is offered as an MCP tool and as an A2A agent."""
    retries_by_default: bool = True
    """False where a failure is one that another step has retried already."""
    calls: tuple[CallSpec, ...] = ()
    """The calls that its handler declares."""
    formerly: tuple[str, ...] = ()
    """The names of the agent that this one takes over."""
    ordered_by: str | None = None
    """The input's field for each value of which the steps run one at a time, in the log's order."""
    fair_by: str | None = None
    """The input's field whose values take turns."""
    has_undo: bool = False
    """The agent has a function, or the flow has a node, that takes a step back when its run is cancelled."""
    is_an_undo: bool = False
    """The contract is that of an undo, which is never registered. A person is asked before any failure ends it."""
    schedule: Schedule | None = None
    """When an agent runs by itself. A flow's schedule is in its document."""

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys((self.name, *self.formerly)))

    def public(self) -> dict[str, Any]:
        """As JSON, less a flow's document, whose URLs and prompts are not what others rely on."""
        return self.model_dump(mode="json", exclude={"flow"})

    def error(self, code: str, *, is_own_crash: bool = False) -> ErrorSpec:
        """Return a code as the contract declares it, or else with its default ladder."""
        declared = next((error for error in self.errors if error.code == code), None)
        by_default = self.retries_by_default or is_own_crash
        error = declared or ErrorSpec(code=code, ladder=DEFAULT_LADDERS.get(code, ()) if by_default else ())
        if not self.is_an_undo:
            return error
        may_pass = self.retries_by_default and not declared and code not in _BEYOND_A_RETRY
        ladder = error.ladder or ((Retry(),) if may_pass else ())
        return error.model_copy(update={"ladder": (*ladder, Escalate(self.owner[:200]))})

    def of_its_undo(self) -> Contract:
        """Return the contract of the step that undoes one of this agent's steps. It keeps the handler's retries."""
        retries = {error.code: [rung for rung in error.ladder if isinstance(rung, Retry)] for error in self.errors}
        errors = (ErrorSpec.of(one.code, retries[one.code] or [Retry()], one.detail) for one in self.errors)
        kept = {name: getattr(self, name) for name in ("input", "emits", "context", "calls", "timeout", "rate_limit")}
        return Contract(
            name=self.name, owner=self.owner, may_return_none=True, errors=tuple(errors), is_an_undo=True, **kept
        )

    @property
    def has_a_line(self) -> bool:
        """Whether the agent's steps wait in a line until it is their turn."""
        return bool(self.ordered_by or self.fair_by)

    @property
    def may_cancel(self) -> bool:
        """Whether one of its ladders, or of its nodes' ladders, has the rung `Undo`."""
        bodies = self.flow.bodies.values() if self.flow else ()
        rungs = (rung for body in bodies for ladder in body.get("errors", {}).values() for rung in ladder)
        return any(error.undos for error in self.errors) or any(rung.get("undo") for rung in rungs)

    def trips_breaker(self, code: str) -> bool:
        if self.breaker and self.breaker.on is not None:
            return code in self.breaker.on
        if code in BUILT_IN:  # A crash may be an outage of the bus, which looks the same from the log.
            return code in FAULTS or code in _SERVER_TROUBLE
        return any(isinstance(rung, Retry) for rung in self.error(code).ladder)

    def while_open(self, opened_by: str) -> ErrorSpec:
        """The ladder for work that meets an open breaker: its own, or the fallbacks of the code that opened it."""
        code = CircuitOpen.__error_code__
        fallbacks = (rung for rung in self.error(opened_by).ladder if isinstance(rung, Fallback) and not rung.when)
        declared = any(error.code == code for error in self.errors)
        return self.error(code) if declared else ErrorSpec(code=code, ladder=tuple(fallbacks))

    def is_lax_about(self, event_type: str) -> bool:
        """Return whether this is a flow that takes the type's schema from a model, and so reads "3" for an integer."""
        return self.flow is not None and event_type not in self.flow.document.get("schemas", ())

    @property
    def is_scheduled(self) -> bool:
        return self.schedule is not None or (self.flow is not None and "schedule" in self.flow.document)

    @cached_property
    def any_schedule(self) -> Schedule | None:
        """The agent's schedule, or the flow's. A flow's ticks may overlap unless its document says otherwise."""
        if self.flow and "schedule" in self.flow.document:
            # Every process reads every flow's record, and must get past one that a later release has written.
            with contextlib.suppress(TypeError, ValueError):
                return Schedule.model_validate({"overlap": "allow", **self.flow.document["schedule"]})
        return self.schedule

    @property
    def first_events(self) -> tuple[str, ...]:
        """The event types with which its schedule starts runs. A flow whose ticks may overlap skips none."""
        if (schedule := self.any_schedule) is None:
            return ()
        return (self.input.name,) if self.flow and schedule.overlap == "allow" else (self.input.name, TICK_SKIPPED)

    @property
    def publishes_outputs(self) -> bool:
        """Whether subscribers receive what it returns. Otherwise only its callers do."""
        return self.subscribes or self.is_scheduled

    @property
    def fallbacks(self) -> list[str]:
        return sorted({rung.agent for error in self.errors for rung in error.ladder if isinstance(rung, Fallback)})

    def calls_by_node(self) -> Iterator[tuple[str, CallSpec]]:
        """Yield each call that the contract declares, with the flow's node that makes it. A handler's has no node."""
        yield from (("", call) for call in self.calls)
        yield from self.flow.calls.items() if self.flow else ()

    @property
    def called(self) -> list[str]:
        return sorted({call.agent for _, call in self.calls_by_node()})

    @property
    def reads(self) -> tuple[EventSpec, ...]:
        return (self.input, *(wanted.event for wanted in (self.join.inputs if self.join else ())), *self.context)

    def reading(self, specs: Sequence[EventSpec]) -> Contract:
        """A copy with these in place of `reads`."""
        gathered = self.join.inputs if self.join else ()
        inputs = tuple(one.model_copy(update={"event": spec}) for one, spec in zip(gathered, specs[1:], strict=False))
        join = self.join and JoinSpec(
            inputs=inputs, deadline=self.join.deadline, external_sources=self.join.external_sources
        )
        return self.but(input=specs[0], join=join, context=tuple(specs[1 + len(gathered) :]))

    @property
    def writes(self) -> tuple[EventSpec, ...]:
        return self.outputs + self.emits
