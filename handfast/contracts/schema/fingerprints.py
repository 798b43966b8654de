"""Names a validator or serializer by what it does, so that two teams' copies can be recognised as one.

Registries keep fingerprints, so a change here must leave the fingerprint of every function as it is, unless that
fingerprint differed from one process to the next.
"""

from __future__ import annotations

import ast
import functools
import hashlib
import inspect
import json
import logging
import re
import sys
from collections.abc import Callable, Iterator
from datetime import date, time, timedelta, timezone
from decimal import Decimal
from enum import Enum
from pathlib import PurePath
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any
from uuid import UUID

from handfast.contracts.schema import sources
from handfast.contracts.schema.sources import Definition, from_library, tree_of

UNSURE = "?"
"""Starts the fingerprint of a function that depends on something whose content cannot be named."""

_VALUES = (type(None), int, float, str, bytes, Decimal, date, time, timedelta, timezone, UUID, PurePath, range)
_COSMETIC = frozenset({"annotation", "returns", "decorator_list", "type_comment", "type_params", "kind", "ctx"})


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:16]


def fingerprint(function: Any) -> str:
    """Covers the function's syntax tree, and the constants and helpers that it names."""
    try:
        walk = _Walk()
        described = walk.describe(function, ())
        if walk.changed & walk.read:
            walk = _Walk(frozenset(walk.changed), str(getattr(getattr(function, "func", function), "__module__", "")))
            described = walk.describe(function, ())
        found = digest(described)
    except Exception:  # Looking into a user's objects can run their code, and a container can hold itself.
        return UNSURE
    return UNSURE + found if walk.unsure else found


def code_fingerprint(function: Any) -> str:
    """Covers only the function's own syntax tree, or the name of a class or of a library's function."""
    if isinstance(function, FunctionType) and not from_library(function):
        return digest(_body(function.__code__))
    return str(getattr(function, "__name__", type(function).__name__))


def attributes_used(function: Any, position: int) -> set[str] | None:
    """The attributes of one argument that a function touches, or None if it hands that argument on."""
    function = getattr(function, "__func__", function)
    tree = tree_of(function.__code__) if isinstance(function, FunctionType) else None
    if tree is None or not tree.args.args:
        return None
    nodes, me = list(ast.walk(tree)), tree.args.args[position].arg
    mentions = [node for node in nodes if isinstance(node, ast.Name) and node.id == me]
    uses = [node for node in nodes if isinstance(node, ast.Attribute | ast.Return) and node.value in mentions]
    return {use.attr for use in uses if isinstance(use, ast.Attribute)} if len(uses) == len(mentions) else None


def names_in(function: Any) -> list[str]:
    code = getattr(getattr(function, "func", function), "__code__", None)
    return sorted(set(_names(code))) if code else []


@functools.lru_cache(maxsize=4096)
def _names_in_tree(tree: ast.AST) -> frozenset[str]:
    parts = sources.body_of(tree) if isinstance(tree, sources.Function) else [tree]
    nodes = [node for part in parts for node in ast.walk(part) if isinstance(node, ast.Name | ast.Attribute)]
    return frozenset(node.id if isinstance(node, ast.Name) else node.attr for node in nodes)


def _names(code: CodeType) -> Iterator[str]:
    if tree := tree_of(code):
        yield from _names_in_tree(tree)
        return
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


class _Walk:
    def __init__(self, state: frozenset[str] = frozenset(), home: str = "") -> None:
        self.state = state
        """These variables are caches or counters, and are described by the value that they began with."""
        self.home = home
        """Third parties to this module fill their variables as they are imported, so those are taken as they are."""
        self.changed: set[str] = set()
        self.read: set[str] = set()
        self.unsure = False
        self.seen: dict[tuple[int, tuple[str, ...]], Any] = {}

    def describe(self, thing: Any, names: tuple[str, ...]) -> Any:
        if isinstance(thing, Enum):
            return [thing.name, self.describe(thing.value, names)]
        if isinstance(thing, _VALUES):
            return [type(thing).__name__, str(thing)]
        if isinstance(thing, re.Pattern):
            return [str(thing.pattern), thing.flags]
        if isinstance(thing, set | frozenset):
            return ["set", sorted(digest(self.describe(item, names)) for item in self._in_order(thing, names))]
        if isinstance(thing, list | tuple | dict):
            items = thing.items() if isinstance(thing, dict) else thing
            return [type(thing).__name__, [self.describe(item, names) for item in items]]
        if isinstance(thing, functools.partial):
            return self.describe((thing.func, thing.args, thing.keywords), names)
        if isinstance(thing, MethodType):
            return self.describe((thing.__func__, thing.__self__), tuple(names_in(thing.__func__)))
        return self._code(thing, names)

    def _in_order(self, items: set[Any] | frozenset[Any], names: tuple[str, ...]) -> list[Any]:
        """Order a set by its content, since code that two items share is described only for the first of them."""
        if len(items) < 2 or all(isinstance(item, _VALUES) for item in items):
            return list(items)

        def content(item: Any) -> tuple[str, str]:
            alone = _Walk(self.state, self.home)
            alone.seen = dict(self.seen)
            return digest(alone.describe(item, names)), _label(item)

        return sorted(items, key=content)

    def _variable(self, name: str, value: Any, names: tuple[str, ...], find: Callable[[], Definition | None]) -> Any:
        """Describe a variable's value, less whatever its definition shows to differ between processes."""
        if not isinstance(value, (*_VALUES, list, tuple, dict, set, re.Pattern)) and name not in self.state:
            self.read |= set() if callable(value) or isinstance(value, ModuleType) else {name}
            return self.describe(value, names)
        self.read.add(name)
        if (source := find()) is None:
            return self.describe(value, names)
        is_own = not sources.is_third_party(str(source.namespace.get("__name__")), self.home)
        if name in self.state and is_own and not inspect.isdatadescriptor(value):
            value = source.first_value(value)
        if source.is_volatile():
            self.unsure = True
            return _plain(source.expression)
        if isinstance(value, set) or not source.follows_set_order():
            return self.describe(value, names)
        if isinstance(value, list | tuple) and all(type(item) in (str, int) for item in value):
            return self.describe(type(value)(sorted(value, key=lambda item: (type(item) is str, item))), names)
        used = sorted(_names_in_tree(source.expression) & source.namespace.keys() - {name})
        return [_plain(source.expression), self._variables(source.namespace, tuple(used))]

    def _variables(self, namespace: Any, names: tuple[str, ...]) -> dict[str, Any]:
        find = functools.partial(sources.definition, namespace, "")
        return {
            name: self._variable(name, namespace[name], names, functools.partial(find, name))
            for name in names
            if name in namespace
        }

    def _code(self, thing: Any, names: tuple[str, ...]) -> Any:
        if (id(thing), names) in self.seen:
            return "again"
        self.seen[id(thing), names] = thing  # Held, so that no other object takes its id.
        if isinstance(thing, FunctionType):
            return self._function(thing)
        if isinstance(thing, type | ModuleType):
            return self._namespace(thing, names)
        if inspect.isbuiltin(thing) or inspect.ismethoddescriptor(thing):
            return [getattr(thing, "__qualname__", ""), self.describe(getattr(thing, "__self__", None), ())]
        if type(thing).__name__ in ("EncodedStr", "EncodedBytes"):
            return self.describe(thing.encoder, ("decode", "encode"))
        self.unsure |= not isinstance(thing, logging.Logger)
        return type(thing).__name__

    def _namespace(self, thing: type | ModuleType, names: tuple[str, ...]) -> Any:
        if from_library(thing):
            return thing.__name__.lstrip("_")
        if isinstance(thing, type) and issubclass(thing, Enum):
            hook = vars(thing).get("_missing_")
            return self.describe([*thing, getattr(hook, "__func__", None)], names)
        if isinstance(thing, type) and not issubclass(thing, Exception) and not hasattr(thing, "model_fields"):
            names = (*names, "__init__", "__new__") if "__init__" in vars(thing) or "__new__" in vars(thing) else names
        find = functools.partial(sources.attribute_definition, thing)
        return {
            name: self._variable(name, getattr(thing, name), names, functools.partial(find, name))
            for name in names
            if hasattr(thing, name)
        }

    def _function(self, function: FunctionType) -> Any:
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        names = tuple(names_in(function))
        find = functools.partial(sources.definition, function.__globals__, function.__qualname__.rpartition(".")[0])
        closure = {
            name: self._variable(name, _content(cell), names, functools.partial(find, name))
            for name, cell in sorted(cells.items())
        }
        if from_library(function):
            return [function.__qualname__, closure]
        if tree := tree_of(function.__code__):
            self.changed |= sources.names_changed_by(tree)
        used = self._variables(function.__globals__, names)
        defaults = self.describe((function.__defaults__, function.__kwdefaults__), names)
        return [_body(function.__code__), closure, used, defaults]


def _label(item: Any) -> str:
    if isinstance(item, tuple):
        return str([_label(part) for part in item])
    return str(item) if isinstance(item, _VALUES) else str(getattr(item, "__qualname__", ""))


def _content(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return None


def _body(code: CodeType) -> Any:
    if tree := tree_of(code):
        return _plain_function(tree)
    # Without source there is only bytecode, which one version of Python alone can be held to.
    constants = [_body(item) if isinstance(item, CodeType) else _Walk().describe(item, ()) for item in code.co_consts]
    return [sys.version_info[:2], code.co_code.hex(), code.co_names, constants]


@functools.lru_cache(maxsize=4096)
def _plain_function(tree: sources.Function) -> Any:
    body = tree.body[1:] if isinstance(tree, ast.FunctionDef) and ast.get_docstring(tree) else tree.body
    return _plain([tree.args, body])


def _plain(node: Any) -> Any:
    """`ast.dump` changes between versions of Python."""
    if isinstance(node, list):
        return [_plain(item) for item in node]
    if isinstance(node, ast.JoinedStr):
        return ["f", [_plain(part) for part in node.values if getattr(part, "value", None) != ""]]
    if not isinstance(node, ast.AST):
        return ascii(node)
    fields = {name: value for name, value in ast.iter_fields(node) if name not in _COSMETIC and value not in (None, [])}
    return [type(node).__name__, {name: _plain(value) for name, value in fields.items()}]
