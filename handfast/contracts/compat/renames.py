"""Guesses where a writer has put a value that the reader looks for in vain. Nothing here bears on a proof."""

from __future__ import annotations

import re
from collections.abc import Iterator
from difflib import SequenceMatcher
from functools import cached_property

from handfast.contracts.compat.nodes import Node, Term
from handfast.contracts.compat.results import Doubt, Path
from handfast.contracts.compat.rules import ProverLike
from handfast.contracts.compat.shapes import Shape
from handfast.contracts.schema.budget import spend

_SAME_NAME = 2.0
_ALIKE = 0.75


class Renames:
    def __init__(self, prover: ProverLike, shape: Shape, reader: Node, read: set[str], absent: list[str]) -> None:
        self.prover, self.shape, self.reader, self.read, self.absent = prover, shape, reader, read, absent

    def source(self, key: str) -> Path | None:
        return self._pairs.get((key,))

    def losses(self) -> Iterator[Doubt]:
        for path, other in self._pairs.items():
            if not self._is_required(path):
                problem = "falls back to the reader's default"
                yield Doubt("renamed", problem, path=path, other=other, lossy=True)
        withheld = {key for keys in self.shape.all("x-withheld") for key in keys}
        for key in self.absent:
            field = self.reader.properties.get(key)
            if key in withheld and field and not field.keys.get("x-excluded") and not self._is_required((key,)):
                problem = "is excluded from what the writer sends, and falls back to the reader's default"
                yield Doubt("excluded", problem, path=(key,), lossy=True)

    def _is_required(self, path: Path) -> bool:
        holder = self.reader if len(path) == 1 or path[0] in self.absent else _model(self.reader.properties[path[0]])
        return path[0 if holder is self.reader else 1] in holder.keys.get("required", ())

    @cached_property
    def _pairs(self) -> dict[Path, Path]:
        if not self.absent and self.read.issuperset(self.shape.keys):
            return {}
        wanted, unread = list(self._wanted()), list(self._unread())
        near = [sent for sent in unread if len(sent[0]) == 1]  # A move is followed one level up or down, not across.
        scored = [
            (self._score(*want, *sent), want[0], sent[0])
            for want in wanted
            for sent in (unread if len(want[0]) == 1 else near)
        ]
        pairs: dict[Path, Path] = {}
        for score, path, other in sorted(scored, key=lambda entry: -entry[0]):
            if score and path not in pairs and path[:-1] not in pairs and other not in pairs.values():
                pairs[path] = other
        return pairs

    def _wanted(self) -> Iterator[tuple[Path, Node]]:
        """The reader's fields that get nothing, here and one level down."""
        for key, field in self.reader.properties.items():
            if key in self.absent:
                yield (key,), field
            sent = self._keys_under(key)
            inner = _model(field).properties.items()
            yield from (((key, name), node) for name, node in inner if name not in sent and "x-reads" not in node.keys)

    def _unread(self) -> Iterator[tuple[Path, Term]]:
        for key in self.shape.keys:
            field = self.reader.properties.get(key)
            if key not in self.read:
                yield (key,), self.shape.value(key)
            if key not in self.read or (field and _model(field).properties):
                known = _model(field).properties if field else {}
                yield from (((key, name), term) for name, term in self._keys_under(key).items() if name not in known)

    def _keys_under(self, key: str) -> dict[str, Term]:
        if self.shape.is_undeclared(key):
            return {}
        shapes = [shape for shape in self.prover.shapes(self.shape.value(key)) if shape.kind == "object"]
        return {name: shape.value(name) for shape in shapes for name in shape.keys}

    def _score(self, path: Path, field: Node, other: Path, term: Term) -> float:
        spend(10 + len(path[-1]) * len(other[-1]) // 40)
        ours = {_bare(other[-1]), _bare("".join(other)), *(_bare(node.keys.get("x-field", other[-1])) for node in term)}
        theirs = {_bare(path[-1]), _bare("".join(path)), _bare(field.keys.get("x-field", path[-1]))}
        beside = len(path) == len(other) == 1
        if ours & theirs and beside:
            return _SAME_NAME + 1
        if ours & theirs:
            return _SAME_NAME if self._same_sort(term, field) else 0
        likeness = SequenceMatcher(None, _bare(path[-1]), _bare(other[-1])).ratio() if beside else 0
        return 0.5 + likeness if beside and self._same_sort(term, field) else likeness / 2 * (likeness >= _ALIKE)

    def _same_sort(self, term: Term, field: Node) -> bool:
        """Whether the field could hold some of these values, other than null."""
        ours, theirs = self.prover.shapes(term), self.prover.shapes((field,))
        spend(len(ours) * len(theirs) // 4)
        return any(_akin(one, other) for one in ours for other in theirs if one.kind == other.kind != "null")


def _akin(one: Shape, other: Shape) -> bool:
    if one.only and other.only:
        return one.only == other.only
    if one.kind == "object" and one.keys and other.keys:
        return not set(one.keys).isdisjoint(other.keys)
    return one.core.get("type") == other.core.get("type")


def _model(field: Node) -> Node:
    """The object behind a reference or an Optional."""
    members = [member.target or member for member in field.children("anyOf") or [field]]
    models = [member for member in members if member.properties]
    return models[0] if len(models) == 1 else field


def _bare(name: str) -> str:
    return re.sub(r"[\W_]", "", name).lower()
