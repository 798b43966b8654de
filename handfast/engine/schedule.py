"""Starts a run at each tick of an agent's or a flow's schedule. `core.schedule` decides, and every replica takes part.

A flow's tick is an event of its own input type. Every agent's tick has the same type, so no agent subscribes to that:
the run's first event names the agent, and a prompt begins its step. The step's outcome is an ordinary event.
"""

from __future__ import annotations

import asyncio
import contextlib
import json
import logging
from datetime import UTC, datetime

from handfast.bus.client import Bus
from handfast.bus.table import Row
from handfast.contracts.contract import Contract
from handfast.contracts.events import encode, type_of
from handfast.contracts.exceptions import HandfastError, Refusal, RunConflict
from handfast.contracts.schedule import Schedule, Tick, TickSkipped
from handfast.core.catalog import Registered
from handfast.core.encoding import label_of
from handfast.core.entries import Redriven, Resumed
from handfast.core.facts import OUT, ROOT, STOP, TO, Address, matching, run_token
from handfast.core.run import RunTree
from handfast.core.schedule import (
    Due,
    Skip,
    Ticked,
    Work,
    adopted,
    carried_out,
    decided,
    due_ticks,
    is_a_tick_of,
    still_running,
    utc_text,
)
from handfast.core.step import Step
from handfast.core.undo import has_work_left
from handfast.engine.overruns import TIME_TO_STOP, Overruns
from handfast.engine.publisher import Publisher, Start
from handfast.registry.store import Registry

logger = logging.getLogger("handfast")

_LONGEST_SLEEP = 5.0
"""A notification can be missed, and another process can die between deciding on a tick and starting it."""
_MOST_UNREAD = 10_000
"""Once the log has grown by so many facts, it is searched for earlier work, so that no tick waits for a long search."""


async def keep_ticking(bus: Bus, registry: Registry, log_name: str) -> None:
    """Keep the schedule of whichever contract of an agent is current, until cancelled.

    For an agent that has never had a schedule, this only waits for the registry to change.
    """
    while not ((agent := registry.catalog.agents.get(log_name)) and agent.schedule_since):
        await registry.next_change()
    await Ticker(bus, registry, agent).keep_ticking()


class Ticker:
    """Brings the state of one agent's schedule up to date, and does what the state says."""

    def __init__(self, bus: Bus, registry: Registry, agent: Registered) -> None:
        self._table, self._log, self._registry = bus.table, bus.log, registry
        self._agent, self._name = agent, agent.log_name
        self._overruns = Overruns(bus, "")
        self._publisher = Publisher(bus, registry, agent.log_name)

    async def keep_ticking(self) -> None:
        while True:
            try:
                state = await self._catch_up()
                if (schedule := self._agent.schedule) and state.since == self._agent.schedule_since:
                    await self._sleep(schedule, state)
                while self._agent.schedule is None and state.since == self._agent.schedule_since:
                    await self._registry.next_change()
            except Exception as error:
                name, is_a_bug = self._agent.contract.name, not isinstance(error, HandfastError)
                logger.error("the schedule of %s will try again: %s", name, error, exc_info=is_a_bug)
                await asyncio.sleep(_LONGEST_SLEEP)

    async def _sleep(self, schedule: Schedule, state: Ticked) -> None:
        """Wait for the next tick, for a change of the registry or, if ticks are queued, for the end of a step."""
        now = self._now()
        if due_ticks(schedule, state.through or now, now):  # The last look was just before a tick.
            return
        pause = min([_LONGEST_SLEEP, *(time.timestamp() - now.timestamp() for time in schedule.next_times(now, 1))])
        news = asyncio.ensure_future(self._registry.next_change())

        def wake(_: object) -> None:
            news.cancel()

        with contextlib.ExitStack() as stack:
            stack.callback(news.cancel)
            for kind in (OUT, STOP) if state.queued else ():
                stack.callback(self._log.watch(matching(kind=kind, agent=self._name), wake).stop)
            # The step may have ended before anything listened for that.
            if state.queued and not still_running(await self._work_in(state.running)):
                return
            await asyncio.wait([news], timeout=pause)

    async def _catch_up(self) -> Ticked:
        while True:
            row, state = await self._carry_out_all()
            if (new := await self._decide(state)) == state:
                return state
            await self._store(row, new)

    async def _decide(self, state: Ticked) -> Ticked:
        state = await self._adopt(state)
        schedule, now = self._agent.schedule, self._now()
        if not schedule:
            return state
        is_far_behind = (await self._log.stream.bounds())[1] - state.redrives_through > _MOST_UNREAD
        if not (is_far_behind or state.queued or due_ticks(schedule, state.through or now, now)):
            return state
        await self._registry.refresh()  # A tick must not outlive its schedule for want of a notification.
        if (self._agent.schedule, self._agent.schedule_since) != (schedule, state.since):
            return await self._adopt(state)
        work, last = await self._work(state)
        new = decided(state, self._name, schedule, work, self._now())
        return state if new == state and not is_far_behind else new.but(redrives_through=last)

    async def _adopt(self, state: Ticked) -> Ticked:
        agent = self._agent
        if state.since > agent.schedule_since:  # Another replica has read more of the registry.
            await self._registry.refresh()
        if not state.redrives_through:
            state = state.but(redrives_through=(await self._log.stream.bounds())[1])
        return adopted(state, None if agent.retired else agent.contract, agent.schedule_since, self._now())

    async def start_by_hand(self, due: Due, *, may_overlap: bool) -> None:
        """Start a run now, which later ticks count as earlier work."""
        while True:
            row, state = await self._carry_out_all()
            state = await self._adopt(state)
            work, _ = await self._work(state)
            if not may_overlap and (earlier := [*still_running(work), *(one.run_id for one in state.queued)]):
                raise Refusal(
                    f"{self._agent.contract.name} has not finished run {earlier[0]}, and its ticks must not overlap. "
                    "Wait for that run, cancel it, or force this one."
                )
            if await self._store(row, state.but(starting=(due,))):
                await self._carry_out_all()
                return

    async def look(self) -> Ticked:
        """Return the state with the runs that are unfinished now, and change nothing."""
        _, state = await self._read()
        return state.but(running=still_running((await self._work(state))[0]))

    # The state.

    async def _read(self) -> tuple[Row, Ticked]:
        row = await self._table.get(f"schedule.{self._name}")
        try:
            return row, Ticked.model_validate_json(row.value)
        except ValueError:
            return row, Ticked()

    async def _store(self, row: Row, state: Ticked) -> bool:
        return await self._table.replace(row, state.model_dump_json().encode()) is not None

    def _now(self) -> datetime:
        return datetime.fromtimestamp(self._log.now(), UTC)

    # Earlier work.

    async def _work(self, state: Ticked) -> tuple[list[Work], int]:
        """Return the steps for earlier ticks that may be open, and the sequence up to which the log was searched.

        A redrive or a cancellation can bring new work to a tick that had finished.
        """
        log, (_, last) = self._log, await self._log.stream.bounds()

        async def runs_with(pattern: Address) -> list[str]:
            return [await log.run_id(fact) async for fact in log.walk(pattern, state.redrives_through + 1, last)]

        redriven = await runs_with(matching(kind=TO, agent=self._name, label=label_of(Redriven(), 0)))
        cancelled = [one for one in await runs_with(matching(kind=STOP, agent=ROOT)) if is_a_tick_of(self._name, one)]
        return await self._work_in((*state.running, *redriven, *cancelled)), last

    async def _work_in(self, run_ids: tuple[str, ...]) -> list[Work]:
        return list(filter(None, await asyncio.gather(*map(self._step_in, dict.fromkeys(run_ids)))))

    async def _step_in(self, run_id: str) -> Work | None:
        """Return the agent's step for a run's first event, unless the run is pruned or does not begin with one."""
        token = run_token(run_id)
        reads = await asyncio.gather(*(self._log.read(matching(token, agent=one)) for one in (ROOT, self._name)))
        tree = RunTree((fact for read in reads for fact in read.facts), self._registry.catalog)
        step = tree.step(tree.root.event_id, self._name) if tree.root else None
        if step is None or step.is_open():
            return Work(run_id, step) if step else None
        return Work(run_id, step, await self._lingers(step), await self._undoing_since(step))

    async def _undoing_since(self, step: Step) -> float | None:
        if step.cancellation is None:
            return None
        tree = await self._log.tree(step.run, self._registry.catalog)
        whole = tree.find(step.agent, step.id)
        return step.cancellation.at if whole and has_work_left(tree, {whole, *whole.descendants}) else None

    async def _lingers(self, step: Step) -> bool:
        if step.stopped and self._log.now() < (step.ended_at or 0) + TIME_TO_STOP:
            return True
        is_plain = step.status == "completed" and step.attempts <= 1 and not step.journal[-1].output.answered_by
        return not is_plain and await self._overruns.holds_up_any_part(step)

    # Carrying out. All of it is safe to do twice.

    async def _carry_out_all(self) -> tuple[Row, Ticked]:
        """Do what any process has decided, and return the state once nothing is left to do."""
        while True:
            row, state = await self._read()
            if not (state.starting or state.skipping):
                return row, state
            await self._carry_out(state)
            await self._store(row, carried_out(state))

    async def _carry_out(self, state: Ticked) -> None:
        for due in state.starting:
            if self._agent.schedule is None and not await self._log.count(run_token(due.run_id)):
                await self._skip(Skip(**dict(due), reason="the schedule ended before its turn"))
                continue
            with contextlib.suppress(RunConflict):  # A replica with another version of the flow has started it.
                await self._start(due)
        for skip in state.skipping:
            await self._skip(skip)

    async def _start(self, due: Due) -> None:
        contract = self._scheduled_contract()
        if contract.flow:
            data = json.dumps({"tick": utc_text(due.tick)}).encode()
            await self._publisher.start_run(Start(due.run_id), contract.input.type, data)
            return
        start = Start(due.run_id, called=contract, is_a_tick=True)
        root, _ = await self._publisher.start_run(start, contract.input.type, encode(Tick(tick=due.tick)))
        await self._log.append(Step(self._name, root).draft(TO, Resumed()))

    def _scheduled_contract(self) -> Contract:
        contracts = (self._agent.contract, *reversed(self._agent.history.values()))
        return next(contract for contract in contracts if contract.any_schedule)

    async def _skip(self, skip: Skip) -> None:
        """The record takes the place of the tick's run, so a tick cannot be both skipped and started."""
        name = self._agent.contract.name
        event = TickSkipped(agent=name, tick=skip.tick, reason=skip.reason, behind=skip.behind)
        with contextlib.suppress(RunConflict):
            if (await self._publisher.start_run(Start(skip.run_id), type_of(TickSkipped), encode(event))).ours:
                logger.warning("%s skipped its tick at %s, because %s", name, skip.tick.isoformat(), skip.reason)
