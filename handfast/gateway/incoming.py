"""An event as a request carries it: plain JSON, or a CloudEvent in structured or binary mode."""

from __future__ import annotations

import base64
import json
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple
from urllib.parse import unquote

from fastapi import Request
from pydantic import BaseModel, Field, ValidationError

from handfast.contracts import documents
from handfast.contracts.exceptions import InvalidEvent, explain

STRUCTURED = "application/cloudevents+json"


class CloudEvent(BaseModel, extra="allow"):
    specversion: Literal["1.0"]
    id: str = Field(min_length=1)
    source: str = Field(min_length=1)
    type: str
    datacontenttype: str = Field(default="application/json", pattern=r"^[^;]*[/+]json\s*(;.*)?$")
    dataversion: int | None = None
    data: Any = None
    data_base64: str | None = None


class Incoming(NamedTuple):
    type: str
    data: bytes
    version: int | None
    id: str | None = None
    attributes: Mapping[str, Any] = {}
    """Those of a CloudEvent that have no other place."""
    trace: Mapping[str, str] = {}


async def body_of(request: Request) -> bytes:
    return documents.as_utf8(await request.body(), "the body")


async def incoming(request: Request, event_type: str | None = None, version: int | None = None) -> Incoming:
    """With no type from the path, it must be a CloudEvent."""
    is_structured = request.headers.get("content-type", "").lower().startswith(STRUCTURED)
    if event_type is not None and not (is_structured or "ce-specversion" in request.headers):
        return Incoming(event_type, await body_of(request), version)
    try:
        event, data = (_structured if is_structured else _binary)(request, await body_of(request))
    except ValidationError as error:
        raise InvalidEvent(
            f"not a CloudEvent with JSON data: {explain(error)}. Send plain JSON to /api/events/TYPE instead."
        ) from None
    if event_type not in (None, event.type):
        raise InvalidEvent(f"the CloudEvent's type is {event.type!r:.200}, and the path names another.")
    others = dict(event.model_extra or {})
    trace: dict[str, str] = {name: str(others.pop(name)) for name in ("traceparent", "tracestate") if name in others}
    version = version if event.dataversion is None else event.dataversion
    return Incoming(event.type, data, version, f"{event.source}#{event.id}", others, trace)


def _binary(request: Request, body: bytes) -> tuple[CloudEvent, bytes]:
    attributes = {name[3:]: unquote(value) for name, value in request.headers.items() if name[:3] == "ce-"}
    content_type = request.headers.get("content-type", "application/json")
    return CloudEvent.model_validate(attributes | {"datacontenttype": content_type}), body


def _structured(_: Request, body: bytes) -> tuple[CloudEvent, bytes]:
    event = CloudEvent.model_validate(documents.parse(body))
    try:
        return event, base64.b64decode(event.data_base64) if event.data_base64 else json.dumps(event.data).encode()
    except ValueError:
        raise InvalidEvent("data_base64 is not base64.") from None
