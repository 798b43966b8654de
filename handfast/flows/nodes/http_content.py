"""This module writes an http node's query and body in the form that their content type names, and reads the answer."""

from __future__ import annotations

import contextlib
import hashlib
import json
import re
from collections.abc import Callable
from email.message import Message
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import quote_plus, urlencode, urlsplit
from xml.sax.saxutils import escape

from handfast.contracts import jsontext
from handfast.contracts.codec import BASE64, bytes_as_json, bytes_from_json
from handfast.contracts.errors import FlowError
from handfast.contracts.exceptions import NotFound
from handfast.contracts.references import as_blob, header_type
from handfast.contracts.schema.json_schema import Schema, is_blob
from handfast.contracts.schema.navigation import items_of, kinds, options
from handfast.flows.nodes.base import NodeContext
from handfast.flows.templates import Lookup, as_text, fill, render, whole

if TYPE_CHECKING:
    import httpx

JSON, FORM = "application/json", "application/x-www-form-urlencoded"
MULTIPART = "multipart/form-data"

_NESTED = "a form or a query holds only plain values and lists of them. Write a nested field as 'card[number]'"
_NOT_TEXT = "a body of the type {} must be text. To send an object, use JSON or " + FORM
BLOB_AS_TEXT = (
    "this holds a Blob, of which only the reference would be sent. To send the file, make it the whole body, or a "
    f"field of a body with the header Content-Type: {MULTIPART}. To describe it, use its name, size or sha256"
)
_NO_PARTS = f"a body of the type {MULTIPART} is an object whose fields are its parts. Write it as {{file: ...}}"


class Body(NamedTuple):
    content: bytes
    content_type: str


class _File(NamedTuple):
    name: str
    content: bytes
    content_type: str


def _parsed(content_type: str) -> Message:
    message = Message()
    message["content-type"] = content_type
    return message


def _is_json(media_type: str) -> bool:
    return media_type.endswith(("/json", "+json")) or "json" in media_type.partition("/")[2].split("-")


def holds_a_blob(node: Schema | bool) -> bool:
    """Return whether a schema has a Blob at any depth."""
    for option in options(node):
        fields, items = option.get("properties", {}).values(), option.get("prefixItems", ())
        inner = [*fields, *items, option.get("items"), option.get("additionalProperties")]
        if is_blob(option) or any(holds_a_blob(one) for one in inner if isinstance(one, dict)):
            return True
    return False


def why_unsendable(body: Schema, content_type: str) -> str | None:
    """Return why a value with this schema cannot be sent with this content type, or None if it may be."""
    parsed = _parsed(content_type)
    media_type, others = parsed.get_content_type(), [option for option in options(body) if not is_blob(option)]
    if media_type == MULTIPART and any(map(is_blob, options(body))) and not parsed.get_boundary():
        return _NO_PARTS
    if media_type != MULTIPART and any(map(holds_a_blob, others)):
        return BLOB_AS_TEXT
    if _is_json(media_type) or len(others) < len(options(body)) or not (types := kinds(body)):
        return None
    if media_type == MULTIPART and types == {"array"}:
        return _NO_PARTS
    if media_type not in (FORM, MULTIPART) or "object" not in types:
        return _NOT_TEXT.format(media_type) if types <= {"object", "array"} else None
    fields = [field for option in others for field in option.get("properties", {}).values()]
    return _NESTED if any(map(_is_nested, fields)) else None


def _is_nested(field: Schema) -> bool:
    items = items_of(field)
    if any(map(is_blob, [*options(field), *options(items)])):
        return False
    return holds_a_blob(field) or kinds(field) == {"object"} or kinds(items) in ({"object"}, {"array"})


async def body_of(body: Any, content_type: str | None, given: NodeContext) -> Body | None:
    """Return a body with its references filled in, or None if it is null. Raises FlowError."""
    parsed, lookup = _parsed(content_type or JSON), given.lookup
    if (expression := whole(body)) and (file := await _whole_file(expression, given)):
        return Body(file.content, content_type or file.content_type)
    if parsed.get_content_type() == MULTIPART:
        fields = render(body, lookup)
        if isinstance(fields, dict) and fields.keys() != {BASE64}:
            return await _multipart(fields)
    content = _body_bytes(body, content_type or JSON, lookup)
    return None if content is None else Body(content, content_type or JSON)


async def _whole_file(expression: str, given: NodeContext) -> _File | None:
    """The body's type says whether it is a file. With no type, it is one if it refers to an attachment of the run."""
    if not as_blob(value := given.lookup(expression)):
        return None
    if any(map(is_blob, options(schema := given.schema_of(expression)))):
        return await _file_of(value)
    if not kinds(schema):
        with contextlib.suppress(FlowError):
            return await _file_of(value)
    return None


async def _file_of(value: Any) -> _File | None:
    if (blob := as_blob(value)) is None:
        return None
    try:
        content = await blob.read()
    except NotFound as error:
        raise FlowError(f"the file {blob.name!r} cannot be sent, since {error}") from None
    return _File(blob.name, content, header_type(blob))


async def _multipart(fields: dict[str, Any]) -> Body:
    """The boundary is a hash of the parts, so that a retry sends the same bytes, and no part can contain it."""
    import httpx

    parts, hashed = list[tuple[str, Any]](), hashlib.sha256()
    for name, value in _pairs(fields):
        if file := await _file_of(value):
            part: tuple[Any, ...] = file
        elif isinstance(value, dict | list):
            raise FlowError(_NESTED)
        else:
            part = (None, as_text(value).encode())
        parts.append((name, part))
        hashed.update(hashlib.sha256(part[1]).digest())
    content_type = f"{MULTIPART}; boundary={(boundary := hashed.hexdigest()[:40])}"
    content = httpx.Request("POST", "", headers={"content-type": content_type}, files=parts).read()
    return Body(content or f"--{boundary}--\r\n".encode(), content_type)


def _body_bytes(body: Any, content_type: str, lookup: Lookup) -> bytes | None:
    parsed = _parsed(content_type)
    media_type, charset = parsed.get_content_type(), parsed.get_content_charset("utf-8")
    if isinstance(body, str) and whole(body) is None and not _is_json(media_type):
        value = fill(body, lookup, _escape_for(media_type), escapes_settings=True)
    elif (value := render(body, lookup)) is None:
        return None
    try:
        if _is_json(media_type) and not (isinstance(value, str) and "ndjson" in media_type):
            return jsontext.dumps(value)
        if isinstance(content := bytes_from_json(value), bytes):
            return content
        if media_type == FORM and isinstance(value, dict):
            return _form(value, charset).encode()
        if isinstance(value, dict | list):
            raise FlowError(_NOT_TEXT.format(media_type))
        return as_text(value).encode(charset)
    except (ValueError, LookupError):  # Its message may quote a secret.
        raise FlowError(f"the body cannot be written in the character set {charset}") from None


def _escape_for(media_type: str) -> Callable[[str], str]:
    """Return a function that keeps data from adding a field to a form, or an element to XML or HTML."""
    if media_type.endswith(("/xml", "+xml", "/html")):
        return lambda text: escape(text, {'"': "&quot;", "'": "&#39;"})
    return quote_plus if media_type == FORM else str


def _pairs(fields: dict[str, Any]) -> list[tuple[str, Any]]:
    """A list repeats its field's name, and null is left out."""
    lists = {name: value if isinstance(value, list) else [value] for name, value in fields.items()}
    return [(name, one) for name, values in lists.items() for one in values if one is not None]


def _form(fields: dict[str, Any], charset: str = "utf-8") -> str:
    pairs = _pairs(fields)
    if any(isinstance(value, dict | list) for _, value in pairs):
        raise FlowError(_NESTED)
    return urlencode([(name, as_text(value)) for name, value in pairs], encoding=charset)


def with_query(url: str, query: dict[str, Any]) -> str:
    if not (added := _form(query)):
        return url
    parts = urlsplit(url)
    return parts._replace(query=f"{parts.query}&{added}" if parts.query else added).geturl()


def answer_of(response: httpx.Response) -> Any:
    """Return an answer's JSON, text or bytes. A byte-order mark says what its encoding is. Raises ValueError."""
    if (marked := json.detect_encoding(response.content)) in ("utf-8-sig", "utf-16", "utf-32"):
        response.encoding = marked
    elif not (response.charset_encoding or re.match("text/|.*json", response.headers.get("content-type", ""), re.I)):
        return bytes_as_json(response.content)
    if response.text and "json" in response.headers.get("content-type", "").lower():
        return jsontext.loads(response.text.encode(), as_written=True)
    return response.text
