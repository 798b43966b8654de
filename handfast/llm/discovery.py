"""This module finds the resources of the tools that a handler may give to a model, without running the handler.

Tools are passed to `ctx.llm.ask` at run time, but a service must open their resources before it is ready. So the search
follows what the handler's code refers to: globals, closures, containers, attributes, and the project's own functions.
It never enters a library or another agent, and runs none of the code that it meets. A tool that it cannot see, such as
one that is imported inside the handler, has its resources opened by its first call.
"""

from __future__ import annotations

import contextlib
import dis
import functools
import itertools
import re
import sys
import sysconfig
from collections import ChainMap, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import (
    CodeType,
    FunctionType,
    GetSetDescriptorType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Annotated, Any

from handfast.contracts.declarations import Site
from handfast.contracts.exceptions import DeclarationError
from handfast.contracts.resources import (
    Resource,
    ResourceSpec,
    generator_in,
    hint_of,
    marks_in,
    open_parameters,
    read_resource,
)
from handfast.llm.tools import Tool

_MOST_ITEMS, _MOST_VALUES = 250, 20_000
"""These limit one container and the whole search, since more than that is data and would slow the service's start."""
_PLAIN = {str, bytes, int, float, bool, type(None)}
_CACHED = type(functools.cache(int))
_INSTALLED = re.compile(r"[/\\](site|dist)-packages[/\\]")
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_ANNOTATED = type(Annotated[int, 0])
_INLINE = re.compile(r"Resource\((\w+)\)")


def resources_of_tools(handler: Callable[..., Any]) -> list[ResourceSpec]:
    """Return the resources of the functions that a handler refers to, if it can reach `ctx.llm` at all."""
    search = _Search(handler)
    if "llm" not in search.names:
        return []
    site, specs = Site.here(), [*search.specs]
    marks = [*search.marks, *(mark for function in search.functions for mark in _marks_of(function, site))]
    for mark in marks:
        with contextlib.suppress(DeclarationError):  # `ask` reports the mistake, if this is a tool.
            specs += [read_resource(mark, site)] if isinstance(mark, Resource) else []
    return list(dict.fromkeys(specs))


def _marks_of(function: Callable[..., Any], site: Site) -> Iterator[Any]:
    with contextlib.suppress(TypeError, ValueError):  # It has no signature, so it is no tool.
        for parameter in open_parameters(function):
            with contextlib.suppress(Exception):  # An annotation's text may raise anything.
                yield from marks_in(hint_of(parameter, function, site))


class _Search:
    """A search collects everything that can be reached from a handler."""

    def __init__(self, handler: Callable[..., Any]) -> None:
        self.names = {"__init__", "__call__"}
        """The code that was reached mentions these names, any of which may be an attribute of any object."""
        self.functions: list[Callable[..., Any]] = []
        self.specs: list[ResourceSpec] = []
        self.marks: list[Any] = []
        self._handler, self._package = handler, (handler.__module__ or "").partition(".")[0]
        self._unmentioned: defaultdict[str, list[Any]] = defaultdict(list)
        """These attributes are followed once some code mentions their name."""
        seen: dict[int, object] = {}
        waiting: deque[Any] = deque([handler])
        while waiting and len(seen) < _MOST_VALUES:
            if type(value := waiting.popleft()) not in _PLAIN and id(value) not in seen:
                seen[id(value)] = value
                with contextlib.suppress(Exception):  # An object that cannot be inspected must not stop a service.
                    waiting += self._visit(value)

    def _visit(self, value: Any) -> Iterable[Any]:
        """Note what a value is, and return what it leads to. Only its type is asked, since it may be a lazy proxy."""
        kind = type(value)
        if issubclass(kind, Tool):
            self.specs += value._function.resources.values()
            return self._inside(value._function.given)
        if issubclass(kind, FunctionType | MethodType | functools.partial):
            self.functions.append(value)
            return self._inside(value)
        if issubclass(kind, staticmethod | classmethod):
            return [value.__func__]
        if issubclass(kind, property | functools.cached_property):
            return [value.fget if issubclass(kind, property) else value.func]
        if kind is _ANNOTATED or kind.__name__ == "TypeAliasType":  # A tool that is defined in the code may use it.
            self.marks += marks_in(value)
            return ()
        for container in (list, tuple, set, frozenset):
            if issubclass(kind, container):
                return list(itertools.islice(container.__iter__(value), _MOST_ITEMS))
        if issubclass(kind, dict | MappingProxyType):
            return list(itertools.islice(dict.values(value) if issubclass(kind, dict) else value.values(), _MOST_ITEMS))
        if kind is _CACHED:
            return [value.__wrapped__]
        if kind is ModuleType:
            return self._mentioned(vars(value)) if self._is_own(vars(value).get("__name__")) else ()
        if issubclass(kind, type):
            return [*self._mentioned(vars(value)), *value.__bases__] if self._is_own(value.__module__) else ()
        if kind is SimpleNamespace or self._is_own(kind.__module__):
            return [kind, *self._mentioned(_attributes_of(value))]
        return ()

    def _mentioned(self, attributes: Mapping[str, Any]) -> list[Any]:
        """Return the attributes whose names have been mentioned, and set the others aside."""
        found: list[Any] = []
        for name, value in list(attributes.items()):
            (found if name in self.names else self._unmentioned[name]).append(value)
        return found

    def _inside(self, function: Any) -> list[Any]:
        """Return what a callable refers to. A partial's function is not noted itself, since it has bound parameters."""
        if isinstance(function, functools.partial):
            return [*function.args, *function.keywords.values(), *self._inside(function.func)]
        if isinstance(function, MethodType):
            return [function.__self__, *self._inside(function.__func__)]
        if not isinstance(function, FunctionType):
            return [function]
        wrapped = [vars(function).get("__wrapped__")]
        if function is not self._handler and not self._is_own(function.__globals__.get("__name__")):
            return wrapped
        scope = ChainMap({}, function.__globals__)
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # The variable has no value yet.
                scope[name] = cell.cell_contents
        found = [*wrapped, function.__defaults__, function.__kwdefaults__]
        found += map(scope.get, function.__code__.co_freevars)
        for code in _with_nested(function.__code__):
            self.names.update(code.co_names)
            found += [value for name in code.co_names for value in self._unmentioned.pop(name, ())]
            found += map(function.__globals__.get, code.co_names)
            self.marks += _marks_written_in(code, scope)
        return found

    def _is_own(self, module: object) -> bool:
        """Return whether a module is the project's: it is in the handler's package, or is not an installed library."""
        package = str(module).partition(".")[0]
        if package == "handfast" or package in sys.builtin_module_names:
            return False
        file = getattr(sys.modules.get(str(module)), "__dict__", {}).get("__file__")
        return package == self._package or bool(
            file and not (file.startswith(_STANDARD_LIBRARY) or _INSTALLED.search(file))
        )


def _attributes_of(instance: object) -> dict[str, Any]:
    """Return what an instance holds in its dict and its slots, without going through its `__getattribute__`."""
    attributes: dict[str, Any] = {}
    for kind in type(instance).__mro__:
        for name, slot in vars(kind).items():
            if type(slot) is MemberDescriptorType or (name == "__dict__" and type(slot) is GetSetDescriptorType):
                with contextlib.suppress(AttributeError):
                    attributes |= slot.__get__(instance) if name == "__dict__" else {name: slot.__get__(instance)}
    return attributes


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)


def _marks_written_in(code: CodeType, scope: Mapping[str, Any]) -> list[Any]:
    """Return the resources in the annotations of the functions that this code defines, which do not exist yet."""
    if not any(isinstance(constant, CodeType) for constant in code.co_consts):
        return []
    # An annotation may be text, and with `from __future__ import annotations` they are all in a tuple of texts.
    constants = (one for group in code.co_consts for one in (group if isinstance(group, tuple) else [group]))
    texts = [one for one in constants if isinstance(one, str)]
    named = [name for text in texts for name in _INLINE.findall(text)]
    if "Resource" in code.co_names:
        loaded = [one.argval for one in dis.get_instructions(code) if one.opname in ("LOAD_GLOBAL", "LOAD_DEREF")]
        named += [second for first, second in itertools.pairwise(loaded) if first == "Resource"]
    aliases = [scope[text] for text in texts if type(scope.get(text)) is _ANNOTATED]
    inline = [Resource(scope[name]) for name in named if generator_in(scope.get(name))]
    return [*inline, *(mark for alias in aliases for mark in marks_in(alias))]
