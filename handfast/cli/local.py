"""What the long-running commands share: an event loop, logging, an embedded server, and child processes."""

from __future__ import annotations

import asyncio
import gc
import json
import logging
import os
import signal
import subprocess
import sys
from collections.abc import Coroutine, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from handfast.bus.server import child
from handfast.bus.server.binary import find_server
from handfast.bus.server.embedded import EmbeddedServer
from handfast.cli.output import printable, say
from handfast.settings import Settings
from handfast.telemetry.place import log_fields
from handfast.telemetry.secrets import redact

_TIME_TO_LEAVE = 10


def run_loop(work: Coroutine[Any, Any, None]) -> None:
    if sys.platform == "win32":
        return asyncio.run(work)
    import uvloop

    return uvloop.run(work)


def quiet_collector() -> None:
    """With much in flight, the garbage collector's defaults walk every import and every step again and again."""
    gc.freeze()
    gc.set_threshold(250_000, 10, 10)  # A step that waits for a model holds about 300 objects.


def embedded_server(folder: Path, host: str = "127.0.0.1", port: int = 0) -> EmbeddedServer:
    return EmbeddedServer(find_server(Settings.load().nats_server, say), folder, host=host, port=port)


def start_command(
    arguments: Sequence[str], environment: dict[str, str], module: str = "handfast", **options: Any
) -> subprocess.Popen[bytes]:
    # -P: a file in the current folder must not stand in for a module that handfast itself imports.
    command = [sys.executable, "-P", "-u", "-m", module, *arguments]
    # Several services cannot share one port for their health checks.
    return child.spawn(
        command, env={"HANDFAST_DRAIN_TIMEOUT": "2", **environment, "HANDFAST_HEALTH_PORT": ""}, **options
    )


def start_gateway(port: int | None, environment: dict[str, str]) -> subprocess.Popen[bytes]:
    """At the usual port or any other, unless one is named."""
    return start_command(["gateway", "--or-any-port" if port is None else f"--port={port}"], environment)


def without_settings() -> dict[str, str]:
    """The environment less whatever points at, or gives access to, another mesh."""
    return {name: value for name, value in os.environ.items() if not name.startswith("HANDFAST_")}


def exit_on_signals(status: int) -> None:
    """Turn a request to stop into an exception, so that the children are stopped on the way out."""

    def leave(*_: object) -> None:
        try:  # An exception in the middle of an event loop's own work could be lost, or leave a task waiting for ever.
            loop = asyncio.get_running_loop()
        except RuntimeError:
            sys.exit(status)
        loop.call_soon_threadsafe(sys.exit, status)
        # On Python 3.11, nats-py loses a cancellation that comes just as it connects.
        loop.call_soon_threadsafe(loop.call_later, _TIME_TO_LEAVE, sys.exit, status)

    for name in ("SIGTERM", "SIGHUP"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), leave)


class _Lines(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        fields = {name: value for name, value in log_fields().items() if name.endswith("_id") and name != "span_id"}
        ids = " ".join(f"{name.removesuffix('_id')}={value!r:.80}" for name, value in fields.items())
        return super().formatMessage(record) + (f" [{ids}]" if ids else "")

    def format(self, record: logging.LogRecord) -> str:
        return printable(redact(super().format(record)))


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        trace = self.formatException(record.exc_info) if record.exc_info else record.exc_text
        fields = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname,
            "logger": record.name,
            "message": redact(record.getMessage()),
        }
        return json.dumps(fields | log_fields() | ({"exception": redact(trace)} if trace else {}))


def log_to_stderr(settings: Settings) -> None:
    """Unless the agents' own code has set logging up."""
    handler = logging.StreamHandler()
    lines = _Lines("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S")
    handler.setFormatter(_Json() if settings.log_format == "json" else lines)
    logging.basicConfig(handlers=[handler])
    # nats-py draws this warning each time that a TLS connection ends.
    logging.getLogger("asyncio").addFilter(lambda record: "eof_received()" not in str(record.msg))
    logger = logging.getLogger("handfast")
    logger.setLevel(logger.level or logging.INFO)
