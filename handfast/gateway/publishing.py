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
from handfast.contracts.exceptions import InvalidEvent, UsageError, explain
from handfast.coordinator.mesh import Mesh
from handfast.coordinator.run import Run
from handfast.coordinator.views import Answer
from handfast.gateway.roles import PUBLISHER, VIEWER, Principal
from handfast.gateway.routing import Caller, TheMesh, guarded_router, reply, roles, run_path

LONGEST_WAIT = 300
STRUCTURED = "application/cloudevents+json"

router = guarded_router()


class Started(BaseModel):
    run_id: str
    status: Literal["accepted", "unhandled", "waiting", "answered"]
    """unhandled: it is stored, and no agent is subscribed. waiting: the timeout passed, and the run goes on."""
    result: Answer | None = None


class CloudEvent(BaseModel):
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
            run_id = _bytes(self.idempotency_key).decode(errors="backslashreplace")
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
    data = documents.as_utf8(await request.body(), "the body")
    return await _publish(mesh, caller, type, data, wait, timeout, version=version, **given.keywords(caller))


@router.post("/events", responses=ANSWERS, openapi_extra=roles(PUBLISHER, requestBody=_CLOUD))
async def publish_cloudevent(
    request: Request, mesh: TheMesh, caller: Caller, given: Given, wait: Wait = None, timeout: Timeout = 30
) -> Response:
    """Start a run with a CloudEvent, structured or binary. Its source and id make the run's id."""
    event, data = _cloudevent(request, documents.as_utf8(await request.body(), "the body"))
    keywords = given.keywords(caller, f"{event.source}#{event.id}")
    return await _publish(mesh, caller, event.type, data, wait, timeout, version=event.dataversion, **keywords)


@router.post("/agents/{agent:text}/call", responses=ANSWERS, openapi_extra=roles(PUBLISHER, requestBody=_ANY_JSON))
async def call(
    agent: str, request: Request, mesh: TheMesh, caller: Caller, given: Given, timeout: Timeout = 30
) -> Response:
    """Give one agent an event, and wait for its answer. The body is the event's data."""
    run = await mesh.call(agent, documents.as_utf8(await request.body(), "the body"), **given.keywords(caller))
    return await _await(run, caller, None, timeout)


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
    return await _await(mesh.run(run_id), caller, type, timeout)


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
    if wait is not None:
        return await _await(run, caller, wait, timeout)
    return _answer(Started(run_id=run.id, status="unhandled" if run.unhandled else "accepted"))


async def _await(run: Run, caller: Principal, event_type: str | None, timeout: float) -> Response:
    caller.need_run(await run.published_by(), VIEWER)
    try:
        if event_type is None:
            answer = await run.answer(timeout)
        else:
            answer = Answer(type=event_type, data=await run.result_json(event_type, timeout))
    except TimeoutError:
        return _answer(Started(run_id=run.id, status="waiting"))
    return _answer(Started(run_id=run.id, status="answered", result=answer))


def _answer(started: Started) -> Response:
    path = run_path(started.run_id)
    return reply(started, 200 if started.result else 202, **({"location": path} if len(path) < 2000 else {}))


def _cloudevent(request: Request, body: bytes) -> tuple[CloudEvent, bytes]:
    content_type = request.headers.get("content-type", "application/json")
    try:
        if not content_type.lower().startswith(STRUCTURED):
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


def _bytes(header: str) -> bytes:
    """As they were sent."""
    return header.encode("latin-1")
