from typing import Literal

from handfast import Event, agent
from handfast.demo.legal.clauses import concerns


class Proposal(Event, name="proposal.generated", version=1):
    clauses: list[str]


class LegalReview(Event, name="legal.reviewed", version=1):
    risk: Literal["low", "high"]
    concerns: list[str]


@agent(owner="legal")
async def legal(proposal: Proposal) -> LegalReview:
    """Checks each requested clause against the playbook."""
    found = [concern for clause in proposal.clauses for concern in concerns(clause)]
    return LegalReview(risk="high" if found else "low", concerns=found)
