"""Names a validator or serializer by what it does, so that two teams' copies can be recognised as one."""

from __future__ import annotations

import ast
import functools
import hashlib
import inspect
import json
import linecache
import logging
import re
import sys
from collections.abc import Iterator
from datetime import date, time, timedelta, timezone
from decimal import Decimal
from enum import Enum
from pathlib import PurePath
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any
from uuid import UUID

UNSURE = "?"
"""Starts the fingerprint of a function that depends on something whose content cannot be named."""

_VALUES = (type(None), int, float, str, bytes, Decimal, date, time, timedelta, timezone, UUID, PurePath, range)
_LIBRARIES = sys.stdlib_module_names | {"pydantic", "pydantic_core", "annotated_types", "email_validator"}
_COSMETIC = frozenset({"annotation", "returns", "decorator_list", "type_comment", "type_params", "kind", "ctx"})
_Function = ast.FunctionDef | ast.Lambda


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:16]


def fingerprint(function: Any) -> str:
    """Covers the function's syntax tree, and the constants and helpers that it names."""
    walk = _Walk()
    try:
        found = digest(walk.describe(function, ()))
    except Exception:  # Looking into a user's objects can run their code, and a container can hold itself.
        return UNSURE
    return UNSURE + found if walk.unsure else found


def from_library(thing: Any) -> bool:
    name = thing.__name__ if isinstance(thing, ModuleType) else getattr(thing, "__module__", None)
    return str(name).partition(".")[0] in _LIBRARIES


def attributes_used(function: Any, position: int) -> set[str] | None:
    """The attributes of one argument that a function touches, or None if it hands that argument on."""
    function = getattr(function, "__func__", function)
    tree = _tree(function.__code__) if isinstance(function, FunctionType) else None
    if tree is None or not tree.args.args:
        return None
    nodes, me = list(ast.walk(tree)), tree.args.args[position].arg
    mentions = [node for node in nodes if isinstance(node, ast.Name) and node.id == me]
    uses = [node for node in nodes if isinstance(node, ast.Attribute | ast.Return) and node.value in mentions]
    return {use.attr for use in uses if isinstance(use, ast.Attribute)} if len(uses) == len(mentions) else None


def names_in(function: Any) -> list[str]:
    code = getattr(getattr(function, "func", function), "__code__", None)
    return sorted(set(_names(code))) if code else []


def _names(code: CodeType) -> Iterator[str]:
    if tree := _tree(code):
        nodes = [
            node for part in (tree.body if isinstance(tree.body, list) else [tree.body]) for node in ast.walk(part)
        ]
        yield from (node.id for node in nodes if isinstance(node, ast.Name))
        yield from (node.attr for node in nodes if isinstance(node, ast.Attribute))
        return
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


class _Walk:
    def __init__(self) -> None:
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
            return ["set", sorted(digest(self.describe(item, names)) for item in thing)]
        if isinstance(thing, list | tuple | dict):
            items = thing.items() if isinstance(thing, dict) else thing
            return [type(thing).__name__, [self.describe(item, names) for item in items]]
        if isinstance(thing, functools.partial):
            return self.describe((thing.func, thing.args, thing.keywords), names)
        if isinstance(thing, MethodType):
            return self.describe((thing.__func__, thing.__self__), tuple(names_in(thing.__func__)))
        return self._code(thing, names)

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
        return {name: self.describe(getattr(thing, name), names) for name in names if hasattr(thing, name)}

    def _function(self, function: FunctionType) -> Any:
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        names = tuple(names_in(function))
        closure = {name: self.describe(_content(cell), names) for name, cell in sorted(cells.items())}
        if from_library(function):
            return [function.__qualname__, closure]
        used = {
            name: self.describe(function.__globals__[name], names) for name in names if name in function.__globals__
        }
        defaults = self.describe((function.__defaults__, function.__kwdefaults__), names)
        return [_body(function.__code__), closure, used, defaults]


def _content(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return None


def _body(code: CodeType) -> Any:
    if tree := _tree(code):
        body = tree.body[1:] if isinstance(tree, ast.FunctionDef) and ast.get_docstring(tree) else tree.body
        return _plain([tree.args, body])
    # Without source there is only bytecode, which one version of Python alone can be held to.
    constants = [_body(item) if isinstance(item, CodeType) else _Walk().describe(item, ()) for item in code.co_consts]
    return [sys.version_info[:2], code.co_code.hex(), code.co_names, constants]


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


def _tree(code: CodeType) -> _Function | None:
    found = _functions("".join(linecache.getlines(code.co_filename))).get((code.co_firstlineno, code.co_name), [])
    if len(found) > 1:
        spots = {(line, start) for line, _, start, end in code.co_positions() if start != end}
        found = [tree for tree in found if spots and spots <= _spots(tree)][-1:]
    return found[0] if found else None


def _spots(tree: _Function) -> set[tuple[int | None, int | None]]:
    return {(node.lineno, node.col_offset) for node in ast.walk(tree) if isinstance(node, ast.expr)}


@functools.lru_cache(maxsize=64)
def _functions(source: str) -> dict[tuple[int, str], list[_Function]]:
    found: dict[tuple[int, str], list[_Function]] = {}
    try:
        module = ast.parse(source)
    except SyntaxError:
        return found
    for node in ast.walk(module):
        if isinstance(node, ast.Lambda):
            found.setdefault((node.lineno, "<lambda>"), []).append(node)
        elif isinstance(node, ast.FunctionDef):
            first = node.decorator_list[0] if node.decorator_list else node
            found.setdefault((first.lineno, node.name), []).append(node)
    return found
