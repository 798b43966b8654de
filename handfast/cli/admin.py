"""The commands for whoever runs the server: `admin` and `doctor`."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Sequence
from pathlib import Path

from cyclopts import App
from pydantic import ByteSize, TypeAdapter, ValidationError
from rich.text import Text

from handfast.agents.agent import Agent
from handfast.bus.stream import has_been_used
from handfast.cli.output import AsJson, local_time, one_line, plural, print_json, print_table, say, show
from handfast.cli.targets import compiled, load_apart
from handfast.contracts.contract import Contract
from handfast.contracts.declarations import AGENT_NAME, is_event_name
from handfast.contracts.exceptions import Refusal, UsageError, suggestion
from handfast.coordinator.mesh import Mesh
from handfast.core.snapshot import Snapshot
from handfast.flows.format.source import UnknownAgent
from handfast.ops.backup import back_up, oldest_server_for
from handfast.ops.backup import restore as restore_backup
from handfast.ops.doctor import examine
from handfast.ops.permissions import Permissions, Role
from handfast.ops.sizes import NO_LIMIT, update_streams
from handfast.ops.upgrade import upgrade_store
from handfast.settings import Settings

admin = App(
    name="admin",
    help="Set up streams, generate permissions, and make and restore backups.",
    version_flags=[],
)

_COLOURS = {"ok": "green", "unknown": "dim", "warning": "yellow", "problem": "red"}


@admin.command
async def streams(*, replicas: int | None = None, max_size: str | None = None, json: AsJson = False) -> None:
    """Create the mesh's streams, or bring them up to date, and list them. Any limit that drops messages is removed.

    Args:
        replicas: How many copies to keep. By default 3 on a cluster, and for a stream that exists, as it is.
        max_size: How large the log may grow, and likewise the large events: such as 20GB, or none.
    """
    size = None if max_size is None else _size(max_size)
    async with Mesh(replicas=replicas) as mesh:
        infos = await update_streams(mesh.bus, replicas, size)
    found = [
        {
            "name": info["config"]["name"],
            "replicas": info["config"]["num_replicas"],
            "messages": info["state"]["messages"],
            "bytes": info["state"]["bytes"],
            "max_bytes": info["config"]["max_bytes"] if info["config"]["max_bytes"] > 0 else None,
        }
        for info in infos
    ]
    rows = [["-" if value is None else value for value in one.values()] for one in found]
    return print_json(found) if json else print_table(list(found[0]), rows, empty="")


@admin.command
async def upgrade() -> None:
    """Bring a store that an older release created up to date. It is safe to repeat, and to interrupt.

    A log of release 0.2.0 is rebuilt, so that runs can be erased. Stop the services for that.
    A flow that an older release began needs no command: it is migrated when it is next woken.
    """
    await upgrade_store(Settings.load(), print)


@admin.command
async def reindex() -> None:
    """Build the index of runs again from the log. The mesh may go on running."""
    async with Mesh() as mesh:
        count = await mesh.index.rebuild()
    print(f"The index has been rebuilt, and has {plural(count, 'run')}.")


def _size(text: str) -> int:
    try:
        size = NO_LIMIT if text == "none" else int(TypeAdapter(ByteSize).validate_python(text))
    except ValidationError:
        size = 0
    if size != NO_LIMIT and not 10**6 <= size < 2**63:
        raise UsageError("--max-size takes a size of 1MB or more, such as 20GB, or the word none.")
    return size


@admin.command
async def permissions(
    team: str | None = None,
    /,
    *targets: str,
    publishes: list[str] | None = None,
    publisher: str | None = None,
    sidecar: bool = False,
    role: Role | None = None,
    json: AsJson = True,
) -> None:
    """Print the least permissions that a NATS user needs, for the server's configuration.

    Args:
        team: Whose agents the user runs.
        targets: Files or modules with the team's agents, and any others'. By default, the registry's.
        publishes: An event type that it publishes from outside any agent. Repeat it for several.
        publisher: Its HANDFAST_PUBLISHER. By default, the team's name.
        sidecar: Let its services register and convert for agents in other languages.
        role: Instead of a team.
    """
    making = Permissions(Settings.load().namespace)
    if (team is None) == (role is None) or (role and (publishes or publisher or sidecar)):
        raise UsageError("name a team, or give --role alone.")
    if team is None:
        return print_json(making.of_role(role or "gateway"))
    if publishes and not (all(map(is_event_name, publishes)) and re.fullmatch(AGENT_NAME, publisher or team)):
        raise UsageError("--publishes takes an event type, and --publisher a name of letters, digits, _ and -.")
    known, in_format_1 = await _contracts(targets)
    own, others = [one for one in known if one.owner == team], [one for one in known if one.owner != team]
    if not (own or publishes):
        hint = suggestion(team, {one.owner for one in known}) or " Before its first deploy, name its files."
        raise UsageError(f"team {team!r} has no agent, and publishes nothing.{hint}")
    if sidecar and not own:
        raise UsageError(f"--sidecar is for a team that runs a Python service, and {team!r} has no agent.")
    made = making.of_team(own, others, publisher or team, publishes or (), sidecar=sidecar, in_format_1=in_format_1)
    return print_json(made)


async def _contracts(targets: Sequence[str]) -> tuple[list[Contract], set[str]]:
    """Return the contracts under their log names, and the log names of the agents that speak only format 1.

    The registry is read if there are no files, or if a flow in them needs agents that they do not have. Without it,
    any of an agent's names may be its log name.
    """

    def declared_over(base: Snapshot) -> list[Contract]:
        return [one.contract for found in compiled(declared, base).values() for one in found]

    declared = load_apart(targets)
    foreign = {
        one.name for found in declared.values() for one in found if isinstance(one, Agent) and one.runs_elsewhere
    }
    if declared:
        with contextlib.suppress(UnknownAgent):
            return [one.but(name=name) for one in declared_over(Snapshot()) for name in one.names], foreign
    async with Mesh() as mesh:
        catalog = await mesh.registry.refresh()
    contracts = (*catalog.current().values(), *declared_over(catalog.snapshot()))
    known = [one.but(name=name) for name, one in {catalog.log_name_for(one): one for one in contracts}.items()]
    return known, foreign | {name for name, one in catalog.agents.items() if not one.reads_format_2}


@admin.command
async def backup(file: Path, /) -> None:
    """Write the whole mesh to a file, while it goes on running.

    Args:
        file: A new file.
    """
    async with Mesh(fsync="optional") as mesh:  # A backup is the way off a server that does not sync.
        if not any([has_been_used((await stream.info())["state"]) for stream in mesh.bus.lasting_streams]):
            raise Refusal(f"the namespace {mesh.settings.namespace} has never held anything. Check HANDFAST_NAMESPACE.")
        manifest = await back_up(mesh.bus, file)
    say(f"Wrote {plural(manifest.facts, 'fact')} to {file}. It holds every event's data, unencrypted.")
    say(f"It was taken on nats-server {manifest.server}, and restores on {oldest_server_for(file)} or newer.")


@admin.command
async def restore(file: Path, /) -> None:
    """Put a backup on a fresh server. Start the services afterwards.

    Args:
        file: What `handfast admin backup` wrote.
    """
    async with Mesh() as mesh:
        manifest = await restore_backup(mesh.bus, file)
    say(f"Restored {plural(manifest.facts, 'fact')}, as of {local_time(manifest.time)}. Now start the services.")


async def doctor(*, monitor: list[str] | None = None, json: AsJson = False) -> None:
    """Check the server and the mesh, and say how to mend what is wrong. Exits with 1 if there is a problem.

    Args:
        monitor: A node's monitoring URL, such as http://nats-0:8222, which shows fsync and its disk. Repeat it.
            By default, those in HANDFAST_MONITOR.
    """
    settings = Settings.load()
    async with Mesh(fsync="optional") as mesh:
        checks = await examine(mesh, monitor or settings.monitors, fsync=settings.fsync)
    if json:
        print_json(checks)
    for check in () if json else checks:
        show(Text.assemble((f"{check.verdict:<8}", _COLOURS[check.verdict]), one_line(f"{check.check}: {check.found}")))
        if check.fix:
            show(one_line(f"        Fix: {check.fix}"))
    if count := sum(check.verdict == "problem" for check in checks):
        raise Refusal(f"found {plural(count, 'problem')}.")
