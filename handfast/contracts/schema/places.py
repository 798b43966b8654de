"""This module says what some schemas allow at one place in a document, however deep a recursive model puts it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from handfast.contracts.schema.json_schema import Schema, is_blob, resolve
from handfast.contracts.schema.navigation import kinds


class _Member(NamedTuple):
    node: Schema
    root: Schema


class TypedPlace:
    """A place holds each type that any of the schemas declares there. Where they allow anything, it holds none."""

    def __init__(self, declared: Iterable[tuple[Any, Schema]]) -> None:
        """Each node comes with the schema in which its references are looked up."""
        found = {id(one.node): one for node, root in declared for one in _members(node, root, ())}
        self._members = list(found.values())

    @classmethod
    def top_of(cls, schemas: Iterable[Schema]) -> TypedPlace:
        return cls((schema, schema) for schema in schemas)

    @property
    def types(self) -> list[Schema]:
        return [node for node, _ in self._members]

    @property
    def kinds(self) -> set[str]:
        return {kind for node in self.types for kind in kinds(node)}

    @property
    def is_blob(self) -> bool:
        return any(map(is_blob, self.types))

    def inside(self, key: str | int) -> TypedPlace:
        """Return the place of an object's field, or of a list's item."""
        return TypedPlace((_inner(node, key), root) for node, root in self._members)

    def holding(self, value: dict[str, Any]) -> TypedPlace:
        """Leave out each member of a union whose tag the object does not have."""
        return TypedPlace(member for member in self._members if not _has_another_tag(member.node, value))


def _members(node: Any, root: Schema, within: tuple[int, ...]) -> Iterator[_Member]:
    if not isinstance(node, dict) or id(node) in within:
        return
    parts = [part for key in ("anyOf", "oneOf", "allOf") for part in node.get(key, ())]
    if "$ref" in node:
        parts.append(root if node["$ref"] == "#" else resolve(node, root))
    if is_blob(node) or "x-core" in node or not parts or "properties" in node or "type" in node:
        yield _Member(node, root)
    if not (is_blob(node) or "x-core" in node or node.get("type") == "string"):
        for part in parts:
            yield from _members(part, root, (*within, id(node)))


def _inner(node: Schema, key: str | int) -> Any:
    if isinstance(key, int):
        first = node.get("prefixItems", ())
        return first[key] if key < len(first) else node.get("items")
    if key in (fields := node.get("properties", {})):
        return fields[key]
    aliased = (field for field in fields.values() if isinstance(field, dict) and _is_read_from(field, key))
    return next(aliased, node.get("additionalProperties"))


def _is_read_from(field: Schema, key: str) -> bool:
    names = field.get("x-reads")
    return names in (key, [key]) or (isinstance(names, list) and [key] in names)


def _has_another_tag(node: Schema, value: dict[str, Any]) -> bool:
    for key, field in node.get("properties", {}).items():
        if isinstance(field, dict) and isinstance(value.get(key), str):
            tags = [field["const"]] if "const" in field else field.get("enum", ())
            if tags and all(isinstance(tag, str) for tag in tags) and value[key] not in tags:
                return True
    return False
