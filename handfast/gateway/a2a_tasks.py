"""An exposed agent as an A2A agent. A task is a run that began with a call, so any gateway can answer for it."""

from __future__ import annotations

import asyncio
import contextlib
import json
import re
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from typing import Any, NoReturn

from a2a.server.context import ServerCallContext
from a2a.server.request_handlers.request_handler import RequestHandler, validate_request_params
from a2a.server.routes.common import ServerCallContextBuilder
from a2a.server.routes.jsonrpc_dispatcher import JsonRpcDispatcher
from a2a.types import a2a_pb2 as a2a
from a2a.utils import errors
from a2a.utils.task import apply_history_length, validate_history_length
from fastapi import Request, Response
from google.protobuf.json_format import ParseDict
from starlette.requests import ClientDisconnect
from starlette.types import Receive

from handfast.contracts import jsontext
from handfast.contracts.exceptions import HandfastError, NotFound, Refusal, TooLarge, UsageError
from handfast.contracts.ids import LONGEST_ID, too_long
from handfast.contracts.schema import documents
from handfast.contracts.schema.documents import fits_protobuf, with_integers
from handfast.contracts.schema.json_schema import Schema, resolve
from handfast.coordinator.mesh import Mesh
from handfast.coordinator.run import Run
from handfast.coordinator.views.description import metadata_of
from handfast.coordinator.views.models import moment, parsed
from handfast.core.facts import digest
from handfast.core.run import RunTree
from handfast.gateway import a2a_envelope
from handfast.gateway.exposed import Exposed, Standing, standing_of, standings
from handfast.gateway.publish import LONGEST_WAIT
from handfast.gateway.roles import OPERATOR, PUBLISHER, VIEWER, Forbidden, Principal
from handfast.gateway.routing import while_connected
from handfast.threads import to_the_end

JSON = "application/json"

_MEANT_AS_JSON = re.compile(r'\s*\{\s*["}]')
_MOST_LOOKED_AT = 1000
"""For one page of tasks, which has to count them too."""

_ERRORS = {
    NotFound: errors.TaskNotFoundError,
    UsageError: errors.InvalidParamsError,
    Forbidden: errors.InvalidRequestError,
    Refusal: errors.InvalidRequestError,
}
_Update = a2a.Task | a2a.TaskStatusUpdateEvent | a2a.TaskArtifactUpdateEvent


def text_field(schema: Schema) -> str | None:
    """The one field that plain text can fill, if the input has such."""
    top = resolve(schema, schema)
    names = top.get("required") or list(top.get("properties", ()))
    return names[0] if len(names) == 1 and top["properties"].get(names[0], {}).get("type") == "string" else None


def card(exposed: Exposed, base_url: str) -> dict[str, Any]:
    contract = exposed.contract
    description = contract.description or f"Takes a {exposed.input.name}."
    links = {
        "contract": f"{base_url}/api/agents/{contract.name}",
        "input": f"{base_url}/api/contracts/{exposed.input.name}",
    }
    return {
        "name": contract.name,
        "description": description,
        "version": contract.digest,
        "documentationUrl": links["contract"],
        "supportedInterfaces": [
            {"url": f"{base_url}/a2a/{contract.name}", "protocolBinding": "JSONRPC", "protocolVersion": "1.0"}
        ],
        "capabilities": {
            "streaming": True,
            "extensions": [{"uri": "urn:handfast:contract:1", "description": "Its JSON Schemas", "params": links}],
        },
        "securitySchemes": {"token": {"httpAuthSecurityScheme": {"scheme": "Bearer"}}},
        "securityRequirements": [{"schemes": {"token": {}}}],
        "defaultInputModes": [JSON, *["text/plain"] * bool(text_field(exposed.input.accepts))],
        "defaultOutputModes": [JSON],
        "skills": [{"id": contract.name, "name": contract.name, "description": description, "tags": [contract.owner]}],
    }


async def answer(request: Request, mesh: Mesh, exposed: Exposed, version: str | None) -> Response:
    if not request.headers.get("content-type", "").lower().startswith((JSON, "application/a2a+json")):
        return _refusal(-32005, f"send the request as {JSON}")
    tasks = Tasks(mesh, exposed, request.user, body := await request.body(), request.receive)
    try:
        request = a2a_envelope.reduced(request, body)
    except TooLarge as error:
        return _refusal(-32600, str(error))
    response: Response = await JsonRpcDispatcher(tasks, _Headers(version)).handle_requests(request)
    return response


def _refusal(code: int, message: str) -> Response:
    error = {"code": code, "message": message}
    return Response(json.dumps({"jsonrpc": "2.0", "id": None, "error": error}), media_type=JSON)


class _Headers(ServerCallContextBuilder):
    def __init__(self, version: str | None) -> None:
        self._from_the_query = {"a2a-version": version} if version else {}

    def build(self, request: Request) -> ServerCallContext:
        return ServerCallContext(state={"headers": self._from_the_query | dict(request.headers)})


@contextlib.contextmanager
def _as_a2a_errors() -> Iterator[None]:
    try:
        yield
    except HandfastError as error:
        kind = next((theirs for ours, theirs in _ERRORS.items() if isinstance(error, ours)), errors.InternalError)
        raise kind(message=str(error)) from None


class Tasks(RequestHandler):
    def __init__(self, mesh: Mesh, exposed: Exposed, caller: Principal, body: bytes, receive: Receive) -> None:
        self._mesh, self._exposed, self._caller, self._agent = mesh, exposed, caller, exposed.contract.name
        self._body, self._receive = body, receive

    @validate_request_params
    async def on_message_send(self, params: a2a.SendMessageRequest, context: ServerCallContext) -> a2a.Task:
        with _as_a2a_errors():
            run = await self._start(params)
            if not params.configuration.return_immediately:
                with contextlib.suppress(TimeoutError, ClientDisconnect):
                    async with (
                        while_connected(self._receive),
                        asyncio.timeout(LONGEST_WAIT),
                        aclosing(standings(run, self._caller)) as changes,
                    ):
                        async for _ in changes:
                            pass
            return apply_history_length(await self._task(run, await run.tree()), params.configuration)

    @validate_request_params
    async def on_message_send_stream(
        self, params: a2a.SendMessageRequest, context: ServerCallContext
    ) -> AsyncGenerator[_Update]:
        with _as_a2a_errors():
            run = await self._start(params)
            task = await self._task(run, await run.tree(), as_begun=True)
            async with aclosing(self._updates(run, apply_history_length(task, params.configuration))) as updates:
                async for update in updates:
                    yield update

    @validate_request_params
    async def on_subscribe_to_task(
        self, params: a2a.SubscribeToTaskRequest, context: ServerCallContext
    ) -> AsyncGenerator[_Update]:
        with _as_a2a_errors():
            run, tree = await self._find(params.id, VIEWER)
            if (task := await self._task(run, tree)).status.state != a2a.TASK_STATE_WORKING:
                raise errors.UnsupportedOperationError(message="the task has ended. GetTask has its result.")
            async with aclosing(self._updates(run, task)) as updates:
                async for update in updates:
                    yield update

    @validate_request_params
    async def on_get_task(self, params: a2a.GetTaskRequest, context: ServerCallContext) -> a2a.Task:
        validate_history_length(params)
        with _as_a2a_errors():
            return apply_history_length(await self._task(*await self._find(params.id, VIEWER)), params)

    @validate_request_params
    async def on_cancel_task(self, params: a2a.CancelTaskRequest, context: ServerCallContext) -> a2a.Task:
        with _as_a2a_errors():
            run, tree = await self._find(params.id, OPERATOR)
            if not (await standing_of(run, tree, self._caller)).has_ended:
                with contextlib.suppress(Refusal):  # It ended just now.
                    await self._mesh.cancel(run.id, by=self._caller.name, reason="asked over A2A")
                if (task := await self._task(run, await run.tree())).status.state == a2a.TASK_STATE_CANCELED:
                    return task
            raise errors.TaskNotCancelableError(message="the task has ended.")

    async def on_list_tasks(self, params: a2a.ListTasksRequest, context: ServerCallContext) -> a2a.ListTasksResponse:
        validate_history_length(params)
        size, token = params.page_size if params.HasField("page_size") else 50, params.page_token or "0"
        if not (1 <= size <= 100 and token.isascii() and token.isdigit() and len(token) < 9):
            raise errors.InvalidParamsError(message="pageSize is 1 to 100, and pageToken is from an earlier page.")
        tasks = []
        with _as_a2a_errors():
            by = None if self._caller.has(VIEWER) else self._caller.name
            async for run in self._mesh.calls_of(self._agent, by=by, among=_MOST_LOOKED_AT):
                task = apply_history_length(await self._task(run, await run.tree()), params)
                if not params.include_artifacts:
                    task.ClearField("artifacts")
                tasks.append(task)
        since = params.status_timestamp_after.ToNanoseconds()
        tasks = [
            task
            for task in sorted(tasks, key=lambda task: -task.status.timestamp.ToNanoseconds())
            if params.context_id in ("", task.context_id)
            and params.status in (0, task.status.state)
            and task.status.timestamp.ToNanoseconds() >= since
        ]
        end = int(token) + size
        more = str(end) if end < len(tasks) else ""
        page = tasks[int(token) : end]
        return a2a.ListTasksResponse(tasks=page, next_page_token=more, page_size=size, total_size=len(tasks))

    async def _no_pushing(self, params: Any, context: ServerCallContext) -> NoReturn:
        raise errors.PushNotificationNotSupportedError

    on_create_task_push_notification_config = on_get_task_push_notification_config = _no_pushing
    on_list_task_push_notification_configs = on_delete_task_push_notification_config = _no_pushing

    async def on_get_extended_agent_card(self, params: Any, context: ServerCallContext) -> NoReturn:
        raise errors.UnsupportedOperationError(message="the public card is the whole card.")

    async def _start(self, params: a2a.SendMessageRequest) -> Run:
        self._caller.need([PUBLISHER])
        validate_history_length(params.configuration)
        if params.configuration.HasField("task_push_notification_config"):
            raise errors.PushNotificationNotSupportedError
        if (message := params.message).task_id:
            await self._find(message.task_id, VIEWER)
            raise errors.UnsupportedOperationError(
                message="a task takes one message. Leave out taskId to begin another."
            )
        for name, value in (("the messageId", message.message_id), ("the contextId", message.context_id)):
            if len(value) > LONGEST_ID:
                raise too_long(name, value)
        data = self._data_of(message)
        # The same message again is the same task.
        run_id = f"a2a-{digest(self._caller.name, self._agent, message.context_id, message.message_id, data.decode())}"
        metadata = {"a2a": {"context_id": message.context_id or run_id, "message_id": message.message_id}}
        # A call takes two writes, and a stream's client may leave between them.
        return await to_the_end(
            self._mesh.call(self._agent, data, run_id=run_id, metadata=metadata, by=self._caller.name)
        )

    def _data_of(self, message: a2a.Message) -> bytes:
        kinds = [part.WhichOneof("content") for part in message.parts]
        wanted = f"{self._agent} takes one {self._exposed.input.name}, as a data part or as JSON in text."
        if not set(kinds) <= {"data", "text"}:
            raise errors.ContentTypeNotSupportedError(message=wanted)
        if kinds.count("data") > 1:
            raise errors.InvalidParamsError(message=wanted)
        exact = [part.text for part in message.parts if part.HasField("text") and part.media_type == JSON]
        if "data" in kinds and not exact:
            # Protobuf would make a double of each number, so the part is taken from the request's own JSON.
            sent = documents.parse(documents.as_utf8(self._body, "the body"), as_written=True)["params"]["message"]
            return jsontext.dumps(with_integers(sent["parts"][kinds.index("data")]["data"]), sort_keys=True)
        text = (exact[0] if exact else "\n".join(part.text for part in message.parts)).removeprefix("\ufeff")
        if exact or _MEANT_AS_JSON.match(text):
            documents.parse(text.encode())
            return text.encode()
        if (field := text_field(self._exposed.input.accepts)) is None:
            raise errors.ContentTypeNotSupportedError(message=wanted)
        return json.dumps({field: text}).encode()

    async def _find(self, task_id: str, role: str) -> tuple[Run, RunTree]:
        """Somebody else's task is not found, as A2A wants."""
        with contextlib.suppress(NotFound, Forbidden):
            tree = await (run := self._mesh.run(task_id)).tree()
            if tree.root and tree.root.output.called == tree.catalog.log_name(self._agent):
                self._caller.need_run(tree.root.output.published_by or None, role)
                return run, tree
        raise NotFound(f"{self._caller.name} has no task {task_id!r:.100} at {self._agent}.")

    async def _task(self, run: Run, tree: RunTree, *, as_begun: bool = False) -> a2a.Task:
        assert tree.root
        log, standing = self._mesh.bus.log, await standing_of(run, tree, self._caller)
        if as_begun:  # A stream tells of the end in updates, however quickly that came.
            standing = Standing(None, None, "it has begun", tree.root.at)
        given = (await metadata_of(log, tree.root)).get("a2a")
        given = given if isinstance(given, dict) else {}
        ids = {"taskId": run.id, "contextId": str(given.get("context_id", run.id))}
        parts = _parts(parsed(await log.data(tree.root)))
        asked = {"messageId": str(given.get("message_id", run.id)), "role": "ROLE_USER", "parts": parts, **ids}
        task = {"id": run.id, "contextId": ids["contextId"], "status": _status(standing, ids), "history": [asked]}
        return ParseDict(task | {"artifacts": _artifacts(standing)}, a2a.Task())

    async def _updates(self, run: Run, task: a2a.Task) -> AsyncGenerator[_Update]:
        yield task
        ids, told = {"taskId": task.id, "contextId": task.context_id}, None
        async with aclosing(standings(run, self._caller)) as changes:
            async for standing in changes:
                for artifact in _artifacts(standing):
                    yield ParseDict(ids | {"artifact": artifact, "lastChunk": True}, a2a.TaskArtifactUpdateEvent())
                if standing.has_ended or standing.progress != told:
                    yield ParseDict(ids | {"status": _status(standing, ids)}, a2a.TaskStatusUpdateEvent())
                told = standing.progress


def _parts(value: Any) -> list[dict[str, Any]]:
    """Also as text, since a data part rounds large integers, and cannot hold the largest or deep nesting at all."""
    parts = [{"text": jsontext.as_text(value, ensure_ascii=False), "mediaType": JSON}]
    return [{"data": value, "mediaType": JSON}] * fits_protobuf(value) + parts


def _artifacts(standing: Standing) -> list[dict[str, Any]]:
    answer = standing.answer
    return (
        [{"artifactId": "result", "name": answer.type, "parts": _parts(answer.data)}] if answer and answer.type else []
    )


def _status(standing: Standing, ids: dict[str, str]) -> dict[str, Any]:
    state, parts = "WORKING", list[dict[str, Any]]([{"text": standing.progress}])
    if standing.answer:
        state, parts = "COMPLETED", []
    elif failure := standing.failure:
        state = "CANCELED" if failure.code == "CANCELLED" and not failure.agent else "FAILED"
        parts = [
            {"text": f"{failure.code}: {failure.reason}"},
            {"data": {"code": failure.code, "detail": failure.detail if fits_protobuf(failure.detail) else {}}},
        ]
    message = {"messageId": digest(ids["taskId"], str(parts)), "role": "ROLE_AGENT", "parts": parts, **ids}
    time = moment(standing.at).isoformat(timespec="milliseconds")
    return {"state": f"TASK_STATE_{state}", "timestamp": time} | ({"message": message} if parts else {})
