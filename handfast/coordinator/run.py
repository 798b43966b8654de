"""A handle on one run: wait for its result, add to it, read it."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import Any, NoReturn, Protocol

from handfast.bus.client import Bus
from handfast.bus.follow import EarlyViews, LiveView
from handfast.contracts import jsontext
from handfast.contracts.converters import spec_for_reading
from handfast.contracts.declarations import Duration, as_seconds, spoken
from handfast.contracts.errors import AgentError, Failure, storable
from handfast.contracts.events import E, Event, EventType, type_of
from handfast.contracts.exceptions import NotFound, Refusal, RunFailed, UsageError
from handfast.contracts.ids import LONGEST_ID, too_long
from handfast.coordinator import prune_lock
from handfast.coordinator.answers import consequences_of, direct_answer, may_yet_be_gathered
from handfast.coordinator.views.audit import Audit, AuditRow
from handfast.coordinator.views.description import Description, event_view, metadata_of
from handfast.coordinator.views.models import Answer, EventView, RunView, StepDetail, Text, parsed
from handfast.core.bodies import Order
from handfast.core.entries import Fact, Output
from handfast.core.facts import ASK, LATER, OUT, REPLY, ROOT, STOP, Address, digest, matching, run_token
from handfast.core.run import RunTree
from handfast.core.step import Step
from handfast.core.undo import is_at_rest, is_void
from handfast.core.uses import Use
from handfast.engine import spans
from handfast.engine.publisher import Publisher
from handfast.llm.budget import budget_of
from handfast.registry.reader import Reader
from handfast.registry.store import Registry

_LONGEST_QUIET = 5.0
_LONGEST_QUIET_FOR_A_WATCHER = 2.0
_MOST_UNREAD_TEXTS = 10_000
_FEWEST_DIGITS = 12


class Connected(Protocol):
    """The parts of a `Mesh` that a run's handle uses."""

    bus: Bus
    registry: Registry
    reader: Reader
    publisher: Publisher
    early_views: EarlyViews

    async def replicas(self) -> Counter[str]: ...


class Run:
    """A handle on one run, with which a client waits for its result, adds events to it and reads it.

    `Mesh.publish`, `Mesh.call` and `Mesh.run` return one. The run itself is in the log, and goes on without the handle.
    """

    def __init__(
        self,
        mesh: Connected,
        run_id: str,
        root: Fact | None = None,
        *,
        unhandled: bool = False,
        later: Fact | None = None,
    ) -> None:
        """`later` is an event that was added to the run. The results are then those that follow from it."""
        self.id = run_id
        """This is the id that the run was published with."""
        self._later = later
        self.unhandled = unhandled
        """Whether `publish` found that no agent is subscribed to the event."""
        self._mesh, self._log, self._token = mesh, mesh.bus.log, run_token(run_id)
        self._root, self._was_asked = root, False

    @property
    def run_id(self) -> str:
        """This is another name for `id`."""
        return self.id

    def __repr__(self) -> str:
        return f"<run {self.id!r}>"

    async def result(self, model: type[E], timeout: Duration | None = None) -> E:
        """Wait for the first event of this type that follows from the event that was published for this handle.

        Raises RunFailed as soon as it can no longer come, and TimeoutError at the timeout. The run goes on regardless.
        """
        mesh, event_type = self._mesh, type_of(model).name
        if root := self._root:  # The gate protects the read while the run is on its way.
            self._register(model, root.output.called if root.address.kind == ASK else "")
        fact = await self._first(event_type, timeout)
        if not root:
            self._register(model, "" if fact.is_event else fact.address.agent)
        try:
            event = await mesh.reader.event(fact, model)
            await mesh.reader.refuse_a_lossy_read(fact, model, mesh.publisher.name)
        except AgentError as error:
            raise Failure.of(error).as_run_failed(self.id) from None
        await mesh.registry.uses.settle()
        return event

    def _register(self, model: type[Event], called: str) -> None:
        """`called` is the log name of the agent that the run began by calling, whose answer no subscriber sees."""
        registry, publisher = self._mesh.registry, self._mesh.publisher

        def use() -> Use:
            spec, agent = spec_for_reading(model), registry.catalog.agents.get(called)
            callee = called if agent and any(one.name == spec.name for one in agent.contract.outputs) else ""
            return Use(kind="reads", user=publisher.name, program=publisher.program, callee=callee, reads=(spec,))

        registry.uses.note((called, model), use)

    async def result_json(self, event_type: str, timeout: Duration | None = None) -> Any:
        """Like `result`, for callers that have no model: the data as its producer wrote it."""
        return jsontext.loads(await self._log.data(await self._first(event_type, timeout)))

    async def publish(self, event: Event, *, key: str) -> Run:
        """Add a later business event to the run, once for each key. Raises RunConflict if the key was another's.

        The `result` of the handle that is returned is the answer to this event.
        """
        return await self._add(*await self._mesh.publisher.encode(event), key, type(event))

    async def publish_json(
        self, event_type: str, data: bytes, *, key: str, version: int | None = None, by: str | None = None
    ) -> Run:
        """Like `publish`, for callers that have no model."""
        return await self._add(*await self._mesh.publisher.accept_json(event_type, data, version), key, by=by)

    async def _add(
        self, sent: EventType, data: bytes, key: str, model: type[Event] | None = None, by: str | None = None
    ) -> Run:
        if not isinstance(key, str):
            raise UsageError(f"key={key!r} must be text.")
        root = await self.root()
        if await self._log.is_cancelled(self._token):
            raise Refusal(f"run {self.id!r:.200} was cancelled, and takes no more events.")
        address = Address(self._token, OUT, LATER, digest(root.address.step, LATER, key), sent.name)
        if len(key) > LONGEST_ID and not await self._log.addresses(address.journal):  # A stored key may be longer.
            raise too_long("the key", key)
        entry = Output(type=sent.name, version=sent.version, published_by=storable(by or "", 200))
        attributes = root.child_attributes()
        async with prune_lock.adding_to(self._mesh.bus, root):
            with spans.sending(self._token, sent.name, self.id, root):
                stored = await self._mesh.publisher.store(
                    address, entry, data, attributes, f"the key {key!r:.200}", model
                )
        return Run(self._mesh, self.id, root, later=stored.fact)

    async def answer(self, timeout: Duration | None = None) -> Answer:
        """Wait for the answer to a run that began with `mesh.call`, as JSON. Raises as `result` does."""
        limit = None if timeout is None else as_seconds(timeout)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(limit), aclosing(self.trees()) as trees:
                async for tree in trees:
                    if answer := await self.answer_in(tree):
                        return answer
        if answer := await self.answer_in(await self.tree()):
            return answer
        raise TimeoutError(f"run {self.id!r:.200} has no answer after {spoken(limit or 0)}, and goes on")

    async def answer_in(self, tree: RunTree) -> Answer | None:
        """None while it can still come."""
        if not (tree.root and tree.root.output.called):
            raise UsageError(f"run {self.id!r:.200} did not begin with a call. Name the type of event to wait for.")
        step = tree.called
        if step and step.outcome and step.failed:
            failure = await self._log.failure(step.outcome)
            raise failure.as_run_failed(self.id, tree.name_of(step))
        if step and (outcome := step.outcome):
            if is_void(tree, outcome):
                await self._raise_if_cancelled(tree)
            return Answer(type=outcome.event_type or None, data=parsed(await self._log.data(outcome)))
        if step is None or step.stopped:
            await self._raise_if_cancelled(tree)
            raise RunFailed(
                self.id, "UNHANDLED", f"the call did not reach {tree.catalog.name_of(tree.root.output.called)}"
            )
        return None

    async def show(self, *, data: bool = True) -> RunView:
        """Return its status, steps and events. With `data=False`, the events' data is not fetched."""
        return await (await self._description(await self.tree())).whole(data=data)

    async def step(self, step_id: str) -> StepDetail:
        """Return what one step, and those that were taken for it, received and produced."""
        return await Description(self._mesh.bus, self._mesh.reader, await self.tree(), Counter()).detail(step_id)

    async def audit(self, *, verify: bool = False) -> list[AuditRow]:
        """Return the run's audit trail. With `verify`, each hash is worked out again from the stored data."""
        return await Audit(self._log, verify).of_run(await self.tree())

    async def published_by(self) -> str | None:
        """Return the name that a gateway authenticated when the run began."""
        return (await self.root()).output.published_by or None

    async def metadata(self) -> dict[str, Any]:
        """Return the metadata that the run was published with."""
        return await metadata_of(self._log, await self.root())

    async def stored(self, sha256: str) -> bytes:
        """Return the bytes that a hash in the audit trail was taken of."""
        wanted, facts = sha256.lower(), (await self.tree()).facts
        found = {fact.sha256: fact for fact in facts if fact.sha256.startswith(wanted)}
        if len(found) != 1 or len(wanted) < _FEWEST_DIGITS:
            raise NotFound(
                f"the hash prefix matches no data in run {self.id!r:.200}, or more than one item. "
                f"Give {_FEWEST_DIGITS} digits or more."
            )
        return await self._log.data(found.popitem()[1])

    async def root(self) -> Fact:
        """Return the run's first fact, without reading the whole run."""
        if self._root:
            return self._root
        facts, _ = await self._log.read(matching(self._token, agent=ROOT))
        if (root := RunTree(facts, self._mesh.registry.catalog).root) is None:
            raise self._not_found()
        return root

    async def _description(self, tree: RunTree) -> Description:
        return Description(
            self._mesh.bus,
            self._mesh.reader,
            tree,
            Counter() if is_at_rest(tree) else await self._mesh.replicas(),
        )

    async def watch(self) -> AsyncGenerator[EventView | Text]:
        """Yield the run's events, earlier ones first, and what language models are saying, until no step is open."""
        async with aclosing(self._changes(data=True)) as changes:
            async for change in changes:
                if not isinstance(change, RunTree):
                    yield change

    async def trees(self) -> AsyncGenerator[RunTree]:
        """Yield the run after each change and at least every few seconds, until no step is open."""
        async with aclosing(self._changes(data=False)) as changes:
            async for change in changes:
                if isinstance(change, RunTree):
                    yield change

    async def follow(self, *, data: bool = True) -> AsyncGenerator[EventView | Text | RunView]:
        """Yield what `watch` does, and the run's view without data after each change and at least every few seconds."""
        view: RunView | None = None
        described, described_at = None, 0.0
        async with aclosing(self._changes(data=data)) as changes:
            async for change in changes:
                if not isinstance(change, RunTree):
                    yield change
                    continue
                description, began = await self._description(change), time.monotonic()
                # A breaker, a rate limit or a line can change what a step waits for, though the run has no new fact.
                agents = {step.agent for step in view.steps if step.status == "waiting"} if view else set[str]()
                contracts = filter(None, map(change.catalog.contract, agents))
                is_limited = any(one.breaker or one.rate_limit or one.has_a_line for one in contracts)
                standing = len(change.facts), change.catalog.revision, description.alive
                if view and standing == described and not is_limited:
                    yield _aged(view, began - described_at)
                    continue
                view, described, described_at = await description.whole(data=False), standing, began
                cost = time.monotonic() - began
                yield view
                if view.waiting_on:  # A long, busy run must not keep its reader busy too.
                    await asyncio.sleep(min(cost * 3, _LONGEST_QUIET))

    async def _changes(self, *, data: bool) -> AsyncGenerator[EventView | Text | RunTree]:
        """Yield each piece of text and each event once, and then the tree whenever it may have changed."""
        texts: list[Text] = []
        given, size = set[str](), -1

        def hear(agent: str, step: str, text: str) -> None:
            if len(texts) < _MOST_UNREAD_TEXTS:
                texts.append(Text(agent=self._mesh.registry.catalog.name_of(agent), step=step, text=text))
            view.wake()

        with LiveView(self._log, matching(self._token)) as view, contextlib.ExitStack() as stack:
            stack.callback(self._log.watch_text(self._token, hear).stop)
            while True:
                was_quiet, heard, texts[:] = view.may_lack_facts, texts[:], []
                for text in heard:
                    yield text
                if was_quiet or len(view) != size:
                    await view.pace()
                    tree = await self._tree_in(view)
                    is_over = is_at_rest(tree) and is_at_rest(tree := await self._tree_in(view, sure=True))
                    has_grown, size = len(view) != size, len(view)
                    for event_id, fact in list(tree.shown.items()) if has_grown else ():
                        if event_id not in given:
                            given.add(event_id)
                            yield await event_view(self._log, tree.catalog, fact, with_data=data)
                    for text in texts if is_over else ():
                        yield text
                    yield tree
                    if is_over:
                        return
                await view.wait(_LONGEST_QUIET_FOR_A_WATCHER)

    async def _tree_in(self, view: LiveView, *, sure: bool = False) -> RunTree:
        """With `sure`, the log and the registry are asked, so that what is missing from the tree does not exist."""
        registry = self._mesh.registry
        await (view.sync() if sure else view.refresh())
        tree = view.tree(await (registry.refresh() if sure else registry.current()))
        if tree.root is None:
            raise self._not_found()
        return tree

    async def add_tokens(self, tokens: int) -> None:
        """Raise the run's token budget, as before retrying a step that failed with BUDGET_EXCEEDED."""
        root = await self.root()
        if type(tokens) is not int or tokens < 1:
            raise UsageError("the tokens to add must be a whole number, 1 or more.")
        if root.token_budget is None:
            raise UsageError(f"run {self.id!r:.200} has no token budget to add to.")
        budget = budget_of(self._mesh.bus.table, self._token)
        await budget.change(lambda old: old.model_copy(update={"added": old.added + tokens}))

    async def tree(self) -> RunTree:
        facts, _ = await self._log.read(matching(self._token))
        tree = RunTree(facts, await self._mesh.registry.refresh())
        if tree.root is None:
            raise self._not_found()
        return tree

    def _not_found(self) -> NotFound:
        return NotFound(f"there is no run {self.id!r:.200}. `handfast runs` lists them.")

    async def _first(self, event_type: str, timeout: Duration | None) -> Fact:
        limit, began = None if timeout is None else as_seconds(timeout), time.monotonic()
        view = self._claim_view(event_type)
        try:
            view.wakes_on = _is_an_end if self._later else self._what_matters_for(event_type)
            patience = _LONGEST_QUIET if limit is None else min(limit, _LONGEST_QUIET)
            if self._later:
                fact = await direct_answer(
                    self._later, event_type, view, self._log, self._mesh.registry.catalog, patience
                )
            else:
                fact = await self._hear_first(view, event_type, patience)
            if fact:
                return fact
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(None if limit is None else began + limit - time.monotonic()):
                    return await self._find_first(view, event_type)
        finally:
            self._mesh.early_views.release(view)
        # A result that is already there, or that can no longer come, is reported however short the timeout was.
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(1):
                if fact := await self._result_or_failure(await self.tree(), event_type):
                    return fact
        raise TimeoutError(f"run {self.id!r:.200} has no {event_type} after {spoken(limit or 0)}, and goes on")

    def _what_matters_for(self, event_type: str) -> Callable[[Address], bool]:
        """Return a test of whether a new fact may be the result, or may mean that the result cannot come."""
        harmless: set[tuple[str, str, int]] = set()

        def matters(address: Address) -> bool:
            if address.kind != OUT:
                return address.kind == STOP or (address.kind == REPLY and not (self._root and self._root.is_event))
            if address.label == event_type:
                return True
            if (key := (address.agent, address.label, self._mesh.registry.catalog.revision)) in harmless:
                return False
            if self._may_cut_the_way(address, event_type):
                return True
            harmless.add(key)
            return False

        return matters

    async def _hear_first(self, view: LiveView, event_type: str, patience: float) -> Fact | None:
        """If the view has listened since before the run began, take the result from its notification, with no read."""
        if not self._root or view.may_lack_facts or not self._is_on_its_way(event_type):
            return None
        if not (view.heard and any(view.wakes_on(heard.address) for heard in view.heard)):
            await view.wait(patience)
        for heard in view.heard:
            if heard.address.label == event_type and heard.address.kind == OUT:
                if view.may_lack_facts or (fact := heard.fact()).is_malformed:
                    return None
                return fact if fact.ancestor(self._root.address.label) in (None, self._root.event_id) else None
        return None

    async def _find_first(self, view: LiveView, event_type: str) -> Fact:
        view.listen()
        if self._root:
            view.add(self._root)
        while True:
            try:
                fact = await self._result_or_failure(await self._tree_in(view), event_type)
            except RunFailed:
                fact = await self._result_or_failure(await self._tree_in(view, sure=True), event_type)
            if fact:
                return fact
            await view.wait(_LONGEST_QUIET)
            await view.pace()

    def _claim_view(self, event_type: str) -> LiveView:
        """The first result that a program asks of a run is probably the one that it will ask of the next."""
        first = self._root.address.label if self._root and not (self._was_asked or self._later) else None
        self._was_asked = True
        is_certain = first and self._mesh.registry.catalog.comes_unless_a_step_fails(event_type, first)
        return self._mesh.early_views.claim(self._token, first, event_type if is_certain else "*")

    def _is_on_its_way(self, event_type: str) -> bool:
        """Return whether the run's first event alone shows that the result is not there yet, and can come."""
        assert self._root
        catalog, first = self._mesh.registry.catalog, self._root.address.label
        return not self.unhandled and first != event_type and event_type in catalog.reach(frozenset([first]))

    def _may_cut_the_way(self, outcome: Address, event_type: str) -> bool:
        """Return whether an outcome leads nowhere near the result, though its step might have been the last hope."""
        catalog = self._mesh.registry.catalog
        if event_type in catalog.reach(frozenset([outcome.label])):
            return False
        if event_type in catalog.reach(catalog.writes(outcome.agent)):
            return True
        return self._root is None or event_type not in catalog.reach(frozenset([self._root.address.label]))

    async def _result_or_failure(self, tree: RunTree, event_type: str) -> Fact | None:
        """Return the result, or None while it can still come. Raises RunFailed."""
        fact = await self._result_so_far(tree, event_type)
        if fact is None or is_void(tree, fact):
            await self._raise_if_cancelled(tree)
        return fact

    async def _result_so_far(self, tree: RunTree, event_type: str) -> Fact | None:
        asked = self._later or tree.root
        assert asked
        # Where the first event's type was published again, each has a result of its own.
        if self._later or (asked.is_event and tree.has_a_later(asked.event_type)):
            events, steps, may_take = await consequences_of(asked, tree, self._log)
            if fact := next((fact for fact in events if fact.event_type == event_type), None):
                return fact
            if any(step.is_open() and event_type in tree.leads_to(step) for step in (*steps, *may_take)):
                return None
            if self._later and may_yet_be_gathered(asked, tree, event_type):
                return None
            if self._later:
                await self._raise_lost(tree, asked, steps, event_type)
        if not ((fact := _result_in(tree, event_type)) or tree.can_still_come(event_type)):
            await self._raise_lost(tree, asked, tree.steps, event_type)
        return fact

    async def _raise_lost(self, tree: RunTree, asked: Fact, steps: list[Step], event_type: str) -> NoReturn:
        await self._raise_if_cancelled(tree)
        if not steps:
            raise RunFailed(self.id, "UNHANDLED", f"no agent was subscribed to {asked.address.label}")
        # The failure nearest to the result explains it best.
        blocking = [step for step in steps if step.failed and event_type in tree.leads_to(step)]
        blocking = blocking or [step for step in tree.failures if step in steps]
        if not blocking:
            raise RunFailed(self.id, "NO_RESULT", f"no step that is still open can lead to {event_type}")
        outcome = max((step.journal[-1] for step in blocking), key=lambda fact: fact.seq)
        failure = await self._log.failure(outcome)
        raise failure.as_run_failed(self.id, tree.catalog.author_of(outcome))

    async def _raise_if_cancelled(self, tree: RunTree) -> None:
        if tree.cancellation:
            order = await self._log.body(tree.cancellation, Order)
            raise RunFailed(
                self.id, "CANCELLED", f"{order.by} cancelled it" + (f": {order.reason}" if order.reason else "")
            )


def _is_an_end(address: Address) -> bool:
    return address.kind in (OUT, STOP)


def _result_in(tree: RunTree, event_type: str) -> Fact | None:
    """Of the replies to calls, only that to a call from outside counts."""
    if not tree.event_counts[event_type] and not tree.called:
        return None
    results = (fact for fact in tree.shown.values() if fact.address.kind != ASK and not fact.is_malformed)
    return next((fact for fact in results if fact.event_type == event_type), None)


def _aged(view: RunView, seconds: float) -> RunView:
    """Return the view of a run in which only time has passed."""
    steps = [
        step.model_copy(update={"duration": round(step.duration + seconds, 6)}) if step.status == "waiting" else step
        for step in view.steps
    ]
    return view.model_copy(update={"duration": round(view.duration + seconds, 6), "steps": steps})
