"""`handfast serve`.

Under `handfast dev` it also retires agents that were renamed or deleted in the editor, so that no run waits for them.
"""

from __future__ import annotations

import asyncio
import contextlib
import json
import logging
import os
import signal
import threading
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from handfast.cli.local import log_to_stderr, quiet_collector, run_loop
from handfast.cli.output import say
from handfast.cli.targets import Declared, Project, Target, load, or_default
from handfast.contracts.exceptions import NotFound
from handfast.coordinator.mesh import Mesh
from handfast.coordinator.service import Service
from handfast.core.facts import digest
from handfast.settings import Settings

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
        names = {name for agent in agents for name in (agent.name, *agent.formerly)}
        owners = {agent.name: agent.owner for agent in agents}
        asyncio.run(retire_removed_agents(remember, targets[0], owners, names))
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


async def retire_removed_agents(folder: Path, target: str, owners: Mapping[str, str], names: Collection[str]) -> None:
    """Record a target's agents and their owners, and retire those that it, or a file that is gone, no longer has.

    `names` has the agents' names and their former ones.
    """
    path, name = Target.parse(target).path, Target.parse(target).name
    own = folder / f"{digest(str(path or target), name or '')}.json"
    async with Mesh() as mesh:
        alive, catalog = await mesh.replicas(), await mesh.registry.refresh()
        for memory in folder.glob("*.json"):
            with contextlib.suppress(FileNotFoundError):  # Another target's process has just dealt with it.
                before = json.loads(memory.read_text())
                if memory == own or (before["path"] and not Path(before["path"]).exists()):
                    for agent, owner in before["owners"].items():
                        is_renamed = any(one != agent and catalog.find(one) is catalog.find(agent) for one in names)
                        is_renamed = is_renamed or (agent in names and agent not in owners)
                        if owners.get(agent) != owner and not (is_renamed or alive[agent]):
                            await _retire(mesh, agent, removed=agent not in owners)
                    memory.unlink()
    draft = own.with_suffix(".tmp")
    draft.write_text(json.dumps({"path": path and str(path), "owners": dict(owners)}))
    draft.replace(own)


async def _retire(mesh: Mesh, agent: str, *, removed: bool) -> None:
    with contextlib.suppress(NotFound):
        await mesh.retire(agent, abandon=removed)
        if removed:
            say(f"Retired {agent}, which is no longer in the code.")
