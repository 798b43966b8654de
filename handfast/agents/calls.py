"""This module says what the content of a call is, by which a later attempt finds the call again."""

from __future__ import annotations

import json
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

from pydantic import BaseModel

from handfast.contracts import jsontext
from handfast.contracts.codec import codec_of
from handfast.contracts.contract import EventSpec
from handfast.contracts.events import Event
from handfast.contracts.exceptions import field_path
from handfast.contracts.schema.json_schema import in_one_order

_ABSENT = object()
_LONGEST_VALUE = 60


class CallContent:
    """The content of a call is its event's JSON, without the values that default factories have generated."""

    def __init__(self, event: Event, data: bytes) -> None:
        codec, self._spec = codec_of(type(event)), EventSpec.of(type(event))
        generated = _generated(event) if codec.has_generated_defaults else None
        self._whole, self._content = data, codec.dump(event, exclude=generated) if generated else data

    @property
    def text(self) -> str:
        """The sets are sorted, since each process writes a set in an order of its own."""
        if not self._spec.has_sets:
            return self._content.decode()
        return json.dumps(in_one_order(json.loads(self._content), self._spec.emits, self._spec.emits))

    def differences(self, earlier: bytes) -> dict[str, str]:
        """Return a phrase for each field in which the input of an earlier call differs from this content."""
        schema = self._spec.emits
        before, whole, content = (
            in_one_order(jsontext.loads(data), schema, schema) for data in (earlier, self._whole, self._content)
        )
        return dict(_differences(before, whole, content, ()))


def _generated(value: Any) -> dict[Any, Any]:
    """Return the places that default factories have filled, in the form that Pydantic's `exclude` takes.

    A list or a model that a factory has made may have been filled in since, so only the plain values in it count.
    """
    found: dict[Any, Any] = {}
    if isinstance(value, BaseModel):
        for name, field in type(value).model_fields.items():
            item = getattr(value, name, None)
            if isinstance(item, BaseModel | Mapping | list | tuple | set) or not isinstance(item, Hashable):
                found[name] = _generated(item)
            else:
                found[name] = field.default_factory is not None and name not in value.model_fields_set
    elif isinstance(value, Mapping | list | tuple):
        found = {
            key: _generated(item) for key, item in (value.items() if isinstance(value, Mapping) else enumerate(value))
        }
    return {key: inner for key, inner in found.items() if inner}


def _differences(before: Any, whole: Any, content: Any, path: tuple[str | int, ...]) -> Iterator[tuple[str, str]]:
    if all(isinstance(one, dict) for one in (before, whole, content)):
        for key in before | whole:
            if key in content or key not in whole:
                one, other, kept = (fields.get(key, _ABSENT) for fields in (before, whole, content))
                yield from _differences(one, other, kept, (*path, key))
    elif all(isinstance(one, list) for one in (before, whole, content)) and len(before) == len(whole) == len(content):
        for index, items in enumerate(zip(before, whole, content, strict=True)):
            yield from _differences(*items, (*path, index))
    elif before != whole or isinstance(before, bool) != isinstance(whole, bool):
        yield field_path(path), f"{field_path(path)} (it was {_shown(before)}, and is now {_shown(whole)})"


def _shown(value: Any) -> str:
    text = "absent" if value is _ABSENT else jsontext.dumps(value).decode()
    return text if len(text) <= _LONGEST_VALUE else f"{text[:_LONGEST_VALUE]}…"
