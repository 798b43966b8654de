"""This module answers the requests of `ctx.http` in a test, from whatever the test has given as `http=`."""

from __future__ import annotations

import asyncio
import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any

import h11
import httpx

from handfast.contracts.exceptions import UsageError
from handfast.telemetry.secrets import redact
from handfast.testing.refusals import NotSupplied, Refusals

HttpAnswers = (
    Callable[[httpx.Request], object]
    | Mapping[str, object]
    | httpx.Response
    | httpx.AsyncBaseTransport
    | httpx.BaseTransport
)

_ROUTE = re.compile(r"(?:(?P<method>[A-Z]+) +)?(?P<address>(?:https?://|[/*])\S*)")
_ANSWERS = "an httpx.Response, a status, a dict or list for JSON, text, bytes, an exception, or a function"


class AnsweringTransport(httpx.AsyncBaseTransport):
    """This transport stands below the real `ctx.http`, which still adds the keys and raises the errors with codes."""

    def __init__(self, given: HttpAnswers | None, refusals: Refusals) -> None:
        if isinstance(given, Mapping):
            for key in (key for key in given if not (isinstance(key, str) and _ROUTE.fullmatch(key))):
                raise UsageError(f'http= has the key {key!r:.100}. Write one like "POST https://bank.example/pay".')
        elif not (given is None or callable(given) or isinstance(given, httpx.Response) or _is_a_transport(given)):
            raise UsageError(
                f"http= takes a dict of URLs, a function of the request or an httpx transport, not a "
                f"{type(given).__name__}. To reach real servers, write http=httpx.AsyncHTTPTransport()."
            )
        self._given, self._refusals = given, refusals
        self.requests: list[httpx.Request] = []

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        _refuse_what_cannot_be_sent(request)
        await request.aread()
        answer: Any = self._given
        if answer is None or isinstance(answer, Mapping):
            answer = self._route(answer or {}, request)
        # The client changes a request that is sent again, so the test gets a copy.
        self.requests.append(
            httpx.Request(request.method, request.url, headers=request.headers, content=request.content)
        )
        with self._refusals.passing_on_assertions():
            if isinstance(answer, httpx.AsyncBaseTransport):
                return await answer.handle_async_request(request)
            if isinstance(answer, httpx.BaseTransport):
                return await asyncio.to_thread(lambda: _copy_of(answer.handle_request(request)))
            answer = answer(request) if callable(answer) and not isinstance(answer, type) else answer
            return self._response(await answer if inspect.isawaitable(answer) else answer, request)

    def _route(self, routes: Mapping[str, object], request: httpx.Request) -> object:
        for key, answer in routes.items():
            if _matches(key, request):
                return answer
        known = f" It answers: {', '.join(routes)}." if routes else ""
        return self._refusals.refuse(
            f"the handler sent {_named(request)}, which the test does not answer.{known} "
            f'Pass http={{"{_named(request)}": httpx.Response(200, json=...)}}, or a function of the request.'
        )

    def _response(self, answer: object, request: httpx.Request) -> httpx.Response:
        match answer:
            case httpx.Response():
                return _copy_of(answer)
            case int() if not isinstance(answer, bool):
                return httpx.Response(answer)
            case dict() | list():
                return httpx.Response(200, json=answer)
            case str() | bytes():
                return httpx.Response(200, content=answer)
            case Exception():
                raise answer
            case type() if issubclass(answer, Exception):
                raise answer("the test has raised this")
        return self._refusals.fail(NotSupplied(f"http= gave {answer!r:.100} for {_named(request)}. Give {_ANSWERS}."))


def _refuse_what_cannot_be_sent(request: httpx.Request) -> None:
    """Raise what httpx's own transport would, which leaves the check of a request's head to h11."""
    if request.url.scheme not in ("http", "https"):
        raise httpx.UnsupportedProtocol("the URL begins with neither http:// nor https://")
    try:
        h11.Request(method=request.method, target=request.url.raw_path, headers=request.headers.raw)
    except h11.LocalProtocolError as error:
        raise httpx.LocalProtocolError(str(error)) from None


def _is_a_transport(given: object) -> bool:
    return isinstance(given, httpx.AsyncBaseTransport | httpx.BaseTransport)


def _copy_of(response: httpx.Response) -> httpx.Response:
    """One response may answer many requests, and the client changes each that it gets."""
    stream = response.stream
    if not isinstance(stream, httpx.AsyncByteStream):
        stream = httpx.ByteStream(b"".join(stream))
        response.close()
    return httpx.Response(response.status_code, headers=response.headers, stream=stream)


def _matches(key: str, request: httpx.Request) -> bool:
    """A key may leave out the method, the host and the query, and `*` stands for any text."""
    route = _ROUTE.fullmatch(key)
    assert route
    address = route["address"]
    url = request.url if "?" in address else request.url.copy_with(query=None)
    asked = url.raw_path.decode() if address.startswith("/") else str(url.copy_with(userinfo=b""))
    pattern = ".*".join(map(re.escape, address.rstrip("/").split("*")))
    return route["method"] in (None, request.method) and re.fullmatch(f"{pattern}/?", asked) is not None


def _named(request: httpx.Request) -> str:
    return redact(f"{request.method} {request.url.copy_with(userinfo=b'', query=None)}")
