"""This module finds the stored events that a changed agent would read, and tries them on its new models."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from typing import Any

from handfast.agents.agent import Agent
from handfast.bus.client import Bus
from handfast.contracts.contract import Contract, EventSpec
from handfast.contracts.errors import AgentError
from handfast.contracts.events import Event, type_of
from handfast.contracts.exceptions import InvalidEvent
from handfast.coordinator.roster import Roster
from handfast.core.catalog import NEXT
from handfast.core.entries import Fact, Request
from handfast.core.facts import OUT, matching
from handfast.core.run import RunTree
from handfast.core.snapshot import Party
from handfast.core.step import Step
from handfast.registry.conversions import Conversions
from handfast.registry.gate.advice import QUEUED
from handfast.registry.gate.findings import Affected, Finding
from handfast.registry.gate.proposal import Proposal
from handfast.registry.reader import Reader
from handfast.registry.store import Registry

MOST_OPEN_RUNS = 500
RECENT_EVENTS = 100


class StoredEvents:
    def __init__(self, bus: Bus, registry: Registry, proposal: Proposal) -> None:
        self._bus, self._registry, self._catalog, self._proposal = bus, registry, registry.catalog, proposal
        self._reader = Reader(bus.log, registry, Conversions(proposal.after))
        self.writers: list[Party] = []
        """These have written the events for which the agents that were looked at still owe steps."""

    async def read_by(self, agent: Agent[..., Any]) -> list[Finding]:
        old, findings = self._proposal.old.get(agent.name), []
        unchanged = {spec.digest for spec in old.reads} if old else set()
        by_name = {type_of(model).name: model for model in agent.models}
        models = {spec.name: by_name[spec.name] for spec in agent.contract.reads if spec.digest not in unchanged}
        if old and models:
            owed = await self._owed(agent.contract, old)
            findings += _abandoned(agent, owed)
            findings += await self._unreadable(agent, models, owed, owed=True)
        for name in models:
            findings += await self._unreadable(agent, models, [fact async for fact in self._recent(name)], owed=False)
        return findings

    async def sent_as_json(self) -> list[Party]:
        """JSON from outside may have been published in a version that only a reader has declared the changes of."""
        parties = []
        for name in sorted(
            {spec.name for contract in self._proposal.contracts for spec in contract.reads + contract.writes}
        ):
            before, after = self._proposal.before[name], self._proposal.after[name].hops()
            if all(after[version] == changes for version, changes in before.hops().items()):
                continue
            versions = [fact.event_version async for fact in self._recent(name) if not self._catalog.writer_of(fact)]
            if changes := before.hops_up_to(version := max(versions, default=0)):
                spec = EventSpec(name=name, version=version, accepts={}, emits={}, changes=changes)
                parties.append(
                    Party(name="a publisher of JSON", owner=None, spec=spec, role="reads", is_a_request=True)
                )
        return parties

    async def _owed(self, new: Contract, old: Contract) -> list[Fact]:
        """Return the events that an agent's open steps will read, and add their writers to `writers`."""
        catalog, agent = self._catalog, self._catalog.agents[self._catalog.log_name_for(new)]
        facts, seen, since = list[Fact](), set[str](), NEXT
        async with aclosing(Roster(self._bus, catalog).runs_with_open_steps(agent)) as runs:
            async for run in runs:
                if len(seen) == MOST_OPEN_RUNS:  # The rest may come from whoever has written since these began.
                    since = since if seen else 1
                    self.writers += [one for spec in new.reads for one in catalog.writers_since(spec.name, since)]
                    break
                if run not in seen:
                    seen.add(run)
                    tree = await self._bus.log.tree(run, catalog)
                    since = min(since, tree.facts[0].seq) if tree.facts else since
                    for step in (step for step in tree.all_steps if step.agent == agent.log_name):
                        facts += _read_by(step, tree, new, old)
        wanted = {spec.name for spec in new.reads}
        writers = (self._writer_of(fact, old) for fact in facts if fact.event_type in wanted)
        self.writers += {(one.name, one.spec.digest): one for one in writers if one}.values()
        return facts

    def _writer_of(self, fact: Fact, old: Contract) -> Party | None:
        """A call's input and JSON from outside name no model, and were written for the agent's deployed one."""
        if (writer := self._catalog.writer_of(fact)) and not isinstance(fact.entry, Request):
            return writer
        if (fact.event_type, fact.event_version) != old.input.type:
            return None
        return Party(name=QUEUED, owner=None, spec=old.input.as_writer())

    async def _recent(self, event_type: str) -> AsyncGenerator[Fact]:
        """The newest events, less those of models that nobody writes any more."""
        current = {party.spec.digest for party in self._proposal.after[event_type].current if party.role == "writes"}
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
        *,
        owed: bool,
    ) -> list[Finding]:
        """Read events through the new models' own validators."""
        refused: dict[str, list[tuple[Fact, AgentError]]] = {}
        for fact in (fact for fact in facts if fact.event_type in models and not fact.defect):
            try:
                await self._reader.event(fact, models[fact.event_type])
            except AgentError as error:
                if await self._was_readable(agent, fact):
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

    async def _was_readable(self, agent: Agent[..., Any], fact: Fact) -> bool:
        """An event that the deployed contract cannot read either is no reason to refuse the next one."""
        old = self._proposal.old.get(agent.name)
        spec = next((spec for spec in old.reads if spec.name == fact.event_type), None) if old else None
        try:
            data = await self._bus.log.data(fact)
            return spec is None or not Conversions(self._proposal.before).problems(data, fact.event_version, spec)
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


def _read_by(step: Step, tree: RunTree, new: Contract, old: Contract) -> list[Fact]:
    """Return what a step would read under a new contract. A flow's run keeps the version that it began with."""
    has_begun = step.has_begun or (step.call and step.call.flow)
    if step.outcome or not step.is_open() or (new.flow and has_begun and old.input.name == new.input.name):
        return []
    context = {spec.name for spec in new.context}
    gathered = tree.scope(step)[0] if tree.join_of(step) else []
    return [step.cause, *gathered, *(event for event in tree.events.values() if event.address.label in context)]
