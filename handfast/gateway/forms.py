"""This module reads an event from a multipart form, in which each part is a field and each file an attachment."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from fastapi import Request
from python_multipart import MultipartParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import parse_options_header

from handfast.contracts.blobs import UNKNOWN_TYPE, Blob
from handfast.contracts.exceptions import InvalidEvent, UsageError
from handfast.contracts.fields import with_fields
from handfast.contracts.references import refusal
from handfast.contracts.schema import documents
from handfast.contracts.schema.json_schema import Schema, is_blob
from handfast.contracts.schema.navigation import inlined, items_of, kinds, options

MEDIA_TYPE = "multipart/form-data"
JSON_PART = "_json"
"""The part with this name holds the event's other fields as JSON. No model's field can have this name."""
MOST_PARTS = 1000


@dataclass
class _Part:
    headers: list[tuple[bytearray, bytearray]] = field(default_factory=list)
    pieces: list[bytes] = field(default_factory=list)

    def header(self, name: bytes) -> bytes:
        return next((bytes(value) for key, value in self.headers if key.lower() == name), b"")


def is_form(request: Request) -> bool:
    return request.headers.get("content-type", "").lower().startswith(MEDIA_TYPE)


async def event_in(request: Request, schemas: list[Schema]) -> bytes:
    """Return the JSON of the event that a form holds, together with its files. Raises InvalidEvent."""
    given, fields = list[bytes](), list[tuple[str, Blob | str]]()
    for part in await _parts_of(request):
        disposition = parse_options_header(part.header(b"content-disposition"))[1]
        name, content = _name(disposition.get(b"name", b"")), b"".join(part.pieces)
        part.pieces.clear()
        if not name:
            raise InvalidEvent("a part of the form has no name. Give each the name of its field.")
        if name == JSON_PART:
            given.append(documents.as_utf8(content, f"the part {JSON_PART}"))
        elif (file_name := disposition.get(b"filename")) is None:
            fields.append((name, _text(name, content)))
        elif file_name or content:  # A browser sends an empty part for a file input that was left alone.
            fields.append((name, _file(name, file_name, part.header(b"content-type"), content)))
    if len(given) > 1:
        raise InvalidEvent(f"the form has {len(given)} parts named {JSON_PART}. Send one.")
    return with_fields(given[0] if given else b"{}", fields, *schemas)


def _name(name: bytes) -> str:
    try:
        return name.decode()
    except UnicodeDecodeError:
        raise InvalidEvent(f"the name {name!r:.100} in the form is not UTF-8. Send names in UTF-8.") from None


def _text(name: str, content: bytes) -> str:
    try:
        return content.decode()
    except UnicodeDecodeError:
        why = "is not UTF-8 text. To send it as a file, give the part a filename"
        raise refusal((name[:80],), why, kind="invalid") from None


def _file(name: str, file_name: bytes, content_type: bytes, content: bytes) -> Blob:
    declared = content_type.decode(errors="replace").strip()
    try:
        # Clients send the type for unknown data whenever they have not looked.
        known = None if declared in ("", UNKNOWN_TYPE) else declared
        return Blob(content, _name(file_name) or "attachment", known)
    except UsageError as error:
        raise refusal((name[:80],), str(error)) from None


async def _parts_of(request: Request) -> list[_Part]:
    """Starlette's own reader would write files to disk, and would pass over a last part that is cut short."""
    parts: list[_Part] = []
    ends: list[bool] = []

    def begin_part() -> None:
        if len(parts) == MOST_PARTS:
            raise InvalidEvent(f"the form has over {MOST_PARTS:,} parts. Put the fields that are not files in _json.")
        parts.append(_Part())

    if not (boundary := parse_options_header(request.headers["content-type"])[1].get(b"boundary")):
        raise InvalidEvent("the form's Content-Type names no boundary. Let your HTTP client write that header.")
    callbacks: Any = {
        "on_part_begin": begin_part,
        "on_header_begin": lambda: parts[-1].headers.append((bytearray(), bytearray())),
        "on_header_field": lambda data, start, end: parts[-1].headers[-1][0].extend(data[start:end]),
        "on_header_value": lambda data, start, end: parts[-1].headers[-1][1].extend(data[start:end]),
        "on_part_data": lambda data, start, end: parts[-1].pieces.append(data[start:end]),
        "on_end": lambda: ends.append(True),
    }
    try:
        parser = MultipartParser(boundary, callbacks)
        async for chunk in request.stream():
            parser.write(chunk)
    except FormParserError as error:
        raise InvalidEvent(f"the body is not a multipart form: {error}.") from None
    if not ends:
        raise InvalidEvent("the form ends before its closing boundary, so a file may be cut short. Send it again.")
    return parts


def described(schema: Schema) -> dict[str, Any]:
    """Return OpenAPI's description of the form for an event, which names the files at the top of its schema."""
    file = {"type": "string", "format": "binary"}
    parts: Schema = {JSON_PART: {"type": "string", "description": "The event's other fields, as a JSON object."}}
    for name, node in inlined(schema).get("properties", {}).items():
        if any(map(is_blob, options(node))):
            parts[name] = file
        elif "array" in kinds(node) and any(map(is_blob, options(items_of(node)))):
            parts[name] = {"type": "array", "items": file}
    about = "Each part is named for its field, as `document` or `claim.pages.0`. A file becomes an attachment."
    return {"schema": {"type": "object", "description": about, "properties": parts}}
