"""A live view of one run, or of one journal in it. Everything that waits for a fact waits here.

A view is kept up to date from the server's notifications, and keeps no bodies. Those can be missed, so `sync` asks
the server how many facts there are, and fetches only the ones that the view lacks.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable
from typing import NamedTuple, Self

from handfast.bus.connection import Listener
from handfast.bus.log import Log, Notification
from handfast.bus.shared_read import SharedRead
from handfast.core.catalog import Catalog
from handfast.core.entries import Fact
from handfast.core.facts import FAILED, OUT, REPLY, ROOT, STOP, Address, addressed, matching
from handfast.core.run import RunTree

_UNCLAIMED_SECONDS = 1.0
_SHARED_SECONDS = 5.0
_BODIES_KEPT = 32
"""The body of a fact that ends a wait is usually read next, so a few are kept until then, and go to the log's cache."""
_PAUSE_FOR_EACH_FACT = 20e-6
"""Whoever waits on a view may go through all of it, so a large one wakes less often to keep the cost linear."""


class LiveView:
    def __init__(self, log: Log, pattern: Address, wakes_on: Callable[[Address], bool] = lambda _: True) -> None:
        """`wakes_on` says which new facts end a `wait`."""
        self.pattern, self.wakes_on = pattern, wakes_on
        self.is_stale = True
        """The view may lack facts. Whoever knows that it began before the first of them may clear this."""
        self.now = 0.0
        """The server's time at the last `sync`."""
        self.whole_through = 0
        """The log sequence up to which the last `sync` left no fact out. Later ones may be added in any order."""
        self.heard: list[Notification] = []
        """The notifications that have not been decoded, since nobody has asked for the facts yet."""
        self._log = log
        self._facts: dict[Address, Fact] = {}
        self._tree: RunTree | None = None
        self._revision = 0
        self._listener: Listener | None = None
        self._listens_for: Address | None = None
        self._epoch = log.connection.epoch
        self._news = asyncio.Event()
        self._news_heard = 0
        self._woke_at = 0.0

    def __enter__(self) -> Self:
        self.listen()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def listen(self, only: Address | None = None) -> None:
        """Listen for every fact, or at first only for those that match a narrower pattern."""
        pattern = only or self.pattern
        if pattern != self._listens_for:
            before, self._listens_for = self._listener, pattern
            self._listener = self._log.watch(pattern, self.hear)
            self._listener.on_reconnect = self.wake
            if before:
                self.is_stale = True
                before.stop()

    def close(self) -> None:
        if listener := self._listener:
            self._listener = None
            listener.stop()

    def hear(self, notification: Notification) -> None:
        if is_news := self.wakes_on(notification.address):
            self._news.set()
            self._news_heard += 1
        keeps_body = is_news and self._news_heard <= _BODIES_KEPT
        self.heard.append(notification if keeps_body else Notification(notification.address, notification.headers))

    def wake(self) -> None:
        self._news.set()

    def __len__(self) -> int:
        return len(self._facts) + len(self.heard)

    def __contains__(self, address: Address) -> bool:
        return address in self._facts

    def get(self, address: Address) -> Fact | None:
        return self._facts.get(address)

    def labels(self) -> set[str]:
        return {address.label for address in self._facts}

    def add(self, fact: Fact) -> None:
        """Add a fact that was delivered or written."""
        if fact.address in self._facts:
            return
        if fact.is_malformed:  # It had no guard, so it may cover a fact. `Log.get` knows which of them stands.
            self.is_stale = True
            return
        self._keep(fact)

    def _keep(self, fact: Fact) -> None:
        self._facts[fact.address] = kept = fact.without_body()
        if self._tree:
            self._tree.add(kept)

    def _decode_heard(self) -> None:
        heard, self.heard, self._news_heard = self.heard, [], 0
        for notification in heard:
            if notification.address not in self._facts:
                self.add(self._log.remember(notification.fact()))

    @property
    def facts(self) -> list[Fact]:
        """The facts, without their bodies, in the log's order."""
        self._decode_heard()
        return sorted(self._facts.values(), key=lambda fact: fact.seq)

    def tree(self, catalog: Catalog) -> RunTree:
        """Return the run as far as the view has it. The same tree grows, until the registry changes."""
        self._decode_heard()
        if self._tree is None or self._revision != catalog.revision:
            self._tree, self._revision = RunTree(self._facts.values(), catalog), catalog.revision
        return self._tree

    async def sync(self) -> None:
        """Make sure that the view has every fact that was stored before this call."""
        log, epoch = self._log, self._log.connection.epoch
        if self._facts or self.heard:
            counted = await log.stream.count(self.pattern.subject(log.prefix))
            self._decode_heard()
            if counted.subjects == sum(fact.seq <= counted.last_seq for fact in self._facts.values()):
                self.is_stale, self._epoch, self.now = False, epoch, counted.now
                self.whole_through = counted.last_seq
                return
        known = list(self._facts.values())
        facts, self.now = await log.read(self.pattern, known)
        if {fact.address for fact in known} - {fact.address for fact in facts}:  # The run has been pruned.
            self._facts, self._tree = {}, None
        for fact in facts:
            if fact.address not in self._facts:
                self._keep(fact)
        self.is_stale, self._epoch, self.whole_through = False, epoch, facts[-1].seq if facts else 0

    @property
    def may_lack_facts(self) -> bool:
        return self.is_stale or self._epoch != self._log.connection.epoch

    async def refresh(self) -> None:
        """Sync if there is a reason to think that a notification was missed."""
        self._decode_heard()
        if self.may_lack_facts:
            await self.sync()

    async def wait(self, timeout: float) -> None:
        """Wait for a new fact. After the timeout the view is stale, so that a missed notification only delays."""
        timer = asyncio.get_running_loop().call_later(timeout, self._time_out)
        try:
            await self._news.wait()
        finally:
            timer.cancel()
        self._news.clear()

    async def pace(self) -> None:
        """Pause in proportion to the view's size, unless that much time has passed since the last call."""
        pause = self._woke_at + len(self) * _PAUSE_FOR_EACH_FACT - time.monotonic()
        if pause > 0.002:
            await asyncio.sleep(pause)
        self._woke_at = time.monotonic()

    def _time_out(self) -> None:
        self.is_stale = True
        self._news.set()


class SharedTrees:
    """Gives the tree of a run to those who ask for it again and again, such as each of many steps that time out.

    They share one live view, so a question costs only what is new. The trees know the steps that have facts or were
    called, and not those that the registry says are owed.
    """

    def __init__(self, log: Log) -> None:
        self._log, self._catalog = log, Catalog()
        self._views: dict[str, tuple[LiveView, SharedRead]] = {}
        self._timers: dict[str, asyncio.TimerHandle] = {}
        log.on_pruning.append(self._forget_all)

    async def of(self, run: str) -> RunTree:
        """Return a tree with every fact that was stored before this call."""
        if run in self._views:
            self._timers[run].cancel()
        else:
            self._views[run] = LiveView(self._log, matching(run), _never), SharedRead()
        self._timers[run] = asyncio.get_running_loop().call_later(_SHARED_SECONDS, self._forget, run)
        view, syncing = self._views[run]
        view.listen()
        await syncing.run(view.sync)
        return view.tree(self._catalog)

    def _forget(self, run: str) -> None:
        self._timers.pop(run).cancel()
        self._views.pop(run)[0].close()

    def _forget_all(self) -> None:
        for run in list(self._views):
            self._forget(run)


class Replies:
    """Tells the views of an agent's calls how each call has ended. They share its two subscriptions.

    A subscription for each call would cost the server about as much as storing the reply does.
    """

    def __init__(self, log: Log, caller: str) -> None:
        self._log, self._caller = log, caller
        self._views: dict[Address, list[LiveView]] = {}
        self._is_listening = False

    def add(self, view: LiveView) -> None:
        if not self._is_listening:
            for kind in (addressed(REPLY, self._caller), STOP):
                self._log.watch(matching(kind=kind), self._hear).on_reconnect = self._wake_all
            self._is_listening = True
        self._views.setdefault(view.pattern, []).append(view)

    def remove(self, view: LiveView) -> None:
        if view in (views := self._views.get(view.pattern, [])):
            views.remove(view)
            if not views:
                del self._views[view.pattern]

    def _hear(self, notification: Notification) -> None:
        for view in self._views.get(notification.address.journal, ()):
            view.hear(notification)

    def _wake_all(self) -> None:
        for views in self._views.values():
            for view in views:
                view.wake()


class _Unclaimed(NamedTuple):
    first_type: str
    label: str
    until: float


class EarlyViews:
    """Subscribes to a run before it is published, so that no notification is missed and no catch-up read is needed.

    That is only done for as long as the program keeps asking for the results of runs that begin with the same type.
    Such a view hears only of the events that mattered last time, of failures and of the run's cancellation, until it
    is told to `listen` for everything.
    """

    def __init__(self, log: Log) -> None:
        self._log = log
        self._wanted: dict[str, str] = {}
        """For the type of a run's first event, the label of the events to listen for. It may be a wildcard."""
        self._unclaimed: dict[str, _Unclaimed] = {}
        self._sweep: asyncio.TimerHandle | None = None
        self._views: dict[str, LiveView] = {}
        self._is_listening = False

    def before_publishing(self, run: str, first_type: str) -> LiveView | None:
        if (label := self._wanted.get(first_type)) is None or run in self._views:
            return None
        view = self._views[run] = LiveView(self._log, matching(run), _never)
        self._unclaimed[run] = _Unclaimed(first_type, label, time.monotonic() + _UNCLAIMED_SECONDS)
        if self._sweep is None:
            self._sweep = asyncio.get_running_loop().call_later(_UNCLAIMED_SECONDS, self._drop_unclaimed)
        if not self._is_listening:
            self._is_listening = True
            self._log.watch(matching(kind=STOP, agent=ROOT), self._hear_of_a_cancellation)
            self._log.watch(matching(kind=OUT, label=FAILED), self._hear_of_a_failure)
        view.listen(Address(run, OUT, "*", "*", label))
        return view

    def _hear_of_a_cancellation(self, notification: Notification) -> None:
        if (view := self._views.get(notification.address.run)) is not None:
            view.is_stale = True
            view.wake()

    def _hear_of_a_failure(self, notification: Notification) -> None:
        if (view := self._views.get(notification.address.run)) is not None:
            view.hear(notification)

    def distrust(self) -> None:
        """Have every waiter look at its whole run, since the registry has changed what can end the wait."""
        for view in self._views.values():
            view.is_stale = True
            view.wake()

    def claim(self, run: str, first_type: str | None, label: str) -> LiveView:
        """Return a view of a run for one who waits for events with this label. Give it back with `release`."""
        if first_type:
            self._wanted[first_type] = label
        if run not in self._unclaimed:
            return LiveView(self._log, matching(run))
        heard_of, view = self._unclaimed.pop(run).label, self._views[run]
        view.is_stale = view.is_stale or heard_of not in (label, "*")
        return view

    def release(self, view: LiveView) -> None:
        if self._views.get(view.pattern.run) is view:
            del self._views[view.pattern.run]
        view.close()

    def _drop_unclaimed(self) -> None:
        """One timer serves all views, which is much cheaper than a timer for each."""
        now = time.monotonic()
        for run in [run for run, unclaimed in self._unclaimed.items() if unclaimed.until <= now]:
            self._wanted.pop(self._unclaimed.pop(run).first_type, None)
            self._views.pop(run).close()
        later = asyncio.get_running_loop().call_later
        self._sweep = later(_UNCLAIMED_SECONDS / 4, self._drop_unclaimed) if self._unclaimed else None


def _never(_: Address) -> bool:
    return False
