"""This module defines the tools that a language model may call: typed functions and other agents.

`handfast.llm.functions` reads a callable's parameters, and `handfast.llm.mcp` adds the tools of an MCP server.
"""

from __future__ import annotations

import asyncio
import functools
import inspect
import json
import math
import re
import threading
import unicodedata
from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Generator, Iterator, Sequence
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

from pydantic import ValidationError

from handfast.contracts import jsontext
from handfast.contracts.blobs import KIND, JsonWithBlobs
from handfast.contracts.codec import BASE64, untyped_json
from handfast.contracts.contract import Contract
from handfast.contracts.declarations import Duration, Site, seconds
from handfast.contracts.errors import CallFailed, InvalidOutput, LlmBadRequest
from handfast.contracts.exceptions import FieldProblem, InvalidEvent, explain, listed
from handfast.contracts.policies import Escalate
from handfast.contracts.schema import documents
from handfast.contracts.schema.json_schema import Schema, resolve
from handfast.core.effects import Claim, Effect
from handfast.core.facts import call_identity, digest
from handfast.llm.context import StepContext
from handfast.llm.functions import Function
from handfast.llm.host import Answered
from handfast.threads import in_thread

_PORTABLE_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,63}")
"""OpenAI and Anthropic limit a name's characters and length, and Gemini its first character too."""
_MOST_ITEMS = 100_000
COPY_A_FILE = "To pass a file, copy the whole reference that you were given for it"


class ToolError(Exception):
    """Raise this in a tool to tell the model what went wrong. Any other error ends the attempt."""


class LostResult(Exception):
    """A tool has run, and what it returned would not reach the model whole."""


class Checked(NamedTuple):
    """This holds the validated arguments of a tool call, in two forms."""

    shown: dict[str, Any]
    """These are the arguments as JSON values, which the approver sees and the log stores."""
    given: Any
    """These are the same arguments in the form that the tool takes."""


@dataclass(frozen=True)
class Offer:
    """An offer describes one tool to the language model, and holds the functions that the runtime calls it with."""

    name: str
    """The model calls the tool by this name, which is changed if a provider would refuse the one that was given."""
    description: str
    schema: Schema
    """This describes the arguments. It always has `type` and `properties` at its top, as providers require."""
    check: Callable[[str], Checked]
    """This function validates the JSON arguments, and raises ToolError if they are wrong."""
    run: Callable[[Any, StepContext], Awaitable[str]]
    approval: Escalate | None
    timeout: float | None
    in_a_thread: bool = False
    is_a_call: bool = False
    """The tool is another agent, so its work is a step of its own."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "name", _portable(self.name))
        object.__setattr__(self, "schema", _of_an_object(self.schema))


def _portable(name: str) -> str:
    """Return a name that every provider accepts.

    A changed name ends in a hash of the original. So it differs from the other tools' names without depending on them,
    and a stored call or approval means the same tool on every attempt.
    """
    if _PORTABLE_NAME.fullmatch(name):
        return name
    unaccented = "".join(one for one in unicodedata.normalize("NFKD", name) if not unicodedata.combining(one))
    stem = re.sub(r"[^A-Za-z0-9_-]+", "_", unaccented).strip("_-")
    return f"{stem if stem[:1].isalpha() else f'tool_{stem}':.55}_{digest(name)[:8]}"


def _of_an_object(schema: Schema) -> Schema:
    """The schema of a model that contains itself has only a reference at its top."""
    top = {key: value for key, value in (resolve(schema, schema) | schema).items() if key != "$ref"}
    return top | {"type": "object", "properties": top.get("properties", {})}


class Toolset:
    """This is the base class of the items in `tools=`. Each supplies one or more offers for a conversation."""

    def __init__(self, approval: Escalate | None, timeout: Duration | None) -> None:
        if approval is not None and (not isinstance(approval, Escalate) or approval.when):
            raise Site.here().mistake(
                'approval= says whom to ask, like approval=Escalate(to="finance"), with no when=.'
            )
        self.approval, self.timeout = approval, None if timeout is None else seconds(timeout, "timeout")

    def offers(self, context: StepContext) -> AbstractAsyncContextManager[Sequence[Offer]]:
        raise NotImplementedError


class Tool(Toolset):
    """This class makes a typed callable a tool. Wrap one only to give it options: a bare function works too.

    Its docstring is its description. A parameter of type `Context` gets one with an idempotency key for this call.
    An `async def` runs on the event loop, and anything else is called in a thread. If the call returns an awaitable,
    that is awaited on the event loop. If it returns an iterator, the model gets a list of the items. A parameter that
    is annotated with a `Resource` gets that resource, and is hidden from the model.

    Args:
        function: A function, method, partial or class whose parameters are annotated.
        name: The name that the model calls it by. The default is the function's.
        approval: Whom to ask before each call, as in `Escalate(to="finance")`. By default nobody is asked.
        timeout: How long one call may take, in seconds or as a `timedelta`. None sets no limit.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        *,
        name: str | None = None,
        approval: Escalate | None = None,
        timeout: Duration | None = 60,
    ) -> None:
        super().__init__(approval, timeout)
        site = Site.here()
        if name and not (isinstance(name, str) and re.fullmatch(r"[A-Za-z0-9_-]{1,64}", name)):
            raise site.mistake(f"name={name!r:.100} cannot name a tool. Use up to 64 ASCII letters, digits, _ and -.")
        self._function = Function(function, name, site)

    @asynccontextmanager
    async def offers(self, context: StepContext) -> AsyncIterator[Sequence[Offer]]:
        one, blocks = self._function, not self._function.is_async
        yield [
            Offer(one.name, one.description, one.schema, self._check, self._run, self.approval, self.timeout, blocks)
        ]

    def _check(self, arguments: str) -> Checked:
        function, data = self._function, arguments.encode(errors="replace")
        try:
            valid = function.codec.read(data)
            shown = jsontext.loads(function.codec.dump(valid))
            written = jsontext.loads(data)
            if function.is_a_model:  # The class may be set to ignore a key that it does not know.
                _refuse(_unknown_parameters(written, function.schema))
        except (ValidationError, InvalidEvent) as error:
            why = explain(error) if isinstance(error, ValidationError) else error
            raise ToolError(f"the arguments are wrong: {why}") from None
        if not _is_finite(function.adapter.dump_python(valid, warnings=False)):
            raise ToolError("the arguments are wrong: a number is not finite")
        return Checked(shown, valid)

    async def _run(self, arguments: Any, context: StepContext) -> str:
        name = self._function.name
        try:
            result = await self._result(arguments, context)
        except _TooManyItems:
            raise LostResult(f"the tool {name} yields over {_MOST_ITEMS:,} items. Have it yield one page") from None
        except TypeError as error:
            self._function.explain(error)
            raise
        if isinstance(result, str):
            return result
        try:
            data = untyped_json(result, _own_text)
            if isinstance(data, JsonWithBlobs):  # The model may put one of their references into its answer.
                await context._host.keep(f"\0files {context.idempotency_key}", data)
        except (InvalidEvent, InvalidOutput) as error:
            # The host's own message is about the key of a `ctx.once`, and the error behind it is about the file.
            why = (error.__context__ or error) if isinstance(error, InvalidOutput) else error
            raise LostResult(f"the tool {name} has run, but its result cannot be passed on: {why}") from None
        return data.decode()

    async def _result(self, arguments: Any, context: StepContext) -> Any:
        function, given_up = self._function, threading.Event()
        resources = await context._host.clients.resources.values_of(function.resources) if function.resources else {}
        call = functools.partial(function.call, arguments, context, resources)
        if function.is_async:
            return await _finished(call())
        try:
            returned = await in_thread(lambda: _listed(call(), given_up), function.name)
        finally:
            given_up.set()
        if not _is_pending(returned):
            return returned
        context._in_a_thread = False  # This call has a context of its own, and the rest of it runs on the event loop.
        if not function.wraps_async:  # The plain function may have had an effect, so its result must be stored.
            return await _finished(returned)
        with _cancelled_on_stop(context, returned):
            return await _finished(returned)


class _TooManyItems(Exception):
    """An iterator that a tool returned seems to have no end."""


def _is_pending(value: object) -> bool:
    return inspect.isawaitable(value) or isinstance(value, AsyncIterator | Future)


async def _finished(value: Any) -> Any:
    """Do the work that a value stands for, on the event loop, and return its result."""
    while _is_pending(value):
        if inspect.isawaitable(value):
            value = await value
        else:
            value = await (asyncio.wrap_future(value) if isinstance(value, Future) else _collected(value))
    return _listed(value, threading.Event())


async def _collected(iterator: AsyncIterator[Any]) -> list[Any]:
    items = []
    try:
        async for item in iterator:
            items.append(item)
            if len(items) > _MOST_ITEMS:
                raise _TooManyItems
    finally:
        if isinstance(iterator, AsyncGenerator):
            await iterator.aclose()
    return items


def _listed(value: Any, given_up: threading.Event) -> Any:
    """Return a value with a list for each iterator in it. Call it in the thread that made the value."""
    if isinstance(value, dict):
        return {key: _listed(item, given_up) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_listed(item, given_up) for item in value]
    if not isinstance(value, Iterator) or _is_pending(value):
        return value
    items = []
    try:
        for item in value:
            items.append(_listed(item, given_up))
            if len(items) > _MOST_ITEMS:
                raise _TooManyItems
            if given_up.is_set():
                break
    finally:
        if isinstance(value, Generator):
            value.close()
    return items


@contextmanager
def _cancelled_on_stop(context: StepContext, work: object) -> Iterator[None]:
    """Cancel this task when the step stops, as an `async def` tool would be, although it began in a thread."""
    if context.stopped:
        if inspect.iscoroutine(work):
            work.close()
        raise asyncio.CancelledError
    on_stop, cancel = context._on_stop, cast("asyncio.Task[Any]", asyncio.current_task()).cancel
    on_stop.add(cancel)
    try:
        yield
    finally:
        on_stop.discard(cancel)


def _own_text(value: object) -> str:
    """Return the text of a value that JSON has no form for, unless that is only its class and address."""
    if _is_pending(value) or inspect.isroutine(value):
        raise ValueError(f"it holds a {type(value).__name__}, which is work still to do. Return that work's result")
    if type(value).__str__ is object.__str__ and type(value).__repr__ is object.__repr__:
        raise ValueError(f"an object of type {type(value).__name__} has neither JSON nor text of its own")
    return str(value)


class AgentTool(Toolset):
    """This class makes a registered agent a tool. The description comes from its contract and its error codes.

    Args:
        agent: The agent's name in the mesh.
        approval: Whom to ask before each call, as in `Escalate(to="finance")`. By default nobody is asked.
        within: How long the agent may take to answer, in seconds or as a `timedelta`. By default there is no limit.
    """

    contract: Contract | None = None
    """If the agent itself was given as a tool, this has the models that the handler was written for."""

    def __init__(self, agent: str, *, approval: Escalate | None = None, within: Duration | None = None) -> None:
        super().__init__(approval, None)
        self._agent, self._within = agent, None if within is None else seconds(within, "within")

    @asynccontextmanager
    async def offers(self, context: StepContext) -> AsyncIterator[Sequence[Offer]]:
        callee = await context._callable(self._agent)
        call = await context._host.prepare_tool(callee, self.contract)
        contract = callee.contract
        lines = [contract.description]
        lines += [f"Returns {spec.name}: {json.dumps(_plain(spec.emits))}" for spec in call.reads]
        if contract.errors:
            lines.append(f"May fail with: {', '.join(error.code for error in contract.errors)}.")

        async def run(arguments: str, own: StepContext) -> str:
            sent, key = Answered(call.sends.type, arguments.encode()), own.idempotency_key
            claim = Claim(Effect(callee.log_name, scope=key, id=call_identity(own._host.identity, key)), self._agent)
            try:
                answered = await own._host.call(claim, callee.log_name, sent, self._within)
            except CallFailed as error:
                raise ToolError(f"{error.with_code}: {error.args[0]}") from None
            return (await own._host.as_json(answered, call)).decode() if answered else "null"

        schema, description = call.sends.accepts, "\n".join(lines).strip()
        yield [
            Offer(self._agent, description, _plain(schema), checker(schema), run, self.approval, None, is_a_call=True)
        ]


def checker(schema: Schema) -> Callable[[str], Checked]:
    def check(arguments: str) -> Checked:
        try:
            value = documents.parse(data := arguments.encode(errors="replace"), as_written=True)
            problems = _unknown_parameters(value, schema)
            problems += map(_for_a_model, documents.refusals(schema, data))
        except ValueError as error:
            raise ToolError(f"the arguments cannot be checked: {error}") from None
        _refuse(problems or ([] if isinstance(value, dict) else ["they must be an object"]))
        if not _is_finite(value):
            raise ToolError("the arguments are wrong: a number is not finite")
        return Checked(value, jsontext.as_text(value))

    return check


def _refuse(problems: list[str]) -> None:
    if problems:
        raise ToolError(f"the arguments are wrong: {listed(problems)}")


def _unknown_parameters(value: Any, schema: Schema) -> list[str]:
    return [f"{key}: is not a parameter" for key, _ in documents.unknown_keys(value, [schema])]


def _for_a_model(problem: FieldProblem) -> str:
    """A person is advised to upload a file or to write it as base64, and a language model may do neither."""
    if KIND in problem.message and BASE64 in problem.message:
        problem = problem.model_copy(update={"message": f"must be an attachment. {COPY_A_FILE}"})
    return str(problem)


def _is_finite(value: Any) -> bool:
    if isinstance(value, dict | list | tuple | set | frozenset):
        return all(map(_is_finite, value.values() if isinstance(value, dict) else value))
    return not isinstance(value, float) or math.isfinite(value)


def by_name(offers: Sequence[Offer]) -> dict[str, Offer]:
    for name, count in Counter(offer.name for offer in offers).items():
        if count > 1:
            raise LlmBadRequest(
                f"two tools have the same name, {name!r}. Leave one out, or rename it with Tool(function, name=...)"
            )
    return {offer.name: offer for offer in offers}


def _plain(node: Any) -> Any:
    """Return a stored schema without the keywords that only the compatibility gate needs."""
    if isinstance(node, list):
        return [_plain(item) for item in node]
    if not isinstance(node, dict):
        return node
    is_schema = not all(isinstance(value, dict) for value in node.values())
    return {key: _plain(value) for key, value in node.items() if not (is_schema and key.startswith("x-"))}
