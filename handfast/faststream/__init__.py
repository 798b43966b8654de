"""This package connects handfast to FastStream.

`AppMesh` opens the mesh inside a FastStream application, and `forward` starts runs from the messages of any FastStream
broker.
"""

from __future__ import annotations

import asyncio
import base64
import contextlib
import hashlib
import inspect
import logging
import socket
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, NamedTuple, ParamSpec, TypeVar, Unpack
from weakref import WeakValueDictionary

from faststream import AckPolicy, FastStream, StreamMessage
from faststream.asgi import AsgiFastStream

from handfast.agents.agent import Agent, Options, agent
from handfast.contracts.contract import EventSpec
from handfast.contracts.declarations import Site
from handfast.contracts.errors import AgentError, NoConverter, storable
from handfast.contracts.events import Event, EventType, type_of
from handfast.contracts.exceptions import (
    HandfastError,
    InvalidEvent,
    NotFound,
    RunConflict,
    StoreReplaced,
    TooLarge,
    UsageError,
)
from handfast.contracts.references import may_hold_files, with_inline_files
from handfast.contracts.resources import ResourceFailed
from handfast.contracts.schema import documents
from handfast.coordinator.mesh import Mesh
from handfast.coordinator.service import Service
from handfast.core.labels import Labels, checked
from handfast.faststream.checkpoint import Consumer, Keeper
from handfast.faststream.jetstream import JetStreamConsumer
from handfast.faststream.kafka import parse_record
from handfast.flows.builder import Flow
from handfast.settings import Settings
from handfast.telemetry import traces
from handfast.telemetry.secrets import redact

__all__ = ["AppMesh", "Unforwarded", "forward"]

logger = logging.getLogger("handfast")

P = ParamSpec("P")
R = TypeVar("R")

_PAUSE_AFTER_TROUBLE = 1.0
_IN_FLIGHT = 64
_RECLAIM_AFTER_MS = 5000
_LONGEST_PULL = 1.0
"""A pull from a lost JetStream consumer may get no answer, and the next pull waits until that one has timed out."""
_KEPT_OF_A_LARGE_MESSAGE = 512
_KAFKA = {"kafka", "confluent"}
_ROUTES: WeakValueDictionary[tuple[int, str, int], _Routes] = WeakValueDictionary()


class AppMesh(Mesh):
    """This `Mesh` is open while a FastStream application runs, and hosts agents and flows in that application.

    The agents start after the application's brokers and drain before the brokers stop, so an agent may publish to a
    broker.
    """

    def __init__(self, app: FastStream | AsgiFastStream, *agents: Agent[..., Any] | Flow, **options: Any) -> None:
        super().__init__(**options)
        self._app, self._agents, self._accepted = app, list(agents), options.get("accept")
        self._serving, self._connected = contextlib.AsyncExitStack(), contextlib.AsyncExitStack()
        app.context.set_global("mesh", self)
        app.on_startup(self._connect)
        app.after_startup(self._serve)
        app.on_shutdown(self._serving.aclose)
        app.after_shutdown(self._connected.aclose)

    def subscriber(self, *, owner: str, **options: Unpack[Options]) -> Callable[[Callable[P, R]], Agent[P, R]]:
        """Declare an agent as `@agent` does, and host it in this application.

        The agent gets every event of its parameter's type, converted to the version that it declares.
        """
        declare = agent(owner=owner, **options)

        def host(handler: Callable[P, R]) -> Agent[P, R]:
            self._agents.append(made := declare(handler))
            return made

        return host

    async def _connect(self) -> None:
        await self._connected.enter_async_context(self)

    async def _serve(self) -> None:
        if self._agents:
            service = Service(*self._agents, accept=self._accepted, settings=self.settings)
            await self._serving.enter_async_context(service)
            self._serving.callback(asyncio.create_task(self._exit_if_lost(service)).cancel)

    async def _exit_if_lost(self, service: Service) -> None:
        try:
            await service.forever()
        except (StoreReplaced, ResourceFailed) as error:
            logger.error("%s", error)
            self._app.exit()


class Unforwarded(Event, name="handfast.unforwarded", version=1):
    """A message that `forward` could not make an event of. It is the first event of a run of its own."""

    topic: str
    wanted: str
    """The type that it should have been."""
    reason: str
    text: str | None = None
    base64: str | None = None
    """Its body, if that is not UTF-8."""
    is_whole: bool = True


def forward(
    broker: Any,
    topic: Any,
    event: type[Event],
    *,
    run_id: Callable[..., str],
    metadata: Callable[..., Mapping[str, Any]] | None = None,
    labels: Callable[..., Mapping[str, str]] | None = None,
    group: str | None = None,
    mesh: Mesh | None = None,
    **options: Any,
) -> None:
    """Start a run for each message on a topic, and acknowledge the message only once the mesh has stored that.

    `run_id`, `metadata` and `labels` get the event and, if they take two arguments, the message. The id must be the
    same when a message is delivered again. Replicas with the same `group` share the messages. `options` go to
    `broker.subscriber`.
    """
    start = _Start(
        _given_both("run_id", run_id),
        _given_both("metadata", _nothing if metadata is None else metadata),
        _given_both("labels", _nothing if labels is None else labels),
    )
    name, wanted = str(getattr(topic, "name", topic)), type_of(event).name
    bridge = _Bridge(broker, name, event, start, mesh)
    known = mesh or broker.context.get("mesh")
    bridge.routes = _ROUTES.setdefault((id(broker), name, id(known)), _Routes())
    bridge.routes.setdefault(wanted, bridge)
    if not group:  # The default group is named after the namespace, so that each namespace gets every message.
        bridge.namespace = (known.settings if isinstance(known, Mesh) else Settings.load()).namespace
        group = "".join(mark if mark.isalnum() else "-" for mark in f"{bridge.namespace}-{name}-{wanted}")

    async def unopened(message: StreamMessage[Any]) -> Any:
        return message

    async def forwarding(message: Any) -> None:
        # On a topic with several types, the broker may give a message to the subscriber for another.
        sent = _headers(message).get("ce-type", wanted)
        await (bridge if sent == wanted else bridge.routes.get(sent, bridge)).carry(message)

    parser = parse_record if _kinds(broker) & _KAFKA else _steadily_parsed
    subscribers = [
        broker.subscriber(
            *arguments, **own, parser=parser, decoder=unopened, no_reply=True, ack_policy=AckPolicy.MANUAL
        )
        for arguments, own in _subscriptions(broker, topic, group, options)
    ]
    for subscriber in subscribers:
        subscriber(forwarding)
    if consumer := _consumer_of(broker, subscribers):
        Keeper(consumer, bridge.connected).attach(subscribers)


async def _steadily_parsed(raw: Any, parse: Callable[[Any], Awaitable[StreamMessage[Any]]]) -> StreamMessage[Any]:
    """Parse a message so that its ids are the same on every delivery.

    If the producer gave no id, FastStream generates a new one at each delivery. Replace it with the broker's own id, or
    with None.
    """
    try:
        message: Any = await parse(raw)
    except UnicodeDecodeError:
        # This Redis entry has a binary field. Its repr is not a valid event, so it is stored as `Unforwarded`.
        message = await parse(raw := raw | {"data": {b"__data__": repr(raw["data"]).encode()}})
    again = await parse(raw)
    if message.message_id != again.message_id:
        message.message_id = _redis_id(raw) or (str(raw.metadata.sequence.stream) if hasattr(raw, "metadata") else None)
    if message.correlation_id != again.correlation_id:
        message.correlation_id = None
    return message  # type: ignore[no-any-return]


def _redis_id(raw: Any) -> str | None:
    return raw["message_ids"][0].decode() if isinstance(raw, dict) else None


def _headers(message: StreamMessage[Any]) -> dict[str, str]:
    return {str(name).lower().replace("ce_", "ce-"): str(value) for name, value in message.headers.items()}


def _nothing(_: Event) -> Mapping[str, str]:
    return {}


def _given_both(option: str, function: Callable[..., R]) -> Callable[[Event, StreamMessage[Any]], R]:
    if not callable(function) or inspect.iscoroutinefunction(function):
        example = 'f"order-{order.id}"' if option == "run_id" else '{"customer": order.customer}'
        raise Site.here().mistake(f"{option}= takes a plain function of the event, like lambda order: {example}.")
    wanted = sum(one.default is one.empty for one in inspect.signature(function).parameters.values())
    return function if wanted > 1 else lambda event, _: function(event)


def _kinds(broker: Any) -> set[str]:
    return {kind.__module__.split(".")[1] for kind in type(broker).__mro__ if kind.__module__.startswith("faststream.")}


def _consumer_of(broker: Any, subscribers: list[Any]) -> Consumer | None:
    """Return the consumer that the subscribers share, if the bridge keeps a checkpoint for this kind of broker."""
    if "redis" in _kinds(broker):
        from handfast.faststream.redis import RedisGroup, outlive_the_group

        for subscriber in subscribers:
            outlive_the_group(subscriber)
        return RedisGroup(subscribers[0])
    if "nats" in _kinds(broker) and subscribers[0].extra_options["durable"]:
        return JetStreamConsumer(subscribers[0])
    return None


def _subscriptions(
    broker: Any, topic: Any, group: str, options: dict[str, Any]
) -> list[tuple[list[Any], dict[str, Any]]]:
    """Return the arguments for each `broker.subscriber` call, chosen so that unacknowledged messages come again."""
    kinds = _kinds(broker)
    if "redis" in kinds:
        from faststream.redis import StreamSub

        # Redis hands an entry out once. The second subscriber claims those that a dead replica was holding.
        shared: dict[str, Any] = {"group": group, "consumer": socket.gethostname(), "max_records": _IN_FLIGHT}
        name = getattr(topic, "name", topic)
        streams = [StreamSub(name, **shared), StreamSub(name, **shared, min_idle_time=_RECLAIM_AFTER_MS)]
        return [([], options | {"stream": stream}) for stream in streams]
    if "nats" in kinds:
        from faststream.nats import ConsumerConfig, DeliverPolicy, JStream, PullSub

        if not (stream := options.get("stream")):
            raise Site.here().mistake(
                "plain NATS drops what is published while the bridge is down. Name a JetStream stream with stream=."
            )
        # If FastStream were given only the stream's name, it would overwrite the live stream's limits.
        options = options | {"stream": JStream(stream, declare=False) if isinstance(stream, str) else stream}
        config = ConsumerConfig(ack_wait=_RECLAIM_AFTER_MS / 1000, filter_subjects=[])
        pull = PullSub(timeout=_LONGEST_PULL)
        usual = {"durable": group, "pull_sub": pull, "deliver_policy": DeliverPolicy.NEW, "config": config}
        return [([topic], usual | options)]
    if "rabbit" in kinds:
        from faststream.rabbit import Channel, RabbitQueue

        queue = RabbitQueue(topic, durable=True) if isinstance(topic, str) else topic
        return [([queue], {"channel": Channel(prefetch_count=_IN_FLIGHT)} | options)]
    return [([topic], ({"group_id": group} if kinds & _KAFKA else {}) | options)]


class _Routes(dict[str, "_Bridge"]):
    """This maps each event type to its bridge, for one topic and one mesh."""


class _Start(NamedTuple):
    """These are the user's functions that describe the run of a message."""

    run_id: Callable[[Event, StreamMessage[Any]], str]
    metadata: Callable[[Event, StreamMessage[Any]], Mapping[str, Any]]
    labels: Callable[[Event, StreamMessage[Any]], Mapping[str, str]]


class _Bridge:
    """A bridge starts a run for each message of one event type on one topic. Each `forward` call creates one."""

    def __init__(self, broker: Any, topic: str, model: type[Event], start: _Start, mesh: Mesh | None) -> None:
        self._broker, self._topic, self._model, self._start = broker, topic, model, start
        self._mesh, self._opening = mesh, asyncio.Lock()
        self.routes = _Routes()
        self.namespace: str | None = None
        """This is the namespace that the consumer group is named after, or None if the user named the group."""

    async def carry(self, message: StreamMessage[Any]) -> None:
        try:
            mesh = await self.connected()
            labels: Labels = {}
            try:
                event, twin = await self._read(mesh, message)
                labels = self._labels_of(event, message)
                await self._publish(mesh, message, event, twin, labels)
            except (UsageError, RunConflict) as error:
                # A Redis entry stays in its stream, and has no dead-letter queue to be rejected to.
                entry = _redis_id(message.raw_message)
                reason = f"{str(error).removesuffix('.')}. Its Redis stream entry is {entry}." if entry else str(error)
                if not await self._keep(mesh, message, reason, labels) and not entry:
                    return await message.reject()  # A dead-letter queue, if there is one, then gets the whole message.
        except Exception as error:
            logger.error(
                "a message on %s could not be forwarded, and will be tried again: %s",
                self._topic,
                error,
                exc_info=not isinstance(error, HandfastError),
            )
            await asyncio.sleep(_PAUSE_AFTER_TROUBLE)
            return await message.nack()
        return await message.ack()

    async def _schemas_of(self, mesh: Mesh, version: str) -> list[dict[str, Any]]:
        """Return the schemas that say where a message of this event version has its files."""
        own, registered = EventSpec.of(self._model), []
        if version != str(own.version):
            with contextlib.suppress(ValueError, NotFound):
                registered = await mesh.schemas_of(own.name, int(version))
        return registered or [own.accepts]

    async def _read(self, mesh: Mesh, message: StreamMessage[Any]) -> tuple[Event, Event]:
        """Return a message's event twice. The two differ if the model generates a default."""
        headers = _headers(message)
        if (sent := headers.get("ce-type", wanted := type_of(self._model).name)) != wanted:
            raise InvalidEvent(f"its ce-type is {sent!r:.100}")
        if "ce-type" not in headers and len(self.routes) > 1:
            raise InvalidEvent(f"it has no ce-type, and could be any of {', '.join(self.routes)}")
        mesh.bus.log.check_size(len(message.body))
        documents.parse(data := documents.as_utf8(message.body, "it"))
        version = headers.get("ce-dataversion", str(type_of(self._model).version))
        if may_hold_files(data):
            data = with_inline_files(data, *await self._schemas_of(mesh, version))
        try:
            written = EventType(wanted, int(version))
            event, twin = [await mesh.reader.convert(data, written, self._model, "it") for _ in range(2)]
        except (NoConverter, ValueError):
            raise InvalidEvent(f"it is version {version!r:.20}, which nothing converts to this model's") from None
        except AgentError as error:
            raise InvalidEvent(str(error)) from None
        return event, twin

    def _labels_of(self, event: Event, message: StreamMessage[Any]) -> Labels:
        try:
            labels = self._start.labels(event, message)
        except Exception as error:
            raise InvalidEvent(f"labels= raised {error!r}") from None
        return checked(labels)

    async def _publish(
        self, mesh: Mesh, message: StreamMessage[Any], event: Event, twin: Event, labels: Labels
    ) -> None:
        try:
            run_id, metadata = self._start.run_id(event, message), {**self._start.metadata(event, message)}
            is_steady = run_id == self._start.run_id(twin, message)
        except Exception as error:
            raise InvalidEvent(f"run_id= or metadata= raised {error!r}") from None
        if not (is_steady and run_id):
            raise InvalidEvent(
                "run_id= gives no id, or a different one each time, so a redelivery would start a second run"
            )
        source = {"topic": self._topic, "sha256": hashlib.sha256(message.body).hexdigest()}
        try:
            with traces.continuing(_headers(message)):
                run = await mesh.publish(event, run_id=run_id, metadata=metadata | {"forwarded": source}, labels=labels)
        except RunConflict:
            # The same message can give a different event after a deploy, or through a default such as the time.
            if (await mesh.run(run_id).metadata()).get("forwarded") != source:
                raise
        else:
            first = (await run.metadata()).get("forwarded")
            if isinstance(first, dict) and first.get("sha256") != source["sha256"]:
                raise RunConflict(f"the run id {run_id!r:.200} was already used for another message with these fields.")

    async def _keep(self, mesh: Mesh, message: StreamMessage[Any], reason: str, labels: Labels) -> bool:
        """Publish a message that cannot be forwarded as an `Unforwarded` event. Return whether its whole body fit.

        It has the labels that its own run would have had, if those are known, so that erasing by label finds it.
        """
        body, wanted = message.body, type_of(self._model).name
        run_id = f"unforwarded-{hashlib.sha256(f'{self._topic} {wanted} '.encode() + body).hexdigest()[:24]}"
        logger.warning("a message on %s is kept as run %s, since: %s", self._topic, run_id, reason)
        for kept in (body, body[:_KEPT_OF_A_LARGE_MESSAGE]):
            event = Unforwarded(
                topic=self._topic, wanted=wanted, reason=storable(redact(reason)), is_whole=kept is body
            )
            try:
                event.text = kept.decode()
            except UnicodeDecodeError:
                event.base64 = base64.b64encode(kept).decode()
            with contextlib.suppress(TooLarge):
                with contextlib.suppress(RunConflict):  # The message was stored before, with a different reason.
                    await mesh.publish(event, run_id=run_id, labels=labels)
                return event.is_whole
        return False

    async def connected(self) -> Mesh:
        """Return the application's mesh, or else open a mesh that stays open for as long as the event loop runs."""
        async with self._opening:
            self._mesh = self._mesh or self._broker.context.get("mesh")
            if not isinstance(self._mesh, Mesh):
                self._mesh = await Mesh().__aenter__()
                self._closing = asyncio.create_task(self._close_at_the_end(self._mesh))
        if self.namespace not in (None, self._mesh.settings.namespace):
            raise UsageError(
                f"the consumer group is named after the namespace {self.namespace}, but the mesh uses another. "
                "Create the AppMesh before calling forward()."
            )
        return self._mesh

    async def _close_at_the_end(self, mesh: Mesh) -> None:
        try:
            await asyncio.Future()
        finally:
            self._mesh = None
            await mesh.__aexit__()
