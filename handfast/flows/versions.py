"""One version of a flow, ready to run: its graph, and an agent for the flow and for each node that is a step."""

from __future__ import annotations

import copy
import functools
import json
import operator
import os
import types
from collections.abc import Awaitable, Callable
from typing import Any

from pydantic import ConfigDict

from handfast.agents.agent import Agent, agent
from handfast.agents.context import Context
from handfast.contracts.contract import Contract, ErrorSpec, EventSpec
from handfast.contracts.errors import FlowError
from handfast.contracts.events import Event
from handfast.contracts.exceptions import listed
from handfast.contracts.schema import documents
from handfast.flows import templates
from handfast.flows.check.types import plain_spec
from handfast.flows.format.document import Document
from handfast.flows.format.graph import Graph
from handfast.flows.nodes.agent import AgentNode
from handfast.flows.nodes.base import Node, NodeContext
from handfast.flows.nodes.loop import Loop
from handfast.flows.nodes.wait import WaitNode

VALUES = plain_spec("handfast.node.values", {"type": "object"})
"""What a node's step is given, unless it calls an agent: the value of each of its expressions."""


def model_of(spec: EventSpec) -> type[Event]:
    """An event model that holds any JSON object that the spec's schema accepts, as it is."""
    return _model(spec.name, spec.version, json.dumps(spec.accepts))


@functools.lru_cache(maxsize=2000)
def _model(name: str, version: int, schema_text: str) -> type[Event]:
    schema = json.loads(schema_text)
    problems_of = documents.checker(schema)

    def model_post_init(self: Event, _: Any) -> None:
        if problems := problems_of(self.model_extra):
            raise ValueError(listed(problems))

    body = {
        "model_config": ConfigDict(extra="allow"),
        "model_post_init": model_post_init,
        "__get_pydantic_json_schema__": classmethod(lambda *_: copy.deepcopy(schema)),
        "__module__": __name__,
    }
    return types.new_class(
        "Data", (Event,), {"name": name, "version": version}, lambda namespace: namespace.update(body)
    )


def agent_for(
    contract: Contract, handler: Callable[[Any, Context], Awaitable[Any]], concurrency: int
) -> Agent[..., Any]:
    """An agent whose contract is given, and not derived from a signature."""

    async def handle(event: Any, ctx: Context) -> Any:
        return await handler(event, ctx)

    handle.__annotations__ = {"event": model_of(contract.input), "ctx": Context, "return": returns_of(contract)}
    options: Any = {"reads": [model_of(spec) for spec in contract.context if spec.name != contract.input.name]}
    made = agent(
        owner=contract.owner, name=contract.name, concurrency=concurrency, timeout=contract.timeout, **options
    )(handle)
    made._contract = contract
    return made


def returns_of(contract: Contract) -> Any:
    return functools.reduce(
        operator.or_, [*map(model_of, contract.outputs), *[types.NoneType] * contract.may_return_none]
    )


def lookup_in(values: Event) -> templates.Lookup:
    def lookup(expression: str) -> Any:
        if not (named := templates.outside(expression)):
            return (values.model_extra or {})[expression]
        if not (value := os.environ.get(named[2], "").strip()):
            raise FlowError(f"{expression} is not set. Give the flow's service the environment variable {named[2]}")
        return value

    return lookup


class Version:
    def __init__(self, contract: Contract) -> None:
        assert contract.flow
        self.contract, self.flow = contract, contract.flow
        self.document = Document.model_validate(contract.flow.document)
        self.graph = Graph(self.document)

    def step_of(self, name: str) -> Node:
        node = self.graph.nodes[name]
        return node.params.do if isinstance(node, Loop) else node

    @functools.cache  # noqa: B019
    def node_contract(self, name: str) -> Contract:
        node, call = self.step_of(name), self.flow.calls.get(name)
        if call:
            outputs = call.reads
        elif isinstance(node, WaitNode) and node.params.event:
            outputs = tuple(spec for spec in self.contract.context if spec.name == node.params.event)
        else:
            outputs = (plain_spec("handfast.node.output", self.flow.outputs[name]),)
        return Contract(
            name=self.contract.name,
            owner=self.contract.owner,
            input=plain_spec(call.sends.name, {"type": "object"}, call.sends.version) if call else VALUES,
            outputs=outputs,
            may_return_none=bool(call and call.may_return_none),
            errors=tuple(ErrorSpec(code=code, ladder=ladder) for code, ladder in node.ladders().items()),
            timeout=None if call or node.waits_long else node.timeout,
            retries_by_default=not (call or node.waits_long),  # An agent that it calls has done so already.
        )

    def node_agent(self, name: str) -> Agent[..., Any]:
        node, contract = self.step_of(name), self.node_contract(name)

        async def perform(given: Event, ctx: Context) -> Any:
            lookup = {"event": given}.__getitem__ if isinstance(node, AgentNode) else lookup_in(given)
            return await node.perform(NodeContext(ctx, lookup, returns_of(contract), self.document.hosts))

        return agent_for(contract, perform, self.document.concurrency)
