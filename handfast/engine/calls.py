"""Calls. A fallback, a `ctx.call`, a flow's node and an approval are each a step of its own, which outlives its caller.

The caller stores a request, which holds the input, and the called agent stores its outcome as a reply. An agent that
speaks only the wire protocol's format 1 is called with two facts instead: the input, and a `Call` in its own journal.
"""

from __future__ import annotations

import asyncio
import itertools
from collections.abc import Iterable

from handfast.bus.client import Bus
from handfast.bus.follow import LiveView
from handfast.bus.log import Log, Written
from handfast.contracts.declarations import spoken
from handfast.contracts.errors import CallFailed, Failure
from handfast.contracts.events import EventType
from handfast.contracts.policies import Escalate
from handfast.core.bodies import CallDetail, Order
from handfast.core.catalog import Catalog
from handfast.core.effects import Claim, Effect
from handfast.core.encoding import draft, label_of
from handfast.core.entries import Call, Fact, Output, Request, Started, Wait
from handfast.core.facts import (
    ANSWER,
    ASK,
    CALL,
    KEYED,
    NOTE,
    TO,
    WAIT,
    Address,
    addressed,
    beside,
    call_step_id,
    digest,
    input_id,
    matching,
)
from handfast.core.step import Step
from handfast.engine.journal import read_journal
from handfast.engine.slots import Slot
from handfast.engine.stops import stop_with_its_calls
from handfast.llm.host import Answered

_LONGEST_QUIET = 20.0
_REQUEST_LABEL = label_of(Request(), 0)
_CALLER_HAS_ENDED = "the step that asked has ended"


def callers_of(step: Step) -> str:
    """Return the chain of callers for a request that this step makes."""
    before = step.call.callers.split(",") if step.call and step.call.callers else []
    return ",".join(dict.fromkeys([*before, step.agent]))


def request_address(caller: Step, callee: str, step_id: str) -> Address:
    """Return where a request is stored beside the caller's journal. It is the same in each of its generations."""
    token = beside(caller.identity, KEYED, step_id)
    return Address(caller.run, addressed(CALL, callee), caller.agent, token, _REQUEST_LABEL)


def draft_requests(caller: Step, requests: Iterable[tuple[Request, bytes]]) -> list[Fact]:
    inherited = caller.cause.child_attributes(locating=True)
    return [draft(request_address(caller, one.callee, one.step), one, data, inherited) for one, data in requests]


async def store_input(log: Log, caller: Step, identity: str, sent: Answered) -> Fact:
    """Store the input of a call by itself, for an agent that cannot read a request."""
    address = Address(caller.run, ASK, caller.agent, input_id(identity), sent.type.name)
    entry = Output(type=sent.type.name, version=sent.type.version)
    return (await log.append(draft(address, entry, sent.data, caller.cause.child_attributes()))).fact


async def call_fallback(log: Log, catalog: Catalog, step: Step, token: str, call: Call, detail: CallDetail) -> None:
    """Give a step's own input to its fallback, whose name is last among the callers."""
    *callers, fallback = detail.callers
    cause = step.cause
    if isinstance(cause.entry, Request) and not catalog.reads_format_2(fallback):
        sent = Answered(EventType(cause.event_type, cause.event_version), await log.data(cause))
        cause = await store_input(log, step, call.identity, sent)
    await log.append(
        Step(fallback, cause, token).draft(TO, call, detail.model_copy(update={"callers": tuple(callers)}))
    )


class Caller:
    """Makes the calls of one attempt, and waits for their ends without holding a slot."""

    def __init__(self, bus: Bus, catalog: Catalog, step: Step, slot: Slot, attempt_id: str) -> None:
        self._bus, self._log, self._catalog = bus, bus.log, catalog
        self._step, self._slot, self._attempt_id = step, slot, attempt_id
        self._replies = bus.replies_to(step.agent)

    async def call(self, claim: Claim, agent: str, sent: Answered, within: float | None) -> Answered | None:
        """Raises CallFailed. A handler that has been told of the call's failure and makes it again gets a new try."""
        effect, identity, failures_told = claim.effect, claim.effect.id, claim.failures
        for number in itertools.count():
            pattern = Address(self._step.run, "*", agent, call_step_id(identity, number), "*")
            view = LiveView(self._log, pattern, _may_end_a_step)
            self._step.open_calls += 1
            is_a_request = self._step.is_fresh and self._catalog.reads_format_2(agent)
            try:
                if is_a_request:
                    self._replies.add(view)
                else:
                    view.listen()
                called = await self._begin(view, effect, number, sent)
                end = await self._end_of(called, view, within)
            finally:
                self._replies.remove(view)
                view.close()
            assert called.call_fact
            # A call that failed for an earlier attempt is made afresh. After a crash, it has still failed.
            # One that succeeded too late for an earlier attempt has had its effect, so its answer is taken.
            is_own = called.call is not None and called.call.attempt_id == self._attempt_id
            is_late = is_own and within is not None and end.at > called.call_fact.at + within
            if isinstance(end.entry, Output) and (failures_told or not is_late):
                break
            if is_own and (failures_told := failures_told - 1) < 0:
                raise await self._failed(called, within, is_late=is_late)
            if await self._keeps_its_event(called, effect):
                cause = called.cause
                sent = Answered(EventType(cause.event_type, cause.event_version), await self._log.data(cause))
        if not end.event_type:
            return None
        return Answered(EventType(end.event_type, end.event_version), await self._log.data(end), end)

    async def _keeps_its_event(self, failed: Step, effect: Effect) -> bool:
        """Return whether a call is made again with the event that it failed with, and not with the handler's new one.

        The callee goes on from what it has done, which would not fit another event.
        """
        if failed.call and failed.call.content == effect.content:  # A default factory may have changed the event.
            return True
        if (contract := self._catalog.contract(failed.agent)) and contract.flow:
            return True
        whole = (await self._log.tree(failed.run, self._catalog)).calls.get(failed.id)
        return whole is not None and whole.has_effects

    async def _begin(self, view: LiveView, effect: Effect, number: int, sent: Answered) -> Step:
        """Return the called step. An earlier attempt may have begun it, in either form."""
        step, agent, token, identity = self._step, view.pattern.agent, view.pattern.step, effect.id
        if not step.is_fresh:
            await view.sync()
            if request := await self._log.get(request_address(step, agent, token)):
                return Step(agent, request)
        if self._catalog.reads_format_2(agent) and not any(type(fact.entry) is Call for fact in view.facts):
            entry = Request(
                callee=agent,
                step=token,
                type=sent.type.name,
                version=sent.type.version,
                identity=identity,
                number=number,
                caller=step.id,
                callers=callers_of(step),
                attempt_id=self._attempt_id,
                content=effect.content,
                key=effect.key,
                scope=effect.scope,
                may_finish=step.is_finishing,
            )
            request, ours = await self._store(*draft_requests(step, [(entry, sent.data)]))
            view.is_stale = not ours
            return Step(agent, request)
        called = Step(agent, await store_input(self._log, step, identity, sent), token)
        call = Call(identity=identity, content=effect.content, key=effect.key, scope=effect.scope)
        await self._open(called, view, TO, call, CallDetail())
        return called

    async def _open(self, called: Step, view: LiveView, kind: str, call: Call, detail: CallDetail) -> None:
        call.caller, call.callers, call.attempt_id = self._step.id, callers_of(self._step), self._attempt_id
        first, ours = await self._store(called.draft(kind, call, detail))
        called.add(first)
        view.is_stale = not ours

    async def _store(self, call: Fact) -> Written:
        if self._slot.is_over:  # A task that the handler left behind must not act for an attempt that has ended.
            raise asyncio.CancelledError
        return await self._log.append(call)

    async def approve(self, key: str, rung: Escalate, asked: Failure) -> str | None:
        """Return None if a person approves, and otherwise why not."""
        step = self._step
        first = digest(step.identity, "approve", key)
        for number in itertools.count():
            approval = Step(step.agent, step.cause, call_step_id(first, number) if number else first)
            step.open_calls += 1
            with LiveView(self._log, approval.pattern, _may_end_a_step) as view:
                await self._open(approval, view, ANSWER, Call(approval=True), CallDetail(approval=rung, asked=asked))
                end = await self._end_of(approval, view, None)
            if not approval.stopped:
                break
            # An approval that was withdrawn from an earlier attempt is asked for afresh.
            if approval.call and approval.call.attempt_id == self._attempt_id:
                raise asyncio.CancelledError
        return (await self._log.failure(end)).reason if approval.failed else None

    async def _end_of(self, called: Step, view: LiveView, within: float | None) -> Fact:
        began = (called.call_fact or called.cause).at
        if self._step.end:  # It ended while the call was being stored.
            await stop_with_its_calls(self._bus, [called], Order(by=self._step.agent, reason=_CALLER_HAS_ENDED))
        async with self._slot.away():
            while True:
                await view.refresh()
                for fact in view.facts:
                    called.add(fact)
                if end := called.end:
                    self._step.open_calls -= 1
                    return end
                left = _LONGEST_QUIET if within is None else began + within - self._log.now()
                if left > 0:
                    await view.wait(min(left, _LONGEST_QUIET))
                else:
                    order = Order(by=self._step.agent, reason="the time limit passed")
                    await stop_with_its_calls(self._bus, [called], order)
                    if not called.end:  # Its run is cancelled, and it is left to finish.
                        await view.wait(_LONGEST_QUIET)

    async def _failed(self, called: Step, within: float | None, *, is_late: bool) -> CallFailed:
        agent = self._catalog.name_of(called.agent)
        if called.outcome and not is_late:
            return (await self._log.failure(called.outcome)).as_call_failed(agent)
        reason = f"{agent} did not answer within {spoken(within)}" if within else f"the call of {agent} was stopped"
        return CallFailed(reason, agent=agent, with_code="TIMEOUT" if within else "CANCELLED")


async def calls_made(log: Log, step: Step, agent: str) -> list[tuple[Call, Fact]]:
    """Return each call of an agent that a step has stored, in either form, with the fact that holds its input."""
    own = beside(step.identity, KEYED, "")
    requests, inputs = await asyncio.gather(
        log.addresses(matching(step.run, addressed(CALL, agent), step.agent, label=_REQUEST_LABEL)),
        log.read(matching(step.run, ASK, step.agent)),
    )
    found: list[tuple[Call, Fact]] = []
    for address in requests:
        if address.step.startswith(own) and (fact := await log.get(address)) and isinstance(fact.entry, Request):
            found.append((fact.entry, fact))
    for given in inputs.facts:
        if given.cause_id == step.cause.event_id:
            token = call_step_id(given.event_id.removesuffix(input_id("")), 0)
            call = await log.get(Address(step.run, TO, agent, token, label_of(Call(), 0)))
            found += [(call.entry, given)] if call and isinstance(call.entry, Call) else []
    return sorted(found, key=lambda one: one[1].seq)


def may_have_open_calls(step: Step) -> bool:
    """Return whether an attempt ended while a call was open, or crashed so that nobody knows."""
    for fact in step.journal:
        if type(fact.entry) is Started or (type(fact.entry) is Wait and fact.entry.has_open_calls):
            return True
    return step.open_calls > 0


async def stop_open_calls(bus: Bus, step: Step, until: Fact) -> None:
    """Stop the calls that any attempt at a step made before a fact of its journal, and that have not ended."""
    log, own = bus.log, beside(step.identity, KEYED, "")
    requests, others = await asyncio.gather(
        log.addresses(matching(step.run, agent=step.agent, label=_REQUEST_LABEL)),
        log.addresses(matching(step.run, label=label_of(Call(), 0))),
    )
    still_open = []
    for address in (*(address for address in requests if address.step.startswith(own)), *others):
        if (fact := await log.get(address)) is None or not isinstance(fact.entry, Call):
            continue
        is_own = fact.entry.caller == step.id
        if fact.seq > until.seq and not (is_own and step.stopped):  # A later attempt may have made that one.
            continue
        if isinstance(fact.entry, Request):
            called = Step(fact.entry.callee, fact)
        elif is_own and (cause := await log.cause_of(fact)):
            called = Step(address.agent, cause, address.step)
        else:
            continue
        await read_journal(log, called)
        if not called.outcome:  # One that is stopped counts, since a replica may have died before it stopped the rest.
            still_open.append(called)
    await stop_with_its_calls(bus, still_open, Order(by=step.agent, reason=_CALLER_HAS_ENDED))


def _may_end_a_step(address: Address) -> bool:
    return address.kind not in (NOTE, TO, WAIT)
