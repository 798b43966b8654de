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

_INSIDE: ContextVar[object] = ContextVar("inside", default=None)


class InFlight:
    """The writes, tools and functions of `ctx.once` that one attempt is making. A call is a step, and is not here."""

    def __init__(self) -> None:
        self._tasks: dict[object, asyncio.Task[Any] | None] = {}
        self._none_left: asyncio.Event | None = None
        self.has_handler_ended = False

    @property
    def tasks(self) -> set[asyncio.Task[Any]]:
        return set(filter(None, self._tasks.values()))

    def refuse_if_left_behind(self) -> None:
        """Once the handler has ended, only an effect that is in flight may make further ones, so that it can finish."""
        if self.has_handler_ended and _INSIDE.get() not in self._tasks:
            raise asyncio.CancelledError

    @contextlib.contextmanager
    def effect(self) -> Iterator[None]:
        """Make an effect, and store its result, in here."""
        self.refuse_if_left_behind()
        before = _INSIDE.set(effect := object())
        self._tasks[effect] = asyncio.current_task()
        try:
            yield
        finally:
            del self._tasks[effect]
            _INSIDE.reset(before)
            if self._none_left and not self._tasks:
                self._none_left.set()

    async def wait(self) -> None:
        if self._tasks:
            self._none_left = asyncio.Event()
            await self._none_left.wait()
