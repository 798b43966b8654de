"""A context that needs no mesh."""

from __future__ import annotations

import asyncio
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from handfast.agents.context import Context, checked
from handfast.contracts.events import E, Event, decode, encode, type_of


@dataclass
class _Memory:
    events: Sequence[Event]
    locks: dict[str, asyncio.Lock] = field(default_factory=dict)
    kept: dict[str, bytes] = field(default_factory=dict)

    async def every(self, model: type[E]) -> list[E]:
        wanted = type_of(model)
        return [decode(model, encode(event)) for event in self.events if type_of(type(event)) == wanted]

    async def nearest(self, model: type[E]) -> E | None:
        return next(reversed(await self.every(model)), None)

    def lock(self, key: str) -> asyncio.Lock:
        return self.locks.setdefault(key, asyncio.Lock())

    async def recall(self, key: str) -> bytes | None:
        return self.kept.get(key)

    async def keep(self, key: str, value: bytes) -> bytes:
        return self.kept.setdefault(key, value)


@dataclass(eq=False, kw_only=True)
class FakeContext(Context):
    emitted: list[Event] = field(default_factory=list)

    def emit(self, event: Event) -> None:
        checked(event, [type(event)] if isinstance(event, Event) else [], "emitted", "emits=")
        self.emitted.append(event)


def context(
    *events: Event, run_id: str = "test-run", attempt: int = 1, metadata: Mapping[str, Any] | None = None
) -> FakeContext:
    """A context whose run holds these events. It remembers `once` results, so passing it twice acts as a retry."""
    return FakeContext(
        run_id=run_id,
        attempt=attempt,
        idempotency_key=uuid.uuid4().hex,
        metadata=metadata or {},
        _store=_Memory(events),
        _may_emit=(),
    )
