"""These routes start runs, with an event or with a call of one agent.

A request carries its event as plain JSON, as a form with files, or as a CloudEvent in structured or binary mode.
"""

from __future__ import annotations

import base64
import email.utils
import functools
import re
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, NamedTuple
from urllib.parse import unquote

from fastapi import Depends, Header, Query, Request, Response
from pydantic import BaseModel, Field, ValidationError

from handfast.contracts import jsontext
from handfast.contracts.events import ESCALATED
from handfast.contracts.exceptions import InvalidEvent, RunFailed, UsageError, explain
from handfast.contracts.schema import documents
from handfast.contracts.schema.json_schema import Schema
from handfast.coordinator.mesh import Mesh
from handfast.coordinator.run import Run
from handfast.coordinator.views.models import Answer
from handfast.core.labels import from_pairs
from handfast.gateway import forms
from handfast.gateway.roles import ADMIN, OPERATOR, PUBLISHER, VIEWER, Forbidden, Principal
from handfast.gateway.routing import Caller, TheMesh, guarded_router, reply, roles, run_path, while_connected
from handfast.telemetry import traces

STRUCTURED = "application/cloudevents+json"
LONGEST_WAIT = 300
_JSON_TYPE = re.compile(r"[^;]*[/+]json\s*(;|$)", re.IGNORECASE)
_VERSION = re.compile(r"[0-9]{1,9}(\.0)?")

router = guarded_router()


class CloudEvent(BaseModel, extra="allow"):
    specversion: Literal["1.0"]
    id: str = Field(min_length=1)
    source: str = Field(min_length=1)
    type: str
    datacontenttype: str | None = None
    data: Any = None
    data_base64: str | None = None


class Incoming(NamedTuple):
    """This holds the event that a request carries, whether it came as plain JSON or as a CloudEvent."""

    type: str
    data: bytes
    version: int | None
    id: str | None = None
    attributes: Mapping[str, Any] = {}
    """These are the CloudEvent's remaining attributes, which are stored in the run's metadata."""
    trace: Mapping[str, str] = {}


async def body_of(request: Request, schemas: Callable[[], Awaitable[list[Schema]]]) -> bytes:
    """Return the event that a request's body holds. Only a form needs the event's `schemas`."""
    if forms.is_form(request):
        return await forms.event_in(request, await schemas())
    return documents.as_utf8(await request.body(), "the body")


async def incoming(request: Request, mesh: Mesh, event_type: str | None = None, version: int | None = None) -> Incoming:
    """Read the event from a request. If the path gives no `event_type`, the request must be a CloudEvent."""
    is_structured = request.headers.get("content-type", "").lower().startswith(STRUCTURED)
    if event_type is not None and not (is_structured or "ce-specversion" in request.headers):
        schemas = functools.partial(mesh.schemas_of, event_type, version)
        return Incoming(event_type, await body_of(request, schemas), version)
    try:
        event, data = (_structured if is_structured else _binary)(request, await request.body())
    except ValidationError as error:
        raise InvalidEvent(
            f"not a CloudEvent: {explain(error)}. Send plain JSON to /api/events/TYPE instead."
        ) from None
    if event_type not in (None, event.type):
        raise InvalidEvent(f"the CloudEvent's type is {event.type!r:.200}, and the path names another.")
    others = {name: value for name, value in (event.model_extra or {}).items() if value is not None}
    trace: dict[str, str] = {name: str(others.pop(name)) for name in ("traceparent", "tracestate") if name in others}
    if _VERSION.fullmatch(str(others.get("dataversion"))):  # Another producer may mean something else by it.
        version = int(float(others.pop("dataversion")))
    data = _as_an_object(event, data)
    return Incoming(event.type, data, version, f"{event.source}#{event.id}", others, trace)


def _binary(request: Request, body: bytes) -> tuple[CloudEvent, bytes]:
    attributes = {name[3:]: _attribute(value) for name, value in request.headers.items() if name[:3] == "ce-"}
    return CloudEvent.model_validate(attributes | {"datacontenttype": request.headers.get("content-type")}), body


def _attribute(header: str) -> str:
    """Read a header as the HTTP binding says: take it out of any quotes, and then decode its percent signs."""
    try:
        text = _bytes(header).decode()
        return unquote(email.utils.unquote(text) if text.startswith('"') else text, errors="strict")
    except UnicodeDecodeError:
        raise InvalidEvent(
            f"the header value {_text(header)!r:.100} is not percent-encoded UTF-8. Write % as %25."
        ) from None


def _structured(_: Request, body: bytes) -> tuple[CloudEvent, bytes]:
    event = CloudEvent.model_validate(documents.parse(documents.as_utf8(body, "the body"), as_written=True))
    if not event.data_base64:
        return event, b"" if event.data is None else jsontext.dumps(event.data)
    try:
        return event, base64.b64decode(event.data_base64)
    except ValueError:
        raise InvalidEvent("data_base64 is not base64.") from None


def _as_an_object(event: CloudEvent, data: bytes) -> bytes:
    """Return a CloudEvent's data as an event's, which is an object. Other JSON goes into the field `data`."""
    if data and event.datacontenttype and not _JSON_TYPE.match(event.datacontenttype):
        raise InvalidEvent(
            f"the CloudEvent's datacontenttype is {event.datacontenttype!r:.100}. Send its data as JSON."
        )
    if (data := documents.as_utf8(data, "the data")).strip() in (b"", b"null"):
        return b"{}"
    if data.lstrip().startswith(b"{"):
        return data
    documents.parse(data)
    return b'{"data":%s}' % data


class Started(BaseModel):
    run_id: str
    status: Literal["accepted", "unhandled", "waiting", "answered"]
    """"unhandled" means that the event is stored, but no agent subscribes to it.

    "waiting" means that the timeout passed, and the run goes on.
    """
    result: Answer | None = None
    warnings: list[str] = []
    """There is one warning for each field of the event that no registered schema has."""


@dataclass
class Options:
    """These are the headers and query parameters that the routes which start a run share."""

    idempotency_key: Annotated[
        str | None, Header(description="The run's id. The same request with it again starts nothing new.")
    ] = None
    handfast_metadata: Annotated[str | None, Header(description="The run's metadata, as a JSON object.")] = None
    label: Annotated[list[str] | None, Query(description="A label of the run, as NAME=VALUE.")] = None
    token_budget: Annotated[int | None, Query(ge=0, lt=10**15)] = None

    def keywords(self, caller: Principal, run_id: str | None = None) -> dict[str, Any]:
        metadata = documents.parse(_bytes(self.handfast_metadata or "{}"))
        if not isinstance(metadata, dict):
            raise UsageError("the header Handfast-Metadata must hold a JSON object.")
        # An empty key comes from an unset variable. Ignore it, or all such requests would share one run.
        if self.idempotency_key:
            run_id = _text(self.idempotency_key)
        options = {"labels": from_pairs(self.label), "metadata": metadata, "token_budget": self.token_budget}
        return {"run_id": run_id, "by": caller.name, **options}


Given = Annotated[Options, Depends()]
Wait = Annotated[str | None, Query(description="Wait for the first event of this type that follows from this one.")]
Timeout = Annotated[float, Query(ge=0, le=LONGEST_WAIT, description="How many seconds to wait at most.")]
Version = Annotated[int | None, Query(ge=1, description="By default, the highest that is written now.")]

ANSWERS: dict[int | str, dict[str, Any]] = {200: {"model": Started}, 202: {"model": Started}}
_AN_EVENT = {
    "required": True,
    "content": {"application/json": {"schema": {"type": "object"}}, forms.MEDIA_TYPE: forms.described({})},
}
_CLOUD = {"required": True, "content": {STRUCTURED: {"schema": CloudEvent.model_json_schema()}}}


@router.post("/events/{type:text}", responses=ANSWERS, openapi_extra=roles(PUBLISHER, requestBody=_AN_EVENT))
async def publish(
    type: str,
    request: Request,
    mesh: TheMesh,
    caller: Caller,
    given: Given,
    wait: Wait = None,
    timeout: Timeout = 30,
    version: Version = None,
) -> Response:
    """Start a run with an event. The body is its data."""
    return await _publish(request, mesh, caller, await incoming(request, mesh, type, version), given, wait, timeout)


@router.post("/events", responses=ANSWERS, openapi_extra=roles(PUBLISHER, requestBody=_CLOUD))
async def publish_cloudevent(
    request: Request, mesh: TheMesh, caller: Caller, given: Given, wait: Wait = None, timeout: Timeout = 30
) -> Response:
    """Start a run with a CloudEvent, structured or binary. Its source and id make the run's id."""
    return await _publish(request, mesh, caller, await incoming(request, mesh), given, wait, timeout)


@router.post(
    "/runs/{run_id:text}/events/{type:text}",
    status_code=202,
    responses=ANSWERS,
    openapi_extra=roles(PUBLISHER, OPERATOR, requestBody=_AN_EVENT),
)
async def publish_later(
    run_id: str,
    type: str,
    request: Request,
    mesh: TheMesh,
    caller: Caller,
    idempotency_key: Annotated[str | None, Header(description="The event is added only once per key.")] = None,
    wait: Wait = None,
    timeout: Timeout = 30,
    version: Version = None,
) -> Response:
    """Add a later business event to a run. A publisher may do so for the runs that it started."""
    caller.need_run(await (run := mesh.run(run_id)).published_by(), OPERATOR)
    event, catalog = await incoming(request, mesh, type, version), await mesh.registry.refresh()
    # A join would mistake the event for that agent's output, which a person may have had to approve.
    if not caller.has(ADMIN) and (author := next((one for one in catalog.agents if type in catalog.writes(one)), None)):
        raise Forbidden(
            f"{type} is an output of {catalog.name_of(author)}, so only an administrator may add one to a run."
        )
    if not (key := _text(idempotency_key) if idempotency_key else event.id):
        raise UsageError("give the header Idempotency-Key, so that the event is added only once.")
    if wait is not None:
        await _check_awaited(mesh, caller, wait)
    added = await run.publish_json(type, event.data, key=key, version=event.version, by=caller.name)
    warnings = await mesh.publisher.unknown_fields(type, event.data)
    if wait is not None:
        return await _await(request, added, caller, wait, timeout, warnings)
    return _answer(Started(run_id=run.id, status="accepted", warnings=warnings))


@router.post("/agents/{agent:text}/call", responses=ANSWERS, openapi_extra=roles(PUBLISHER, requestBody=_AN_EVENT))
async def call(
    agent: str, request: Request, mesh: TheMesh, caller: Caller, given: Given, timeout: Timeout = 30
) -> Response:
    """Give one agent an event, and wait for its answer. The body is the event's data."""

    async def schemas() -> list[Schema]:
        return await mesh.schemas_of(*(await mesh.contract(agent)).input.type)

    run = await mesh.call(agent, data := await body_of(request, schemas), **given.keywords(caller))
    warnings = await mesh.publisher.unknown_fields(mesh.registry.catalog.agent(agent).contract.input.name, data)
    return await _await(request, run, caller, None, timeout, warnings)


@router.get("/runs/{run_id:text}/result", responses=ANSWERS, openapi_extra=roles(VIEWER, PUBLISHER))
async def result(
    run_id: str,
    request: Request,
    mesh: TheMesh,
    caller: Caller,
    type: Annotated[str | None, Query(description="An event type. For a call, leave it out.")] = None,
    timeout: Timeout = 30,
) -> Response:
    """Wait for a run's result. A publisher may do so for the runs that it started."""
    if type is not None:
        await _check_awaited(mesh, caller, type)
    return await _await(request, mesh.run(run_id), caller, type, timeout, [])


async def _check_awaited(mesh: Mesh, caller: Principal, event_type: str) -> None:
    if event_type == ESCALATED:  # An escalation is meant for its approvers, and not for the publisher that it is about.
        caller.need([VIEWER])
    else:
        await mesh.model_of(event_type)


async def _publish(
    request: Request, mesh: Mesh, caller: Principal, event: Incoming, given: Options, wait: str | None, timeout: float
) -> Response:
    if wait is not None:
        await _check_awaited(mesh, caller, wait)
    keywords = given.keywords(caller, event.id)
    keywords["metadata"] |= {"cloudevent": event.attributes} if event.attributes else {}
    with traces.continuing(event.trace):
        run = await mesh.publish_json(event.type, event.data, version=event.version, **keywords)
    warnings = await mesh.publisher.unknown_fields(event.type, event.data)
    if wait is not None:
        return await _await(request, run, caller, wait, timeout, warnings)
    return _answer(Started(run_id=run.id, status="unhandled" if run.unhandled else "accepted", warnings=warnings))


async def _await(
    request: Request, run: Run, caller: Principal, event_type: str | None, timeout: float, warnings: list[str]
) -> Response:
    caller.need_run(await run.published_by(), VIEWER)
    try:
        async with while_connected(request.receive):
            if event_type is None:
                answer = await run.answer(timeout)
            else:
                answer = Answer(type=event_type, data=await run.result_json(event_type, timeout))
    except TimeoutError:
        return _answer(Started(run_id=run.id, status="waiting", warnings=warnings))
    except RunFailed as failure:
        raise caller.may_know(failure) from None
    return _answer(Started(run_id=run.id, status="answered", result=answer, warnings=warnings))


def _answer(started: Started) -> Response:
    path = run_path(started.run_id)
    return reply(started, 200 if started.result else 202, **({"location": path} if len(path) < 2000 else {}))


def _text(header: str) -> str:
    return _bytes(header).decode(errors="backslashreplace")


def _bytes(header: str) -> bytes:
    """Return the header's bytes as they were sent. Starlette decodes headers as Latin-1."""
    return header.encode("latin-1")
