"""This module converts an event from the version that was sent to the version that a reader declares."""

from __future__ import annotations

import functools

from handfast.contracts.contract import EventSpec
from handfast.contracts.converters import nearest, ways_to
from handfast.contracts.errors import InvalidInput, NoConverter, carry_over
from handfast.contracts.events import E, Event, decode, encode, type_of
from handfast.contracts.exceptions import FieldProblem, InvalidEvent
from handfast.contracts.schema import documents
from handfast.contracts.versions import edits
from handfast.contracts.versions.changes import is_declared, route
from handfast.contracts.versions.edits import Edit
from handfast.core.lineage import Lineages
from handfast.registry.fit import misfits, model_for


class Conversions:
    """This class converts events between versions. It caches routes, so it is valid for one state of the registry."""

    def __init__(self, lineages: Lineages) -> None:
        self.lineages = lineages
        self._routes: dict[tuple[int, str], list[Edit] | None] = {}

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
            event: Event = decode(way.model, edits.convert(data, route))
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

    def problems(self, data: bytes, sent: int, reader: EventSpec) -> list[FieldProblem]:
        """Return the problems that a reader would find in `data`, judging by its schema alone, without its code."""
        reader = model_for(reader, sent)
        if (route := self._route(sent, reader)) is None:
            message = f"nothing converts v{sent} to v{reader.version}, which an agent reads"
            return [FieldProblem(path=(), kind="conversion", message=message)]
        try:
            return documents.problems(reader.accepts, documents.parse(edits.convert(data, route)))
        except edits.CannotConvert as error:
            return [error.field_problem()]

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
            self._routes[sent, reader.digest] = route(hops, sent, reader.version) if fits else None
        return self._routes[sent, reader.digest]
