"""One version of a flow, ready to run: its graph, and an agent for the flow and for each node that is a step."""

from __future__ import annotations

import functools
import operator
import os
import types
from collections.abc import Awaitable, Callable
from typing import Any, NoReturn

from cachetools import LRUCache

from handfast.agents.agent import Agent, agent
from handfast.agents.context import Context
from handfast.contracts import expressions
from handfast.contracts.contract import Contract, ErrorSpec, EventSpec
from handfast.contracts.errors import FlowError
from handfast.contracts.events import Event
from handfast.contracts.schema.json_schema import Schema
from handfast.contracts.schema.navigation import record, union
from handfast.flows import templates
from handfast.flows.data import OF_A_NODE, model_of, value_of
from handfast.flows.format.document import Document
from handfast.flows.format.graph import Graph
from handfast.flows.nodes.agent import AgentNode
from handfast.flows.nodes.base import NodeContext
from handfast.flows.nodes.wait import WaitNode
from handfast.flows.shapes import plain_spec
from handfast.telemetry import secrets

VALUES = plain_spec(f"{OF_A_NODE}values", {"type": "object"})
"""What a node's step is given, unless it calls an agent: the value of each of its expressions."""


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
    made.give_contract(contract)
    return made


def returns_of(contract: Contract) -> Any:
    return functools.reduce(
        operator.or_, [*map(model_of, contract.outputs), *[types.NoneType] * contract.may_return_none]
    )


def lookup_in(values: Event) -> templates.Lookup:
    def lookup(expression: str) -> Any:
        if not (named := templates.outside(expression)):
            return value_of(values)[expression]
        if not (value := os.environ.get(named[2], "").strip()):
            raise FlowError(f"{expression} is not set. Give the flow's service the environment variable {named[2]}")
        if named[1] == "secrets":
            secrets.declare(value)
        return value

    return lookup


def flow_agent(contract: Contract) -> Agent[..., Any]:
    """Return the agent that stands for a flow at the gate and in a service. It has no handler."""
    assert contract.flow
    return agent_for(contract, no_handler, Document.model_validate(contract.flow.document).concurrency)


async def no_handler(*_: object) -> NoReturn:
    raise TypeError("this agent has only a contract here, and cannot be called as a function.")


class Version:
    """One flow version, ready to run."""

    def __init__(self, contract: Contract) -> None:
        assert contract.flow
        self.contract, self.flow = contract, contract.flow
        self.document = Document.model_validate(contract.flow.document)
        self.graph = Graph(self.document)
        self._contracts: dict[str, Contract] = {}
        self._agents: dict[str, Agent[..., Any]] = {}
        self._models: dict[str, type[Event]] = {}

    @functools.cached_property
    def agent(self) -> Agent[..., Any]:
        return flow_agent(self.contract)

    def model_of(self, spec: EventSpec) -> type[Event]:
        if spec.digest not in self._models:
            self._models[spec.digest] = model_of(spec)
        return self._models[spec.digest]

    def node_contract(self, name: str) -> Contract:
        """Return the contract of a node that is a step: what it is given, what it answers, and its ladders."""
        if name in self._contracts:
            return self._contracts[name]
        node, call = self.graph.body_of(name), self.flow.calls.get(name)
        is_an_undo = name not in self.graph.nodes
        if call:
            outputs = call.reads
        elif isinstance(node, WaitNode) and node.params.event:
            outputs = tuple(spec for spec in self.contract.context if spec.name == node.params.event_type)
        else:
            outputs = (plain_spec(f"{OF_A_NODE}output", self.flow.outputs[name]),)
        self._contracts[name] = Contract(
            name=self.contract.name,
            owner=self.contract.owner,
            input=plain_spec(call.sends.name, {"type": "object"}, call.sends.version) if call else VALUES,
            outputs=outputs,
            may_return_none=is_an_undo or bool(call and call.may_return_none),
            errors=tuple(ErrorSpec.of(code, ladder) for code, ladder in node.ladders().items()),
            timeout=None if call or node.waits_long else node.timeout,
            retries_by_default=not (call or node.waits_long),  # An agent that the node calls has retried already.
            has_undo=node.undone_by() is not None,
            is_an_undo=is_an_undo,
        )
        return self._contracts[name]

    def _schema_of(self, expression: str) -> Schema:
        try:
            return expressions.schema_of(expression, self._variable)
        except expressions.ExpressionError:
            return {}

    def _variable(self, name: str) -> Schema:
        if name == "input":
            return self.contract.input.accepts
        if name not in self.graph.nodes or self.graph.nodes[name].type == "loop":
            return {}
        if name in self.flow.outputs:
            return record({"output": self.flow.outputs[name]})
        return record({"output": union([spec.accepts for spec in self.node_contract(name).outputs])})

    def node_agent(self, name: str) -> Agent[..., Any]:
        """Return the agent as which the flow runs one of its nodes."""
        node, contract = self.graph.body_of(name), self.node_contract(name)

        async def perform(given: Event, ctx: Context) -> Any:
            lookup = {"event": given}.__getitem__ if isinstance(node, AgentNode) else lookup_in(given)
            return await node.perform(NodeContext(ctx, lookup, returns, self.document.hosts, self._schema_of))

        if name not in self._agents:
            returns = returns_of(contract) if isinstance(node, AgentNode) else model_of(contract.outputs[0])
            self._agents[name] = agent_for(contract, perform, self.document.concurrency)
        return self._agents[name]


_VERSIONS: LRUCache[str, Version] = LRUCache(256)


def version_of(contract: Contract) -> Version:
    if contract.digest not in _VERSIONS:
        _VERSIONS[contract.digest] = Version(contract)
    return _VERSIONS[contract.digest]
