"""Expressions, in CEL. A contract can carry one as data, and it can do nothing but compute a value.

This package is the one place that knows the language, so an expression means the same in a flow, in `when=` and in
`Compute`. docs/expressions.md describes it, and docs/architecture.md says why no CEL library is used.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from handfast.contracts.expressions.checking import TypeCheck, kinds_of
from handfast.contracts.expressions.errors import ExpressionError, TypeMismatch
from handfast.contracts.expressions.evaluation import Evaluation
from handfast.contracts.expressions.functions import is_a_number
from handfast.contracts.expressions.syntax import Node, parse, path_of, paths_in
from handfast.contracts.expressions.values import tagged, untagged
from handfast.contracts.expressions.values import unwrap as meaning_of
from handfast.contracts.expressions.variables import typing_for
from handfast.contracts.schema.json_schema import Schema

__all__ = [
    "ExpressionError",
    "TypeMismatch",
    "evaluate",
    "is_a_number",
    "kinds_of",
    "meaning_of",
    "plain_path",
    "possible_texts",
    "references",
    "schema_of",
    "tagged",
    "typing_for",
    "untagged",
    "variables_of",
]


def evaluate(expression: str, variable: Callable[[str], Any]) -> Any:
    """Return an expression's value. `variable` gives values that went through `typing_for`, or raises KeyError."""
    return Evaluation(variable).result(parse(expression))


def schema_of(expression: str, variable: Callable[[str], Schema]) -> Schema:
    """Return the schema of an expression's value, from its variables' schemas, which must have no references."""
    return TypeCheck(variable).schema(parse(expression))


@functools.lru_cache(maxsize=10_000)
def references(expression: str) -> tuple[tuple[str, ...], ...]:
    """Return the dotted paths that an expression reads."""
    return tuple(dict.fromkeys(paths_in(parse(expression))))


def variables_of(expression: str) -> set[str]:
    return {path[0] for path in references(expression)}


@functools.lru_cache(maxsize=10_000)
def plain_path(expression: str) -> tuple[str, ...] | None:
    """Return the names in an expression that is only a reference, such as `input.amount`, and otherwise None."""
    return path_of(parse(expression))


def possible_texts(expression: str) -> list[str] | None:
    """Return every value of an expression that only chooses among quoted texts, and otherwise None."""
    ends = _ends(parse(expression))
    return (
        [end.value for end in ends] if all(end.kind == "literal" and type(end.value) is str for end in ends) else None
    )


def _ends(node: Node) -> list[Node]:
    if (node.kind, node.value) == ("call", "?:"):
        return _ends(node.arguments[1]) + _ends(node.arguments[2])
    return [node]
