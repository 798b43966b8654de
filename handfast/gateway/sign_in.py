"""These routes tell the console who is signed in, and let it and OAuth clients sign in at an identity provider."""

from __future__ import annotations

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, Field

from handfast.contracts.exceptions import NotFound
from handfast.gateway import oauth_metadata
from handfast.gateway.oidc import Provider
from handfast.gateway.roles import ANYONE, Principal
from handfast.gateway.routing import Caller, guarded_router, reply, roles

router = guarded_router()
open_router = APIRouter(include_in_schema=False)


class Code(BaseModel):
    code: str = Field(min_length=1)
    verifier: str = Field(min_length=43)
    redirect_uri: str = Field(min_length=1)


@router.get("/me", response_model=Principal, openapi_extra=roles(ANYONE))
async def me(caller: Caller) -> Response:
    """Return the token's name and roles."""
    return reply(caller)


def _provider(request: Request) -> Provider | None:
    found: Provider | None = request.app.state.authenticator.provider
    return found if found and found.settings.oidc_client_id else None


@open_router.get("/auth/provider")
async def provider(request: Request) -> Response:
    if (found := _provider(request)) is None:
        return reply(None)
    url, settings = await found.endpoint("authorization_endpoint"), found.settings
    return reply({"url": url, "client_id": settings.oidc_client_id, "scope": settings.oidc_scope})


@open_router.post("/auth/token")
async def token(request: Request, given: Code) -> Response:
    """Exchange an authorization code for a token on behalf of the console, which talks to no other host."""
    if (found := _provider(request)) is None:
        raise NotFound("this gateway has no identity provider for browsers. Set HANDFAST_OIDC_CLIENT_ID.")
    return reply({"token": await found.exchange(given.code, given.verifier, given.redirect_uri)})


@open_router.get(oauth_metadata.GATEWAY_METADATA)
@open_router.get(oauth_metadata.MCP_METADATA)
async def protected_resource(request: Request) -> Response:
    if not (settings := request.app.state.settings).oidc_issuer:
        raise NotFound("this gateway has no identity provider. Use a named token, or set HANDFAST_OIDC_ISSUER.")
    return reply(oauth_metadata.document(settings, request))
