"""Fills a page from a stream of candidates, each of which takes a few reads to check."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from typing import TypeVar

from handfast.contracts.exceptions import UsageError

T = TypeVar("T")
R = TypeVar("R")

_CHECKS_AT_ONCE = 25


async def checked_in_batches(
    candidates: AsyncGenerator[T], check: Callable[[T], Awaitable[R | None]], limit: int | None = None
) -> list[R]:
    """The first `limit` results that are not None, in order."""
    if limit is not None and limit < 1:
        raise UsageError(f"the limit is {limit}, and must be 1 or more.")
    results: list[R] = []
    batch: list[T] = []

    async def flush() -> None:
        results.extend(result for result in await asyncio.gather(*map(check, batch)) if result is not None)
        batch.clear()

    async with aclosing(candidates):
        async for candidate in candidates:
            batch.append(candidate)
            if len(batch) == _CHECKS_AT_ONCE or len(results) + len(batch) == limit:
                await flush()
            if len(results) == limit:
                break
    await flush()
    return results


async def batches(candidates: AsyncGenerator[T], check: Callable[[T], Awaitable[R | None]]) -> AsyncGenerator[R]:
    """As `checked_in_batches`, for more results than should be held at once."""
    async with aclosing(candidates):
        while batch := [one for _ in range(_CHECKS_AT_ONCE) if (one := await anext(candidates, None)) is not None]:
            for result in await asyncio.gather(*map(check, batch)):
                if result is not None:
                    yield result


async def head(items: AsyncGenerator[T], most: int | None) -> AsyncGenerator[T]:
    """The first so many, or with None all."""
    async with aclosing(items):
        async for item in items:
            yield item
            if most is not None and not (most := most - 1):
                return
