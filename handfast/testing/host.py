"""This module implements `Host` in memory, so that the real `Context` works with no mesh."""

from __future__ import annotations

import asyncio
import contextlib
import time
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from handfast.agents.agent import Agent
from handfast.contracts.call_models import CallModels
from handfast.contracts.contract import CallSpec, Contract, EventSpec
from handfast.contracts.events import E, Event, EventType, encode, type_of
from handfast.contracts.exceptions import UsageError
from handfast.contracts.policies import Escalate
from handfast.contracts.resources import Resource, ResourceSpec
from handfast.core.catalog import Registered
from handfast.core.effects import Claim, Effect, EffectNote
from handfast.core.entries import Memo
from handfast.core.threads import Author
from handfast.llm.budget import Booking
from handfast.llm.clients import Clients
from handfast.llm.host import Answered
from handfast.llm.thread import HeldThread
from handfast.llm.tokens import PromptSize
from handfast.resources.shared import Replacements, read_replacements
from handfast.settings import Settings
from handfast.testing.callees import CallAnswers, Callees, conversions_between, read_as
from handfast.testing.http import AnsweringTransport, HttpAnswers
from handfast.testing.refusals import Refusals
from handfast.testing.script import Script, ThreadInMemory

McpAnswers = Mapping[str, Callable[..., Any]] | Literal[True]


class Surroundings(Clients):
    """The surroundings are all that a test has supplied in place of the world. They refuse anything else."""

    def __init__(
        self,
        script: Script,
        http: HttpAnswers | None,
        calls: CallAnswers | None,
        mcp: McpAnswers | None,
        resources: Replacements | None,
    ) -> None:
        self.refusals, self.threads = Refusals(), script._threads
        self.transport, self.callees = AnsweringTransport(http, self.refusals), Callees(calls, self.refusals)
        super().__init__(Settings(), script, self, self.transport)
        if not (mcp is None or mcp is True or (isinstance(mcp, Mapping) and all(map(callable, mcp.values())))):
            raise UsageError('mcp= takes a function for each tool, like mcp={"search": search}, or True.')
        self._mcp, self._replacements = mcp or {}, read_replacements(resources)
        for spec in (one for one in self._replacements.values() if isinstance(one, ResourceSpec)):
            raise UsageError(
                f"a test context has no end at which to close {spec.name}. "
                "Open it in the test or in a fixture, and pass what it yields in resources=."
            )
        self.passed: dict[Resource, object] = {}
        """The test has passed these resources to the agent as arguments, and the agent's tools share them."""

    def resource(self, spec: ResourceSpec) -> object:
        for given in (self._replacements, self.passed):
            if spec.resource in given:
                return given[spec.resource]
        return self.refusals.refuse(
            f"the handler or one of its tools takes the resource {spec.name}, which a test context does not open. "
            f"Pass resources={{{spec.name}: replacement}} to context()."
        )

    async def values_of(self, parameters: Mapping[str, ResourceSpec]) -> dict[str, Any]:
        return {name: self.resource(spec) for name, spec in parameters.items()}

    def in_place_of_mcp(self, tools: Sequence[str]) -> Mapping[str, Callable[..., Any]] | None:
        if self._mcp is True:
            return None
        for name in (name for name in tools if name not in self._mcp):
            self.refusals.refuse(
                f"the handler offers the MCP tool {name!r}, which the test does not answer. "
                f"Pass mcp={{{name!r}: function}} to context(), or mcp=True to use the real server."
            )
        return {name: self._mcp[name] for name in tools}


@dataclass
class MemoryHost:
    """This host keeps one step's records in memory, from one attempt to the next."""

    events: Sequence[Event]
    surroundings: Surroundings
    run_agent: Callable[[Agent[..., Any], Event, str], Awaitable[Any]]
    """This runs a real agent that the test has given in `calls=`, as the step with this identity."""
    agent: Agent[..., Any] | None = None
    """This is the agent whose attempt is under way."""
    inputs: Sequence[Event] = ()
    """These are the events that the attempt was given, with its trigger first."""
    attempt_id: str = "test"
    identity: str = field(default_factory=lambda: uuid.uuid4().hex)
    fresh: bool = False
    is_over: bool = False
    team: str = "test"
    has_a_budget: bool = False

    def __post_init__(self) -> None:
        self.clients: Clients = self.surroundings
        self._notes: list[tuple[EffectNote, int]] = []
        self._locks: dict[str, asyncio.Lock] = {}
        self._kept: dict[str, bytes] = {}
        self._calls: dict[str, tuple[Effect, Answered]] = {}
        self._answers: dict[str, Answered | None] = {}
        self._writers: dict[EventType, type[Event]] = {}

    async def every(self, model: type[E]) -> list[E]:
        is_published = self.agent is not None and self.agent.served_contract.subscribes
        inputs = [event for event in self.inputs if is_published and event not in self.events]
        return [_read(event, model) for event in (*self.events, *inputs) if _is_a(event, model)]

    async def nearest(self, model: type[E]) -> E | None:
        events = (*self.inputs[:1], *reversed(self.inputs[1:]), *reversed(self.events))
        return next((_read(event, model) for event in events if _is_a(event, model)), None)

    async def convert(self, answered: Answered, model: type[E]) -> E:
        return read_as(model, answered, self._writers[answered.type])

    async def as_json(self, answered: Answered, call: CallSpec) -> bytes:
        wanted = next((spec for spec in call.reads if spec.name == answered.type.name), None)
        if wanted is None or wanted.type == answered.type:
            return answered.data
        conversions = conversions_between(EventSpec.of(self._writers[answered.type]), wanted)
        return conversions.as_json(answered.data, answered.type.version, wanted)

    def lock(self, key: str) -> asyncio.Lock:
        return self._locks.setdefault(key, asyncio.Lock())

    async def has(self, key: str) -> bool:
        return key in self._kept

    async def recall(self, key: str) -> bytes | None:
        return self._kept.get(key)

    async def keep(self, key: str, value: bytes, memo: Memo | None = None) -> bytes:
        return self._kept.setdefault(key, value)

    async def callee(self, name: str) -> Registered:
        return self.surroundings.callees[name].registered(self._declared(name))

    def declared_call(self, callee: Registered) -> CallModels | None:
        return self._declared(callee.log_name)

    def _declared(self, name: str) -> CallModels | None:
        return next((call for call in self.agent.call_models if call.agent == name), None) if self.agent else None

    async def prepare_call(self, callee: Registered, models: CallModels, *, is_untyped: bool) -> None:
        pass

    async def prepare_tool(self, callee: Registered, given: Contract | None) -> CallSpec:
        name, declared = callee.log_name, self.declared_call(callee)
        contract = callee.contract = given or callee.contract
        call = declared.spec() if declared else CallSpec(agent=name, sends=contract.input, reads=contract.outputs)
        if not self.surroundings.callees[name].learn(call.sends):
            self.surroundings.refusals.refuse(
                f"the agent {name} is a tool, and the test does not show which event it takes. "
                "Answer it in calls= with a function whose parameter is annotated."
            )
        return call

    async def call(self, claim: Claim, agent: str, sent: Answered, within: float | None) -> Answered | None:
        """As on a mesh, a call that has been answered is not made again, and one that has failed is."""
        identity = claim.effect.id
        self._calls.setdefault(identity, (claim.effect, sent))
        if identity not in self._answers:
            answer = await self.surroundings.callees.answer(
                agent, sent, within, lambda real, event: self.run_agent(real, event, identity)
            )
            if answer:
                self._writers[answer[0].type] = answer[1]
            self._answers[identity] = answer and answer[0]
        return self._answers[identity]

    async def earlier_calls(self, agent: str) -> list[Effect]:
        return [effect for effect, _ in self._calls.values() if effect.target == agent]

    async def input_of(self, call: Effect) -> bytes:
        return self._calls[call.id][1].data

    async def effect_notes(self) -> list[tuple[EffectNote, int]]:
        return self._notes

    async def add_effect_note(self, note: EffectNote) -> None:
        self._notes.append((note, len(self._notes)))

    async def ruling(self) -> tuple[None, int]:
        return None, 0

    def held_up(self, claim: Claim) -> contextlib.AbstractAsyncContextManager[None]:
        return contextlib.nullcontext()

    async def approve(self, key: str, rung: Escalate, tool: str, arguments: dict[str, Any]) -> str | None:
        self.surroundings.refusals.refuse(
            f"the tool {tool} waits for a person's approval, which needs a mesh. Use the fixture handfast_mesh."
        )

    @contextlib.asynccontextmanager
    async def booking(
        self, key: str, prompt: Callable[[], PromptSize], answer: int | None, seconds: float
    ) -> AsyncIterator[Booking]:
        yield Booking(answer)

    async def may_ask_again(self, key: str, change: str) -> bool:
        return False

    @contextlib.asynccontextmanager
    async def thread(
        self, name: str, conversation: Effect, within: float, is_stopped: Callable[[], bool]
    ) -> AsyncIterator[HeldThread]:
        thread = self.surroundings.threads.setdefault(name, ThreadInMemory())
        async with thread.lock:
            thread.author = Author(step=f"{self.identity}{conversation.scope}", attempt=self.attempt_id)
            yield thread

    async def is_stopped(self) -> bool:
        return False

    async def stream(self, text: str) -> None:
        pass

    def time_at_work(self) -> float:
        return time.monotonic()


def _is_a(event: Event, model: type[Event]) -> bool:
    return type_of(type(event)).name == type_of(model).name


def _read(event: Event, model: type[E]) -> E:
    return read_as(model, Answered(type_of(type(event)), encode(event)), type(event))
