"""What a list shows of a run, and what a search asks of it. Both are pure functions of the run's facts."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping
from typing import Literal, NamedTuple

from handfast.contracts.errors import Retired
from handfast.core import undo
from handfast.core.catalog import Catalog
from handfast.core.facts import run_token
from handfast.core.join import waits_only_for_agents
from handfast.core.run import RunTree, Status
from handfast.core.step import Step

Place = Literal["log", "objects", "attachments"]
"""The last two are both in the object store. They grow differently, because a run stores an attachment only once."""
IN_THE_OBJECT_STORE: tuple[Place, ...] = ("objects", "attachments")
PLACES: tuple[Place, ...] = ("log", *IN_THE_OBJECT_STORE)
Sizes = tuple[int, int, int, int, int, int]
"""For each place, this has what a run's first event takes there and what the whole run takes."""
_BYTES_BESIDE_THE_DATA = 700
"""This is about what a fact's subject and headers take on disk."""


class State(NamedTuple):
    """This is the part of a summary that many runs have in common. Agents are given by their log names."""

    type: str
    """This is empty for stray facts, which were written after their run was removed."""
    status: Status
    working: tuple[str, ...] = ()
    """These agents have one of the run's own steps open."""
    gathering: tuple[str, ...] = ()
    """So do these joins, but they wait only for other agents."""
    called: tuple[str, ...] = ()
    """These agents have a step open that is taken for another step."""
    codes: tuple[str, ...] = ()
    is_at_rest: bool = True
    has_failures: bool = False

    def waiting_on(self, catalog: Catalog, alive: Counter[str]) -> list[str]:
        """A live join that waits for others is not itself what the run is waiting on."""
        joins = set(map(catalog.name_of, self.gathering))
        return sorted({*map(catalog.name_of, self.working), *(name for name in joins if not alive[name])} or joins)


class Summary(NamedTuple):
    seq: int
    """This is the sequence of the run's first event, which tells it from another run that has had the same id."""
    last_seq: int
    at: float
    last_at: float
    first_size: int
    size: int
    """This is about how many bytes of the log the run takes, and `first_size` is the same for its first event."""
    first_large: int
    large: int
    """These are the same for the large data and the long attributes that its facts keep in the object store."""
    first_attached: int
    attached: int
    """These are the same for its attachments."""
    state: State
    run_id: str | None
    """This is None if the index had no room for the id and the labels, which must then be read from the log."""
    labels: Mapping[str, str]
    token: str = ""
    """This is the run's token, if that does not follow from `run_id`, as when another program has begun the run."""

    @property
    def run(self) -> str:
        assert self.run_id is not None
        return self.token or run_token(self.run_id)

    def sizes_in(self, place: Place) -> tuple[int, int]:
        """Return what the first event and the whole run take there. A small event counts, as its run may grow."""
        if place == "log":
            return self.first_size, self.size
        first, size = (self.first_large, self.large) if place == "objects" else (self.first_attached, self.attached)
        return max(first, 1), size

    def with_text(self, token: str, run_id: str, labels: Mapping[str, str]) -> Summary:
        return self._replace(run_id=run_id, labels=labels, token="" if run_token(run_id) == token else token)


def stored_size(data: int) -> int:
    """Return about how many bytes of the log a fact with so many bytes of data takes."""
    return data + _BYTES_BESIDE_THE_DATA


def summarise(tree: RunTree, sizes: Sizes = (0, 0, 0, 0, 0, 0)) -> Summary:
    """Return a run's summary without its id and labels, which may have to be read from the object store."""
    facts = tree.facts
    first, last = tree.root or facts[0], facts[-1]
    state = _state_of(tree) if tree.root else State("", "unhandled")
    return Summary(first.seq, last.seq, first.at, last.at, *sizes, state, None, {})


def _state_of(tree: RunTree) -> State:
    assert tree.root
    event_type, status = tree.root.address.label, tree.status
    calls = [step for step in tree.calls.values() if step.is_open()]
    if status in ("completed", "unhandled") and not calls:
        return State(event_type, status)
    undoings = undo.undoings(tree)
    undos = [one.undo for one in undoings if one.undo]
    open_steps = [step for step in (*tree.steps, *undos) if step.is_open()]
    joins = [step for step in open_steps if _waits_for_other_agents(step, tree)]
    if tree.cancellation and not open_steps:
        # An undo that is due and has not begun waits for its agent, and a cancelled call may finish.
        open_steps = [one.step for one in undo.Plan(tree).due()] + [step for step in calls if step.is_finishing]
    codes = list(dict.fromkeys(step.code or "?" for step in (*tree.failures, *undos) if step.failed))
    codes += [Retired.__error_code__] * any(one.is_abandoned and not one.undo for one in undoings)
    return State(
        event_type,
        status,
        working=_agents(set(open_steps).difference(joins)),
        gathering=_agents(set(joins)),
        called=_agents(set(calls)),
        codes=tuple(codes),
        is_at_rest=undo.is_at_rest(tree) and not calls,
        has_failures=bool(tree.failures),
    )


def _agents(steps: set[Step]) -> tuple[str, ...]:
    return tuple(sorted({step.agent for step in steps}))


def _waits_for_other_agents(step: Step, tree: RunTree) -> bool:
    spec = tree.join_of(step)
    return spec is not None and step.gathering and waits_only_for_agents(spec, step, tree)


class Search(NamedTuple):
    """A run matches if it has everything that is given."""

    labels: Mapping[str, str] = {}
    status: str | None = None
    type: str | None = None
    waiting_on: str | None = None
    """This is an agent's log name."""
    code: str | None = None
    since: float = -math.inf
    until: float = math.inf
    id_prefix: str = ""

    def allows(self, state: State) -> bool:
        return (
            bool(state.type)
            and self.status in (None, state.status)
            and self.type in (None, state.type)
            and (self.code is None or self.code in state.codes)
            and (self.waiting_on is None or self.waiting_on in (*state.working, *state.gathering, *state.called))
        )

    def may_match(self, summary: Summary) -> bool:
        """Return whether a run matches, as far as its summary says."""
        if summary.run_id is not None and not (
            self.labels.items() <= summary.labels.items() and summary.run_id.startswith(self.id_prefix)
        ):
            return False
        return self.since <= summary.at < self.until and self.allows(summary.state)
