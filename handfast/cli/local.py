"""What `dev` and `demo` share: an embedded server, and services as child processes."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from handfast.bus import child
from handfast.bus.binary import find_server
from handfast.bus.embedded import EmbeddedServer
from handfast.bus.settings import Settings
from handfast.cli.output import say


def embedded_server(folder: Path, host: str = "127.0.0.1", port: int = 0) -> EmbeddedServer:
    return EmbeddedServer(find_server(Settings.load().nats_server, say), folder, host=host, port=port)


def start_service(arguments: Sequence[str], environment: dict[str, str], **options: Any) -> subprocess.Popen[bytes]:
    # -P: a file in the current folder must not stand in for a module that handfast itself imports.
    command = [sys.executable, "-P", "-u", "-m", "handfast", "serve", *arguments]
    return child.spawn(command, env={"HANDFAST_DRAIN_TIMEOUT": "2", **environment}, **options)


def without_settings() -> dict[str, str]:
    """The environment less whatever points at, or gives access to, another mesh."""
    return {name: value for name, value in os.environ.items() if not name.startswith("HANDFAST_")}


def exit_on_signals(status: int) -> None:
    """Turn a request to stop into an exception, so that the children are stopped on the way out."""
    for name in ("SIGTERM", "SIGHUP"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), lambda *_: sys.exit(status))
