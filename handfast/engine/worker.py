"""One replica of one agent: takes inputs, mail and timers from the log, and hands each turn to the runner."""

from __future__ import annotations

import asyncio

from handfast.bus.consumer import Consumer
from handfast.bus.heartbeat import Heartbeat
from handfast.bus.pull import LET_GO, Delivery, Handler, Later, Puller, Slots
from handfast.core.facts import ANSWER, TO, Fact
from handfast.core.journal import CANCELLED, CLOSED, DUE, ESCALATION, FALLBACK, Order, Turn, answer, due_of
from handfast.engine import index
from handfast.engine.attempt import Overtaken
from handfast.engine.queues import input_consumer, mail_consumer, parked_consumer, soon_consumer
from handfast.engine.runner import Runner
from handfast.engine.stopping import stop_step

_REST_WHILE_RETIRED = 2.0
_LONGEST_REST = 1.0
_LONGEST_DELAY_FOR_MAIL = 30.0
_CHORES_AT_ONCE = 64


class Worker:
    def __init__(self, runner: Runner, heartbeat: Heartbeat) -> None:
        self.runner, self.agent, self.contract = runner, runner.agent, runner.contract
        self.log, self.registry, self._heartbeat = runner.log, runner.registry, heartbeat
        self._slots = Slots(self.agent.concurrency, self.contract.timeout)
        self._pullers: dict[str, tuple[Puller, Slots]] = {}

    @property
    def since(self) -> int | None:
        """Where this agent's first subscription to its input type begins."""
        subscriptions = self.registry.catalog.agents[self.agent.name].subscriptions_to(self.contract.input.name)
        return subscriptions[0].since if subscriptions else None

    async def start(self) -> None:
        log, name = self.log, self.agent.name
        first = self.registry.catalog.agents[name].first_seq
        await self.runner.stops.listen()
        await self.pull(mail_consumer(log, name), first, self._slots, self._on_mail)
        # With slots of their own, so that a decision or a time limit does not wait behind long handlers.
        await self.pull(soon_consumer(log, name), first, Slots(_CHORES_AT_ONCE), self._on_soon)
        await self.pull(parked_consumer(log, name), first, Slots(_CHORES_AT_ONCE), self.on_wait)
        await self.follow_registry()

    async def follow_registry(self) -> None:
        """Start whichever pull loops the registry now calls for."""
        if self.since is not None:
            consumer = input_consumer(self.log, self.agent.name, self.contract.input.name)
            await self.pull(consumer, self.since, self._slots, self._on_input)

    async def pull(self, consumer: Consumer, start: int, slots: Slots, handler: Handler) -> None:
        if consumer.name not in self._pullers:
            puller = Puller(consumer, start, slots, self._heartbeat, handler)
            await puller.start()
            self._pullers[consumer.name] = puller, slots

    async def drain(self, timeout: float) -> None:
        await asyncio.gather(*(puller.stop() for puller, _ in self._pullers.values()))
        shared = {id(slots): slots for _, slots in self._pullers.values()}
        await asyncio.gather(*(slots.finish(timeout) for slots in shared.values()))

    async def owes(self, event: Fact) -> bool:
        name, event_type = self.agent.name, event.address.label
        if self.registry.catalog.agents[name].owes(event_type, event.seq):
            return True
        return (await self.registry.refresh()).agents[name].owes(event_type, event.seq)

    def pass_over(self, event: Fact) -> Later | None:
        """What to do with an event that is not owed: while the agent is retired, a deploy may yet claim it."""
        last = self.registry.catalog.agents[self.agent.name].subscriptions_to(event.address.label)[-1]
        return None if event.seq < last.since else Later(0, rest=_REST_WHILE_RETIRED)

    async def stop_if_cancelled(self, turn: Turn) -> None:
        """A backfill reaches runs that were cancelled before this agent owed them anything."""
        if self.since == 1 and not turn.journal and await self.log.is_cancelled(turn.run):
            await stop_step(self.runner.bus, turn, Order(by=turn.agent, reason=f"the run was {CANCELLED}"))

    async def _on_input(self, delivery: Delivery) -> Later | None:
        if not await self.owes(delivery.fact):
            return self.pass_over(delivery.fact)
        turn = Turn.first(self.agent.name, delivery.fact)
        if delivery.again or delivery.old or self.runner.stops.may_be_stopped(turn):
            await self.runner.read_journal(turn)
            await self.stop_if_cancelled(turn)
        else:
            turn.fresh = True
        later = await self._take(turn, delivery)
        # What has to wait goes back to the head of the queue, and the rest of the queue stays behind it.
        return later if later is None or later is LET_GO else Later(0, rest=min(later.delay, _LONGEST_REST))

    async def _on_mail(self, delivery: Delivery) -> Later | None:
        mail = delivery.fact
        if mail.is_foreign or (cause := await self.log.cause_of(mail)) is None:
            return None
        turn = Turn(self.agent.name, cause, mail.address.step, mail, [mail])
        fresh = not (delivery.again or delivery.old or self.runner.stops.may_be_stopped(turn))
        if not (fresh and mail.address.verb == CLOSED and mail.address.position == 0):
            await self.runner.read_journal(turn)
        later = await self._take(turn, delivery)
        if later is None or later is LET_GO:
            return later
        # The longer it has waited, the less often it looks.
        waited = self.log.stream.now() - mail.at
        return Later(min(later.delay, max(_LONGEST_REST, waited / 4), _LONGEST_DELAY_FOR_MAIL))

    async def _take(self, turn: Turn, delivery: Delivery) -> Later | None:
        try:
            denied = await self.runner.take(turn, again=delivery.again)
        except Overtaken:
            return LET_GO
        return Later(denied.wait) if denied else None

    async def _on_soon(self, delivery: Delivery) -> Later | None:
        return await (self._on_mail if delivery.fact.address.kind == ANSWER else self.on_wait)(delivery)

    async def on_wait(self, delivery: Delivery) -> Later | None:
        """A wait is its own timer: the server holds it back until it is due."""
        wait = delivery.fact
        if wait.is_foreign or (due := due_of(wait)) is None:
            return None
        if (remaining := due - self.log.stream.now()) > 0:
            return Later(remaining)
        standing, _ = await self.log.append(time_up(wait), wait.seq)
        await index.add_foreign(self.runner.bus.table, [standing])
        return None


def time_up(wait: Fact) -> Fact:
    return answer(wait, ANSWER if wait.address.verb in (FALLBACK, ESCALATION) else TO, DUE)
