"""This module says what conversations and tools need of a handler's `Context`, which is defined in a later layer."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol

from handfast.core.catalog import Registered
from handfast.llm.effects import Effects
from handfast.llm.host import Host


class StepContext(Protocol):
    """The part of a handler's `Context` that conversations and tools use."""

    idempotency_key: str
    stopped: bool
    _host: Host
    _in_a_thread: bool
    _on_stop: set[Callable[[], object]]

    @property
    def _effects(self) -> Effects: ...

    async def _callable(self, name: str) -> Registered:
        """Return an agent that can be called, or raise CallFailed."""

    def _for_tool(self, key: str, *, in_a_thread: bool) -> StepContext:
        """Return a context for one tool call, with `key` as its idempotency key."""
