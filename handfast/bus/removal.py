"""Removes single runs from the middle of the log, in the way that holds the server up least.

Purging a run by its subject is one request and one sync. But the server then counts every consumer's backlog again,
which takes seconds in a large log if one of them is far behind, as that of a stopped agent is. Deleting the facts one
by one costs a sync for each, and no such count.
"""

from __future__ import annotations

import asyncio
from collections import defaultdict
from collections.abc import Callable, Mapping

from handfast.bus import scrub
from handfast.bus.log import Log
from handfast.bus.paging import checked_in_batches, each
from handfast.contracts.exceptions import Refusal
from handfast.core.facts import matching

_LAG_FOR_PURGING, _MOST_LAG = 4000, 500_000
"""These count the facts that the consumers have yet to look at, all together."""
_RUNS_READ_AHEAD = 250
_FACTS_SCANNED_FOR_A_RUN = 20
"""Reading one run takes as long as scanning so many facts."""


async def remove_runs(log: Log, runs: Mapping[str, range], check: Callable[[], None]) -> None:
    """Remove the facts that each run has in its range of sequences, which spares a new run that has taken its id.

    `check` may raise before each run. If this is cut short, a run may be left without its first facts.
    """
    if not runs:
        return

    async def purge(run: str) -> None:
        check()
        await log.stream.purge(filter=matching(run).subject(log.prefix), seq=runs[run].stop)

    async def delete(item: tuple[str, list[int]]) -> None:
        check()
        for seq in item[1]:
            await scrub.delete(log.stream, seq, overwriting=False)

    info = await log.stream.info()
    last, consumers = info["state"]["last_seq"], await log.stream.consumers()
    # A consumer that waits with nothing to deliver is at the end of the log, whatever it last delivered.
    behind = (one for one in consumers if one["num_pending"] or not one["num_waiting"])
    lag = sum(max(last - one["delivered"]["stream_seq"], 0) for one in behind)
    if lag > _LAG_FOR_PURGING and not info["config"].get("deny_delete"):
        ordered, found = sorted(runs.items(), key=lambda item: item[1].start), dict[str, list[int]]()
        for start in range(0, len(ordered) + _RUNS_READ_AHEAD, _RUNS_READ_AHEAD):  # Reading overlaps the syncs.
            ahead = _facts_of(log, dict(ordered[start : start + _RUNS_READ_AHEAD]))
            found, _ = await asyncio.gather(ahead, checked_in_batches(each(found.items()), delete))
    elif lag <= _MOST_LAG:
        await checked_in_batches(each(runs), purge)
    else:
        raise Refusal(
            "an older release created the log, and while an agent is down, removing single runs from it would hold up "
            "the mesh. Start or retire the agents that are down, or stop them all and run `handfast admin upgrade`."
        )


async def _facts_of(log: Log, runs: Mapping[str, range]) -> dict[str, list[int]]:
    found, start = defaultdict[str, list[int]](list), min((seqs.start for seqs in runs.values()), default=1)
    limit = start + _FACTS_SCANNED_FOR_A_RUN * len(runs)
    near = {run for run, seqs in runs.items() if seqs.stop <= limit}
    async for seq, run in log.runs_in(start, max((runs[run].stop for run in near), default=0) - 1):
        if run in near and seq in runs[run]:
            found[run].append(seq)

    async def read(run: str) -> None:
        found[run] = [fact.seq for fact in (await log.read(matching(run))).facts if fact.seq in runs[run]]

    await checked_in_batches(each(runs.keys() - near), read)
    return found
