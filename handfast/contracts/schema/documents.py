"""JSON from outside, checked against stored schemas when the model's code is not at hand.

This includes JSON that has passed through protobuf, as A2A's data parts have, where every number is a double.
"""

from __future__ import annotations

import functools
import itertools
import json
from collections import Counter
from collections.abc import Callable, Iterator
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Annotated, Any
from uuid import UUID

import jsonschema_rs
import pydantic_core
from pydantic import AnyUrl, Field, TypeAdapter, ValidationError

from handfast.contracts import jsontext
from handfast.contracts.exceptions import MOST_PROBLEMS_SHOWN, FieldProblem, InvalidEvent, field_problems, suggestion
from handfast.contracts.schema import rebuilt, violations
from handfast.contracts.schema.json_schema import Schema, resolve, with_other_forms
from handfast.contracts.schema.navigation import field_of, inlined, items_of, kinds, options, union

_FORMATS: dict[str, Any] = {
    "date-time": datetime,
    "date": date,
    "time": time,
    "duration": timedelta,
    "uuid": UUID,
    "uri": AnyUrl,
    "decimal": Annotated[Decimal, Field(allow_inf_nan=True)],
}
_OF_FORM = ("type", "missing", "choice", "unknown")
_DEEPEST = 25


def as_utf8(data: bytes, name: str) -> bytes:
    """JSON as people save it: perhaps with a byte-order mark, or as UTF-16."""
    try:
        return data.decode(json.detect_encoding(data)).encode()
    except UnicodeError as error:
        raise InvalidEvent(f"{name} is not UTF-8 (byte {getattr(error, 'start', 0)}). Save it as UTF-8.") from None


def parse(data: bytes, *, as_written: bool = False) -> Any:
    """Read JSON as `jsontext.loads` does, and refuse a repeated key, of which one value would be lost."""
    try:
        pydantic_core.from_json(data, allow_inf_nan=False)
    except ValueError as error:
        raise InvalidEvent(f"not valid JSON: {error}") from None
    number = jsontext.number_as_written if as_written else jsontext.number
    return json.loads(data, object_pairs_hook=_without_repeats, parse_float=number)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    value = dict(pairs)
    if len(value) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise InvalidEvent(f"the key {key!r:.200} appears twice in one object. Remove one of them.")
    return value


def same_json(one: bytes, other: bytes) -> bool:
    """Whether two documents differ in nothing but layout and the order of keys."""
    return one == other or len({jsontext.dumps(jsontext.loads(data), sort_keys=True) for data in (one, other)}) == 1


def unknown_keys(value: Any, schemas: list[Schema]) -> list[tuple[str, str]]:
    """Return the top-level keys that none of the schemas has a place for, each with a suggestion."""
    top = dict.fromkeys(value) if isinstance(value, dict) else None
    found = _unknown_keys(top, union([resolve(schema, schema) for schema in schemas]), ())
    return [(str(key), hint) for (key,), hint in itertools.islice(found, MOST_PROBLEMS_SHOWN)]


def unknown_fields(value: Any, schemas: list[Schema]) -> list[FieldProblem]:
    """Return a problem for each key, at any depth, that none of the schemas has a place for."""
    found = _unknown_keys(value, union([inlined(schema) for schema in schemas]), ())
    return [
        FieldProblem(path=path, kind="unknown", message=f"is not a field.{hint}")
        for path, hint in itertools.islice(found, MOST_PROBLEMS_SHOWN)
    ]


def _unknown_keys(value: Any, node: Schema, path: tuple[str | int, ...]) -> Iterator[tuple[tuple[str | int, ...], str]]:
    if isinstance(value, list) and (items := items_of(node)):
        for position, item in enumerate(value):
            yield from _unknown_keys(item, items, (*path, position))
    elif isinstance(value, dict) and any("object" in kinds(option) for option in options(node)):
        for key, item in value.items():
            if (field := field_of(node, key)) is None:
                known = {name for option in options(node) for name in option.get("properties", ())}
                yield (*path, key[:80]), suggestion(key, known)
            elif isinstance(item, dict | list):
                yield from _unknown_keys(item, field, (*path, key[:80]))


def refusals(schema: Schema, data: bytes) -> list[FieldProblem]:
    """Return the problems that the schema's owner would find in a document, which `parse` has accepted.

    A Pydantic model accepts more than its JSON Schema does, such as "3" for an int, and has limits that the schema
    cannot express. So Pydantic decides, and the schema words the problems that it sees too.
    """
    if "x-pydantic" not in schema:
        return problems(schema, jsontext.loads(data))
    try:
        rebuilt.codec_for(schema).read(data)
    except ValidationError as error:
        return _worded(field_problems(error), problems(schema, jsontext.loads(data)))
    return []


def _worded(refused: list[FieldProblem], by_schema: list[FieldProblem]) -> list[FieldProblem]:
    """Return Pydantic's problems in the schema's words. Of a union, the schema finds the member that was meant."""
    worded = {(problem.path, problem.kind): problem for problem in by_schema}
    at_a_path = {problem.path: problem for problem in by_schema}
    found: list[FieldProblem] = []
    in_unions: dict[tuple[tuple[str | int, ...], bool], FieldProblem] = {}
    for problem in refused:
        path = tuple(part for part in problem.path if part not in (rebuilt.MEMBER, "[key]"))
        alike = worded.get((path, problem.kind)) or (at_a_path.get(path) if problem.kind in _OF_FORM else None)
        if not alike and problem.kind == "invalid" and (inside := _inside(path, by_schema)):
            found += inside
        elif alike or rebuilt.MEMBER not in problem.path:
            found.append(alike or problem.model_copy(update={"path": path}))
        else:
            in_unions.setdefault((path, problem.kind in _OF_FORM), problem.model_copy(update={"path": path}))
    if not found:  # Only a limit that the schema lacks can have refused the member that was meant.
        found = [problem for (_, is_of_form), problem in in_unions.items() if not is_of_form]
    return list(dict.fromkeys(found or in_unions.values()))


def _inside(path: tuple[str | int, ...], found: list[FieldProblem]) -> list[FieldProblem]:
    return [problem for problem in found if len(problem.path) > len(path) and problem.path[: len(path)] == path]


def problems(schema: Schema, value: Any) -> list[FieldProblem]:
    """Return a problem for each field of `value` that the schema refuses, or the first few if the value is large."""
    return checker(schema)(value)


def checker(schema: Schema) -> Callable[[Any], list[FieldProblem]]:
    whole = validator(schema)

    def check(value: Any) -> list[FieldProblem]:
        if whole.is_valid(value):
            return []
        if not violations.is_large(value):
            return list(dict.fromkeys(violations.in_a_small_value(whole, value)))
        root = with_other_forms(schema)
        return violations.Search(root, jsonschema_rs.validator_map_for(root, **_options())).first_problems(value)

    return check


def validator(schema: Schema) -> jsonschema_rs.Validator:
    return jsonschema_rs.validator_for(with_other_forms(schema), **_options())


def _options() -> dict[str, Any]:
    formats = {name: _as_pydantic_reads(kind) for name, kind in _FORMATS.items()}
    return {"formats": formats, "validate_formats": True, "offline": True}


@functools.cache
def _as_pydantic_reads(kind: type) -> Callable[[str], bool]:
    """The standard's formats are narrower than Pydantic's: they have no naive datetime, for one."""
    adapter: TypeAdapter[Any] = TypeAdapter(kind)

    def accepts(text: str) -> bool:
        try:
            adapter.validate_python(text)
        except ValidationError:
            return False
        return True

    return accepts


def with_integers(value: Any) -> Any:
    """Whole numbers as integers again. One that may have lost digits is refused, not taken for its neighbour."""
    if isinstance(value, dict):
        return {key: with_integers(item) for key, item in value.items()}
    if isinstance(value, list):
        return [with_integers(item) for item in value]
    if type(value) not in (int, float) or value != int(value):
        return value
    if abs(value) >= 2**53 and (type(value) is int or abs(value) <= 2**64):
        raise InvalidEvent(f"{value!s:.40} may have lost digits in a data part. Send the JSON as a text part instead.")
    return int(value) if abs(value) < 2**53 else value


def fits_protobuf(value: Any, depth: int = 0) -> bool:
    """Return whether a data part carries a value with all its digits."""
    if isinstance(value, dict | list):
        items = value.values() if isinstance(value, dict) else value
        return depth < _DEEPEST and all(fits_protobuf(item, depth + 1) for item in items)
    return not isinstance(value, Decimal) and (type(value) is not int or abs(value) < 2**53)
