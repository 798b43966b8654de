"""This module finds the references to attachments in JSON, and turns files from outside into such references."""

from __future__ import annotations

import base64
import contextlib
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import pydantic_core
from pydantic_core import SchemaValidator, ValidationError

from handfast.contracts import blobs, jsontext
from handfast.contracts.blobs import KIND, UNKNOWN_TYPE, Blob, JsonWithBlobs, is_content_type, may_refer, source_of
from handfast.contracts.codec import BASE64
from handfast.contracts.exceptions import FieldProblem, InvalidEvent, NotFound, TooLarge, UsageError
from handfast.contracts.schema import documents
from handfast.contracts.schema.json_schema import Schema
from handfast.contracts.schema.places import TypedPlace

Path = tuple[str | int, ...]

_REFERENCE = SchemaValidator(blobs.reference())
_UPLOAD_KEYS = ("kind", "name", "content_type", BASE64)
_has_an_escaped_letter = jsontext.searcher(r"\\u00(2[eE]|[67])")
_NOT_IN_A_FILE_NAME = re.compile(r'[\x00-\x1f\x7f-\x9f\u200b-\u200f\u2028-\u202e\u2066-\u2069<>:"|?*]')


class Reference(NamedTuple):
    path: Path
    blob: Blob


def references_in(data: bytes) -> list[Reference]:
    """Return all that has the form of a reference in a document, in order, whatever its type."""
    try:
        value = pydantic_core.from_json(data) if may_refer(data) else None
    except ValueError:
        return []
    return references_among(value)


def references_among(value: Any) -> list[Reference]:
    """Do as `references_in` does, for JSON that is parsed."""
    return [Reference(path, blob) for path, marked in _marked(value, ()) if (blob := as_blob(marked))]


def as_blob(value: Any) -> Blob | None:
    """Return the Blob that a JSON value stands for, if that has the form of a reference."""
    if isinstance(value, dict) and value.get("kind") == KIND:
        with contextlib.suppress(ValidationError):
            return Blob.from_reference(_REFERENCE.validate_python(value))
    return None


def _marked(value: Any, path: Path) -> Iterator[tuple[Path, dict[str, Any]]]:
    if isinstance(value, dict) and value.get("kind") == KIND:
        yield path, value
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if isinstance(item, dict | list):
                yield from _marked(item, (*path, key))


def _typed_as_blobs(value: Any, schemas: Iterable[Schema]) -> Iterator[tuple[Path, dict[str, Any]]]:
    top = TypedPlace.top_of(schemas)
    for path, marked in list(_marked(value, ())):
        place, holder = top, value
        for key in path:
            place = (place.holding(holder) if isinstance(holder, dict) else place).inside(key)
            if not place.types:
                break
            holder = holder[key]
        if place.is_blob:
            yield path, marked


def refusal(
    path: Path, message: str, error: type[InvalidEvent] = InvalidEvent, *, kind: str = "attachment"
) -> InvalidEvent:
    """Return the error for a problem with one field."""
    problem = FieldProblem(path=path, kind=kind, message=message.removesuffix("."))
    return error(f"{problem}.", [problem])


def with_blobs_of(data: bytes, *schemas: Schema) -> bytes:
    """Return JSON that no model wrote, such that it knows the references which the schemas type as Blobs."""
    if not may_refer(data):
        return data
    typed = [blob for _, one in _typed_as_blobs(pydantic_core.from_json(data), schemas) if (blob := as_blob(one))]
    return _knowing(data, data, typed) if typed else data


def may_hold_files(data: bytes) -> bool:
    """Return whether JSON from outside may hold a file or a reference."""
    return may_refer(data) or _has_an_escaped_letter(data)


def with_inline_files(data: bytes, *schemas: Schema) -> bytes:
    """Return JSON from outside with a reference in the place of each file that it holds as base64.

    Only a place that one of the schemas types as a Blob is looked at. Raises InvalidEvent.
    """
    if not (schemas and may_hold_files(data)):
        return data
    value, found, is_changed = documents.parse(data, as_written=True), list[Blob](), not may_refer(data)
    for path, one in list(_typed_as_blobs(value, schemas)):
        if BASE64 in one:
            found.append(_inline_file(path, one))
            is_changed = True
            one.clear()
            one.update(found[-1].reference())
        elif blob := as_blob(one):
            found.append(blob)
    return _knowing(data, jsontext.dumps(value) if is_changed else data, found) if found else data


def _inline_file(path: Path, upload: dict[str, Any]) -> Blob:
    if unknown := [key for key in upload if key not in _UPLOAD_KEYS]:
        raise refusal(path, f"has the key {unknown[0]!r:.80}. A file has only {', '.join(_UPLOAD_KEYS)}")
    try:
        content = base64.b64decode("".join(upload[BASE64].split()), validate=True)
    except (ValueError, AttributeError):
        raise refusal((*path, BASE64), "is not base64") from None
    try:
        return Blob(content, upload.get("name", "attachment"), upload.get("content_type"))
    except UsageError as error:
        raise refusal(path, str(error), TooLarge if isinstance(error, TooLarge) else InvalidEvent) from None


def rewritten(original: bytes, value: Any, added: list[Blob]) -> bytes:
    """Return the JSON of a document that has been changed, with its earlier Blobs and those that were added."""
    return _knowing(original, jsontext.dumps(value), added)


def _knowing(original: bytes, data: bytes, added: list[Blob]) -> bytes:
    if isinstance(original, JsonWithBlobs):
        return JsonWithBlobs.of(data, source_of(added, original.source), original.blobs.union(added))
    return JsonWithBlobs.of(data, source_of(added), added) if added else data


async def first_missing(blobs: Iterable[Blob]) -> Blob | None:
    """Return the first Blob whose bytes cannot be read, as when a model has made its reference up."""
    for blob in dict.fromkeys(blobs):
        try:
            await blob.read()
        except NotFound:
            return blob
    return None


def header_type(blob: Blob) -> str:
    """Return an attachment's content type for a header. Its sender chose it, so it may be any text."""
    return blob.content_type.strip() if is_content_type(blob.content_type) else UNKNOWN_TYPE


def file_name(blob: Blob) -> str:
    """Return a name under which an attachment can be saved: no folder, no hidden file, and no control characters."""
    name = _NOT_IN_A_FILE_NAME.sub("_", re.split(r"[/\\]", blob.name)[-1]).lstrip(". -").rstrip(". ")
    return name.encode()[-200:].decode(errors="ignore").lstrip(". -") or "attachment"
