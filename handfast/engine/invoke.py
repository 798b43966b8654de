"""Calls a handler once, and turns whatever it does into a result or a failure with a code."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import inspect
import logging
import math
import traceback
import types
from collections.abc import Awaitable, Callable, Generator
from functools import partial
from pathlib import Path
from typing import Any

from handfast.agents.agent import Agent
from handfast.agents.context import Context, checked
from handfast.contracts.blobs import OWN_RUN
from handfast.contracts.declarations import spoken
from handfast.contracts.errors import (
    ANSWER_NEEDED,
    BUILT_IN,
    AgentError,
    Failure,
    RemoteFailure,
    Timeout,
    UndeclaredError,
    UnhandledException,
    storable,
)
from handfast.contracts.events import EventType
from handfast.contracts.signature import Signature
from handfast.engine.effects import StepHost
from handfast.engine.journal import Result
from handfast.telemetry.secrets import conceal, redact, redact_detail, redact_record
from handfast.threads import UNFINISHED, Unfinished, in_thread, track, wait_for_all

logger = logging.getLogger("handfast")
logger.addFilter(redact_record)

_TIME_TO_CLEAN_UP = 1.0
_PATIENCE_WITH_AN_EFFECT = 30.0
_MOST_TIME_LEFT_OUT = 60.0
"""The handler may itself be what stalls the process, again and again, and must then still time out."""
_abandoned: set[asyncio.Task[Any]] = set()


async def invoke(agent: Agent[..., Any], arguments: dict[str, Any], host: StepHost) -> Result | Failure:
    """Raises InvalidInput if the handler takes a context, and the run's id or metadata cannot be read."""
    context = await host.context(agent) if agent.signature.context else None
    invocation = _Invocation(agent, host)
    # A task of its own, so that a handler that ignores or raises a cancellation cannot take the runner with it.
    task = asyncio.get_running_loop().create_task(invocation.run(arguments, context))
    if context:  # Until then, a handler that has been cancelled may still send the writes with which it cleans up.
        task.add_done_callback(lambda _: context._in_flight.close())
    try:
        await asyncio.sleep(0)  # A handler that awaits nothing is then done, and needs no timer.
        while not task.done() and (left := invocation.time_left()) > 0:
            await asyncio.wait([task], timeout=max(left, 0.01) if agent.timeout else None)
        if context and context._mismatch:  # The handler may have caught it, and gone on without the effect.
            return _without_secrets(Failure.of(context._mismatch))
        if agent.timeout and not (task.done() and invocation.time_left() >= 0):  # It may have blocked the loop.
            late = "an effect that the handler had begun" if invocation.ending and not task.done() else "the handler"
            runs_on = "" if task.done() or agent.is_async else ". It still runs, and is not run again until it returns"
            return Failure.of(Timeout(f"{late} ran past its timeout of {spoken(agent.timeout)}{runs_on}"))
        return invocation.ending or task.result()
    finally:
        if context:
            context._stop()  # Tasks and threads that the handler has left behind make no more effects through it.
            host.note_effects(context._has_left_effects)
        if not task.done() or (context and context._in_flight.tasks):
            await _cut_off(agent, task, context)


async def _cut_off(agent: Agent[..., Any], task: asyncio.Task[Any], context: Context | None) -> None:
    """Cancel a handler, and then the effects that it leaves in flight. One that goes on holds up the next attempt."""
    in_flight = (context._in_flight.tasks if context else set()) - (UNFINISHED.get() or set())

    def cancel_the_effects(*_: object) -> None:
        for one in in_flight:
            if not one.cancelling():
                one.cancel()

    for one in in_flight:
        track(one)
    if task.cancel():
        _abandoned.add(task)
        task.add_done_callback(_abandoned.discard)
        if _runs_in_turn(agent):
            track(task)  # The next step must not begin while this one still cleans up.
    if in_flight:  # These are callbacks because a second stop may end the wait below.
        task.add_done_callback(cancel_the_effects)
        asyncio.get_running_loop().call_later(_TIME_TO_CLEAN_UP, cancel_the_effects)
    await asyncio.wait([task, *in_flight], timeout=_TIME_TO_CLEAN_UP)


def _runs_in_turn(agent: Agent[..., Any]) -> bool:
    return bool(agent.served_contract.ordered_by or agent.served_contract.schedule)


class _Invocation:
    """One call of a handler. Its time counts from its own start to its own end, however late the event loop is."""

    ending: Result | Failure | None = None
    """The task has no result if it is cancelled just as the handler returns, so this keeps it."""
    _give_up_at = math.inf
    _stalled_before = 0.0
    _stalled_when_resumed: float | None = None
    _ended_at: float | None = None

    def __init__(self, agent: Agent[..., Any], host: StepHost) -> None:
        self._agent, self._host = agent, host

    def time_left(self) -> float:
        return self._give_up_at - (self._ended_at or self._now())

    def _now(self, stalled: float | None = None) -> float:
        """The handler's clock leaves out the time in which another handler kept the whole process from running."""
        stalled = self._host.stalls.total if stalled is None else stalled
        return self._host.time_at_work() - min(stalled - self._stalled_before, _MOST_TIME_LEFT_OUT)

    @types.coroutine
    def _noting_stalls(self, work: Awaitable[Any]) -> Generator[Any, Any, Any]:
        """Await a handler. A stall that began after it was last resumed is its own doing, and so counts."""
        steps: Any = work.__await__()
        resume, given = steps.send, None
        while True:
            self._stalled_when_resumed = self._host.stalls.total
            try:
                awaited = resume(given)
            except StopIteration as end:
                return end.value
            try:
                resume, given = steps.send, (yield awaited)
            except BaseException as error:
                resume, given = steps.throw, error

    async def run(self, arguments: dict[str, Any], context: Context | None) -> Result | Failure:
        agent, signature = self._agent, self._agent.signature
        OWN_RUN.set(self._host.attachments)
        if context:
            context._variables = contextvars.copy_context()
        if agent.timeout:
            self._stalled_before = self._host.stalls.total
            self._give_up_at = self._now() + agent.timeout
        try:
            if signature.resources:
                arguments = arguments | await self._host.clients.resources.values_of(signature.resources)
            call = bound_handler(agent, arguments, context)
            returned = call() if agent.is_async else await in_thread(partial(self._in_its_thread, call), agent.name)
            if inspect.isawaitable(returned):
                self._ended_at = None
                returned = await (self._noting_stalls(returned) if agent.timeout else returned)
            self.ending = Result(checked_output(signature, returned), context._emitted if context else [])
        except BaseException as error:  # A handler's sys.exit() ends its step, not the service.
            if asyncio.current_task() in _abandoned:
                return Failure.of(Timeout())
            self.ending = _without_secrets(_failure(agent, error, self._host.short_run_id))
        if agent.timeout and not self._ended_at:
            self._ended_at = self._now(self._stalled_when_resumed)
        if context:
            # A plain tool that has passed its own timeout may never return. It is waited for only where order counts.
            threads = UNFINISHED.get() if self._host.may_be_undone or _runs_in_turn(agent) else None
            if (context._in_flight.tasks or threads) and self.time_left() >= 0:
                await self._outlast_the_effects(context, threads)
            context._in_flight.close()
        return self.ending

    async def _outlast_the_effects(self, context: Context, threads: Unfinished | None) -> None:
        """The handler's clock goes on meanwhile. Without a timeout, only the log tells of an effect that never ends."""
        self._ended_at = None
        note = "%s has ended in run %.200r, and its step still waits for a ctx.once, a tool or a write that it began."
        warning = asyncio.get_running_loop().call_later(
            _PATIENCE_WITH_AN_EFFECT, logger.warning, note, self._agent.name, self._host.short_run_id
        )
        try:
            await context._in_flight.outlast()
            await wait_for_all(threads or set())
        finally:
            warning.cancel()
        self._ended_at = self._now()

    def _in_its_thread(self, call: Callable[[], Any]) -> Any:
        try:
            return call()
        finally:
            self._ended_at = self._now()


def bound_handler(agent: Agent[..., Any], arguments: dict[str, Any], context: Context | None) -> partial[Any]:
    """Return a handler with its arguments in place. `arguments` has all of them but the context, by name."""
    signature = agent.signature
    named = arguments | {signature.context: context} if signature.context else arguments.copy()
    positional = list(map(named.pop, signature.positional))
    return partial(agent.handler, *positional, **named)


def checked_output(signature: Signature, returned: object) -> tuple[EventType, bytes] | None:
    """Return the type and JSON of what a handler has returned. Raises InvalidOutput."""
    if returned is None and signature.may_return_none:
        return None
    return checked(returned, signature.outputs, "returned", "its signature")


def why_undeclared(agent: Agent[..., Any], error: AgentError, failure: Failure) -> UndeclaredError | None:
    """Return the error that a step fails with instead, if its handler has raised one that is not in its contract."""
    declared = (known.code for known in agent.served_contract.errors)
    if failure.code in BUILT_IN or failure.code in declared or isinstance(error, RemoteFailure):
        return None
    name = type(error).__name__
    return UndeclaredError(
        f"{failure.code or name} is not in the contract; add {name} to errors=. It said: {failure.reason}"
    )


def _without_secrets(ending: Failure) -> Failure:
    """A flow's question to a person is business data, though it is stored as a failure is."""
    in_text, in_detail = (conceal, conceal) if ending.code == ANSWER_NEEDED else (redact, redact_detail)
    short = ending.reason_without_detail and in_text(ending.reason_without_detail)
    return ending.model_copy(
        update={"reason": in_text(ending.reason), "reason_without_detail": short, "detail": in_detail(ending.detail)}
    )


def _failure(agent: Agent[..., Any], error: BaseException, run_id: str) -> Failure:
    while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
        error = error.exceptions[0]
    if isinstance(error, AgentError):
        with contextlib.suppress(Exception):  # Its message or detail cannot be stored: a fault like any other.
            failure = Failure.of(error)
            failure.model_dump_json()
            if (undeclared := why_undeclared(agent, error, failure)) is None:
                return failure
            detail = {"code": failure.code, **failure.detail}
            return Failure.of(undeclared).model_copy(
                update={"detail": detail, "quotes_exception": failure.quotes_exception}
            )
    # The traceback may show secrets, and every team can read the log: it goes to this service's own output.
    logger.error("%s raised an exception in run %.200r", agent.name, run_id, exc_info=error)
    return unhandled(error)


def unhandled(error: BaseException) -> Failure:
    """Return the failure of a step whose handler has raised an exception that has no code."""
    frame = traceback.extract_tb(error.__traceback__)[-1:]
    place = "".join(f" (at {Path(last.filename).name}:{last.lineno})" for last in frame)
    failure = Failure.of(UnhandledException("".join(traceback.format_exception_only(error)).strip() + place))
    return failure.model_copy(update={"exception_type": _type_name(type(error))})


def _type_name(kind: type[BaseException]) -> str:
    """Name an exception's class as a traceback does."""
    is_plain = kind.__module__ in ("builtins", "__main__")
    return storable(kind.__qualname__ if is_plain else f"{kind.__module__}.{kind.__qualname__}")
