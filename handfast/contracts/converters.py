"""This module defines `@converter`, for conversions between event versions that `changes=` cannot express.

A converter is Python code, so it applies only to readers that import it.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

from handfast.contracts.contract import EventSpec
from handfast.contracts.declarations import Site
from handfast.contracts.events import Event, type_of
from handfast.contracts.signature import read_signature

F = TypeVar("F", bound=Callable[[Any], Event])


class Way(NamedTuple):
    """A way pairs an event class that can be decoded with the converters that turn it into the reader's class."""

    model: type[Event]
    functions: tuple[Callable[[Any], Event], ...]


def converter(function: F) -> F:
    """Declare a function that converts one version of an event to another. Readers of the returned class use it."""
    site = Site.here()
    signature = read_signature(function, type(NotImplemented), site)
    if len(signature.inputs) != 1 or len(signature.outputs) != 1 or signature.may_return_none or signature.resources:
        raise site.mistake(f"{function.__name__} must take one event and return one: `(old: OldModel) -> NewModel`.")
    if inspect.iscoroutinefunction(function):
        raise site.mistake(f"{function.__name__} runs on every read, so it must be a quick, plain def.")
    source, target = signature.inputs[0].model, signature.outputs[0]
    if type_of(source).name != type_of(target).name or type_of(source) == type_of(target):
        raise site.mistake(
            f"{function.__name__} goes from {type_of(source)} to {type_of(target)}. A converter must take and "
            "return different versions of one event type. To turn one type into another, write an agent."
        )
    target.__converters__[type_of(source).version] = (source, function)
    return function


def ways_to(model: type[Event]) -> dict[int, Way]:
    """Return a `Way` for each event version that can be read as `model`: its own, and any that converters lead from."""
    ways = {type_of(model).version: Way(model, ())}
    todo = list(ways.values())
    for way in todo:
        for version, (source, function) in sorted(way.model.__converters__.items()):
            if version not in ways:
                ways[version] = Way(source, (function, *way.functions))
                todo.append(ways[version])
    return ways


def spec_for_reading(model: type[Event]) -> EventSpec:
    """Return a reader's spec, with the converters to its model that are known by now."""
    sources = [way.model for way in ways_to(model).values()][1:]
    return EventSpec.of(model).but(converts=tuple(map(EventSpec.of, sources))) if sources else EventSpec.of(model)


def nearest(sent: int, own: int, versions: Iterable[int]) -> int:
    """Return the member of `versions` that an event of version `sent` is decoded as, for a reader of version `own`.

    This is the version closest to `sent` on the way to `own`. A version outside that range is never chosen, because it
    may lack fields. The compatibility gate and the reader both use this function, so they agree.
    """
    on_the_way = [version for version in versions if min(sent, own) <= version <= max(sent, own)]
    return min(on_the_way, key=lambda version: abs(version - sent))
