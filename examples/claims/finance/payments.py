"""The finance team sets money aside for each claim, pays at the bank, and closes the books each night."""

import os
from collections.abc import Iterator
from typing import Annotated

from ledger import Books

from handfast import AgentError, Context, Event, Resource, Retry, Schedule, Tick, agent


class Registered(Event, name="claim.registered"):
    claim: str
    estimate_cents: int


class Reserved(Event, name="reserve.booked"):
    cents: int


class Order(Event, name="payment.ordered"):
    claim: str
    account: str
    cents: int


class Sent(Event, name="payment.sent"):
    transfer: str


class Closed(Event, name="books.closed"):
    reserved_cents: int
    paid_cents: int


class AccountClosed(AgentError, code="ACCOUNT_CLOSED"):
    """The bank says that the customer's account is closed."""


def bank_url() -> Iterator[str]:
    yield os.environ["BANK_URL"]


Bank = Annotated[str, Resource(bank_url)]


def release(claim: Registered, ctx: Context, books: Books) -> None:
    books.book(ctx.idempotency_key, claim.claim, reserved=-books.reserved_for(claim.claim))


@agent(owner="finance", undo=release)
def reserve(claim: Registered, ctx: Context, books: Books) -> Reserved:
    """Set the estimate aside as soon as a claim is known."""
    books.book(ctx.idempotency_key, claim.claim, reserved=claim.estimate_cents)
    return Reserved(cents=claim.estimate_cents)


def recall(order: Order, sent: Sent, ctx: Context, books: Books, bank: Bank) -> None:
    """Get the money back if the claim was cancelled while it was being paid."""
    ctx.wait(ctx.http.post(f"{bank}/recalls", json={"transfer": sent.transfer}))
    books.book(ctx.idempotency_key, order.claim, paid=-order.cents)


@agent(
    owner="finance", subscribe=False, undo=recall, errors={AccountClosed: [], "HTTP_UNAVAILABLE": Retry(attempts=10)}
)
def pay(order: Order, ctx: Context, books: Books, bank: Bank) -> Sent:
    """Pay a claim, and free its reserve. Every attempt gives the bank the same Idempotency-Key."""
    answer = ctx.wait(ctx.http.allowing(410).post(f"{bank}/transfers", json=order.model_dump()))
    if answer.status_code == 410:
        raise AccountClosed
    books.book(ctx.idempotency_key, order.claim, reserved=-books.reserved_for(order.claim), paid=order.cents)
    return Sent(transfer=answer.json()["id"])


# The auditors want a statement for every night and in order, so a night that is late or missed is made up for.
@agent(owner="finance", schedule=Schedule("@daily", timezone="Europe/Paris", overlap="queue", missed="all"))
def close_books(tick: Tick, books: Books) -> Closed:
    reserved, paid = books.totals(until=tick.tick)
    return Closed(reserved_cents=reserved, paid_cents=paid)
