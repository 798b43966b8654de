"""This module holds the operations on JSON Schemas that a flow's type checker uses.

The schema `{}` stands for a value that nothing is known about. Such a value is checked when the flow runs.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any

from handfast.contracts.contract import EventSpec
from handfast.contracts.schema.json_schema import Schema, resolve
from handfast.contracts.schema.samples import json_type

GUESS = "x-guess"
"""This keyword marks a value of which only the type is known, such as the result of an expression."""
_DEEPEST = 12


def inlined(node: Any, root: Schema | None = None, within: tuple[str, ...] = ()) -> Any:
    """Return the schema with its references inlined, so that it can be embedded. A recursive part allows anything."""
    if isinstance(node, list):
        return [inlined(item, root, within) for item in node]
    if not isinstance(node, dict):
        return node
    root = root or node
    if isinstance(reference := node.get("$ref"), str):
        target = resolve(node, root)
        return (
            {}
            if reference in within or len(within) > _DEEPEST or target is node
            else inlined(target, root, (*within, reference))
        )
    flat = _mapped(node, lambda part: inlined(part, root, within), dropping={"$defs", "x-model"})
    for part in flat["allOf"] if isinstance(flat.get("allOf"), list) else ():
        if isinstance(part, dict) and isinstance(part.get("properties"), dict):
            flat["properties"] = {**part["properties"], **flat.get("properties", {})}
            flat["required"] = list(dict.fromkeys([*flat.get("required", ()), *part.get("required", ())]))
    return flat


def _mapped(node: Schema, change: Callable[[Any], Any], dropping: set[str]) -> Schema:
    """Apply `change` to each subschema, leaving literal data and field names alone, and omit the `dropping` keys."""

    def changed(key: str, value: Any) -> Any:
        if key == "properties" and isinstance(value, dict):
            return {name: change({} if one is True else one) for name, one in value.items()}
        return value if key in ("const", "enum", "default", "examples") else change(value)

    return {key: changed(key, value) for key, value in node.items() if key not in dropping}


def plain_spec(name: str, schema: Schema, version: int = 1) -> EventSpec:
    """Return the spec of an event that has a JSON Schema and no Python model."""
    return EventSpec(name=name, version=version, accepts=schema, emits=schema)


def with_doubles(value: Any, node: Schema) -> Any:
    """Return the value with each integer made a float where the schema says "number".

    CEL distinguishes 10 from 10.0 and JSON does not, so a number must be a double however it was written.
    """
    if type(value) is int:
        types = kinds(node)
        return float(value) if "number" in types and "integer" not in types and abs(value) <= 2**53 else value
    if isinstance(value, dict) and node:
        return {key: with_doubles(item, field_of(node, key) or {}) for key, item in value.items()}
    if isinstance(value, list) and node:
        items = _items_of(node)
        return [with_doubles(item, items) for item in value]
    return value


def options(node: Schema | bool) -> list[Schema]:
    if isinstance(node, bool):
        return [{}] if node else []
    union = node.get("anyOf") or node.get("oneOf")
    if isinstance(node.get("type"), list):
        union = [{**node, "type": one} for one in node["type"]]
    return [option for part in union for option in options(part)] if union else [node]


def union(parts: Sequence[Schema]) -> Schema:
    distinct = [part for position, part in enumerate(parts) if part not in parts[:position]]
    return {} if {} in distinct or not distinct else distinct[0] if len(distinct) == 1 else {"anyOf": distinct}


def kinds(node: Schema) -> set[str]:
    """Return the JSON types that the schema allows, or an empty set if they are not known."""
    found: set[str] = set()
    for option in options(node):
        listed = [option["const"]] if "const" in option else option.get("enum", ())
        if not (own := {option["type"]} if "type" in option else set(map(json_type, listed))):
            return set()
        found |= own
    return found


def record(fields: dict[str, Schema]) -> Schema:
    return {"type": "object", "properties": fields, "required": list(fields)}


def field_of(node: Schema, key: str) -> Schema | None:
    """Return the schema of the field `key`, or None if there is no such field."""
    found = []
    for option in options(node):
        if key in option.get("properties", ()):
            found.append(option["properties"][key])
        elif (other := option.get("additionalProperties")) or (
            "properties" not in option and kinds(option) <= {"object"}
        ):
            found.append(other if isinstance(other, dict) else {})
    return union([one if isinstance(one, dict) else {} for one in found]) if found else None


def _items_of(node: Schema) -> Schema:
    return union([option["items"] for option in options(node) if isinstance(option.get("items"), dict)])


def field_names(node: Schema) -> list[str]:
    return [name for option in options(node) for name in option.get("properties", ())]


def trusting(node: Schema, wanted: Schema) -> Schema:
    """Return `node` with its unknown or guessed parts assumed to be as `wanted`. They are validated at run time."""
    fits = kinds(wanted) | ({"integer"} if "number" in kinds(wanted) else set())
    if not node or (GUESS in node and (not kinds(wanted) or kinds(node) <= fits)):
        return wanted or {key: value for key, value in node.items() if key != GUESS}
    if "properties" in node:
        return {
            **node,
            "properties": {key: trusting(one, field_of(wanted, key) or {}) for key, one in node["properties"].items()},
        }
    return (
        {**node, "items": trusting(node["items"], _items_of(wanted))} if isinstance(node.get("items"), dict) else node
    )


def reading(node: Schema, paths: Collection[tuple[str, ...]]) -> Schema:
    """Return the part of the schema that a reader relies on if it uses only these paths."""
    if () in paths:
        return _without_code(node)  # type: ignore[no-any-return]
    if len(parts := options(node)) > 1:
        return union([reading(part, paths) for part in parts])
    if "properties" not in node:
        return _without_code(node)  # type: ignore[no-any-return]
    used = {key: one for key, one in node["properties"].items() if any(path[0] == key for path in paths)}
    fields = {key: reading(one, [path[1:] for path in paths if path[0] == key]) for key, one in used.items()}
    return {
        "type": "object",
        "properties": fields,
        "required": [key for key in node.get("required", ()) if key in used],
    }


def _without_code(node: Any) -> Any:
    """Return the schema without Python-only keywords and defaults, and allowing extra fields.

    A flow runs no Pydantic validators, and is not affected when a field is added.
    """
    if isinstance(node, list):
        return [_without_code(item) for item in node]
    if not isinstance(node, dict):
        return node
    dropped = {"x-validators", "x-serializer", "x-revalidated", "x-then", "x-pydantic", "x-field", "default"}
    dropped |= {"additionalProperties"} if node.get("additionalProperties") is False else set()
    return _mapped(node, _without_code, dropped)
