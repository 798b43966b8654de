"""This module reads the source of a user's code, to tell which of its values differ from one process to the next.

Such a value comes from the clock, from chance or from the order of a set, or is a cache that fills as the program runs.
It must stay out of a stored schema, whose digest has to be the same in every process.
"""

from __future__ import annotations

import ast
import builtins
import contextlib
import copy
import functools
import inspect
import linecache
import re
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, NamedTuple

Function = ast.FunctionDef | ast.Lambda

_LIBRARIES = sys.stdlib_module_names | {"pydantic", "pydantic_core", "annotated_types", "email_validator"}
_VOLATILE = re.compile(
    r"now|utcnow|today|time|time_ns|monotonic|perf_counter|uuid[1467]|token_(hex|bytes|urlsafe)|urandom|getpid"
    r"|random|randint|randrange|randbytes|getrandbits|uniform|choice|mkdtemp"
)
_KEEP_ORDER = frozenset({"list", "tuple", "enumerate", "map", "filter", "zip", "join", "fromkeys", "iter", "str"})
_IGNORE_ORDER = frozenset({"sorted", "len", "min", "max", "sum", "any", "all", "set", "frozenset"})
_MUTATORS = frozenset(
    {"add", "append", "clear", "discard", "extend", "insert", "pop", "popitem", "remove", "setdefault", "update"}
)
_MOST_HOPS = 4


def from_library(thing: Any) -> bool:
    name = thing.__name__ if isinstance(thing, ModuleType) else getattr(thing, "__module__", None)
    return str(name).partition(".")[0] in _LIBRARIES


def is_third_party(module: str, home: str) -> bool:
    """Whether a module belongs to an installed distribution, and to another package than the module `home`."""
    package = module.partition(".")[0]
    return package != home.partition(".")[0] and _is_installed(package)


@functools.cache
def _is_installed(package: str) -> bool:
    folders = getattr(sys.modules.get(package), "__path__", ())
    return any(any(Path(folder).parent.glob("*.dist-info")) for folder in folders)


class Definition(NamedTuple):
    """This is the expression that gave a name its value, with the globals in which it was evaluated."""

    expression: ast.expr
    namespace: Mapping[str, Any]
    is_alone: bool = True
    """No other statement beside the definition mentions the name."""

    def is_volatile(self) -> bool:
        """Whether the value comes from the clock or from chance."""
        return any(_calls_volatile(one.expression, one.namespace) for one in self._with_sources(_MOST_HOPS))

    def follows_set_order(self, hops: int = _MOST_HOPS) -> bool:
        """Whether the value was made by going through a set, whose order depends on the process."""
        node = self.expression
        if isinstance(node, ast.Name):
            source = definition(self.namespace, "", node.id) if hops else None
            return source is not None and source.follows_set_order(hops - 1)
        if isinstance(node, ast.Set | ast.SetComp | ast.Compare | ast.Lambda) or _callee(node) in _IGNORE_ORDER:
            return False
        if any(self._is_unordered(one) for one in _iterated(node)):
            return True
        return any(self._replace(expression=part).follows_set_order(hops) for part in _parts(node))

    def first_value(self, present: Any) -> Any:
        """Return what a cache or a counter held before any code ran, or its present value if that is not plain."""
        if not self.is_alone:
            return present
        with contextlib.suppress(ValueError, TypeError):
            return ast.literal_eval(self.expression)
        if isinstance(present, dict | set | list) and self._makes_an_empty(type(present)):
            present = copy.copy(present)
            present.clear()
        return present

    def _makes_an_empty(self, container: type) -> bool:
        """Whether the expression is a call such as `set()` or `defaultdict(list)`."""
        node = self.expression
        if not isinstance(node, ast.Call) or node.keywords or _value_of(node.func, self.namespace) is not container:
            return False
        return all(isinstance(_value_of(argument, self.namespace), type) for argument in node.args)

    def _with_sources(self, hops: int) -> Iterator[Definition]:
        yield self
        names = {node.id for node in _evaluated(self.expression) if isinstance(node, ast.Name)}
        for name in sorted(names) if hops else ():
            if source := definition(self.namespace, "", name):
                yield from source._with_sources(hops - 1)

    def _is_unordered(self, node: ast.expr) -> bool:
        if isinstance(node, ast.BinOp):
            return self._is_unordered(node.left) or self._is_unordered(node.right)
        if isinstance(node, ast.SetComp) or _callee(node) in ("set", "frozenset"):
            return True
        if isinstance(node, ast.Set):
            if any(isinstance(item, ast.Starred) for item in node.elts):
                return True
            value: Any = {item.value if isinstance(item, ast.Constant) else item for item in node.elts}
        else:
            value = _value_of(node, self.namespace)
        # Integers are their own hashes, so a set of them has the same order in every process.
        return isinstance(value, set | frozenset) and len(value) > 1 and not all(type(one) is int for one in value)


def definition(namespace: Mapping[str, Any], scope: str, name: str, hops: int = _MOST_HOPS) -> Definition | None:
    """Find where a module assigns a name. `scope` is the qualified name of a class or a function's locals, or empty."""
    file = namespace.get("__file__")
    statements = _module(file).mentions.get((scope, name), []) if isinstance(file, str) else []
    for statement in statements:
        if isinstance(statement, ast.Assign | ast.AnnAssign) and statement.value:
            targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
            if any(isinstance(target, ast.Name) and target.id == name for target in targets):
                return Definition(statement.value, namespace, len(statements) == 1)
        if isinstance(statement, ast.ImportFrom) and hops and (module := _imported(statement, namespace)):
            original = next(one.name for one in statement.names if (one.asname or one.name) == name)
            return definition(vars(module), "", original, hops - 1)
    return None


def attribute_definition(owner: type | ModuleType, name: str) -> Definition | None:
    """Find where a module, a class or one of its bases assigns an attribute."""
    if isinstance(owner, ModuleType):
        return definition(vars(owner), "", name)
    for cls in owner.__mro__:
        module = None if from_library(cls) else sys.modules.get(cls.__module__)
        if module and (found := definition(vars(module), cls.__qualname__, name)):
            return found
    return None


def is_volatile_function(function: Any, hops: int = 2) -> bool:
    """Whether a function reads the clock or makes a random value, or returns what such a function gives it."""
    if isinstance(function, functools.partial):
        function = function.func
    if inspect.isbuiltin(function) or (inspect.isroutine(function) and from_library(function)):
        return _VOLATILE.fullmatch(function.__name__) is not None
    if not hops or not inspect.isfunction(function) or not (tree := tree_of(function.__code__)):
        return False
    results = [one for one in body_of(tree) if isinstance(one, ast.Return) or isinstance(tree, ast.Lambda)]
    return any(_calls_volatile(result, function.__globals__, hops - 1) for result in results)


def _calls_volatile(node: ast.AST, namespace: Mapping[str, Any], hops: int = 2) -> bool:
    callees = (_value_of(one.func, namespace) for one in _evaluated(node) if isinstance(one, ast.Call))
    return any(is_volatile_function(callee, hops) for callee in callees)


@functools.lru_cache(maxsize=4096)
def names_changed_by(tree: Function) -> frozenset[str]:
    """Return the outer variables and the attributes whose value a function replaces or changes in place."""
    targets: list[ast.expr] = []
    names, own = set[str](), {one.arg for one in ast.walk(tree) if isinstance(one, ast.arg)}
    for node in ast.walk(tree):
        if isinstance(node, ast.Global | ast.Nonlocal):
            names.update(node.names)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            own.add(node.id)
        elif isinstance(node, ast.Subscript) and not isinstance(node.ctx, ast.Load):
            targets.append(node.value)
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            targets += [node] if getattr(node.value, "id", "") != "self" else []
        elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr in _MUTATORS:
            targets.append(node.func.value)
    for target in targets:
        while isinstance(target, ast.Subscript):
            target = target.value
        if isinstance(target, ast.Attribute):
            names.add(target.attr)
        elif isinstance(target, ast.Name) and target.id not in own:
            names.add(target.id)
    return frozenset(names)


def tree_of(code: CodeType) -> Function | None:
    """Return the syntax tree of a function, or None if it has no source file."""
    found = _module(code.co_filename).functions.get((code.co_firstlineno, code.co_name), [])
    if len(found) > 1:
        spots = {(line, start) for line, _, start, end in code.co_positions() if start != end}
        found = [tree for tree in found if spots and spots <= _spots(tree)][-1:]
    return found[0] if found else None


def body_of(tree: Function) -> list[ast.AST]:
    return [*tree.body] if isinstance(tree.body, list) else [tree.body]


def _spots(tree: Function) -> set[tuple[int | None, int | None]]:
    return {(node.lineno, node.col_offset) for node in ast.walk(tree) if isinstance(node, ast.expr)}


class _Module:
    def __init__(self, lines: list[str]) -> None:
        self.lines = lines
        try:
            self._tree = ast.parse("".join(lines))
        except SyntaxError:
            self._tree = ast.parse("")

    @functools.cached_property
    def functions(self) -> dict[tuple[int, str], list[Function]]:
        found: dict[tuple[int, str], list[Function]] = {}
        for node in ast.walk(self._tree):
            if isinstance(node, ast.Lambda):
                found.setdefault((node.lineno, "<lambda>"), []).append(node)
            elif isinstance(node, ast.FunctionDef):
                first = node.decorator_list[0] if node.decorator_list else node
                found.setdefault((first.lineno, node.name), []).append(node)
        return found

    @functools.cached_property
    def mentions(self) -> dict[tuple[str, str], list[ast.stmt]]:
        """For each scope and name, these are the statements directly in that scope which mention the name."""
        found: dict[tuple[str, str], list[ast.stmt]] = {}
        pending = [("", statement) for statement in self._tree.body]
        for scope, statement in pending:
            if isinstance(statement, ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
                inner = f"{scope}.{statement.name}".lstrip(".")
                inner += "" if isinstance(statement, ast.ClassDef) else ".<locals>"
                pending += [(inner, one) for one in statement.body]
                continue
            names = {node.id for node in _evaluated(statement) if isinstance(node, ast.Name)}
            if isinstance(statement, ast.ImportFrom):
                names = {one.asname or one.name for one in statement.names}
            for name in names:
                found.setdefault((scope, name), []).append(statement)
        return found


_MODULES: dict[str, _Module] = {}


def _module(file: str) -> _Module:
    lines = linecache.getlines(file)
    if (known := _MODULES.get(file)) is None or (known.lines is not lines and known.lines != lines):
        known = _MODULES[file] = _Module(lines)
    return known


def _imported(statement: ast.ImportFrom, namespace: Mapping[str, Any]) -> ModuleType | None:
    package = str(namespace.get("__package__") or "").rsplit(".", statement.level - 1)[0] if statement.level else ""
    module = sys.modules.get(".".join(filter(None, [package, statement.module])))
    return None if module is None or from_library(module) else module


def _evaluated(node: ast.AST) -> Iterator[ast.AST]:
    """Yield a node and all its parts, except those in a lambda, which run later."""
    yield node
    for part in ast.iter_child_nodes(node) if not isinstance(node, ast.Lambda) else ():
        yield from _evaluated(part)


def _parts(node: ast.AST) -> Iterator[ast.expr]:
    for part in ast.iter_child_nodes(node):
        yield from [part] if isinstance(part, ast.expr) else _parts(part)


def _iterated(node: ast.expr) -> list[ast.expr]:
    if isinstance(node, ast.ListComp | ast.DictComp | ast.GeneratorExp):
        return [generator.iter for generator in node.generators]
    if isinstance(node, ast.Starred | ast.FormattedValue):
        return [node.value]
    return node.args if isinstance(node, ast.Call) and _callee(node) in _KEEP_ORDER else []


def _callee(node: ast.expr) -> str:
    function = node.func if isinstance(node, ast.Call) else None
    return str(getattr(function, "id", getattr(function, "attr", "")))


def _value_of(node: ast.expr, namespace: Mapping[str, Any]) -> Any:
    """Return what a name or a dotted name stands for, or None. No code of the user's is run."""
    if isinstance(node, ast.Name):
        return namespace.get(node.id, getattr(builtins, node.id, None))
    if isinstance(node, ast.Attribute) and isinstance(owner := _value_of(node.value, namespace), type | ModuleType):
        return getattr(owner, node.attr, None) if from_library(owner) else vars(owner).get(node.attr)
    return None
