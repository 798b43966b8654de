from typing import NamedTuple

from handfast import Event, agent


class Ticket(NamedTuple):
    customer: str
    topic: str
    days_open: int


TICKETS = [
    Ticket("Acme", "single sign-on drops sessions", 21),
    Ticket("Acme", "export to CSV is slow", 3),
    Ticket("Globex", "invoices show the wrong currency", 40),
]
OVERDUE_DAYS = 14


class Proposal(Event, name="proposal.generated", version=1):
    customer: str


class TalkingPoints(Event, name="support.briefed", version=1):
    points: list[str]


@agent(owner="support")
async def support(proposal: Proposal) -> TalkingPoints | None:
    """Lists the customer's open tickets, if there are any."""
    points = [
        f"{'Apologise for' if ticket.days_open > OVERDUE_DAYS else 'Mention'}: {ticket.topic}"
        for ticket in TICKETS
        if ticket.customer == proposal.customer
    ]
    return TalkingPoints(points=points) if points else None
