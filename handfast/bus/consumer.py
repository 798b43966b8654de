"""The log's durable consumers. Each is one agent's place in one kind of fact, and the agent's replicas share it.

A consumer's filter never changes, because one whose filter is widened skips the facts that it has already passed.
"""

from __future__ import annotations

import contextlib
from collections.abc import Awaitable, Callable
from typing import Any, Literal, NamedTuple

from handfast.bus.connection import Refused
from handfast.bus.creation import TOO_MANY_CONSUMERS
from handfast.bus.log import Log
from handfast.bus.stream import Stream
from handfast.contracts.contract import Contract
from handfast.contracts.exceptions import BusError
from handfast.core.catalog import Catalog
from handfast.core.facts import (
    ANSWER,
    CALL,
    DISPATCH,
    FAILED,
    NONE,
    OUT,
    PARKED,
    REPLY,
    ROOT,
    STOP,
    TO,
    WAIT,
    addressed,
    label_token,
    matching,
)

Purpose = Literal["input", "calls", "mail", "soon", "parked", "replies", "watch", "deadline", "dispatches", "cancelled"]
"""What a consumer delivers:

- input: the events that start a step.
- calls: the requests that start a step.
- mail: the prompts that run the handler, such as a retry that is due, a join's inputs or a redrive.
- soon: short waits, which are their own timers, and the prompts that need no handler.
- parked: long waits.
- replies: for a flow, the outcomes of the agents that it has called.
- watch: for a join or a flow, one type of outcome that it waits for.
- deadline: for a join, its triggers again, as timers.
- dispatches: for an agent that has a line, the steps whose turn has come.
- cancelled: for an agent that has an undo, the cancellation of every run.
"""
_TIMERS_HELD = 256
"""A join's triggers fall due in order, so only the oldest need to be held as timers."""
_NO_CONSUMER = 10014
_TOO_MANY_HELD = 10121


class Progress(NamedTuple):
    backlog: int
    """How many facts are not yet acknowledged."""
    done_through: int
    """The log sequence up to which every fact is acknowledged."""
    undelivered: int


class Consumer:
    def __init__(self, log: Log, agent: str, purpose: Purpose, label: str = "*") -> None:
        self.log, self.agent, self.purpose = log, agent, purpose
        self.name = f"{agent}~{purpose}" + ("" if label == "*" else f"~{label_token(label)}")
        self.path = f"{log.stream.name}.{self.name}"
        self.largest_batch: int | None = None
        """A pull may ask for so many facts, if the server had a limit when `ensure` last looked."""
        self.longest_pull: float | None = None
        """Likewise, a pull may wait for so many seconds."""
        if purpose in ("input", "watch", "deadline"):
            self.patterns = [matching(kind=OUT, label=label)]
        elif purpose in ("calls", "replies"):
            self.patterns = [matching(kind=addressed(CALL if purpose == "calls" else REPLY, agent))]
        elif purpose == "cancelled":
            self.patterns = [matching(kind=STOP, agent=ROOT)]
        else:
            kinds = {"mail": [TO], "soon": [WAIT, ANSWER], "parked": [PARKED], "dispatches": [DISPATCH]}[purpose]
            self.patterns = [matching(kind=kind, agent=agent) for kind in kinds]

    def config(self, start: int) -> dict[str, Any]:
        return {
            "durable_name": self.name,
            "filter_subjects": [pattern.subject(self.log.prefix) for pattern in self.patterns],
            "deliver_policy": "by_start_sequence",
            "opt_start_seq": max(start, 1),
            "ack_policy": "explicit",
            "ack_wait": int(self.log.connection.settings.ack_wait * 1e9),
            "max_ack_pending": _TIMERS_HELD if self.purpose == "deadline" else -1,
            "max_deliver": -1,  # Past any limit, the server would drop the fact with only an advisory.
            "max_waiting": 4096,
        }

    async def ensure(self, start: Callable[[], Awaitable[int | None]]) -> bool:
        """Create the consumer unless it exists. `start` gives its first sequence, or None to leave it missing."""
        if info := await self._info():
            self._note_limits(info)
            config = self.config(info["config"]["opt_start_seq"])
            if info["config"]["ack_wait"] != config["ack_wait"]:
                await self._create(config)
        elif (first := await start()) is None:
            return False
        else:
            try:
                await self._create(self.config(first))
            except Refused:
                if not await self._info():  # Otherwise another replica has just created it, with another start.
                    raise
        return True

    async def reserve(self, start: int, *, goes_back: bool) -> None:
        """Create the consumer of an agent that is about to be registered. With `goes_back`, it owes stored events."""
        try:
            await self._create(self.config(start))
        except Refused:
            if not (info := await self._info()):
                raise
            if goes_back and start < info["config"]["opt_start_seq"]:  # A start that failed has left it behind.
                await self.delete()
                await self._create(self.config(start))

    async def _create(self, config: dict[str, Any]) -> None:
        self._note_limits(await create_consumer(self.log.stream, config))

    def _note_limits(self, info: dict[str, Any]) -> None:
        self.largest_batch = info["config"].get("max_batch")
        self.longest_pull = info["config"].get("max_expires", 0) / 1e9 or None

    async def delete(self) -> None:
        with self._if_it_exists():
            await self.log.connection.api(f"CONSUMER.DELETE.{self.path}")

    async def progress(self) -> Progress | None:
        if (info := await self._info()) is None:
            return None
        done_through = max(info["ack_floor"]["stream_seq"], info["config"]["opt_start_seq"] - 1)
        return Progress(info["num_pending"] + info["num_ack_pending"], done_through, info["num_pending"])

    async def _info(self) -> dict[str, Any] | None:
        with self._if_it_exists():
            return await self.log.connection.api(f"CONSUMER.INFO.{self.path}")
        return None

    @contextlib.contextmanager
    def _if_it_exists(self) -> Any:
        try:
            yield
        except Refused as error:
            if error.code != _NO_CONSUMER:
                raise


async def create_consumer(stream: Stream, config: dict[str, Any]) -> dict[str, Any]:
    """Create or update a durable consumer, and return what the server says of it."""
    name = config["durable_name"]
    try:
        request = {"stream_name": stream.name, "config": config}
        return await stream.connection.api(f"CONSUMER.CREATE.{stream.name}.{name}", request)
    except Refused as error:
        if error.code == _TOO_MANY_HELD and config["max_ack_pending"] > 0:  # The limit binds only one that has its own.
            return await create_consumer(stream, config | {"max_ack_pending": -1})
        if error.code != TOO_MANY_CONSUMERS:
            raise
        raise BusError(
            f"the server has no room for the consumers of {name.partition('~')[0]}. Retire unused agents, or run "
            "`handfast admin upgrade` to raise the log's limit. If the NATS account has a max_consumers, raise that "
            "first."
        ) from None


def consumers_of(log: Log, name: str, contract: Contract, catalog: Catalog) -> list[Consumer]:
    """Return the consumers that a replica of this contract pulls from. `name` is its agent's log name."""
    event_type, known = contract.input.name, catalog.agents.get(name)
    purposes: list[Purpose] = ["mail", "soon", "parked"]
    consumers = [Consumer(log, name, purpose) for purpose in purposes]
    versions, watched = [contract, *(known.history.values() if known else ())], set[str]()
    has_undo = any(version.has_undo for version in versions)
    if contract.join:
        # A step on the way to an input can settle it with any outcome at all, so each of those wakes the join.
        watched = {FAILED, NONE, *contract.join.types, *catalog.on_the_way(event_type, contract.join.types)}
        watched.discard(event_type)
        consumers.append(Consumer(log, name, "deadline", event_type))
    if has_undo or not contract.join:
        consumers.append(Consumer(log, name, "calls"))
    if has_undo:
        consumers.append(Consumer(log, name, "cancelled"))
    if any(version.has_a_line for version in versions):
        consumers.append(Consumer(log, name, "dispatches"))
    if contract.flow:
        watched = {spec.name for version in versions if version.flow for spec in version.context}
        consumers.append(Consumer(log, name, "replies"))
    if contract.subscribes or (known and known.subscribed_since(event_type)):
        consumers.append(Consumer(log, name, "input", event_type))
    return consumers + [Consumer(log, name, "watch", label) for label in sorted(watched)]
