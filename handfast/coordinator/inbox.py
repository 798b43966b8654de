"""The inbox: steps that wait for a person, and the answers that people give."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import math
from collections.abc import Sequence
from datetime import datetime
from typing import Any, NamedTuple

from pydantic import BaseModel

from handfast.bus.client import Bus
from handfast.bus.follow import LiveView
from handfast.bus.paging import checked_in_batches
from handfast.bus.table import Row
from handfast.contracts.contract import Contract
from handfast.contracts.errors import ANSWER_NEEDED, ApprovalRequired, InvalidInput
from handfast.contracts.events import Event, encode, type_of
from handfast.contracts.exceptions import (
    AlreadyAnswered,
    InvalidEvent,
    NotFound,
    UsageError,
    listed,
    suggestion,
)
from handfast.contracts.references import with_inline_files
from handfast.contracts.schema import documents
from handfast.contracts.schema.json_schema import Schema
from handfast.coordinator.views.models import moment, parsed
from handfast.core.bodies import Decision, WaitDetail
from handfast.core.entries import ESCALATION, Decided, Due, Fact, Request, Wait
from handfast.core.facts import PARKED, WAIT, escalation_id, is_run_token, matching
from handfast.core.step import Step, draft_decision
from handfast.core.transition import Expire, is_in_time, timer_action
from handfast.engine import spans
from handfast.engine.journal import INBOX, index_malformed, read_journal, row_address, row_key, row_pattern
from handfast.engine.stop_requests import is_given_up
from handfast.registry.store import Registry

_SECONDS_TO_HEAR_BACK = 5


class Escalation(BaseModel):
    id: str
    run_id: str
    agent: str
    to: str
    code: str
    reason: str
    question: str
    """This is the reason without the detail that it may end with, for a page that shows the detail apart."""
    detail: dict[str, Any]
    note: str | None
    """Why what was tried before did not help."""
    is_an_undo: bool = False
    """The step undoes another, so a result says that the work has been taken back by hand."""
    input_type: str
    input: Any
    """In a list, None if it is too big for one message."""
    gathered: dict[str, list[Any]] = {}
    """For a join, the inputs that it chose besides its trigger, by type. For an undo, the result of the step that it
    undoes. Empty in a list."""
    outputs: dict[str, Schema]
    """The JSON Schema of each event type that may be given as the result. Empty in a list."""
    may_return_none: bool = False
    """Whether null is a result too. False in a list."""
    position: int | None = None
    """In a list, what to give as `after` for the next page."""
    since: datetime
    expires: datetime | None


class _Case(NamedTuple):
    step: Step
    wait: Fact
    """The step's latest wait for this escalation. An answer that the agent refuses leads to another."""
    entry: Wait


class Inbox:
    def __init__(self, bus: Bus, registry: Registry) -> None:
        self._bus, self._log, self._registry = bus, bus.log, registry

    async def list(
        self, limit: int, groups: Sequence[str | None], after: int | None, **filters: str | None
    ) -> list[Escalation]:
        patterns = {row_pattern(INBOX, topic=group, **filters) for group in groups}
        pages = [await checked_in_batches(self._bus.table.rows(one, past=after), self._open, limit) for one in patterns]
        if after:
            await self._bus.table.check_position(after)
        return sorted(itertools.chain(*pages), key=lambda escalation: escalation.position or 0)[:limit]

    async def count(self, **filters: str | None) -> int:
        return await self._bus.table.count(row_pattern(INBOX, **filters))

    async def get(self, escalation: str) -> Escalation:
        case = await self._find_open(escalation)
        view = await self._view(case.wait, case.entry, whole=True)
        if not _is_approval(case.entry):
            contract = await self._contract(case.step)
            view.outputs = {spec.name: spec.accepts for spec in contract.outputs}
            view.may_return_none = contract.may_return_none
        if closed := case.step.closing:
            for name, chosen in (await self._log.closing(closed)).inputs.items():
                facts = [await self._log.at(case.step.run, seq) for _, _, seq in chosen]
                view.gathered[name] = [parsed(await self._log.data(fact)) for fact in facts if fact]
        undo = case.step.undo_request
        if undo and (result := await self._log.at(case.step.run, undo.result_seq)) and result.event_type:
            view.gathered[result.event_type] = [parsed(await self._log.data(result))]
        return view

    async def with_result(
        self, escalation: str, result: Event | bytes | None, event_type: str | None
    ) -> dict[str, Any]:
        """The fields of a decision that gives this result, which is checked against the agent's contract."""
        case = await self._find_open(escalation)
        _check_action(case.entry, "result")
        contract = await self._contract(case.step)
        sent = None
        if isinstance(result, Event):
            sent, result = type_of(type(result)), encode(result)
            event_type = sent.name
        elif result:
            schemas = [spec.accepts for spec in contract.outputs if (event_type or spec.name) == spec.name]
            result = with_inline_files(result, *schemas)
        self._log.check_size(len(result or b""))
        value = None if result is None else documents.parse(result)
        if value is None and contract.may_return_none:
            return {}
        outputs = {spec.name: spec for spec in contract.outputs}
        if not outputs:
            raise InvalidEvent(f"{contract.name} returns nothing, so the only result that it takes is null.")
        if event_type is None and len(outputs) > 1:
            raise UsageError(f"{contract.name} returns one of {', '.join(outputs)}. Say which this is, with --type.")
        if (spec := outputs.get(event_type or next(iter(outputs)))) is None:
            hint = suggestion(event_type or "", outputs) or f" It returns {', '.join(outputs)}."
            raise InvalidEvent(f"{contract.name} does not return {event_type}.{hint}")
        if (sent := sent or spec.type) == spec.type:  # The agent converts another version, and says if it cannot.
            # A misspelt field would silently leave the right one at its default.
            schemas = [spec.accepts, spec.emits]
            if case.step.call and case.step.call.flow and spec.name in self._registry.catalog.lineages.names:
                # A node's contract has only the fields that its flow reads.
                schemas += self._registry.catalog.lineages[spec.name].schemas_of(spec.version)
            problems = documents.unknown_fields(value, schemas)
            if problems := problems + documents.refusals(spec.accepts, result or b"null"):
                lines = listed(problems, "\n  ")
                raise InvalidEvent(f"the escalation stays open, since that is not a valid {sent}:\n  {lines}", problems)
        try:
            await self._log.attachments.keep(case.step.run, result or b"")
        except InvalidEvent as error:
            raise type(error)(f"the escalation stays open. {error}", error.problems) from None
        return {"type": sent.name, "version": sent.version, "result": (result or b"").decode()}

    async def decide(self, escalation: str, decision: Decision) -> bool:
        """Store a decision, and return whether the agent has taken it up yet."""
        step, wait, entry = await self._find_open(escalation)
        _check_action(entry, decision.action)
        with LiveView(self._log, step.pattern) as view:
            fact = draft_decision(step, wait, decision)
            with spans.decision_on(wait, self._registry.catalog.name_of(step.agent), decision.action) as span:
                standing, ours = await self._log.append(fact, wait.seq)
                if not ours:
                    span.drop()
            await self._bus.table.remove(row_key(wait))
            # The server's own time for the decision counts, and only a read gives that.
            standing = await self._log.at(step.run, standing.seq) or standing
            if not (ours and is_in_time(standing, wait)):
                raise await self._too_late(escalation, wait, standing)
            if not await self._bus.presence.alive(step.agent):
                return False
            if decision.action == "retry":
                return True
            response = await self._response(step, standing, view)
        if response and isinstance(response.entry, Wait) and response.entry.escalation == escalation:
            reopened = await self._log.body(response, WaitDetail)
            raise InvalidEvent(f"the escalation stays open, since {reopened.note or ''}", reopened.problems or ())
        return response is not None

    async def _response(self, step: Step, decision: Fact, view: LiveView) -> Fact | None:
        """Wait a little for the agent's response to a decision. Its validators may refuse what its schema allowed."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_SECONDS_TO_HEAR_BACK):
                while not step.response_to(decision):
                    await view.refresh()
                    for fact in view.facts:
                        step.add(fact)
                    if not step.response_to(decision):
                        await view.wait(1)
        return step.response_to(decision)

    async def _contract(self, step: Step) -> Contract:
        known = (catalog := await self._registry.refresh()).agents.get(step.agent) or catalog.agent(step.agent)
        if not (step.call and step.call.flow):
            return known.contract.of_its_undo() if step.undo_request else known.contract
        from handfast.flows.versions import (
            version_of,  # Most commands never meet a flow, and start sooner without this.
        )

        return version_of(known.history[step.call.flow]).node_contract(step.call.node)

    async def group_of(self, escalation: str) -> str:
        """Return the group that an escalation is assigned to, even if it has been answered."""
        return (await self._find(escalation)).entry.group

    async def _find_open(self, escalation: str) -> _Case:
        case = await self._find(escalation)
        answer = case.step.response_to(case.wait)
        if answer or isinstance(timer_action(case.wait, await self._log.stream.checked_now()), Expire):
            raise await self._too_late(escalation, case.wait, answer)
        if not case.step.is_undoing and await self._log.is_cancelled(case.step.run):
            raise AlreadyAnswered(f"{escalation} was withdrawn, as its run was cancelled.")
        if await is_given_up(self._log, case.wait):
            raise AlreadyAnswered(f"{escalation} was withdrawn, as its caller has given up on it.")
        return case

    async def _find(self, escalation: str) -> _Case:
        run = escalation.partition("@")[2]
        for kind in (PARKED, WAIT) if is_run_token(run) else ():
            for address in await self._log.addresses(matching(run, kind)):
                is_it = address.verb == ESCALATION and escalation_id(run, address.step, address.position) == escalation
                if is_it and (first := await self._log.get(address)) and (cause := await self._log.cause_of(first)):
                    step = Step(address.agent, cause, address.step)
                    await read_journal(self._log, step)
                    for fact in reversed(step.journal):
                        if isinstance(fact.entry, Wait) and fact.entry.escalation == escalation:
                            return _Case(step, fact, fact.entry)
        raise NotFound(f"there is no escalation {escalation!r:.200}. `handfast inbox` lists them.")

    async def _too_late(self, escalation: str, wait: Fact, answer: Fact | None) -> AlreadyAnswered:
        assert isinstance(wait.entry, Wait)
        if answer is None or isinstance(answer.entry, Due) or not is_in_time(answer, wait):
            expired_at = min(wait.entry.due or math.inf, answer.at if answer else math.inf)
            return AlreadyAnswered(f"{escalation} expired at {_utc(expired_at)}.")
        when = _utc(answer.at)
        if isinstance(answer.entry, Decided):
            decision = await self._log.body(answer, Decision)
            return AlreadyAnswered(f"{escalation} was already decided by {decision.by} at {when} ({decision.action}).")
        if answer.is_malformed:
            return AlreadyAnswered(f"{escalation} was ended by a foreign message at {when}. Redrive its run.")
        return AlreadyAnswered(f"{escalation} was withdrawn, as its step was stopped, at {when}.")

    async def _open(self, row: Row) -> Escalation | None:
        """Check a row of the index against the log, and drop it if it can never be right again."""
        address = row_address(row)
        journal = await self._log.addresses(address.journal)
        if address in journal and len(journal) == address.position + 1:
            wait = await self._log.get(address)
            if not (wait and isinstance(wait.entry, Wait) and wait.entry.escalation):
                return None
            # A client of release 0.2.0 may have overlooked the step.
            is_cancelled = not wait.is_undoing and await self._log.is_cancelled(address.run)
            if is_cancelled or await is_given_up(self._log, wait):
                await self._bus.table.remove(row.key)
                return None
            with contextlib.suppress(InvalidInput, InvalidEvent):  # One damaged case must not hide the others.
                return (await self._view(wait, wait.entry, whole=False)).model_copy(update={"position": row.revision})
        elif len(journal) > address.position:
            await index_malformed(self._bus.table, (await self._log.read(address.journal)).facts)
            await self._bus.table.remove(row.key)
        return None

    async def _view(self, wait: Fact, entry: Wait, *, whole: bool) -> Escalation:
        asked, cause, due = await self._log.body(wait, WaitDetail), await self._log.cause_of(wait), entry.due
        is_an_undo = cause and isinstance(cause.entry, Request) and cause.entry.undoes and not _is_approval(entry)
        shown = cause and (whole or not cause.is_large)
        return Escalation(
            id=entry.escalation,
            run_id=await self._log.run_id(wait),
            agent=(await self._registry.current()).name_of(wait.address.agent),
            to=asked.target or "",
            **asked.failure.model_dump(include={"code", "reason", "detail"}),
            question=asked.failure.reason_without_detail or asked.failure.reason,
            note=asked.note,
            is_an_undo=bool(is_an_undo),
            input_type=cause.event_type if cause else "",
            input=parsed(await self._log.data(cause)) if cause and shown else None,
            outputs={},
            since=moment(wait.at),
            expires=None if due is None else moment(due),
        )


def _utc(time: float) -> str:
    return moment(time).strftime("%Y-%m-%d %H:%M:%S UTC")


def _is_approval(wait: Wait) -> bool:
    return wait.code == ApprovalRequired.__error_code__


def _check_action(wait: Wait, action: str) -> None:
    if action != "reject" and _is_approval(wait) != (action == "approve"):
        if _is_approval(wait):
            raise UsageError("this is a tool call: approve or reject it.")
        if wait.code == ANSWER_NEEDED:
            raise UsageError('this is a question: give a result that fits its form, such as {"approved": true}.')
        raise UsageError("this is a failed step: give a result, retry or reject.")
