"""One replica of one agent: takes what the agent owes from the log, and brings each step to its outcome."""

from __future__ import annotations

import asyncio
import json
import logging
from types import MappingProxyType
from typing import Any

from cachetools import TTLCache

from handfast.agents.agent import Agent
from handfast.agents.context import Context
from handfast.agents.invoke import Result, invoke
from handfast.agents.outcomes import Turn, conclude, relay
from handfast.agents.queues import input_consumer
from handfast.agents.reading import Reader, StepReader
from handfast.bus.client import Bus
from handfast.bus.consumer import Consumer
from handfast.bus.facts import Fact, digest, matching
from handfast.bus.heartbeat import Heartbeat
from handfast.bus.pull import Delivery, Handler, Later, Puller, Slots
from handfast.contracts.errors import AgentError, Failure, HopLimit, InvalidInput
from handfast.registry.store import Registry

logger = logging.getLogger("handfast")

_HOPS_BEFORE_COUNTING = 6
_REST_WHILE_RETIRED = 2.0


class Worker:
    def __init__(self, agent: Agent[..., Any], bus: Bus, registry: Registry, heartbeat: Heartbeat) -> None:
        self.agent, self.contract = agent, agent.contract
        self.log, self.registry = bus.log, registry
        self.reader = Reader(bus.log, registry)
        self._settings, self._heartbeat = bus.settings, heartbeat
        self.slots = Slots(agent.concurrency, agent.contract.timeout)
        self._running = asyncio.Semaphore(agent.concurrency)
        self._pullers: dict[str, tuple[Puller, Slots]] = {}
        self._run_sizes: TTLCache[str, asyncio.Task[int]] = TTLCache(1000, 0.2)

    @property
    def since(self) -> int | None:
        """Where this agent's first subscription to its input type begins."""
        subscriptions = self.registry.catalog.agents[self.agent.name].subscriptions_to(self.contract.input.name)
        return subscriptions[0].since if subscriptions else None

    async def follow_registry(self) -> None:
        """Start whichever pull loops the registry now calls for."""
        if self.since is not None:
            consumer = input_consumer(self.log, self.agent.name, self.contract.input.name)
            await self.pull(consumer, self.since, self.slots, self._on_input)

    async def pull(self, consumer: Consumer, start: int, slots: Slots, handler: Handler) -> None:
        if consumer.name not in self._pullers:
            puller = Puller(consumer, start, slots, self._heartbeat, handler)
            await puller.start()
            self._pullers[consumer.name] = puller, slots

    async def drain(self, timeout: float) -> None:
        await asyncio.gather(*(puller.stop() for puller, _ in self._pullers.values()))
        await asyncio.gather(*(slots.finish(timeout) for _, slots in self._pullers.values()))

    async def owes(self, event: Fact) -> bool:
        name, event_type = self.agent.name, event.address.label
        if self.registry.catalog.agents[name].owes(event_type, event.seq):
            return True
        return (await self.registry.refresh()).agents[name].owes(event_type, event.seq)

    def pass_over(self, event: Fact) -> Later | None:
        """What to do with an event that is not owed: while the agent is retired, a deploy may yet claim it."""
        last = self.registry.catalog.agents[self.agent.name].subscriptions_to(event.address.label)[-1]
        return None if event.seq < last.since else Later(0, rest=_REST_WHILE_RETIRED)

    async def _on_input(self, delivery: Delivery) -> Later | None:
        if not await self.owes(delivery.fact):
            return self.pass_over(delivery.fact)
        await self.take(Turn.first(self.agent.name, delivery.fact), delivery)
        return None

    async def take(self, turn: Turn, delivery: Delivery) -> None:
        """Take a turn, unless the log shows that it has been taken. The prompt is acknowledged only after this."""
        standing = None
        if delivery.again or delivery.old:
            journal = (await self.log.read(matching(turn.run, agent=turn.agent, step=turn.step))).facts
            standing = next((fact for fact in journal if fact.seq > turn.after), None)
        if standing is None:
            async with self._running:
                ending = await self._attempt(turn, delivery.fact)
            if isinstance(ending, Failure):
                logger.warning("%s failed in run %s with %s: %r", turn.agent, turn.run, ending.code, ending.reason)
            standing = await conclude(self.log, turn, ending, contract=self.contract.digest)
        await relay(self.log, turn.cause, standing)

    async def arguments(self, turn: Turn, prompt: Fact) -> dict[str, Any]:
        """The handler's inputs. Raises an AgentError if there are none to give."""
        first = self.agent.signature.inputs[0]
        return {first.name: await self.reader.event(turn.cause, first.model)}

    async def _attempt(self, turn: Turn, prompt: Fact) -> Result | Failure:
        try:
            await self._refuse_a_runaway(turn.cause)
            arguments, context = await self.arguments(turn, prompt), await self._context(turn)
        except AgentError as error:
            return Failure.of(error)
        return await invoke(self.agent, arguments, context)

    async def _context(self, turn: Turn) -> Context:
        try:
            run_id = await self.log.run_id(turn.cause)
            metadata = MappingProxyType(json.loads(await self.log.attribute(turn.cause, "metadata") or "{}"))
        except (ValueError, TypeError, RecursionError) as error:
            raise InvalidInput(f"the run's id or metadata cannot be read: {error}") from None
        return Context(
            run_id=run_id,
            attempt=1,
            idempotency_key=digest(self._settings.namespace, turn.step),
            metadata=metadata,
            _reader=StepReader(self.reader, turn.cause),
            _may_emit=self.agent.emits,
        )

    async def _refuse_a_runaway(self, cause: Fact) -> None:
        hops, settings, run = cause.number("hops"), self._settings, cause.address.run
        advice = "Look for agents that trigger each other, or raise"
        if hops >= settings.max_hops:
            raise HopLimit(f"{hops} steps in a row led to this one. {advice} HANDFAST_MAX_HOPS.")
        # A loop that branches doubles with each hop, and would fill the store long before the hop limit.
        if hops >= _HOPS_BEFORE_COUNTING and cause.address.label in cause.lineage:
            if (counting := self._run_sizes.get(run)) is None:
                counting = self._run_sizes[run] = asyncio.create_task(self.log.count(run))
            if (size := await asyncio.shield(counting)) > settings.max_loop_facts:
                raise HopLimit(f"this run loops, and has {size:,} facts. {advice} HANDFAST_MAX_LOOP_FACTS.")
