"""The checks that legal applies to a clause."""

import re

LONGEST_PAYMENT_DAYS = 45
CONCERNS = {
    r"unlimited liability": "liability must be capped",
    r"terminat\w+ for convenience": "early termination puts the committed term at risk",
    r"most.favou?red": "price matching binds other contracts",
}


def red_flags(clause: str) -> list[str]:
    return [concern for pattern, concern in CONCERNS.items() if re.search(pattern, clause, re.IGNORECASE)]


def payment_terms(clause: str) -> list[str]:
    days = re.search(r"payment\D{0,80}(\d{1,4}) days", clause, re.IGNORECASE)
    too_long = days and int(days[1]) > LONGEST_PAYMENT_DAYS
    return [f"payment in {days[1]} days is beyond our {LONGEST_PAYMENT_DAYS}"] if days and too_long else []
