"""Calls a handler once, and turns whatever it does into a result or a failure with a code."""

from __future__ import annotations

import asyncio
import contextlib
import inspect
import logging
import math
import traceback
from functools import partial
from pathlib import Path
from typing import Any

from handfast.agents.agent import Agent
from handfast.agents.context import Context, checked
from handfast.contracts.declarations import spoken
from handfast.contracts.errors import (
    BUILT_IN,
    AgentError,
    Failure,
    RemoteFailure,
    Timeout,
    UndeclaredError,
    UnhandledException,
    storable,
)
from handfast.engine.effects import StepHost
from handfast.engine.journal import Result
from handfast.telemetry.secrets import redact, redact_all, redact_record
from handfast.threads import in_thread

logger = logging.getLogger("handfast")
logger.addFilter(redact_record)

_TIME_TO_CLEAN_UP = 1.0
_abandoned: set[asyncio.Task[Any]] = set()


async def invoke(agent: Agent[..., Any], arguments: dict[str, Any], host: StepHost) -> Result | Failure:
    """Raises InvalidInput if the handler takes a context, and the run's id or metadata cannot be read."""
    context = await host.context(agent) if agent.signature.context else None
    timeout, clock = agent.timeout, host.time_at_work
    give_up_at = clock() + timeout if timeout else math.inf
    # A task of its own, so that a handler that ignores or raises a cancellation cannot take the runner with it.
    task = asyncio.get_running_loop().create_task(_attempt(agent, arguments, host, context))
    try:
        await asyncio.sleep(0)  # A handler that awaits nothing is then done, and needs no timer.
        while not task.done() and (left := give_up_at - clock()) > 0:
            await asyncio.wait([task], timeout=max(left, 0.01) if timeout else None)
        if task.done() and (not timeout or clock() <= give_up_at):  # It may have blocked the loop for longer.
            ending = task.result()
            return ending if isinstance(ending, Result) else _without_secrets(ending)
        return Failure.of(Timeout(f"the handler ran past its timeout of {spoken(timeout or 0)}"))
    finally:
        if context:
            context._stop()  # Tasks and threads that the handler has left behind make no more effects through it.
        if not task.done():
            task.cancel()
            _abandoned.add(task)
            task.add_done_callback(_abandoned.discard)
            await asyncio.wait([task], timeout=_TIME_TO_CLEAN_UP)


async def _attempt(
    agent: Agent[..., Any], arguments: dict[str, Any], host: StepHost, context: Context | None
) -> Result | Failure:
    signature = agent.signature
    named = arguments | {signature.context: context} if signature.context else arguments.copy()
    positional = list(map(named.pop, signature.positional))
    call = partial(agent.handler, *positional, **named)
    try:
        returned = call() if agent.is_async else await in_thread(call, agent.name)
        if inspect.isawaitable(returned):
            returned = await returned
        emitted = context._emitted if context else []
        if returned is None and signature.may_return_none:
            return Result(None, emitted)
        return Result(checked(returned, signature.outputs, "returned", "its signature"), emitted)
    except BaseException as error:  # A handler's sys.exit() ends its step, not the service.
        if asyncio.current_task() in _abandoned:
            return Failure.of(Timeout())
        return _failure(agent, error, host.short_run_id)


def _without_secrets(ending: Failure) -> Failure:
    short = ending.reason_without_detail and redact(ending.reason_without_detail)
    return ending.model_copy(
        update={"reason": redact(ending.reason), "reason_without_detail": short, "detail": redact_all(ending.detail)}
    )


def _failure(agent: Agent[..., Any], error: BaseException, run_id: str) -> Failure:
    while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
        error = error.exceptions[0]
    if isinstance(error, AgentError):
        with contextlib.suppress(Exception):  # Its message or detail cannot be stored: a fault like any other.
            failure = Failure.of(error)
            failure.model_dump_json()
            declared = (known.code for known in agent.served_contract.errors)
            if failure.code in BUILT_IN or failure.code in declared or isinstance(error, RemoteFailure):
                return failure
            name = type(error).__name__
            undeclared = UndeclaredError(
                f"{failure.code or name} is not in the contract; add {name} to errors=. It said: {failure.reason}"
            )
            detail = {"code": failure.code, **failure.detail}
            return Failure.of(undeclared).model_copy(
                update={"detail": detail, "quotes_exception": failure.quotes_exception}
            )
    # The traceback may show secrets, and every team can read the log: it goes to this service's own output.
    logger.error("%s raised an exception in run %.200r", agent.name, run_id, exc_info=error)
    frame = traceback.extract_tb(error.__traceback__)[-1:]
    place = "".join(f" (at {Path(last.filename).name}:{last.lineno})" for last in frame)
    failure = Failure.of(UnhandledException("".join(traceback.format_exception_only(error)).strip() + place))
    return failure.model_copy(update={"exception_type": _type_name(type(error))})


def _type_name(kind: type[BaseException]) -> str:
    """Name an exception's class as a traceback does."""
    is_plain = kind.__module__ in ("builtins", "__main__")
    return storable(kind.__qualname__ if is_plain else f"{kind.__module__}.{kind.__qualname__}")
