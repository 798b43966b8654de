"""This module defines `Context`, through which a handler reads its run, calls agents and stores results."""

from __future__ import annotations

import asyncio
import contextvars
import dataclasses
import inspect
import itertools
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Concatenate, TypedDict, TypeVar, Unpack, cast, overload

from handfast.agents.calls import CallContent
from handfast.agents.results import StoredResult
from handfast.contracts import jsontext
from handfast.contracts.call_models import CallModels
from handfast.contracts.declarations import Duration, seconds
from handfast.contracts.errors import CallFailed, EffectMismatch, InvalidOutput, carry_over
from handfast.contracts.events import E, Event, EventType, encode, type_of
from handfast.contracts.exceptions import InvalidEvent, UsageError
from handfast.core.catalog import Registered
from handfast.core.effects import Claim, Effect, key_of
from handfast.core.facts import call_identity, digest
from handfast.llm.ask import LLM
from handfast.llm.effects import Effects
from handfast.llm.host import Answered, Host
from handfast.llm.in_flight import InFlight
from handfast.threads import UNFINISHED, contained, in_thread, to_the_end

if TYPE_CHECKING:
    from handfast.agents.http import Http

T = TypeVar("T")

MOST_EMITS = 10_000


Takes = (
    Callable[Concatenate[E, ...], T]
    | Callable[Concatenate[Any, E, ...], T]
    | Callable[Concatenate[Any, Any, E, ...], T]
    | Callable[Concatenate[Any, Any, Any, E, ...], T]
    | Callable[Concatenate[Any, Any, Any, Any, E, ...], T]
    | Callable[Concatenate[Any, Any, Any, Any, Any, E, ...], T]
    | Callable[Concatenate[Any, Any, Any, Any, Any, Any, E, ...], T]
    | Callable[Concatenate[Any, Any, Any, Any, Any, Any, Any, E, ...], T]
)
"""This is a function that takes the event `E` and returns `T`. A context and resources may come before the event."""


class CallOptions(TypedDict, total=False):
    """These are the keyword arguments of `ctx.call`."""

    within: Duration | None
    """The call is stopped, and fails, if there is no answer by then."""
    key: str | None
    """A later attempt finds the call by this key, even if the event has changed."""


@dataclass(eq=False, kw_only=True)
class Context:
    """A context gives a handler access to its run, other agents, language models and HTTP.

    A handler receives one by declaring a parameter of this type. The context reaches the mesh through a `Host`, which
    the engine implements for a real step and `handfast.testing` implements for a test.
    """

    run_id: str
    """This is the id of the run that the step belongs to."""
    attempt: int
    """Attempts are numbered from 1."""
    idempotency_key: str
    """This key is the same each time the step runs, and unique to the step. Give it to services that you call."""
    metadata: Mapping[str, Any]
    """This is the metadata that the run was published with."""
    stopped: bool = False
    """This becomes true when the result is no longer wanted.

    An async handler is cancelled at that point. A plain def handler can check this flag.
    """

    _host: Host = field(repr=False)
    _may_emit: Sequence[type[Event]] = field(repr=False)
    _emitted: list[tuple[EventType, bytes]] = field(default_factory=list, repr=False)
    _loop: asyncio.AbstractEventLoop | None = field(default=None, repr=False)
    _in_a_thread: bool = field(default=False, repr=False)

    _scope: str = field(default="", repr=False)
    _on_stop: set[Callable[[], object]] = field(default_factory=set, repr=False)
    _variables: contextvars.Context | None = field(default=None, repr=False)
    _in_flight: InFlight = field(default_factory=InFlight, repr=False)

    @cached_property
    def _effects(self) -> Effects:
        return Effects(self._host, self._in_flight)

    @property
    def _mismatch(self) -> EffectMismatch | None:
        return self._effects.mismatch if "_effects" in self.__dict__ else None

    @property
    def _has_left_effects(self) -> bool:
        return "_effects" in self.__dict__ and bool(self._effects.begun)

    def _called_directly(self, call: partial[T], agent: Any) -> T:
        """Call an agent's function that is given this context by other code than the engine."""
        return call()

    @cached_property
    def llm(self) -> LLM:
        """Return the client with which the handler asks a language model."""
        return LLM(self)

    @cached_property
    def http(self) -> Http:
        """Return an httpx client on a shared pool, which sends the idempotency key and raises errors with codes."""
        from handfast.agents.http import Http

        return Http(self._host, self._effects, self.idempotency_key)

    async def get(self, model: type[E]) -> E | None:
        """Return the event of this type that led to this step, or else the run's latest one, or else None."""
        return await self._host.nearest(model)

    async def all(self, model: type[E]) -> list[E]:
        """Return the run's events of this type so far, oldest first."""
        return await self._host.every(model)

    def emit(self, event: Event) -> None:
        """Send a further event, if and when this step succeeds. Its type must be in the agent's `emits`."""
        if len(self._emitted) >= MOST_EMITS:
            raise InvalidOutput(f"a step can emit {MOST_EMITS:,} events at most. Put several items in each.")
        self._emitted.append(checked(event, self._may_emit, "emitted", "emits="))

    @overload
    async def once(self, key: str, function: Callable[[], Awaitable[T]], *, returns: Any = None) -> T: ...

    @overload
    async def once(self, key: str, function: Callable[[], T], *, returns: Any = None) -> T: ...

    async def once(self, key: str, function: Callable[[], Any], *, returns: Any = None) -> Any:
        """Call a function and store its result, or, if this step has stored one under `key`, return that instead.

        The result is read back as `returns`, or the function's return annotation; with neither it must be plain JSON.
        Nothing is stored if the function raises.

        Args:
            key: The name of this effect. Each effect in a step needs a key of its own.
            function: A function without parameters, plain or async.
            returns: The type of the result, if the function's annotation does not give it.
        """
        if not isinstance(key, str) or not callable(function):
            raise UsageError('ctx.once takes a key and a function: ctx.once("charge", lambda: charge(order)).')
        result, key = StoredResult(key, function, returns), self._scope + key
        storing = self._stored(key, function, result, self._effects.claim_key(f"once {key}", result.call))
        return result.load(await (to_the_end(storing) if self._in_a_thread else storing))

    async def _stored(self, key: str, function: Callable[[], Any], result: StoredResult, claim: Claim) -> bytes:
        with self._effects.making(claim):
            async with self._host.lock(key):
                if (stored := await self._host.recall(key)) is None:
                    if self.stopped:
                        raise asyncio.CancelledError
                    await self._in_flight.admit()
                    with self._in_flight.effect():
                        self._effects.begun.add(claim)
                        value = await in_thread(function, "once") if self._in_a_thread else function()
                        value = await value if inspect.isawaitable(value) else value
                        # An effect that has happened is recorded even if the handler times out just now.
                        stored = await to_the_end(self._host.keep(key, result.dump(value)))
        return stored

    @overload
    async def call(self, agent: Takes[E, Awaitable[T]], event: E, **options: Unpack[CallOptions]) -> T: ...

    @overload
    async def call(self, agent: Takes[E, T], event: E, **options: Unpack[CallOptions]) -> T: ...

    @overload
    async def call(self, agent: str, event: Event, *, returns: type[E], **options: Unpack[CallOptions]) -> E: ...

    @overload
    async def call(self, agent: str, event: Event, *, returns: Any = None, **options: Unpack[CallOptions]) -> Any: ...

    async def call(
        self, agent: Any, event: Event, *, returns: Any = None, within: Duration | None = None, key: str | None = None
    ) -> Any:
        """Give another agent an event, and wait for its answer without holding a slot.

        The call is made once, however often this step runs. It is found again by `key`, or else by the event.
        The answer is read as `returns`, which may be a union, or as the outputs of the agent if that is given itself,
        or as `calls=` declares. With none of those, it is plain JSON.

        Args:
            agent: The agent itself, or its name. With the agent itself, a type checker knows its input and its output.
            event: The agent's input.
            returns: The event type, or the union of them, that the answer is read as.
            within: The call is stopped, and fails, if there is no answer by then. By default there is no limit.
            key: A later attempt finds the call by this key, even if the event has changed.

        Raises:
            CallFailed: The agent failed, is not registered, does not take this event, or did not answer in time.
        """
        name = agent if isinstance(agent, str) else getattr(agent, "name", repr(agent))
        sent = Answered(*checked(event, own_type(event), "gave", "ctx.call"))
        callee = await self._callee_of(name, agent, event)
        if sent.type.name != (taken := callee.contract.input.name):
            raise CallFailed(f"it takes {taken}, not {sent.type.name}", agent=name, with_code="INVALID_INPUT")
        limit = None if within is None else seconds(within, "within")
        if returns is not None:
            models: CallModels | None = CallModels.of(name, type(event), returns)
        elif isinstance(agent, str):
            models = (declared := self._host.declared_call(callee)) and declared._replace(sends=type(event))
        else:
            models = CallModels(name, type(event), agent.signature.outputs, may_return_none=True)
        await self._host.prepare_call(callee, models or CallModels(name, type(event), (), True), is_untyped=not models)
        claim = await self._claim_call(callee, CallContent(event, sent.data), key)
        with self._effects.making(claim):
            await self._effects.confirm(claim, record=False)
            answered = await self._host.call(claim, callee.log_name, sent, limit)
        return await self._read_answer(answered, models) if models else answered and jsontext.loads(answered.data)

    async def _read_answer(self, answered: Answered | None, models: CallModels) -> Event | None:
        if answered is None and models.may_return_none:
            return None
        returned = answered.type.name if answered else None
        for model in models.answers:
            if answered and type_of(model).name == returned:
                return await self._host.convert(answered, model)
        raise CallFailed(
            f"it returned {returned}, which returns= does not allow", agent=models.agent, with_code="INVALID_OUTPUT"
        )

    def _claim_call(self, callee: Registered, content: CallContent, key: str | None) -> Awaitable[Claim]:
        """A call is known by the agent's log name, so it is the same call by whichever name it is made."""

        async def compare(earlier: Effect) -> dict[str, str]:
            return content.differences(await self._host.input_of(earlier))

        agent = callee.log_name
        wanted = Effect(agent, digest(self._scope, agent, content.text), key_of(key, self._scope, agent))
        ids = (call_identity(self._host.identity, f"{wanted.key or wanted.content}.{n}") for n in itertools.count(1))
        return self._effects.claim(wanted, f"a call of {callee.contract.name}", ids, callee=agent, compare=compare)

    async def _callee_of(self, name: str, agent: object, event: Event) -> Registered:
        """A test context has no registry, so it learns what the callee takes from the other two arguments."""
        return await self._callable(name)

    async def _callable(self, name: str) -> Registered:
        callee = await self._host.callee(name)
        if callee is None or callee.contract.join:
            why = "a join cannot be called" if callee else "no such agent is registered"
            raise CallFailed(why, agent=name[:100], with_code="NO_AGENT")
        return callee

    def _for_tool(self, key: str, *, in_a_thread: bool) -> Context:
        own = dataclasses.replace(self, idempotency_key=key, _scope=key, _in_a_thread=in_a_thread, _on_stop=set())
        own._effects = self._effects
        self._on_stop.add(own._stop)
        return own

    def _stop(self) -> None:
        self.stopped = True
        vars(self).pop("llm", None)  # It refers back to the context, which would keep the step's data in memory.
        for stop in self._on_stop.copy():
            stop()

    def wait(self, call: Coroutine[Any, Any, T]) -> T:
        """Await from a plain def handler: `ctx.wait(ctx.get(Order))`. Raises CancelledError once stopped."""
        if self._loop is None:  # A test is calling the handler directly, perhaps from a loop of its own.
            with ThreadPoolExecutor(1) as pool:
                return pool.submit(asyncio.run, call).result()
        if asyncio._get_running_loop() is self._loop:
            call.close()
            raise UsageError("ctx.wait is for plain def handlers. In an async def, use await.")
        if self.stopped:
            call.close()
            raise asyncio.CancelledError
        # A thread of the handler's own, such as a pool's, does not have the context variables of the attempt.
        variables = contextvars.copy_context()
        if self._variables and self._variables.get(UNFINISHED) is not UNFINISHED.get():
            variables = self._variables.copy()
        waiting = variables.run(asyncio.run_coroutine_threadsafe, contained(call), self._loop)
        self._on_stop.add(waiting.cancel)
        try:
            if self.stopped:  # The loop's thread may have stopped the context since the check above.
                waiting.cancel()
            return waiting.result()
        except CancelledError:  # This class is an Exception, so the handler might catch it and carry on.
            raise asyncio.CancelledError from None
        finally:
            self._on_stop.discard(waiting.cancel)


def own_type(event: object) -> list[type[Event]]:
    """Return what `checked` must allow for an event of any type to pass."""
    return [type(event)] if isinstance(event, Event) and event.__event__ else []


def checked(event: object, allowed: Sequence[type[Event]], verb: str, where: str) -> tuple[EventType, bytes]:
    """Return the type and JSON of an event that a handler sends. Raise InvalidOutput if the contract forbids it."""
    sent = event.__event__ if isinstance(event, Event) else None
    for model in allowed:
        if sent and model.__event__ == sent:
            try:
                return sent, encode(cast(Event, event), model)
            except InvalidEvent as error:
                raise carry_over(error, InvalidOutput(f"what the handler {verb} is {error}")) from None
    what = "None" if event is None else sent or f"a {type(event).__name__}"
    choices = ", ".join(str(type_of(model)) for model in allowed) or "no event"
    raise InvalidOutput(f"the handler {verb} {what}, but {where} declares {choices}")
