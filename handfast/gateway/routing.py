"""This module holds what the routes share: role checks, the encoding of ids in paths, and pagination."""

from __future__ import annotations

from collections.abc import Callable, Coroutine, Sequence
from typing import Annotated, Any, TypeVar
from urllib.parse import quote, unquote, urlencode

from fastapi import APIRouter, Depends, Query, Request, Response
from fastapi.routing import APIRoute
from starlette.convertors import Convertor, register_url_convertor

from handfast.contracts.exceptions import NotFound
from handfast.coordinator.mesh import Mesh
from handfast.coordinator.views.models import to_json
from handfast.gateway.roles import Principal

T = TypeVar("T")

ROLES = "x-roles"
LARGEST_PAGE = 500

_UNSENDABLE = ("", ".", "..")
"""A client drops these segments from a path even if they are escaped, so they are written with the prefix "="."""


class _Text(Convertor[str]):
    """This path convertor lets a segment hold any text, such as an id with an escaped slash."""

    regex = "[^/]+"

    def convert(self, value: str) -> str:
        if value[0] == "=" and value[1:] in _UNSENDABLE:
            return value[1:]
        try:
            return unquote(value, errors="surrogatepass")
        except UnicodeDecodeError:
            raise NotFound("the path is not UTF-8.") from None

    def to_string(self, value: str) -> str:
        return f"={value}" if value in _UNSENDABLE else quote(value, safe="", errors="surrogatepass")


register_url_convertor("text", _Text())


def run_path(run_id: str) -> str:
    return f"/api/runs/{_Text().to_string(run_id)}"


class _Guarded(APIRoute):
    """This route checks the caller's roles before it reads the body. If it names no role, it requires admin."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handler, roles = super().get_route_handler(), (self.openapi_extra or {}).get(ROLES, [])

        async def guarded(request: Request) -> Response:
            request.user.need(roles)
            return await handler(request)

        return guarded


def guarded_router(prefix: str = "/api") -> APIRouter:
    return APIRouter(prefix=prefix, route_class=_Guarded, generate_unique_id_function=lambda route: route.name)


def roles(*allowed: str, **more: Any) -> dict[str, Any]:
    """Return the `openapi_extra` of a route that admits these roles. `_Guarded` enforces it."""
    return {ROLES: list(allowed), **more}


async def _mesh(request: Request) -> Mesh:
    mesh: Mesh = request.app.state.mesh
    if not mesh.bus.connection.client.is_connected:
        await mesh.ping()
    return mesh


async def _principal(request: Request) -> Principal:
    principal: Principal = request.user
    return principal


TheMesh = Annotated[Mesh, Depends(_mesh)]
Caller = Annotated[Principal, Depends(_principal)]
Limit = Annotated[int, Query(ge=1, le=LARGEST_PAGE, description="The Link header names the next page, if any.")]


def reply(value: Any, status: int = 200, **headers: str) -> Response:
    return Response(to_json(value), status, headers, "application/json")


def page(request: Request, items: Sequence[T], limit: int, **cursor: Callable[[T], object]) -> Response:
    """Return one page, with a Link header if there is another. Pass `limit + 1` items to show that there is."""
    if len(items) <= limit:
        return reply(items)
    query = dict(request.query_params) | {name: str(read(items[limit - 1])) for name, read in cursor.items()}
    return reply(items[:limit], link=f'<{request.scope["path"]}?{urlencode(query, errors="replace")}>; rel="next"')
