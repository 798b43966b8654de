"""The JSON Schemas that contracts store."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any, Literal

from pydantic import BaseModel

from handfast.contracts.compat.stored import schemas_of

Schema = dict[str, Any]

_MAPS_OF_SCHEMAS = ("properties", "patternProperties", "dependentSchemas", "$defs")
_DATA = ("default", "const", "enum", "examples", "required", "dependentRequired")


def schema_of(model: type[BaseModel], mode: Literal["validation", "serialization"]) -> Schema:
    """What a model reads or writes, with the `x-` keywords that `compare_stored` needs."""
    emits, accepts = schemas_of(model)
    return accepts if mode == "validation" else emits


def resolve(node: Schema, root: Schema) -> Schema:
    """The definition that a node refers to, or the node itself."""
    definition: Schema = root.get("$defs", {}).get(node.get("$ref", "").rpartition("/")[2], node)
    return definition


def plain(node: Any, rename: Callable[[str], str] = str) -> Any:
    """A schema for other people's tools: without our `x-` keywords, and with each reference passed through `rename`."""
    if not isinstance(node, dict):
        return [plain(one, rename) for one in node] if isinstance(node, list) else node
    made: Schema = {}
    for key, value in node.items():
        if key in _MAPS_OF_SCHEMAS:
            made[key] = {name: plain(one, rename) for name, one in value.items()}
        elif key == "$ref":
            made[key] = rename(value)
        elif not key.startswith("x-") and key != "discriminator":
            made[key] = value if key in _DATA else plain(value, rename)
    return made


def components_of(name: str, schema: Schema) -> dict[str, Schema]:
    """A schema and its definitions, as entries for the `components.schemas` of an OpenAPI or AsyncAPI document."""

    def key(definition: str) -> str:
        return f"{name}.{re.sub(r'[^A-Za-z0-9._-]', '_', definition)}"

    def rename(reference: str) -> str:
        return (
            f"#/components/schemas/{key(reference[8:]) if reference.startswith('#/$defs/') else name + reference[1:]}"
        )

    whole = plain(schema, rename)
    return {key(definition): one for definition, one in whole.pop("$defs", {}).items()} | {name: whole}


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
