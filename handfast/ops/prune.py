"""Removes the oldest runs. The log is cut at one sequence, so a run that must stay keeps all that came after it."""

from __future__ import annotations

import asyncio
import heapq
from contextlib import aclosing
from typing import Any

from pydantic import BaseModel

from handfast.bus import attachments
from handfast.bus.client import Bus
from handfast.bus.paging import batches
from handfast.contracts.exceptions import Refusal
from handfast.coordinator.prune_lock import GRACE, PruneLock
from handfast.coordinator.usage import Tally
from handfast.core.encoding import label_of
from handfast.core.entries import Fact, Redriven
from handfast.core.facts import LATER, ROOT, matching
from handfast.core.run import RunTree
from handfast.core.undo import is_at_rest
from handfast.engine.journal import cancelled_key
from handfast.engine.threads import forget_threads_before
from handfast.llm.budget import budget_key
from handfast.registry.store import Registry

MOST_NAMED = 20

_MOST_PAST_A_HOLDER = 5000
_ORPHANED_AFTER = 3600


class Holder(BaseModel):
    run_id: str
    why: str
    """waiting, failed, or recent: it began before the cut-off and has a later fact."""


class Pruned(BaseModel):
    runs: int
    held_back_by: list[Holder]
    """The oldest that must stay. The first is where the log is cut."""


class Pruner:
    def __init__(self, bus: Bus, registry: Registry, age: float, *, failed_too: bool) -> None:
        self._bus, self._log, self._registry, self._age, self._failed_too = bus, bus.log, registry, age, failed_too
        self._straddling: list[tuple[int, str]] = []
        """The runs to remove that have facts past the cut, by their last sequence."""
        self._rows: list[str] = []

    async def prune(self, *, dry_run: bool) -> Pruned:
        log, (first, last) = self._log, await self._log.stream.bounds()
        cutoff = log.now() - self._age
        blobs = await self._bus.blobs.older_than(cutoff)
        cut, pruned, removed = await self._scan(cutoff, set(blobs))
        if dry_run:
            return pruned
        await self._remove_leftovers()
        # Whole runs first. If this process dies among them, the next prune finds no part of a run without its root.
        purges: list[dict[str, Any]] = [{"filter": matching(run).subject(log.prefix)} for _, run in self._straddling]
        if cut > max(first, 1):
            purges.append({"seq": cut})
        tally = Tally(self._bus, self._registry)
        uncounted = await tally.catch_up()  # A full store has room for the totals only afterwards.
        async with PruneLock(self._bus, cut) as lock:
            await asyncio.sleep(GRACE if purges else 0)
            await self._refuse_if_reopened(last, cut)
            for which in purges:
                await lock.confirm()
                await log.purge(**which)
        await tally.store(uncounted)
        await forget_threads_before(self._bus.table, cut)
        for key in self._rows:
            await self._bus.table.remove(key)
        for run in removed:
            if not await log.count(run):
                await self._bus.blobs.purge(blobs[run])
        return pruned

    async def _remove_leftovers(self) -> None:
        """Remove the objects of runs that have no fact, unless an upload is still adding to them."""
        log, blobs = self._log, self._bus.blobs
        names = await blobs.names_by_run()
        begun = {address.run for address in await log.addresses(matching(agent=ROOT))} if names else set()
        for run in names.keys() - begun:
            objects = await blobs.last_written(names[run])
            idle = log.now() - max((stored.at for stored in objects), default=0)
            if idle > attachments.ABANDONED_AFTER and not await log.count(run):
                # A publisher that was only held up stores its attachments again, but not its other large data.
                await blobs.purge(one for one in objects if attachments.is_an_attachment(one) or idle > _ORPHANED_AFTER)

    async def _scan(self, cutoff: float, with_blobs: set[str]) -> tuple[int, Pruned, set[str]]:
        """Where to cut, what that removes, and which of those runs have blobs."""
        cut, pruned, removed = await self._log.stream.first_since(cutoff), Pruned(runs=0, held_back_by=[]), set[str]()
        past_a_holder = 0
        async with aclosing(batches(self._log.walk(matching(agent=ROOT), 1, cut - 1), self._tree)) as trees:
            async for root, tree in trees:
                if why := self._why_it_stays(tree, cutoff):
                    cut = min(cut, root.seq)
                    pruned.held_back_by.append(Holder(run_id=await self._log.run_id(root), why=why))
                elif not pruned.held_back_by:
                    pruned.runs += 1
                    removed |= with_blobs & {root.address.run}
                    if root.token_budget is not None:
                        self._rows.append(budget_key(root.address.run))
                    if tree.cancellation:
                        self._rows.append(cancelled_key(root.address.run))
                    heapq.heappush(self._straddling, (tree.facts[-1].seq, root.address.run))
                    self._forget_those_before(root.seq)
                past_a_holder += bool(pruned.held_back_by)
                if len(pruned.held_back_by) == MOST_NAMED or past_a_holder > _MOST_PAST_A_HOLDER:
                    break
        self._forget_those_before(cut)
        return cut, pruned, removed

    def _forget_those_before(self, seq: int) -> None:
        while self._straddling and self._straddling[0][0] < seq:
            heapq.heappop(self._straddling)

    async def _tree(self, root: Fact) -> tuple[Fact, RunTree] | None:
        if not root.address.is_root:
            return None
        tree = RunTree((await self._log.read(matching(root.address.run), [root])).facts, await self._registry.current())
        return (root, tree) if tree.root and tree.root.address == root.address else None

    def _why_it_stays(self, tree: RunTree, cutoff: float) -> str | None:
        if not is_at_rest(tree) or any(call.is_open() for call in tree.calls.values()):
            return "waiting"
        if tree.failures and not self._failed_too:
            return "failed"
        return "recent" if tree.facts[-1].at >= cutoff else None

    async def _refuse_if_reopened(self, since: int, cut: int) -> None:
        """Only a redrive or a later event adds to a run that has ended."""
        _, last = await self._log.stream.bounds()
        patterns = (matching(label=label_of(Redriven(), 0)), matching(agent=LATER))
        for fact in [fact for pattern in patterns async for fact in self._log.walk(pattern, since + 1, last)]:
            roots = (await self._log.read(matching(fact.address.run, agent=ROOT))).facts
            if roots and roots[0].seq < cut:
                run_id = await self._log.run_id(fact)
                raise Refusal(f"run {run_id!r:.200} was added to just now, so nothing was removed. Prune again.")
