"""This module converts an event from the version that was sent to the version that a reader declares."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

from handfast.contracts import expressions, jsontext
from handfast.contracts.contract import EventSpec
from handfast.contracts.converters import nearest, ways_to
from handfast.contracts.errors import InvalidInput, NoConverter, carry_over
from handfast.contracts.events import E, Event, decode, encode, type_of
from handfast.contracts.exceptions import FieldProblem, InvalidEvent
from handfast.contracts.schema import documents
from handfast.contracts.versions import edits
from handfast.contracts.versions.changes import is_declared, route
from handfast.contracts.versions.edits import Edit
from handfast.contracts.versions.scaling import for_reader
from handfast.core.lineage import Lineages
from handfast.registry.fit import misfits, model_for


class Conversions:
    """This class converts events between versions. It caches routes, so it is valid for one state of the registry."""

    def __init__(self, lineages: Lineages) -> None:
        self.lineages = lineages
        self._routes: dict[tuple[int, str], list[Edit] | None] = {}
        self._typings: dict[str, Callable[[Any], Any]] = {}

    def read(self, data: bytes, sent: int, model: type[E], origin: str) -> E:
        """Return `data`, an event of version `sent`, as a `model`. Raise NoConverter or InvalidInput on failure."""
        ways, wanted = ways_to(model), type_of(model)
        way = ways[nearest(sent, wanted.version, ways)]
        route = self._route(sent, EventSpec.of(way.model))
        if route is None:
            raise NoConverter(
                f"{origin} is v{sent}, and nothing converts it to v{wanted.version}. "
                "Declare changes= for the versions between, or write a @converter, and then redrive."
            )
        try:
            event: Event = decode(way.model, self._converted(data, sent, wanted.name, route))
        except (InvalidEvent, edits.CannotConvert) as error:
            unreadable = InvalidInput(f"{origin} is v{sent}, and cannot be read as v{wanted.version}: {error}")
            if isinstance(error, edits.CannotConvert):
                unreadable.__problems__ = (error.field_problem(),)
            raise carry_over(error, unreadable) from None
        if not way.functions:
            return event  # type: ignore[return-value]
        try:
            converted = functools.reduce(lambda value, function: function(value), way.functions, event)
            if type(converted) is not model:
                raise TypeError(f"it returned a {type(converted).__name__}")
            return decode(model, encode(converted))
        except Exception as error:
            failed = InvalidInput(f"the converter of {origin} from v{sent} failed: {error!r}")
            failed.__quotes_exception__ = True
            raise failed from None

    def as_json(self, data: bytes, sent: int, reader: EventSpec) -> bytes:
        """Convert an event for a reader that has a schema and no model. Raise NoConverter or InvalidInput."""
        if (route := self._route(sent, reader)) is None:
            raise NoConverter(f"{reader.name} is v{sent}, and nothing converts it to v{reader.version}.")
        try:
            return self._converted(data, sent, reader.name, route)
        except edits.CannotConvert as error:
            raise InvalidInput(f"{reader.name} is v{sent}, and cannot be read as v{reader.version}: {error}") from None

    def problems(self, data: bytes, sent: int, reader: EventSpec, *, is_lax: bool = False) -> list[FieldProblem]:
        """Return the problems that a reader would find in `data`, judging by its schema alone, without its code.

        With `is_lax` the reader is a flow, which reads the forms that Pydantic reads, though it has no model.
        """
        reader = model_for(reader, sent)
        if (route := self._route(sent, reader)) is None:
            message = f"nothing converts v{sent} to v{reader.version}, which an agent reads"
            return [FieldProblem(path=(), kind="conversion", message=message)]
        try:
            data = self._converted(data, sent, reader.name, route)
        except edits.CannotConvert as error:
            return [error.field_problem()]
        if is_lax:
            data = jsontext.dumps(expressions.typing_for(reader.accepts, lax=True)(jsontext.loads(data)))
        return documents.refusals(reader.accepts, data)

    def _converted(self, data: bytes, sent: int, name: str, route: list[Edit]) -> bytes:
        return edits.convert(data, route, lambda value: self.with_types(value, name, [sent]))

    def with_types(self, value: Any, name: str, versions: Iterable[int]) -> Any:
        """Give an event's JSON the types that the models of these event versions declare."""
        for version in versions:
            writers = {party.spec.digest: party.spec for party in self.lineages[name].writers_of(version)}
            for spec in reversed(writers.values()):
                value = self.typing_of(spec)(value)
        return value

    def typing_of(self, spec: EventSpec) -> Callable[[Any], Any]:
        if spec.digest not in self._typings:
            self._typings[spec.digest] = expressions.typing_for(spec.emits, lax=True)
        return self._typings[spec.digest]

    def _with_typed_default(self, edit: Edit, name: str, versions: Iterable[int]) -> Edit:
        """A default is stored as JSON. Give it its field's type, since a later expression may compute with it."""
        if not isinstance(edit, edits.Fill):
            return edit
        holder = edit.value
        for key in reversed(edit.path):
            holder = [holder] if key == edits.EACH else {key: holder}
        holder = self.with_types(holder, name, versions)
        for key in edit.path:
            holder = holder[0 if key == edits.EACH else key]
        return edits.Fill(edit.path, holder)

    def _route(self, sent: int, reader: EventSpec) -> list[Edit] | None:
        """Return the edits that convert version `sent` to the reader's version, or None if no conversion is known.

        A version that declares no changes is crossed only if the registered schemas show that none are needed.
        """
        if (sent, reader.digest) not in self._routes:
            lineage = self.lineages[reader.name]
            hops, writers = lineage.hops(reader), lineage.writers_of(sent)
            fits = is_declared(hops, sent, reader.version) or (
                bool(writers)
                and all(
                    not misfit.is_proven
                    for writer in writers
                    for misfit in misfits(writer.spec, reader, hops, lineage.before(writer))
                )
            )
            todo, (first, last) = route(hops, sent, reader.version), sorted((sent, reader.version))
            if any(isinstance(edit, edits.Evaluate) for edit in todo):
                versions = sorted({one.spec.version for one in lineage.history if first <= one.spec.version <= last})
                todo = [self._with_typed_default(edit, reader.name, versions) for edit in todo]
            self._routes[sent, reader.digest] = for_reader(todo, reader.accepts) if fits else None
        return self._routes[sent, reader.digest]
