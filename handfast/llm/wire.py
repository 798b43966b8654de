"""This module defines a request to a language model and its response, whoever the provider is.

Messages have the form of the Chat Completions API, which is also the form in which a handler may give them.
"""

from __future__ import annotations

import contextlib
import json
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from email.utils import parsedate_to_datetime
from typing import Any, NamedTuple, Protocol

from pydantic import BaseModel

from handfast.contracts.errors import LlmTruncated

Message = dict[str, Any]

LONGEST_ANSWER = 8 * 1024 * 1024
_LONGEST_WAIT = 86_400


def too_long() -> LlmTruncated:
    return LlmTruncated(f"the answer went past {LONGEST_ANSWER:,} characters")


@dataclass(frozen=True)
class Request:
    model: str
    messages: list[Message]
    tools: list[Message] = field(default_factory=list)
    response_format: Message | None = None
    schema_in_words: str = field(default="", repr=False)
    """This instruction stands for `response_format` where a server refuses it, ignores it or does not show it."""
    max_tokens: int | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    files: Mapping[str, bytes] = field(default_factory=dict, repr=False)
    """These are the bytes of the attachments in the messages, by their SHA-256."""


class ToolRequest(BaseModel):
    id: str = ""
    name: str = ""
    arguments: str = ""


class ProviderState(BaseModel):
    """This holds what a provider needs back with a turn, such as signatures and reasoning."""

    origin: str
    """This names the model and the API that gave the turn. No other is sent the parts."""
    provider: str = ""
    parts: list[dict[str, Any]] = []
    """These are the response's parts as pydantic-ai writes them. If there are none, the text and the calls are all."""


class Completion(BaseModel):
    text: str = ""
    tool_calls: list[ToolRequest] = []
    refusal: str | None = None
    truncated: bool = False
    broken_off: str | None = None
    """If the server did not finish the answer, this is the reason that it gave, and the text is left out."""
    answered_by: str = ""
    """This is the name of the model as the provider reports it, which may be more exact than the one asked for."""
    provider_state: ProviderState | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    """These include the thinking tokens."""
    thinking_tokens: int = 0
    cost: float | None = None

    def message(self) -> Message:
        calls = [
            {
                "id": call.id,
                "type": "function",
                "function": {"name": call.name, "arguments": as_json_object(call.arguments)},
            }
            for call in self.tool_calls
        ]
        message: Message = {"role": "assistant", "content": self.text} | ({"tool_calls": calls} if calls else {})
        return message | ({"provider_state": self.provider_state.model_dump()} if self.provider_state else {})


def as_json_object(arguments: str) -> str:
    """Return the arguments if they are a JSON object, or else "{}". Some servers refuse invalid JSON in a history."""
    try:
        return arguments if isinstance(json.loads(arguments), dict) else "{}"
    except (ValueError, RecursionError):
        return "{}"


class ModelFacts(NamedTuple):
    """This is what a provider knows of a model before it is asked anything."""

    provider: str
    thinks: bool = False


class Provider(Protocol):
    """A provider sends a conversation's requests to a language model. `Providers` is the real implementation."""

    default_model: str | None

    async def facts_of(self, model: str) -> ModelFacts:
        """Raises LlmNotConfigured if the model cannot be reached with this process's settings and packages."""

    async def complete(self, request: Request, on_text: Callable[[str], Awaitable[None]]) -> Completion:
        """Get one answer, without retrying. Raise an AgentError, with `unspent` set if the server did no work."""

    async def close(self) -> None: ...


def retry_after(headers: Mapping[str, str]) -> float | None:
    readings = [
        lambda: float(headers["retry-after-ms"]) / 1000,
        lambda: float(headers["retry-after"]),
        lambda: parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time(),
    ]
    for reading in readings:
        with contextlib.suppress(KeyError, ValueError):
            return min(max(0.0, reading()), _LONGEST_WAIT)  # type: ignore[no-untyped-call]
    return None
