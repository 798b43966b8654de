"""Finds the newest runs without scanning the log, which can only be walked forwards."""

from __future__ import annotations

from contextlib import aclosing

from handfast.bus.facts import OUT, ROOT, Fact, matching
from handfast.bus.log import Log

_FACTS_IN_A_TYPICAL_RUN = 8


async def newest_roots(log: Log, limit: int, before: int | None = None) -> list[Fact]:
    """Up to `limit` roots, newest first, from those stored before sequence `before`."""
    first, last = await log.stream.bounds()
    end = last if before is None else before - 1
    width = limit * _FACTS_IN_A_TYPICAL_RUN
    roots: list[Fact] = []
    while len(roots) < limit and end >= max(first, 1):
        start = max(end - width + 1, first, 1)
        found = await _roots_between(log, start, end, at_most=limit * _FACTS_IN_A_TYPICAL_RUN)
        if found is None:
            width //= 2
        else:
            roots += reversed(found)
            end, width = start - 1, width * 2
    return roots[:limit]


async def _roots_between(log: Log, start: int, end: int, at_most: int) -> list[Fact] | None:
    """None if there are too many, so that a narrower window is quicker."""
    found = []
    async with aclosing(log.walk(matching(kind=OUT, agent=ROOT), start, end)) as roots:
        async for root in roots:
            found.append(root)
            if len(found) > at_most:
                return None
    return found
