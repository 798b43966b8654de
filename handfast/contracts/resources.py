"""This module defines `Resource`, and reads from annotations which resources a function takes. It opens none."""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import AsyncIterable, Callable, Iterable, Iterator, Mapping
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from dataclasses import dataclass, field
from typing import Annotated, Any, NoReturn, Union, get_args, get_origin, get_type_hints

from handfast.contracts.declarations import Site
from handfast.contracts.exceptions import DeclarationError, HandfastError

Opener = Callable[
    ..., Iterable[Any] | AsyncIterable[Any] | AbstractContextManager[Any] | AbstractAsyncContextManager[Any]
]
"""An opener is a generator function, plain or async. It may be decorated with `contextmanager`, or be a partial."""

_EXAMPLE = "`db: Annotated[Pool, Resource(open_pool)]`"
_MOST_LAYERS = 100


class ResourceFailed(HandfastError):
    """A resource could not be opened, or ended while it was in use. The message begins with the line that failed."""


class Resource:
    """Give a parameter something that a service opens once, such as a connection pool.

    Write `db: Annotated[Pool, Resource(open_pool)]` on a parameter of an agent, a join, an undo, a model's tool, or
    another resource's generator. The service runs the generator up to its `yield` before it registers its agents, gives
    the yielded value to every parameter that names the same generator, and runs the rest after it has drained. The
    parameter is no part of the contract, or of a tool's schema.

    Args:
        generator: A generator function, plain or async, that yields once. It may be decorated with `contextmanager` or
            `asynccontextmanager`, or be a method or a `functools.partial`. A plain one runs in a thread of its own.
    """

    def __init__(self, generator: Opener) -> None:
        function = generator_in(generator)
        if function is None:
            raise Site.here().mistake(_why_not_a_generator(generator))
        self.generator = generator
        self._function = function

    def __eq__(self, other: object) -> bool:
        """An annotation may be evaluated many times, so two partials with equal arguments name one resource."""
        return isinstance(other, Resource) and _identity(self.generator) == _identity(other.generator)

    def __hash__(self) -> int:
        return hash(self._function)

    def __repr__(self) -> str:
        return f"Resource({self._function.__name__})"

    def __get_pydantic_core_schema__(self, source: object, handler: object) -> NoReturn:
        """Refuse a resource inside validated data, where a sender or a language model would supply its value."""
        raise Site.here().mistake(
            f"{self!r} is inside data that Pydantic validates. Put it on a parameter of its own, like {_EXAMPLE}."
        )


@dataclass(frozen=True)
class ResourceSpec:
    """A spec is a resource together with the resources that its generator takes."""

    resource: Resource
    needs: Mapping[str, ResourceSpec] = field(compare=False)

    @property
    def name(self) -> str:
        return self.resource._function.__name__

    @property
    def code(self) -> types.CodeType:
        return self.resource._function.__code__

    @property
    def is_async(self) -> bool:
        return inspect.isasyncgenfunction(self.resource._function)


def generator_in(candidate: object) -> types.FunctionType | None:
    """Return the generator function inside a callable's partials, methods and decorators, if there is one."""
    functions = (layer for layer in _layers(candidate) if isinstance(layer, types.FunctionType))
    return next((one for one in functions if inspect.isgeneratorfunction(one) or inspect.isasyncgenfunction(one)), None)


def _layers(layer: Any) -> Iterator[Any]:
    for _ in range(_MOST_LAYERS):
        yield layer
        if isinstance(layer, functools.partial):
            layer = layer.func
        elif isinstance(layer, types.MethodType):
            layer = layer.__func__
        elif not callable(layer) or isinstance(layer, type):
            return
        elif "__wrapped__" in getattr(layer, "__dict__", ()):
            layer = layer.__wrapped__
        elif isinstance(call := type(layer).__call__, types.FunctionType):
            layer = call
        else:
            return


def _identity(generator: Any) -> object:
    if isinstance(generator, functools.partial):
        return (_identity(generator.func), generator.args, generator.keywords)
    return generator


def _why_not_a_generator(given: object) -> str:
    if inspect.isgenerator(given) or inspect.isasyncgen(given) or hasattr(given, "gen"):
        return f"Resource takes the generator function itself, so do not call it. Write {_EXAMPLE}."
    label = getattr(given, "__name__", None) or f"a {type(given).__name__}"
    return (
        f"Resource takes a generator function, and {label} does not yield. "
        "Write a def or an async def that opens the resource, yields it, and then closes it."
    )


def marks_in(hint: Any) -> list[Any]:
    """Return the `Resource` marks of an annotation, also through aliases and `| None`."""
    if type(hint).__name__ == "TypeAliasType":  # The `type` statement makes these.
        return marks_in(hint.__value__)
    if get_origin(hint) is Annotated:
        inner, *extras = get_args(hint)
        return [*marks_in(inner), *(one for one in extras if one is Resource or isinstance(one, Resource))]
    if get_origin(hint) in (Union, types.UnionType):
        return [mark for member in get_args(hint) for mark in marks_in(member)]
    return []


def resource_of(
    parameter: inspect.Parameter, hint: Any, label: str, site: Site, within: tuple[Resource, ...] = ()
) -> ResourceSpec | None:
    """Return the resource that a parameter of the function `label` takes, or None if it takes something else."""
    marks, name = marks_in(hint), parameter.name
    if isinstance(parameter.default, Resource) or hint is Resource or isinstance(hint, Resource) or Resource in marks:
        raise site.mistake(
            f"parameter {name!r} of {label} must name its type and its generator in its annotation. "
            f"Write `{name}: Annotated[Pool, Resource(open_pool)]`."
        )
    if len(set(marks)) > 1:
        raise site.mistake(f"parameter {name!r} of {label} names several resources. Give each a parameter of its own.")
    return read_resource(marks[0], site, within) if marks else None


def read_resource(resource: Resource, site: Site, within: tuple[Resource, ...] = ()) -> ResourceSpec:
    """Read which resources a generator needs. `within` has the resources that need this one."""
    label = resource._function.__name__
    if resource in within:
        circle = " → ".join(one._function.__name__ for one in (*within[within.index(resource) :], resource))
        raise site.mistake(f"the resources {circle} need each other, so none can be opened first.")
    needs = {}
    for parameter in open_parameters(resource.generator):
        hint = hint_of(parameter, resource.generator, site)
        spec = resource_of(parameter, hint, label, site, (*within, resource))
        if spec and parameter.kind is parameter.POSITIONAL_ONLY:
            raise site.mistake(f"the resource {label} is given {parameter.name!r} by name. Remove the / after it.")
        if spec:
            needs[parameter.name] = spec
        elif parameter.default is parameter.empty:
            raise site.mistake(
                f"the resource {label} takes {parameter.name!r}, which a service cannot supply, since it opens a "
                "resource before any step. Annotate it as another Resource, or bind it with functools.partial."
            )
    return ResourceSpec(resource, needs)


def open_parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    """Return a callable's named parameters that no partial and no bound method has filled."""
    bound = {name for layer in _layers(function) if isinstance(layer, functools.partial) for name in layer.keywords}
    return [
        one
        for one in inspect.signature(function).parameters.values()
        if one.name not in bound and one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)
    ]


def hint_of(parameter: inspect.Parameter, function: Callable[..., Any], site: Site) -> Any:
    """Evaluate one annotation by itself, since the function's others may exist only for a type checker."""
    *_, innermost = _layers(function)
    alone = types.SimpleNamespace(__annotations__={parameter.name: parameter.annotation})
    names = {**site.frame.f_locals, **getattr(innermost, "__globals__", {})}
    try:
        return get_type_hints(alone, names, include_extras=True)[parameter.name]
    except DeclarationError as mistake:
        raise site.mistake(mistake.problem) from None
    except (NameError, AttributeError, SyntaxError, TypeError) as error:
        raise site.mistake(
            f"the annotation of parameter {parameter.name!r} of {getattr(innermost, '__name__', 'a resource')} cannot "
            f"be read: {error}. Define or import it above this line, outside any `if TYPE_CHECKING:`."
        ) from None
