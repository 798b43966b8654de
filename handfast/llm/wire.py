"""This module defines the requests to a language model and its responses, following the Chat Completions API."""

from __future__ import annotations

import base64
import contextlib
import json
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from email.utils import parsedate_to_datetime
from typing import Any, Protocol

from pydantic import BaseModel

from handfast.contracts.errors import LlmBadRequest

Message = dict[str, Any]

_SIGNATURES = {b"\x89PNG": "image/png", b"\xff\xd8\xff": "image/jpeg", b"GIF8": "image/gif", b"RIFF": "image/webp"}
_LONGEST = 86_400


@dataclass(frozen=True)
class Image:
    """An image in a prompt is the bytes of a PNG, JPEG, GIF or WebP file, or a URL that the provider can fetch."""

    source: bytes | str = field(repr=False)

    def part(self) -> Message:
        url = self.source
        if isinstance(url, bytes):
            kind = next((kind for start, kind in _SIGNATURES.items() if url[: len(start)] == start), None)
            if kind is None:
                raise LlmBadRequest("an Image takes the bytes of a PNG, JPEG, GIF or WebP file")
            url = f"data:{kind};base64,{base64.b64encode(url).decode()}"
        if not url.startswith(("data:", "http://", "https://")):
            raise LlmBadRequest("an Image takes a URL or bytes. For a file, pass Path(...).read_bytes()")
        return {"type": "image_url", "image_url": {"url": url}}


Prompt = str | Sequence[str | Image] | Sequence[Mapping[str, Any]]


def messages_of(prompt: Prompt, system: str | None) -> list[Message]:
    items: list[Any] = list(prompt) if isinstance(prompt, list | tuple) else [prompt]
    if items and all(isinstance(item, Mapping) and "role" in item for item in items):
        messages = [{**item, "content": _content(item.get("content"))} for item in items]
    elif items and all(isinstance(item, str | Image) for item in items):
        messages = [{"role": "user", "content": _content(prompt if isinstance(prompt, str) else items)}]
    else:
        raise LlmBadRequest("a prompt is text, a list of texts and Images, or a list of messages that have a role")
    return ([{"role": "system", "content": system}] if system else []) + messages


def _content(content: Any) -> Any:
    if not isinstance(content, list | tuple):
        return content
    texts = ({"type": "text", "text": part} if isinstance(part, str) else part for part in content)
    return [part.part() if isinstance(part, Image) else part for part in texts]


def without_images(messages: Sequence[Message]) -> tuple[list[Message], int]:
    """Return the messages with a placeholder in place of each image, and the number of images."""
    plain, count = [], 0
    for message in messages:
        if isinstance(parts := message.get("content"), list):
            count += sum(part.get("type") == "image_url" for part in parts)
            message = message | {
                "content": ["(a picture)" if part.get("type") == "image_url" else part for part in parts]
            }
        plain.append(message)
    return plain, count


def size(value: Any) -> int:
    return len(json.dumps(value, ensure_ascii=False).encode(errors="replace"))


@dataclass(frozen=True)
class Request:
    model: str
    messages: list[Message]
    tools: list[Message] = field(default_factory=list)
    response_format: Message | None = None
    max_tokens: int | None = None
    options: Mapping[str, Any] = field(default_factory=dict)

    def most_prompt_tokens(self, per_image: int) -> int:
        """Return an upper bound on the number of tokens in the prompt.

        No tokenizer makes more than one token from a byte. The constants allow for what a chat template adds.
        """
        messages, images = without_images(self.messages)
        extras = (size(self.tools) + 256 if self.tools else 0) + (
            size(self.response_format) if self.response_format else 0
        )
        return size(messages) + extras + images * per_image + 32


class ToolRequest(BaseModel):
    id: str = ""
    name: str = ""
    arguments: str = ""


class Completion(BaseModel):
    text: str = ""
    tool_calls: list[ToolRequest] = []
    refusal: str | None = None
    truncated: bool = False
    input_tokens: int | None = None
    output_tokens: int | None = None

    def message(self) -> Message:
        calls = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": _as_json(call.arguments)}}
            for call in self.tool_calls
        ]
        return {"role": "assistant", "content": self.text} | ({"tool_calls": calls} if calls else {})


def _as_json(arguments: str) -> str:
    """Return the arguments if they are a JSON object, or else "{}". Some servers refuse invalid JSON in a history."""
    try:
        return arguments if isinstance(json.loads(arguments), dict) else "{}"
    except (ValueError, RecursionError):
        return "{}"


class Provider(Protocol):
    """A provider sends a conversation's requests to a language model. `OpenAIProvider` is the real implementation."""

    default_model: str | None

    async def complete(self, request: Request, on_text: Callable[[str], Awaitable[None]]) -> Completion:
        """Send one request, without retrying. Raise an AgentError, with `unspent` set if the server did no work."""

    async def close(self) -> None: ...


def retry_after(headers: Mapping[str, str]) -> float | None:
    readings = [
        lambda: float(headers["retry-after-ms"]) / 1000,
        lambda: float(headers["retry-after"]),
        lambda: parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time(),
    ]
    for reading in readings:
        with contextlib.suppress(KeyError, ValueError):
            return min(max(0.0, reading()), _LONGEST)  # type: ignore[no-untyped-call]
    return None
