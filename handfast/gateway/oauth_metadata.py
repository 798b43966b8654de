"""This module tells OAuth clients, such as an MCP assistant, where to get a token (RFC 9728).

The gateway is two protected resources: its MCP endpoint, and the gateway as a whole. Both need OIDC to be on.
"""

from __future__ import annotations

from typing import Any
from urllib.parse import quote

from starlette.requests import HTTPConnection

from handfast.gateway.settings import GatewaySettings

MCP_PATH = "/mcp"
GATEWAY_METADATA = "/.well-known/oauth-protected-resource"
MCP_METADATA = GATEWAY_METADATA + MCP_PATH


def base_url(settings: GatewaySettings, request: HTTPConnection) -> str:
    """Return the address at which the client reaches the gateway, with no slash at its end."""
    return settings.public_url or str(request.base_url).rstrip("/")


def document(settings: GatewaySettings, request: HTTPConnection) -> dict[str, Any]:
    """Return the metadata that is published at the request's path."""
    return {
        "resource": base_url(settings, request) + request.scope["path"].removeprefix(GATEWAY_METADATA),
        "resource_name": "handfast",
        "authorization_servers": [settings.oidc_issuer],
        "scopes_supported": settings.oidc_scope.split(),
        "bearer_methods_supported": ["header"],
    }


def challenge(settings: GatewaySettings, request: HTTPConnection) -> str:
    """Return the WWW-Authenticate header for a request that has no valid token."""
    if not settings.oidc_issuer:
        return "Bearer"
    url = base_url(settings, request) + (MCP_METADATA if request.scope["path"] == MCP_PATH else GATEWAY_METADATA)
    has_a_token = request.headers.get("authorization", "").lower().startswith("bearer ")
    error = ', error="invalid_token"' if has_a_token else ""
    return f'Bearer resource_metadata="{quote(url, safe=":/[]%")}"{error}'


def audiences(settings: GatewaySettings, path: str) -> list[str]:
    """Return the published resources that cover a path, which a provider may name as a token's audience (RFC 8707).

    They never come from the Host header, by which a caller could have a token for another service accepted.
    """
    if not (url := settings.public_url):
        return []
    return [url, f"{url}/", url + MCP_PATH] if path == MCP_PATH else [url, f"{url}/"]
