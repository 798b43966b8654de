"""The line in which an agent's steps wait if it has `ordered_by` or `fair_by`: who is next, and who holds a key.

A place in the line is only the log sequence of the fact that began the step, and a key is known only while it has one.
"""

from __future__ import annotations

import itertools
import zlib
from collections import OrderedDict, deque
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import Self

from pydantic import BaseModel

from handfast.core.catalog import Registered
from handfast.core.run import RunTree
from handfast.core.step import Step
from handfast.core.undo import has_work_left


@dataclass(slots=True, eq=False)
class Place:
    seq: int
    key: Hashable | None
    """The places with one key leave the line one at a time. With None, the place waits for no other."""
    tenant: str
    """The places that are ready leave by turns between their tenants."""
    is_claimed: bool
    """The step's input is about to be acknowledged, or has been. Until then, it may run under that delivery."""
    is_new: bool = False
    """Its input has been delivered once, to the dispatcher that keeps this line."""
    was_redelivered: bool = False
    """So its step may have run under an earlier delivery."""
    behind: Place | None = None
    """The next place with the same key."""


class Line:
    """Every operation takes constant time."""

    def __init__(self) -> None:
        self.places: dict[int, Place] = {}
        """Every place by its sequence, in the order in which they joined."""
        self.first: dict[Hashable, Place] = {}
        """The place that holds each key, or is about to."""
        self.ready_count = 0
        self._last: dict[Hashable, Place] = {}
        self._ready: OrderedDict[str, deque[Place]] = OrderedDict()

    @property
    def has_one_ready(self) -> bool:
        return bool(self._ready)

    def join(self, place: Place) -> None:
        self.places[place.seq] = place
        if (last := self._last.get(place.key)) is None:
            self._make_ready(place)
        else:
            last.behind = place
        if place.key is not None:
            self._last[place.key] = place

    @property
    def next(self) -> Place:
        return next(iter(self._ready.values()))[0]

    def put_back(self, place: Place) -> None:
        """Make a place that was taken ready again."""
        self._make_ready(place)

    def take(self) -> Place:
        """Return the oldest ready place of the tenant whose turn it is. It keeps its key until it leaves."""
        tenant, ready = self._ready.popitem(last=False)
        place = ready.popleft()
        self.ready_count -= 1
        if ready:
            self._ready[tenant] = ready
        return place

    def leave(self, place: Place) -> None:
        """Remove a place that was taken, and pass its key on."""
        del self.places[place.seq]
        if place.behind:
            self._make_ready(place.behind)
        elif place.key is not None:
            del self.first[place.key], self._last[place.key]

    def _make_ready(self, place: Place) -> None:
        if place.key is not None:
            self.first[place.key] = place
        if (ready := self._ready.get(place.tenant)) is None:
            ready = self._ready[place.tenant] = deque()
        ready.append(place)
        self.ready_count += 1


class Checkpoint(BaseModel, frozen=True):
    """The stored form of a line. It names no key, so it holds none of the events' data."""

    format: int = 1
    dispatcher: str = ""
    """The token that the replica which keeps the line answers pings under."""
    through: int = 0
    """Every step that began up to this log sequence is listed here, or has left the line."""
    keyed_by: str = ""
    """Says how the keys were read. A replica that reads them in another way groups the places afresh."""
    since: int = 0
    """The revision of the registry from which the agent has had a line."""
    starts: dict[str, int] = {}
    """For each consumer, how far it had been acknowledged then. Those steps began before there was a line."""
    queues: list[list[int]] = []
    """The sequences of the places of each key, as the first and then the differences."""
    others: list[list[int]] = []
    """The same for the places without a key, by tenant."""
    unclaimed: list[int] = []
    waiting: int = 0
    """How many of the places have not been taken."""

    def of(self, line: Line, taken: int) -> Self:
        """Return a copy that lists the places of a line."""
        queues: dict[Hashable, list[int]] = {}
        others: dict[Hashable, list[int]] = {}
        for seq, place in line.places.items():
            (others.setdefault(place.tenant, []) if place.key is None else queues.setdefault(place.key, [])).append(seq)
        listed = {
            "queues": list(map(_differences, queues.values())),
            "others": list(map(_differences, others.values())),
            "unclaimed": [seq for seq, place in line.places.items() if not place.is_claimed],
            "waiting": len(line.places) - taken,
        }
        return self.model_copy(update=listed)

    def groups(self) -> Iterator[list[int]]:
        """Yield the sequences of each group of places that share a key or, without one, a tenant."""
        return _sums([*self.queues, *self.others])

    def heads(self) -> dict[int, int]:
        """Return, for each place that has a key, the place that holds that key."""
        return {seq: queue[0] for queue in _sums(self.queues) for seq in queue}

    def to_bytes(self) -> bytes:
        return zlib.compress(self.model_dump_json().encode(), 1)

    @classmethod
    def parse(cls, data: bytes) -> Self:
        return cls.model_validate_json(zlib.decompress(data)) if data else cls()


def lined_since(agent: Registered) -> int:
    """Return the revision of the registry at which an agent last went from having no line to having one."""
    pairs = zip([None, *agent.deploys], agent.deploys, strict=False)
    firsts = (new for old, new in pairs if new.contract.has_a_line and not (old and old.contract.has_a_line))
    return max((deploy.revision for deploy in firsts), default=0)


def _differences(seqs: list[int]) -> list[int]:
    return [seqs[0], *(later - earlier for earlier, later in itertools.pairwise(seqs))]


def _sums(groups: Iterable[list[int]]) -> Iterator[list[int]]:
    return (list(itertools.accumulate(group)) for group in groups)


def keeps_its_key(step: Step, tree: RunTree | None) -> bool:
    """Return whether a step that is no longer open still holds up those behind it.

    A failure does until it is redriven or cancelled, unless a caller or a join has taken it as an answer. A cancelled
    step does until what was done for it is undone. `tree` may be None if no join or undo can concern the step.
    """
    if step.failed and not step.cancellation:
        return _is_an_unanswered_failure(step, tree)
    below = set(step.descendants) if tree and step.status != "completed" else set()
    return bool(tree and below and has_work_left(tree, below))


def held_its_key_when_cancelled(step: Step, tree: RunTree) -> bool:
    """Return whether a step of a cancelled run had not let go of its key, and so keeps it while it is undone."""
    assert tree.cancellation
    if step.failed:
        return _is_an_unanswered_failure(step, tree)
    return step.end is None or (step.stopped and step.end.seq > tree.cancellation.seq)


def _is_an_unanswered_failure(step: Step, tree: RunTree | None) -> bool:
    return step.cause.is_event and step.is_owed and not (tree and step in tree.absorbed)
