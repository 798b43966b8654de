"""This module rebuilds a validator from a model's stored schema, for a way in that does not have the model's code.

Pydantic then decides what is accepted, with its own conversions and limits. Where the model's code sees a value before
its type is checked, as a `mode="before"` validator does, anything is accepted, and the model decides when it reads.
"""

from __future__ import annotations

import functools
import json
from typing import Any

from pydantic_core import core_schema

from handfast.contracts.blobs import KIND
from handfast.contracts.codec import Codec
from handfast.contracts.schema import leaves
from handfast.contracts.schema.json_schema import Schema, is_blob

MEMBER = "\0"
"""In an error's location, this stands for a member of a union."""
_NOT_A_BLOB = f'must be an attachment. Upload a file, or write {{"kind": "{KIND}", "name": ..., "base64": ...}}'


def codec_for(schema: Schema) -> Codec:
    return _codec(json.dumps(schema))


@functools.lru_cache(maxsize=256)
def _codec(text: str) -> Codec:
    schema = json.loads(text)
    definitions = [
        {"type": "chain", "steps": [_core(node)], "ref": name} for name, node in schema.get("$defs", {}).items()
    ]
    return Codec({"type": "definitions", "schema": _core(schema), "definitions": definitions})


def _core(node: Any) -> Any:
    if not isinstance(node, dict) or _is_up_to_code(node):
        return core_schema.any_schema()
    if "$ref" in node:
        return core_schema.definition_reference_schema(node["$ref"].rpartition("/")[2])
    if leaves.is_leaf(node):
        return _leaf(node)
    if is_blob(node):
        return core_schema.custom_error_schema(_model(node), "attachment", custom_error_message=_NOT_A_BLOB)
    if "anyOf" in node:
        return _union(node["anyOf"])
    if node.get("type") == "array":
        return _array(node)
    if node.get("type") == "object":
        return _model(node) if "properties" in node else _mapping(node)
    return core_schema.any_schema()


def _is_up_to_code(node: Schema) -> bool:
    validators = node.get("x-validators", ())
    if "x-then" in node:  # The validator has declared what it takes, and the node describes that.
        return False
    return "x-open" in node or any(validator["mode"] != "after" for validator in validators)


def _leaf(node: Schema) -> Any:
    if node.get("x-core", {}).get("encoding", "utf8") != "utf8":
        return core_schema.no_info_plain_validator_function(functools.partial(leaves.read, node))
    return leaves.core_of(node) | ({"ascii_only": True} if node.get("type") == "string" and "allOf" in node else {})


def _union(members: list[Schema]) -> Any:
    choices: list[Any] = [(_core(member), MEMBER) for member in members if member.get("type") != "null"]
    union = choices[0][0] if len(choices) == 1 else core_schema.union_schema(choices)
    return core_schema.nullable_schema(union) if len(choices) < len(members) else union


def _array(node: Schema) -> Any:
    least, most, items = node.get("minItems"), node.get("maxItems"), _core(node.get("items"))
    if "prefixItems" not in node:
        is_set = "x-set" in node and leaves.is_leaf(node["items"])
        build: Any = core_schema.set_schema if is_set else core_schema.list_schema
        return build(items, min_length=least, max_length=most)
    first = [
        _core(item) if position < (least or 0) else core_schema.with_default_schema(_core(item), default=None)
        for position, item in enumerate(node["prefixItems"])
    ]
    if "items" not in node:
        return core_schema.tuple_schema(first)
    return core_schema.tuple_schema([*first, items], variadic_item_index=len(first), min_length=least, max_length=most)


def _model(node: Schema) -> Any:
    required, others = node.get("required", ()), node.get("additionalProperties")
    fields = {
        key: core_schema.typed_dict_field(_core(field), required=key in required, validation_alias=field.get("x-reads"))
        for key, field in node["properties"].items()
    }
    if others:
        return core_schema.typed_dict_schema(fields, extra_behavior="allow", extras_schema=_core(others))
    return core_schema.typed_dict_schema(fields, extra_behavior="forbid" if others is False else "ignore")


def _mapping(node: Schema) -> Any:
    keys, values = _core(node.get("propertyNames") or node.get("x-keys")), _core(node.get("additionalProperties"))
    least, most = node.get("minProperties"), node.get("maxProperties")
    return core_schema.dict_schema(keys, values, min_length=least, max_length=most)
