"""The commands about flows: `graph`, `schema` and `promote`."""

from __future__ import annotations

from pathlib import Path

from handfast.cli.output import print_json, print_table, say
from handfast.cli.targets import Project, Target, load, prints_aside
from handfast.contracts.exceptions import UsageError
from handfast.coordinator.mesh import Mesh
from handfast.flows.builder import Flow
from handfast.flows.check.compiling import checked_graph
from handfast.flows.export import mermaid
from handfast.flows.format.document import Document
from handfast.flows.versions import Version


async def graph(flow: str | None = None, /) -> None:
    """Print a flow, or the whole live mesh, as Mermaid.

    Args:
        flow: A flow's file, a Python file with one, or the name of a registered flow.
    """
    if flow and (Target.parse(flow).name or Path(flow).suffix):
        with prints_aside():
            found = [one for one in load([flow]) if isinstance(one, Flow)]
        if len(found) != 1:
            raise UsageError(f"{flow} has {len(found)} flows. Name one, as in flows.py:triage.")
        return print(mermaid.of_flow(checked_graph(found[0].source).document))
    async with Mesh() as mesh:
        if flow is None:
            return print(mermaid.of_mesh((await mesh.registry.refresh()).current().values()))
        latest, current = (await mesh.flow_versions(flow))[-1], mesh.registry.catalog.agent(flow).contract
        return print(mermaid.of_flow(Version(current if current.flow else latest).document))


def schema() -> None:
    """Print the JSON Schema of a flow's file, for an editor."""
    print_json(Document.model_json_schema())


async def promote(flow: str, version: int | None = None, /) -> None:
    """Have a flow's new runs take another of its versions, newer or older. With no version, list them.

    Args:
        flow: The flow's id.
        version: 1 is the first that was deployed.
    """
    async with Mesh() as mesh:
        if version is not None:
            await mesh.promote(flow, version, accept=Project.load().accepted)
            return say(f"New runs of {flow} take version {version}. Those that have begun keep theirs.")
        known, current = await mesh.flow_versions(flow), mesh.registry.catalog.current().get(flow)
    rows = [[n, one.digest, "yes" if one == current else "-", one.description] for n, one in enumerate(known, 1)]
    return print_table(["version", "contract", "current", "description"], rows, empty="")
