"""This module defines `context`, with which a test calls a handler as a plain function.

The context is the real `Context` on a host that lives in memory. Around each call of an agent, it does what the engine
does around an attempt, with the engine's own checks.
"""

from __future__ import annotations

import asyncio
import contextlib
import inspect
import threading
from collections.abc import Awaitable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from types import MappingProxyType
from typing import Any, TypeVar, cast

import httpx

from handfast.agents.agent import Agent
from handfast.agents.context import Context, own_type
from handfast.contracts import jsontext
from handfast.contracts.errors import AgentError, Failure
from handfast.contracts.events import Event, decode, encode
from handfast.contracts.exceptions import UsageError
from handfast.core.catalog import Registered
from handfast.engine.invoke import bound_handler, checked_output, why_undeclared
from handfast.engine.line_keys import refuse_without_a_key
from handfast.engine.publisher import metadata_json
from handfast.llm.effects import Effects
from handfast.resources.shared import Replacements
from handfast.testing.callees import CallAnswers
from handfast.testing.host import McpAnswers, MemoryHost, Surroundings
from handfast.testing.http import HttpAnswers
from handfast.testing.script import Script
from handfast.threads import in_thread

T = TypeVar("T")


@dataclass(eq=False, kw_only=True)
class FakeContext(Context):
    """This is the context that `context()` returns. After a call of an agent, it shows what the handler has done."""

    emitted: list[Event] = field(default_factory=list)
    """These are the events that the last attempt emitted. As on a mesh, an attempt that fails emits none."""

    _has_failed: bool = field(default=False, repr=False)
    _is_of_an_undo: bool | None = field(default=None, repr=False)

    @property
    def calls(self) -> dict[str, list[Any]]:
        """Return the events that each agent in `calls=` has been given, oldest first, by the agent's name."""
        return {name: callee.stand_in.calls for name, callee in self._memory.surroundings.callees.by_name.items()}

    @property
    def requests(self) -> list[httpx.Request]:
        """Return the requests of `ctx.http` that `http=` has answered, oldest first."""
        return self._memory.surroundings.transport.requests

    @property
    def _memory(self) -> MemoryHost:
        return cast(MemoryHost, self._host)

    def emit(self, event: Event) -> None:
        """Check an event against the agent's `emits=`, and add it to `emitted`."""
        if self._memory.agent is None:  # A function that is not an agent declares nothing.
            self._may_emit = own_type(event)
        super().emit(event)
        self.emitted.append(decode(type(event), self._emitted[-1][1]))

    async def _callee_of(self, name: str, agent: object, event: Event) -> Registered:
        callee = self._memory.surroundings.callees[name]
        callee.agent = callee.agent or (agent if isinstance(agent, Agent) else None)
        callee.sent.append(type(event))
        return await self._callable(name)

    def _called_directly(self, call: partial[T], agent: Agent[..., Any]) -> T:
        """Each call of an agent is an attempt of its own, unless another agent's handler makes it."""
        if self._memory.agent:
            return call()
        return cast(T, self._attempt_when_awaited(call, agent)) if agent.is_async else self._attempt(call, agent)

    async def _attempt_when_awaited(self, call: partial[Any], agent: Agent[..., Any]) -> Any:
        return await (call() if self._memory.agent else self._attempt(call, agent))

    def _attempt(self, call: partial[T], agent: Agent[..., Any]) -> T:
        if self._is_of_an_undo not in (None, is_an_undo := agent.served_contract.is_an_undo):
            raise UsageError(
                f"{agent.name} and its undo are two steps, each with its own idempotency key and effects. "
                "Give each a context() of its own."
            )
        self._is_of_an_undo = is_an_undo
        with contextlib.ExitStack() as attempt:
            attempt.enter_context(self._failing_as_a_step(agent))
            attempt.enter_context(self._memory.surroundings.refusals.guarding())
            returned = attempt.enter_context(self._set_up_for(agent, call))()
            if inspect.isawaitable(returned):
                return cast(T, self._rest_of(attempt.pop_all(), returned, agent))
            return self._checked(returned, agent)

    async def _rest_of(self, attempt: contextlib.ExitStack, handler: Awaitable[T], agent: Agent[..., Any]) -> T:
        with attempt:
            self._loop = asyncio.get_running_loop()
            return self._checked(await handler, agent)

    def _checked(self, returned: T, agent: Agent[..., Any]) -> T:
        if self._mismatch:  # The handler has caught it, and gone on without the effect.
            raise self._mismatch
        checked_output(agent.signature, returned)
        return returned

    @contextlib.contextmanager
    def _set_up_for(self, agent: Agent[..., Any], call: partial[T]) -> Iterator[partial[T]]:
        """Make this context that of a new attempt, and yield the handler with all its arguments."""
        host, arguments = self._memory, _named_arguments(agent, call)
        resources, passed_before = agent.signature.resources, host.surroundings.passed
        host.surroundings.passed = passed_before | {
            spec.resource: arguments[name] for name, spec in resources.items() if name in arguments
        }
        try:
            if missing := {name: spec for name, spec in resources.items() if name not in arguments}:
                arguments |= {name: host.surroundings.resource(spec) for name, spec in missing.items()}
                bound = inspect.BoundArguments(inspect.signature(agent.handler), cast(Any, arguments))
                call = partial(agent.handler, *bound.args, **bound.kwargs)
            host.agent, host.inputs, host.team = agent, _events_among(agent, arguments), agent.owner
            self._forget_the_last_attempt()
            if host.inputs:
                refuse_without_a_key(host.inputs[0], agent.served_contract)
            self._may_emit, self._in_a_thread = agent.emits, not agent.is_async
            self._loop = None if agent.is_async else _loop_for_plain_handlers()
            yield call
        finally:
            host.agent, host.inputs, host.surroundings.passed = None, (), passed_before
            self._loop, self._in_a_thread = None, False

    def _forget_the_last_attempt(self) -> None:
        self.attempt += self._has_failed
        self._memory.attempt_id += "+"
        vars(self._effects).update(vars(Effects(self._host, self._in_flight)))  # `http` holds on to this very object.
        self.emitted, self._emitted = [], []
        if "llm" in vars(self):
            self.llm.tool_calls = []

    @contextlib.contextmanager
    def _failing_as_a_step(self, agent: Agent[..., Any]) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.emitted, self._has_failed = [], True
            if isinstance(error, AgentError) and (undeclared := why_undeclared(agent, error, Failure.of(error))):
                raise undeclared from error
            raise
        self._has_failed = False


@cache
def _loop_for_plain_handlers() -> asyncio.AbstractEventLoop:
    """As in a service, `ctx.wait` hands its work to one loop in another thread, on which connections can stay open."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="handfast.testing", daemon=True).start()
    return loop


def _named_arguments(agent: Agent[..., Any], call: partial[Any]) -> dict[str, Any]:
    """Name the arguments of a call. If there are too few to include the resources, the call has left those out."""
    names = [name for name in agent.signature.positional if name not in call.keywords]
    without_resources = [name for name in names if name not in agent.signature.resources]
    chosen = without_resources if len(call.args) <= len(without_resources) else names
    return dict(zip(chosen, call.args, strict=False)) | call.keywords


def _events_among(agent: Agent[..., Any], arguments: Mapping[str, Any]) -> list[Event]:
    given = (arguments.get(one.name) for one in agent.signature.inputs)
    items = (item for value in given for item in (value if isinstance(value, list) else [value]))
    return [item for item in items if isinstance(item, Event)]


def _step_of(
    events: Sequence[Event], surroundings: Surroundings, run_id: str, attempt: int, metadata: Mapping[str, Any]
) -> FakeContext:
    called: dict[str, FakeContext] = {}

    async def run_agent(agent: Agent[..., Any], event: Event, identity: str) -> Any:
        if identity not in called:
            called[identity] = _step_of([*events, *host.inputs], surroundings, run_id, 1, metadata)
        own = called[identity]
        arguments = {agent.signature.inputs[0].name: event} | await surroundings.values_of(agent.signature.resources)
        call = partial(own._called_directly, bound_handler(agent, arguments, own), agent)
        return await (call() if agent.is_async else in_thread(call, agent.name))

    host = MemoryHost(events, surroundings, run_agent)
    return FakeContext(
        run_id=run_id, attempt=attempt, idempotency_key=host.identity, metadata=metadata, _host=host, _may_emit=()
    )


def context(
    *events: Event,
    run_id: str = "test-run",
    attempt: int = 1,
    metadata: Mapping[str, Any] | None = None,
    script: Script | None = None,
    http: HttpAnswers | None = None,
    calls: CallAnswers | None = None,
    mcp: McpAnswers | None = None,
    resources: Replacements | None = None,
) -> FakeContext:
    """Return a context for calling an agent as a plain function, with no mesh.

    The context reaches nothing that the test has not supplied. If the handler tries to, the test fails with
    `NotSupplied`, even if the handler catches that error. The context remembers the step's effects, so a second call
    with the same context acts as a retry.

    Args:
        events: The events that the run holds already, oldest first. `ctx.get` and `ctx.all` read them.
        run_id: The id of the run.
        attempt: The number of the first attempt. It grows by one after each call that fails.
        metadata: The metadata that the run was published with.
        script: The replies of the language model.
        http: What answers `ctx.http`. This is a dict from "METHOD URL" to an answer, a function of the
            `httpx.Request`, or an httpx transport. An answer is an `httpx.Response`, a status, a dict or list to send
            as JSON, text, bytes, an exception to raise, or a function that returns one of those.
        calls: For each agent that the handler calls, or that agent's name, an event, None, an error, a function of the
            input, a `StandIn`, or the real agent.
        mcp: A typed function for each MCP tool, by the tool's name. With True, the real MCP servers are used.
        resources: What the handler and its tools get for each resource, as in `{open_pool: fake}`.
    """
    for event in events:
        if not isinstance(event, Event):
            raise UsageError(f"context() takes the run's events, and {event!r:.100} is not one. Name its option.")
        encode(event)
    surroundings = Surroundings(script or Script(), http, calls, mcp, resources)
    as_stored = MappingProxyType(jsontext.loads(metadata_json(metadata or {}).encode()))
    made = _step_of(events, surroundings, run_id, attempt, as_stored)
    made._effects.allows_a_key_again = True  # Outside an agent's function, nothing shows where an attempt begins.
    return made
