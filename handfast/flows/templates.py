"""`{{...}}` in a flow: CEL expressions inside text, lists and objects. One that is a whole value keeps its type."""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import pydantic_core

from handfast.contracts import expressions as cel
from handfast.contracts.errors import FlowError

Place = tuple[str | int, ...]
Lookup = Callable[[str], Any]
"""Gives the value of an expression."""

_TEXT = re.compile(r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*\"""")
_BRACE_OR_TEXT = re.compile(rf"[{{}}]|{_TEXT.pattern}")
_REFERENCE = re.compile(r"(?<![\w.\])])[A-Za-z_]\w*(?:\.[A-Za-z_]\w*\b(?!\s*\())*")
_SIZE_OF = re.compile(r"(?<![\w.])size\(\s*$")
_INDEX = re.compile(r"\[[^\[\]]+\]")
_MEMBER_OF = re.compile(r"(?:^|[(,?:&|])\s*([A-Za-z_][\w.]*)\s+in\s+$")
_END_OF_AN_OPERAND = re.compile(r"\s*($|[),?:&|])")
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
    """Return the value of an expression. Raises FlowError."""
    try:
        if (path := _plain_path(expression)) is not None:  # CEL would copy the value, and round a large integer.
            return _part_of(_follow(path, variable), None)
        text, values = _with_what_it_reads(expression, variable)
        return pydantic_core.to_jsonable_python(cel.evaluate(text, values))
    except (KeyError, TypeError):
        raise FlowError(f"there is no {expression}") from None
    except ValueError as error:
        raise FlowError(f"{expression} has no value: {error}") from error


@functools.lru_cache(maxsize=10_000)
def _plain_path(expression: str) -> tuple[str, ...] | None:
    return tuple(expression.split(".")) if is_plain(expression) else None


def _follow(path: tuple[str, ...], variable: Callable[[str], Any]) -> Any:
    value = variable(path[0])
    for key in path[1:]:
        value = value[key]
    return value


class _Use(NamedTuple):
    """One reference in an expression."""

    path: tuple[str, ...]
    key: str | None = None
    """If the expression only looks one key up in the value, the expression for that key."""
    is_index: bool = False
    """The key is in brackets, and not before `in`."""
    size: tuple[int, int] | None = None
    """If the expression only takes the value's size, where that call is in the text."""


@functools.lru_cache(maxsize=10_000)
def _uses(expression: str) -> tuple[_Use, ...]:
    roots, uses = cel.variables(expression), []
    code = _TEXT.sub(lambda text: "'" * len(text[0]), expression)
    for found in _REFERENCE.finditer(code):
        if (path := tuple(found[0].split(".")))[0] not in roots:
            continue
        before, after, use = code[: found.start()], code[found.end() :], _Use(path)
        if (opening := _SIZE_OF.search(before)) and after.lstrip().startswith(")"):
            use = _Use(path, size=(opening.start(), found.end() + after.index(")") + 1))
        elif after.startswith(".size()"):
            use = _Use(path, size=(found.start(), found.end() + len(".size()")))
        elif index := _INDEX.match(after):
            use = _Use(path, expression[found.end() + 1 : found.end() + index.end() - 1].strip(), is_index=True)
        elif (member := _MEMBER_OF.search(before)) and _END_OF_AN_OPERAND.match(after):
            use = _Use(path, member[1])
        is_known = use.key is None or cel.variables(use.key) <= roots  # It may use a macro's own variable.
        uses.append(use if is_known else _Use(path))
    return tuple(uses)


def _with_what_it_reads(expression: str, variable: Callable[[str], Any]) -> tuple[str, dict[str, Any]]:
    """Return an expression and only the parts of its variables that it reads.

    CEL copies every variable that it is given. In a loop, that would cost the whole input for each item.
    """
    wanted: dict[Any, Any] = {}
    sizes: dict[str, int] = {}
    for use in reversed(_uses(expression)):
        path: tuple[Any, ...] = use.path
        try:
            if use.size or use.key:
                value = _follow(path, variable)
                if use.size and isinstance(value, list | dict):
                    sizes[name := f"_{len(sizes)}"] = len(value)
                    expression = expression[: use.size[0]] + name + expression[use.size[1] :]
                    continue
                key = evaluate(use.key, variable) if use.key else None
                is_item = use.is_index and type(key) is int and isinstance(value, list) and 0 <= key < len(value)
                if is_item or (isinstance(key, str) and isinstance(value, Mapping)):
                    path = (*path, key)
        except (KeyError, TypeError, FlowError):  # The expression may test for the value before it uses it.
            pass
        _want(wanted, path)
    return expression, {root: _part_of(variable(root), part) for root, part in wanted.items()} | sizes


def _want(wanted: dict[Any, Any], path: tuple[Any, ...]) -> None:
    """Add a path to a tree of keys, in which None stands for the whole value."""
    for key in path[:-1]:
        if (wanted := wanted.setdefault(key, {})) is None:
            return
    wanted[path[-1]] = None


def _part_of(value: Any, wanted: dict[Any, Any] | None) -> Any:
    if wanted is None:
        return value if type(value) is dict or not isinstance(value, Mapping) else dict(value)
    if isinstance(value, Mapping):
        return {key: _part_of(value[key], part) for key, part in wanted.items() if key in value}
    if isinstance(value, list) and all(type(key) is int for key in wanted):  # CEL indexes a map as it does a list.
        return {key: value[key] for key in wanted}
    return value
