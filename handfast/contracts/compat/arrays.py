"""Whether a reader takes every list of a shape."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial
from itertools import chain, islice
from typing import Any

from handfast.contracts.compat.nodes import Node
from handfast.contracts.compat.results import ITEM, Doubt, refuses
from handfast.contracts.compat.rules import ProverLike
from handfast.contracts.compat.samples import Sampler
from handfast.contracts.compat.shapes import Shape, item_of


def array_doubts(prover: ProverLike, shape: Shape, reader: Node) -> Iterator[Doubt]:
    keys, sampler, (least, most) = reader.keys, prover.sampler, shape.size("Items")
    if not prover.shapes(shape.item(shape.width)):
        most = min(most, shape.width)
    if least < keys.get("minItems", 0):
        problem = f"may have fewer items than the {keys['minItems']} that the reader needs"
        yield Doubt("length", problem, partial(sampler.array, shape, least))
    if most > keys.get("maxItems", math.inf):
        problem = f"may have more items than the {keys['maxItems']} that the reader allows"
        yield Doubt("length", problem, partial(_long, sampler, shape, int(keys["maxItems"]) + 1))
    for index in range(int(min(most, max(shape.width, len(keys.get("prefixItems", ()))) + 1))):
        if item := item_of(reader, index):
            embed = partial(_holding, sampler, shape, index)
            yield from (doubt.under(ITEM, embed) for doubt in prover.doubts(shape.item(index), item))
    if keys.get("uniqueItems"):
        yield from _unique_doubts(prover, shape, reader, most)
    if wanted := reader.child("contains"):
        yield from _contains_doubts(prover, shape, reader, wanted)


def _holding(sampler: Sampler, shape: Shape, index: int, item: Any) -> Iterator[Any]:
    return sampler.array(shape, index + 1 + bool(shape.term("contains")), {index: item})


def _long(sampler: Sampler, shape: Shape, length: int) -> Iterator[Any]:
    yield from sampler.array(shape, length)
    yield from sampler.array(shape, length, dict(enumerate(islice(sampler.of_term(shape.item(0)), length))))


def _unique_doubts(prover: ProverLike, shape: Shape, reader: Node, most: float) -> Iterator[Doubt]:
    is_set = reader.document.pydantic and reader.keys.get("x-set")
    suspects = partial(prover.sampler.of, shape)
    if most > 1 and not any(shape.all("uniqueItems")):
        if not is_set or reader.keys.get("minItems", 0) > 1:
            yield Doubt("duplicates", "may repeat an item, where the reader needs different ones", suspects)
        if is_set:
            yield Doubt("duplicates", "may repeat an item, and the reader's set keeps only one", lossy=True)
    if is_set and not shape.all("x-set"):
        item = reader.child("items")
        nested = any(
            s.kind in ("array", "object") for i in range(shape.width + 1) for s in prover.shapes(shape.item(i))
        )
        if nested and not (item and "prefixItems" in item.keys):
            yield Doubt("type", "may hold items that the reader cannot put in a set", suspects)


def _contains_doubts(prover: ProverLike, shape: Shape, reader: Node, wanted: Node) -> Iterator[Doubt]:
    least, most = shape.size("Items")
    fitting = [not refuses(prover.doubts(shape.item(index), wanted)) for index in range(shape.width + 1)]
    fewest = sum(fitting[: min(least, shape.width)]) + fitting[-1] * max(least - shape.width, 0)
    for part in shape.parts:
        if own := part.child("contains"):
            if not refuses(prover.doubts((own,), wanted)):
                fewest = max(fewest, part.keys.get("minContains", 1))
            if not refuses(prover.doubts((wanted,), own)):
                most = min(most, part.keys.get("maxContains", math.inf))
    limit = reader.keys.get("maxContains", math.inf)
    if fewest < reader.keys.get("minContains", 1) or most > limit:
        many = dict.fromkeys(range(int(min(limit, 999)) + 1 if most > limit else 0), prover.sampler.first((wanted,)))
        problem = "may hold too few or too many of the items that the reader counts"
        yield Doubt(
            "contains", problem, lambda: chain(prover.sampler.array(shape, len(many), many), prover.sampler.of(shape))
        )
