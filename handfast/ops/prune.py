"""Removes each finished run that is old enough.

The oldest runs go in one cut of the log, as far as the first that must stay. Each run past that is removed by itself. A
run leaves the index last, so the next prune finds whatever a crash has left of it.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Mapping
from contextlib import aclosing

from pydantic import BaseModel

from handfast.bus.client import Bus
from handfast.bus.removal import remove_runs
from handfast.contracts.exceptions import Refusal, StoreFull, UsageError, suggestion
from handfast.coordinator.prune_lock import PruneLock
from handfast.coordinator.usage import Tally
from handfast.core.index import Outline
from handfast.core.summary import Summary
from handfast.engine.index import RunIndex
from handfast.ops import leftovers
from handfast.ops.erase import Eraser, Erasure
from handfast.registry.store import Registry

MOST_NAMED = 20
_RUNS_UNDER_THE_LOCK = 2000
"""Whoever adds to a run among these has to wait, so they are few enough to be gone in a few seconds."""


class Holder(BaseModel):
    run_id: str
    why: str
    """This is waiting, failed, or recent if the run has a fact that is not old enough."""


class Pruned(BaseModel):
    runs: int = 0
    kept: int = 0
    """So many runs began long enough ago, and have to stay."""
    held_back_by: list[Holder] = []
    """These are the oldest of them."""
    erasures: list[Erasure] = []
    """These had been cut short, and the prune has finished them."""


class Pruner:
    """`ages` has the age for the runs that began with an event type, and `age` is for all others."""

    def __init__(
        self, bus: Bus, registry: Registry, age: float, *, failed_too: bool, ages: Mapping[str, float] | None = None
    ) -> None:
        self._bus, self._log, self._registry, self._index = bus, bus.log, registry, RunIndex(bus, registry)
        self._age, self._ages, self._failed_too = age, ages or {}, failed_too
        self._lock, self._result = PruneLock(bus), Pruned()
        self._now, self._basis = 0.0, (0, 0)
        self._touched: set[str] = set()
        """These runs have been added to since the index was read."""
        self._touched_through = 0
        self._still_listed: list[int] = []
        """These runs are gone, but the store had no room to take them out of the index."""
        self._objects: dict[str, list[str]] = {}
        self._rows: dict[str, list[str]] = {}

    async def prune(self, *, dry_run: bool) -> Pruned:
        known = (await self._registry.refresh()).lineages.names
        for name in self._ages.keys() - set(known):
            if not name.startswith("handfast."):  # A misspelt type's runs would go at the age of all the others.
                raise UsageError(f"the registry has no event type {name!r:.200}.{suggestion(name, known)}")
        if dry_run:
            await self._read_the_index()
            async for page in self._index.oldest_first(self._began_long_ago, self._may_have_any):
                self._result.runs += sum(bool(one.state.type) for one in page if self._can_go(one))
            return self._result
        async with self._lock:
            self._result.erasures = await Eraser(self._bus, self._registry).finish_what_was_cut_short(self._lock)
            await self._read_the_index()
            await leftovers.clear_up_after_a_crash(self._bus, self._index, self._lock)
            self._rows, self._objects = await leftovers.rows_by_run(self._bus), await self._bus.blobs.names_by_run()
            tally = Tally(self._bus, self._registry)
            uncounted = await tally.catch_up()  # A full store has room for the totals only afterwards.
            await self._purge_from(await self._cut())
            await self._lock.cover()
            await leftovers.sweep_the_object_store(self._bus)
            await tally.store(uncounted)
            await leftovers.sweep_the_table(self._bus)
            with contextlib.suppress(StoreFull):
                await self._index.remove([*self._still_listed, *(run.seq for run in await self._index.vanished(0))])
                await self._index.settle()
        return self._result

    async def _read_the_index(self) -> None:
        self._touched_through = await self._index.catch_up(longest_tail=0)
        self._basis = self._index.head.rewinds, self._registry.catalog.revision
        await self._log.stream.info()
        self._now = self._log.now()

    def _cutoff(self, event_type: str) -> float:
        """Stray facts, which have no type, go at any age."""
        return self._now - self._ages.get(event_type, self._age) if event_type else math.inf

    def _began_long_ago(self, run: Summary) -> bool:
        return run.at < self._cutoff(run.state.type)

    def _may_have_any(self, outline: Outline) -> bool:
        return any(outline.first_at < self._cutoff(state.type) for state in outline.states)

    def _why_it_stays(self, run: Summary) -> str | None:
        if not run.state.is_at_rest:
            return "waiting"
        if run.state.has_failures and not self._failed_too:
            return "failed"
        return "recent" if run.last_at >= self._cutoff(run.state.type) or run.run in self._touched else None

    def _can_go(self, run: Summary) -> bool:
        """Decide on a run, and note it if it stays."""
        if (why := self._why_it_stays(run)) and run.state.type:
            self._result.kept += 1
            if len(self._result.held_back_by) < MOST_NAMED:
                self._result.held_back_by.append(Holder(run_id=run.run_id or "", why=why))
        return why is None

    async def _cut(self) -> int:
        """Remove the runs before the first that stays, and return the sequence from which others are left."""
        runs: dict[str, tuple[int, int, bool]] = {}
        cut = self._touched_through + 1
        async with aclosing(self._index.oldest_first(lambda _: True, lambda _: True)) as pages:
            async for page in pages:
                cut = next((one.seq for one in page if self._why_it_stays(one)), cut)
                runs |= {one.run: (one.seq, one.last_seq, bool(one.state.type)) for one in page if one.seq < cut}
                if cut <= self._touched_through:
                    break
        if not runs:
            return cut
        # The cut takes whatever lies before it, so the log itself must show that nothing else does.
        async with aclosing(self._log.runs_in(1, cut - 1)) as facts:
            async for seq, token in facts:
                if token not in runs or seq > runs[token][1]:
                    cut = seq
                    break
        await self._lock_out(range(1, cut), max(last for _, last, _ in runs.values()))
        cut = min([cut, *(runs[token][0] for token in self._touched & runs.keys())])
        runs = {token: run for token, run in runs.items() if run[0] < cut}
        straddling = {token: range(first, last + 1) for token, (first, last, _) in runs.items() if last >= cut}
        await remove_runs(self._log, straddling, self._lock.check)
        if cut > 1:
            await self._lock.confirm()
            await self._log.stream.purge(seq=cut)
        await self._note_removed({token: is_a_run for token, (*_, is_a_run) in runs.items()})
        return cut

    async def _purge_from(self, start: int) -> None:
        runs: list[Summary] = []
        pages = self._index.oldest_first(lambda one: one.seq >= start and self._began_long_ago(one), self._may_have_any)
        async for page in pages:
            if len(runs := runs + [one for one in page if self._can_go(one)]) >= _RUNS_UNDER_THE_LOCK:
                await self._purge_some(runs)
                runs = []
        if runs:
            await self._purge_some(runs)

    async def _purge_some(self, runs: list[Summary]) -> None:
        await self._lock_out(range(runs[0].seq, runs[-1].seq + 1), max(one.last_seq for one in runs))
        runs = list(filter(self._can_go, runs))
        await remove_runs(self._log, {one.run: range(one.seq, one.last_seq + 1) for one in runs}, self._lock.check)
        await self._note_removed({one.run: bool(one.state.type) for one in runs})
        try:
            await self._index.remove([one.seq for one in runs])
        except StoreFull:
            self._still_listed += [one.seq for one in runs]

    async def _lock_out(self, runs: range, last_seq: int) -> None:
        """Keep additions away from some runs, and find those that came first."""
        await self._lock.cover(runs)
        await self._log.announce_removal(last_seq)
        _, last = await self._log.stream.bounds()
        self._touched |= {token async for _, token in self._log.runs_in(self._touched_through + 1, last)}
        self._touched_through = last
        with contextlib.suppress(StoreFull):
            await self._index.doubt(runs.stop - 1)
        rewinds, revision = self._basis
        if rewinds != self._index.head.rewinds or (await self._registry.refresh()).first_affected_since(revision) <= 1:
            raise Refusal("a backfill or a reindex has just begun, so the prune has stopped. Prune again.")

    async def _note_removed(self, runs: Mapping[str, bool]) -> None:
        """`runs` says for each token whether it was a run's, and not that of stray facts."""
        await self._log.announce_removal(0)
        await self._lock.cover()
        self._result.runs += sum(runs.values())
        # A new run that takes one of these ids must not find the old one's budget.
        gone = await leftovers.without_facts(self._bus, runs.keys() & {*self._rows, *self._objects})
        await leftovers.remove_objects(self._bus, (self._objects.pop(token, []) for token in gone), self._now)
        await leftovers.remove_rows(self._bus, [key for token in gone for key in self._rows.pop(token, ())])
