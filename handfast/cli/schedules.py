"""The commands about schedules: `schedules` and `tick`."""

from __future__ import annotations

from datetime import datetime

from handfast.cli.output import AsJson, print_json, print_table, printable
from handfast.cli.publish import check_the_wait, print_result
from handfast.contracts.exceptions import UsageError
from handfast.coordinator.mesh import Mesh


async def schedules(*, json: AsJson = False) -> None:
    """List the schedules, with the next tick of each, its unfinished runs and the ticks that wait for them."""
    async with Mesh() as mesh:
        views = await mesh.schedules()
    if json:
        return print_json(views)
    rows = []
    for view in views:
        plan = view.schedule
        when = [plan.cron, plan.timezone, plan.overlap, *plan.spoken_times[:1]] if plan else ["ended", "-", "-", "-"]
        rows.append([view.agent, *when, ", ".join(view.running) or "-", len(view.queued)])
    headings = ["agent", "cron", "timezone", "overlap", "next", "running", "queued"]
    return print_table(headings, rows, empty="No agent or flow has a schedule.")


async def tick(
    agent: str,
    /,
    *,
    at: str | None = None,
    force: bool = False,
    wait: str | None = None,
    timeout: float | None = None,
    json: AsJson = False,
) -> None:
    """Run a scheduled agent or flow once, now, and print the run's id.

    Args:
        agent: The name of the agent or the flow.
        at: The time that the tick is for, such as 2030-01-07T02:00, in the schedule's time zone. By default, now.
        force: Run it even though an earlier tick is not finished.
        wait: Wait for an event of this type, and print its data instead.
        timeout: How many seconds to wait. By default, for as long as the event can still come.
    """
    check_the_wait(wait, timeout)
    try:
        time = None if at is None else datetime.fromisoformat(at)
    except ValueError:
        raise UsageError(f"--at takes a time such as 2030-01-07T02:00, not {at!r:.80}.") from None
    async with Mesh() as mesh:
        if wait:
            await mesh.model_of(wait)
        run = await mesh.tick(agent, at=time, force=force)
        if wait:
            return await print_result(run, wait, timeout, is_named=False)
    return print_json({"run_id": run.id}) if json else print(printable(run.id))
