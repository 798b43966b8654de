"""This module gets one turn from a language model: it reserves tokens, streams the text, and stores the turn."""

from __future__ import annotations

import asyncio
import dataclasses
from collections.abc import Callable
from typing import NamedTuple

from handfast.contracts import errors
from handfast.contracts.declarations import spoken
from handfast.core.entries import TURN, Memo
from handfast.llm.budget import USUAL_ANSWER, Booking
from handfast.llm.files import measure_with_files
from handfast.llm.history import ModelTurn
from handfast.llm.host import Host
from handfast.llm.tokens import Measure, PromptSize, likely_tokens, measure, media_in
from handfast.llm.wire import Completion, Provider, Request
from handfast.telemetry import metrics, traces
from handfast.telemetry.place import PLACE
from handfast.telemetry.secrets import Concealer, redact

_LEAST_ROOM, _USUAL_ROOM, _MOST_ROOM = 1024, 16_384, 65_536
"""Providers count thinking against the limit on an answer, so a model that thinks gets this many tokens on top."""


class Asked(NamedTuple):
    turn: ModelTurn
    is_ours: bool
    """If this is false, another replica has taken the step over, and is ahead."""


@dataclasses.dataclass
class Turns:
    """This class makes one conversation's requests."""

    host: Host
    provider: Provider
    timeout: float
    time_left: Callable[[], float]
    """This returns the conversation's seconds, or raises LlmLimit if it has none left."""
    summarises_a_thread: bool = False

    def __post_init__(self) -> None:
        self._rooms = self.host.clients.thinking_rooms
        self._ceilings: dict[str, int] = {}
        self._concealer, self._unsent = Concealer(), ""

    async def ask(self, key: str, request: Request, blank: ModelTurn, *, quietly: bool) -> Asked:
        """Store the model's answer under `key`, with the other fields of `blank`. Raises an error with a code."""
        facts, model = await self.provider.facts_of(request.model), request.model
        answer = request.max_tokens or (USUAL_ANSWER if self.host.has_a_budget else None)
        ceiling = self._ceilings.get(model, _MOST_ROOM)
        room = min(self._rooms.get(model, _USUAL_ROOM * facts.thinks), ceiling) if answer else 0
        attributes = {"gen_ai.operation.name": "chat", "gen_ai.provider.name": facts.provider}
        while True:
            try:
                return await self._ask(key, request, blank, answer, room, attributes, quietly=quietly)
            except (errors.LlmBadRequest, errors.LlmContextTooLong) as refusal:
                if not (room and vars(refusal).get("unspent")):
                    raise
                # The room may be more than the model can give.
                self._ceilings[model] = room = room // 4 if room > _LEAST_ROOM else 0

    async def _ask(
        self,
        key: str,
        request: Request,
        blank: ModelTurn,
        answer: int | None,
        room: int,
        attributes: dict[str, str],
        *,
        quietly: bool,
    ) -> Asked:
        host, seconds = self.host, min(self.timeout, self.time_left())
        prompt = await self._measured(request) if host.has_a_budget else None

        def size() -> PromptSize:
            return host.clients.estimator.size_of(prompt) if prompt else PromptSize(0, 0)

        async with host.booking(key, size, answer and answer + room, seconds) as booking:
            request = dataclasses.replace(request, max_tokens=booking.max_tokens)
            completion = await self._in_time(request, booking, seconds, attributes, quietly=quietly)
            booking.used = _used(completion, size())
            if prompt and completion.input_tokens:
                host.clients.estimator.learn(prompt, completion.input_tokens)
            turn = blank.model_copy(update=self._concealed(completion))
            if answer and not booking.cut_short:
                turn.starved = self._needs_more_room(turn, answer, room)
            data = turn.model_dump_json(exclude_defaults=True).encode()
            stored = await asyncio.shield(host.keep(key, data, self._memo_of(turn)))
        if turn.truncated and booking.cut_short:
            raise booking.cut_short
        return Asked(turn, True) if stored == data else Asked(ModelTurn.model_validate_json(stored), False)

    async def _measured(self, request: Request) -> Measure:
        if not media_in(request.messages):
            return measure(request)
        return await asyncio.to_thread(measure_with_files, request, self.host.clients.settings.image_tokens)

    async def _in_time(
        self, request: Request, booking: Booking, seconds: float, attributes: dict[str, str], *, quietly: bool
    ) -> Completion:
        try:
            async with asyncio.timeout(seconds):  # The HTTP client's own timeout restarts with each byte.
                self._concealer.held = ""
                completion = await self._traced(request, attributes, quietly=quietly)
                await self._pass_on(to_the_last=True)
        except TimeoutError:
            self.time_left()
            raise errors.LlmTimeout(f"{request.model} did not finish within {spoken(seconds)}") from None
        except errors.AgentError as failure:
            booking.used = 0 if vars(failure).get("unspent") else None
            raise
        return completion

    async def _traced(self, request: Request, attributes: dict[str, str], *, quietly: bool) -> Completion:
        asked = attributes | {"gen_ai.request.model": request.model}
        with traces.span(f"chat {request.model}", "CLIENT", asked) as span:
            completion = await self.provider.complete(request, _nobody if quietly else self._stream)
            used = {"input": completion.input_tokens, "output": completion.output_tokens}
            answered = {"gen_ai.response.model": completion.answered_by or request.model}
            span.set({f"gen_ai.usage.{kind}_tokens": count for kind, count in used.items()})
            span.set(answered)
        if metrics.instruments and (place := PLACE.get()):
            metrics.instruments.tokens(place.agent, asked | answered, **used)
        return completion

    def _needs_more_room(self, turn: ModelTurn, answer: int, room: int) -> bool:
        """Return whether thinking has cut the answer off, and note how much room the model is to have from now on."""
        used = turn.output_tokens or answer + room
        # Some providers show only a summary of the thinking, or none, and do not count it apart.
        is_silent = turn.truncated and not (turn.text.strip() or turn.tool_calls) and 2 * used > answer + room
        thinking = max(turn.thinking_tokens, used - _tokens_said(turn)) if turn.thinking_tokens or is_silent else 0
        is_starved = turn.truncated and thinking > room and used - thinking < answer
        ceiling = self._ceilings.get(turn.model, _MOST_ROOM)
        if thinking or room:
            wanted = max(4 * room, 4 * _LEAST_ROOM) if is_starved or (thinking and not room) else room
            self._rooms[turn.model] = min(wanted, ceiling)
        return is_starved and room < ceiling

    def _concealed(self, completion: Completion) -> dict[str, object]:
        whole = self._concealer.whole
        calls = [call.model_copy(update={"arguments": whole(call.arguments)}) for call in completion.tool_calls]
        refusal = completion.refusal and redact(completion.refusal)
        return dict(completion) | {"text": whole(completion.text), "refusal": refusal, "tool_calls": calls}

    def _memo_of(self, turn: ModelTurn) -> Memo:
        """The usage goes into the entry, so that totals can be added up without reading any body."""
        memo = Memo(topic=TURN, model=turn.author[:200], team=self.host.team)
        memo.summarises_a_thread = self.summarises_a_thread
        memo.input_tokens, memo.output_tokens = turn.input_tokens or 0, turn.output_tokens or 0
        prices, names = self.host.clients.settings.prices, (turn.model, turn.model.partition(":")[2], turn.author)
        price = next((prices[name] for name in names if name in prices), None)
        if price and turn.input_tokens is not None:
            memo.nano_cost = round((memo.input_tokens * price[0] + memo.output_tokens * price[1]) * 1000)
        elif turn.cost is not None:
            memo.nano_cost = round(turn.cost * 1e9)
        return memo

    async def _stream(self, text: str) -> None:
        """Queue text for streaming. Chunks that arrive together are batched, so a busy replica sends fewer messages."""
        if text and not self._unsent:
            self._sending = asyncio.create_task(self._pass_on())
        self._unsent += text

    async def _pass_on(self, *, to_the_last: bool = False) -> None:
        text, self._unsent = self._concealer.piece(self._unsent), ""
        if to_the_last:
            text, self._concealer.held = text + self._concealer.held, ""
        await self.host.stream(text)


def _used(completion: Completion, prompt: PromptSize) -> int | None:
    """Return the tokens that count against the budget, or None if nobody can tell."""
    if completion.input_tokens is not None and completion.output_tokens is not None:
        return completion.input_tokens + completion.output_tokens
    if completion.broken_off or completion.truncated:
        return None
    return prompt.likely + _tokens_said(completion) + completion.thinking_tokens


def _tokens_said(completion: Completion) -> int:
    calls = (f"{call.name} {call.arguments}" for call in completion.tool_calls)
    return likely_tokens(" ".join([completion.text, *calls]))


async def _nobody(_: str) -> None:
    pass
