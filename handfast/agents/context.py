"""What a handler knows of the run that it works for."""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar, overload

from handfast.agents.once import Memo
from handfast.agents.threads import in_thread
from handfast.contracts.errors import InvalidOutput
from handfast.contracts.events import E, Event, EventType, encode, type_of
from handfast.contracts.exceptions import InvalidEvent, UsageError

T = TypeVar("T")

MOST_EMITS = 10_000


class Store(Protocol):
    """What a context needs of its run."""

    async def nearest(self, model: type[E]) -> E | None: ...

    async def every(self, model: type[E]) -> list[E]: ...

    def lock(self, key: str) -> asyncio.Lock: ...

    async def recall(self, key: str) -> bytes | None: ...

    async def keep(self, key: str, value: bytes) -> bytes:
        """Store a value unless one is stored, and return the one that stands."""


@dataclass(eq=False, kw_only=True)
class Context:
    run_id: str
    attempt: int
    """1 at first."""
    idempotency_key: str
    """The same each time this step runs, and different for every other step. Give it to services that you call."""
    metadata: Mapping[str, Any]
    """What the run was published with."""
    stopped: bool = False
    """True once the result is no longer wanted. An async handler is cancelled then; a plain def can check this."""

    _store: Store = field(repr=False)
    _may_emit: Sequence[type[Event]] = field(repr=False)
    _emitted: list[tuple[EventType, bytes]] = field(default_factory=list, repr=False)
    _loop: asyncio.AbstractEventLoop | None = field(default=None, repr=False)
    _in_a_thread: bool = field(default=False, repr=False)

    async def get(self, model: type[E]) -> E | None:
        """The event of this type that led to this step, else the run's latest one, else None."""
        return await self._store.nearest(model)

    async def all(self, model: type[E]) -> list[E]:
        """The run's events of this type so far, oldest first."""
        return await self._store.every(model)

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
        """
        if not isinstance(key, str) or not callable(function):
            raise UsageError('ctx.once takes a key and a function: ctx.once("charge", lambda: charge(order)).')
        memo = Memo(key, function, returns)
        async with self._store.lock(key):
            if (stored := await self._store.recall(key)) is None:
                if self.stopped:
                    raise asyncio.CancelledError
                value = await in_thread(function, "once") if self._in_a_thread else function()
                value = await value if inspect.isawaitable(value) else value
                # Shielded: an effect that has happened is recorded even if the handler times out just now.
                stored = await asyncio.shield(self._store.keep(key, memo.dump(value)))
        return memo.load(stored)

    def wait(self, call: Coroutine[Any, Any, T]) -> T:
        """Await from a plain def handler: `ctx.wait(ctx.get(Order))`."""
        if self._loop is None:  # A test is calling the handler directly, perhaps from a loop of its own.
            with ThreadPoolExecutor(1) as pool:
                return pool.submit(asyncio.run, call).result()
        if asyncio._get_running_loop() is self._loop:
            call.close()
            raise UsageError("ctx.wait is for plain def handlers. In an async def, use await.")
        return asyncio.run_coroutine_threadsafe(call, self._loop).result()


def checked(event: object, allowed: Sequence[type[Event]], verb: str, where: str) -> tuple[EventType, bytes]:
    """The type and JSON of something that a handler wants to send, if its contract allows it."""
    sent = event.__event__ if isinstance(event, Event) else None
    model = next((model for model in allowed if model.__event__ == sent), None)
    if model is None or not isinstance(event, Event):
        what = "None" if event is None else sent or f"a {type(event).__name__}"
        choices = ", ".join(str(type_of(model)) for model in allowed) or "no event"
        raise InvalidOutput(f"the handler {verb} {what}, but {where} declares {choices}")
    try:
        return type_of(model), encode(event, model)
    except InvalidEvent as error:
        raise InvalidOutput(f"what the handler {verb} is {error}") from None
