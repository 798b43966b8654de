"""What becomes of each tick of a schedule: a pure function of the schedule's state, its earlier work and the time.

The state is one row, which replicas change by compare-and-set. A decision is stored there before it is carried out,
and stays until it has been. So replicas cannot decide differently, and a crash loses neither a tick nor its place.

    (due) ─┬─ queued ── starting ── running
           └─ skipping
"""

from __future__ import annotations

import itertools
import json
import math
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from pydantic import BaseModel

from handfast.contracts.contract import Contract
from handfast.contracts.schedule import Schedule, cron_of
from handfast.core.step import Step

ON_TIME = timedelta(minutes=1)
MOST_CAUGHT_UP = 1000
MOST_QUEUED = 1000
_MOST_RUNNING = 100
"""Only `overlap="allow"` and redrives can come near this many. The newest are the ones that are remembered."""


class Due(BaseModel, frozen=True):
    """A tick, and the run that it has or will have."""

    run_id: str
    tick: datetime

    @classmethod
    def at(cls, local: datetime, run_id: str) -> Due:
        """Keep the time zone's offset and not its rules, so that the value is the same once it has been stored."""
        return cls(run_id=run_id, tick=datetime.fromisoformat(local.isoformat()))


class Skip(Due, frozen=True):
    reason: str
    behind: str | None = None


class Ticked(BaseModel, frozen=True):
    """How far a schedule has got. Release 0.2.0 knows the first three fields."""

    format: int = 1
    schedule: str = ""
    through: datetime | None = None
    """Every tick up to this time has been decided."""
    since: int = 0
    """The revision of the catalog from which the agent has had these times, or has had no schedule."""
    queued: tuple[Due, ...] = ()
    starting: tuple[Due, ...] = ()
    skipping: tuple[Skip, ...] = ()
    running: tuple[str, ...] = ()
    """The ids of the runs in which the agent's step was open when it was last looked at, oldest first."""
    redrives_through: int = 0
    """The log sequence up to which `running` has taken account of redrives and cancellations."""

    def but(self, **fields: object) -> Ticked:
        return self.model_copy(update=fields)


class Work(NamedTuple):
    """An agent's step for an earlier tick."""

    run_id: str
    step: Step
    lingers: bool = False
    """The step has ended, but its handler is still running."""
    undoing_since: float | None = None
    """When its run was cancelled, if an undo of the step, its nodes or its calls is not done."""

    def was_open(self, at: float = math.inf) -> bool:
        step = self.step
        began = step.journal[0] if step.generation else step.cause
        was_undoing = self.undoing_since is not None and self.undoing_since <= at
        return began.at <= at and (self.lingers or was_undoing or step.is_open(at))


def utc_text(time: datetime) -> str:
    return time.astimezone(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def tick_id(name: str, tick: datetime) -> str:
    """Return the id of a tick's run. `name` is the agent's log name."""
    return f"{name}@{utc_text(tick)}"


def is_a_tick_of(name: str, run_id: str) -> bool:
    return run_id.startswith(f"{name}@")


def due_ticks(schedule: Schedule, after: datetime, now: datetime) -> list[datetime]:
    """Return the ticks to decide on, oldest first. One that is over a minute old was missed."""
    cron, window = cron_of(schedule.cron, schedule.timezone), ON_TIME + timedelta(seconds=1)
    wanted = {"all": MOST_CAUGHT_UP, "latest": 1, "none": 0}[schedule.missed]
    while True:  # The window grows back from now, so a long outage costs no more than the ticks that are wanted.
        start = max(after, now - window)
        ticks = list(itertools.takewhile(lambda tick: tick <= now, cron.after(start)))
        if len(ticks) >= wanted or start == after:
            break
        window *= 2
    count = max(wanted, sum(now - tick <= ON_TIME for tick in ticks))
    return ticks[-count:] if count else []


def adopted(state: Ticked, contract: Contract | None, since: int, now: datetime) -> Ticked:
    """Return the state under an agent's current contract, which is None if it is retired.

    A schedule that is new or has other times has missed nothing. Ticks that are queued keep their places, unless there
    is no schedule any more.
    """
    if contract is None or contract.any_schedule is None:
        reason = "the schedule was removed" if contract else "the agent was retired"
        skips = tuple(Skip(**dict(due), reason=f"{reason} before its turn") for due in state.queued)
        return state.but(schedule="null", since=since, through=None, queued=(), skipping=state.skipping + skips)
    stored = contract.flow.document["schedule"] if contract.flow else dict(contract.schedule or {})
    key = json.dumps(stored, sort_keys=True)
    is_the_same = state.since == since if state.since else state.schedule == key
    return state.but(schedule=key, since=since, through=(is_the_same and state.through) or now)


def decided(state: Ticked, name: str, schedule: Schedule, work: Sequence[Work], now: datetime) -> Ticked:
    """Return the state once each tick that is due is queued or skipped, and those whose turn it is are starting.

    A tick is skipped for work that was unfinished at the tick's own time. So ticks that are made up for after an outage
    do not skip each other, but run one after another. `name` is the agent's log name.
    """
    zone, ticks = cron_of(schedule.cron, schedule.timezone).zone, due_ticks(schedule, state.through or now, now)
    queued, skipping = list(state.queued), list(state.skipping)
    for tick in ticks:
        due = Due.at(tick.astimezone(zone), tick_id(name, tick))
        unfinished = [one.run_id for one in work if one.was_open(tick.timestamp())]
        behind = next(iter(unfinished + [one.run_id for one in state.queued]), None)
        if behind and schedule.overlap == "skip":
            skipping.append(Skip(**dict(due), reason=f"run {behind} was not finished", behind=behind))
        elif len(queued) >= MOST_QUEUED and schedule.overlap != "allow":
            skipping.append(Skip(**dict(due), reason=f"{MOST_QUEUED:,} ticks were queued already", behind=behind))
        else:
            queued.append(due)
    running = still_running(work)
    room = len(queued) if schedule.overlap == "allow" else 0 if running or state.starting else 1
    return state.but(
        through=ticks[-1] if ticks else state.through,
        queued=tuple(queued[room:]),
        starting=(*state.starting, *queued[:room]),
        skipping=tuple(skipping),
        running=running,
    )


def still_running(work: Sequence[Work]) -> tuple[str, ...]:
    return tuple(one.run_id for one in work if one.was_open())[-_MOST_RUNNING:]


def carried_out(state: Ticked) -> Ticked:
    """Return the state once the runs of all the ticks that were starting or skipping are in the log."""
    running = (*state.running, *(due.run_id for due in state.starting))
    return state.but(starting=(), skipping=(), running=running[-_MOST_RUNNING:])
