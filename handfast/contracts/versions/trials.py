"""This module works out what a cast, a scale or an expression makes of the values that a writer's schema allows.

It proves that each value has a result where it can. Otherwise it looks for a value that has none, among those that the
schema allows, and only such a value makes a gap `breaking`.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import math
import re
from collections.abc import Iterator
from fractions import Fraction
from typing import Any, Literal, NamedTuple

from handfast.contracts import compat, expressions, jsontext
from handfast.contracts.schema.budget import TooLarge, limit, spend
from handfast.contracts.schema.json_schema import Schema
from handfast.contracts.schema.navigation import inlined, json_type, options
from handfast.contracts.schema.samples import samples, values_of
from handfast.contracts.versions import edits
from handfast.contracts.versions.edits import CannotConvert, Kind, ValueEdit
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


class Source(NamedTuple):
    """A source is a field as the writer sends it, with the edits that its values have been through since."""

    node: Schema
    earlier: tuple[ValueEdit, ...] = ()

    def numbers(self, node: Schema) -> Range | None:
        """Return the range of the values after those edits. `node` is their schema, which may have lost precision."""
        factors = [edit.factor for edit in self.earlier if isinstance(edit, edits.Multiply)]
        if len(factors) == len(self.earlier) and (sent := Range.of(self.node)):
            return sent.times(math.prod(factors, start=Fraction(1)))
        return Range.of(node)


class Trial:
    """A trial checks one edit at one path. It returns the schema of the results, and notes the gaps."""

    def __init__(self, root: Schema, path: str, *, is_guarded: bool) -> None:
        self._root, self._path = root, path
        self._is_guarded = is_guarded
        """The writer may not send all that the schema allows here, so a value that fails proves nothing."""
        self.gaps: list[Gap] = []
        self.is_guess = False
        """The schema of the results allows more than the edit can give."""

    def edit(self, node: Schema, edit: edits.Cast | edits.Multiply | edits.Settle, source: Source) -> Schema:
        if (values := values_of(node)) is not None:
            spend(5 * len(values))
            with contextlib.suppress(CannotConvert):
                results = json.loads(jsontext.dumps([edits.edited_value(edit, value) for value in values]))
                return {"enum": results} | {key: node[key] for key in ("x-names",) if key in node}
        numbers = source.numbers(node)
        match edit:
            case edits.Cast():
                is_safe, result = self._cast(node, numbers, edit)
            case edits.Multiply():
                is_safe, result = self._multiply(node, numbers, edit.factor)
            case edits.Settle():
                sure = [kind for kind in edit.kinds if numbers and numbers.always_becomes(kind)]
                is_safe, result = bool(sure), numbers.as_schema((sure or edit.kinds)[0]) if numbers else node
        if not is_safe or values is not None:
            self._find_failure(edit, source)
        return result

    def _cast(self, node: Schema, numbers: Range | None, edit: edits.Cast) -> tuple[bool, Schema]:
        if edit.new == "list":
            return True, {"type": "array", "items": node, "minItems": 1, "maxItems": 1}
        if edit.old == "list":
            item = node["items"] if isinstance(node.get("items"), dict) else {}
            return node.get("minItems") == node.get("maxItems") == 1, item
        if numbers and edit.new in ("int", "float", "Decimal"):
            is_as_it_was = numbers.kind == edit.new and numbers == Range.of(node) and edit.new != "int"
            return numbers.always_becomes(edit.new) or is_as_it_was, numbers.as_schema(edit.new)
        self.is_guess = True
        if edit.new == "str":
            return True, {"type": "string"} | ({"pattern": _WHOLE_NUMBER} if node.get("type") == "integer" else {})
        safe = [{"type": "string", "pattern": _TEXT_THAT_CASTS[edit.new]}, {"enum": [0, 1]}]
        return compat.Probe.of_part(node, self._root).always_fits({"anyOf": safe}), _CAST_TO[edit.new]

    def _multiply(self, node: Schema, numbers: Range | None, factor: Fraction) -> tuple[bool, Schema]:
        text = {"type": "string", "pattern": _TEXT_THAT_CASTS["Decimal"]}
        is_number = numbers is not None or compat.Probe.of_part(node, self._root).always_fits(text)
        scaled = (numbers or Range("Decimal")).times(factor)
        self.is_guess = numbers is None
        kind: Kind = "float" if scaled.kind == "int" and not scaled.always_becomes("int") else scaled.kind
        return is_number and edits.places_of(scaled.step or factor) is not None, scaled.as_schema(kind)

    def _find_failure(self, edit: ValueEdit, source: Source) -> None:
        """Note a gap. Values are tried, and shown, as the writer sends them."""
        kind = edit.new if isinstance(edit, edits.Cast) else "Decimal"
        safe = {"pattern": _TEXT_THAT_CASTS[kind]} if kind in _TEXT_THAT_CASTS else None
        for value in self._values(source.node, _LONG_FLOATS, safe):
            if (error := _failure(value, source.earlier, edit)) is None:
                continue
            if self._is_certain(source.node, value):
                self._gap("breaking", f"may be {value!r}, and {error}")
            else:
                self._gap("unproven", f"is not known never to be a value such as {value!r}, and {error}")
            return
        aim = f"become a {kind}" if isinstance(edit, edits.Cast) else "be scaled exactly"
        self._gap("unproven", f"is not known always to be a value that can {aim}")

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


def _failure(value: Any, earlier: tuple[ValueEdit, ...], edit: ValueEdit) -> CannotConvert | None:
    """Return why an edit has no result for a value. A value that an earlier edit refuses never comes this far."""
    spend(5 * (1 + len(earlier)))
    try:
        for one in earlier:
            value = edits.edited_value(one, value)
    except CannotConvert:
        return None
    try:
        edits.edited_value(edit, value)
    except CannotConvert as error:
        return error
    return None


def _as_a_decimal(node: Schema) -> Schema:
    """The default of an added Decimal field is stored as text. A conversion gives it its type again."""
    return {**node, **_CAST_TO["Decimal"]} if expressions.is_a_number(node.get("const")) else node


def _mixes(choices: list[list[Any]]) -> Iterator[tuple[Any, ...]]:
    """Each value of each input first, and then their combinations."""
    for position, values in enumerate(choices):
        for value in values:
            yield tuple(value if other == position else each[0] for other, each in enumerate(choices))
    yield from itertools.product(*choices)
