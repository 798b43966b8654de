"""What a step does next. `next_action` reads it from the journal, and `climb` chooses the rung after a failure.

Both are pure, and the engine's runner carries out what they return.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

from handfast.contracts import expressions as cel
from handfast.contracts.contract import Contract, ErrorSpec
from handfast.contracts.declarations import LONGEST_DURATION
from handfast.contracts.errors import Failure, WorkerCrashed
from handfast.contracts.policies import Escalate, Retry, Rung, Undo
from handfast.core.entries import ESCALATION, FALLBACK, Decided, Due, Fact, Started, Wait
from handfast.core.facts import digest
from handfast.core.step import Step


@dataclass(frozen=True)
class Finished:
    """The step has ended."""


@dataclass(frozen=True)
class KeepWaiting:
    until: float | None


@dataclass(frozen=True)
class Expire:
    """The wait has reached its due time, and nothing has answered it."""

    wait: Fact


@dataclass(frozen=True)
class Gather:
    """The join has yet to choose its inputs."""


@dataclass(frozen=True)
class Attempt:
    """Run the handler or, for a flow, advance it."""


@dataclass(frozen=True)
class CountCrash:
    """The last attempt began and never ended, so the step climbs the ladder for this failure."""

    failure: Failure


@dataclass(frozen=True)
class AskApproval:
    """The step is the approval of a tool call, and has yet to ask for it."""


@dataclass(frozen=True)
class ApplyDecision:
    wait: Fact
    decision: Fact


@dataclass(frozen=True)
class AskAgain:
    """What has answered the escalation is neither a person's decision nor its time limit, so it opens again."""

    wait: Fact


@dataclass(frozen=True)
class CollectFallback:
    """Adopt the fallback's outcome if that was stored in time and is valid, and otherwise go on to the next rung."""

    wait: Fact


@dataclass(frozen=True)
class NextRung:
    """No person answered the escalation in time."""

    wait: Fact
    expired_at: float


Action = (
    Finished
    | KeepWaiting
    | Expire
    | Gather
    | Attempt
    | CountCrash
    | AskApproval
    | ApplyDecision
    | AskAgain
    | CollectFallback
    | NextRung
)


def next_action(step: Step, contract: Contract, now: float) -> Action:
    """Only what was stored in time counts, so the answer is the same however long the agent was down."""
    if step.end or step.cancellation:
        return Finished()
    if contract.join and step.gathering:
        return Gather()
    if not step.journal:
        return Attempt()
    if wait := step.wait:
        return timer_action(wait, now)
    if isinstance(step.journal[-1].entry, Started):
        return CountCrash(Failure.of(WorkerCrashed()))
    prompt = step.prompt
    if prompt and (wait := step.answered_by(prompt)) and isinstance(wait.entry, Wait):
        if wait.entry.reason == FALLBACK:
            return CollectFallback(wait)
        if wait.entry.reason == ESCALATION:
            if _has_expired(wait, prompt):
                return NextRung(wait, min(prompt.at, wait.entry.due or prompt.at))
            return ApplyDecision(wait, prompt) if isinstance(prompt.entry, Decided) else AskAgain(wait)
    return AskApproval() if step.call and step.call.approval else Attempt()


def timer_action(wait: Fact, now: float) -> KeepWaiting | Expire:
    due = wait.entry.due if isinstance(wait.entry, Wait) else None
    return KeepWaiting(due) if due is None or now < due else Expire(wait)


def reminders_due(wait: Fact, now: float) -> int:
    """Return how many times an escalation is to have been announced again by now."""
    every = wait.entry.remind if isinstance(wait.entry, Wait) else None
    return int(max(now - wait.at, 0) // every) if every else 0


def is_in_time(fact: Fact, wait: Fact) -> bool:
    """Return whether the server stored a fact before a wait's limit."""
    return not isinstance(wait.entry, Wait) or wait.entry.due is None or fact.at <= wait.entry.due


def _has_expired(escalation: Fact, answer: Fact) -> bool:
    return isinstance(answer.entry, Due) or not is_in_time(answer, escalation)


class Climb(NamedTuple):
    """The rung that a failure leads to."""

    rung: Rung
    key: str
    """Names the rung in the journal by its kind, so that counts survive a deploy that adds another kind of rung."""
    wait: float | None
    doubt: str | None
    """Why the rung's condition had no answer. It then applies, since asking a person needlessly is the safer error."""


def climb(error: ErrorSpec, failure: Failure, step: Step) -> Climb | None:
    """Return the first rung that applies and is not spent, or None if the step fails. Each code has its own counts."""
    uses = Counter(
        fact.entry.rung for fact in step.journal if isinstance(fact.entry, Wait) and fact.entry.code == failure.code
    )
    # A person who says "retry" is asked again if that fails. Only silence spends an escalation.
    expired = {
        wait.entry.rung
        for wait, answer in pairwise(step.journal)
        if isinstance(wait.entry, Wait)
        and (wait.entry.reason, wait.entry.code) == (ESCALATION, failure.code)
        and _has_expired(wait, answer)
    }
    ordinals = Counter[str]()
    for rung in error.rungs:
        ordinals[rung.rung] += 1
        key = f"{rung.rung}{ordinals[rung.rung]}"
        doubt = None
        try:
            if rung.when and not holds(rung.when, error, failure.detail):
                continue
        except cel.ExpressionError as problem:
            doubt = f"when={rung.when!r} has no answer ({problem})"
        if isinstance(rung, Retry):
            if uses[key] < rung.attempts - 1:
                return Climb(rung, key, _backoff(rung, uses[key], failure, _chance(step)), doubt)
        elif isinstance(rung, Undo):
            # An undo cannot be taken back, so a condition that has no answer does not lead to one.
            if not (doubt or step.is_undoing):
                return Climb(rung, key, None, None)
        elif key not in (expired if isinstance(rung, Escalate) else uses):
            return Climb(rung, key, rung.within, doubt)
    return None


def leads_to_undo(contract: Contract, failure: Failure, step: Step) -> bool:
    return (climbed := climb(contract.error(failure.code), failure, step)) is not None and isinstance(
        climbed.rung, Undo
    )


def holds(condition: str, error: ErrorSpec, detail: dict[str, Any]) -> bool:
    answer = cel.evaluate(condition, cel.typing_for(error.detail)(detail).__getitem__)
    if not isinstance(answer, bool):
        raise cel.ExpressionError("it is neither true nor false")
    return answer


def _backoff(rung: Retry, retries_made: int, failure: Failure, chance: float) -> float:
    stretch = 1 + rung.jitter * chance
    if failure.retry_after is not None:
        return min(failure.retry_after * stretch, LONGEST_DURATION.total_seconds())
    grown = rung.delay * rung.backoff ** min(retries_made, 100)
    # Room is left under the cap, so that waits that have reached it are still spread out.
    return min(max(min(grown, rung.max_delay / (1 + rung.jitter)), rung.delay) * stretch, rung.max_delay)


def _chance(step: Step) -> float:
    """Return a number from 0 to 1 that is different for each wait, and the same on every replica."""
    return int(digest(step.token, str(step.length))[:8], 16) / 16**8
