"""A handle on one run: wait for its result, add to it, read it."""

from __future__ import annotations

import asyncio
import contextlib
import json
import time
from collections import Counter
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import TYPE_CHECKING, Any

from handfast.bus.log import Notice
from handfast.contracts.declarations import Duration, as_seconds, spoken
from handfast.contracts.errors import AgentError, Failure, storable
from handfast.contracts.events import E, Event, EventType, type_of
from handfast.contracts.exceptions import NotFound, Refusal, RunFailed, UsageError
from handfast.coordinator import prune_lock
from handfast.coordinator.views.audit import Audit, AuditRow
from handfast.coordinator.views.description import Description, metadata_of
from handfast.coordinator.views.models import Answer, EventView, RunView, StepDetail, Text, parsed
from handfast.coordinator.watching import watch
from handfast.core.facts import ASK, LATER, OUT, REPLY, ROOT, STOP, Address, Fact, digest, matching, run_token
from handfast.core.journal import Order
from handfast.core.run import Tree
from handfast.engine import spans
from handfast.engine.outcomes import body, failure_of
from handfast.llm.budget import budget_of

if TYPE_CHECKING:
    from handfast.coordinator.mesh import Mesh

_LONGEST_QUIET = 5.0
_FEWEST_DIGITS = 12


class Run:
    def __init__(self, mesh: Mesh, run_id: str, root: Fact | None = None, *, unhandled: bool = False) -> None:
        self.id = run_id
        self.unhandled = unhandled
        """Whether `publish` found that no agent is subscribed to the event."""
        self._mesh, self._log, self._token = mesh, mesh.bus.log, run_token(run_id)
        self._root = root

    @property
    def run_id(self) -> str:
        return self.id

    def __repr__(self) -> str:
        return f"<run {self.id!r}>"

    async def result(self, model: type[E], timeout: Duration | None = None) -> E:
        """The run's first event of this type.

        Raises RunFailed as soon as it can no longer come, and TimeoutError at the timeout. The run goes on regardless.
        """
        fact = await self._first(type_of(model).name, timeout)
        try:
            return await self._mesh.reader.event(fact, model)
        except AgentError as error:
            raise Failure.of(error).as_run_failed(self.id) from None

    async def result_json(self, event_type: str, timeout: Duration | None = None) -> Any:
        """Like `result`, for callers that have no model: the data as its producer wrote it."""
        return json.loads(await self._log.data(await self._first(event_type, timeout)))

    async def publish(self, event: Event, *, key: str) -> None:
        """Add a later business event to the run, once for each key. Raises RunConflict if the key was another's."""
        await self._add(*await self._mesh.publisher.encode(event), key, type(event))

    async def publish_json(
        self, event_type: str, data: bytes, *, key: str, version: int | None = None, by: str | None = None
    ) -> None:
        """Like `publish`, for callers that have no model."""
        await self._add(await self._mesh.publisher.check_json(event_type, data, version), data, key, by=by)

    async def _add(
        self, sent: EventType, data: bytes, key: str, model: type[Event] | None = None, by: str | None = None
    ) -> None:
        if not isinstance(key, str):
            raise UsageError(f"key={key!r} must be text.")
        root = await self._first_fact()
        if await self._log.is_cancelled(self._token):
            raise Refusal(f"run {self.id!r:.200} was cancelled, and takes no more events.")
        address = Address(self._token, OUT, LATER, digest(root.address.step, LATER, key), sent.name)
        attributes = root.heritage() | ({"publishedby": storable(by, 200)} if by else {})
        async with prune_lock.adding_to(self._mesh.bus, root):
            with spans.sending(self._token, sent.name, self.id, root):
                await self._mesh.publisher.store(address, sent, data, attributes, f"the key {key!r:.200}", model)

    async def answer(self, timeout: Duration | None = None) -> Answer:
        """For a run that began with `mesh.call`: what the agent returned, as JSON. Raises as `result` does."""
        limit = None if timeout is None else as_seconds(timeout)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(limit), aclosing(self.trees()) as trees:
                async for tree in trees:
                    if answer := await self.answer_in(tree):
                        return answer
        if answer := await self.answer_in(await self.tree()):
            return answer
        raise TimeoutError(f"run {self.id!r:.200} has no answer after {spoken(limit or 0)}, and goes on")

    async def answer_in(self, tree: Tree) -> Answer | None:
        """None while it can still come."""
        if not (tree.root and "called" in tree.root.attributes):
            raise UsageError(f"run {self.id!r:.200} did not begin with a call. Name the type of event to wait for.")
        step = tree.called
        if step and step.outcome and step.failed:
            failure = await failure_of(self._log, step.outcome)
            raise failure.as_run_failed(self.id, step.agent)
        if step and (outcome := step.outcome):
            label = outcome.address.label if outcome.address.holds_event else None
            return Answer(type=label, data=parsed(await self._log.data(outcome)))
        if step is None or step.stopped:
            await self._raise_if_cancelled(tree)
            raise RunFailed(self.id, "UNHANDLED", f"the call did not reach {tree.root.attributes['called']}")
        return None

    async def show(self, *, data: bool = True) -> RunView:
        """Its status, steps and events. With `data=False`, the events' data is not fetched."""
        return await (await self._description(await self.tree())).whole(data=data)

    async def step(self, step_id: str) -> StepDetail:
        """What one step, and those that were taken for it, received and produced."""
        return await Description(self._mesh.bus, await self.tree(), Counter()).detail(step_id)

    async def audit(self, *, verify: bool = False) -> list[AuditRow]:
        return await Audit(self._log, verify).of_run(await self.tree())

    async def published_by(self) -> str | None:
        """Whom a gateway authenticated when the run began."""
        return (await self._first_fact()).attributes.get("publishedby")

    async def metadata(self) -> dict[str, Any]:
        return await metadata_of(self._log, await self._first_fact())

    async def stored(self, sha256: str) -> bytes:
        """The very bytes that a hash in the audit trail was taken of."""
        wanted, facts = sha256.lower(), (await self.tree()).facts
        found = {digits: fact for fact in facts if (digits := fact.attributes.get("datasha256", "")).startswith(wanted)}
        if len(found) != 1 or len(wanted) < _FEWEST_DIGITS:
            raise NotFound(
                f"run {self.id!r:.200} has no one hash that begins so. Give {_FEWEST_DIGITS} digits or more."
            )
        return await self._log.data(found.popitem()[1])

    async def _first_fact(self) -> Fact:
        """Without reading the whole run."""
        if self._root:
            return self._root
        facts, _ = await self._log.read(matching(self._token, agent=ROOT))
        if (root := Tree(facts, self._mesh.registry.catalog).root) is None:
            raise self._not_found()
        return root

    async def _description(self, tree: Tree) -> Description:
        return Description(self._mesh.bus, tree, await self._mesh.replicas() if tree.status == "waiting" else Counter())

    async def watch(self) -> AsyncGenerator[EventView | Text]:
        """The run's events, earlier ones first, and what its models are saying now. It ends when no step is open."""
        async with aclosing(watch(self._mesh.bus, self._token, self.tree)) as changes:
            async for change in changes:
                if not isinstance(change, Tree):
                    yield change

    async def trees(self) -> AsyncGenerator[Tree]:
        """The run after each change and at least every few seconds, until no step is open."""
        async with aclosing(watch(self._mesh.bus, self._token, self.tree, data=False)) as changes:
            async for change in changes:
                if isinstance(change, Tree):
                    yield change

    async def follow(self, *, data: bool = True) -> AsyncGenerator[EventView | Text | RunView]:
        """As `watch`, and the run's view, without data, after each change and at least every few seconds."""
        async with aclosing(watch(self._mesh.bus, self._token, self.tree, data=data)) as changes:
            async for change in changes:
                if not isinstance(change, Tree):
                    yield change
                    continue
                began = time.monotonic()
                view = await (await self._description(change)).whole(data=False)
                cost = time.monotonic() - began
                yield view
                if view.status == "waiting":  # A long, busy run must not keep its reader busy too.
                    await asyncio.sleep(min(cost * 3, _LONGEST_QUIET))

    async def add_tokens(self, tokens: int) -> None:
        """Raise the run's token budget, as before retrying a step that failed with BUDGET_EXCEEDED."""
        root = (await self.tree()).root
        if type(tokens) is not int or tokens < 1:
            raise UsageError("the tokens to add must be a whole number, 1 or more.")
        if not (root and "tokenbudget" in root.attributes):
            raise UsageError(f"run {self.id!r:.200} has no token budget to add to.")
        purse = budget_of(self._mesh.bus.table, self._token)
        await purse.change(lambda old: old.model_copy(update={"added": old.added + tokens}))

    async def tree(self) -> Tree:
        facts, _ = await self._log.read(matching(self._token))
        tree = Tree(facts, await self._mesh.registry.refresh())
        if tree.root is None:
            raise self._not_found()
        return tree

    def _not_found(self) -> NotFound:
        return NotFound(f"there is no run {self.id!r:.200}. `handfast runs` lists them.")

    async def _first(self, event_type: str, timeout: Duration | None) -> Fact:
        limit = None if timeout is None else as_seconds(timeout)
        try:
            async with asyncio.timeout(limit):
                return await self._await_first(event_type)
        except TimeoutError:
            pass
        # A result that is already there is returned however short the timeout was.
        facts: list[Fact] = []
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(1):
                facts = (await self._log.read(matching(self._token))).facts
        if fact := self._result_among(facts, event_type):
            return fact
        raise TimeoutError(f"run {self.id!r:.200} has no {event_type} after {spoken(limit or 0)}, and goes on")

    def _result_among(self, facts: list[Fact], event_type: str) -> Fact | None:
        alike = [fact for fact in facts if fact.address.label == event_type and fact.address.kind in (OUT, REPLY)]
        alike = [fact for fact in alike if not fact.is_foreign]
        if any(fact.address.kind == REPLY for fact in alike):  # Only the answer to a call from outside counts.
            shown = Tree(facts, self._mesh.registry.catalog).shown
            alike = [fact for fact in alike if fact.address.step in shown]
        return next(iter(alike), None)

    async def _await_first(self, event_type: str) -> Fact:
        """Notices only say when to look. What is read from the log decides."""
        facts = [self._root] if self._root else []
        results: list[Notice] = []
        news, connection = asyncio.Event(), self._mesh.bus.connection

        def hear(notice: Notice) -> None:
            address = notice.address
            if (address.kind, address.label) == (OUT, event_type):
                results.append(notice)
            answers = address.kind == REPLY and facts and facts[0].address.kind == ASK
            cuts = address.kind == STOP or (address.kind == OUT and self._may_cut_the_way(address, event_type))
            if results or answers or cuts or not facts:
                news.set()

        hearing = await self._mesh.eagerness.hearing(self._token)
        must_read = not (self._root and hearing.has_all_since(self._root) and self._is_on_its_way(event_type))
        hearing.pass_to(hear)
        connection.on_reconnect.append(news.set)
        try:
            while True:
                epoch = connection.epoch
                if must_read:
                    news.clear()
                    facts = (await self._log.read(matching(self._token), facts)).facts
                    if found := self._result_among(facts, event_type):
                        return found
                    await self._raise_unless_it_can_come(facts, event_type)
                must_read = True
                timer = asyncio.get_running_loop().call_later(_LONGEST_QUIET, news.set)
                await news.wait()
                timer.cancel()
                # Unless the link dropped, no notice was missed, and the first result heard of is the first.
                first = results[0] if results and epoch == connection.epoch else None
                if first and (stored := await self._log.get(first.address, first.seq)) and not stored.is_foreign:
                    return stored
                results.clear()
        finally:
            connection.on_reconnect.remove(news.set)
            await hearing.stop()

    def _is_on_its_way(self, event_type: str) -> bool:
        """Whether the run's first event alone shows that the result is not there yet, and can come."""
        assert self._root
        catalog, first = self._mesh.registry.catalog, self._root.address.label
        return not self.unhandled and first != event_type and event_type in catalog.reach(frozenset([first]))

    async def _raise_unless_it_can_come(self, facts: list[Fact], event_type: str) -> None:
        if not facts:
            raise self._not_found()
        if not Tree(facts, await self._mesh.registry.current()).can_still_come(event_type):
            await self._raise_if_lost(Tree(facts, await self._mesh.registry.refresh()), event_type)

    def _may_cut_the_way(self, outcome: Address, event_type: str) -> bool:
        """Whether an outcome leads nowhere near the result, though its step might have been the last hope."""
        catalog = self._mesh.registry.catalog
        if event_type in catalog.reach(frozenset([outcome.label])):
            return False
        if event_type in catalog.reach(catalog.writes(outcome.agent)):
            return True
        return self._root is None or event_type not in catalog.reach(frozenset([self._root.address.label]))

    async def _raise_if_lost(self, tree: Tree, event_type: str) -> None:
        if tree.can_still_come(event_type):
            return
        await self._raise_if_cancelled(tree)
        if tree.status == "unhandled" and tree.root:
            raise RunFailed(self.id, "UNHANDLED", f"no agent was subscribed to {tree.root.address.label}")
        # The failure nearest to the result explains it best.
        blocking = [step for step in tree.steps if step.failed and event_type in tree.leads_to(step)] or tree.failures
        if not blocking:
            raise RunFailed(self.id, "NO_RESULT", f"no step that is still open can lead to {event_type}")
        outcome = max((step.journal[-1] for step in blocking), key=lambda fact: fact.seq)
        failure = await failure_of(self._log, outcome)
        raise failure.as_run_failed(self.id, outcome.address.agent)

    async def _raise_if_cancelled(self, tree: Tree) -> None:
        if tree.cancellation:
            order = await body(self._log, tree.cancellation, Order)
            raise RunFailed(
                self.id, "CANCELLED", f"{order.by} cancelled it" + (f": {order.reason}" if order.reason else "")
            )
