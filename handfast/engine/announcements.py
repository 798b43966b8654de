"""Announces an escalation as the event `Escalated`, with a link to the case in the console."""

from __future__ import annotations

from datetime import UTC, datetime
from urllib.parse import quote

from pydantic import BaseModel

from handfast.bus.client import Bus
from handfast.bus.table import Shared
from handfast.contracts.events import ESCALATED, Escalated, encode
from handfast.core.bodies import WaitDetail
from handfast.core.catalog import Catalog
from handfast.core.encoding import draft
from handfast.core.entries import Fact, Output, Wait
from handfast.core.facts import ANNOUNCED, OUT, beside
from handfast.core.step import Step


class ConsoleAddress(BaseModel, frozen=True):
    """Where people reach the console. A gateway stores this, so that no service has to be told."""

    format: int = 1
    url: str = "http://127.0.0.1:8080"
    is_public: bool = False
    """An operator has given the address, so a gateway that only knows where it listens leaves it as it is."""


def console_address(bus: Bus) -> Shared[ConsoleAddress]:
    return Shared(bus.table, "console", ConsoleAddress)


async def announce(bus: Bus, catalog: Catalog, step: Step, wait: Fact, reminder: int = 0) -> None:
    """Announce the escalation that a step waits in. Making the same announcement twice changes nothing."""
    if step.cause.event_type == ESCALATED:  # A notifier that escalates would be told of that, and so on.
        return
    log, entry = bus.log, wait.entry
    assert isinstance(entry, Wait)
    detail, console = (
        await log.body(wait, WaitDetail),
        bus.settings.public_url or (await console_address(bus).read()).url,
    )
    event = Escalated(
        id=entry.escalation,
        run_id=(await log.run_id(step.cause)).encode(errors="replace").decode(),
        agent=catalog.name_of(step.agent),
        to=detail.target or "",
        expires=None if entry.due is None else datetime.fromtimestamp(entry.due, UTC),
        url=f"{console}/#/inbox/{quote(entry.escalation, safe='')}",
        reminder=reminder,
        **detail.failure.model_dump(include={"code", "reason", "detail"}),
    )
    address = wait.address._replace(kind=OUT, step=announcement_token(step, entry, reminder), label=ESCALATED)
    await log.append(draft(address, Output(type=ESCALATED, version=1), encode(event), step.cause.child_attributes()))


def announcement_token(step: Step, wait: Wait, reminder: int = 0) -> str:
    return beside(step.token, ANNOUNCED, wait.escalation.partition("@")[0] + (f"_{reminder}" if reminder else ""))
