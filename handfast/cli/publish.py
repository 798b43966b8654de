"""`handfast publish`."""

from __future__ import annotations

from handfast.cli.files import Attached, File, read_attachments, read_json
from handfast.cli.output import AsJson, complain, err, print_json, printable, say
from handfast.cli.run_tree import draw, live_view
from handfast.contracts.exceptions import RunFailed, UsageError
from handfast.contracts.fields import with_fields
from handfast.coordinator.mesh import Mesh


async def publish(
    type: str,
    file: File | None = None,
    /,
    *,
    attach: Attached = None,
    run_id: str | None = None,
    wait: str | None = None,
    timeout: float | None = None,
    version: int | None = None,
    token_budget: int | None = None,
    json: AsJson = False,
) -> None:
    """Publish an event, after checking it against the registry, and print its run's id.

    Args:
        type: The event's type.
        file: Its data, as JSON. - is standard input. It may be left out if --attach gives every field.
        run_id: The run's id. Publishing the same event with the same id again starts nothing new.
        wait: Wait for an event of this type, and print its data instead.
        timeout: How many seconds to wait. By default, for as long as the event can still come.
        version: The event's version. By default, the highest that is written now.
        token_budget: How many tokens all the run's requests to models may use together.
    """
    if timeout is not None and not (wait and timeout >= 0):
        raise UsageError("--timeout takes seconds, zero or more, and goes with --wait TYPE.")
    if file is None and not attach:
        raise UsageError(
            "name a file of JSON with the event's data, or - for standard input. See `handfast publish --help`."
        )
    mesh = Mesh()
    data = b"{}" if file is None else read_json(file, mesh.settings.max_event_bytes)
    files = read_attachments(attach, mesh.settings.max_event_bytes)
    async with mesh:
        if wait:
            await mesh.model_of(wait)
        if files:
            data = with_fields(data, files, *await mesh.schemas_of(type, version))
        run = await mesh.publish_json(type, data, version=version, run_id=run_id, token_budget=token_budget)
        for remark in await mesh.publisher.unknown_fields(type, data):
            complain(remark, "warning")
        if not wait:
            if run.unhandled:
                complain(f"the event is stored but unhandled: no agent is subscribed to {type}.", "warning")
            return print_json({"run_id": run.id, "unhandled": run.unhandled}) if json else print(printable(run.id))
        if run_id is None and not err.is_terminal:
            say(f"run {run.id}")
        try:
            async with live_view(run):
                result = await run.result_json(wait, timeout)
        except (RunFailed, TimeoutError):
            err.print(draw(await run.show(data=False)), soft_wrap=True)
            raise
        if err.is_terminal:
            err.print(draw(await run.show(data=False)))
    return print_json(result)
