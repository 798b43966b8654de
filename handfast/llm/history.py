"""A conversation's history: the records that are stored as it happens, and the messages that the model is sent.

When the messages outgrow the context budget, `History` chooses which of them to summarise. Nothing here does I/O.
"""

from __future__ import annotations

import json
from typing import Any

from pydantic import BaseModel

from handfast.llm.wire import Completion, Message, size, without_images

TURN, TOOL = "turn", "tool"
BYTES_IN_A_TOKEN = 3
"""A cautious average."""
_INSTRUCTION = (
    "Summarise this part of a conversation briefly. Keep every fact, number, name, tool result and open task."
)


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


class History:
    def __init__(self, messages: list[Message]) -> None:
        self.messages = list(messages)
        # Instructions, and the request that is being worked on, are never summarised.
        asked = [message for message in messages if message["role"] == "user"][-1:]
        self._kept = {id(message) for message in messages if message["role"] in ("system", "developer")} | set(
            map(id, asked)
        )
        self._summary: Message | None = None

    def overflow(self, budget: int) -> int:
        """How many of the oldest messages to summarise now. 0 if they fit, or nothing can be done."""
        if size(without_images(self.messages)[0]) <= budget * BYTES_IN_A_TOKEN:
            return 0
        older, count, taken = self._older(), 0, 0
        for position, message in enumerate(without_images(older)[0]):
            is_boundary = message["role"] != "tool"  # A tool's result stays with the request for it.
            if (
                is_boundary
                and count > (older[0] is self._summary)
                and taken + size(message) > budget * BYTES_IN_A_TOKEN
            ):
                break
            count, taken = position + 1, taken + size(message)
        return 0 if older[:count] == [self._summary] else count

    def request_for_summary(self, count: int, budget: int) -> list[Message]:
        lines = (json.dumps(message, ensure_ascii=False) for message in without_images(self._older()[:count])[0])
        text = "\n".join(lines)[: budget * BYTES_IN_A_TOKEN]
        return [{"role": "system", "content": _INSTRUCTION}, {"role": "user", "content": text}]

    def summarise(self, count: int, summary: str) -> None:
        if gone := [id(message) for message in self._older()[:count]]:
            self._summary = {"role": "user", "content": f"A summary of the conversation so far: {summary}"}
            replaced = (self._summary if id(message) == gone[0] else message for message in self.messages)
            self.messages = [message for message in replaced if id(message) not in gone]

    def _older(self) -> list[Message]:
        """All that may be summarised: not the latest exchange, which the model has yet to answer."""
        latest = max(position for position, message in enumerate(self.messages) if message["role"] != "tool")
        return [message for message in self.messages[:latest] if id(message) not in self._kept]
