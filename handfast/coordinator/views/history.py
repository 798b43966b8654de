"""A step's journal in words: each failed attempt, what was done about it, and who decided what."""

from __future__ import annotations

from handfast.bus.log import Log
from handfast.contracts.errors import InvalidInput
from handfast.coordinator.views.models import Moment, moment
from handfast.core import journal
from handfast.core.facts import FAILED, Fact
from handfast.core.journal import Decision, Order, Wait, due_of
from handfast.core.run import Step
from handfast.engine.outcomes import body, failure_of


async def history(log: Log, step: Step) -> list[Moment]:
    facts = [fact for generation in sorted(step.generations) for fact in step.generations[generation]]
    told = [
        await tell(log, fact, before)
        for fact, before in zip(facts, [None, *facts], strict=False)
        if fact is not step.outcome
    ]
    return list(filter(None, told))


async def tell(log: Log, fact: Fact, before: Fact | None) -> Moment | None:
    try:
        return await _tell(log, fact, before)
    except InvalidInput as error:
        return Moment(what="unreadable", time=moment(fact.at), reason=str(error))


async def _tell(log: Log, fact: Fact, before: Fact | None) -> Moment | None:
    verb, time = fact.address.verb, moment(fact.at)
    if fact.is_foreign:
        return Moment(what="failed", time=time, **(await failure_of(log, fact)).model_dump(include={"code", "reason"}))
    if verb in (journal.RETRY, journal.FALLBACK, journal.ESCALATION):
        wait, due = await body(log, fact, Wait), due_of(fact)
        return Moment(
            what=verb,
            time=time,
            code=wait.failure.code,
            reason=wait.failure.reason,
            note=wait.note,
            to=wait.target,
            until=None if due is None else moment(due),
            escalation=fact.attributes.get("escalation"),
        )
    if verb == journal.DECISION:
        decision = await body(log, fact, Decision)
        return Moment(what=verb, time=time, action=decision.action, by=decision.by, reason=decision.reason)
    if verb in (journal.REDRIVE, journal.STOPPED, journal.CANCELLED):
        order = await body(log, fact, Order)
        return Moment(what=verb, time=time, by=order.by, reason=order.reason)
    if verb == journal.DUE and before and before.address.verb not in (journal.RETRY, journal.SLEEP):
        return Moment(what="expired", time=time, reason=before.attributes.get("unusable"))
    if fact.address.label == FAILED:
        failure = await failure_of(log, fact)
        return Moment(what="failed", time=time, code=failure.code, reason=failure.reason)
    return None
