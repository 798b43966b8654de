"""This module rewrites Pydantic's core schemas, and makes the copies of a schema that read large documents.

Pydantic keeps an error for each bad item, and each error holds its whole path. So a few megabytes of bad items would
take gigabytes to refuse. The copy that `failing_fast` returns accepts the same documents and gives the same values, but
the number of its errors depends on the schema and not on the document.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any

from pydantic_core import PydanticCustomError, ValidationError, core_schema

from handfast.contracts.exceptions import MOST_PROBLEMS_SHOWN

Core = dict[str, Any]

CONTAINERS = frozenset({"list", "tuple", "set", "frozenset", "deque", "dict", "frozendict", "ordered-dict", "counter"})
REFUSED = object()
"""This stands in for a value that is not valid."""

_NOT_SCHEMAS = frozenset({"metadata", "serialization", "default", "config", "expected", "members"})
_WITH_FIELDS = frozenset({"model-fields", "typed-dict", "dataclass-args"})
_SCALARS = frozenset(
    {"none", "bool", "int", "float", "decimal", "str", "bytes", "literal", "uuid", "url"}
    | {"date", "time", "datetime", "timedelta"}
)


def rewritten(node: Any, rewrite: Callable[[Core, Core, Mapping[str, Any]], Any], config: Any = None) -> Any:
    """Return a copy of a core schema. `rewrite` is given each part's copy, its original, and its model's settings."""
    if isinstance(node, list | tuple):
        return type(node)(rewritten(item, rewrite, config) for item in node)
    if not isinstance(node, dict):
        return node
    if not isinstance(node.get("type"), str):
        return {key: rewritten(item, rewrite, config) for key, item in node.items()}
    config = node.get("config", config) or {}
    copy = {key: item if key in _NOT_SCHEMAS else rewritten(item, rewrite, config) for key, item in node.items()}
    return rewrite(copy, node, config)


def failing_fast(schema: Core, config: Any = None) -> Core:
    """Return a copy of a schema in which each collection stops at its first bad item."""
    copy: Core = rewritten(schema, _stopping_early, config)
    if definitions := copy.get("definitions"):
        references = {one["ref"]: _references_in(one) for one in definitions}
        copy["definitions"] = [_with_one_error_for_a_branch(one, references) for one in definitions]
    return copy


def without_errors(schema: Core) -> Any:
    """Return a copy of a schema that gives REFUSED for a document that is not valid.

    Pydantic copies a whole JSON object into the error for each field that the object lacks. So in this copy a required
    field has a default that is not valid, and the error is about that default.
    """
    definitions = {one["ref"]: one for one in schema.get("definitions", ())}

    def with_a_bad_default(node: Core, *_: object) -> Core:
        is_typed_dict_field = node["type"] == "typed-dict-field" and node.get("required")
        is_field = is_typed_dict_field or (
            node["type"] in ("model-field", "dataclass-field") and node.get("init", True)
        )
        if not (is_field and _takes_only_its_type(node["schema"], definitions)):
            return node
        default = core_schema.with_default_schema(node["schema"], default=REFUSED, validate_default=True)
        return node | {"schema": default} | ({"required": False} if is_typed_dict_field else {})

    return _or_refused(rewritten(schema, with_a_bad_default))


def _takes_only_its_type(node: Any, definitions: dict[str, Core]) -> bool:
    """Return whether a schema is sure to refuse REFUSED before any of the user's code sees it."""
    if isinstance(node, tuple):  # A union's member may come with a label.
        node = node[0]
    match node["type"]:
        case "definition-ref":
            others = {name: one for name, one in definitions.items() if name != node["schema_ref"]}
            return node["schema_ref"] in definitions and _takes_only_its_type(definitions[node["schema_ref"]], others)
        case "nullable" | "function-after" | "custom-error" | "model":
            return not node.get("custom_init") and _takes_only_its_type(node["schema"], definitions)
        case "chain":
            return _takes_only_its_type(node["steps"][0], definitions)
        case "union":
            return all(_takes_only_its_type(member, definitions) for member in node["choices"])
        case kind:
            return kind in _SCALARS or kind in CONTAINERS or kind in _WITH_FIELDS


def _stopping_early(node: Core, _: Core, config: Mapping[str, Any]) -> Any:
    if node["type"] in CONTAINERS:
        return node | {"fail_fast": True}
    if node["type"] not in _WITH_FIELDS:
        return node
    # Pydantic cannot stop at the first bad extra key. So it is told to keep them all, and they are refused afterwards.
    extras = node.get("extra_behavior") or config.get("extra_fields_behavior")
    error: str | PydanticCustomError
    if extras == "forbid":
        error, marked = "extra_forbidden", core_schema.no_info_plain_validator_function(lambda _: REFUSED)
    elif extras == "allow" and node.get("extras_schema", {"type": "any"})["type"] != "any":
        error = PydanticCustomError("extra_type", "Input does not have the type that extra fields must have")
        marked = _or_refused(node["extras_schema"])
    else:
        return node
    check = functools.partial(_without_refused_keys, node["type"], error, extras == "forbid")
    reference = node.pop("ref", None)
    node |= {"extra_behavior": "allow", "extras_schema": marked}
    return core_schema.no_info_after_validator_function(check, node, ref=reference)


def _or_refused(schema: Core) -> Any:
    """Return a schema that gives REFUSED where this one would raise errors."""
    return core_schema.with_default_schema(schema, default=REFUSED, on_error="default", validate_default=False)


def _without_refused_keys(kind: str, error: str | PydanticCustomError, is_closed: bool, read: Any) -> Any:
    """`read` is a dictionary for a TypedDict, and otherwise the tuple from which Pydantic builds an instance."""
    values = read if kind == "typed-dict" else read[1 if kind == "model-fields" else 0]
    refused = (key for key, value in values.items() if value is REFUSED)
    if keys := list(itertools.islice(refused, MOST_PROBLEMS_SHOWN)):
        errors: Any = [{"type": error, "loc": (key,), "input": None} for key in keys]
        raise ValidationError.from_exception_data("extra keys", errors)
    return (read[0], None, read[2]) if is_closed and kind == "model-fields" else read


def _references_in(definition: Core) -> list[str]:
    found: list[str] = []

    def note(node: Core, *_: object) -> None:
        if node["type"] == "definition-ref":
            found.append(node["schema_ref"])

    rewritten(definition, note)
    return found


def _with_one_error_for_a_branch(definition: Core, references: dict[str, list[str]]) -> Any:
    """A type that holds itself in two places, as a binary tree does, could have an error at each of its nodes."""
    own = definition["ref"]
    if len(branches := [name for name in references[own] if own in _reachable(name, references)]) < 2:
        return definition

    def summed_up(node: Core, *_: object) -> Any:
        if node["type"] != "definition-ref" or node["schema_ref"] not in branches:
            return node
        return core_schema.custom_error_schema(
            node, "branch", custom_error_message="Input or a part of it is not valid"
        )

    return rewritten(definition, summed_up)


def _reachable(start: str, references: dict[str, list[str]]) -> set[str]:
    found, waiting = {start}, [start]
    while waiting:
        new = set(references.get(waiting.pop(), ())) - found
        found |= new
        waiting += new
    return found
