"""This module reduces an A2A request to what the A2A library has to read.

The library turns each value into a protobuf message, which takes seconds for each megabyte, and it quotes a bad request
in its answer and its log. The gateway takes a data part from the request's own JSON, and it reads no metadata.
"""

from __future__ import annotations

import json
from typing import Any

from fastapi import Request
from starlette.types import Message

from handfast.contracts.exceptions import TooLarge

LARGEST_ENVELOPE = 64 * 1024
"""This limits a request apart from its metadata and the content of its parts."""


def reduced(request: Request, body: bytes) -> Request:
    """Return a request whose data parts and metadata are empty. Raises TooLarge."""

    async def receive() -> Message:
        return {"type": "http.request", "body": body}

    try:
        parsed = json.loads(body)
    except (ValueError, RecursionError):  # The library says what is wrong.
        return request
    params = _member(parsed, "params", dict)
    message = _member(params, "message", dict)
    content = 0
    for holder in (params, message, *(parts := _member(message, "parts", list)[:LARGEST_ENVELOPE])):
        if _member(holder, "metadata", dict):
            holder["metadata"] = {}
    for part in parts:
        if isinstance(part, dict) and part.get("data"):
            part["data"] = {}
        content += sum(len(json.dumps(text)) for name in ("text", "raw") if (text := _member(part, name, str)))
    if len(body := json.dumps(parsed).encode()) - content > LARGEST_ENVELOPE:
        raise TooLarge(f"apart from the content of its parts, a request may have {LARGEST_ENVELOPE:,} bytes.")
    return Request(request.scope, receive)


def _member(holder: Any, name: str, kind: type) -> Any:
    """Return an object's member if it has this type, and otherwise an empty value of that type."""
    return holder[name] if isinstance(holder, dict) and isinstance(holder.get(name), kind) else kind()
