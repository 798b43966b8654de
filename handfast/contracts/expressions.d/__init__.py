"""Expressions in CEL, which a contract can carry as data and which can do nothing but compute a value."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

N = TypeVar("N", int, float)

# The library's parser recurses, and a long enough expression would crash the process.
LONGEST_EXPRESSION = 1000

_TO_TEXT = re.compile(r"\bstring\s*\(")
_BOUND_BY_A_MACRO = re.compile(r"\.\s*(?:all|exists|exists_one|map|filter)\s*\(\s*(\w+)\s*,")


class ExpressionError(ValueError):
    """An expression cannot be parsed, or has no value for these variables."""


class TypeMismatch(ExpressionError):
    """An operator or a function was given a value of the wrong type."""


class UndefinedName(ExpressionError):
    """An expression uses a variable or a function that does not exist."""


class MissingItem(ExpressionError):
    """An expression reads a key or an index that these values do not have."""


@functools.lru_cache(maxsize=1024)
def _compile(expression: str) -> Any:
    import cel  # It takes a third of a second, and most agents have no expression.

    if len(expression) > LONGEST_EXPRESSION:
        raise ExpressionError(f"it is over the limit of {LONGEST_EXPRESSION} characters")
    try:
        return cel.compile(expression)
    except ValueError as error:
        raise ExpressionError(str(error).partition("\n")[0].rpartition("<input>:")[2][:200]) from None


def variables(expression: str) -> set[str]:
    """The names that an expression needs."""
    return set(_compile(expression).variables()) - set(_BOUND_BY_A_MACRO.findall(expression))


def evaluate(expression: str, values: Mapping[str, Any]) -> Any:
    program = _compile(expression)
    try:
        result = program.execute(dict(values))
    except Exception as error:  # The library raises assorted built-in errors.
        raise _class_for(error)(f"{type(error).__name__}: {error}") from None
    # CEL reads an integer of more than 64 bits as a double.
    may_be_rounded = _TO_TEXT.search(expression) or any(abs(one) >= 2**63 for one in _numbers(result, float))
    if may_be_rounded and (large := next((one for one in _numbers(values, int) if not -(2**63) <= one < 2**64), None)):
        raise ExpressionError(
            f"it would round an integer of {large.bit_length()} bits, and CEL has only 64. "
            "Send that number as text or as a Decimal"
        )
    return result


def _numbers(value: Any, kind: type[N]) -> Iterator[N]:
    todo = [value]
    while todo:
        if type(one := todo.pop()) is kind:
            yield one
        elif isinstance(one, list | tuple):
            todo += one
        elif type(one) is not str and isinstance(one, Mapping):
            todo += one.values()


def _class_for(error: Exception) -> type[ExpressionError]:
    """Classify an error of the CEL library. The library tells some cases apart only by its own text."""
    if isinstance(error, TypeError):
        return TypeMismatch
    if isinstance(error, LookupError) or re.search("No such key|out of bounds", str(error)):
        return MissingItem
    return UndefinedName if "Undefined variable or function" in str(error) else ExpressionError
