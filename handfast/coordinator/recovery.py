"""Failed work: finding it, redriving it, and cancelling runs."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Callable

from handfast.bus.client import Bus
from handfast.contracts.errors import DeadlineExceeded, InputFailed, Rejected
from handfast.contracts.exceptions import Refusal
from handfast.coordinator import prune_lock
from handfast.core.facts import STOP, TO, StepToken, digest, draft, matching
from handfast.core.journal import CANCELLED, REDRIVE, Order, Turn
from handfast.core.run import Step, Tree
from handfast.engine import index
from handfast.engine.admission import circuit_of
from handfast.engine.stopping import stop_step
from handfast.registry.store import Registry

_FOR_WANT_OF_AN_INPUT = (InputFailed.__error_code__, DeadlineExceeded.__error_code__)


def to_redrive(tree: Tree, wanted: Callable[[Step], bool]) -> list[Step]:
    """The wanted failures and the joins that they brought down, each join after the steps that feed it."""
    agents = tree.catalog.agents
    failures = [step for step in tree.failures if step.agent in agents and not agents[step.agent].retired]
    feeders = {step: set(tree.feeding(step)) for step in failures}
    chosen = set(filter(wanted, failures))
    while more := {step for step in failures if step.code in _FOR_WANT_OF_AN_INPUT and feeders[step] & chosen} - chosen:
        chosen |= more
    ordered: list[Step] = []
    while left := [step for step in failures if step in chosen]:
        ready = [step for step in left if not feeders[step] & chosen] or left  # Joins may feed each other.
        ordered += ready
        chosen.difference_update(ready)
    return ordered


def _latest_key(tree: Tree) -> str:
    return index.key_of(tree.failures[-1].journal[-1])


class Recovery:
    def __init__(self, bus: Bus, registry: Registry) -> None:
        self._bus, self._log, self._registry = bus, bus.log, registry

    async def tree(self, run: str) -> Tree:
        facts, _ = await self._log.read(matching(run))
        return Tree(facts, await self._registry.refresh())

    async def position_of(self, tree: Tree) -> int:
        if not (tree.failures and (revision := (await self._bus.table.get(_latest_key(tree))).revision)):
            raise Refusal("the run at which the last page ended no longer counts as failed. Start from the first page.")
        return revision

    async def failed_runs(
        self, *, agent: str | None = None, code: str | None = None, past: int | None = None
    ) -> AsyncGenerator[tuple[Tree, int]]:
        """Each run that has such a failure counting against it, and its position, latest failure first."""
        counting: dict[str, set[str]] = {}
        open_steps: set[str] = set()
        given = set()
        pattern = index.pattern(index.FAILURES, topic=code, agent=agent)
        async for row in self._bus.table.rows(pattern, newest_first=True, past=past):
            address, tree = index.address_of(row), None
            if address.run not in counting:
                tree = await self.tree(address.run)
                counting[address.run] = {index.key_of(step.journal[-1]) for step in tree.failures}
                open_steps |= {step.token for step in tree.steps if step.is_open()}
            if row.key in counting[address.run]:
                if address.run not in given:
                    given.add(address.run)
                    tree = tree or await self.tree(address.run)
                    # A run with a later failure was on an earlier page.
                    if not (past and tree.failures and (await self._bus.table.get(_latest_key(tree))).revision >= past):
                        yield tree, row.revision
            elif address.step not in open_steps:  # The row of an open step may be about to come true.
                await self._bus.table.remove(row.key)

    async def redrive(self, tree: Tree, order: Order, *, agent: str | None, code: str | None, bulk: bool) -> list[Step]:
        def wanted(step: Step) -> bool:
            # What a person rejected is reopened only by name: its run's, or its code's.
            spared = bulk and code is None and step.code == Rejected.__error_code__
            return agent in (None, step.agent) and code in (None, step.code) and not spared

        reopened = []
        for step in to_redrive(tree, wanted):
            turn = Turn(step.agent, step.cause, str(StepToken(step.id, step.generation + 1, "")))
            if tree.catalog.agents[step.agent].contract.breaker:  # Whoever redrives takes the cause for mended.
                await circuit_of(self._bus.table, step.agent).change(
                    lambda old: old.due_for_a_trial(self._log.stream.now())
                )
            async with prune_lock.adding_to(self._bus, tree.root or step.cause):
                if (await self._log.append(turn.entry(TO, REDRIVE, order))).ours:
                    reopened.append(step)
            await self._bus.table.remove(index.key_of(step.journal[-1]))
        return reopened

    async def cancel(self, tree: Tree, order: Order) -> int:
        """Stop every open step, and any that follow from one that finished meanwhile. Returns how many."""
        assert tree.root
        if tree.status in ("completed", "unhandled"):
            raise Refusal(f"the run is already over ({tree.status}), so there is nothing to cancel.")
        root, stopped = tree.root, 0
        address = root.address._replace(kind=STOP, step=digest(root.address.step, STOP), label=f"_{CANCELLED}")
        await self._log.append(draft(address, order.model_dump_json().encode(), root.siblings_heritage()))
        while open_steps := [step for step in (*tree.steps, *tree.calls.values()) if step.is_open()]:
            for step in open_steps:
                stopped += await self._stop(step, order) and step.id not in tree.calls
            tree = await self.tree(root.address.run)
        return stopped

    async def _stop(self, step: Step, order: Order) -> bool:
        turn = step.turn()
        if await stop_step(self._bus, turn, order):
            return True
        # It has an outcome. Take the places of the events that it has yet to relay.
        for position in range(turn.journal[-1].number("emitcount")):
            await stop_step(self._bus, Turn(step.agent, step.cause, f"{turn.step}-e{position}"), order)
        return False
