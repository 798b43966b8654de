"""Cancels a run, for a person or for a step whose ladder has reached `Undo`."""

from __future__ import annotations

import contextlib

from handfast.bus.client import Bus
from handfast.bus.connection import NotPermitted
from handfast.bus.follow import LiveView
from handfast.bus.paging import checked_in_batches, each
from handfast.contracts.exceptions import Refusal
from handfast.core.bodies import Order, to_bytes
from handfast.core.catalog import Catalog
from handfast.core.encoding import draft, label_of
from handfast.core.entries import Cancelled, Stopped
from handfast.core.facts import STOP, Address, digest, matching
from handfast.core.step import Step
from handfast.engine.journal import add_cancelled_row, emitted_address
from handfast.engine.stop_requests import store_stop
from handfast.engine.stops import stop_step

_PASSES = 4


async def cancel_run(bus: Bus, catalog: Catalog, run: str, order: Order) -> int:
    """Cancel a run, and return how many of its steps were open. Raises Refusal if the run is over.

    One fact ends the run. Every replica looks for that before it starts a handler, and the agents that have undos
    receive it. The stops that follow take the steps out of the inbox, and are what a service that speaks only format 1
    goes by. A team's user may not store another team's stops, so it wakes that team's agents, which do.
    """
    with LiveView(bus.log, matching(run)) as view:
        await view.sync()
        tree = view.tree(catalog)
        assert tree.root
        if tree.status in ("completed", "unhandled"):
            raise Refusal(f"the run is already over ({tree.status}), so there is nothing to cancel.")
        await add_cancelled_row(bus.table, run)
        token = digest(tree.root.address.step, STOP)
        address = tree.root.address._replace(kind=STOP, step=token, label=label_of(Cancelled()))
        await bus.log.append(draft(address, Cancelled(), to_bytes(order), tree.root.sibling_attributes()))
        done, stopped = set[Step](), 0
        for _ in range(_PASSES):  # A step that ended just then may have led to others.
            await view.sync()
            if not (steps := [step for step in tree.all_steps if step not in done and _is_unfinished(step)]):
                break
            done.update(steps)
            were_open = await checked_in_batches(each(steps), lambda step: _stop(bus, step, order))
            stopped += sum(was_open and step.is_owed for step, was_open in zip(steps, were_open, strict=True))
    return stopped


async def _stop(bus: Bus, step: Step, order: Order) -> bool:
    if await stop_step(bus, step, order):
        return True
    # The step has an outcome. Take the places of the events that it has yet to relay.
    outcome, relayed = step.journal[-1], {fact.address.step for fact in step.emitted}
    label = label_of(Stopped(), 0)
    places = (emitted_address(outcome, position, label) for position in range(outcome.output.emit_count))

    async def take(place: Address) -> None:
        stop = place._replace(kind=STOP)
        with contextlib.suppress(NotPermitted):  # Another team's relay ends once it sees the cancellation.
            await store_stop(bus, draft(stop, Stopped(), to_bytes(order), step.cause.child_attributes()))

    await checked_in_batches(each(place for place in places if place.step not in relayed), take)
    return False


def _is_unfinished(step: Step) -> bool:
    return not step.is_undoing and (step.end is None or len(step.emitted) < step.end.output.emit_count)
