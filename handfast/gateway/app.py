"""This module builds the gateway's FastAPI application from its routes, and serves it on a socket."""

from __future__ import annotations

import functools
import socket
from importlib.metadata import version
from pathlib import Path
from typing import Any

import uvicorn
from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse, PlainTextResponse
from fastapi.staticfiles import StaticFiles
from starlette.exceptions import HTTPException

from handfast.contracts.exceptions import HandfastError, StoreReplaced, UsageError
from handfast.coordinator.mesh import Mesh
from handfast.gateway import attachments, contracts, inbox, openapi, problems, protocols, publish, runs, sign_in, usage
from handfast.gateway.connections import Connection, Connections
from handfast.gateway.guard import Authenticator, Guard
from handfast.gateway.settings import GatewaySettings

CONSOLE = Path(__file__).with_name("static")
NO_CONSOLE = (
    "This copy of handfast was built without its console. To add it, install Node.js 20.19 or newer, and then "
    "install handfast again from its source: pip install --force-reinstall --no-deps ."
)

_open = APIRouter(include_in_schema=False)
_SECONDS_TO_FINISH = 3


def has_console() -> bool:
    return (CONSOLE / "index.html").exists()


@_open.get("/")
async def console() -> Response:
    return FileResponse(CONSOLE / "index.html") if has_console() else PlainTextResponse(NO_CONSOLE)


@_open.get("/healthz")
async def alive(request: Request) -> Response:
    """Answer the liveness probe, which fails only for a problem that a restart would fix."""
    return problems.problem(503, "the store was replaced") if request.app.state.lost else PlainTextResponse("ok\n")


@_open.get("/readyz")
async def ready(request: Request) -> Response:
    try:
        await request.app.state.mesh.ping()
    except HandfastError as error:
        request.app.state.lost |= isinstance(error, StoreReplaced)
        return problems.problem(503, "the mesh cannot be reached")
    return PlainTextResponse("ok\n")


def create_app(mesh: Mesh, settings: GatewaySettings, administrators_token: str) -> FastAPI:
    """Build the gateway's application. `mesh` must stay open for as long as the application is served."""
    app = FastAPI(
        title="handfast",
        version=version("handfast"),
        openapi_url=None,
        redirect_slashes=False,
        # A span for each of the console's polls would drown the runs' traces, and FastAPI's logs quote requests.
        telemetry={"tracing": False, "logs": False, "operation_spans": False},
    )
    app.state.mesh, app.state.settings, app.state.lost = mesh, settings, False
    app.state.authenticator = Authenticator(settings, administrators_token)
    app.state.connections = Connections()
    for module in (publish, runs, attachments, usage, inbox, contracts, sign_in, openapi, protocols):
        app.include_router(module.router)
    app.include_router(sign_in.open_router)
    app.include_router(_open)
    if has_console():
        app.mount("/assets", StaticFiles(directory=CONSOLE / "assets"))
    for kind in (HandfastError, HTTPException, RequestValidationError):
        app.add_exception_handler(kind, problems.handle)
    app.add_middleware(Guard, app.state.authenticator, app.state.connections, mesh.settings.max_event_bytes)
    return app


def listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError) as error:
        raise UsageError(f"cannot listen at {host}:{port}: {error}. Choose another with --host or --port.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # asyncio only sets it on sockets that it made.
    return listener


def url_of(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def server_for(app: FastAPI) -> uvicorn.Server:
    """Return a uvicorn server for the application. Run it with `await server.serve([listener])`."""
    protocol: Any = functools.partial(Connection, app.state.connections)
    return uvicorn.Server(
        uvicorn.Config(
            app,
            http=protocol,
            ws="none",
            lifespan="on",
            log_config=None,
            access_log=False,
            server_header=False,
            timeout_graceful_shutdown=_SECONDS_TO_FINISH,
        )
    )
