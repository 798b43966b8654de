"""This module holds the connection pools that a service's handlers share."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from http.cookiejar import CookieJar, DefaultCookiePolicy
from typing import TYPE_CHECKING, Any

from cachetools import LRUCache

from handfast.llm.tokens import Estimator
from handfast.llm.wire import Provider
from handfast.resources.shared import ResourceSource, SharedResources
from handfast.settings import Settings
from handfast.telemetry import secrets

if TYPE_CHECKING:
    import httpx


class Clients:
    """This class holds a service's language model provider and HTTP client, and creates each on first use.

    Every way from a handler to the world outside the mesh leads through here, so a test or a replay can close them all.
    """

    def __init__(
        self,
        settings: Settings,
        provider: Provider | None = None,
        resources: ResourceSource | None = None,
        transport: httpx.AsyncBaseTransport | None = None,
    ) -> None:
        self.settings, self._provider, self._transport = settings, provider, transport
        self.resources = resources or SharedResources()
        self._importing = asyncio.Lock()
        self.estimator = Estimator()
        self.thinking_rooms: LRUCache[str, int] = LRUCache(1000)
        """For each model that has been seen to think, these are the tokens that it gets on top of an answer's."""
        for credential in settings.credentials:
            secrets.declare(credential)

    async def provider(self) -> Provider:
        async with self._importing:
            if self._provider is None:  # The import takes a second, which other steps need not wait for.
                self._provider = await asyncio.to_thread(_providers)
        return self._provider

    def has_asked(self) -> bool:
        return self._provider is not None

    @cached_property
    def http(self) -> httpx.AsyncClient:
        import httpx

        # One run's cookies must not reach another's.
        no_cookies = CookieJar(DefaultCookiePolicy(allowed_domains=[]))
        return httpx.AsyncClient(
            cookies=no_cookies, limits=httpx.Limits(max_connections=1000), transport=self._transport
        )

    def in_place_of_mcp(self, tools: Sequence[str]) -> Mapping[str, Callable[..., Any]] | None:
        """Return the functions that stand in for these tools of an MCP server, or None to use the server."""
        return None

    async def close(self) -> None:
        if self._provider:
            await self._provider.close()
        if "http" in vars(self):
            await self.http.aclose()


def _providers() -> Provider:
    from handfast.llm.providers.client import Providers

    return Providers()
