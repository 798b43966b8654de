"""The nodes that have effects, with the node that takes their effect back if the run is cancelled."""

from __future__ import annotations

from typing import Annotated

from pydantic import Field

from handfast.flows.nodes.agent import AgentNode
from handfast.flows.nodes.base import Node
from handfast.flows.nodes.http import HttpNode

_Undo = Annotated[AgentNode | HttpNode, Field(discriminator="type")]


class UndoableAgentNode(AgentNode, frozen=True):
    undo: _Undo | None = None
    """What to do if the run is cancelled after this node has succeeded. It can refer to this node's output."""

    def undone_by(self) -> Node | None:
        return self.undo


class UndoableHttpNode(HttpNode, frozen=True):
    undo: _Undo | None = None
    """What to do if the run is cancelled after this node has succeeded. It can refer to this node's output."""

    def undone_by(self) -> Node | None:
        return self.undo
