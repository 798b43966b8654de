"""The consumer through which a join or a flow watches the event types that its own contract does not name.

Other teams' agents decide which types lie on the way to a join's inputs, and any replica of a flow runs any version.
Permissions list consumers by their whole names, so all those types share one consumer whose name is known in advance.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable
from typing import Any

from handfast.bus.connection import Refused
from handfast.bus.consumer import Consumer, consumers_of
from handfast.bus.log import Log
from handfast.contracts.contract import Contract
from handfast.core.catalog import Catalog
from handfast.core.facts import FAILED, NONE, OUT, Address, matching

_CONSUMER_EXISTS = 10148


def named_types(contract: Contract) -> set[str]:
    """Return the labels that a contract watches whatever else is registered. Each has a consumer of its own."""
    if contract.join:
        return {FAILED, NONE, *contract.join.types} - {contract.input.name}
    return {spec.name for spec in contract.context} if contract.flow else set()


def split_consumers(log: Log, name: str, contract: Contract, catalog: Catalog) -> tuple[list[Consumer], set[str]]:
    """Return the consumers whose names follow from the contract, and the other labels that the agent watches."""
    consumers, named = consumers_of(log, name, contract, catalog), named_types(contract)
    others = {one: label for one in consumers if one.purpose == "watch" and (label := watched_label(one)) not in named}
    return [one for one in consumers if one not in others], set(others.values())


def watched_label(watch: Consumer) -> str:
    return watch.patterns[0].label


class SharedWatch(Consumer):
    """A filter that is widened skips the facts that it has passed, so this consumer is made anew for each new type.

    It then delivers some facts a second time, which only wakes the agent in vain. Replicas may know of different types,
    so each keeps those that it finds, and looks from time to time whether its own are still there.
    """

    def __init__(self, log: Log, agent: str) -> None:
        super().__init__(log, agent, "watch")
        self.labels: set[str] = set()
        self.patterns = []

    def add(self, labels: Iterable[str]) -> None:
        self.labels.update(labels)
        self.patterns = [matching(kind=OUT, label=label) for label in sorted(self.labels)]

    async def ensure(self, start: Callable[[], Awaitable[int | None]]) -> bool:
        return await self.widen(start) and await super().ensure(start)

    async def widen(self, start: Callable[[], Awaitable[int | None]]) -> bool:
        """Make the consumer anew unless it has all the labels. Return False if `start` says to leave it missing."""
        while True:
            self.add(stored := _labels_in(info) if (info := await self._info()) else set())
            if stored == self.labels:
                return True
            if (first := await start()) is None:
                return False
            labels = set(self.labels)
            first = min([await self._start_for(label, first) for label in labels])
            if labels == self.labels:
                await self._replace(self.config(first), exists=info is not None)

    async def _start_for(self, label: str, first: int) -> int:
        """A type that has had a consumer of its own goes on from there."""
        progress = await Consumer(self.log, self.agent, "watch", label).progress()
        return max(first, progress.done_through + 1) if progress else first

    async def _replace(self, config: dict[str, Any], *, exists: bool) -> None:
        if exists:
            await self.delete()
        # Without the action, the server would give these filters to a consumer that another replica has just made.
        request = {"stream_name": self.log.stream.name, "config": config, "action": "create"}
        try:
            await self.log.connection.api(f"CONSUMER.CREATE.{self.path}", request)
        except Refused as error:
            if error.code != _CONSUMER_EXISTS and not await self._info():
                raise


def _labels_in(info: dict[str, Any]) -> set[str]:
    config = info["config"]
    subjects = config.get("filter_subjects") or [config.get("filter_subject", "")]
    return {address.label for address in map(Address.parse, subjects) if address}
