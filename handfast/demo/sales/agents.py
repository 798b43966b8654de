import time
from typing import Literal

from pydantic import Field

from handfast import AgentError, Context, Event, agent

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


class PriceListDown(AgentError, code="PRICE_LIST_DOWN"):
    """The price list did not answer."""


@agent(owner="sales", errors=[PriceListDown], expose=True)
async def sales(request: RenewalRequested, ctx: Context) -> ProposalGenerated:
    """Prices a renewal at list price."""
    if ctx.metadata.get("price_list_down_until", 0) > time.time():
        raise PriceListDown
    return ProposalGenerated(
        customer=request.customer,
        amount=YEARLY_PRICE_PER_SEAT[request.plan] * request.seats * request.term_years,
        term_years=request.term_years,
        clauses=request.clauses,
    )
