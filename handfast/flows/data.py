"""This module makes event models from JSON Schemas, since a flow has schemas where an agent has Pydantic models."""

from __future__ import annotations

import copy
import functools
import json
import types
from typing import Any

from pydantic import ConfigDict

from handfast.contracts import expressions, jsontext
from handfast.contracts.contract import EventSpec
from handfast.contracts.events import Event
from handfast.contracts.exceptions import InvalidEvent, listed
from handfast.contracts.references import with_blobs_of
from handfast.contracts.schema import documents
from handfast.contracts.schema.json_schema import Schema, allowing_infinity

OF_A_NODE = "handfast.node."
"""The types of what a flow gives its own nodes, and of their outputs, begin with this."""


class Data(Event):
    """An event of such a model holds a JSON object in `value`, with the types that its schema declares."""

    __slots__ = ("json", "value")
    model_config = ConfigDict(extra="allow")


def value_of(event: Event) -> dict[str, Any]:
    return object.__getattribute__(event, "value")  # type: ignore[no-any-return]


class _SchemaCodec:
    """This stands in for the model's `Codec`. It passes an event's JSON on as it came, so that no number changes."""

    has_generated_defaults = False

    def __init__(self, model: type[Data], schema: Schema) -> None:
        self._model, self._schema = model, schema
        self._is_valid, self._with_types = documents.validator(schema).is_valid, expressions.typing_for(schema)

    def read(self, data: bytes) -> Data:
        """Raises InvalidEvent."""
        try:
            value = jsontext.loads(data, as_written=True)
        except ValueError as error:
            raise InvalidEvent(f"it is not JSON: {error}") from None
        if type(value) is not dict:
            raise InvalidEvent("it is not a JSON object")
        if self._is_valid(value):
            value = self._with_types(value)
        else:  # It may be in another form that the type's Pydantic model reads.
            data = jsontext.dumps(value := expressions.typing_for(self._schema, lax=True)(value))
            if problems := documents.problems(self._schema, jsontext.loads(data)):
                raise InvalidEvent(listed(problems), problems)
        event = object.__new__(self._model)
        object.__setattr__(event, "value", value)
        object.__setattr__(event, "json", data)
        return event

    def write(self, event: Data) -> bytes:
        return with_blobs_of(object.__getattribute__(event, "json"), self._schema)


def model_of(spec: EventSpec) -> type[Event]:
    """Return an event model that holds any JSON object that the spec's schema accepts. Make one with `decode`."""
    return _model(spec.name, spec.version, json.dumps(spec.accepts))


@functools.lru_cache(maxsize=2000)
def _model(name: str, version: int, schema_text: str) -> type[Event]:
    schema = json.loads(schema_text)
    body = {"__get_pydantic_json_schema__": classmethod(lambda *_: copy.deepcopy(schema)), "__module__": __name__}
    model: Any = types.new_class("Data", (Data,), {"name": name, "version": version}, lambda space: space.update(body))
    # In a union, Pydantic writes a nested model's infinity by the settings of the event, which that schema lacks.
    model.__codec__ = _SchemaCodec(model, schema if name.startswith(OF_A_NODE) else allowing_infinity(schema))
    return model  # type: ignore[no-any-return]
