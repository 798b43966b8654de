"""One replica of one join: watches its inputs and its deadline, and writes the fact that closes it."""

from __future__ import annotations

import asyncio
import time
from dataclasses import dataclass, field

from cachetools import LRUCache, TTLCache

from handfast.bus.heartbeat import Heartbeat
from handfast.bus.pull import Delivery, Later, Slots
from handfast.core.facts import FAILED, NONE, OUT, Address, Fact, matching
from handfast.core.join import Closing, closed, decide, due, gather
from handfast.core.journal import GATHER, Turn, due_of
from handfast.core.run import Step, Tree
from handfast.engine import index
from handfast.engine.join_runner import JoinRunner
from handfast.engine.queues import TIMERS_HELD, deadline_consumer, input_consumer, watch_consumer
from handfast.engine.worker import Worker

_WAKES_AT_ONCE = 256
_LONGEST_SLEEP = 30.0
_COSTLY_LOOK = 0.005
_LINGER_SECONDS = 0.2
_FACTS_REMEMBERED = 20_000
_MOST_FACTS_FOR_A_GUESS = 32


@dataclass
class _Look:
    """One read of a run, which serves every wake that came before it began."""

    triggers: dict[str, int] = field(default_factory=dict)
    """Each trigger to look at, with the log sequence of its latest wake."""
    task: asyncio.Task[None] | None = None


class Matcher(Worker):
    def __init__(self, runner: JoinRunner, heartbeat: Heartbeat) -> None:
        super().__init__(runner, heartbeat)
        assert self.contract.join
        self._spec, self._trigger = self.contract.join, self.contract.input.name
        self._wakes = Slots(_WAKES_AT_ONCE)
        self._heard: LRUCache[str, list[Fact]] = LRUCache(_FACTS_REMEMBERED, getsizeof=len)
        self._closed: TTLCache[str, int] = TTLCache(_FACTS_REMEMBERED, 60)
        """For a trigger, a log sequence at which it was closed: no earlier fact needs a look."""
        self._next_look: dict[str, _Look] = {}
        self._last_look: dict[str, asyncio.Task[None]] = {}
        self._lingering: dict[str, asyncio.Event] = {}
        self._open_lists = {one.event.name for one in self._spec.inputs if one.need == "list" and not one.quorum}
        self._awaited: TTLCache[str, Address] = TTLCache(_FACTS_REMEMBERED, 600)
        """For a trigger, a fact that must be stored before its lists are whole."""
        self._watched: set[str] = set()
        self.log.on_pruning += [self._heard.clear, self._closed.clear, self._awaited.clear]

    async def follow_registry(self) -> None:
        if (since := self.since) is None:
            return
        name, log = self.agent.name, self.log
        timers = deadline_consumer(log, name, self._trigger)
        await self.pull(timers, since, Slots(TIMERS_HELD), self._on_timer)
        await self.pull(input_consumer(log, name, self._trigger), since, self._wakes, self._on_trigger)
        # A step on the way to an input can settle it with any outcome at all, so each of those wakes the join.
        labels = {FAILED, NONE, *self._spec.types, *self.registry.catalog.on_the_way(self._trigger, self._spec.types)}
        if new := labels - self._watched - {self._trigger}:
            progress = await timers.progress()
            start = progress.done_through + 1 if progress else since  # Every trigger before this is closed.
            for label in sorted(new):
                await self.pull(watch_consumer(log, name, label), start, self._wakes, self._on_outcome)
            self._watched |= new

    async def _on_trigger(self, delivery: Delivery) -> Later | None:
        trigger = delivery.fact
        if self._trigger in trigger.lineage:  # In a loop, it is also the end of a branch of the trigger before.
            await self._look(trigger, trigger.lineage[self._trigger])
        if not await self.owes(trigger):
            return self.pass_over(trigger)
        if delivery.old:
            await self.stop_if_cancelled(Turn.first(self.agent.name, trigger))
        await self._guess(trigger, trigger.address.step)
        if delivery.again or not self._will_be_woken(trigger):
            await self._look(trigger, trigger.address.step)
        return None

    def _will_be_woken(self, trigger: Fact) -> bool:
        """Whether every input has a step on the way to it, so that nothing is settled until one has an outcome."""
        catalog = self.registry.catalog
        others = [agent for agent in catalog.owing(self._trigger, trigger.seq) if agent != self.agent.name]
        produced = frozenset(name for agent in others for name in catalog.produces(agent, self._trigger))
        return self._spec.types <= catalog.reach(produced, self._trigger)

    async def _on_outcome(self, delivery: Delivery) -> None:
        fact = delivery.fact
        if fact.is_foreign:  # A foreign message has no lineage, yet it may end a step.
            await self._look(fact, "*")
        elif trigger := fact.lineage.get(self._trigger):
            if await self._list_is_still_open(fact, trigger):
                return
            if not await self._guess(fact, trigger) and delivery.alone:
                await self._linger(trigger)
            await self._look(fact, trigger)

    async def _list_is_still_open(self, fact: Fact, trigger: str) -> bool:
        """Spares reading a long run for each item: one step that is still awaited shows that the list goes on."""
        if (awaited := self._awaited.get(trigger)) is None:
            return False
        catalog = self.registry.catalog
        feeds = catalog.reach(catalog.writes(fact.address.agent), self._trigger) & self._spec.types
        return feeds <= self._open_lists and not await self.log.addresses(awaited)

    async def _linger(self, trigger: str) -> None:
        """The only replica will hear the other inputs too. If they come soon, the run need not be read at all."""
        if trigger not in self._closed:
            closed = self._lingering.setdefault(trigger, asyncio.Event())
            timer = asyncio.get_running_loop().call_later(_LINGER_SECONDS, closed.set)
            await closed.wait()
            timer.cancel()
            self._lingering.pop(trigger, None)

    async def _on_timer(self, delivery: Delivery) -> Later | None:
        trigger = delivery.fact
        if not await self.owes(trigger):
            return self.pass_over(trigger)
        return await self._keep_deadline(delivery, trigger.address.step, trigger.at + self._spec.deadline)

    async def on_wait(self, delivery: Delivery) -> Later | None:
        wait = delivery.fact
        if wait.address.verb != GATHER:
            return await super().on_wait(delivery)
        return await self._keep_deadline(delivery._replace(again=True), wait.cause or "", due_of(wait) or 0)

    async def _keep_deadline(self, delivery: Delivery, trigger: str, deadline: float) -> Later | None:
        remaining = deadline - self.log.stream.now()
        if delivery.again or remaining <= 0:
            await self._look(delivery.fact, trigger)
        if self._closed.get(trigger, 0) > delivery.fact.seq:
            return None
        # Waking early lets a deploy shorten the deadline, and notices an input that a retirement has settled.
        return Later(min(max(abs(remaining), 0.02), _LONGEST_SLEEP))

    async def _guess(self, fact: Fact, trigger: str) -> bool:
        """Close from the facts that this replica has heard, if no other fact could change the choice.

        A fact that it has not heard shows as an open step. Returns whether the heard facts call for closing.
        """
        self.log.remember(fact)
        run, header = fact.address.run, Fact(fact.address, fact.attributes, None, fact.seq, fact.at)
        heard = self._heard[run] = [*self._heard.get(run, [])[-_MOST_FACTS_FOR_A_GUESS:], header]
        if {other.address.label for other in heard} < self._spec.types | {self._trigger}:
            return False
        tree = Tree(heard, self.registry.catalog)
        if trigger in self._closed or not (step := tree.step(trigger, self.agent.name)):
            return False
        gathered = gather(self._spec, step, tree)
        closing = decide(self._spec, gathered, overdue=False)
        if closing and all(one.certain for one in gathered):
            await self._close(step, closing)
            self._heard.pop(run, None)
        return closing is not None

    async def _look(self, wake: Fact, trigger: str) -> None:
        """Read the run and close the trigger if it can be. One read of a run goes on at a time."""
        if self._closed.get(trigger, 0) > wake.seq:
            return
        run = wake.address.run
        look = self._next_look.setdefault(run, _Look())
        look.triggers[trigger] = max(wake.seq, look.triggers.get(trigger, 0))
        if look.task is None:
            look.task = asyncio.create_task(self._read_and_close(run, look, self._last_look.get(run)))
            self._last_look[run] = look.task
        await asyncio.shield(look.task)

    async def _read_and_close(self, run: str, look: _Look, previous: asyncio.Task[None] | None) -> None:
        try:
            if previous:
                await asyncio.wait([previous])
            del self._next_look[run]
            if triggers := {trigger for trigger, seq in look.triggers.items() if self._closed.get(trigger, 0) <= seq}:
                facts, now = await self.log.read(matching(run))
                began = time.process_time()
                closings, cost = self._closings(facts, now, triggers), time.process_time() - began
                await index.add_foreign(self.runner.bus.table, (f for f in facts if f.address.agent == self.agent.name))
                if closings:
                    await self.registry.refresh()  # "Nothing more can come" must not rest on a stale catalog.
                    await asyncio.gather(*(self._close(*pair) for pair in self._closings(facts, now, triggers)))
                if cost > _COSTLY_LOOK and run in self._next_look:
                    await asyncio.sleep(cost * 2)  # Lets more wakes share the next read of a long run.
        finally:
            if self._last_look[run] is look.task:
                del self._last_look[run]

    def _closings(self, facts: list[Fact], now: float, triggers: set[str]) -> list[tuple[Step, Closing]]:
        tree, closings = Tree(facts, self.registry.catalog), []
        for trigger in tree.events if "*" in triggers else triggers:
            if not (step := tree.step(trigger, self.agent.name)):
                continue
            if done := [f.seq for journal in step.generations.values() for f in journal if f.address.verb != GATHER]:
                self._closed[trigger] = max(done)
            if not step.gathering:
                continue
            gathered = gather(self._spec, step, tree)
            self._awaited.pop(trigger, None)
            if closing := decide(self._spec, gathered, overdue=now >= due(self._spec, step)):
                closings.append((step, closing))
            elif awaited := [other for one in gathered if one.enough is None for other in one.awaited]:
                self._awaited[trigger] = _last_fact_of(
                    max(awaited, key=lambda other: (bool(other.outcome), other.cause.seq))
                )
        return closings

    async def _close(self, step: Step, closing: Closing) -> None:
        written = await self.log.append(closed(self._spec, step, closing), step.turn().after)
        self._closed[step.cause.address.step] = written.fact.seq
        if lingering := self._lingering.get(step.cause.address.step):
            lingering.set()


def _last_fact_of(step: Step) -> Address:
    """Where an open step's outcome will be or, if it has one, the last event that it has yet to relay."""
    last = f"{step.token}-e{step.outcome.number('emitcount') - 1}" if step.outcome else step.token
    return matching(step.cause.address.run, OUT, step.agent, last)
