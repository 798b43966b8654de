"""This module defines `handfast usage`."""

from __future__ import annotations

from handfast.cli.output import AsJson, plural, print_json, print_table, say
from handfast.coordinator.mesh import Mesh
from handfast.coordinator.times import time_from
from handfast.coordinator.usage import USUAL_GROUPING, UsageRow, grouping


async def usage(*, since: str | None = None, by: str = ",".join(USUAL_GROUPING), json: AsJson = False) -> None:
    """Add up the tokens that language models have used, and their cost.

    Args:
        since: From this time on. It is local unless it has a zone, or is an age such as 7d. By default, all time.
        by: One or more of team, agent, model and day, with commas between. A day is a date in UTC.
    """
    start, groups = None if since is None else time_from(since, "--since"), grouping(by.split(","))
    async with Mesh() as mesh:
        rows = await mesh.usage(since=start, by=groups)
    if json:
        print_json(rows)
        return
    cells = [
        [*(getattr(row, name) for name in groups), row.requests, row.input_tokens, row.output_tokens, _cost(row)]
        for row in rows
    ]
    print_table([*groups, "requests", "tokens in", "tokens out", "cost"], cells, empty="No model was asked.")
    if unpriced := sum(row.unpriced_requests for row in rows):
        say(f"The cost leaves out {plural(unpriced, 'request')} with no price. HANDFAST_PRICES gives a model one.")


def _cost(row: UsageRow) -> str:
    return "-" if row.cost is None else f"{row.cost:.6f}"
