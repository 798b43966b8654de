"""Expressions in CEL, which a contract can carry as data and which can do nothing but compute a value."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping
from typing import Any

# The library's parser recurses, and a long enough expression would crash the process.
LONGEST_EXPRESSION = 1000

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
        return program.execute(dict(values))
    except Exception as error:  # The library raises assorted built-in errors.
        raise _class_for(error)(f"{type(error).__name__}: {error}") from None


def _class_for(error: Exception) -> type[ExpressionError]:
    """Classify an error of the CEL library. The library tells some cases apart only by its own text."""
    if isinstance(error, TypeError):
        return TypeMismatch
    if isinstance(error, LookupError) or re.search("No such key|out of bounds", str(error)):
        return MissingItem
    return UndefinedName if "Undefined variable or function" in str(error) else ExpressionError
