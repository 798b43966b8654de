"""These routes serve MCP and A2A. Their packages are optional and slow to import, so each is imported on first use."""

from __future__ import annotations

import asyncio
import importlib
import sys
from typing import Annotated, Any

from fastapi import Query, Request, Response
from starlette.types import Message, Receive, Scope, Send

from handfast.coordinator.mesh import Mesh
from handfast.gateway.exposed import exposed_agent, need_extra
from handfast.gateway.oauth_metadata import MCP_PATH, base_url
from handfast.gateway.roles import PUBLISHER, VIEWER, Principal
from handfast.gateway.routing import Caller, TheMesh, guarded_router, reply, roles

router = guarded_router("")

_OPTIONS: dict[str, Any] = {"include_in_schema": False, "openapi_extra": roles(VIEWER, PUBLISHER)}
_A2aVersion = Annotated[str | None, Query(alias="A2A-Version")]
"""A2A lets a client name its version in the query, as well as in a header."""


async def _load(feature: str, extra: str, module: str) -> None:
    if f"handfast.gateway.{module}" not in sys.modules:
        need_extra(feature, extra)
        await asyncio.to_thread(importlib.import_module, f"handfast.gateway.{module}")


class _McpExchange(Response):
    """This response handles one request with a new MCP server, so that no session ties a client to one gateway."""

    def __init__(self, mesh: Mesh, caller: Principal, body: bytes) -> None:
        super().__init__()
        self._mesh, self._caller, self._body = mesh, caller, body

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        from mcp.server.streamable_http_manager import StreamableHTTPSessionManager

        from handfast.gateway import mcp_tools

        server = mcp_tools.Tools(self._mesh, self._caller, mcp_tools.USUAL_WAIT).server()
        unread = [mcp_tools.keeping_digits(self._body)]

        async def replay() -> Message:
            return {"type": "http.request", "body": unread.pop()} if unread else await receive()

        largest = max(len(self._body), len(unread[0]), 1)  # The gateway has applied its own limit.
        manager = StreamableHTTPSessionManager(server, stateless=True, max_request_body_size=largest)
        async with manager.run():
            await manager.handle_request(scope, replay, send)


@router.post(MCP_PATH, **_OPTIONS)
async def mcp(request: Request, mesh: TheMesh, caller: Caller) -> Response:
    await _load("MCP", "mcp", "mcp_tools")
    return _McpExchange(mesh, caller, await request.body())


@router.get("/a2a/{agent:text}/.well-known/agent-card.json", **_OPTIONS)
async def a2a_card(agent: str, request: Request, mesh: TheMesh) -> Response:
    await _load("A2A", "a2a", "a2a_tasks")
    from handfast.gateway.a2a_tasks import card

    return reply(card(await exposed_agent(mesh, agent), base_url(request.app.state.settings, request)))


@router.post("/a2a/{agent:text}", **_OPTIONS)
@router.post("/a2a/{agent:text}/", **_OPTIONS)
async def a2a(agent: str, request: Request, mesh: TheMesh, version: _A2aVersion = None) -> Response:
    await _load("A2A", "a2a", "a2a_tasks")
    from handfast.gateway.a2a_tasks import answer

    return await answer(request, mesh, await exposed_agent(mesh, agent), version)
