"""This module offers the tools of an MCP server to a language model."""

from __future__ import annotations

import contextlib
import dataclasses
import json
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from typing import Any

from handfast.contracts import jsontext
from handfast.contracts.declarations import Duration, Site
from handfast.contracts.errors import LlmBadRequest, LlmNotConfigured, ToolUnavailable
from handfast.contracts.exceptions import missing_extra, suggestion
from handfast.contracts.policies import Escalate
from handfast.llm.context import StepContext
from handfast.llm.tools import Offer, Tool, ToolError, Toolset, checker
from handfast.telemetry import secrets

_SECONDS_TO_CONNECT = 30
_MOST_PAGES = 100
_INVALID_PARAMS = -32602


class MCPTools(Toolset):
    """This toolset offers the tools named in `allow`, from an MCP server at a URL or started by a command.

    Args:
        server: The server's URL, or the command that starts it, as a list: `["python", "server.py"]`.
        allow: The tools that the model may call. It is required because a server can add a tool at any time.
        approval: Whom to ask before each call, as in `Escalate(to="finance")`. By default nobody is asked.
        timeout: How long one call may take, in seconds or as a `timedelta`. None sets no limit.
        headers: The HTTP headers to send to a URL.
        env: The environment variables to give to a command.
    """

    def __init__(
        self,
        server: str | Sequence[str],
        *,
        allow: Sequence[str],
        approval: Escalate | None = None,
        timeout: Duration | None = 60,
        headers: Mapping[str, str] | None = None,
        env: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(approval, timeout)
        if not server or (isinstance(server, str) and not server.startswith(("http://", "https://"))):
            raise Site.here().mistake('MCPTools takes a URL, or a command as a list: ["python", "server.py"].')
        if isinstance(allow, str) or not allow:
            raise Site.here().mistake('allow= lists the tools that the model may call, like allow=["search"].')
        self._server, self._allow, self._headers, self._env = server, list(dict.fromkeys(allow)), headers, env
        secrets.declare_given({**(headers or {}), **(env or {})})

    @contextlib.asynccontextmanager
    async def offers(self, context: StepContext) -> AsyncIterator[Sequence[Offer]]:
        if (stand_ins := context._host.clients.in_place_of_mcp(self._allow)) is not None:
            yield [await self._stand_in(name, function, context) for name, function in stand_ins.items()]
            return
        stack = contextlib.AsyncExitStack()
        try:
            client, listed = await self._connect(stack)
            for name in (name for name in self._allow if name not in listed):
                raise LlmBadRequest(f"the MCP server has no tool {name!r}.{suggestion(name, listed)}")
            yield [self._offer(client, listed[name]) for name in self._allow]
        finally:
            # Close the stack without passing it the current exception, which the client's task group would wrap.
            with contextlib.suppress(Exception):
                await stack.aclose()

    async def _stand_in(self, name: str, function: Callable[..., Any], context: StepContext) -> Offer:
        tool = Tool(function, name="stand_in", approval=self.approval, timeout=self.timeout)
        async with tool.offers(context) as [offer]:
            return dataclasses.replace(offer, name=name)

    async def _connect(self, stack: contextlib.AsyncExitStack) -> tuple[Any, dict[str, Any]]:
        try:
            import httpx2
            import mcp
            from mcp.client.streamable_http import streamable_http_client
        except ImportError:
            raise LlmNotConfigured(missing_extra("an MCP tool", "mcp")) from None
        try:
            transport: Any
            if isinstance(self._server, str):
                web = httpx2.AsyncClient(headers=self._headers, timeout=httpx2.Timeout(None, connect=10))
                transport = streamable_http_client(self._server, http_client=await stack.enter_async_context(web))
            else:
                command, *arguments = self._server
                transport = mcp.StdioServerParameters(command=command, args=arguments, env=dict(self._env or {}))
            client = await stack.enter_async_context(mcp.Client(transport, read_timeout_seconds=_SECONDS_TO_CONNECT))
            listed: dict[str, Any] = {}
            cursor = None
            for _ in range(_MOST_PAGES):
                page = await client.list_tools(cursor=cursor)
                listed |= {tool.name: tool for tool in page.tools}
                if not (cursor := page.next_cursor):
                    break
        except Exception as error:  # Report only the type, since the message may quote the URL or the command.
            raise ToolUnavailable(f"the MCP server cannot be reached: {_kind(error)}") from None
        return client, listed

    def _offer(self, client: Any, tool: Any) -> Offer:
        async def run(arguments: str, _: StepContext) -> str:
            try:
                result = await client.call_tool(
                    tool.name, jsontext.loads(arguments.encode()), (self.timeout or 86_400) + 1
                )
            except Exception as error:
                if getattr(error, "code", None) == _INVALID_PARAMS:
                    raise ToolError(str(error)) from None
                raise ToolUnavailable(f"the MCP server failed in {tool.name}: {_kind(error)}") from None
            text = _text_of(result)
            if result.is_error:
                raise ToolError(text or "it failed, and gave no reason")
            return text if text or result.content else "null"

        schema = tool.input_schema
        return Offer(tool.name, tool.description or "", schema, checker(schema), run, self.approval, self.timeout)


def _text_of(result: Any) -> str:
    """Return a tool's result as text for the model. Binary data is described, since base64 would tell it nothing."""
    parts, structured = result.content, result.structured_content
    texts = [part.text for part in parts if part.type == "text"]
    if structured is None or _repeats(structured, texts):
        return "\n".join(map(_part_as_text, parts))
    if _has_a_part_for_each_item(structured, texts):  # Joined parts would not show where each item ends.
        parts = [part for part in parts if part.type != "text"]
    binary = {data for part in parts if (data := _base64_in(part))}
    return "\n".join([*map(_part_as_text, parts), json.dumps(_without(binary, structured), ensure_ascii=False)])


def _part_as_text(part: Any) -> str:
    if part.type == "text":
        return str(part.text)
    if part.type == "resource_link":
        size = None if part.size is None else f"{part.size:,} bytes"
        return _label(f"link to {_address(part.uri)}", part.title or part.name, part.mime_type, size, part.description)
    holder = part.resource if part.type == "resource" else part
    kind = f"resource {_address(holder.uri)}" if part.type == "resource" else part.type
    if (data := _base64_in(part)) is None:
        return f"{_label(kind, getattr(holder, 'mime_type', None))}\n{getattr(holder, 'text', '')}"
    digits = len(data) - sum(map(data.count, "=\r\n"))
    return _label(kind, holder.mime_type, f"{digits * 3 // 4:,} bytes", "not shown")


def _label(*facts: str | None) -> str:
    return f"[{', '.join(filter(None, facts))}]"


def _address(uri: object) -> str:
    """A data URI holds the content itself, after its comma."""
    text = str(uri)
    return text.partition(",")[0] if text.lower().startswith("data:") else text


def _base64_in(part: Any) -> str | None:
    return getattr(part.resource, "blob", None) if part.type == "resource" else getattr(part, "data", None)


def _repeats(structured: Any, texts: list[str]) -> bool:
    """Return whether one of the texts says all that the structured content does. Servers commonly send both."""
    return any(_says(text, structured) or _says(text, _unwrapped(structured)) for text in texts)


def _has_a_part_for_each_item(structured: Any, texts: list[str]) -> bool:
    items = _unwrapped(structured)
    return isinstance(items, list) and len(items) == len(texts) and all(map(_says, texts, items))


def _unwrapped(structured: Any) -> Any:
    """A server puts a value that is no object under one key."""
    return next(iter(structured.values())) if isinstance(structured, dict) and len(structured) == 1 else structured


def _says(text: str, value: Any) -> bool:
    try:
        return bool(text == value or json.loads(text) == value)
    except (ValueError, RecursionError):
        return False


def _without(binary: set[str], value: Any) -> Any:
    """Return structured content without its copies of the binary parts."""
    if isinstance(value, dict):
        return {key: _without(binary, item) for key, item in value.items()}
    if isinstance(value, list):
        return [_without(binary, item) for item in value]
    return "[not shown]" if isinstance(value, str) and value in binary else value


def _kind(error: BaseException) -> str:
    return _kind(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else type(error).__name__
