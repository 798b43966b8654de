"""What the gate says."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any, Literal

from pydantic import BaseModel, Field, computed_field

from handfast.contracts.contract import Contract
from handfast.core.snapshot import Party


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
    affects: list[Affected] = []
    event: str | None = None
    path: str | None = None
    example: Any = None
    changes: str | None = None
    """The class keywords that were checked to fix it."""
    accepted: str | None = None
    """The reason given for it."""
    stops_a_start: bool = Field(default=True, exclude=True)

    @property
    def blocks(self) -> bool:
        return self.verdict != "warning" and self.accepted is None


class Report(BaseModel):
    findings: list[Finding] = []
    changed: list[str] = []
    """The checked agents whose contracts differ from the baseline's."""
    order: list[str] = []
    """If it matters: these agents are to be deployed in this order."""

    @computed_field  # type: ignore[prop-decorator]
    @property
    def ok(self) -> bool:
        return not any(finding.blocks for finding in self.findings)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def change(self) -> Literal["compatible", "needs a converter", "breaking"]:
        blocking = [finding for finding in self.findings if finding.blocks]
        return (
            "breaking"
            if not all(one.changes for one in blocking)
            else "needs a converter"
            if blocking
            else "compatible"
        )

    def accepting(self, reasons: Mapping[str, str]) -> Report:
        findings = [finding.model_copy(update={"accepted": reasons.get(finding.id)}) for finding in self.findings]
        return self.model_copy(update={"findings": findings})

    def __str__(self) -> str:
        return "\n".join(line for finding in self.findings if finding.blocks for line in lines_of(finding))


def lines_of(finding: Finding) -> list[str]:
    lines = [f"{finding.verdict}: {finding.message}"]
    if finding.affects:
        lines.append(f"  affects: {', '.join(map(str, finding.affects))}")
    if finding.example is not None:
        lines.append(f"  example: {json.dumps(finding.example, ensure_ascii=False)[:500]}")
    lines.append(f"  accepted: {finding.accepted}" if finding.accepted else f"  fix: {finding.fix}")
    return lines + [f"  id: {finding.id}"] * finding.blocks
