"""Turns a run's tree into the views that readers are given."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import TypeAdapter

from handfast.bus.client import Bus
from handfast.bus.log import Log
from handfast.contracts.contract import Contract
from handfast.contracts.exceptions import NotFound
from handfast.coordinator.views.history import history, tell
from handfast.coordinator.views.models import (
    PATH,
    CallView,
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
from handfast.coordinator.views.parts import gathered_by, kind_of, outputs_of
from handfast.coordinator.views.usage import tool_calls, usage_of
from handfast.core.facts import LATER, ROOT, Fact
from handfast.core.join import due, gather
from handfast.core.journal import ESCALATION, FALLBACK, RETRY, attempts_made, due_of
from handfast.core.run import Step, Tree
from handfast.engine.admission import circuit_of, pace_of
from handfast.engine.outcomes import body, failure_of
from handfast.llm.budget import budget_of
from handfast.llm.history import TURN, ModelTurn
from handfast.telemetry import traces

_PATH = TypeAdapter(list[PathEntry])


@dataclass
class Description:
    bus: Bus
    tree: Tree
    alive: Counter[str]

    async def summary(self) -> RunSummary:
        tree, root = self.tree, self.tree.root
        assert root
        open_steps = [step for step in tree.steps if step.is_open()]
        # A live join that waits for others is not itself what the run is waiting on.
        waiting_on = {step.agent for step in open_steps if not (self.alive[step.agent] and self._awaited(step))}
        return RunSummary(
            run_id=await self.bus.log.run_id(root),
            type=root.address.label,
            status=tree.status,
            started=moment(root.at),
            duration=round((self.bus.log.stream.now() if open_steps else tree.facts[-1].at) - root.at, 6),
            waiting_on=sorted(waiting_on or {step.agent for step in open_steps}),
            codes=list(dict.fromkeys(step.code or "?" for step in tree.failures)),
        )

    async def whole(self, *, data: bool) -> RunView:
        assert self.tree.root
        notes: dict[str, list[Fact]] = {}
        for fact in self.tree.facts:
            notes.setdefault(fact.address.agent, []).append(fact)
        budget = None
        if "tokenbudget" in (root := self.tree.root).attributes:
            budget = root.number("tokenbudget") + (await budget_of(self.bus.table, root.address.run).read()).added
        return RunView(
            usage=usage_of(self.tree.facts),
            usage_by_agent={agent: usage for agent in sorted(notes) if (usage := usage_of(notes[agent]))},
            token_budget=budget,
            called=root.attributes.get("called"),
            published_by=root.attributes.get("publishedby"),
            cancellation=await tell(self.bus.log, stop, None) if (stop := self.tree.cancellation) else None,
            trace_id=traces.trace_id(root.attributes),
            **dict(await self.summary()),
            metadata=await metadata_of(self.bus.log, root),
            steps=[await self._step(step) for step in self.tree.steps],
            events=[await event_view(self.bus.log, fact, with_data=data) for fact in self.tree.shown.values()],
        )

    async def detail(self, step_id: str) -> StepDetail:
        log, tree = self.bus.log, self.tree
        if (step := next((step for step in tree.steps if step.id == step_id), None)) is None:
            raise NotFound(f"the run has no step {step_id!r:.200}.")
        others = [call for call in tree.calls.values() if tree.taken_for.get(call.id) is step]
        turns = [(note, await body(log, note, ModelTurn)) for note in step.notes if note.address.verb == TURN]
        return StepDetail(
            parts=[await self._part(one) for one in (step, *others)],
            said=[Text(agent=note.address.agent, step=step.id, text=turn.text) for note, turn in turns if turn.text],
        )

    async def _part(self, step: Step) -> Part:
        log = self.bus.log
        inputs = [step.cause, *await gathered_by(log, self.tree, step.journal)]
        return Part(
            id=step.id,
            agent=step.agent,
            kind=kind_of(step),
            node=step.journal[0].attributes.get("node") if step.journal else None,
            status=status_of(step),
            inputs=[await event_view(log, fact, with_data=True) for fact in inputs],
            outputs=[await event_view(log, fact, with_data=True) for fact in outputs_of(step.journal, step.emitted)],
        )

    def _awaited(self, step: Step) -> list[str]:
        spec = self.tree.join_of(step)
        if spec is None or not step.gathering:
            return []
        unsettled = [one for one in gather(spec, step, self.tree) if not one.settled]
        return sorted({other.agent for one in unsettled for other in one.awaited})

    async def _step(self, step: Step) -> StepView:
        log, outcome, is_open = self.bus.log, step.outcome, step.is_open()
        view = StepView(
            id=step.id,
            agent=step.agent,
            status=status_of(step),
            input=step.cause.address.step,
            output=outcome.address.label if outcome and outcome.address.holds_event and not step.failed else None,
            events=[event.address.step for event in outputs_of(step.journal, [*step.emitted, *step.asides])],
            started=moment(step.cause.at),
            gathered=[fact.address.step for fact in await gathered_by(log, self.tree, step.journal)],
            duration=round((log.stream.now() if is_open else step.journal[-1].at) - step.cause.at, 6),
            attempts=attempts_made(step.journal),
            answered_by=outcome.attributes.get("answeredby") if outcome else None,
            history=await history(log, step),
            calls=[await self._call(call) for call in step.calls],
            tool_calls=await tool_calls(log, step.notes),
            usage=usage_of(step.notes),
            path=await self._path(step),
        )
        if is_open:
            view.replicas = self.alive[step.agent]
            await self._say_what_it_waits_for(step, view)
        elif outcome and step.failed:
            failure = await failure_of(log, outcome)
            view.code, view.reason, view.detail = failure.code, failure.reason, failure.detail
            view.absorbed = step in self.tree.absorbed
        return view

    async def _path(self, step: Step) -> list[PathEntry]:
        notes = [note for note in step.notes if note.address.verb == PATH and note.attributes["forstep"] == step.id]
        return _PATH.validate_json(await self.bus.log.data(notes[-1])) if notes else []

    async def _say_what_it_waits_for(self, step: Step, view: StepView) -> None:
        last, known = step.journal[-1] if step.journal else None, self.tree.catalog.agents.get(step.agent)
        until = None
        if (spec := self.tree.join_of(step)) and step.gathering:
            view.wait, view.waits_for, until = "inputs", self._awaited(step), due(spec, step)
        elif last and last.address.verb in (RETRY, FALLBACK, ESCALATION):
            view.wait, until = last.address.verb, due_of(last)
            view.waits_for = [last.attributes[name] for name in ("fallback", "group") if name in last.attributes]
        elif nodes := [call for call in step.calls if call.is_open() and "node" in call.journal[0].attributes]:
            view.wait, view.waits_for = "nodes", sorted({call.journal[0].attributes["node"] for call in nodes})
        elif waited := [call for call in step.calls if call.is_open()]:
            view.wait = "call" if "approval" not in waited[0].journal[0].attributes else "approval"
            view.waits_for = sorted({call.journal[-1].attributes.get("group", call.agent) for call in waited})
        elif known:
            view.wait, until = await self._held_back(known.contract, step)
        view.deadline = None if until is None else moment(until)

    async def _held_back(self, contract: Contract, step: Step) -> tuple[str | None, float | None]:
        if contract.breaker:
            circuit = (await circuit_of(self.bus.table, step.agent).read()).under(contract.breaker)
            if circuit.open_until and circuit.trial != step.token:
                return "breaker", circuit.open_until
        now, limit = self.bus.log.stream.now(), contract.rate_limit
        if limit and (await pace_of(self.bus.table, step.agent).read()).wait(limit, now):
            return "rate_limit", None
        return None, None

    async def _call(self, call: Step) -> CallView:
        return CallView(
            id=call.id,
            agent=call.agent,
            kind="approval" if "approval" in call.journal[0].attributes else "call",
            node=call.journal[0].attributes.get("node"),
            status=status_of(call),
            code=call.code,
            history=await history(self.bus.log, call),
        )


def status_of(step: Step) -> Literal["waiting", "completed", "failed", "cancelled"]:
    return "waiting" if step.is_open() else "cancelled" if step.stopped else "failed" if step.failed else "completed"


async def metadata_of(log: Log, root: Fact) -> dict[str, Any]:
    metadata = parsed((await log.attribute(root, "metadata") or "{}").encode())
    return metadata if isinstance(metadata, dict) else {}


async def event_view(log: Log, fact: Fact, *, with_data: bool) -> EventView:
    address = fact.address
    return EventView(
        id=address.step,
        type=address.label,
        version=fact.number("dataversion"),
        agent=None if address.agent in (ROOT, LATER) else address.agent,
        time=moment(fact.at),
        data=parsed(await log.data(fact)) if with_data else None,
    )
