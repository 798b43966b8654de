"""This module serves a service's /healthz and /readyz endpoints. They run in a thread, beside the event loop."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from http import HTTPStatus

from handfast.contracts.exceptions import UsageError

Probe = Callable[[], str | None]
"""A probe returns None if all is well, and otherwise a description of the problem."""


@contextlib.contextmanager
def health_endpoints(host: str, port: int, *, alive: Probe, ready: Probe) -> Iterator[None]:
    from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

    class Handler(BaseHTTPRequestHandler):
        timeout = 5

        def do_GET(self) -> None:
            probe = {"/healthz": alive, "/readyz": ready}.get(self.path.partition("?")[0])
            trouble = probe() if probe else "ask for /healthz or /readyz"
            status = HTTPStatus.NOT_FOUND if not probe else HTTPStatus.SERVICE_UNAVAILABLE if trouble else HTTPStatus.OK
            self.send_response(status)
            self.send_header("Content-Type", "text/plain")
            self.end_headers()
            with contextlib.suppress(OSError):
                self.wfile.write(f"{trouble or 'ok'}\n".encode() if self.command == "GET" else b"")

        def do_HEAD(self) -> None:
            self.do_GET()

        def log_message(self, format: str, *args: object) -> None: ...

    try:
        server = ThreadingHTTPServer((host, port), Handler)
    except OSError as error:
        raise UsageError(
            f"cannot answer health checks at {host}:{port}: {error.strerror}. Set another HANDFAST_HEALTH_PORT."
        ) from None
    with server:
        threading.Thread(target=server.serve_forever, args=[0.1], name="health", daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()
