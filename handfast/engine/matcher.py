"""A join's decider. It matches a run's events to each trigger, stores the choice, and then runs the handler on that."""

from __future__ import annotations

import asyncio
import functools
import time
from dataclasses import dataclass, field
from typing import Any

from cachetools import FIFOCache

from handfast.agents.agent import Agent
from handfast.bus.consumer import Purpose
from handfast.bus.follow import LiveView
from handfast.bus.pull import Delivery, Handler, Later
from handfast.contracts.errors import Failure, InvalidInput
from handfast.core.bodies import Closing
from handfast.core.entries import GATHER, Fact, Wait
from handfast.core.facts import OUT, Address, matching
from handfast.core.join import Obstacle, decide, draft_closed, due, gather, obstacles
from handfast.core.step import Step
from handfast.engine.admission import Denied
from handfast.engine.journal import Result, index_malformed, read_journal
from handfast.engine.runner import Runner
from handfast.engine.worker import AgentDecider, Worker
from handfast.telemetry import traces

_LONGEST_SLEEP = 30.0
_LINGER = 0.2
"""A lone replica is delivered every input itself. So it asks the log only once a run has been quiet for this long."""
_LONGEST_LINGER = 5.0
_SMALL_RUN = 32
"""A run with fewer facts is cheap to list again, so it gets no subscription, and is forgotten once it is closed."""
_FACTS_KEPT = 20_000
_KEPT_SECONDS = 600
_YOUNG = 1.0
_CLOSINGS_KEPT = 10_000


@dataclass
class _Run:
    """What this replica knows of one run."""

    view: LiveView
    obstacles: dict[str, list[Obstacle]] = field(default_factory=dict)
    """For each trigger that is open, why."""
    unconfirmed: set[str] = field(default_factory=set)
    """The triggers that were woken, and have since been looked at only in a view that may lack facts."""
    confirm_all: bool = False
    is_held: bool = False
    """A delivery is being kept unacknowledged until those are confirmed. It stands in for all the others."""
    confirmed: asyncio.Event = field(default_factory=asyncio.Event)
    closing: set[str] = field(default_factory=set)
    woken_at: float = 0.0


class JoinDecider(AgentDecider):
    def __init__(self, runner: Runner, agent: Agent[..., Any]) -> None:
        super().__init__(runner, agent)
        assert self.contract.join
        self._spec, self._trigger = self.contract.join, self.contract.input.name
        self._runs: dict[str, _Run] = {}
        self._forgotten: list[_Run] = []
        self._closed: FIFOCache[int, bool] = FIFOCache(_CLOSINGS_KEPT)
        """The sequences of the triggers that this replica has closed, and whose timers it has not seen since."""
        self.log.on_pruning.append(self._forget_all)

    def handlers(self, worker: Worker) -> dict[Purpose, Handler]:
        return {
            "input": functools.partial(self._on_trigger, worker),
            "deadline": functools.partial(self._on_deadline, worker),
            "watch": self._on_outcome,
        }

    # Running the handler.

    async def attempt(self, step: Step, again: bool) -> Result | Failure | Fact | Denied | None:
        closing = await self.log.body(step.closing, Closing) if step.closing else None
        is_new, now = step.closing is step.prompt, self.log.now()
        if closing and closing.needs != self._spec.needs and (is_new or not closing.failure):
            # The inputs were chosen for another contract, so a replica of that one is given a turn first. Otherwise
            # two replicas can take turns in choosing for each other. Then they are chosen again, by the same deadline.
            if not again:
                return Denied(0)
            return step.draft_wait(Wait(reason=GATHER, due=closing.due), now)
        if closing and not closing.failure:
            return await super().attempt(step, again)
        if closing and is_new:
            return closing.failure
        # After a redrive, or a retry for want of inputs, the join gathers afresh with a new deadline.
        return step.draft_wait(Wait(reason=GATHER, due=now + self._spec.deadline), now)

    async def arguments(self, agent: Agent[..., Any], step: Step) -> dict[str, Any]:
        assert step.closing
        closing, arguments = await self.log.body(step.closing, Closing), await super().arguments(agent, step)
        for parameter, wanted in zip(agent.signature.inputs[1:], self._spec.inputs, strict=True):
            name, events = wanted.event.name, []
            for author, event_id, seq in closing.inputs.get(name, []):
                if not (fact := await self.log.get(Address(step.run, OUT, author, event_id, name), seq)):
                    raise InvalidInput(f"{name} from {author} is not in the log")
                traces.link(fact.attributes)
                events.append(await self.runner.reader.event(fact, parameter.model))
            arguments[parameter.name] = events if parameter.need == "list" else next(iter(events), None)
        return arguments

    # Deliveries.

    async def _on_trigger(self, worker: Worker, delivery: Delivery) -> Later | None:
        trigger = delivery.fact
        if earlier := trigger.lineage.get(self._trigger):  # In a loop, it also ends a branch of the trigger before.
            await self._wake(delivery, earlier)
        if not await worker.owes(trigger):
            return worker.pass_over(trigger)
        if delivery.old:
            await worker.stop_if_cancelled(Step(self.agent.name, trigger))
        # An input that came before the trigger has been looked at together with the log, and a later one will be.
        await self._wake(delivery, trigger.address.step, confirm=False)
        return None

    async def _on_outcome(self, delivery: Delivery) -> None:
        fact = delivery.fact
        if fact.is_malformed:  # It has no lineage, yet it may end a step.
            await self._wake(delivery._replace(again=True), None)
        elif trigger := fact.lineage.get(self._trigger):
            await self._wake(delivery, trigger)

    async def _on_deadline(self, worker: Worker, delivery: Delivery) -> Later | None:
        trigger = delivery.fact
        if not await worker.owes(trigger):
            return worker.pass_over(trigger)
        deadline, now = trigger.at + self._spec.deadline, self.log.now()
        is_young = now < min(deadline, trigger.at + _YOUNG)
        if is_young and trigger.seq not in self._closed:  # Most joins close at once, and then need no timer.
            await asyncio.sleep(min(deadline - now, _YOUNG / 2))
        if self._closed.pop(trigger.seq, False):
            return None
        if is_young:
            return Later(min(max(deadline - self.log.now(), 0), _LONGEST_SLEEP))
        return await self._keep_deadline(Step(self.agent.name, trigger), deadline, look=delivery.again)

    async def on_timer(self, delivery: Delivery) -> Later | None:
        wait = delivery.fact
        if not isinstance(wait.entry, Wait) or wait.entry.reason != GATHER:
            return await super().on_timer(delivery)
        if (trigger := await self.log.cause_of(wait)) is None:
            return None
        step = Step(self.agent.name, trigger, wait.address.step)
        return await self._keep_deadline(step, wait.entry.due or 0, look=True, since=wait.seq)

    async def _keep_deadline(self, step: Step, deadline: float, *, look: bool, since: int = 0) -> Later | None:
        """Hold a timer until the step's journal has a fact after `since`."""
        await read_journal(self.log, step)
        if step.last_seq <= since and (look or deadline <= self.log.now()):
            run = self._run(step.run)
            run.view.add(step.cause)
            await self._confirm(run, {step.cause.event_id})
            await read_journal(self.log, step)
        await index_malformed(self.bus.table, step.journal[-1:])
        if step.last_seq > since:
            return None
        # Waking early lets a deploy shorten the deadline, and notices an input that a retirement has settled.
        return Later(min(max(abs(deadline - self.log.now()), 0.02), _LONGEST_SLEEP))

    # Matching.

    async def _wake(self, delivery: Delivery, trigger: str | None, *, confirm: bool = True) -> None:
        """Look at a trigger with the facts that this replica has, and unless that closes it, with those in the log."""
        fact = delivery.fact
        if fact.address.label == self._trigger or fact.address.label in self._spec.types:
            self.log.remember(fact)
        run = self._run(fact.address.run)
        run.view.add(fact)
        if trigger and confirm:
            run.unconfirmed.add(trigger)
        # A delivery that comes again may have stood in for others, which were acknowledged.
        run.confirm_all = run.confirm_all or delivery.again
        if trigger:
            await self._look(run, trigger, is_whole=False)
        if not run.is_held and (run.unconfirmed or run.confirm_all):
            await self._hold(run, linger=delivery.alone and not run.confirm_all)
        if not (run.is_held or run.obstacles or run.closing) and len(run.view) < _SMALL_RUN:
            self._forget(run)

    async def _hold(self, run: _Run, *, linger: bool) -> None:
        run.is_held = True
        try:
            while run.unconfirmed or run.confirm_all:
                give_up_at = time.monotonic() + _LONGEST_LINGER
                while (
                    linger
                    and run.unconfirmed
                    and (left := min(run.woken_at + _LINGER, give_up_at) - time.monotonic()) > 0
                ):
                    run.confirmed.clear()
                    timer = asyncio.get_running_loop().call_later(left, run.confirmed.set)
                    await run.confirmed.wait()
                    timer.cancel()
                if run.unconfirmed or run.confirm_all:
                    await run.view.pace()
                    triggers, run.unconfirmed = run.unconfirmed, set()
                    everything, run.confirm_all = run.confirm_all, False
                    await self._confirm(run, None if everything else triggers)
        finally:
            run.is_held = False

    async def _confirm(self, run: _Run, triggers: set[str] | None) -> None:
        """Look at triggers, or at all of them, with every fact that the log has."""
        if len(run.view) >= _SMALL_RUN:
            await run.view.listen()
        # That nothing more can come must not rest on a stale catalog.
        await asyncio.gather(run.view.sync(), self.registry.refresh())
        if triggers is None:
            events = run.view.tree(self.registry.catalog).events
            triggers = {event_id for event_id, event in events.items() if event.address.label == self._trigger}
        await asyncio.gather(*(self._look(run, trigger, is_whole=True) for trigger in triggers))

    async def _look(self, run: _Run, trigger: str, *, is_whole: bool) -> None:
        """Close a trigger if it can be. In a view that lacks facts, each missing one shows as a step that is open."""
        tree = run.view.tree(self.registry.catalog)
        if (step := tree.step(trigger, self.agent.name)) is None:
            return
        if trigger in run.closing:
            return
        if not step.gathering or step.cancellation:
            if is_whole or (step.outcome and not step.failed):  # Otherwise it may be gathering afresh by now.
                self._settle(run, trigger)
            return
        overdue = is_whole and run.view.now >= due(self._spec, step)
        known = run.obstacles.get(trigger)
        if not is_whole and known and all(obstacle.stands(tree) for obstacle in known):
            return
        gathered = gather(self._spec, step, tree)
        if (closing := decide(self._spec, gathered, overdue=overdue)) is None:
            run.obstacles[trigger] = obstacles(gathered, tree)
        elif is_whole or all(one.certain for one in gathered):
            await self._close(run, step, closing)
        else:
            run.obstacles.pop(trigger, None)
            await self._confirm(run, {trigger})

    async def _close(self, run: _Run, step: Step, closing: Closing) -> None:
        run.closing.add(trigger := step.cause.event_id)
        try:
            standing, ours = await self.log.append(draft_closed(self._spec, step, closing), step.last_seq)
        finally:
            run.closing.discard(trigger)
        run.view.add(standing)
        if ours:
            self._closed[step.cause.seq] = True
            self._settle(run, trigger)
        else:  # The view was behind, and the join may be gathering afresh.
            await index_malformed(self.bus.table, [standing])
            run.unconfirmed.add(trigger)

    @staticmethod
    def _settle(run: _Run, trigger: str) -> None:
        run.obstacles.pop(trigger, None)
        run.unconfirmed.discard(trigger)
        if not run.unconfirmed:
            run.confirmed.set()

    # The views.

    def _run(self, token: str) -> _Run:
        if (run := self._runs.get(token)) is None:
            run = self._runs[token] = _Run(LiveView(self.log, matching(token)))
        run.woken_at = time.monotonic()
        return run

    def _forget(self, run: _Run) -> None:
        if self._runs.get(token := run.view.pattern.run) is run:
            del self._runs[token]
            if len(run.view) >= _SMALL_RUN:
                self._forgotten.append(run)

    def _forget_all(self) -> None:
        for run in list(self._runs.values()):
            self._forget(run)

    async def tidy_up(self) -> None:
        """Keep the views of the runs that were woken last. The largest does not count, so it cannot push itself out."""
        runs, now = sorted(self._runs.values(), key=lambda run: -run.woken_at), time.monotonic()
        room = _FACTS_KEPT + max((len(run.view) for run in runs), default=0)
        for run in runs:
            room -= len(run.view)
            if not run.is_held and (room < 0 or now - run.woken_at > _KEPT_SECONDS):
                self._forget(run)
        forgotten, self._forgotten = self._forgotten, []
        for run in forgotten:
            await run.view.aclose()
