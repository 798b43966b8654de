"""Which of the events that a publisher has added to a run count for one of a join's triggers. No I/O.

Such an event follows from no trigger in particular, so it counts for all of them, even for those that come after it.
The exception is a new round: a trigger that follows from an earlier one, or from an event that was added after the
earlier one's. A round passes over what earlier rounds had taken when it began. Otherwise a loop that asks for better
documents would be given the same ones for ever.
"""

from __future__ import annotations

from collections.abc import Callable
from operator import attrgetter

from handfast.core.entries import Fact
from handfast.core.facts import LATER, ROOT
from handfast.core.run import RunTree
from handfast.core.step import Step

Taking = Callable[[Step, list[Fact]], list[Fact]]
"""This returns the inputs that a join's step takes, if these late events count for it."""


def late_events_for(join: Step, tree: RunTree, taking: Taking) -> list[Fact]:
    """Return the late events that count for a join's trigger."""
    external = tree.catalog.external(join.agent, join.cause.seq)
    late = [fact for fact in tree.later if fact.event_type in external] if external else []
    if not any(fact.seq < join.cause.seq for fact in late):
        return late
    rounds = _Rounds(join, tree)
    taken: dict[Fact, list[Fact]] = {}
    for step in rounds.before(join.cause):
        taken[step.cause] = taking(step, rounds.left_for(step.cause, late, taken))
    return rounds.left_for(join.cause, late, taken)


class _Rounds:
    """Tells which of a run's triggers are earlier rounds of which."""

    def __init__(self, join: Step, tree: RunTree) -> None:
        self._tree, self._agent, self._type = tree, join.agent, join.cause.event_type
        self._origins: dict[Fact, Fact] = {}
        self._parents: dict[Fact, Fact | None] = {}

    def before(self, trigger: Fact) -> list[Step]:
        """Return the join's steps for a trigger's earlier rounds, oldest first."""
        tree, earlier = self._tree, self._ancestors(trigger)
        if (origin := self._origin(trigger)).address.agent == LATER:
            others = (fact for fact in tree.events.values() if fact.event_type == self._type and fact.seq < trigger.seq)
            earlier |= {other for other in others if self._origin(other).seq < origin.seq}
        steps = (tree.step(fact.event_id, self._agent) for fact in sorted(earlier, key=attrgetter("seq")))
        return list(filter(None, steps))

    def left_for(self, trigger: Fact, late: list[Fact], taken: dict[Fact, list[Fact]]) -> list[Fact]:
        """Return the late events that a trigger's earlier rounds had not taken when it was stored."""
        ancestors, since = self._ancestors(trigger), self._origin(trigger).seq
        earlier = (other for other in taken if other in ancestors or self._origin(other).seq < since)
        spent = {self._origin(fact) for other in earlier for fact in taken[other] if fact.seq < trigger.seq}
        return [fact for fact in late if fact not in spent]

    def _ancestors(self, trigger: Fact) -> set[Fact]:
        found = set[Fact]()
        while True:
            if trigger not in self._parents:
                self._parents[trigger] = self._tree.events.get(trigger.ancestor(self._type) or "")
            if (parent := self._parents[trigger]) is None or parent.seq >= trigger.seq:
                return found
            found.add(trigger := parent)

    def _origin(self, event: Fact) -> Fact:
        """Return the event from outside that an event follows from: a late one, or else the run's first."""
        path = []
        while event not in self._origins:
            path.append(event)
            ancestors = filter(None, map(self._tree.events.get, event.lineage.values()))
            parent = max((one for one in ancestors if one.seq < event.seq), key=attrgetter("seq"), default=None)
            if parent is None or event.address.agent in (ROOT, LATER):
                self._origins[event] = event
            else:
                event = parent
        self._origins |= dict.fromkeys(path, self._origins[event])
        return self._origins[event]
