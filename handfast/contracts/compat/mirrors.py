"""Recognises a reader's validators as ones that the writer has already run on the very same value.

An event is read back with the writer's own model before it is sent, so what that model refuses never reaches a reader.
"""

from __future__ import annotations

from handfast.contracts.compat.nodes import Node
from handfast.contracts.schema.budget import spend
from handfast.contracts.schema.fingerprints import UNSURE
from handfast.contracts.schema.leaves import LENGTHS, NUMBER_KEYWORDS

_TYPE = ("type", "format", "x-set", "x-strip", "x-case", "x-enum", "x-open", "x-tag", "x-secret")
_SIZES = ("minItems", "maxItems", "minProperties", "maxProperties")
_LIMITS = (*NUMBER_KEYWORDS.values(), *LENGTHS.values(), *_SIZES, "enum", "const", "pattern")
_OWN_LIMITS = ("x-core", "x-strict", "x-finite", "x-python-pattern")
_CHILDREN = ("items", "additionalProperties", "propertyNames", "x-keys", "x-then")


def mirrors(writer: Node, reader: Node) -> bool:
    """Whether the reader does exactly what the writer's model does, so that it takes whatever that model sends."""
    return _Mirror(limits=True).same(writer, reader)


def shares_validators(writer: Node, reader: Node) -> bool:
    """Whether the reader's validators would see what the writer's saw, provided that the reader's limits are met."""
    theirs = reader.validators
    writer = writer.child("x-revalidated") or writer
    if theirs != writer.validators[: len(theirs)] or any(entry["mode"] != "after" for entry in writer.validators):
        return False
    if any(entry["code"].startswith(UNSURE) for entry in theirs):
        return False
    mirror = _Mirror(limits=False)
    if all("fields" in entry for entry in theirs):
        return mirror.same_fields(writer, reader, {name for entry in theirs for name in entry["fields"]})
    return mirror.same_content(writer, reader)


def same_siblings(writer: Node, reader: Node, last: str) -> bool:
    """Whether a validator that looks at the fields before its own finds the same ones."""
    ours, theirs = (list(_fields(node)) for node in (writer, reader))
    if last not in ours or last not in theirs or ours[: ours.index(last)] != theirs[: theirs.index(last)]:
        return False
    return _Mirror(limits=False).same_fields(writer, reader, set(ours[: ours.index(last)]))


def _fields(node: Node) -> dict[str, tuple[str, Node]]:
    fields = {key: field for key, field in node.properties.items() if not field.keys.get("x-computed")}
    return {field.keys.get("x-field", key): (key, field) for key, field in fields.items()}


def _differ(writer: Node, reader: Node, keyword: str) -> bool:
    ours, theirs = writer.keys.get(keyword), reader.keys.get(keyword)
    if keyword == "enum" and ours and theirs:  # Choices that were made from a set have another order in each process.
        return sorted(map(repr, ours)) != sorted(map(repr, theirs))
    return ours != theirs


class _Mirror:
    def __init__(self, *, limits: bool) -> None:
        self.keywords = (*_TYPE, *_LIMITS, *_OWN_LIMITS) if limits else _TYPE
        self.seen: set[tuple[Node, Node]] = set()

    def same(self, writer: Node, reader: Node) -> bool:
        spend(8)
        serializer = writer.keys.get("x-serializer")
        if writer.keys.get("x-one-way") or serializer not in (None, reader.keys.get("x-serializer")):
            return False
        writer = writer.child("x-revalidated") or writer
        if (writer, reader) in self.seen:
            return True
        self.seen.add((writer, reader))
        sure = not any(entry["code"].startswith(UNSURE) for entry in reader.validators)
        return sure and writer.validators == reader.validators and self.same_content(writer, reader)

    def same_content(self, writer: Node, reader: Node) -> bool:
        if "x-core" in reader.keys:
            keywords = [word for word in self.keywords if word != "type"]
            return "x-core" in writer.keys and all(writer.keys.get(w) == reader.keys.get(w) for w in keywords)
        if any(_differ(writer, reader, word) for word in self.keywords):
            return False
        if reader.keys.get("x-enum") and _differ(writer, reader, "enum"):
            return False
        pairs = [(writer.target, reader.target), *((writer.child(word), reader.child(word)) for word in _CHILDREN)]
        for word in ("anyOf", "allOf", "prefixItems"):
            if len(ours := writer.children(word)) != len(theirs := reader.children(word)):
                return False
            pairs += zip(ours, theirs, strict=True)
        if not all(self.same(one, other) if one and other else one is other for one, other in pairs):
            return False
        computed = len(_fields(writer)) < len(writer.properties)
        if computed and "additionalProperties" in reader.keys:
            return False
        return self.same_fields(writer, reader, {*_fields(writer), *_fields(reader)})

    def same_fields(self, writer: Node, reader: Node, names: set[str]) -> bool:
        ours, theirs = _fields(writer), _fields(reader)
        for name in sorted(names):
            if name not in ours or name not in theirs:
                return False
            (key, sent), (wanted, read) = ours[name], theirs[name]
            always = key in writer.keys.get("required", ())
            same_default = wanted not in reader.keys.get("required", ()) and sent.keys.get("default") == read.keys.get(
                "default"
            )
            if (
                read.keys.get("x-reads", [[wanted]])[0] != [key]
                or not (always or same_default)
                or not self.same(sent, read)
            ):
                return False
        return True
