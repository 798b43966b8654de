"""The adjusting team decides how much of a claim is covered. settle.yaml puts these agents in order."""

import os
from collections.abc import Iterator
from datetime import timedelta
from typing import Annotated

from policies import Db

from handfast import AgentError, Context, Escalate, Escalated, Event, Resource, agent


class PolicyQuery(Event, name="policy.asked"):
    policy: str


class Policy(Event, name="policy.found"):
    in_force: bool
    limit_cents: int


class Loss(Event, name="cover.asked"):
    claim: str
    policy: str
    cents: int


class Drawn(Event, name="cover.drawn"):
    claim: str
    policy: str
    cents: int


class NotCovered(AgentError, code="NOT_COVERED"):
    """The loss is within the deductible, or the policy's limit is used up."""


class LargeClaim(AgentError, code="LARGE_CLAIM"):
    """The claim takes more than half of the policy's limit."""


@agent(owner="adjusting", subscribe=False)
def find_policy(query: PolicyQuery, db: Db) -> Policy:
    with db.transaction() as sql:
        row = sql.execute("SELECT limit_cents FROM policies WHERE policy = ?", [query.policy]).fetchone()
    return Policy(in_force=row is not None, limit_cents=row[0] if row else 0)


@agent(owner="adjusting", subscribe=False, errors=[NotCovered])
def draw(loss: Loss, db: Db) -> Drawn:
    """Take the loss, less the deductible, from what is left of the policy's limit.

    A claim has one row, and the sum leaves that row out. So a second attempt draws the same amount, and draws it once.
    """
    with db.transaction() as sql:
        terms = "SELECT deductible_cents, limit_cents FROM policies WHERE policy = ?"
        deductible, limit = sql.execute(terms, [loss.policy]).fetchone()
        others = "SELECT coalesce(sum(cents), 0) FROM draws WHERE policy = ? AND claim != ?"
        [used] = sql.execute(others, [loss.policy, loss.claim]).fetchone()
        cents = min(loss.cents - deductible, limit - used)
        if cents <= 0:
            raise NotCovered
        sql.execute("INSERT OR REPLACE INTO draws VALUES (?, ?, ?)", [loss.claim, loss.policy, cents])
    return Drawn(claim=loss.claim, policy=loss.policy, cents=cents)


@agent(owner="adjusting", subscribe=False)
def give_back(drawn: Drawn, db: Db) -> None:
    with db.transaction() as sql:
        sql.execute("DELETE FROM draws WHERE claim = ?", [drawn.claim])


@agent(
    owner="adjusting",
    subscribe=False,
    calls={"find_policy": (PolicyQuery, Policy)},
    errors={LargeClaim: Escalate(to="adjusters", remind=timedelta(days=1))},
)
async def review(drawn: Drawn, ctx: Context) -> None:
    """Let a small claim pass. An adjuster approves a large one with the result `null`, or rejects it."""
    policy = await ctx.call("find_policy", PolicyQuery(policy=drawn.policy), returns=Policy)
    if drawn.cents * 2 > policy.limit_cents:
        raise LargeClaim


def chat_url() -> Iterator[str]:
    yield os.environ["CHAT_URL"]


@agent(owner="adjusting")
async def notify(case: Escalated, ctx: Context, chat: Annotated[str, Resource(chat_url)]) -> None:
    """Tell a group's chat channel that a case is waiting, and where to answer it."""
    waits = "still waits" if case.reminder else "waits"
    text = f"Claim {case.run_id} {waits} for you. {case.reason} {case.url}"
    await ctx.http.post(chat, json={"channel": case.to, "text": text})
