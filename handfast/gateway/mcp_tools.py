"""The mesh as an MCP server: a tool for each exposed agent, and some that only read."""

from __future__ import annotations

import asyncio
import contextlib
import json
from collections.abc import Awaitable, Callable
from importlib.metadata import version
from typing import Any, NamedTuple

from mcp import MCPError, types
from mcp.server.context import ServerRequestContext
from mcp.server.lowlevel import Server
from pydantic import Field, ValidationError

from handfast.contracts import jsontext
from handfast.contracts.contract import Contract
from handfast.contracts.exceptions import (
    BusError,
    HandfastError,
    NotFound,
    Refusal,
    UsageError,
    explain,
    suggestion,
)
from handfast.contracts.schema import documents
from handfast.coordinator.mesh import Mesh
from handfast.coordinator.run import Run
from handfast.coordinator.times import time_from
from handfast.coordinator.views.models import to_json
from handfast.core.labels import MOST_LABELS
from handfast.core.run import Status
from handfast.gateway.exposed import Exposed, exposed_agents, standings
from handfast.gateway.mcp_schemas import has_one_shape, of_an_object, of_results
from handfast.gateway.roles import PUBLISHER, VIEWER, Forbidden, Principal
from handfast.gateway.routing import Closed
from handfast.threads import to_the_end

RUN_ID = "handfast/run_id"
"""In a result's `_meta`, the run. In a request's, the id to give the run, which makes the call safe to repeat."""
LABELS = "handfast/labels"
"""In a request's `_meta`, the labels to give the run."""

USUAL_WAIT = 50.0
"""Clients commonly give a tool a minute."""

_CODES = {
    Forbidden: "FORBIDDEN",
    NotFound: "NOT_FOUND",
    UsageError: "INVALID_INPUT",
    BusError: "UNAVAILABLE",
    Refusal: "CONFLICT",
}
_Request = ServerRequestContext[Any, Any]


_AS_WRITTEN = "handfast/arguments"


class _Arguments(Closed): ...


class _OfARun(_Arguments):
    run_id: str


class _OfAName(_Arguments):
    name: str = Field(description="An agent's name, or an event type")


class _OfRuns(_Arguments):
    limit: int = Field(default=20, ge=1, le=200)
    labels: dict[str, str] = Field(default={}, max_length=MOST_LABELS, description="Labels that the run has")
    status: Status | None = None
    type: str | None = Field(default=None, description="The type of the run's first event")
    waiting_on: str | None = Field(default=None, description="An agent that has an open step in the run")
    code: str | None = Field(default=None, description="The code of a failure that counts against the run")
    since: str | None = Field(default=None, description="The earliest start, as an ISO 8601 time or an age such as 24h")
    until: str | None = Field(default=None, description="A time or an age before which the run started")
    id_prefix: str | None = Field(default=None, description="The start of the run's id")
    before: str | None = Field(default=None, description="For the next page, the id of the last run that was listed")
    failed: bool = Field(default=False, description="Only runs with a failure to redrive")


class _Reader(NamedTuple):
    description: str
    arguments: type[_Arguments]
    roles: tuple[str, ...]
    read: Callable[[Any, _Request], Awaitable[types.CallToolResult]]


class Tools:
    def __init__(self, mesh: Mesh, caller: Principal, wait: float = USUAL_WAIT) -> None:
        self._mesh, self._caller, self._wait = mesh, caller, wait
        both = (VIEWER, PUBLISHER)
        self._readers = {
            "handfast_list_contracts": _Reader(
                "List the mesh's agents, with the event types that each takes and produces, and its error codes.",
                *(_Arguments, both, self._list_contracts),
            ),
            "handfast_get_contract": _Reader(
                "Get an agent's contract, or an event type's versions, with their JSON Schemas.",
                *(_OfAName, both, self._get_contract),
            ),
            "handfast_list_runs": _Reader(
                "List the newest runs that match every filter.", _OfRuns, (VIEWER,), self._list_runs
            ),
            "handfast_show_run": _Reader(
                "Read a run: its status, what it waits for, each step with its errors, and each event's data.",
                *(_OfARun, (VIEWER,), self._show_run),
            ),
            "handfast_get_result": _Reader(
                "Wait again for a tool call that answered STILL_RUNNING, or was cut off.", _OfARun, both, self._pick_up
            ),
        }

    def server(self) -> Server[Any]:
        return Server("handfast", version=version("handfast"), on_list_tools=self._list, on_call_tool=self._call)

    async def _list(self, _: _Request, __: object) -> types.ListToolsResult:
        agents = await exposed_agents(self._mesh) if self._caller.has(PUBLISHER) else {}
        tools = [_tool(one) for name, one in agents.items() if name not in self._readers]
        tools += [
            types.Tool(
                name=name,
                description=reader.description,
                input_schema=reader.arguments.model_json_schema(),
                annotations=types.ToolAnnotations(read_only_hint=True),
            )
            for name, reader in self._readers.items()
            if self._caller.has(*reader.roles)
        ]
        return types.ListToolsResult(tools=tools)

    async def _call(self, request: _Request, call: types.CallToolRequestParams) -> types.CallToolResult:
        try:
            if reader := self._readers.get(call.name):
                self._caller.need(reader.roles)
                return await reader.read(reader.arguments.model_validate(call.arguments or {}), request)
            self._caller.need([PUBLISHER])
            if call.name not in (agents := await exposed_agents(self._mesh)):
                hint = suggestion(call.name, [*agents, *self._readers])
                raise MCPError(types.INVALID_PARAMS, f"there is no tool {call.name!r:.100}.{hint}")
            meta: dict[str, Any] = dict(request.meta or {})
            if unknown := documents.unknown_keys(call.arguments, [agents[call.name].input.accepts]):
                raise UsageError(" ".join(f"{key!r} is not an argument.{hint}" for key, hint in unknown))
            data = str(meta.get(_AS_WRITTEN) or json.dumps(call.arguments or {})).encode()
            # A call takes two writes, and its client may leave between them.
            run_id, labels = meta.get(RUN_ID), meta.get(LABELS)
            run = await to_the_end(self._mesh.call(call.name, data, run_id=run_id, labels=labels, by=self._caller.name))
            return await self._result(run, request, agents[call.name].contract)
        except ValidationError as error:
            return _error("INVALID_INPUT", explain(error))
        except HandfastError as error:
            codes = (code for kind, code in _CODES.items() if isinstance(error, kind))
            return _error(next(codes, "UNAVAILABLE"), str(error))

    async def _result(self, run: Run, request: _Request, contract: Contract | None) -> types.CallToolResult:
        self._caller.need_run(await run.published_by(), VIEWER)
        standing, count = None, 0
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._wait), contextlib.aclosing(standings(run, self._caller)) as changes:
                async for standing in changes:
                    if not standing.has_ended:
                        count += 1
                        await request.session.report_progress(count, None, f"run {run.id}: {standing.progress}")
        if standing and (failure := standing.failure):
            return _error(failure.code, failure.reason, run.id, agent=failure.agent, detail=failure.detail)
        if standing and (answer := standing.answer):
            return _success(answer.data if contract and has_one_shape(contract) else dict(answer), run.id)
        advice = f"Do not call the tool again. Call handfast_get_result with the run_id {json.dumps(run.id)}."
        return _error("STILL_RUNNING", f"{standing.progress if standing else 'it has begun'}. {advice}", run.id)

    async def _pick_up(self, given: _OfARun, request: _Request) -> types.CallToolResult:
        tree = await (run := self._mesh.run(given.run_id)).tree()
        known = tree.catalog.agents.get(tree.called.agent) if tree.called else None
        return await self._result(run, request, known.contract if known else None)

    async def _list_contracts(self, *_: object) -> types.CallToolResult:
        agents = [
            {
                **contract.model_dump(include={"name", "owner", "description", "exposed"}),
                "reads": [str(spec.type) for spec in contract.reads],
                "writes": [str(spec.type) for spec in contract.writes],
                "errors": [error.code for error in contract.errors],
            }
            for contract in (await self._mesh.registry.refresh()).current().values()
        ]
        return _success({"agents": agents})

    async def _get_contract(self, given: _OfAName, _: _Request) -> types.CallToolResult:
        if (await self._mesh.registry.refresh()).find(given.name):
            return _success((await self._mesh.contract(given.name)).public())
        return _success((await self._mesh.event_types([given.name]))[0])

    async def _list_runs(self, given: _OfRuns, _: _Request) -> types.CallToolResult:
        filters = given.model_dump(exclude_none=True)
        filters |= {name: time_from(filters[name], name) for name in ("since", "until") if name in filters}
        return _success({"runs": await self._mesh.runs(**filters)})

    async def _show_run(self, given: _OfARun, _: _Request) -> types.CallToolResult:
        return _success(await self._mesh.run(given.run_id).show())


def keeping_digits(message: bytes) -> bytes:
    """Return a JSON-RPC message whose tool arguments are also there as text, since the MCP library reads floats."""
    with contextlib.suppress(ValueError, KeyError, TypeError):  # The library says what is wrong with the message.
        parsed = jsontext.loads(message, as_written=True)
        if parsed["method"] == "tools/call":
            params = parsed["params"]
            params["_meta"] = {**(params.get("_meta") or {}), _AS_WRITTEN: jsontext.as_text(params["arguments"] or {})}
            return jsontext.dumps(parsed)
    return message


def _tool(exposed: Exposed) -> types.Tool:
    contract = exposed.contract
    codes = f"\n\nIt may fail with: {', '.join(error.code for error in contract.errors)}." * bool(contract.errors)
    return types.Tool(
        name=contract.name,
        description=(contract.description or f"Takes a {exposed.input.name}.") + codes,
        input_schema=of_an_object(exposed.input.accepts),
        output_schema=of_results(contract),
    )


def _success(value: Any, run_id: str | None = None) -> types.CallToolResult:
    text = to_json(value, ensure_ascii=False).encode(errors="replace").decode()
    return _result(text, jsontext.loads(text.encode()), run_id, is_error=False)


def _error(code: str, reason: str, run_id: str | None = None, **more: Any) -> types.CallToolResult:
    return _result(
        f"{code}: {reason}", {"code": code, "reason": reason, "run_id": run_id, **more}, run_id, is_error=True
    )


def _result(text: str, value: Any, run_id: str | None, *, is_error: bool) -> types.CallToolResult:
    return types.CallToolResult(
        content=[types.TextContent(text=text)],
        structured_content=value,
        is_error=is_error,
        _meta=None if run_id is None else {RUN_ID: run_id},
    )
