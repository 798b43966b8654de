"""A call of a registered agent. The node fails with the agent's own code."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from handfast.contracts.errors import CallFailed, Failure, RemoteFailure
from handfast.contracts.schema.json_schema import Schema
from handfast.flows.nodes.base import NamedType, Node, NodeContext, Part, TypeChecker, one_or_more


class AgentParams(Part, frozen=True):
    agent: str
    input: Any
    sends: NamedType | None = None
    """The event version that the input is written in, such as claim.extracted@1."""
    returns: Annotated[list[NamedType], one_or_more(NamedType)] = []
    """The event versions that the answer is read in."""


class AgentNode(Node, frozen=True):
    type: Literal["agent"]
    params: AgentParams

    def templates(self) -> dict[str, Any]:
        return {"input": self.params.input}

    def typed(self, typing: TypeChecker) -> Schema:
        return typing.calls(self.params.agent, self.params.input, self.params.sends, self.params.returns)

    async def perform(self, given: NodeContext) -> Any:
        try:
            event = given.lookup("event")
            return await given.context.call(self.params.agent, event, returns=given.returns, within=self.timeout)
        except CallFailed as error:
            raise RemoteFailure(Failure.of_called_agent(error).prefixed(f"{self.params.agent}: ")) from None
