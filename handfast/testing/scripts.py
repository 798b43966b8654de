"""A model that says what a test tells it to."""

from __future__ import annotations

import dataclasses
from collections.abc import Awaitable, Callable
from typing import Any

import pydantic_core

from handfast.agents.llm.wire import Completion, Request, ToolRequest
from handfast.contracts.errors import AgentError, LlmNotConfigured


def tool_call(tool: str, /, **arguments: Any) -> Completion:
    """A reply in which the model calls a tool."""
    return Completion(
        tool_calls=[ToolRequest(id="call", name=tool, arguments=pydantic_core.to_json(arguments).decode())]
    )


class Script:
    """Replies, in order: text, a value to send as JSON, a `tool_call`, an error to raise, or a function of the request.

    A word counts as a token.
    """

    default_model: str | None = "scripted"

    def __init__(self, *replies: Any) -> None:
        self.replies = list(replies)
        self.requests: list[Request] = []

    async def complete(self, request: Request, on_text: Callable[[str], Awaitable[None]]) -> Completion:
        self.requests.append(dataclasses.replace(request, messages=list(request.messages)))
        if not self.replies:
            raise LlmNotConfigured(f"the test has scripted no reply for request {len(self.requests)}. Add one")
        reply = self.replies.pop(0)
        reply = reply(request) if callable(reply) else reply
        if isinstance(reply, AgentError):
            raise reply
        if not isinstance(reply, Completion):
            reply = Completion(text=reply if isinstance(reply, str) else pydantic_core.to_json(reply).decode())
        await on_text(reply.text)
        asked = sum(len(str(message.get("content")).split()) for message in request.messages)
        return reply.model_copy(update={"input_tokens": asked, "output_tokens": len(reply.text.split())})

    async def close(self) -> None:
        pass
