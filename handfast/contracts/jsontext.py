"""This module reads and writes JSON without a model, and keeps every digit of its numbers.

A number that a float would change is read as a `Decimal`, and a `Decimal` is written as a number.
"""

from __future__ import annotations

import json
import math
from collections.abc import Callable
from decimal import Decimal
from typing import Any

import pydantic_core
import simplejson
from pydantic_core import SchemaValidator, core_schema

from handfast.contracts.exceptions import InvalidEvent

START_OF_A_NUMBER = r"[:,\[]\s*-?"
MAY_BE_ROUNDED = START_OF_A_NUMBER + r"([0-9.]{17}|[0-9.]+[eE])"
"""This pattern matches JSON that may hold a number which no float equals. A float holds any 15 digits."""
MAY_BE_RESPELLED = MAY_BE_ROUNDED + "|" + START_OF_A_NUMBER + r"[0-9]+\.[0-9]+0([^0-9]|$)"
"""This pattern also matches a number such as 1.50, whose last zero a float would drop. It uses no word boundary,
which would make the search a hundred times slower in text that is not ASCII."""

_DIGITS_OF_A_DOUBLE = 17
_LARGEST_EXPONENT = 400
_ENCODERS = {
    sort_keys: simplejson.JSONEncoder(separators=(",", ":"), ensure_ascii=False, allow_nan=True, sort_keys=sort_keys)
    for sort_keys in (False, True)
}


def searcher(pattern: str) -> Callable[[bytes | str], bool]:
    """Return a function that says whether a text has a match. Pydantic's engine takes linear time, unlike `re`."""
    return SchemaValidator(core_schema.str_schema(pattern=pattern)).isinstance_python


def json_searcher(pattern: str) -> Callable[[bytes], bool]:
    """Do as `searcher` does, and let START_OF_A_NUMBER match a document that is only a number.

    A `^` in the pattern would do that too, but would make the search several times slower.
    """
    has_match = searcher(pattern)
    return lambda data: has_match(data if data[:1] == b"{" else b"," + data)


_may_be_rounded, _may_be_respelled = json_searcher(MAY_BE_ROUNDED), json_searcher(MAY_BE_RESPELLED)


def number(text: str) -> float | Decimal:
    """Return a float if the text is how some program prints that float, and otherwise a Decimal."""
    if repr(nearest := float(text)) == text:
        return nearest
    if not math.isfinite(nearest):
        raise InvalidEvent(f"the number {text[:40]} is too large for a float. Send it as text.")
    try:
        exact = Decimal(text)
    except ArithmeticError:
        exact = None
    if exact is None or abs(exact.adjusted()) > _LARGEST_EXPONENT:
        raise InvalidEvent(f"the exponent of the number {text[:40]} is out of range. Send it as text.")
    return nearest if is_a_float(exact) and (abs(nearest) < 2**53 or exact == Decimal(repr(nearest))) else exact


def is_a_float(exact: Decimal | int) -> bool:
    """Return whether a number is a float, written in its shortest form, with 17 digits, or in full."""
    exact = Decimal(exact)
    nearest = float(exact)
    if exact == Decimal(repr(nearest)) or exact == Decimal(nearest):
        return True
    # From 2**53 on, the 17 digits may as well be those of an integer that the float has rounded.
    return abs(nearest) < 2**53 and exact == Decimal(f"{nearest:.{_DIGITS_OF_A_DOUBLE}g}")


def number_as_written(text: str) -> float | Decimal:
    """Return a float if that is written with the same digits, and otherwise a Decimal."""
    read = number(text)
    if repr(read) == text or Decimal(repr(float(read))).as_tuple() == Decimal(text).as_tuple():
        return read
    return Decimal(text)


def loads(data: bytes, *, as_written: bool = False, allow_inf_nan: bool = True) -> Any:
    """Raises ValueError. With `as_written`, 1.50 is a Decimal too, so that `dumps` writes it as it was."""
    value = pydantic_core.from_json(data, allow_inf_nan=allow_inf_nan)
    if (_may_be_respelled if as_written else _may_be_rounded)(data):
        return json.loads(data, parse_float=number_as_written if as_written else number)
    return value


def dumps(value: Any, *, sort_keys: bool = False) -> bytes:
    """Raises ValueError if a text is not valid Unicode, and TypeError for a value that JSON has no type for."""
    return _ENCODERS[sort_keys].encode(value).encode()


def as_text(value: Any, **options: Any) -> str:
    """Do as `json.dumps` does, with its options, and write a Decimal as a number."""
    return simplejson.dumps(value, allow_nan=True, namedtuple_as_object=False, encoding=None, **options)
