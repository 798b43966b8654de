"""Begins one agent's undos in the runs that are cancelled, each when its turn has come.

Every agent that has an undo receives every cancellation, and keeps the delivery until it has begun its last undo in
that run. So no team depends on the canceller, or on another team's service, to be told.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable

from handfast.bus.follow import LiveView
from handfast.bus.log import Log
from handfast.bus.pull import Delivery, Later
from handfast.contracts.errors import AgentError, storable
from handfast.contracts.exceptions import InvalidEvent
from handfast.core.entries import Request, Stopped
from handfast.core.facts import NOTE, matching
from handfast.core.run import RunTree
from handfast.core.undo import Doubt, Plan, Undoing, draft_undo
from handfast.registry.store import Registry

RUNS_AT_ONCE = 256
_LONGEST_QUIET = 5.0
_QUIET_WHEN_CROWDED = 0.5
_LONGEST_DELAY = 30.0
_LONGEST_OBSTACLE = 500
_DOUBTS: dict[Doubt, str] = {
    "cut off": "the step ended without an answer, so nobody knows whether it had its effect.",
    "done by another": "a fallback or a person did the step's work, and this undo may not fit what they did.",
    "begun before its fallback": "a fallback did the step's work, but an earlier attempt may have had its effect too.",
}
_ADVICE = "See what the run's other undos cover, take the rest back by hand, and then give the result null."

Input = Callable[[RunTree, Undoing, Request], Awaitable[bytes]]
"""Returns the data that an undo is given, and names its type in the request. Raises an AgentError or InvalidEvent."""


class Undos:
    def __init__(self, log: Log, registry: Registry, agent: str, input_of: Input) -> None:
        self._log, self._registry, self._agent, self._input_of = log, registry, agent, input_of
        self._views: set[LiveView] = set()
        self._is_stopping = False

    async def on_cancellation(self, delivery: Delivery) -> Later | None:
        cancellation = delivery.fact
        if not isinstance(cancellation.entry, Stopped):
            return None
        run = matching(cancellation.address.run)
        with LiveView(self._log, run, lambda new: new.kind != NOTE or new.verb == "released") as view:
            self._views.add(view)
            try:
                return await self._follow(view, cancellation.at)
            finally:
                self._views.discard(view)

    async def _follow(self, view: LiveView, cancelled_at: float) -> Later | None:
        """Return None once the agent can have no further undo to begin in the run."""
        plan, to_begin = None, set[str]()
        while True:
            await view.refresh()
            tree = view.tree(await self._registry.current())
            if plan is None or not plan.holds_for(tree):
                await view.pace()
                await view.sync()  # A step that is missing from the plan would be undone out of its turn.
                plan = Plan(tree := view.tree(self._registry.catalog))
                own = (one for one in plan.undoings if one.step.agent == self._agent)
                to_begin = {one.id for one in own if not (one.undo or one.is_abandoned)}
            for undoing in [one for one in plan.due() if one.id in to_begin]:
                await self._begin(tree, undoing)
                to_begin.remove(undoing.id)
            if not to_begin and (plan.is_final or all(step.agent != self._agent for step in tree.all_steps)):
                return None
            is_crowded = len(self._views) > RUNS_AT_ONCE // 2
            if not self._is_stopping:
                await view.wait(_QUIET_WHEN_CROWDED if is_crowded else _LONGEST_QUIET)
            if self._is_stopping:
                return Later(0)
            if view.is_stale and is_crowded:  # A run that waits for a person makes room for the others.
                return Later(min((self._log.now() - cancelled_at) / 4, _LONGEST_DELAY))
            if view.is_stale:  # Another replica may have had this delivery too.
                plan = None

    async def _begin(self, tree: RunTree, undoing: Undoing) -> None:
        cause = undoing.step.cause
        request, data = Request(type=cause.event_type, version=cause.event_version), b"{}"
        try:
            data = await self._input_of(tree, undoing, request)
            self._log.check_size(len(data))
        except (AgentError, InvalidEvent) as error:
            data, request.obstacle = b"{}", storable(f"its input cannot be worked out: {error}", _LONGEST_OBSTACLE)
        if undoing.doubt:
            request.obstacle = f"{_DOUBTS[undoing.doubt]} {_ADVICE}"
        await self._log.append(draft_undo(undoing, request, data))

    async def stop_waiting(self) -> None:
        self._is_stopping = True
        for view in self._views:
            view.wake()
        await asyncio.sleep(0)
