"""This module defines what the gate says: its findings, and the report that holds them."""

from __future__ import annotations

import json
from collections.abc import Mapping
from datetime import datetime
from typing import Any, Literal

from pydantic import BaseModel, Field, computed_field

from handfast.contracts.contract import Contract
from handfast.contracts.exceptions import ContractRefused
from handfast.contracts.schedule import Missed, Overlap, Schedule
from handfast.core.snapshot import Party
from handfast.registry.fit import NO_CONVERTER, Misfit


class Affected(BaseModel, frozen=True):
    agent: str
    team: str | None

    @classmethod
    def of(cls, who: Party | Contract) -> Affected:
        return cls(agent=who.name, team=who.owner)

    def __str__(self) -> str:
        return f"{self.agent} (team {self.team})" if self.team else self.agent


class Finding(BaseModel):
    id: str
    """What a project's settings name to accept it."""
    verdict: str
    """breaking, lossy, unproven or warning."""
    agent: str
    """The checked agent that it is about."""
    message: str
    fix: str
    note: str | None = None
    """If the other side is in no current contract, this says why it still counts."""
    affects: list[Affected] = []
    event: str | None = None
    path: str | None = None
    example: Any = None
    changes: str | None = None
    """The class keywords that were checked to fix it."""
    accepted: str | None = None
    """The reason given for it."""
    stops: Literal["any start", "a change", "only CI"] = Field(default="any start", exclude=True)
    """This is what it stops on a live mesh. A first start, a restart and a rollback are not "a change"."""
    can_be_accepted: bool = Field(default=True, exclude=True)
    is_a_cause: bool = Field(default=False, exclude=True)
    """Other findings may follow from this one, so it is listed first."""

    @property
    def blocks(self) -> bool:
        return self.verdict != "warning" and self.accepted is None

    def as_known(self) -> None:
        """Make this a warning, since the checked change does not bring it about."""
        self.verdict, self.message = "warning", f"{self.message} This is so already."


class Upcoming(BaseModel):
    """The schedule of an agent or a flow, and its next three times in its own time zone."""

    agent: str
    cron: str
    timezone: str
    overlap: Overlap
    missed: Missed
    next: list[datetime]

    @classmethod
    def of(cls, agent: str, schedule: Schedule, now: datetime) -> Upcoming:
        return cls(agent=agent, next=schedule.next_times(now), **dict(schedule))

    @property
    def spoken_times(self) -> list[str]:
        return [f"{time:%a %Y-%m-%d %H:%M}" + (f":{time:%S}" if time.second else "") for time in self.next]

    def __str__(self) -> str:
        times = ", ".join(self.spoken_times)
        return f"{self.agent} runs next at {times} ({self.timezone}), with overlap {self.overlap}."


class Report(BaseModel):
    findings: list[Finding] = []
    changed: list[str] = []
    """The checked agents whose contracts differ from the baseline's."""
    order: list[str] = []
    """If it matters: these agents are to be deployed in this order."""
    schedules: list[Upcoming] = []
    """The schedules of the checked agents."""

    @computed_field  # type: ignore[prop-decorator]
    @property
    def ok(self) -> bool:
        return not any(finding.blocks for finding in self.findings)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def change(self) -> Literal["compatible", "unproven", "needs a converter", "breaking"]:
        blocking = [finding for finding in self.findings if finding.blocks]
        if proven := [finding for finding in blocking if finding.verdict != "unproven"]:
            return "needs a converter" if all(one.changes for one in proven) else "breaking"
        return "unproven" if blocking else "compatible"

    def accepting(self, reasons: Mapping[str, str]) -> Report:
        findings = [
            finding.model_copy(update={"accepted": reasons.get(finding.id)}) if finding.can_be_accepted else finding
            for finding in self.findings
        ]
        return self.model_copy(update={"findings": findings})

    def __str__(self) -> str:
        return "\n".join(line for finding in self.findings if finding.blocks for line in lines_of(finding))


def refusal(report: Report) -> ContractRefused:
    return ContractRefused(f"this deploy would break the mesh, so it takes no traffic.\n{report}")


def lines_of(finding: Finding) -> list[str]:
    lines = [f"{finding.verdict}: {finding.message}"]
    if finding.affects:
        lines.append(f"  affects: {', '.join(map(str, finding.affects))}")
    if finding.example is not None:
        lines.append(f"  example: {json.dumps(finding.example, ensure_ascii=False)[:500]}")
    lines.append(f"  accepted: {finding.accepted}" if finding.accepted else f"  fix: {finding.fix}")
    if finding.note and finding.blocks:
        lines.append(f"  note: {finding.note}")
    if finding.blocks and finding.can_be_accepted:
        lines.append(f"  id: {finding.id}")
    return lines


def misfit_id(misfit: Misfit, event_type: str, reader: str) -> str:
    word = NO_CONVERTER if misfit.kind == NO_CONVERTER else misfit.verdict
    return ":".join(filter(None, [word, event_type, misfit.path, reader]))
