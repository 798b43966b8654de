"""These routes read agents, contracts and event types from the registry."""

from __future__ import annotations

from fastapi import Request, Response

from handfast.contracts.contract import Contract
from handfast.coordinator.views.models import AgentView
from handfast.coordinator.views.versions import TypeView
from handfast.gateway.roles import PUBLISHER, VIEWER
from handfast.gateway.routing import Limit, TheMesh, guarded_router, page, reply, roles

router = guarded_router()


@router.get("/agents", response_model=list[AgentView], openapi_extra=roles(VIEWER))
async def list_agents(
    request: Request, mesh: TheMesh, limit: Limit = 200, after: str = "", retired: bool = False
) -> Response:
    """List the agents by name, with their live replicas, backlogs and circuit breakers."""
    found = await mesh.agents(retired=retired, after=after, limit=limit + 1)
    return page(request, found, limit, after=lambda agent: agent.name)


@router.get("/agents/{agent:text}", response_model=Contract, openapi_extra=roles(VIEWER, PUBLISHER))
async def show_contract(agent: str, mesh: TheMesh) -> Response:
    """Return an agent's current contract."""
    return reply((await mesh.contract(agent)).public())


@router.get("/asyncapi.json", openapi_extra=roles(VIEWER, PUBLISHER))
async def asyncapi(mesh: TheMesh) -> Response:
    """Return an AsyncAPI 3 document that describes the whole mesh."""
    return reply(await mesh.asyncapi())


@router.get("/contracts", response_model=list[TypeView], openapi_extra=roles(VIEWER, PUBLISHER))
async def list_event_types(request: Request, mesh: TheMesh, limit: Limit = 200, after: str = "") -> Response:
    """List the event types by name."""
    names = [name for name in (await mesh.registry.refresh()).lineages.names if name > after][: limit + 1]
    return page(request, await mesh.event_types(names), limit, after=lambda view: view.type)


@router.get("/contracts/{type:text}", response_model=TypeView, openapi_extra=roles(VIEWER, PUBLISHER))
async def show_event_type(type: str, mesh: TheMesh) -> Response:
    """Return an event type's versions, with their schemas, differences, converters, readers and writers."""
    return reply((await mesh.event_types([type]))[0])
