"""This module defines the values that expressions work with.

Each is a JSON value, so it can be sent or shown as it is. JSON has no type for a Decimal, a time or bytes, so such a
value is a subclass of its JSON form that also holds its meaning, in `value`. A bare `Decimal` is a JSON number with
more digits than a float has.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any

from pydantic_core import SchemaValidator, to_jsonable_python

from handfast.contracts.codec import bytes_as_json, bytes_from_json

FORMATS = {
    "decimal": "decimal",
    "date-time": "timestamp",
    "date": "date",
    "time": "time",
    "duration": "duration",
    "binary": "bytes",
}
"""This maps each format of JSON Schema that expressions know to the name of its type."""
TYPE_NAMES = frozenset({"null_type", "bool", "int", "double", "string", "list", "map", "type", *FORMATS.values()})


class Typed(str):
    """This is the JSON text of a Decimal, a time, a duration, bytes, or a float that is not finite."""

    value: Any


class Binary(dict[str, str]):
    """This is the JSON object of bytes that are not UTF-8."""

    value: bytes


class Whole(int):
    """This is a double that was written without a fraction. It divides as a double, and is sent as it came."""

    @property
    def value(self) -> float | Decimal:
        return float(self) if abs(self) <= 2**53 else Decimal(self)


class TypeName(str):
    """This is the result of `type(...)`."""


class Exact(Decimal):
    """This is the meaning of a Decimal field, as opposed to a JSON number."""


WRAPPERS = frozenset({Typed, Binary, Whole})
_KINDS: dict[type, str] = {
    type(None): "null_type",
    bool: "bool",
    int: "int",
    float: "double",
    Decimal: "double",
    Exact: "decimal",
    str: "string",
    bytes: "bytes",
    datetime: "timestamp",
    date: "date",
    time: "time",
    timedelta: "duration",
    list: "list",
    TypeName: "type",
}


def unwrap(value: Any) -> Any:
    return value.value if type(value) in WRAPPERS else value


def kind_of(meaning: Any) -> str:
    """Return the name of the type of an unwrapped value."""
    return _KINDS.get(type(meaning), "map")


def wrap(meaning: Any) -> Any:
    """Return the JSON value that stands for a result."""
    kind = type(meaning)
    if kind is Exact:
        return typed(format(meaning, "f"), meaning)
    if kind is bytes:
        return typed(bytes_as_json(meaning), meaning)
    if kind in (datetime, date, time, timedelta) or (kind is float and not math.isfinite(meaning)):
        return typed(_NOT_FINITE.get(str(meaning)) or to_jsonable_python(meaning), meaning)
    return meaning


def typed(form: str | dict[str, str], meaning: Any) -> Any:
    value = Typed(form) if isinstance(form, str) else Binary(form)
    value.value = meaning
    return value


def _decimal(text: str) -> Exact:
    return Exact(_DECIMAL.validate_python(text))


def _reader(kind: Any) -> Callable[[Any], Any]:
    return SchemaValidator({"type": kind}).validate_python


_NOT_FINITE = {"inf": "Infinity", "-inf": "-Infinity", "nan": "NaN"}
_DECIMAL = SchemaValidator({"type": "decimal", "allow_inf_nan": True})
_BYTES = _reader("bytes")
READERS: dict[str, Callable[[Any], Any]] = {
    "decimal": _decimal,
    "timestamp": _reader("datetime"),
    "date": _reader("date"),
    "time": _reader("time"),
    "duration": _reader("timedelta"),
    "bytes": lambda form: _BYTES(bytes_from_json(form)),
}
"""For each type that JSON lacks, this function reads its JSON form as Pydantic does. It raises ValueError."""

_TAG = "$"


def tagged(value: Any) -> Any:
    """Return plain JSON from which `untagged` gives the value back with its types."""
    kind = type(value)
    if kind is list:
        return [tagged(item) for item in value]
    if kind is dict:
        if Typed in map(type, value):
            return {_TAG: ["pairs", [tagged(list(pair)) for pair in value.items()]]}
        items = {key: tagged(item) for key, item in value.items()}
        return {_TAG: ["map", items]} if _TAG in items else items
    if kind in (Typed, Binary):
        meaning = value.value
        return {_TAG: [kind_of(meaning), value, *([bytes_as_json(meaning)] if type(meaning) is bytes else [])]}
    return {_TAG: [kind.__name__, str(value)]} if kind in (Whole, Decimal) else value


def untagged(value: Any) -> Any:
    if type(value) is list:
        return [untagged(item) for item in value]
    if type(value) is not dict:
        return value
    parts: list[Any] = value.get(_TAG, ["map", value])
    kind, form, *meaning = parts
    if kind == "map":
        return {key: untagged(item) for key, item in form.items()}
    if kind == "pairs":
        return dict(map(untagged, form))
    if kind in ("Whole", "Decimal"):
        return Whole(form) if kind == "Whole" else Decimal(form)
    return typed(form, READERS.get(kind, float)(*meaning or [form]))
