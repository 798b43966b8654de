"""This module reads a Chat Completions response, and hands it to pydantic-ai as a few well-formed chunks.

Many servers speak this API loosely: they give every tool call the same index, repeat their usage, leave thinking out of
it, or end an answer with a reason of their own. Reading a chunk as plain JSON also costs a tenth of what the libraries
spend on it, so text that arrives while a replica is busy is passed on as one chunk.
"""

from __future__ import annotations

import asyncio
import contextlib
import json
from collections.abc import AsyncIterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Self

import httpx2
import openai
from openai.types.chat import ChatCompletionChunk

from handfast.llm.providers.pieces import ToolCallPieces, joined
from handfast.llm.wire import LONGEST_ANSWER, Message, too_long

_FINISH_REASONS = {
    **dict.fromkeys(("stop", "eos", "eos_token", "end_turn", "stop_sequence"), "stop"),
    **dict.fromkeys(("tool_calls", "function_call", "tool_use"), "tool_calls"),
    **dict.fromkeys(("length", "model_length", "max_tokens"), "length"),
    "content_filter": "content_filter",
}
_TEXTS = ("reasoning", "reasoning_content", "content", "refusal")
_NO_TIMEOUT = {"timeout": httpx2.Timeout(None, connect=10).as_dict()}


@dataclass
class Exchange:
    """An exchange carries what pydantic-ai has no place for between one request and the code that made it."""

    verbatim: dict[str, Message] = field(default_factory=dict)
    """Each of these messages is sent as the user wrote it, in place of the message that has its key as content."""
    broken_off: str | None = None
    """This is the finish reason, if it is not one that is known to end an answer properly."""


EXCHANGE: ContextVar[Exchange] = ContextVar("exchange")


def read_with_care(client: openai.AsyncOpenAI, http: httpx2.AsyncClient | None = None) -> None:
    """Have a client's chat completions read by `Chunks`. With `http`, they are also sent without the client's help.

    The client's own way of sending costs as much as the rest of a call, and more with each message.
    """
    completions, base = client.chat.completions, client.base_url
    send_slowly: Any = completions.create
    url = base.copy_with(userinfo=b"", path=f"{base.path.rstrip('/')}/chat/completions")
    login = httpx2.BasicAuth(base.username, base.password) if base.userinfo else None
    given = {**client.auth_headers, **client.default_headers}
    headers = httpx2.Headers({name: value for name, value in given.items() if isinstance(value, str)})

    async def create(*, messages: list[Message], **fields: Any) -> Chunks:
        verbatim = EXCHANGE.get().verbatim
        if verbatim:
            messages = [verbatim.get(str(message.get("content")), message) for message in messages]
        if http is None:
            return Chunks((await send_slowly(messages=messages, **fields)).response)
        del fields["timeout"], fields["extra_headers"]
        fields |= fields.pop("extra_body") or {}
        body = {name: value for name, value in fields.items() if not isinstance(value, openai.Omit)}
        content = json.dumps(body | {"messages": messages}).encode()
        request = httpx2.Request("POST", url, headers=headers, content=content, extensions=_NO_TIMEOUT)
        response = await http.send(request, stream=True, auth=login)
        if not response.is_success:
            async with contextlib.aclosing(response):
                await response.aread()
            response.raise_for_status()
        return Chunks(response)

    vars(completions)["create"] = create


class Chunks:
    """This class stands in for the `openai` package's stream. A task reads the response while pydantic-ai works."""

    def __init__(self, response: httpx2.Response) -> None:
        self.response, self._exchange = response, EXCHANGE.get()
        self._deltas: list[dict[str, Any]] = []
        self._calls = ToolCallPieces()
        self._model, self._id, self._finish, self._length = "", "", "", 0
        self._usage: dict[str, Any] | None = None
        self._has_news = asyncio.Event()

    async def __aenter__(self) -> Self:
        self._reading = asyncio.create_task(self._read())
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        if not self._reading.done():
            self._reading.cancel()
            await asyncio.wait([self._reading])
        if not self._reading.cancelled():
            self._reading.exception()
        await self.response.aclose()

    async def __aiter__(self) -> AsyncIterator[ChatCompletionChunk]:
        while True:
            await self._has_news.wait()
            self._has_news.clear()
            if is_over := self._reading.done():
                self._reading.result()
            deltas, self._deltas = self._deltas, []
            last = deltas.pop() if is_over and deltas and "refusal" not in deltas[-1] else {}
            for delta in deltas:
                yield self._chunk(delta)
            if is_over:
                if (finish := _FINISH_REASONS.get(self._finish.lower().partition(":")[0])) is None:
                    self._exchange.broken_off = self._finish or "none"
                yield self._chunk(last, self._calls.whole(), finish or "stop", _with_thinking(self._usage))
                return

    def _chunk(
        self, pieces: dict[str, Any], calls: list[Message] | None = None, finish: str | None = None, usage: Any = None
    ) -> ChatCompletionChunk:
        delta = {name: joined(value) if name in _TEXTS else value for name, value in pieces.items()}
        choice = {"index": 0, "delta": delta | {"tool_calls": calls}, "finish_reason": finish}
        fixed = {"object": "chat.completion.chunk", "created": 0, "id": self._id, "model": self._model}
        return ChatCompletionChunk.model_validate(fixed | {"choices": [choice], "usage": usage})

    async def _read(self) -> None:
        try:
            if "text/event-stream" in self.response.headers.get("content-type", ""):
                self.response.encoding = "utf-8"  # No other is allowed in an event stream.
                async for event in httpx2.EventSource(self.response, max_event_size=4 * LONGEST_ANSWER):
                    if (data := event.data.strip()) not in ("", "[DONE]"):
                        self._take_in(json.loads(data), "delta")
            else:
                self._take_in(json.loads(await self.response.aread()), "message")
        finally:
            self._has_news.set()

    def _take_in(self, chunk: Any, part: str) -> None:
        if error := chunk.get("error"):
            raise openai.APIError(str(error), self.response.request, body=error)
        self._usage = chunk.get("usage") or self._usage
        self._model, self._id = str(chunk.get("model") or self._model), str(chunk.get("id") or self._id)
        if not chunk.get("choices"):
            return
        choice = chunk["choices"][0]
        said = {name: value for name, value in (choice.get(part) or {}).items() if value and name != "role"}
        if not self._finish or self._finish.lower() in _FINISH_REASONS:  # A later "stop" does not mend an abort.
            self._finish = choice.get("finish_reason") or self._finish
        older_form = [{"function": said.pop("function_call")}] if "function_call" in said else []
        for piece in said.pop("tool_calls", older_form):
            self._length += self._calls.add(piece, is_whole=part == "message")
        if isinstance(content := said.get("content"), list):
            texts = (one if isinstance(one, str) else one.get("type") == "text" and one["text"] for one in content)
            said["content"] = "".join(filter(None, texts))
        self._length += 1 + sum(map(len, map(str, said.values())))
        if self._length > LONGEST_ANSWER:
            raise too_long()
        if said:
            self._queue(said)

    def _queue(self, said: dict[str, Any]) -> None:
        last = self._deltas[-1] if self._deltas else {}
        if said.keys() == last.keys() and len(said) == 1 and (name := next(iter(said))) in _TEXTS:
            last[name].append(said[name])
        else:
            self._deltas.append({name: [value] if name in _TEXTS else value for name, value in said.items()})
        self._has_news.set()


def _with_thinking(usage: dict[str, Any] | None) -> dict[str, Any] | None:
    """Return the usage with thinking in its completion tokens. Some servers count that only in the total."""
    if not usage or usage.get("prompt_tokens") is None or usage.get("completion_tokens") is None:
        return None
    prompt, completion = usage["prompt_tokens"], usage["completion_tokens"]
    unlisted = max((usage.get("total_tokens") or 0) - prompt - completion, 0)
    details = usage.get("completion_tokens_details") or {}
    thinking = {"completion_tokens_details": details | {"reasoning_tokens": unlisted}} if unlisted else {}
    completion += unlisted
    return usage | thinking | {"completion_tokens": completion, "total_tokens": prompt + completion}
