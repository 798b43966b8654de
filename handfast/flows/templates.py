"""`{{...}}` in a flow: CEL expressions inside text, lists and objects. One that is a whole value keeps its type."""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Callable, Iterator
from typing import Any

import pydantic_core

from handfast.contracts import expressions as cel
from handfast.contracts.errors import FlowError
from handfast.flows.format.source import Place

Lookup = Callable[[str], Any]
"""Gives the value of an expression."""

_TEXT = re.compile(r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*\"""")
_BRACE_OR_TEXT = re.compile(rf"[{{}}]|{_TEXT.pattern}")
_REFERENCE = re.compile(r"(?<![\w.\])])[A-Za-z_]\w*(?:\.[A-Za-z_]\w*\b(?!\s*\())*")
_PLAIN = re.compile(r"[A-Za-z_]\w*(\.[A-Za-z_]\w*)*")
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


def fill(text: str, lookup: Lookup, escape: Callable[[str], str] = str) -> str:
    """Text with each value in its place. What the service's own settings and secrets hold is not escaped."""
    return "".join(
        (str if outside(piece) else escape)(as_text(lookup(piece))) if position % 2 else piece
        for position, piece in enumerate(pieces(text))
    )


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def outside(expression: str) -> re.Match[str] | None:
    return _OUTSIDE.fullmatch(expression)


def is_plain(expression: str) -> bool:
    return _PLAIN.fullmatch(expression) is not None and bool(references(expression))


@functools.lru_cache(maxsize=10_000)
def references(expression: str) -> tuple[tuple[str, ...], ...]:
    """The dotted paths that an expression reads. Raises ExpressionError."""
    roots = cel.variables(expression)
    paths = (tuple(found.split(".")) for found in _REFERENCE.findall(_TEXT.sub("''", expression)))
    return tuple(dict.fromkeys(path for path in paths if path[0] in roots))


def evaluate(expression: str, variable: Callable[[str], Any]) -> Any:
    try:
        if is_plain(expression):  # Not through CEL, which would copy it all and round a large integer.
            root, *keys = expression.split(".")
            return functools.reduce(lambda value, key: value[key], keys, variable(root))
        values = {path[0]: variable(path[0]) for path in references(expression)}
        return pydantic_core.to_jsonable_python(cel.evaluate(expression, values))
    except (KeyError, TypeError):
        raise FlowError(f"there is no {expression}") from None
    except ValueError as error:
        raise FlowError(f"{expression} has no value: {error}") from error
