"""This module reads and makes a bridge's JetStream consumer, over the connection of FastStream's broker."""

from __future__ import annotations

import json
from datetime import UTC, datetime
from typing import Any

from handfast.faststream.checkpoint import Checkpoint, Reading

_PROVISIONAL = "handfast has not yet compared this consumer with its checkpoint"
_NO_CONSUMER, _NO_MESSAGE, _CONSUMER_EXISTS = 10014, 10037, 10148
_START = ("deliver_policy", "opt_start_seq", "opt_start_time")
_TIMEOUT = 5.0


class JetStreamConsumer:
    """This class uses JetStream's JSON, since nats-py's models leave out the server's time and newer settings."""

    def __init__(self, subscriber: Any) -> None:
        self._subscriber = subscriber
        self._stream, self._durable = subscriber.extra_options["stream"], subscriber.extra_options["durable"]
        self._config: dict[str, Any] = {}
        """This is the configuration that the consumer had when it was last read."""

    @property
    def name(self) -> str:
        return f"the JetStream consumer {self._durable} of {self._stream}"

    async def read(self) -> Reading | None:
        if not (info := await self._ask(f"CONSUMER.INFO.{self._stream}.{self._durable}", unless=_NO_CONSUMER)):
            return None
        self._config = info["config"]
        return Reading(_checkpoint_of(info), self._config.get("description") == _PROVISIONAL)

    async def create(self) -> None:
        await self._put(self._declared() | {"description": _PROVISIONAL}, "create")

    async def confirm(self) -> None:
        if (reading := await self.read()) and reading.is_provisional:
            await self._put(self._unmarked(), "update")

    async def resume(self, checkpoint: Checkpoint) -> None:
        retention = (await self._ask(f"STREAM.INFO.{self._stream}"))["config"]["retention"]
        # A work queue holds only what was not acknowledged, and allows no other start.
        start = {"deliver_policy": "all"} if retention == "workqueue" else await self._start_after(checkpoint)
        if reading := await self.read():
            # Without limits as its retention, a stream may drop the messages that a deleted consumer was holding.
            if not reading.is_provisional or retention != "limits":
                return await self.confirm()
            await self._ask(f"CONSUMER.DELETE.{self._stream}.{self._durable}", unless=_NO_CONSUMER)
        config = {name: value for name, value in self._unmarked().items() if name not in _START}
        return await self._put(config | start, "create")

    async def _start_after(self, checkpoint: Checkpoint) -> dict[str, Any]:
        """A stream that was made anew or restored uses sequences again, but only for messages after the checkpoint."""
        floor, at = int(checkpoint.floor), checkpoint.at
        request = {"seq": max(floor, 1), "next_by_subj": ">"}
        found = await self._ask(f"STREAM.MSG.GET.{self._stream}", request, unless=_NO_MESSAGE)
        if at is None or not floor or (found and datetime.fromisoformat(found["message"]["time"]) <= at):
            return {"deliver_policy": "by_start_sequence", "opt_start_seq": floor + 1}
        return {"deliver_policy": "by_start_time", "opt_start_time": at.isoformat()}

    def _unmarked(self) -> dict[str, Any]:
        config = self._config or self._declared()
        if config.get("description") == _PROVISIONAL:
            return config | {"description": self._subscriber.config.description}
        return config

    def _declared(self) -> dict[str, Any]:
        """Return the configuration that FastStream would give a new consumer."""
        subscriber, options = self._subscriber, self._subscriber.extra_options
        config: dict[str, Any] = subscriber.config.as_dict() | {"name": self._durable, "durable_name": self._durable}
        if not config.get("filter_subjects"):
            config["filter_subject"] = subscriber.subject.broker_address
        if hasattr(subscriber, "pull_sub"):
            return config
        usual = {
            "deliver_subject": subscriber.connection.new_inbox(),
            "deliver_group": subscriber.queue,
            "max_ack_pending": options["pending_msgs_limit"],
        }
        return usual | config | {name: options[name] for name in ("deliver_policy", "flow_control") if options[name]}

    async def _put(self, config: dict[str, Any], action: str) -> None:
        # The subject ends with the filter, as it does in nats-py, so the same permissions cover both.
        only = config.get("filter_subject") or ">"
        operation = f"CONSUMER.CREATE.{self._stream}.{self._durable}" + ("" if only == ">" else f".{only}")
        request = {"stream_name": self._stream, "config": config, "action": action}
        await self._ask(operation, request, unless=_CONSUMER_EXISTS)

    async def _ask(self, operation: str, request: dict[str, Any] | None = None, *, unless: int = 0) -> dict[str, Any]:
        """Return JetStream's answer, or an empty one if its error is `unless`."""
        subject, data = f"{self._subscriber.jetstream._prefix}.{operation}", json.dumps(request) if request else ""
        reply = await self._subscriber.connection.request(subject, data.encode(), timeout=_TIMEOUT)
        answer: dict[str, Any] = json.loads(reply.data)
        if (error := answer.get("error")) and error.get("err_code") != unless:
            raise RuntimeError(f"JetStream refused {operation}: {error['description']}.")
        return {} if error else answer


def _checkpoint_of(info: dict[str, Any]) -> Checkpoint | None:
    # Until the first acknowledgement, a server may report a floor of 0 wherever the consumer began.
    floor = info["ack_floor" if info["num_ack_pending"] else "delivered"]["stream_seq"]
    if info["num_ack_pending"] and not floor:
        return None
    at = datetime.fromisoformat(info["ts"]) if "ts" in info else datetime.now(UTC)
    return Checkpoint(floor=str(floor), origin=info["created"], at=at)
