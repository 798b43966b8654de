"""This module shares one budget of work among all the comparisons of an event type, and remembers their answers."""

from __future__ import annotations

import contextlib
import hashlib
import json
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, TypeVar

from handfast.contracts.schema.budget import count, limit

STEPS_FOR_A_TYPE = 1_500_000
STEPS_FOR_ANY_PAIR = 10_000
"""Each comparison has this many steps of its own, so ordinary models get a verdict however many pairs came before."""
_MOST_REMEMBERED = 2_000

T = TypeVar("T")


class _TypeCheck:
    """This holds the work that is left for one event type, and the answers that it has paid for."""

    def __init__(self) -> None:
        self.steps = STEPS_FOR_A_TYPE
        self.answers: dict[bytes, list[Any]] = {}


_TYPE_CHECK: ContextVar[_TypeCheck | None] = ContextVar("type_check", default=None)
_REMEMBERED: dict[bytes, tuple[list[Any], int]] = {}
"""These are the answers that no type's budget cut short, each with its cost."""


@contextlib.contextmanager
def one_type() -> Iterator[None]:
    """Make the calls of `misfits` and `guess_changes` inside share one budget of work, and pay for a repeat only once.

    When the budget is spent, a pair of large models is `unproven`. The budget is a count of steps, so the same calls in
    the same order have the same answers on every machine. A use inside another shares the outer one's budget.
    """
    outer = _TYPE_CHECK.get()
    _TYPE_CHECK.set(outer or _TypeCheck())
    try:
        yield
    finally:
        _TYPE_CHECK.set(outer)


def within_budget(inputs: object, answer: Callable[[], list[T]]) -> list[T]:
    """Answer a question at the cost of the event type that is being checked. Outside `one_type`, it has a whole budget.

    An answer from an earlier check costs what it did then, so that no verdict depends on what the process did before.
    `inputs` is all that the answer depends on, as JSON values and as objects that their `repr` describes.
    """
    question = hashlib.blake2b(json.dumps(inputs, default=repr).encode()).digest()
    check = _TYPE_CHECK.get() or _TypeCheck()
    if question not in check.answers:
        with limit(check.steps + STEPS_FOR_ANY_PAIR) as budget:
            if (known := _REMEMBERED.get(question)) and known[1] < budget.left:
                found = known[0]
                count(known[1])
            else:
                found = answer()
        if len(_REMEMBERED) >= _MOST_REMEMBERED:
            _REMEMBERED.clear()
        if budget.left:
            _REMEMBERED[question] = found, budget.spent
        check.answers[question], check.steps = found, min(check.steps, budget.left)
    return list(check.answers[question])
