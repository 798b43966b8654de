"""A context that needs no mesh."""

from __future__ import annotations

import asyncio
import contextlib
import time
import uuid
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from handfast.agents.clients import Clients
from handfast.agents.context import Context, checked
from handfast.agents.host import Answered
from handfast.agents.llm.budget import Booking
from handfast.bus.settings import Settings
from handfast.contracts.contract import Contract
from handfast.contracts.events import E, Event, decode, encode, type_of
from handfast.contracts.exceptions import UsageError
from handfast.contracts.policies import Escalate
from handfast.testing.scripts import Script

_NEEDS_A_MESH = "waiting for another agent or a person needs a mesh. Use the fixture handfast_mesh."


@dataclass
class _Memory:
    events: Sequence[Event]
    clients: Clients
    attempt_id: str = "test"
    fresh: bool = False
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

    async def recall(self, key: str) -> bytes | None:
        return self.kept.get(key)

    async def keep(self, key: str, value: bytes, verb: str = "once", **attributes: str) -> bytes:
        return self.kept.setdefault(key, value)

    async def contract_of(self, agent: str) -> Contract | None:
        raise UsageError(_NEEDS_A_MESH)

    async def call(self, key: str, agent: str, sent: Answered, within: float | None) -> Answered | None:
        raise UsageError(_NEEDS_A_MESH)

    async def approve(self, key: str, rung: Escalate, tool: str, arguments: dict[str, Any]) -> str | None:
        raise UsageError(_NEEDS_A_MESH)

    @contextlib.asynccontextmanager
    async def booking(self, key: str, prompt: int, answer: int | None, seconds: float) -> AsyncIterator[Booking]:
        yield Booking(answer)

    async def is_stopped(self) -> bool:
        return False

    async def stream(self, text: str) -> None:
        pass

    def time_at_work(self) -> float:
        return time.monotonic()


@dataclass(eq=False, kw_only=True)
class FakeContext(Context):
    emitted: list[Event] = field(default_factory=list)

    def emit(self, event: Event) -> None:
        checked(event, [type(event)] if isinstance(event, Event) else [], "emitted", "emits=")
        self.emitted.append(event)


def context(
    *events: Event,
    run_id: str = "test-run",
    attempt: int = 1,
    metadata: Mapping[str, Any] | None = None,
    script: Script | None = None,
) -> FakeContext:
    """A context whose run holds these events. It remembers `once` results, so passing it twice acts as a retry."""
    return FakeContext(
        run_id=run_id,
        attempt=attempt,
        idempotency_key=uuid.uuid4().hex,
        metadata=metadata or {},
        _host=_Memory(events, Clients(Settings(), script or Script())),
        _may_emit=(),
    )
