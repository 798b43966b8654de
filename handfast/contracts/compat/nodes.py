"""A schema's nodes in one dialect, with their references resolved."""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import cached_property
from typing import Any
from urllib.parse import unquote

from handfast.contracts.schema.budget import spend
from handfast.contracts.schema.leaves import Json

_SINCE = {
    6: ("const", "contains", "propertyNames"),
    7: ("if", "then", "else"),
    2019: ("dependentRequired", "dependentSchemas", "minContains", "maxContains"),
    2020: ("prefixItems",),
}
_NOT_IN_A_TAG = ("x-enum", "x-open", "x-validators")


class Document:
    def __init__(
        self, schema: Json | bool, *, stored: bool = False, writer: bool = False, ignore_extras: bool = False
    ) -> None:
        self.schema = schema
        top = schema if isinstance(schema, dict) else {}
        self.closed = stored and writer
        """Objects send only the keys that they list."""
        self.pydantic = stored and "x-pydantic" in top
        self.has_meanings = "x-meanings" in top
        self.ignores_extras = ignore_extras and self.pydantic
        """A model's untyped extras are taken not to have the name of a field that the reader declares."""
        dialect = re.search(r"draft-0(\d)|(2019)-09", str(top.get("$schema")))
        self.draft = int(dialect[1] or dialect[2]) if dialect else 2020
        self._nodes: dict[int, Node] = {}
        self.root = self.node(schema)

    def node(self, raw: Any) -> Node:
        if id(raw) not in self._nodes:
            self._nodes[id(raw)] = Node(raw, self)
        return self._nodes[id(raw)]

    def find(self, reference: str) -> Node | None:
        """None for a reference that leaves the document, or whose base is not the document's."""
        if not reference.startswith("#") or (not self.pydantic and self._has_inner_bases):
            return None
        if reference[1:2] not in ("", "/"):
            spend(self._size)
            names = (("$anchor", reference[1:]), ("$id", reference), ("id", reference))
            found = (raw for raw in _objects(self.schema) if any(raw.get(key) == name for key, name in names))
            return next(map(self.node, found), None)
        raw: Any = self.schema
        try:
            for step in unquote(reference).split("/")[1:]:
                raw = raw[int(step) if isinstance(raw, list) else step.replace("~1", "/").replace("~0", "~")]
        except (LookupError, TypeError, ValueError):
            return None
        return self.node(raw)

    @cached_property
    def _size(self) -> int:
        return sum(1 for _ in _objects(self.schema))

    @cached_property
    def _has_inner_bases(self) -> bool:
        ids = (raw.get("id" if self.draft == 4 else "$id") for raw in _objects(self.schema) if raw is not self.schema)
        return any(isinstance(name, str) and not name.startswith("#") for name in ids)


class Node:
    """Compared and hashed by identity."""

    def __init__(self, raw: Any, document: Document) -> None:
        self.raw, self.document = raw, document
        self.keys: Json = {"type": []} if raw is False else {} if raw is True else _modern(raw, document.draft)

    def child(self, keyword: str) -> Node | None:
        return self.document.node(self.keys[keyword]) if keyword in self.keys else None

    def children(self, keyword: str) -> list[Node]:
        return [self.document.node(raw) for raw in self.keys.get(keyword, ())]

    def named(self, keyword: str) -> dict[str, Node]:
        return {name: self.document.node(raw) for name, raw in self.keys.get(keyword, {}).items()}

    @cached_property
    def properties(self) -> dict[str, Node]:
        return self.named("properties")

    @cached_property
    def target(self) -> Node | None:
        return self.document.find(self.keys["$ref"]) if "$ref" in self.keys else None

    @property
    def validators(self) -> list[Json]:
        return list(self.keys.get("x-validators", ())) if self.document.pydantic or self.document.closed else []

    @property
    def has_code(self) -> bool:
        """Whether the model's own code may keep some of the values that this node allows from being sent."""
        return bool(self.validators) or "x-serializer" in self.keys or "x-guarded" in self.keys

    @cached_property
    def scalars(self) -> frozenset[tuple[type, Any]]:
        """These are the scalars of `enum` with their types, so that a long one need not be searched for each value."""
        return frozenset((type(one), one) for one in self.keys.get("enum", ()) if not isinstance(one, list | dict))

    @cached_property
    def names(self) -> dict[tuple[bool, Any], list[str]]:
        """This maps each scalar of an enum, with whether it is a boolean, to the names of its members."""
        found: dict[tuple[bool, Any], list[str]] = {}
        values = self.keys.get("enum", [self.keys.get("const")])
        for names, value in zip(self.keys.get("x-names", ()), values, strict=False):
            if not isinstance(value, list | dict):
                found.setdefault((isinstance(value, bool), value), []).extend(names)
        return found

    @cached_property
    def tags(self) -> dict[str, list[Any]]:
        """For each field that is a constant or a choice, its values. They tell the members of a union apart."""
        found = {}
        for key, field in self.properties.items():
            options = [option.keys for option in field.children("anyOf") or [field]]
            listed = [[None] if one.get("type") == "null" else one.get("enum", [one.get("const")]) for one in options]
            is_choice = all("const" in one or "enum" in one or one.get("type") == "null" for one in options)
            is_plain = not any(word in one for one in (field.keys, *options) for word in _NOT_IN_A_TAG)
            if is_choice and is_plain and field.keys.get("x-reads", [[key]])[0] == [key]:
                found[key] = [value for values in listed for value in values]
        return found


Term = tuple[Node, ...]
"""The values that fit all of these nodes."""


def made(raw: Json | bool) -> Node:
    return Document(raw).root


def _objects(raw: Any) -> Iterator[Json]:
    if isinstance(raw, dict):
        yield raw
    for inner in raw.values() if isinstance(raw, dict) else raw if isinstance(raw, list) else ():
        yield from _objects(inner)


def _modern(raw: Json, draft: int) -> Json:
    if "x-python-pattern" in raw:
        # Its `pattern` is for other validators, to which the same expression means something slightly different.
        return {key: value for key, value in raw.items() if key != "pattern"}
    if draft == 2020:
        return raw
    if draft <= 7 and "$ref" in raw:
        return {"$ref": raw["$ref"]}
    unknown = [keyword for since, keywords in _SINCE.items() if since > draft for keyword in keywords]
    keys = {key: value for key, value in raw.items() if key not in unknown}
    if isinstance(keys.get("items"), list):
        keys["prefixItems"], keys["items"] = keys["items"], keys.get("additionalItems", True)
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(keys.get(exclusive), bool) and keys.pop(exclusive) and bound in keys:
            keys[exclusive] = keys.pop(bound)
    for name, needs in keys.pop("dependencies", {}).items() if draft <= 7 else ():
        keys.setdefault("dependentRequired" if isinstance(needs, list) else "dependentSchemas", {})[name] = needs
    return keys


NOTHING = made(False)
TEXT = made({"type": "string"})
