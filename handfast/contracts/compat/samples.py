"""Values that probably fit a shape, plainest first. They are guesses until a real validator has seen them."""

from __future__ import annotations

import contextlib
import json
import math
from collections.abc import Iterable, Iterator
from datetime import timedelta
from decimal import Decimal
from fractions import Fraction
from itertools import chain, islice, zip_longest
from typing import Any

from pydantic_core import to_jsonable_python

from handfast.contracts.compat import patterns
from handfast.contracts.compat.nodes import Term
from handfast.contracts.compat.shapes import Shape, exact, shapes_of
from handfast.contracts.schema import leaves
from handfast.contracts.schema.budget import spend
from handfast.contracts.schema.leaves import Json

TEXTS = ("a", "", "A", " ", "1", "a b", "a@example.com", "ABC", "é", " a ", "-", "https://example.com/", "a" * 300)
NUMBERS = (1, 0, -1, 2, 0.5, -0.5, 3, 7, 100, 0.001, 1001, -1001, 10**9 + 7, -(10**9) - 7, 2**53)
_LARGEST = 100_000
_DAYS = ["2020-01-02", "1999-01-02", "2999-01-02"]
"""Each stays in the past or in the future, so that no example depends on the day of the check."""
_MOMENTS = [f"{day}T12:30:15{zone}" for day in _DAYS for zone in ("Z", "", "+02:00")]
_FORMATTED: dict[str, list[str]] = {
    "datetime": _MOMENTS,
    "date": _DAYS,
    "time": ["12:30:15", "12:30:15Z", "00:00:00", "23:59:59"],
    "timedelta": ["PT1S", "PT0S", "-PT1S", "P400D", "PT0.5S"],
    "uuid": [f"12345678-1234-{version}234-8234-123456789abc" for version in "41356782"],
    "url": ["https://example.com/", "http://example.com/", "ftp://example.com/", "urn:a", "file:///a"],
    "decimal": ["1", "0", "-1", "0.5", *("9" * n for n in range(2, 30)), *("0." + "1" * n for n in range(2, 30))],
    "bytes": ["a", "", "YQ==", "61", "a" * 300, "é", "-_-_"],
}
_MISSING: Any = object()


class Message(dict[str, Any]):
    """An object as it is sent, which remembers the shape that says how to build it as a model."""

    def __init__(self, shape: Shape, content: Json) -> None:
        super().__init__(content)
        self.shape = shape


class Sampler:
    def __init__(self, *, as_input: bool) -> None:
        self.as_input = as_input
        """Whether the values go to the writer's model, which then runs its serializers on them."""
        self._first: dict[Term, Any] = {}
        self._open: set[Term] = set()

    def of_term(self, term: Term, depth: int = 0) -> Iterator[Any]:
        if self.as_input:
            term = tuple(node.child("x-revalidated") or node for node in term)
        shapes = shapes_of(term)
        if depth >= 3:
            shapes = sorted(shapes, key=lambda shape: shape.kind in ("object", "array"))
        return mingled(self.of(shape, depth) for shape in shapes)

    def first(self, term: Term) -> Any:
        """The plainest value. A type that holds itself has one only by way of its other members."""
        if term in self._open:
            return _MISSING
        if term not in self._first:
            self._open.add(term)
            try:
                value = next(self.of_term(term, depth=3), _MISSING)
            finally:
                self._open.remove(term)
            if value is _MISSING:
                return value
            self._first[term] = value
        return self._first[term]

    def of(self, shape: Shape, depth: int = 0, near: Iterable[Any] = ()) -> Iterator[Any]:
        """`near` holds the reader's limits, around which its refusals are."""
        spend(2 if shape.only else 10)
        if shape.only:
            return iter(shape.only)
        if self.as_input and (inputs := shape.term("x-revalidated")):
            return self.of_term(inputs, depth + 1)
        if shape.kind == "number":
            limits = [node.keys[word] for node in shape.without for word in leaves.BOUNDS.values() if word in node.keys]
            return numbers(shape, [*near, *limits])
        if shape.kind == "string":
            return _formatted(shape.core, near) if shape.core else _texts(shape)
        return self._arrays(shape, depth) if shape.kind == "array" else self._objects(shape, depth)

    def array(self, shape: Shape, length: int, fixed: dict[int, Any] | None = None) -> Iterator[list[Any]]:
        length = max(length, shape.size("Items")[0])
        if length > _LARGEST:
            return
        spend(3 + length)
        items: list[Any] = []
        for index in range(length):
            term = shape.item(index) + (shape.term("contains") if index == length - 1 else ())
            if fixed and index in fixed:
                items.append(fixed[index])
            elif any(shape.all("uniqueItems")) and length < 300:
                spend(length)
                taken = [*items, *(fixed or {}).values()]
                items.append(next((item for item in self.of_term(term, 2) if item not in taken), _MISSING))
            else:
                items.append(self.first(term))
        if not any(item is _MISSING for item in items):
            yield items

    def object(self, shape: Shape, fixed: Json | None = None, size: int = 0) -> Iterator[Message]:
        spend(5 + size)
        content = {key: self.first(shape.value(key)) for key in shape.required} | (fixed or {})
        size = min(max(size, shape.size("Properties")[0]), 2_000)
        for key in chain(shape.keys, self.spare_keys(shape, size)) if len(content) < size else ():
            if len(content) < size and key not in content and (value := self.first(shape.value(key))) is not _MISSING:
                content[key] = value
        if not any(value is _MISSING for value in content.values()):
            yield Message(shape, content)

    def spare_keys(self, shape: Shape, count: int = 1) -> Iterator[str]:
        for sources in shape.all("patternProperties"):
            for source in sources:
                yield from text_matching((patterns.Pattern(source),), None, 0, math.inf)
        if not shape.is_closed:
            keys = islice(self.of_term(shape.term("x-keys") or shape.names(), 2), 20)
            yield from (as_key(key) for key in keys if key not in shape.keys)
            yield from map(str, range(10, 10 + count))

    def _arrays(self, shape: Shape, depth: int) -> Iterator[Any]:
        yield from self.array(shape, 0)
        for index in range(shape.width + 1) if depth < 3 else ():
            items = list(islice(self.of_term(shape.item(index), depth + 1), 8))
            for item in items:
                yield from self.array(shape, index + 1, {index: item})
            for fixed in (items[:1] * 2, items[:2], items):
                yield from self.array(shape, index + len(fixed), dict(enumerate(fixed, index)))

    def _objects(self, shape: Shape, depth: int) -> Iterator[Any]:
        yield from self.object(shape)
        if depth < 3:
            yield from self.object(shape, size=len(shape.keys))
            keys = [*shape.keys, *islice(self.spare_keys(shape), 2)]
            yield from mingled(self.varied(shape, key, depth) for key in keys)

    def varied(self, shape: Shape, key: str, depth: int = 0) -> Iterator[Any]:
        for value in islice(self.of_term(shape.value(key), depth + 1), 16):
            yield from self.object(shape, {key: value})


def as_key(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def mingled(streams: Iterable[Iterable[Any]]) -> Iterator[Any]:
    """One from each in turn, and the very first without starting the others."""
    started = []
    for stream in map(iter, streams):
        started.append(stream)
        yield from islice(stream, 1)
    for row in zip_longest(*started, fillvalue=_MISSING):
        yield from (value for value in row if value is not _MISSING)


def numbers(shape: Shape, near: Iterable[Any] = ()) -> Iterator[Any]:
    spend(40)
    (low, low_open), (high, high_open), step = shape.low, shape.high, shape.step
    marks = [exact(mark) for mark in near] + [mark for mark in (low, high) if isinstance(mark, Fraction)]
    offsets: list[Any] = (
        [0, step, -step, 2 * step]
        if step
        else [0, 1, -1, *(Fraction(sign, 2**n) for n in (1, 10, 30) for sign in (1, -1))]
    )
    middles = [(one + other) / 2 for one in marks for other in marks]
    guesses = [*map(exact, NUMBERS), *(mark + offset for mark in marks for offset in offsets), *middles]
    whole = shape.is_integer or not any(part.document.pydantic for part in shape.parts)
    for value in dict.fromkeys(math.ceil(guess / step) * step if step else guess for guess in guesses):
        if (low < value or (low == value and not low_open)) and (value < high or (value == high and not high_open)):
            yield int(value) if value.denominator == 1 and whole else float(value)


def text_matching(
    own: tuple[patterns.Pattern, ...], avoid: patterns.Pattern | None, least: int, most: float
) -> list[str]:
    if not own and not avoid:
        return ["a" * least] if least <= min(most, _LARGEST * 100) else []
    with contextlib.suppress(patterns.Undecided):
        return [text] if (text := patterns.find(own, avoid, least, most)) is not None else []
    return []


def _texts(shape: Shape) -> Iterator[str]:
    least, most = shape.size("Length")
    own = shape.patterns()
    yield from text_matching(own, None, max(least, 1), most)
    padded = [letter * least for letter in " A1b" if 1 < least <= _LARGEST]
    edges = [node.keys[word] for node in shape.without for word in leaves.LENGTHS.values() if word in node.keys]
    padded += ["a" * int(edge + offset) for edge in edges for offset in (-1, 1) if edge < _LARGEST]
    examples = [text for texts in shape.all("examples") for text in texts if isinstance(text, str)]
    for text in (*examples, *TEXTS[1:], *padded):
        spend(1 + len(own) * 3)
        if least <= len(text) <= most and all(patterns.matches(pattern.source, text) is not False for pattern in own):
            yield text


def _formatted(core: Json, near: Iterable[Any]) -> Iterator[str]:
    spend(40)
    kind = core["type"]
    guesses = list(_FORMATTED.get(kind, ["1", "1/2", "postgres://example.com/a"]))
    units: list[Any] = [Decimal(10) ** -n for n in (0, 1, 2, 6)] if kind == "decimal" else [timedelta(days=1)]
    for mark in (*near, *(leaves.limit_of(core, name) for name in leaves.NUMBER_KEYWORDS if name in core)):
        with contextlib.suppress(TypeError, ArithmeticError):
            guesses += [to_jsonable_python(mark + sign * unit) for unit in units for sign in (0, 1, -1)]
    if kind.endswith("url"):
        guesses += [
            f"{scheme}://example.com/{tail}"
            for scheme in core.get("allowed_schemes", ["https"])
            for tail in ("a", "a" * 2100)
        ]
    if kind == "bytes":
        guesses += ["a" * min(core.get(name, 0), _LARGEST) for name in leaves.LENGTHS]
    return (guess for guess in guesses if isinstance(guess, str) and leaves.reads({"x-core": core}, guess))
