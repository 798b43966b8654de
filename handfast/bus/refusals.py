"""This module sorts JetStream's errors into definite refusals, and those after which a request is tried again."""

from __future__ import annotations

from typing import Any

import pydantic_core

from handfast.contracts.exceptions import BusError, BusUnavailable, StoreFull

_WRITE_IN_FLIGHT = 10164
_TOO_FEW_NODES_YET = 10005
_NO_JETSTREAM = (10039, 10076)
_NO_ROOM = (10002, 10023)
_NO_ROOM_FOR_A_STREAM = (10028, 10047)
_STORE_FAILED = 10077
TO_MAKE_ROOM = (
    "Run `handfast prune`, or give the store more room with `handfast admin streams --max-size` or the server's "
    "max_file_store."
)


class Refused(BusError):
    """JetStream answered, and the answer is an error."""

    def __init__(self, code: int, description: str) -> None:
        super().__init__(f"NATS refused the request: {description} (error {code})")
        self.code = code


class NoRoomForStream(Refused):
    """The server or the account cannot set aside the disk or the memory that a stream asks for."""


class TooFewNodes(BusUnavailable):
    """The cluster cannot place so many copies, though more nodes may be starting."""


class TooBusy(BusUnavailable):
    """The server has dropped the request, because too many others are waiting."""


class NoResponders(BusUnavailable):
    """Nobody was listening at the subject, so the request was not delivered."""


class NotPermitted(BusError):
    """The server's permissions refuse this user a subject."""


def parse_answer(data: bytes) -> dict[str, Any]:
    """Return JetStream's answer, or raise its error."""
    answer: dict[str, Any] = pydantic_core.from_json(data)
    if error := answer.get("error"):
        raise classify(error.get("err_code", 0), error["code"], error["description"])
    if (cluster := answer.get("cluster")) and cluster.get("replicas") and not cluster.get("leader"):
        raise BusUnavailable("it has no leader")  # A replica has answered from its own copy, which may be behind.
    return answer


def store_full(why: str) -> StoreFull:
    return StoreFull(f"the NATS store is full ({why}); nothing stored is lost. {TO_MAKE_ROOM}")


def classify(code: int, status: int, description: str) -> BusError:
    if code in _NO_ROOM or (code == _STORE_FAILED and "maximum" in description):
        return store_full(description)
    if code in _NO_JETSTREAM:
        return BusError(f"NATS says: {description}. Start nats-server with JetStream on (-js), for this account.")
    if code in _NO_ROOM_FOR_A_STREAM:
        return NoRoomForStream(code, description)
    if code == _TOO_FEW_NODES_YET:
        if description.endswith("placement, insufficient storage"):  # One code stands for all of a placement's causes.
            return NoRoomForStream(code, description)
        return TooFewNodes(
            f"too few nodes are up, or have the room, for that many copies ({description}). "
            "Start more, or ask for fewer replicas or a smaller size."
        )
    if status == 429:
        return TooBusy(description)
    if code == _WRITE_IN_FLIGHT or status == 503:
        return BusUnavailable(description)
    return Refused(code, description)
