"""Failed work: finding it, redriving it, and cancelling runs."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Callable

from handfast.bus.client import Bus
from handfast.contracts.errors import DeadlineExceeded, InputFailed, Rejected
from handfast.contracts.exceptions import Refusal
from handfast.coordinator import prune_lock
from handfast.core.bodies import Order
from handfast.core.entries import Fact, Redriven
from handfast.core.facts import TO, matching, step_token
from handfast.core.run import RunTree
from handfast.core.step import Step
from handfast.engine.admission import circuit_of
from handfast.engine.cancellation import cancel_run
from handfast.engine.journal import FAILURES, row_address, row_key, row_pattern
from handfast.engine.stops import stop_step
from handfast.registry.store import Registry

_FOR_WANT_OF_AN_INPUT = (InputFailed.__error_code__, DeadlineExceeded.__error_code__)


def to_redrive(tree: RunTree, wanted: Callable[[Step], bool]) -> list[Step]:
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


def _next_generation(failed: Step) -> Step:
    return Step(failed.agent, failed.cause, step_token(failed.id, failed.generation + 1))


def _latest_key(tree: RunTree) -> str:
    return row_key(tree.failures[-1].journal[-1])


class Recovery:
    def __init__(self, bus: Bus, registry: Registry) -> None:
        self._bus, self._log, self._registry = bus, bus.log, registry

    async def tree(self, run: str) -> RunTree:
        facts, _ = await self._log.read(matching(run))
        return RunTree(facts, await self._registry.refresh())

    async def position_of(self, tree: RunTree) -> int:
        if not (tree.failures and (revision := (await self._bus.table.get(_latest_key(tree))).revision)):
            raise Refusal("the run at which the last page ended no longer counts as failed. Start from the first page.")
        return revision

    async def failed_runs(
        self, *, agent: str | None = None, code: str | None = None, past: int | None = None
    ) -> AsyncGenerator[tuple[RunTree, int]]:
        """Each run that has such a failure counting against it, and its position, latest failure first."""
        counting: dict[str, set[str]] = {}
        read_at: dict[str, int] = {}
        open_steps: set[str] = set()
        given = set()
        pattern = row_pattern(FAILURES, topic=code, agent=agent)
        async for row, position in self._bus.table.newest_first(pattern, past):
            address, tree = row_address(row), None
            if row.revision > read_at.get(address.run, 0):  # A row is judged only by facts that were read after it.
                tree, read_at[address.run] = await self.tree(address.run), row.revision
                counting[address.run] = {row_key(step.journal[-1]) for step in tree.failures}
                open_steps |= {step.token for step in tree.steps if step.is_open()}
            if row.key in counting[address.run]:
                if address.run not in given:
                    given.add(address.run)
                    tree = tree or await self.tree(address.run)
                    # A run with a later failure was on an earlier page.
                    if not (past and tree.failures and (await self._bus.table.get(_latest_key(tree))).revision >= past):
                        yield tree, position
            elif address.step not in open_steps:  # The row of an open step may be about to come true.
                await self._bus.table.remove(row.key)

    async def redrive(
        self, tree: RunTree, order: Order, *, agent: str | None, code: str | None, bulk: bool
    ) -> list[Step]:
        def wanted(step: Step) -> bool:
            # What a person rejected is reopened only by name: its run's, or its code's.
            spared = bulk and code is None and step.code == Rejected.__error_code__
            return agent in (None, step.agent) and code in (None, step.code) and not spared

        reopened = []
        for step in to_redrive(tree, wanted):
            if tree.catalog.agents[step.agent].contract.breaker:  # Whoever redrives takes the cause for mended.
                await circuit_of(self._bus.table, step.agent).change(lambda old: old.due_for_a_trial(self._log.now()))
            async with prune_lock.adding_to(self._bus, tree.root or step.cause):
                if (await self._log.append(_next_generation(step).draft(TO, Redriven(), order))).ours:
                    reopened.append(step)
            await self._bus.table.remove(row_key(step.journal[-1]))
        return reopened

    async def cancel(self, root: Fact, order: Order) -> int:
        """Cancel a run that is not over, and return how many of its steps were open.

        A cancellation spares what follows from an undo. If such a step has failed, cancelling again gives it up.
        """
        run, catalog = root.address.run, await self._registry.refresh()
        async with prune_lock.adding_to(self._bus, root):
            failures = (await self.tree(run)).failures if await self._log.is_cancelled(run) else []
            for step in failures:
                await stop_step(self._bus, _next_generation(step), order)
            return len(failures) + await cancel_run(self._bus, catalog, run, order)
