"""The one codec between entries and CloudEvents attributes.

A fact is decoded once, when it leaves the log, and a message that does not decode becomes `Malformed`. An entry's
fields are stored as attributes of the same name without underscores.
"""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import math
import time
from collections.abc import Callable
from datetime import UTC, datetime
from itertools import compress
from operator import attrgetter, ne
from typing import Any, TypeVar

from handfast.core.entries import (
    FOLLOWS,
    FORMATS,
    LATEST_TIME,
    MOST_EMITS,
    Attributes,
    Call,
    Cancelled,
    Chosen,
    Closed,
    Decided,
    Dispatched,
    Due,
    Entry,
    Fact,
    Failed,
    InLine,
    Malformed,
    Memo,
    Note,
    Outcome,
    Output,
    Progress,
    Redriven,
    Released,
    Replied,
    Request,
    Resumed,
    Started,
    Stopped,
    Unverified,
    Wait,
)
from handfast.core.facts import (
    ANSWER,
    ASK,
    CALL,
    DECISION_LABELS,
    DISPATCH,
    FAILED,
    NONE,
    NOTE,
    OUT,
    PARKED,
    REPLY,
    STOP,
    TO,
    WAIT,
    Address,
)

AnEntry = TypeVar("AnEntry", bound=Entry)


def label_of(entry: Entry, position: int | None = None) -> str:
    """Return the label of an entry. Any but an outcome has its position in the journal, which makes it unique."""
    if isinstance(entry, Outcome):
        return entry.type or NONE if isinstance(entry, Output) else FAILED
    verb = entry.reason if isinstance(entry, Wait) else entry.topic if isinstance(entry, Memo) else entry.verb
    return f"_{verb}" if position is None else f"_{verb}-{position}"


@functools.lru_cache(1)
def _second_as_text(second: int) -> str:
    return f"{datetime.fromtimestamp(second, UTC):%Y-%m-%dT%H:%M:%S}"


def draft(address: Address, entry: Entry, data: bytes, inherited: Attributes) -> Fact:
    """Encode an entry as a fact that is yet to be stored."""
    _, kind, agent, step, label = address
    fact, codec = Fact(address, entry, attributes := inherited.copy(), data), _CODECS[type(entry)]
    fact.follows, values = int(attributes.pop(FOLLOWS, 0)), codec.values_of(entry)
    for attribute, value in compress(zip(codec.attributes, values, strict=False), map(ne, values, codec.defaults)):
        attributes[attribute] = "1" if value is True else f"{value:.6f}" if type(value) is float else f"{value}"
    attributes["specversion"] = "1.0"
    attributes["id"] = step if kind == OUT else f"{step}.{label}"
    attributes["source"] = f"/agents/{agent}"
    attributes["type"] = fact.event_type or f"handfast.{address.verb}"
    second, microsecond = divmod(time.time_ns() // 1000, 1_000_000)
    attributes["time"] = f"{_second_as_text(second)}.{microsecond:06}+00:00"
    attributes["datacontenttype"] = "application/json"
    # A release that reads only format 1 passes over a fact of a later format, where it would fail on an unknown kind.
    attributes["format"] = "2" if "~" in kind or type(entry) in _OF_FORMAT_2 else "1"
    attributes["datasha256"] = hashlib.sha256(data).hexdigest()
    return fact


def stored(address: Address, attributes: Attributes, data: bytes | None, seq: int, at: float) -> Fact:
    """Decode a message of the log."""
    try:
        entry = _decode(address, attributes)
    except (KeyError, ValueError):
        entry = Malformed()
    return Fact(address, entry, attributes, data, seq, at)


_FINDS_ITS_CAUSE = frozenset(("causationid", "causationagent", "causationseq", "lineage"))
_PROMPTS = {entry.verb: entry for entry in (Call, Closed, Redriven, Resumed, Due, Replied, Decided)}
_OF_FORMAT_2 = (Progress, Chosen, InLine, Dispatched)
_NOTES = {entry.verb: entry for entry in (Started, Released, *_OF_FORMAT_2)}


def _decode(address: Address, attributes: Attributes) -> Entry:
    """Raises KeyError or ValueError if the message is malformed."""
    if attributes["specversion"] != "1.0":
        raise ValueError
    is_known = attributes["format"] in FORMATS
    kind, _, recipient = address.kind.partition("~")
    if kind in (OUT, REPLY, ASK):
        if (label := address.label) == FAILED:
            return _read(Failed(), attributes)
        output = _read(Output(type="" if label == NONE else label), attributes)
        if is_known and (output.emit_count > MOST_EMITS or (label[0] == "_" and address.verb not in ("", "none"))):
            raise ValueError
        if is_known and output.type and "dataversion" not in attributes:
            raise ValueError
        return output
    verb = address.verb
    if kind == STOP:
        return Cancelled() if verb == Cancelled.verb else Stopped()
    if not is_known:  # A later release wrote it.
        return Note()
    if kind == NOTE:
        if verb in _NOTES:
            return _read(_NOTES[verb](), attributes)
        return _read(Memo(topic=verb), attributes)
    if not attributes.keys() >= _FINDS_ITS_CAUSE:
        raise ValueError
    if kind == CALL:
        return _read(Request(callee=recipient, type=attributes["type"]), attributes)
    if kind in (WAIT, PARKED):
        return _read(Wait(reason=verb), attributes)
    if kind in (TO, DISPATCH) and verb == Dispatched.verb:
        return _read(Dispatched(), attributes)
    if kind in (TO, ANSWER) and verb == Decided.verb and address.label not in DECISION_LABELS:
        return Unverified()
    if kind in (TO, ANSWER):
        return _read(_PROMPTS[verb](), attributes)
    raise ValueError


def _whole_number(text: str) -> int:
    if not (text.isascii() and text.isdigit() and len(text) < 19):
        raise ValueError
    return int(text)


def _time(text: str) -> float:
    if math.isnan(time := float(text)):
        raise ValueError
    return min(max(time, 0.0), LATEST_TIME)


_PARSERS: dict[str, Callable[[str], Any]] = {"str": str, "bool": bool, "int": _whole_number, "float": _time}
_IN_THE_ADDRESS = ("type", "reason", "topic", "callee")


class _Codec:
    """Says how the fields of one class of entry are stored as attributes."""

    def __init__(self, entry: type[Entry]) -> None:
        # A request is in its caller's journal, where format 1 takes `caller` to mean that the step itself was called.
        renamed = {"version": "dataversion"} | ({"caller": "forstep"} if entry is Request else {})
        fields = [one for one in dataclasses.fields(entry) if one.name not in _IN_THE_ADDRESS]
        self.attributes = [renamed.get(one.name) or one.name.replace("_", "") for one in fields]
        self.defaults = [one.default for one in fields]
        # With fewer than two names, `attrgetter` would not return a tuple.
        self.values_of = attrgetter(*(one.name for one in fields), "verb", "verb")
        self.readers = {
            attribute: (one.name, _PARSERS[str(one.type).split()[0]])
            for attribute, one in zip(self.attributes, fields, strict=True)
        }


_CODECS: dict[type[Entry], _Codec] = {
    entry: _Codec(entry)
    for entry in (Output, Failed, Wait, Request, Memo, Stopped, Cancelled, *_PROMPTS.values(), *_NOTES.values())
}


def _read(entry: AnEntry, attributes: Attributes) -> AnEntry:
    """Fill in the fields of an entry that are stored as attributes."""
    readers = _CODECS[type(entry)].readers
    for attribute in readers.keys() & attributes.keys():
        name, parse = readers[attribute]
        setattr(entry, name, parse(attributes[attribute]))
    return entry
