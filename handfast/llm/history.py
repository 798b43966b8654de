"""This module defines a conversation's stored records, and the list of messages that the language model is sent.

When the messages outgrow the context budget, `History` chooses which of them to summarise. Nothing here does I/O.
"""

from __future__ import annotations

import json
from typing import Any

from pydantic import BaseModel

from handfast.llm.wire import Completion, Message, size, without_images

BYTES_IN_A_TOKEN = 3
"""This is a cautious average, which tends to overestimate the number of tokens."""
_INSTRUCTION = (
    "Summarise this part of a conversation briefly. Keep every fact, number, name, tool result and open task."
)


class ModelTurn(Completion):
    """A model turn is one completion as it is stored, with the language model and the attempt that produced it."""

    model: str
    attempt: str
    summarises: int = 0
    """If the turn is a summary, this is the number of messages that it replaces."""


class ToolCall(BaseModel):
    """This records a tool call as the runtime made or refused it, which may differ from what the model claims."""

    tool: str
    arguments: Any
    result: str | None = None
    error: str | None = None


class History:
    """A history holds the messages for the next request, and replaces the oldest with a summary when asked to."""

    def __init__(self, messages: list[Message]) -> None:
        self.messages = list(messages)
        # Instructions, and the request that is being worked on, are never summarised.
        asked = [message for message in messages if message["role"] == "user"][-1:]
        self._kept = {id(message) for message in messages if message["role"] in ("system", "developer")} | set(
            map(id, asked)
        )
        self._summary: Message | None = None

    def overflow(self, budget: int) -> int:
        """Return how many of the oldest messages to summarise, or 0 if they fit or none can be summarised."""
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
        """Return the messages that may be summarised. The latest exchange, which awaits an answer, is left out."""
        latest = max(position for position, message in enumerate(self.messages) if message["role"] != "tool")
        return [message for message in self.messages[:latest] if id(message) not in self._kept]
