"""Open steps that an agent's former contract left behind, and that its current one would never be given."""

from __future__ import annotations

from handfast.bus.client import Bus
from handfast.bus.consumer import Consumer
from handfast.coordinator.roster import Roster
from handfast.core.catalog import Catalog, Registered
from handfast.core.entries import Resumed
from handfast.core.facts import OUT, TO, matching


class OrphanedSteps:
    def __init__(self, bus: Bus, name: str) -> None:
        self._bus, self._name = bus, name
        self._settled_at = 0
        """How many subscriptions and contracts the agent had when nothing was left behind."""
        self._joined_through: int | None = None

    async def settle(self, catalog: Catalog) -> None:
        """Call this now and then on a replica of the current contract. It waits for the former one's last replica."""
        agent = catalog.agents[self._name]
        current, changes = agent.contract, len(agent.subscriptions) + len(agent.history)
        former = {
            digest: contract
            for digest, contract in agent.history.items()
            if contract.input.name != current.input.name or (contract.join and not current.join)
        }
        if not former or self._settled_at == changes:
            return
        if any(replica.contract in former for replica in await self._bus.presence.alive(self._name)):
            return
        reason = f"{current.name} now takes {current.input.name}, and no replica is left that takes this"
        await Roster(self._bus, catalog).abandon(agent, reason, sparing=current.input.name)
        was_join = any(contract.input.name == current.input.name for contract in former.values())
        if not was_join or await self._resume_triggers(agent, catalog):
            self._settled_at = changes

    async def _resume_triggers(self, agent: Registered, catalog: Catalog) -> bool:
        """Give a former join's open triggers to the agent that it has become. True once there can be no more."""
        log, event_type = self._bus.log, agent.contract.input.name
        if self._joined_through is None:
            _, self._joined_through = await log.stream.bounds()
        timers = await Consumer(log, self._name, "deadline", event_type).progress()
        inputs = await Consumer(log, self._name, "input", event_type).progress()
        if not (timers and inputs):
            return True
        end = min(inputs.done_through, self._joined_through)
        async for trigger in log.walk(matching(kind=OUT, label=event_type), timers.done_through + 1, end):
            tree = await log.tree(trigger.address.run, catalog)
            if (step := tree.step(trigger.address.step, self._name)) and not step.journal:
                await log.append(step.draft(TO, Resumed()))
        return end == self._joined_through or not inputs.backlog
