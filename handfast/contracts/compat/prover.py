"""Proves that a reader takes every value of a writer, and returns what stands in the way if it cannot."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import chain, islice

from handfast.contracts.compat import scalars
from handfast.contracts.compat.arrays import array_doubts
from handfast.contracts.compat.meanings import moved_members, moved_positions
from handfast.contracts.compat.mirrors import mirrors, shares_validators
from handfast.contracts.compat.nodes import Node, Term
from handfast.contracts.compat.objects import object_doubts
from handfast.contracts.compat.results import GAVE_UP, MOVED, OUT_OF_STEPS, Doubt, gathered, refuses
from handfast.contracts.compat.samples import Sampler
from handfast.contracts.compat.shapes import Shape, listed, outside, shapes_of
from handfast.contracts.compat.unions import any_of_doubts, one_of_doubts, pieces
from handfast.contracts.schema.budget import TooLarge, count, spend

_DEEPEST = 110
"""This many nested checks fit on Python's stack, so the caller's own depth does not decide where one gives up."""
_MOST_DOUBTS = 100
_NOT_UNDERSTOOD = ("unevaluatedProperties", "unevaluatedItems", "$dynamicRef", "$recursiveRef")


class Prover:
    def __init__(self, sampler: Sampler) -> None:
        self.sampler = sampler
        self._depth = 0
        self._answers: dict[tuple[Term, Node], list[Doubt]] = {}
        self._assumed: set[tuple[Term, Node]] = set()
        self._shapes: dict[Term, list[Shape]] = {}

    def doubts(self, term: Term, reader: Node) -> list[Doubt]:
        """A goal that is met again inside itself is taken as proved, which holds because every value is finite."""
        spend()
        goal = (term, reader)
        if goal in self._answers:
            self._assumed.add(goal)
            return self._answers[goal]
        if not reader.keys:
            return list(_masked(self.shapes(term)))
        mark, shapes = len(self._answers), self.shapes(term)
        self._answers[goal] = []
        found = self._answers[goal] = _distinct(self._term_doubts(term, shapes, reader))
        if goal in self._assumed and refuses(found):
            count(len(self._answers) // 20)
            for later in list(islice(self._answers, mark + 1, None)):
                if not refuses(self._answers[later]):
                    del self._answers[later]
        return found

    def shapes(self, term: Term) -> list[Shape]:
        """The shapes that are not known to be empty."""
        if term not in self._shapes:
            self._shapes[term] = shapes_of(term)
            self._shapes[term] = self.possible(self._shapes[term])
        return self._shapes[term]

    def possible(self, shapes: list[Shape]) -> list[Shape]:
        return [shape for shape in shapes if not self._is_empty(shape)]

    def apart(self, shape: Shape, node: Node) -> bool:
        return not self.possible(shapes_of((node,), [shape]))

    def _term_doubts(self, term: Term, shapes: list[Shape], reader: Node) -> list[Doubt]:
        found = gathered(doubt for shape in shapes for doubt in self.shape_doubts(shape, reader))
        if _is_refused(found) and _any_alike(term, reader):
            found = [doubt for doubt in found if doubt.is_about_meaning]
        found += gathered(self._moves_behind_code(term, shapes, reader))
        if any(node.validators for node in term):
            found = [replace(doubt, guarded=True) if not doubt.path else doubt for doubt in found]
        return [*found, *_masked(shapes)]

    def _moves_behind_code(self, term: Term, shapes: list[Shape], reader: Node) -> Iterator[Doubt]:
        """Check the names in a value whose type a serializer or a wrap validator hides. The writer reads it back."""
        if not reader.document.has_meanings:
            return
        for node in dict.fromkeys([*term, *(part for shape in shapes for part in shape.parts)]):
            is_wrapped = any(entry["mode"] == "wrap" for entry in node.validators)
            hidden = node.child("x-revalidated") or (node.target if is_wrapped else None)
            if hidden and not any(entry["mode"] in ("before", "plain") for entry in hidden.validators):
                yield from (doubt for doubt in self.doubts((hidden,), reader) if doubt.kind in (MOVED, GAVE_UP))

    def shape_doubts(self, shape: Shape, reader: Node) -> list[Doubt]:
        spend(5)
        if self._depth >= _DEEPEST:
            raise TooLarge
        self._depth += 1
        try:
            checks = self._own_doubts, self._combined_doubts, self._validator_doubts
            found = gathered(*(check(shape, reader) for check in checks))
            return self._reconsidered(shape, reader, found) if _is_refused(found) else found
        finally:
            self._depth -= 1

    def _validator_doubts(self, shape: Shape, reader: Node) -> Iterator[Doubt]:
        if reader.validators and not any(shares_validators(part, reader) for part in shape.parts):
            problem = "passes through a validator of the reader's that the writer does not run"
            yield Doubt("validator", problem, partial(self.sampler.of, shape))

    def _reconsidered(self, shape: Shape, reader: Node, found: list[Doubt]) -> list[Doubt]:
        """Try the other ways to prove a shape, and note where the writer's code may prevent what was found."""
        if _any_alike(shape.parts, reader):
            return [doubt for doubt in found if doubt.is_about_meaning]
        if (split := pieces(self, shape, reader)) and not any(refuses(self.shape_doubts(s, reader)) for s in split):
            return [doubt for piece in split for doubt in self.shape_doubts(piece, reader)]
        if any(part.has_code for part in shape.parts):
            return [doubt if doubt.kind in ("missing", "extra") else replace(doubt, guarded=True) for doubt in found]
        return found

    def _own_doubts(self, shape: Shape, reader: Node) -> Iterator[Doubt]:
        keys, pydantic = reader.keys, reader.document.pydantic
        types = listed(keys.get("type", shape.kind))
        refusal = partial(Doubt, suspects=partial(self.sampler.of, shape))
        if shape.only:
            value = shape.only[0]
            if not scalars.reads(value, reader):
                kind = "null" if value is None else "value"
                yield refusal(kind, f"may be {scalars.noun(shape)}, which the reader refuses")
            else:
                yield from moved_members(shape, reader)
        elif pydantic and "x-core" in keys:
            yield from scalars.format_doubts(shape, reader, self.sampler)
        elif shape.kind not in types and not (shape.kind == "number" and "integer" in types):
            wanted = " or ".join(types) or "nothing"
            yield refusal("type", f"may be {scalars.noun(shape)}, where the reader expects {wanted}")
        elif "enum" in keys or "const" in keys:
            if not self._is_listed(shape, reader):
                yield refusal("value", "may be a value that the reader does not list")
        elif shape.kind == "number":
            yield from scalars.number_doubts(shape, reader, self.sampler)
        elif shape.kind == "string":
            yield from scalars.text_doubts(shape, reader, self.sampler)
        elif shape.kind == "array":
            yield from array_doubts(self, shape, reader)
            yield from moved_positions(shape, reader)
        else:
            yield from object_doubts(self, shape, reader)

    def _is_listed(self, shape: Shape, reader: Node) -> bool:
        """Whether a list or an object is always one of the reader's constants."""
        if shape.kind not in ("array", "object") or reader.keys.keys() - {"enum", "const", "type", "$schema"}:
            return False
        pins = [pinned.parts[-1] for pinned in shapes_of((reader,), [Shape(shape.kind)]) if len(pinned.parts) == 2]
        return any(not self.shape_doubts(shape, pin) for pin in pins)

    def _combined_doubts(self, shape: Shape, reader: Node) -> Iterator[Doubt]:
        keys = reader.keys
        for part in (*([reader.target] if reader.target else ()), *reader.children("allOf")):
            yield from self.shape_doubts(shape, part)
        if "anyOf" in keys and not (reader.document.pydantic and "x-core" in keys):
            yield from any_of_doubts(self, shape, reader, reader.children("anyOf"))
        if "oneOf" in keys:
            yield from one_of_doubts(self, shape, reader)
        if (negated := reader.child("not")) and not self.apart(shape, negated):
            yield Doubt("value", "may be a value that the reader rules out", partial(self.overlap, shape, negated))
        if condition := reader.child("if"):
            for word, shapes in (("then", shapes_of((condition,), [shape])), ("else", outside([shape], condition))):
                if branch := reader.child(word):
                    yield from (doubt for part in self.possible(shapes) for doubt in self.shape_doubts(part, branch))
        for word in (*_NOT_UNDERSTOOD, *([] if reader.target else ["$ref"])):
            if keys.get(word, True) is not True:
                yield Doubt("unsupported", f"depends on {word}, which is not followed", partial(self.sampler.of, shape))

    def overlap(self, shape: Shape, *nodes: Node) -> Iterator[object]:
        return chain.from_iterable(islice(self.sampler.of(both), 40) for both in shapes_of(nodes, [shape]))

    def _is_empty(self, shape: Shape) -> bool:
        spend(3)
        if any(not refuses(self.shape_doubts(replace(shape, without=()), node)) for node in shape.without):
            return True
        if shape.only:
            return any(scalars.fits_node(shape.only[0], part) is False for part in shape.parts)
        if shape.kind == "number":
            (low, low_open), (high, high_open) = shape.low, shape.high
            return bool(low > high or (low == high and (low_open or high_open)))
        least, most = shape.size({"string": "Length", "array": "Items", "object": "Properties"}[shape.kind])
        if least > most:
            return True
        if shape.kind == "array":
            return any(not self.shapes(shape.item(index)) for index in range(min(least, shape.width + 1)))
        return shape.kind == "object" and any(not self.shapes(shape.value(key)) for key in shape.required)


def _is_refused(found: list[Doubt]) -> bool:
    """Whether there is a refusal that another way of proving might lift. None is tried once work has run out."""
    return refuses(found) and not any(doubt.problem == OUT_OF_STEPS.problem for doubt in found)


def _any_alike(writers: Term, reader: Node) -> bool:
    try:
        return any(_alike(writer, reader) for writer in writers)
    except TooLarge:
        return False


def _alike(writer: Node, reader: Node) -> bool:
    if reader.document.pydantic:
        return bool(writer.validators or "x-revalidated" in writer.keys) and mirrors(writer, reader)
    if writer.raw != reader.raw or writer.document.draft != reader.document.draft or writer.document.closed:
        return False
    text = json.dumps(reader.raw, sort_keys=True)
    spend(len(text) // 100)
    whole = writer is writer.document.root and reader is reader.document.root
    return text == json.dumps(writer.raw, sort_keys=True) and (whole or not ('$ref"' in text or 'Ref"' in text))


def _masked(shapes: list[Shape]) -> Iterator[Doubt]:
    if any(part.keys.get("x-secret") and part.document.closed for shape in shapes for part in shape.parts):
        yield Doubt("secret", "is a secret, which reaches the reader as asterisks", lossy=True)


def _distinct(doubts: list[Doubt]) -> list[Doubt]:
    """Shared definitions would otherwise repeat a doubt once for each of exponentially many paths."""
    merged: dict[object, Doubt] = {}
    for doubt in doubts:
        key = (doubt.path, doubt.problem)
        earlier = merged.get(key)
        merged[key] = earlier.or_else(doubt) if earlier else doubt
    # Each sort has its own allowance, so that many guessed renames cannot crowd out a loss that is certain.
    sorts: dict[tuple[bool, str], list[Doubt]] = {}
    for doubt in sorted(merged.values(), key=lambda doubt: doubt.lossy):
        is_apart = doubt.lossy or doubt.kind == GAVE_UP
        sorts.setdefault((doubt.lossy, doubt.kind if is_apart else ""), []).append(doubt)
    return [doubt for alike in sorts.values() for doubt in alike[:_MOST_DOUBTS]]
