"""This module finds the attachments that a run's facts refer to."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable

from handfast.bus.log import Log
from handfast.contracts.blobs import Blob, reading_from
from handfast.contracts.exceptions import InvalidEvent
from handfast.contracts.references import references_in
from handfast.core.bodies import Decision
from handfast.core.entries import Decided, Fact


async def attachments_in(log: Log, facts: Iterable[Fact], sha256: str | None = None) -> list[Blob]:
    """Return each Blob once, or with `sha256` only the first that has this hash.

    What looks like a reference to bytes that the run does not have is only data.
    """
    is_stored: dict[Blob, bool] = {}
    # A large event is slow to fetch, and the search for one hash seldom needs it.
    for fact in facts if sha256 is None else sorted(facts, key=lambda fact: fact.is_large):
        data = await _json_of(log, fact)
        with reading_from(log.attachments.source(fact.address.run)):
            blobs = [blob for _, blob in references_in(data) if sha256 in (None, blob.sha256)]
        for blob in blobs:
            if blob not in is_stored:
                is_stored[blob] = await log.attachments.has(fact.address.run, blob)
            if sha256 and is_stored[blob]:
                return [blob]
    return [blob for blob in is_stored if is_stored[blob]]


async def _json_of(log: Log, fact: Fact) -> bytes:
    with contextlib.suppress(InvalidEvent, ValueError):  # One damaged fact must not hide the others' attachments.
        data = await log.data(fact)
        return (Decision.model_validate_json(data).result or "").encode() if isinstance(fact.entry, Decided) else data
    return b""
