"""This module implements `ctx.http`, an httpx client for one step that uses the service's shared connection pool."""

from __future__ import annotations

import asyncio
import contextlib
import copy
import hashlib
import itertools
import logging
import re
from contextvars import ContextVar
from typing import Any
from urllib.parse import parse_qs

import httpx

from handfast.contracts import jsontext
from handfast.contracts.errors import AgentError, HttpAuth, HttpRateLimit, HttpRejected, HttpTimeout, HttpUnavailable
from handfast.core.effects import Claim, Effect, key_of, summarise
from handfast.core.facts import digest
from handfast.llm.effects import Effects
from handfast.llm.host import Host
from handfast.llm.wire import retry_after

TIMEOUT = httpx.Timeout(30, connect=10)
_HEADER = "Idempotency-Key"
_KEY, _IS_OURS = "handfast_key", "handfast_set_the_header"
_READS = ("GET", "HEAD", "OPTIONS")
_NOT_MODIFIED = 304
_MAY_HAVE_HAD_AN_EFFECT = (408, 409, 499)
_BEFORE_SENDING = (httpx.ConnectError, httpx.ConnectTimeout, httpx.PoolTimeout, httpx.UnsupportedProtocol)
_AN_ID = re.compile(r".*[0-9].*|.{16,}|[a-fA-F-]+", re.DOTALL)
_LARGEST_PARSED_BODY = 1024 * 1024
_MOST_PARTS, _LONGEST_NAME = 50, 60
_sending = ContextVar("sending", default=False)

# httpx logs each request's whole URL, which may hold a secret, so drop its log records for these requests.
logging.getLogger("httpx").addFilter(lambda _: not _sending.get())


class Http(httpx.AsyncClient):
    """This client gives each write an idempotency key, and raises an error with a code for an unsuccessful response."""

    def __init__(self, host: Host, effects: Effects, key: str) -> None:
        super().__init__(transport=httpx.AsyncBaseTransport(), timeout=TIMEOUT)
        self._host, self._effects, self._key, self._allowed = host, effects, key, frozenset[int]()
        self._first_write: bytes | None = None

    def allowing(self, *statuses: int) -> Http:
        """Return a client that does not raise for these statuses: `await ctx.http.allowing(404).get(url)`."""
        lenient = copy.copy(self)
        lenient._allowed |= set(statuses)
        return lenient

    async def request(
        self, method: str, url: httpx.URL | str, *, key: str | None = None, **options: Any
    ) -> httpx.Response:
        """Send a request. A later attempt finds a write again by `key`, or else by its URL and body."""
        options["extensions"] = {**(options.get("extensions") or {}), _KEY: key}
        return await super().request(method, url, **options)

    async def post(self, url: httpx.URL | str, *, key: str | None = None, **options: Any) -> httpx.Response:
        return await self.request("POST", url, key=key, **options)

    async def put(self, url: httpx.URL | str, *, key: str | None = None, **options: Any) -> httpx.Response:
        return await self.request("PUT", url, key=key, **options)

    async def patch(self, url: httpx.URL | str, *, key: str | None = None, **options: Any) -> httpx.Response:
        return await self.request("PATCH", url, key=key, **options)

    async def delete(self, url: httpx.URL | str, *, key: str | None = None, **options: Any) -> httpx.Response:
        return await self.request("DELETE", url, key=key, **options)

    async def send(self, request: httpx.Request, **options: Any) -> httpx.Response:
        if request.extensions.pop(_IS_OURS, False):  # The handler is sending one request object again.
            del request.headers[_HEADER]
        if request.method in _READS:
            request.headers.setdefault(_HEADER, self._key)
        if _HEADER not in request.headers:
            return await self._write(request, options)
        if not request.headers[_HEADER]:
            del request.headers[_HEADER]
        if request.method not in _READS:
            await self._effects.note_one_with_its_own_key()
        with self._effects.reading():
            send = self._sent if request.method in _READS else self._sent_as_a_write
            return await self._checked(request, await send(request, options))

    async def _write(self, request: httpx.Request, options: dict[str, Any]) -> httpx.Response:
        effects, claim = self._effects, await self._claim(request)
        with effects.making(claim):
            await effects.confirm(claim)
            request.headers[_HEADER], request.extensions[_IS_OURS] = claim.effect.id, True
            response = await self._sent_as_a_write(request, options, claim)
            if response.is_error:  # The handler may allow this status, and then send the write again.
                effects.release(claim)
            return await self._checked(request, response)

    async def _sent_as_a_write(
        self, request: httpx.Request, options: dict[str, Any], claim: Claim | None = None
    ) -> httpx.Response:
        """Send a write, and note if it was certainly refused. One with the handler's own key has no claim."""
        effects, sending = self._effects, object()

        async def note_the_refusal() -> None:
            effects.begun.discard(sending)
            if claim:
                await effects.void(claim)

        with effects.in_flight.effect():
            effects.begun.add(sending)
            try:
                response = await self._sent(request, options)
            except AgentError as error:
                if isinstance(error.__context__, _BEFORE_SENDING) and options.get("follow_redirects") is not True:
                    await note_the_refusal()
                raise
            if response.is_client_error and not (response.history or response.status_code in _MAY_HAVE_HAD_AN_EFFECT):
                await note_the_refusal()
        return response

    async def _sent(self, request: httpx.Request, options: dict[str, Any]) -> httpx.Response:
        call = _named(request)
        read = request.extensions["timeout"]["read"] if "timeout" in request.extensions else TIMEOUT.read
        if self.auth and options.get("auth", httpx.USE_CLIENT_DEFAULT) is httpx.USE_CLIENT_DEFAULT:
            options["auth"] = self.auth
        before = _sending.set(True)
        try:
            async with asyncio.timeout(read and 2 * read):  # httpx's own timeout restarts with each byte.
                return await self._host.clients.http.send(request, **options)
        except (TimeoutError, httpx.TimeoutException):
            raise HttpTimeout(f"{call} timed out") from None
        except (httpx.UnsupportedProtocol, httpx.LocalProtocolError, httpx.TooManyRedirects) as error:
            raise HttpRejected(f"{call} cannot be made: {type(error).__name__}") from None
        except httpx.RequestError as error:
            raise HttpUnavailable(f"{call} failed: {type(error).__name__}") from None
        finally:
            _sending.reset(before)

    async def _checked(self, request: httpx.Request, response: httpx.Response) -> httpx.Response:
        status = response.status_code
        if response.is_success or status == _NOT_MODIFIED or status in self._allowed:
            return response
        await response.aclose()
        kinds = {401: HttpAuth, 403: HttpAuth, 408: HttpTimeout, 429: HttpRateLimit, 501: HttpRejected}
        kind = kinds.get(status) or (HttpUnavailable if response.is_server_error else HttpRejected)
        raise kind(f"{_named(request)} was refused", status=status, retry_after=retry_after(response.headers))

    async def _claim(self, request: httpx.Request) -> Claim:
        """Find a write among the step's effects, or give it an idempotency key that no other write has.

        The step's first write has the step's own key. Any other has that with a suffix from its key= or its content.
        """
        boundary = request.headers.get("content-type", "").partition("boundary=")[2].encode()
        body = (await request.aread()).replace(boundary, b"") if boundary else await request.aread()
        content, parts = summarise({"the URL": str(request.url), **_parts_of(request, body)}, self._key)
        wanted = Effect(_endpoint(request), content, key_of(request.extensions.get(_KEY), self._key), parts=parts)
        mark = wanted.key or hashlib.sha256(f"{request.method} {request.url} ".encode() + body).hexdigest()[:16]
        first = f"{self._key}-{mark}"
        if not wanted.key:
            self._first_write = self._first_write or await self._host.keep(f"\0http {self._key}", f'"{mark}"'.encode())
            first = self._key if mark.encode() in self._first_write else first
        ids = itertools.chain([first], (f"{self._key}-{mark}-{number}" for number in itertools.count(2)))
        return await self._effects.claim(wanted, f"a request {_named(request)}", ids)


def _named(request: httpx.Request) -> str:
    """Errors name only the host, because a path or a query may be a secret, as in a webhook's URL."""
    return f"{request.method} {request.url.scheme}://{request.url.netloc.decode()}"


def _endpoint(request: httpx.Request) -> str:
    """Return a digest of the method, the host and the path, less the parts of the path that may be ids."""
    return digest(_named(request), *("" if _AN_ID.fullmatch(part) else part for part in request.url.path.split("/")))


def _parts_of(request: httpx.Request, body: bytes) -> dict[str, str]:
    """Return a body's fields by name, so that their order does not count and a difference can be pointed out."""
    media_type, fields = request.headers.get("content-type", "").lower(), None
    with contextlib.suppress(ValueError):
        if "json" in media_type and len(body) <= _LARGEST_PARSED_BODY:
            fields = jsontext.loads(body)
        elif "x-www-form-urlencoded" in media_type and len(body) <= _LARGEST_PARSED_BODY:
            fields = parse_qs(body.decode(), keep_blank_values=True, errors="strict")
    if isinstance(fields, dict) and 0 < len(fields) <= _MOST_PARTS and max(map(len, fields)) <= _LONGEST_NAME:
        return {f"the field {name!r}": jsontext.as_text(value, sort_keys=True) for name, value in fields.items()}
    return {"the body": jsontext.as_text(fields, sort_keys=True) if fields else hashlib.sha256(body).hexdigest()}
