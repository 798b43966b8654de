"""This module parses a Kafka record, whether aiokafka or confluent-kafka has delivered it."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Any

from faststream import StreamMessage


async def parse_record(record: Any, parse: Callable[[Any], Awaitable[StreamMessage[Any]]]) -> StreamMessage[Any]:
    """Parse a record with any headers, and give it an id that no other record of its topic has.

    Kafka's headers are bytes or null. FastStream raises an error for one that is not text, and then commits past the
    record with the next one. Its id has only the offset and the time, which records in two partitions can share.
    """
    is_confluent = callable(record.headers)

    def set_headers(headers: Any) -> None:
        if is_confluent:
            record.set_headers(headers)
        else:
            record.headers = headers

    sent = (record.headers() if is_confluent else record.headers) or []
    as_text = [(name, value.decode(errors="backslashreplace").encode()) for name, value in sent if value is not None]
    set_headers(as_text)
    try:
        message = await parse(record)
    finally:
        set_headers(sent)
    message.message_id = f"{record.partition() if is_confluent else record.partition}-{message.message_id}"
    return message
