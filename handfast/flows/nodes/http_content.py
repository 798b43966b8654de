"""This module writes an http node's query and body in the form that their content type names, and reads the answer."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from email.message import Message
from typing import TYPE_CHECKING, Any
from urllib.parse import quote_plus, urlencode, urlsplit
from xml.sax.saxutils import escape

from handfast.contracts import jsontext
from handfast.contracts.codec import bytes_as_json, bytes_from_json
from handfast.contracts.errors import FlowError
from handfast.contracts.schema.json_schema import Schema
from handfast.contracts.schema.navigation import items_of, kinds, options
from handfast.flows.templates import Lookup, as_text, fill, render, whole

if TYPE_CHECKING:
    import httpx

JSON, FORM = "application/json", "application/x-www-form-urlencoded"

_NESTED = "a form or a query holds only plain values and lists of them. Write a nested field as 'card[number]'"
_NOT_TEXT = "a body of the type {} must be text. To send an object, use JSON or " + FORM


def _parsed(content_type: str) -> Message:
    message = Message()
    message["content-type"] = content_type
    return message


def _is_json(media_type: str) -> bool:
    return media_type.endswith(("/json", "+json")) or "json" in media_type.partition("/")[2].split("-")


def why_unsendable(body: Schema, content_type: str) -> str | None:
    """Return why no value with this schema can be sent with this content type, or None if some can."""
    media_type, types = _parsed(content_type).get_content_type(), kinds(body)
    if _is_json(media_type) or not types:
        return None
    if media_type != FORM or "object" not in types:
        return _NOT_TEXT.format(media_type) if types <= {"object", "array"} else None
    fields = [field for option in options(body) for field in option.get("properties", {}).values()]
    is_nested = any(kinds(field) == {"object"} or kinds(items_of(field)) in ({"object"}, {"array"}) for field in fields)
    return _NESTED if is_nested else None


def body_bytes(body: Any, content_type: str, lookup: Lookup) -> bytes | None:
    """Return a body with its references filled in, or None if it is null. Raises FlowError."""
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


def _form(fields: dict[str, Any], charset: str = "utf-8") -> str:
    pairs = [(name, one) for name, value in fields.items() for one in (value if isinstance(value, list) else [value])]
    if any(isinstance(value, dict | list) for _, value in pairs):
        raise FlowError(_NESTED)
    return urlencode([(name, as_text(value)) for name, value in pairs if value is not None], encoding=charset)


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
