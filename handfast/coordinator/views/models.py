"""What readers are told about agents and runs. The CLI's `--json` prints these models."""

from __future__ import annotations

from datetime import UTC, datetime
from typing import Any, Literal

from pydantic import BaseModel

from handfast.contracts import jsontext
from handfast.core.run import Status
from handfast.llm.history import ToolCall


class AgentView(BaseModel):
    name: str
    formerly: list[str]
    """The other names by which it can be called."""
    owner: str
    kind: Literal["agent", "join", "flow"]
    description: str
    contract: str
    input: str
    gathers: list[str]
    outputs: list[str]
    emits: list[str]
    """Those of the outputs that it sends with `ctx.emit`."""
    fallbacks: list[str]
    calls: list[str]
    """The agents that its nodes call, or that `calls=` declares."""
    errors: list[str]
    subscribed: bool
    retired: bool
    replicas: int
    """How many are alive."""
    backlog: int
    """The work that is queued or running. Steps that wait for a retry, a fallback or a person are not in it."""
    breaker: Literal["open", "closed"] | None
    next_trial: datetime | None


class UseView(BaseModel):
    """This view describes a call, a read or a published model that no contract declares."""

    id: str
    """This is what `handfast retire` takes."""
    name: str
    """This is the agent's name, or the client's."""
    program: str | None
    kind: Literal["reads", "calls", "publishes"]
    agent: str | None
    """This is the agent that is called."""
    types: list[str]
    first_used: datetime
    last_used: datetime
    """This is renewed every ten minutes at most."""
    protected_until: datetime | None
    """This is None for an agent's use, which counts until it is replaced or retired."""


class EventView(BaseModel):
    id: str
    type: str
    version: int
    agent: str | None
    """Who produced it; None if it was published from outside."""
    time: datetime
    data: Any


class Moment(BaseModel):
    """Something that happened to a step on its way."""

    what: str
    """retry, fallback, escalation, undo, expired, decision, failed, redrive or stopped."""
    time: datetime
    code: str | None = None
    reason: str | None = None
    note: str | None = None
    to: str | None = None
    """The fallback, or the group that was asked."""
    until: datetime | None = None
    escalation: str | None = None
    action: str | None = None
    by: str | None = None


class Text(BaseModel):
    """A piece of what a model is saying."""

    agent: str
    step: str
    text: str


class Usage(BaseModel):
    requests: int
    input_tokens: int
    output_tokens: int
    cost: float | None
    """Of the requests to models that have a price."""
    unpriced_requests: int
    models: list[str] = []
    """The language models that answered, as their providers name them."""


class CallView(BaseModel):
    id: str
    agent: str
    """For an approval, the agent that asks."""
    kind: Literal["call", "approval"]
    node: str | None = None
    """Set if it is a node of a flow."""
    round: int | None = None
    """For a node, the round of its cycle. A node that is on no cycle has only round 1."""
    index: int | None = None
    """For the body of a loop, the index of the item."""
    status: str
    code: str | None
    history: list[Moment]


class Crossing(BaseModel):
    to: str
    taken: bool
    why: str


class PathEntry(BaseModel):
    """One visit of a flow's node."""

    node: str
    round: int = 1
    status: Literal["waiting", "completed", "failed", "cancelled"]
    code: str | None = None
    edges: list[Crossing] = []


class Reopened(BaseModel):
    run_id: str
    agent: str
    code: str | None


class StepView(BaseModel):
    id: str
    agent: str
    status: Literal["waiting", "completed", "failed", "cancelled"]
    input: str
    """The id of the event that it answers."""
    output: str | None = None
    """The type of the event that it returned."""
    events: list[str] = []
    """The ids of the events that it returned and emitted."""
    started: datetime
    gathered: list[str] = []
    """For a join, the ids of the events that it chose besides its trigger."""
    duration: float
    """Seconds from its input to its outcome, or until now."""
    attempts: int = 0
    """How many have ended, since the last redrive."""
    answered_by: str | None = None
    """The fallback or the person whose answer it adopted."""
    history: list[Moment] = []
    calls: list[CallView] = []
    tool_calls: list[ToolCall] = []
    path: list[PathEntry] = []
    """For a flow, the nodes that it has visited so far."""
    usage: Usage | None = None
    """With that of its fallbacks and of the agents that it called."""
    code: str | None = None
    reason: str | None = None
    detail: dict[str, Any] | None = None
    undoes: str | None = None
    """If this step is an undo, the id of the step or call that it takes back."""
    node: str | None = None
    """For the undo of a flow's node, that node."""
    absorbed: bool = False
    """It failed, and a join did without it."""
    replicas: int | None = None
    """For a waiting step, how many replicas of its agent are alive."""
    wait: str | None = None
    """What it waits for, if not a free slot or its handler: inputs, retry, fallback, escalation, call, approval, nodes,
    thread, order, turn, undos, breaker, or rate_limit, which says only that its agent is at its limit."""
    waits_for: list[str] = []
    """The agents that can still bring a join an input, or the fallback, or the group that was asked.

    For a thread, this says which agent has it, and in which run. For order, it names the step that holds the value, and
    for undos, the agents whose steps have to finish or to be undone first."""
    behind: str | None = None
    """For order, the id of the run whose step holds the value."""
    deadline: datetime | None = None
    """When that wait ends."""


class RunSummary(BaseModel):
    run_id: str
    type: str
    status: Status
    started: datetime
    duration: float
    waiting_on: list[str]
    codes: list[str]
    """The codes of the failures that count against the run."""
    labels: dict[str, str]


class ListedRun(RunSummary):
    position: int
    """Its place in the list, from which the next page goes on."""


class RunView(RunSummary):
    metadata: dict[str, Any]
    called: str | None
    """The agent that the run is a call of."""
    published_by: str | None
    """Whom a gateway authenticated."""
    trace_id: str | None
    cancellation: Moment | None
    usage: Usage | None
    usage_by_agent: dict[str, Usage]
    token_budget: int | None
    steps: list[StepView]
    events: list[EventView]


class Answer(BaseModel):
    """What an agent that was called returned. Both are None if it returned nothing."""

    type: str | None
    data: Any


class Part(BaseModel):
    """What a step, or one that was taken for it, received and produced."""

    id: str
    agent: str
    kind: Literal["step", "fallback", "call", "node", "approval", "undo"]
    node: str | None
    round: int | None = None
    index: int | None = None
    status: str
    inputs: list[EventView]
    outputs: list[EventView]


class StepDetail(BaseModel):
    parts: list[Part]
    """The step itself comes first."""
    said: list[Text]
    """What models answered."""


def to_json(value: Any, **options: Any) -> str:
    """Views as JSON. Unlike Pydantic's own, this carries any text, even half a surrogate pair."""
    return jsontext.as_text(
        value, default=lambda one: vars(one) if isinstance(one, BaseModel) else one.isoformat(), **options
    )


def moment(timestamp: float) -> datetime:
    return datetime.fromtimestamp(timestamp, UTC)


def parsed(data: bytes) -> Any:
    """JSON as a value. Anything else is kept and shown as text."""
    try:
        return jsontext.loads(data, allow_inf_nan=False)
    except ValueError:
        return data.decode(errors="backslashreplace")
