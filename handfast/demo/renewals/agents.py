from datetime import timedelta

from handfast import Event, join


class Proposal(Event, name="proposal.generated", version=1):
    customer: str
    amount: int


class Discount(Event, name="discount.approved", version=1):
    percent: int


class LegalReview(Event, name="legal.reviewed", version=1):
    risk: str
    concerns: list[str]


class TalkingPoints(Event, name="support.briefed", version=1):
    points: list[str]


class RenewalPackage(Event, name="renewal.packaged", version=1):
    customer: str
    list_price: int
    discount_percent: int
    price: int
    risk: str
    legal_concerns: list[str]
    talking_points: list[str]


@join(owner="renewals", deadline=timedelta(hours=8), expose=True)
def renewal(
    proposal: Proposal, discount: Discount, review: LegalReview, points: TalkingPoints | None
) -> RenewalPackage:
    """Puts together what the account manager takes to the customer."""
    return RenewalPackage(
        customer=proposal.customer,
        list_price=proposal.amount,
        discount_percent=discount.percent,
        price=proposal.amount * (100 - discount.percent) // 100,
        risk=review.risk,
        legal_concerns=review.concerns,
        talking_points=points.points if points else [],
    )
