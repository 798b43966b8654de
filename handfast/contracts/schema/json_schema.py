"""The JSON Schemas that contracts store."""

from __future__ import annotations

import itertools
import json
import re
from collections.abc import Callable
from typing import Any, Literal

from pydantic import BaseModel

from handfast.contracts.blobs import KIND
from handfast.contracts.codec import BASE64
from handfast.contracts.schema.stored import schemas_of

Schema = dict[str, Any]

_MAPS_OF_SCHEMAS = ("properties", "patternProperties", "dependentSchemas", "$defs")
_DATA = ("default", "const", "enum", "examples", "required", "dependentRequired")
NOT_FINITE = ("Infinity", "-Infinity", "NaN")
_BINARY: Schema = {
    "type": "object",
    "properties": {BASE64: {"type": "string"}},
    "required": [BASE64],
    "additionalProperties": False,
}
_INLINE_FILE: Schema = {
    "type": "object",
    "title": "File",
    "description": "A file to upload. It is stored once, and the event gets a reference to it.",
    "properties": {
        "kind": {"const": KIND, "type": "string"},
        "name": {"type": "string"},
        "content_type": {"type": "string", "description": "By default, it is guessed from the name."},
        BASE64: {"type": "string", "contentEncoding": "base64"},
    },
    "required": ["kind", "name", BASE64],
    "additionalProperties": False,
}


def schema_of(model: type[BaseModel], mode: Literal["validation", "serialization"]) -> Schema:
    """What a model reads or writes, with the `x-` keywords that `compare_stored` needs."""
    emits, accepts = schemas_of(model)
    return accepts if mode == "validation" else emits


def resolve(node: Schema, root: Schema) -> Schema:
    """The definition that a node refers to, or the node itself."""
    definition: Schema = root.get("$defs", {}).get(node.get("$ref", "").rpartition("/")[2], node)
    return definition


def _rewritten(node: Any, rewrite: Callable[[Schema], Schema]) -> Any:
    """A copy in which each schema, however deep, has gone through `rewrite`."""
    if not isinstance(node, dict):
        return [_rewritten(one, rewrite) for one in node] if isinstance(node, list) else node
    return {
        key: {name: _rewritten(one, rewrite) for name, one in value.items()}
        if key in _MAPS_OF_SCHEMAS
        else (value if key in _DATA else _rewritten(value, rewrite))
        for key, value in rewrite(node).items()
    }


def plain(schema: Schema, rename: Callable[[str], str] = str, *, uploads: bool = True) -> Schema:
    """For other people's tools: without our `x-` keywords, and with each reference passed through `rename`.

    With `uploads`, an attachment may also be a file in base64, as every way in but the wire protocol allows.
    """

    def rewrite(node: Schema) -> Schema:
        kept = {key: value for key, value in node.items() if not _is_ours(key, value)}
        if is_bytes(node):
            return _or(kept, _BINARY, ("type", "format"))
        if is_blob(node) and uploads:
            return _or(kept, _INLINE_FILE, ("type", "properties", "required"))
        return kept | ({"$ref": rename(node["$ref"])} if "$ref" in node else {})

    return dict(_rewritten(schema, rewrite))


def is_bytes(node: Schema) -> bool:
    """Return whether a node is of bytes that travel as text, or as `{"base64": ...}` if they are not UTF-8."""
    limits = node.get("x-core")
    return isinstance(limits, dict) and limits.get("encoding") == "utf8"


def is_blob(node: Schema) -> bool:
    """Return whether a node is of an attachment, which travels as a reference."""
    return node.get("x-blob") is True


def with_other_forms(schema: Schema) -> Schema:
    """Return a schema that also allows what a model writes for binary data, and for a float that is not finite."""

    def rewrite(node: Schema) -> Schema:
        if is_bytes(node):
            return _or(node, _BINARY, ("type", "format"))
        return _or(node, {"enum": list(NOT_FINITE)}, ("type",)) if node.get("x-non-finite") else node

    return dict(_rewritten(schema, rewrite))


def allowing_infinity(schema: Schema) -> Schema:
    """Return a schema in which every float may be infinite or NaN, unless its model says that it may not."""

    def rewrite(node: Schema) -> Schema:
        return node | {"x-non-finite": True} if node.get("type") == "number" and "x-finite" not in node else node

    return dict(_rewritten(schema, rewrite))


def _or(node: Schema, other: Schema, own: tuple[str, ...]) -> Schema:
    usual = {key: node[key] for key in own if key in node}
    return {key: value for key, value in node.items() if key not in own} | {"anyOf": [usual, other]}


def _is_ours(key: str, value: Any) -> bool:
    """No standard keyword tells a form that a time must have no zone, so that one is kept."""
    is_naive = key == "x-core" and isinstance(value, dict) and value.get("tz_constraint") == "naive"
    return key == "discriminator" or (key.startswith("x-") and not is_naive)


def in_one_order(value: Any, node: Any, root: Schema) -> Any:
    """A JSON value with each of its sets sorted: every process writes a set in an order of its own."""
    if not isinstance(node, dict) or not isinstance(value, list | dict):
        return value
    node = resolve(node, root)
    for member in [*node.get("anyOf", ()), *node.get("oneOf", ())]:
        value = in_one_order(value, member, root)
    if isinstance(value, dict):
        known, other = node.get("properties", {}), node.get("additionalProperties")
        return {key: in_one_order(item, known.get(key, other), root) for key, item in value.items()}
    nodes = itertools.chain(node.get("prefixItems", ()), itertools.repeat(node.get("items")))
    items = [in_one_order(item, inner, root) for item, inner in zip(value, nodes, strict=False)]
    return sorted(items, key=json.dumps) if node.get("x-set") else items


def draft_7(schema: Schema) -> Schema:
    """For AsyncAPI, whose schemas write a tuple in the older way."""
    older = {"prefixItems": "items", "items": "additionalItems"}

    def rewrite(node: Schema) -> Schema:
        return {older.get(key, key): value for key, value in node.items()} if "prefixItems" in node else node

    return dict(_rewritten(schema, rewrite))


def components_of(
    name: str, schema: Schema, home: str = "#/components/schemas/", *, uploads: bool = True
) -> dict[str, Schema]:
    """A schema and its definitions, as entries for the `components.schemas` of an OpenAPI or AsyncAPI document."""

    def key(definition: str) -> str:
        return f"{name}.{re.sub(r'[^A-Za-z0-9._-]', '_', definition)}"

    def rename(reference: str) -> str:
        definition = reference.removeprefix("#/$defs/")
        return home + (key(definition) if definition != reference else name + reference[1:])

    whole = plain(schema, rename, uploads=uploads)
    return {key(definition): one for definition, one in whole.pop("$defs", {}).items()} | {name: whole}
