"""`handfast publish`."""

from __future__ import annotations

from handfast.cli.files import Attached, File, read_attachments, read_json
from handfast.cli.output import AsJson, complain, err, print_json, printable, say
from handfast.cli.run_tree import draw, live_view
from handfast.contracts.exceptions import RunFailed, UsageError
from handfast.contracts.fields import with_fields
from handfast.coordinator.answers import is_unhandled
from handfast.coordinator.mesh import Mesh
from handfast.coordinator.run import Run
from handfast.core.labels import from_pairs


async def publish(
    type: str,
    file: File | None = None,
    /,
    *,
    attach: Attached = None,
    run_id: str | None = None,
    label: list[str] | None = None,
    to_run: str | None = None,
    key: str | None = None,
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
        label: A label by which to find and erase the run, as NAME=VALUE. Repeat it for several.
        to_run: Add the event to this run, instead of starting one. It needs --key.
        key: With --to-run, a name for the event. Adding the same event with the same key again adds nothing.
        wait: Wait for an event of this type that follows from this one, and print its data instead.
        timeout: How many seconds to wait. By default, for as long as the event can still come.
        version: The event's version. By default, the highest that is written now.
        token_budget: How many tokens all the run's requests to models may use together.
    """
    check_the_wait(wait, timeout)
    _check_the_run(to_run, key, run_id, token_budget)
    if (labels := from_pairs(label)) and to_run is not None:
        raise UsageError("--label is for a new run, since a run's labels never change.")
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
        if to_run is not None and key:
            run = await mesh.run(to_run).publish_json(type, data, key=key, version=version)
        else:
            run = await mesh.publish_json(
                type, data, version=version, run_id=run_id, labels=labels, token_budget=token_budget
            )
        for remark in await mesh.publisher.unknown_fields(type, data):
            complain(remark, "warning")
        if wait:
            return await print_result(run, wait, timeout, is_named=(run_id, to_run) != (None, None))
        if unhandled := await is_unhandled(key, await run.tree(), mesh.bus.log) if key else run.unhandled:
            why = ", and no join or flow of the run is waiting any more" if key else ""
            complain(f"the event is stored but unhandled: no agent is subscribed to {type}{why}.", "warning")
    return print_json({"run_id": run.id, "unhandled": unhandled}) if json else print(printable(run.id))


def check_the_wait(wait: str | None, timeout: float | None) -> None:
    if timeout is not None and not (wait and timeout >= 0):
        raise UsageError("--timeout takes seconds, zero or more, and goes with --wait TYPE.")


def _check_the_run(to_run: str | None, key: str | None, run_id: str | None, token_budget: int | None) -> None:
    if to_run is None:
        if key is not None:
            raise UsageError("--key goes with --to-run RUN. To start a run only once, give it --run-id.")
    elif run_id is not None:
        raise UsageError("--run-id names a new run, and --to-run one that exists. Give only one of them.")
    elif token_budget is not None:
        raise UsageError("--token-budget is for a new run. To raise the budget of this one, use `handfast budget`.")
    elif not key:
        raise UsageError("--to-run needs --key KEY, a name for this event, so that sending it again adds nothing.")


async def print_result(run: Run, event_type: str, timeout: float | None, *, is_named: bool) -> None:
    """Wait for a run's result, and print its data. With `is_named`, the user knows the run's id already."""
    if not is_named and not err.is_terminal:
        say(f"run {run.id}")
    try:
        async with live_view(run):
            result = await run.result_json(event_type, timeout)
    except (RunFailed, TimeoutError):
        err.print(draw(await run.show(data=False)), soft_wrap=True)
        raise
    if err.is_terminal:
        err.print(draw(await run.show(data=False)))
    print_json(result)
