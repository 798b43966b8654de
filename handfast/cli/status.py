"""The commands that read the mesh, and `retire`."""

from __future__ import annotations

from typing import Any

from rich.text import Text

from handfast.cli import output
from handfast.cli.output import COLOURS, AsJson, local_time, plural, print_json, print_table, printable
from handfast.cli.run_tree import draw
from handfast.contracts.declarations import spoken
from handfast.contracts.exceptions import suggestion
from handfast.coordinator.mesh import Mesh
from handfast.coordinator.times import time_from
from handfast.coordinator.views.models import Text as Spoken
from handfast.core.catalog import Catalog
from handfast.core.labels import as_pairs, from_pairs
from handfast.core.run import Status


async def agents(*, retired: bool = False, json: AsJson = False) -> None:
    """List the registered agents, with their live replicas and backlogs.

    Args:
        retired: Also list retired agents that owe nothing.
    """
    async with Mesh() as mesh:
        found = await mesh.agents(retired=retired)
    if json:
        return print_json(found)
    rows = [
        [
            agent.name
            + (f" (formerly {', '.join(agent.formerly)})" if agent.formerly else "")
            + (" (retired)" if agent.retired else " (breaker open)" if agent.breaker == "open" else ""),
            agent.owner,
            Text(str(agent.replicas), "green" if agent.replicas else "red"),
            agent.backlog,
            agent.input + (f" + {len(agent.gathers)}" if agent.gathers else ""),
            ", ".join(agent.outputs) or "-",
        ]
        for agent in found
    ]
    columns = ["name", "owner", "replicas", "backlog", "input", "outputs"]
    return print_table(columns, rows, empty="No agent is registered. Start some with `handfast serve`.")


async def readers(*, json: AsJson = False) -> None:
    """List the calls, reads and published models that no contract declares, and that the gate protects."""
    async with Mesh() as mesh:
        found = await mesh.readers()
    if json:
        return print_json(found)
    rows = [
        [
            one.id,
            one.program or one.name,
            " ".join(filter(None, [one.kind, one.agent and ("from " if one.kind == "reads" else "") + one.agent])),
            ", ".join(one.types),
            local_time(one.last_used),
            local_time(one.protected_until) if one.protected_until else "retired",
        ]
        for one in found
    ]
    return print_table(["id", "who", "does", "types", "last used", "counts until"], rows, empty="There are none.")


async def retire(agent: str, /, *, abandon: bool = False) -> None:
    """End an agent's subscription. Stopping it is not enough: events wait for a stopped agent.

    Args:
        agent: The agent's name. A client's name, or an id from `handfast readers`, retires that instead.
        abandon: Also fail, with the code RETIRED, the steps that it still owes.
    """
    async with Mesh() as mesh:
        owed, abandoned = await mesh.retire(agent, abandon=abandon)
    if (known := mesh.registry.catalog.find(agent)) is None:
        print(printable(f"{agent} is retired. If it is used again, it is registered again."))
        return
    if (name := known.contract.name) != agent:
        print(f"{agent} has become {name}, so there is nothing to retire. To retire {name}, give that name.")
        return
    print(f"{agent} is retired and gets no new events.")
    if abandoned:
        print(f"{plural(abandoned, 'step')} that it owed failed with RETIRED.")
    if owed:
        print(
            f"It still owes {plural(owed, 'step')}. A running replica will finish that work; "
            f"otherwise give it up with `handfast retire {agent} --abandon`. "
            "Retiring it again once it owes nothing removes its consumers."
        )
    if owed and known.contract.ordered_by:
        print(
            "A step that is in line behind a failed one waits until you cancel that run, or serve the agent again and "
            "redrive it. `handfast runs --failed` lists such runs."
        )


async def runs(
    *,
    label: list[str] | None = None,
    status: Status | None = None,
    type: str | None = None,
    waiting_on: str | None = None,
    code: str | None = None,
    since: str | None = None,
    until: str | None = None,
    id_prefix: str | None = None,
    limit: int = 50,
    before: str | None = None,
    failed: bool = False,
    json: AsJson = False,
) -> None:
    """List the runs that match every filter that is given, newest first.

    Args:
        label: A label that the run has, as NAME=VALUE. Repeat it for several.
        status: The run's status.
        type: The type of the run's first event.
        waiting_on: An agent that has an open step in the run.
        code: The code of a failure that counts against the run.
        since: The earliest start, as a time such as 2030-01-31T09:00Z or an age such as 24h.
        until: A time or an age before which the run started.
        id_prefix: The start of the run's id.
        limit: How many to list.
        before: List the runs that are older than this one.
        failed: List only the runs that have a failure to redrive.
    """
    filters: dict[str, Any] = {
        "labels": from_pairs(label) or None,
        "status": status,
        "type": type,
        "waiting_on": waiting_on,
        "code": code,
        "since": None if since is None else time_from(since, "--since"),
        "until": None if until is None else time_from(until, "--until"),
        "id_prefix": id_prefix,
    }
    async with Mesh() as mesh:
        found = await mesh.runs(limit, before=before, failed=failed, **filters)
    if json:
        return print_json(found)
    has_labels = any(run.labels for run in found)
    rows = [
        [
            run.run_id,
            run.type,
            Text(run.status, COLOURS[run.status]),
            local_time(run.started),
            spoken(run.duration),
            ", ".join(run.codes + run.waiting_on) or "-",
            *[as_pairs(run.labels) or "-"] * has_labels,
        ]
        for run in found
    ]
    columns = ["run", "type", "status", "started", "took", "why", *["labels"] * has_labels]
    is_a_search = any(value is not None for value in filters.values())
    empty = f"No run matches.{_misspelling(mesh.registry.catalog, type, waiting_on)}"
    return print_table(columns, rows, empty=empty if is_a_search else "There are no runs.")


def _misspelling(catalog: Catalog, event_type: str | None, agent: str | None) -> str:
    if event_type and event_type not in (types := catalog.lineages.names):
        return f" The registry has no event type {event_type!r:.200}.{suggestion(event_type, types)}"
    if agent and not catalog.find(agent):
        return f" No agent is registered as {agent!r:.200}.{suggestion(agent, map(catalog.name_of, catalog.agents))}"
    return ""


async def show(run: str, /, *, json: AsJson = False) -> None:
    """Draw one run: its steps, how long each took, and whom it waits for. With --json, the events' data too.

    Args:
        run: The run's id.
    """
    async with Mesh() as mesh:
        view = await mesh.run(run).show(data=json)
    if json:
        print_json(view)
    else:
        output.show(draw(view))


async def watch(run: str, /, *, json: AsJson = False) -> None:
    """Follow a run until no step is open: its events, and what its models are saying. With --json, an object a line.

    Args:
        run: The run's id.
    """
    speaking = None
    async with Mesh() as mesh:
        async for item in mesh.run(run).watch():
            step = item.step if isinstance(item, Spoken) else None
            if json:
                text = item.model_dump_json() + "\n"
            elif isinstance(item, Spoken):
                text = ("" if step == speaking else "\n" * bool(speaking) + f"{item.agent}: ") + item.text
            else:
                text = "\n" * bool(speaking) + f"{local_time(item.time)}  {item.type} from {item.agent or 'outside'}\n"
            print(printable(text), end="", flush=True)
            speaking = step
