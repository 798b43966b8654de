"""This module keeps an attempt open until the effects that it has begun have ended.

A handler can end while an effect is in flight, as when one branch of `asyncio.gather` raises. If the attempt ended
then, a retry on another replica would make the effect again, and an undo, a fallback or the next step in a line could
overtake it.
"""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

_LONGEST_HOLD = 10.0
_INSIDE: ContextVar[object] = ContextVar("inside", default=None)


class InFlight:
    """The writes, tools and functions of `ctx.once` that one attempt is making. A call is a step, and is not here."""

    _left_behind: set[object] | None = None
    """Once the handler has ended, this has the effects that were in flight then and still are."""
    _is_hold_over = False
    _changed: asyncio.Event | None = None

    def __init__(self) -> None:
        self._tasks: dict[object, asyncio.Task[Any] | None] = {}

    @property
    def tasks(self) -> set[asyncio.Task[Any]]:
        return set(filter(None, self._tasks.values()))

    async def admit(self) -> None:
        """Await this just before an effect begins. Raises CancelledError in a task that the handler has left behind.

        An effect in flight may make further ones, so that it can finish. It may also depend on one that another task
        or thread makes. So such a one is held back, and is let through if the effect goes on for long.
        """
        while self._left_behind is not None and _INSIDE.get() not in self._tasks:
            if not self._left_behind:
                raise asyncio.CancelledError
            if self._is_hold_over:
                return
            await self._next_change()

    @contextlib.contextmanager
    def effect(self) -> Iterator[None]:
        """Make an effect, and store its result, in here."""
        before = _INSIDE.set(effect := object())
        self._tasks[effect] = asyncio.current_task()
        try:
            yield
        finally:
            del self._tasks[effect]
            _INSIDE.reset(before)
            if self._left_behind:
                self._left_behind.discard(effect)
            self._announce()

    async def outlast(self) -> None:
        """Wait for the effects that are in flight when the handler ends."""
        self._left_behind = set(self._tasks)
        hold = asyncio.get_running_loop().call_later(_LONGEST_HOLD, self._end_the_hold)
        try:
            while self._tasks:
                await self._next_change()
        finally:
            hold.cancel()

    def close(self) -> None:
        """Let no further effect begin, other than inside one that is in flight."""
        self._left_behind = set()
        self._announce()

    def _end_the_hold(self) -> None:
        self._is_hold_over = True
        self._announce()

    async def _next_change(self) -> None:
        self._changed = self._changed or asyncio.Event()
        await self._changed.wait()

    def _announce(self) -> None:
        if changed := self._changed:
            self._changed = None
            changed.set()
