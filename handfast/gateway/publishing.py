"""Routes that start runs: plain JSON, CloudEvents, and calls of one agent."""

from __future__ import annotations

import base64
import json
from dataclasses import dataclass
from typing import Annotated, Any, Literal
from urllib.parse import unquote

from fastapi import Depends, Header, Query, Request, Response
from pydantic import BaseModel, Field, ValidationError

from handfast.contracts import documents
from handfast.contracts.escalated import ESCALATED
from handfast.contracts.exceptions import InvalidEvent, RunFailed, UsageError, explain
from handfast.coordinator.mesh import Mesh
from handfast.coordinator.run import Run
from handfast.coordinator.views import Answer
from handfast.gateway.roles import OPERATOR, PUBLISHER, VIEWER, Principal
from handfast.gateway.routing import Caller, TheMesh, guarded_router, reply, roles, run_path
from handfast.telemetry import traces

LONGEST_WAIT = 300
STRUCTURED = "application/cloudevents+json"

router = guarded_router()


class Started(BaseModel):
    run_id: str
    status: Literal["accepted", "unhandled", "waiting", "answered"]
    """unhandled: it is stored, and no agent is subscribed. waiting: the timeout passed, and the run goes on."""
    result: Answer | None = None
    warnings: list[str] = []
    """One for each field of the event that no registered model has."""


class CloudEvent(BaseModel, extra="allow"):
    specversion: Literal["1.0"]
    id: str = Field(min_length=1)
    source: str = Field(min_length=1)
    type: str
    datacontenttype: str = Field(default="application/json", pattern=r"^[^;]*[/+]json\s*(;.*)?$")
    dataversion: int | None = None
    data: Any = None
    data_base64: str | None = None


@dataclass
class Options:
    idempotency_key: Annotated[
        str | None, Header(description="The run's id. The same request with it again starts nothing new.")
    ] = None
    handfast_metadata: Annotated[str | None, Header(description="The run's metadata, as a JSON object.")] = None
    token_budget: Annotated[int | None, Query(ge=0, lt=10**15)] = None

    def keywords(self, caller: Principal, run_id: str | None = None) -> dict[str, Any]:
        metadata = documents.parse(_bytes(self.handfast_metadata or "{}"))
        if not isinstance(metadata, dict):
            raise UsageError("the header Handfast-Metadata must hold a JSON object.")
        if self.idempotency_key:  # An empty one is a variable that was not set, and not a key for all such requests.
            run_id = _text(self.idempotency_key)
        return {"run_id": run_id, "metadata": metadata, "token_budget": self.token_budget, "by": caller.name}


Given = Annotated[Options, Depends()]
Wait = Annotated[str | None, Query(description="Wait for the run's first event of this type.")]
Timeout = Annotated[float, Query(ge=0, le=LONGEST_WAIT, description="How many seconds to wait at most.")]
Version = Annotated[int | None, Query(ge=1, description="By default, the highest that is written now.")]

ANSWERS: dict[int | str, dict[str, Any]] = {200: {"model": Started}, 202: {"model": Started}}
_ANY_JSON = {"required": True, "content": {"application/json": {"schema": {"type": "object"}}}}
_CLOUD = {"required": True, "content": {STRUCTURED: {"schema": CloudEvent.model_json_schema()}}}


@router.post("/events/{type:text}", responses=ANSWERS, openapi_extra=roles(PUBLISHER, requestBody=_ANY_JSON))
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
    if "ce-specversion" in request.headers or _is_structured(request):
        return await _publish_cloudevent(request, mesh, caller, given, wait, timeout, type, version)
    data = await _body(request)
    return await _publish(mesh, caller, type, data, wait, timeout, version=version, **given.keywords(caller))


@router.post("/events", responses=ANSWERS, openapi_extra=roles(PUBLISHER, requestBody=_CLOUD))
async def publish_cloudevent(
    request: Request, mesh: TheMesh, caller: Caller, given: Given, wait: Wait = None, timeout: Timeout = 30
) -> Response:
    """Start a run with a CloudEvent, structured or binary. Its source and id make the run's id."""
    return await _publish_cloudevent(request, mesh, caller, given, wait, timeout)


@router.post(
    "/runs/{run_id:text}/events/{type:text}",
    status_code=202,
    response_model=Started,
    openapi_extra=roles(PUBLISHER, OPERATOR, requestBody=_ANY_JSON),
)
async def publish_later(
    run_id: str,
    type: str,
    request: Request,
    mesh: TheMesh,
    caller: Caller,
    idempotency_key: Annotated[str, Header(min_length=1, description="The event is added once for each.")],
    version: Version = None,
) -> Response:
    """Add a later business event to a run. A publisher may do so for the runs that it started."""
    run, data = mesh.run(run_id), await _body(request)
    caller.need_run(await run.published_by(), OPERATOR)
    await run.publish_json(type, data, key=_text(idempotency_key), version=version, by=caller.name)
    return _answer(Started(run_id=run.id, status="accepted", warnings=await mesh.publisher.unknown_fields(type, data)))


@router.post("/agents/{agent:text}/call", responses=ANSWERS, openapi_extra=roles(PUBLISHER, requestBody=_ANY_JSON))
async def call(
    agent: str, request: Request, mesh: TheMesh, caller: Caller, given: Given, timeout: Timeout = 30
) -> Response:
    """Give one agent an event, and wait for its answer. The body is the event's data."""
    run = await mesh.call(agent, data := await _body(request), **given.keywords(caller))
    warnings = await mesh.publisher.unknown_fields((await mesh.contract(agent)).input.name, data)
    return await _await(run, caller, None, timeout, warnings)


@router.get("/runs/{run_id:text}/result", responses=ANSWERS, openapi_extra=roles(VIEWER, PUBLISHER))
async def result(
    run_id: str,
    mesh: TheMesh,
    caller: Caller,
    type: Annotated[str | None, Query(description="An event type. For a call, leave it out.")] = None,
    timeout: Timeout = 30,
) -> Response:
    """Wait for a run's result. A publisher may do so for the runs that it started."""
    if type is not None:
        await _check_awaited(mesh, caller, type)
    return await _await(mesh.run(run_id), caller, type, timeout, [])


async def _check_awaited(mesh: Mesh, caller: Principal, event_type: str) -> None:
    if event_type == ESCALATED:  # The case is for its approvers, and not for whoever it is about.
        caller.need([VIEWER])
    else:
        await mesh.model_of(event_type)


async def _publish(
    mesh: Mesh, caller: Principal, event_type: str, data: bytes, wait: str | None, timeout: float, **keywords: Any
) -> Response:
    if wait is not None:
        await _check_awaited(mesh, caller, wait)
    run = await mesh.publish_json(event_type, data, **keywords)
    warnings = await mesh.publisher.unknown_fields(event_type, data)
    if wait is not None:
        return await _await(run, caller, wait, timeout, warnings)
    return _answer(Started(run_id=run.id, status="unhandled" if run.unhandled else "accepted", warnings=warnings))


async def _publish_cloudevent(
    request: Request,
    mesh: Mesh,
    caller: Principal,
    given: Options,
    wait: str | None,
    timeout: float,
    event_type: str | None = None,
    version: int | None = None,
) -> Response:
    event, data = _cloudevent(request, await _body(request))
    if event_type not in (None, event.type):
        raise InvalidEvent(f"the CloudEvent's type is {event.type!r:.200}, and the path's is not. Use /api/events.")
    keywords, others = given.keywords(caller, f"{event.source}#{event.id}"), dict(event.model_extra or {})
    trace: dict[str, str] = {name: str(others.pop(name)) for name in ("traceparent", "tracestate") if name in others}
    keywords["metadata"] |= {"cloudevent": others} if others else {}
    with traces.continuing(trace):
        version = version if event.dataversion is None else event.dataversion
        return await _publish(mesh, caller, event.type, data, wait, timeout, version=version, **keywords)


async def _await(run: Run, caller: Principal, event_type: str | None, timeout: float, warnings: list[str]) -> Response:
    caller.need_run(await run.published_by(), VIEWER)
    try:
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


def _cloudevent(request: Request, body: bytes) -> tuple[CloudEvent, bytes]:
    content_type = request.headers.get("content-type", "application/json")
    try:
        if not _is_structured(request):
            attributes = {name[3:]: unquote(value) for name, value in request.headers.items() if name[:3] == "ce-"}
            return CloudEvent.model_validate(attributes | {"datacontenttype": content_type}), body
        event = CloudEvent.model_validate(documents.parse(body))
    except ValidationError as error:
        raise InvalidEvent(
            f"not a CloudEvent with JSON data: {explain(error)}. Send plain JSON to /api/events/TYPE instead."
        ) from None
    try:
        return event, base64.b64decode(event.data_base64) if event.data_base64 else json.dumps(event.data).encode()
    except ValueError:
        raise InvalidEvent("data_base64 is not base64.") from None


def _is_structured(request: Request) -> bool:
    return request.headers.get("content-type", "").lower().startswith(STRUCTURED)


async def _body(request: Request) -> bytes:
    return documents.as_utf8(await request.body(), "the body")


def _text(header: str) -> str:
    return _bytes(header).decode(errors="backslashreplace")


def _bytes(header: str) -> bytes:
    """As they were sent."""
    return header.encode("latin-1")
