"""Runs blocking code beside the event loop."""

from __future__ import annotations

import asyncio
import contextvars
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any


async def in_thread(call: Callable[[], Any], name: str) -> Any:
    """A thread for each call, not a pool: one that never returns must block neither the next step nor the exit."""
    future: Future[tuple[Any, BaseException | None]] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result((call(), None))
        except BaseException as error:  # Passed as a value, since a future cannot hold StopIteration.
            future.set_result((None, error))

    threading.Thread(target=contextvars.copy_context().run, args=[run], name=name, daemon=True).start()
    returned, error = await asyncio.wrap_future(future)
    if error:
        raise error
    return returned
