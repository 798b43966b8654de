"""This module reads cron expressions as people write them, and lists their times. Only it knows `cronsim`.

`cronsim` does the calendar's arithmetic. Macros, `?`, full names and ranges that wrap around are first rewritten into
the plain form that it takes.
"""

from __future__ import annotations

import heapq
import re
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from typing import NamedTuple
from zoneinfo import ZoneInfo

import cronsim

from handfast.contracts.exceptions import suggestion

_MACROS = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}
_DAYS = ("SUNDAY", "MONDAY", "TUESDAY", "WEDNESDAY", "THURSDAY", "FRIDAY", "SATURDAY")
_MONTHS = (
    *("JANUARY", "FEBRUARY", "MARCH", "APRIL", "MAY", "JUNE"),
    *("JULY", "AUGUST", "SEPTEMBER", "OCTOBER", "NOVEMBER", "DECEMBER"),
)
_RANGE = re.compile(r"([0-9]{1,2})-([0-9]{1,2})(?:/([1-9][0-9]?))?")
_ANY_TIME = datetime(2030, 1, 1, tzinfo=UTC)
_YEARS_TO_LOOK = 50


class CronError(ValueError):
    """A cron expression or its time zone cannot be used. The message begins with the option that is wrong."""


class _Field(NamedTuple):
    name: str
    cycle: range
    takes: str
    names: tuple[str, ...] = ()
    may_be_open: bool = False
    """Whether `?` may stand for the whole field."""


_FIELDS = (
    _Field("second", range(60), "0 to 59"),
    _Field("minute", range(60), "0 to 59"),
    _Field("hour", range(24), "0 to 23"),
    _Field("day of the month", range(1, 32), "1 to 31, L or LW", may_be_open=True),
    _Field("month", range(1, 13), "1 to 12, or JAN to DEC", _MONTHS),
    _Field("day of the week", range(7), "0 to 7, or SUN to SAT", _DAYS, may_be_open=True),
)


class Cron:
    """The times that an expression names in a time zone. The constructor raises CronError."""

    def __init__(self, expression: str, timezone: str) -> None:
        self._fields = [_plain(field, text) for field, text in zip(_FIELDS, _split(expression), strict=True)]
        self._of_minutes = " ".join(self._fields[1:])
        try:
            self.zone = ZoneInfo(timezone)
        except (KeyError, OSError, ValueError):
            raise CronError(f"timezone must be a name such as Europe/Paris or UTC, not {timezone!r:.80}") from None
        if not _is_accepted(self._fields) or next(self.after(_ANY_TIME), None) is None:
            raise CronError(f"cron never ticks, since the month in {expression!r:.200} never has that day and time")

    def refuse_long_steps(self) -> None:
        """Raise CronError for a step such as `*/90`, which does not mean what it seems to. A stored one still ticks."""
        for field, text in zip(_FIELDS, self._fields, strict=True):
            if steps := [step for step in re.findall("/([0-9]+)", text) if int(step) > len(field.cycle)]:
                raise CronError(
                    f"cron has the step /{steps[0]:.20} for the {field.name}, which has only {len(field.cycle)} "
                    "values. A step does not count on into the next field, so list the times instead"
                )

    def after(self, start: datetime) -> Iterator[datetime]:
        """Yield the times that are later than `start`, in UTC and in order."""
        latest = start.astimezone(UTC)
        for time in self._candidates(latest):
            if time > latest:  # A candidate may be earlier than `start`, or be there twice.
                yield (latest := time)

    def _candidates(self, start: datetime) -> Iterator[datetime]:
        """`cronsim` allows for a change of the clocks only if there are five fields, so the seconds are added here."""
        seconds = sorted(cronsim.CronSim(f"{self._fields[0]} * * * * *", _ANY_TIME).seconds)
        for minute in self._minutes(start - timedelta(minutes=1)):
            yield from (minute + timedelta(seconds=second) for second in seconds)

    def _minutes(self, start: datetime) -> Iterator[datetime]:
        if any(field.startswith("*") for field in self._fields[1:3]):
            return heapq.merge(self._on_the_wall(start, fold=0), self._on_the_wall(start, fold=1))
        return (time.astimezone(UTC) for time in cronsim.CronSim(self._of_minutes, start.astimezone(self.zone)))

    def _on_the_wall(self, start: datetime, fold: int) -> Iterator[datetime]:
        """Yield the times that the local clock shows. `fold` chooses the first or second of a time that comes twice.

        `cronsim` is given no zone here, since it steps by whole hours and misses times after a change by half an hour.
        """
        offset = min((start + timedelta(days=days)).astimezone(self.zone).utcoffset() or timedelta() for days in (0, 1))
        latest = start
        for shown in cronsim.CronSim(self._of_minutes, (start + offset).replace(tzinfo=None)):
            time = shown.replace(tzinfo=self.zone, fold=fold).astimezone(UTC)
            if time.astimezone(self.zone).replace(tzinfo=None) == shown:
                yield (latest := time)
            elif time.year > latest.year + _YEARS_TO_LOOK:  # A change of the clocks skips every one of its times.
                return


def _split(expression: str) -> list[str]:
    """Return six fields, of which the first is the second."""
    text = expression.strip()
    if text.startswith("@") and text.lower() not in _MACROS:
        hint = suggestion(text.lower(), _MACROS) or f" There are {', '.join(_MACROS)}."
        raise CronError(f"cron has the unknown macro {text!r:.80}.{hint}".removesuffix("."))
    fields = _MACROS.get(text.lower(), text).split()
    if len(fields) not in (5, 6):
        raise CronError(
            "cron needs five fields: the minute, the hour, the day of the month, the month and the day of the week. "
            f"A sixth, in front, is the second. {expression!r:.200} has {len(fields)}"
        )
    return fields if len(fields) == 6 else ["0", *fields]


def _plain(field: _Field, text: str) -> str:
    """Return one field in the form that `cronsim` takes."""
    if text == "?" and field.may_be_open:
        return "*"
    numbered = re.sub("[A-Z]{3,}", lambda word: _number_of(field, word[0]), text.upper())
    plain = ",".join(_unwrapped(field, term) for term in numbered.split(","))
    if not _is_accepted([plain if other is field else "*" for other in _FIELDS]):
        raise CronError(f"cron has {text!r:.80} for the {field.name}, which takes {field.takes}")
    return plain


def _number_of(field: _Field, word: str) -> str:
    """Return the number of a day's or a month's name, or of its first three letters or more."""
    return next((str(field.cycle[place]) for place, name in enumerate(field.names) if name.startswith(word)), word)


def _unwrapped(field: _Field, term: str) -> str:
    """Return a range that passes the end of its field, such as 22-2, as a list. A step counts on past that end."""
    if not (found := _RANGE.fullmatch(term)):
        return term
    first, last, cycle = int(found[1]), int(found[2]), field.cycle
    highest = 7 if field.names is _DAYS else cycle[-1]
    if not cycle[0] <= last < first <= highest:
        return term
    values = [*range(first, cycle.stop), *range(cycle.start, last + 1)]
    return ",".join(map(str, values[:: int(found[3] or 1)]))


def _is_accepted(fields: list[str]) -> bool:
    try:
        cronsim.CronSim(" ".join(fields), _ANY_TIME)
    except (cronsim.CronSimError, ValueError):
        return False
    return True
