"""What edits do to a writer's schema: the result describes every message that `edits.convert` can make of its own."""

from __future__ import annotations

import contextlib
import copy
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from handfast.contracts import compat, expressions, jsontext
from handfast.contracts.schema.budget import TooLarge, limit, spend
from handfast.contracts.schema.json_schema import Schema, resolve
from handfast.contracts.schema.navigation import is_open_model, json_type
from handfast.contracts.schema.samples import values_of
from handfast.contracts.versions import edits
from handfast.contracts.versions.edits import EACH, CannotConvert, Edit, Path, ValueEdit, path_text
from handfast.contracts.versions.trials import Gap, Source, Trial, one_of

STEPS_TO_RESHAPE = 300_000
_CODE = ("x-validators", "x-serializer", "x-guarded")


@dataclass
class Reshaped:
    schema: Schema
    gaps: list[Gap] = field(default_factory=list)
    idle: list[Edit] = field(default_factory=list)
    """The edits that found no field to work on."""
    is_complete: bool = True
    """If not, the work ran out at the last gap, and the schema is as it was before that edit."""


def reshape(schema: Schema, todo: Sequence[Edit]) -> Reshaped:
    result, sources = Reshaped(schema), dict[str, Source]()
    with limit(STEPS_TO_RESHAPE):
        for edit in todo:
            editor = _Editor(result, edit, sources)
            try:
                edited = editor.apply()
            except (TooLarge, RecursionError):
                path = path_text(edit.path)
                message = f"{path or 'The message'} was not checked, because its conversion is too large to follow"
                result.gaps.append(Gap("unproven", path, message))
                result.is_complete = False
                break
            result.schema = {**edited, **{key: schema[key] for key in ("$defs", "x-pydantic") if key in schema}}
            if not editor.found and not isinstance(edit, edits.Settle):
                result.idle.append(edit)
    return result


def values_at(schema: Schema, path: Path) -> list[Any]:
    """The values that are listed for a field."""
    return [value for node in nodes_at(schema, path) for value in values_of(node) or ()]


def nodes_at(schema: Schema, path: Path) -> list[Schema]:
    """Return the members of a field's type, or none if there is no such field. A model's untyped extra is not one."""
    nodes = members(schema, schema)
    for key in path:
        inner = [found for node in nodes for found in _under(node, key) if found]
        nodes = members({"anyOf": inner}, schema) if inner else []
    return nodes


def _under(node: Schema, key: str) -> list[Any]:
    if key == EACH:
        found = [*node.get("prefixItems", ()), node.get("items")]
    else:
        found = [node.get("properties", {}).get(key, None if is_open_model(node) else node.get("additionalProperties"))]
    return [True if one == {} else one for one in found]


def members(node: Any, root: Schema) -> list[Schema]:
    """A union's members with their references followed, or the node alone."""
    return [member for member, _ in _members(node, root)]


def _members(top: Any, root: Schema) -> list[tuple[Schema, bool]]:
    """Return each member once, and whether the writer's code has a say in it by way of a union or a reference."""
    found, seen, pending = [], {}, [(top, False)]
    while pending:
        spend()
        given, has_code = pending.pop()
        node = resolve(given, root) if isinstance(given, dict) else {}
        if id(node) in seen:
            continue
        seen[id(node)] = node
        has_code = has_code or (isinstance(given, dict) and given is not node and _has_code(given))
        union = node.get("anyOf") or node.get("oneOf")
        if not union and isinstance(node.get("type"), list):
            union = [{**node, "type": one} for one in node["type"]]
        if union:
            pending += [(part, has_code or _has_code(node)) for part in reversed(union)]
        else:
            found.append((node, has_code))
    return found


def _has_code(node: Schema) -> bool:
    return any(word in node for word in _CODE)


def _guarded(node: Schema, has_code: bool) -> Schema:
    """Note that the writer's code, which an edited node no longer lists, may keep some values from being sent."""
    return {**node, "x-guarded": True} if has_code else node


def _guessed(node: Schema, root: Schema) -> Schema:
    """Note that a node allows more than an edit can give, so a later edit's failure on one of them proves nothing."""
    return one_of([{**member, "x-guess": True} for member in members(node, root)])


def _may_allow_more(node: Schema) -> bool:
    return "x-guess" in node or ("x-source" in node and values_of(node) is None)


def _is_object(node: Schema) -> bool:
    return node.get("type") == "object" or "properties" in node


def _with(holder: Schema, key: str, node: Schema | None, always: bool = False) -> Schema:
    """The object with one field replaced, or without it. What its model's validators ensured no longer holds."""
    properties = {name: value for name, value in holder.get("properties", {}).items() if name != key}
    required = [name for name in holder.get("required", ()) if name != key]
    if node is not None:
        properties[key] = node
    spend(1 + len(properties) // 10)
    kept = {name: value for name, value in holder.items() if name in ("type", "additionalProperties", "x-mapping")}
    if "properties" not in holder:
        kept["x-mapping"] = True
    edited = {**kept, "properties": properties, "required": required + [key] * (always and node is not None)}
    return _guarded(edited, _has_code(holder))


class _Editor:
    def __init__(self, result: Reshaped, edit: Edit, sources: dict[str, Source]) -> None:
        self._result, self._root, self._edit, self._sources = result, result.schema, edit, sources
        self._place: Path = ()
        """This is the path of the nodes that the edit changes."""
        self._is_guarded = False
        """The writer's code has a say in a node around the one that is being changed."""
        self.found = False

    def apply(self) -> Schema:
        match edit := self._edit:
            case edits.Relocate():
                return self._in_objects(edit.scope, lambda holder: self._relocate(holder, edit))
            case edits.Fill():
                return self._in_objects(edit.path[:-1], lambda holder: self._fill(holder, edit))
            case edits.Drop():
                return self._in_objects(edit.path[:-1], lambda holder: self._take(holder, edit.path[-1:])[0])
            case edits.Cast() | edits.Translate() | edits.Multiply() | edits.Settle():
                self._place = edit.path
                return self._at(self._root, edit.path, lambda node: self._value(node, edit))
            case edits.Evaluate():
                return self._in_objects(edit.path, lambda holder: self._evaluate(holder, edit))

    def _at(self, node: Any, path: Path, change: Callable[[Schema], Schema]) -> Schema:
        parts, was_guarded = [], self._is_guarded
        for member, has_code in _members(node, self._root):
            spend(5)
            self._is_guarded = was_guarded or has_code or _has_code(member)
            edited = self._inside(member, path, change) if path else change(member)
            parts.append(_guarded(edited, has_code or (edited is not member and _has_code(member))))
        self._is_guarded = was_guarded
        return one_of(parts)

    def _inside(self, node: Schema, path: Path, change: Callable[[Schema], Schema]) -> Schema:
        key, rest = path[0], path[1:]
        if key == EACH and node.get("type") == "array":
            edited = {name: value for name, value in node.items() if name in ("type", "minItems", "maxItems")}
            first = node.get("prefixItems", [])
            is_tuple = first and node.get("maxItems") == len(first)
            return {
                **edited,
                "items": self._at(one_of(first if is_tuple else [*first, node.get("items", {})]), rest, change),
            }
        if key in node.get("properties", ()):
            before, always = node["properties"][key], key in node.get("required", ())
            after = {name: value for name, value in self._at(before, rest, change).items() if name != "default"}
            return _with(node, key, after | self._default(before, self._place[: len(self._place) - len(rest)]), always)
        if isinstance(other := node.get("additionalProperties"), dict) and other:
            return _with(node, key, self._at(other, rest, change))
        return node

    def _default(self, node: Any, path: Path) -> Schema:
        """Edit a field's default as its value would be, since the writer means that by leaving the field out."""
        if not isinstance(node, dict):
            return {}
        made = node.get("x-factory")
        if "default" not in node and not isinstance(made, list):
            return {"x-factory": made} if made else {}
        event = copy.deepcopy(made[0] if made else node["default"])
        for key in reversed(path):
            event = [event] if key == EACH else {key: event}
        with contextlib.suppress(CannotConvert, LookupError):
            edits.apply(self._edit, event)
            for key in path:
                event = event[0 if key == EACH else key]
            value = json.loads(jsontext.dumps(event))
            return {"x-factory": [value]} if made else {"default": value}
        return {"x-factory": "a default that the conversion refuses"}

    def _in_objects(self, path: Path, change: Callable[[Schema], Schema]) -> Schema:
        self._place = path
        return self._at(self._root, path, lambda node: change(node) if _is_object(node) else node)

    def _value(self, node: Schema, edit: ValueEdit) -> Schema:
        """Edit one member of a field's type. `x-source` in the result is the name under which its source is kept."""
        self.found, path = True, path_text(edit.path)
        source = self._sources.get(node.get("x-source", ""), Source(node))
        if isinstance(edit, edits.Translate):
            result = self._translate(node, edit)
        else:
            is_guess = "x-guess" in source.node
            result = self._tried(path, is_guess, lambda trial: trial.edit(node, edit, source))
        self._sources[name := f"{len(self._sources)}: {edit}"] = Source(source.node, (*source.earlier, edit))
        parts = _members(result, self._root)
        return one_of([_guarded({**part, "x-source": name}, has_code) for part, has_code in parts])

    def _tried(self, path: str, is_guarded: bool, change: Callable[[Trial], Schema]) -> Schema:
        trial = Trial(self._root, path, is_guarded=is_guarded or self._is_guarded)
        result = change(trial)
        if not any(gap.path == path and gap.verdict == "breaking" for gap in self._result.gaps):
            self._result.gaps += trial.gaps
        return _guessed(result, self._root) if trial.is_guess else result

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
        return _with(holder, key, one_of(left) if left else None, stays), taken, always

    def _put(self, holder: Schema, path: Path, node: Schema, always: bool) -> Schema:
        key = path[0]
        old, was_sure = holder.get("properties", {}).get(key), key in holder.get("required", ())
        before = [] if old is None else members(old, self._root)
        if len(path) == 1:
            return _with(holder, key, one_of([node] + ([] if always else before)), always or was_sure)
        parts = [self._put(member, path[1:], node, always) for member in before if _is_object(member)]
        others = [member for member in before if not _is_object(member)]
        if others or not was_sure:
            parts.append(self._put({"type": "object"}, path[1:], node, True))
        return _with(holder, key, one_of(parts + ([] if always else others)), always or was_sure)

    def _relocate(self, holder: Schema, edit: edits.Relocate) -> Schema:
        depth = len(edit.scope)
        rest, taken, always = self._take(holder, edit.source[depth:])
        return self._put(rest, edit.path[depth:], one_of(taken), always) if taken else holder

    def _fill(self, holder: Schema, edit: edits.Fill) -> Schema:
        self.found, key = True, edit.path[-1]
        if is_open_model(holder) and "x-pydantic" in self._root and key not in holder["properties"]:
            return _with(holder, key, {"const": edit.value}, True)
        _, there, always = self._take(holder, (key,))
        return holder if always else _with(holder, key, one_of([*there, {"const": edit.value}]), True)

    def _translate(self, node: Schema, edit: edits.Translate) -> Schema:
        if (values := values_of(node)) is not None:
            spend(len(values) * (1 + len(edit.pairs) // 20))
            return {"enum": [edit(value) for value in values]} | {key: node[key] for key in node.keys() & {"x-names"}}
        kinds = {"integer", "number"} if node.get("type") in ("integer", "number") else {node.get("type")}
        may_send = compat.Probe.of_part(node, self._root).may_send
        became = [new for old, new in edit.pairs if (json_type(old) in kinds or "type" not in node) and may_send(old)]
        return one_of([{**node, "x-guess": True}, {"enum": became}]) if became else node

    def _evaluate(self, holder: Schema, edit: edits.Evaluate) -> Schema:
        self.found, edited = True, holder
        for name, expression in edit.fields:
            edited = _with(edited, name, self._results(holder, edit.path, name, expression), True)
        return edited

    def _results(self, holder: Schema, scope: Path, target: str, expression: str) -> Schema:
        path, properties = path_text((*scope, target)), holder.get("properties", {})
        names = sorted(expressions.variables_of(expression))
        if missing := [name for name in names if name not in properties]:
            self._result.gaps.append(Gap("breaking", path, f"{path} is computed from {missing[0]}, which is not sent"))
            return {}
        inputs = {
            name: [_guarded(*member) for member in _members(properties[name], self._root)]
            + [{"type": "null"}] * (name not in holder.get("required", ()))
            for name in names
        }
        is_guess = any(_may_allow_more(node) for union in inputs.values() for node in union)
        has_code = any(_has_code(node) for union in inputs.values() for node in union)
        return _guarded(self._tried(path, is_guess, lambda trial: trial.evaluate(expression, inputs)), has_code)
