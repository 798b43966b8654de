"""The agent that the report flow calls. Try it with `handfast dev agents.py flow.yaml`.

TICKETS_URL and TICKETS_TOKEN are the ticket system's, and REPORT_URL is where the report is sent.
"""

from collections import Counter

from pydantic import BaseModel

from handfast import Event, agent


class Ticket(BaseModel):
    topic: str


class Pages(Event, name="tickets.fetched"):
    pages: list[list[Ticket]]


class Summary(Event, name="tickets.summarised"):
    text: str


@agent(owner="support", subscribe=False)
def summarise_tickets(fetched: Pages) -> Summary:
    topics = Counter(ticket.topic for page in fetched.pages for ticket in page)
    return Summary(text=", ".join(f"{topic}: {count}" for topic, count in topics.most_common()))
