"""What is stored of a conversation, as it happens."""

from __future__ import annotations

from typing import Any

from pydantic import BaseModel

from handfast.agents.llm.wire import Completion

TURN, TOOL = "turn", "tool"


class ModelTurn(Completion):
    model: str
    attempt: str
    summarises: int = 0
    """If it is a summary, how many messages it stands for."""


class ToolCall(BaseModel):
    """A tool call as the runtime made or refused it, which may not be what the model says."""

    tool: str
    arguments: Any
    result: str | None = None
    error: str | None = None
