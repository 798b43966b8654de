"""Erases runs, so that nothing of them is left in the mesh or on the server's disk, and keeps a record of that.

Before it touches any run, an erasure lists them all in its record. So the next `erase` or `prune` can finish what a
crash has cut short. Each run's first event goes first, which hides the run and keeps anything from being added to it.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import itertools
import secrets
import time
from collections.abc import Mapping, Sequence
from datetime import datetime

from pydantic import BaseModel, ValidationError

from handfast.bus import scrub
from handfast.bus.client import Bus
from handfast.bus.paging import checked_in_batches, each
from handfast.bus.table import Shared
from handfast.contracts.errors import storable
from handfast.contracts.exceptions import NotFound, Refusal, StoreFull
from handfast.coordinator.prune_lock import PruneLock
from handfast.coordinator.recovery import Recovery
from handfast.coordinator.usage import Tally
from handfast.coordinator.views.models import moment
from handfast.core.bodies import Order
from handfast.core.entries import EXCHANGE, TURN, Fact, Memo
from handfast.core.facts import NOTE, matching, run_token
from handfast.core.run import RunTree
from handfast.core.summary import Search, Summary, summarise
from handfast.core.threads import Thread, is_a_thread_key
from handfast.engine.index import RunIndex, with_text
from handfast.engine.threads import thread_at
from handfast.ops import leftovers
from handfast.registry.store import Registry

MOST_RUNS = 40_000
"""The record has room for the sequences of so many runs."""
_RUNS_IN_A_BATCH = 32
_BETWEEN_LOOKS, _TIME_TO_LIST_A_SUMMARY = 0.1, 2.0
_RECORD = "erasure.{}"


class Contents(BaseModel):
    """This says what the runs that are to be erased hold."""

    runs: int
    open_runs: int
    facts: int
    objects: int
    """These are attachments, and other data that was too large for a fact."""
    model_turns: int
    threads: int
    inbox_cases: int
    abandoned_uploads: int
    """These never became runs, so nothing says whose they are. Every erasure takes them along."""


class Erasure(BaseModel):
    """This is the record of one erasure. It names no run and no label."""

    id: str
    time: datetime
    by: str
    runs: int = 0
    facts: int = 0
    objects: int = 0
    is_finished: bool = False


class _Record(Erasure):
    format: int = 1
    to_do: list[int] = []
    """These are the first sequences of the runs that no batch has taken yet."""
    threads: dict[str, int] = {}
    """This has the key of each thread that the batch took part in, and the first sequence at which it did."""
    under_way: dict[str, int] = {}
    """This has the token and the first sequence of each run in the batch that is being overwritten."""
    facts_through: int = 0
    objects_through: int = 0
    """What was stored after these sequences belongs to a new run that has taken an erased one's id."""


async def erasures(bus: Bus) -> list[Erasure]:
    """Return the record of each erasure, oldest first."""
    return [Erasure(**dict(record)) for record in await _records(bus)]


async def _records(bus: Bus) -> list[_Record]:
    found = []
    for row in await checked_in_batches(each((await bus.table.keys(_RECORD.format("*")))[0]), bus.table.get):
        with contextlib.suppress(ValidationError):
            found.append(_Record.model_validate_json(row.value))
    return sorted(found, key=lambda record: record.time)


class Eraser:
    def __init__(self, bus: Bus, registry: Registry) -> None:
        self._bus, self._log, self._registry, self._index = bus, bus.log, registry, RunIndex(bus, registry)

    async def find(self, run_id: str | None, labels: Mapping[str, str]) -> list[Summary]:
        """Return the run with this id, or else the runs with these labels, oldest first."""
        if run_id is None:
            assert labels
            return sorted([run async for run in self._index.find(Search(labels))])
        tree = await self._tree(run_token(run_id))
        return [await with_text(self._log, summarise(tree), tree.root or tree.facts[0])] if tree.facts else []

    async def contents(self, runs: Sequence[Summary]) -> Contents:
        async def count(run: Summary) -> tuple[int, int, set[str]]:
            addresses = await self._log.addresses(matching(run.run))
            turns = sum((one.kind, one.verb) == (NOTE, TURN) for one in addresses)
            exchanges = [await self._log.get(one) for one in addresses if (one.kind, one.verb) == (NOTE, EXCHANGE)]
            return len(addresses), turns, set(_threads_of(list(filter(None, exchanges))))

        counts = await checked_in_batches(each(runs), count)
        objects, rows = await self._bus.blobs.names_by_run(), await leftovers.rows_by_run(self._bus)
        waiting = [run for run in runs if not run.state.is_at_rest]
        return Contents(
            runs=len(runs),
            open_runs=len(waiting),
            facts=sum(facts for facts, _, _ in counts),
            objects=sum(len(objects.get(run.run, ())) for run in runs),
            model_turns=sum(turns for _, turns, _ in counts),
            threads=len({key for _, _, keys in counts for key in keys}),
            inbox_cases=sum(map(leftovers.is_a_case, (key for run in waiting for key in rows.get(run.run, ())))),
            abandoned_uploads=len(await leftovers.abandoned_uploads(self._bus)),
        )

    async def erase(self, runs: Sequence[Summary], by: str, wait: float) -> tuple[Erasure, list[Summary]]:
        """Return the record, and the runs that stay because they had not come to rest within `wait` seconds."""
        await scrub.refuse_unless_erasable(self._bus)
        if len(runs) > MOST_RUNS:
            raise Refusal(
                f"{len(runs):,} runs match, and one erasure takes {MOST_RUNS:,}. Add a label, or prune the old ones."
            )
        record = _Record(id=secrets.token_hex(6), time=moment(self._log.now()), by=storable(by, 200))
        async with PruneLock(self._bus):  # Whoever may not erase, or not now, finds out before anything is cancelled.
            pass
        await self._bring_to_rest(runs, Order(by=record.by, reason="the run is being erased"), wait)
        async with PruneLock(self._bus) as lock:
            await self.finish_what_was_cut_short(lock)
            record.to_do = [run.seq for run in runs]
            left = await self._carry_out(record, lock) if runs or await leftovers.abandoned_uploads(self._bus) else []
        record.is_finished = True
        return Erasure(**dict(record)), left

    async def finish_what_was_cut_short(self, lock: PruneLock) -> list[Erasure]:
        """Finish each erasure whose process died, and return those."""
        records = [record for record in await _records(self._bus) if not record.is_finished]
        for record in records:
            with contextlib.suppress(StoreFull):  # A prune makes the room, and the next command finishes this.
                await self._carry_out(record, lock)
        return [Erasure(**dict(record)) for record in records if record.is_finished]

    async def _carry_out(self, record: _Record, lock: PruneLock) -> list[Summary]:
        if record.under_way:
            await self._overwrite(record, lock)
        await self._save(record)
        await self._index.catch_up(longest_tail=0)
        await leftovers.clear_up_after_a_crash(self._bus, self._index, lock)
        await Tally(self._bus, self._registry).catch_up()
        left: list[Summary] = []
        while record.to_do:
            left += await self._erase_a_batch(record, lock)
        for stored in itertools.chain.from_iterable((await leftovers.abandoned_uploads(self._bus)).values()):
            lock.check()
            record.objects += await scrub.overwrite_abandoned(self._bus, stored)
        await leftovers.sweep_the_table(self._bus)
        await self._index.settle()
        await scrub.scrub(self._bus)
        await self._save(record.model_copy(update={"is_finished": True}))
        record.is_finished = True
        return left

    async def _tree(self, run: str) -> RunTree:
        return await self._log.tree(run, await self._registry.current())

    async def _bring_to_rest(self, runs: Sequence[Summary], order: Order, wait: float) -> None:
        """Cancel the open runs, and wait for their undos, which need the data. A run that has ended is not undone."""
        recovery, give_up_at = Recovery(self._bus, self._registry), time.monotonic() + wait

        async def if_still_open(run: Summary) -> Summary | None:
            tree = await self._tree(run.run)
            if not (tree.root and tree.root.seq == run.seq) or summarise(tree).state.is_at_rest:
                return None
            if tree.status == "waiting":
                with contextlib.suppress(Refusal, NotFound):  # It has just ended.
                    await recovery.cancel(tree.root, order)
            return run

        runs = await checked_in_batches(each(runs), if_still_open)  # Those that need no undo are at rest after this.
        while (runs := await checked_in_batches(each(runs), if_still_open)) and time.monotonic() < give_up_at:
            await asyncio.sleep(_BETWEEN_LOOKS)

    async def _erase_a_batch(self, record: _Record, lock: PruneLock) -> list[Summary]:
        seqs, record.to_do = record.to_do[:_RUNS_IN_A_BATCH], record.to_do[_RUNS_IN_A_BATCH:]
        await lock.cover(range(seqs[0], seqs[-1] + 1))
        _, record.facts_through = await self._log.stream.bounds()
        _, record.objects_through = await self._bus.blobs.stream.bounds()
        await self._log.announce_removal(record.facts_through)
        left = []
        for first in await checked_in_batches(each(seqs), self._log.by_seq):
            tree = await self._tree(first.address.run)
            if not (run := await with_text(self._log, summarise(tree), first)).state.is_at_rest:
                left.append(run)
                continue
            record.under_way[first.address.run] = first.seq
            for key, seq in _threads_of(tree.facts).items():
                record.threads[key] = min(seq, record.threads.get(key, seq))
            record.runs, record.facts = record.runs + bool(tree.root), record.facts + len(tree.facts)
        if record.under_way:
            await self._index.doubt(max(record.under_way.values()))
            await self._save(record)
            await self._overwrite(record, lock)
        return left

    async def _overwrite(self, record: _Record, lock: PruneLock) -> None:
        """Overwrite the record's batch of runs. Doing so twice changes nothing."""
        runs, stream = record.under_way, self._log.stream
        await scrub.overwrite(stream, runs.values())
        await lock.cover()
        record.objects += await scrub.overwrite_objects(self._bus, runs, record.objects_through)
        for run in runs:
            lock.check()
            while seqs := await self._left_of(run, record.facts_through):
                await scrub.overwrite(stream, seqs)  # A cause goes before its outcome, so no step runs again.
        await self._log.announce_removal(0)
        for key, first in record.threads.items():
            await self._erase_summaries(thread_at(self._bus.table, key), first)
        await self._index.remove(list(runs.values()))
        record.under_way, record.threads = {}, {}
        await self._save(record)

    async def _erase_summaries(self, thread: Shared[Thread], first: int) -> None:
        """A later run may have had a model summarise what was said from this sequence on, and then holds that.

        A conversation stores no summary of facts that are gone. One that has just stored one gets a moment to list it.
        """
        holder, give_up_at = (await thread.read()).line[:1], time.monotonic() + _TIME_TO_LIST_A_SUMMARY
        while holder and (await thread.read()).line[:1] == holder and time.monotonic() < give_up_at:
            await asyncio.sleep(_BETWEEN_LOOKS)
        later = sorted((run, seq) for run, seq in (await thread.read()).summaries if seq > first)
        for run, seq in later:
            notes = (await self._log.read(matching(run, NOTE))).facts
            turns = [one.seq for one in notes if isinstance(one.entry, Memo) and one.entry.summarises_a_thread]
            await scrub.overwrite(self._log.stream, [*(turn for turn in turns if turn < seq), seq])
        await thread.change(functools.partial(Thread.without, lost={seq for _, seq in later}))
        await self._log.announce_removal(0)

    async def _left_of(self, run: str, through: int) -> list[int]:
        """Return the sequences of a run's facts, with any that came late, and none of a new run with the same id."""
        facts = (await self._log.read(matching(run))).facts
        new = next((fact.seq for fact in facts if fact.address.is_root and fact.seq > through), None)
        return [fact.seq for fact in facts if new is None or fact.seq < new]

    async def _save(self, record: _Record) -> None:
        try:
            await self._bus.table.put(_RECORD.format(record.id), record.model_dump_json().encode())
        except StoreFull as error:
            raise StoreFull(f"there is no room to record the erasure, so erase again once there is: {error}") from None


def _threads_of(facts: Sequence[Fact]) -> dict[str, int]:
    """Return the key of each thread that some facts add to, with the first sequence at which they do."""
    memos = ((fact.entry, fact.seq) for fact in reversed(facts) if isinstance(fact.entry, Memo))
    return {memo.thread: seq for memo, seq in memos if is_a_thread_key(memo.thread)}
