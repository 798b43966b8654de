import json
from collections.abc import AsyncIterator, Iterator
from contextlib import closing
from datetime import timedelta
from pathlib import Path

import pytest
import pytest_asyncio
from cover import Drawn, LargeClaim, Loss, NotCovered, chat_url, draw, find_policy, give_back, notify, review
from policies import Pool, open_pool

from handfast import AgentError, Event, Flow, RunFailed
from handfast.testing import Sandbox, SandboxFactory, StandIn, context


class Completed(Event, name="claim.completed"):
    claim: str
    policy: str = "home-1"
    account: str = "FR76"
    cents: int


class Order(Event, name="payment.ordered"):
    claim: str
    account: str
    cents: int


class Sent(Event, name="payment.sent"):
    transfer: str


class Paid(Event, name="claim.paid"):
    cents: int


class AccountClosed(AgentError, code="ACCOUNT_CLOSED"): ...


@pytest.fixture
def pool() -> Iterator[Pool]:
    with closing(Pool(":memory:", size=1)) as pool:
        yield pool


@pytest_asyncio.fixture
async def mesh(handfast_mesh: SandboxFactory, pool: Pool) -> AsyncIterator[Sandbox]:
    async with handfast_mesh(
        *(find_policy, draw, give_back, review, notify),
        resources={open_pool: pool, chat_url: "https://chat.example"},
        http={"POST https://chat.example": 200},
        public_url="https://console.example",
    ) as mesh:
        yield mesh


@pytest_asyncio.fixture
async def finance(mesh: Sandbox) -> StandIn:
    """Play the finance team, and then serve the flow that calls it."""
    finance = await mesh.stand_in("pay", Order, Sent(transfer="t-1"), raises=[AccountClosed], subscribe=False)
    await mesh.serve(Flow.load(Path(__file__).with_name("settle.yaml")))
    return finance


def test_claims_share_the_limit_and_a_retry_draws_once(pool: Pool) -> None:
    first = Loss(claim="c-1", policy="home-1", cents=815_000)

    assert draw(first, pool).cents == draw(first, pool).cents == 800_000
    assert draw(Loss(claim="c-2", policy="home-1", cents=815_000), pool).cents == 200_000
    with pytest.raises(NotCovered):
        draw(Loss(claim="c-3", policy="home-1", cents=815_000), pool)


@pytest.mark.asyncio
async def test_more_than_half_of_the_limit_needs_an_adjuster(pool: Pool) -> None:
    async def review_of(cents: int) -> None:
        ctx = context(calls={"find_policy": find_policy}, resources={open_pool: pool})
        await review(Drawn(claim="c-1", policy="home-1", cents=cents), ctx)

    await review_of(500_000)
    with pytest.raises(LargeClaim):
        await review_of(500_001)


@pytest.mark.asyncio
async def test_the_adjusters_are_reminded_until_they_approve(mesh: Sandbox, finance: StandIn) -> None:
    run = await mesh.publish(Completed(claim="c-1", cents=815_000), run_id="c-1")
    await mesh.skip(timedelta(hours=25))
    [case] = await mesh.inbox()

    first, reminder = (json.loads(request.content)["text"] for request in mesh.requests)
    assert "https://console.example/" in first
    assert reminder == first.replace("waits", "still waits")
    assert finance.calls == []

    await mesh.decide(case.id, result=None)
    assert await run.result(Paid) == Paid(cents=800_000)


@pytest.mark.asyncio
async def test_the_next_claim_gets_the_cover_that_a_declined_one_gives_back(mesh: Sandbox, finance: StandIn) -> None:
    await mesh.publish(Completed(claim="large", cents=1_015_000))
    await mesh.publish(Completed(claim="next", cents=115_000))
    await mesh.publish(Completed(claim="other", policy="home-2", cents=25_000))
    await mesh.settle()
    assert finance.calls == [Order(claim="other", account="FR76", cents=10_000)]

    [case] = await mesh.inbox()
    await mesh.decide(case.id, reject="The damage is older than the policy.")
    await mesh.settle()
    assert finance.calls[1:] == [Order(claim="next", account="FR76", cents=100_000)]


@pytest.mark.asyncio
@pytest.mark.parametrize(("cents", "code"), [(15_000, "NOT_COVERED"), (115_000, "ACCOUNT_CLOSED")])
async def test_a_claim_that_cannot_be_paid_is_undone(
    mesh: Sandbox, finance: StandIn, pool: Pool, cents: int, code: str
) -> None:
    finance.answer = AccountClosed()
    run = await mesh.publish(Completed(claim="c-1", cents=cents))
    await mesh.settle()

    with pytest.raises(RunFailed, match=code) as failure:
        await run.result(Paid)
    assert failure.value.code == "CANCELLED"
    with pool.transaction() as sql:
        assert sql.execute("SELECT * FROM draws").fetchall() == []
