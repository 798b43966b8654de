from datetime import timedelta

from handfast import AgentError, Escalate, Event, agent

# The least contract value for each tier, and its discount in percent.
TIERS = {"platinum": (250_000, 15), "gold": (100_000, 10), "silver": (25_000, 5), "standard": (0, 0)}
PERCENT_PER_EXTRA_YEAR = 2
LARGEST_PERCENT_WITHOUT_APPROVAL = 10


class Proposal(Event, name="proposal.generated", version=1):
    amount: int
    term_years: int


class Discount(Event, name="discount.approved", version=1):
    tier: str
    percent: int


class NeedsApproval(AgentError, code="NEEDS_APPROVAL"):
    """This discount is above what may be granted automatically."""

    tier: str
    percent: int


@agent(owner="finance", errors={NeedsApproval: Escalate(to="finance", within=timedelta(hours=4))})
def finance(proposal: Proposal) -> Discount:
    """Grants a discount by contract value and length."""
    tier = next((name for name, (least, _) in TIERS.items() if proposal.amount >= least), "standard")
    percent = TIERS[tier][1] + PERCENT_PER_EXTRA_YEAR * (proposal.term_years - 1)
    if percent > LARGEST_PERCENT_WITHOUT_APPROVAL:
        raise NeedsApproval(tier=tier, percent=percent)
    return Discount(tier=tier, percent=percent)
