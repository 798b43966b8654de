"""What readers are told about agents and runs. The CLI's `--json` prints these models."""

from __future__ import annotations

from collections import Counter
from datetime import UTC, datetime
from typing import Any, Literal

import pydantic_core
from pydantic import BaseModel

from handfast.agents.outcomes import failure_of
from handfast.bus.facts import LATER, ROOT, Fact
from handfast.bus.log import Log
from handfast.coordinator.gather import due, gather
from handfast.coordinator.tree import Status, Step, Tree


class AgentView(BaseModel):
    name: str
    owner: str
    kind: Literal["agent", "join"]
    description: str
    contract: str
    input: str
    gathers: list[str]
    outputs: list[str]
    errors: list[str]
    subscribed: bool
    retired: bool
    replicas: int
    """How many are alive."""
    backlog: int


class EventView(BaseModel):
    id: str
    type: str
    version: int
    agent: str | None
    """Who produced it; None if it was published from outside."""
    time: datetime
    data: Any


class StepView(BaseModel):
    id: str
    agent: str
    status: Literal["waiting", "completed", "failed"]
    input: str
    """The id of the event that it answers."""
    output: str | None = None
    """The type of the event that it returned."""
    events: list[str] = []
    """The ids of the events that it returned and emitted."""
    duration: float
    """Seconds from its input to its outcome, or until now."""
    code: str | None = None
    reason: str | None = None
    detail: dict[str, Any] | None = None
    absorbed: bool = False
    """It failed, and a join did without it."""
    replicas: int | None = None
    """For a waiting step, how many replicas of its agent are alive."""
    waits_for: list[str] = []
    """For a join that is gathering, the agents whose steps can still bring an input."""
    deadline: datetime | None = None


class RunSummary(BaseModel):
    run_id: str
    type: str
    status: Status
    started: datetime
    duration: float
    waiting_on: list[str]
    codes: list[str]
    """The codes of the failures that count against the run."""


class RunView(RunSummary):
    metadata: dict[str, Any]
    steps: list[StepView]
    events: list[EventView]


async def summarise(log: Log, tree: Tree, now: float, alive: Counter[str]) -> RunSummary:
    assert tree.root
    open_steps = [step for step in tree.steps if step.is_open()]
    # A live join that waits for others is not itself what the run is waiting on.
    waiting_on = {step.agent for step in open_steps if not (alive[step.agent] and _awaited(step, tree))}
    return RunSummary(
        run_id=await log.run_id(tree.root),
        type=tree.root.address.label,
        status=tree.status,
        started=moment(tree.root.at),
        duration=round((now if open_steps else tree.facts[-1].at) - tree.root.at, 6),
        waiting_on=sorted(waiting_on or {step.agent for step in open_steps}),
        codes=list(dict.fromkeys(step.journal[-1].attributes.get("code", "?") for step in tree.failures)),
    )


async def describe(log: Log, tree: Tree, now: float, alive: Counter[str], *, data: bool) -> RunView:
    assert tree.root
    metadata = _parsed((await log.attribute(tree.root, "metadata") or "{}").encode())
    return RunView(
        **dict(await summarise(log, tree, now, alive)),
        metadata=metadata if isinstance(metadata, dict) else {},
        steps=[await _step(log, step, tree, now, alive) for step in tree.steps],
        events=[await _event(log, fact, data) for fact in tree.events.values()],
    )


def moment(timestamp: float) -> datetime:
    return datetime.fromtimestamp(timestamp, UTC)


def _awaited(step: Step, tree: Tree) -> list[str]:
    spec = tree.join_of(step)
    if spec is None or step.journal:
        return []
    return sorted({other.agent for one in gather(spec, step, tree) if not one.settled for other in one.awaited})


async def _step(log: Log, step: Step, tree: Tree, now: float, alive: Counter[str]) -> StepView:
    outcome = step.outcome
    view = StepView(
        id=step.id,
        agent=step.agent,
        status="waiting" if step.is_open() else "failed" if step.failed else "completed",
        input=step.cause.address.step,
        output=outcome.address.label if outcome and outcome.address.is_event else None,
        events=[event.address.step for event in step.events],
        duration=round((outcome.at if outcome else now) - step.cause.at, 6),
    )
    if step.is_open():
        view.replicas, view.waits_for = alive[step.agent], _awaited(step, tree)
        if (spec := tree.join_of(step)) and not step.journal:
            view.deadline = moment(due(spec, step))
    elif outcome and step.failed:
        failure = await failure_of(log, outcome)
        view.code, view.reason, view.detail = failure.code, failure.reason, failure.detail
        view.absorbed = step in tree.absorbed
    return view


async def _event(log: Log, fact: Fact, with_data: bool) -> EventView:
    address = fact.address
    return EventView(
        id=address.step,
        type=address.label,
        version=fact.number("dataversion"),
        agent=None if address.agent in (ROOT, LATER) else address.agent,
        time=moment(fact.at),
        data=_parsed(await log.data(fact)) if with_data else None,
    )


def _parsed(data: bytes) -> Any:
    """JSON as a value. Anything else is kept and shown as text."""
    try:
        return pydantic_core.from_json(data, allow_inf_nan=False)
    except ValueError:
        return data.decode(errors="backslashreplace")
