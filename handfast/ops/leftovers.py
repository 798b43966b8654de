"""Finds and removes what the table and the object store still hold of runs that have left the log.

It goes by what is stored and not by a list of removed runs, so it also clears up after a crash or an older release.
"""

from __future__ import annotations

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Iterable

from pydantic import ValidationError

from handfast.bus import attachments
from handfast.bus.blobs import StoredObject
from handfast.bus.client import Bus
from handfast.bus.paging import checked_in_batches, each
from handfast.bus.removal import remove_runs
from handfast.contracts.exceptions import StoreFull
from handfast.coordinator.prune_lock import PruneLock
from handfast.core.threads import THREADS, Thread
from handfast.engine.index import RunIndex
from handfast.engine.journal import FAILURES, INBOX, cancelled_key, row_pattern
from handfast.llm.budget import budget_key

_ORPHANED_AFTER = 3600
_ROWS_OF_A_RUN = {row_pattern(INBOX): 2, row_pattern(FAILURES): 2, cancelled_key("*"): 1, budget_key("*"): 1}
"""These are the patterns of the rows that belong to one run, each with the place of the run's token in the key."""


async def rows_by_run(bus: Bus) -> dict[str, list[str]]:
    found = defaultdict[str, list[str]](list)
    for pattern, place in _ROWS_OF_A_RUN.items():
        for key in (await bus.table.keys(pattern))[0]:
            found[key.split(".")[place]].append(key)
    return found


def is_a_case(key: str) -> bool:
    return key.startswith(f"{INBOX}.")


async def remove_rows(bus: Bus, keys: Iterable[str]) -> None:
    await checked_in_batches(each(keys), bus.table.remove)


async def without_facts(bus: Bus, runs: Iterable[str]) -> list[str]:
    async def if_gone(run: str) -> str | None:
        return None if await bus.log.count(run) else run

    return await checked_in_batches(each(runs), if_gone)


async def sweep_the_table(bus: Bus) -> None:
    rows = await rows_by_run(bus)
    await remove_rows(bus, [key for run in await without_facts(bus, rows) for key in rows[run]])

    async def sweep_a_thread(key: str) -> None:
        with contextlib.suppress(ValidationError, StoreFull):
            while (row := await bus.table.get(key)).value:
                thread = Thread.model_validate_json(row.value)
                left = thread.without_runs(await without_facts(bus, thread.runs))
                value = left.model_dump_json().encode() if left.runs else b""
                if (value and left == thread) or await bus.table.replace(row, value):
                    return

    await checked_in_batches(each((await bus.table.keys(f"{THREADS}.*.*"))[0]), sweep_a_thread)


async def remove_objects(bus: Bus, names: Iterable[list[str]], stored_before: float) -> None:
    """Remove the objects of runs that have been removed, except those of a new run with the same id."""

    async def remove(of_a_run: list[str]) -> None:
        await bus.blobs.purge(one for one in await bus.blobs.last_written(of_a_run) if one.at < stored_before)

    await checked_in_batches(each(names), remove)


async def clear_up_after_a_crash(bus: Bus, index: RunIndex, lock: PruneLock) -> None:
    """Remove what is left of the runs that a prune had begun to remove. The index must be up to date."""
    if not (vanished := await index.vanished(index.head.in_doubt)):
        return
    (first, _), objects, now = await bus.log.stream.bounds(), await bus.blobs.names_by_run(), bus.log.now()
    known = [run for run in vanished if run.run_id is not None]
    rests = {run.run: range(run.seq, run.last_seq + 1) for run in known if run.last_seq >= first}
    gone = set(await without_facts(bus, rests))
    await remove_runs(bus.log, {run: seqs for run, seqs in rests.items() if run not in gone}, lock.check)
    with_objects = await without_facts(bus, objects.keys() & {run.run for run in known})
    await remove_objects(bus, map(objects.__getitem__, with_objects), now)
    with contextlib.suppress(StoreFull):
        await index.remove([run.seq for run in vanished])


async def abandoned_uploads(bus: Bus) -> dict[str, list[StoredObject]]:
    """Return the objects of each run that has no fact, unless an upload may still be adding to them."""
    return {run: abandoned for run, _, abandoned in await _look_at_the_objects(bus) if abandoned}


async def _look_at_the_objects(bus: Bus) -> list[tuple[str, list[StoredObject], list[StoredObject]]]:
    """Return each run's token, its objects, and those of them that are abandoned."""

    async def look(item: tuple[str, list[str]]) -> tuple[str, list[StoredObject], list[StoredObject]]:
        run, objects = item[0], await bus.blobs.last_written(item[1])
        idle = bus.log.now() - max((one.at for one in objects if not one.is_being_erased), default=0)
        if idle <= attachments.ABANDONED_AFTER or await bus.log.count(run):
            return run, objects, [one for one in objects if one.is_being_erased]
        # A publisher that was only held up stores its attachments again, and whatever it had not finished.
        is_replaceable = (not one.is_whole or attachments.is_an_attachment(one.info["name"]) for one in objects)
        return run, objects, objects if idle > _ORPHANED_AFTER else list(itertools.compress(objects, is_replaceable))

    return await checked_in_batches(each((await bus.blobs.names_by_run()).items()), look)


async def sweep_the_object_store(bus: Bus) -> None:
    blobs, chunks = bus.blobs, await bus.blobs.chunk_subjects()
    found = await _look_at_the_objects(bus)
    await checked_in_batches(each(abandoned for *_, abandoned in found if abandoned), blobs.purge)
    # A write of release 0.2.0 that was cut short has left chunks that no metadata names.
    for subject in chunks - {blobs.chunk_subject(stored) for _, objects, _ in found for stored in objects}:
        last = await blobs.stream.get(last_by_subj=subject)
        if last and bus.log.now() - last.at > _ORPHANED_AFTER:
            await blobs.stream.purge(filter=subject, seq=last.seq + 1)
