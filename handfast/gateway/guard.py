"""This module checks each request's token and size before the request reaches a route.

A token is only ever taken from the Authorization header. A browser never adds that by itself, as it does a cookie, so
another site's page cannot act for whoever is signed in.
"""

from __future__ import annotations

import hmac

from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import HTTPConnection
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from handfast.gateway import oauth_metadata, problems
from handfast.gateway.connections import Connections
from handfast.gateway.oidc import Provider
from handfast.gateway.roles import ADMIN, NotSignedIn, Principal
from handfast.gateway.settings import GatewaySettings
from handfast.gateway.tokens import ADMINISTRATOR, NamedTokens, hashed
from handfast.telemetry import traces

OPEN_PATHS = (
    "/",
    "/healthz",
    "/readyz",
    "/auth/provider",
    "/auth/token",
    oauth_metadata.GATEWAY_METADATA,
    oauth_metadata.MCP_METADATA,
)
"""Only these paths and the console's files under /assets/ need no token. None reveals anything about the mesh."""

_PROBES = ("/healthz", "/readyz")
_BUSY = "the gateway has too many requests open. Try again. Its operator can run more gateways, or raise `ulimit -n`."
_LARGEST_OPEN_BODY = 16 * 1024
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; img-src 'self' data:; object-src 'none'; base-uri 'none'; form-action 'none'; "
        "frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
}


class Authenticator:
    """An authenticator identifies the caller from the administrator's token, a named token or an OIDC token."""

    def __init__(self, settings: GatewaySettings, administrators_token: str) -> None:
        self.settings = settings
        self._administrator = hashed(administrators_token)
        self._named = NamedTokens(settings.tokens_file)
        self.provider = Provider(settings) if settings.oidc_issuer else None

    async def principal(self, authorization: str, path: str) -> Principal:
        scheme, _, token = authorization.partition(" ")
        if scheme.lower() != "bearer" or not (token := token.strip()):
            raise NotSignedIn("this needs a token. Send it as the header Authorization: Bearer TOKEN.")
        if hmac.compare_digest(hashed(token), self._administrator):
            return Principal(name=ADMINISTRATOR, roles=(ADMIN,))
        if named := self._named.principal(token):
            return named
        if self.provider and token.count(".") == 2:
            return await self.provider.principal(token, oauth_metadata.audiences(self.settings, path))
        raise NotSignedIn("the token is not valid here. It may have been revoked, or be from an earlier start.")


class Guard:
    """This ASGI middleware authenticates each request, limits its size, and adds security headers to the response."""

    def __init__(self, app: ASGIApp, authenticator: Authenticator, connections: Connections, largest_body: int) -> None:
        self._app, self._authenticator, self._largest_body = app, authenticator, largest_body
        self._connections = connections

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        # Routes match the path as it was sent, so that an id may hold an escaped slash.
        path = scope["path"] = scope["raw_path"].decode("latin-1")
        headers, is_asset, started = Headers(scope=scope), path.startswith("/assets/"), False

        async def send_with_headers(message: Message) -> None:
            nonlocal started
            if message["type"] == "http.response.start":
                started, lasting = True, is_asset and message["status"] == 200
                caching = "max-age=31536000, immutable" if lasting else "no-store"
                added = _HEADERS | {"Cache-Control": caching}
                if message["status"] == 401:
                    added["WWW-Authenticate"] = oauth_metadata.challenge(
                        self._authenticator.settings, HTTPConnection(scope)
                    )
                MutableHeaders(scope=message).update(added)
            await send(message)

        try:
            if path not in _PROBES and self._connections.is_busy():
                raise HTTPException(503, _BUSY, {"Retry-After": "1", "Connection": "close"})
            limit = _LARGEST_OPEN_BODY
            if not (is_asset or path in OPEN_PATHS):
                scope["user"] = await self._authenticator.principal(headers.get("authorization", ""), path)
                limit = self._largest_body
            _check_size(int(headers.get("content-length", 0)), limit)
            with traces.continuing(headers):
                return await self._app(scope, _limited(receive, limit), send_with_headers)
        except Exception as error:
            if started:
                raise
            return await problems.answer(error)(scope, receive, send_with_headers)


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise HTTPException(413, f"the body is over the limit of {limit:,} bytes. Send a reference to the data.")


def _limited(receive: Receive, limit: int) -> Receive:
    size = 0

    async def counted() -> Message:
        nonlocal size
        message = await receive()
        _check_size(size := size + len(message.get("body", b"")), limit)
        return message

    return counted
