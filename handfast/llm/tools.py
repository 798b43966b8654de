"""This module defines the tools that a language model may call: typed functions and other agents.

`handfast.llm.mcp` adds the tools of an MCP server.
"""

from __future__ import annotations

import inspect
import json
import math
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, get_type_hints

from pydantic import ConfigDict, PydanticUserError, ValidationError, create_model

from handfast.contracts import jsontext
from handfast.contracts.codec import codec_of, untyped_json
from handfast.contracts.contract import Contract
from handfast.contracts.declarations import Duration, Site, seconds
from handfast.contracts.errors import CallFailed, LlmBadRequest
from handfast.contracts.exceptions import InvalidEvent, explain, listed
from handfast.contracts.policies import Escalate
from handfast.contracts.schema import documents
from handfast.contracts.schema.json_schema import Schema
from handfast.core.effects import Claim, Effect
from handfast.core.facts import call_identity
from handfast.llm.context import StepContext
from handfast.llm.host import Answered
from handfast.threads import in_thread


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
    description: str
    schema: Schema
    check: Callable[[str], Checked]
    """This function validates the JSON arguments, and raises ToolError if they are wrong."""
    run: Callable[[Any, StepContext], Awaitable[str]]
    approval: Escalate | None
    timeout: float | None
    in_a_thread: bool = False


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
    """This class makes a typed function a tool. Wrap a function only to give it options: a bare function works too.

    Its docstring is its description. A parameter of type `Context` gets one with an idempotency key for this call.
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
        site, self._function, self._name = Site.here(), function, name or getattr(function, "__name__", "")
        if not callable(function) or not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", self._name):
            raise site.mistake(f"{function!r} cannot be a tool. Pass a named function, or give Tool a name=.")
        try:
            hints = get_type_hints(function, include_extras=True)
            parameters = inspect.signature(function).parameters.values()
            self._contexts = [name for name, hint in hints.items() if getattr(hint, "__name__", "") == "Context"]
            fields: dict[str, Any] = {
                one.name: (hints[one.name], ... if one.default is one.empty else one.default)
                for one in parameters
                if one.name not in self._contexts
            }
            self._arguments = create_model(self._name, __config__=ConfigDict(extra="forbid"), **fields)
            self._schema = self._arguments.model_json_schema()
        except (KeyError, NameError, PydanticUserError) as error:
            raise site.mistake(
                f"each parameter of the tool {self._name} needs a type that JSON can carry: {error}"
            ) from None

    @asynccontextmanager
    async def offers(self, context: StepContext) -> AsyncIterator[Sequence[Offer]]:
        description = inspect.getdoc(self._function) or ""
        blocks = not inspect.iscoroutinefunction(self._function)
        yield [
            Offer(self._name, description, self._schema, self._check, self._run, self.approval, self.timeout, blocks)
        ]

    def _check(self, arguments: str) -> Checked:
        codec = codec_of(self._arguments)
        try:
            valid = codec.read(arguments.encode(errors="replace"))
            shown = jsontext.loads(codec.dump(valid))
        except (ValidationError, InvalidEvent) as error:
            why = explain(error) if isinstance(error, ValidationError) else error
            raise ToolError(f"the arguments are wrong: {why}") from None
        if not _is_finite(valid.model_dump()):
            raise ToolError("the arguments are wrong: a number is not finite")
        return Checked(shown, dict(valid))

    async def _run(self, arguments: dict[str, Any], context: StepContext) -> str:
        given = arguments | dict.fromkeys(self._contexts, context)
        if context._in_a_thread:
            result = await in_thread(lambda: self._function(**given), self._name)
        else:
            result = await self._function(**given)
        try:
            return result if isinstance(result, str) else untyped_json(result, _own_text).decode()
        except InvalidEvent as error:
            raise LostResult(f"the tool {self._name} has run, but its result cannot be passed on: {error}") from None


def _own_text(value: object) -> str:
    """Return the text of a value that JSON has no form for, unless that is only its class and address."""
    if type(value).__str__ is object.__str__ and type(value).__repr__ is object.__repr__:
        raise ValueError(f"an object of type {type(value).__name__} has neither JSON nor text of its own")
    return str(value)


class AgentTool(Toolset):
    """This class makes a registered agent a tool. The description comes from its contract and its error codes."""

    contract: Contract | None = None
    """If the agent itself was given as a tool, this has the models that the handler was written for."""

    def __init__(self, agent: str, *, approval: Escalate | None = None, within: Duration | None = None) -> None:
        super().__init__(approval, None)
        self._agent, self._within = agent, None if within is None else seconds(within, "within")

    @asynccontextmanager
    async def offers(self, context: StepContext) -> AsyncIterator[Sequence[Offer]]:
        callee = await context._callable(self._agent)
        contract, call = callee.contract, await context._host.prepare_tool(callee, self.contract)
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

        schema = call.sends.accepts
        yield [Offer(self._agent, "\n".join(lines).strip(), _plain(schema), checker(schema), run, self.approval, None)]


def checker(schema: Schema) -> Callable[[str], Checked]:
    def check(arguments: str) -> Checked:
        try:
            value = documents.parse(data := arguments.encode(errors="replace"), as_written=True)
            problems = [f"{key}: is not a parameter" for key, _ in documents.unknown_keys(value, [schema])]
            problems += map(str, documents.refusals(schema, data))
        except ValueError as error:
            raise ToolError(f"the arguments cannot be checked: {error}") from None
        if problems or not isinstance(value, dict):
            raise ToolError(f"the arguments are wrong: {listed(problems) or 'they must be an object'}")
        if not _is_finite(value):
            raise ToolError("the arguments are wrong: a number is not finite")
        return Checked(value, jsontext.as_text(value))

    return check


def _is_finite(value: Any) -> bool:
    if isinstance(value, dict | list | tuple | set | frozenset):
        return all(map(_is_finite, value.values() if isinstance(value, dict) else value))
    return not isinstance(value, float) or math.isfinite(value)


def by_name(offers: Sequence[Offer]) -> dict[str, Offer]:
    named = {offer.name: offer for offer in offers}
    if len(named) < len(offers):
        raise LlmBadRequest("two tools have the same name. Rename one with Tool(function, name=...)")
    return named


def _plain(node: Any) -> Any:
    """Return a stored schema without the keywords that only the compatibility gate needs."""
    if isinstance(node, list):
        return [_plain(item) for item in node]
    if not isinstance(node, dict):
        return node
    is_schema = not all(isinstance(value, dict) for value in node.values())
    return {key: _plain(value) for key, value in node.items() if not (is_schema and key.startswith("x-"))}
