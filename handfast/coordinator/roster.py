"""Who is registered, how far behind each is, and what becomes of a retired agent's backlog."""

from __future__ import annotations

from collections import Counter
from collections.abc import AsyncGenerator, Iterable

from handfast.bus.client import Bus
from handfast.bus.consumer import Consumer
from handfast.contracts.errors import Failure, Retired
from handfast.coordinator.paging import checked_in_batches, head
from handfast.coordinator.views.models import AgentView, moment
from handfast.core.catalog import Catalog, Registered
from handfast.core.facts import OUT, matching
from handfast.core.journal import Order, is_wait
from handfast.core.run import Step, Tree
from handfast.engine import index
from handfast.engine.admission import circuit_of
from handfast.engine.outcomes import outcome, relay, write
from handfast.engine.queues import deadline_consumer, input_consumer, mail_consumer, parked_consumer, soon_consumer
from handfast.engine.stopping import withdraw


class Roster:
    def __init__(self, bus: Bus, catalog: Catalog) -> None:
        self._bus, self._log, self._catalog = bus, bus.log, catalog

    async def views(
        self, names: Iterable[str], alive: Counter[str], *, retired: bool = True, limit: int | None = None
    ) -> list[AgentView]:
        """A retired agent is listed for as long as it still owes steps, or if asked for."""

        async def each() -> AsyncGenerator[Registered]:
            for name in names:
                yield self._catalog.agents[name]

        async def listed(agent: Registered) -> AgentView | None:
            view = await self._view(agent, alive)
            return view if retired or view.backlog or not view.retired else None

        return await checked_in_batches(each(), listed, limit)

    async def _view(self, agent: Registered, alive: Counter[str]) -> AgentView:
        contract = agent.contract
        open_until = (await circuit_of(self._bus.table, contract.name).read()).open_until if contract.breaker else None
        return AgentView(
            name=contract.name,
            owner=contract.owner,
            kind="join" if contract.join else "flow" if contract.flow else "agent",
            description=contract.description,
            contract=contract.digest,
            input=contract.input.name,
            gathers=[wanted.event.name for wanted in contract.join.inputs] if contract.join else [],
            outputs=[spec.name for spec in contract.writes],
            emits=[spec.name for spec in contract.emits],
            fallbacks=contract.fallbacks,
            calls=contract.called,
            errors=[error.code for error in contract.errors],
            subscribed=contract.subscribes and not agent.retired,
            retired=agent.retired,
            replicas=alive[contract.name],
            backlog=await self.backlog(agent),
            breaker=None if contract.breaker is None else "open" if open_until else "closed",
            next_trial=moment(open_until) if open_until else None,
        )

    async def backlog(self, agent: Registered) -> int:
        name = agent.contract.name
        # A consumer's own count goes on past the end of a subscription, so what is left of those is counted in the log.
        count = sum([1 async for _ in self._left_over(agent)])
        if not agent.retired:
            current = [input_consumer(self._log, name, one.type) for one in agent.subscriptions if one.until is None]
            for consumer in [*current, mail_consumer(self._log, name)]:
                count += progress.backlog if (progress := await consumer.progress()) else 0
        return count

    async def abandon(self, agent: Registered, reason: str, *, sparing: str | None = None) -> int:
        """Fail each step that is still owed under a subscription that has ended, and say how many there were."""
        failure, count = Failure.of(Retired(reason)), 0
        async for step in self._left_over(agent):
            turn = step.turn()
            if step.cause.address.label == sparing:
                continue
            if step.outcome:  # Its replica died while relaying what it emitted.
                await relay(self._log, step.cause, step.outcome)
            elif (await write(self._bus, turn, await outcome(self._log, turn, failure))).ours:
                count += 1
                for wait in filter(is_wait, step.journal[-1:]):
                    await withdraw(self._bus, step.cause, wait, Order(by=step.agent, reason=reason))
        return count

    async def _left_over(self, agent: Registered) -> AsyncGenerator[Step]:
        name, seen = agent.contract.name, set()
        current = {subscription.type for subscription in agent.subscriptions if subscription.until is None}
        async for run in self._runs_with_leftovers(agent, current, waiting=agent.retired):
            if run not in seen:
                seen.add(run)
                for step in Tree((await self._log.read(matching(run))).facts, self._catalog).steps:
                    if step.agent == name and step.is_open() and step.cause.address.label not in current:
                        yield step

    async def runs_with_open_steps(self, agent: Registered, most: int | None = None) -> AsyncGenerator[str]:
        """Every run in which the agent has an open step, and some others. A run may come more than once.

        `most` is how many to take from the head of each queue.
        """
        async for run in self._runs_with_leftovers(agent, set(), waiting=True, most=most):
            yield run

    async def _runs_with_leftovers(
        self, agent: Registered, current: set[str], *, waiting: bool, most: int | None = None
    ) -> AsyncGenerator[str]:
        """An open step always has an unacknowledged fact on one of the agent's consumers, or is in the inbox."""
        log, name = self._log, agent.contract.name
        for ended in (subscription for subscription in agent.subscriptions if subscription.type not in current):
            was_join = any(known.join for known in agent.history.values() if known.input.name == ended.type)
            entry = (deadline_consumer if was_join else input_consumer)(log, name, ended.type)
            start = max(await _first_unacknowledged(entry), ended.since)
            async for event in head(log.walk(matching(kind=OUT, label=ended.type), start, ended.until), most):
                yield event.address.run
        if waiting:
            for consumer in (mail_consumer(log, name), soon_consumer(log, name), parked_consumer(log, name)):
                for pattern in consumer.patterns:
                    async for fact in head(log.walk(pattern, await _first_unacknowledged(consumer)), most):
                        yield fact.address.run
            async for row in head(self._bus.table.rows(index.pattern(index.INBOX, agent=name)), most):
                yield index.address_of(row).run


async def _first_unacknowledged(consumer: Consumer) -> int:
    progress = await consumer.progress()
    return progress.done_through + 1 if progress else 1
