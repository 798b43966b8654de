"""The commands for other people's tools: `mcp` and `asyncapi`."""

from __future__ import annotations

from handfast.cli.output import AsJson, print_json
from handfast.contracts.exceptions import UsageError
from handfast.coordinator.mesh import Mesh, user_name


async def mcp(*, read_only: bool = False, wait: float = 50) -> None:
    """Serve MCP on standard input and output: the exposed agents as tools, and tools that read contracts and runs.

    Args:
        read_only: Offer no agent.
        wait: After how many seconds a call answers STILL_RUNNING, with the run's id.
    """
    from handfast.gateway import exposed, roles

    if not 0 < wait < float("inf"):
        raise UsageError("--wait takes seconds, more than zero.")
    exposed.need_extra("`mcp`", "mcp")
    from mcp.server.stdio import stdio_server

    from handfast.gateway.mcp_tools import Tools

    caller = roles.Principal(name=f"{user_name()} over MCP", roles=(roles.VIEWER, *[roles.PUBLISHER] * (not read_only)))
    async with Mesh() as mesh, stdio_server() as (reading, writing):
        server = Tools(mesh, caller, wait).server()
        await server.run(reading, writing, server.create_initialization_options())


async def asyncapi(*, json: AsJson = True) -> None:
    """Print the whole mesh as an AsyncAPI 3 document."""
    async with Mesh() as mesh:
        print_json(await mesh.asyncapi())
