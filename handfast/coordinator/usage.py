"""Keeps the totals of tokens and cost in the table, and reports them by team, agent, model and day.

A turn costs no extra write. Whoever comes by adds the turns since the cursor to the rows: a service that calls models,
a report, or a prune, so that the totals outlive the runs.
"""

from __future__ import annotations

import asyncio
import contextlib
import random
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable, Sequence

from pydantic import BaseModel

from handfast.bus.client import Bus
from handfast.bus.connection import NotPermitted
from handfast.bus.table import Shared
from handfast.contracts.errors import InvalidInput
from handfast.contracts.exceptions import HandfastError, StoreFull, UsageError, suggestion
from handfast.core.encoding import label_of
from handfast.core.entries import LATEST_TIME, TURN, Fact, Memo
from handfast.core.facts import NOTE, matching
from handfast.core.usage import HOUR, Cursor, DayOfUsage, Spent, Totals, day_of
from handfast.llm.history import ModelTurn
from handfast.registry.store import Registry

USUAL_GROUPING = ("team", "agent", "model")
_GROUPS = (*USUAL_GROUPING, "day")

_TURNS = matching(kind=NOTE, label=label_of(Memo(topic=TURN)))
_TURNS_IN_A_BATCH, _ROWS_AT_ONCE = 5000, 64
_SECONDS_BETWEEN_TALLIES = 60

Batch = tuple[int, dict[str, list[tuple[int, Spent]]]]
"""A batch is the sequence that it reaches to, and its turns by the key of their row."""


class UsageRow(BaseModel):
    """A field that the report is not grouped by is None."""

    team: str | None = None
    agent: str | None = None
    model: str | None = None
    day: str | None = None
    """This is a date in UTC."""
    requests: int
    input_tokens: int
    output_tokens: int
    """These include the tokens that were spent on thinking."""
    cost: float | None
    """This is the cost of the requests to models that have a price."""
    unpriced_requests: int


def grouping(names: Sequence[str]) -> list[str]:
    """Return the names to group by, each once. Raises UsageError."""
    names = list(dict.fromkeys(name.strip() for name in ([names] if isinstance(names, str) else names)))
    for unknown in (name for name in names if name not in _GROUPS):
        hint = suggestion(unknown, _GROUPS)
        raise UsageError(f"usage is grouped by team, agent, model or day, and not by {unknown!r:.80}.{hint}")
    return names


class Tally:
    def __init__(self, bus: Bus, registry: Registry) -> None:
        self._bus, self._log, self._registry = bus, bus.log, registry
        self._cursor = Shared(bus.table, "usage.cursor", Cursor)

    async def report(self, since: float | None, by: Sequence[str]) -> list[UsageRow]:
        by, sums = grouping(by), defaultdict[tuple[str, ...], Totals](Totals)
        catalog = await self._registry.refresh()
        for spent in await self._spent(min(max(since or 0, 0), LATEST_TIME)):
            values = {"team": spent.team, "agent": catalog.name_of(spent.agent), "model": spent.model, "day": spent.day}
            group = tuple(values[name] for name in by)
            sums[group] = sums[group].plus(spent.totals)
        return [_row(dict(zip(by, group, strict=True)), sums[group]) for group in sorted(sums)]

    async def _spent(self, since: float) -> list[Spent]:
        unstored = await self.catch_up()
        first_day, keys = day_of(since), (await self._bus.table.keys("usage.*.*"))[0]
        keys = [key for key in keys if key.split(".")[1] >= first_day]
        days: dict[str, DayOfUsage] = {}
        for start in range(0, len(keys), _ROWS_AT_ONCE):
            some = keys[start : start + _ROWS_AT_ONCE]
            days |= zip(some, await asyncio.gather(*(self._day(key).read() for key in some)), strict=True)
        for key, turns in (item for _, batch in unstored for item in batch.items()):
            days[key] = days.get(key, DayOfUsage()).with_turns(turns)
        hours = [hour for day in days.values() for hour in day.hours]
        if not since % HOUR:
            return [hour for hour in hours if hour.at >= since]
        # The rows hold whole hours, so the part of the first hour is read from the log, unless it has been pruned.
        stream, began = self._log.stream, since // HOUR * HOUR
        start, end = await stream.first_since(since), await stream.first_since(began + HOUR)
        if start == (await stream.bounds())[0] > 2:  # A new log begins at 2.
            return [hour for hour in hours if hour.at >= began]
        part = [spent async for _, spent in self._turns(start, end - 1)]
        return part + [hour for hour in hours if hour.at > began]

    async def catch_up(self) -> list[Batch]:
        """Add the new turns to the rows. Return those that could not be stored, as when the store is full."""
        unstored: list[Batch] = []
        async for batch in self._batches():
            if unstored or not await self.store([batch]):
                unstored.append(batch)
        return unstored

    async def store(self, batches: list[Batch]) -> bool:
        try:
            for through, rows in batches:
                for key, turns in rows.items():
                    await self._add(key, turns)
                await self._move_the_cursor(through)
        except (StoreFull, NotPermitted):
            return False
        return True

    async def _add(self, key: str, turns: list[tuple[int, Spent]]) -> None:
        await self._day(key).change(lambda day: day.with_turns(turns))

    async def _move_the_cursor(self, through: int) -> None:
        await self._cursor.change(lambda old: Cursor(through=max(old.through, through)))

    async def keep_up(self, has_asked: Callable[[], bool]) -> None:
        """A service runs this, so that a report has little left to read."""
        while True:
            await asyncio.sleep(_SECONDS_BETWEEN_TALLIES * random.uniform(0.5, 1.5))
            if not has_asked():
                continue
            with contextlib.suppress(HandfastError):
                async for batch in self._batches():
                    if not await self.store([batch]):
                        break

    def _day(self, key: str) -> Shared[DayOfUsage]:
        return Shared(self._bus.table, key, DayOfUsage)

    async def _batches(self) -> AsyncGenerator[Batch]:
        (_, last), start = await self._log.stream.bounds(), (await self._cursor.read()).through + 1
        rows, count = defaultdict[str, list[tuple[int, Spent]]](list), 0
        async for seq, spent in self._turns(start, last):
            rows[f"usage.{spent.day}.{spent.agent}"].append((seq, spent))
            if (count := count + 1) % _TURNS_IN_A_BATCH == 0:
                yield seq, rows
                rows = defaultdict(list)
        if last >= start:
            yield last, rows

    async def _turns(self, start: int, end: int) -> AsyncGenerator[tuple[int, Spent]]:
        async for fact in self._log.walk(_TURNS, start, end):
            if isinstance(turn := fact.entry, Memo):
                totals = Totals(
                    1, turn.input_tokens, turn.output_tokens, turn.nano_cost or 0, int(turn.nano_cost is None)
                )
                team, model = (turn.team, turn.model) if turn.model else await self._of_an_older_release(fact)
                yield fact.seq, Spent(fact.at, fact.address.agent, team, model, totals)

    async def _of_an_older_release(self, turn: Fact) -> tuple[str, str]:
        """Return the team and the model of a turn that release 0.2.0 has stored, whose entry has neither."""
        known = (await self._registry.current()).agents.get(turn.address.agent)
        with contextlib.suppress(InvalidInput):
            return known.contract.owner if known else "", (await self._log.body(turn, ModelTurn)).model[:200]
        return "", ""


def _row(group: dict[str, str], totals: Totals) -> UsageRow:
    counts = totals._asdict()
    cost = counts.pop("nano_cost") / 1e9
    return UsageRow.model_validate(
        group | counts | {"cost": cost if totals.requests > totals.unpriced_requests else None}
    )
