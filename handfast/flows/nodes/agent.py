"""A call of a registered agent. The node fails with the agent's own code."""

from __future__ import annotations

from typing import Any, Literal

from handfast.contracts.errors import CallFailed, Failure, RemoteFailure
from handfast.contracts.schema.json_schema import Schema
from handfast.flows.nodes.base import Node, NodeContext, Part, TypeChecker


class AgentParams(Part, frozen=True):
    agent: str
    input: Any


class AgentNode(Node, frozen=True):
    type: Literal["agent"]
    params: AgentParams

    def templates(self) -> dict[str, Any]:
        return {"input": self.params.input}

    def typed(self, typing: TypeChecker) -> Schema:
        return typing.calls(self.params.agent, self.params.input)

    async def perform(self, given: NodeContext) -> Any:
        try:
            event = given.lookup("event")
            return await given.context.call(self.params.agent, event, returns=given.returns, within=self.timeout)
        except CallFailed as error:
            raise RemoteFailure(Failure.of_called_agent(error).prefixed(f"{self.params.agent}: ")) from None
