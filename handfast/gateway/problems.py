"""This module turns every error into an application/problem+json response (RFC 9457)."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from http import HTTPStatus
from typing import Any

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from handfast.contracts import exceptions
from handfast.contracts.errors import InvalidInput
from handfast.contracts.exceptions import MOST_PROBLEMS_SHOWN, cut, field_path, listed
from handfast.coordinator.views.models import to_json
from handfast.gateway.exposed import NotInstalled
from handfast.gateway.oidc import ProviderUnavailable
from handfast.gateway.roles import Forbidden, NotSignedIn

logger = logging.getLogger("handfast")

MEDIA_TYPE = "application/problem+json"

_LONGEST_DETAIL = 8000
_STATUSES = {
    NotSignedIn: 401,
    Forbidden: 403,
    exceptions.NotFound: 404,
    NotInstalled: 501,
    exceptions.TooLarge: 413,
    exceptions.UsageError: 422,
    exceptions.RunFailed: 424,
    exceptions.Refusal: 409,
    InvalidInput: 409,  # An event that is stored in the log cannot be read.
    exceptions.StoreFull: 507,
    exceptions.BusError: 503,
    ProviderUnavailable: 503,
    ClientDisconnect: 400,
}


class FieldProblem(exceptions.FieldProblem, frozen=True):
    """A field problem says what is wrong with one field of the request."""

    field: str
    """This is the path, joined with dots."""


class Failure(BaseModel):
    run_id: str
    agent: str | None
    code: str
    reason: str
    detail: dict[str, Any]

    @classmethod
    def of(cls, error: exceptions.RunFailed) -> Failure:
        return cls(**{name: getattr(error, name) for name in cls.model_fields})


class Problem(BaseModel):
    type: str = "about:blank"
    title: str
    status: int
    detail: str
    errors: list[FieldProblem] = []
    failure: Failure | None = None
    """With status 424, this says why the run cannot produce its result."""


def problem(
    status: int, detail: str, problems: Sequence[exceptions.FieldProblem] = (), failure: Failure | None = None
) -> Response:
    errors = [FieldProblem(field=field_path(one.path), **dict(one)) for one in problems[:MOST_PROBLEMS_SHOWN]]
    body = Problem(
        title=HTTPStatus(status).phrase,
        status=status,
        detail=cut(detail, _LONGEST_DETAIL),
        errors=errors,
        failure=failure,
    )
    return Response(to_json(body), status, media_type=MEDIA_TYPE)


def answer(error: Exception) -> Response:
    if isinstance(error, RequestValidationError) and isinstance(error.body, bytes):
        return problem(415, "send the body with the header Content-Type: application/json.")
    if isinstance(error, RequestValidationError):
        # FastAPI begins each location with the part of the request, such as "body" or "query".
        found = [
            exceptions.FieldProblem.from_pydantic({**one, "loc": one["loc"][1:] or one["loc"]})
            for one in error.errors()
        ]
        return problem(422, f"the request is not valid: {listed(found)}", found)
    if isinstance(error, HTTPException):
        response = problem(error.status_code, error.detail)
        response.headers.update(error.headers or {})
        return response
    for kind, status in _STATUSES.items():
        if isinstance(error, kind):
            failure = Failure.of(error) if isinstance(error, exceptions.RunFailed) else None
            problems = error.problems if isinstance(error, exceptions.InvalidEvent) else []
            return problem(status, str(error), problems, failure)
    logger.error("a request failed", exc_info=error)
    return problem(500, "the gateway failed. Its log says why.")


async def handle(_: Request, error: Exception) -> Response:
    return answer(error)
