"""Converters written in Python, for what declared changes cannot say. One serves only readers that import it."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

from handfast.contracts.declarations import Site
from handfast.contracts.events import Event, type_of
from handfast.contracts.signature import read_signature

F = TypeVar("F", bound=Callable[[Any], Event])


class Way(NamedTuple):
    """A model that can be read, and the functions that then make the reader's own model of it."""

    model: type[Event]
    functions: tuple[Callable[[Any], Event], ...]


def converter(function: F) -> F:
    """Declare a function from one version of an event to another. Readers of the model that it returns then use it."""
    site = Site.here()
    signature = read_signature(function, type(NotImplemented), site)
    if len(signature.inputs) != 1 or len(signature.outputs) != 1 or signature.may_return_none:
        raise site.mistake(f"{function.__name__} must take one event and return one: `(old: OldModel) -> NewModel`.")
    if inspect.iscoroutinefunction(function):
        raise site.mistake(f"{function.__name__} runs on every read, so it must be a quick, plain def.")
    source, target = signature.inputs[0].model, signature.outputs[0]
    if type_of(source).name != type_of(target).name or type_of(source) == type_of(target):
        raise site.mistake(
            f"{function.__name__} goes from {type_of(source)} to {type_of(target)}. A converter joins two versions of "
            "one event type; between types, write an agent."
        )
    target.__converters__[type_of(source).version] = (source, function)
    return function


def ways_to(model: type[Event]) -> dict[int, Way]:
    """By version: the model itself, and every one from which converters lead to it."""
    ways = {type_of(model).version: Way(model, ())}
    todo = list(ways.values())
    for way in todo:
        for version, (source, function) in sorted(way.model.__converters__.items()):
            if version not in ways:
                ways[version] = Way(source, (function, *way.functions))
                todo.append(ways[version])
    return ways


def nearest(sent: int, own: int, versions: Iterable[int]) -> int:
    """The version that a reader takes an event as: never one further off, which may lack fields.

    The gate and the reader both choose by this.
    """
    on_the_way = [version for version in versions if min(sent, own) <= version <= max(sent, own)]
    return min(on_the_way, key=lambda version: abs(version - sent))
