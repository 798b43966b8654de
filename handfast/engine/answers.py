"""Finds an answer that a step was given and never took. It stands for work that is done, and must not be done again.

A fallback may have succeeded after its time limit. Or the step, or its fallback, may have been stopped or abandoned
after a fallback or a person had answered it.
"""

from __future__ import annotations

import contextlib

from handfast.bus.log import Log
from handfast.contracts.errors import InvalidInput
from handfast.core.bodies import Decision
from handfast.core.entries import Decided, Fact, Progress, Request, Wait
from handfast.core.facts import call_step_id, fallback_step_id, step_token
from handfast.core.run import RunTree
from handfast.core.step import Step
from handfast.core.transition import is_in_time
from handfast.engine.journal import read_journal


async def unused_answer(log: Log, step: Step) -> Fact | Decision | None:
    """Return a fallback's outcome or a person's result, from a step's journal or those that it takes over from."""
    if step.journal and isinstance(step.journal[-1].entry, Progress | Request):
        return None  # A flow that is under way has looked before its first move.
    # A step looks further back before its first attempt, so the search ends at one that has made an attempt.
    if (answer := await _answer_in(log, step)) or step.attempts:
        return answer
    for token in _earlier_tokens(step):
        await read_journal(log, earlier := Step(step.agent, step.cause, token))
        if (answer := await _answer_in(log, earlier)) or earlier.attempts:
            return answer
    return None


async def who_answered(log: Log, tree: RunTree, step: Step) -> str | None:
    """Return the person or the fallback whose answer a step took. A name that only the step's agent gives is marked."""
    if not (name := step.outcome and step.outcome.output.answered_by):
        return None
    tries = [step] if step.is_owed else [one for one in tree.calls.values() if one.identity == step.identity]
    for other in (other for one in tries for other in (one, *one.descendants)):
        if other.kind == "fallback" and other.outcome and tree.name_of(other) == name:
            return name
        for fact in (fact for journal in other.journals.values() for fact in journal):
            with contextlib.suppress(InvalidInput):
                if isinstance(fact.entry, Decided) and (await log.body(fact, Decision)).by == name:
                    return name
    return f"{name} (unverified)"


def _earlier_tokens(step: Step) -> list[str]:
    if isinstance(request := step.cause.entry, Request) and step.call is request:
        return [call_step_id(request.series or request.identity, number) for number in range(request.number)][::-1]
    return [step_token(step.id, generation) for generation in range(step.generation)][::-1]


async def _answer_in(log: Log, step: Step) -> Fact | Decision | None:
    waits = [fact for fact in step.journal if isinstance(fact.entry, Wait)]
    decided = step.response_to(waits[-1]) if waits else None
    if decided and isinstance(decided.entry, Decided) and is_in_time(decided, waits[-1]):
        decision = await log.body(decided, Decision)
        if decision.action == "result":
            return decision
    for wait in reversed(waits):
        if isinstance(wait.entry, Wait) and wait.entry.fallback:
            await read_journal(log, fallback := Step(wait.entry.fallback, step.cause, fallback_step_id(wait.address)))
            if fallback.outcome and not fallback.failed:
                return fallback.outcome
            if answer := await _answer_in(log, fallback):
                return answer
    return None
