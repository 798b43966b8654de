"""This module holds what the routes share: checks of roles and queries, ids in paths, waits and pagination."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Sequence
from typing import Annotated, Any, TypeVar
from urllib.parse import quote, unquote, urlencode

from fastapi import APIRouter, Depends, Query, Request, Response
from fastapi.dependencies.models import Dependant
from fastapi.routing import APIRoute
from pydantic import BaseModel, model_validator
from starlette.convertors import Convertor, register_url_convertor
from starlette.requests import ClientDisconnect
from starlette.types import Receive

from handfast.contracts.exceptions import MOST_PROBLEMS_SHOWN, FieldProblem, InvalidEvent, NotFound, suggestion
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
    """This route checks the caller's roles and the query before it reads the body. With no role, it requires admin."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handler, roles = super().get_route_handler(), (self.openapi_extra or {}).get(ROLES, [])
        parameters = list(dict.fromkeys(_query_parameters(self.dependant)))

        async def guarded(request: Request) -> Response:
            request.user.need(roles)
            _check_query(request, parameters)
            return await handler(request)

        return guarded


def _query_parameters(dependant: Dependant) -> Iterator[str]:
    yield from (parameter.alias for parameter in dependant.query_params)
    for dependency in dependant.dependencies:
        yield from _query_parameters(dependency)


def _check_query(request: Request, known: list[str]) -> None:
    """Refuse an unknown parameter. A misspelt filter would otherwise be ignored, and the answer would look right."""
    try:  # Starlette replaces what it cannot decode, which would make two labels one.
        unquote(request.scope["query_string"].decode("ascii"), errors="strict")
    except UnicodeDecodeError:
        raise InvalidEvent("the query is not percent-encoded UTF-8. Write ü as %C3%BC, for example.") from None
    if not (unknown := [name for name in request.query_params if name not in known][:MOST_PROBLEMS_SHOWN]):
        return
    found = [FieldProblem(path=(name[:80],), kind="unknown", message="is not a query parameter") for name in unknown]
    names = ", ".join(f"{name!r:.80}" for name in unknown)
    takes = f"It takes: {', '.join(known)}." if known else "It takes none."
    raise InvalidEvent(f"this route has no query parameter {names}.{suggestion(unknown[0], known)} {takes}", found)


class Closed(BaseModel, extra="forbid"):
    """This is the base of a request's model that refuses unknown keys, however many there are."""

    @model_validator(mode="before")
    @classmethod
    def _with_few_unknown_keys(cls, given: Any) -> Any:
        """Leave out all but the first unknown keys, since Pydantic makes an error for each."""
        if not isinstance(given, dict):
            return given
        unknown = itertools.islice((key for key in given if key not in cls.model_fields), MOST_PROBLEMS_SHOWN)
        return {key: given[key] for key in (*cls.model_fields, *unknown) if key in given}


@contextlib.asynccontextmanager
async def while_connected(receive: Receive) -> AsyncIterator[None]:
    """Cancel the block and raise ClientDisconnect if the client leaves. The request's body must have been read.

    Put only a wait in the block. A write that has begun should finish, whether or not its client stays.
    """

    async def listen() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        departure.reschedule(0)

    try:
        async with asyncio.timeout(None) as departure:
            listening = asyncio.create_task(listen())
            try:
                yield
            finally:
                listening.cancel()
    except TimeoutError:
        if departure.expired():
            raise ClientDisconnect from None
        raise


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
    query = [(name, value) for name, value in request.query_params.multi_items() if name not in cursor]
    query += [(name, str(read(items[limit - 1]))) for name, read in cursor.items()]
    return reply(items[:limit], link=f'<{request.scope["path"]}?{urlencode(query, errors="replace")}>; rel="next"')
