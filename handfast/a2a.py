"""This module defines `remote`, which makes an external A2A (Agent2Agent) agent an agent of the mesh."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import json
from collections.abc import Callable, Coroutine, Iterator, Mapping
from typing import Any, TypeVar, Unpack

import httpx

from handfast.agents.agent import Agent, Options, agent
from handfast.agents.context import Context
from handfast.contracts import jsontext
from handfast.contracts.declarations import Site
from handfast.contracts.errors import (
    AgentError,
    Failure,
    HttpRejected,
    HttpUnavailable,
    InvalidOutput,
    RemoteFailure,
    carry_over,
)
from handfast.contracts.events import Event, decode, encode
from handfast.contracts.exceptions import BusError, InvalidEvent, UsageError, missing_extra
from handfast.contracts.schema.documents import fits_protobuf, with_integers
from handfast.telemetry import secrets

try:
    from a2a.client import A2ACardResolver, Client, ClientConfig, ClientFactory
    from a2a.types import a2a_pb2 as a2a
    from a2a.utils import errors as a2a_errors
    from google.protobuf.json_format import MessageToDict, ParseDict
except ImportError:
    raise UsageError(missing_extra("handfast.a2a", "a2a")) from None

__all__ = ["RemoteFailed", "remote"]

_JSON = "application/json"
_LONGEST_PAUSE = 5.0
_DEFAULT_PORTS = {"http": 80, "https": 443}
_GOING_ON = (a2a.TASK_STATE_UNSPECIFIED, a2a.TASK_STATE_SUBMITTED, a2a.TASK_STATE_WORKING)

In = TypeVar("In", bound=Event)
Out = TypeVar("Out", bound=Event)
Headers = Mapping[str, str] | Callable[[], Mapping[str, str]]


class RemoteFailed(AgentError, code="REMOTE_FAILED"):
    """The remote task ended without a result, or asks for more than it was given."""

    state: str
    """This is one of failed, canceled, rejected, input_required, auth_required and lost."""


def remote(
    url: str,
    *,
    owner: str,
    input: type[In],
    output: type[Out],
    headers: Headers | None = None,
    text: Callable[[In], str] | None = None,
    artifact: str | None = None,
    description: str = "",
    **options: Unpack[Options],
) -> Agent[[In, Context], Coroutine[object, None, Out]]:
    """Declare an agent that sends its input to a remote A2A agent, and returns that agent's answer.

    The remote agent's card is read from /.well-known/ under `url`. The input is sent as a data part, or as the string
    that `text` returns for it. `headers` may be a function, so that it can supply a fresh token. The output is read
    from the last artifact that has text or data, or from the last one named `artifact`. The other options are those of
    `@agent`.
    """
    if "name" not in options or not isinstance(url, str) or _origin(url) is None:
        raise Site.here().mistake('write remote("https://...", name=..., owner=..., input=..., output=...).')
    declared = options.get("errors", ())
    ladders: dict[Any, Any] = {
        RemoteFailed: (),
        **(declared if isinstance(declared, Mapping) else dict.fromkeys(declared, ())),
    }
    codes = {error.__error_code__: error for error in ladders if hasattr(error, "__error_code__")}

    async def handle(event: In, ctx: Context) -> Out:
        ctx.http.headers.update(given := (headers() if callable(headers) else headers) or {})
        secrets.declare_given(given)
        # The message's id makes the task start once. Each request has a new JSON-RPC id, and polls are writes too.
        ctx.http.headers.setdefault("Idempotency-Key", "")
        parts = [{"text": text(event)}] if text else _as_parts(encode(event))
        with _as_codes():
            return _result(await _finished(await _client(url, ctx), parts, ctx), output, codes, artifact)

    handle.__annotations__, handle.__doc__ = {"event": input, "ctx": Context, "return": output}, description
    return agent(owner=owner, **(options | {"errors": ladders}))(handle)


def _as_parts(data: bytes) -> list[dict[str, Any]]:
    if fits_protobuf(value := jsontext.loads(data)):
        return [{"data": value, "mediaType": _JSON}]
    return [{"text": data.decode(), "mediaType": _JSON}]


def _origin(url: str) -> tuple[str, bytes, int, bytes] | None:
    """Return a URL's scheme, host, port and user, or None if it is no HTTP URL.

    The library that sends the requests parses it, so that what is compared is where they would go. The user counts
    because httpx would send it in place of the Authorization header.
    """
    try:
        parsed = httpx.URL(url)
    except (httpx.InvalidURL, UnicodeError):
        return None
    if parsed.scheme not in _DEFAULT_PORTS or not parsed.raw_host:
        return None
    port = _DEFAULT_PORTS[parsed.scheme] if parsed.port is None else parsed.port
    return parsed.scheme, parsed.raw_host.lower(), port, parsed.userinfo


async def _client(url: str, ctx: Context) -> Client:
    card = await A2ACardResolver(ctx.http, url).get_agent_card()
    # The headers were given for this server, and its card must not send them to another.
    own = [one for one in card.supported_interfaces if _origin(one.url) == _origin(url)]
    usable = a2a.AgentCard(name=card.name, capabilities=card.capabilities, supported_interfaces=own)
    config = ClientConfig(streaming=False, polling=True, httpx_client=ctx.http, supported_protocol_bindings=["JSONRPC"])
    try:
        return ClientFactory(config).create(usable)
    except ValueError:
        raise HttpRejected(
            "the remote agent's card names no JSON-RPC interface at the card's own scheme, host and port. "
            "Give remote() the address that the card names, or have the card corrected"
        ) from None


async def _finished(client: Client, parts: list[dict[str, Any]], ctx: Context) -> a2a.Task:
    """Start a remote task, and return it once it has stopped running.

    After a crash or a timeout, the same task is found again. A new task is started only if an earlier attempt's task
    has failed.
    """
    for number in itertools.count():

        async def send(key: str = f"{ctx.idempotency_key}-{number}") -> dict[str, Any]:
            request = ParseDict(
                {"message": {"messageId": key, "role": "ROLE_USER", "parts": parts}}, a2a.SendMessageRequest()
            )
            [answer] = [one async for one in client.send_message(request)]
            said = a2a.TaskStatus(state=a2a.TASK_STATE_COMPLETED, message=answer.message)
            task = answer.task if answer.HasField("task") else a2a.Task(status=said)
            return {"attempt": ctx._host.attempt_id, "task": MessageToDict(task)}

        sending = asyncio.create_task(ctx.once(f"a2a task {number}", send))
        try:
            sent = await asyncio.shield(sending)
        except asyncio.CancelledError:  # The remote agent may have the request, and only its answer names the task.
            with contextlib.suppress(Exception):
                await _cancel_if_stopped(client, ParseDict((await sending)["task"], a2a.Task()), ctx)
            raise
        task = await _polled(client, ParseDict(sent["task"], a2a.Task()), ctx)
        if task.status.state == a2a.TASK_STATE_COMPLETED or sent["attempt"] == ctx._host.attempt_id:
            return task
    raise AssertionError


async def _polled(client: Client, task: a2a.Task, ctx: Context) -> a2a.Task:
    pause = 0.05
    try:
        while task.status.state in _GOING_ON:
            await asyncio.sleep(pause := min(pause * 1.5, _LONGEST_PAUSE))
            task = await client.get_task(a2a.GetTaskRequest(id=task.id))
    except a2a_errors.TaskNotFoundError:
        return a2a.Task()
    except asyncio.CancelledError:
        await _cancel_if_stopped(client, task, ctx)
        raise
    return task


async def _cancel_if_stopped(client: Client, task: a2a.Task, ctx: Context) -> None:
    """After a timeout or a shutdown, the task is left for the next attempt to find."""
    with contextlib.suppress(a2a_errors.A2AError, AgentError, BusError):
        if task.status.state in _GOING_ON and await ctx._host.is_stopped():
            await client.cancel_task(a2a.CancelTaskRequest(id=task.id))


def _result(task: a2a.Task, output: type[Out], codes: Mapping[str, type[AgentError]], artifact: str | None) -> Out:
    said = list(task.status.message.parts)
    if task.status.state != a2a.TASK_STATE_COMPLETED:
        reason = " ".join(part.text for part in said if part.text)
        for told in (MessageToDict(part.data) for part in said if part.data.HasField("struct_value")):
            if error := codes.get(str(told.get("code"))):
                with contextlib.suppress(TypeError, InvalidEvent):
                    failure = Failure.of(error(**with_integers(told.get("detail", {}))))
                    words = reason.removeprefix(f"{failure.code}: ") or failure.reason
                    raise RemoteFailure(
                        Failure(code=failure.code, reason=words, detail=failure.detail, retry_after=failure.retry_after)
                    )
        state = a2a.TaskState.Name(task.status.state).removeprefix("TASK_STATE_").lower()
        failed = RemoteFailed(reason, state=state.replace("unspecified", "lost"))
        # The remote agent does not say whether its text quotes an exception, so infer that from the text.
        failed.__quotes_exception__ = Failure(code=failed.code, reason=reason).may_quote_exception
        raise failed
    usable = [one for one in task.artifacts if artifact in (None, one.name) and any(map(_is_usable, one.parts))]
    fallback = said if artifact is None else []
    if not (parts := list(filter(_is_usable, usable[-1].parts if usable else fallback))):
        named = f" named {artifact!r}" if artifact else ""
        raise InvalidOutput(f"the remote agent's answer has no text or data{named}")
    problems: list[InvalidEvent] = []
    for reading in _readings(parts, output):
        try:
            event = decode(output, reading().encode())
            # An answer that sets no field is unrelated data, which is valid only because every field has a default.
            if event.model_fields_set or not output.model_fields:
                return event
            problems.append(InvalidEvent("without any of the output's fields"))
        except InvalidEvent as error:
            problems.append(error)
    raise carry_over(problems[0], InvalidOutput(f"the remote agent's answer is {problems[0]}"))


def _is_usable(part: a2a.Part) -> bool:
    return bool(part.text or part.HasField("data"))


def _readings(parts: list[a2a.Part], output: type[Event]) -> Iterator[Callable[[], str]]:
    """Yield functions that each read the parts as JSON, the most exact first. Text chunks are joined unchanged."""
    if exact := "".join(part.text for part in parts if part.media_type == _JSON):
        yield lambda: exact
    for data in (part.data for part in parts if part.HasField("data")):
        yield lambda data=data: json.dumps(with_integers(MessageToDict(data)))  # type: ignore[misc]
    if text := "".join(part.text for part in parts if part.media_type != _JSON):
        yield lambda: text
        if len(output.model_fields) == 1:
            yield lambda: json.dumps({field.alias or name: text for name, field in output.model_fields.items()})


@contextlib.contextmanager
def _as_codes() -> Iterator[None]:
    try:
        yield
    except a2a_errors.A2AError as error:
        if isinstance(error.__cause__, AgentError):
            raise error.__cause__ from None
        is_ours = type(error).__module__ == a2a_errors.__name__ and not isinstance(error, a2a_errors.InternalError)
        raise (HttpRejected if is_ours else HttpUnavailable)(f"the remote agent said: {error}") from None
