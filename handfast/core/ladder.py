"""Which rung a failure leads to: a pure function of the ladder and the step's journal."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from handfast.contracts import expressions
from handfast.contracts.contract import ErrorSpec
from handfast.contracts.declarations import LONGEST_DURATION
from handfast.contracts.errors import Failure
from handfast.contracts.policies import Escalate, Retry, Rung
from handfast.contracts.schema.json_schema import with_numbers
from handfast.core.facts import Fact, digest
from handfast.core.journal import DUE, ESCALATION, is_wait


class Climb(NamedTuple):
    rung: Rung
    key: str
    """Names the rung in the journal by its kind, so that counts survive a deploy that adds another kind of rung."""
    wait: float | None
    doubt: str | None
    """Why its condition had no answer. It then applies: better to ask a person needlessly than to skip one."""


def climb(error: ErrorSpec, failure: Failure, journal: Sequence[Fact], step: str) -> Climb | None:
    """The first rung that applies and is not spent, or None if the step is to fail. Each code has its own counts."""
    waits = [fact for fact in journal if is_wait(fact) and fact.attributes.get("code") == failure.code]
    uses = Counter(wait.attributes.get("rung") for wait in waits)
    # A person who says "retry" is asked again if that fails. Only silence spends an escalation.
    expired = {
        wait.attributes.get("rung")
        for wait, following in pairwise(journal)
        if (wait.address.verb, following.address.verb) == (ESCALATION, DUE) and wait in waits
    }
    ordinals = Counter[str]()
    for rung in error.ladder:
        ordinals[rung.rung] += 1
        key = f"{rung.rung}{ordinals[rung.rung]}"
        doubt = None
        try:
            if rung.when and not holds(rung.when, error, failure.detail):
                continue
        except expressions.ExpressionError as problem:
            doubt = f"when={rung.when!r} has no answer ({problem})"
        if isinstance(rung, Retry):
            if uses[key] < rung.attempts - 1:
                return Climb(rung, key, _backoff(rung, uses[key], failure, _chance(step, len(journal))), doubt)
        elif key not in (expired if isinstance(rung, Escalate) else uses):
            return Climb(rung, key, rung.within, doubt)
    return None


def holds(condition: str, error: ErrorSpec, detail: dict[str, Any]) -> bool:
    answer = expressions.evaluate(condition, with_numbers(detail, error.detail, error.detail))
    if not isinstance(answer, bool):
        raise expressions.ExpressionError("it is neither true nor false")
    return answer


def _backoff(rung: Retry, retries_made: int, failure: Failure, chance: float) -> float:
    stretch = 1 + rung.jitter * chance
    if failure.retry_after is not None:
        return min(failure.retry_after * stretch, LONGEST_DURATION.total_seconds())
    grown = rung.delay * rung.backoff ** min(retries_made, 100)
    # Room is left under the cap, so that waits that have reached it are still spread out.
    return min(max(min(grown, rung.max_delay / (1 + rung.jitter)), rung.delay) * stretch, rung.max_delay)


def _chance(step: str, position: int) -> float:
    """From 0 to 1: different for each wait, and the same on every replica."""
    return int(digest(step, str(position))[:8], 16) / 16**8
