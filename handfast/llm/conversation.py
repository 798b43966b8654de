"""This module runs one `ctx.llm.ask`: it alternates model turns and tool calls until there is a valid answer.

Each turn and each tool's result is stored as it happens. Asking again replays the stored records first, so after a
crash or a retry nothing is paid for or done twice.
"""

from __future__ import annotations

import asyncio
import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from handfast.contracts import errors, jsontext
from handfast.contracts.contract import DEFAULT_LADDERS
from handfast.contracts.declarations import spoken
from handfast.core.effects import Claim
from handfast.core.entries import TOOL, TURN, Memo
from handfast.core.facts import digest
from handfast.llm.context import StepContext
from handfast.llm.history import History, ModelTurn, ToolCall
from handfast.llm.output import Output
from handfast.llm.tools import Checked, LostResult, Offer, ToolError
from handfast.llm.wire import Completion, Message, Provider, Request, ToolRequest
from handfast.telemetry import metrics, traces
from handfast.telemetry.place import PLACE
from handfast.telemetry.secrets import MASK, Concealer, redact
from handfast.threads import to_the_end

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
    history: History
    output: Output
    tools: dict[str, Offer]
    limits: Limits
    options: Mapping[str, Any]
    calls: list[ToolCall]

    def __post_init__(self) -> None:
        self._host, self.key, failures = self.context._host, self.claim.effect.id, self.claim.failures
        self._attempt_id = self._host.attempt_id + (f"+{failures}" if failures else "")
        """A handler that asks again after a failure goes on from the record, as the next attempt would."""
        self._give_up_at = self._host.time_at_work() + self.limits.within
        self._position = self._turns = self._repairs = 0
        self._replaying = bool(failures) or not (self._host.fresh and self.claim.is_new)
        self._tools_are_done = not self.tools
        self._failures: list[errors.AgentError] = []
        self._unsent = ""
        self._concealer = Concealer()

    async def run(self) -> Any:
        while True:
            turn = await self._next_turn()
            is_current = turn.attempt == self._attempt_id
            try:
                if turn.summarises:
                    self.history.summarise(turn.summarises, _summary(turn))
                elif not turn.tool_calls or turn.truncated:
                    return self.output.parse(_text(turn))
            except (ValueError, errors.AgentError) as problem:
                # Skip an earlier attempt's bad turn, so that a retry or a redrive resumes from before it.
                if is_current:
                    self._mend(turn, problem)
                continue
            if not turn.summarises:
                self._turns += is_current
                if self._turns > self.limits.max_turns:
                    turns = self.limits.max_turns
                    raise errors.LlmLimit(
                        f"the model was still calling tools after {turns} turns. Increase max_turns= in ctx.llm.ask"
                    )
                await self._use_tools(turn)

    def _mend(self, turn: ModelTurn, problem: ValueError | errors.AgentError) -> None:
        """Ask the model to repair an invalid answer, or move to the next model if this one cannot."""
        if isinstance(problem, errors.AgentError):
            return self._try_next_model(problem)
        # A request with tools only asks for the output schema, since some servers cannot enforce both at once.
        if was_unenforced := bool(not self._tools_are_done and self.output.format and turn.text.strip()):
            self._tools_are_done = True
        if self._repairs == self.limits.repairs and not was_unenforced:
            reason = f"{turn.model} gave no valid answer in {self._repairs + 1} tries: {problem}"
            return self._try_next_model(errors.LlmInvalidOutput(reason))
        self._repairs += not was_unenforced
        advice = f"That answer is not valid: {problem}. Answer again, and correct this."
        self.history.messages += [{"role": "assistant", "content": turn.text}, {"role": "user", "content": advice}]
        return None

    def _try_next_model(self, failure: errors.AgentError) -> None:
        self._failures.append(failure)
        self._repairs, self._tools_are_done = 0, not self.tools
        # Every model has failed. Prefer to raise a failure that is retried by default, since a retry may help.
        if len(self._failures) == len(self.models):
            raise next((one for one in self._failures if one.code in DEFAULT_LADDERS), failure)

    async def _next_turn(self) -> ModelTurn:
        key = f"{self.key}.{self._position}"
        self._position += 1
        if self._replaying and (stored := await self._host.recall(key)):
            return ModelTurn.model_validate_json(stored)
        self._replaying = False
        while True:
            try:
                return await self._ask(key)
            except (errors.BudgetExceeded, errors.LlmLimit):
                raise
            except errors.AgentError as failure:
                self._try_next_model(failure)

    def _request(self) -> tuple[Request, int]:
        model, limits = self.models[len(self._failures)], self.limits
        if count := self.history.overflow(limits.context_budget):
            messages = self.history.request_for_summary(count, limits.context_budget)
            return Request(model, messages, max_tokens=max(min(limits.context_budget // 4, 2000), 16)), count
        # A choice that forces a tool call holds for the first turn only, or the model could never answer.
        is_first = not self._tools_are_done and self.history.messages[-1]["role"] != "tool"
        about_tools = {"tool_choice"} | ({"parallel_tool_calls"} if self._tools_are_done else set())
        options = {name: value for name, value in self.options.items() if is_first or name not in about_tools}
        request = Request(model, self.history.messages, max_tokens=limits.max_tokens, options=options)
        if self._tools_are_done:
            return dataclasses.replace(request, response_format=self.output.format), 0
        return dataclasses.replace(request, tools=[_described(offer) for offer in self.tools.values()]), 0

    async def _ask(self, key: str) -> ModelTurn:
        (request, summarises), host, settings = self._request(), self._host, self._host.clients.settings
        seconds, prompt = min(self.limits.timeout, self._time_left()), request.most_prompt_tokens(settings.image_tokens)
        async with host.booking(key, prompt, request.max_tokens, seconds) as booking:
            try:
                async with asyncio.timeout(seconds):  # The HTTP client's own timeout restarts with each byte.
                    request = dataclasses.replace(request, max_tokens=booking.max_tokens)
                    self._concealer.held = ""
                    completion = await self._complete(request, quietly=bool(summarises))
                    await self._pass_on(to_the_last=True)
            except TimeoutError:
                self._time_left()
                raise errors.LlmTimeout(f"{request.model} did not finish within {spoken(seconds)}") from None
            except errors.AgentError as failure:
                booking.used = 0 if vars(failure).get("unspent") else None
                raise
            used = [completion.input_tokens, completion.output_tokens]
            booking.used = None if None in used else sum(filter(None, used))
            turn = ModelTurn(**dict(completion), model=request.model, attempt=self._attempt_id, summarises=summarises)
            turn.text, turn.refusal = self._concealer.whole(turn.text), turn.refusal and redact(turn.refusal)
            turn.tool_calls = [
                call.model_copy(update={"arguments": self._concealer.whole(call.arguments)}) for call in turn.tool_calls
            ]
            data = turn.model_dump_json(exclude_defaults=True).encode()
            stored = await asyncio.shield(host.keep(key, data, _memo_of(turn, settings.prices)))
            self._replaying = stored != data  # Another replica has taken the step over, and is ahead.
        if turn.truncated and booking.cut_short and not summarises:
            raise booking.cut_short
        return ModelTurn.model_validate_json(stored)

    async def _complete(self, request: Request, *, quietly: bool) -> Completion:
        with traces.span(f"chat {request.model}", "CLIENT", asked := _chat_attributes(request.model)) as span:
            completion = await self.provider.complete(request, _nobody if quietly else self._stream)
            used = {"input": completion.input_tokens, "output": completion.output_tokens}
            span.set({f"gen_ai.usage.{kind}_tokens": count for kind, count in used.items()})
        if metrics.instruments and (place := PLACE.get()):
            metrics.instruments.tokens(place.agent, asked, **used)
        return completion

    async def _stream(self, text: str) -> None:
        """Queue text for streaming. Chunks that arrive together are batched, so a busy replica sends fewer messages."""
        if text and not self._unsent:
            self._sending = asyncio.create_task(self._pass_on())
        self._unsent += text

    async def _pass_on(self, *, to_the_last: bool = False) -> None:
        text, self._unsent = self._concealer.piece(self._unsent), ""
        if to_the_last:
            text, self._concealer.held = text + self._concealer.held, ""
        await self._host.stream(text)

    def _time_left(self) -> float:
        if (left := self._give_up_at - self._host.time_at_work()) <= 0.005:
            raise errors.LlmLimit(
                f"the conversation passed its {spoken(self.limits.within)} limit. Increase within= in ctx.llm.ask"
            )
        return left

    async def _use_tools(self, turn: ModelTurn) -> None:
        self.history.messages.append(turn.message())
        for number, wanted in enumerate(turn.tool_calls):
            if number >= _MOST_CALLS_IN_A_TURN:
                call = ToolCall(tool=wanted.name, arguments=None, error="too many calls in one turn")
            else:
                self.calls.append(call := await self._recorded(f"{self.key}.{self._position}.{number}", wanted))
            content = f"Error: {call.error}" if call.error is not None else call.result
            self.history.messages.append({"role": "tool", "tool_call_id": wanted.id, "content": content})

    async def _recorded(self, key: str, wanted: ToolRequest) -> ToolCall:
        async with self._host.lock(key):  # An earlier attempt's thread may still be running this tool call.
            if self._replaying and (stored := await self._host.recall(key)):
                return ToolCall.model_validate_json(stored)
        call = ToolCall(tool=wanted.name, arguments=wanted.arguments)
        try:
            if (offer := self.tools.get(wanted.name)) is None:
                raise ToolError(f"there is no such tool. There are: {', '.join(self.tools) or 'none'}")
            checked = await self._permitted(key, offer, call)
        except ToolError as error:
            call.error = self._bounded(str(error))
            return await self._kept(key, call)
        using = self._use(key, offer, checked, call)
        return await (to_the_end(using) if offer.in_a_thread else using)

    async def _permitted(self, key: str, offer: Offer, call: ToolCall) -> Checked:
        checked = offer.check(call.arguments.strip() or "{}")
        if MASK in self._concealer.whole(shown := jsontext.as_text(checked.shown, ensure_ascii=False)):
            raise ToolError("the arguments hold a credential, which may not be passed on")
        await self.context._effects.confirm(self.claim)
        if offer.approval:
            # A generated default may differ on each attempt, so run with the arguments that the approver first saw.
            first = await self._host.keep(f"{key}.arguments", shown.encode())
            approved = jsontext.loads(first, as_written=True)
            if checked.shown != approved and (checked := offer.check(first.decode())).shown != approved:
                raise ToolError("the arguments are no longer the ones that approval was asked for")
        call.arguments = checked.shown
        if offer.approval and (why := await self._host.approve(key, offer.approval, offer.name, checked.shown)):
            raise ToolError(f"it was not approved: {why}")
        return checked

    async def _use(self, key: str, offer: Offer, checked: Checked, call: ToolCall) -> ToolCall:
        async with self._host.lock(key):
            try:
                call.result = self._bounded(await self._run(offer, checked.given, key))
            except ToolError as error:
                call.error = self._bounded(str(error))
            except LostResult as error:  # A later attempt must not run the tool again.
                call.result = "(The tool has run, but its result could not be passed on.)"
                await self._kept(key, call)
                raise errors.InvalidOutput(str(error)) from None
            return await self._kept(key, call)

    async def _kept(self, key: str, call: ToolCall) -> ToolCall:
        data = call.model_dump_json(exclude_defaults=True).encode()
        return ToolCall.model_validate_json(await asyncio.shield(self._host.keep(key, data, Memo(topic=TOOL))))

    async def _run(self, offer: Offer, arguments: Any, key: str) -> str:
        if self.context.stopped:
            raise asyncio.CancelledError
        own = self.context._for_tool(digest(self.context.idempotency_key, key), in_a_thread=offer.in_a_thread)
        left = self._time_left()
        try:
            async with asyncio.timeout(offer.timeout and min(offer.timeout, left)) as limit:
                with _tool_span(offer.name), own._effects.making(own._effects.claim_key(key, offer.name)):
                    return await offer.run(arguments, own)
        except TimeoutError:
            if not limit.expired():
                raise
            raise ToolError("it ran out of time, and may or may not have had its effect") from None

    def _bounded(self, text: str) -> str:
        most = self.limits.max_tool_output
        cut = f"\n(cut off: {len(text) - most:,} more characters)" if len(text) > most else ""
        return self._concealer.whole(text[: most + 1000])[:most].encode(errors="replace").decode() + cut


def _text(turn: ModelTurn) -> str:
    if turn.refusal:
        raise errors.LlmRefused(f"{turn.model} refused: {turn.refusal}")
    if turn.truncated:
        raise errors.LlmTruncated(
            f"the answer of {turn.model} was cut off. Increase max_tokens=, or ask for a shorter answer"
        )
    return turn.text


def _summary(turn: ModelTurn) -> str:
    """Return the text of a summary. Reject a truncated one, since the model might repeat work that it omits."""
    if turn.truncated:
        raise errors.LlmTruncated(f"the summary by {turn.model} was cut off. Increase context_budget= in ctx.llm.ask")
    if not _text(turn).strip():
        raise errors.LlmInvalidOutput(f"the summary by {turn.model} is empty")
    return turn.text


def _described(offer: Offer) -> Message:
    return {
        "type": "function",
        "function": {"name": offer.name, "description": offer.description, "parameters": offer.schema},
    }


def _memo_of(turn: ModelTurn, prices: Mapping[str, tuple[float, float]]) -> Memo:
    """The usage goes into the entry, so that a run's totals can be added up without reading any body."""
    memo = Memo(topic=TURN, input_tokens=turn.input_tokens or 0, output_tokens=turn.output_tokens or 0)
    if price := prices.get(turn.model):
        memo.nano_cost = round((memo.input_tokens * price[0] + memo.output_tokens * price[1]) * 1000)
    return memo


async def _nobody(_: str) -> None:
    pass


def _chat_attributes(model: str) -> dict[str, str]:
    """Return the span attributes of a request. The provider's name is that of the protocol, whatever the server."""
    return {"gen_ai.operation.name": "chat", "gen_ai.provider.name": "openai", "gen_ai.request.model": model}


def _tool_span(name: str) -> traces.Span:
    attributes = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": name}
    return traces.span(f"execute_tool {name}", "INTERNAL", attributes)
