from typing import Literal

from pydantic import Field

from handfast import Event, agent

YEARLY_PRICE_PER_SEAT = {"team": 180, "business": 360, "enterprise": 600}


class RenewalRequested(Event, name="renewal.requested", version=1):
    customer: str
    plan: Literal["team", "business", "enterprise"]
    seats: int = Field(gt=0)
    term_years: int = Field(default=1, ge=1, le=5)
    clauses: list[str] = []


class ProposalGenerated(Event, name="proposal.generated", version=1):
    customer: str
    amount: int
    term_years: int
    clauses: list[str]


@agent(owner="sales")
async def sales(request: RenewalRequested) -> ProposalGenerated:
    """Prices a renewal at list price."""
    return ProposalGenerated(
        customer=request.customer,
        amount=YEARLY_PRICE_PER_SEAT[request.plan] * request.seats * request.term_years,
        term_years=request.term_years,
        clauses=request.clauses,
    )
