"""This module enforces a run's token budget.

Each request first reserves the most tokens that it can use, so concurrent processes cannot overspend the budget. When
less than that is left, a request takes all of it, and goes ahead alone if a fair estimate of its prompt fits.
"""

from __future__ import annotations

import asyncio
import contextlib
import uuid
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass

from pydantic import BaseModel

from handfast.bus.client import Bus
from handfast.bus.table import Shared, Table
from handfast.contracts.errors import BudgetExceeded
from handfast.contracts.exceptions import BusError
from handfast.llm.tokens import PromptSize

USUAL_ANSWER = 4096
"""Under a budget, an answer may have at most this many tokens, unless `max_tokens` is given."""
_SHORTEST_ANSWER = 16
_GRACE_SECONDS = 10


class Hold(BaseModel, frozen=True):
    """A hold reserves tokens for one request in flight, and expires at `until`."""

    request: str
    tokens: int
    until: float


class TokenBudget(BaseModel, frozen=True):
    """A token budget records the tokens that a run has spent, and those that its requests in flight have reserved."""

    format: int = 1
    spent: int = 0
    added: int = 0
    """These tokens were granted after the run began."""
    holds: dict[str, Hold] = {}

    def tidied(self, now: float, request: str) -> TokenBudget:
        """Return the budget without expired holds, and without any earlier hold for `request`.

        Nobody knows what a request used if its process died, so all the tokens of those holds count as spent.
        """
        kept = {name: hold for name, hold in self.holds.items() if hold.until > now and hold.request != request}
        lost = sum(hold.tokens for name, hold in self.holds.items() if name not in kept)
        return TokenBudget(spent=self.spent + lost, added=self.added, holds=kept)

    def holding(self, name: str, limit: int, prompt: int, wanted: Hold) -> TokenBudget:
        """Return the budget with the hold added, or unchanged if there is no room for it now.

        The hold is reduced to what is left if no other hold could give tokens back.
        """
        free = limit + self.added - self.spent - sum(hold.tokens for hold in self.holds.values())
        if free < wanted.tokens and (self.holds or free < prompt + _SHORTEST_ANSWER):
            return self
        hold = wanted.model_copy(update={"tokens": min(free, wanted.tokens)})
        return self.model_copy(update={"holds": self.holds | {name: hold}})

    def settled(self, name: str, used: int) -> TokenBudget:
        if name not in self.holds:
            return self
        kept = {other: hold for other, hold in self.holds.items() if other != name}
        return TokenBudget(spent=self.spent + used, added=self.added, holds=kept)


def budget_key(run: str) -> str:
    return f"budget.{run}"


def budget_of(table: Table, run: str) -> Shared[TokenBudget]:
    return Shared(table, budget_key(run), TokenBudget)


@dataclass
class Booking:
    """A booking tells one request how long its answer may be, and collects the number of tokens that it used."""

    max_tokens: int | None
    cut_short: BudgetExceeded | None = None
    """If the budget lowered `max_tokens`, this is the error to raise when the answer is truncated."""
    used: int | None = None
    """Set this once the usage is known. Otherwise all the reserved tokens count as spent."""


@contextlib.asynccontextmanager
async def booking(
    bus: Bus,
    run: str,
    limit: int | None,
    request: str,
    prompt: Callable[[], PromptSize],
    answer: int | None,
    seconds: float,
) -> AsyncIterator[Booking]:
    """Reserve tokens for one request, and settle its usage on exit. Raise BudgetExceeded if the prompt cannot fit.

    `prompt` is asked anew each time, since the requests that this one waits for correct the estimate.
    """
    if limit is None:
        yield Booking(answer)
        return
    budget, name, now, pause = budget_of(bus.table, run), uuid.uuid4().hex[:12], bus.log.stream.now, 0.02
    longest = answer or USUAL_ANSWER

    def hold(old: TokenBudget) -> TokenBudget:
        if name in old.holds:  # An earlier write was stored, but its acknowledgement was lost.
            return old
        asked = Hold(request=request, tokens=prompt().most + longest, until=now() + seconds + _GRACE_SECONDS)
        return old.tidied(now(), request).holding(name, limit, prompt().likely, asked)

    while name not in (state := (await budget.change(hold))[1]).holds:
        if not state.holds or limit + state.added - state.spent < prompt().likely + _SHORTEST_ANSWER:
            raise _exceeded(limit, state, f"a prompt of about {prompt().likely:,} tokens does not fit")
        await asyncio.sleep(pause := min(pause * 2, 1))  # Other requests will give back what they do not use.
    held = state.holds[name].tokens
    allowed = max(min(held - prompt().likely, longest), 1)
    granted = Booking(allowed, _exceeded(limit, state, "the answer did not fit") if allowed < longest else None)
    try:
        yield granted
    finally:
        used = held if granted.used is None else granted.used
        with contextlib.suppress(BusError):
            await asyncio.shield(budget.change(lambda old: old.settled(name, used)))


def _exceeded(limit: int, budget: TokenBudget, why: str) -> BudgetExceeded:
    return BudgetExceeded(f"{why} in what is left of the run's budget", budget=limit + budget.added, spent=budget.spent)
