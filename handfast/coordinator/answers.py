"""Finds what has come of one event of a run, so that each question in a chat gets its own reply."""

from __future__ import annotations

import time
from collections import defaultdict
from typing import NamedTuple

from handfast.bus.follow import LiveView
from handfast.bus.log import Log
from handfast.coordinator.views.steps import gathered_by
from handfast.core.catalog import NEXT, Catalog
from handfast.core.entries import Fact
from handfast.core.facts import LATER, OUT, STOP, digest, matching
from handfast.core.run import RunTree
from handfast.core.step import Step


class Consequences(NamedTuple):
    events: list[Fact]
    """These events have followed from the event, in the log's order."""
    steps: list[Step]
    """These steps answer the event or one that has followed from it, or have taken one as a join or a flow does.

    If there are none, these are the joins that expect such an event and have closed without this one.
    """
    may_take: list[Step]
    """These are the run's other open joins and flows, which may yet take one of the events."""


async def direct_answer(
    event: Fact, event_type: str, view: LiveView, log: Log, catalog: Catalog, patience: float
) -> Fact | None:
    """Return an event's answer if a plain chain of steps soon gives it. This reads none of the run's earlier facts."""
    view.listen()
    latest, give_up_at = event, time.monotonic() + patience
    while event_type in catalog.reach(frozenset([latest.event_type])):
        if (fact := await log.next(matching(event.address.run, OUT), latest.seq)) is None:
            if any(heard.address.kind == STOP for heard in view.heard) or time.monotonic() >= give_up_at:
                return None
            if latest is event and await log.is_cancelled(event.address.run):
                return None
            await view.wait(give_up_at - time.monotonic())
        elif fact.is_malformed or fact.ancestor(event.event_type) != event.event_id:
            return None
        elif fact.event_type == event_type:
            return None if await log.is_cancelled(event.address.run) else fact
        else:
            latest = fact
    return None


async def consequences_of(event: Fact, tree: RunTree, log: Log) -> Consequences:
    takers: defaultdict[int, list[tuple[Step, int]]] = defaultdict(list)
    """For each event's sequence, the steps that have it as an input, and from which sequence on."""
    may_take = []
    for step in tree.steps:
        takers[step.cause.seq].append((step, 0))
        contract, is_a_join = tree.catalog.contract(step.agent), tree.join_of(step) is not None
        for gathered in await gathered_by(log, tree, step.journal) if is_a_join else ():
            takers[gathered.seq].append((step, 0))
        for node in (one.outcome for one in step.descendants if one.outcome and one.outcome.output.awaited_seq):
            takers[node.output.awaited_seq].append((step, node.seq))
        if step.is_open() and ((is_a_join and step.gathering) or (contract and contract.flow)):
            may_take.append(step)
    found, steps = [event], dict[Step, None]()
    for cause in found:  # The list grows meanwhile.
        for step, since in takers[cause.seq]:
            if step not in steps:
                steps[step] = None
                found += [fact for fact in step.events if fact.seq > since]
    events = sorted(found[1:], key=lambda fact: fact.seq)
    may_take = [step for step in may_take if step not in steps]
    return Consequences(events, list(steps) or _closed_without(event, tree), may_take)


def may_yet_be_gathered(event: Fact, tree: RunTree, event_type: str) -> bool:
    """Return whether a join that waits for a late event, and that leads to a type, has a trigger still to come."""
    catalog = tree.catalog
    coming = {name for step in tree.steps if step.is_open() for name in tree.leads_to(step)}
    return any(
        agent.contract.input.name in coming
        and event.event_type in catalog.external(name, NEXT)
        and event_type in catalog.reach(catalog.writes(name))
        for name, agent in catalog.agents.items()
        if agent.contract.join
    )


def _closed_without(event: Fact, tree: RunTree) -> list[Step]:
    closed = (step for step in tree.steps if not step.gathering)
    return [step for step in closed if event.event_type in tree.catalog.external(step.agent, step.cause.seq)]


async def is_unhandled(key: str, tree: RunTree, log: Log) -> bool:
    """Return whether the event that was added to a run with this key has reached nobody, and the run is over."""
    assert tree.root
    event = tree.events[digest(tree.root.address.step, LATER, key)]
    if tree.status == "waiting" or tree.catalog.owing(event.event_type, event.seq):
        return False
    for step in tree.steps:
        is_awaited = any(one.outcome and one.outcome.output.awaited_seq == event.seq for one in step.descendants)
        if is_awaited or event in await gathered_by(log, tree, step.journal):
            return False
    return True
