"""Routes that read runs, and that redrive and cancel them."""

from __future__ import annotations

import time
from collections.abc import AsyncIterator
from contextlib import aclosing
from operator import attrgetter
from typing import Annotated, Any

from fastapi import Header, Query, Request, Response
from fastapi.responses import StreamingResponse
from fastapi.sse import format_sse_event
from pydantic import BaseModel

from handfast.contracts.exceptions import HandfastError, Refusal
from handfast.coordinator.run import Run
from handfast.coordinator.times import time_from
from handfast.coordinator.views.audit import AuditRow
from handfast.coordinator.views.models import (
    EventView,
    ListedRun,
    Reopened,
    RunView,
    StepDetail,
    Text,
    to_json,
)
from handfast.core.labels import from_pairs
from handfast.core.run import Status
from handfast.gateway.roles import OPERATOR, VIEWER
from handfast.gateway.routing import Caller, Closed, Limit, TheMesh, guarded_router, page, reply, roles

LONGEST_STREAM = 300
"""A client then connects again, and so its token is checked again."""

router = guarded_router()


class Why(Closed):
    reason: str = ""


class Redrive(Why):
    agent: str | None = None
    code: str | None = None


class Cancelled(BaseModel):
    stopped: int
    """How many steps were open."""


@router.get("/runs", response_model=list[ListedRun], openapi_extra=roles(VIEWER))
async def list_runs(
    request: Request,
    mesh: TheMesh,
    label: Annotated[list[str] | None, Query(description="A label that the run has, as NAME=VALUE.")] = None,
    status: Status | None = None,
    type: Annotated[str | None, Query(description="The type of the run's first event.")] = None,
    waiting_on: Annotated[str | None, Query(description="An agent that has an open step in the run.")] = None,
    code: Annotated[str | None, Query(description="The code of a failure that counts against the run.")] = None,
    since: Annotated[str | None, Query(description="The earliest start, as a time or an age such as 24h.")] = None,
    until: Annotated[str | None, Query(description="A time or an age before which the run started.")] = None,
    id_prefix: Annotated[str | None, Query(description="The start of the run's id.")] = None,
    limit: Limit = 50,
    before: str | None = None,
    failed: bool = False,
    position: Annotated[int | None, Query(ge=1, lt=10**18)] = None,
) -> Response:
    """The runs that match every filter, newest first. With `failed`, only those that have a failure to redrive."""
    found = await mesh.runs(
        limit + 1,
        labels=from_pairs(label),
        status=status,
        type=type,
        waiting_on=waiting_on,
        code=code,
        since=None if since is None else time_from(since, "since"),
        until=None if until is None else time_from(until, "until"),
        id_prefix=id_prefix,
        before=before,
        failed=failed,
        position=position,
    )
    return page(request, found, limit, position=attrgetter("position"))


@router.get("/runs/{run_id:text}", response_model=RunView, openapi_extra=roles(VIEWER))
async def show_run(
    run_id: str, mesh: TheMesh, data: Annotated[bool, Query(description="With its events' data.")] = True
) -> Response:
    return reply(await mesh.run(run_id).show(data=data))


@router.get("/runs/{run_id:text}/steps/{step_id:text}", response_model=StepDetail, openapi_extra=roles(VIEWER))
async def show_step(run_id: str, step_id: str, mesh: TheMesh) -> Response:
    """What a step received and produced."""
    return reply(await mesh.run(run_id).step(step_id))


@router.get("/runs/{run_id:text}/audit", response_model=list[AuditRow], openapi_extra=roles(VIEWER))
async def audit_run(run_id: str, mesh: TheMesh, verify: bool = False) -> Response:
    return reply(await mesh.run(run_id).audit(verify=verify))


@router.get("/runs/{run_id:text}/audit/{sha256:text}", openapi_extra=roles(VIEWER))
async def stored_data(run_id: str, sha256: str, mesh: TheMesh) -> Response:
    """The very bytes that one of the audit trail's hashes was taken of."""
    return Response(await mesh.run(run_id).stored(sha256), media_type="application/json")


_STREAM: dict[int | str, dict[str, Any]] = {200: {"content": {"text/event-stream": {}}}}


@router.get("/runs/{run_id:text}/events", response_class=Response, responses=_STREAM, openapi_extra=roles(VIEWER))
async def watch_run(
    run_id: str,
    mesh: TheMesh,
    last_event_id: Annotated[str | None, Header()] = None,
    data: Annotated[bool, Query(description="With the events' data.")] = True,
) -> Response:
    """Server-sent events: `event` for each of the run's events, `text` for what a model is saying, `run` for its view
    after each change, and `end` once no step is open."""
    run = mesh.run(run_id)
    known = list((await run.tree()).shown)
    had = set(known[: known.index(last_event_id) + 1] if last_event_id in known else ())
    return StreamingResponse(
        _stream(run, had, data), media_type="text/event-stream", headers={"X-Accel-Buffering": "no"}
    )


async def _stream(run: Run, had: set[str], data: bool) -> AsyncIterator[bytes]:
    ends_at = time.monotonic() + LONGEST_STREAM
    try:
        async with aclosing(run.follow(data=data)) as changes:
            async for item in changes:
                if isinstance(item, EventView) and item.id not in had:
                    yield format_sse_event(event="event", id=item.id, data_str=to_json(item))
                elif not isinstance(item, EventView):
                    yield format_sse_event(event="text" if isinstance(item, Text) else "run", data_str=to_json(item))
                if time.monotonic() > ends_at:
                    return
        yield format_sse_event(event="end", data_str="{}")
    except HandfastError as error:
        yield format_sse_event(event="trouble", data_str=to_json({"detail": str(error)}))


@router.post("/runs/{run_id:text}/redrive", response_model=list[Reopened], openapi_extra=roles(OPERATOR))
async def redrive(run_id: str, mesh: TheMesh, caller: Caller, which: Redrive | None = None) -> Response:
    """Reopen the run's failed steps, or those of one agent or code."""
    if not (reopened := await mesh.redrive(run_id, **dict(which or Redrive()), by=caller.name)):
        raise Refusal("the run has no such failed step of an agent that is registered.")
    return reply(reopened)


@router.post("/runs/{run_id:text}/cancel", response_model=Cancelled, openapi_extra=roles(OPERATOR))
async def cancel(run_id: str, mesh: TheMesh, caller: Caller, why: Why | None = None) -> Response:
    return reply(Cancelled(stopped=await mesh.cancel(run_id, reason=(why or Why()).reason, by=caller.name)))
