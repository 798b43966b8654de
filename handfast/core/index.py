"""The stored form of the index of runs.

A page holds the summaries of the runs that began in one fixed range of the log. Its outline is a small row that says
what a search could find there, so a search reads every outline and only the pages that may have a match. The head says
how far into the log the pages go.
"""

from __future__ import annotations

import itertools
import json
import operator
import os
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, lru_cache
from hashlib import blake2b
from typing import Annotated

from pydantic import BaseModel, Field, TypeAdapter

from handfast.core.summary import IN_THE_OBJECT_STORE, PLACES, Place, Search, State, Summary

FORMAT = 1
FACTS_IN_A_PAGE = 4096
_HASH_BYTES, _SUMS = 3, 6
_STATE, _TEXT = Summary._fields.index("state"), Summary._fields.index("run_id")
_EXTRA_CHARACTERS = 2
"""An outline keeps this much more of an id than tells it from its neighbours, so that few pages match by chance."""
_USUAL_GROWTH = 8.0
"""Until a run of a type has completed, one is expected to take this many times the room of its first event."""


class Head(BaseModel, frozen=True):
    format: int = FORMAT
    through: int = 0
    """The pages have every run as it stood at this log sequence, or later. What they have past it does not count."""
    revision: int = 0
    """This is the revision of the catalog by which the runs were summarised."""
    removals: int = 0
    """This goes up when runs are removed or the index is rebuilt, so that nobody stores what they read before."""
    in_doubt: int = 0
    """The runs that began up to this sequence may have been removed, and are looked for in the log when found."""
    keeper: str = ""
    """This process has lately brought the index up to date, so the others leave that to it."""
    rewinds: int = 0
    """This goes up before the pages are set back to an earlier sequence, at which an open run may have been over."""
    usual: dict[str, tuple[int, int]] = {}
    """For each place and event type, these are the mean sizes of a completed run's first event and of the whole run."""
    needed: dict[Place, int] = {}
    """The open runs are expected to add this many bytes to each place."""

    def expected_size(self, place: Place, event_type: str, first_size: int, runs: int = 1) -> float:
        """Return how large some runs will be in the end, given the size of their first events together.

        Each adds what the completed runs did on average, however small its first event is. Whatever a first event
        has beyond the usual may be copied a few times, but makes the run no longer. For large data only the log shows
        how many times, since the completed runs need not have had any.
        """
        if (usual := self.usual.get(f"{place} {event_type}")) is None:
            return first_size * _USUAL_GROWTH
        first, size = self.usual.get(f"log {event_type}", usual) if place == "objects" else usual
        copies, beyond = min(size / max(first, 1), _USUAL_GROWTH), max(first_size - runs * usual[0], 0)
        return first_size + runs * (usual[1] - usual[0]) + beyond * max(copies - 1, 0)

    def knows(self, event_type: str) -> bool:
        return f"log {event_type}" in self.usual

    @property
    def highest_growth(self) -> float:
        in_the_log = (sizes for name, sizes in self.usual.items() if name.startswith("log "))
        return max([_USUAL_GROWTH, *(size / max(first, 1) for first, size in in_the_log)])

    @property
    def most_in_objects(self) -> int:
        """The completed runs of no type kept more than this in the object store, on average."""
        return sum(
            max((size for name, (_, size) in self.usual.items() if name.startswith(f"{place} ")), default=0)
            for place in IN_THE_OBJECT_STORE
        )

    def still_needed_by(self, run: Summary, place: Place) -> float:
        first, size = run.sizes_in(place)
        return 0 if run.state.is_at_rest else max(self.expected_size(place, run.state.type, first) - size, 0)

    def with_sizes_of(self, outlines: Iterable[Outline]) -> Head:
        totals: dict[str, list[int]] = {}
        for outline in outlines:
            for name, sums in outline.sizes.items():
                totals[name] = list(map(operator.add, totals.get(name, [0] * _SUMS), sums))
        means = {name: (first // runs, size // runs) for name, (*_, runs, first, size) in totals.items() if runs}
        head, needed = self.model_copy(update={"usual": self.usual | means}), dict.fromkeys(PLACES, 0)
        for name, (runs, first, size, *_) in totals.items():
            for place in (place for place in PLACES if name.startswith(f"{place} ")):
                needed[place] += int(max(head.expected_size(place, name.partition(" ")[2], first, runs) - size, 0))
        return head.model_copy(update={"needed": needed})


def page_of(seq: int) -> int:
    return seq // FACTS_IN_A_PAGE


def _json(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def _states(stored: list[list[object]]) -> list[State]:
    return [State._make(tuple(field) if isinstance(field, list) else field for field in state) for state in stored]


def encode_page(summaries: Sequence[Summary], largest: int) -> bytes:
    """Return a page of at most `largest` bytes. If it has to, it leaves out the longest ids and labels."""
    states = {state: number for number, state in enumerate(dict.fromkeys(one.state for one in summaries))}
    rows = [[*one[:_STATE], states[one.state], *one[_TEXT:]] for one in summaries]
    with_text = None
    while len(page := zlib.compress(_json([list(states), *zip(*rows, strict=True)]), 1)) > largest:
        if with_text is None:
            with_text = sorted(rows, key=lambda row: len(_json(row[_TEXT:])))
        if not with_text:
            break
        for row in with_text[len(with_text) // 2 :]:
            row[_TEXT:] = None, {}, ""
        del with_text[len(with_text) // 2 :]
    return page


def decode_page(page: bytes, is_wanted: Callable[[Summary], bool] | None = None) -> list[Summary]:
    """Return those of a page's summaries that are wanted, oldest first. Raises ValueError if it is damaged."""
    try:
        stored_states, *columns = json.loads(zlib.decompress(page))
        columns[_STATE] = map(_states(stored_states).__getitem__, columns[_STATE])
        return list(filter(is_wanted, map(Summary._make, zip(*columns, strict=True))))
    except (zlib.error, TypeError, IndexError) as error:
        raise ValueError from error


@lru_cache(1024)
def _hash(name: str, value: str, status: str) -> bytes:
    """The status is part of the hash, so a common label with a rare status matches few pages."""
    return blake2b(f"{name}={value}\0{status}".encode(errors="surrogatepass"), digest_size=_HASH_BYTES).digest()


def _as_a_line(run_id: str) -> bytes:
    return run_id.encode(errors="surrogatepass").replace(b"\n", b"\0")


def _shortened(ids: list[bytes]) -> Iterator[bytes]:
    shared = [0, *(len(os.path.commonprefix(pair)) for pair in itertools.pairwise(ids)), 0]  # noqa: RUF071
    for run_id, neighbours in zip(ids, itertools.pairwise(shared), strict=True):
        yield run_id[: max(neighbours) + 1 + _EXTRA_CHARACTERS]


def encode_outline(summaries: Sequence[Summary], largest: int) -> bytes:
    """Return the outline of a page that is not empty, given whole summaries."""
    sizes: dict[str, list[int]] = {}
    for one in summaries:
        if not one.state.is_at_rest or one.state.status == "completed":
            for place in PLACES:
                sums, half = sizes.setdefault(f"{place} {one.state.type}", [0] * _SUMS), 3 * one.state.is_at_rest
                first, size = one.sizes_in(place)
                sums[half : half + 3] = sums[half] + 1, sums[half + 1] + first, sums[half + 2] + size
    hashes = b"".join(sorted({_hash(*pair, one.state.status) for one in summaries for pair in one.labels.items()}))
    ids = sorted({_as_a_line(one.run_id or "") for one in summaries})
    start = os.path.commonprefix(ids) or b""  # noqa: RUF071
    rest = b"\n".join(_shortened([run_id[len(start) :] for run_id in ids]))
    times = min(one.at for one in summaries), max(one.at for one in summaries)
    states = _json(list(dict.fromkeys(one.state for one in summaries)))
    # What has no room is left out, and then any label or id may be on the page.
    for kept in ((hashes, start, rest), (hashes, b"", b""), (b"", b"", b"")):
        lead = _json([*times, len(kept[0]) if kept[0] == hashes else -1, sizes])
        if len(outline := b"%b\n%b\n%b%b\n%b" % (lead, states, *kept)) <= largest:
            break
    return outline


_SIZES = TypeAdapter(dict[str, Annotated[list[int], Field(min_length=_SUMS, max_length=_SUMS)]])
_states_in = lru_cache(1024)(lambda text: _states(json.loads(text)))


class Outline:
    """Raises ValueError if the row is damaged."""

    def __init__(self, row: bytes) -> None:
        lead, states, self._rest = row.split(b"\n", 2)
        first_at, last_at, hashes, self._sizes = lead[1:-1].split(b",", 3)
        self.first_at, self.last_at, self._hashes = float(first_at), float(last_at), int(hashes)
        try:
            self.states: list[State] = _states_in(states)
        except TypeError as error:
            raise ValueError from error

    @cached_property
    def sizes(self) -> dict[str, list[int]]:
        """For each place and type, this has the count and the two sizes of the open runs, and then of the completed."""
        try:
            return _SIZES.validate_json(self._sizes)
        except ValueError:
            return {}

    def may_match(self, search: Search) -> bool:
        if self.last_at < search.since or self.first_at >= search.until:
            return False
        statuses = {state.status for state in self.states if search.allows(state)}
        if not any(all(self._may_have(*pair, status) for pair in search.labels.items()) for status in statuses):
            return False
        return not search.id_prefix or self._may_have_an_id(_as_a_line(search.id_prefix))

    def _may_have(self, name: str, value: str, status: str) -> bool:
        return self._hashes < 0 or self._rest.find(_hash(name, value, status), 0, self._hashes) >= 0

    @cached_property
    def _start_of_every_id(self) -> bytes:
        return self._rest[max(self._hashes, 0) : self._rest.index(b"\n", max(self._hashes, 0))]

    def _may_have_an_id(self, prefix: bytes) -> bool:
        """Search the sorted lines where they lie, since splitting them would take most of a search's time."""
        start, lines = self._start_of_every_id, self._rest
        if not prefix.startswith(start):
            return start.startswith(prefix)
        prefix, low, high = prefix[len(start) :], max(self._hashes, 0) + len(start) + 1, len(lines)
        while low <= high:
            begin = lines.rfind(b"\n", low - 1, (low + high) // 2) + 1
            end = found if (found := lines.find(b"\n", begin, high)) >= 0 else high
            line = lines[begin:end]
            if line.startswith(prefix) or prefix.startswith(line):
                return True
            low, high = (end + 1, high) if line < prefix else (low, begin - 1)
        return False
