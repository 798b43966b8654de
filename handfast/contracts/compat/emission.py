"""This module says whether a stored Pydantic writer can emit a value, by the rules that JSON Schema has no words for.

It adds to a JSON Schema validator and does not replace one.
"""

from __future__ import annotations

from enum import IntEnum
from typing import Any

from handfast.contracts.compat.nodes import Node
from handfast.contracts.compat.patterns import matches
from handfast.contracts.compat.scalars import fits_node
from handfast.contracts.compat.shapes import item_of, kind_of, listed
from handfast.contracts.schema import leaves
from handfast.contracts.schema.budget import spend


class Emission(IntEnum):
    NEVER = 0
    UP_TO_CODE = 1
    """The schema allows the value, and a validator or a serializer that is not at hand has the last word."""
    POSSIBLE = 2


def emission(value: Any, node: Node) -> Emission:
    return _Walk().of(value, node)


class _Walk:
    def __init__(self) -> None:
        self._known: dict[tuple[int, Node], Emission] = {}

    def of(self, value: Any, node: Node) -> Emission:
        if (key := (id(value), node)) not in self._known:
            self._known[key] = Emission.NEVER
            self._known[key] = self._judged(value, node)
        return self._known[key]

    def _judged(self, value: Any, node: Node) -> Emission:
        spend(2)
        if not _is_allowed(value, node):
            return Emission.NEVER
        is_default = "default" in node.keys and node.keys["default"] == value
        found = [Emission.UP_TO_CODE if node.has_code and not is_default else Emission.POSSIBLE]
        found += [self.of(value, part) for part in (node.target, *node.children("allOf")) if part]
        if members := node.children("anyOf"):
            found.append(self._of_union(value, members))
        if isinstance(value, list):
            found += [self.of(item, inner) for at, item in enumerate(value) if (inner := item_of(node, at))]
        if isinstance(value, dict):
            rest, names = node.child("additionalProperties"), node.child("propertyNames")
            found += [self.of(item, inner) for key, item in value.items() if (inner := node.properties.get(key, rest))]
            found += [self.of(key, names) for key in value if names]
        return min(found)

    def _of_union(self, value: Any, members: list[Node]) -> Emission:
        spend(len(members) // 2)
        best = Emission.NEVER
        for member in members:
            if best is not Emission.POSSIBLE and _has_the_tags(value, member.target or member):
                best = max(best, self.of(value, member))
        return best


def _has_the_tags(value: Any, node: Node) -> bool:
    return not isinstance(value, dict) or all(value[key] in values for key, values in node.tags.items() if key in value)


def _is_allowed(value: Any, node: Node) -> bool:
    keys = node.keys
    if isinstance(value, dict | list):
        if kind_of(value) not in listed(keys.get("type", kind_of(value))):
            return False
        return isinstance(value, list) or all(key in value for key in keys.get("required", ()))
    if fits_node(value, node) is False:
        return False
    if not isinstance(value, str):
        return not (isinstance(value, float) and keys.get("type") == "integer")
    if "x-core" in keys:
        return leaves.reads({"x-core": keys["x-core"]}, value)
    if "x-python-pattern" in keys and matches(keys["x-python-pattern"], value) is False:
        return False
    changed = value.strip() if keys.get("x-strip") else value
    return value == {"lower": changed.lower(), "upper": changed.upper()}.get(keys.get("x-case", ""), changed)
