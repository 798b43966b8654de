"""A flow's handler: starts each node that is ready, as a step of its own, and folds in how each one ends.

It can be run again at any time, since the steps that have ended answer from the log. So when it has only long waits
left it steps out of memory, and is run again when one of them ends.
"""

from __future__ import annotations

import asyncio
import contextlib
import json
import math
from collections import Counter
from typing import Any

import pydantic_core

from handfast.agents.context import Context
from handfast.contracts.errors import (
    AgentError,
    CallFailed,
    Failure,
    FlowError,
    InvalidOutput,
    RemoteFailure,
    Timeout,
    carry_over,
)
from handfast.contracts.events import Event, decode
from handfast.contracts.exceptions import InvalidEvent
from handfast.coordinator.views.models import PATH, Crossing, PathEntry
from handfast.core.journal import Suspended
from handfast.engine.calling import Terms
from handfast.engine.step_host import StepHost
from handfast.flows import templates
from handfast.flows.check.shapes import with_doubles
from handfast.flows.nodes.agent import AgentNode
from handfast.flows.nodes.loop import MOST_ITEMS, Loop
from handfast.flows.progress import Ending, Progress, Visit
from handfast.flows.templates import Lookup
from handfast.flows.versions import Version, model_of
from handfast.llm.host import Answered
from handfast.telemetry import metrics

IDLE_SECONDS = 10.0
_NODES_WITHOUT_A_BREAK = 200


class Walk:
    def __init__(self, version: Version, event: Event, context: Context) -> None:
        assert isinstance(context._host, StepHost)
        self._version, self._host = version, context._host
        given = with_doubles(event.model_extra, version.contract.input.accepts)
        self._deadline = self._host.began + (version.document.timeout or math.inf)
        self._progress = Progress(version.graph, {"input": given, "metadata": dict(context.metadata)})
        self._tasks: dict[asyncio.Task[Ending], Visit] = {}
        self._calls = Counter[Visit]()
        self._awaited: dict[str, tuple[Visit, str]] = {}
        """For each call that has not ended, its visit and the id of its step."""
        self._changed = asyncio.Event()

    async def run(self) -> Event:
        goes_on = False
        try:
            await self._walk()
            return decode(model_of(self._version.contract.outputs[0]), pydantic_core.to_json(self._progress.result()))
        except InvalidEvent as error:
            raise carry_over(error, InvalidOutput(f"the flow's output is {error}")) from None
        except (Suspended, asyncio.CancelledError):
            goes_on = True
            raise
        finally:
            if metrics.instruments and not goes_on:  # Only now, since each resumption crosses the earlier edges again.
                for passage in self._progress.passages:
                    for to in (to for to, taken, _ in passage.edges if taken):
                        metrics.instruments.edge(self._version.contract.name, passage.visit.node, to)
            visits = list(self._tasks.values())
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)
            if not ((own := asyncio.current_task()) and own.cancelling()):
                await self._record_path(visits)

    async def _walk(self) -> None:
        progress, in_a_row = self._progress, 0
        while progress.ready or self._tasks:
            self._changed.clear()
            for task in [task for task in self._tasks if task.done()]:
                progress.end(self._tasks.pop(task), task.result())
            while progress.ready:
                self._start(progress.ready.pop(0))
                if (in_a_row := in_a_row + 1) % _NODES_WITHOUT_A_BREAK == 0:
                    await asyncio.sleep(0)
                    if self._host.now() > self._deadline:
                        raise Timeout("the flow ran past its timeout")
            if self._tasks and not any(task.done() for task in self._tasks):
                await self._wait()

    def _start(self, visit: Visit) -> None:
        node = self._version.graph.nodes[visit.node]
        if node.is_step or isinstance(node, Loop):
            self._tasks[task := asyncio.create_task(self._visit(visit))] = visit
            task.add_done_callback(lambda _: self._changed.set())
            return
        try:
            ending = Ending(node.evaluate(self._progress.lookup(visit.node)))
        except AgentError as error:
            ending = Ending(failure=Failure.of(error))
        self._progress.end(visit, ending)

    async def _wait(self) -> None:
        awaited = Counter(visit for visit, _ in self._awaited.values())
        all_wait = all(awaited[visit] == self._calls[visit] > 0 for visit in self._tasks.values())
        is_long = all(self._version.step_of(visit.node).waits_long for visit in self._tasks.values())
        deadline = self._deadline
        if not (all_wait and (is_long or deadline <= self._host.now())):
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(max(min(IDLE_SECONDS, deadline - self._host.now()), 0.05)):
                    await self._changed.wait()
        if all_wait and not self._changed.is_set():
            raise Suspended([step for _, step in self._awaited.values()], deadline)

    async def _visit(self, visit: Visit) -> Ending:
        node, lookup = self._version.graph.nodes[visit.node], self._progress.lookup
        try:
            if not isinstance(node, Loop):
                return await self._step(visit, "", lookup(visit.node))
            items = templates.render(node.params.over, lookup(visit.node))
            if not isinstance(items, list) or len(items) > MOST_ITEMS:
                raise FlowError(f"a loop goes over a list of up to {MOST_ITEMS:,} items")
            return await self._loop(visit, node, items)
        except AgentError as error:
            return Ending(failure=Failure.of(error))

    async def _loop(self, visit: Visit, node: Loop, items: list[Any]) -> Ending:
        """After a failure no further item starts. The loop fails as its earliest failed item did."""
        outputs: list[Any] = [None] * len(items)
        todo, failures = iter(enumerate(items)), dict[int, Failure]()

        async def lane() -> None:
            for index, item in todo:
                if failures:
                    return
                lookup, body = self._progress.lookup(visit.node, item=item, index=index), node.params.do
                try:
                    outputs[index] = (
                        (await self._step(visit, f".{index}", lookup)).output if body.is_step else body.evaluate(lookup)
                    )
                except AgentError as error:
                    failures[index] = Failure.of(error)

        await asyncio.gather(*(lane() for _ in range(node.params.concurrency)))
        if failures:
            first = failures[index := min(failures)]
            return Ending(failure=first.prefixed(f"item {index}: "))
        return Ending(outputs)

    async def _step(self, visit: Visit, item: str, lookup: Lookup) -> Ending:
        version, key = self._version, f"{visit.node}.{visit.number}{item}"
        node, contract = version.step_of(visit.node), version.node_contract(visit.node)
        if isinstance(node, AgentNode):
            given = templates.render(node.params.input, lookup)
        else:
            found = (expression for expression, _ in templates.expressions(node.templates()))
            given = {expression: lookup(expression) for expression in found if not templates.outside(expression)}

        def note_waiting(step: str) -> None:
            self._awaited[key] = visit, step
            self._changed.set()

        terms = Terms(
            attributes={"flow": version.contract.digest, "node": visit.node, "visit": str(visit.number)},
            stands=lambda code: self._progress.handles(visit.node, code),  # A redrive must take the same error edge.
            on_waiting=note_waiting,
        )
        self._calls[visit] += 1
        try:
            sent = Answered(contract.input.type, pydantic_core.to_json(given))
            answered = await self._host.call(key, contract.name, sent, None, terms)
        except CallFailed as error:
            raise RemoteFailure(Failure.of_called_agent(error)) from None
        except InvalidEvent as error:
            raise FlowError(str(error)) from None
        finally:
            self._calls[visit] -= 1
            self._awaited.pop(key, None)
        if answered is None:
            return Ending()
        schema = next(spec.accepts for spec in contract.outputs if spec.name == answered.type.name)
        return Ending(with_doubles(json.loads(answered.data), schema), answered.type.name)

    async def _record_path(self, open_visits: list[Visit]) -> None:
        path = [
            PathEntry(
                node=one.visit.node,
                status="failed" if one.ending.failure else "completed",
                code=one.ending.failure.code if one.ending.failure else None,
                edges=[Crossing(to=to, taken=taken, why=why) for to, taken, why in one.edges],
            )
            for one in self._progress.passages
        ] + [PathEntry(node=visit.node, status="waiting") for visit in open_visits]
        data = pydantic_core.to_json(path)
        await self._host.keep(f"\0path {self._host.attempt_id} {len(self._progress.passages)}", data, PATH)
