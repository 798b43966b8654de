"""`Mesh`: a program's way into the mesh. The CLI is built on it."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import getpass
import logging
import uuid
from collections import Counter
from collections.abc import AsyncGenerator, Collection, Iterable, Mapping, Sequence
from datetime import datetime
from types import EllipsisType
from typing import Any, Self

from handfast.bus.client import Bus
from handfast.bus.follow import EarlyViews
from handfast.bus.paging import checked_in_batches, head
from handfast.contracts.blobs import Blob
from handfast.contracts.codec import WouldChange, untyped_json
from handfast.contracts.contract import Contract, EventSpec
from handfast.contracts.errors import storable
from handfast.contracts.events import Event, EventType, encode, type_of
from handfast.contracts.exceptions import BusUnavailable, InvalidEvent, NotFound, UsageError
from handfast.contracts.schedule import TICK
from handfast.coordinator.attachments import attachments_in
from handfast.coordinator.baseline import Baseline
from handfast.coordinator.inbox import Escalation, Inbox
from handfast.coordinator.recovery import Recovery
from handfast.coordinator.roster import Retirement, Roster, retire
from handfast.coordinator.run import Run
from handfast.coordinator.schedules import ScheduleView, schedule_views, tick_by_hand
from handfast.coordinator.search import Finder, search_for
from handfast.coordinator.usage import USUAL_GROUPING, Tally, UsageRow
from handfast.coordinator.views.audit import Audit, AuditRow
from handfast.coordinator.views.models import AgentView, ListedRun, Reopened, UseView
from handfast.coordinator.views.versions import TypeView, VersionView, others_of, type_view, use_view, versions
from handfast.core.bodies import Decision, Order, Ruling
from handfast.core.facts import ROOT, matching, run_token
from handfast.core.lineage import Lineages
from handfast.core.run import RunTree, Status
from handfast.core.uses import Use
from handfast.engine.publisher import Publisher, Start, model_of
from handfast.registry import asyncapi
from handfast.registry.gate.proposal import Proposal
from handfast.registry.reader import Reader
from handfast.registry.store import Registry
from handfast.settings import Settings
from handfast.telemetry import traces

logger = logging.getLogger("handfast")


_PING_SECONDS = 2


class Mesh:
    """A program's connection to the mesh, through which it publishes events and reads and steers runs.

    Use it as `async with Mesh() as mesh:`.

    Args:
        url: The address of the NATS server. By default, HANDFAST_URL.
        accept: A reason for each of the gate's findings that is intended, by the finding's id.
        settings: All the settings, in place of those from the environment.
        **overrides: Single settings, such as `namespace`.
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
        self.reader = Reader(self.bus.log, self.registry, accepted=accept or {})
        gate = functools.partial(Baseline(self.bus, self.registry).admit_publisher, accept or {})
        self.publisher = Publisher(self.bus, self.registry, self.settings.publisher, gate)
        self.index = self.publisher.index
        self._inbox, self._recovery = Inbox(self.bus, self.registry), Recovery(self.bus, self.registry)
        self.early_views = EarlyViews(self.bus.log)
        self._said_unhandled: set[str] = set()

    async def __aenter__(self) -> Self:
        traces.start(self.settings.publisher)
        await self.bus.open()
        self.registry.watch(self.early_views.distrust)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.registry.uses.settle()
        self.registry.uses.close()
        await self.bus.close()

    async def publish(
        self,
        event: Event,
        *,
        run_id: str | None = None,
        labels: Mapping[str, str] | None = None,
        metadata: Mapping[str, Any] | None = None,
        token_budget: int | None = None,
    ) -> Run:
        """Start a run. When this returns, the event is on disk.

        A `run_id` that was used before gives that run if the event is the same, and raises RunConflict if not.
        `labels` are what `runs` and `handfast erase` find the run by, such as `{"customer": "C-7"}`.
        `token_budget` bounds what all the run's requests to models may use together.
        """
        sent, data = await self.publisher.encode(event)
        return await self._start(Start(_or_new(run_id), metadata, token_budget, labels=labels), sent, data, type(event))

    async def publish_json(
        self,
        event_type: str,
        data: bytes,
        *,
        version: int | None = None,
        run_id: str | None = None,
        labels: Mapping[str, str] | None = None,
        metadata: Mapping[str, Any] | None = None,
        token_budget: int | None = None,
        by: str | None = None,
    ) -> Run:
        """Like `publish`, for callers that have no model. The version is by default the highest registered."""
        sent, data = await self.publisher.accept_json(event_type, data, version)
        return await self._start(Start(_or_new(run_id), metadata, token_budget, by, labels=labels), sent, data)

    async def call(
        self,
        agent: str,
        event: Event | bytes,
        *,
        run_id: str | None = None,
        labels: Mapping[str, str] | None = None,
        metadata: Mapping[str, Any] | None = None,
        token_budget: int | None = None,
        by: str | None = None,
    ) -> Run:
        """Start a run in which one agent or flow gets an event or its JSON, and no subscriber sees that or the answer.

        A join needs other agents, so its trigger is published. `run.answer()` waits for either.
        """
        contract = await self.contract(agent)
        version = None
        if isinstance(event, Event):
            model = type(event)
            (name, version), event = type_of(model), encode(event)
            if name != contract.input.name:
                raise InvalidEvent(f"{agent} takes {contract.input.name}, not {name}.")
            await self._prepare_call(agent, model)
        only = None if contract.join else contract
        sent, data = await self.publisher.accept_json(contract.input.name, event, version, only)
        return await self._start(
            Start(_or_new(run_id), metadata, token_budget, by, contract, labels=labels), sent, data
        )

    async def tick(self, agent: str, *, at: datetime | None = None, force: bool = False) -> Run:
        """Run a scheduled agent or flow once, now, as a tick of its schedule would. Subscribers receive its output.

        Args:
            agent: The name of the agent or the flow.
            at: The time that the tick is for, by default now. One with no time zone is in the schedule's.
            force: Run it even though an earlier tick is not finished.

        Raises:
            Refusal: An earlier tick is not finished, and the schedule's `overlap` is not "allow".
            UsageError: The agent has no schedule.
        """
        return Run(self, await tick_by_hand(self.bus, self.registry, agent, at, force))

    async def schedules(self) -> list[ScheduleView]:
        """List the schedules by name, each with its next times, its unfinished runs and the ticks that wait."""
        return await schedule_views(self.bus, self.registry)

    async def _prepare_call(self, agent: str, model: type[Event]) -> None:
        """Register the model that this client calls an agent with, unless the agent would lose part of it."""
        callee, publisher = self.registry.catalog.agent(agent), self.publisher
        if problem := await self.reader.why_a_request_loses(model, callee, None):
            raise InvalidEvent(problem)

        def use() -> Use:
            sends = EventSpec.of(model)
            return Use(
                kind="calls", user=publisher.name, program=publisher.program, callee=callee.log_name, sends=sends
            )

        self.registry.uses.note((callee.log_name, model, "sends"), use)
        await self.registry.uses.settle()

    async def contract(self, agent: str) -> Contract:
        """Return an agent's current contract. Raises NotFound, with the nearest name, if there is none."""
        if (known := (await self.registry.refresh()).agent(agent)).retired:
            raise NotFound(f"{agent} is retired.")
        return known.contract

    async def _start(self, start: Start, sent: EventType, data: bytes, model: type[Event] | None = None) -> Run:
        run_id = start.run_id
        if sent.name == TICK and not start.called:
            raise UsageError("a tick is for one agent, so it cannot be published. Use `handfast tick` or `mesh.tick`.")
        view = None
        if isinstance(run_id, str) and not start.called:
            view = self.early_views.before_publishing(run_token(run_id), sent.name)
        try:
            root, is_new = await self.publisher.start_run(start, sent, data, model)
        except BusUnavailable as error:
            advice = f"The event may have been stored: publishing it again as run {run_id!r:.200} is safe."
            raise BusUnavailable(f"{error} {advice}") from None
        if view is not None:
            view.is_stale = not is_new
        if start.called:
            return Run(self, run_id, root)
        unhandled = not (await self.registry.current()).owing(sent.name, root.seq)
        unhandled = unhandled and not (await self.registry.refresh()).owing(sent.name, root.seq)
        if unhandled and sent.name not in self._said_unhandled:
            self._said_unhandled.add(sent.name)
            logger.warning("run %.200r is stored but unhandled: no agent is subscribed to %s", run_id, sent.name)
        return Run(self, run_id, root, unhandled=unhandled)

    def run(self, run_id: str) -> Run:
        """Return a handle on a run that was published earlier."""
        return Run(self, run_id)

    async def attachments(self, run_id: str, sha256: str | None = None) -> list[Blob]:
        """List the attachments that a run's facts refer to, oldest first. None is fetched until it is read.

        With `sha256`, the search ends at the first that has this hash, and the list holds only that one.
        """
        return await attachments_in(self.bus.log, (await self.run(run_id).tree()).facts, sha256)

    async def runs(
        self,
        limit: int = 50,
        *,
        labels: Mapping[str, str] | None = None,
        status: Status | None = None,
        type: str | None = None,
        waiting_on: str | None = None,
        code: str | None = None,
        since: datetime | float | None = None,
        until: datetime | float | None = None,
        id_prefix: str | None = None,
        before: str | None = None,
        failed: bool = False,
        position: int | None = None,
    ) -> list[ListedRun]:
        """List the newest runs that match every filter that is given.

        Args:
            limit: How many runs to list.
            labels: The labels that a run must have.
            status: One of waiting, failed, completed, unhandled and cancelled.
            type: The type of the run's first event.
            waiting_on: An agent that has an open step in the run, also one that was called.
            code: The code of a failure that counts against the run.
            since: The earliest start, as a datetime or a POSIX time.
            until: A time before which the run must have started.
            id_prefix: The start of the run's id.
            before: The id of the last run of the previous page.
            failed: List only the runs that have a failure to redrive, latest failure first.
            position: The `position` of the previous page's last run. It serves in place of `before`, even once that
                run has been redriven or removed.
        """
        catalog = await self.registry.refresh()
        search = search_for(catalog, labels, status, type, waiting_on, code, since, until, id_prefix)
        finder = Finder(self.bus.log, self.index, self._recovery, catalog)
        if position is None and before is not None:
            last = self.run(before)
            position = await self._recovery.position_of(await last.tree()) if failed else (await last.root()).seq
        return await (finder.failed if failed else finder.newest)(search, limit, position, await self.replicas())

    async def calls_of(self, agent: str, *, by: str | None, among: int) -> AsyncGenerator[Run]:
        """Yield the runs that began with a call of an agent, newest first, among the latest of its input type."""
        roots = self.bus.log.walk_back(matching(agent=ROOT, label=(await self.contract(agent)).input.name))
        log_name = self.registry.catalog.log_name(agent)
        async with contextlib.aclosing(head(roots, among)) as latest:
            async for root in latest:
                if root.output.called == log_name and by in (None, root.output.published_by):
                    yield Run(self, await self.bus.log.run_id(root), root)

    async def asyncapi(self) -> dict[str, Any]:
        """Return the whole mesh as an AsyncAPI 3 document."""
        return asyncapi.document(await self.registry.refresh(), self.settings, self.registry.revision)

    def audit(self, since: float, until: float, *, verify: bool = False) -> AsyncGenerator[AuditRow]:
        """Yield the audit trail between two POSIX times, run by run. `run.audit()` gives one run's."""
        return Audit(self.bus.log, verify).between(self.registry, since, until)

    async def usage(self, *, since: float | None = None, by: Sequence[str] = USUAL_GROUPING) -> list[UsageRow]:
        """Add up the tokens and cost of language models since a POSIX time, by any of team, agent, model and day."""
        return await Tally(self.bus, self.registry).report(since, by)

    async def ping(self) -> None:
        """Check that the log answers. Raises BusError within two seconds if it does not."""
        try:
            async with asyncio.timeout(_PING_SECONDS):
                await self.bus.log.stream.bounds()
        except TimeoutError:
            raise BusUnavailable(f"NATS at {self.settings.address} does not answer.") from None

    async def agents(self, *, retired: bool = False, after: str = "", limit: int | None = None) -> list[AgentView]:
        """List the registered agents by name. With `retired`, also list the retired agents that owe nothing."""
        catalog = await self.registry.refresh()
        names = sorted((name for name in catalog.agents if catalog.name_of(name) > after), key=catalog.name_of)
        return await Roster(self.bus, catalog).views(names, await self.replicas(), retired=retired, limit=limit)

    async def replicas(self) -> Counter[str]:
        """Return how many replicas of each agent are alive."""
        alive, catalog = await self.bus.presence.alive(), await self.registry.current()
        return Counter(catalog.name_of(replica.agent) for replica in alive)

    async def readers(self) -> list[UseView]:
        """List the calls, reads and published models that the gate protects although no contract declares them."""
        catalog, sightings = await self.registry.refresh(), await self.registry.uses.counting()
        return [use_view(catalog, sighting) for sighting in sightings]

    async def model_of(self, event_type: str, version: int | None = None) -> EventSpec:
        """Return an event type's registered model. Raises NotFound, with the nearest name, if there is none."""
        return model_of(await self.registry.refresh(), event_type, version)

    async def schemas_of(self, event_type: str, version: int | None = None) -> list[dict[str, Any]]:
        """Return what each registered model of an event version accepts. Raises NotFound as `model_of` does."""
        chosen = (await self.model_of(event_type, version)).version
        return self.registry.catalog.lineages[event_type].schemas_of(chosen)

    async def versions(self, event_type: str | None = None) -> list[VersionView]:
        """List each version of an event type, or of every type, with who reads and writes it."""
        catalog = await self.registry.refresh()
        names = [event_type] if event_type else catalog.lineages.names
        return [view for views in await self._versions(names) for view in views]

    async def event_types(self, names: Iterable[str]) -> list[TypeView]:
        """Do as `versions` does for these event types, and add their schemas, differences and converters."""
        await self.registry.refresh()
        return [type_view(self.registry.catalog, views) for views in await self._versions(names)]

    async def _versions(self, names: Iterable[str]) -> list[list[VersionView]]:
        catalog = self.registry.catalog
        others = others_of(Proposal(await self.registry.snapshot(), running=await self.registry.running()))
        history, known = Lineages(catalog.history.values(), ()), [model_of(catalog, name).name for name in names]
        return [versions(name, catalog.lineages[name], history[name].history, others) for name in known]

    async def retire(self, agent: str, *, abandon: bool = False) -> Retirement:
        """End an agent's subscription. It still owes steps for earlier events, unless `abandon` fails those.

        If it owes nothing, its consumers are removed. Otherwise, retire it again once it has finished.
        This also takes a client's name, or an id from `readers`. An agent's former name is gone already.
        """
        return await retire(self.bus, self.registry, agent, abandon=abandon)

    async def flow_versions(self, flow: str) -> list[Contract]:
        """Return the contract of each version of a flow, beginning with version 1."""
        if not (found := [one for one in (await self.registry.refresh()).agent(flow).history.values() if one.flow]):
            raise UsageError(f"{flow} is not a flow. An agent's version is the code that is deployed.")
        return found

    async def promote(self, flow: str, version: int, *, accept: Mapping[str, str] | None = None) -> None:
        """Have new runs take this version, whether older or newer. Raises ContractRefused if the gate does."""
        if not 1 <= version <= len(known := await self.flow_versions(flow)):
            raise UsageError(f"{flow} has no version {version}. It has 1 to {len(known)}.")
        from handfast.coordinator.live_gate import LiveGate  # Commands that only read start sooner without these.
        from handfast.flows.versions import flow_agent

        gate = LiveGate(self.bus, self.registry, [flow_agent(known[version - 1])])
        await self.registry.promote(
            self.registry.catalog.agent(flow), known[version - 1], lambda: gate.admit(accept or {}, enforce=True)
        )

    async def inbox(
        self,
        limit: int = 100,
        *,
        to: str | Collection[str] | None = None,
        run_id: str | None = None,
        agent: str | None = None,
        after: int | None = None,
    ) -> list[Escalation]:
        """List the open escalations, oldest first. `after` is the `position` of the previous page's last one."""
        agent = await self._log_name(agent)
        groups = [to] if to is None or isinstance(to, str) else list(to)
        return await self._inbox.list(limit, groups, after, run=run_id, agent=agent)

    async def _log_name(self, agent: str | None) -> str | None:
        return None if agent is None else (await self.registry.refresh()).agent(agent).log_name

    async def asked_group(self, escalation_id: str) -> str:
        """Return the group that an escalation is assigned to, even if it has been answered."""
        return await self._inbox.group_of(escalation_id)

    async def inbox_size(self, *, to: str | None = None, run_id: str | None = None, agent: str | None = None) -> int:
        """Count the open escalations. One that was answered in the last second or two still counts."""
        log_name = agent and (await self.registry.current()).log_name(agent)
        return await self._inbox.count(topic=to, run=run_id, agent=log_name)

    async def escalation(self, escalation_id: str) -> Escalation:
        """Return one open escalation in full, with the schemas of the results that it takes."""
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
                data = result if isinstance(result, Event | bytes | None) else untyped_json(dict(result))
            except WouldChange as error:
                raise InvalidEvent(
                    f"the escalation stays open, since the result would change. {error}", error.problems
                ) from None
            except (TypeError, ValueError):
                raise UsageError("result= takes an event, a mapping that JSON can carry, or None.") from None
            fields = {"action": "result", **await self._inbox.with_result(escalation_id, data, event_type)}
        order = _order(by, "; ".join(filter(None, [reject, reason])))
        return await self._inbox.decide(escalation_id, Decision(**fields, by=order.by, reason=order.reason))

    async def redrive(
        self,
        run_id: str | None = None,
        *,
        agent: str | None = None,
        code: str | None = None,
        effects: Ruling | None = None,
        reason: str = "",
        by: str | None = None,
    ) -> list[Reopened]:
        """Reopen the failed steps of a run, or of every run, that match, and the joins that failed for want of them.

        After EFFECT_MISMATCH, `effects` says whether the effect is the "same" as the earlier one, or a "new" one.
        """
        if effects not in (None, "same", "new"):
            raise UsageError(f'effects={effects!r:.100} must be "same" or "new".')
        order = _order(by, reason).model_copy(update={"effects": effects})
        if run_id is None and agent is None and code is None:
            raise UsageError("say what to redrive: a run, an agent or a code.")
        agent, name_of = await self._log_name(agent), self.registry.catalog.name_of

        async def reopen(tree: RunTree) -> list[Reopened]:
            steps = await self._recovery.redrive(tree, order, agent=agent, code=code, bulk=run_id is None)
            return [
                Reopened(run_id=await self.bus.log.run_id(s.cause), agent=name_of(s.agent), code=s.code) for s in steps
            ]

        if run_id is not None:
            return await reopen(await self.run(run_id).tree())
        failed = self._recovery.failed_runs(agent=agent, code=code)
        by_run = await checked_in_batches(failed, lambda found: reopen(found[0]))
        return [step for steps in by_run for step in steps]

    async def cancel(self, run_id: str, *, reason: str = "", by: str | None = None) -> int:
        """Stop a run's open steps, running or waiting, and return how many there were."""
        return await self._recovery.cancel(await self.run(run_id).root(), _order(by, reason))


def _or_new(run_id: str | None) -> str:
    return uuid.uuid4().hex if run_id is None else run_id


def user_name() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A container's user may have no name.
        return "somebody"


def _order(by: str | None, reason: str) -> Order:
    return Order(by=storable(by or user_name(), 200), reason=storable(reason))
