"""This module implements `ctx.llm`. It checks the options of `ask`, and runs a `Conversation` for each call."""

from __future__ import annotations

import contextlib
import itertools
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypedDict, TypeVar, Unpack, overload

from pydantic import PydanticUserError

from handfast.contracts.contract import Contract
from handfast.contracts.declarations import Duration, Site, seconds, whole_number
from handfast.contracts.errors import LlmBadRequest, LlmNotConfigured
from handfast.contracts.exceptions import DeclarationError, suggestion
from handfast.core.effects import Claim, Effect, summarise
from handfast.core.facts import digest
from handfast.llm.context import StepContext
from handfast.llm.conversation import Conversation, Limits
from handfast.llm.history import History, ToolCall
from handfast.llm.output import Output
from handfast.llm.tools import AgentTool, Tool, Toolset, by_name
from handfast.llm.wire import Message, Prompt, messages_of

T = TypeVar("T")

_ASK, _CONVERSATION, _BY_POSITION = "\0ask ", "a language model", "by position"
_MOST_PARTS = 20
_OURS_TO_SET = {"model", "messages", "stream", "tools", "response_format", "max_tokens", "max_completion_tokens", "n"}


class AskOptions(TypedDict, total=False):
    """These are the keyword arguments of `ctx.llm.ask`."""

    model: str | Sequence[str]
    """This names a language model, or several to try in order. The default is HANDFAST_MODEL."""
    system: str
    tools: Sequence[Toolset | Callable[..., Any]]
    repairs: int
    """The model is shown the errors in an invalid answer, and asked again, at most this many times."""
    max_turns: int
    """The model may answer with tool calls at most this many times."""
    max_tokens: int
    max_tool_output: int
    """A tool's result is cut off after this many characters."""
    context_budget: int
    """Older messages are summarised to keep the conversation within this many tokens."""
    timeout: Duration
    """This is the time limit for one request."""
    within: Duration
    """This is the time limit for the whole conversation. Time spent waiting for agents and people does not count."""
    key: str
    """A later attempt finds the stored conversation by this key. By default it finds it by the prompt."""
    options: Mapping[str, Any]
    """These are further fields of the request, such as temperature."""


class LLM:
    """This class is `ctx.llm`, through which a handler asks a language model."""

    def __init__(self, context: StepContext) -> None:
        self._context = context
        self.tool_calls: list[ToolCall] = []
        """These are the tool calls of this attempt's conversations, as recorded and not as the model reports them."""

    @overload
    async def ask(self, prompt: Prompt, **options: Unpack[AskOptions]) -> str: ...

    @overload
    async def ask(self, prompt: Prompt, *, output: type[T], **options: Unpack[AskOptions]) -> T: ...

    async def ask(self, prompt: Prompt, *, output: Any = str, **options: Unpack[AskOptions]) -> Any:
        """Ask a model, and return its answer as a valid `output`. Every failure raises an error with a code."""
        return await self._ask(prompt, output, options)

    async def _ask(self, prompt: Prompt, output: Any, options: AskOptions, template: str | None = None) -> Any:
        context, clients = self._context, self._context._host.clients
        try:
            limits, toolsets = read_options(options)
        except DeclarationError as mistake:  # Trying again cannot help.
            raise LlmBadRequest(str(mistake)) from None
        try:
            shape = Output.of(output)
        except (TypeError, PydanticUserError):
            raise LlmBadRequest(f"output= takes a type that Pydantic can validate, not {output!r:.100}") from None
        system = "\n\n".join(filter(None, [options.get("system"), shape.instruction if toolsets else None]))
        messages = messages_of(prompt, system)
        provider = await clients.provider()
        chosen = options.get("model") or clients.settings.model or provider.default_model
        if not chosen:
            raise LlmNotConfigured("no model is named. Set HANDFAST_MODEL, or pass model=")
        models = [name.strip() for name in chosen.split(",")] if isinstance(chosen, str) else list(chosen)
        claim = await self._claim(messages, shape, options.get("key"), template)
        async with contextlib.AsyncExitStack() as stack:
            stack.enter_context(context._effects.making(claim))
            offers = [
                offer for toolset in toolsets for offer in await stack.enter_async_context(toolset.offers(context))
            ]
            conversation = Conversation(
                context, provider, claim, models, History(messages), shape, by_name(offers), limits,
                options.get("options", {}), self.tool_calls,
            )  # fmt: skip
            return await conversation.run()

    async def _claim(self, messages: list[Message], shape: Output, key: str | None, template: str | None) -> Claim:
        """Find the conversation by its key, by its position if handfast has built it, or else by its prompt."""
        context, salt = self._context, self._context.idempotency_key
        mark = digest(salt, key or json.dumps([messages, shape.format], default=str))
        found_by = key and mark
        if template is not None and not key:
            found_by = _BY_POSITION
            # Release 0.2.0 stored it under its prompt. Under a new template it begins anew, unless it has run a tool.
            if context._host.fresh or not await context._host.has(f"{_ASK}{mark}.1.0"):
                mark = digest(salt, json.dumps([template, messages[:-1], shape.format], default=str))
        texts = {f"message {number}": json.dumps(message, default=str) for number, message in enumerate(messages, 1)}
        parts = {"the prompt": str(texts)} if len(texts) > _MOST_PARTS else texts
        _, summary = summarise(parts | {"the output type": json.dumps(shape.format)}, salt)
        ids = (f"{_ASK}{mark}.{number}" for number in itertools.count(1))
        wanted = Effect(_CONVERSATION, mark, found_by or "", parts=summary)
        return await context._effects.claim(wanted, "a conversation that runs tools", ids, is_numbered=True)


def read_options(options: AskOptions) -> tuple[Limits, list[Toolset]]:
    """Return the limits and the toolsets that the options specify. Raise DeclarationError if an option is invalid."""
    known = AskOptions.__annotations__.keys()
    for name in options.keys() - known:
        hint = suggestion(name, known) or f' A field of the request goes in options={{"{name}": ...}}.'
        raise Site.here().mistake(f"ask has no option {name}=.{hint}")
    for name in _OURS_TO_SET & options.get("options", {}).keys():
        raise Site.here().mistake(f"options= may not set {name!r}, which handfast sets itself.")
    try:
        json.dumps(dict(options.get("options", {})), allow_nan=False)
    except (TypeError, ValueError) as error:
        raise Site.here().mistake(f"options= must be plain JSON: {error}.") from None
    repairs, max_tokens = options.get("repairs", 2), options.get("max_tokens")
    limits = Limits(
        repairs=repairs and whole_number(repairs, "repairs"),
        max_turns=whole_number(options.get("max_turns", 10), "max_turns"),
        max_tokens=None if max_tokens is None else whole_number(max_tokens, "max_tokens"),
        max_tool_output=whole_number(options.get("max_tool_output", 20_000), "max_tool_output"),
        context_budget=whole_number(options.get("context_budget", 60_000), "context_budget"),
        timeout=seconds(options.get("timeout", 180), "timeout"),
        within=seconds(options.get("within", 900), "within"),
    )
    return limits, [_toolset(tool) for tool in options.get("tools", ())]


def _toolset(tool: Toolset | Callable[..., Any]) -> Toolset:
    if isinstance(tool, Toolset):
        return tool
    if isinstance(contract := getattr(tool, "contract", None), Contract):
        named = AgentTool(contract.name)
        named.contract = contract
        return named
    return Tool(tool)
