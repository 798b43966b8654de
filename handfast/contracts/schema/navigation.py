"""This module finds the parts of a JSON Schema: a union's members, an object's fields and a list's items.

The schema `{}` stands for a value that nothing is known about.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from handfast.contracts.schema.budget import spend
from handfast.contracts.schema.json_schema import Schema, resolve

_DEEPEST = 12
_TYPES = {type(None): "null", bool: "boolean", int: "integer", float: "number", str: "string", list: "array"}


def json_type(value: Any) -> str:
    return _TYPES.get(type(value), "object")


def inlined(node: Any, root: Schema | None = None, within: tuple[str, ...] = ()) -> Any:
    """Return the schema with its references inlined, so that it can be embedded. A recursive part allows anything."""
    if isinstance(node, list):
        return [inlined(item, root, within) for item in node]
    if not isinstance(node, dict):
        return node
    spend(5)
    root = root or node
    if isinstance(reference := node.get("$ref"), str):
        target = resolve(node, root)
        return (
            {}
            if reference in within or len(within) > _DEEPEST or target is node
            else inlined(target, root, (*within, reference))
        )
    flat = mapped(node, lambda part: inlined(part, root, within), dropping={"$defs", "x-model"})
    for part in flat["allOf"] if isinstance(flat.get("allOf"), list) else ():
        if isinstance(part, dict) and isinstance(part.get("properties"), dict):
            flat["properties"] = {**part["properties"], **flat.get("properties", {})}
            flat["required"] = list(dict.fromkeys([*flat.get("required", ()), *part.get("required", ())]))
    return flat


def mapped(node: Schema, change: Callable[[Any], Any], dropping: set[str]) -> Schema:
    """Apply `change` to each subschema, leaving literal data and field names alone, and omit the `dropping` keys."""

    def changed(key: str, value: Any) -> Any:
        if key == "properties" and isinstance(value, dict):
            return {name: change({} if one is True else one) for name, one in value.items()}
        return value if key in ("const", "enum", "default", "examples") else change(value)

    return {key: changed(key, value) for key, value in node.items() if key not in dropping}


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


def is_open_model(node: Schema) -> bool:
    """Return whether a node is a model with `extra="allow"` and no type for its extras. A `dict` is not one."""
    return "properties" in node and node.get("additionalProperties") is True and "x-mapping" not in node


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


def items_of(node: Schema) -> Schema:
    """Return the schema of the items of a list or a tuple."""
    found = []
    for option in options(node):
        if "array" in (kinds(option) or {"array"}):
            first, rest = option.get("prefixItems", []), option.get("items", {})
            is_closed = first and option.get("maxItems") == len(first)
            found += [one if isinstance(one, dict) else {} for one in (first if is_closed else [*first, rest])]
    return union(found)
