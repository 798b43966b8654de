"""A service: hosts agents, joins and flows in this process."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import time
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, NoReturn, Self

from handfast.agents.agent import Agent
from handfast.bus.client import Bus
from handfast.bus.heartbeat import Heartbeat
from handfast.bus.presence import Replica
from handfast.contracts.contract import Contract
from handfast.contracts.exceptions import DeclarationError, HandfastError, StoreReplaced, UsageError
from handfast.coordinator.health import health_endpoints
from handfast.coordinator.live_gate import LiveGate
from handfast.coordinator.orphans import OrphanedSteps
from handfast.coordinator.roster import Roster
from handfast.coordinator.sidecar import SidecarApi
from handfast.core.facts import NONE, OUT, ROOT, Address
from handfast.engine.join_runner import JoinRunner
from handfast.engine.matcher import Matcher
from handfast.engine.runner import Runner
from handfast.engine.worker import Worker
from handfast.flows.builder import Flow
from handfast.flows.check.compiling import flow_agents
from handfast.flows.format.source import UnknownAgent
from handfast.flows.running import FlowRunner, flow_agent
from handfast.flows.worker import FlowWorker
from handfast.llm.clients import Clients
from handfast.llm.wire import Provider
from handfast.registry.store import Registry
from handfast.settings import Settings
from handfast.telemetry import metrics, traces

logger = logging.getLogger("handfast")

_REGISTRY_CHECK_SECONDS = 2.0
# Longer than replicas take to announce themselves again after the server restarts.
_SECONDS_TO_TAKE_OVER = 3.0
_SECONDS_FOR_AGENTS_TO_START = 5.0
_SECONDS_BETWEEN_GAUGES = 5.0


class Service:
    """`async with Service(agent, ...):` registers the agents and serves them; leaving the block drains them.

    With `backfill`, an agent that is new to the mesh also handles the events that are already stored.
    Contracts that would break the mesh raise ContractRefused, unless `accept` has a reason for each finding's id;
    with `enforce=False`, as in `dev`, they are only logged. `provider` stands in for the model's server, in tests.
    Other keywords override settings.
    """

    def __init__(
        self,
        *agents: Agent[..., Any] | Flow,
        backfill: bool = False,
        accept: Mapping[str, str] | None = None,
        enforce: bool = True,
        provider: Provider | None = None,
        settings: Settings | None = None,
        **overrides: Any,
    ) -> None:
        self.settings = settings or Settings.load(**overrides)
        self._backfill, self._accepted, self._enforce = backfill, accept or {}, enforce
        self._bus = Bus(self.settings, patient=True)
        self._registry = Registry(self._bus)
        self._clients = Clients(self.settings, provider)
        self._heartbeat = Heartbeat(self.settings)
        self._flows = [one for one in agents if isinstance(one, Flow)]
        self._agents = distinct(one for one in agents if not isinstance(one, Flow))
        for foreign in (one for one in self._agents if one.runs_elsewhere):
            raise UsageError(f"{foreign.name} is only a contract here. Run its own program, which registers it.")
        self._workers: list[Worker] = []
        self._former: set[str] = set()
        self._newest_since: dict[str, float] = {}
        self._successions: dict[str, OrphanedSteps] = {}
        self._connected_at = 0.0
        self._bus.connection.on_reconnect.append(self._note_reconnect)
        self._cleanup = contextlib.AsyncExitStack()
        self._phase: str | None = "starting"

    async def __aenter__(self) -> Self:
        self._lost: asyncio.Future[StoreReplaced] = asyncio.Future()
        async with contextlib.AsyncExitStack() as cleanup:
            if port := self.settings.health_port:
                probes = health_endpoints(
                    self.settings.health_host, port, alive=self._why_dead, ready=self.why_not_ready
                )
                cleanup.enter_context(probes)
            name = "+".join(sorted({one.owner for one in self._agents} or {one.name for one in self._flows}))
            traces.start(name)
            metrics.start(name)
            await self._bus.open()
            self._note_reconnect()
            cleanup.push_async_callback(self._bus.close)
            cleanup.push_async_callback(self._clients.close)
            await self._registry.watch()
            self._hire(distinct([*self._agents, *await self._compiled_flows()]))
            await asyncio.gather(*(self._check_permissions(worker.contract) for worker in self._workers))
            cleanup.push_async_callback(self._heartbeat.stop)
            await self._heartbeat.start()
            gate = LiveGate(self._bus, self._registry, [worker.agent for worker in self._workers])
            await self._registry.deploy(
                [worker.contract for worker in self._workers if worker.agent.name not in self._former],
                backfill=self._backfill,
                gate=lambda: gate.admit(self._accepted, enforce=self._enforce),
            )
            cleanup.callback(asyncio.create_task(self._bus.presence.keep_in_reach(self._heartbeat.replicas)).cancel)
            cleanup.push_async_callback(self._drain)
            for worker in self._workers:
                await worker.start()
            cleanup.callback(asyncio.create_task(self._follow_registry()).cancel)
            cleanup.push_async_callback((await SidecarApi(self._bus, self._registry).open()).stop)
            if metrics.instruments:
                cleanup.callback(asyncio.create_task(self._keep_gauges(metrics.instruments)).cancel)
            self._cleanup, self._phase = cleanup.pop_all(), None
        return self

    async def _check_permissions(self, contract: Contract) -> None:
        """Before registering: a handler whose outcome cannot be stored would run again and again."""
        log, ledger = self._bus.log, self._bus.ledger
        await log.stream.check_permission(Address("-", OUT, contract.name, "-", NONE).subject(log.prefix))
        await ledger.stream.check_permission(ledger.subject(f"agent.{contract.name}"))
        if contract.is_scheduled:
            await log.stream.check_permission(Address("-", OUT, ROOT, "-", contract.input.name).subject(log.prefix))

    def why_not_ready(self) -> str | None:
        """None while it takes work."""
        return (
            self._phase or self._why_dead() or (None if self._bus.connection.client.is_connected else "no connection")
        )

    def _why_dead(self) -> str | None:
        """Only what a new start would mend. A server that is down is not that."""
        return "the store was replaced" if self._lost.done() else None

    async def _keep_gauges(self, instruments: metrics.Instruments) -> None:
        names = [worker.agent.name for worker in self._workers]
        try:
            while True:
                with contextlib.suppress(HandfastError):
                    for view in await Roster(self._bus, self._registry.catalog).views(names, Counter()):
                        instruments.backlogs[view.name] = view.backlog
                        instruments.breakers[view.name] = int(view.breaker == "open")
                await asyncio.sleep(_SECONDS_BETWEEN_GAUGES)
        finally:
            for name in names:
                instruments.backlogs.pop(name, None)
                instruments.breakers.pop(name, None)

    async def _compiled_flows(self) -> list[Agent[..., Any]]:
        """The agents that a flow calls may be starting at this moment too."""
        beside, give_up_at = [agent.contract for agent in self._agents], time.monotonic() + _SECONDS_FOR_AGENTS_TO_START
        while self._flows:
            try:
                base = (await self._registry.refresh()).snapshot()
                return [self._as_registered(agent) for agent in flow_agents(self._flows, base, beside)]
            except UnknownAgent:
                if time.monotonic() > give_up_at:
                    raise
            await asyncio.sleep(0.2)
        return []

    def _hire(self, agents: list[Agent[..., Any]]) -> None:
        self._workers = []
        for agent in agents:
            parts = agent, self._bus, self._registry, self._clients
            if agent.contract.join:
                self._workers.append(Matcher(JoinRunner(*parts), self._heartbeat))
            elif agent.contract.flow:
                self._workers.append(FlowWorker(FlowRunner(*parts), self._heartbeat))
            else:
                self._workers.append(Worker(Runner(*parts), self._heartbeat))
        self._heartbeat.replicas = [Replica(one.name, one.contract.digest, self._heartbeat.process) for one in agents]
        self._successions = {agent.name: OrphanedSteps(self._bus, agent.name) for agent in agents}

    def _as_registered(self, flow: Agent[..., Any]) -> Agent[..., Any]:
        """A replica that restarts must not undo a promotion or a rollback. In `dev`, the file is the last word."""
        known, spec = self._registry.catalog.agents.get(flow.name), flow.contract.flow
        if not (self._enforce and spec and known and known.contract.flow) or known.retired:
            return flow
        same = [one for one in known.history.values() if one.flow and one.flow.document == spec.document]
        if not same or known.contract in same:
            return flow
        logger.warning("%s is not the current version of the flow. See `handfast promote %s`.", flow.site, flow.name)
        self._former.add(flow.name)
        return flow_agent(same[-1])

    async def __aexit__(self, *_: object) -> None:
        self._phase = "stopping"
        await self._cleanup.aclose()

    @property
    def attempts_under_way(self) -> int:
        return sum(worker.runner.at_work for worker in self._workers)

    async def forever(self) -> NoReturn:
        """Wait until cancelled. Raises if the mesh's store is deleted or replaced, since that needs a new start."""
        raise await asyncio.shield(self._lost)

    async def _drain(self) -> None:
        await asyncio.gather(*(worker.drain(self.settings.drain_timeout) for worker in self._workers))

    async def _follow_registry(self) -> None:
        """A notice of a change can be missed, so the registry is also read every few seconds."""
        while True:
            try:
                await self._registry.refresh()
                for worker in self._workers:
                    await self._take_over_if_newest(worker)
                    await worker.follow_registry()
                    await self._settle_succession(worker)
            except StoreReplaced as error:
                self._lost.set_result(error)
                return
            except HandfastError as error:
                logger.error("cannot follow the registry: %s", error)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_REGISTRY_CHECK_SECONDS):
                    await self._registry.changed.wait()

    async def _settle_succession(self, worker: Worker) -> None:
        known = self._registry.catalog.agents[worker.agent.name]
        steady = time.monotonic() - self._connected_at > _SECONDS_TO_TAKE_OVER
        if steady and not known.retired and known.contract.digest == worker.contract.digest:
            await self._successions[worker.agent.name].settle(self._registry.catalog)

    def _note_reconnect(self) -> None:
        self._connected_at = time.monotonic()

    async def _take_over_if_newest(self, worker: Worker) -> None:
        """Complete a rollback: once no newer contract has a live replica, this one becomes current."""
        contract = worker.contract
        known = self._registry.catalog.agents[contract.name]
        if contract.flow:  # Any replica runs any version.
            return
        if known.retired or known.contract.digest == contract.digest or await self._registry.superseded(contract):
            self._newest_since.pop(contract.name, None)
        elif time.monotonic() - self._newest_since.setdefault(contract.name, time.monotonic()) > _SECONDS_TO_TAKE_OVER:
            await self._registry.deploy([contract])  # It passed the gate when it started.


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
