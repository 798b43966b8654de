"""This module runs one `ctx.llm.ask`: it alternates model turns and tool calls until there is a valid answer.

Each turn and each tool's result is stored as it happens. Asking again replays the stored records first, so after a
crash or a retry nothing is paid for or done twice.
"""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from handfast.contracts import errors
from handfast.contracts.blobs import KIND, Blob
from handfast.contracts.contract import DEFAULT_LADDERS
from handfast.contracts.declarations import spoken
from handfast.contracts.references import first_missing
from handfast.core.effects import Claim
from handfast.core.facts import digest
from handfast.llm.context import StepContext
from handfast.llm.history import History, ModelTurn, ToolCall, longest_summary
from handfast.llm.host import Host
from handfast.llm.output import Output, without_thinking
from handfast.llm.prompts import blobs_in
from handfast.llm.tool_calls import ToolCaller
from handfast.llm.tools import Offer
from handfast.llm.turns import Turns
from handfast.llm.wire import Message, Provider, Request

ANY_MODEL = "\0any"
"""A replay that is not told which model to use has this name for it, and takes a turn from whichever gave it."""
_MOST_CALLS_IN_A_TURN = 32


@dataclass(frozen=True)
class Limits:
    """These are the limits of one conversation, with defaults applied. `AskOptions` describes them."""

    repairs: int
    max_turns: int
    max_tokens: int | None
    max_tool_output: int
    context_budget: int
    timeout: float
    within: float


@dataclass
class Conversation:
    """A conversation holds the state of one `ctx.llm.ask` call. `LLM.ask` builds it and awaits `run`."""

    context: StepContext
    provider: Provider
    claim: Claim
    models: list[str]
    key: str
    history: History
    output: Output
    limits: Limits
    tools: dict[str, Offer] = field(default_factory=dict)
    options: Mapping[str, Any] = field(default_factory=dict)
    files: Mapping[str, Blob] = field(default_factory=dict)
    calls: list[ToolCall] = field(default_factory=list)
    is_a_summary: bool = False

    def __post_init__(self) -> None:
        self._host, failures = self.context._host, self.claim.failures
        self._attempt_id = self._host.attempt_id + (f"+{failures}" if failures else "")
        """A handler that asks again after a failure goes on from the record, as the next attempt would."""
        self._time_left = _countdown(self._host, self.limits.within)
        self.position = self._tool_turns = self._repairs = 0
        self._replaying = bool(failures) or not (self._host.fresh and self.claim.is_new)
        self._tools_are_done = not self.tools
        self._failures: list[errors.AgentError] = []
        self._turns = Turns(self._host, self.provider, self.limits.timeout, self._time_left, self.is_a_summary)
        self._summaries_are_long = False
        self._bytes: dict[str, bytes] = {}

    async def run(self) -> Any:
        while True:
            turn = await self._next_turn()
            if turn.starved or (self._replaying and turn.is_last and await self._is_superseded(turn)):
                continue
            is_current = turn.attempt == self._attempt_id
            try:
                if turn.summarises:
                    self.history.summarise(turn.summarises, _summary(turn))
                elif turn.is_last:
                    answer = self.output.parse(_summary(turn) if self.is_a_summary else _text(turn))
                    if KIND in turn.text and (blob := await first_missing(blobs_in(answer))):
                        raise ValueError(f"there is no file {blob.name!r} with that sha256 and size")
                    if self._replaying and await self._has_a_next_turn():
                        continue
                    self.history.messages.append(turn.message())
                    return answer
            except (ValueError, errors.AgentError) as problem:
                # Skip an earlier attempt's bad turn, so that a retry or a redrive resumes from before it.
                if is_current:
                    self._mend(turn, problem)
                continue
            if not turn.summarises:
                self._tool_turns += is_current
                if self._tool_turns > self.limits.max_turns:
                    turns = self.limits.max_turns
                    raise errors.LlmLimit(
                        f"the model was still calling tools after {turns} turns. Increase max_turns= in ctx.llm.ask"
                    )
                await self._use_tools(turn)

    async def _is_superseded(self, turn: ModelTurn) -> bool:
        """Return whether a stored answer is to be asked for again, because the model or the options have changed."""
        # Release 0.2.0 did not store the options, or the models that had failed before.
        chain = [*turn.passed_over, turn.model]
        is_chosen = self.models[: len(chain)] == chain if turn.options else turn.model in self.models
        if not is_chosen and self.models != [ANY_MODEL]:
            change = f"an answer from {self.models[0]}, where {turn.model} had answered"
        elif turn.options and turn.options != self._options_digest:
            change = f"an answer from {turn.model} with other options or tools"
        else:
            return False
        return await self._has_a_next_turn() or await self._host.may_ask_again(
            f"{self.key}.{self.position - 1}", change
        )

    async def _has_a_next_turn(self) -> bool:
        return await self._host.has(f"{self.key}.{self.position}")

    @cached_property
    def _described_tools(self) -> list[Message]:
        functions = (
            {"name": offer.name, "description": offer.description, "parameters": offer.schema}
            for offer in self.tools.values()
        )
        return [{"type": "function", "function": function} for function in functions]

    @cached_property
    def _options_digest(self) -> str:
        tools = sorted(json.dumps(tool, sort_keys=True, default=str) for tool in self._described_tools)
        return digest(json.dumps(dict(self.options), sort_keys=True), str(self.limits.max_tokens), *tools)

    def _mend(self, turn: ModelTurn, problem: ValueError | errors.AgentError) -> None:
        """Ask the model to repair an invalid answer, or move to the next model if this one cannot."""
        if turn.truncated and (turn.summarises or self.is_a_summary) and not self._summaries_are_long:
            self._summaries_are_long, budget = True, self.limits.context_budget
            if longest_summary(budget, at_most=True) > longest_summary(budget):
                return None
        if isinstance(problem, errors.AgentError):
            return self._try_next_model(problem)
        # A request with tools only asks for the output schema, since some servers cannot enforce both at once.
        if was_unenforced := bool(not self._tools_are_done and self.output.format and turn.text.strip()):
            self._tools_are_done = True
        if self._repairs == self.limits.repairs and not was_unenforced:
            reason = f"{turn.model} gave no valid answer in {self._repairs + 1} tries: {problem}"
            return self._try_next_model(errors.LlmInvalidOutput(reason))
        self._repairs += not was_unenforced
        self.history.ask_for_a_repair(
            turn.text, f"That answer is not valid: {problem}. Answer again, and correct this."
        )
        return None

    def _try_next_model(self, failure: errors.AgentError) -> None:
        self._failures.append(failure)
        self._repairs, self._tools_are_done = 0, not self.tools
        # Every model has failed. Prefer to raise a failure that is retried by default, since a retry may help.
        if len(self._failures) == len(self.models):
            raise next((one for one in self._failures if one.code in DEFAULT_LADDERS), failure)

    async def _next_turn(self) -> ModelTurn:
        key = f"{self.key}.{self.position}"
        self.position += 1
        if self._replaying and (stored := await self._host.recall(key)):
            return ModelTurn.model_validate_json(stored)
        await self._fetch_files()
        while True:
            (request, summarises), passed_over = self._request(), self.models[: len(self._failures)]
            blank = ModelTurn(model=request.model, attempt=self._attempt_id, summarises=summarises)
            blank.passed_over, blank.options = passed_over, self._options_digest
            try:
                asked = await self._turns.ask(key, request, blank, quietly=self.is_a_summary or bool(summarises))
            except (errors.BudgetExceeded, errors.LlmLimit):
                raise
            except errors.AgentError as failure:
                self._try_next_model(failure)
            else:
                self._replaying = not asked.is_ours
                return asked.turn

    async def _fetch_files(self) -> None:
        for sha256 in self.files.keys() - self._bytes.keys():
            self._bytes[sha256] = await self.files[sha256].read()

    def _request(self) -> tuple[Request, int]:
        model, limits = self.models[len(self._failures)], self.limits
        summary_limit = longest_summary(limits.context_budget, at_most=self._summaries_are_long)
        if self.is_a_summary:
            return Request(model, self.history.whole(), max_tokens=summary_limit, files=self._bytes), 0
        if count := self.history.overflow(limits.context_budget):
            messages = self.history.request_for_summary(count, limits.context_budget)
            return Request(model, messages, max_tokens=summary_limit), count
        # A choice that forces a tool call holds for the first turn only, or the model could never answer.
        is_first = not self._tools_are_done and self.history.messages[-1]["role"] != "tool"
        about_tools = {"tool_choice"} | ({"parallel_tool_calls"} if self._tools_are_done else set())
        options = {name: value for name, value in self.options.items() if is_first or name not in about_tools}
        request = Request(model, self.history.whole(), max_tokens=limits.max_tokens, options=options, files=self._bytes)
        if self._tools_are_done:
            in_words = "" if self.tools else self.output.instruction  # With tools, the instructions have it.
            return dataclasses.replace(request, response_format=self.output.format, schema_in_words=in_words), 0
        return dataclasses.replace(request, tools=self._described_tools), 0

    async def _use_tools(self, turn: ModelTurn) -> None:
        caller = ToolCaller(self.context, self.claim, self.tools, self.limits.max_tool_output, self._time_left)
        self.history.messages.append(turn.message())
        for number, wanted in enumerate(turn.tool_calls):
            if number >= _MOST_CALLS_IN_A_TURN:
                call = ToolCall(tool=wanted.name, arguments=None, error="too many calls in one turn")
            else:
                call = await caller.call(f"{self.key}.{self.position}.{number}", wanted, may_be_stored=self._replaying)
                self.calls.append(call)
            content = f"Error: {call.error}" if call.error is not None else call.result
            self.history.messages.append({"role": "tool", "tool_call_id": wanted.id, "content": content})


def _countdown(host: Host, within: float) -> Callable[[], float]:
    """Return a function that gives a conversation's seconds left, or raises LlmLimit if it has none."""
    give_up_at = host.time_at_work() + within

    def time_left() -> float:
        if (left := give_up_at - host.time_at_work()) <= 0.005:
            raise errors.LlmLimit(
                f"the conversation passed its {spoken(within)} limit. Increase within= in ctx.llm.ask"
            )
        return left

    return time_left


def _text(turn: ModelTurn) -> str:
    if turn.refusal:
        raise errors.LlmRefused(f"{turn.model} refused: {turn.refusal}")
    if turn.broken_off:
        raise errors.LlmUnavailable(f"the answer of {turn.model} broke off, with the finish reason {turn.broken_off!r}")
    if turn.truncated:
        raise errors.LlmTruncated(
            f"the answer of {turn.model} was cut off. Increase max_tokens=, or ask for a shorter answer"
        )
    return without_thinking(turn.text)


def _summary(turn: ModelTurn) -> str:
    """Return the text of a summary. Reject a truncated one, since the model might repeat work that it omits."""
    if turn.truncated:
        raise errors.LlmTruncated(f"the summary by {turn.model} was cut off. Increase context_budget= in ctx.llm.ask")
    if not _text(turn).strip():
        raise errors.LlmInvalidOutput(f"the summary by {turn.model} is empty")
    return _text(turn)
