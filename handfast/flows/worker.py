"""One replica of one flow: an agent's pull loops, one more for each type that a node waits for, and its schedule."""

from __future__ import annotations

import asyncio
import logging

from handfast.bus.pull import Delivery, Slots
from handfast.contracts.exceptions import HandfastError
from handfast.engine.publisher import Publisher
from handfast.engine.queues import watch_consumer
from handfast.engine.worker import Worker
from handfast.flows.running import wake_for
from handfast.flows.schedule import tick

logger = logging.getLogger("handfast")

_SECONDS_BETWEEN_LOOKS = 0.5
_WAKES_AT_ONCE = 32


class FlowWorker(Worker):
    _ticking: asyncio.Task[None] | None = None

    async def start(self) -> None:
        await super().start()
        self._ticking = asyncio.create_task(self._keep_ticking())

    async def drain(self, timeout: float) -> None:
        if self._ticking:
            self._ticking.cancel()
        await super().drain(timeout)

    async def follow_registry(self) -> None:
        await super().follow_registry()
        known = self.registry.catalog.agents[self.agent.name]
        for event_type in sorted({spec.name for contract in known.history.values() for spec in contract.context}):
            consumer = watch_consumer(self.log, self.agent.name, event_type)
            await self.pull(consumer, known.first_seq, Slots(_WAKES_AT_ONCE), self._on_awaited)

    async def _on_awaited(self, delivery: Delivery) -> None:
        await wake_for(self.log, self.agent.name, delivery.fact)

    async def _keep_ticking(self) -> None:
        publisher, last = Publisher(self.log, self.registry, self.agent.name, {}), None
        while True:
            contract = self.registry.catalog.current().get(self.agent.name)
            try:
                if contract and contract.flow and (contract is not last or contract.is_scheduled):
                    await tick(self.runner.bus, publisher, contract)
                last = contract
            except HandfastError as error:
                logger.error("the schedule of %s cannot publish: %s", self.agent.name, error)
            await asyncio.sleep(_SECONDS_BETWEEN_LOOKS)
