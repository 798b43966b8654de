"""This module implements `ctx.http`, an httpx client for one step that uses the service's shared connection pool."""

from __future__ import annotations

import asyncio
import copy
import hashlib
import logging
from contextvars import ContextVar
from typing import Any

import httpx

from handfast.contracts.errors import HttpAuth, HttpRateLimit, HttpRejected, HttpTimeout, HttpUnavailable
from handfast.llm.host import Host
from handfast.llm.wire import retry_after

TIMEOUT = httpx.Timeout(30, connect=10)
_HEADER = "Idempotency-Key"
_NOT_MODIFIED = 304
_sending = ContextVar("sending", default=False)

# httpx logs each request's whole URL, which may hold a secret, so drop its log records for these requests.
logging.getLogger("httpx").addFilter(lambda _: not _sending.get())


class Http(httpx.AsyncClient):
    """This client sends the step's idempotency key, and raises an error with a code for an unsuccessful response."""

    def __init__(self, host: Host, key: str) -> None:
        super().__init__(transport=httpx.AsyncBaseTransport(), timeout=TIMEOUT)
        self._host, self._key, self._allowed = host, key, frozenset[int]()
        self._first_write: bytes | None = None

    def allowing(self, *statuses: int) -> Http:
        """Return a client that does not raise for these statuses: `await ctx.http.allowing(404).get(url)`."""
        lenient = copy.copy(self)
        lenient._allowed |= set(statuses)
        return lenient

    async def send(self, request: httpx.Request, **options: Any) -> httpx.Response:
        if _HEADER not in request.headers:
            request.headers[_HEADER] = await self._key_for(request)
        # Errors name only the host, because a path or a query may be a secret, as in a webhook's URL.
        call = f"{request.method} {request.url.scheme}://{request.url.netloc.decode()}"
        read = request.extensions["timeout"]["read"] if "timeout" in request.extensions else TIMEOUT.read
        if self.auth and options.get("auth", httpx.USE_CLIENT_DEFAULT) is httpx.USE_CLIENT_DEFAULT:
            options["auth"] = self.auth
        before = _sending.set(True)
        try:
            async with asyncio.timeout(read and 2 * read):  # httpx's own timeout restarts with each byte.
                response = await self._host.clients.http.send(request, **options)
        except (TimeoutError, httpx.TimeoutException):
            raise HttpTimeout(f"{call} timed out") from None
        except (httpx.UnsupportedProtocol, httpx.LocalProtocolError, httpx.TooManyRedirects) as error:
            raise HttpRejected(f"{call} cannot be made: {type(error).__name__}") from None
        except httpx.RequestError as error:
            raise HttpUnavailable(f"{call} failed: {type(error).__name__}") from None
        finally:
            _sending.reset(before)
        status = response.status_code
        if response.is_success or status == _NOT_MODIFIED or status in self._allowed:
            return response
        await response.aclose()
        kinds = {401: HttpAuth, 403: HttpAuth, 408: HttpTimeout, 429: HttpRateLimit, 501: HttpRejected}
        kind = kinds.get(status) or (HttpUnavailable if response.is_server_error else HttpRejected)
        raise kind(f"{call} was refused", status=status, retry_after=retry_after(response.headers))

    async def _key_for(self, request: httpx.Request) -> str:
        """Return the idempotency key for a request.

        A server would mistake a step's second write for a repeat of its first. So every write that differs from the
        first gets a suffix, which is a hash of the request.
        """
        if request.method in ("GET", "HEAD", "OPTIONS"):
            return self._key
        boundary = request.headers.get("content-type", "").partition("boundary=")[2].encode()
        content = (await request.aread()).replace(boundary, b"") if boundary else await request.aread()
        mark = hashlib.sha256(f"{request.method} {request.url} ".encode() + content).hexdigest()[:16]
        self._first_write = self._first_write or await self._host.keep(f"\0http {self._key}", f'"{mark}"'.encode())
        return self._key if mark.encode() in self._first_write else f"{self._key}-{mark}"
