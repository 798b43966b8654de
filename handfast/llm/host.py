"""The protocol through which conversations, tools and `Context` reach the step that they work for.

The engine implements `Host` for a real step, and `handfast.testing` implements it for a test.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from handfast.contracts.call_models import CallModels
from handfast.contracts.contract import CallSpec, Contract
from handfast.contracts.events import E, EventType
from handfast.contracts.policies import Escalate
from handfast.core.bodies import Ruling
from handfast.core.catalog import Registered
from handfast.core.effects import Claim, Effect, EffectNote
from handfast.core.entries import Fact, Memo

if TYPE_CHECKING:
    from handfast.llm.budget import Booking
    from handfast.llm.clients import Clients
    from handfast.llm.thread import HeldThread
    from handfast.llm.tokens import PromptSize


class Answered(NamedTuple):
    """What another agent returned."""

    type: EventType
    data: bytes
    outcome: Fact | None = None
    """This fact says which model an answer was written with."""


class Host(Protocol):
    """What a `Context` needs from outside itself."""

    clients: Clients
    fresh: bool
    """No attempt at the step came before this one."""

    @property
    def is_over(self) -> bool:
        """Whether the attempt has ended."""

    @property
    def identity(self) -> str:
        """The identity of the step, from which those of its calls come."""

    @property
    def attempt_id(self) -> str:
        """An id that differs after each failure and redrive, and stays the same when a crash is retried."""

    @property
    def team(self) -> str:
        """The team that owns the step's agent."""

    @property
    def has_a_budget(self) -> bool:
        """Whether the run has a token budget."""

    async def nearest(self, model: type[E]) -> E | None: ...

    async def every(self, model: type[E]) -> list[E]: ...

    async def convert(self, answered: Answered, model: type[E]) -> E: ...

    async def as_json(self, answered: Answered, call: CallSpec) -> bytes:
        """Return an answer's JSON in the event version that a tool has described."""

    def lock(self, key: str) -> AbstractAsyncContextManager[None]: ...

    async def has(self, key: str) -> bool: ...

    async def recall(self, key: str) -> bytes | None: ...

    async def keep(self, key: str, value: bytes, memo: Memo | None = None) -> bytes:
        """Store a value unless one is stored, and return the one that stands."""

    async def callee(self, name: str) -> Registered | None:
        """Return the agent that has this name or had it, unless it is retired."""

    def declared_call(self, callee: Registered) -> CallModels | None:
        """Return what the handler's `calls=` says of an agent."""

    async def prepare_call(self, callee: Registered, models: CallModels, *, is_untyped: bool) -> None:
        """Register a call that is not declared. Raises CallFailed if the agent would lose part of its input."""

    async def prepare_tool(self, callee: Registered, given: Contract | None) -> CallSpec:
        """Register an agent as a tool, and return its models. `given` is its contract, if the handler has that."""

    async def call(self, claim: Claim, agent: str, sent: Answered, within: float | None) -> Answered | None:
        """Call the agent with this log name. Raises CallFailed."""

    async def earlier_calls(self, agent: str) -> list[Effect]:
        """Return the calls of an agent that earlier attempts have made, oldest first."""

    async def input_of(self, call: Effect) -> bytes:
        """Return the event that one of those calls was first made with."""

    async def effect_notes(self) -> list[tuple[EffectNote, int]]:
        """Return the step's journal of effects, with the log sequence of each note."""

    async def add_effect_note(self, note: EffectNote) -> tuple[EffectNote, int] | None:
        """Add a note after those that were read. If another replica has added one first, return that one instead."""

    async def ruling(self) -> tuple[Ruling | None, int]:
        """Return what the run's latest redrive with `effects=` said, and its log sequence."""

    def held_up(self, claim: Claim) -> AbstractAsyncContextManager[None]:
        """Give up the step's slot and stop its clock, while an effect waits for its rivals to be claimed."""

    async def approve(self, key: str, rung: Escalate, tool: str, arguments: dict[str, Any]) -> str | None:
        """Wait for a person. None if they approve, and otherwise why not."""

    def booking(
        self, key: str, prompt: Callable[[], PromptSize], answer: int | None, seconds: float
    ) -> AbstractAsyncContextManager[Booking]:
        """Set tokens of the run's budget aside for one request. Raises BudgetExceeded."""

    async def may_ask_again(self, key: str, change: str) -> bool:
        """Return whether the answer that is stored under a key may give way to one with a changed model or options.

        It may if a person has reopened the step since, and the step has made no effect that could depend on it.
        """

    def thread(
        self, name: str, conversation: Effect, within: float, is_stopped: Callable[[], bool]
    ) -> AbstractAsyncContextManager[HeldThread]:
        """Wait for the turn in one of the team's threads. One that works for a tool waits `within` at most."""

    async def is_stopped(self) -> bool:
        """Whether the step has been stopped for good. After a timeout or a drain, it may run again."""

    async def stream(self, text: str) -> None: ...

    def time_at_work(self) -> float:
        """Seconds, on a clock that stops while the step waits for an agent or a person."""
