"""This module runs blocking code in threads, so that it does not hold up the event loop."""

from __future__ import annotations

import asyncio
import contextvars
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")

_unfinished: set[asyncio.Task[Any]] = set()


async def in_thread(call: Callable[[], Any], name: str) -> Any:
    """Run `call` in a new daemon thread and return its result.

    No pool is used, because a call that never returns must block neither the next step nor the process's exit.
    """
    future: Future[tuple[Any, BaseException | None]] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result((call(), None))
        except BaseException as error:  # Pass the error as a value, since a future cannot hold StopIteration.
            future.set_result((None, error))

    threading.Thread(target=contextvars.copy_context().run, args=[run], name=name, daemon=True).start()
    returned, error = await asyncio.wrap_future(future)
    if error:
        raise error
    return returned


async def to_the_end(work: Coroutine[Any, Any, T]) -> T:
    """Await `work`, and let it finish even if the caller is cancelled.

    A thread cannot be cancelled, so the coroutine that waits for it and stores its result must not be either.
    """
    _unfinished.add(task := asyncio.create_task(work))
    task.add_done_callback(_unfinished.discard)
    return await asyncio.shield(task)
