"""Pydantic's scalar types as stored schemas, and back again as validators."""

from __future__ import annotations

import functools
import json
import math
import re
from collections.abc import Mapping
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from typing import Any

from pydantic import TypeAdapter
from pydantic_core import SchemaValidator, to_jsonable_python

from handfast.contracts import jsontext

Json = dict[str, Any]

BOUNDS = {"ge": "minimum", "gt": "exclusiveMinimum", "le": "maximum", "lt": "exclusiveMaximum"}
NUMBER_KEYWORDS = {**BOUNDS, "multiple_of": "multipleOf"}
LENGTHS = {"min_length": "minLength", "max_length": "maxLength"}
FORMATS = {
    "datetime": "date-time",
    "date": "date",
    "time": "time",
    "timedelta": "duration",
    "uuid": "uuid",
    "url": "uri",
    "multi-host-url": "multi-host-uri",
    "bytes": "binary",
    "decimal": "decimal",
    "fraction": "fraction",
    "complex": "complex",
}
_ORDERED = {"datetime": datetime, "date": date, "time": time, "timedelta": timedelta, "decimal": Decimal}
_PLAIN = {"null": "none", "boolean": "bool", "integer": "int", "number": "float", "string": "str"}
_NOT_LIMITS = frozenset({"metadata", "serialization", "ref", "strict", "microseconds_precision"})


def number(core: Mapping[str, Any], config: Mapping[str, Any], writing: bool) -> Json:
    node: Json = {"type": "integer" if core["type"] == "int" else "number"}
    for name, keyword in NUMBER_KEYWORDS.items():
        if (limit := core.get(name)) is not None and math.isfinite(limit):
            node[keyword] = limit if isinstance(limit, int | float) else float(limit)
    if core["type"] != "float":
        return node
    if not core.get("allow_inf_nan", config.get("allow_inf_nan", True)):
        node["x-finite"] = True
    elif writing and config.get("ser_json_inf_nan") == "strings" and not core.get("strict", config.get("strict")):
        node["x-non-finite"] = True
    return node


def text(core: Mapping[str, Any], config: Mapping[str, Any]) -> Json:
    node: Json = {"type": "string"}
    for name, keyword in LENGTHS.items():
        if (limit := core.get(name, config.get(f"str_{name}"))) is not None:
            node[keyword] = limit
    if core.get("strip_whitespace", config.get("str_strip_whitespace")):
        node["x-strip"] = True
    if core.get("coerce_numbers_to_str", config.get("coerce_numbers_to_str")):
        node["x-open"] = True
    for case in ("lower", "upper"):
        if core.get(f"to_{case}", config.get(f"str_to_{case}")):
            node["x-case"] = case
    pattern = core.get("pattern")
    if isinstance(pattern, re.Pattern):
        flags = "".join(letter for letter in "aimsx" if pattern.flags & getattr(re, letter.upper()))
        node["x-python-pattern"] = f"(?{flags}){pattern.pattern}" if flags else pattern.pattern
    elif pattern is not None:
        python = core.get("regex_engine", config.get("regex_engine")) == "python-re"
        node["x-python-pattern" if python else "pattern"] = pattern
    if "x-python-pattern" in node and not node["x-python-pattern"].startswith("(?"):
        node["pattern"] = node["x-python-pattern"]
    if core.get("ascii_only"):
        node["allOf"] = [{"type": "string", "pattern": "^[\\x00-\\x7f]*$"}]
    return node


def formatted(core: Mapping[str, Any], config: Mapping[str, Any], writing: bool) -> Json:
    """A type that travels as text. `x-core` holds the limits for which JSON Schema has no words."""
    kind = core["type"]
    limits = {
        key: to_jsonable_python(value) for key, value in core.items() if key not in _NOT_LIMITS and value is not None
    }
    node: Json = {"type": "string", "format": FORMATS[kind], "x-core": limits}
    if kind == "bytes":
        limits["encoding"] = config.get("ser_json_bytes" if writing else "val_json_bytes", "utf8")
    elif kind == "decimal":
        if core.get("allow_inf_nan", config.get("allow_inf_nan")):
            limits["allow_inf_nan"] = True
        if not writing:
            node["anyOf"] = [{**number(core, config, writing), "type": "number"}, {"type": node.pop("type")}]
    elif kind in _ORDERED and _as_number(kind, config):
        return {**({"type": "number"} if writing else node), "x-serializer": config.get("ser_json_temporal", "seconds")}
    return node


def _as_number(kind: str, config: Mapping[str, Any]) -> bool:
    seconds = kind == "timedelta" and config.get("ser_json_timedelta") == "float"
    return seconds or config.get("ser_json_temporal", "iso8601") != "iso8601"


def limit_of(limits: Mapping[str, Any], name: str) -> Any:
    """A stored bound as a value of its own type."""
    kind = _ORDERED.get(limits["type"])
    return limits[name] if kind is None else _adapter(kind).validate_python(limits[name])


@functools.cache
def _adapter(kind: type) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


def is_leaf(node: Mapping[str, Any]) -> bool:
    return "x-core" in node or "enum" in node or "const" in node or str(node.get("type")) in _PLAIN


def core_of(node: Mapping[str, Any]) -> Json:
    """The core schema that a stored scalar was made from."""
    strict = {"strict": True} if node.get("x-strict") else {}
    if limits := node.get("x-core"):
        core = {key: limit_of(limits, key) if key in NUMBER_KEYWORDS else value for key, value in limits.items()}
        core.pop("encoding", None)
        return core | strict
    if "x-enum" in node:
        return _enum(node["enum"], node["x-enum"]) | strict
    if "enum" in node or "const" in node:
        return {"type": "literal", "expected": node["enum"] if "enum" in node else [node["const"]]}
    names = {**NUMBER_KEYWORDS, **LENGTHS, "pattern": "pattern", "strip_whitespace": "x-strip"}
    core = {"type": _PLAIN[node["type"]], **{name: node[key] for name, key in names.items() if key in node}}
    if "x-python-pattern" in node:
        core |= {"pattern": node["x-python-pattern"], "regex_engine": "python-re"}
    return core | strict | ({"allow_inf_nan": False} if node.get("x-finite") else {})


def _enum(values: list[Any], base: str) -> Json:
    make: Any = Enum
    mixin = {"str": str, "int": int, "float": float}.get(base)
    cls = make("Stored", {f"m{index}": value for index, value in enumerate(values)}, type=mixin)
    return {"type": "enum", "cls": cls, "members": list(cls), **({"sub_type": base} if mixin else {})}


def reads(node: Mapping[str, Any], value: Any) -> bool:
    """Whether Pydantic itself takes this value for a stored scalar."""
    try:
        read(node, value)
    except (ValueError, ArithmeticError):
        return False
    return True


def read(node: Mapping[str, Any], value: Any) -> Any:
    """Return what Pydantic makes of a JSON value for a stored scalar. Raises ValueError."""
    stored = json.dumps({key: item for key, item in node.items() if key != "$defs"})
    return _validator(stored).validate_json(jsontext.dumps(value))


@functools.lru_cache(maxsize=1024)
def _validator(stored: str) -> SchemaValidator:
    node = json.loads(stored)
    return SchemaValidator(core_of(node), {"val_json_bytes": node.get("x-core", {}).get("encoding", "utf8")})
