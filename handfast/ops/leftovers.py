"""Finds and removes what the table and the object store still hold of runs that have left the log.

It goes by what is stored and not by a list of removed runs, so it also clears up after a crash or an older release.
"""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Collection, Iterable

from pydantic import ValidationError

from handfast.bus import attachments
from handfast.bus.blobs import StoredObject
from handfast.bus.client import Bus
from handfast.bus.paging import checked_in_batches, each
from handfast.contracts.exceptions import StoreFull
from handfast.core.threads import THREADS, Thread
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


async def sweep_the_object_store(bus: Bus, removed: Collection[str], began_at: float) -> None:
    """Remove the objects of runs that have no fact, unless an upload may still be adding to them."""
    blobs, chunks = bus.blobs, await bus.blobs.chunk_subjects()

    async def sweep(item: tuple[str, list[str]]) -> list[StoredObject]:
        run, objects = item[0], await blobs.last_written(item[1])
        if await bus.log.count(run):
            return objects
        idle = bus.log.now() - max((stored.at for stored in objects), default=0)
        if run in removed:
            await blobs.purge(one for one in objects if one.at < began_at)
        elif idle > attachments.ABANDONED_AFTER:
            # A publisher that was only held up stores its attachments again, but not its other large data.
            await blobs.purge(one for one in objects if attachments.is_an_attachment(one) or idle > _ORPHANED_AFTER)
        return objects

    by_run = await checked_in_batches(each((await blobs.names_by_run()).items()), sweep)
    # A write of release 0.2.0 that was cut short has left chunks that no metadata names.
    for subject in chunks - {blobs.chunk_subject(stored) for objects in by_run for stored in objects}:
        last = await blobs.stream.get(last_by_subj=subject)
        if last and bus.log.now() - last.at > _ORPHANED_AFTER:
            await blobs.stream.purge(filter=subject, seq=last.seq + 1)
