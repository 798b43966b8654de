"""The parts of a step's view that come from its facts: its history, its usage, its inputs and its outputs."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Sequence

from handfast.bus.log import Log
from handfast.contracts.errors import InvalidInput
from handfast.coordinator.views.models import Moment, Usage, moment
from handfast.core.bodies import Decision, Order, WaitDetail
from handfast.core.entries import (
    ESCALATION,
    FALLBACK,
    RETRY,
    SLEEP,
    TURN,
    UNDO,
    Decided,
    Due,
    Fact,
    Failed,
    Malformed,
    Memo,
    Redriven,
    Stopped,
    Wait,
)
from handfast.core.run import RunTree
from handfast.core.step import Step, latest_choice
from handfast.core.transition import is_in_time

LADDER_WAITS = (RETRY, FALLBACK, ESCALATION)


async def history(log: Log, step: Step) -> list[Moment]:
    """Return each failed attempt, what was done about it, and who decided what."""
    facts = [fact for generation in sorted(step.journals) for fact in step.journals[generation]]
    told = [
        await moment_of(log, fact, before)
        for fact, before in zip(facts, [None, *facts], strict=False)
        if fact is not step.outcome and not fact.entry.is_note
    ]
    return list(filter(None, told))


async def moment_of(log: Log, fact: Fact, before: Fact | None = None) -> Moment | None:
    try:
        return await _moment_of(log, fact, before)
    except InvalidInput as error:
        return Moment(what="unreadable", time=moment(fact.at), reason=str(error))


async def _moment_of(log: Log, fact: Fact, before: Fact | None) -> Moment | None:
    time, answered = moment(fact.at), before.entry if before and isinstance(before.entry, Wait) else None
    match entry := fact.entry:
        case Failed() | Malformed():
            failure = await log.failure(fact)
            return Moment(what="failed", time=time, code=failure.code, reason=failure.reason)
        case Wait() if entry.reason in (*LADDER_WAITS, UNDO):
            detail = await log.body(fact, WaitDetail)
            return Moment(
                what=entry.reason,
                time=time,
                code=detail.failure.code,
                reason=detail.failure.reason,
                note=detail.note,
                to=detail.target,
                until=None if entry.due is None else moment(entry.due),
                escalation=entry.escalation or None,
            )
        case Decided():
            decision = await log.body(fact, Decision)
            if before and not is_in_time(fact, before):
                return Moment(what="expired", time=time, reason=f"{decision.by} answered after the time limit")
            return Moment(what=entry.verb, time=time, action=decision.action, by=decision.by, reason=decision.reason)
        case Redriven() | Stopped():
            order = await log.body(fact, Order)
            return Moment(what=entry.verb, time=time, by=order.by, reason=order.reason)
        case Due() if answered and answered.reason not in (RETRY, SLEEP):
            return Moment(what="expired", time=time, reason=answered.unusable or None)
    return None


def memos_of(step: Step, topic: str) -> list[Fact]:
    """Return what a step's handler has stored on one topic, with that of its fallbacks and calls, in order."""
    memos = (memo for one in (step, *step.descendants) for memo in one.memos)
    found = (memo for memo in memos if isinstance(memo.entry, Memo) and memo.entry.topic == topic)
    return sorted(found, key=lambda memo: memo.seq)


def usage_of(facts: Iterable[Fact]) -> Usage | None:
    turns = [fact.entry for fact in facts if isinstance(fact.entry, Memo) and fact.entry.topic == TURN]
    if not turns:
        return None
    priced = [turn.nano_cost for turn in turns if turn.nano_cost is not None]
    return Usage(
        requests=len(turns),
        input_tokens=sum(turn.input_tokens for turn in turns),
        output_tokens=sum(turn.output_tokens for turn in turns),
        cost=sum(priced) / 1e9 if priced else None,
        unpriced_requests=len(turns) - len(priced),
        models=list(dict.fromkeys(turn.model for turn in turns if turn.model)),
    )


async def gathered_by(log: Log, tree: RunTree, journal: Sequence[Fact]) -> list[Fact]:
    """Return the events that a join chose besides its trigger."""
    if closed := latest_choice(journal):
        with contextlib.suppress(InvalidInput):
            chosen = (await log.closing(closed)).inputs.values()
            return [tree.events[event] for events in chosen for _, event, _ in events if event in tree.events]
    return []


def outputs_of(step: Step) -> list[Fact]:
    """Return the event that a step returned, and those that it emitted."""
    facts = filter(None, (step.outcome, *step.emitted))
    return [fact for fact in facts if fact.event_type and not fact.is_malformed]
