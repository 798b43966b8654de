"""A call of a registered agent. The node fails with the agent's own code."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal

from handfast.contracts.errors import CallFailed, Failure, Passed
from handfast.contracts.schemas import Schema
from handfast.coordinator.flows.nodes.base import Node, Part, Performance

if TYPE_CHECKING:
    from handfast.coordinator.flows.typing import Typing


class AgentParams(Part, frozen=True):
    agent: str
    input: Any


class AgentNode(Node, frozen=True):
    type: Literal["agent"]
    params: AgentParams

    def templates(self) -> dict[str, Any]:
        return {"input": self.params.input}

    def typed(self, typing: Typing) -> Schema:
        return typing.calls(self.params.agent, self.params.input)

    async def perform(self, given: Performance) -> Any:
        try:
            event = given.lookup("event")
            return await given.context.call(self.params.agent, event, returns=given.returns, within=self.timeout)
        except CallFailed as error:
            raise Passed(Failure.of_called_agent(error).prefixed(f"{self.params.agent}: ")) from None
