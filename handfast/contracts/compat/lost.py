"""This module finds the optional fields of a reader's that an earlier writer always sent, and today's writer does not.

It walks the schemas of all the writers and of the reader side by side. A definition that is shared is visited once.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from itertools import islice

from handfast.contracts.compat.meanings import keeps_its_meaning
from handfast.contracts.compat.nodes import Node, Term
from handfast.contracts.compat.objects import always_gets
from handfast.contracts.compat.prover import Prover
from handfast.contracts.compat.results import ANY_KEY, ITEM, Doubt, Path, refuses
from handfast.contracts.compat.shapes import Shape, item_of
from handfast.contracts.compat.unions import members_for
from handfast.contracts.schema.budget import spend

LOST = "lost"
Terms = tuple[Term, ...]
"""These are the alternatives that one writer may send at one place."""


def lost_fields(prover: Prover, now: Node, earlier: list[Node], reader: Node) -> Iterator[Doubt]:
    start: tuple[Terms, ...] = tuple(((root,),) for root in (now, *earlier))
    pending: deque[tuple[Path, tuple[Terms, ...], Node]] = deque([((), start, reader)])
    seen = set()
    while pending:
        path, writers, node = pending.popleft()
        sent, *before = (_by_holder(prover, terms, node) for terms in writers)
        for holder, shapes in sent.items():
            if not (suppliers := [found[holder] for found in before if holder in found]):
                continue
            for key in _lost_keys(prover, shapes, suppliers, holder):
                problem = "is no longer sent, so the reader would take its default"
                yield Doubt(LOST, problem, path=(*path, key), lossy=True)
            inside = [list(_inside(group, holder)) for group in (shapes, *suppliers)]
            for places in zip(*inside, strict=True):
                (step, inner, _), terms = places[0], tuple(place[2] for place in places)
                if (terms, inner) not in seen:
                    seen.add((terms, inner))
                    pending.append(((*path, step), terms, inner))


def _lost_keys(prover: Prover, shapes: list[Shape], suppliers: list[list[Shape]], holder: Node) -> Iterator[str]:
    for key, field in holder.properties.items():
        if key in holder.keys.get("required", ()):
            continue
        paths = field.keys.get("x-reads", [[key]])
        if all(always_gets(prover, one, holder, key) or keeps_its_meaning(one, paths, field) for one in shapes):
            continue
        if any(all(always_gets(prover, one, holder, key) for one in group) for group in suppliers):
            yield key


def _by_holder(prover: Prover, terms: Terms, reader: Node) -> dict[Node, list[Shape]]:
    """Group the objects and lists that a writer may send by the reader's node that takes each."""
    found: dict[Node, list[Shape]] = {}
    for shape in (shape for term in terms for shape in prover.shapes(term) if shape.kind in ("object", "array")):
        for holder in _holders(prover, shape, reader, ()):
            found.setdefault(holder, []).append(shape)
    return found


def _holders(prover: Prover, shape: Shape, reader: Node, within: Term) -> Iterator[Node]:
    spend(3)
    if reader in within:
        return
    parts = [part for part in (reader.target, *reader.children("allOf")) if part]
    if members := reader.children("anyOf") or reader.children("oneOf"):
        likely = [member for member in _members(prover, shape, members) if not _is_other_kind(shape, member)]
        taking = (member for member in likely if len(likely) == 1 or not refuses(prover.shape_doubts(shape, member)))
        parts += islice(taking, 1)
    if not _is_other_kind(shape, reader) and (reader.properties or not parts):
        yield reader
    for part in parts:
        yield from _holders(prover, shape, part, (*within, reader))


def _members(prover: Prover, shape: Shape, members: list[Node]) -> list[Node]:
    is_alone = sum(not _is_other_kind(shape, member) for member in members) == 1
    return members if is_alone else members_for(prover, shape, members)


def _is_other_kind(shape: Shape, reader: Node) -> bool:
    return shape.kind not in (reader.target or reader).keys.get("type", shape.kind)


def _inside(shapes: list[Shape], holder: Node) -> Iterator[tuple[str, Node, Terms]]:
    """Yield each place in the reader's node, with the reader's node for it and what these shapes have there."""
    objects, arrays = ([shape for shape in shapes if shape.kind == kind] for kind in ("object", "array"))
    for key, field in holder.properties.items():
        keys = [path[0] for path in field.keys.get("x-reads", [[key]]) if len(path) == 1]
        yield (
            key,
            field,
            _distinct(shape.value(one) for shape in objects for one in keys if not shape.is_undeclared(one)),
        )
    if rest := holder.child("additionalProperties"):
        yield ANY_KEY, rest, _distinct(shape.others() for shape in objects)
    for index in range(len(holder.keys.get("prefixItems", ())) + 1):
        if item := item_of(holder, index):
            yield ITEM, item, _distinct(shape.item(index) for shape in arrays)


def _distinct(terms: Iterator[Term]) -> Terms:
    return tuple(dict.fromkeys(terms))
