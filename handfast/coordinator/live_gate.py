"""The gate against what is really there: the registry, older replicas, owed events, and a sample of stored ones."""

from __future__ import annotations

import logging
from collections.abc import AsyncGenerator, Collection, Mapping, Sequence
from contextlib import aclosing
from typing import Any

from handfast.agents.agent import Agent
from handfast.bus.client import Bus
from handfast.contracts.contract import Contract, EventSpec
from handfast.contracts.errors import AgentError
from handfast.contracts.events import Event, type_of
from handfast.contracts.exceptions import InvalidEvent
from handfast.coordinator.baseline import Baseline
from handfast.coordinator.progress import reporting
from handfast.coordinator.roster import Roster
from handfast.core.entries import Fact, Request
from handfast.core.facts import OUT, matching
from handfast.core.run import RunTree
from handfast.core.snapshot import Party, Snapshot
from handfast.registry.conversions import Conversions
from handfast.registry.gate import Progress, review
from handfast.registry.gate.advice import QUEUED
from handfast.registry.gate.duties import removal
from handfast.registry.gate.findings import Affected, Finding, Report, refusal
from handfast.registry.gate.names import does_the_job_of, replacement
from handfast.registry.gate.proposal import Proposal, as_loaded
from handfast.registry.reader import Reader
from handfast.registry.store import Registry

logger = logging.getLogger("handfast")

MOST_OPEN_RUNS = 500
RECENT_EVENTS = 100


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
        proposal, stored = registry.proposal(contracts, base), list[Party]()
        reader = Reader(self._bus.log, registry, Conversions(proposal.after))
        findings, elsewhere = [], frozenset(name for agent in self._agents for name in agent.siblings)
        for agent in (agent for agent in self._agents if agent.name in proposal.changed):
            findings += await self._of_stored_events(agent, proposal, reader, stored)
            findings += await self._of_retired_agents(agent.contract)
        stored += await self._sent_as_json(proposal)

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
        loaded = {use.id for use in as_loaded((one.use for one in sightings), own)}
        kept = [one.use for one in sightings if one.use.id in loaded or await uses.is_at_work(one)]
        return self._catalog.snapshot().but(uses=tuple(kept))

    async def _of_stored_events(
        self, agent: Agent[..., Any], proposal: Proposal, reader: Reader, stored: list[Party]
    ) -> list[Finding]:
        old, findings = proposal.old.get(agent.name), []
        unchanged = {spec.digest for spec in old.reads} if old else set()
        by_name = {type_of(model).name: model for model in agent.models}
        models = {spec.name: by_name[spec.name] for spec in agent.contract.reads if spec.digest not in unchanged}
        if old and models:
            owed = await self._owed(agent, old, stored)
            findings += _abandoned(agent, owed)
            findings += await self._unreadable(agent, models, owed, reader, proposal, owed=True)
        for name in models:
            recent = [fact async for fact in self._recent(name, proposal)]
            findings += await self._unreadable(agent, models, recent, reader, proposal, owed=False)
        return findings

    async def _sent_as_json(self, proposal: Proposal) -> list[Party]:
        """JSON from outside may have been published in a version that only a reader has declared the changes of."""
        parties = []
        for name in sorted({spec.name for contract in proposal.contracts for spec in contract.reads + contract.writes}):
            before, after = proposal.before[name], proposal.after[name].hops()
            if all(after[version] == changes for version, changes in before.hops().items()):
                continue
            versions = [
                fact.event_version async for fact in self._recent(name, proposal) if not self._catalog.writer_of(fact)
            ]
            if changes := before.hops_up_to(version := max(versions, default=0)):
                spec = EventSpec(name=name, version=version, accepts={}, emits={}, changes=changes)
                parties.append(
                    Party(name="a publisher of JSON", owner=None, spec=spec, role="reads", is_a_request=True)
                )
        return parties

    async def _of_retired_agents(self, contract: Contract) -> list[Finding]:
        """A new agent that does a retired one's job would miss the events since then, or backfill its work."""
        findings = []
        for agent in self._catalog.agents.values() if self._catalog.continued_by(contract) is None else ():
            old, event_type = agent.contract, contract.input.name
            if not (agent.retired and old.subscribes and does_the_job_of(contract, old)):
                continue
            until = agent.subscriptions_to(event_type)[-1].until or 0
            others = (self._catalog.agents[name].contract for name in self._catalog.subscribed(event_type))
            if self._backfill:
                harm = f"a backfill would give it each {event_type} that {old.name} has handled"
            elif await self._bus.log.next(matching(kind=OUT, label=event_type), until) and not any(
                does_the_job_of(one, old) for one in others
            ):
                harm = f"nothing would handle the {event_type} events that came after {old.name} was retired"
            else:
                continue
            findings.append(replacement(contract, old, f"{contract.name} seems to replace {old.name}, and {harm}.", []))
        return findings

    async def _owed(self, agent: Agent[..., Any], old: Contract, stored: list[Party]) -> list[Fact]:
        """The events that the agent's open steps will read. Their writers' models are added to `stored`."""
        log, catalog, known = self._bus.log, self._catalog, self._catalog.continued_by(agent.contract)
        assert known
        facts: list[Fact] = []
        seen: set[str] = set()
        since, context = 0, {spec.name for spec in agent.contract.context}
        # A flow's runs keep the version that they began with, so the new one reads only what is still in its queue.
        only_queued = agent.contract.flow and old.input.name == agent.contract.input.name
        async with aclosing(Roster(self._bus, catalog).runs_with_open_steps(known)) as runs:
            async for run in runs:
                if len(seen) == MOST_OPEN_RUNS:  # The rest may come from whoever has written since these began.
                    if not only_queued or facts:
                        stored += [
                            one for spec in agent.contract.reads for one in catalog.writers_since(spec.name, since or 1)
                        ]
                    break
                if run not in seen:
                    seen.add(run)
                    tree = RunTree((await log.read(matching(run))).facts, catalog)
                    since = min(since or tree.facts[0].seq, tree.facts[0].seq) if tree.facts else since
                    for step in tree.all_steps:
                        has_begun = step.journal[step.call_fact in step.journal :] or (step.call and step.call.flow)
                        if (
                            step.agent == known.log_name
                            and step.is_open()
                            and not (step.outcome or (only_queued and has_begun))
                        ):
                            facts += [step.cause, *(tree.scope(step)[0] if tree.join_of(step) else ())]
                            facts += [event for event in tree.events.values() if event.address.label in context]
        wanted = {spec.name for spec in agent.contract.reads}
        writers = (self._writer_of(fact, old) for fact in facts if fact.event_type in wanted)
        stored += {(one.name, one.spec.digest): one for one in writers if one}.values()
        return facts

    def _writer_of(self, fact: Fact, old: Contract) -> Party | None:
        """A call's input and JSON from outside name no model, and were written for the agent's deployed one."""
        if (writer := self._catalog.writer_of(fact)) and not isinstance(fact.entry, Request):
            return writer
        if (fact.event_type, fact.event_version) != old.input.type:
            return None
        return Party(name=QUEUED, owner=None, spec=old.input.as_writer())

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
                stops="any start" if owed else "a change",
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
