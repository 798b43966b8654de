"""The audit trail: a row for each event from outside and for each step, read from the log."""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass
from datetime import datetime

from pydantic import BaseModel

from handfast.bus.log import Log
from handfast.contracts.errors import InvalidInput
from handfast.contracts.exceptions import InvalidEvent
from handfast.coordinator.views.models import moment
from handfast.coordinator.views.parts import gathered_by, kind_of
from handfast.core.facts import FAILED, LATER, OUT, REPLY, STOP, Fact, StepToken, matching
from handfast.core.journal import CANCELLED, DECISION, REDRIVE, STOPPED, Call, Decision, Order
from handfast.core.run import Step, Tree
from handfast.engine.outcomes import body
from handfast.registry.store import Registry


class AuditRow(BaseModel):
    time: datetime
    """When it ended or, while it is open, last changed."""
    run_id: str
    step: str
    kind: str
    """event, step, fallback, call, node or approval; or run, for its cancellation."""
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
                    Tree((await self.log.read(matching(run), [fact])).facts, await registry.current())
                ):
                    if since <= row.time.timestamp() < until and row.status != "waiting":
                        yield row

    async def of_run(self, tree: Tree) -> list[AuditRow]:
        if tree.root is None:
            return []
        run_id = await self.log.run_id(tree.root)
        outside = [tree.root, *(fact for fact in tree.events.values() if fact.address.agent == LATER)]
        rows = [await self._event(run_id, fact) for fact in outside]
        rows += [await self._cancellation(run_id, tree.cancellation)] if tree.cancellation else []
        for step in (*tree.steps, *tree.calls.values()):
            rows += [await self._journal(run_id, tree, step, number) for number in sorted(step.generations) or [0]]
        return sorted(rows, key=lambda row: row.time)

    async def _event(self, run_id: str, fact: Fact) -> AuditRow:
        return AuditRow(
            time=moment(fact.at),
            run_id=run_id,
            step=fact.address.step,
            kind="event",
            output=_type(fact),
            output_sha256=_hash(fact),
            status="published",
            published_by=fact.attributes.get("publishedby")
            or fact.attributes.get("publisher", "").split("/")[0]
            or None,
            verified=await self._verified([fact]),
        )

    async def _cancellation(self, run_id: str, fact: Fact) -> AuditRow:
        return AuditRow(
            time=moment(fact.at),
            run_id=run_id,
            step=fact.address.step,
            kind="run",
            status=CANCELLED,
            decided_by="".join(who for who, _ in await self._deeds([fact])),
            decision=CANCELLED,
            verified=await self._verified([fact]),
        )

    async def _journal(self, run_id: str, tree: Tree, step: Step, generation: int) -> AuditRow:
        journal = step.generations.get(generation, [])
        last = journal[-1] if journal else step.cause
        outcome = last if journal and (last.address.kind in (OUT, REPLY) or last.is_foreign) else None
        emitted = [fact for fact in step.emitted if StepToken.parse(fact.address.step).generation == generation]
        gathered, deeds = await gathered_by(self.log, tree, journal), await self._deeds(journal)
        began = journal[0] if generation or step.id in tree.calls else step.cause
        contract = began.attributes.get("flow") or (outcome.attributes.get("contract") if outcome else None)
        versions = list(known.history) if (known := tree.catalog.agents.get(step.agent)) else []
        failed, stopped = (
            outcome is not None and (last.address.label == FAILED or last.is_foreign),
            last.address.kind == STOP,
        )
        is_approval = (kind := kind_of(step)) == "approval"
        return AuditRow(
            time=moment(last.at),
            run_id=run_id,
            step=str(StepToken(step.id, generation, "")),
            kind=kind,
            agent=step.agent,
            node=began.attributes.get("node"),
            contract_version=versions.index(contract) + 1 if contract in versions else None,
            contract=contract,
            input=await self._tool_of(began) if is_approval else _type(step.cause),
            input_sha256=_hash(began if is_approval else step.cause),
            gathered_sha256=list(map(_hash, gathered)),
            output=_type(outcome) if outcome and outcome.address.holds_event else None,
            output_sha256=_hash(outcome) if outcome else None,
            emitted_sha256=list(map(_hash, emitted)),
            duration=round(last.at - began.at, 6) if outcome or stopped else None,
            status="failed" if failed else "completed" if outcome else "cancelled" if stopped else "waiting",
            code=last.attributes.get("code") if journal else None,
            decided_by="; ".join(who for who, _ in deeds) or None,
            decision="; ".join(what for _, what in deeds) or None,
            verified=await self._verified([step.cause, *gathered, *journal, *emitted]),
        )

    async def _tool_of(self, call: Fact) -> str | None:
        with contextlib.suppress(InvalidInput):
            if asked := (await body(self.log, call, Call)).asked:
                return f"tool {asked.detail.get('tool')}"
        return None

    async def _deeds(self, journal: Sequence[Fact]) -> list[tuple[str, str]]:
        deeds: list[tuple[str, str]] = []
        for position, fact in enumerate(journal):
            with contextlib.suppress(InvalidInput):
                if fact.address.verb == DECISION and not _was_refused(journal, position):
                    decision = await body(self.log, fact, Decision)
                    deeds.append((decision.by, decision.action))
                elif fact.address.verb in (REDRIVE, STOPPED, CANCELLED):
                    deeds.append(((await body(self.log, fact, Order)).by, fact.address.verb))
        return deeds

    async def _verified(self, facts: Sequence[Fact]) -> bool | None:
        if not self.verify:
            return None
        try:
            return all([hashlib.sha256(await self.log.data(fact)).hexdigest() == _hash(fact) for fact in facts])
        except InvalidEvent:
            return False


def _was_refused(journal: Sequence[Fact], decision: int) -> bool:
    """If the agent's model refuses an answer, the fact after it asks what the one before it did."""
    around = [fact.attributes.get("escalation") for fact in journal[decision - 1 : decision + 2 : 2]]
    return len(around) == 2 and around[0] is not None and around[0] == around[1]


def _hash(fact: Fact) -> str:
    return fact.attributes.get("datasha256", "")


def _type(fact: Fact) -> str:
    return f"{fact.address.label} v{fact.number('dataversion')}"
