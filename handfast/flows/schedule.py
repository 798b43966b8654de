"""Publishes a flow's input at each tick of its schedule. Every replica tries, and a run's id makes that once."""

from __future__ import annotations

import asyncio
import contextlib
import json
import logging
from datetime import UTC, datetime, timedelta

from pydantic import BaseModel

from handfast.bus.client import Bus
from handfast.bus.table import Shared
from handfast.contracts.contract import Contract
from handfast.contracts.exceptions import HandfastError, RunConflict
from handfast.engine.publisher import Publisher, Start
from handfast.flows.format.document import Schedule
from handfast.registry.store import Registry

logger = logging.getLogger("handfast")

_SECONDS_BETWEEN_LOOKS = 0.5
ON_TIME = timedelta(minutes=1)
MOST_CAUGHT_UP = 1000


class Ticked(BaseModel, frozen=True):
    format: int = 1
    schedule: str = ""
    through: datetime | None = None


def due_ticks(schedule: Schedule, after: datetime, now: datetime) -> list[datetime]:
    """The ticks to publish, oldest first. One that is over a minute old was missed."""
    ticks: list[datetime] = []
    for tick in schedule.ticks(now.replace(microsecond=0) + timedelta(seconds=1), backwards=True):
        tick = tick.astimezone(UTC)
        wanted = now - tick <= ON_TIME or schedule.missed == "all" or (schedule.missed == "latest" and not ticks)
        if tick <= after or not wanted or len(ticks) == MOST_CAUGHT_UP:
            break
        ticks.append(tick)
    return ticks[::-1]


async def tick(bus: Bus, publisher: Publisher, flow: str, contract: Contract) -> None:
    """Publish what is due. A schedule that is new or changed has missed nothing. `flow` is the log name."""
    assert contract.flow
    stored = contract.flow.document.get("schedule")
    shared, key = Shared(bus.table, f"schedule.{flow}", Ticked), json.dumps(stored, sort_keys=True)
    now = datetime.fromtimestamp(bus.log.stream.now(), UTC)
    _, state = await shared.change(lambda old: old if old.schedule == key else Ticked(schedule=key, through=now))
    for moment in due_ticks(Schedule.model_validate(stored), state.through or now, now) if stored else ():
        text = moment.strftime("%Y-%m-%dT%H:%M:%SZ")
        with contextlib.suppress(RunConflict):
            data = json.dumps({"tick": text}).encode()
            await publisher.start_run(Start(f"{flow}@{text}"), contract.input.type, data)
        await shared.change(lambda old, at=moment: old.model_copy(update={"through": max(at, old.through or at)}))  # type: ignore[misc]


async def keep_ticking(bus: Bus, registry: Registry, flow: str) -> None:
    """Publish the ticks of whichever version of a flow is current, until cancelled."""
    publisher, last = Publisher(bus.log, registry, flow), None
    while True:
        contract = registry.catalog.contract(flow)
        try:
            if contract and contract.flow and (contract is not last or contract.is_scheduled):
                await tick(bus, publisher, flow, contract)
            last = contract
        except HandfastError as error:
            logger.error("the schedule of %s cannot publish: %s", flow, error)
        await asyncio.sleep(_SECONDS_BETWEEN_LOOKS)
