"""A real gateway on a port of its own, in the test's process."""

import asyncio
import contextlib

import httpx

from handfast.gateway import tokens
from handfast.gateway.app import create_app, listen, server_for, url_of
from handfast.gateway.settings import GatewaySettings

ADMIN = "the-administrators-token"


class Gateway(httpx.AsyncClient):
    """A client that is signed in as the administrator."""

    def grant(self, name, *roles):
        """The headers of a new named token."""
        token = tokens.new_token()
        tokens.change(self.settings.tokens_file, name, tokens.Grant(sha256=tokens.hashed(token), roles=list(roles)))
        return bearer(token)

    async def pages(self, path, **options):
        pages = []
        while path:
            response = (await self.get(path, **options)).raise_for_status()
            pages.append(response.json())
            path = response.links.get("next", {}).get("url")
        return pages


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


@contextlib.asynccontextmanager
async def serving(stack, mesh=None, port=0, **settings):
    with listen("127.0.0.1", port) as listener:
        url = url_of(listener)
        settings = GatewaySettings.load(tokens_file=stack.folder / "tokens.json", **settings)
        running = server_for(app := create_app(mesh or stack.mesh, settings, ADMIN))
        running.capture_signals = contextlib.nullcontext
        running.config.timeout_graceful_shutdown = 0.1
        task = asyncio.create_task(running.serve([listener]))
        try:
            async with Gateway(base_url=url, headers=bearer(ADMIN), timeout=60, verify=False) as client:
                client.url, client.app, client.settings, client.server = url, app, settings, running
                yield client
        finally:
            running.should_exit = True
            await task
