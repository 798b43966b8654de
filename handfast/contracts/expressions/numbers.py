"""This module holds the one set of rules for numbers in expressions.

Integers and Decimals compute exactly. A double stands for the decimal digits that it is written with, so 1 - 0.07 is
0.93. A result is a Decimal if either operand is, an integer if both are, and otherwise a double.
"""

from __future__ import annotations

import decimal
import math
import operator
from collections.abc import Callable
from decimal import Decimal
from typing import Any

from handfast.contracts.expressions.errors import ExpressionError
from handfast.contracts.expressions.values import Exact

MOST_DIGITS = 1000
DIGITS_OF_A_QUOTIENT = 28
_DIGITS_OF_A_DOUBLE = 15
_LARGEST = 10**MOST_DIGITS
_TRAPS = [decimal.InvalidOperation, decimal.DivisionByZero, decimal.Overflow]
_EXACT = decimal.Context(MOST_DIGITS, Emin=-MOST_DIGITS, Emax=MOST_DIGITS, traps=[*_TRAPS, decimal.Inexact])
_QUOTIENT = decimal.Context(DIGITS_OF_A_QUOTIENT, Emin=-MOST_DIGITS, Emax=MOST_DIGITS, traps=_TRAPS)
_ROUNDING = decimal.Context(MOST_DIGITS, decimal.ROUND_HALF_UP, -MOST_DIGITS, MOST_DIGITS, traps=_TRAPS)
_TOO_LONG = f"a number would have more than {MOST_DIGITS:,} digits"

Number = int | float | Decimal


def _quotient(one: int, other: int) -> int:
    return one // other if (one < 0) == (other < 0) else -(-one // other)


_ON_INTEGERS: dict[str, Callable[[int, int], int]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": _quotient,
    "%": lambda one, other: one - other * _quotient(one, other),
}
_ON_FLOATS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv, "%": math.fmod}
_ON_DECIMALS = {"+": _EXACT.add, "-": _EXACT.subtract, "*": _EXACT.multiply, "/": _EXACT.divide, "%": _EXACT.remainder}


def as_decimal(number: Number) -> Decimal:
    return Decimal(repr(number) if isinstance(number, float) else number)


def compute(sign: str, one: Number, other: Number) -> Number:
    if sign in "/%" and not other:
        raise ExpressionError("it divides by zero")
    if type(one) is int and type(other) is int:
        return _bounded(_ON_INTEGERS[sign](one, other))
    try:
        exact = _ON_DECIMALS[sign](as_decimal(one), as_decimal(other))
    except (decimal.Inexact, decimal.InvalidOperation):
        exact = None
    if isinstance(one, Exact) or isinstance(other, Exact):
        if exact is None and sign != "/":
            raise ExpressionError(_TOO_LONG)
        return Exact(_QUOTIENT.divide(as_decimal(one), as_decimal(other)) if exact is None else exact)
    if exact is not None and exact.is_finite():
        if _has_own_digits(one) or _has_own_digits(other):
            return _finite(exact)
        if len(exact.normalize(_EXACT).as_tuple().digits) <= _DIGITS_OF_A_DOUBLE:
            return _finite(float(exact))
    result: float = _ON_FLOATS[sign](float(one), float(other))
    return _finite(result) if math.isfinite(one) and math.isfinite(other) else result


def _has_own_digits(number: Number) -> bool:
    return isinstance(number, Decimal) or (isinstance(number, int) and abs(number) > 2**53)


def _bounded(number: int) -> int:
    if abs(number) >= _LARGEST:
        raise ExpressionError(_TOO_LONG)
    return number


def _finite(number: float | Decimal) -> float | Decimal:
    if math.isinf(number):
        raise ExpressionError("a number is too large for a double")
    return number


def comparable(one: Number, other: Number) -> tuple[Any, Any]:
    """Return two numbers in forms that Python compares by their digits."""
    if isinstance(one, Decimal) or isinstance(other, Decimal):
        one, other = as_decimal(one), as_decimal(other)
        return (math.nan, math.nan) if one.is_nan() or other.is_nan() else (one, other)
    return one, other


def negated(number: Number) -> Number:
    return type(number)(number.copy_negate()) if isinstance(number, Decimal) else -number


def to_int(number: Number) -> int:
    """Drop the fraction."""
    if (exact := as_decimal(number)).adjusted() >= MOST_DIGITS:
        raise ExpressionError(_TOO_LONG)
    return int(exact)


def to_double(number: Number) -> float | Decimal:
    """Return a JSON number with the same digits."""
    if isinstance(number, Decimal):
        return _finite(Decimal(number)) if number.is_finite() else float(number)
    return _finite(Decimal(number)) if _has_own_digits(number) else float(number)


def rounded(number: Number, places: int = 0) -> Number:
    """Round half away from zero."""
    result = as_decimal(number).quantize(Decimal(1).scaleb(-places, _ROUNDING), context=_ROUNDING)
    return type(number)(result)


def as_text(number: Number) -> str:
    if isinstance(number, float):
        return format(as_decimal(number).normalize(_EXACT), "f")
    if isinstance(number, Decimal) and abs(number.adjusted()) <= MOST_DIGITS:
        return format(number, "f")
    return str(number)
