"""This module limits the work that a check of schemas may do.

Work is counted in steps and never in seconds, so that a check gives up at the same place on every machine. Code that
may do much work calls `spend`, and whoever started the check catches `Exhausted`. A step is weighed to take a few
microseconds.
"""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Iterator
from contextvars import ContextVar


class TooLarge(Exception):
    """One part of a schema is too large or too deep to be checked."""


class Exhausted(TooLarge):
    """The budget is spent, so no other part can be checked either."""


class Budget:
    def __init__(self, steps: int) -> None:
        self.steps, self.spent = steps, 0
        self.paid_for: set[Hashable] = set()

    @property
    def left(self) -> int:
        return max(self.steps - self.spent, 0)


_CURRENT: ContextVar[Budget | None] = ContextVar("budget", default=None)


@contextlib.contextmanager
def limit(steps: int) -> Iterator[Budget]:
    """Allow the code inside this many steps, or as many as an enclosing limit has left. They count towards both."""
    outer = _CURRENT.get()
    budget = Budget(min(steps, outer.left) if outer else steps)
    token = _CURRENT.set(budget)
    try:
        yield budget
    finally:
        _CURRENT.reset(token)
        if outer:
            outer.spent += min(budget.spent, budget.steps)


def spend(steps: int = 1) -> None:
    """Count some work. Outside any limit, this does nothing."""
    if budget := _CURRENT.get():
        budget.spent += steps
        if budget.spent > budget.steps:
            raise Exhausted


def count(steps: int) -> None:
    """Count work that must finish even if the budget is spent. The next call of `spend` raises instead."""
    if budget := _CURRENT.get():
        budget.spent += steps


def spend_once(result: Hashable, steps: int) -> None:
    """Count the work of a cached result once in each budget, so that the count does not depend on the cache's state."""
    if (budget := _CURRENT.get()) and result not in budget.paid_for:
        budget.paid_for.add(result)
        spend(steps)
    spend()
