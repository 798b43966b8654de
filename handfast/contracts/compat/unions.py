"""Whether a shape always finds a member of a reader's union."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import combinations
from typing import Any

from handfast.contracts.compat.mirrors import mirrors
from handfast.contracts.compat.nodes import Node, made
from handfast.contracts.compat.results import GAVE_UP, Doubt, refuses
from handfast.contracts.compat.rules import ProverLike
from handfast.contracts.compat.samples import mingled
from handfast.contracts.compat.shapes import Shape, shapes_of
from handfast.contracts.schema.budget import spend

_MOST_PIECES = 256


def any_of_doubts(prover: ProverLike, shape: Shape, reader: Node, members: list[Node]) -> Iterator[Doubt]:
    tags = [path[0] for path in reader.keys.get("x-tag", ()) if len(path) == 1]
    if "x-tag" in reader.keys and shape.kind == "object" and not any(tag in shape.required for tag in tags):
        problem = "tells the reader which member of a union it has, and the writer may not send it"
        yield Doubt("missing", problem, partial(prover.sampler.of, shape), path=tuple(tags[-1:]))
        return
    spend(len(members) // 4)
    fitting, failures = members_for(prover, shape, members), {}
    for member in fitting or [_nearest(prover, shape, members)] if members else ():
        if not refuses(found := prover.shape_doubts(shape, member)):
            yield from found
            yield from _crashes(prover, shape, reader, [other for other in members if other is not member])
            return
        if any(doubt.kind == GAVE_UP for doubt in found):
            yield from found
            return
        failures[member] = found
    # The nearest member's complaints are the ones to show, but an example has to get past every member.
    nearest = _complaints(prover, shape, members, failures)
    shown = list(failures.values())
    rest = Doubt("", "", lambda: mingled([prover.sampler.of(shape), *(d.suspects() for f in shown for d in f)]))
    yield from (doubt.or_else(rest) for doubt in nearest or [replace(rest, kind="type", problem="has no valid value")])


def _crashes(prover: ProverLike, shape: Shape, reader: Node, others: list[Node]) -> Iterator[Doubt]:
    """A validator that is handed another member's raw value may raise a TypeError, which fails the whole union."""
    if shape.kind == "null" or "x-tag" in reader.keys:
        return
    modes = {entry["mode"] for other in others for entry in (other.target or other).validators}
    if modes - {"after"} and not any(mirrors(part, reader) for part in shape.parts):
        problem = "is also tried on a validator of another member of the reader's union"
        yield Doubt("validator", problem, partial(prover.sampler.of, shape))


def members_for(prover: ProverLike, shape: Shape, members: list[Node]) -> list[Node]:
    """Return the members whose tags fit a shape. Like Pydantic, put first the one with a place for the most keys."""
    if shape.kind != "object":
        return members
    sent = _tags_sent(prover, shape)
    spend(len(members))
    fitting = [member for member in members if not _wrong_tags(sent, member)]
    return sorted(fitting, key=partial(_keys_without_a_place, shape))


def _nearest(prover: ProverLike, shape: Shape, members: list[Node]) -> Node:
    """Return the member that an object was most likely meant for, though its tags may not fit."""
    sent = _tags_sent(prover, shape)

    def distance(member: Node) -> tuple[bool, int, int]:
        wrong, model = _wrong_tags(sent, member), member.target or member
        misses = sum(1 if key in wrong else -1 for key in model.tags if len(sent.get(key, ())) == 1)
        return "object" not in model.keys.get("type", "object"), misses, _keys_without_a_place(shape, member)

    return min(members, key=distance)


def _complaints(
    prover: ProverLike, shape: Shape, members: list[Node], failures: dict[Node, list[Doubt]]
) -> list[Doubt]:
    models = [member for member in members if (member.target or member).properties]
    if shape.kind != "object" or not models:
        return min(failures.values(), key=_is_of_another_type, default=[])
    member, sent = _nearest(prover, shape, members), _tags_sent(prover, shape)
    found = failures[member] if member in failures else prover.shape_doubts(shape, member)
    if not refuses(found):  # Its tags seemed wrong, and Pydantic takes them in another form.
        return min(failures.values(), key=_is_of_another_type)
    # If the reader has no member with this tag, how the nearest one's other fields differ is of no interest.
    tags = [(key,) for key in _wrong_tags(sent, member) if len(sent[key]) == 1 and len(models) > 1]
    return [doubt for doubt in found if doubt.path in tags] or found


def _is_of_another_type(found: list[Doubt]) -> bool:
    return any(not doubt.path and doubt.kind in ("type", "null") for doubt in found)


def _tags_sent(prover: ProverLike, shape: Shape) -> dict[str, list[Any]]:
    """Return the scalars that the writer may send under each of its own tags."""
    keys = dict.fromkeys(key for part in shape.parts for key in part.tags)
    return {key: [case.only[0] for case in prover.shapes(shape.value(key)) if case.only] for key in keys}


def _wrong_tags(sent: dict[str, list[Any]], member: Node) -> list[str]:
    listed = (member.target or member).tags
    return [key for key, values in sent.items() if key in listed and any(one not in listed[key] for one in values)]


def _keys_without_a_place(shape: Shape, member: Node) -> int:
    spend(1 + len(shape.keys) // 10)
    fields = (member.target or member).properties
    return sum(key not in fields for key in shape.keys)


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
