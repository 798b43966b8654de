"""What MCP and A2A share: the agents that opt in, and a call of one as it goes on."""

from __future__ import annotations

import importlib.util
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import NamedTuple

from handfast.contracts.contract import Contract, EventSpec
from handfast.contracts.exceptions import NotFound, RunFailed, UsageError, missing_extra
from handfast.coordinator.mesh import Mesh
from handfast.coordinator.run import Run
from handfast.coordinator.views.models import Answer
from handfast.core.entries import Wait
from handfast.core.run import RunTree
from handfast.core.step import Step
from handfast.engine.publisher import model_of
from handfast.gateway.roles import Principal


class NotInstalled(UsageError):
    """A protocol's extra is missing."""


def need_extra(feature: str, module: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise NotInstalled(missing_extra(feature, module))


class Exposed(NamedTuple):
    contract: Contract
    input: EventSpec
    """For a join, the whole of its trigger, since other agents read that too."""


async def exposed_agents(mesh: Mesh) -> dict[str, Exposed]:
    catalog = await mesh.registry.refresh()
    return {
        name: Exposed(contract, model_of(catalog, contract.input.name) if contract.join else contract.input)
        for name, contract in sorted(catalog.current().items())
        if contract.exposed
    }


async def exposed_agent(mesh: Mesh, name: str) -> Exposed:
    exposed, contract = await exposed_agents(mesh), mesh.registry.catalog.contract(name)
    if contract and (found := exposed.get(contract.name)):
        return found
    raise NotFound(f"no agent {name!r:.100} is exposed. An agent opts in with expose=True.")


class Standing(NamedTuple):
    """How a call stands. It has ended if it has an answer or a failure."""

    answer: Answer | None
    failure: RunFailed | None
    progress: str
    at: float

    @property
    def has_ended(self) -> bool:
        return bool(self.answer or self.failure)


async def standing_of(run: Run, tree: RunTree, caller: Principal) -> Standing:
    waits = {
        wait
        for step in tree.steps
        if step.is_open() and not (step.gathering and tree.join_of(step))
        for wait in _people_asked(step) or [tree.name_of(step)]
    }
    ended = sum(not step.is_open() for step in tree.steps)
    progress = f"steps ended: {ended}. Waiting for {', '.join(sorted(waits)[:10]) or 'its inputs'}"
    own = tree.called
    at = (own and not own.is_open() and own.ended_at) or tree.facts[-1].at
    try:
        return Standing(await run.answer_in(tree), None, progress, at)
    except RunFailed as failure:
        return Standing(None, caller.may_know(failure), progress, at)


def _people_asked(step: Step) -> list[str]:
    waits = [one.wait.entry for one in (step, *step.descendants) if one.wait and one.is_open()]
    return [f"a person in {wait.group}" for wait in waits if isinstance(wait, Wait) and wait.group]


async def standings(run: Run, caller: Principal) -> AsyncGenerator[Standing]:
    """After each change and at least every few seconds, until it has ended."""
    async with aclosing(run.trees()) as trees:
        async for tree in trees:
            yield (standing := await standing_of(run, tree, caller))
            if standing.has_ended:
                return
