"""Takes one turn of a step: decides the journal's next fact, writes it, and does what must follow from it."""

from __future__ import annotations

import logging
from datetime import UTC, datetime
from typing import Any

from handfast.agents.agent import Agent
from handfast.agents.context import checked
from handfast.bus.client import Bus
from handfast.contracts.errors import (
    AgentError,
    CircuitOpen,
    Failure,
    InvalidOutput,
    Rejected,
    WorkerCrashed,
    quotes_exception,
    storable,
)
from handfast.contracts.events import ESCALATED, Escalated, Event, EventType, encode, type_of
from handfast.contracts.exceptions import MOST_PROBLEMS_SHOWN
from handfast.contracts.policies import Escalate, Fallback
from handfast.core.facts import ANSWER, FAILED, NONE, OUT, REPLY, TO, Fact, StepToken, digest, draft, matching
from handfast.core.journal import (
    CALL,
    DECISION,
    DUE,
    ESCALATION,
    FALLBACK,
    REPLIED,
    RETRY,
    STARTED,
    Call,
    Decision,
    Order,
    Reply,
    Turn,
    Wait,
    answer,
    attempts_made,
    call_id,
    due_of,
    escalation_id,
    reply_label,
)
from handfast.core.ladder import Climb, climb
from handfast.engine import index, spans
from handfast.engine.admission import Denied
from handfast.engine.attempt import Attempts, Overtaken
from handfast.engine.invoke import Result
from handfast.engine.outcomes import body, failure_of, outcome, relay, write
from handfast.engine.stopping import Stops, stop_step, withdraw
from handfast.llm.clients import Clients
from handfast.registry.reader import Reader
from handfast.registry.store import Registry
from handfast.telemetry import metrics, traces
from handfast.telemetry.place import PLACE, Place
from handfast.telemetry.secrets import redact
from handfast.telemetry.traces import NO_SPAN, Span

logger = logging.getLogger("handfast")


_QUESTIONS = ("APPROVAL_REQUIRED", "ANSWER_NEEDED")
"""The codes with which a step that has met no trouble asks a person."""


class Runner:
    def __init__(
        self, agent: Agent[..., Any], bus: Bus, registry: Registry, clients: Clients, stops: Stops | None = None
    ) -> None:
        self.agent, self.contract = agent, agent.contract
        self.bus, self.log, self.registry = bus, bus.log, registry
        self.reader, self.stops = Reader(bus.log, registry), stops or Stops(bus, agent.name)
        self.attempts = Attempts(agent, bus, self.reader, self.stops, clients, self.arguments)

    @property
    def at_work(self) -> int:
        return self.attempts.at_work

    async def take(self, turn: Turn, *, again: bool) -> Denied | None:
        """None once the prompt may be acknowledged. Raises Overtaken if the turn is now another replica's."""
        run_id = turn.cause.attributes.get("correlationid", turn.run)
        PLACE.set(Place(run_id, turn.agent, StepToken.parse(turn.step).id, traces.trace_id(turn.cause.attributes)))
        with spans.turn_of(turn, run_id) if turn.taken is None else NO_SPAN as span:
            if denied := await self._take(turn, again, span):
                span.drop()
            return denied

    async def _take(self, turn: Turn, again: bool, span: Span) -> Denied | None:
        if turn.taken is None:
            try:
                move = await self._move(turn, again)
                if isinstance(move, Denied):
                    return move
                if not (await write(self.bus, turn, move)).ours:
                    raise Overtaken
                if metrics.instruments or span is not NO_SPAN:
                    _report(turn, move, span)
            except Overtaken:
                await self.read_journal(turn)
        if (taken := turn.taken) is None:
            raise Overtaken
        if taken.is_foreign:
            logger.warning("%s: a foreign message has failed its step in run %s. Redrive it.", turn.agent, turn.run)
            await index.add_foreign(self.bus.table, [taken])
        else:
            await self.follow_up(turn, taken)
        return None

    async def read_journal(self, turn: Turn) -> None:
        turn.journal = (await self.log.read(matching(turn.run, agent=turn.agent, step=turn.step), turn.journal)).facts

    async def arguments(self, turn: Turn) -> dict[str, Any]:
        """The handler's inputs. Raises an AgentError if there are none to give."""
        first = self.agent.signature.inputs[0]
        return {first.name: await self.reader.event(turn.cause, first.model)}

    async def _move(self, turn: Turn, again: bool) -> Fact | Denied:
        """The draft of the fact that this turn ends in."""
        wait, verb = turn.answered, turn.prompt.address.verb if turn.prompt else None
        try:
            if turn.call and "approval" in turn.call.attributes:
                return await self._approval(turn, await body(self.log, turn.call, Call))
            if turn.journal and turn.journal[-1].address.verb == STARTED:
                return await self.failed(turn, Failure.of(WorkerCrashed()), attempted=True)
            if wait and turn.prompt and verb == DECISION:
                return await self._decided(turn, wait, await body(self.log, turn.prompt, Decision), again)
            if wait and turn.prompt and verb == REPLIED:
                return await self._replied(turn, wait, await body(self.log, turn.prompt, Reply))
            if wait and wait.address.verb in (FALLBACK, ESCALATION):
                asked = await body(self.log, wait, Wait)
                silence = wait.attributes.get("unusable") or f"{asked.target} did not answer in time"
                return await self._climb_on(turn, wait, silence)
        except AgentError as error:  # The journal holds something that is not ours.
            return await self._finish(turn, Failure.of(error))
        return await self.attempt(turn, again)

    async def _approval(self, turn: Turn, call: Call) -> Fact:
        """A tool call's approval is a step that only escalates. The handler that asked is watching for its end."""
        assert turn.prompt
        if turn.prompt.address.verb == CALL and call.approval and call.asked:
            return await self._wait(turn, Climb(call.approval, "", call.approval.within, None), call.asked, None, {})
        ending: Result | Failure = Failure.of(Rejected("nobody answered in time"))
        if turn.prompt.address.verb == DECISION:
            decision = await body(self.log, turn.prompt, Decision)
            rejected = Failure.of(Rejected(f"{decision.by} rejected it: {decision.reason}"))
            ending = Result(None, []) if decision.action == "approve" else rejected
        return await outcome(self.log, turn, ending)

    async def attempt(self, turn: Turn, again: bool) -> Fact | Denied:
        ending = await self.attempts.make(turn, again=again)
        if isinstance(ending, Result):
            return await self._finish(turn, ending, attempted=True)
        if isinstance(ending, Failure):
            return await self.failed(turn, ending, attempted=True)
        if ending.opened_by is not None:
            failure = Failure.of(CircuitOpen(f"the breaker is open after {ending.opened_by} failures in a row"))
            if rung := climb(self.contract.while_open(ending.opened_by), failure, turn.journal, turn.step):
                return await self._wait(turn, rung, failure, None, {})
        return ending

    async def failed(
        self,
        turn: Turn,
        failure: Failure,
        *,
        attempted: bool = False,
        note: str | None = None,
        note_quotes_exception: bool = False,
    ) -> Fact:
        rung = climb(self.contract.error(failure.code), failure, turn.journal, turn.step)
        if rung is None:
            if note:
                quotes = failure.may_quote_exception or note_quotes_exception
                reason = f"{failure.reason}; then {note}"
                failure = failure.model_copy(
                    update={"reason": reason, "reason_without_detail": None, "quotes_exception": quotes}
                )
            return await self._finish(turn, failure, attempted=attempted)
        return await self._wait(turn, rung, failure, note, _counted(turn, attempted))

    async def _climb_on(self, turn: Turn, wait: Fact, note: str, *, note_quotes_exception: bool = False) -> Fact:
        failure = (await body(self.log, wait, Wait)).failure
        if failure.code != CircuitOpen.__error_code__:
            return await self.failed(turn, failure, note=note, note_quotes_exception=note_quotes_exception)
        # An open breaker never fails a step. It goes back among those that wait for the handler.
        now = self.log.stream.now()
        return turn.wait(RETRY, Wait(failure=failure, note=note), now, now, code=failure.code)

    async def _finish(self, turn: Turn, ending: Result | Failure, *, attempted: bool = False, **more: str) -> Fact:
        if isinstance(ending, Failure):
            logger.warning("%s failed in run %s with %s: %r", turn.agent, turn.run, ending.code, ending.reason)
        return await outcome(self.log, turn, ending, contract=self.contract.digest, **_counted(turn, attempted), **more)

    async def _wait(self, turn: Turn, climbed: Climb, failure: Failure, note: str | None, more: dict[str, str]) -> Fact:
        rung, key, delay, doubt = climbed
        if doubt:
            logger.warning("%s: %s", turn.agent, doubt)
            note = f"{note}; {doubt}" if note else f"{failure.code}: {failure.reason}; {doubt}"
        verb, target = RETRY, None
        if isinstance(rung, Escalate):
            verb, target = ESCALATION, rung.to
            more |= {"group": rung.to, "escalation": escalation_id(turn.run, turn.step, len(turn.journal))}
        elif isinstance(rung, Fallback):
            verb, target = FALLBACK, rung.agent
            unusable = await self._why_unusable(turn, rung.agent)
            more |= {"unusable": unusable} if unusable else {"fallback": rung.agent}
            delay = 0 if unusable else delay
        logger.info("%s met %s in run %s: %s", turn.agent, failure.code, turn.run, f"{verb} {target or ''}".strip())
        now = self.log.stream.now()
        data, due = Wait(failure=failure, target=target, note=note), None if delay is None else now + delay
        return turn.wait(verb, data, due, now, code=failure.code, rung=key, **more)

    async def _callers(self, turn: Turn) -> tuple[str, ...]:
        return (*((await body(self.log, turn.call, Call)).callers if turn.call else ()), turn.agent)

    async def _why_unusable(self, turn: Turn, fallback: str) -> str | None:
        known = (await self.registry.refresh()).agents.get(fallback)
        if known is None or known.retired:
            return f"the fallback {fallback} is {'retired' if known else 'not registered'}"
        return f"the fallback {fallback} would be a cycle" if fallback in await self._callers(turn) else None

    async def _replied(self, turn: Turn, wait: Fact, reply: Reply) -> Fact:
        fallback = reply.answer.agent
        try:
            fact = await self.log.get(reply.answer._replace(run=turn.run), reply.seq)
            if fact is None:
                raise InvalidOutput("it is not in the log")
            if fact.address.label != FAILED:
                model = self._output(None if fact.address.label == NONE else fact.address.label)
                result = self._result(await self.reader.event(fact, model) if model else None)
                return await self._finish(turn, result, answeredby=fact.attributes.get("answeredby", fallback))
            failure = await failure_of(self.log, fact)
            note, quotes = f"{fallback} failed with {failure.code}: {failure.reason}", failure.may_quote_exception
        except AgentError as error:
            note, quotes = f"the answer of {fallback} was refused: {error}", quotes_exception(error)
        return await self._climb_on(turn, wait, note, note_quotes_exception=quotes)

    async def _decided(self, turn: Turn, wait: Fact, decision: Decision, again: bool) -> Fact | Denied:
        asked = await body(self.log, wait, Wait)
        if decision.action == "retry":
            return await self.attempt(turn, again)
        if decision.action == "reject":
            rejected = Rejected(f"{decision.by} rejected it after {asked.failure.code}: {decision.reason}")
            return await self._finish(turn, Failure.of(rejected))
        try:
            event = None
            if model := self._output(decision.type):
                sent = EventType(type_of(model).name, decision.version or 1)
                event = await self.reader.convert((decision.result or "").encode(), sent, model, "the answer")
            return await self._finish(turn, self._result(event), answeredby=decision.by)
        except AgentError as error:  # Only the model's own validators can tell, so the escalation opens again.
            kept = {name: wait.attributes.get(name, "") for name in ("code", "rung", "group", "escalation")}
            problems = tuple(
                problem.model_copy(update={"message": storable(redact(problem.message))})
                for problem in error.__problems__[:MOST_PROBLEMS_SHOWN]
            )
            asked = asked.model_copy(update={"note": str(error), "problems": problems})
            return turn.wait(ESCALATION, asked, due_of(wait), self.log.stream.now(), **kept)

    def _output(self, event_type: str | None) -> type[Event] | None:
        signature = self.agent.signature
        model = next((model for model in signature.outputs if type_of(model).name == event_type), None)
        if model is None and not (event_type is None and signature.may_return_none):
            raise InvalidOutput(f"{self.agent.name} may not return {event_type}")
        return model

    def _result(self, event: Event | None) -> Result:
        return Result(None if event is None else checked(event, self.agent.signature.outputs, "returned", "it"), [])

    async def follow_up(self, turn: Turn, taken: Fact) -> None:
        """Whatever must not be lost if this replica dies now. All of it is safe to do twice."""
        await relay(self.log, turn.cause, taken)
        for theirs in turn.awaited if taken.address.kind in (OUT, REPLY) else ():
            await self.read_journal(theirs)
            await stop_step(self.bus, theirs, Order(by=turn.agent, reason="the step that asked has ended"))
        if taken.address.kind == REPLY and turn.call:
            await self._reply(turn.call, taken)
        elif taken.address.verb == FALLBACK and "fallback" in taken.attributes:
            label = reply_label(sum("fallback" in fact.attributes and fact.seq <= taken.seq for fact in turn.journal))
            call = Call(wait=taken.address, wait_seq=taken.seq, label=label, callers=await self._callers(turn))
            theirs = Turn(taken.attributes["fallback"], turn.cause, call_id(taken.address))
            await self.log.append(theirs.entry(TO, CALL, call, identity=digest(turn.identity, theirs.agent)))
        elif taken.address.verb == ESCALATION:
            await self._announce(turn, taken)
        if (wait := turn.answered) and turn.prompt and turn.prompt.address.verb in (DUE, DECISION):
            await withdraw(self.bus, turn.cause, wait, Order(by=turn.agent, reason="the time limit passed"))

    async def _reply(self, call: Fact, taken: Fact) -> None:
        asked = await body(self.log, call, Call)
        if asked.wait and (wait := await self.log.get(asked.wait._replace(run=call.address.run), asked.wait_seq)):
            told = answer(wait, ANSWER, REPLIED, Reply(answer=taken.address, seq=taken.seq), asked.label)
            await self.log.append(told, wait.seq)

    async def _announce(self, turn: Turn, wait: Fact) -> None:
        if turn.cause.address.label == ESCALATED:  # A notifier that escalates would be told of that, and so on.
            return
        asked, due, escalation = await body(self.log, wait, Wait), due_of(wait), wait.attributes["escalation"]
        event = Escalated(
            id=escalation,
            run_id=(await self.log.run_id(turn.cause)).encode(errors="replace").decode(),
            agent=turn.agent,
            to=asked.target or "",
            expires=None if due is None else datetime.fromtimestamp(due, UTC),
            **asked.failure.model_dump(include={"code", "reason", "detail"}),
        )
        address = wait.address._replace(kind=OUT, step=f"{turn.step}-n{escalation.partition('@')[0]}", label=ESCALATED)
        await self.log.append(draft(address, encode(event), turn.cause.heritage() | {"dataversion": "1"}))


def _report(turn: Turn, move: Fact, span: Span) -> None:
    address, code = move.address, move.attributes.get("code")
    span.set({"handfast.outcome": address.verb or address.label})
    if code and code not in _QUESTIONS:
        span.fail(code)
    if turn.prompt and turn.prompt is not turn.call:
        traces.link(turn.prompt.attributes)
    is_a_part = turn.call and not turn.call.attributes.keys().isdisjoint(("node", "approval"))
    if metrics.instruments and address.kind in (OUT, REPLY) and not is_a_part:
        metrics.instruments.step(turn.agent, code)


def _counted(turn: Turn, attempted: bool) -> dict[str, str]:
    return {"attempt": str(attempts_made(turn.journal) + 1)} if attempted else {}
