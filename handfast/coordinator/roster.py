"""Who is registered, how far behind each is, and what becomes of a retired agent's backlog."""

from __future__ import annotations

import contextlib
import itertools
import logging
from collections import Counter
from collections.abc import AsyncGenerator, Iterable
from typing import NamedTuple

from handfast.bus.client import Bus
from handfast.bus.connection import NotPermitted
from handfast.bus.consumer import Consumer, Purpose, consumers_of
from handfast.bus.paging import batches, checked_in_batches, each, head
from handfast.contracts.errors import Failure, Retired
from handfast.coordinator.views.models import AgentView, moment
from handfast.core.bodies import Order
from handfast.core.catalog import Catalog, Registered
from handfast.core.entries import Outcome
from handfast.core.facts import OUT, matching
from handfast.core.step import Step
from handfast.core.undo import is_at_rest
from handfast.engine.admission import circuit_of, state_keys
from handfast.engine.journal import (
    FAILURES,
    INBOX,
    Overtaken,
    append,
    checkpoint_of,
    draft_outcome,
    line_key,
    relay,
    row_address,
    row_pattern,
)
from handfast.engine.stops import interrupt, withdraw
from handfast.engine.watches import SharedWatch
from handfast.registry.store import Registry

logger = logging.getLogger("handfast")

_OF_WORK: tuple[Purpose, ...] = ("mail", "calls", "dispatches")
_OF_WAITS: tuple[Purpose, ...] = ("soon", "parked", "replies")


class Retirement(NamedTuple):
    owed: int
    """How many steps the agent still owes."""
    abandoned: int


async def retire(bus: Bus, registry: Registry, agent: str, *, abandon: bool) -> Retirement:
    """End an agent's subscription, and free what it holds on the server if it owes no more steps."""
    if (registered := await registry.retire(agent)) is None:
        return Retirement(0, 0)
    roster, abandoned = Roster(bus, registry.catalog), 0
    if abandon:
        abandoned = await roster.abandon(registered, f"{agent} was retired before it handled this")
        abandoned += await roster.runs_to_undo(registered)
    owed = await roster.backlog(registered, with_undos=not abandon)
    if not owed and await registry.release(registered):
        try:
            await roster.free(registered)
        except NotPermitted as error:
            logger.warning("%s is retired, but its consumers stay: %s", agent, error)
    return Retirement(owed, abandoned)


class Roster:
    def __init__(self, bus: Bus, catalog: Catalog) -> None:
        self._bus, self._log, self._catalog = bus, bus.log, catalog

    async def views(
        self, names: Iterable[str], alive: Counter[str], *, retired: bool = True, limit: int | None = None
    ) -> list[AgentView]:
        """`names` are log names. A retired agent is listed for as long as it still owes steps, or if asked for."""

        async def listed(agent: Registered) -> AgentView | None:
            view = await self._view(agent, alive)
            return view if retired or view.backlog or not view.retired else None

        return await checked_in_batches(each(self._catalog.agents[name] for name in names), listed, limit)

    async def _view(self, agent: Registered, alive: Counter[str]) -> AgentView:
        contract = agent.contract
        open_until = (await circuit_of(self._bus.table, agent.log_name).read()).open_until if contract.breaker else None
        return AgentView(
            name=contract.name,
            formerly=[name for name in self._catalog.names_of(agent) if name != contract.name],
            owner=contract.owner,
            kind="join" if contract.join else "flow" if contract.flow else "agent",
            description=contract.description,
            contract=contract.digest,
            input=contract.input.name,
            gathers=[wanted.event.name for wanted in contract.join.inputs] if contract.join else [],
            outputs=[spec.name for spec in contract.writes],
            emits=[spec.name for spec in contract.emits],
            fallbacks=self._as_named_now(contract.fallbacks),
            calls=self._as_named_now(contract.called),
            errors=[error.code for error in contract.errors],
            subscribed=contract.publishes_outputs and not agent.retired,
            retired=agent.retired,
            replicas=alive[contract.name],
            backlog=await self.backlog(agent),
            breaker=None if contract.breaker is None else "open" if open_until else "closed",
            next_trial=moment(open_until) if open_until else None,
        )

    def _as_named_now(self, names: Iterable[str]) -> list[str]:
        return sorted({self._catalog.name_of(self._catalog.log_name(name)) for name in names})

    async def backlog(self, agent: Registered, *, with_undos: bool = True) -> int:
        name = agent.log_name
        # A consumer's own count goes on past the end of a subscription, so what is left of those is counted in the log.
        count = sum([not (step.call and step.call.flow) async for step in self._left_over(agent)])
        if not agent.retired:
            inputs = [Consumer(self._log, name, "input", one.type) for one in agent.subscriptions if one.until is None]
            for consumer in [*inputs, Consumer(self._log, name, "mail"), Consumer(self._log, name, "calls")]:
                count += progress.backlog if (progress := await consumer.progress()) else 0
            if _has_had_a_line(agent):  # These are read in the order in which a step passes through them.
                count += (await checkpoint_of(self._bus.table, name)).waiting
                count += (
                    progress.backlog if (progress := await Consumer(self._log, name, "dispatches").progress()) else 0
                )
        return count + (await self.runs_to_undo(agent) if with_undos else 0)

    async def runs_to_undo(self, agent: Registered) -> int:
        """Return how many cancellations an agent with an undo has yet to act on."""
        has_undo = any(contract.has_undo for contract in agent.history.values())
        progress = await Consumer(self._log, agent.log_name, "cancelled").progress() if has_undo else None
        return progress.backlog if progress else 0

    async def abandon(self, agent: Registered, reason: str, *, sparing: str | None = None) -> int:
        """Fail each step that is still owed under a subscription that has ended, and return how many there were."""
        failure, count = Failure.of(Retired(reason)), 0
        is_alive = bool(await self._bus.presence.alive(agent.log_name))
        async for step in self._left_over(agent):
            if step.cause.event_type == sparing:
                continue
            if step.outcome:  # Its replica died while it was relaying the events that it emitted.
                await relay(self._log, step, step.outcome)
                continue
            with contextlib.suppress(Overtaken):
                failed = await append(self._bus, step, await draft_outcome(self._log, step, failure, Outcome()))
                count += not (step.call and step.call.flow)
                order = Order(by=step.agent, reason=reason)
                if wait := step.answered_by(failed):
                    await withdraw(self._bus, step, wait, order)
                if step.children or (is_alive and not wait):
                    await interrupt(self._bus, step, order)
        return count

    async def free(self, agent: Registered) -> None:
        """Remove what a retired agent holds on the server: its consumers, its breaker and its rate limit."""
        contracts, shared = agent.history.values(), SharedWatch(self._log, agent.log_name)
        consumers = {
            one.name: one
            for contract in contracts
            for one in consumers_of(self._log, agent.log_name, contract, self._catalog)
        }
        if any(contract.join or contract.flow for contract in contracts):
            consumers[shared.name] = shared
        await checked_in_batches(each(consumers.values()), Consumer.delete)
        if any(contract.breaker or contract.rate_limit for contract in contracts):
            for key in state_keys(agent.log_name):
                await self._bus.table.remove(key)
        if _has_had_a_line(agent):
            await self._bus.table.remove(line_key(agent.log_name))

    async def _left_over(self, agent: Registered) -> AsyncGenerator[Step]:
        """Yield the open steps of the agent's ended subscriptions and, if it is retired, the open calls of it."""
        name, seen = agent.log_name, set()
        current = {subscription.type for subscription in agent.subscriptions if subscription.until is None}
        async for run in self._runs_with_leftovers(agent, current, waiting=agent.retired):
            if run not in seen:
                seen.add(run)
                tree = await self._log.tree(run, self._catalog)
                for step in tree.all_steps if agent.retired else tree.steps:
                    is_ended = agent.retired or (step.cause.is_event and step.cause.event_type not in current)
                    if step.agent == name and step.is_open() and is_ended:
                        yield step

    async def runs_with_open_steps(self, agent: Registered, most: int | None = None) -> AsyncGenerator[str]:
        """Yield every run in which the agent has an open step, and some others. A run may come more than once.

        `most` is how many to take from the head of each queue.
        """
        async for run in self._runs_with_leftovers(agent, set(), waiting=True, most=most):
            yield run

    async def unfinished_steps(self, agent: Registered) -> AsyncGenerator[Step]:
        """Yield each of the agent's steps that is open, or that a redrive of it or of its caller would go on with."""
        seen = set[str]()
        for runs in (self.runs_with_open_steps(agent), self._failed_runs_with(agent)):
            async with contextlib.aclosing(runs):
                async for run in runs:
                    if run in seen:
                        continue
                    seen.add(run)
                    tree = await self._log.tree(run, self._catalog)
                    unfinished = {step.id for step in (*tree.failures, *filter(Step.is_open, tree.steps))}
                    for step in tree.all_steps:
                        if (
                            step.agent == agent.log_name
                            and step.status != "completed"
                            and tree.outermost(step.id) in unfinished
                        ):
                            yield step

    async def steps_that_may_be_undone(self, agent: Registered) -> AsyncGenerator[Step]:
        """Yield the agent's steps in the runs that can still be cancelled, or whose undos are not over."""
        seen = set[str]()

        async def steps_in(run: str) -> list[Step] | None:
            if run in seen:
                return None
            seen.add(run)
            if not await self._log.addresses(matching(run, agent=agent.log_name)):
                return None
            tree = await self._log.tree(run, self._catalog)
            if tree.status != "failed" and is_at_rest(tree):
                return None
            return [step for step in tree.all_steps if step.agent == agent.log_name]

        others = (self.runs_with_open_steps(one) for one in self._catalog.agents.values() if not one.is_released)
        for runs in (self._cancelled_runs_for(agent), self._failed_runs_with(agent), *others):
            async with contextlib.aclosing(batches(runs, steps_in)) as found:
                async for steps in found:
                    for step in steps:
                        yield step

    async def _cancelled_runs_for(self, agent: Registered) -> AsyncGenerator[str]:
        consumer = Consumer(self._log, agent.log_name, "cancelled")
        async for fact in self._log.walk(consumer.patterns[0], await _first_unacknowledged(consumer)):
            yield fact.address.run

    async def _failed_runs_with(self, agent: Registered) -> AsyncGenerator[str]:
        async for row in self._bus.table.rows(row_pattern(FAILURES)):
            if await self._log.addresses(matching(run := row_address(row).run, agent=agent.log_name)):
                yield run

    async def _runs_with_leftovers(
        self, agent: Registered, current: set[str], *, waiting: bool, most: int | None = None
    ) -> AsyncGenerator[str]:
        """An open step has an unacknowledged fact on one of its agent's consumers, or is in its line or the inbox.

        The exception is a flow that waits for its calls, and then that is true of the steps that it called.
        """
        log, name = self._log, agent.log_name
        for ended in agent.subscriptions[agent.released_subscriptions :]:
            if ended.type not in current:
                was_join = any(known.join for known in agent.history.values() if known.input.name == ended.type)
                entry = Consumer(log, name, "deadline" if was_join else "input", ended.type)
                start = max(await _first_unacknowledged(entry), ended.since)
                async for event in head(log.walk(matching(kind=OUT, label=ended.type), start, ended.until), most):
                    yield event.address.run
        has_ended_one = any(one.until is not None for one in agent.subscriptions[agent.released_subscriptions :])
        for other in self._with_its_callees(agent) if waiting else [agent] * has_ended_one:
            if _has_had_a_line(other):
                async for run in head(self._runs_in_line(other), most):
                    yield run
        for other in self._with_its_callees(agent) if waiting and not agent.is_released else ():
            for consumer in (Consumer(log, other.log_name, purpose) for purpose in (*_OF_WORK, *_OF_WAITS)):
                if consumer.purpose == "dispatches" and not _has_had_a_line(other):
                    continue
                start = max(await _first_unacknowledged(consumer), other.first_seq)
                for pattern in consumer.patterns:
                    async for fact in head(log.walk(pattern, start), most):
                        yield fact.address.run
            async for row in head(self._bus.table.rows(row_pattern(INBOX, agent=other.log_name)), most):
                yield row_address(row).run

    async def _runs_in_line(self, agent: Registered) -> AsyncGenerator[str]:
        groups = (await checkpoint_of(self._bus.table, agent.log_name)).groups()
        async with contextlib.aclosing(batches(each(sorted(itertools.chain(*groups))), self._log.by_seq)) as facts:
            async for fact in facts:
                yield fact.address.run

    def _with_its_callees(self, agent: Registered) -> list[Registered]:
        found, todo = {agent.log_name: agent}, [agent]
        while todo:
            called = {name for contract in todo.pop().history.values() if contract.flow for name in contract.called}
            new = {
                one.log_name: one for one in filter(None, map(self._catalog.find, called)) if one.log_name not in found
            }
            found |= new
            todo += new.values()
        return list(found.values())


def _has_had_a_line(agent: Registered) -> bool:
    return any(contract.has_a_line for contract in agent.history.values())


async def _first_unacknowledged(consumer: Consumer) -> int:
    progress = await consumer.progress()
    return progress.done_through + 1 if progress else 1
