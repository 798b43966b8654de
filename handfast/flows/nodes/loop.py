"""One node, run for each item of a list. Its output is the list of their outputs, in order."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import Field

from handfast.contracts.schema.json_schema import Schema
from handfast.flows.nodes.base import Node, Part, TypeChecker
from handfast.flows.nodes.llm import LlmNode
from handfast.flows.nodes.transform import Transform
from handfast.flows.nodes.undoable import UndoableAgentNode, UndoableHttpNode

MOST_ITEMS = 10_000


class LoopParams(Part, frozen=True):
    over: Any
    do: Annotated[UndoableAgentNode | LlmNode | UndoableHttpNode | Transform, Field(discriminator="type")]
    """It also has `item` and `index` to refer to."""
    concurrency: int = Field(default=4, ge=1, le=256)


class Loop(Node, frozen=True):
    type: Literal["loop"]
    params: LoopParams
    is_step = False

    def templates(self) -> dict[str, Any]:
        return {"over": self.params.over}

    def typed(self, typing: TypeChecker) -> Schema:
        return {"type": "array", "items": typing.for_each(self.params.over, self.params.do)}
