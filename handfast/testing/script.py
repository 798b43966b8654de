"""This module defines `Script`, a language model that gives the replies which a test has written for it."""

from __future__ import annotations

import asyncio
import dataclasses
import hashlib
import json
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import pydantic_core

from handfast.contracts.errors import AgentError, LlmNotConfigured
from handfast.core.facts import matching
from handfast.core.threads import Author, Link, Thread
from handfast.llm.thread import Exchange
from handfast.llm.wire import Completion, ModelFacts, Request, ToolRequest


def tool_call(tool: str, /, **arguments: Any) -> Completion:
    """Return a reply for a `Script` in which the model calls a tool with these arguments."""
    return Completion(
        tool_calls=[ToolRequest(id="call", name=tool, arguments=pydantic_core.to_json(arguments).decode())]
    )


class Script:
    """A script plays the language model in a test. It counts a word as a token.

    Args:
        replies: The model's replies, in order. Each is text, a value to send as JSON, a `tool_call`, an error to
            raise, or a function that takes the request and returns one of those.
    """

    default_model: str | None = "scripted"

    def __init__(self, *replies: Any) -> None:
        self.replies = list(replies)
        """These are the replies that have not been given yet."""
        self.requests: list[Request] = []
        """These are the requests that the model has been sent, oldest first."""
        self._threads: dict[str, ThreadInMemory] = {}
        """Contexts that share a script share their threads, as the runs of a mesh do."""

    async def facts_of(self, model: str) -> ModelFacts:
        """Describe the model to handfast. A test does not call this."""
        return ModelFacts("script")

    async def complete(self, request: Request, on_text: Callable[[str], Awaitable[None]]) -> Completion:
        """Give handfast the next reply. A test does not call this."""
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
        """Do nothing, since a script holds no connection."""


class ThreadInMemory:
    """This is the thread of a chat, for contexts that have no mesh to store it in."""

    author: Author

    def __init__(self) -> None:
        self.lock, self._state = asyncio.Lock(), Thread()
        self._exchanges: dict[str, Exchange] = {}
        self._files: dict[str, bytes] = {}

    async def read(self) -> list[Exchange]:
        by_seq = {exchange.seq: exchange for exchange in self._exchanges.values()}
        return [by_seq[link.seq] for link in self._state.seen_by(self.author)]

    async def add(self, key: str, messages: bytes, *, in_place_of: Sequence[Exchange] = ()) -> None:
        seq = self._exchanges.setdefault(key, Exchange(len(self._exchanges) + 1, "", json.loads(messages))).seq
        if in_place_of:
            self._state = self._state.with_summary(Link(address=matching(), seq=seq), [one.seq for one in in_place_of])
        else:
            self._state = self._state.with_exchange(Link(address=matching(), seq=seq, author=self.author))

    async def attach(self, data: bytes) -> None:
        self._files[hashlib.sha256(data).hexdigest()] = data

    async def attachment(self, run: str, sha256: str) -> bytes:
        return self._files[sha256]
