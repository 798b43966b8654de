"""The format of a flow. It holds no layout, and `handfast schema` prints its JSON Schema."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import Field, ValidationError, ValidationInfo, model_validator

from handfast.contracts.declarations import AGENT_NAME
from handfast.contracts.exceptions import field_path, listed
from handfast.contracts.schedule import Missed, Overlap, cron_of
from handfast.flows.format.source import FlowInvalid, Source
from handfast.flows.nodes.approval import Approval
from handfast.flows.nodes.base import Ladders, Limit, NamedType, Part, one_or_more
from handfast.flows.nodes.condition import Condition
from handfast.flows.nodes.llm import LlmNode
from handfast.flows.nodes.loop import Loop
from handfast.flows.nodes.output import Output
from handfast.flows.nodes.transform import Transform
from handfast.flows.nodes.undoable import UndoableAgentNode, UndoableHttpNode
from handfast.flows.nodes.wait import WaitNode
from handfast.flows.templates import Place

AnyNode = UndoableAgentNode | LlmNode | UndoableHttpNode | Transform | Condition | Loop | Approval | WaitNode | Output
MOST_NODES = 1000
_AgentName = Annotated[str, Field(pattern=f"^{AGENT_NAME}$")]


class Edge(Part, frozen=True):
    """Plain, or with one of condition, default and error. Every edge that applies is taken."""

    source: str = Field(alias="from")
    to: str
    condition: str | None = Field(default=None, min_length=1)
    default: bool = False
    """Taken if the node succeeded and none of its conditions held."""
    error: str | None = Field(default=None, min_length=1)
    """Taken if the node failed with this code. "*" stands for any code that has no edge of its own."""

    @model_validator(mode="after")
    def _one_kind(self) -> Edge:
        if (self.condition is not None) + self.default + (self.error is not None) > 1:
            raise ValueError("an edge has at most one of condition, default and error")
        return self

    @property
    def label(self) -> str:
        return self.condition or ("otherwise" if self.default else f"on {self.error}" if self.error else "")


class Shared(Part, frozen=True):
    reducer: Literal["append", "merge"] | None = None
    """Needed if more than one node writes the field."""
    initial: Any = None

    @model_validator(mode="after")
    def _starts_right(self) -> Shared:
        if self.reducer and not isinstance(self.initial, (list if self.reducer == "append" else dict, type(None))):
            raise ValueError("initial must be a list for append, and a mapping for merge")
        return self


class Schedule(Part, frozen=True):
    cron: str
    timezone: str
    missed: Missed = "latest"
    """Which of the ticks that passed while no replica was running are published."""
    overlap: Overlap = "allow"
    """What becomes of a tick while the flow is still at work on an earlier one."""

    @model_validator(mode="after")
    def _can_tick(self, info: ValidationInfo) -> Schedule:
        cron = cron_of(self.cron, self.timezone)
        if isinstance(info.context, Source):  # It is not a version that the registry has already.
            cron.refuse_long_steps()
        return self


class Document(Part, frozen=True, title="handfast flow"):
    version: Literal[1]
    """Of the format."""
    id: _AgentName
    owner: str = Field(pattern=r"^[^\x00-\x1f]+$")
    description: str = ""
    formerly: Annotated[list[_AgentName], one_or_more(_AgentName)] = []
    """The flow or agent that this one takes over, under another id or from another team."""
    input: NamedType
    output: NamedType
    schemas: dict[str, dict[str, Any]] = {}
    """JSON Schemas for event types that no agent declares."""
    nodes: list[Annotated[AnyNode, Field(discriminator="type")]] = Field(min_length=1, max_length=MOST_NODES)
    """The flow starts at the first."""
    edges: list[Edge] = Field(default=[], max_length=10 * MOST_NODES)
    state: dict[str, Shared] = {}
    hosts: list[str] = []
    """The hosts, with any port, that event data may choose for an http node."""
    max_steps: int | None = Field(default=None, ge=1, le=100_000)
    """How many nodes one run may run. A flow with a cycle needs it."""
    timeout: Limit | None = None
    errors: Ladders = {}
    concurrency: int = Field(default=32, ge=1)
    ordered_by: str | None = None
    """A field of the input. The flow runs for one value of it at a time, in the order of the log."""
    schedule: Schedule | None = None
    expose: bool = False
    """Offer it as an MCP tool and as an A2A agent."""

    def data(self) -> dict[str, Any]:
        return self.model_dump(mode="json", by_alias=True, exclude_defaults=True)


def parse(source: Source) -> Document:
    if not isinstance(source.data, dict):
        raise FlowInvalid(f"{source.name}:1: a flow is a mapping with version, id, owner, input, output and nodes.")
    try:
        return Document.model_validate(source.data, context=source)
    except ValidationError as error:
        problems = []
        for problem in error.errors():
            place = _place(problem["loc"], source.data)
            is_extra = problem["type"] == "extra_forbidden"
            message = "is not a key here" if is_extra else problem["msg"].removeprefix("Value error, ")
            if "@" in str(problem.get("ctx", {}).get("pattern")):
                message = "must be an event type with an optional version, such as claim.extracted or claim.extracted@2"
            within_the_node = place[2:] if place[:1] == ("nodes",) else ()
            problems.append(f"{source.at(place)} {field_path(within_the_node or place)}: {message}")
        raise FlowInvalid(listed(problems, "\n")) from None


def _place(location: Place, data: Any) -> Place:
    """Pydantic's location, less the tag that it adds for a node's type."""
    place: list[str | int] = []
    is_tag_next = False
    for key in location:
        if is_tag_next and isinstance(data, dict) and data.get("type") == key:
            is_tag_next = False
            continue
        place.append(key)
        data = data.get(key) if isinstance(data, dict) else data[key] if isinstance(data, list) else None  # type: ignore[index]
        is_tag_next = True
    return tuple(place)
