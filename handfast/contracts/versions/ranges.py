"""This module describes the numbers that a schema allows, so that a cast or a scale can carry their limits over."""

from __future__ import annotations

import contextlib
import math
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

from handfast.contracts.schema.json_schema import Schema
from handfast.contracts.schema.leaves import BOUNDS
from handfast.contracts.versions.edits import Kind, as_decimal, places_of

_DIGITS_OF_A_FLOAT = 15


@dataclass(frozen=True)
class Range:
    kind: Kind
    """This is `int`, `float` or `Decimal`."""
    bounds: tuple[tuple[str, Fraction], ...] = ()
    """Each bound has Pydantic's name for it, such as `ge`."""
    step: Fraction | None = None
    """Every value is a multiple of this."""
    digits: int | None = None
    """No value has more significant digits than this."""
    may_be_infinite: bool = False

    @classmethod
    def of(cls, node: Schema) -> Range | None:
        """Return the range of a writer's node, or None if it is not a number or a Decimal."""
        if node.get("format") == "decimal":
            return cls._of_decimal(node.get("x-core", {}))
        if node.get("type") not in ("integer", "number"):
            return None
        limits = {name: node[word] for name, word in BOUNDS.items() if type(node.get(word)) in (int, float)}
        steps = [_exact(node["multipleOf"])] if "multipleOf" in node else []
        if node["type"] == "integer":
            return cls("int", _exact_bounds(limits), _common([*steps, Fraction(1)]))
        return cls("float", _exact_bounds(limits), _common(steps), may_be_infinite="x-non-finite" in node)

    @classmethod
    def _of_decimal(cls, core: Schema) -> Range:
        bounds = dict(_exact_bounds({name: core[name] for name in BOUNDS if name in core}))
        steps = [_exact(core["multiple_of"])] if "multiple_of" in core else []
        digits, places = core.get("max_digits"), core.get("decimal_places")
        if (most_places := digits if places is None else places) is not None:
            steps.append(Fraction(1, 10**most_places))
        if digits is not None:
            largest = Fraction(10) ** (digits - (places or 0))
            bounds |= {"gt": max(bounds.get("gt", -largest), -largest), "lt": min(bounds.get("lt", largest), largest)}
        return cls("Decimal", tuple(bounds.items()), _common(steps), digits, bool(core.get("allow_inf_nan")))

    def times(self, factor: Fraction) -> Range:
        is_shift = str(factor.numerator * factor.denominator).rstrip("0") == "1"
        return replace(
            self,
            bounds=tuple((name, bound * factor) for name, bound in self.bounds),
            step=self.step and self.step * factor,
            digits=self.digits if is_shift else None,
        )

    def always_becomes(self, kind: Kind) -> bool:
        """Whether a type holds each of the values exactly."""
        if kind == "int":
            return self.step is not None and self.step.denominator == 1
        if self.step is not None and places_of(self.step) is None:
            return False
        if kind != "float":
            return True
        if self.kind != "Decimal":  # An integer, or a float on a grid, is taken to have no more digits than a float.
            return self.step is not None
        known = [digits for digits in (self.digits, self._most_digits()) if digits is not None]
        return min(known, default=math.inf) <= _DIGITS_OF_A_FLOAT

    def as_schema(self, kind: Kind) -> Schema:
        """Return a writer's node for those of the values that a type holds. It may allow more, and never fewer."""
        step = _common([self.step or Fraction(1), Fraction(1)]) if kind == "int" else self.step
        if kind == "Decimal":
            return {"type": "string", "format": "decimal", "x-core": self._as_core()}
        node: Schema = {"type": "integer" if kind == "int" else "number"}
        for name, bound in self.bounds:
            with contextlib.suppress(OverflowError):
                node[BOUNDS[name]] = _as_number(bound, -math.inf if name[0] == "g" else math.inf)
        if step and (step != 1 or kind != "int") and _exact(number := _as_number(step, 0)) == step:
            node["multipleOf"] = number
        return node | ({"x-non-finite": True} if self.may_be_infinite and self.kind == kind == "float" else {})

    def _as_core(self) -> Schema:
        core: Schema = {"type": "decimal"}
        limits = [*self.bounds, *([("multiple_of", self.step)] if self.step else [])]
        core |= {name: format(number, "f") for name, limit in limits if (number := as_decimal(limit)) is not None}
        if self.step and (places := places_of(self.step)) is not None:
            core["decimal_places"] = places
            if (digits := self._most_digits()) is not None:
                core["max_digits"] = digits
        return core | ({"allow_inf_nan": True} if self.may_be_infinite and self.kind == "Decimal" else {})

    def _most_digits(self) -> int | None:
        """Return how many digits the largest value has when it is written with all of its decimal places."""
        if not self.step or (places := places_of(self.step)) is None:
            return None
        sides: dict[str, list[int]] = {"g": [], "l": []}
        for name, bound in self.bounds:
            units = bound * 10**places * (-1 if name[0] == "g" else 1)
            sides[name[0]].append(math.ceil(units) - 1 if name[1] == "t" else math.floor(units))
        if not all(sides.values()):
            return None
        return max(len(str(max(abs(min(side)) for side in sides.values()))), places + 1)


def _exact(number: Any) -> Fraction:
    return Fraction(str(number))


def _exact_bounds(limits: Schema) -> tuple[tuple[str, Fraction], ...]:
    finite = {name: limit for name, limit in limits.items() if "inf" not in str(limit).lower()}
    return tuple((name, _exact(limit)) for name, limit in finite.items())


def _common(steps: list[Fraction]) -> Fraction | None:
    """Return the least common multiple."""
    if not steps:
        return None
    return Fraction(math.lcm(*(one.numerator for one in steps)), math.gcd(*(one.denominator for one in steps)))


def _as_number(limit: Fraction, outwards: float) -> int | float:
    if limit.denominator == 1:
        return int(limit)
    return float(limit) if _exact(float(limit)) == limit else math.nextafter(float(limit), outwards)
