"""The agents that the claim flow calls. Try it with `handfast dev agents.py flow.yaml`."""

import re

from handfast import AgentError, Event, agent

PRICES = {"A100": 120, "B200": 480, "C300": None}
"""The most that is paid for each treatment. None if no rule covers it."""


class Scan(Event, name="invoice.scanned"):
    text: str


class Invoice(Event, name="invoice.read"):
    code: str
    amount: int


class Validity(Event, name="code.validated"):
    valid: bool


class Ruling(Event, name="rule.matched"):
    covered: bool


class Unreadable(AgentError, code="UNREADABLE"):
    """The invoice has no treatment code and amount that can be made out."""


class NoRule(AgentError, code="NO_RULE"):
    """No rule covers this treatment."""


@agent(owner="documents", subscribe=False, errors=[Unreadable])
def read_invoice(scan: Scan) -> Invoice:
    if not (found := re.search(r"\b([A-Z]\d{3})\b\D+(\d+)", scan.text)):
        raise Unreadable
    return Invoice(code=found[1], amount=int(found[2]))


@agent(owner="medical", subscribe=False)
def validate_code(invoice: Invoice) -> Validity:
    return Validity(valid=invoice.code in PRICES)


@agent(owner="underwriting", subscribe=False, errors=[NoRule])
def match_rule(invoice: Invoice) -> Ruling:
    if (most := PRICES.get(invoice.code)) is None:
        raise NoRule
    return Ruling(covered=invoice.amount <= most)
