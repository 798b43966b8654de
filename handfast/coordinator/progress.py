"""This module tells a waiting person what the gate is doing, once a check takes longer than a moment."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator

from handfast.registry.gate import Progress

_BETWEEN_REPORTS = 1.0


@contextlib.contextmanager
def reporting(say: Callable[[str], object]) -> Iterator[Progress]:
    """A thread speaks, because one comparison may keep the caller busy for seconds."""
    latest, is_over = ["the mesh"], threading.Event()

    def report() -> None:
        while not is_over.wait(_BETWEEN_REPORTS):
            say(f"Checking {latest[-1]}")

    threading.Thread(target=report, name="progress", daemon=True).start()
    try:
        yield latest.append
    finally:
        is_over.set()
