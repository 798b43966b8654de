"""The totals of what language models have used, as a fold of the log's turns. One row holds one agent's day."""

from __future__ import annotations

from collections.abc import Iterable
from datetime import UTC, datetime
from typing import NamedTuple

from pydantic import BaseModel

HOUR = 3600


class Totals(NamedTuple):
    requests: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    nano_cost: int = 0
    unpriced_requests: int = 0

    def plus(self, other: Totals) -> Totals:
        return Totals(*(mine + theirs for mine, theirs in zip(self, other, strict=True)))


class Spent(NamedTuple):
    """This is what one agent has spent on one model, in one turn or in one hour."""

    at: float
    agent: str
    team: str
    model: str
    totals: Totals

    @property
    def day(self) -> str:
        return day_of(self.at)


def day_of(time: float) -> str:
    return datetime.fromtimestamp(time, UTC).date().isoformat()


class DayOfUsage(BaseModel, frozen=True):
    format: int = 1
    through: int = 0
    """This is the sequence of the last turn that is counted here, so that no turn is counted twice."""
    hours: tuple[Spent, ...] = ()

    def with_turns(self, turns: Iterable[tuple[int, Spent]]) -> DayOfUsage:
        """Count those of the turns that are not counted yet. They come in the log's order, with their sequences."""
        sums, through = {hour[:-1]: hour.totals for hour in self.hours}, self.through
        for seq, turn in turns:
            if seq > through:
                key, through = (turn.at // HOUR * HOUR, turn.agent, turn.team, turn.model), seq
                sums[key] = sums.get(key, Totals()).plus(turn.totals)
        return DayOfUsage(through=through, hours=tuple(Spent(*key, totals) for key, totals in sums.items()))


class Cursor(BaseModel, frozen=True):
    format: int = 1
    through: int = 0
    """Every turn up to this sequence is counted in its row."""
