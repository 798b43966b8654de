"""This module puts the texts and files of a form or a command line into an event's JSON, as its schemas type them."""

from __future__ import annotations

import contextlib
import re
from collections import Counter
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

from pydantic import TypeAdapter, ValidationError

from handfast.contracts import jsontext
from handfast.contracts.blobs import KIND, Blob
from handfast.contracts.exceptions import InvalidEvent, suggestion
from handfast.contracts.references import Path, refusal, rewritten
from handfast.contracts.schema import documents
from handfast.contracts.schema.json_schema import Schema
from handfast.contracts.schema.navigation import kinds
from handfast.contracts.schema.places import TypedPlace

_MOST_STEPS = 100
_POSITION = re.compile(r"[0-9]{1,9}")
_INTEGER = re.compile(r"[-+]?[0-9]{1,4000}")
_NUMBER = re.compile(r"[-+]?([0-9]{1,4000}(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]{1,9})?")
_FORMATS_OF_ANY_TEXT = (None, "binary", "password")
_BOOLEAN = TypeAdapter(bool)


def with_fields(data: bytes, fields: Sequence[tuple[str, Blob | str]], *schemas: Schema) -> bytes:
    """Return JSON with further files and texts, each at a path such as `claim.pages.0`. Raises InvalidEvent.

    What is given for a field that the schemas have as a list is added to that list.
    """
    if not isinstance(value := documents.parse(data, as_written=True), dict):
        raise InvalidEvent("the data must be a JSON object.")
    top, times = TypedPlace.top_of(schemas), Counter(field for field, _ in fields)
    for field, item in fields:
        steps = field.split(".", _MOST_STEPS)
        if item != "" or not _is_left_out_if_blank(top, steps):
            _put(value, top, steps, item, is_repeated=times[field] > 1)
    return rewritten(data, value, [item for _, item in fields if isinstance(item, Blob)])


def _is_left_out_if_blank(place: TypedPlace, steps: list[str]) -> bool:
    """A browser sends an input that was left alone as a blank. Only text, and a field that must be given, keep it."""
    for step in steps:
        outer, place = place, place.inside(int(step) if _is_a_position(place, step) else step)
    if _takes_as_text(place.inside(0) if _is_a_list(place) else place, ""):
        return False
    return not ("null" in place.kinds and any(steps[-1] in node.get("required", ()) for node in outer.types))


def _is_a_list(place: TypedPlace) -> bool:
    return place.kinds - {"null"} == {"array"}


def _is_a_position(place: TypedPlace, step: str) -> bool:
    return "array" in place.kinds and _POSITION.fullmatch(step) is not None


def _put(holder: Any, place: TypedPlace, steps: list[str], item: Blob | str, *, is_repeated: bool) -> None:
    path: Path = ()
    kind = "attachment" if isinstance(item, Blob) else "invalid"
    for step, following in zip(steps, [*steps[1:], None], strict=True):
        key: Any = step
        if isinstance(holder, list):
            if not (_POSITION.fullmatch(step) and (key := int(step)) <= len(holder)):
                raise refusal(path, f"is a list, so {step!r:.80} must be a number from 0 to {len(holder)}", kind=kind)
            holder.extend([None] * (key == len(holder)))
        elif isinstance(holder, dict) and not (place.is_blob and holder.get("kind") == KIND):
            holder.setdefault(key, None)
        else:
            raise refusal(path, "already has a value, so nothing can be put inside it", kind=kind)
        path, outer, place = (*path, key), place, place.inside(key)
        if following is not None:
            if holder[key] is None:
                holder[key] = [] if _is_a_list(place) or _is_a_position(place, following) else {}
            holder = holder[key]
    if holder[key] is None and item == "" and "null" in place.kinds and not _takes_as_text(place, ""):
        return
    if holder[key] is None and (_is_a_list(place) or (is_repeated and "array" in place.kinds)):
        holder[key] = []
    if isinstance(holder[key], list):
        holder[key].append(_value_of(item, place.inside(len(holder[key])), path, outer))
    elif holder[key] is None:
        holder[key] = _value_of(item, place, path, outer)
    else:
        raise refusal(path, "is given twice. Leave one of them out", kind=kind)


def _value_of(item: Blob | str, place: TypedPlace, path: Path, outer: TypedPlace) -> Any:
    if isinstance(item, str):
        return item if _takes_as_text(place, item) else _parsed(item, place.kinds)
    if not place.is_blob:
        names = {name for node in outer.types for name in node.get("properties", ())}
        hint = "" if path[-1] in names else suggestion(str(path[-1]), names)
        raise refusal(path, f"is not a Blob field, so it takes no file.{hint or ' Send text, or declare it a Blob'}")
    return item.reference()


def _takes_as_text(place: TypedPlace, text: str) -> bool:
    """Return whether a place has no declared type, or has one that is text and nothing more."""
    for node in place.types:
        if "const" in node or "enum" in node:
            if text in node.get("enum", [node.get("const")]):
                return True
        elif "string" in kinds(node) and node.get("format") in _FORMATS_OF_ANY_TEXT:
            return True
    return not (place.kinds or place.is_blob)


def _parsed(text: str, wanted: set[str]) -> Any:
    """Return the number or the boolean that a text spells. Any other text is left for the schema's check."""
    if wanted & {"integer", "number"} and _INTEGER.fullmatch(text.strip()):
        return int(text)
    if "number" in wanted and _NUMBER.fullmatch(text.strip()):
        return jsontext.number_as_written(str(Decimal(text)))
    if "boolean" in wanted:
        with contextlib.suppress(ValidationError):
            return _BOOLEAN.validate_python(text)
    return text
