"""The commands that remove runs: `prune` and `erase`, and `erasures`, which lists what was erased."""

from __future__ import annotations

import math
import os
import sys
from collections.abc import Callable, Sequence

from handfast.bus import scrub
from handfast.cli.output import AsJson, err, local_time, one_line, plural, print_json, print_table, say, show
from handfast.contracts.exceptions import NotFound, Refusal, UsageError
from handfast.coordinator.mesh import Mesh, user_name
from handfast.coordinator.prune_lock import PruneLock
from handfast.coordinator.times import age
from handfast.coordinator.views.models import moment
from handfast.core.facts import run_token
from handfast.core.labels import from_pairs
from handfast.core.summary import Summary
from handfast.ops.erase import Contents, Eraser, Erasure
from handfast.ops.erase import erasures as read_erasures
from handfast.ops.leftovers import abandoned_uploads
from handfast.ops.prune import MOST_NAMED, Pruner
from handfast.threads import in_thread

_WHY = {
    "waiting": "is still open. Let it finish, or cancel it",
    "failed": "has a failure. Redrive or cancel it, or add --failed",
    "recent": "changed more recently than that",
}


async def prune(*, older_than: list[str], failed: bool = False, dry_run: bool = False, json: AsJson = False) -> None:
    """Remove, for good, each run that ended more than so long ago.

    Args:
        older_than: An age, such as 90d or 12h. Repeat it as TYPE=AGE or TYPE=never for the runs that began with one
            event type. Without an age for all, the other types are kept.
        failed: Also remove runs with a failure that nobody has redriven.
        dry_run: Only say what would be removed.
    """
    ages = _ages(older_than)
    async with Mesh() as mesh:
        pruner = Pruner(mesh.bus, mesh.registry, ages.pop("", math.inf), failed_too=failed, ages=ages)
        pruned = await pruner.prune(dry_run=dry_run)
    for erasure in pruned.erasures:
        _say_finished(erasure)
    if json:
        return print_json(pruned)
    show(f"{'Would remove' if dry_run else 'Removed'} {plural(pruned.runs, 'run')}.")
    for holder in pruned.held_back_by:
        show(one_line(f"Kept run {holder.run_id}, which {_WHY[holder.why]}."))
    if others := pruned.kept - len(pruned.held_back_by):
        show(f"Kept {plural(others, 'more run')} for such reasons.")
    return None


def _ages(given: Sequence[str]) -> dict[str, float]:
    """Return the age for each event type, and under "" the one for all others."""
    ages: dict[str, float] = {}
    for text in given:
        event_type, _, value = text.rpartition("=")
        if (seconds := math.inf if event_type and value == "never" else age(value)) is None or text.startswith("="):
            raise UsageError(
                "--older-than takes a number and one of s, m, h, d and w, such as 90d, or an event type's own age, "
                "such as order.placed=365d or order.placed=never."
            )
        if ages.setdefault(event_type, seconds) != seconds:
            raise UsageError(f"--older-than gives two ages for {event_type or 'all event types'}. Give one.")
    return ages


async def erase(
    run: str | None = None,
    /,
    *,
    label: list[str] | None = None,
    yes: bool = False,
    dry_run: bool = False,
    by: str | None = None,
    wait: float = 60,
    json: AsJson = False,
) -> None:
    """Erase a run, or a label's runs, with all that was derived from them, down to the server's disk.

    Args:
        run: The run's id.
        label: Erase every run that has this label, as NAME=VALUE. If it is repeated, a run must have them all.
        yes: Do not ask first.
        dry_run: Only say what would be erased.
        by: Who erases, for the record. By default, this machine's user.
        wait: How many seconds to wait for the undos of the open runs, which are cancelled first.
    """
    labels = from_pairs(label)
    if (run is None) == (not labels):
        raise UsageError("name a run, or give --label NAME=VALUE, and not both.")
    if not 0 <= wait < math.inf:
        raise UsageError("--wait takes seconds, zero or more.")
    async with Mesh() as mesh:
        eraser = Eraser(mesh.bus, mesh.registry)
        is_resumed = not dry_run and await _finish_earlier_erasures(mesh, eraser)
        runs = await eraser.find(run, labels)
        if run is not None and not (runs or is_resumed or run_token(run) in await abandoned_uploads(mesh.bus)):
            if run_token(run) in await mesh.bus.blobs.names_by_run():
                raise Refusal(
                    f"run {run!r:.200} has not begun, but the store has data of an upload for it, which may still be "
                    "under way. Erase again once that has been idle for a minute, or for an hour if this repeats."
                )
            raise NotFound(f"there is no run {run!r:.200}. It may have been pruned or erased already.")
        contents = await eraser.contents(runs)
        if dry_run:
            return print_json(contents) if json else _preview(runs, contents, print)
        if runs or contents.abandoned_uploads:
            await scrub.refuse_unless_erasable(mesh.bus)
            _preview(runs, contents, say)
            if not (yes or await in_thread(_is_confirmed, "question")):
                raise Refusal("nothing was erased. Answer yes, or add --yes.")
        erasure, left = await eraser.erase(runs, by or user_name(), wait)
        newer = [one for one in await eraser.find(run, labels) if one.seq not in {known.seq for known in left}]
    if json:
        print_json(erasure)
    else:
        counts = plural(erasure.facts, "fact"), plural(erasure.objects, "attachment")
        show(f"Erased {plural(erasure.runs, 'run')}, with {' and '.join(counts)}.")
    for one in left[:MOST_NAMED]:
        agents = ", ".join(map(mesh.registry.catalog.name_of, sorted({*one.state.working, *one.state.called})))
        say(one_line(f"Run {one.run_id} stays, because it is waiting on {agents or 'its undos'}.").plain)
    if left:
        raise Refusal(
            f"{plural(len(left), 'run')} could not be erased yet, since an undo needs its run's data. "
            "`handfast show RUN` says what is left to do. Erase again when that is done."
        )
    if newer:
        raise Refusal(f"{plural(len(newer), 'more matching run')} began meanwhile. Erase again to remove them too.")
    return None


async def _finish_earlier_erasures(mesh: Mesh, eraser: Eraser) -> bool:
    if all(one.is_finished for one in await read_erasures(mesh.bus)):
        return False
    async with PruneLock(mesh.bus) as lock:
        for one in await eraser.finish_what_was_cut_short(lock):
            _say_finished(one)
    return True


def _say_finished(erasure: Erasure) -> None:
    say(f"Finished the erasure that {erasure.by} began at {local_time(erasure.time)}, which was cut short.")


def _preview(runs: Sequence[Summary], contents: Contents, write: Callable[[str], None]) -> None:
    counts = {
        "fact": contents.facts,
        "attachment": contents.objects,
        "model turn": contents.model_turns,
        "thread": contents.threads,
        "inbox case": contents.inbox_cases,
    }
    held = ", ".join(plural(count, noun) for noun, count in counts.items() if count)
    write(f"This would erase {plural(contents.runs, 'run')} for good, with {held}:" if runs else "No run matches.")
    for one in runs[:MOST_NAMED]:
        write(one_line(f"  {one.run_id}  {one.state.type}  {one.state.status}  {local_time(moment(one.at))}").plain)
    if len(runs) > MOST_NAMED:
        write(f"  and {len(runs) - MOST_NAMED} more")
    if contents.abandoned_uploads:
        write(f"It would erase {plural(contents.abandoned_uploads, 'upload')} that stopped before a run began.")
    if contents.open_runs:
        write(f"It would first cancel {plural(contents.open_runs, 'open run')}, which runs their undos.")


def _is_confirmed() -> bool:
    err.print("Erase? This cannot be taken back. [y/N] ", end="")
    answer = os.read(0, 100) if sys.stdin else b""  # Python cannot exit while a thread holds stdin's buffer.
    if not (answer.endswith(b"\n") and os.isatty(0)):
        err.print()
    return answer.strip().lower() in (b"y", b"yes")


async def erasures(*, json: AsJson = False) -> None:
    """List who has erased how much, and when."""
    async with Mesh() as mesh:
        found = await read_erasures(mesh.bus)
    rows = [
        [local_time(one.time), one.by, one.runs, one.facts, one.objects, "yes" if one.is_finished else "no"]
        for one in found
    ]
    columns = ["time", "by", "runs", "facts", "attachments", "finished"]
    return print_json(found) if json else print_table(columns, rows, empty="Nothing has been erased.")
