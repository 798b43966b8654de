"""The commands that open the mesh to other tools: `gateway`, `token`, `mcp` and `asyncapi`."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
import sys
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import quote

from cyclopts import Parameter

from handfast.cli.local import exit_on_signals, log_to_stderr, quiet_collector, run_loop
from handfast.cli.output import AsJson, complain, print_json, print_table, say
from handfast.contracts.exceptions import BusError, UsageError
from handfast.coordinator.mesh import Mesh, user_name
from handfast.engine.announcements import ConsoleAddress, console_address
from handfast.telemetry import metrics, traces

PORT = 8080
_BUS_TIMEOUT = 12
"""Long enough for a cluster to choose a leader, and shorter than a person or a proxy waits."""
_SHORTEST_SAFE_TOKEN = 16


def gateway(
    *, host: str = "127.0.0.1", port: int = PORT, or_any_port: Annotated[bool, Parameter(show=False)] = False
) -> None:
    """Serve the HTTP API, the web console, MCP and A2A. Every request needs a token.

    Args:
        host: The address to listen at. Put a proxy with TLS in front of any but loopback.
        port: The port. 0 takes any free one.
    """
    exit_on_signals(0)
    with contextlib.suppress(KeyboardInterrupt):
        run_loop(_serve(host, port, or_any_port))


async def _serve(host: str, port: int, or_any_port: bool) -> None:
    from handfast.gateway import app, tokens
    from handfast.gateway.settings import GatewaySettings

    settings, mesh = GatewaySettings.load(), Mesh(bus_timeout=os.environ.get("HANDFAST_BUS_TIMEOUT") or _BUS_TIMEOUT)
    secret = settings.token.get_secret_value() if settings.token else tokens.new_token()
    log_to_stderr(mesh.settings)
    logging.getLogger("uvicorn.error").addFilter(_is_not_a_stream_cut_short)
    traces.start("gateway")
    metrics.start("gateway")
    application = app.create_app(mesh, settings, secret)
    try:
        listener = app.listen(host, port)
    except UsageError:
        if not or_any_port:
            raise
        listener = app.listen(host, 0)
    with listener:
        async with mesh:
            url = settings.public_url or app.url_of(listener)
            await _say_where_the_console_is(mesh, ConsoleAddress(url=url, is_public=bool(settings.public_url)))
            if not app.has_console():
                say(app.NO_CONSOLE)
            if len(secret) < _SHORTEST_SAFE_TOKEN:
                complain("HANDFAST_TOKEN is short enough to guess. Use what `openssl rand -hex 32` prints.", "warning")
            say(f"The gateway is at {url}" + ("" if settings.token else _way_in(url, secret, settings.tokens_file)))
            quiet_collector()
            await app.server_for(application).serve([listener])


def _way_in(url: str, secret: str, tokens_file: Path) -> str:
    """Say how to sign in. Only a terminal is shown the administrator's token, since any other output may be a log."""
    if sys.stderr.isatty():
        return f". Sign in with: {sign_in_link(url, secret)}"
    return (
        ". To sign in, make a token with `handfast token NAME --role admin`. "
        f"This gateway reads such tokens from {tokens_file.absolute()}. Or start it with HANDFAST_TOKEN set."
    )


async def _say_where_the_console_is(mesh: Mesh, address: ConsoleAddress) -> None:
    """Services put the address in the link that each escalation is announced with."""
    with contextlib.suppress(BusError):
        await console_address(mesh.bus).change(lambda old: address if address.is_public or not old.is_public else old)


def _is_not_a_stream_cut_short(record: logging.LogRecord) -> bool:
    """At a stop, open streams are cancelled. Their clients connect again."""
    return not (record.exc_info and isinstance(record.exc_info[1], asyncio.CancelledError))


def sign_in_link(url: str, secret: str) -> str:
    """A browser sends no fragment to any server, so the token is in no proxy's log."""
    return f"{url}/#token={quote(secret, safe='')}"


def token(
    name: str | None = None, /, *, role: list[str] | None = None, revoke: bool = False, json: AsJson = False
) -> None:
    """Make a named token for the gateway, and print it once. With no name, list them.

    Args:
        name: Whose it is. Decisions are recorded under it. Any token that the name had stops working.
        role: viewer, publisher, approver:GROUP, operator or admin. Repeat it for several.
        revoke: Take the name's token away instead.
    """
    from handfast.gateway import roles, tokens
    from handfast.gateway.settings import GatewaySettings

    settings = GatewaySettings.load()
    if name is None and not (role or revoke):
        found = [
            {"name": name, "roles": one.roles} for name, one in tokens.Grants.load(settings.tokens_file).tokens.items()
        ]
        rows = [[one["name"], ", ".join(one["roles"])] for one in found]
        return print_json(found) if json else print_table(["name", "roles"], rows, empty="There are no named tokens.")
    if name is None or bool(role) == revoke:
        raise UsageError("give a name, and either --role ROLE or --revoke.")
    if revoke:
        tokens.change(settings.tokens_file, name, None)
        return say(f"The token of {name} is revoked.")
    try:
        granted = [roles.checked_role(one) for one in role or ()]
    except ValueError as error:
        raise UsageError(f"{error}.") from None
    secret = tokens.new_token()
    tokens.change(settings.tokens_file, name, tokens.Grant(sha256=tokens.hashed(secret), roles=granted))
    link = sign_in_link(settings.public_url or f"http://127.0.0.1:{PORT}", secret)
    if json:
        return print_json({"name": name, "roles": granted, "token": secret, "link": link})
    say(f"{settings.tokens_file} keeps only its hash, so this is shown once. In a browser: {link}")
    return print(secret)


async def mcp(*, read_only: bool = False, wait: float = 50) -> None:
    """Serve MCP on standard input and output: the exposed agents as tools, and tools that read contracts and runs.

    Args:
        read_only: Offer no agent.
        wait: After how many seconds a call answers STILL_RUNNING, with the run's id.
    """
    from handfast.gateway import exposed, roles

    if not 0 < wait < float("inf"):
        raise UsageError("--wait takes seconds, more than zero.")
    exposed.need_extra("`mcp`", "mcp")
    import anyio
    from mcp.server.stdio import stdio_server

    from handfast.gateway.mcp_tools import Tools, keeping_digits

    caller = roles.Principal(name=f"{user_name()} over MCP", roles=(roles.VIEWER, *[roles.PUBLISHER] * (not read_only)))
    lines: Any = (keeping_digits(line).decode(errors="replace") async for line in anyio.wrap_file(sys.stdin.buffer))
    async with Mesh() as mesh, stdio_server(lines) as (reading, writing):
        server = Tools(mesh, caller, wait).server()
        await server.run(reading, writing, server.create_initialization_options())


async def asyncapi(*, json: AsJson = True) -> None:
    """Print the whole mesh as an AsyncAPI 3 document."""
    async with Mesh() as mesh:
        print_json(await mesh.asyncapi())
