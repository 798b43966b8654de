"""This module defines `Schedule`, which says when an agent runs by itself, and the events that a schedule causes."""

from __future__ import annotations

import functools
import itertools
from datetime import datetime
from typing import TYPE_CHECKING, Literal, get_args

from handfast.contracts.declarations import Declared, Site, whole_number
from handfast.contracts.events import Event

if TYPE_CHECKING:
    from handfast.contracts.cron import Cron

TICK, TICK_SKIPPED = "handfast.tick", "handfast.tick_skipped"

Overlap = Literal["skip", "queue", "allow"]
Missed = Literal["latest", "all", "none"]


class Schedule(Declared, frozen=True):
    """Run an agent at the times that a cron expression names: `@agent(schedule=Schedule("@daily", timezone="UTC"))`.

    The agent's input is a `Tick`. Each tick starts one run, however many replicas there are.

    Args:
        cron: The minute, the hour, the day of the month, the month and the day of the week, as in "0 2 * * MON-FRI".
            A sixth field, in front, is the second. A macro such as "@daily" may stand for all of them.
        timezone: The time zone that the fields are meant in, such as "Europe/Paris" or "UTC".
        overlap: What becomes of a tick while the agent is still at work on an earlier one. "skip" records a
            `TickSkipped` instead, "queue" runs it afterwards, and "allow" runs both at once.
        missed: Which of the ticks that passed while no replica was running are made up for: the "latest", "all" of
            the last 1,000, or "none".

    Raises:
        DeclarationError: An argument is wrong, or the expression names no time at all.
    """

    cron: str
    timezone: str
    overlap: Overlap = "skip"
    missed: Missed = "latest"

    def __init__(self, cron: str, *, timezone: str, overlap: Overlap = "skip", missed: Missed = "latest") -> None:
        site = Site.here()
        if not (isinstance(cron, str) and isinstance(timezone, str)):
            raise site.mistake('a schedule is given as text, like Schedule("0 2 * * *", timezone="Europe/Paris").')
        for option, given, choices in (("overlap", overlap, Overlap), ("missed", missed, Missed)):
            if given not in get_args(choices):
                raise site.mistake(f"{option}={given!r:.80} must be one of {', '.join(map(repr, get_args(choices)))}.")
        try:
            cron_of(cron, timezone).refuse_long_steps()
        except ValueError as error:
            raise site.mistake(f"the schedule's {error}{'' if str(error).endswith('?') else '.'}") from None
        self._set(cron=cron, timezone=timezone, overlap=overlap, missed=missed)

    def next_times(self, after: datetime, count: int = 3) -> list[datetime]:
        """Return the first `count` times that are later than `after`, in the schedule's time zone."""
        cron = cron_of(self.cron, self.timezone)
        times = itertools.islice(cron.after(after), whole_number(count, "count"))
        return [time.astimezone(cron.zone) for time in times]

    def has_the_times_of(self, other: Schedule | None) -> bool:
        """Return whether another schedule has the same expression and time zone."""
        return other is not None and (self.cron, self.timezone) == (other.cron, other.timezone)


@functools.lru_cache(1024)
def cron_of(expression: str, timezone: str) -> Cron:
    """Return an expression's times. Raises ValueError, with a message that names the field that is wrong."""
    from handfast.contracts.cron import Cron  # Most programs have no schedule, and start sooner without this.

    return Cron(expression, timezone)


class Tick(Event, name=TICK, version=1):
    """The input of an agent that has a `Schedule`. Only that agent is given it."""

    tick: datetime
    """The time that the schedule names, with the offset of its time zone. A run that starts late has the same time."""


class TickSkipped(Event, name=TICK_SKIPPED, version=1):
    """A tick of an agent or a flow did not run. Subscribe to this like any event, to tell somebody."""

    agent: str
    """The name of the agent or the flow."""
    tick: datetime
    """The time that its schedule names."""
    reason: str
    """A sentence for people, which says why."""
    behind: str | None = None
    """The id of the earlier run that was not finished, if that is why."""
