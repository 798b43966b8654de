"""The runner adds one fact to a step's journal: it asks `next_action` what to do, does that, and stores the result.

Agents, joins and flows differ only in their `Decider`, which says what an attempt is. Ladders, fallbacks, people's
decisions and outcomes are the same for all of them, and are here.
"""

from __future__ import annotations

import contextlib
import logging
import time
from collections.abc import Collection
from typing import Any, Protocol

from handfast.agents.agent import Agent
from handfast.agents.context import checked
from handfast.bus.client import Bus
from handfast.bus.pull import make_way
from handfast.contracts.errors import (
    ANSWER_NEEDED,
    AgentError,
    ApprovalRequired,
    CircuitOpen,
    Failure,
    InvalidOutput,
    Rejected,
    quotes_exception,
    storable,
)
from handfast.contracts.events import Event, EventType, type_of
from handfast.contracts.exceptions import MOST_PROBLEMS_SHOWN, Refusal
from handfast.contracts.policies import Escalate, Fallback, Undo
from handfast.core import transition
from handfast.core.bodies import CallDetail, Decision, Order, ReplyLocation, WaitDetail
from handfast.core.entries import (
    ESCALATION,
    FALLBACK,
    RETRY,
    UNDO,
    Call,
    Fact,
    Failed,
    Outcome,
    Replied,
    Request,
    Stopped,
    Wait,
)
from handfast.core.facts import ANSWER, STOP, digest, escalation_id, fallback_step_id
from handfast.core.step import Step, draft_answer, reply_label
from handfast.core.transition import Climb, climb, is_in_time, leads_to_undo, next_action
from handfast.engine import spans
from handfast.engine.admission import Denied
from handfast.engine.announcements import announce
from handfast.engine.answers import unused_answer
from handfast.engine.calls import call_fallback, callers_of
from handfast.engine.cancellation import cancel_run
from handfast.engine.journal import (
    Result,
    append,
    draft_outcome,
    index_malformed,
    keep_attachments,
    read_journal,
    relay,
    remove_from_the_inbox,
    with_blobs,
)
from handfast.engine.overruns import Overruns
from handfast.engine.slots import Isolation
from handfast.engine.stops import RunCancelled, Stops, stop_step, stop_with_its_calls
from handfast.llm.clients import Clients
from handfast.registry.reader import Reader
from handfast.registry.store import Registry
from handfast.telemetry import metrics, traces
from handfast.telemetry.place import PLACE, Place
from handfast.telemetry.secrets import redact
from handfast.telemetry.traces import NO_SPAN, Span

logger = logging.getLogger("handfast")

_QUESTIONS = (ApprovalRequired.__error_code__, ANSWER_NEEDED)
"""The codes with which a step that has met no trouble asks a person."""
_NO_DECISION = (
    "its answer was not stored as a person's decision. If a client of release 0.2.0 gave it, upgrade that client"
)


Attempted = Result | Failure | Fact | Denied | None
"""How an attempt ends. A fact is the draft of a wait of the decider's own, and None leaves the step as it is."""


class Decider(Protocol):
    agent: Agent[..., Any]

    async def agent_for(self, step: Step) -> Agent[..., Any]:
        """Return the agent whose contract and output types apply to a step."""

    async def attempt(self, agent: Agent[..., Any], step: Step, again: bool) -> Attempted:
        """Do a step's work, as the agent that `agent_for` has named."""

    async def follow_up(self, step: Step, response: Fact, again: bool) -> None:
        """Do what must follow from a wait or an end, before any fallback is called or told.

        With `again`, a replica may have died part of the way.
        """


class Runner:
    """A service has one runner, with the parts that all its agents share."""

    def __init__(self, bus: Bus, registry: Registry, clients: Clients, process: str, accepted: Collection[str]) -> None:
        self.bus, self.log, self.registry, self.clients = bus, bus.log, registry, clients
        self.reader, self.isolation = Reader(bus.log, registry, accepted=accepted), Isolation()
        self.stops = Stops(bus, registry.catalog)
        self.overruns = Overruns(bus, process)

    async def respond(self, decider: Decider, step: Step, prompt: Fact | None, *, again: bool) -> Denied | None:
        """Respond to a prompt, or to the step's input, unless a replica has. Then do what must follow from that.

        The delivery may be acknowledged once this returns None. Raises Overtaken if another replica wrote first.
        """
        cause, name = step.cause, decider.agent.name
        PLACE.set(Place(cause.short_run_id, name, step.id, traces.trace_id(cause.attributes)))
        response = step.response_to(prompt)
        was_answered = response is not None
        with NO_SPAN if response else spans.attempt_at(step, name) as span:
            if response is None:
                move = await _Response(self, await decider.agent_for(step), step).draft(decider, again)
                if not isinstance(move, Fact):
                    if move:
                        span.drop()
                    return move
                make_way()
                response = await append(self.bus, step, move)
                if metrics.instruments or span is not NO_SPAN:
                    _report(name, step, prompt, response, span)
            await decider.follow_up(step, response, again or was_answered)
            await self._follow_up(step, prompt, response)
        return None

    async def _follow_up(self, step: Step, prompt: Fact | None, response: Fact) -> None:
        """Do what must not be lost if this replica dies now. All of it is safe to do twice."""
        entry = response.entry
        if response.is_malformed:
            return await self._report_malformed(step, response)
        if isinstance(entry, Outcome):
            await relay(self.log, step, response, self.stops.is_cancelled)
            if (call := step.call_fact) and step.kind == "fallback":
                await self._answer_the_caller(call, response)
        elif isinstance(entry, Wait) and entry.reason == UNDO:
            await self._cancel_the_run(step, response)
        elif isinstance(entry, Wait) and await self._has_finished_in_vain(step, response):
            await stop_step(self.bus, step, Order(by=step.agent, reason="the run was cancelled"))
        elif isinstance(entry, Wait) and entry.fallback:
            await self._call_fallback(step, response, entry.fallback)
        elif isinstance(entry, Wait) and entry.reason == ESCALATION:
            await announce(self.bus, self.registry.catalog, step, response)
        if prompt and (wait := step.answered_by(prompt)):
            await remove_from_the_inbox(self.bus.table, wait)
        return None

    async def _cancel_the_run(self, step: Step, wait: Fact) -> None:
        failure, catalog = (await self.log.body(wait, WaitDetail)).failure, await self.registry.refresh()
        why = failure.code if failure.may_quote_exception else storable(f"{failure.code}: {failure.reason}")
        await read_journal(self.log, step)
        if step.wait or await self.log.is_cancelled(step.run):  # Otherwise its caller has given up on it meanwhile.
            with contextlib.suppress(Refusal):
                await cancel_run(self.bus, catalog, step.run, Order(by=catalog.name_of(step.agent), reason=why))

    async def _has_finished_in_vain(self, step: Step, wait: Fact) -> bool:
        """Return whether a cancellation has left an attempt to finish, and the attempt has failed."""
        return step.may_have_finished(wait) and await self.log.is_cancelled(step.run)

    async def _report_malformed(self, step: Step, message: Fact) -> None:
        logger.warning("%s: a foreign message has failed its step in run %s. Redrive it.", step.agent, step.run)
        await index_malformed(self.bus.table, [message])
        if isinstance(step.call, Request):  # A flow hears of its calls only through their replies.
            failure = await self.log.failure(message)
            await self.log.append(await draft_outcome(self.log, step, failure, Outcome()), message.seq)

    async def _call_fallback(self, step: Step, wait: Fact, fallback: str) -> None:
        nth = sum(
            isinstance(one.entry, Wait) and bool(one.entry.fallback) for one in step.journal if one.seq <= wait.seq
        )
        callers = (*await self.callers(step), fallback)
        detail = CallDetail(wait=wait.address, wait_seq=wait.seq, label=reply_label(nth), callers=callers)
        call = Call(
            identity=digest(step.identity, fallback), callers=callers_of(step), may_finish=step.may_have_finished(wait)
        )
        await call_fallback(self.log, self.registry.catalog, step, fallback_step_id(wait.address), call, detail)

    async def callers(self, step: Step) -> tuple[str, ...]:
        """Return the agents that have fallen back, one to the next, as far as this step's own."""
        call = step.call_fact if step.kind == "fallback" else None
        return (*((await self.log.body(call, CallDetail)).callers if call else ()), step.agent)

    async def _answer_the_caller(self, call: Fact, outcome: Fact) -> None:
        detail = await self.log.body(call, CallDetail)
        if detail.wait and (wait := await self.log.get(detail.wait._replace(run=call.address.run), detail.wait_seq)):
            location = ReplyLocation(answer=outcome.address, seq=outcome.seq)
            await self.log.append(draft_answer(wait, ANSWER, Replied(), location, detail.label), wait.seq)


class _Response:
    """Works out the draft of one step's next wait or outcome."""

    def __init__(self, runner: Runner, agent: Agent[..., Any], step: Step) -> None:
        self._runner, self._log, self._agent, self._step = runner, runner.log, agent, step
        self._contract = agent.served_contract
        self._began = time.monotonic()
        self._fields = Outcome(contract=self._contract.digest)

    async def draft(self, decider: Decider, again: bool) -> Fact | Denied | None:
        step = self._step
        action = next_action(step, self._contract, self._log.now())
        try:
            if not isinstance(action, transition.Finished) and await self._runner.stops.is_cancelled(step):
                raise RunCancelled
            match action:
                case transition.Attempt():
                    return await self._attempt(decider, again)
                case transition.CountCrash(failure):
                    self._count_the_attempt()
                    rung = climb(self._contract.error(failure.code, is_own_crash=True), failure, step)
                    return await (self._wait(rung, failure, None) if rung else self._finish(failure))
                case transition.AskApproval():
                    return await self._ask_approval()
                case transition.ApplyDecision(wait, fact):
                    decision = await self._log.body(fact, Decision)
                    if decision.action == "retry":
                        return await self._attempt(decider, again)
                    step.decided_at = fact.at
                    return await self._apply(wait, decision)
                case transition.AskAgain(wait):
                    assert isinstance(wait.entry, Wait)
                    return await self._ask_again(wait, wait.entry, InvalidOutput(_NO_DECISION))
                case transition.CollectFallback(wait):
                    return await self._collect(wait)
                case transition.NextRung(wait, expired_at):
                    step.decided_at = expired_at
                    return await self._expire(wait)
                case _:  # The step has ended or is waiting, so the prompt was a stray one.
                    return None
        except RunCancelled:
            return step.draft(STOP, Stopped(), Order(by=step.agent, reason="the run was cancelled"))
        except AgentError as error:  # The journal holds something that handfast did not write.
            return await self._finish(Failure.of(error))

    async def _take_an_unused_answer(self) -> Fact | None:
        """Before the handler or a fallback does the step's work, see whether somebody has already done it."""
        if answer := await unused_answer(self._log, self._step):
            with contextlib.suppress(AgentError):
                return await (self._adopt(answer) if isinstance(answer, Fact) else self._adopt_result(answer))
        return None

    async def _attempt(self, decider: Decider, again: bool) -> Fact | Denied | None:
        if not self._step.is_fresh and (answered := await self._take_an_unused_answer()):
            return answered
        ending = await decider.attempt(self._agent, self._step, again)
        if isinstance(ending, Result | Failure):
            self._count_the_attempt()
            return await (self._finish(ending) if isinstance(ending, Result) else self._fail(ending))
        if isinstance(ending, Denied) and ending.opened_by is not None:
            failure = Failure.of(CircuitOpen(f"the breaker is open after {ending.opened_by} failures in a row"))
            if rung := climb(self._contract.while_open(ending.opened_by), failure, self._step):
                return await self._wait(rung, failure, None)
        return ending

    def _count_the_attempt(self) -> None:
        self._fields.attempt = self._step.attempts + 1

    async def _finish(self, ending: Result | Failure) -> Fact:
        step = self._step
        if isinstance(ending, Failure) and step.kind != "approval":
            logger.warning("%s failed in run %s with %s: %r", self._agent.name, step.run, ending.code, ending.reason)
        self._fields.as_of = step.decided_at
        self._fields.duration_ms = round((time.monotonic() - self._began) * 1000)
        return await draft_outcome(self._log, step, ending, self._fields)

    # The ladder.

    async def _fail(self, failure: Failure, note: str | None = None, *, note_quotes_exception: bool = False) -> Fact:
        if rung := climb(self._contract.error(failure.code), failure, self._step):
            return await self._wait(rung, failure, note)
        if note:
            quotes = failure.may_quote_exception or note_quotes_exception
            changed = {"reason": f"{failure.reason}; then {note}", "reason_without_detail": None}
            failure = failure.model_copy(update=changed | {"quotes_exception": quotes})
        return await self._finish(failure)

    async def _next_rung(self, wait: Fact, note: str, *, note_quotes_exception: bool = False) -> Fact:
        failure = (await self._log.body(wait, WaitDetail)).failure
        if failure.code != CircuitOpen.__error_code__:
            return await self._fail(failure, note, note_quotes_exception=note_quotes_exception)
        # An open breaker never fails a step. The step goes back among those that wait for the handler.
        now = self._log.now()
        retry = Wait(reason=RETRY, due=now, code=failure.code)
        return self._step.draft_wait(retry, now, WaitDetail(failure=failure, note=note))

    async def _wait(self, climbed: Climb, failure: Failure, note: str | None) -> Fact:
        step, (rung, key, delay, doubt) = self._step, climbed
        if isinstance(rung, Fallback) and (answered := await self._take_an_unused_answer()):
            return answered
        if doubt:
            logger.warning("%s: %s", self._agent.name, doubt)
            note = f"{note}; {doubt}" if note else f"{failure.code}: {failure.reason}; {doubt}"
        wait, target = Wait(reason=RETRY, code=failure.code, rung=key, attempt=self._fields.attempt), None
        if isinstance(rung, Escalate):
            wait.reason, wait.group, target = ESCALATION, rung.to, rung.to
            wait.escalation, wait.remind = escalation_id(step.run, step.token, step.length), rung.remind
        elif isinstance(rung, Undo):
            wait.reason = UNDO
        elif isinstance(rung, Fallback):
            wait.reason, target = FALLBACK, rung.agent
            if unusable := await self._why_unusable(rung.agent):
                wait.unusable, delay = unusable, 0
            else:
                wait.fallback = self._runner.registry.catalog.log_name(rung.agent)
        logger.info(
            "%s met %s in run %s: %s", self._agent.name, failure.code, step.run, f"{wait.reason} {target or ''}".strip()
        )
        now = await self._log.stream.checked_now()
        wait.due = None if delay is None else now + delay
        return step.draft_wait(wait, now, WaitDetail(failure=failure, target=target, note=note))

    # Fallbacks.

    async def _why_unusable(self, fallback: str) -> str | None:
        known = (await self._runner.registry.refresh()).find(fallback)
        if known is None or known.retired:
            return f"the fallback {fallback} is {'retired' if known else 'not registered'}"
        is_cycle = known.log_name in await self._runner.callers(self._step)
        return f"the fallback {fallback} would be a cycle" if is_cycle else None

    async def _collect(self, wait: Fact) -> Fact:
        assert isinstance(wait.entry, Wait)
        if not wait.entry.fallback:
            return await self._next_rung(wait, wait.entry.unusable)
        fallback = Step(wait.entry.fallback, self._step.cause, fallback_step_id(wait.address))
        name = self._runner.registry.catalog.name_of(fallback.agent)
        await read_journal(self._log, fallback)
        if not fallback.outcome:  # It must have stopped before the next rung does the same work.
            order = Order(by=self._step.agent, reason="the time limit passed")
            await stop_with_its_calls(self._runner.bus, [fallback], order)
        if (outcome := fallback.outcome) is None or not is_in_time(outcome, wait):
            has_done_it = outcome and not fallback.failed
            later = ", but has since done the work. A retry or a redrive takes its answer" if has_done_it else ""
            return await self._next_rung(wait, f"{name} did not answer in time{later}")
        if fallback.failed:
            failure = await self._log.failure(outcome)
            note = f"{name} failed with {failure.code}: {failure.reason}"
            return await self._next_rung(wait, note, note_quotes_exception=failure.may_quote_exception)
        try:
            return await self._adopt(outcome)
        except AgentError as error:
            note = f"the answer of {name} was refused: {error}"
            return await self._next_rung(wait, note, note_quotes_exception=quotes_exception(error))

    async def _adopt(self, outcome: Fact) -> Fact:
        """Take a fallback's outcome for the step's own. Raises an AgentError if it is not valid as that."""
        model = self._output_model(outcome.event_type or None)
        result = await self._result(await self._runner.reader.event(outcome, model) if model else None)
        self._fields.answered_by = outcome.output.answered_by or self._runner.registry.catalog.author_of(outcome)
        return await self._finish(result)

    # People.

    async def _ask_approval(self) -> Fact | None:
        """The approval of a tool call is a step that only escalates. The handler that asked waits for its end."""
        assert self._step.call_fact
        detail = await self._log.body(self._step.call_fact, CallDetail)
        if not (detail.approval and detail.asked):
            return await self._finish(Failure.of(Rejected("nobody was asked")))
        return await self._wait(Climb(detail.approval, "", detail.approval.within, None), detail.asked, None)

    async def _expire(self, wait: Fact) -> Fact:
        if self._step.kind == "approval":
            return await self._finish(Failure.of(Rejected("nobody answered in time")))
        assert isinstance(wait.entry, Wait)
        return await self._next_rung(wait, f"{wait.entry.group} did not answer in time")

    async def _apply(self, wait: Fact, decision: Decision) -> Fact:
        assert isinstance(wait.entry, Wait)
        if self._step.kind == "approval":
            rejected = Failure.of(Rejected(f"{decision.by} rejected it: {decision.reason}"))
            return await self._finish(Result(None, []) if decision.action == "approve" else rejected)
        if decision.action == "reject":
            failure = Failure.of(Rejected(f"{decision.by} rejected it after {wait.entry.code}: {decision.reason}"))
            # A flow's ladder for this code may also be meant for a rejection in an agent that it calls.
            undoes = leads_to_undo(self._contract, failure, self._step)
            return await (self._fail(failure) if undoes else self._finish(failure))
        try:
            return await self._adopt_result(decision)
        except AgentError as error:
            return await self._ask_again(wait, wait.entry, error)

    async def _adopt_result(self, decision: Decision) -> Fact:
        """Take a person's result for the step's own. Raises an AgentError if it is not valid as that."""
        event = None
        if model := self._output_model(decision.type):
            sent, data = EventType(type_of(model).name, decision.version or 1), (decision.result or "").encode()
            data = self._log.attachments.of_run(self._step.run, data)
            event = await self._runner.reader.convert(data, sent, model, "the answer")
        result = await self._result(event)
        self._fields.answered_by = decision.by
        return await self._finish(result)

    async def _ask_again(self, wait: Fact, old: Wait, error: AgentError) -> Fact:
        """Open the escalation again. The model's own validators have refused its answer, or that was no decision."""
        problems = tuple(
            problem.model_copy(update={"message": storable(redact(problem.message))})
            for problem in error.__problems__[:MOST_PROBLEMS_SHOWN]
        )
        detail = (await self._log.body(wait, WaitDetail)).model_copy(update={"note": str(error), "problems": problems})
        again = Wait(reason=ESCALATION, due=old.due, code=old.code, rung=old.rung, group=old.group)
        again.escalation, again.remind = old.escalation, old.remind
        return self._step.draft_wait(again, self._log.now(), detail)

    def _output_model(self, event_type: str | None) -> type[Event] | None:
        signature = self._agent.signature
        model = next((model for model in signature.outputs if type_of(model).name == event_type), None)
        if model is None and not (event_type is None and signature.may_return_none):
            raise InvalidOutput(f"{self._agent.name} may not return {event_type}")
        return model

    async def _result(self, event: Event | None) -> Result:
        result = Result(None if event is None else checked(event, self._agent.signature.outputs, "returned", "it"), [])
        await keep_attachments(self._log, self._step, with_blobs(result))  # A converter may have made one.
        return result


def _report(name: str, step: Step, prompt: Fact | None, response: Fact, span: Span) -> None:
    entry, call = response.entry, step.call
    code = entry.code if isinstance(entry, Wait | Failed) else None
    span.set({"handfast.outcome": response.address.verb or response.address.label})
    if code and code not in _QUESTIONS:
        span.fail(code)
    if prompt and prompt is not step.call_fact:
        traces.link(prompt.attributes)
    if metrics.instruments and isinstance(entry, Outcome) and not (call and (call.flow or call.approval)):
        metrics.instruments.step(name, code)
