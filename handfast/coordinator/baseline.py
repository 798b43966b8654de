"""This module completes the registry's snapshot with the flow versions that still have runs.

Only the log knows which those are, and reading it takes time. So the gate asks only where the answer would matter.
"""

from __future__ import annotations

import contextlib
import logging
from collections.abc import AsyncGenerator, Callable, Collection, Mapping, Sequence

from handfast.bus.client import Bus
from handfast.contracts.contract import Contract
from handfast.contracts.errors import AgentError
from handfast.contracts.exceptions import ContractRefused
from handfast.coordinator.roster import Roster
from handfast.core.catalog import Registered
from handfast.core.snapshot import Snapshot, callers_in, party_of
from handfast.core.step import Step
from handfast.core.uses import Use
from handfast.registry.gate import review
from handfast.registry.gate.findings import Finding, Report
from handfast.registry.gate.proposal import Proposal
from handfast.registry.store import Registry
from handfast.settings import UNNAMED

logger = logging.getLogger("handfast")


class Baseline:
    def __init__(self, bus: Bus, registry: Registry) -> None:
        self._bus, self._registry, self._catalog = bus, registry, registry.catalog

    async def whole(self) -> Snapshot:
        """Return all that the gate knows of the mesh, for `export`."""
        await self._registry.whole()
        return (await self._registry.snapshot()).but(flows_with_runs=await self._with_runs(self._earlier_versions()))

    async def reviewed(
        self, base: Snapshot, review_of: Callable[[Snapshot], Report], replaced: Collection[str]
    ) -> Report:
        """Review a change against `base` and the flow versions that have runs. `replaced` has log names."""
        report = review_of(base)
        if not (earlier := self._earlier_versions(replaced)):
            return report
        known = {(one.id, one.verdict) for one in report.findings}
        at_worst = review_of(base.but(flows_with_runs=tuple(_named(*one) for one in earlier)))
        further = [one for one in at_worst.findings if (one.id, one.verdict) not in known]
        with_runs = await self._with_runs([one for one in earlier if any(_concerns(found, *one) for found in further)])
        return review_of(base.but(flows_with_runs=with_runs)) if with_runs else report

    async def admit_publisher(self, accepted: Mapping[str, str], use: Use) -> None:
        """A publisher has no check of its own in which to accept a finding, so only a proven one refuses it."""
        assert use.sends
        party = party_of(use, use.sends, "writes", None)
        party = party if use.user == UNNAMED else party.model_copy(update={"use": "", "program": ""})
        running = await self._registry.running()

        def review_of(base: Snapshot) -> Report:
            return review(Proposal(base, publishers=[party], running=running, at_once=True))

        report = await self.reviewed(await self._registry.snapshot(), review_of, ())
        findings = [finding for finding in report.accepting(accepted).findings if finding.blocks]
        if proven := [finding for finding in findings if finding.verdict != "unproven"]:
            raise ContractRefused(f"publishing this {use.sends.type} would break the mesh.\n{Report(findings=proven)}")
        for finding in findings:
            logger.warning("%s", finding.message)

    def _earlier_versions(self, replaced: Collection[str] = ()) -> list[tuple[Registered, Contract]]:
        return [
            (agent, version)
            for agent in self._catalog.agents.values()
            for version in agent.history.values()
            if version.flow
            and not agent.is_released
            and (version.digest != agent.contract.digest or agent.retired or agent.log_name in replaced)
        ]

    async def _with_runs(self, versions: Sequence[tuple[Registered, Contract]]) -> tuple[Contract, ...]:
        found, roster = set[str](), Roster(self._bus, self._catalog)
        for flow in {agent.log_name: agent for agent, _ in versions}.values():
            own = [version for agent, version in versions if agent is flow]
            found |= await self._versions_of(roster.unfinished_steps(flow), {version.digest for version in own})
            if with_undos := {version.digest for version in own if version.has_undo} - found:
                found |= await self._versions_of(roster.steps_that_may_be_undone(flow), with_undos)
        return tuple(_named(agent, version) for agent, version in versions if version.digest in found)

    async def _versions_of(self, steps: AsyncGenerator[Step], wanted: set[str]) -> set[str]:
        """Return those of the wanted flow versions that one of these steps has begun with."""
        # Most programs never meet a flow, and start sooner without this import.
        from handfast.flows.path import version_run_by

        missing = set(wanted)
        async with contextlib.aclosing(steps):
            async for step in steps:
                with contextlib.suppress(AgentError):  # A run whose record is damaged cannot go on.
                    if not (step.call and step.call.flow):
                        missing -= {await version_run_by(self._bus.log, step)}
                if not missing:
                    break
        return wanted - missing


def _named(agent: Registered, version: Contract) -> Contract:
    return version if version.name == agent.contract.name else version.but(name=agent.contract.name)


def _concerns(finding: Finding, agent: Registered, version: Contract) -> bool:
    specs = (*version.writes, *version.context, *(party.spec for party in callers_in(version)))
    is_named = any(one.agent == agent.contract.name for one in finding.affects)
    return is_named or finding.event is None or any(spec.name == finding.event for spec in specs)
