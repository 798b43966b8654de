"""This module runs one resource's generator, from its opening to its closing.

Both halves run in one task, or for a plain generator in one thread. So a generator may hold a task group, a cancel
scope or a lock across its `yield`, and one that blocks does not stop the event loop.
"""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import logging
import sys
import threading
import traceback
from collections.abc import AsyncGenerator, Callable, Generator, Mapping
from concurrent.futures import Future
from typing import Any

from handfast.contracts.declarations import spoken
from handfast.contracts.resources import ResourceFailed, ResourceSpec
from handfast.telemetry.secrets import redact

logger = logging.getLogger("handfast")

_ENDED = object()
_NO_YIELD = "ended without yielding. Yield the resource once, or raise an error that says what is wrong"
_SECOND_YIELD = "yields a second time. Yield once, and close the resource after that"
_SECONDS_TO_CANCEL = 1.0
_SECONDS_BEFORE_A_WARNING = 10.0


class Lifetime:
    """A lifetime begins to open a resource when it is made, and holds it open until `close`.

    `on_loss` is called if the resource ends by itself in between, as when a task in its task group fails.
    """

    value: Any = None
    failure: str | None = None
    """This says why the resource could not be opened, or has been lost."""

    def __init__(
        self,
        spec: ResourceSpec,
        needs: Mapping[str, Any],
        context: contextvars.Context,
        on_loss: Callable[[ResourceFailed], None],
    ) -> None:
        self.spec, self._needs, self._on_loss = spec, needs, on_loss
        self._loop = asyncio.get_running_loop()
        self._generator: Any = None
        self.is_open = False
        self._settled, self._ended = asyncio.Event(), asyncio.Event()
        self._released: Future[None] = Future()
        self._released.set_running_or_notify_cancel()
        self._task = self._loop.create_task(self._hold(), context=context) if spec.is_async else None
        if not spec.is_async:
            # It is a daemon, because a generator that never returns must not keep the process from exiting.
            threading.Thread(target=context.run, args=[self._hold_in_a_thread], name=spec.name, daemon=True).start()
        self._warning = self._loop.call_later(_SECONDS_BEFORE_A_WARNING, self._warn)

    async def opened(self) -> Any:
        """Wait for the resource, and return it. Raises ResourceFailed. Cancelling this does not stop the opening."""
        await self._settled.wait()
        if self.failure:
            raise ResourceFailed(self.failure)
        return self.value

    async def close(self, within: float) -> None:
        """Run the rest of the generator, and log it if that fails or takes too long. An opening is given up."""
        if self.is_open:
            self._release()
            if await self._ends_within(within):
                return
            logger.error("%s", self._sentence(f"has not closed within {spoken(within)}, and is left as it is"))
        self.abandon()
        await self._ends_within(_SECONDS_TO_CANCEL)

    def abandon(self) -> None:
        """Stop waiting for the generator. A thread cannot be cancelled, so it closes the resource if it gets there."""
        self._release()
        self._settle(None, None if self.is_open else self._sentence("was still opening when the service stopped"))
        if self._task:
            self._task.cancel()

    def _release(self) -> None:
        if not self._released.done():
            self._released.set_result(None)

    async def _ends_within(self, seconds: float) -> bool:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._ended.wait()
        return self._ended.is_set()

    def _start(self) -> Any:
        """Call the generator function. A `contextmanager` is unwrapped, so that every form is run in the same way."""
        made = self.spec.resource.generator(**self._needs)
        self._generator = getattr(made, "gen", made)
        return self._generator

    async def _hold(self) -> None:
        doing = "could not be opened"
        try:
            generator: AsyncGenerator[Any, None] = self._start()
            if (value := await anext(generator, _ENDED)) is _ENDED:
                return self._end(self._sentence(_NO_YIELD))
            self._settle(value, None)
            try:
                await asyncio.wrap_future(self._released)
            except asyncio.CancelledError as cancelled:  # A task group inside the generator cancels this task.
                doing = "has failed while it was in use"
                with contextlib.suppress(StopAsyncIteration):
                    await generator.athrow(cancelled)
                raise
            doing = "failed while closing"
            problem = None if await anext(generator, _ENDED) is _ENDED else self._sentence(_SECOND_YIELD)
            await generator.aclose()
        except BaseException as error:  # A sys.exit() in the generator must not stop the event loop.
            is_abandoned = isinstance(error, asyncio.CancelledError) and self._released.done()
            problem = None if is_abandoned else self._sentence(doing, error)
        return self._end(problem)

    def _hold_in_a_thread(self) -> None:
        doing = "could not be opened"
        try:
            generator: Generator[Any, None, None] = self._start()
            if (value := next(generator, _ENDED)) is _ENDED:
                return self._on_the_loop(self._end, self._sentence(_NO_YIELD))
            self._on_the_loop(self._settle_from_a_thread, value)
            self._released.result()
            doing = "failed while closing"
            problem = None if next(generator, _ENDED) is _ENDED else self._sentence(_SECOND_YIELD)
            generator.close()
        except BaseException as error:
            problem = self._sentence(doing, error)
        return self._on_the_loop(self._end, problem)

    def _on_the_loop(self, function: Callable[[Any], None], argument: Any) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed, since the service gave this thread up.
            self._loop.call_soon_threadsafe(function, argument)

    def _settle_from_a_thread(self, value: Any) -> None:
        if self._released.done() or not _is_tied_to_another_thread(value):
            return self._settle(value, None)
        problem = self._sentence(
            "yields a SQLite connection that only its own thread may use, and handlers run in others. "
            "Yield a pool of connections that are opened with check_same_thread=False"
        )
        self._release()
        return self._settle(None, problem)

    def _settle(self, value: Any, failure: str | None) -> None:
        if not self._settled.is_set():
            self.value, self.failure, self.is_open = value, failure, failure is None
            self._warning.cancel()
            self._settled.set()

    def _end(self, problem: str | None) -> None:
        self._ended.set()
        if problem and not self._settled.is_set():
            self._settle(None, problem)
        elif problem and self._released.done():
            logger.error("%s", problem)
        elif problem:
            self.failure = problem
            self._on_loss(ResourceFailed(problem))

    def _warn(self) -> None:
        logger.warning("%s", self._sentence(f"is still opening after {spoken(_SECONDS_BEFORE_A_WARNING)}"))

    def _sentence(self, what: str, error: BaseException | None = None) -> str:
        """Say what happened, at the line of the generator's file where it failed or now stands. Secrets are masked."""
        code = self.spec.code
        frame = getattr(self._generator, "gi_frame", None) or getattr(self._generator, "ag_frame", None)
        line = frame.f_lineno if frame else code.co_firstlineno
        while error:
            passed = traceback.walk_tb(error.__traceback__)
            line = [line, *(number for one, number in passed if one.f_code.co_filename == code.co_filename)][-1]
            if not isinstance(error, BaseExceptionGroup):
                what += f": {''.join(traceback.format_exception_only(error)).strip()}"
                break
            error = error.exceptions[0]
        return f"{code.co_filename}:{line}: the resource {self.spec.name} {redact(what)}{'' if error else '.'}"


def _is_tied_to_another_thread(value: object) -> bool:
    """SQLite ties a connection to its thread by default, so every step would fail in a service that looked ready."""
    sqlite3 = sys.modules.get("sqlite3")
    if sqlite3 is None or not isinstance(value, sqlite3.Connection):
        return False
    try:
        value.cursor().close()
    except sqlite3.ProgrammingError:
        return True
    return False
