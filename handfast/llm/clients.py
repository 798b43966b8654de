"""This module holds the connection pools that a service's handlers share."""

from __future__ import annotations

import asyncio
from functools import cached_property
from http.cookiejar import CookieJar, DefaultCookiePolicy
from typing import TYPE_CHECKING

from handfast.llm.wire import Provider
from handfast.settings import Settings
from handfast.telemetry import secrets

if TYPE_CHECKING:
    import httpx


class Clients:
    """This class holds a service's language model provider and HTTP client, and creates each on first use."""

    def __init__(self, settings: Settings, provider: Provider | None = None) -> None:
        self.settings, self._provider = settings, provider
        self._importing = asyncio.Lock()
        for credential in settings.credentials:
            secrets.declare(credential)

    async def provider(self) -> Provider:
        async with self._importing:
            if self._provider is None:  # The import takes half a second, which other steps need not wait for.
                self._provider = await asyncio.to_thread(_openai)
        return self._provider

    @cached_property
    def http(self) -> httpx.AsyncClient:
        import httpx

        # One run's cookies must not reach another's.
        no_cookies = CookieJar(DefaultCookiePolicy(allowed_domains=[]))
        return httpx.AsyncClient(cookies=no_cookies, limits=httpx.Limits(max_connections=1000))

    async def close(self) -> None:
        if self._provider:
            await self._provider.close()
        if "http" in vars(self):
            await self.http.aclose()


def _openai() -> Provider:
    from handfast.llm.provider import OpenAIProvider

    return OpenAIProvider()
