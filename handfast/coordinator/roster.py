"""Who is registered, how far behind each is, and what becomes of a retired agent's backlog."""

from __future__ import annotations

import asyncio
from collections import Counter
from collections.abc import AsyncIterator

from handfast.agents.outcomes import Turn, conclude
from handfast.agents.queues import deadline_consumer, input_consumer, mail_consumer
from handfast.bus.consumer import Consumer
from handfast.bus.facts import OUT, matching
from handfast.bus.log import Log
from handfast.contracts.errors import Failure, Retired
from handfast.coordinator.views import AgentView
from handfast.registry.catalog import Catalog, Registered

_AGENTS_AT_ONCE = 16


async def roster(log: Log, catalog: Catalog, alive: Counter[str], *, retired: bool) -> list[AgentView]:
    """A retired agent is listed for as long as it still owes steps, or if asked for."""
    agents, views = [catalog.agents[name] for name in sorted(catalog.agents)], []
    for start in range(0, len(agents), _AGENTS_AT_ONCE):
        views += await asyncio.gather(*(_view(log, agent, alive) for agent in agents[start : start + _AGENTS_AT_ONCE]))
    return [view for view in views if retired or view.backlog or not view.retired]


async def _view(log: Log, agent: Registered, alive: Counter[str]) -> AgentView:
    contract = agent.contract
    return AgentView(
        name=contract.name,
        owner=contract.owner,
        kind="join" if contract.join else "agent",
        description=contract.description,
        contract=contract.digest,
        input=contract.input.name,
        gathers=[spec.name for spec in contract.reads[1:]],
        outputs=[spec.name for spec in contract.writes],
        errors=[error.code for error in contract.errors],
        subscribed=contract.subscribes and not agent.retired,
        retired=agent.retired,
        replicas=alive[contract.name],
        backlog=await backlog(log, agent),
    )


async def backlog(log: Log, agent: Registered) -> int:
    name = agent.contract.name
    # A consumer's own count goes on past the end of a subscription, so what is left of those is counted in the log.
    count = sum([1 async for _ in _left_over(log, agent)])
    for subscription in agent.subscriptions:
        if subscription.until is None:
            count += await _unacknowledged(input_consumer(log, name, subscription.type))
            count += await _unacknowledged(mail_consumer(log, name))
    return count


async def abandon(log: Log, agent: Registered) -> int:
    """Fail each step that is still owed under a subscription that has ended, and say how many there were."""
    failure = Failure.of(Retired(f"{agent.contract.name} was retired before it handled this"))
    count = 0
    async for turn in _left_over(log, agent):
        count += (await conclude(log, turn, failure)).attributes.get("code") == failure.code
    return count


async def _unacknowledged(consumer: Consumer) -> int:
    progress = await consumer.progress()
    return progress.backlog if progress else 0


async def _left_over(log: Log, agent: Registered) -> AsyncIterator[Turn]:
    name = agent.contract.name
    current = {subscription.type for subscription in agent.subscriptions if subscription.until is None}
    for subscription in agent.subscriptions:
        if subscription.type in current:
            continue
        start = await _first_unfinished(log, agent, subscription.type)
        pattern = matching(kind=OUT, label=subscription.type)
        async for event in log.walk(pattern, max(start, subscription.since), subscription.until):
            turn = Turn.first(name, event)
            journal = (await log.read(matching(turn.run, agent=name, step=turn.step))).facts
            if not journal or journal[-1].address.kind != OUT:
                turn.after = journal[-1].seq if journal else 0
                yield turn


async def _first_unfinished(log: Log, agent: Registered, event_type: str) -> int:
    """A log sequence before which the agent has finished with every event of this type."""
    name = agent.contract.name
    was_join = any(known.join for known in agent.history.values() if known.input.name == event_type)
    entry = await (deadline_consumer if was_join else input_consumer)(log, name, event_type).progress()
    start = entry.done_through + 1 if entry else 1
    if mail := await mail_consumer(log, name).progress():
        async for fact in log.walk(mail_consumer(log, name).pattern, mail.done_through + 1):
            start = min(start, fact.number("causationseq"))
    return start
