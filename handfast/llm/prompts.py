"""This module turns what a handler gives `ctx.llm.ask`, texts, pictures and files, into chat messages."""

from __future__ import annotations

import base64
import dataclasses
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pydantic import BaseModel

from handfast.contracts.blobs import UNKNOWN_TYPE, Blob
from handfast.contracts.errors import LlmBadRequest
from handfast.llm.wire import Message

INSTRUCTING = ("system", "developer")
"""These are the roles of the messages that hold instructions."""
UNNAMED = "(a picture)"
"""A thread keeps an `Image` as an attachment with this name."""
_TEXT_TYPE = re.compile(r"text/.*|application/(.*\+)?(json|xml|yaml|toml)|message/rfc822")
_SIGNATURES = {b"\x89PNG": "image/png", b"\xff\xd8\xff": "image/jpeg", b"GIF8": "image/gif", b"RIFF": "image/webp"}


@dataclass(frozen=True)
class Image:
    """An image in a prompt is the bytes of a PNG, JPEG, GIF or WebP file, or a URL that the provider can fetch."""

    source: bytes | str = field(repr=False)

    def part(self) -> Message:
        url = self.source
        if isinstance(url, bytes):
            if (kind := _picture_type(url)) is None:
                raise LlmBadRequest("an Image takes the bytes of a PNG, JPEG, GIF or WebP file")
            url = f"data:{kind};base64,{base64.b64encode(url).decode()}"
        if not (isinstance(url, str) and url.startswith(("data:", "http://", "https://"))):
            raise LlmBadRequest("an Image takes a URL or bytes. For a file or a Blob, use File(...)")
        return {"type": "image_url", "image_url": {"url": url}}


@dataclass(frozen=True)
class File:
    """A file in a prompt is a PDF, a picture, a sound or a text. Its bytes are fetched only if the model is asked."""

    blob: Blob

    def part(self) -> Message:
        if not isinstance(blob := self.blob, Blob):
            raise LlmBadRequest(
                f"a File takes a Blob, not a {type(blob).__name__}. "
                'Write File(Blob.from_path(path)) or File(Blob(data, name="claim.pdf"))'
            )
        described = {"name": blob.name, "content_type": blob.content_type, "size": blob.size, "sha256": blob.sha256}
        return {"type": "attachment", "attachment": described}


# With a union of two sequence types, mypy would infer `list[object]` for `[text, Image(...)]` and refuse it.
Prompt = str | Sequence[str | Image | File | Mapping[str, Any]]
"""A prompt is text, a list of texts, pictures and files, or a list of chat messages. The two lists cannot be mixed."""


def blobs_in(value: object) -> Iterator[Blob]:
    """Yield the Blobs in a value, however deep in its models and collections they are."""
    if isinstance(value, Blob):
        yield value
    elif isinstance(value, BaseModel):
        yield from blobs_in(dict(value))
    elif dataclasses.is_dataclass(value):
        yield from blobs_in([getattr(value, one.name) for one in dataclasses.fields(value)])
    elif isinstance(value, Collection) and not isinstance(value, str | bytes):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from blobs_in(item)


def with_files(text: str, blobs: Iterable[Blob]) -> Prompt:
    parts: list[str | Image | File] = [text, *map(File, dict.fromkeys(blobs))]
    return parts if len(parts) > 1 else text


def content_type_of(file: Message, data: bytes) -> str:
    """Return what an attachment is. Uploads often come with no type, and Windows gives CSV files that of Excel."""
    given: str = file["content_type"]
    if given == "application/vnd.ms-excel" and file["name"].lower().endswith(".csv"):
        return "text/csv"
    if given == UNKNOWN_TYPE:
        return "application/pdf" if data.startswith(b"%PDF-") else _picture_type(data) or "text/plain"
    return given


def is_text(content_type: str) -> bool:
    return _TEXT_TYPE.fullmatch(content_type.partition(";")[0].strip().lower()) is not None


def _picture_type(data: bytes) -> str | None:
    is_other_media = data.startswith(b"RIFF") and data[8:12] in (b"WAVE", b"AVI ")
    return next((kind for start, kind in _SIGNATURES.items() if data.startswith(start) and not is_other_media), None)


class Messages(NamedTuple):
    """This is a prompt as chat messages, with the files that they refer to by SHA-256."""

    chat: list[Message]
    files: dict[str, Blob]


def messages_of(prompt: Prompt) -> Messages:
    items: list[Any] = list(prompt) if isinstance(prompt, list | tuple) else [prompt]
    files: dict[str, Blob] = {}
    if items and all(isinstance(item, Mapping) and "role" in item for item in items):
        chat = [{**item, "content": _content(item.get("content"), files)} for item in items]
    elif items and all(isinstance(item, str | Image | File) for item in items):
        chat = [{"role": "user", "content": _content(prompt if isinstance(prompt, str) else items, files)}]
    else:
        raise LlmBadRequest(
            "a prompt is text, a list of texts, Images and Files, or a list of messages that have a role. "
            "Give a Blob as File(blob)"
        )
    return Messages(chat, files)


def _content(content: Any, files: dict[str, Blob]) -> Any:
    if not isinstance(content, list | tuple):
        return content
    parts = []
    for part in content:
        if isinstance(part, Image | File):
            parts.append(part.part())
        elif isinstance(part, str):
            parts.append({"type": "text", "text": part})
        elif isinstance(part, Mapping) and part.get("type") not in (None, "attachment"):
            parts.append(dict(part))
        else:
            raise LlmBadRequest(
                f"a part of a message is text, an Image, a File or a dict with a type, not {part!r:.80}"
            )
        if isinstance(part, File):
            files[part.blob.sha256] = part.blob
    return parts


def instructed(messages: list[Message], *instructions: str | None) -> list[Message]:
    """Return the messages with instructions before them."""
    text = "\n\n".join(filter(None, instructions))
    return [{"role": "system", "content": text}, *messages] if text else messages
