"""Turns a run's tree into the views that readers are given."""

from __future__ import annotations

import contextlib
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from pydantic import TypeAdapter

from handfast.bus.client import Bus
from handfast.bus.log import Log
from handfast.contracts.errors import AgentError, Retired
from handfast.contracts.exceptions import InvalidEvent, NotFound
from handfast.coordinator.views.models import (
    CallView,
    Crossing,
    EventView,
    Part,
    PathEntry,
    RunSummary,
    RunView,
    StepDetail,
    StepView,
    Text,
    moment,
    parsed,
)
from handfast.coordinator.views.steps import (
    gathered_by,
    history,
    memos_of,
    moment_of,
    outputs_of,
    usage_of,
)
from handfast.coordinator.views.waits import Waits, node_of
from handfast.core import undo
from handfast.core.catalog import Catalog
from handfast.core.entries import TOOL, TURN, Fact
from handfast.core.facts import LATER, ROOT
from handfast.core.run import RunTree
from handfast.core.step import Status, Step
from handfast.core.summary import Summary, summarise
from handfast.engine.answers import who_answered
from handfast.engine.index import with_text
from handfast.llm.budget import budget_of
from handfast.llm.history import ModelTurn, ToolCall
from handfast.registry.reader import Reader
from handfast.telemetry import traces

if TYPE_CHECKING:
    from handfast.flows.path import Visit


def summary_view(summary: Summary, catalog: Catalog, alive: Counter[str], now: float) -> RunSummary:
    state = summary.state
    return RunSummary(
        run_id=summary.run_id or "",
        type=state.type,
        status=state.status,
        started=moment(summary.at),
        duration=round((now if state.working or state.gathering else summary.last_at) - summary.at, 6),
        waiting_on=state.waiting_on(catalog, alive),
        codes=list(state.codes),
        labels=dict(summary.labels),
    )


@dataclass
class Description:
    bus: Bus
    reader: Reader
    tree: RunTree
    alive: Counter[str]

    @cached_property
    def _waits(self) -> Waits:
        return Waits(self.bus, self.tree, self.alive)

    @cached_property
    def _undoings(self) -> list[undo.Undoing]:
        return undo.undoings(self.tree)

    async def summary(self) -> RunSummary:
        assert self.tree.root
        summary = await with_text(self.bus.log, summarise(self.tree), self.tree.root)
        return summary_view(summary, self.tree.catalog, self.alive, self.bus.log.now())

    async def whole(self, *, data: bool) -> RunView:
        log, root = self.bus.log, self.tree.root
        assert root
        by_agent: dict[str, list[Fact]] = {}
        for fact in self.tree.facts:
            by_agent.setdefault(self.tree.catalog.name_of(fact.address.agent), []).append(fact)
        if (budget := root.token_budget) is not None:
            budget += (await budget_of(self.bus.table, root.address.run).read()).added
        return RunView(
            usage=usage_of(self.tree.facts),
            usage_by_agent={agent: usage for agent in sorted(by_agent) if (usage := usage_of(by_agent[agent]))},
            token_budget=budget,
            called=self.tree.catalog.name_of(root.output.called) or None,
            published_by=root.output.published_by or None,
            cancellation=await moment_of(log, stop) if (stop := self.tree.cancellation) else None,
            trace_id=traces.trace_id(root.attributes),
            **dict(await self.summary()),
            metadata=await metadata_of(log, root),
            steps=[await self._step(step) for step in self.tree.steps] + await self._undos(),
            events=[
                await event_view(log, self.tree.catalog, fact, with_data=data) for fact in self.tree.shown.values()
            ],
        )

    async def detail(self, step_id: str) -> StepDetail:
        if any(one.id == step_id and one.undo is None for one in self._undoings):
            return StepDetail(parts=[], said=[])
        candidates = (*self.tree.steps, *(one.undo for one in self._undoings if one.undo))
        if (step := next((step for step in candidates if step.id == step_id), None)) is None:
            raise NotFound(f"the run has no step {step_id!r:.200}.")
        steps, parts = [step, *step.descendants], []
        visits = {one: await self._visits(one, with_data=True) for one in steps}
        places = {call: visit for own in visits.values() for visit in own for call in visit.calls}
        placed = {one.id: one for one in steps}
        for one in steps:
            if one.id not in places:
                parts.append(await self._part(one, None))
            for visit in visits[one]:
                parts += [await self._part(placed[call], visit) for call in visit.calls if call in placed]
                if not visit.calls:
                    parts.append(_computed_part(one, self.tree.name_of(one), visit))
        turns = [(memo, await self.bus.log.body(memo, ModelTurn)) for memo in memos_of(step, TURN)]
        said = [
            Text(agent=self.tree.catalog.author_of(memo), step=step.id, text=turn.text)
            for memo, turn in turns
            if turn.text
        ]
        return StepDetail(parts=parts, said=said)

    async def _undos(self) -> list[StepView]:
        """Return a view of each undo in its order, also of those that have yet to begin."""
        tree, views = self.tree, []
        own = {step.id: step for step in tree.steps}
        before = sorted({tree.name_of(step) for step in tree.all_steps if step.is_finishing}) if self._undoings else []
        for one in self._undoings:
            assert tree.cancellation
            name, began = tree.catalog.name_of(one.step.agent), tree.cancellation.at
            view = StepView(id=one.id, agent=name, status="waiting", input="", started=moment(began), duration=0)
            if one.undo:
                view = await self._step(one.undo)
            elif one.is_abandoned:
                view.status, view.code, view.reason = (
                    "failed",
                    Retired.__error_code__,
                    f"{name} was retired before this",
                )
            else:
                view.wait, view.waits_for, view.replicas = "undos" if before else None, before, self.alive[name]
                view.duration = round(self.bus.log.now() - began, 6)
            is_a_node = one.step.call and one.step.call.flow  # Otherwise it is the undo of an agent that a node called.
            view.undoes, view.node = one.step.id, node_of(one.step) if is_a_node else None
            view.input = own.get(tree.outermost(one.step.id), one.step).cause.event_id
            views.append(view)
            if one.result and not (one.is_over or before):
                before = [name]
        return views

    async def _part(self, step: Step, visit: Visit | None) -> Part:
        log = self.bus.log
        inputs = [step.cause, *await gathered_by(log, self.tree, step.journal)]
        return Part(
            id=step.id,
            agent=self.tree.name_of(step),
            kind=step.kind,
            node=node_of(step),
            round=visit.round if visit else None,
            index=visit.index if visit else None,
            status=step.status,
            inputs=[await event_view(log, self.tree.catalog, fact, with_data=True) for fact in inputs],
            outputs=[await event_view(log, self.tree.catalog, fact, with_data=True) for fact in outputs_of(step)],
        )

    async def _step(self, step: Step) -> StepView:
        log, outcome, is_open = self.bus.log, step.outcome, step.is_open()
        calls = [call for call in step.descendants if call.kind != "fallback"]
        visits = await self._visits(step, with_data=False)
        places = {call: visit for visit in visits for call in visit.calls}
        view = StepView(
            id=step.id,
            agent=self.tree.name_of(step),
            status=step.status,
            input=step.cause.event_id,
            output=outcome.event_type or None if outcome and not step.failed else None,
            events=list(dict.fromkeys(event.event_id for event in (*outputs_of(step), *step.events))),
            started=moment(step.cause.at),
            gathered=[fact.event_id for fact in await gathered_by(log, self.tree, step.journal)],
            duration=round(max((log.now() if is_open else step.ended_at or 0) - step.cause.at, 0), 6),
            attempts=step.attempts,
            answered_by=await who_answered(log, self.tree, step),
            history=await history(log, step),
            calls=[await self._call(call, places.get(call.id)) for call in calls],
            tool_calls=[await log.body(memo, ToolCall) for memo in memos_of(step, TOOL)],
            usage=usage_of(memos_of(step, TURN)),
            path=_path(step, visits) or await self._path_of_an_older_release(step),
        )
        if is_open:
            view.replicas = self.alive[view.agent]
            await self._waits.describe(step, [call for call in calls if call.is_open()], view)
        elif outcome and step.failed:
            failure = await log.failure(outcome)
            view.code, view.reason, view.detail = failure.code, failure.reason, failure.detail
            view.absorbed = step in self.tree.absorbed
        return view

    def _is_a_flow(self, step: Step) -> bool:
        known = self.tree.catalog.agents.get(step.agent)
        is_a_node = step.call is not None and bool(step.call.flow)
        return known is not None and not is_a_node and any(contract.flow for contract in known.history.values())

    async def _visits(self, step: Step, *, with_data: bool) -> list[Visit]:
        if not self._is_a_flow(step):
            return []
        from handfast.flows.path import visits_of  # Most commands never meet a flow, and start sooner without this.

        with contextlib.suppress(AgentError, LookupError):  # A damaged record must not hide the rest of the run.
            return await visits_of(self.reader, step, with_data=with_data)
        return []

    async def _path_of_an_older_release(self, step: Step) -> list[PathEntry]:
        if not (step.memos and self._is_a_flow(step)):
            return []
        from handfast.flows.upgrade import stored_path

        return TypeAdapter(list[PathEntry]).validate_json(await stored_path(self.bus.log, step) or "[]")

    async def _call(self, call: Step, visit: Visit | None) -> CallView:
        return CallView(
            id=call.id,
            agent=self.tree.name_of(call),
            kind="approval" if call.kind == "approval" else "call",
            node=node_of(call),
            round=visit.round if visit else None,
            index=visit.index if visit else None,
            status=call.status,
            code=call.code,
            history=await history(self.bus.log, call),
        )


def _status_of(flow: Step, visit: Visit) -> Status:
    if visit.has_ended:
        return "failed" if visit.failure else "completed"
    return "waiting" if flow.is_open() else "cancelled"


def _path(flow: Step, visits: list[Visit]) -> list[PathEntry]:
    return [
        PathEntry(
            node=visit.node,
            round=visit.round,
            status=_status_of(flow, visit),
            code=visit.failure.code if visit.failure else None,
            edges=[Crossing(**edge._asdict()) for edge in visit.edges],
        )
        for visit in visits
        if visit.index is None
    ]


def _computed_part(flow: Step, name: str, visit: Visit) -> Part:
    """Show a node that only computes, or a whole loop, in the same form as a node that is a step."""
    part_id = ".".join(map(str, [flow.id, visit.node, visit.round, *([] if visit.index is None else [visit.index])]))

    def values(kind: str, data: Any) -> EventView:
        time = moment(visit.fact.at)
        return EventView(
            id=f"{part_id}.{kind}", type=f"handfast.node.{kind}", version=1, agent=name, time=time, data=data
        )

    return Part(
        id=part_id,
        agent=name,
        kind="node",
        node=visit.node,
        round=visit.round,
        index=visit.index,
        status=_status_of(flow, visit),
        inputs=[values("values", visit.received)],
        outputs=[values("output", visit.output)] if visit.has_ended and not visit.failure else [],
    )


async def metadata_of(log: Log, root: Fact) -> dict[str, Any]:
    metadata = parsed((await log.metadata(root)).encode())
    return metadata if isinstance(metadata, dict) else {}


async def event_view(log: Log, catalog: Catalog, fact: Fact, *, with_data: bool) -> EventView:
    data = None
    with contextlib.suppress(InvalidEvent):  # An event whose data is missing is still shown.
        data = parsed(await log.data(fact)) if with_data else None
    return EventView(
        id=fact.event_id,
        type=fact.event_type,
        version=fact.event_version,
        agent=None if fact.address.agent in (ROOT, LATER) else catalog.author_of(fact),
        time=moment(fact.at),
        data=data,
    )
