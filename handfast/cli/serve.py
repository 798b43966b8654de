"""`handfast serve`."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
import signal
import threading
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from handfast.bus.settings import Settings
from handfast.cli import forgetting
from handfast.cli.local import quiet_collector, run_loop
from handfast.cli.logs import log_to_stderr
from handfast.cli.project import Project
from handfast.cli.targets import Declared, load, or_default
from handfast.coordinator.service import Service

logger = logging.getLogger("handfast")

_SECONDS_TO_EXIT = 3.0


def serve(
    *targets: str, backfill: bool = False, remember: Annotated[Path | None, Parameter(show=False)] = None
) -> None:
    """Run agents, joins and flows as a service, until SIGTERM or Ctrl-C drains it.

    Args:
        targets: Python files, modules or flow files, each with :name to pick one agent. By default, the project's.
        backfill: Let an agent that is new to the mesh also handle the events that are already stored.
    """
    agents = load(or_default(targets), may_be_empty=remember is not None)
    if remember:
        asyncio.run(forgetting.remember(remember, targets[0], {agent.name: agent.owner for agent in agents}))
        agents = agents or load(targets)
    log_to_stderr(Settings.load())
    quiet_collector()
    with contextlib.suppress(asyncio.CancelledError):
        run_loop(
            _serve(
                Service(*agents, backfill=backfill, accept=Project.load().accepted, enforce=remember is None), agents
            )
        )


async def _serve(service: Service, agents: list[Declared]) -> None:
    _cancel_on_signals()
    names = [agent.name for agent in agents]
    try:
        async with service:
            logger.info("serving %s on %s", ", ".join(names), service.settings.address)
            try:
                await service.forever()
            finally:
                logger.info("stopping: finishing the work in hand, for up to %g s", service.settings.drain_timeout)
    except asyncio.CancelledError:
        # A handler that ignores its cancellation, or a thread that it left running, must not keep the process.
        last_resort = threading.Timer(_SECONDS_TO_EXIT, os._exit, [0])
        last_resort.daemon = True
        last_resort.start()
        raise


def _cancel_on_signals() -> None:
    """The first signal starts the drain, and a second cuts it short."""
    task, loop = asyncio.current_task(), asyncio.get_running_loop()
    assert task
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: loop.is_closed() or loop.call_soon_threadsafe(task.cancel))
