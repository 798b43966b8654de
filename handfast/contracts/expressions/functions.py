"""This module lists the operators and functions, each with the types that it takes and the type that it gives.

Evaluating an expression and checking its types both read this one table.
"""

from __future__ import annotations

import functools
import itertools
import operator
import re
from collections.abc import Callable, Sequence
from datetime import UTC, date, datetime, time, timedelta, timezone, tzinfo
from decimal import Decimal
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

from pydantic_core import SchemaError

from handfast.contracts import jsontext
from handfast.contracts.expressions import numbers
from handfast.contracts.expressions.errors import ExpressionError, TypeMismatch
from handfast.contracts.expressions.values import READERS, TYPE_NAMES, Exact, Typed, TypeName, kind_of, unwrap, wrap

NUMBERS = ("int", "double", "decimal")
ORDERINGS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
ON_TEXT = frozenset({"contains", "startsWith", "endsWith", "matches", "size"})
"""These functions also take a Decimal or a time, as the text that it is written as."""

_NUMBER = re.compile(r"[-+]?[0-9]+(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_DURATION_PART = r"([0-9]+\.?[0-9]*|\.[0-9]+)(h|ms|m|s|us|µs|ns)"
_MICROSECONDS: dict[str, Any] = {
    "h": 3600 * 10**6,
    "m": 60 * 10**6,
    "s": 10**6,
    "ms": 1000,
    "us": 1,
    "µs": 1,
    "ns": Decimal("0.001"),
}
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_TIMES = ("timestamp", "date", "time", "duration")
"""`string` gives these as they were written."""


class Overload(NamedTuple):
    function: Callable[..., Any]
    result: str


OVERLOADS: dict[tuple[str, ...], Overload] = {}
"""The key is a function's name and the types of its arguments. A method's first argument is its target."""


def _define(name: str, result: str, function: Callable[..., Any], *takes: str | Sequence[str]) -> None:
    for kinds in itertools.product(*([kinds] if isinstance(kinds, str) else kinds for kinds in takes)):
        OVERLOADS[name, *kinds] = Overload(function, result)


def call(name: str, *arguments: Any) -> Any:
    """Return the value of an operator or a function. Raises ExpressionError."""
    meanings = [unwrap(argument) for argument in arguments]
    if name == "string" and len(meanings) == 1 and kind_of(meanings[0]) in _TIMES:
        return str(arguments[0])
    overload = OVERLOADS.get((name, *map(kind_of, meanings)))
    if overload is None:
        overload, meanings = _with_text(name, arguments, meanings)
    try:
        return wrap(overload.function(*meanings))
    except ExpressionError:
        raise
    except (ValueError, ArithmeticError, OSError):
        raise ExpressionError(
            f"{_described(name, list(map(kind_of, meanings)))} has no result for this value"
        ) from None


def _with_text(name: str, arguments: Sequence[Any], meanings: list[Any]) -> tuple[Overload, list[Any]]:
    """Find an overload for a string beside a Decimal or a time, or for such a value that is used as text."""
    readings = []
    if name in ON_TEXT or (name == "+" and str in map(type, meanings)):
        if name == "+" and Exact in map(type, meanings) and any(map(is_a_number, meanings)):
            raise TypeMismatch("it is not clear whether + is to add a decimal and a string of digits, or to join them")
        readings.append([str(argument) if type(argument) is Typed else argument for argument in arguments])
    if (
        len(meanings) == 2
        and name not in ON_TEXT
        and not (name == "+" and readings and bytes not in map(type, meanings))
    ):
        readings.insert(0, alike(*meanings))
    for reading in readings:
        if overload := OVERLOADS.get((name, *map(kind_of, reading))):
            return overload, reading
    raise mismatch(name, list(map(kind_of, meanings)))


def is_a_number(text: Any) -> bool:
    return type(text) is str and _NUMBER.fullmatch(text) is not None


def alike(one: Any, other: Any) -> list[Any]:
    """Read a string as a value of the other's type, if that type is written as text, as a Decimal and a time are."""
    if type(one) is str and kind_of(other) in READERS:
        return [_read_beside(other, one), other]
    return [one, _read_beside(one, other)] if type(other) is str and kind_of(one) in READERS else [one, other]


def _read_beside(model: Any, text: str) -> Any:
    """A time without a zone, such as '2027-01-01', is in the zone of the one that it is compared with."""
    try:
        value = READERS[kind_of(model)](text)
    except ValueError:
        return text
    return value.replace(tzinfo=model.tzinfo) if isinstance(value, datetime | time) and not value.tzinfo else value


def mismatch(name: str, kinds: Sequence[str]) -> ExpressionError:
    if not any(key[0] == name for key in OVERLOADS) and name not in ("==", "!=", "in", "[]", "&&", "||", "?:"):
        return ExpressionError(f"there is no function {name}")
    return TypeMismatch(f"the types do not fit in {_described(name, kinds)}")


def _described(name: str, kinds: Sequence[str]) -> str:
    kinds = [kind.removesuffix("_type") for kind in kinds]
    if name == "[]":
        return f"{kinds[0]}[{kinds[1]}]"
    return (
        f" {name} ".join(kinds)
        if len(kinds) == 2 and (name == "in" or not name.isalpha())
        else f"{name}({', '.join(kinds)})"
    )


def comparable(one: Any, other: Any) -> tuple[Any, Any]:
    """Return two numbers, or two values of one type, in forms that Python compares correctly."""
    if isinstance(one, datetime | time) and (one.tzinfo is None) != (other.tzinfo is None):
        raise ExpressionError("it mixes a time that has a zone with one that has none. Give both a zone")
    return numbers.comparable(one, other)


def _ordered(relation: Callable[[Any, Any], bool], one: Any, other: Any) -> bool:
    return relation(*comparable(one, other))


def _shifted(sign: int, day: date, length: timedelta) -> date:
    if length % timedelta(days=1):
        raise ExpressionError("a date can move only by whole days. Convert it with timestamp() first")
    return day + sign * length


def _duration(text: str) -> timedelta:
    """Read CEL's form, such as "1h30m", or ISO 8601."""
    if not re.fullmatch(f"[-+]?({_DURATION_PART})+|0", text):
        return READERS["duration"](text)  # type: ignore[no-any-return]
    length = sum(Decimal(amount) * _MICROSECONDS[unit] for amount, unit in re.findall(_DURATION_PART, text))
    return timedelta(microseconds=int(length) * (-1 if text[0] == "-" else 1))


def _zone(name: str) -> tzinfo:
    if offset := re.fullmatch(r"([-+]?)([0-9]{1,2}):([0-9]{2})", name):
        return timezone(timedelta(hours=int(offset[2]), minutes=int(offset[3])) * (-1 if offset[1] == "-" else 1))
    try:
        return ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        raise ExpressionError(f"there is no time zone {name!r:.60}") from None


def _part_of(part: Callable[[Any], int], moment: datetime, zone: str = "UTC") -> int:
    return part(moment.astimezone(_zone(zone)) if moment.tzinfo else moment)


def _whole(unit: timedelta, length: timedelta) -> int:
    return abs(length) // unit * (-1 if length < timedelta() else 1)


def _integer(text: str) -> int:
    if not re.fullmatch("[-+]?[0-9]+", text):
        raise ValueError
    return numbers.to_int(Decimal(text))


def _double(text: str) -> float | Decimal:
    return float(text) if text.lstrip("+-").lower() in ("nan", "inf", "infinity") else jsontext.number(text)


def _unsigned(value: Any) -> int:
    if (number := _integer(value) if isinstance(value, str) else numbers.to_int(value)) < 0:
        raise ValueError
    return number


def _boolean(text: str) -> bool:
    if text not in (words := ("1", "t", "true", "TRUE", "True", "0", "f", "false", "FALSE", "False")):
        raise ValueError
    return words.index(text) < len(words) // 2


@functools.lru_cache(maxsize=256)
def _pattern(pattern: str) -> Callable[[str], bool]:
    try:
        return jsontext.searcher(pattern)
    except SchemaError:
        raise ExpressionError(f"{pattern!r:.80} is not a regular expression in RE2's syntax") from None


def _define_operators() -> None:
    for sign, one, other in itertools.product("+-*/%", NUMBERS, NUMBERS):
        if (result := max(one, other, key=NUMBERS.index)) != "double" or sign != "%":
            _define(sign, result, functools.partial(numbers.compute, sign), one, other)
    for kind in NUMBERS:
        _define("-", kind, numbers.negated, kind)
    for sign, relation in ORDERINGS.items():
        _define(sign, "bool", functools.partial(_ordered, relation), NUMBERS, NUMBERS)
        for kind in ("bool", "string", "bytes", "timestamp", "date", "time", "duration"):
            _define(sign, "bool", functools.partial(_ordered, relation), kind, kind)
    for kind in ("string", "bytes", "list", "duration"):
        _define("+", kind, operator.add, kind, kind)
    _define("!", "bool", operator.not_, "bool")
    _define("+", "timestamp", operator.add, "timestamp", "duration")
    _define("+", "timestamp", operator.add, "duration", "timestamp")
    _define("-", "timestamp", operator.sub, "timestamp", "duration")
    _define("+", "date", functools.partial(_shifted, 1), "date", "duration")
    _define("-", "date", functools.partial(_shifted, -1), "date", "duration")
    for kind in ("timestamp", "date", "duration"):
        _define("-", "duration", lambda one, other: operator.sub(*comparable(one, other)), kind, kind)


def _define_conversions() -> None:
    for kind in ("bool", "string", "bytes", "timestamp", "date", "duration"):
        _define(kind, kind, lambda value: value, kind)
    _define("type", "type", lambda value: TypeName(kind_of(value)), sorted(TYPE_NAMES))
    _define("bool", "bool", _boolean, "string")
    _define("int", "int", numbers.to_int, NUMBERS)
    _define("int", "int", _integer, "string")
    _define("int", "int", lambda moment: operator.sub(*comparable(moment, _EPOCH)) // timedelta(seconds=1), "timestamp")
    _define("uint", "int", _unsigned, (*NUMBERS, "string"))
    _define("double", "double", numbers.to_double, NUMBERS)
    _define("double", "double", _double, "string")
    _define("decimal", "decimal", lambda number: Exact(numbers.as_decimal(number)), NUMBERS)
    _define("decimal", "decimal", READERS["decimal"], "string")
    _define("string", "string", numbers.as_text, NUMBERS)
    _define("string", "string", lambda truth: str(truth).lower(), "bool")
    _define("string", "string", bytes.decode, "bytes")
    _define("string", "string", str, _TIMES)
    _define("bytes", "bytes", str.encode, "string")
    _define("timestamp", "timestamp", READERS["timestamp"], "string")
    _define("timestamp", "timestamp", lambda seconds: _EPOCH + timedelta(seconds=seconds), "int")
    _define("timestamp", "timestamp", lambda day: datetime.combine(day, time(), UTC), "date")
    _define("date", "date", READERS["date"], "string")
    _define("date", "date", datetime.date, "timestamp")
    _define("duration", "duration", _duration, "string")


def _define_functions() -> None:
    _define("size", "int", len, ("string", "bytes", "list", "map"))
    _define("contains", "bool", operator.contains, "string", "string")
    _define("startsWith", "bool", str.startswith, "string", "string")
    _define("endsWith", "bool", str.endswith, "string", "string")
    _define("matches", "bool", lambda text, pattern: _pattern(pattern)(text), "string", "string")
    for kind in NUMBERS:
        _define("round", kind, numbers.rounded, kind)
        _define("round", kind, numbers.rounded, kind, "int")
    of_a_day: dict[str, Callable[[Any], int]] = {
        "getFullYear": lambda day: day.year,
        "getMonth": lambda day: day.month - 1,
        "getDate": lambda day: day.day,
        "getDayOfMonth": lambda day: day.day - 1,
        "getDayOfWeek": lambda day: day.isoweekday() % 7,
        "getDayOfYear": lambda day: day.timetuple().tm_yday - 1,
    }
    of_a_time: dict[str, Callable[[Any], int]] = {
        "getHours": lambda moment: moment.hour,
        "getMinutes": lambda moment: moment.minute,
        "getSeconds": lambda moment: moment.second,
        "getMilliseconds": lambda moment: moment.microsecond // 1000,
    }
    for name, part in (of_a_day | of_a_time).items():
        _define(name, "int", functools.partial(_part_of, part), "timestamp")
        _define(name, "int", functools.partial(_part_of, part), "timestamp", "string")
        _define(name, "int", part, "date" if name in of_a_day else "time")
    for name in of_a_time:
        _define(name, "int", functools.partial(_whole, timedelta(**{name[3:].lower(): 1})), "duration")


_define_operators()
_define_conversions()
_define_functions()
