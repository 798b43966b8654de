"""The protocols through which conversations, tools and `Context` reach the step that they work for.

The engine implements `Host` for a real step, and `handfast.testing` implements it for a test.
"""

from __future__ import annotations

import asyncio
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from handfast.contracts.contract import Contract
from handfast.contracts.events import E, EventType
from handfast.contracts.policies import Escalate
from handfast.core.entries import Memo

if TYPE_CHECKING:
    from handfast.llm.budget import Booking
    from handfast.llm.clients import Clients


class Answered(NamedTuple):
    """What another agent returned."""

    type: EventType
    data: bytes


class Host(Protocol):
    """What a `Context` needs from outside itself."""

    clients: Clients
    fresh: bool
    """No attempt at the step came before this one."""

    @property
    def attempt_id(self) -> str:
        """An id that differs after each failure and redrive, and stays the same when a crash is retried."""

    async def nearest(self, model: type[E]) -> E | None: ...

    async def every(self, model: type[E]) -> list[E]: ...

    async def convert(self, answered: Answered, model: type[E]) -> E: ...

    def lock(self, key: str) -> asyncio.Lock: ...

    async def recall(self, key: str) -> bytes | None: ...

    async def keep(self, key: str, value: bytes, memo: Memo | None = None) -> bytes:
        """Store a value unless one is stored, and return the one that stands."""

    async def contract_of(self, agent: str) -> Contract | None: ...

    async def call(self, key: str, agent: str, sent: Answered, within: float | None) -> Answered | None:
        """Raises CallFailed."""

    async def approve(self, key: str, rung: Escalate, tool: str, arguments: dict[str, Any]) -> str | None:
        """Wait for a person. None if they approve, and otherwise why not."""

    def booking(
        self, key: str, prompt: int, answer: int | None, seconds: float
    ) -> AbstractAsyncContextManager[Booking]:
        """Set tokens of the run's budget aside for one request. Raises BudgetExceeded."""

    async def is_stopped(self) -> bool:
        """Whether the step has been stopped for good. After a timeout or a drain, it may run again."""

    async def stream(self, text: str) -> None: ...

    def time_at_work(self) -> float:
        """Seconds, on a clock that stops while the step waits for an agent or a person."""


class StepContext(Protocol):
    """The part of a handler's `Context` that conversations and tools use."""

    idempotency_key: str
    stopped: bool
    _host: Host
    _in_a_thread: bool

    async def _callable(self, name: str) -> Contract:
        """Return the contract of an agent that can be called, or raise CallFailed."""

    def _for_tool(self, key: str, *, in_a_thread: bool) -> StepContext:
        """Return a context for one tool call, with `key` as its idempotency key."""
