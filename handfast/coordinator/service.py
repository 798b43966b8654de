"""A service: hosts agents, joins and flows in this process."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import time
from collections import Counter
from collections.abc import Awaitable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NoReturn, Self

from handfast.agents.agent import Agent
from handfast.bus.client import Bus
from handfast.bus.connection import NotPermitted
from handfast.bus.consumer import Consumer
from handfast.bus.heartbeat import Heartbeat
from handfast.bus.paging import checked_in_batches, each
from handfast.bus.presence import Replica
from handfast.contracts.exceptions import BusError, DeclarationError, HandfastError, StoreReplaced, UsageError
from handfast.contracts.resources import ResourceSpec
from handfast.coordinator.health import health_endpoints
from handfast.coordinator.live_gate import LiveGate
from handfast.coordinator.orphans import OrphanedSteps
from handfast.coordinator.roster import Roster
from handfast.coordinator.sidecar import SidecarApi
from handfast.coordinator.usage import Tally
from handfast.core.facts import NONE, OUT, ROOT, Address
from handfast.engine.index import RunIndex
from handfast.engine.joins import JoinDecider
from handfast.engine.runner import Runner
from handfast.engine.schedule import keep_ticking
from handfast.engine.watches import split_consumers
from handfast.engine.worker import AgentDecider, Worker
from handfast.flows.builder import Flow
from handfast.flows.check.compiling import as_served, is_an_earlier_version
from handfast.flows.decider import FlowDecider
from handfast.flows.format.source import UnknownAgent
from handfast.llm.clients import Clients
from handfast.llm.discovery import resources_of_tools
from handfast.llm.wire import Provider
from handfast.registry.store import Deployment, Registry
from handfast.resources.shared import Replacements, SharedResources
from handfast.settings import Settings
from handfast.telemetry import metrics, traces

if TYPE_CHECKING:
    import httpx

logger = logging.getLogger("handfast")

_REGISTRY_CHECK_SECONDS = 2.0
# Longer than replicas take to announce themselves again after the server restarts.
_SECONDS_TO_TAKE_OVER = 3.0
_SECONDS_FOR_AGENTS_TO_START = 5.0
_SECONDS_BETWEEN_GAUGES = 5.0
_LONGEST_STALL = 60.0


class Service:
    """`async with Service(agent, ...):` registers the agents and serves them; leaving the block drains them.

    The agents' resources are opened before anything is registered, and closed after the drain.

    Args:
        agents: The agents, joins and flows to serve.
        backfill: Let an agent that is new to the mesh also handle the events that are already stored.
        accept: A reason for each finding of the gate that is to be let through, by the finding's id.
        enforce: With False, as in `handfast dev`, the gate's findings are only logged.
        resources: Replacements for resources, as in `{open_pool: fake}`. A replacement that is a generator function is
            opened and closed in the resource's place, and anything else is given to the handlers as it is.
        provider: What stands in for the language model's server, in tests.
        transport: The httpx transport that `ctx.http` sends its requests through, in place of the network.
        settings: All the settings. By default they are read from the environment.
        overrides: Single settings that take precedence over the environment, such as `url=`.

    Raises:
        ContractRefused: A contract would break the mesh.
        ResourceFailed: A resource could not be opened. Nothing has been registered.
    """

    def __init__(
        self,
        *agents: Agent[..., Any] | Flow,
        backfill: bool = False,
        accept: Mapping[str, str] | None = None,
        enforce: bool = True,
        resources: Replacements | None = None,
        provider: Provider | None = None,
        transport: httpx.AsyncBaseTransport | None = None,
        settings: Settings | None = None,
        **overrides: Any,
    ) -> None:
        self.settings = settings or Settings.load(**overrides)
        self._backfill, self._accepted, self._enforce = backfill, accept or {}, enforce
        self._bus = Bus(self.settings, patient=True)
        self._registry = Registry(self._bus)
        self._resources, self._stop_by = SharedResources(resources, self._give_up), 0.0
        self._clients = Clients(self.settings, provider, self._resources, transport)
        self._heartbeat = Heartbeat(self.settings)
        self._runner = Runner(self._bus, self._registry, self._clients, self._heartbeat.process, self._accepted)
        self._registry.uses.process = self._heartbeat.process
        self._flows = [one for one in agents if isinstance(one, Flow)]
        self._agents = distinct(one for one in agents if not isinstance(one, Flow))
        for foreign in (one for one in self._agents if one.runs_elsewhere):
            raise UsageError(f"{foreign.name} is only a contract here. Run its own program, which registers it.")
        self._workers: list[Worker] = []
        self._former: set[str] = set()
        self._newest_since: dict[str, float] = {}
        self._orphans: dict[str, OrphanedSteps] = {}
        self._connected_at = 0.0
        self._bus.connection.on_reconnect.append(self._note_reconnect)
        self._cleanup = contextlib.AsyncExitStack()
        self._phase: str | None = "starting"

    async def __aenter__(self) -> Self:
        self._lost: asyncio.Future[HandfastError] = asyncio.Future()
        async with contextlib.AsyncExitStack() as cleanup:
            if port := self.settings.health_port:
                probes = health_endpoints(
                    self.settings.health_host, port, alive=self._why_dead, ready=self.why_not_ready
                )
                cleanup.enter_context(probes)
            self._heartbeat.prepare()
            name = "+".join(sorted({one.owner for one in self._agents} or {one.name for one in self._flows}))
            traces.start(name)
            metrics.start(name)
            await self._bus.open()
            self._note_reconnect()
            cleanup.push_async_callback(self._bus.close)
            cleanup.push_async_callback(self._clients.close)
            cleanup.push_async_callback(lambda: self._resources.close(self._stop_by))
            await self._open_resources()
            cleanup.callback(self._registry.uses.close)
            self._registry.watch()
            await self._registry.refresh()
            self._add_workers(distinct([*self._agents, *await self._compiled_flows()]))
            await checked_in_batches(each(self._workers), self._check_permissions)
            cleanup.push_async_callback(self._heartbeat.stop, self._runner.overruns.are_running)
            await self._heartbeat.start()
            self._bus.stalls.start()
            cleanup.callback(self._bus.stalls.stop)
            cleanup.callback(self._runner.overruns.close)
            self._runner.stops.listen({worker.log_name for worker in self._workers})
            await self._register()
            cleanup.callback(
                asyncio.create_task(self._bus.presence.keep_checking_the_node(self._heartbeat.replicas)).cancel
            )
            cleanup.push_async_callback(self._drain)
            await checked_in_batches(each(self._workers), Worker.follow_registry)
            for worker in self._workers:
                cleanup.callback(asyncio.create_task(keep_ticking(self._bus, self._registry, worker.log_name)).cancel)
            cleanup.callback(asyncio.create_task(self._follow_registry()).cancel)
            cleanup.callback(
                asyncio.create_task(Tally(self._bus, self._registry).keep_up(self._clients.has_asked)).cancel
            )
            cleanup.callback(asyncio.create_task(RunIndex(self._bus, self._registry).keep_up()).cancel)
            await cleanup.enter_async_context(SidecarApi(self._bus, self._registry).offered())
            if metrics.instruments:
                cleanup.callback(asyncio.create_task(self._keep_gauges(metrics.instruments)).cancel)
            self._cleanup, self._phase = cleanup.pop_all(), None
        return self

    async def _open_resources(self) -> None:
        for spec in resources_of(self._agents):
            self._phase = f"opening the resource {spec.name}"
            await self._resources.get(spec)
        self._phase = "starting"

    def _give_up(self, error: HandfastError) -> None:
        if not self._lost.done():
            self._lost.set_result(error)

    async def _register(self) -> None:
        """Pass the gate and create the consumers first, so that an agent which cannot start is not left registered."""
        with contextlib.suppress(BusError):  # A team's user may not do this, and `handfast admin upgrade` then does.
            await self._bus.upgrade(keep_limit=True)
        deployed = [worker for worker in self._workers if worker.agent.name not in self._former]
        gate = LiveGate(self._bus, self._registry, [worker.agent for worker in deployed], backfill=self._backfill)
        reserved: list[Consumer] = []
        reads_format_2 = await self._ready_for_format_2(list(self._workers))

        async def admit() -> None:
            await gate.admit(self._accepted, enforce=self._enforce)
            await self._reserve_consumers(reserved)
            reads_format_2.intersection_update(one.log_name for one in self._workers if one.may_take_requests)

        contracts, log_names = [one.contract for one in deployed], {one.agent.name: one.log_name for one in deployed}
        try:
            await self._registry.deploy(Deployment(contracts, log_names, admit, self._backfill, reads_format_2))
        except HandfastError:
            with contextlib.suppress(BusError):
                catalog = await self._registry.refresh()
                await checked_in_batches(
                    each(one for one in reserved if not catalog.contract(one.agent)), Consumer.delete
                )
            raise
        await checked_in_batches(each(self._workers), self._try_requests)
        await self._allow_format_2()

    async def _reserve_consumers(self, reserved: list[Consumer]) -> None:
        log, catalog = self._bus.log, self._registry.catalog
        _, last = await log.stream.bounds()

        async def reserve(worker: Worker) -> None:
            known = catalog.agents.get(worker.log_name)
            if known and not known.is_released:
                return await self._try_requests(worker)
            is_backfilled = self._backfill and not (known and known.subscriptions_to(worker.contract.input.name))
            back_to = 1 if is_backfilled else known.resumes_from(worker.contract) if known else None
            for consumer in split_consumers(log, worker.log_name, worker.contract, catalog)[0]:
                start = back_to if consumer.purpose in ("input", "deadline", "watch") else None
                if consumer.purpose == "cancelled" and known:  # It does the undos that fell due while it was retired.
                    start = known.first_seq
                reserved.append(consumer)
                with self._unless_refused_requests(worker, consumer):
                    await consumer.reserve(start or last + 1, goes_back=start is not None)
            return None

        # Every worker is tried to the end, so that nothing is created after the failure has been cleaned up.
        failures = await checked_in_batches(each(self._workers), lambda worker: _failure_of(reserve(worker)))
        if failures:
            raise failures[0]

    async def _try_requests(self, worker: Worker) -> None:
        """Create the consumer for requests of an agent that an older release registered."""
        known = self._registry.catalog.agents[worker.log_name]

        async def start() -> int | None:
            return None if known.is_released else known.first_seq

        if worker.may_take_requests and not (known.reads_format_2 or worker.contract.join):
            with self._unless_refused_requests(worker, consumer := Consumer(self._bus.log, worker.log_name, "calls")):
                await consumer.ensure(start)

    @contextlib.contextmanager
    def _unless_refused_requests(self, worker: Worker, consumer: Consumer) -> Iterator[None]:
        """Permissions that 0.2.0 generated do not cover requests. The agent is then called as in format 1."""
        try:
            yield
        except NotPermitted as error:
            if consumer.purpose != "calls" or worker.contract.flow:
                raise
            worker.may_take_requests = False
            logger.warning("calls of %s will take longer than they need to: %s", worker.log_name, error)

    async def _ready_for_format_2(self, workers: list[Worker]) -> set[str]:
        """Return the agents among these that have no live replica which speaks only format 1."""
        names = {worker.log_name for worker in workers if worker.may_take_requests}
        alive = await self._bus.presence.alive(only=lambda one: one.agent in names and not one.reads_format_2)
        return names - {replica.agent for replica in alive}

    async def _allow_format_2(self) -> None:
        catalog = self._registry.catalog
        workers = [one for one in self._workers if catalog.contract(one.log_name) and one.may_take_requests]
        if lacking := [one for one in workers if not catalog.reads_format_2(one.log_name)]:
            await self._registry.allow_format_2(await self._ready_for_format_2(lacking))

    async def _check_permissions(self, worker: Worker) -> None:
        """Before registering: a handler whose outcome cannot be stored would run again and again."""
        log, ledger, contract = self._bus.log, self._bus.ledger, worker.contract
        await log.stream.check_permission(Address("-", OUT, worker.log_name, "-", NONE).subject(log.prefix))
        await ledger.stream.check_permission(ledger.subject(f"agent.{worker.log_name}"))
        for event_type in contract.first_events:
            await log.stream.check_permission(Address("-", OUT, ROOT, "-", event_type).subject(log.prefix))

    def why_not_ready(self) -> str | None:
        """Return why the service is not taking work, or None if it is."""
        return (
            self._phase or self._why_dead() or (None if self._bus.connection.client.is_connected else "no connection")
        )

    def _why_dead(self) -> str | None:
        """Only what a new start would mend. A server that is down is not that."""
        if self._lost.done():
            return (
                "the store was replaced" if isinstance(self._lost.result(), StoreReplaced) else "a resource has failed"
            )
        if self._heartbeat.ended.done() and (problem := self._heartbeat.ended.result()):
            return f"leases are no longer renewed: {problem}"
        if (stall := self._bus.stalls.current) > _LONGEST_STALL:
            return f"the event loop has stood still for {stall:.0f} s. An async handler is blocking it"
        return next(iter(self._runner.overruns.stuck.copy().values()), None)

    async def _keep_gauges(self, instruments: metrics.Instruments) -> None:
        names = {worker.log_name: worker.agent.name for worker in self._workers}
        try:
            while True:
                with contextlib.suppress(HandfastError):
                    views = await Roster(self._bus, self._registry.catalog).views(names, Counter())
                    for name, view in zip(names.values(), views, strict=True):
                        instruments.backlogs[name] = view.backlog
                        instruments.breakers[name] = int(view.breaker == "open")
                await asyncio.sleep(_SECONDS_BETWEEN_GAUGES)
        finally:
            for name in names.values():
                instruments.backlogs.pop(name, None)
                instruments.breakers.pop(name, None)

    async def _compiled_flows(self) -> list[Agent[..., Any]]:
        """The agents that a flow calls may be starting at this moment too."""
        give_up_at = time.monotonic() + _SECONDS_FOR_AGENTS_TO_START
        while self._flows:
            try:
                catalog = await self._registry.refresh()
                agents = as_served(
                    self._flows, catalog, [one.contract for one in self._agents], is_dev=not self._enforce
                )
            except UnknownAgent:
                if time.monotonic() > give_up_at:
                    raise
                await asyncio.sleep(0.2)
                continue
            for flow in (one for one in agents if self._enforce and is_an_earlier_version(one.contract, catalog)):
                logger.warning(
                    "%s is not the current version of the flow. See `handfast promote %s`.", flow.site, flow.name
                )
                self._former.add(flow.name)
            return agents
        return []

    def _add_workers(self, agents: list[Agent[..., Any]]) -> None:
        self._workers = []
        for agent in agents:
            decider = JoinDecider if agent.contract.join else FlowDecider if agent.contract.flow else AgentDecider
            self._workers.append(Worker(decider(self._runner, agent), self._heartbeat))
        process = self._heartbeat.process
        self._heartbeat.replicas = [Replica(one.log_name, one.contract.digest, process) for one in self._workers]
        self._orphans = {one.log_name: OrphanedSteps(self._bus, one.log_name) for one in self._workers}

    async def __aexit__(self, *_: object) -> None:
        self._phase = "stopping"
        await self._cleanup.aclose()

    @property
    def attempts_under_way(self) -> int:
        """Return how many handlers are running, without those that wait for a call or a person."""
        return sum(worker.decider.attempts_under_way for worker in self._workers)

    async def stop_waiting(self) -> None:
        """Have each join release the triggers that it holds, so that a test may close them."""
        await asyncio.gather(*(worker.decider.stop_waiting() for worker in self._workers))

    async def forever(self) -> NoReturn:
        """Wait until cancelled. Raises if the mesh's store is replaced or a resource fails, which needs a new start."""
        raise await asyncio.shield(self._lost)

    async def _drain(self) -> None:
        stop_by = time.monotonic() + self.settings.drain_timeout
        try:
            await asyncio.gather(*(worker.drain(self.settings.drain_timeout) for worker in self._workers))
        except asyncio.CancelledError:  # Handlers must not go on once their leases are no longer renewed.
            await asyncio.gather(*(worker.finish(0) for worker in self._workers))
            raise
        self._stop_by = stop_by  # The resources get what is left of that time, unless the drain was cut short.

    async def _follow_registry(self) -> None:
        """A notice of a change can be missed, so the registry is also read every few seconds."""
        while True:
            try:
                await self._registry.refresh()
                await self._bus.log.stream.checked_now()
                await self._allow_format_2()
                for worker in self._workers:
                    await self._take_over_if_newest(worker)
                    await worker.follow_registry()
                    await self._settle_orphans(worker)
            except StoreReplaced as error:
                self._give_up(error)
                return
            except HandfastError as error:
                logger.error("cannot follow the registry: %s", error)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_REGISTRY_CHECK_SECONDS):
                    await self._registry.changed.wait()

    async def _settle_orphans(self, worker: Worker) -> None:
        known = self._registry.catalog.agents[worker.log_name]
        steady = time.monotonic() - self._connected_at > _SECONDS_TO_TAKE_OVER
        if steady and not known.retired and known.contract.digest == worker.contract.digest:
            await self._orphans[worker.log_name].settle(self._registry.catalog)

    def _note_reconnect(self) -> None:
        self._connected_at = time.monotonic()

    async def _take_over_if_newest(self, worker: Worker) -> None:
        """Complete a rollback: once no newer contract has a live replica, this one becomes current."""
        contract = worker.contract
        known = self._registry.catalog.agents[worker.log_name]
        if contract.flow:  # Any replica runs any version.
            return
        if known.retired or known.contract.digest == contract.digest or await self._registry.superseded(contract):
            self._newest_since.pop(contract.name, None)
        elif time.monotonic() - self._newest_since.setdefault(contract.name, time.monotonic()) > _SECONDS_TO_TAKE_OVER:
            taking = [worker.log_name] if known.reads_format_2 else []
            # It passed the gate when it started, and the gate has taken it into account ever since.
            await self._registry.deploy(Deployment([contract], {contract.name: worker.log_name}, reads_format_2=taking))


def resources_of(agents: Iterable[Agent[..., Any]]) -> list[ResourceSpec]:
    """Return the resources that these agents, their undos and their tools are known to take, in that order."""
    specs: list[ResourceSpec] = []
    for agent in agents:
        for one in filter(None, (agent, agent.undo)):
            specs += one.signature.resources.values()
            specs += resources_of_tools(one.handler) if one.signature.context else []
    return list(dict.fromkeys(specs))


async def _failure_of(work: Awaitable[None]) -> HandfastError | None:
    try:
        await work
    except HandfastError as error:
        return error
    return None


def distinct(agents: Iterable[Agent[..., Any]]) -> list[Agent[..., Any]]:
    by_name: dict[str, Agent[..., Any]] = {}
    for agent in agents:
        if not isinstance(agent, Agent):
            raise UsageError(f"{agent!r} is not an agent. Decorate it with @agent or @join.")
        if (other := by_name.setdefault(agent.name, agent)) is not agent:
            raise DeclarationError(
                f"{agent.site}: duplicate name {agent.name!r}: it is already declared at {other.site}. "
                "Rename one of the two."
            )
    return list(by_name.values())
