"""Whether a shape always finds a member of a reader's union."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import combinations

from handfast.contracts.compat.mirrors import mirrors
from handfast.contracts.compat.nodes import Node, made
from handfast.contracts.compat.results import Doubt, refuses
from handfast.contracts.compat.rules import ProverLike
from handfast.contracts.compat.samples import mingled
from handfast.contracts.compat.shapes import Shape, shapes_of

_MOST_PIECES = 256


def any_of_doubts(prover: ProverLike, shape: Shape, reader: Node, members: list[Node]) -> Iterator[Doubt]:
    tags = [path[0] for path in reader.keys.get("x-tag", ()) if len(path) == 1]
    if "x-tag" in reader.keys and shape.kind == "object" and not any(tag in shape.required for tag in tags):
        problem = "tells the reader which member of a union it has, and the writer may not send it"
        yield Doubt("missing", problem, partial(prover.sampler.of, shape), path=tuple(tags[-1:]))
        return
    failures = []
    for member in sorted(members, key=partial(_distance, prover, shape)):
        if not refuses(found := prover.shape_doubts(shape, member)):
            yield from found
            yield from _crashes(prover, shape, reader, [other for other in members if other is not member])
            return
        failures.append(found)
    # The nearest member's complaints are the ones to show, but an example has to get past every member.
    nearest = min(failures, key=lambda found: any(not d.path and d.kind in ("type", "null") for d in found), default=[])
    rest = Doubt("", "", lambda: mingled([prover.sampler.of(shape), *(d.suspects() for f in failures for d in f)]))
    yield from (doubt.or_else(rest) for doubt in nearest or [replace(rest, kind="type", problem="has no valid value")])


def _crashes(prover: ProverLike, shape: Shape, reader: Node, others: list[Node]) -> Iterator[Doubt]:
    """A validator that is handed another member's raw value may raise a TypeError, which fails the whole union."""
    if shape.kind == "null" or "x-tag" in reader.keys:
        return
    modes = {entry["mode"] for other in others for entry in (other.target or other).validators}
    if modes - {"after"} and not any(mirrors(part, reader) for part in shape.parts):
        problem = "is also tried on a validator of another member of the reader's union"
        yield Doubt("validator", problem, partial(prover.sampler.of, shape))


def _distance(prover: ProverLike, shape: Shape, member: Node) -> tuple[int, int]:
    """Like Pydantic, prefer the member whose tag fits, and then the one that has a place for the most keys."""
    if shape.kind != "object":
        return 0, 0
    fields = (member.target or member).properties
    tags = [key for key, field in fields.items() if "const" in field.keys and key in shape.keys]
    wrong = sum(refuses(prover.doubts(shape.value(key), fields[key])) for key in tags)
    return wrong, -sum(key in fields for key in shape.keys)


def one_of_doubts(prover: ProverLike, shape: Shape, reader: Node) -> Iterator[Doubt]:
    members = reader.children("oneOf")
    yield from any_of_doubts(prover, shape, reader, members)
    for pair in combinations([member for member in members if not prover.apart(shape, member)], 2):
        if prover.possible(shapes_of(pair, [shape])):
            yield Doubt(
                "value", "may fit more than one member of the reader's oneOf", partial(prover.overlap, shape, *pair)
            )


def pieces(prover: ProverLike, shape: Shape, reader: Node) -> list[Shape]:
    """The shape cut into cases, where a reader may take each case though no one of its members takes them all."""
    if shape.only or not any(word in reader.keys for word in ("anyOf", "oneOf", "enum", "const")):
        return []
    members = [member.target or member for word in ("anyOf", "oneOf") for member in reader.children(word)]
    if shape.kind == "number":
        return _number_pieces(prover, shape, members)
    if shape.kind != "object" or sum(bool(member.properties) for member in members) < 2 or len(shape.parts) > 6:
        return []
    for key in shape.required:
        cases = prover.shapes(shape.value(key))
        if len(cases) > 1 and all(case.only for case in cases) and any(key in member.properties for member in members):
            return [
                replace(shape, parts=(*shape.parts, made({"properties": {key: {"const": c.only[0]}}}))) for c in cases
            ]
    return []


def _number_pieces(prover: ProverLike, shape: Shape, members: list[Node]) -> list[Shape]:
    low, high = shape.low[0], shape.high[0]
    if shape.is_integer and shape.step and (high - low) / shape.step < _MOST_PIECES:
        return [replace(shape, only=(value,)) for value in range(int(low), int(high) + 1, int(shape.step))]
    sides = (("minimum", "exclusiveMaximum"), ("exclusiveMinimum", "maximum"))
    cuts = [(member.keys[word], pair) for member in members for pair in sides for word in pair if word in member.keys]
    for cut, pair in cuts:
        halves = prover.possible([replace(shape, parts=(*shape.parts, made({word: cut}))) for word in pair])
        if len(halves) == 2 and len(shape.parts) < 8:
            return halves
    return []
