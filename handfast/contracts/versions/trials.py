"""This module works out what a cast, a scale or an expression makes of the values that a writer's schema allows.

It proves that each value has a result where it can. Otherwise it looks for a value that has none, among those that the
schema allows, and only such a value makes a gap `breaking`.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import re
from collections.abc import Callable, Iterator
from fractions import Fraction
from typing import Any, Literal, NamedTuple

from handfast.contracts import compat, expressions, jsontext
from handfast.contracts.schema.budget import TooLarge, limit, spend
from handfast.contracts.schema.json_schema import Schema
from handfast.contracts.schema.navigation import inlined, json_type, options
from handfast.contracts.schema.samples import samples, values_of
from handfast.contracts.versions import edits
from handfast.contracts.versions.edits import CannotConvert, Kind
from handfast.contracts.versions.ranges import Range

_MOST_TRIALS = 400
_STEPS_FOR_SAMPLES = 30_000
_WHOLE_NUMBER = r"^-?(0|[1-9][0-9]*)$"
_CAST_TO: dict[str, Schema] = {
    "int": {"type": "integer"},
    "float": {"type": "number"},
    "bool": {"type": "boolean"},
    "str": {"type": "string"},
    "Decimal": {"type": "string", "format": "decimal"},
}
_TEXT_THAT_CASTS = {
    "int": r"^[-+]?\d+(\.0*)?$",
    "float": r"^[-+]?(\d{1,15}|\d{1,9}\.\d{0,6}|\d{1,13}\.\d{0,2})$",
    "Decimal": r"^[-+]?(\d+\.?\d*|\.\d+)$",
    "bool": "^(true|false)$",
}
_LONG_FLOATS = [count / 7 for count in (*range(1, 30), 100, 1000, -1)]
_MACRO = re.compile(r"\.\s*(all|exists|exists_one|map|filter)\s*\(")


class Gap(NamedTuple):
    """A place where an edit has, or may have, no result."""

    verdict: Literal["breaking", "unproven"]
    path: str
    message: str


class Trial:
    """A trial checks one edit at one path. Each method returns the schema of the results, and notes the gaps."""

    def __init__(self, root: Schema, path: str, *, is_guarded: bool) -> None:
        self._root, self._path = root, path
        self._is_guarded = is_guarded
        """The writer may not send all that the schema allows here, so a value that fails proves nothing."""
        self.gaps: list[Gap] = []
        self.is_guess = False
        """The schema of the results allows more than the edit can give."""

    def cast(self, node: Schema, edit: edits.Cast) -> Schema:
        def convert(value: Any) -> Any:
            return edits.cast(value, edit.old, edit.new)

        if listed := self._listed(node, convert):
            return listed
        numbers = Range.of(node) if edit.new in ("int", "float", "Decimal") and edit.old != "list" else None
        if not self.gaps and not self._always_casts(node, numbers, edit):
            text = {"pattern": _TEXT_THAT_CASTS[edit.new]} if edit.new in _TEXT_THAT_CASTS else None
            self._find_failure(node, convert, f"become a {edit.new}", text)
        if edit.new == "list":
            return {"type": "array", "items": node, "minItems": 1, "maxItems": 1}
        if edit.old == "list":
            return node["items"] if isinstance(node.get("items"), dict) else {}
        if (node.get("type"), edit.new) == ("integer", "float"):
            return node
        if numbers:
            return numbers.as_schema(edit.new) | {key: node[key] for key in ("x-scaled",) if key in node}
        self.is_guess = True
        is_whole_text = (node.get("type"), edit.new) == ("integer", "str")
        return {"type": "string", "pattern": _WHOLE_NUMBER} if is_whole_text else _CAST_TO[edit.new]

    def multiply(self, node: Schema, factor: Fraction) -> Schema:
        def convert(value: Any) -> Any:
            return edits.multiplied(value, factor)

        if listed := self._listed(node, convert):
            return listed
        numbers, text = Range.of(node), {"type": "string", "pattern": _TEXT_THAT_CASTS["Decimal"]}
        scaled = (numbers or Range("Decimal")).times(factor)
        is_number = numbers is not None or compat.Probe.of_part(node, self._root).always_fits(text)
        if not self.gaps and not (is_number and edits.places_of(scaled.step or factor) is not None):
            self._find_failure(node, convert, "be scaled exactly", None if numbers else text)
        self.is_guess = numbers is None
        before = node.get("x-scaled", {"node": node, "factor": "1"})
        kind: Kind = "float" if scaled.kind == "int" and not scaled.always_becomes("int") else scaled.kind
        return scaled.as_schema(kind) | {"x-scaled": {**before, "factor": str(Fraction(before["factor"]) * factor)}}

    def settle(self, node: Schema, kinds: tuple[Kind, ...]) -> Schema:
        def convert(value: Any) -> Any:
            return edits.settled(value, kinds)

        if listed := self._listed(node, convert):
            return listed
        if (numbers := Range.of(node)) is None:
            return node
        if (source := node.get("x-scaled")) and (unscaled := Range.of(source["node"])):
            numbers = unscaled.times(Fraction(source["factor"]))
        sure = [kind for kind in kinds if numbers.always_becomes(kind)]
        if not sure and not self.gaps:
            self._find_failure(node, convert, f"be scaled to an exact {' or '.join(kinds)}")
        return numbers.as_schema((sure or kinds)[0])

    def _listed(self, node: Schema, convert: Callable[[Any], Any]) -> Schema | None:
        """Return the results of a node whose values can be listed, if each of them has one."""
        if (values := values_of(node)) is None:
            return None
        spend(5 * len(values))
        if self._fails(node, values, convert):
            return None
        names = {"x-names": node["x-names"]} if "x-names" in node else {}
        return {"enum": json.loads(jsontext.dumps([convert(value) for value in values])), **names}

    def _always_casts(self, node: Schema, numbers: Range | None, edit: edits.Cast) -> bool:
        if edit.old == "list":
            return node.get("minItems") == node.get("maxItems") == 1
        if edit.new in ("list", "str"):
            return True
        if numbers and "x-scaled" in node and (unscaled := Range.of(node["x-scaled"]["node"])):
            return unscaled.times(Fraction(node["x-scaled"]["factor"])).always_becomes(edit.new)
        if numbers:
            return numbers.always_becomes(edit.new) or numbers.kind == edit.new
        safe = [{"type": "string", "pattern": _TEXT_THAT_CASTS[edit.new]}, {"enum": [0, 1]}]
        return compat.Probe.of_part(node, self._root).always_fits({"anyOf": safe})

    def _find_failure(self, node: Schema, convert: Callable[[Any], Any], aim: str, safe: Schema | None = None) -> None:
        """Note a gap. A number that was scaled is tried, and shown, as the writer sends it."""
        source = node.get("x-scaled", {"node": node, "factor": "1"})
        factor = Fraction(source["factor"])

        def from_the_source(value: Any) -> Any:
            return convert(value if factor == 1 else edits.multiplied(value, factor))

        values = self._values(source["node"], _LONG_FLOATS, safe)
        if not self._fails(source["node"], values, from_the_source):
            self._gap("unproven", f"is not known always to be a value that can {aim}")

    def _fails(self, node: Schema, values: list[Any], convert: Callable[[Any], Any]) -> bool:
        for value in values:
            try:
                convert(value)
            except CannotConvert as error:
                if self._is_certain(node, value):
                    self._gap("breaking", f"may be {value!r}, and {error}")
                else:
                    self._gap("unproven", f"is not known never to be a value such as {value!r}, and {error}")
                return True
        return False

    def _is_certain(self, node: Schema, value: Any) -> bool:
        return not self._is_guarded and not compat.Probe.of_part(node, self._root).is_up_to_code(value)

    def _values(self, node: Schema, more: list[Any], safe: Schema | None = None, most: int = 80) -> list[Any]:
        """Return some values that a node allows, with the ones that are awkward for a conversion first."""
        if (values := values_of(node)) is not None:
            return values
        awkward = []
        with contextlib.suppress(TooLarge), limit(_STEPS_FOR_SAMPLES):
            awkward = samples(node, self._root)
        more = more if node.get("type") == "number" else []
        return compat.Probe.of_part(node, self._root).values([*awkward, *more], safe, most)

    def evaluate(self, expression: str, inputs: dict[str, list[Schema]]) -> Schema:
        """Check an expression's types, and try it on every mix of its inputs' types and edge values."""
        if any(node.get("format") == "decimal" for union in inputs.values() for node in union):
            inputs = {name: list(map(_as_a_decimal, union)) for name, union in inputs.items()}
        schemas = {name: inlined(one_of(union), self._root) for name, union in inputs.items()}
        try:
            declared = expressions.schema_of(expression, schemas.__getitem__)
        except expressions.ExpressionError as error:
            self._gap("breaking", f"cannot be computed: {expression} has no value ({error})")
            return {}
        if (results := self._results(expression, inputs, schemas)) is None:
            return {}
        nodes = [node for union in inputs.values() for node in union]
        if len(results) < _MOST_TRIALS and all(values_of(node) is not None for node in nodes):
            return {"enum": results}
        if any(not node.get("type") and values_of(node) is None for node in nodes):
            self._gap("unproven", "is computed from a field that may have any type")
        elif not results:
            self._gap("unproven", "is computed from a field for which no value was found to try")
        self.is_guess = True
        if texts := expressions.possible_texts(expression):
            return {"enum": texts}
        if all("type" in option for option in options(declared)):
            return one_of([{key: one[key] for key in ("type", "format") if key in one} for one in options(declared)])
        return one_of([{"type": kind} for kind in sorted(set(map(json_type, results)))] or [{}])

    def _results(
        self, expression: str, inputs: dict[str, list[Schema]], schemas: dict[str, Schema]
    ) -> list[Any] | None:
        choices = [[(node, value) for node in union for value in self._inputs(node)] for union in inputs.values()]
        with_types, results = expressions.typing_for({"properties": schemas}), []
        loops = len(_MACRO.findall(expression))
        for mix in itertools.islice(_mixes(choices), _MOST_TRIALS) if all(choices) else ():
            given = {name: value for name, (_, value) in zip(inputs, mix, strict=True)}
            longest = max((len(value) for value in given.values() if isinstance(value, list | dict)), default=1)
            spend(10 + min(len(expression) // 8 * longest**loops, 5_000))
            try:
                results.append(json.loads(jsontext.dumps(edits.computed(expression, with_types(given)))))
            except CannotConvert as error:
                if all(self._is_certain(node, value) for node, value in mix):
                    self._gap("breaking", f"cannot be computed from {given}: {error}")
                else:
                    self._gap("unproven", f"cannot be computed from {given}, which is not known never to come: {error}")
                return None
        return results

    def _inputs(self, node: Schema) -> list[Any]:
        return self._values(node, [], most=2)

    def _gap(self, verdict: Literal["breaking", "unproven"], problem: str) -> None:
        self.gaps.append(Gap(verdict, self._path, f"{self._path} {problem}"))


def one_of(parts: list[Schema]) -> Schema:
    return parts[0] if len(parts) == 1 else {"anyOf": parts}


def _as_a_decimal(node: Schema) -> Schema:
    """The default of an added Decimal field is stored as text. A conversion gives it its type again."""
    return {**node, **_CAST_TO["Decimal"]} if expressions.is_a_number(node.get("const")) else node


def _mixes(choices: list[list[Any]]) -> Iterator[tuple[Any, ...]]:
    """Each value of each input first, and then their combinations."""
    for position, values in enumerate(choices):
        for value in values:
            yield tuple(value if other == position else each[0] for other, each in enumerate(choices))
    yield from itertools.product(*choices)
