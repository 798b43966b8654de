"""`{{...}}` in a flow: CEL expressions inside text, lists and objects. One that is a whole value keeps its type."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterator, Mapping
from decimal import Decimal
from typing import Any

from handfast.contracts import expressions as cel
from handfast.contracts import jsontext
from handfast.contracts.errors import FlowError

Place = tuple[str | int, ...]
Lookup = Callable[[str], Any]
"""Gives the value of an expression."""

_TEXT = re.compile(r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*\"""")
_BRACE_OR_TEXT = re.compile(rf"[{{}}]|{_TEXT.pattern}")
_WITH_AN_EXPONENT = re.compile(r"-?[0-9.]+[eE][-+]?[0-9]{1,3}")
_OUTSIDE = re.compile(r"(secrets|settings)\.(\w+)")


@functools.lru_cache(maxsize=10_000)
def pieces(text: str) -> tuple[str, ...]:
    """Text and expressions by turns, text first and last. An expression may have braces and texts of its own."""
    found, done = list[str](), 0
    while (start := text.find("{{", done)) >= 0:
        depth, end = 0, None
        for token in _BRACE_OR_TEXT.finditer(text, start + 2):
            if not depth and text.startswith("}}", token.start()):
                end = token.start()
                break
            depth += (token[0] == "{") - (token[0] == "}")
        if end is None:
            break
        found += [text[done:start], text[start + 2 : end].strip()]
        done = end + 2
    return (*found, text[done:])


def _texts(value: Any, place: Place) -> Iterator[tuple[str, Place]]:
    if isinstance(value, str):
        yield value, place
    elif isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _texts(item, (*place, key))


def expressions(value: Any, place: Place = ()) -> Iterator[tuple[str, Place]]:
    return ((expression, inner) for text, inner in _texts(value, place) for expression in pieces(text)[1::2])


def expressions_in_text(value: Any) -> Iterator[tuple[str, Place]]:
    """Yield the expressions that are only a part of a text, and whose values therefore become text."""
    return (found for text, place in _texts(value, ()) if whole(text) is None for found in expressions(text, place))


def unclosed(value: Any, place: Place) -> Iterator[Place]:
    return (inner for text, inner in _texts(value, place) if "{{" in pieces(text)[-1])


def whole(value: Any) -> str | None:
    """The expression, if the value is nothing but one."""
    parts = pieces(value) if isinstance(value, str) else ()
    return parts[1] if len(parts) == 3 and parts[0] == parts[2] == "" else None


def render(value: Any, lookup: Lookup) -> Any:
    if isinstance(value, dict):
        return {key: render(item, lookup) for key, item in value.items()}
    if isinstance(value, list):
        return [render(item, lookup) for item in value]
    if (expression := whole(value)) is not None:
        return lookup(expression)
    return fill(value, lookup) if isinstance(value, str) else value


def fill(text: str, lookup: Lookup, escape: Callable[[str], str] = str, *, escapes_settings: bool = False) -> str:
    """Return text with each value in its place. A setting may be a whole URL, so by default it is not escaped."""
    return "".join(
        (escape if escapes_settings or not outside(piece) else str)(as_text(lookup(piece))) if position % 2 else piece
        for position, piece in enumerate(pieces(text))
    )


def as_text(value: Any) -> str:
    """Return a value as it stands in text. A number has no exponent there."""
    text = str(value) if isinstance(value, str) else jsontext.as_text(value, ensure_ascii=False)
    has_exponent = isinstance(cel.meaning_of(value), float | Decimal) and _WITH_AN_EXPONENT.fullmatch(text)
    return f"{Decimal(text):f}" if has_exponent else text


def outside(expression: str) -> re.Match[str] | None:
    return _OUTSIDE.fullmatch(expression)


def evaluate(expression: str, variable: Callable[[str], Any]) -> Any:
    """Return the value of an expression. Raises FlowError."""
    try:
        if (path := cel.plain_path(expression)) is None:
            return cel.evaluate(expression, variable)
        value = variable(path[0])  # A plain reference is not copied, so it costs the same whatever its size.
        for key in path[1:]:
            value = value[key]
    except (KeyError, TypeError):
        raise FlowError(f"there is no {expression}") from None
    except cel.ExpressionError as error:
        raise FlowError(f"{expression} has no value: {error}") from error
    return value if isinstance(value, dict) or not isinstance(value, Mapping) else dict(value)
