"""`Mesh`: a program's way into the mesh. The CLI is built on it."""

from __future__ import annotations

import getpass
import logging
import uuid
from collections import Counter
from collections.abc import Mapping
from types import EllipsisType
from typing import Any, NamedTuple, Self

import pydantic_core

from handfast.agents.journal import Decision, Order
from handfast.agents.reading import Reader
from handfast.bus.client import Bus
from handfast.bus.facts import OUT, ROOT, Fact, matching
from handfast.bus.settings import Settings
from handfast.contracts.contract import Contract, EventSpec
from handfast.contracts.errors import storable
from handfast.contracts.events import Event, EventType
from handfast.contracts.exceptions import BusUnavailable, UsageError
from handfast.coordinator.describing import Description
from handfast.coordinator.flows.running import flow_agent
from handfast.coordinator.inbox import Escalation, Inbox
from handfast.coordinator.live_gate import LiveGate
from handfast.coordinator.paging import checked_in_batches
from handfast.coordinator.publisher import Publisher, model_of
from handfast.coordinator.recovery import Recovery
from handfast.coordinator.roster import Roster
from handfast.coordinator.run import Run
from handfast.coordinator.tree import Tree
from handfast.coordinator.versions import VersionView, versions
from handfast.coordinator.views import AgentView, Reopened, RunSummary
from handfast.registry.lineage import Lineages
from handfast.registry.store import Registry

logger = logging.getLogger("handfast")


class Retirement(NamedTuple):
    owed: int
    """How many steps the agent still owes."""
    abandoned: int


class Mesh:
    """`async with Mesh() as mesh:` connects to HANDFAST_URL.

    `accept` is as for `Service`. Other keywords override settings.
    """

    def __init__(
        self,
        url: str | None = None,
        *,
        accept: Mapping[str, str] | None = None,
        settings: Settings | None = None,
        **overrides: Any,
    ) -> None:
        self.settings = settings or Settings.load(url=url, **overrides)
        self.bus = Bus(self.settings)
        self.registry = Registry(self.bus)
        self.reader = Reader(self.bus.log, self.registry)
        self.publisher = Publisher(self.bus.log, self.registry, self.settings.publisher, accept or {})
        self._inbox, self._recovery = Inbox(self.bus, self.registry), Recovery(self.bus, self.registry)
        self._said_unhandled: set[str] = set()

    async def __aenter__(self) -> Self:
        await self.bus.open()
        await self.registry.watch()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.bus.close()

    async def publish(
        self,
        event: Event,
        *,
        run_id: str | None = None,
        metadata: Mapping[str, Any] | None = None,
        token_budget: int | None = None,
    ) -> Run:
        """Start a run. When this returns, the event is on disk.

        A `run_id` that was used before gives that run if the event is the same, and raises RunConflict if not.
        `token_budget` bounds what all the run's requests to models may use together.
        """
        sent, data = await self.publisher.encode(event)
        return await self._start(run_id, sent, data, metadata, type(event), token_budget)

    async def publish_json(
        self,
        event_type: str,
        data: bytes,
        *,
        version: int | None = None,
        run_id: str | None = None,
        metadata: Mapping[str, Any] | None = None,
        token_budget: int | None = None,
    ) -> Run:
        """Like `publish`, for callers that have no model. The version is by default the highest registered."""
        sent = await self.publisher.check_json(event_type, data, version)
        return await self._start(run_id, sent, data, metadata, None, token_budget)

    async def _start(
        self,
        run_id: str | None,
        sent: EventType,
        data: bytes,
        metadata: Mapping[str, Any] | None,
        model: type[Event] | None,
        token_budget: int | None,
    ) -> Run:
        run_id = uuid.uuid4().hex if run_id is None else run_id
        try:
            root = await self.publisher.start_run(run_id, sent, data, metadata, model, token_budget)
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

    async def runs(self, limit: int = 50, *, before: str | None = None, failed: bool = False) -> list[RunSummary]:
        """The newest runs. `before` is the id of the last run of the previous page.

        With `failed`, the runs that have a failure to redrive, latest failure first.
        """
        if failed and before is not None:
            raise UsageError("failed runs are not paged. Raise the limit instead.")
        previous = None if before is None else (await self.run(before).tree()).root
        catalog, alive = await self.registry.refresh(), await self.replicas()

        async def summary(found: Fact | Tree) -> RunSummary | None:
            if isinstance(found, Fact):
                found = Tree((await self.bus.log.read(matching(found.address.run), [found])).facts, catalog)
            return await Description(self.bus, found, alive).summary() if found.root else None

        if failed:
            return await checked_in_batches(self._recovery.failed_runs(), summary, limit)
        roots = self.bus.log.walk_back(matching(kind=OUT, agent=ROOT), previous.seq if previous else None)
        return await checked_in_batches(roots, summary, limit)

    async def agents(self, *, retired: bool = False) -> list[AgentView]:
        """Who is registered. With `retired`, also the retired agents that owe nothing."""
        return await Roster(self.bus, await self.registry.refresh()).agents(await self.replicas(), retired=retired)

    async def replicas(self) -> Counter[str]:
        """How many replicas of each agent are alive."""
        return Counter(replica.agent for replica in await self.bus.presence.alive())

    async def model_of(self, event_type: str, version: int | None = None) -> EventSpec:
        """An event type's registered model. Raises NotFound, with the nearest name, if there is none."""
        return model_of(await self.registry.refresh(), event_type, version)

    async def versions(self, event_type: str | None = None) -> list[VersionView]:
        """Each version of an event type, or of every type."""
        catalog = await self.registry.refresh()
        names = [model_of(catalog, event_type).name] if event_type else catalog.lineages.names
        running, history = await self.registry.running(), Lineages(catalog.history.values(), ())
        return [
            view for name in names for view in versions(name, catalog.lineages[name], history[name].history, running)
        ]

    async def retire(self, agent: str, *, abandon: bool = False) -> Retirement:
        """End an agent's subscription. It still owes steps for earlier events, unless `abandon` fails those."""
        await self.registry.retire(agent)
        if agent not in self.registry.catalog.agents:  # A publisher, which owes nothing.
            return Retirement(0, 0)
        roster, registered = Roster(self.bus, self.registry.catalog), self.registry.catalog.agent(agent)
        abandoned = await roster.abandon(registered, f"{agent} was retired before it handled this") if abandon else 0
        return Retirement(await roster.backlog(registered), abandoned)

    async def flow_versions(self, flow: str) -> list[Contract]:
        """Version 1 first."""
        if not (found := [one for one in (await self.registry.refresh()).agent(flow).history.values() if one.flow]):
            raise UsageError(f"{flow} is not a flow. An agent's version is the code that is deployed.")
        return found

    async def promote(self, flow: str, version: int, *, accept: Mapping[str, str] | None = None) -> None:
        """Have new runs take this version, whether older or newer. Raises ContractRefused if the gate does."""
        if not 1 <= version <= len(known := await self.flow_versions(flow)):
            raise UsageError(f"{flow} has no version {version}. It has 1 to {len(known)}.")
        gate = LiveGate(self.bus, self.registry, [flow_agent(known[version - 1])])
        await self.registry.promote(known[version - 1], lambda: gate.admit(accept or {}, enforce=True))

    async def inbox(
        self, limit: int = 100, *, to: str | None = None, run_id: str | None = None, agent: str | None = None
    ) -> list[Escalation]:
        """The open escalations, oldest first."""
        if agent is not None:
            (await self.registry.refresh()).agent(agent)
        return await self._inbox.list(limit, topic=to, run=run_id, agent=agent)

    async def inbox_size(self, *, to: str | None = None, run_id: str | None = None, agent: str | None = None) -> int:
        """About how many there are: one that was answered in the last second or two still counts."""
        return await self._inbox.count(topic=to, run=run_id, agent=agent)

    async def escalation(self, escalation_id: str) -> Escalation:
        """One open escalation in full, with the schemas of the results that it takes."""
        return await self._inbox.get(escalation_id)

    async def decide(
        self,
        escalation_id: str,
        *,
        result: Event | Mapping[str, Any] | bytes | EllipsisType | None = ...,
        retry: bool = False,
        approve: bool = False,
        reject: str | None = None,
        event_type: str | None = None,
        reason: str = "",
        by: str | None = None,
    ) -> bool:
        """Answer an escalation with a result, a retry, or a rejection; or approve a tool call.

        Returns whether the agent has taken it up yet.

        A result that the agent's contract does not allow raises InvalidEvent, and the escalation stays open.
        If another answer or the time limit came first, this raises AlreadyAnswered.
        """
        if [result is not ..., retry, approve, reject is not None].count(True) != 1:
            raise UsageError("give exactly one of result=, retry=True, approve=True and reject=.")
        if reject is not None and not reject.strip():
            raise UsageError("a rejection needs a reason.")
        fields: dict[str, Any] = {"action": "retry" if retry else "approve" if approve else "reject"}
        if not isinstance(result, EllipsisType):
            try:
                data = result if isinstance(result, Event | bytes | None) else pydantic_core.to_json(dict(result))
            except (TypeError, ValueError):
                raise UsageError("result= takes an event, a mapping that JSON can carry, or None.") from None
            fields = {"action": "result", **await self._inbox.with_result(escalation_id, data, event_type)}
        order = _order(by, "; ".join(filter(None, [reject, reason])))
        return await self._inbox.decide(escalation_id, Decision(**fields, **dict(order)))

    async def redrive(
        self,
        run_id: str | None = None,
        *,
        agent: str | None = None,
        code: str | None = None,
        reason: str = "",
        by: str | None = None,
    ) -> list[Reopened]:
        """Reopen the failed steps of a run, or of every run, that match, and the joins that failed for want of them."""
        if run_id is None and agent is None and code is None:
            raise UsageError("say what to redrive: a run, an agent or a code.")
        if agent is not None:
            (await self.registry.refresh()).agent(agent)

        async def reopen(tree: Tree) -> list[Reopened]:
            steps = await self._recovery.redrive(tree, _order(by, reason), agent=agent, code=code, bulk=run_id is None)
            return [Reopened(run_id=await self.bus.log.run_id(s.cause), agent=s.agent, code=s.code) for s in steps]

        if run_id is not None:
            return await reopen(await self.run(run_id).tree())
        by_run = await checked_in_batches(self._recovery.failed_runs(agent=agent, code=code), reopen)
        return [step for steps in by_run for step in steps]

    async def cancel(self, run_id: str, *, reason: str = "", by: str | None = None) -> int:
        """Stop a run's open steps, running or waiting, and return how many there were."""
        return await self._recovery.cancel(await self.run(run_id).tree(), _order(by, reason))


def _order(by: str | None, reason: str) -> Order:
    try:
        who = by or getpass.getuser()
    except (KeyError, OSError):  # A container's user may have no name.
        who = "somebody"
    return Order(by=storable(who, 200), reason=storable(reason))
