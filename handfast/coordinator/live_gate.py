"""The gate against what is really there: the registry, older replicas, owed events, and a sample of stored ones."""

from __future__ import annotations

import logging
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from typing import Any

from handfast.agents.agent import Agent
from handfast.bus.client import Bus
from handfast.contracts.errors import AgentError
from handfast.contracts.events import Event, type_of
from handfast.contracts.exceptions import ContractRefused, InvalidEvent
from handfast.coordinator.roster import Roster
from handfast.core.entries import Fact
from handfast.core.facts import OUT, matching
from handfast.core.run import RunTree
from handfast.core.snapshot import Party
from handfast.registry.conversions import Conversions
from handfast.registry.gate import review
from handfast.registry.gate.findings import Affected, Finding, Report
from handfast.registry.gate.proposal import Proposal
from handfast.registry.reader import Reader
from handfast.registry.store import Registry

logger = logging.getLogger("handfast")

MOST_OPEN_RUNS = 500
RECENT_EVENTS = 100


class LiveGate:
    def __init__(self, bus: Bus, registry: Registry, agents: Sequence[Agent[..., Any]]) -> None:
        self._bus, self._registry, self._agents = bus, registry, agents

    async def check(self, removed: frozenset[str]) -> Report:
        await self._registry.whole()
        return await self._review(removed, starting=False)

    async def admit(self, accepted: Mapping[str, str], *, enforce: bool) -> None:
        """At start-up, on the catalog as it is. What depends on who happens to start first only warns."""
        report = (await self._review(frozenset(), starting=True)).accepting(accepted)
        stopping = Report(findings=[one for one in report.findings if one.blocks and one.stops_a_start])
        if stopping.findings and enforce:
            raise ContractRefused(f"this deploy would break the mesh, so it takes no traffic.\n{stopping}")
        if stopping.findings:
            logger.warning("`handfast serve` would refuse this change:\n%s", stopping)
        for finding in report.findings:
            if not finding.stops_a_start and not finding.accepted:
                logger.warning("%s", finding.message)

    async def _review(self, removed: frozenset[str], *, starting: bool) -> Report:
        contracts = [agent.contract for agent in self._agents]
        base, lingering = self._registry.catalog.snapshot(), await self._registry.running()
        if starting:
            lingering += await self._registry.replaced_yet_running(contracts)
        proposal = Proposal(base, contracts, removed=removed, lingering=lingering, at_once=starting)
        reader = Reader(self._bus.log, self._registry, Conversions(proposal.after))
        findings = []
        for agent in (agent for agent in self._agents if agent.name in proposal.changed):
            old = proposal.old.get(agent.name)
            unchanged = {spec.digest for spec in old.reads} if old else set()
            by_name = {type_of(model).name: model for model in agent.models}
            models = {spec.name: by_name[spec.name] for spec in agent.contract.reads if spec.digest not in unchanged}
            # A flow's open runs keep the version that they began with, but its queue must still be taken.
            if old and models and not (agent.contract.flow and old.input.name == agent.contract.input.name):
                owed = await self._owed(agent, lingering)
                findings += _abandoned(agent, owed)
                findings += await self._unreadable(agent, models, owed, reader, proposal, owed=True)
            for name in models if not starting else ():
                recent = [fact async for fact in self._recent(name, proposal)]
                findings += await self._unreadable(agent, models, recent, reader, proposal, owed=False)
        return review(proposal, findings)

    async def _owed(self, agent: Agent[..., Any], lingering: list[Party]) -> list[Fact]:
        """The events that the agent's open steps will read. Their writers' models are added to `lingering`."""
        log, catalog = self._bus.log, self._registry.catalog
        facts: list[Fact] = []
        seen: set[str] = set()
        since, context = 0, {spec.name for spec in agent.contract.context}
        async with aclosing(Roster(self._bus, catalog).runs_with_open_steps(catalog.agents[agent.name])) as runs:
            async for run in runs:
                if len(seen) == MOST_OPEN_RUNS:  # The rest may come from whoever has written since these began.
                    lingering += [
                        party for spec in agent.contract.reads for party in catalog.writers_since(spec.name, since or 1)
                    ]
                    break
                if run not in seen:
                    seen.add(run)
                    tree = RunTree((await log.read(matching(run))).facts, catalog)
                    since = min(since or tree.facts[0].seq, tree.facts[0].seq) if tree.facts else since
                    for step in tree.all_steps:
                        if step.agent == agent.name and step.is_open() and not step.outcome:
                            facts += [step.cause, *(tree.scope(step)[0] if tree.join_of(step) else ())]
                            facts += [event for event in tree.events.values() if event.address.label in context]
        wanted = {spec.name for spec in agent.contract.reads}
        writers = {
            (one.name, one.spec.digest): one
            for fact in facts
            if fact.event_type in wanted and (one := catalog.writer_of(fact))
        }
        lingering += writers.values()
        return facts

    async def _recent(self, event_type: str, proposal: Proposal) -> AsyncGenerator[Fact]:
        """The newest events, less those of models that nobody writes any more."""
        current = {party.spec.digest for party in proposal.after[event_type].current if party.role == "writes"}
        count = 0
        async with aclosing(self._bus.log.walk_back(matching(kind=OUT, label=event_type))) as newest:
            async for fact in newest:
                if (writer := self._registry.catalog.writer_of(fact)) is None or writer.spec.digest in current:
                    yield fact
                if (count := count + 1) == RECENT_EVENTS:
                    return

    async def _unreadable(
        self,
        agent: Agent[..., Any],
        models: Mapping[str, type[Event]],
        facts: list[Fact],
        reader: Reader,
        proposal: Proposal,
        *,
        owed: bool,
    ) -> list[Finding]:
        """Read events through the new models' own validators."""
        refused: dict[str, list[tuple[Fact, AgentError]]] = {}
        for fact in (fact for fact in facts if fact.event_type in models and not fact.defect):
            try:
                await reader.event(fact, models[fact.event_type])
            except AgentError as error:
                if await self._was_readable(agent, fact, proposal):
                    refused.setdefault(fact.event_type, []).append((fact, error))
        return [
            Finding(
                id=f"{'owed' if owed else 'stored'}:{name}:{agent.name}",
                verdict="breaking",
                agent=agent.name,
                message=(
                    f"{agent.name} could not read {len(failures)} of the {'owed' if owed else 'latest'} {name} events. "
                    f"In run {await self._bus.log.run_id(failures[0][0])!r:.80}, {failures[0][1]}"
                ),
                fix="go on accepting such events, or convert them"
                + (", or let them be handled first." if owed else "."),
                affects=[Affected.of(agent.contract)],
                event=name,
            )
            for name, failures in refused.items()
        ]

    async def _was_readable(self, agent: Agent[..., Any], fact: Fact, proposal: Proposal) -> bool:
        """An event that the deployed contract cannot read either is no reason to refuse the next one."""
        old = proposal.old.get(agent.name)
        spec = next((spec for spec in old.reads if spec.name == fact.event_type), None) if old else None
        try:
            data = await self._bus.log.data(fact)
            return spec is None or not Conversions(proposal.before).problems(data, fact.event_version, spec)
        except InvalidEvent:
            return False


def _abandoned(agent: Agent[..., Any], owed: list[Fact]) -> list[Finding]:
    """Open steps for a type that the agent would no longer take."""
    return [
        Finding(
            id=f"owed:{name}:{agent.name}",
            verdict="breaking",
            agent=agent.name,
            message=f"{agent.name} still owes steps for {name}, which it would no longer take.",
            fix=f"let them be handled first, or give them up with `handfast retire {agent.name} --abandon`.",
            affects=[Affected.of(agent.contract)],
            event=name,
        )
        for name in {fact.event_type for fact in owed[:1]} - {agent.contract.input.name}
    ]
