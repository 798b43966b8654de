"""This module finds the type of an expression from the schemas of its variables, and refuses types that cannot fit.

A value that may have any of several types passes if one of them fits. The rest is checked when it is evaluated.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from handfast.contracts.expressions import functions
from handfast.contracts.expressions.errors import TypeMismatch
from handfast.contracts.expressions.functions import NUMBERS, ON_TEXT, OVERLOADS
from handfast.contracts.expressions.syntax import Node, path_of
from handfast.contracts.expressions.values import FORMATS, READERS, TYPE_NAMES, kind_of, unwrap
from handfast.contracts.schema import navigation
from handfast.contracts.schema.json_schema import Schema

_JSON_TYPES = {
    "null": "null_type",
    "boolean": "bool",
    "integer": "int",
    "number": "double",
    "string": "string",
    "array": "list",
    "object": "map",
}
_SCHEMAS: dict[str, Schema] = {
    **{kind: {"type": name} for name, kind in _JSON_TYPES.items()},
    **{kind: {"type": "string", "format": name} for name, kind in FORMATS.items()},
    "bytes": {"type": "string", "format": "binary", "x-core": {"type": "bytes", "encoding": "utf8"}},
    "type": {"type": "string", "format": "type"},
}
_ANY = sorted(TYPE_NAMES)
_OTHER_KEYS = "x-other-keys"
"""This keyword marks a map whose keys need not be strings."""


def kinds_of(schema: Schema) -> list[str]:
    """Return the names of the types that a schema allows."""
    found: set[str] = set()
    for option in navigation.options(schema):
        types = {_JSON_TYPES[name] for name in navigation.kinds(option)}
        special = FORMATS.get(option.get("format", ""), "type" if option == _SCHEMAS["type"] else None)
        found |= {special} if special and types == {"string"} else types or TYPE_NAMES
    return sorted(found)


class TypeCheck:
    def __init__(self, variable: Callable[[str], Schema], not_null: frozenset[Any] = frozenset()) -> None:
        """`variable` gives a variable's schema. `not_null` has the references that a condition has shown to be set."""
        self._variable, self._not_null = variable, not_null

    def schema(self, node: Node) -> Schema:
        """Raises ExpressionError."""
        found: Schema = getattr(self, f"_{node.kind}")(node)
        if self._not_null and path_of(node) in self._not_null:
            return navigation.union([one for one in navigation.options(found) if one.get("type") != "null"])
        return found

    def _literal(self, node: Node) -> Schema:
        return _SCHEMAS[kind_of(unwrap(node.value))]

    def _name(self, node: Node) -> Schema:
        return self._variable(node.value)

    def _select(self, node: Node) -> Schema:
        holder = self._expecting(node.arguments[0], ["map"], f"has no field {node.value}")
        return navigation.field_of(holder, node.value) or {}

    def _has(self, node: Node) -> Schema:
        self._select(node)
        return _SCHEMAS["bool"]

    def _list(self, node: Node) -> Schema:
        return _list_of(navigation.union([self.schema(item) for item in node.arguments]))

    def _map(self, node: Node) -> Schema:
        keys, schemas = node.arguments[::2], [self.schema(part) for part in node.arguments]
        if all(key.kind == "literal" and type(key.value) is str for key in keys):
            return navigation.record({key.value: schema for key, schema in zip(keys, schemas[1::2], strict=True)})
        return {"type": "object", "additionalProperties": navigation.union(schemas[1::2]) or True, _OTHER_KEYS: True}

    def _macro(self, node: Node) -> Schema:
        target, variable, *expressions = node.arguments
        item = _members_of(self._expecting(target, ["list", "map"], f"cannot be the target of {node.value}"))
        inner = TypeCheck(lambda name: item if name == variable.value else self._variable(name))
        if node.value != "map" or len(expressions) == 2:
            inner._condition(expressions[0])
            inner = inner._knowing(expressions[0], True)
        if node.value in ("map", "filter"):
            return _list_of(inner.schema(expressions[-1] if node.value == "map" else variable))
        return _SCHEMAS["bool"]

    def _call(self, node: Node) -> Schema:
        name, arguments = node.value, node.arguments
        if name == "?:":
            test, then, otherwise = arguments
            self._condition(test)
            branches = self._knowing(test, True).schema(then), self._knowing(test, False).schema(otherwise)
            return navigation.union([option for branch in branches for option in navigation.options(branch)])
        if name in ("&&", "||"):
            for argument in arguments:
                self._condition(argument)
            return _SCHEMAS["bool"]
        schemas = list(map(self.schema, arguments))
        if name == "dyn" and len(arguments) == 1:
            return {}
        if name == "[]":
            return _indexed(schemas[0], arguments[1], kinds_of(schemas[1]))
        if name in ("==", "!=", "in"):
            _check_comparison(name, arguments, schemas)
            return _SCHEMAS["bool"]
        return _result_of(name, arguments, schemas)

    def _condition(self, node: Node) -> None:
        self._expecting(node, ["bool"], "is neither true nor false")

    def _expecting(self, node: Node, wanted: Sequence[str], otherwise: str) -> Schema:
        if set(kinds := kinds_of(schema := self.schema(node))).isdisjoint(wanted):
            raise TypeMismatch(f"a value of type {_named(kinds)} {otherwise}")
        return schema

    def _knowing(self, test: Node, outcome: bool) -> TypeCheck:
        return TypeCheck(self._variable, self._not_null | _set_if(test, outcome))


def _set_if(test: Node, outcome: bool) -> frozenset[Any]:
    """Return the references that are not null if a condition has this outcome."""
    if (test.kind, test.value) == ("call", "&&" if outcome else "||"):
        return _set_if(test.arguments[0], outcome) | _set_if(test.arguments[1], outcome)
    if (test.kind, test.value) == ("call", "!=" if outcome else "==") and any(map(_is_null, test.arguments)):
        return frozenset(filter(None, map(path_of, test.arguments)))
    return frozenset()


def _is_null(node: Node) -> bool:
    return node.kind == "literal" and node.value is None


def _list_of(items: Schema) -> Schema:
    return {"type": "array", "items": items}


def _members_of(collection: Schema) -> Schema:
    """Return the schema of a list's items, or of a map's keys."""
    members = []
    for option in navigation.options(collection):
        if (kinds := kinds_of(option)) == ["list"]:
            members += navigation.options(navigation.items_of(option))
        elif "map" in kinds:
            is_json = kinds == ["map"] and _OTHER_KEYS not in option
            members.append(option.get("propertyNames", {}) | _SCHEMAS["string"] if is_json else {})
    return navigation.union(members)


def _indexed(collection: Schema, key: Node, key_kinds: list[str]) -> Schema:
    found = []
    for option in navigation.options(collection):
        kinds = kinds_of(option)
        if "list" in kinds and not set(key_kinds).isdisjoint(NUMBERS):
            found.append(navigation.items_of(option))
        elif "map" in kinds and _may_be_a_key(key_kinds, option):
            field = navigation.field_of(option, key.value) if key.kind == "literal" else _values_of(option)
            found.append(field or {})
    if not found:
        raise functions.mismatch("[]", [_named(kinds_of(collection)), _named(key_kinds)])
    return navigation.union(found)


def _values_of(holder: Schema) -> Schema:
    others = holder.get("additionalProperties")
    rest = [others if isinstance(others, dict) else {}] if others or "properties" not in holder else []
    return navigation.union([*holder.get("properties", {}).values(), *rest])


def _may_be_a_key(kinds: list[str], holder: Schema) -> bool:
    """The keys of a JSON object are text, even if its model declares a dict[int, ...]."""
    return (
        kinds_of(holder) != ["map"]
        or _OTHER_KEYS in holder
        or any(kind == "string" or kind in READERS for kind in kinds)
    )


def _check_comparison(name: str, arguments: Sequence[Node], schemas: Sequence[Schema]) -> None:
    (one, other), (kinds, others) = arguments, map(kinds_of, schemas)
    described = [_named(kinds), _named(others)]
    if name == "in":
        options = navigation.options(schemas[1])
        if any("map" in kinds_of(option) and _may_be_a_key(kinds, option) for option in options):
            return
        others = kinds_of(_members_of(schemas[1])) if "list" in others else []
        described[1] = f"list of {_named(others)}" if others else described[1]
    kinds, others = _as_read(one, kinds, others), _as_read(other, others, kinds)
    for kind, its in itertools.product(kinds, others):
        if (kind == its != "null_type") or (kind in NUMBERS and its in NUMBERS):
            return
    if ["null_type"] not in (kinds, others) or not others:
        raise functions.mismatch(name, described)


def _as_read(node: Node, kinds: list[str], beside: Sequence[str]) -> list[str]:
    """Return the types of an operand. A quoted Decimal or time that stands beside one is read as one."""
    literals = node.arguments if node.kind == "list" else [node]
    if not all(one.kind == "literal" and type(one.value) is str for one in literals):
        return kinds
    return kinds + [kind for kind in beside if all(_reads_as(kind, one.value) for one in literals)]


def _reads_as(kind: str, text: str) -> bool:
    try:
        READERS[kind](text)
    except (KeyError, ValueError):
        return False
    return True


def _result_of(name: str, arguments: Sequence[Node], schemas: Sequence[Schema]) -> Schema:
    declared = list(map(kinds_of, schemas))
    readings = [declared]
    if len(arguments) == 2 and name != "+":
        (one, other), (kinds, others) = arguments, declared
        readings.append([_as_read(one, kinds, others), _as_read(other, others, kinds)])
    # Text that is being put together, as in 'Total: ' + amount, takes a Decimal or a time as it is written.
    is_text = name == "+" and any(
        kinds == ["string"]
        and (
            (node.kind == "literal" and not functions.is_a_number(node.value))
            or (node.kind, node.value) == ("call", "+")
        )
        for node, kinds in zip(arguments, declared, strict=True)
    )
    if is_text or name in ON_TEXT:
        readings.append([["string" if kind in READERS else kind for kind in kinds] for kinds in declared])
    for reading in readings if len(arguments) <= 2 else ():
        keys = ((name, *kinds) for kinds in itertools.product(*reading))
        if results := sorted({OVERLOADS[key].result for key in keys if key in OVERLOADS}):
            if results == ["list"]:
                return _list_of(navigation.union([navigation.items_of(schema) for schema in schemas]))
            is_unknown = _ANY in declared and (len(results) > 1 or name == "+")
            return {} if is_unknown else navigation.union([_SCHEMAS[result] for result in results])
    raise functions.mismatch(name, list(map(_named, declared)))


def _named(kinds: Sequence[str]) -> str:
    return "any" if kinds == _ANY else " or ".join(kind for kind in kinds if kind != "null_type") or "null"
