"""Says what an open step is waiting for."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

from handfast.bus.client import Bus
from handfast.contracts.contract import Contract
from handfast.coordinator.views.models import (
    StepView,
    moment,
    parsed,
)
from handfast.coordinator.views.steps import (
    LADDER_WAITS,
)
from handfast.core.entries import QUEUED, Wait
from handfast.core.join import due, waits_for
from handfast.core.run import RunTree
from handfast.core.step import Step, opens_a_step
from handfast.engine.admission import circuit_of, pace_of
from handfast.engine.journal import checkpoint_of, read_latest_generation, step_begun_by
from handfast.engine.threads import thread_at


@dataclass
class Waits:
    bus: Bus
    tree: RunTree
    alive: Counter[str]
    _heads: dict[str, dict[int, int]] = field(default_factory=dict)
    """For each line that has been read, the place that each of its places is behind."""

    def _awaited(self, step: Step) -> list[str]:
        spec = self.tree.join_of(step)
        return waits_for(spec, step, self.tree) if spec and step.gathering else []

    async def describe(self, step: Step, calls: list[Step], view: StepView) -> None:
        known, wait, until = self.tree.catalog.agents.get(step.agent), _wait_of(step), None
        if (spec := self.tree.join_of(step)) and step.gathering:
            view.wait, view.waits_for, until = "inputs", self._awaited(step), due(spec, step)
        elif wait and wait.reason in LADDER_WAITS:
            view.wait, view.waits_for, until = (
                wait.reason,
                list(filter(None, [self.tree.catalog.name_of(wait.fallback), wait.group])),
                wait.due,
            )
        elif holders := await self._holders_of_threads([step, *calls]):
            view.wait, view.waits_for = "thread", holders
        elif place := await self._place_in_line([step, *calls]):
            view.wait, view.waits_for, view.behind = place
        elif nodes := {node for call in calls if (node := node_of(call))}:
            view.wait, view.waits_for = "nodes", sorted(nodes)
        elif calls:
            view.wait = "approval" if calls[0].kind == "approval" else "call"
            view.waits_for = sorted(
                {own.group if (own := _wait_of(call)) and own.group else self.tree.name_of(call) for call in calls}
            )
        elif known:
            view.wait, until = await self._held_back(known.contract, step)
        view.deadline = None if until is None else moment(until)

    async def _place_in_line(self, steps: list[Step]) -> tuple[str, list[str], str | None] | None:
        """If one of these steps is in its agent's line, return the wait, who has its value, and that one's run."""
        log, catalog = self.bus.log, self.tree.catalog
        for step in steps:
            contract = known.contract if (known := catalog.agents.get(step.agent)) else None
            if not (contract and contract.has_a_line) or step.dispatch or step.response_to(step.prompt):
                continue
            if step.agent not in self._heads:
                self._heads[step.agent] = (await checkpoint_of(self.bus.table, step.agent)).heads()
            own = (step.journal[0] if step.journal and opens_a_step(step.journal[0]) else step.cause).seq
            first = self._heads[step.agent].get(own, own)
            fact = await log.by_seq(first) if first != own else None
            if holder := await step_begun_by(log, step.agent, fact):
                await read_latest_generation(log, holder)
                run_id = await log.run_id(holder.cause)
                state = f", which failed with {holder.code}" if holder.failed else ""
                return "order", [f"{contract.name} in run {run_id}{state}"], run_id
            if contract.fair_by and step is steps[0] and step.generation == 0 and self.alive[contract.name]:
                return "turn", [], None
        return None

    async def _holders_of_threads(self, steps: list[Step]) -> list[str]:
        """Say who has each thread that one of these steps is in line for."""
        memos = [memo for step in steps for memo in step.memos if memo.address.verb == QUEUED]
        own, holders = {(step.run, step.token) for step in steps}, []
        for key in {parsed(await self.bus.log.data(memo)) for memo in memos}:
            line = (await thread_at(self.bus.table, str(key)).read()).line
            if any((place.run, place.token) in own for place in line[1:]):
                latest = await self.bus.log.at(line[0].run, line[0].since)
                run_id = await self.bus.log.run_id(latest) if latest else line[0].run
                holders.append(f"{self.tree.catalog.name_of(line[0].agent)} in run {run_id}")
        return sorted(holders)

    async def _held_back(self, contract: Contract, step: Step) -> tuple[str | None, float | None]:
        if contract.breaker:
            circuit = (await circuit_of(self.bus.table, step.agent).read()).under(contract.breaker)
            if circuit.open_until and circuit.trial != step.token:
                return "breaker", circuit.open_until
        now, limit = self.bus.log.now(), contract.rate_limit
        if limit and (await pace_of(self.bus.table, step.agent).read()).wait(limit, now):
            return "rate_limit", None
        return None, None


def _wait_of(step: Step) -> Wait | None:
    return step.wait.entry if step.wait and isinstance(step.wait.entry, Wait) else None


def node_of(step: Step) -> str | None:
    return step.call.node or None if step.call else None
