"""The inbox: steps that wait for a person, and the answers that people give."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
from collections.abc import Sequence
from datetime import datetime
from typing import Any

from pydantic import BaseModel

from handfast.bus.client import Bus
from handfast.bus.table import Row
from handfast.contracts.contract import Contract
from handfast.contracts.errors import ApprovalRequired, InvalidInput
from handfast.contracts.events import Event, encode, type_of
from handfast.contracts.exceptions import (
    AlreadyAnswered,
    FieldProblem,
    InvalidEvent,
    NotFound,
    UsageError,
    listed,
    suggestion,
)
from handfast.contracts.schema import documents
from handfast.contracts.schema.json_schema import Schema
from handfast.coordinator.paging import checked_in_batches
from handfast.coordinator.views.models import moment, parsed
from handfast.core.facts import ANSWER, TO, Fact, is_run_token, matching
from handfast.core.join import Closing
from handfast.core.journal import CLOSED, DECISION, DUE, ESCALATION, Decision, Wait, answer, due_of, escalation_id
from handfast.engine import index, spans
from handfast.engine.outcomes import body
from handfast.flows.nodes.approval import ANSWER_NEEDED
from handfast.flows.versions import Version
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
    input_type: str
    input: Any
    """In a list, None if it is too big for one message."""
    gathered: dict[str, list[Any]] = {}
    """For a join, the inputs that it chose besides its trigger, by type. Empty in a list."""
    outputs: dict[str, Schema]
    """The JSON Schema of each event type that may be given as the result. Empty in a list."""
    may_return_none: bool = False
    """Whether null is a result too. False in a list."""
    position: int | None = None
    """In a list, what to give as `after` for the next page."""
    since: datetime
    expires: datetime | None


class Inbox:
    def __init__(self, bus: Bus, registry: Registry) -> None:
        self._bus, self._log, self._registry = bus, bus.log, registry

    async def list(
        self, limit: int, groups: Sequence[str | None], after: int | None, **filters: str | None
    ) -> list[Escalation]:
        patterns = {index.pattern(index.INBOX, topic=group, **filters) for group in groups}
        pages = [await checked_in_batches(self._bus.table.rows(one, past=after), self._open, limit) for one in patterns]
        return sorted(itertools.chain(*pages), key=lambda escalation: escalation.position or 0)[:limit]

    async def count(self, **filters: str | None) -> int:
        return await self._bus.table.count(index.pattern(index.INBOX, **filters))

    async def get(self, escalation: str) -> Escalation:
        wait = await self._find_open(escalation)
        view = await self._view(wait, whole=True)
        if not _is_approval(wait):
            contract = await self._contract(wait)
            view.outputs = {spec.name: spec.accepts for spec in contract.outputs}
            view.may_return_none = contract.may_return_none
        for closed in [fact for fact in await self._journal(wait) if fact.address.verb == CLOSED][-1:]:
            for name, chosen in (await body(self._log, closed, Closing)).inputs.items():
                facts = [await self._log.at(wait.address.run, seq) for _, _, seq in chosen]
                view.gathered[name] = [parsed(await self._log.data(fact)) for fact in facts if fact]
        return view

    async def with_result(
        self, escalation: str, result: Event | bytes | None, event_type: str | None
    ) -> dict[str, Any]:
        """The fields of a decision that gives this result, which is checked against the agent's contract."""
        _check_action(wait := await self._find_open(escalation), "result")
        contract = await self._contract(wait)
        sent = None
        if isinstance(result, Event):
            sent, result = type_of(type(result)), encode(result)
            event_type = sent.name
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
        if sent and sent != spec.type:  # The agent converts it, and says if it cannot.
            return {"type": sent.name, "version": sent.version, "result": (result or b"").decode()}
        # A misspelt field would silently leave the right one at its default.
        problems = [
            FieldProblem(path=(key,), kind="unknown", message=f"is not a field.{hint}")
            for key, hint in documents.unknown_keys(value, [spec.accepts, spec.emits])
        ]
        if problems := problems + documents.problems(spec.accepts, value):
            lines = listed(problems, "\n  ")
            raise InvalidEvent(
                f"the escalation stays open, since that is not a valid {spec.type}:\n  {lines}", problems
            )
        return {"type": spec.name, "version": spec.version, "result": (result or b"").decode()}

    async def decide(self, escalation: str, decision: Decision) -> bool:
        """Returns whether the agent has taken the decision up yet. It is stored either way."""
        wait = await self._find_open(escalation)
        _check_action(wait, decision.action)
        fact = answer(wait, TO if decision.action == "retry" else ANSWER, DECISION, decision)
        with spans.decision_on(wait, decision.action) as span:
            standing, ours = await self._log.append(fact, wait.seq)
            if not ours:
                span.drop()
        await self._bus.table.remove(index.key_of(wait))
        if not ours:
            raise await self._too_late(escalation, standing)
        if not await self._bus.presence.alive(wait.address.agent):
            return False
        if decision.action == "retry":
            return True
        following = await self._following(standing)
        if following and following.attributes.get("escalation") == escalation:
            reopened = await body(self._log, following, Wait)
            raise InvalidEvent(f"the escalation stays open, since {reopened.note or ''}", reopened.problems or ())
        return following is not None

    async def _following(self, fact: Fact) -> Fact | None:
        """The agent's answer to a decision. Its model's validators may refuse what its schema allowed."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_SECONDS_TO_HEAR_BACK):
                while not (later := [other for other in await self._journal(fact) if other.seq > fact.seq]):
                    await asyncio.sleep(0.02)
                return later[0]
        return None

    async def _journal(self, fact: Fact) -> Sequence[Fact]:
        return (await self._log.read(fact.address._replace(kind="*", label="*"), [fact])).facts

    async def _contract(self, wait: Fact) -> Contract:
        known, first = (await self._registry.refresh()).agent(wait.address.agent), (await self._journal(wait))[0]
        if "node" in first.attributes:
            return Version(known.history[first.attributes["flow"]]).node_contract(first.attributes["node"])
        return known.contract

    async def group_of(self, escalation: str) -> str:
        """Also if it has been answered."""
        return (await self._find(escalation))[0].attributes.get("group", "")

    async def _find_open(self, escalation: str) -> Fact:
        wait, *later = await self._find(escalation)
        if later:
            raise await self._too_late(escalation, later[0])
        return wait

    async def _find(self, escalation: str) -> Sequence[Fact]:
        """The wait, and the facts that follow it."""
        run = escalation.partition("@")[2]
        addresses = await self._log.addresses(matching(run)) if is_run_token(run) else []
        first = [
            one
            for one in addresses
            if one.verb == ESCALATION and escalation_id(run, one.step, one.position) == escalation
        ]
        facts = (await self._log.read(first[0]._replace(kind="*", label="*"))).facts if first else []
        waits = [fact for fact in facts if fact.attributes.get("escalation") == escalation]
        if not waits:
            raise NotFound(f"there is no escalation {escalation!r:.200}. `handfast inbox` lists them.")
        return [fact for fact in facts if fact.seq >= waits[-1].seq]

    async def _too_late(self, escalation: str, winner: Fact) -> AlreadyAnswered:
        when = moment(winner.at).strftime("%Y-%m-%d %H:%M:%S UTC")
        if winner.address.verb == DECISION and not winner.is_foreign:
            decision = await body(self._log, winner, Decision)
            return AlreadyAnswered(f"{escalation} was already decided by {decision.by} at {when} ({decision.action}).")
        if winner.is_foreign:
            return AlreadyAnswered(f"{escalation} was ended by a foreign message at {when}. Redrive its run.")
        ended = "expired" if winner.address.verb == DUE else "was withdrawn, as its step was stopped,"
        return AlreadyAnswered(f"{escalation} {ended} at {when}.")

    async def _open(self, row: Row) -> Escalation | None:
        """Check a row of the index against the log, and drop it if it can never be right again."""
        address = index.address_of(row)
        journal = await self._log.addresses(whole := address._replace(kind="*", label="*"))
        if address in journal and len(journal) == address.position + 1:
            wait = await self._log.get(address)
            if not (wait and wait.address.verb == ESCALATION and "escalation" in wait.attributes):
                return None
            with contextlib.suppress(InvalidInput, InvalidEvent):  # One damaged case must not hide the others.
                return (await self._view(wait, whole=False)).model_copy(update={"position": row.revision})
            return None
        if len(journal) > address.position:
            await index.add_foreign(self._bus.table, (await self._log.read(whole)).facts)
            await self._bus.table.remove(row.key)
        return None

    async def _view(self, wait: Fact, *, whole: bool) -> Escalation:
        asked, cause, due = await body(self._log, wait, Wait), await self._log.cause_of(wait), due_of(wait)
        shown = cause and (whole or "dataref" not in cause.attributes)
        return Escalation(
            id=wait.attributes["escalation"],
            run_id=await self._log.run_id(wait),
            agent=wait.address.agent,
            to=asked.target or "",
            **asked.failure.model_dump(include={"code", "reason", "detail"}),
            question=asked.failure.reason_without_detail or asked.failure.reason,
            note=asked.note,
            input_type=wait.cause_type,
            input=parsed(await self._log.data(cause)) if cause and shown else None,
            outputs={},
            since=moment(wait.at),
            expires=None if due is None else moment(due),
        )


def _is_approval(wait: Fact) -> bool:
    return wait.attributes.get("code") == ApprovalRequired.__error_code__


def _check_action(wait: Fact, action: str) -> None:
    if action != "reject" and _is_approval(wait) != (action == "approve"):
        if _is_approval(wait):
            raise UsageError("this is a tool call: approve or reject it.")
        if wait.attributes.get("code") == ANSWER_NEEDED:
            raise UsageError('this is a question: give a result that fits its form, such as {"approved": true}.')
        raise UsageError("this is a failed step: give a result, retry or reject.")
