from datetime import timedelta
from typing import Literal

from handfast import AgentError, Breaker, Context, Escalate, Event, Fallback, Retry, agent
from handfast.demo.legal.clauses import payment_terms, red_flags


class Proposal(Event, name="proposal.generated", version=1):
    clauses: list[str]


class LegalReview(Event, name="legal.reviewed", version=1):
    risk: Literal["low", "high"]
    concerns: list[str]


class ClauseStoreDown(AgentError, code="CLAUSE_STORE_DOWN"):
    """The clause store did not answer."""


@agent(
    owner="legal",
    breaker=Breaker(failures=5, reset=timedelta(minutes=10)),
    errors={
        ClauseStoreDown: [
            Retry(attempts=2, delay=0.3),
            Fallback("legal_basic", within=timedelta(minutes=1)),
            Escalate(to="legal", within=timedelta(hours=4)),
        ]
    },
)
async def legal(proposal: Proposal, ctx: Context) -> LegalReview:
    """Checks each requested clause against the playbook and the payment terms."""
    if ctx.metadata.get("outage") == "clause store":
        raise ClauseStoreDown
    return _review([found for clause in proposal.clauses for found in payment_terms(clause) + red_flags(clause)])


@agent(owner="legal", subscribe=False)
async def legal_basic(proposal: Proposal) -> LegalReview:
    """Looks for red flags only, and needs no clause store."""
    return _review([found for clause in proposal.clauses for found in red_flags(clause)])


def _review(concerns: list[str]) -> LegalReview:
    return LegalReview(risk="high" if concerns else "low", concerns=concerns)
