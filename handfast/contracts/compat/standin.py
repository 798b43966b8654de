"""A Pydantic validator rebuilt from a stored schema. It takes all that the model takes, so its refusals are real."""

from __future__ import annotations

from typing import Any

from pydantic_core import SchemaValidator

from handfast.contracts.compat.patterns import may_backtrack
from handfast.contracts.schema import leaves
from handfast.contracts.schema.budget import spend
from handfast.contracts.schema.leaves import Json

_ANY = {"type": "any"}


def stand_in(accepts: Json) -> SchemaValidator:
    definitions = [{**_core(node), "ref": f"#/$defs/{name}"} for name, node in accepts.get("$defs", {}).items()]
    return SchemaValidator({"type": "definitions", "schema": _core(accepts), "definitions": definitions})


def _core(node: Any) -> Json:
    spend(3)
    if node is True or node.get("x-open") or any(entry["mode"] != "after" for entry in node.get("x-validators", ())):
        return _ANY
    if "$ref" in node:
        return {"type": "chain", "steps": [{"type": "definition-ref", "schema_ref": node["$ref"]}]}
    if may_backtrack(node.get("x-python-pattern", "")):
        return {"type": "str"}
    if leaves.is_leaf(node):
        return leaves.core_of(node) if node.get("x-core", {}).get("encoding", "utf8") == "utf8" else {"type": "str"}
    if "anyOf" in node:
        union = {"type": "union", "choices": [_core(member) for member in node["anyOf"]]}
        branches = sum(not leaves.is_leaf(member) for member in node["anyOf"] if isinstance(member, dict))
        return _tagged(union, node.get("x-tag")) if "x-tag" in node or branches > 1 else union
    if node.get("type") == "array":
        return _array(node)
    if "properties" in node:
        return _fields(node)
    if node.get("type") != "object":
        return _ANY
    keys, values = node.get("x-keys", node.get("propertyNames", True)), node["additionalProperties"]
    return {"type": "dict", "keys_schema": _core(keys), "values_schema": _core(values), **_sizes(node, "Properties")}


def _tagged(union: Json, paths: list[list[Any]] | None) -> Json:
    """Require a union's tag, if it has one. This also counts the work of nested unions, which can be exponential."""

    def tag(value: Any) -> str | None:
        spend(3 * len(union["choices"]))
        has_tag = paths is None or (isinstance(value, dict) and any(path[0] in value for path in paths))
        return "tagged" if has_tag else None

    return {"type": "tagged-union", "choices": {"tagged": union}, "discriminator": tag}


def _sizes(node: Json, noun: str) -> Json:
    return {f"{end}_length": node[f"{end}{noun}"] for end in ("min", "max") if f"{end}{noun}" in node}


def _array(node: Json) -> Json:
    rest, sizes = _core(node.get("items", True)), _sizes(node, "Items")
    if "prefixItems" not in node:
        hashable = node.get("x-set") and leaves.is_leaf(node["items"])
        if node.get("x-set") and not hashable:
            sizes.pop("max_length", None)
        return {"type": "set" if hashable else "list", "items_schema": rest, **sizes}
    items = [_core(item) for item in node["prefixItems"]]
    items[node["minItems"] :] = [_optional(item) for item in items[node["minItems"] :]]
    return {"type": "tuple", "items_schema": [*items, rest], "variadic_item_index": len(items), **sizes}


def _optional(core: Json) -> Json:
    return {"type": "default", "schema": core, "default": None}


def _fields(node: Json) -> Json:
    fields = {
        key: {
            "type": "typed-dict-field",
            "schema": _core(field),
            "required": key in node.get("required", ()),
            "validation_alias": field.get("x-reads", key),
        }
        for key, field in node["properties"].items()
    }
    rest = node.get("additionalProperties", True)
    extras = (
        {"extra_behavior": "forbid"} if rest is False else {"extra_behavior": "allow", "extras_schema": _core(rest)}
    )
    return {"type": "typed-dict", "fields": fields, **extras}
