"""This module implements `ctx.llm`. It checks the options of `ask`, and runs a `Conversation` for each call."""

from __future__ import annotations

import contextlib
import functools
import itertools
import json
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextvars import ContextVar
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
from handfast.llm.history import History, ToolCall, request_for_summary
from handfast.llm.output import Output
from handfast.llm.prompts import Prompt, instructed, messages_of
from handfast.llm.thread import Earlier, HeldThread, recall, remember
from handfast.llm.tools import AgentTool, Tool, Toolset, by_name
from handfast.llm.wire import Message

T = TypeVar("T")

_ASK, _CONVERSATION, _BY_POSITION = "\0ask ", "a language model", "by position"
_MOST_PARTS = 20
_OURS_TO_SET = {"model", "messages", "stream", "tools", "response_format", "max_tokens", "max_completion_tokens", "n"}
_THREADS_HELD: ContextVar[frozenset[str]] = ContextVar("threads_held", default=frozenset())


class AskOptions(TypedDict, total=False):
    """These are the keyword arguments of `ctx.llm.ask`."""

    model: str | Sequence[str]
    """This names a language model, or several to try in order. The default is HANDFAST_MODEL."""
    system: str
    """These are the model's instructions."""
    tools: Sequence[Toolset | Callable[..., Any]]
    """The model may call these functions, agents and toolsets, and nothing else."""
    repairs: int
    """The model is shown the errors in an invalid answer, and asked again, at most this many times."""
    max_turns: int
    """The model may answer with tool calls at most this many times."""
    max_tokens: int
    """One answer may have this many tokens. Thinking gets room on top."""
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
    thread: str | None
    """The model is sent what the team's agents have asked under this name before, in any run, and its answers."""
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

    @overload  # A union or a Literal is not a class, so `type[T]` does not match it.
    async def ask(self, prompt: Prompt, *, output: object, **options: Unpack[AskOptions]) -> Any: ...

    async def ask(self, prompt: Prompt, *, output: Any = str, **options: Unpack[AskOptions]) -> Any:
        """Ask a language model, and return its answer as a valid `output`.

        The prompt is text, a list of texts, `File`s and `Image`s, or a list of chat messages. `output` is any type that
        Pydantic can validate. Every failure raises an error with a code.
        """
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
        given, system, thread = messages_of(prompt), options.get("system"), options.get("thread")
        provider = await clients.provider()
        chosen = options.get("model") or clients.settings.model or provider.default_model
        if not chosen:
            raise LlmNotConfigured("no model is named. Set HANDFAST_MODEL, or pass model=")
        models = [name.strip() for name in chosen.split(",")] if isinstance(chosen, str) else list(chosen)
        messages = instructed(given.chat, system, shape.instruction if toolsets else None)
        claim = await self._claim(messages, shape, options.get("key"), template, thread)
        async with contextlib.AsyncExitStack() as stack:
            stack.enter_context(context._effects.making(claim))
            begin, earlier = functools.partial(Conversation, context, provider, claim, models), Earlier([], {})
            if thread is not None:
                held = await stack.enter_async_context(self._holding(thread, claim, limits.within))
                earlier = await recall(
                    held, claim.effect.id, limits.context_budget, functools.partial(_summarise, begin, limits)
                )
            offers = [
                offer for toolset in toolsets for offer in await stack.enter_async_context(toolset.offers(context))
            ]
            history = History(messages, earlier.messages)
            conversation = begin(
                claim.effect.id, history, shape, limits, by_name(offers), options.get("options", {}),
                earlier.files | given.files, self.tool_calls,
            )  # fmt: skip
            answer = await conversation.run()
            if thread is not None:
                await remember(held, f"{claim.effect.id}.{conversation.position}", history.exchange(), given.files)
            return answer

    @contextlib.asynccontextmanager
    async def _holding(self, thread: str, claim: Claim, within: float) -> AsyncIterator[HeldThread]:
        context = self._context
        if (own := digest(context._host.identity, thread)) in _THREADS_HELD.get():
            raise LlmBadRequest("a tool cannot ask in the thread of its own conversation. Give it another thread=")
        before = _THREADS_HELD.set(_THREADS_HELD.get() | {own})
        try:
            async with context._host.thread(thread, claim.effect, within, lambda: context.stopped) as held:
                yield held
        finally:
            _THREADS_HELD.reset(before)

    async def _claim(
        self, messages: list[Message], shape: Output, key: str | None, template: str | None, thread: str | None
    ) -> Claim:
        """Find the conversation by its key, by its position if handfast has built it, or else by its prompt."""
        context, salt = self._context, self._context.idempotency_key
        where = [] if thread is None else [thread]
        mark = digest(salt, key or json.dumps([messages, shape.fingerprint], default=str), *where)
        found_by = key and mark
        if template is not None and not key:
            found_by = _BY_POSITION
            # Release 0.2.0 stored it under its prompt. Under a new template it begins anew, unless it has run a tool.
            if context._host.fresh or not await context._host.has(f"{_ASK}{mark}.1.0"):
                mark = digest(salt, json.dumps([template, messages[:-1], shape.fingerprint], default=str), *where)
        texts = {f"message {number}": json.dumps(message, default=str) for number, message in enumerate(messages, 1)}
        parts = {"the prompt": str(texts)} if len(texts) > _MOST_PARTS else texts
        parts |= {"the output type": json.dumps(shape.fingerprint)} | dict(zip(["the thread"], where, strict=False))
        _, summary = summarise(parts, salt)
        ids = (f"{_ASK}{mark}.{number}" for number in itertools.count(1))
        wanted = Effect(_CONVERSATION, mark, found_by or "", parts=summary)
        return await context._effects.claim(wanted, "a conversation that runs tools", ids, is_numbered=True)


async def _summarise(begin: Callable[..., Conversation], limits: Limits, key: str, oldest: Earlier) -> str:
    history = History(request_for_summary(oldest.messages, limits.context_budget, whole=True))
    summary: str = await begin(key, history, Output.of(str), limits, files=oldest.files, is_a_summary=True).run()
    return summary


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
    if not isinstance(thread := options.get("thread"), str | None) or thread == "":
        raise Site.here().mistake(f"thread= takes text that is not empty, such as a chat's id, and not {thread!r:.80}.")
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
