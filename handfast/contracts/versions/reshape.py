"""What edits do to a writer's schema: the result describes every message that `edits.convert` can make of its own."""

from __future__ import annotations

import itertools
import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from handfast.contracts import expressions, jsontext
from handfast.contracts.schema.json_schema import Schema, resolve
from handfast.contracts.schema.navigation import inlined, json_type, options
from handfast.contracts.schema.samples import samples, values_of
from handfast.contracts.versions import edits
from handfast.contracts.versions.edits import EACH, CannotConvert, Edit, Path, path_text

_MOST_TRIALS = 400
_WHOLE_NUMBER = r"^-?(0|[1-9][0-9]*)$"
_CAST_TO: dict[str, Schema] = {
    "int": {"type": "integer"},
    "float": {"type": "number"},
    "bool": {"type": "boolean"},
    "str": {"type": "string"},
    "Decimal": {"type": "string", "format": "decimal"},
}


class Gap(NamedTuple):
    """A place where an edit has, or may have, no result."""

    verdict: Literal["breaking", "unproven"]
    path: str
    message: str


@dataclass
class Reshaped:
    schema: Schema
    gaps: list[Gap] = field(default_factory=list)
    guessed: list[str] = field(default_factory=list)
    """The paths whose schema allows more than a cast or an expression can give, so that a break there may be none."""
    idle: list[Edit] = field(default_factory=list)
    """The edits that found no field to work on."""


def reshape(schema: Schema, todo: Sequence[Edit]) -> Reshaped:
    result = Reshaped(schema)
    for edit in todo:
        editor = _Editor(result)
        edited = editor.apply(edit)
        result.schema = {**edited, **{key: schema[key] for key in ("$defs", "x-pydantic") if key in schema}}
        if not editor.found:
            result.idle.append(edit)
    return result


def values_at(schema: Schema, path: Path) -> list[Any]:
    """The values that are listed for a field."""
    nodes = members(schema, schema)
    for key in path:
        inner = [node.get("items") if key == EACH else node.get("properties", {}).get(key) for node in nodes]
        nodes = [member for node in inner for member in members(node, schema)]
    return [value for node in nodes for value in values_of(node) or ()]


def members(node: Any, root: Schema) -> list[Schema]:
    """A union's members with their references followed, or the node alone."""
    node = resolve(node, root) if isinstance(node, dict) else {}
    union = node.get("anyOf") or node.get("oneOf")
    if not union and isinstance(node.get("type"), list):
        union = [{**node, "type": one} for one in node["type"]]
    return [member for part in union for member in members(part, root)] if union else [node]


def _union(parts: list[Schema]) -> Schema:
    return parts[0] if len(parts) == 1 else {"anyOf": parts}


def _is_object(node: Schema) -> bool:
    return node.get("type") == "object" or "properties" in node


def _with(holder: Schema, key: str, node: Schema | None, always: bool = False) -> Schema:
    """The object with one field replaced, or without it. What its model's validators ensured no longer holds."""
    properties = {name: value for name, value in holder.get("properties", {}).items() if name != key}
    required = [name for name in holder.get("required", ()) if name != key]
    if node is not None:
        properties[key] = node
    kept = {name: value for name, value in holder.items() if name in ("type", "additionalProperties")}
    return {**kept, "properties": properties, "required": required + [key] * (always and node is not None)}


class _Editor:
    def __init__(self, result: Reshaped) -> None:
        self._result, self._root = result, result.schema
        self.found = False

    def apply(self, edit: Edit) -> Schema:
        match edit:
            case edits.Relocate():
                return self._in_objects(edit.scope, lambda holder: self._relocate(holder, edit))
            case edits.Fill():
                return self._in_objects(edit.path[:-1], lambda holder: self._fill(holder, edit))
            case edits.Drop():
                return self._in_objects(edit.path[:-1], lambda holder: self._take(holder, edit.path[-1:])[0])
            case edits.Cast():
                return self._in_values(edit.path, lambda node: self._cast(node, edit))
            case edits.Translate():
                return self._in_values(edit.path, lambda node: self._translate(node, edit))
            case edits.Evaluate():
                return self._in_objects(edit.path, lambda holder: self._evaluate(holder, edit))

    def _at(self, node: Any, path: Path, change: Callable[[Schema], Schema]) -> Schema:
        return _union(
            [self._inside(member, path, change) if path else change(member) for member in members(node, self._root)]
        )

    def _inside(self, node: Schema, path: Path, change: Callable[[Schema], Schema]) -> Schema:
        key, rest = path[0], path[1:]
        if key == EACH and node.get("type") == "array":
            edited = {name: value for name, value in node.items() if name in ("type", "minItems", "maxItems")}
            items = _union([*node.get("prefixItems", ()), node.get("items", {})])
            return {**edited, "items": self._at(items, rest, change)}
        if key in node.get("properties", ()):
            return _with(node, key, self._at(node["properties"][key], rest, change), key in node.get("required", ()))
        if isinstance(other := node.get("additionalProperties"), dict) and other:
            return _with(node, key, self._at(other, rest, change))
        return node

    def _in_objects(self, path: Path, change: Callable[[Schema], Schema]) -> Schema:
        return self._at(self._root, path, lambda node: change(node) if _is_object(node) else node)

    def _in_values(self, path: Path, change: Callable[[Schema], Schema]) -> Schema:
        def found(node: Schema) -> Schema:
            self.found = True
            return change(node)

        return self._at(self._root, path, found)

    def _take(self, holder: Schema, path: Path) -> tuple[Schema, list[Schema], bool]:
        """The object without the field, the field's schemas, and whether it was always there."""
        key = path[0]
        node, always = holder.get("properties", {}).get(key), key in holder.get("required", ())
        if node is None and holder.get("additionalProperties"):
            node = holder["additionalProperties"] if isinstance(holder["additionalProperties"], dict) else {}
        if node is None:
            return holder, [], False
        if len(path) == 1:
            self.found = True
            return _with(holder, key, None), [node], always
        left: list[Schema] = []
        taken: list[Schema] = []
        stays = always
        for member in members(node, self._root):
            rest, found, sure = self._take(member, path[1:]) if _is_object(member) else (member, [], False)
            taken, always = taken + found, always and sure
            if not (sure and not rest["properties"] and not rest.get("additionalProperties")):
                left.append(rest)
            stays = stays and not (found and not rest["required"])
        return _with(holder, key, _union(left) if left else None, stays), taken, always

    def _put(self, holder: Schema, path: Path, node: Schema, always: bool) -> Schema:
        key = path[0]
        old, was_sure = holder.get("properties", {}).get(key), key in holder.get("required", ())
        before = [] if old is None else members(old, self._root)
        if len(path) == 1:
            return _with(holder, key, _union([node] + ([] if always else before)), always or was_sure)
        parts = [self._put(member, path[1:], node, always) for member in before if _is_object(member)]
        others = [member for member in before if not _is_object(member)]
        if others or not was_sure:
            parts.append(self._put({"type": "object"}, path[1:], node, True))
        return _with(holder, key, _union(parts + ([] if always else others)), always or was_sure)

    def _relocate(self, holder: Schema, edit: edits.Relocate) -> Schema:
        depth = len(edit.scope)
        rest, taken, always = self._take(holder, edit.source[depth:])
        source, target = path_text(edit.source), path_text(edit.path)
        self._result.guessed += [target for guessed in self._result.guessed if guessed == source]
        return self._put(rest, edit.path[depth:], _union(taken), always) if taken else holder

    def _fill(self, holder: Schema, edit: edits.Fill) -> Schema:
        self.found, key = True, edit.path[-1]
        _, there, always = self._take(holder, (key,))
        return holder if always else _with(holder, key, _union([*there, {"const": edit.value}]), True)

    def _translate(self, node: Schema, edit: edits.Translate) -> Schema:
        if (values := values_of(node)) is not None:
            return {"enum": [edit(value) for value in values]}
        kinds = {"integer", "number"} if node.get("type") in ("integer", "number") else {node.get("type")}
        became = [new for old, new in edit.pairs if json_type(old) in kinds or "type" not in node]
        if became and "string" not in kinds:
            self._result.guessed.append(path_text(edit.path))
        return _union([node, {"enum": became}]) if became else node

    def _cast(self, node: Schema, edit: edits.Cast) -> Schema:
        path, kind = path_text(edit.path), node.get("type")
        finite = values_of(node)
        for value in samples(node, self._root) if finite is None else finite:
            try:
                edits.cast(value, edit.old, edit.new)
            except CannotConvert as error:
                self._gap("breaking", path, f"{path} may be {value!r}, and {error}")
                break
        else:
            if finite is not None:
                return {"enum": json.loads(jsontext.dumps([edits.cast(value, edit.old, edit.new) for value in finite]))}
            if not _always_casts(node, edit):
                self._gap("unproven", path, f"{path} is not known always to be a value that can become a {edit.new}")
        if edit.new == "list":
            return {"type": "array", "items": node, "minItems": 1, "maxItems": 1}
        if edit.old == "list":
            return node["items"] if isinstance(node.get("items"), dict) else {}
        if (kind, edit.new) == ("integer", "float"):
            return node
        self._result.guessed.append(path)
        return (
            {"type": "string", "pattern": _WHOLE_NUMBER}
            if (kind, edit.new) == ("integer", "str")
            else _CAST_TO[edit.new]
        )

    def _evaluate(self, holder: Schema, edit: edits.Evaluate) -> Schema:
        self.found, edited = True, holder
        for name, expression in edit.fields:
            edited = _with(edited, name, self._results(holder, path_text((*edit.path, name)), expression), True)
        return edited

    def _results(self, holder: Schema, path: str, expression: str) -> Schema:
        """Check the expression's types, and try it on every mix of its inputs' types and edge values."""
        names, properties = sorted(expressions.variables_of(expression)), holder.get("properties", {})
        if missing := [name for name in names if name not in properties]:
            self._gap("breaking", path, f"{path} is computed from {missing[0]}, which is not sent")
            return {}
        nodes = [
            members(properties[name], self._root) + [{"type": "null"}] * (name not in holder.get("required", ()))
            for name in names
        ]
        if any(node.get("format") == "decimal" for union in nodes for node in union):
            nodes = [list(map(_as_a_decimal, union)) for union in nodes]
        schemas = {name: inlined(_union(union), self._root) for name, union in zip(names, nodes, strict=True)}
        try:
            declared = expressions.schema_of(expression, schemas.__getitem__)
        except expressions.ExpressionError as error:
            self._gap("breaking", path, f"{path} cannot be computed: {expression} has no value ({error})")
            return {}
        choices = [[value for node in union for value in samples(node, self._root)] for union in nodes]
        with_types, results = expressions.typing_for({"properties": schemas}), []
        for given in itertools.islice(_mixes(choices), _MOST_TRIALS):
            try:
                result = edits.computed(expression, with_types(inputs := dict(zip(names, given, strict=True))))
                results.append(json.loads(jsontext.dumps(result)))
            except CannotConvert as error:
                self._gap("breaking", path, f"{path} cannot be computed from {inputs}: {error}")
                return {}
        if len(results) < _MOST_TRIALS and all(values_of(node) is not None for union in nodes for node in union):
            return {"enum": results}
        if any(not node.get("type") and values_of(node) is None for union in nodes for node in union):
            self._gap("unproven", path, f"{path} is computed from a field that may have any type")
        self._result.guessed.append(path)
        if texts := expressions.possible_texts(expression):
            return {"enum": texts}
        if all("type" in option for option in options(declared)):
            return _union([{key: one[key] for key in ("type", "format") if key in one} for one in options(declared)])
        return _union([{"type": kind} for kind in sorted(set(map(json_type, results)))])

    def _gap(self, verdict: Literal["breaking", "unproven"], path: str, message: str) -> None:
        self._result.gaps.append(Gap(verdict, path, message))


def _as_a_decimal(node: Schema) -> Schema:
    """The default of an added Decimal field is stored as text. A conversion gives it its type again."""
    return {**node, **_CAST_TO["Decimal"]} if expressions.is_a_number(node.get("const")) else node


def _always_casts(node: Schema, edit: edits.Cast) -> bool:
    kind = node.get("type")
    if edit.old == "list":
        return node.get("minItems") == node.get("maxItems") == 1
    if edit.new in ("list", "str"):
        return True
    digits = re.fullmatch(
        r"\^(-\?)?(\[0-9\]|\[1-9\]\[0-9\])(\+|\*(?<=9\]\[0-9\]\*)|\{[1-9][0-9]?(,[0-9]{1,2})?\})\$",
        node.get("pattern", ""),
    )
    whole = (
        kind == "integer" or node.get("multipleOf") == 1 or digits is not None or node.get("pattern") == _WHOLE_NUMBER
    )
    if edit.new == "float":
        return kind in ("integer", "number")
    return edit.new != "bool" and (
        whole or (edit.new == "Decimal" and (kind == "number" or node.get("format") == "decimal"))
    )


def _mixes(choices: list[list[Any]]) -> Iterator[tuple[Any, ...]]:
    """Each value of each input first, and then their combinations."""
    for position, values in enumerate(choices):
        for value in values:
            yield tuple(value if other == position else each[0] for other, each in enumerate(choices))
    yield from itertools.product(*choices)
