"""A schema in few words: a line for each field, so that two versions can be set side by side."""

from __future__ import annotations

import json
from collections.abc import Iterator

from handfast.contracts.schema.json_schema import Schema, is_blob, resolve

_MOST_FIELDS = 2000
_DEEPEST = 20
_LIMITS = {
    "minimum": "at least",
    "maximum": "at most",
    "exclusiveMinimum": "over",
    "exclusiveMaximum": "under",
    "multipleOf": "a multiple of",
    "minLength": "least length",
    "maxLength": "greatest length",
    "minItems": "least items",
    "maxItems": "most items",
    "pattern": "matching",
}


def outline(schema: Schema) -> dict[str, str]:
    """By path, such as `lines[].price`, or `pay(card).number` in one member of a union."""
    fields = _fields(schema, schema, "", ())
    return dict(field for field, _ in zip(fields, range(_MOST_FIELDS), strict=False))


def _fields(node: object, root: Schema, path: str, within: tuple[str, ...]) -> Iterator[tuple[str, str]]:
    if not isinstance(node, dict) or node.get("$ref") in within or len(within) > _DEEPEST:
        return
    within, node = (*within, *filter(None, [node.get("$ref")])), resolve(node, root)
    for name, field in () if is_blob(node) else node.get("properties", {}).items():
        own = f"{path}.{name}" if path else name
        yield own, _kind(field, root, 0) + ("" if name in node.get("required", ()) else _optional(field))
        yield from _fields(field, root, own, within)
    members = [one for one in (*node.get("anyOf", ()), *node.get("oneOf", ())) if isinstance(one, dict)]
    models = [one for one in members if "properties" in resolve(one, root)]
    for member in members:
        name = f"({_member_name(resolve(member, root))})" if len(models) > 1 and member in models else ""
        yield from _fields(member, root, path + name, within)
    yield from _fields(node.get("items"), root, f"{path}[]", within)
    yield from _fields(node.get("additionalProperties"), root, f"{path}.*", within)


def _member_name(model: Schema) -> str:
    """Its tag if it has one, since that outlasts the renaming of its class."""
    fields = model["properties"]
    tags = [str(field["const"]) for field in fields.values() if isinstance(field, dict) and "const" in field]
    return ", ".join(tags) or model.get("title") or ", ".join(fields)


def _optional(field: object) -> str:
    has_default = isinstance(field, dict) and "default" in field
    return f", by default {_json(field['default']):.80}" if has_default and isinstance(field, dict) else ", optional"


def _kind(node: object, root: Schema, depth: int) -> str:
    if not isinstance(node, dict) or depth > 3:
        return "anything"
    node = resolve(node, root)
    if members := [*node.get("anyOf", ()), *node.get("oneOf", ())]:
        return " or ".join(dict.fromkeys(_kind(member, root, depth + 1) for member in members))
    if is_blob(node):
        return "attachment"
    if "enum" in node or "const" in node:
        return " or ".join(map(_json, node.get("enum") or [node.get("const")]))
    kind = node.get("format") or node.get("type", "anything")
    kind = f"list of {_kind(node.get('items'), root, depth + 1)}" if kind == "array" else kind
    limits = [f"{words} {node[key]}" for key, words in _LIMITS.items() if key in node and "format" not in node]
    return (" or ".join(kind) if isinstance(kind, list) else kind) + (f" ({', '.join(limits)})" if limits else "")


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
