"""A few values that a schema allows, chosen to be awkward for a conversion."""

from __future__ import annotations

from typing import Any

from handfast.contracts.schema import documents
from handfast.contracts.schema.budget import spend
from handfast.contracts.schema.json_schema import Schema, resolve

_DEEPEST = 4
_TEXTS = [
    "a b",
    "",
    "7",
    "1234567",
    "1.5",
    "2026-01-02T03:04:05Z",
    "2026-01-02",
    "00000000-0000-4000-8000-000000000000",
    "PT1H",
    "03:04:05",
]


def values_of(node: Schema) -> list[Any] | None:
    """Every value that a node allows, if they can be listed."""
    if "const" in node:
        return [node["const"]]
    listed: dict[str, list[Any]] = {"null": [None], "boolean": [False, True]}
    return node.get("enum") or listed.get(str(node.get("type")))


def samples(node: Any, root: Schema, depth: int = 0) -> list[Any]:
    spend(5)
    node = resolve(node, root) if isinstance(node, dict) else {}
    if union := node.get("anyOf") or node.get("oneOf"):
        union = union if depth <= 2 * _DEEPEST else ()
        return [value for member in union for value in samples(member, root, depth + 1)[:4]]
    if (values := values_of(node)) is not None:
        return values
    candidates = _candidates(node, root, depth)
    definitions = root.get("$defs", {}) if "$ref" in str(node) else {}
    spend(100 + 20 * len(definitions))
    is_valid = documents.validator({**node, "$defs": definitions}).is_valid
    return [value for value in candidates if is_valid(value)]


def _candidates(node: Schema, root: Schema, depth: int) -> list[Any]:
    kind = node.get("type")
    if kind in ("integer", "number"):
        edges = [node[name] for name in ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum") if name in node]
        numbers = [1, 0, -1, 250, *(edge + step for edge in edges for step in (0, 1, -1))]
        return [int(n) for n in numbers] if kind == "integer" else [*(n + 0.5 for n in numbers), *map(float, numbers)]
    if kind == "string":
        return ["1.5", "0", "-250"] if node.get("format") == "decimal" else [*_TEXTS, "a" * node.get("minLength", 1)]
    if depth > _DEEPEST:
        return [[] if kind == "array" else {}]
    if kind == "array":
        items = samples(node.get("items"), root, depth + 1)
        return [items[:1], [], items[:1] * 2, items[:8]]
    fields = {name: samples(value, root, depth + 1) for name, value in node.get("properties", {}).items()}
    if kind != "object":
        return ["a b", 1]
    return [{name: values[end] for name, values in fields.items() if values} for end in (0, -1)]
