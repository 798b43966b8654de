"""This module finds where a value breaks a JSON Schema, and says so as field problems.

The library collects every error before it gives the first, and copies the bad value into each. So it is asked for the
errors of small values only. A large value is taken apart here, and the search ends once it has found enough.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

import jsonschema_rs

from handfast.contracts.exceptions import LARGE_DOCUMENT, MOST_PROBLEMS_KEPT, FieldProblem
from handfast.contracts.schema.json_schema import Schema

Path = tuple[str | int, ...]

_LONGEST_MESSAGE = 200
_MOST_LARGE_PARTS = 40
"""Each large part that is taken apart is checked once more, so this bounds the time of a search."""
_KINDS = {
    "type": "type",
    "format": "format",
    "pattern": "pattern",
    "minItems": "too_few_items",
    "maxItems": "too_many_items",
    **dict.fromkeys(("additionalProperties", "unevaluatedProperties"), "unknown"),
    **dict.fromkeys(("minLength", "maxLength"), "length"),
    **dict.fromkeys(("enum", "const"), "choice"),
    **dict.fromkeys(("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"), "range"),
}
"""This maps a keyword of JSON Schema to the kind of problem that breaking it is."""
_OF_THE_WHOLE = ("type", "enum", "const", "minItems", "maxItems", "uniqueItems", "minProperties", "maxProperties")


def in_a_small_value(validator: jsonschema_rs.Validator, value: Any, path: Path = ()) -> Iterator[FieldProblem]:
    for error in validator.iter_errors(value):
        yield from _describe(error, path)


def is_large(value: Any) -> bool:
    """Return whether a list or an object takes much room as JSON. Only the start of a large one is looked at."""
    room, waiting = LARGE_DOCUMENT, [value] if isinstance(value, list | dict) else []
    while waiting and room >= 0:
        if isinstance(part := waiting.pop(), list | dict | str):
            room -= len(part) * (1 if isinstance(part, str) else 2)
            if room >= 0 and not isinstance(part, str):
                waiting += [*part, *part.values()] if isinstance(part, dict) else part
    return room < 0


class Search:
    """A search finds the first problems of one large value. `validators` has each subschema by its JSON pointer."""

    def __init__(self, schema: Schema, validators: jsonschema_rs.ValidatorMap) -> None:
        self._schema, self._validators = schema, validators
        self._parts_left = _MOST_LARGE_PARTS

    def first_problems(self, value: Any) -> list[FieldProblem]:
        return _first(self._problems("#", value, ()))

    def _problems(self, pointer: str, value: Any, path: Path) -> Iterator[FieldProblem]:
        if (validator := self._validators.get(pointer)) is None or validator.is_valid(value):
            return
        if not is_large(value):
            yield from in_a_small_value(validator, value, path)
            return
        self._parts_left -= 1
        node, problem = self._node_at(pointer), None
        if self._parts_left >= 0 and isinstance(node, dict):
            for problem in self._inside(pointer, node, value, path):
                yield problem
        if problem is None:
            yield FieldProblem(path=path, kind="invalid", message="does not fit its schema")

    def _inside(self, pointer: str, node: Schema, value: Any, path: Path) -> Iterator[FieldProblem]:
        whole = {keyword: node[keyword] for keyword in _OF_THE_WHOLE if keyword in node}
        yield from in_a_small_value(jsonschema_rs.validator_for(whole), value, path)
        if "$ref" in node:
            yield from self._problems(unquote(node["$ref"]), value, path)
        for position in range(len(node.get("allOf", ()))):
            yield from self._problems(f"{pointer}/allOf/{position}", value, path)
        for keyword in ("anyOf", "oneOf"):
            members = [f"{pointer}/{keyword}/{position}" for position in range(len(node.get(keyword, ())))]
            if (found := [_first(self._problems(member, value, path)) for member in members]) and all(found):
                yield from min(found, key=lambda problems: _distance_of_problems(problems, path))
        yield from (self._in_an_object if isinstance(value, dict) else self._in_a_list)(pointer, node, value, path)

    def _in_a_list(self, pointer: str, node: Schema, value: Any, path: Path) -> Iterator[FieldProblem]:
        first = len(node.get("prefixItems", ()))
        for position, item in enumerate(value[:first]):
            yield from self._problems(f"{pointer}/prefixItems/{position}", item, (*path, position))
        if isinstance(node.get("items"), dict) and (validator := self._validators.get(items := f"{pointer}/items")):
            for position in range(first, len(value)):
                if not validator.is_valid(value[position]):
                    yield from self._problems(items, value[position], (*path, position))

    def _in_an_object(self, pointer: str, node: Schema, value: Any, path: Path) -> Iterator[FieldProblem]:
        yield from (_missing((*path, key)) for key in node.get("required", ()) if key not in value)
        fields, others = node.get("properties", {}), "patternProperties" in node or node.get("additionalProperties")
        for key, item in value.items():
            if key in fields:
                token = key.replace("~", "~0").replace("/", "~1")
                yield from self._problems(f"{pointer}/properties/{token}", item, (*path, key))
            elif others is False:
                yield FieldProblem(path=(*path, key), kind="unknown", message="is not a field")
            elif isinstance(others, dict):
                yield from self._problems(f"{pointer}/additionalProperties", item, (*path, key))

    def _node_at(self, pointer: str) -> Any:
        node: Any = self._schema
        for token in pointer.split("/")[1:]:
            node = node[int(token) if isinstance(node, list) else token.replace("~1", "/").replace("~0", "~")]
        return node


def _first(problems: Iterator[FieldProblem]) -> list[FieldProblem]:
    return list(dict.fromkeys(itertools.islice(problems, MOST_PROBLEMS_KEPT)))


def _missing(path: Path) -> FieldProblem:
    return FieldProblem(path=path, kind="missing", message="is required")


def _distance(errors: list[jsonschema_rs.ValidationError]) -> tuple[bool, int, int]:
    """Of a union's members, the one that was meant has the right tag, and got deepest with the fewest complaints."""
    has_another_tag = any(isinstance(error.kind, jsonschema_rs.ValidationErrorKind.Constant) for error in errors)
    return has_another_tag, -max(len(error.instance_path) for error in errors), len(errors)


def _distance_of_problems(problems: list[FieldProblem], path: Path) -> tuple[bool, int, int]:
    """Do as `_distance` does, for the problems that a member of the union at `path` has found."""
    has_another_tag = any(problem.kind == "choice" and len(problem.path) == len(path) + 1 for problem in problems)
    return has_another_tag, -max(len(problem.path) for problem in problems), len(problems)


def _describe(error: jsonschema_rs.ValidationError, start: Path) -> Iterator[FieldProblem]:
    kind, path = error.kind, (*start, *error.instance_path)
    if isinstance(kind, jsonschema_rs.ValidationErrorKind.Required):
        yield _missing((*path, kind.property))
    elif isinstance(kind, jsonschema_rs.ValidationErrorKind.AnyOf | jsonschema_rs.ValidationErrorKind.OneOfNotValid):
        meant = min(kind.context, key=_distance)
        for inner in meant:
            yield from _describe(inner, start)
    else:
        message = error.message
        if len(message) > _LONGEST_MESSAGE:
            message = f"{message[:60]}…{message[-120:]}"
        word = _KINDS.get(kind.name, "invalid")
        yield FieldProblem(path=path, kind=word, message=message, expected=_expected(kind))


def _expected(kind: jsonschema_rs.ValidationErrorKind) -> str | int | None:
    """Return what the schema asks for, so that a form can say it in its own words."""
    kinds = jsonschema_rs.ValidationErrorKind
    if isinstance(kind, kinds.Type):
        return " or ".join(kind.types)
    if isinstance(kind, kinds.Format):
        return kind.format
    if isinstance(kind, kinds.Pattern):
        return kind.pattern
    if isinstance(kind, kinds.MinItems | kinds.MaxItems):
        return kind.limit
    return None
