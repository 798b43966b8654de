"""What a writer may send, as a list of shapes that each have one JSON type and no alternatives.

A shape may hold more values than the writer sends, and never fewer: a keyword that is not understood is left out.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property
from typing import Any

from handfast.contracts.compat.nodes import NOTHING, TEXT, Node, Term, made
from handfast.contracts.compat.patterns import Pattern, matches
from handfast.contracts.schema.budget import TooLarge, spend
from handfast.contracts.schema.leaves import Json
from handfast.contracts.schema.navigation import is_open_model

_MOST_SHAPES = 5_000
_TRUSTED_FORMATS: dict[str, Json] = {
    "date-time": {"type": "datetime", "tz_constraint": "aware"},
    "date": {"type": "date"},
    "uuid": {"type": "uuid"},
    "decimal": {"type": "decimal"},
}
_SPELLINGS = {
    "uuid": "^[0-9a-f]{8}-[0-9a-f]{4}-[0-9a-f]{4}-[0-9a-f]{4}-[0-9a-f]{12}$",
    "date": "^[0-9]{4}-[0-9]{2}-[0-9]{2}$",
    "datetime": "^[0-9]{4}-[0-9]{2}-[0-9]{2}T[0-9]{2}:[0-9]{2}:[0-9]{2}[-+.:0-9Z]{0,16}$",
    "decimal": "^[-+.0-9A-Za-z]+$",
    "url": "^[a-z][-+.a-z0-9]*:",
}
Bound = tuple[Any, bool]
"""A limit, and whether the limit itself is outside."""


@dataclass(frozen=True)
class Shape:
    kind: str
    parts: Term = ()
    without: Term = ()
    """Nodes that the value does not fit."""
    only: tuple[Any, ...] = ()
    """The one scalar of this shape, if it has just one."""

    def all(self, keyword: str) -> list[Any]:
        return [part.keys[keyword] for part in self.parts if keyword in part.keys]

    def term(self, keyword: str) -> Term:
        return tuple(child for part in self.parts if (child := part.child(keyword)))

    def size(self, noun: str) -> tuple[int, float]:
        """The least and the most `Length`, `Items` or `Properties`."""
        least, most = int(max(self.all(f"min{noun}"), default=0)), min(self.all(f"max{noun}"), default=math.inf)
        if noun == "Properties":
            return max(least, len(self.required)), min(most, len(self.keys) if self.is_closed else math.inf)
        if noun == "Items":
            most = min([most, *(index for index in range(self.width + 1) if _never(self.item(index)))])
            least = max([least, *(part.keys.get("minContains", 1) for part in self.parts if "contains" in part.keys)])
        return least, most

    @cached_property
    def step(self) -> Fraction | None:
        steps = [exact(step) for step in self.all("multipleOf")] + [Fraction(1)] * self.is_integer
        if not steps:
            return None
        return Fraction(math.lcm(*(s.numerator for s in steps)), math.gcd(*(s.denominator for s in steps)))

    @cached_property
    def is_integer(self) -> bool:
        return any("number" not in listed(types) for types in self.all("type"))

    @cached_property
    def low(self) -> Bound:
        return self._bound("minimum", "exclusiveMinimum", 1)

    @cached_property
    def high(self) -> Bound:
        return self._bound("maximum", "exclusiveMaximum", -1)

    def _bound(self, closed: str, opened: str, sign: int) -> Bound:
        bounds = [(sign * exact(limit), key == opened) for key in (closed, opened) for limit in self.all(key)]
        if not bounds:
            return -sign * math.inf, True
        limit, outside = max(bounds)
        if step := self.step:
            return sign * step * (math.floor(limit / step) + 1 if outside else math.ceil(limit / step)), False
        return sign * limit, outside

    @cached_property
    def core(self) -> Json:
        """The Pydantic type of a text, or what another language's `format` promises."""
        formats = [part.keys.get("format") for part in self.parts if part.document.closed]
        known = [*self.all("x-core"), *(_TRUSTED_FORMATS[name] for name in formats if name in _TRUSTED_FORMATS)]
        return known[0] if known else {}

    def patterns(self, unicode: bool = True) -> tuple[Pattern, ...]:
        own = [Pattern(p.keys["pattern"], unicode or p.document.pydantic) for p in self.parts if "pattern" in p.keys]
        spelling = _SPELLINGS.get(self.core["type"]) if self.all("x-core") else None
        return (*own, *([Pattern(spelling)] if spelling else []))

    @cached_property
    def width(self) -> int:
        return max(map(len, self.all("prefixItems")), default=0)

    def item(self, index: int) -> Term:
        return tuple(node for part in self.parts if (node := item_of(part, index)))

    @cached_property
    def required(self) -> list[str]:
        return list(dict.fromkeys(key for keys in self.all("required") for key in keys))

    @cached_property
    def keys(self) -> list[str]:
        return list(dict.fromkeys([*(key for keys in self.all("properties") for key in keys), *self.required]))

    @cached_property
    def _listed(self) -> set[str] | None:
        """The only keys that a stored writer sends, if it has no others."""
        own = [part.keys for part in self.parts if part.document.closed]
        openers = ("additionalProperties", "patternProperties", "unevaluatedProperties", "if", "dependentSchemas")
        if not any("properties" in keys for keys in own) or any(word in keys for keys in own for word in openers):
            return None
        return {key for keys in own for key in (*keys.get("properties", ()), *keys.get("required", ()))}

    @cached_property
    def is_closed(self) -> bool:
        return _never(self.others())

    def is_undeclared(self, key: str) -> bool:
        """Whether a key could be there only as an untyped extra of a model, and the check disregards those."""
        models = [part for part in self.parts if part.document.ignores_extras and is_open_model(part.keys)]
        return bool(models) and key not in self.keys

    def value(self, key: str) -> Term:
        """What may be under a key."""
        spend()
        if self._listed is not None and key not in self._listed:
            return (NOTHING,)
        if key not in self._values:
            self._values[key] = tuple(node for part in self.parts for node in _applying(part, key))
        return self._values[key]

    @cached_property
    def _values(self) -> dict[str, Term]:
        return {}

    def others(self) -> Term:
        """What may be under any key that is not in `keys`."""
        if self._listed is not None:
            return (NOTHING,)
        plain = [part for part in self.parts if not part.keys.get("patternProperties")]
        return tuple(node for part in plain if (node := part.child("additionalProperties")))

    def names(self) -> Term:
        return (TEXT, *self.term("propertyNames"))


def exact(number: Any) -> Fraction:
    """Large floats are whole numbers exactly, and small ones mean the decimal that was written."""
    return Fraction(number) if isinstance(number, int | float) and abs(number) >= 2**53 else Fraction(str(number))


def listed(types: str | list[str]) -> list[str]:
    return [types] if isinstance(types, str) else types


def kind_of(value: Any) -> str:
    kinds = {type(None): "null", bool: "boolean", str: "string", list: "array", dict: "object"}
    return kinds.get(type(value), "number")


def item_of(node: Node, index: int) -> Node | None:
    prefix = node.keys.get("prefixItems", ())
    return node.document.node(prefix[index]) if index < len(prefix) else node.child("items")


def _never(term: Term) -> bool:
    return any(node.raw is False for node in term)


def _applying(node: Node, key: str) -> list[Node]:
    found = [node.properties[key]] if key in node.properties else []
    if "patternProperties" not in node.keys and (found or "additionalProperties" not in node.keys):
        return found
    patterns = [(matches(source, key), child) for source, child in node.named("patternProperties").items()]
    found += [child for matched, child in patterns if matched]
    rest = node.child("additionalProperties")
    return [rest] if rest and not found and all(matched is False for matched, _ in patterns) else found


def shapes_of(term: Term, start: list[Shape] | None = None) -> list[Shape]:
    shapes = _ANYTHING if start is None else start
    for node in term:
        shapes = _narrow(shapes, node)
    return shapes


def _narrow(shapes: list[Shape], node: Node) -> list[Shape]:
    keys = node.keys
    if not keys or not shapes:
        return shapes
    spend(len(shapes) * (1 + len(keys.get("enum", ()))))
    if any(entry["mode"] == "wrap" for entry in node.validators) and "properties" not in keys:
        return shapes
    if "type" in keys:
        kinds = ["number" if name == "integer" else name for name in listed(keys["type"])]
        shapes = [shape for shape in shapes if shape.kind in kinds]
    shapes = [Shape(shape.kind, (*shape.parts, node), shape.without, shape.only) for shape in shapes]
    for values in (*([keys["enum"]] if "enum" in keys else ()), *([[keys["const"]]] if "const" in keys else ())):
        shapes = [pinned for value in values for shape in shapes for pinned in _pin(shape, value)]
    shapes = shapes_of((*([node.target] if node.target else ()), *node.children("allOf")), shapes)
    if "anyOf" in keys:
        shapes = [shape for member in node.children("anyOf") for shape in _narrow(shapes, member)]
    if len(shapes) > _MOST_SHAPES:
        raise TooLarge
    return _conditions(shapes, node) if not _CONDITIONS.isdisjoint(keys) else shapes


def _conditions(shapes: list[Shape], node: Node) -> list[Shape]:
    if members := node.children("oneOf"):
        rivals = [[] if node.document.closed else members[:at] + members[at + 1 :] for at in range(len(members))]
        shapes = [s for one, rest in zip(members, rivals, strict=True) for s in outside(_narrow(shapes, one), *rest)]
    if negated := node.child("not"):
        shapes = outside(shapes, negated)
    if condition := node.child("if"):
        then, otherwise = (tuple(filter(None, [node.child(word)])) for word in ("then", "else"))
        shapes = shapes_of((condition, *then), shapes) + shapes_of(otherwise, outside(shapes, condition))
    needs = [
        (key, node.document.node({"required": keys})) for key, keys in node.keys.get("dependentRequired", {}).items()
    ]
    for key, needed in [*needs, *node.named("dependentSchemas").items()]:
        present = made({"type": "object", "required": [key]})
        shapes = _narrow(shapes, made({"properties": {key: False}})) + shapes_of((present, needed), shapes)
        if len(shapes) > _MOST_SHAPES:
            raise TooLarge
    return shapes


def outside(shapes: list[Shape], *nodes: Node) -> list[Shape]:
    return [replace(shape, without=(*shape.without, *nodes)) for shape in shapes]


def _pin(shape: Shape, value: Any) -> Iterator[Shape]:
    if shape.kind != kind_of(value):
        return
    if isinstance(value, list):
        items = [{"const": item} for item in value]
        yield from _narrow([shape], made({"prefixItems": items, "items": False, "minItems": len(value)}))
    elif isinstance(value, dict):
        fields = {key: {"const": item} for key, item in value.items()}
        yield from _narrow([shape], made({"properties": fields, "required": [*value], "additionalProperties": False}))
    elif shape.only in ((), (value,)):
        yield Shape(shape.kind, shape.parts, shape.without, shape.only or (value,))


_CONDITIONS = frozenset({"oneOf", "not", "if", "dependentRequired", "dependentSchemas"})
_ANYTHING = [
    Shape("string"),
    Shape("number"),
    Shape("boolean", only=(True,)),
    Shape("boolean", only=(False,)),
    Shape("object"),
    Shape("array"),
    Shape("null", only=(None,)),
]
