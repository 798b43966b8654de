"""This module defines the route that reports tokens and cost."""

from __future__ import annotations

from typing import Annotated

from fastapi import Query, Response

from handfast.coordinator.times import time_from
from handfast.coordinator.usage import USUAL_GROUPING, UsageRow
from handfast.gateway.roles import VIEWER
from handfast.gateway.routing import TheMesh, guarded_router, reply, roles

router = guarded_router()

Since = Annotated[str | None, Query(description="A time such as 2030-01-31T09:00Z, or an age such as 7d.")]
By = Annotated[list[str] | None, Query(description="One or more of team, agent, model and day, with commas between.")]


@router.get("/usage", response_model=list[UsageRow], openapi_extra=roles(VIEWER))
async def usage(mesh: TheMesh, since: Since = None, by: By = None) -> Response:
    """The tokens that language models have used, and their cost."""
    start = None if since is None else time_from(since, "since")
    return reply(await mesh.usage(since=start, by=",".join(by or USUAL_GROUPING).split(",")))
