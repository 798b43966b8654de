"""Finds an answer that a step was given and never took. It stands for work that is done, and must not be done again.

That is the answer of a fallback or a person that a stop overtook, and the answer of a fallback that succeeded after
its time limit.
"""

from __future__ import annotations

from typing import NamedTuple

from handfast.bus.log import Log
from handfast.core.entries import Decided, Fact, Progress, Request, Wait
from handfast.core.facts import StepToken, call_step_id, fallback_step_id
from handfast.core.step import Step
from handfast.core.transition import ApplyDecision, is_in_time
from handfast.engine.journal import read_journal


class UnusedOutcome(NamedTuple):
    """A fallback has succeeded, and its caller has not looked at the answer."""

    outcome: Fact


Unused = UnusedOutcome | ApplyDecision


async def unused_answer(log: Log, step: Step) -> Unused | None:
    """Look in a step's journal before an attempt, and before its first in the journals that it takes over from."""
    if step.journal and isinstance(step.journal[-1].entry, Progress | Request):
        return None  # A flow that is under way has looked before its first move.
    if (answer := await _unused_in(log, step)) or step.attempts:
        return answer
    for token in _earlier_tokens(step):
        await read_journal(log, earlier := Step(step.agent, step.cause, token))
        if (answer := await _unused_in(log, earlier)) or earlier.outcome:
            return answer
    return None


def _earlier_tokens(step: Step) -> list[str]:
    if step.generation:
        return [str(StepToken(step.id, step.generation - 1))]
    if isinstance(request := step.cause.entry, Request):
        return [call_step_id(request.series or request.identity, number) for number in range(request.number)][::-1]
    return []


async def _unused_in(log: Log, step: Step) -> Unused | None:
    waits = [fact for fact in step.journal if isinstance(fact.entry, Wait)]
    for wait in reversed(waits):
        assert isinstance(wait.entry, Wait)
        was_overtaken = step.stopped and wait is waits[-1]
        if name := wait.entry.fallback:
            await read_journal(log, fallback := Step(name, step.cause, fallback_step_id(wait.address)))
            if (outcome := fallback.outcome) and not fallback.failed:
                if was_overtaken or not is_in_time(outcome, wait):
                    return UnusedOutcome(outcome)
            elif answer := await _unused_in(log, fallback):
                return answer
        decided = step.response_to(wait) if was_overtaken else None
        if decided and isinstance(decided.entry, Decided) and is_in_time(decided, wait):
            return ApplyDecision(wait, decided)
    return None
