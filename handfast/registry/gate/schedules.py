"""The gate's check of schedules: nobody may subscribe to the ticks of every team."""

from __future__ import annotations

from collections.abc import Iterator

from handfast.contracts.schedule import TICK
from handfast.registry.gate.findings import Finding
from handfast.registry.gate.proposal import Proposal


def schedule_findings(proposal: Proposal) -> Iterator[Finding]:
    """The decorators refuse this too. A flow, or an agent in another language, is not declared through them."""
    for contract in (one for one in proposal.contracts if one.subscribes and one.input.name == TICK):
        yield Finding(
            id=f"ticks:{contract.name}",
            verdict="breaking",
            agent=contract.name,
            message=f"{contract.name} subscribes to {TICK}, so it would run at each tick of every team's schedules.",
            fix=f"give it a schedule and an input type of its own, such as {contract.name}.due.",
            can_be_accepted=False,
        )
