import json
from collections.abc import Iterator
from contextlib import closing
from datetime import UTC, datetime, timedelta

import pytest
from ledger import Ledger, open_ledger
from payments import (
    AccountClosed,
    Closed,
    Order,
    Registered,
    Reserved,
    Sent,
    close_books,
    pay,
    recall,
    release,
    reserve,
)

from handfast import AgentError, Tick
from handfast.contracts.errors import HttpUnavailable
from handfast.testing import SandboxFactory, context

BANK = "https://bank.example"
CLAIM = Registered(claim="c-1", estimate_cents=90_000)
ORDER = Order(claim="c-1", account="FR76", cents=69_050)


@pytest.fixture
def books() -> Iterator[Ledger]:
    with closing(Ledger(":memory:")) as ledger:
        yield ledger


def test_a_payment_is_made_and_booked_once_however_often_it_runs(books: Ledger) -> None:
    reserve(CLAIM, context(), books)
    answers = iter([503, {"id": "t-1"}, {"id": "t-1"}])
    ctx = context(http=lambda request: next(answers))

    with pytest.raises(HttpUnavailable):
        pay(ORDER, ctx, books, BANK)
    assert pay(ORDER, ctx, books, BANK) == pay(ORDER, ctx, books, BANK) == Sent(transfer="t-1")

    assert len({request.headers["Idempotency-Key"] for request in ctx.requests}) == 1
    assert books.totals(datetime.now(UTC)) == (0, 69_050)


def test_nothing_is_booked_for_a_closed_account(books: Ledger) -> None:
    with pytest.raises(AccountClosed):
        pay(ORDER, context(http={"POST /transfers": 410}), books, BANK)
    assert books.totals(datetime.now(UTC)) == (0, 0)


def test_undoing_a_paid_claim_leaves_nothing_on_the_books(books: Ledger) -> None:
    reserve(CLAIM, context(), books)
    sent = pay(ORDER, context(http={"POST /transfers": {"id": "t-1"}}), books, BANK)

    ctx = context(http={"POST /recalls": 200})
    recall(ORDER, sent, ctx, books, BANK)
    release(CLAIM, context(), books)

    assert json.loads(ctx.requests[0].content) == {"transfer": "t-1"}
    assert books.totals(datetime.now(UTC)) == (0, 0)


def test_a_night_that_is_made_up_for_leaves_out_later_entries(books: Ledger) -> None:
    reserve(CLAIM, context(), books)
    yesterday = Tick(tick=datetime.now(UTC) - timedelta(days=1))

    assert close_books(yesterday, books) == Closed(reserved_cents=0, paid_cents=0)


class Lapsed(AgentError, code="LAPSED"): ...


@pytest.mark.asyncio
async def test_a_claim_that_is_cancelled_frees_its_reserve(handfast_mesh: SandboxFactory, books: Ledger) -> None:
    async with handfast_mesh(reserve, close_books, resources={open_ledger: books}) as mesh:
        await mesh.stand_in("complete", Reserved, Lapsed(), returns=None)
        run = await mesh.publish(CLAIM)
        await mesh.settle()
        night = await mesh.tick("close_books")
        assert await night.result(Closed) == Closed(reserved_cents=90_000, paid_cents=0)

        await mesh.cancel(run.id, reason="The claim has lapsed.")
        await mesh.settle()
        assert books.reserved_for("c-1") == 0
