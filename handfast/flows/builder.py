"""This module defines `Flow`, which builds in Python the same document that a flow's YAML or JSON file holds."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, Self, TypedDict, Unpack

from pydantic import BaseModel

from handfast.agents.agent import Agent
from handfast.contracts.declarations import Duration, Site
from handfast.contracts.events import Event, type_of
from handfast.flows.format import source
from handfast.flows.format.document import parse

Time = Duration | str
Form = type[BaseModel] | Mapping[str, Any]


class NodeOptions(TypedDict, total=False):
    """These are the keys that a node has beside its `params`, in the form that a flow's file gives them."""

    timeout: Time
    errors: Mapping[str, Sequence[Mapping[str, Any]]]
    set: Mapping[str, Any]
    undo: Mapping[str, Any]


class FlowOptions(TypedDict, total=False):
    """These are the further keys at the top of a flow, in the form that a flow's file gives them."""

    description: str
    formerly: str | Sequence[str]
    schemas: Mapping[str, Mapping[str, Any]]
    state: Mapping[str, Mapping[str, Any]]
    hosts: Sequence[str]
    max_steps: int
    timeout: Time
    errors: Mapping[str, Sequence[Mapping[str, Any]]]
    concurrency: int
    ordered_by: str
    schedule: Mapping[str, str]
    expose: bool


class Flow:
    """This class builds a flow, which is a graph of nodes that runs as one agent.

    Each method that is named after a node type adds a node and returns its id. `edge` and `chain` connect the nodes.
    The flow starts at the first node that was added.
    """

    siblings: frozenset[str] = frozenset()
    """This is as for an agent."""

    def __init__(
        self,
        id: str,
        *,
        owner: str,
        input: str | type[Event],
        output: str | type[Event],
        **options: Unpack[FlowOptions],
    ) -> None:
        self.versions: dict[str, int] = {}
        """This has the event version of each type that was given as a model."""
        head = {"version": 1, "id": id, "owner": owner, "input": self._name(input), "output": self._name(output)}
        site = Site.here()
        self.source = source.Source(
            site.frame.f_code.co_filename, head | {**options, "nodes": [], "edges": []}, {(): site.line}
        )

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """Read a flow from a YAML or JSON file."""
        flow = cls.__new__(cls)
        flow.source, flow.versions = source.read(Path(path)), {}
        return flow

    @property
    def name(self) -> str:
        """This is the flow's id, which is its name as an agent."""
        return parse(self.source).id

    @property
    def owner(self) -> str:
        """This is the team that runs the flow."""
        return parse(self.source).owner

    @property
    def formerly(self) -> tuple[str, ...]:
        """These are the names of the agents that the flow takes over."""
        return tuple(parse(self.source).formerly)

    def document(self) -> dict[str, Any]:
        """Return the document that the flow's YAML or JSON file would hold."""
        return parse(self.source).data()

    def agent(
        self,
        id: str,
        agent: str | Agent[..., Any],
        input: Any,
        *,
        sends: str | None = None,
        returns: str | Sequence[str] | None = None,
        **options: Unpack[NodeOptions],
    ) -> str:
        """Add a node that calls an agent. `sends` and `returns` name event versions, as in `claim.submitted@1`."""
        name = agent if isinstance(agent, str) else agent.name
        return self._node(id, "agent", options, agent=name, input=input, sends=sends, returns=returns)

    def llm(
        self,
        id: str,
        prompt: str,
        *,
        output: Form | None = None,
        system: str | None = None,
        model: str | None = None,
        max_tokens: int | None = None,
        **options: Unpack[NodeOptions],
    ) -> str:
        """Add a node that asks a language model. Its output is `{text}`, or an object that fits `output`."""
        return self._node(
            id, "llm", options, prompt=prompt, output=_schema(output), system=system, model=model, max_tokens=max_tokens
        )

    def http(
        self,
        id: str,
        url: str,
        *,
        method: Literal["GET", "POST", "PUT", "PATCH", "DELETE"] = "GET",
        headers: Mapping[str, str] | None = None,
        query: Mapping[str, Any] | None = None,
        body: Any = None,
        response: Mapping[str, Any] | None = None,
        **options: Unpack[NodeOptions],
    ) -> str:
        """Add a node that sends a request. Its output is `{status, body}`, and `response` is the body's JSON Schema."""
        return self._node(
            id, "http", options, url=url, method=method, headers=headers, query=query, body=body, response=response
        )

    def transform(self, id: str, value: Any, **options: Unpack[NodeOptions]) -> str:
        """Add a node whose output is `value`, with each `{{...}}` in it worked out."""
        return self._node(id, "transform", options, value=value)

    def condition(self, id: str, expression: str, *, error: str | None = None, **options: Unpack[NodeOptions]) -> str:
        """Add a node whose output is true or false. With `error`, it fails with that code instead of giving false."""
        return self._node(id, "condition", options, expression=expression, error=error)

    def loop(
        self, id: str, over: Any, do: Mapping[str, Any], *, concurrency: int = 4, **options: Unpack[NodeOptions]
    ) -> str:
        """Add a node that runs the node `do` for each item of `over`. Its output is the list of results, in order."""
        return self._node(id, "loop", options, over=over, do=do, concurrency=concurrency)

    def approval(
        self,
        id: str,
        to: str,
        *,
        question: str | None = None,
        show: Mapping[str, Any] | None = None,
        form: Form | None = None,
        **options: Unpack[NodeOptions],
    ) -> str:
        """Add a node that asks the group `to`. Its output is the form that a person fills in, or else `{approved}`."""
        return self._node(id, "approval", options, to=to, question=question, show=show, form=_schema(form))

    def wait(
        self,
        id: str,
        *,
        duration: Time | None = None,
        until: str | None = None,
        event: str | type[Event] | None = None,
        **options: Unpack[NodeOptions],
    ) -> str:
        """Add a node that waits for a duration, until a time, or for an event of the run. Give one of the three."""
        return self._node(id, "wait", options, duration=duration, until=until, event=event and self._name(event))

    def output(self, id: str, value: Any) -> str:
        """Add a node that gives the flow's result."""
        return self._node(id, "output", {}, value=value)

    def edge(
        self, source: str, to: str, *, condition: str | None = None, default: bool = False, error: str | None = None
    ) -> None:
        """Connect two nodes. The edge may have a `condition`, be the `default` among those, or be for an `error`."""
        self._add("edges", {"from": source, "to": to, "condition": condition, "default": default, "error": error})

    def chain(self, *nodes: str) -> None:
        """Add an unconditional edge from each node to the next."""
        for earlier, later in itertools.pairwise(nodes):
            self.edge(earlier, later)

    def _node(self, id: str, kind: str, options: NodeOptions, **params: Any) -> str:
        given = {name: value for name, value in params.items() if value is not None or name == "value"}
        self._add("nodes", {"id": id, "type": kind, "params": given, **options})
        return id

    def _add(self, section: str, item: dict[str, Any]) -> None:
        self.source.lines[section, len(self.source.data[section])] = Site.here().line
        self.source.data[section].append(item)

    def _name(self, event: str | type[Event]) -> str:
        if isinstance(event, str):
            return event
        name, version = type_of(event)
        return name if self.versions.setdefault(name, version) == version else f"{name}@{version}"


def _schema(form: Form | None) -> Mapping[str, Any] | None:
    return form.model_json_schema() if isinstance(form, type) else form
