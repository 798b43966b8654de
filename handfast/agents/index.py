"""Where escalations and failures are in the log, so that listing them scans nothing.

A row is written before its fact, so it is never missing. The fact may then lose its race, or be answered: whoever
reads a row checks it against the log.
"""

from __future__ import annotations

from handfast.bus.facts import PARKED, WAIT, Address, Fact, run_token
from handfast.bus.table import Row, Table

INBOX = "inbox"
FAILURES = "failed"


def pattern(section: str, *, topic: str | None = None, run: str | None = None, agent: str | None = None) -> str:
    """`topic` is the group of an escalation, or the code of a failure."""
    topic, run, agent = ("*" if text is None else run_token(text) for text in (topic, run, agent))
    return f"{section}.{topic}.{run}.*.{agent}.*.*"


def key_of(fact: Fact) -> str:
    section, topic = (INBOX, "group") if fact.address.kind in (WAIT, PARKED) else (FAILURES, "code")
    return ".".join([section, run_token(fact.attributes.get(topic, "")), *fact.address])


def address_of(row: Row) -> Address:
    return Address(*row.key.split(".")[2:])


async def add(table: Table, fact: Fact) -> None:
    await table.put(key_of(fact), b'{"format":1}')
