"""`handfast dev`."""

from __future__ import annotations

import asyncio
import contextlib
import os
import socket
import subprocess
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import urlsplit

from handfast.bus.server import child
from handfast.cli.local import embedded_server, exit_on_signals, start_command, start_gateway
from handfast.cli.output import say
from handfast.cli.targets import Target, or_default
from handfast.contracts.exceptions import UsageError
from handfast.coordinator.mesh import Mesh
from handfast.settings import Settings


def dev(*targets: str, data: Path = Path(".handfast"), port: int | None = None) -> None:
    """Run a server, the console and these agents on this machine, and reload the agents when their code changes.

    Args:
        targets: Files or modules, each with :name to pick one agent. By default, the project's.
        data: Where the server keeps runs and the registry between restarts.
        port: The console's port. By default 8080, or any other if that is taken.
    """
    import watchfiles

    chosen = or_default(targets)
    files = [path for target in chosen if (path := Target.parse(target).path)]
    for path in files:
        if not path.exists():
            raise UsageError(f"{path} does not exist. Name the .py file with the agents.")
    folders = {Path.cwd(), *(path.parent for path in files if not path.is_relative_to(Path.cwd()))}
    # A file that is saved twice in a second would otherwise be read from a stale .pyc.
    environment = {**os.environ, "PYTHONDONTWRITEBYTECODE": "1"}
    is_code = watchfiles.PythonFilter()
    exit_on_signals(0)
    with contextlib.suppress(KeyboardInterrupt), _server(data):
        commands = [["serve", target, f"--remember={data / 'served'}"] for target in chosen]
        services: list[subprocess.Popen[bytes]] = []
        gateway = start_gateway(port, environment)
        try:
            changes = watchfiles.watch(
                *folders,
                watch_filter=lambda change, path: is_code(change, path) or Path(path) in files,
                ignore_permission_denied=True,
                rust_timeout=200,
                yield_on_timeout=True,
            )
            for changed in changes:  # The first round comes once watching has begun, so that no edit is missed.
                if changed:
                    say(f"{', '.join(sorted({Path(path).name for _, path in changed}))} changed: reloading")
                if changed or not services:
                    child.stop(*services)
                    services = [start_command(command, environment) for command in commands]
        finally:
            child.stop(gateway, *services)


@contextlib.contextmanager
def _server(data: Path) -> Iterator[None]:
    """Listen where the other commands look, or share the server that another `dev` has started there."""
    settings = Settings.load()
    url = urlsplit(settings.servers[0])
    host, port = url.hostname or "", url.port or 4222
    if host not in ("127.0.0.1", "localhost", "::1") or len(settings.servers) > 1:
        raise UsageError(
            f"HANDFAST_URL is {settings.address}, and `dev` works on this machine only. "
            "Unset it, or use `handfast serve` to join that mesh."
        )
    with contextlib.ExitStack() as stack:
        if _in_use(host, port):
            asyncio.run(_check_server())
            say(f"Using the NATS server that already runs at {settings.address}.")
        else:
            server = stack.enter_context(embedded_server(data, "::1" if host == "::1" else "127.0.0.1", port))
            say(f"NATS is at {server.url}, with its data in {data}. Ctrl-C stops it.")
        try:
            (data / "served").mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UsageError(f"cannot keep data in {data}: {error.strerror}. Choose another with --data.") from None
        yield


def _in_use(host: str, port: int) -> bool:
    try:
        socket.create_connection((host, port), timeout=2).close()
    except OSError:
        return False
    return True


async def _check_server() -> None:
    async with Mesh():
        pass
