"""This module holds the resources that one service's handlers and tools share, and the replacements of a test."""

from __future__ import annotations

import asyncio
import contextvars
import time
from collections.abc import Callable, Mapping
from typing import Any, Protocol

from handfast.contracts.declarations import Site
from handfast.contracts.exceptions import UsageError
from handfast.contracts.resources import (
    Resource,
    ResourceFailed,
    ResourceSpec,
    generator_in,
    marks_in,
    read_resource,
)
from handfast.resources.lifetime import Lifetime

Replacements = Mapping[Any, object]
"""Each key is a resource's generator, or an `Annotated` alias that names it. Each value is given in its place."""

_LEAST_SECONDS_TO_CLOSE = 3.0
_MOST_OF_ONE_GENERATOR = 100


class ResourceSource(Protocol):
    """Handlers and tools get their resources from a source. A replay and a test context have ones that open nothing."""

    async def values_of(self, parameters: Mapping[str, ResourceSpec]) -> dict[str, Any]:
        """Return the value for each of these parameters."""


class SharedResources:
    """This class opens each resource the first time that it is asked for, and closes them all in reverse order."""

    def __init__(
        self, replacements: Replacements | None = None, on_loss: Callable[[ResourceFailed], None] = lambda _: None
    ) -> None:
        self._replacements, self._on_loss = read_replacements(replacements), on_loss
        self._lifetimes: dict[ResourceSpec, Lifetime] = {}
        """A resource is added after those that it needs."""
        self._context = contextvars.copy_context()
        """A resource outlives the step that may first ask for it, so it must not inherit that step's variables."""
        self._is_closed = False

    async def values_of(self, parameters: Mapping[str, ResourceSpec]) -> dict[str, Any]:
        return {name: await self.get(spec) for name, spec in parameters.items()}

    async def get(self, spec: ResourceSpec) -> Any:
        """Return a resource, or its replacement. Raises ResourceFailed, after which the next call tries again."""
        return await self._get(spec, self._replacements)

    async def _get(self, spec: ResourceSpec, replacements: Mapping[Resource, object]) -> Any:
        replacement = replacements.get(spec.resource, spec)
        if not isinstance(replacement, ResourceSpec):
            return replacement
        if self._must_open(replacement):
            # A replacement may take the resource that it replaces, so as to wrap it.
            others = {key: value for key, value in replacements.items() if key != spec.resource}
            needs = {name: await self._get(need, others) for name, need in replacement.needs.items()}
            if self._must_open(replacement):  # Another step may have begun to open it meanwhile.
                self._open(replacement, needs)
        return await self._lifetimes[replacement].opened()

    def _must_open(self, spec: ResourceSpec) -> bool:
        lifetime = self._lifetimes.get(spec)
        return lifetime is None or bool(lifetime.failure and not lifetime.is_open)

    def _open(self, spec: ResourceSpec, needs: Mapping[str, Any]) -> None:
        resource = f"{spec.code.co_filename}:{spec.code.co_firstlineno}: the resource {spec.name}"
        if self._is_closed:
            raise ResourceFailed(f"{resource} was asked for after its service had stopped.")
        self._lifetimes.pop(spec, None)
        if sum(other.code is spec.code for other in self._lifetimes) >= _MOST_OF_ONE_GENERATOR:
            raise ResourceFailed(
                f"{resource} is open {_MOST_OF_ONE_GENERATOR} times, since each step makes a new generator function "
                "or partial for it. Define it once, at the top of its module."
            )
        self._lifetimes[spec] = Lifetime(spec, needs, self._context.copy(), self._on_loss)

    async def close(self, by: float = 0) -> None:
        """Close every resource, newest first. Each has until the monotonic time `by`, and a few seconds at least."""
        self._is_closed = True
        for spec in reversed(list(self._lifetimes)):
            try:
                await self._lifetimes[spec].close(max(by - time.monotonic(), _LEAST_SECONDS_TO_CLOSE))
            except asyncio.CancelledError:  # This gives up the resource that is closing, and not the older ones.
                self._lifetimes.pop(spec).abandon()
                await self.close()
                raise
            del self._lifetimes[spec]


def read_replacements(given: Replacements | None) -> dict[Resource, object]:
    """Return each replaced resource with its value, or with the spec of the generator that is opened in its place."""
    if not isinstance(given, Mapping | None):
        raise UsageError("resources= takes a dict. Write resources={open_pool: replacement}.")
    return {_resource_named_by(key): _replacement(value) for key, value in (given or {}).items()}


def _resource_named_by(key: Any) -> Resource:
    for mark in (key, *marks_in(key)):
        if isinstance(mark, Resource):
            return mark
    if generator_in(key) is None:
        raise UsageError(
            f"resources= has the key {key!r:.100}, which names no resource. "
            "Use the generator function, as in resources={open_pool: replacement}."
        )
    return Resource(key)


def _replacement(value: Any) -> object:
    if isinstance(value, Resource):
        return read_resource(value, Site.here())
    return read_resource(Resource(value), Site.here()) if generator_in(value) else value
