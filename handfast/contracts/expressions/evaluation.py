"""This module evaluates a syntax tree, within a limit on the work that it may do."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from handfast.contracts.expressions import functions
from handfast.contracts.expressions.errors import ExpressionError, TooCostly, TypeMismatch
from handfast.contracts.expressions.functions import NUMBERS
from handfast.contracts.expressions.syntax import Node
from handfast.contracts.expressions.values import WRAPPERS, TypeName, kind_of, unwrap

MOST_STEPS = 2_000_000
"""A step is one node of a macro's expression for one item, one item of a list or a map, or 64 characters."""
_CHARACTERS_IN_A_STEP = 64
_STEPS_OF_A_PATTERN = 20


class Evaluation:
    """This class evaluates one expression once. `variable` gives a variable's value, or raises KeyError."""

    def __init__(self, variable: Callable[[str], Any]) -> None:
        self._variable, self._steps = variable, MOST_STEPS
        self._bound: dict[str, Any] = {}

    def result(self, node: Node) -> Any:
        return self._as_json(self._value(node))

    def _spend(self, steps: int) -> None:
        self._steps -= steps
        if self._steps < 0:
            raise TooCostly(f"it takes more than {MOST_STEPS:,} steps. Compute this in an agent instead")

    def _as_json(self, value: Any) -> Any:
        """Copy a result, and pay for its size, since it may hold one list many times."""
        kind = type(value)
        if isinstance(value, str):
            self._spend(len(value) // _CHARACTERS_IN_A_STEP)
            return str(value) if kind is TypeName else value
        if kind is list:
            self._spend(len(value))
            return [self._as_json(item) for item in value]
        if kind in WRAPPERS or not isinstance(value, Mapping):
            return value
        self._spend(len(value))
        copy = {_as_key(key): self._as_json(item) for key, item in value.items()}
        if len(copy) < len(value):
            raise ExpressionError("two keys of a map are the same as text, and JSON has only text for keys")
        return copy

    def _value(self, node: Node) -> Any:
        return _BY_KIND[node.kind](self, node)

    def _literal(self, node: Node) -> Any:
        return node.value

    def _name(self, node: Node) -> Any:
        try:
            return self._bound[node.value] if node.value in self._bound else self._variable(node.value)
        except KeyError:
            raise ExpressionError(f"there is no variable {node.value}") from None

    def _select(self, node: Node) -> Any:
        holder = self._holder(node)
        if node.value not in holder:
            raise ExpressionError(f"there is no field {node.value}")
        return holder[node.value]

    def _has(self, node: Node) -> bool:
        return node.value in self._holder(node)

    def _holder(self, node: Node) -> Any:
        holder = self._value(node.arguments[0])
        if type(holder) is not dict and (kind := kind_of(unwrap(holder))) != "map":
            raise TypeMismatch(f"a value of type {kind.removesuffix('_type')} has no field {node.value}")
        return holder

    def _list(self, node: Node) -> list[Any]:
        return list(map(self._value, node.arguments))

    def _map(self, node: Node) -> dict[Any, Any]:
        parts = self._list(node)
        if any(not isinstance(key, str | int) for key in parts[::2]):
            raise TypeMismatch("a map's key must be a string, an int or a bool")
        if 2 * len(built := dict(zip(parts[::2], parts[1::2], strict=True))) < len(parts):
            raise ExpressionError("a map has the same key twice")
        return built

    def _call(self, node: Node) -> Any:
        name = node.value
        if name == "?:":
            return self._value(node.arguments[1 if self._truth(node.arguments[0]) else 2])
        if name in ("&&", "||"):
            return self._any(node.arguments, name == "||")
        arguments = list(map(self._value, node.arguments))
        if special := _OPERATORS.get(name):
            return special(self, *arguments)
        if name == "dyn" and len(arguments) == 1:
            return arguments[0]
        if name != "size":
            self._pay_for(name, arguments)
        return functions.call(name, *arguments)

    def _pay_for(self, name: str, arguments: list[Any]) -> None:
        for argument in arguments:
            if isinstance(meaning := unwrap(argument), str | bytes):
                self._spend(len(meaning) // _CHARACTERS_IN_A_STEP + _STEPS_OF_A_PATTERN * (name == "matches"))
            elif type(meaning) is list:
                self._spend(len(meaning))

    def _truth(self, node: Node) -> bool:
        if type(value := self._value(node)) is not bool:
            raise TypeMismatch(
                f"a value of type {kind_of(unwrap(value)).removesuffix('_type')} is neither true nor false"
            )
        return value

    def _any(self, conditions: Iterable[Node], decisive: bool) -> bool:
        """Return `decisive` if any condition has that value, even if another has an error, as CEL specifies."""
        failure = None
        for condition in conditions:
            try:
                if self._truth(condition) is decisive:
                    return decisive
            except TooCostly:
                raise
            except ExpressionError as error:
                failure = failure or error
        if failure:
            raise failure
        return not decisive

    def _equal(self, one: Any, other: Any) -> bool:
        one, other = unwrap(one), unwrap(other)
        if type(one) is not type(other):
            one, other = functions.alike(one, other)
        kind, others = kind_of(one), kind_of(other)
        if kind != others and not (kind in NUMBERS and others in NUMBERS):
            return False
        if kind in ("list", "map"):
            self._spend(len(one) if len(one) == len(other) else 0)
            if len(one) != len(other) or kind == "list":
                return len(one) == len(other) and all(map(self._equal, one, other))
            return all(key in other and self._equal(item, other[key]) for key, item in one.items())
        if kind in ("string", "bytes"):
            self._spend(min(len(one), len(other)) // _CHARACTERS_IN_A_STEP)
        one, other = functions.comparable(one, other)
        return bool(one == other)

    def _unequal(self, one: Any, other: Any) -> bool:
        return not self._equal(one, other)

    def _contains(self, item: Any, collection: Any) -> bool:
        if type(collection) is list:
            self._spend(len(collection))
            return any(map(functools.partial(self._equal, item), collection))
        if kind_of(unwrap(collection)) != "map" or isinstance(item, list | Mapping):
            raise functions.mismatch("in", [kind_of(unwrap(item)), kind_of(unwrap(collection))])
        return item in collection

    def _index(self, collection: Any, key: Any) -> Any:
        kinds = [kind_of(unwrap(collection)), kind_of(unwrap(key))]
        if kinds[0] == "list" and kinds[1] in NUMBERS:
            if not (0 <= float(key := unwrap(key)) < len(collection) and key == int(key)):
                raise ExpressionError(f"there is no item {key} in a list of {len(collection):,}")
            return collection[int(key)]
        if kinds[0] != "map" or kinds[1] in ("list", "map"):
            raise functions.mismatch("[]", kinds)
        if key not in collection:
            raise ExpressionError(f"there is no key {key!r:.80}")
        return collection[key]

    def _macro(self, node: Node) -> Any:
        """The variable is bound to each item of a list, or to each key of a map, in order."""
        collection, name = self._value(node.arguments[0]), node.arguments[1].value
        if (kind := kind_of(unwrap(collection))) not in ("list", "map"):
            raise TypeMismatch(
                f"{node.value} takes a list or a map, and not a value of type {kind.removesuffix('_type')}"
            )
        outer, self._bound = self._bound, self._bound.copy()
        try:
            return self._over(node.value, self._each(collection, name, node.size - node.arguments[0].size), node)
        finally:
            self._bound = outer

    def _each(self, collection: Iterable[Any], name: str, steps: int) -> Iterator[Any]:
        for item in collection:
            self._spend(steps)
            self._bound[name] = item
            yield item

    def _over(self, macro: str, items: Iterator[Any], node: Node) -> Any:
        first, last = node.arguments[2], node.arguments[-1]
        if macro in ("all", "exists"):
            return self._any((first for _ in items), macro == "exists")
        if macro == "map" and len(node.arguments) == 3:
            return [self._value(last) for _ in items]
        chosen = [self._value(last) if macro == "map" else item for item in items if self._truth(first)]
        return len(chosen) == 1 if macro == "exists_one" else chosen


def _as_key(key: Any) -> str:
    return str(key).lower() if isinstance(key, bool) else key if isinstance(key, str) else str(key)


_BY_KIND: dict[str, Callable[[Evaluation, Node], Any]] = {
    "literal": Evaluation._literal,
    "name": Evaluation._name,
    "select": Evaluation._select,
    "has": Evaluation._has,
    "call": Evaluation._call,
    "macro": Evaluation._macro,
    "list": Evaluation._list,
    "map": Evaluation._map,
}
_OPERATORS: dict[str, Callable[..., Any]] = {
    "==": Evaluation._equal,
    "!=": Evaluation._unequal,
    "in": Evaluation._contains,
    "[]": Evaluation._index,
}
