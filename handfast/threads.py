"""This module runs blocking code in threads, so that it does not hold up the event loop."""

from __future__ import annotations

import asyncio
import contextvars
import threading
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any, TypeVar

T = TypeVar("T")

Unfinished = set[Future[Any] | asyncio.Task[Any]]

UNFINISHED: contextvars.ContextVar[Unfinished | None] = contextvars.ContextVar("unfinished", default=None)
"""This holds the current attempt's work that cannot be cancelled, for as long as that runs."""
_tasks: set[asyncio.Task[Any]] = set()


def track(work: Future[Any] | asyncio.Task[Any]) -> None:
    """Count work as the current attempt's until it ends."""
    if (unfinished := UNFINISHED.get()) is not None:
        unfinished.add(work)
        work.add_done_callback(unfinished.discard)


async def wait_for_all(unfinished: Unfinished) -> None:
    while running := [one for one in unfinished.copy() if not one.done()]:
        await asyncio.wait([asyncio.wrap_future(one) if isinstance(one, Future) else one for one in running])


def is_running(work: Future[Any] | asyncio.Task[Any]) -> bool:
    """Any thread may ask this. A task whose event loop is closed is never done, and yet does nothing more."""
    return not work.done() and (isinstance(work, Future) or not work.get_loop().is_closed())


@contextmanager
def containing_exits() -> Iterator[None]:
    """Raise SystemExit and KeyboardInterrupt inside a group, since asyncio stops its loop if either ends a task.

    `except Exception` does not catch the group either, and the step's failure names the exception inside it.
    """
    try:
        yield
    except (SystemExit, KeyboardInterrupt) as error:
        raise BaseExceptionGroup("the code tried to end the process", [error]) from None


async def contained(work: Coroutine[Any, Any, T]) -> T:
    with containing_exits():
        return await work


async def in_thread(call: Callable[[], Any], name: str) -> Any:
    """Run `call` in a new daemon thread and return its result.

    No pool is used, because a call that never returns must block neither the next step nor the process's exit.
    """
    future: Future[tuple[Any, BaseException | None]] = Future()
    future.set_running_or_notify_cancel()
    track(future)

    def run() -> None:
        try:
            future.set_result((call(), None))
        except BaseException as error:  # Pass the error as a value, since a future cannot hold StopIteration.
            future.set_result((None, error))

    threading.Thread(target=contextvars.copy_context().run, args=[run], name=name, daemon=True).start()
    returned, error = await asyncio.wrap_future(future)
    if isinstance(error, SystemExit | KeyboardInterrupt | GeneratorExit):  # See `containing_exits`.
        raise BaseExceptionGroup("the thread tried to exit", [error])
    if error:
        raise error
    return returned


async def to_the_end(work: Coroutine[Any, Any, T]) -> T:
    """Await `work`, and let it finish even if the caller is cancelled.

    A thread cannot be cancelled, so the coroutine that waits for it and stores its result must not be either.
    """
    _tasks.add(task := asyncio.create_task(contained(work)))
    task.add_done_callback(lambda _: work.close())  # The task may be cancelled before it starts the work.
    task.add_done_callback(_tasks.discard)
    track(task)
    return await asyncio.shield(task)
