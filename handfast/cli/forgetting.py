"""For `dev`: an agent that was renamed or deleted in the editor would otherwise be waited for ever after."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Mapping
from pathlib import Path

from handfast.bus.facts import digest
from handfast.cli.output import say
from handfast.cli.targets import Target
from handfast.contracts.exceptions import NotFound
from handfast.coordinator.mesh import Mesh


async def remember(folder: Path, target: str, owners: Mapping[str, str]) -> None:
    """Record a target's agents and their owners, and retire those that it, or a file that is gone, no longer has."""
    path, name = Target.parse(target).path, Target.parse(target).name
    own = folder / f"{digest(str(path or target), name or '')}.json"
    async with Mesh() as mesh:
        alive = await mesh.replicas()
        for memory in folder.glob("*.json"):
            with contextlib.suppress(FileNotFoundError):  # Another target's process has just dealt with it.
                before = json.loads(memory.read_text())
                if memory == own or (before["path"] and not Path(before["path"]).exists()):
                    for agent, owner in before["owners"].items():
                        if owners.get(agent) != owner and not alive[agent]:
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
