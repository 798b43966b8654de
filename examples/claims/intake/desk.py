"""The intake team registers each claim, and waits for the customer's invoice."""

import re
from datetime import timedelta

from pydantic import PositiveInt

from handfast import Blob, Context, Event, Undo, agent, join


class Filed(Event, name="claim.filed"):
    policy: str
    broker: str
    account: str
    estimate_cents: PositiveInt


class PolicyQuery(Event, name="policy.asked"):
    policy: str


class Policy(Event, name="policy.found"):
    in_force: bool


class Registered(Event, name="claim.registered"):
    claim: str
    policy: str
    account: str
    estimate_cents: int


class Refused(Event, name="claim.refused"):
    reason: str


class Reserved(Event, name="reserve.booked"): ...


class Documents(Event, name="documents.received"):
    invoice: Blob


class Invoice(Event, name="invoice.read"):
    cents: int


class Unreadable(Event, name="invoice.unreadable"):
    name: str


class Completed(Event, name="claim.completed"):
    claim: str
    policy: str
    account: str
    cents: int


# After a storm one broker files thousands of claims, and the other brokers' customers must not wait for them all.
@agent(owner="intake", fair_by="broker", calls={"find_policy": (PolicyQuery, Policy)})
async def register(filed: Filed, ctx: Context) -> Registered | Refused:
    """Register a claim if its policy is in force. The run's id is the claim's number."""
    policy = await ctx.call("find_policy", PolicyQuery(policy=filed.policy), returns=Policy)
    if not policy.in_force:
        return Refused(reason=f"The policy {filed.policy} is not in force.")
    return Registered(claim=ctx.run_id, policy=filed.policy, account=filed.account, estimate_cents=filed.estimate_cents)


@agent(owner="intake")
async def read_invoice(documents: Documents) -> Invoice | Unreadable:
    """Read an invoice's total. If there is not exactly one, the claim goes on waiting for a better copy."""
    totals = re.findall(rb"^Total: (\d{1,9})\.(\d\d)\s*$", await documents.invoice.read(), re.MULTILINE)
    if len(totals) != 1:
        return Unreadable(name=documents.invoice.name)
    [(euros, cents)] = totals
    return Invoice(cents=int(euros) * 100 + int(cents))


@join(owner="intake", deadline=timedelta(days=30), external=[Documents], errors={"DEADLINE_EXCEEDED": Undo()})
def complete(claim: Registered, reserved: Reserved, invoice: Invoice) -> Completed:
    """Pass a claim on once it has a reserve and an invoice. After thirty days without them, it lapses."""
    return Completed(claim=claim.claim, policy=claim.policy, account=claim.account, cents=invoice.cents)
