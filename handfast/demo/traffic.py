"""Made-up customers, for a demo that stays open."""

import itertools
import random
import time
import uuid
from collections.abc import Iterator
from typing import Any

CUSTOMERS = ("Acme", "Globex", "Initech", "Hooli", "Vandelay", "Wonka")
CLAUSES = (
    "Payment is due within 30 days of the invoice.",
    "Payment is due within 90 days of the invoice.",
    "The supplier accepts unlimited liability.",
)


def opportunity() -> str:
    return f"opp-{uuid.uuid4().hex[:8]}"


def requests() -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
    """Each with the outages to stage. Some need an approval, some a fallback, and some fail until they are redriven."""
    for number in itertools.count():
        request = {
            "opportunity": opportunity(),
            "customer": random.choice(CUSTOMERS),
            "plan": random.choice(("team", "business", "enterprise")),
            "seats": random.randint(500, 900) if number % 4 == 1 else random.randint(5, 60),
            "term_years": 2,
            "clauses": random.sample(CLAUSES, random.randint(0, 2)),
        }
        outages: dict[int, dict[str, Any]] = {
            2: {"outage": "clause store"},
            3: {"price_list_down_until": time.time() + 3},
        }
        yield request, outages.get(number % 12, {})


def needs_a_person(request: dict[str, Any]) -> bool:
    return bool(request["seats"] >= 500)
