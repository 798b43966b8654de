"""The index of runs, which is a fold of the log that is kept in the table behind a cursor. `core.index` has its form.

A run costs no write of its own. One service brings the index up to date twice a second, and a search folds in the facts
that have come since, so its answer is never behind. The pages are written before the head that counts them in, and
summarising a run again changes nothing, so a crash at any point only leaves work to be done again.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import itertools
import logging
import random
import secrets
import time
from collections import defaultdict, deque
from collections.abc import AsyncGenerator, Awaitable, Callable, Collection, Iterable

from pydantic import ValidationError

from handfast.bus import attachments
from handfast.bus.client import Bus
from handfast.bus.connection import NotPermitted
from handfast.bus.log import Log
from handfast.bus.paging import checked_in_batches, each
from handfast.bus.scan import Scanner
from handfast.bus.table import Row
from handfast.contracts.exceptions import BusError, HandfastError, InvalidEvent, StoreFull
from handfast.core.entries import Fact
from handfast.core.facts import matching
from handfast.core.index import (
    FACTS_IN_A_PAGE,
    FORMAT,
    Head,
    Outline,
    decode_page,
    encode_outline,
    encode_page,
    page_of,
)
from handfast.core.run import RunTree
from handfast.core.summary import Place, Search, Sizes, State, Summary, stored_size, summarise
from handfast.registry.store import Registry

logger = logging.getLogger("handfast")

_HEAD, _PAGE, _OUTLINE = "index.head", "index.page.{}", "index.outline.{}"
_FACTS_IN_A_ROUND = 20_000
_LONGEST_TAIL = 2000
"""A search that had to fold in more facts than this stores the result, since no service seems to."""
_MOST_FACTS_HELD = 20_000
_PAGES_AT_ONCE, _RUNS_IN_A_TURN = 16, 64
_RUNS_IN_HAND = 256
"""With many more trees than this in memory, the garbage collector takes most of the time."""
_SECONDS_BETWEEN_ROUNDS, _SECONDS_BETWEEN_LOOKS, _SECONDS_AFTER_A_REFUSAL = 0.5, 3.0, 60.0
_DAMAGED = "the index of runs is damaged. Rebuild it with `handfast admin reindex`."


class _Overtaken(Exception):
    """Another process has changed the index meanwhile."""


class _Run:
    """This holds a run's facts without their bodies, for as long as more are expected."""

    def __init__(self, tree: RunTree) -> None:
        self.tree, self.seqs = tree, set[int]()
        self.size = self.first_size = 0
        self._objects: dict[str, int] = {}
        """This has the size of each of the run's objects, which many facts may refer to."""
        self._of_the_first: list[str] = []
        self._unmeasured: deque[tuple[Fact, list[str]]] = deque()
        """These facts refer to these objects, and the object store has yet to be asked for their sizes."""

    def add(self, fact: Fact) -> None:
        if fact.seq in self.seqs:
            return
        self.seqs.add(fact.seq)
        self.size += (size := stored_size(len(fact.data or b"") + len(fact.attributes.get("metadata", ""))))
        self.first_size = self.first_size or size
        if names := fact.objects + attachments.names_in(fact.address.run, fact.data or b""):
            self._unmeasured.append((fact, names))
        fact.data = None
        self.tree.add(fact)

    async def sizes(self, bus: Bus) -> Sizes:
        while self._unmeasured:
            fact, names = self._unmeasured[0]
            if fact.has_attachments_in_large_data:
                with contextlib.suppress(InvalidEvent):
                    names = names + attachments.names_in(fact.address.run, await bus.log.data(fact))
            for name in names:
                if name not in self._objects:
                    self._objects[name] = await bus.blobs.size_of(name) or 0
            if self._unmeasured.popleft()[0] is self.tree.root:
                self._of_the_first = list(set(names))
        first_large, first_attached = self._totals(self._of_the_first)
        large, attached = self._totals(self._objects)
        return self.first_size, self.size, first_large, large, first_attached, attached

    def _totals(self, names: Iterable[str]) -> list[int]:
        """Return the size of those objects that are not attachments, and then of those that are."""
        totals = [0, 0]
        for name in names:
            totals[attachments.is_an_attachment(name)] += self._objects[name]
        return totals


async def with_text(log: Log, summary: Summary, first: Fact) -> Summary:
    """Add a run's id and labels to its summary, from its first fact."""
    token = first.address.run
    try:
        return summary.with_text(token, await log.run_id(first), await log.labels(first))
    except InvalidEvent:
        return summary.with_text(token, token, {})


class RunIndex:
    def __init__(self, bus: Bus, registry: Registry) -> None:
        self._bus, self._log, self._table, self._registry = bus, bus.log, bus.table, registry
        self._name, self._lock = secrets.token_hex(6), asyncio.Lock()
        self._outline_rows = Scanner(bus.table.stream, bus.table.subject(_OUTLINE.format("*")))
        self._outlines: dict[int, Outline | None] = {}
        """This has None for an outline that is damaged, whose page may then have anything."""
        self._outlines_through = self._outlines_since = 0
        self._reading_outlines = asyncio.Lock()
        self._row, self.head = Row(_HEAD, b"", 0), Head()
        self._refused_until = 0.0
        self._first = self._in_doubt = 0
        self._base = self._through = 0
        """The facts after `_base` and up to `_through` are folded into `_changed`, and not yet into the pages."""
        self._changed: dict[int, Summary] = {}
        self._open: dict[str, _Run] = {}
        self._basis: tuple[int, int] | None = None
        """What is held in memory was read under this revision of the catalog and this count of removals."""
        self._log.on_pruning.append(self._forget)

    def _forget(self) -> None:
        self._basis = None

    # Searching.

    async def find(self, search: Search, before: int | None = None) -> AsyncGenerator[Summary]:
        """Yield the runs that match, newest first. With `before`, only those that began before that sequence."""
        await self.catch_up()
        last = self._through if before is None else min(self._through, before - 1)
        found = self._select(search.may_match, lambda outline: outline.may_match(search), last, newest_first=True)
        async with contextlib.aclosing(found):
            async for page in found:
                for summary in page:
                    if (whole := await self._confirmed(self._in_doubt, summary)) and search.may_match(whole):
                        yield whole

    async def oldest_first(
        self, is_wanted: Callable[[Summary], bool], may_have_any: Callable[[Outline], bool]
    ) -> AsyncGenerator[list[Summary]]:
        """Yield the wanted runs of each page, as they stood at the last `catch_up` or later."""
        in_doubt = self._in_doubt
        async for page in self._select(is_wanted, may_have_any, self._through, newest_first=False):
            if any(one.run_id is None or one.seq <= in_doubt for one in page):
                yield await checked_in_batches(each(page), functools.partial(self._confirmed, in_doubt))
            else:
                yield page

    async def _select(
        self,
        is_wanted: Callable[[Summary], bool],
        may_have_any: Callable[[Outline], bool],
        last: int,
        *,
        newest_first: bool,
    ) -> AsyncGenerator[list[Summary]]:
        base, first, changed = self._base, self._first, _by_page(self._changed.values())

        async def read(number: int) -> list[Summary]:
            newer, (_, stored) = changed.get(number, {}), await self._page(number, is_wanted)
            found = [one for one in stored if one.seq <= base and one.seq not in newer]
            found += filter(is_wanted, newer.values())
            return sorted((one for one in found if first <= one.seq <= last), reverse=newest_first)

        end = page_of(last)
        if newest_first:  # Most searches end among the newest runs, and then need no outline.
            for number in range(end, max(end - 2, -1), -1):
                yield await read(number)
            end -= 2
        await self._read_outlines()
        numbers = {number for number, one in self._outlines.items() if not one or may_have_any(one)} | changed.keys()
        ordered = iter(sorted((one for one in numbers if page_of(first) <= one <= end), reverse=newest_first))
        while some := list(itertools.islice(ordered, _PAGES_AT_ONCE)):
            for page in await asyncio.gather(*map(read, some)):
                yield page

    async def _confirmed(self, in_doubt: int, summary: Summary) -> Summary | None:
        if summary.seq <= in_doubt and not await self._log.by_seq(summary.seq):
            return None
        return await self._whole(summary)

    async def _whole(self, summary: Summary) -> Summary | None:
        if summary.run_id is not None:
            return summary
        return await with_text(self._log, summary, first) if (first := await self._log.by_seq(summary.seq)) else None

    async def room_needed(self, places: Collection[Place], *, exactly: bool) -> float:
        """Return how many bytes the open runs are expected to add to some places, with the latest runs if `exactly`."""
        if not exactly:
            async with self._lock:
                await self._read_head()
                return sum(self.head.needed.get(place, 0) for place in places)
        await self.catch_up(longest_tail=0)
        latest = (self.head.still_needed_by(run, place) for run in self._changed.values() for place in places)
        return sum(self.head.needed.get(place, 0) for place in places) + sum(latest)

    # Reading the rows.

    async def _read_head(self) -> None:
        self._row = await self._table.get(_HEAD)
        try:
            self.head = Head.model_validate_json(self._row.value)
        except ValidationError:
            self.head = Head()
        if self.head.format != FORMAT:
            raise BusError(f"the index of runs is in format {self.head.format}. Upgrade handfast to read it.")

    async def _page(self, number: int, is_wanted: Callable[[Summary], bool] | None = None) -> tuple[Row, list[Summary]]:
        row = await self._table.get(_PAGE.format(number))
        try:
            return row, decode_page(row.value, is_wanted) if row.value else []
        except ValueError:
            if max(number * FACTS_IN_A_PAGE, 1) > self._base:  # None of it counts, as when the index is being rebuilt.
                return row, []
            raise BusError(_DAMAGED) from None

    async def _read_outlines(self) -> None:
        async with self._reading_outlines:
            # The row of a page that was emptied soon expires, so reading only what is new could miss it.
            if self._outlines_since != self.head.removals and not self.head.in_doubt:
                self._outlines, self._outlines_through, self._outlines_since = {}, 0, self.head.removals
            async for batch in self._outline_rows.batches(self._outlines_through + 1):
                for subject, _, data, self._outlines_through, _ in batch:
                    if (number := subject.rpartition(".")[2]).isdecimal():
                        self._outlines.pop(int(number), None)
                        if data:
                            self._outlines[int(number)] = _outline(data)

    # Folding the log in.

    async def catch_up(self, longest_tail: int = _LONGEST_TAIL) -> int:
        """Fold in every fact that was stored before this call, and return the sequence that the index then reaches."""
        async with self._lock:
            last = None
            while True:
                await self._read_head()
                self._log.stream.freshness.note_heard(self.head.through)
                self._first, newest = await self._log.stream.bounds()
                if newest < self.head.through:  # A server that does not sync has lost facts.
                    self.head, self._basis = self.head.model_copy(update={"through": 0}), None
                last, self._in_doubt = newest if last is None else last, self.head.in_doubt
                is_stale = await self._continue_from_the_head()
                await self._fold(max(min(max(self._through, self._first) + _FACTS_IN_A_ROUND, last), self._through))
                if self._through - self._base > longest_tail or (is_stale and not longest_tail):
                    await self._try_to_store()
                if self._through >= last:
                    return self._through

    async def _continue_from_the_head(self) -> bool:
        """Drop what is held in memory unless it still adds to the pages. Return whether the catalog has changed."""
        head, catalog = self.head, await self._registry.refresh()
        # A deploy can add steps to stored events, and a retirement changes which undos are still to come.
        base = min(head.through, catalog.first_affected_since(head.revision) - 1)
        is_stale = head.revision != catalog.revision
        if self._basis != (catalog.revision, head.removals) or not self._base <= base <= self._through:
            self._base, self._through, self._changed, self._open = base, base, {}, {}
            self._basis, basis = None, (catalog.revision, head.removals)
            if is_stale and base:
                pages = self._select(lambda one: _may_have_undos(one.state), _lists_undos, base, newest_first=False)
                whole = [await self._whole(one) async for page in pages for one in page]
                await self._summarise({one.run for one in whole if one})
            self._basis = basis
        return is_stale

    async def _fold(self, end: int) -> None:
        changed: dict[str, None] = {}
        async for facts in self._log.scan(self._through + 1, end):
            if len(changed) > _RUNS_IN_HAND:
                await self._summarise(changed)
                changed = {}
            for fact in facts:
                run = fact.address.run
                if run not in self._open and run not in changed and fact.address.is_root and not fact.is_malformed:
                    self._open[run] = _Run(RunTree((), self._registry.catalog))
                if held := self._open.get(run):
                    held.add(fact)
                changed[run] = None
        await self._summarise(changed)
        self._through = end

    async def _summarise(self, runs: Collection[str]) -> None:
        await checked_in_batches(each(run for run in runs if run not in self._open), self._read_run)
        for count, token in enumerate(runs):
            if (run := self._open.pop(token, None)) and run.seqs:
                first = run.tree.root or run.tree.facts[0]
                summary = await with_text(self._log, summarise(run.tree, await run.sizes(self._bus)), first)
                self._changed[summary.seq] = summary
                if not summary.state.is_at_rest:
                    self._open[token] = run
            if count % _RUNS_IN_A_TURN == _RUNS_IN_A_TURN - 1:
                await asyncio.sleep(0)
        held = sum(len(run.seqs) for run in self._open.values())
        while held > _MOST_FACTS_HELD and len(self._open) > 1:
            held -= len(self._open.pop(next(iter(self._open))).seqs)

    async def _read_run(self, token: str) -> None:
        run = _Run(RunTree((), self._registry.catalog))
        for fact in (await self._log.read(matching(token))).facts:
            run.add(Fact(fact.address, fact.entry, fact.attributes, fact.data, fact.seq, fact.at))
        self._open[token] = run

    # Writing.

    async def _try_to_store(self) -> None:
        """The server logs each refusal, so a user who may only read the index seldom tries."""
        if time.monotonic() < self._refused_until:
            return
        try:
            with contextlib.suppress(_Overtaken, StoreFull):
                await self._store()
        except NotPermitted:
            self._refused_until = time.monotonic() + _SECONDS_AFTER_A_REFUSAL

    async def _store(self) -> None:
        """Raises _Overtaken, and then has stored only pages that are right."""
        if (basis := self._basis) is None:
            raise _Overtaken
        goes_back = self._through < self.head.through
        if goes_back or self.head.keeper != self._name:  # From here on, a former keeper writes no more pages.
            await self._replace_head(keeper=self._name, rewinds=self.head.rewinds + goes_back)
        await self._read_outlines()
        base, through, changed = self._base, self._through, _by_page(self._changed.values())
        folded = (number for number in self._outlines if page_of(base + 1) <= number <= page_of(through))

        def updated(number: int, stored: list[Summary]) -> Iterable[Summary]:
            return (
                {one.seq: one for one in stored if not base < one.seq <= through} | changed.get(number, {})
            ).values()

        await self._rewrite({*changed, *folded}, updated)
        await self._replace_head(through=through, revision=basis[0])
        self._base, self._changed = through, {}

    async def _rewrite(self, numbers: Iterable[int], change: Callable[[int, list[Summary]], Iterable[Summary]]) -> None:
        largest = self._table.largest_value
        for number in sorted(numbers):
            (page, stored), outline = await asyncio.gather(self._page(number), self._table.get(_OUTLINE.format(number)))
            # Whoever removes runs changes the head before the pages, so a page read by now lacks nothing for that.
            if (await self._table.get(_HEAD)).revision != self._row.revision:
                raise _Overtaken
            summaries = sorted(change(number, stored))
            if any(one.run_id is None for one in summaries):
                summaries = await checked_in_batches(each(summaries), self._whole)
            for row, encode in ((page, encode_page), (outline, encode_outline)):
                if not await self._table.replace(row, encode(summaries, largest) if summaries else b""):
                    raise _Overtaken

    async def _replace_head(self, **changes: object) -> None:
        await self._read_outlines()
        head = self.head.with_sizes_of(filter(None, self._outlines.values())).model_copy(update=changes)
        if (row := await self._table.replace(self._row, head.model_dump_json().encode())) is None:
            raise _Overtaken
        self._row, self.head = row, head

    async def _until_stored(self, write: Callable[[], Awaitable[None]]) -> None:
        async with self._lock:
            while True:
                await self._read_head()
                with contextlib.suppress(_Overtaken):
                    return await write()

    async def doubt(self, through: int) -> None:
        """Say that runs which began up to this sequence are about to be removed. Only a removal's lock holder may."""
        await self._until_stored(
            lambda: self._replace_head(in_doubt=max(self.head.in_doubt, through), removals=self.head.removals + 1)
        )

    async def remove(self, seqs: Collection[int]) -> None:
        """Take out the runs that began at these sequences, once they have left the log."""
        gone, numbers = set(seqs), set(map(page_of, seqs))

        async def write() -> None:
            await self._replace_head(removals=self.head.removals + 1)
            for number in sorted(numbers):
                await self._rewrite([number], lambda _, stored: (one for one in stored if one.seq not in gone))
                numbers.remove(number)

        await self._until_stored(write)

    async def vanished(self, in_doubt: int) -> list[Summary]:
        """Return the runs that the pages still have and whose first event has left the log, up to a sequence in doubt.

        Those before the log's first fact are found at any sequence.
        """
        await self._read_head()
        self._first, _ = await self._log.stream.bounds()
        await self._read_outlines()
        found: list[Summary] = []
        for number in sorted(one for one in self._outlines if one <= page_of(max(in_doubt, self._first))):
            page, present = (await self._page(number))[1], set[int]()
            if doubtful := [run.seq for run in page if self._first <= run.seq <= in_doubt]:
                present = {seq async for seq, _ in self._log.runs_in(doubtful[0], doubtful[-1])}
            found += [run for run in page if run.seq <= max(in_doubt, self._first - 1) and run.seq not in present]
        return found

    async def settle(self) -> None:
        """End a removal, once every run that it removed has been taken out."""
        await self._until_stored(lambda: self._replace_head(in_doubt=0))

    async def rebuild(self) -> int:
        """Summarise every run again from the log, and return how many there are."""

        async def rewind() -> None:
            await self._replace_head(through=0, removals=self.head.removals + 1, rewinds=self.head.rewinds + 1)

        await self._until_stored(rewind)
        await self.catch_up(longest_tail=0)
        await self._until_stored(self._replace_head)  # If the index could not be stored, this says why.
        return sum([len(page) async for page in self.oldest_first(lambda one: bool(one.state.type), lambda _: True)])

    async def keep_up(self) -> None:
        """Every service runs this. One of them does the work, and another takes it over if the head stands still."""
        behind_at, pause = 0, _SECONDS_BETWEEN_ROUNDS
        while True:
            await asyncio.sleep(pause * random.uniform(0.8, 1.2))
            try:
                behind_at = await self._keep_up_once(behind_at)
                pause = _SECONDS_BETWEEN_ROUNDS if self.head.keeper in ("", self._name) else _SECONDS_BETWEEN_LOOKS
            except HandfastError as error:
                logger.debug("cannot bring the index of runs up to date: %s", error)
                pause = _SECONDS_AFTER_A_REFUSAL if isinstance(error, NotPermitted) else _SECONDS_BETWEEN_LOOKS

    async def _keep_up_once(self, behind_at: int) -> int:
        """Take and return the revision at which the head was last seen to be behind the log, or else 0."""
        _, last = await self._log.stream.bounds()
        if (last, self._registry.catalog.revision) == (self.head.through, self.head.revision):
            return 0
        await self._read_head()
        if self.head.keeper not in ("", self._name) and self._row.revision != behind_at:
            self._basis, self._open, self._changed, self._outlines, self._outlines_through = None, {}, {}, {}, 0
            return self._row.revision
        if self.head.keeper != self._name:
            await self._table.stream.check_permission(self._table.subject(_HEAD))
        await self.catch_up(longest_tail=0)
        return self._row.revision


def _by_page(summaries: Iterable[Summary]) -> dict[int, dict[int, Summary]]:
    pages = defaultdict[int, dict[int, Summary]](dict)
    for summary in summaries:
        pages[page_of(summary.seq)][summary.seq] = summary
    return dict(pages)


def _outline(row: bytes) -> Outline | None:
    try:
        return Outline(row)
    except ValueError:
        return None


def _may_have_undos(state: State) -> bool:
    return state.status == "cancelled" and (bool(state.codes) or not state.is_at_rest)


def _lists_undos(outline: Outline) -> bool:
    return any(map(_may_have_undos, outline.states))
