"""The audit trail: a row for each event from outside and for each step, read from the log."""

from __future__ import annotations

import contextlib
import hashlib
import math
from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass
from datetime import datetime

from pydantic import BaseModel

from handfast.bus.log import Log
from handfast.contracts.errors import InvalidInput
from handfast.contracts.exceptions import InvalidEvent
from handfast.coordinator.views.models import moment
from handfast.coordinator.views.steps import gathered_by, usage_of
from handfast.core.bodies import CallDetail, Decision, Order
from handfast.core.entries import Cancelled, Decided, Fact, Outcome, Redriven, Stopped, Unverified, Wait
from handfast.core.facts import LATER, matching, parse_token, step_token
from handfast.core.run import RunTree
from handfast.core.step import Step
from handfast.core.transition import is_in_time
from handfast.registry.store import Registry


class AuditRow(BaseModel):
    time: datetime
    """When it ended or, while it is open, last changed."""
    run_id: str
    step: str
    kind: str
    """event, step, fallback, call, node, approval or undo; or run, for its cancellation."""
    agent: str | None = None
    node: str | None = None
    contract_version: int | None = None
    """1 is the first contract that the agent registered."""
    contract: str | None = None
    input: str | None = None
    input_sha256: str | None = None
    gathered_sha256: list[str] = []
    output: str | None = None
    output_sha256: str | None = None
    """For a failed step, that of its failure."""
    emitted_sha256: list[str] = []
    duration: float | None = None
    status: str
    code: str | None = None
    published_by: str | None = None
    decided_by: str | None = None
    """Each person who decided, redrove or stopped it, in order."""
    decision: str | None = None
    verified: bool | None = None
    """Whether the stored data still has these hashes. None unless that was asked for."""
    models: list[str] = []
    """The language models that answered, as their providers name them."""
    undoes: str | None = None
    """For an undo, the step that it takes back."""


@dataclass
class Audit:
    log: Log
    verify: bool

    async def between(self, registry: Registry, since: float, until: float) -> AsyncGenerator[AuditRow]:
        """Run by run, the rows whose time is from `since` up to but not including `until`.

        Open steps are left out, so that a range in the past always has the same rows.
        """
        stream, seen = self.log.stream, set[str]()
        async for fact in self.log.walk(
            matching(), await stream.first_since(since), await stream.first_since(until) - 1
        ):
            if (run := fact.address.run) not in seen:
                seen.add(run)
                for row in await self.of_run(
                    RunTree((await self.log.read(matching(run), [fact])).facts, await registry.current())
                ):
                    if since <= row.time.timestamp() < until and row.status != "waiting":
                        yield row

    async def of_run(self, tree: RunTree) -> list[AuditRow]:
        if tree.root is None:
            return []
        run_id = await self.log.run_id(tree.root)
        outside = [tree.root, *(fact for fact in tree.shown.values() if fact.address.agent == LATER)]
        rows = [await self._event(run_id, fact) for fact in outside]
        rows += [await self._cancellation(run_id, tree.cancellation)] if tree.cancellation else []
        for step in tree.all_steps:
            rows += [await self._journal(run_id, tree, step, number) for number in sorted(step.journals) or [0]]
        return sorted(rows, key=lambda row: row.time)

    async def _event(self, run_id: str, fact: Fact) -> AuditRow:
        return AuditRow(
            time=moment(fact.at),
            run_id=run_id,
            step=fact.address.step,
            kind="event",
            output=_type(fact),
            output_sha256=fact.sha256,
            status="published",
            published_by=fact.output.published_by or fact.output.publisher.partition("/")[0] or None,
            verified=await self._verified([fact]),
        )

    async def _cancellation(self, run_id: str, fact: Fact) -> AuditRow:
        return AuditRow(
            time=moment(fact.at),
            run_id=run_id,
            step=fact.address.step,
            kind="run",
            status=Cancelled.verb,
            decided_by="".join(who for who, _ in await self._deeds([fact])),
            decision=Cancelled.verb,
            verified=await self._verified([fact]),
        )

    async def _journal(self, run_id: str, tree: RunTree, whole: Step, generation: int) -> AuditRow:
        """Return the row of one generation of a step."""
        journal = whole.journals.get(generation, [])
        step = Step(whole.agent, whole.cause, step_token(whole.id, generation), journal)
        step.cancellation = whole.cancellation
        outcome, last = step.outcome, step.end or step.cancellation or (journal[-1] if journal else step.cause)
        emitted = [fact for fact in whole.emitted if parse_token(fact.address.step)[1] == generation]
        gathered, deeds = await gathered_by(self.log, tree, journal), await self._deeds(journal)
        if (undo := step.undo_request) and (result := await self.log.at(step.run, undo.result_seq)):
            gathered = [result]
        began = journal[0] if generation else step.cause if step.is_owed else step.call_fact or step.cause
        ran = outcome.entry.contract if outcome and isinstance(outcome.entry, Outcome) else ""
        contract = (step.call and step.call.flow) or ran or None
        versions = list(known.history) if (known := tree.catalog.agents.get(step.agent)) else []
        since, until = (
            began.seq if generation else 0,
            last.seq if outcome and generation < whole.generation else math.inf,
        )
        usage = usage_of(memo for memo in whole.memos if since < memo.seq < until)
        is_approval = step.kind == "approval"
        return AuditRow(
            time=moment(last.at),
            run_id=run_id,
            step=step.token,
            kind=step.kind,
            agent=tree.name_of(step),
            node=step.call.node or None if step.call else None,
            contract_version=versions.index(contract) + 1 if contract in versions else None,
            contract=contract,
            input=await self._tool_of(began) if is_approval else _type(step.cause),
            input_sha256=(began if is_approval else step.cause).sha256,
            gathered_sha256=[fact.sha256 for fact in gathered],
            output=_type(outcome) if outcome and outcome.event_type else None,
            output_sha256=outcome.sha256 if outcome else None,
            emitted_sha256=[fact.sha256 for fact in emitted],
            duration=round(max(last.at - began.at, 0), 6) if outcome or step.stopped else None,
            status="completed" if outcome and not step.failed else step.status,
            code=step.code or (last.entry.code or None if isinstance(last.entry, Wait) else None),
            decided_by="; ".join(who for who, _ in deeds) or None,
            decision="; ".join(what for _, what in deeds) or None,
            verified=await self._verified([step.cause, *gathered, *journal, *emitted]),
            models=usage.models if usage else [],
            undoes=step.undo_request.undoes if step.undo_request else None,
        )

    async def _tool_of(self, call: Fact) -> str | None:
        with contextlib.suppress(InvalidInput):
            if asked := (await self.log.body(call, CallDetail)).asked:
                return f"tool {asked.detail.get('tool')}"
        return None

    async def _deeds(self, journal: Sequence[Fact]) -> list[tuple[str, str]]:
        deeds: list[tuple[str, str]] = []
        for position, fact in enumerate(journal):
            with contextlib.suppress(InvalidInput):
                if isinstance(fact.entry, Decided | Unverified) and _counts(journal, position):
                    decision = await self.log.body(fact, Decision)
                    mark = " (unverified)" if isinstance(fact.entry, Unverified) else ""
                    deeds.append((decision.by + mark, decision.action))
                elif isinstance(fact.entry, Redriven | Stopped):
                    deeds.append(((await self.log.body(fact, Order)).by, fact.entry.verb))
        return deeds

    async def _verified(self, facts: Sequence[Fact]) -> bool | None:
        if not self.verify:
            return None
        try:
            return all([hashlib.sha256(await self.log.data(fact)).hexdigest() == fact.sha256 for fact in facts])
        except InvalidEvent:
            return False


def _counts(journal: Sequence[Fact], decision: int) -> bool:
    """A decision does not count if it was late, or if the agent refused it and asked the same question again."""
    around = [fact.entry for fact in journal[decision - 1 : decision + 2 : 2]]
    asked = [entry.escalation for entry in around if isinstance(entry, Wait) and entry.escalation]
    return is_in_time(journal[decision], journal[decision - 1]) and not (len(asked) == 2 and asked[0] == asked[1])


def _type(fact: Fact) -> str:
    return f"{fact.event_type} v{fact.event_version}"
