"""This module implements the `Provider` that is used outside tests. It sends one request, and reads its answer."""

from __future__ import annotations

import asyncio
import json
from collections.abc import Awaitable, Callable

from cachetools import LRUCache, TTLCache
from pydantic_ai.direct import model_request_stream
from pydantic_ai.messages import (
    ModelResponse,
    PartDeltaEvent,
    PartStartEvent,
    TextPart,
    TextPartDelta,
    ThinkingPart,
    ToolCallPart,
)
from pydantic_ai.models.openai import OpenAIChatModel

from handfast.contracts.errors import AgentError
from handfast.llm.providers.chat import EXCHANGE, Exchange
from handfast.llm.providers.failures import as_failure
from handfast.llm.providers.forms import Form, forms_of, messages_for, model_for, origin_of, parameters_of, settings_of
from handfast.llm.providers.messages import Translation, state_of
from handfast.llm.providers.routes import Route, Routes
from handfast.llm.tokens import likely_tokens
from handfast.llm.wire import LONGEST_ANSWER, Completion, ModelFacts, Request, ToolRequest, too_long

_MOST_MODELS = 1000
_SECONDS_TO_REMEMBER_A_FORM = 600
"""A server may be replaced by a better one, or may have refused the usual form by accident."""


class Providers:
    """This class sends each request to the provider that its model's name selects."""

    default_model: str | None = None

    def __init__(self) -> None:
        self._builder = Routes()
        self._routes: LRUCache[str, Route] = LRUCache(_MOST_MODELS)
        self._forms: TTLCache[object, Form] = TTLCache(_MOST_MODELS, _SECONDS_TO_REMEMBER_A_FORM)
        self._building, self._turnstile = asyncio.Lock(), asyncio.Lock()

    async def close(self) -> None:
        await self._builder.close()

    async def facts_of(self, model: str) -> ModelFacts:
        route = await self._route(model)
        return ModelFacts(route.model.system, route.thinks)

    async def _route(self, name: str) -> Route:
        if name not in self._routes:
            async with self._building:
                if name not in self._routes:
                    self._routes[name] = await asyncio.to_thread(self._builder.to, name)
        return self._routes[name]

    async def complete(self, request: Request, on_text: Callable[[str], Awaitable[None]]) -> Completion:
        route = await self._route(request.model)
        forms = forms_of(request, route)
        kind = (route.name, *forms, request.response_format and request.response_format["json_schema"]["name"])
        if accepted := self._forms.get(kind):
            forms = list(dict.fromkeys([accepted, *forms]))
        # Let one request start in each iteration of the event loop. Otherwise a burst of requests would advance in
        # lockstep, and none would be sent until all were ready.
        async with self._turnstile:
            await asyncio.sleep(0)
        refusals: list[AgentError] = []
        for form in forms:
            try:
                completion = await _exchange(request, route, form, on_text)
            except Exception as error:
                failure, status = as_failure(error, route.key_variable), getattr(error, "status_code", 0)
                # A compatible server need not have the Responses API, and may then answer anything there.
                is_a_guess = model_for(request, route, form) is route.responses
                if is_a_guess and (status in (404, 405, 501) or (refusals and form.other_api and status != 429)):
                    continue
                if not vars(failure).get("is_about_the_form"):
                    raise failure from None
                refusals.append(failure)
            else:
                if form != forms[0]:
                    self._forms[kind] = form
                return completion
        raise _explained(refusals)


def _explained(refusals: list[AgentError]) -> AgentError:
    """The first refusal may be about something that can be left out, and the last about what cannot."""
    first, last = refusals[0], refusals[-1]
    if first.args == last.args:
        return first
    both = type(first)(f"{first.args[0].rstrip('.')}. To a plainer request, {last.args[0]}")
    vars(both)["unspent"] = True
    return both


async def _exchange(
    request: Request, route: Route, form: Form, on_text: Callable[[str], Awaitable[None]]
) -> Completion:
    model, exchange, length = model_for(request, route, form), Exchange(), 0
    origin, verbatim = origin_of(route, model), exchange.verbatim if isinstance(model, OpenAIChatModel) else None
    settings, parameters = settings_of(request, route, model, form), parameters_of(request, model, form)
    translation = Translation(origin, request.files, form.plain_messages, verbatim)
    messages = translation.of(messages_for(request, model, parameters))
    before = EXCHANGE.set(exchange)
    try:
        async with model_request_stream(
            model, messages, model_settings=settings, model_request_parameters=parameters, instrument=False
        ) as stream:
            async for event in stream:
                if isinstance(event, PartStartEvent) and isinstance(event.part, TextPart):
                    await on_text(event.part.content)
                elif isinstance(event, PartDeltaEvent):
                    piece = getattr(event.delta, "content_delta", None) or getattr(event.delta, "args_delta", None)
                    if (length := length + len(piece or "") + 1) > LONGEST_ANSWER:
                        raise too_long()
                    if isinstance(event.delta, TextPartDelta):
                        await on_text(event.delta.content_delta)
    finally:
        EXCHANGE.reset(before)
    return _completion(stream.get(), route, origin, exchange.broken_off)


def _completion(response: ModelResponse, route: Route, origin: str, broken_off: str | None) -> Completion:
    usage, details, finish = response.usage, response.provider_details or {}, response.finish_reason
    completion = Completion(answered_by=response.model_name or route.model.model_name)
    thoughts = [part.content for part in response.parts if isinstance(part, ThinkingPart)]
    completion.thinking_tokens = usage.output_reasoning_tokens or sum(likely_tokens(one) + 1 for one in thoughts)
    if usage.input_tokens or usage.output_tokens:
        completion.input_tokens, completion.output_tokens = usage.input_tokens, usage.output_tokens
        completion.cost = route.cost(usage, completion.answered_by)
    if finish == "tool_call" and not any(isinstance(part, ToolCallPart) for part in response.parts):
        broken_off = broken_off or "tool_calls, though it has none"
    if finish == "content_filter":
        completion.refusal = str(details.get("refusal") or "a content filter stopped it")
    elif broken_off or finish not in ("stop", "tool_call", "length") or response.state != "complete":
        completion.broken_off = str(broken_off or details.get("finish_reason") or finish or "none")[:100]
        return completion
    text = "".join(part.content for part in response.parts if isinstance(part, TextPart))
    completion.text = (text.lstrip() if thoughts else text).encode(errors="replace").decode()
    completion.tool_calls = [
        ToolRequest(id=part.tool_call_id, name=part.tool_name, arguments=_arguments(part))
        for part in response.parts
        if isinstance(part, ToolCallPart)
    ]
    completion.truncated, completion.provider_state = finish == "length", state_of(response, origin)
    return completion


def _arguments(call: ToolCallPart) -> str:
    return call.args if isinstance(call.args, str) else json.dumps(call.args or {}, ensure_ascii=False)
