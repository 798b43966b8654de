"""What an operator does with schedules: list them, and run one by hand."""

from __future__ import annotations

import uuid
from datetime import MAXYEAR, UTC, datetime

from pydantic import BaseModel

from handfast.bus.client import Bus
from handfast.contracts.exceptions import NotFound, UsageError
from handfast.contracts.schedule import cron_of
from handfast.core.schedule import Due, tick_id
from handfast.engine.schedule import Ticker
from handfast.registry.gate.findings import Upcoming
from handfast.registry.store import Registry

_FIRST_YEAR = 1970


class ScheduleView(BaseModel):
    """How the schedule of one agent or flow stands."""

    agent: str
    schedule: Upcoming | None
    """The schedule and its next times. It is None if the schedule has ended, and queued ticks are left."""
    running: list[str]
    """The ids of the runs in which the agent is still at work on a tick."""
    queued: list[datetime]
    """The ticks that wait for those runs, oldest first."""


async def schedule_views(bus: Bus, registry: Registry) -> list[ScheduleView]:
    views, now = [], datetime.fromtimestamp(bus.log.now(), UTC)
    for agent in [agent for agent in (await registry.refresh()).agents.values() if agent.schedule_since]:
        state, name = await Ticker(bus, registry, agent).look(), agent.contract.name
        queued = [due.tick for due in (*state.starting, *state.queued)]
        if agent.schedule or queued:
            upcoming = Upcoming.of(name, agent.schedule, now) if agent.schedule else None
            views.append(ScheduleView(agent=name, schedule=upcoming, running=list(state.running), queued=queued))
    return sorted(views, key=lambda view: view.agent)


async def tick_by_hand(bus: Bus, registry: Registry, name: str, at: datetime | None, force: bool) -> str:
    """Start one run of a scheduled agent, and return the run's id."""
    agent = (await registry.refresh()).agent(name)
    if agent.retired:
        raise NotFound(f"{name} is retired.")
    if (schedule := agent.schedule) is None:
        raise UsageError(f"{name} has no schedule. `handfast schedules` lists the agents and flows that have one.")
    if not isinstance(at, datetime | None):
        raise UsageError(f"at={at!r:.100} must be a datetime.")
    if at and not _FIRST_YEAR <= at.year < MAXYEAR:
        raise UsageError(f"a tick's year must be from {_FIRST_YEAR} to {MAXYEAR - 1}, and {at.isoformat()} is not.")
    zone = cron_of(schedule.cron, schedule.timezone).zone
    at = at or datetime.fromtimestamp(await bus.log.stream.checked_now(), UTC)
    local = at.astimezone(zone) if at.tzinfo else at.replace(tzinfo=zone)
    due = Due.at(local, f"{tick_id(agent.log_name, local)}-by-hand-{uuid.uuid4().hex[:8]}")
    await Ticker(bus, registry, agent).start_by_hand(due, may_overlap=force or schedule.overlap == "allow")
    return due.run_id
