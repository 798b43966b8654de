"""The JSON Schemas that contracts store."""

from __future__ import annotations

from typing import Any, Literal

from pydantic import BaseModel

from handfast.contracts.compat.stored import schemas_of

Schema = dict[str, Any]


def schema_of(model: type[BaseModel], mode: Literal["validation", "serialization"]) -> Schema:
    """What a model reads or writes, with the `x-` keywords that `compare_stored` needs."""
    emits, accepts = schemas_of(model)
    return accepts if mode == "validation" else emits


def resolve(node: Schema, root: Schema) -> Schema:
    """The definition that a node refers to, or the node itself."""
    definition: Schema = root.get("$defs", {}).get(node.get("$ref", "").rpartition("/")[2], node)
    return definition


def with_numbers(value: Any, node: Schema, root: Schema) -> Any:
    """A JSON value with its Decimals as numbers, so that an expression can compare them."""
    node = resolve(node, root)
    for member in [*node.get("anyOf", ()), *node.get("oneOf", ())]:
        value = with_numbers(value, member, root)
    if isinstance(value, str) and node.get("format") == "decimal":
        try:
            return float(value)
        except ValueError:
            return value
    if isinstance(value, list) and isinstance(node.get("items"), dict):
        return [with_numbers(item, node["items"], root) for item in value]
    if isinstance(value, dict):
        other = node["additionalProperties"] if isinstance(node.get("additionalProperties"), dict) else {}
        return {
            key: with_numbers(item, node.get("properties", {}).get(key, other), root) for key, item in value.items()
        }
    return value
