"""What one journal of a step received and produced, as facts."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Sequence
from typing import Literal

from handfast.bus.log import Log
from handfast.contracts.errors import InvalidInput
from handfast.core.facts import Fact
from handfast.core.join import Closing
from handfast.core.journal import CLOSED
from handfast.core.run import Step, Tree
from handfast.engine.outcomes import body

Kind = Literal["step", "fallback", "call", "node", "approval"]


def kind_of(step: Step) -> Kind:
    if step.turn().is_owed:
        return "step"
    began = step.journal[0].attributes
    return (
        "node"
        if "node" in began
        else "approval"
        if "approval" in began
        else "call"
        if "caller" in began
        else "fallback"
    )


async def gathered_by(log: Log, tree: Tree, journal: Sequence[Fact]) -> list[Fact]:
    """The events that a join chose besides its trigger."""
    for closed in [fact for fact in journal if fact.address.verb == CLOSED][-1:]:
        with contextlib.suppress(InvalidInput):
            chosen = (await body(log, closed, Closing)).inputs.values()
            return [tree.events[step] for events in chosen for _, step, _ in events if step in tree.events]
    return []


def outputs_of(journal: Sequence[Fact], more: Iterable[Fact]) -> list[Fact]:
    return [fact for fact in (*journal[-1:], *more) if fact.address.holds_event and not fact.is_foreign]
