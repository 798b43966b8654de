"""Where escalations and failures are in the log, so that listing them scans nothing.

A row is written before its fact, so it is never missing. The fact may then lose its race, or be answered: whoever
reads a row checks it against the log.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable

from handfast.bus.connection import NotPermitted
from handfast.bus.table import Row, Table
from handfast.contracts.errors import ForeignMessage
from handfast.contracts.exceptions import StoreFull
from handfast.core.facts import PARKED, WAIT, Address, Fact, run_token

INBOX = "inbox"
FAILURES = "failed"


def pattern(section: str, *, topic: str | None = None, run: str | None = None, agent: str | None = None) -> str:
    """`topic` is the group of an escalation, or the code of a failure."""
    topic, run, agent = ("*" if text is None else run_token(text) for text in (topic, run, agent))
    return f"{section}.{topic}.{run}.*.{agent}.*.*"


def key_of(fact: Fact) -> str:
    section, name = (INBOX, "group") if fact.address.kind in (WAIT, PARKED) else (FAILURES, "code")
    topic = fact.attributes.get(name, "")
    if fact.is_foreign:
        section, topic = FAILURES, ForeignMessage.__error_code__
    return fact.address.subject(f"{section}.{run_token(topic)}")


def address_of(row: Row) -> Address:
    return Address(*row.key.split(".")[2:])


async def add(table: Table, fact: Fact) -> None:
    await table.put(key_of(fact), b'{"format":1}')


async def add_foreign(table: Table, facts: Iterable[Fact]) -> None:
    """A foreign message has no row until somebody who may write one finds it in a journal."""
    with contextlib.suppress(StoreFull, NotPermitted):
        for fact in facts:
            if fact.is_foreign:
                await add(table, fact)
