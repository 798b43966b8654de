"""This module imports nothing from handfast, so a process that runs an earlier release can use it too."""

import asyncio
import inspect
import time


async def until(check, timeout=60):
    """Wait for a condition, and return its value."""
    give_up = time.monotonic() + timeout
    while True:
        value = check()
        if value := await value if inspect.isawaitable(value) else value:
            return value
        assert time.monotonic() < give_up, f"never true: {inspect.getsource(check).strip()}"
        await asyncio.sleep(0.03)
