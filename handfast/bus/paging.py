"""This module fills a page of results from a stream of candidates, each of which takes a few reads to check."""

from __future__ import annotations

import asyncio
import sys
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable
from contextlib import aclosing
from typing import TypeVar

from handfast.contracts.exceptions import UsageError

T = TypeVar("T")
R = TypeVar("R")

_CHECKS_AT_ONCE = 25


async def batches(
    candidates: AsyncGenerator[T], check: Callable[[T], Awaitable[R | None]], limit: int | None = None
) -> AsyncGenerator[R]:
    """Yield the first `limit` results of `check` that are not None, in order.

    Candidates are checked concurrently, in batches that are never larger than the number of results still wanted.
    """
    if limit is not None and limit < 1:
        raise UsageError(f"the limit is {limit}, and must be 1 or more.")
    wanted = limit or sys.maxsize
    async with aclosing(candidates):
        while batch := [
            one for _ in range(min(_CHECKS_AT_ONCE, wanted)) if (one := await anext(candidates, None)) is not None
        ]:
            for result in await asyncio.gather(*map(check, batch)):
                if result is not None:
                    wanted -= 1
                    yield result


async def checked_in_batches(
    candidates: AsyncGenerator[T], check: Callable[[T], Awaitable[R | None]], limit: int | None = None
) -> list[R]:
    return [result async for result in batches(candidates, check, limit)]


async def each(items: Iterable[T]) -> AsyncGenerator[T]:
    for item in items:
        yield item


async def head(items: AsyncGenerator[T], most: int | None) -> AsyncGenerator[T]:
    """Yield the first `most` items, or all of them if `most` is None."""
    async with aclosing(items):
        async for item in items:
            yield item
            if most is not None and not (most := most - 1):
                return
