"""Fakes for testing a handler with no mesh: a context, and a language model that follows a script."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import hashlib
import inspect
import json
import time
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast

import pydantic_core

from handfast.agents.context import Context, checked
from handfast.contracts.call_models import CallModels
from handfast.contracts.contract import CallSpec, Contract
from handfast.contracts.errors import AgentError, LlmNotConfigured
from handfast.contracts.events import E, Event, decode, encode, type_of
from handfast.contracts.exceptions import UsageError
from handfast.contracts.policies import Escalate
from handfast.core.catalog import Registered
from handfast.core.effects import Claim, Effect, EffectNote
from handfast.core.entries import Memo
from handfast.core.facts import matching
from handfast.core.threads import Author, Link, Thread
from handfast.llm.budget import Booking
from handfast.llm.clients import Clients
from handfast.llm.effects import Effects
from handfast.llm.host import Answered
from handfast.llm.thread import Exchange, HeldThread
from handfast.llm.tokens import PromptSize
from handfast.llm.wire import Completion, ModelFacts, Request, ToolRequest
from handfast.settings import Settings

T = TypeVar("T")

_NEEDS_A_MESH = "waiting for another agent or a person needs a mesh. Use the fixture handfast_mesh."


def tool_call(tool: str, /, **arguments: Any) -> Completion:
    """A reply in which the model calls a tool."""
    return Completion(
        tool_calls=[ToolRequest(id="call", name=tool, arguments=pydantic_core.to_json(arguments).decode())]
    )


class Script:
    """Replies, in order: text, a value to send as JSON, a `tool_call`, an error to raise, or a function of the request.

    A word counts as a token.
    """

    default_model: str | None = "scripted"

    def __init__(self, *replies: Any) -> None:
        self.replies = list(replies)
        self.requests: list[Request] = []
        self._threads: dict[str, _ThreadInMemory] = {}
        """Contexts that share a script share their threads, as the runs of a mesh do."""

    async def facts_of(self, model: str) -> ModelFacts:
        return ModelFacts("script")

    async def complete(self, request: Request, on_text: Callable[[str], Awaitable[None]]) -> Completion:
        self.requests.append(dataclasses.replace(request, messages=list(request.messages)))
        if not self.replies:
            raise LlmNotConfigured(f"the test has scripted no reply for request {len(self.requests)}. Add one")
        reply = self.replies.pop(0)
        reply = reply(request) if callable(reply) else reply
        if isinstance(reply, AgentError):
            raise reply
        if not isinstance(reply, Completion):
            reply = Completion(text=reply if isinstance(reply, str) else pydantic_core.to_json(reply).decode())
        await on_text(reply.text)
        asked = sum(len(str(message.get("content")).split()) for message in request.messages)
        return reply.model_copy(update={"input_tokens": asked, "output_tokens": len(reply.text.split())})

    async def close(self) -> None:
        pass


class _ThreadInMemory:
    author: Author

    def __init__(self) -> None:
        self.lock, self._state = asyncio.Lock(), Thread()
        self._exchanges: dict[str, Exchange] = {}
        self._files: dict[str, bytes] = {}

    async def read(self) -> list[Exchange]:
        by_seq = {exchange.seq: exchange for exchange in self._exchanges.values()}
        return [by_seq[link.seq] for link in self._state.seen_by(self.author)]

    async def add(self, key: str, messages: bytes, *, in_place_of: Sequence[Exchange] = ()) -> None:
        seq = self._exchanges.setdefault(key, Exchange(len(self._exchanges) + 1, "", json.loads(messages))).seq
        if in_place_of:
            self._state = self._state.with_summary(Link(address=matching(), seq=seq), [one.seq for one in in_place_of])
        else:
            self._state = self._state.with_exchange(Link(address=matching(), seq=seq, author=self.author))

    async def attach(self, data: bytes) -> None:
        self._files[hashlib.sha256(data).hexdigest()] = data

    async def attachment(self, run: str, sha256: str) -> bytes:
        return self._files[sha256]


@dataclass
class _Memory:
    events: Sequence[Event]
    clients: Clients
    attempt_id: str = "test"
    identity: str = "test"
    fresh: bool = False
    is_over: bool = False
    team: str = "test"
    has_a_budget: bool = False
    threads: dict[str, _ThreadInMemory] = field(default_factory=dict)
    step: str = field(default_factory=lambda: uuid.uuid4().hex)
    notes: list[tuple[EffectNote, int]] = field(default_factory=list)
    locks: dict[str, asyncio.Lock] = field(default_factory=dict)
    kept: dict[str, bytes] = field(default_factory=dict)

    async def every(self, model: type[E]) -> list[E]:
        wanted = type_of(model)
        return [decode(model, encode(event)) for event in self.events if type_of(type(event)) == wanted]

    async def nearest(self, model: type[E]) -> E | None:
        return next(reversed(await self.every(model)), None)

    async def convert(self, answered: Answered, model: type[E]) -> E:
        return decode(model, answered.data)

    def lock(self, key: str) -> asyncio.Lock:
        return self.locks.setdefault(key, asyncio.Lock())

    async def has(self, key: str) -> bool:
        return key in self.kept

    async def recall(self, key: str) -> bytes | None:
        return self.kept.get(key)

    async def keep(self, key: str, value: bytes, memo: Memo | None = None) -> bytes:
        return self.kept.setdefault(key, value)

    async def callee(self, name: str) -> Registered | None:
        raise UsageError(_NEEDS_A_MESH)

    def declared_call(self, callee: Registered) -> CallModels | None:
        raise UsageError(_NEEDS_A_MESH)

    async def prepare_call(self, callee: Registered, models: CallModels, *, is_untyped: bool) -> None:
        raise UsageError(_NEEDS_A_MESH)

    async def prepare_tool(self, callee: Registered, given: Contract | None) -> CallSpec:
        raise UsageError(_NEEDS_A_MESH)

    async def as_json(self, answered: Answered, call: CallSpec) -> bytes:
        raise UsageError(_NEEDS_A_MESH)

    async def call(self, claim: Claim, agent: str, sent: Answered, within: float | None) -> Answered | None:
        raise UsageError(_NEEDS_A_MESH)

    async def earlier_calls(self, agent: str) -> list[Effect]:
        raise UsageError(_NEEDS_A_MESH)

    async def input_of(self, call: Effect) -> bytes:
        raise UsageError(_NEEDS_A_MESH)

    async def effect_notes(self) -> list[tuple[EffectNote, int]]:
        return self.notes

    async def add_effect_note(self, note: EffectNote) -> None:
        self.notes.append((note, len(self.notes)))

    async def ruling(self) -> tuple[None, int]:
        return None, 0

    def held_up(self, claim: Claim) -> contextlib.AbstractAsyncContextManager[None]:
        return contextlib.nullcontext()

    async def approve(self, key: str, rung: Escalate, tool: str, arguments: dict[str, Any]) -> str | None:
        raise UsageError(_NEEDS_A_MESH)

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
        thread = self.threads.setdefault(name, _ThreadInMemory())
        async with thread.lock:
            thread.author = Author(step=f"{self.step}{conversation.scope}", attempt=self.attempt_id)
            yield thread

    async def is_stopped(self) -> bool:
        return False

    async def stream(self, text: str) -> None:
        pass

    def time_at_work(self) -> float:
        return time.monotonic()


@dataclass(eq=False, kw_only=True)
class FakeContext(Context):
    emitted: list[Event] = field(default_factory=list)
    _depth: int = field(default=0, repr=False)

    def _called_directly(self, call: Callable[[], T], agent: Any) -> T:
        with self._attempt():
            result = call()
        return cast(T, self._awaited(result)) if inspect.iscoroutine(result) else result

    async def _awaited(self, handler: Awaitable[T]) -> T:
        with self._attempt():
            return await handler

    @contextlib.contextmanager
    def _attempt(self) -> Iterator[None]:
        """Each call of an agent's function is an attempt of its own, unless another agent's function makes it."""
        if not self._depth:
            vars(self._effects).update(vars(Effects(self._host)))  # `http` holds on to this very object.
            cast(_Memory, self._host).attempt_id += "+"
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1

    def emit(self, event: Event) -> None:
        checked(event, [type(event)] if isinstance(event, Event) else [], "emitted", "emits=")
        self.emitted.append(event.model_copy(deep=True))


def context(
    *events: Event,
    run_id: str = "test-run",
    attempt: int = 1,
    metadata: Mapping[str, Any] | None = None,
    script: Script | None = None,
) -> FakeContext:
    """A context whose run holds these events. It remembers `once` results, so passing it twice acts as a retry."""
    script = script or Script()
    made = FakeContext(
        run_id=run_id,
        attempt=attempt,
        idempotency_key=uuid.uuid4().hex,
        metadata=metadata or {},
        _host=_Memory(events, Clients(Settings(), script), threads=script._threads),
        _may_emit=(),
    )
    made._effects.allows_a_key_again = True  # Outside an agent's function, nothing shows where an attempt begins.
    return made
