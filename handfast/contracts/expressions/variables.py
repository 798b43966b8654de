"""This module gives JSON the types that its schema declares, so that an expression sees a Decimal and not its text."""

from __future__ import annotations

import contextlib
import functools
import json
from collections.abc import Callable
from decimal import Decimal
from typing import Any

from pydantic_core import SchemaValidator

from handfast.contracts import jsontext
from handfast.contracts.expressions.values import FORMATS, READERS, Whole, typed, wrap
from handfast.contracts.schema import documents, leaves, navigation
from handfast.contracts.schema.json_schema import NOT_FINITE, Schema, is_bytes, resolve

Convert = Callable[[Any], Any]

_LAX = {
    "integer": SchemaValidator({"type": "int"}).validate_python,
    "boolean": SchemaValidator({"type": "bool"}).validate_python,
}


def typing_for(schema: Schema, *, lax: bool = False) -> Convert:
    """Return a function that gives plain JSON its types. A part that does not fit its schema stays as it is.

    With `lax`, a part in another form that Pydantic reads, such as "3" for an integer, is put in the schema's form.
    """
    return _typing(json.dumps(schema), lax)


@functools.lru_cache(maxsize=2000)
def _typing(schema: str, lax: bool) -> Convert:
    root = json.loads(schema)
    return _Builder(root, lax).convert(root) or (lambda value: value)


class _Builder:
    """This class builds one function for each part of a schema, or None for a part that has nothing to convert."""

    def __init__(self, root: Schema, lax: bool) -> None:
        self._root, self._lax = root, lax
        self._definitions: dict[str, Convert | None] = {}

    def convert(self, node: Any) -> Convert | None:
        if not isinstance(node, dict):
            return None
        if isinstance(reference := node.get("$ref"), str):
            return self._referred(reference, resolve(node, self._root))
        if kind := FORMATS.get(str(node.get("format"))):
            return functools.partial(self._formatted, kind, node)
        if (options := navigation.options(node)) != [node]:
            return self._union(options)
        if len(parts := node.get("allOf") or []) == 1 and "type" not in node:
            return self.convert(parts[0])
        scalars = {"number": self._number, "integer": self._integer}
        if node.get("type") in scalars or (self._lax and node.get("type") == "boolean"):
            return scalars.get(node["type"]) or functools.partial(_converted, _LAX["boolean"])
        return self._array(node) if node.get("type") == "array" else self._object(node)

    def _referred(self, reference: str, target: Schema) -> Convert | None:
        if reference not in self._definitions:
            # A definition that refers to itself finds this stand-in while it is being built.
            self._definitions[reference] = lambda value: built(value) if built else value
            self._definitions[reference] = built = None if "$ref" in target else self.convert(target)
        return self._definitions[reference]

    def _formatted(self, kind: str, node: Schema, value: Any) -> Any:
        with contextlib.suppress(ValueError):
            if kind == "bytes":
                is_plain = is_bytes(node) or "x-core" not in node
                return typed(value, READERS[kind](value) if is_plain else leaves.read(node, value))
            if type(value) is str:
                return typed(value, READERS[kind](value))
            if self._lax and type(value) in (int, float, Decimal):
                return wrap(READERS[kind](str(value) if kind == "decimal" else float(value)))
        return value

    def _number(self, value: Any) -> Any:
        if type(value) is str and value in NOT_FINITE:
            return wrap(float(value))
        if type(value) is str and self._lax:
            value = _converted(jsontext.number, value)
        if type(value) is Decimal and jsontext.is_a_float(value):
            return float(value)
        return Whole(value) if type(value) is int or (type(value) is bool and self._lax) else value

    def _integer(self, value: Any) -> Any:
        if type(value) is int or not (self._lax or type(value) in (float, Decimal)):
            return value
        return _converted(_LAX["integer"], Decimal(repr(value)) if type(value) is float else value)

    def _array(self, node: Schema) -> Convert | None:
        first, rest = list(map(self.convert, node.get("prefixItems", ()))), self.convert(node.get("items"))

        def convert(value: Any) -> Any:
            if type(value) is not list:
                return value
            start = [one(item) if one else item for one, item in zip(first, value, strict=False)]
            return start + (list(map(rest, value[len(first) :])) if rest else value[len(first) :])

        return convert if rest or any(first) else None

    def _object(self, node: Schema) -> Convert | None:
        fields = {key: self.convert(field) for key, field in node.get("properties", {}).items()}
        others, keys = self.convert(node.get("additionalProperties")), self.convert(node.get("propertyNames"))

        def convert(value: Any) -> Any:
            if type(value) is not dict:
                return value
            if keys:
                value = {keys(key): item for key, item in value.items()}
            return {key: one(item) if (one := fields.get(key, others)) else item for key, item in value.items()}

        return convert if others or keys or any(fields.values()) else None

    def _union(self, options: list[Schema]) -> Convert | None:
        options = [option for option in options if option.get("type") != "null"]
        converts = list(map(self.convert, options))
        if len(options) == 1 or not any(converts):
            return converts[0] if converts else None
        members = [_Member(option, self._root, one) for option, one in zip(options, converts, strict=True)]
        return functools.partial(self._as_a_member, members)

    def _as_a_member(self, members: list[_Member], value: Any) -> Any:
        """Choose a union's member as Pydantic does: one that needs no conversion, or the one with most fields."""
        if fitting := [member for member in members if member.fits(value)]:
            if type(value) is dict:
                return max(fitting, key=lambda member: len(member.fields & value.keys())).convert(value)
            converted = [member.convert(value) for member in fitting]
            return value if any(one is value for one in converted) and type(value) is not list else converted[0]
        for member in members if self._lax else ():
            if member.fits(converted_value := member.convert(value)):
                return converted_value
        return value


class _Member:
    def __init__(self, node: Schema, root: Schema, convert: Convert | None) -> None:
        self._schema = {**node, "$defs": root.get("$defs", {})}
        self.convert: Convert = convert or (lambda value: value)
        self.fields = set(resolve(node, root).get("properties", ()))

    @functools.cached_property
    def _is_valid(self) -> Callable[[Any], bool]:
        return documents.validator(self._schema).is_valid

    def fits(self, value: Any) -> bool:
        try:
            return self._is_valid(value)
        except ValueError:  # The validator takes only plain JSON, and a part of this value has been given its type.
            return self._is_valid(jsontext.loads(jsontext.dumps(value)))


def _converted(convert: Convert, value: Any) -> Any:
    try:
        return convert(value)
    except ValueError:
        return value
