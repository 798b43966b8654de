"""This module translates between the chat messages that a conversation keeps and pydantic-ai's messages."""

from __future__ import annotations

import dataclasses
import json
import uuid
from collections.abc import Mapping
from email.message import Message as EmailMessage
from typing import Any

from pydantic import TypeAdapter, ValidationError
from pydantic_ai.messages import (
    BinaryContent,
    ImageUrl,
    ModelMessage,
    ModelRequest,
    ModelRequestPart,
    ModelResponse,
    ModelResponsePart,
    SystemPromptPart,
    TextPart,
    ThinkingPart,
    ToolCallPart,
    ToolReturnPart,
    UserContent,
    UserPromptPart,
)

from handfast.contracts.errors import LlmBadRequest
from handfast.llm.prompts import UNNAMED, content_type_of, is_text
from handfast.llm.wire import Message, ProviderState, as_json_object
from handfast.telemetry.secrets import Concealer

_PARTS: TypeAdapter[list[ModelResponsePart]] = TypeAdapter(list[ModelResponsePart])
_BYTE_ORDER_MARK = "\ufeff"
_KNOWN_FIELDS = {"role", "content", "tool_calls", "tool_call_id", "provider_state"}
_KNOWN_PARTS = {"text", "image_url", "input_audio", "file", "attachment"}


def state_of(response: ModelResponse, origin: str) -> ProviderState:
    """Return what the provider may need back. A signed thought that holds a credential cannot be masked, so it goes."""
    if all(type(part) in (TextPart, ToolCallPart) and not _has_private_data(part) for part in response.parts):
        return ProviderState(origin=origin)
    concealer, kept = Concealer(), []
    for part in _PARTS.dump_python(list(response.parts), mode="json", exclude_none=True):
        masked = concealer.data(part)
        if masked == part or not (part["part_kind"] == "thinking" and part.get("signature") and part["content"]):
            kept.append(masked)
    return ProviderState(origin=origin, provider=response.provider_name or "", parts=kept)


def _has_private_data(part: Any) -> bool:
    return bool(part.provider_details or part.id)


def has_foreign_calls(messages: list[Message], origin: str) -> bool:
    """Return whether another model, or a release that kept no provider state, made one of the tool calls."""
    return any(message.get("tool_calls") and _own_state(message, origin) is None for message in messages)


def _own_state(message: Message, origin: str) -> ProviderState | None:
    state = message.get("provider_state")
    return ProviderState(**state) if state and state["origin"] == origin else None


@dataclasses.dataclass
class Translation:
    """A translation turns one request's messages into pydantic-ai's."""

    origin: str
    files: Mapping[str, bytes]
    is_plain: bool
    """Instructions and other models' tool calls are sent as ordinary text, which every provider takes."""
    verbatim: dict[str, Message] | None
    """If the API is Chat Completions, this collects the messages that have fields which pydantic-ai would drop."""

    def of(self, messages: list[Message]) -> list[ModelMessage]:
        self._tools: dict[str, tuple[str, bool]] = {}
        translated: list[ModelMessage] = []
        try:
            for message in messages:
                one = self._response(message) if message["role"] == "assistant" else self._request(message)
                if translated and isinstance(one, ModelRequest) and isinstance(last := translated[-1], ModelRequest):
                    last.parts = self._joined([*last.parts, *one.parts])
                else:
                    translated.append(one)
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise LlmBadRequest(f"a message in the prompt is not a chat message: {error!r:.200}") from None
        return translated

    def _joined(self, parts: list[ModelRequestPart]) -> list[ModelRequestPart]:
        """Make one message of a user's two, for the chat templates that want the roles to alternate."""
        first, second = parts[-2:]
        if not (self.is_plain and isinstance(first, UserPromptPart) and isinstance(second, UserPromptPart)):
            return parts
        if isinstance(first.content, str) and isinstance(second.content, str):
            return [*parts[:-2], UserPromptPart(f"{first.content}\n\n{second.content}")]
        both = [[part.content] if isinstance(part.content, str) else part.content for part in (first, second)]
        return [*parts[:-2], UserPromptPart([*both[0], *both[1]])]

    def _request(self, message: Message) -> ModelRequest:
        role, content = message["role"], message.get("content") or ""
        if role == "tool":
            name, is_narrated = self._tools[call_id := message["tool_call_id"]]
            if is_narrated:
                return ModelRequest([UserPromptPart(f"The tool {name} has run, and returned: {_text(content)}")])
            return ModelRequest([ToolReturnPart(name, _text(content), call_id)])
        if placeholder := self._placeholder(message):
            return ModelRequest([UserPromptPart(placeholder)])
        if role in ("system", "developer"):
            return ModelRequest([(UserPromptPart if self.is_plain else SystemPromptPart)(_text(content))])
        if role != "user":
            raise ValueError(f"the role {role!r} is not known")
        return ModelRequest([UserPromptPart(content if isinstance(content, str) else self._parts(content))])

    def _parts(self, content: list[Message]) -> list[UserContent]:
        """Providers are not told a file's name, so each of several files is introduced by it."""
        names = [part.get("attachment", {}).get("name", UNNAMED) for part in content]
        are_several, parts = len(names) - names.count(UNNAMED) > 1, list[UserContent]()
        for name, part in zip(names, map(self._part, content), strict=True):
            if are_several and name != UNNAMED and not isinstance(part, str):
                parts.append(f"The file {name}:")
            parts.append(part)
        return parts

    def _placeholder(self, message: Message) -> str | None:
        parts = content if isinstance(content := message.get("content"), list) else []
        is_usual = message.keys() <= _KNOWN_FIELDS and message["role"] in ("system", "developer", "user", "assistant")
        is_usual = is_usual and all(part["type"] in _KNOWN_PARTS - {"file"} and len(part) == 2 for part in parts)
        if is_usual or self.verbatim is None or any(part["type"] == "attachment" for part in parts):
            return None
        self.verbatim[placeholder := uuid.uuid4().hex] = message
        return placeholder

    def _part(self, part: Message) -> UserContent:
        given = part[kind := part["type"]]
        if kind == "text":
            return str(given)
        if kind == "attachment":
            return _file(data := self.files[given["sha256"]], given["name"], content_type_of(given, data))
        if kind == "image_url":
            url, detail = given["url"], {"detail": given["detail"]} if "detail" in given else None
            image = BinaryContent.from_data_uri(url) if url.startswith("data:") else ImageUrl(url)
            image.vendor_metadata = detail
            return image
        if kind == "input_audio":
            media_type = "audio/mpeg" if given["format"] == "mp3" else f"audio/{given['format']}"
            return BinaryContent.from_data_uri(f"data:{media_type};base64,{given['data']}")
        if kind == "file":
            return BinaryContent.from_data_uri(given["file_data"])
        raise ValueError(f"this provider takes no part of the type {kind!r}")

    def _response(self, message: Message) -> ModelResponse:
        state, text = _own_state(message, self.origin), _text(message.get("content") or "")
        calls = [
            ToolCallPart(call["function"]["name"], call["function"]["arguments"], call["id"])
            for call in message.get("tool_calls") or ()
        ]
        is_narrated = self.is_plain and state is None
        self._tools |= {call.tool_call_id: (call.tool_name, is_narrated) for call in calls}
        if is_narrated:
            said = [f"I called the tool {call.tool_name} with {call.args}." for call in calls]
            return ModelResponse([TextPart("\n".join(filter(None, [text, *said])))])
        if state and (parts := _stored_parts(state)):
            return ModelResponse(parts, provider_name=state.provider)
        if placeholder := self._placeholder(message):
            return ModelResponse([TextPart(placeholder)])
        return ModelResponse([*([TextPart(text)] if text.strip() else []), *calls])


def _file(data: bytes, name: str, content_type: str) -> UserContent:
    """Return a text file as text, which every provider takes."""
    (header := EmailMessage())["content-type"] = content_type
    if not is_text(media_type := header.get_content_type()):
        return BinaryContent(data, media_type=media_type)
    encoding = header.get_content_charset() or json.detect_encoding(data)  # This goes by the byte-order mark.
    try:
        return f"The file {name}:\n{data.decode(encoding).removeprefix(_BYTE_ORDER_MARK)}"
    except (UnicodeError, LookupError):
        raise LlmBadRequest(
            f"the file {name!r} is not text in {encoding}. Give its Blob the right content_type, "
            'such as "audio/mpeg" or "text/plain; charset=cp1252"'
        ) from None


def _stored_parts(state: ProviderState) -> list[ModelResponsePart]:
    try:
        parts = _PARTS.validate_python(state.parts)
    except ValidationError:  # Another version of pydantic-ai has written them.
        return []
    for part in parts:
        if isinstance(part, ToolCallPart) and isinstance(part.args, str):
            part.args = as_json_object(part.args)
    # Thinking that came between tags is for the model's own turn, and chat templates do not want it back.
    return [part for part in parts if not (isinstance(part, ThinkingPart) and part.id == "content")]


def _text(content: Any) -> str:
    if isinstance(content, list):
        return "\n".join(part["text"] for part in content)
    return content if isinstance(content, str) else json.dumps(content)
