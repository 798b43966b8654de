"""`Mesh`: a program's way into the mesh. The CLI is built on it."""

from __future__ import annotations

import asyncio
import logging
import uuid
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

from handfast.agents.reading import Reader
from handfast.bus.client import Bus
from handfast.bus.facts import Fact, matching
from handfast.bus.settings import Settings
from handfast.contracts.events import Event, EventType
from handfast.contracts.exceptions import BusUnavailable, UsageError
from handfast.coordinator import roster
from handfast.coordinator.listing import newest_roots
from handfast.coordinator.publisher import Publisher, versions_of
from handfast.coordinator.run import Run
from handfast.coordinator.tree import Tree
from handfast.coordinator.views import AgentView, RunSummary, summarise
from handfast.registry.store import Registry

logger = logging.getLogger("handfast")

_RUNS_AT_ONCE = 16


class Retirement(NamedTuple):
    owed: int
    """How many steps the agent still owes."""
    abandoned: int


class Mesh:
    """`async with Mesh() as mesh:` connects to HANDFAST_URL. Keywords override settings."""

    def __init__(self, url: str | None = None, *, settings: Settings | None = None, **overrides: Any) -> None:
        self.settings = settings or Settings.load(url=url, **overrides)
        self.bus = Bus(self.settings)
        self.registry = Registry(self.bus)
        self.reader = Reader(self.bus.log, self.registry)
        self.publisher = Publisher(self.bus.log, self.registry)
        self._said_unhandled: set[str] = set()

    async def __aenter__(self) -> Self:
        await self.bus.open()
        await self.registry.watch()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.bus.close()

    async def publish(
        self, event: Event, *, run_id: str | None = None, metadata: Mapping[str, Any] | None = None
    ) -> Run:
        """Start a run. When this returns, the event is on disk.

        A `run_id` that was used before gives that run if the event is the same, and raises RunConflict if not.
        """
        sent, data = await self.publisher.encode(event)
        return await self._start(run_id, sent, data, metadata, type(event))

    async def publish_json(
        self,
        event_type: str,
        data: bytes,
        *,
        version: int | None = None,
        run_id: str | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> Run:
        """Like `publish`, for callers that have no model. The version is by default the highest registered."""
        sent = await self.publisher.check_json(event_type, data, version)
        return await self._start(run_id, sent, data, metadata, None)

    async def _start(
        self,
        run_id: str | None,
        sent: EventType,
        data: bytes,
        metadata: Mapping[str, Any] | None,
        model: type[Event] | None,
    ) -> Run:
        run_id = uuid.uuid4().hex if run_id is None else run_id
        try:
            root = await self.publisher.start_run(run_id, sent, data, metadata, model)
        except BusUnavailable as error:
            advice = f"The event may have been stored: publishing it again as run {run_id!r:.200} is safe."
            raise BusUnavailable(f"{error} {advice}") from None
        unhandled = not (await self.registry.current()).owing(sent.name, root.seq)
        unhandled = unhandled and not (await self.registry.refresh()).owing(sent.name, root.seq)
        if unhandled and sent.name not in self._said_unhandled:
            self._said_unhandled.add(sent.name)
            logger.warning("run %.200r is stored but unhandled: no agent is subscribed to %s", run_id, sent.name)
        return Run(self, run_id, root, unhandled=unhandled)

    def run(self, run_id: str) -> Run:
        """A handle on a run that was published earlier."""
        return Run(self, run_id)

    async def runs(self, limit: int = 50, *, before: str | None = None) -> list[RunSummary]:
        """The newest runs. `before` is the id of the last run of the previous page."""
        if limit < 1:
            raise UsageError(f"the limit is {limit}, and must be 1 or more.")
        previous = None if before is None else (await self.run(before).tree())[0].root
        roots = await newest_roots(self.bus.log, limit, previous.seq if previous else None)
        await self.registry.refresh()
        alive, summaries = await self.replicas(), []
        for start in range(0, len(roots), _RUNS_AT_ONCE):
            summaries += await asyncio.gather(*(self._summary(r, alive) for r in roots[start : start + _RUNS_AT_ONCE]))
        return summaries

    async def _summary(self, root: Fact, alive: Counter[str]) -> RunSummary:
        facts, now = await self.bus.log.read(matching(root.address.run), [root])
        return await summarise(self.bus.log, Tree(facts, self.registry.catalog), now, alive)

    async def agents(self, *, retired: bool = False) -> list[AgentView]:
        """Who is registered. With `retired`, also the retired agents that owe nothing."""
        catalog = await self.registry.refresh()
        return await roster.roster(self.bus.log, catalog, await self.replicas(), retired=retired)

    async def replicas(self) -> Counter[str]:
        """How many replicas of each agent are alive."""
        return Counter(replica.agent for replica in await self.bus.presence.alive())

    async def versions(self, event_type: str) -> list[int]:
        """The registered versions of an event type. Raises NotFound, with the nearest name, if there are none."""
        return versions_of(await self.registry.refresh(), event_type)

    async def retire(self, agent: str, *, abandon: bool = False) -> Retirement:
        """End an agent's subscription. It still owes steps for earlier events, unless `abandon` fails those."""
        await self.registry.retire(agent)
        registered = self.registry.catalog.agent(agent)
        abandoned = await roster.abandon(self.bus.log, registered) if abandon else 0
        return Retirement(await roster.backlog(self.bus.log, registered), abandoned)
