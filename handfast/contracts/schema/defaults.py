"""This module writes a field's default down for a stored schema, in a form that is the same in every process."""

from __future__ import annotations

import ast
import dataclasses
from collections import deque
from collections.abc import Mapping
from enum import Enum
from types import FunctionType
from typing import Any

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from handfast.contracts.schema import sources
from handfast.contracts.schema.fingerprints import code_fingerprint, digest
from handfast.contracts.schema.leaves import Json

_EMPTY = (list, dict, set, frozenset, tuple, deque)


def described_default(core: Mapping[str, Any], cls: type | None, name: str, *, may_be_left_out: bool) -> Json:
    """Return the keywords for the default of a class's field.

    `x-factory` is a list of the one value that a default factory makes, or else a name for the code that makes it.
    """
    if "default" not in core:
        factory = core.get("default_factory")
        is_of_interest = factory is not None and (may_be_left_out or factory not in _EMPTY)
        return {"x-factory": _made_by(factory)} if is_of_interest else {}
    value = core["default"]
    source = None if cls is None or _is_plain(value) else sources.attribute_definition(cls, name)
    if (source and (source.is_volatile() or source.follows_set_order())) or _has_volatile_fields(value):
        return {"x-factory": digest(ast.unparse(source.expression)) if source else type(value).__name__}
    try:
        return {"default": to_jsonable_python(in_order(value), inf_nan_mode="strings")}
    except ValueError:
        return {}


def examples_of(cls: type | None, name: str) -> Json:
    """Return a field's examples if they hold a set, which Pydantic has written down in this process's order."""
    examples = getattr(getattr(cls, "__pydantic_fields__", {}).get(name), "examples", None)
    return {"examples": to_jsonable_python(in_order(examples))} if _holds_a_set(examples) else {}


def _is_plain(value: Any) -> bool:
    return value is None or isinstance(value, bool | Enum)


def _made_by(factory: Any) -> list[Any] | str:
    tree = sources.tree_of(factory.__code__) if isinstance(factory, FunctionType) else None
    last = sources.body_of(tree)[-1] if tree and len(sources.body_of(tree)) == 1 else None
    result = last.value if isinstance(last, ast.Return) else last
    try:
        if factory in (int, float, str, bool, *_EMPTY):
            return [in_order(factory())]
        if isinstance(result, ast.expr):
            return [to_jsonable_python(in_order(ast.literal_eval(result)), inf_nan_mode="strings")]
    except (ValueError, TypeError):
        pass
    return code_fingerprint(factory)


def _has_volatile_fields(value: Any) -> bool:
    """Whether a default holds a model that has filled a field of its own from the clock or from chance."""
    if isinstance(value, dict | list | tuple):
        return any(map(_has_volatile_fields, value.values() if isinstance(value, dict) else value))
    if not isinstance(value, BaseModel):
        return False
    unset = [field for name, field in type(value).model_fields.items() if name not in value.model_fields_set]
    is_volatile = any(field.default_factory and sources.is_volatile_function(field.default_factory) for field in unset)
    return is_volatile or _has_volatile_fields(vars(value))


def in_order(value: Any) -> Any:
    """Return a value with each of its sets as a sorted list, since a set has another order in each process."""
    if isinstance(value, BaseModel):
        return in_order(value.model_dump(by_alias=True, warnings=False))
    if dataclasses.is_dataclass(value) and _holds_a_set(value):
        return {field.name: in_order(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, dict):
        return {key: in_order(item) for key, item in value.items()}
    if isinstance(value, set | frozenset):
        return sorted(map(in_order, value), key=repr)
    return [in_order(item) for item in value] if isinstance(value, list | tuple | deque) else value


def _holds_a_set(value: Any) -> bool:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    if isinstance(value, dict | list | tuple | BaseModel):
        inner = vars(value) if isinstance(value, BaseModel) else value
        return any(map(_holds_a_set, inner.values() if isinstance(inner, dict) else inner))
    return isinstance(value, set | frozenset) and len(value) > 1
