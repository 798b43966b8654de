"""This module holds the operations on JSON Schemas that a flow's type checker uses.

The schema `{}` stands for a value that nothing is known about. Such a value is checked when the flow runs.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from handfast.contracts.contract import EventSpec
from handfast.contracts.schema.json_schema import Schema, is_blob, is_bytes
from handfast.contracts.schema.navigation import field_of, items_of, kinds, mapped, options, union
from handfast.contracts.schema.reading import without_code

GUESS = "x-guess"
"""This keyword marks a value of which only the type is known, such as the result of an expression."""
_OF_A_TYPE = ("format", "required", "x-non-finite", "x-blob")


def plain_spec(name: str, schema: Schema, version: int = 1) -> EventSpec:
    """Return the spec of an event that has a JSON Schema and no Python model."""
    return EventSpec(name=name, version=version, accepts=schema, emits=schema)


def field_names(node: Schema) -> list[str]:
    return [name for option in options(node) for name in option.get("properties", ())]


def guessed(node: Schema) -> Schema:
    """Return the schema of a computed value, which keeps only the types of `node`, and marks each part as a guess."""
    if len(parts := options(node)) > 1:
        return {**whole, GUESS: True} if (whole := union(list(map(guessed, parts)))) else {}
    if len(types := kinds(node)) != 1:
        return {}
    guess = {"type": types.pop(), GUESS: True} | {key: node[key] for key in _OF_A_TYPE if key in node}
    if is_bytes(node):
        guess["x-core"] = {"type": "bytes", "encoding": "utf8"}
    if "properties" in node:
        guess["properties"] = {key: guessed(one) for key, one in node["properties"].items()}
    if isinstance(others := node.get("additionalProperties"), dict) or others:
        guess["additionalProperties"] = (isinstance(others, dict) and guessed(others)) or True
    return guess | ({"items": guessed(items_of(node))} if "items" in node else {})


def trusting(node: Schema, wanted: Schema) -> Schema:
    """Return `node` with its unknown or guessed parts assumed to be as `wanted`. They are validated at run time."""
    fits = kinds(wanted) | ({"integer"} if "number" in kinds(wanted) else set()) | {"null"}
    if not node or (GUESS in node and (not kinds(wanted) or (kinds(node) <= fits and kinds(node) != {"null"}))):
        return wanted or _without(node, {GUESS})
    if GUESS in node:
        return _without(node, {GUESS})  # type: ignore[no-any-return]
    if "properties" in node:
        return {
            **node,
            "properties": {key: trusting(one, field_of(wanted, key) or {}) for key, one in node["properties"].items()},
        }
    return {**node, "items": trusting(node["items"], items_of(wanted))} if isinstance(node.get("items"), dict) else node


def _without(node: Any, keywords: set[str]) -> Any:
    if isinstance(node, list):
        return [_without(item, keywords) for item in node]
    return mapped(node, lambda part: _without(part, keywords), keywords) if isinstance(node, dict) else node


def reading(node: Schema, paths: Collection[tuple[str, ...]]) -> Schema:
    """Return the part of the schema that a reader relies on if it uses only these paths."""
    if () in paths or is_blob(node):
        return without_code(node)  # type: ignore[no-any-return]
    if len(parts := options(node)) > 1:
        return union([reading(part, paths) for part in parts])
    if node == {"type": "object"} and paths:  # Nobody has declared the type yet, so only the fields' names are known.
        return {**node, "properties": {key: {} for key in sorted(path[0] for path in paths)}}
    if "properties" not in node:
        return without_code(node)  # type: ignore[no-any-return]
    used = {key: one for key, one in node["properties"].items() if any(path[0] == key for path in paths)}
    fields = {key: reading(one, [path[1:] for path in paths if path[0] == key]) for key, one in used.items()}
    return {
        "type": "object",
        "properties": fields,
        "required": [key for key in node.get("required", ()) if key in used],
    }
