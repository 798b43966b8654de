"""The gate against what is really there: the registry, older replicas, owed events, and a sample of stored ones."""

from __future__ import annotations

import logging
from collections.abc import Collection, Mapping, Sequence
from contextlib import aclosing
from typing import Any

from handfast.agents.agent import Agent
from handfast.bus.client import Bus
from handfast.contracts.contract import Contract
from handfast.coordinator.baseline import Baseline
from handfast.coordinator.progress import reporting
from handfast.coordinator.roster import Roster
from handfast.coordinator.stored_events import StoredEvents
from handfast.core.catalog import Registered
from handfast.core.facts import OUT, matching
from handfast.core.snapshot import Snapshot
from handfast.registry.gate import Progress, review
from handfast.registry.gate.duties import removal
from handfast.registry.gate.findings import Finding, Report, refusal
from handfast.registry.gate.names import does_the_job_of, replacement
from handfast.registry.gate.proposal import as_loaded
from handfast.registry.store import Registry

logger = logging.getLogger("handfast")


class LiveGate:
    """`check --against live` and `serve` both go by the one report that this gives, so they cannot disagree."""

    def __init__(
        self, bus: Bus, registry: Registry, agents: Sequence[Agent[..., Any]], *, backfill: bool = False
    ) -> None:
        self._bus, self._registry, self._catalog = bus, registry, registry.catalog
        self._agents, self._backfill = agents, backfill

    async def check(self, removed: Collection[str] = (), progress: Progress = str) -> Report:
        """`removed` names the agents that are gone from the code. They stay registered, so that is only a warning."""
        await self._registry.whole()
        report = await self._review(progress)
        gone = [removal(contract, []) for name in sorted(removed) if (contract := self._catalog.contract(name))]
        return report.model_copy(update={"findings": report.findings + gone})

    async def admit(self, accepted: Mapping[str, str], *, enforce: bool) -> None:
        """Raise ContractRefused if the agents may not start. This takes the catalog as it is."""
        with reporting(logger.info) as progress:
            report = (await self._review(progress)).accepting(accepted)
        if not report.ok and enforce:
            raise refusal(report)
        if not report.ok:
            logger.warning("`handfast serve` would refuse this change:\n%s", report)
        for finding in report.findings:
            if finding.verdict == "warning" and finding.stops != "any start" and not finding.accepted:
                logger.warning("%s", finding.message)

    async def _review(self, progress: Progress) -> Report:
        registry, contracts = self._registry, [agent.contract for agent in self._agents]
        base, running = await self._baseline(), await registry.running(replaced_by=contracts)
        proposal = registry.proposal(contracts, base)
        events = StoredEvents(self._bus, registry, proposal)
        findings, elsewhere = [], frozenset(name for agent in self._agents for name in agent.siblings)
        for agent in (agent for agent in self._agents if agent.name in proposal.changed):
            findings += await events.read_by(agent)
            findings += await self._of_retired_agents(agent.contract)
            findings += await self._of_another_kind(agent.contract, running)
        stored = [*events.writers, *await events.sent_as_json()]

        def review_of(snapshot: Snapshot) -> Report:
            whole = registry.proposal(contracts, snapshot, running=running, stored=stored, elsewhere=elsewhere)
            return review(whole, findings, progress)

        replaced = [self._catalog.log_name_for(one) for one in contracts if one.name in proposal.changed]
        report = await Baseline(self._bus, registry).reviewed(base, review_of, replaced)
        changing = (proposal.changed & proposal.old.keys()) - proposal.returning
        for finding in report.findings:
            is_stopped = finding.stops == "any start" or (finding.stops == "a change" and finding.agent in changing)
            if not (is_stopped and proposal.changed):
                finding.verdict = "warning"
        return report

    async def _baseline(self) -> Snapshot:
        """A use of one of these agents still counts if a replica makes it now, or if the new code has its models."""
        uses, own = self._registry.uses, {self._catalog.log_name_for(agent.contract) for agent in self._agents}
        sightings = await uses.counting()
        loaded = {use.id for use in as_loaded([one.use for one in sightings], own)}
        kept = [one.use for one in sightings if one.use.id in loaded or await uses.is_at_work(one)]
        return self._catalog.snapshot().but(uses=tuple(kept))

    async def _of_retired_agents(self, contract: Contract) -> list[Finding]:
        """A new agent that does a retired one's job would miss the events since then, or do its work again."""
        catalog, event_type, own = self._catalog, contract.input.name, self._catalog.continued_by(contract)
        if own and not own.retired:
            return []
        alike = [
            one
            for one in catalog.agents.values()
            if does_the_job_of(contract, one.contract) and one.contract.subscribes
        ]
        if (
            not alike
            or not all(one.retired for one in alike)
            or (last := max(alike, key=lambda one: one.retired_in)) is own
        ):
            return []
        name, until = last.contract.name, last.subscriptions_to(last.contract.input.name)[-1].until or 0
        if self._backfill or (own and own.resumes_from(contract)):
            harm = f"it would be given each {event_type} that {name} has handled"
        elif await self._bus.log.next(matching(kind=OUT, label=event_type), until):
            harm = f"nothing would handle the {event_type} events that came after {name} was retired"
        else:
            return []
        return [replacement(contract, [last.contract], harm, [])]

    async def _of_another_kind(self, contract: Contract, running: Sequence[Contract]) -> list[Finding]:
        """A flow and a handler keep their progress in different ways, so neither can go on from the other's."""
        agent = self._catalog.continued_by(contract)
        if agent is None or all(bool(one.flow) == bool(contract.flow) for one in agent.history.values()):
            return []
        was, name = "handler" if contract.flow else "flow", agent.contract.name
        if any(one.name == name and bool(one.flow) != bool(contract.flow) for one in running):
            cause, fix = (
                f"a replica of the {was} is running",
                "stop its replicas first. Events wait in its queue meanwhile.",
            )
        elif bool(agent.contract.flow) != bool(contract.flow) and (run := await self._begun_run(agent)):
            cause, fix = f"the {was} has begun its work in run {run!r:.80}", "let such runs complete, or cancel them."
        else:
            return []
        message = f"{contract.name} would go from a {was} to a {'flow' if contract.flow else 'handler'}, and {cause}."
        return [Finding(id=f"kind:{contract.name}", verdict="breaking", agent=contract.name, message=message, fix=fix)]

    async def _begun_run(self, agent: Registered) -> str | None:
        async with aclosing(Roster(self._bus, self._catalog).unfinished_steps(agent)) as steps:
            async for step in steps:
                if step.has_begun:
                    return await self._bus.log.run_id(step.cause)
        return None
