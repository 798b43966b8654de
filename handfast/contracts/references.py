"""This module finds the references to attachments in JSON, and turns files from outside into such references."""

from __future__ import annotations

import base64
import contextlib
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import pydantic_core
from pydantic_core import SchemaValidator, ValidationError

from handfast.contracts import blobs, jsontext
from handfast.contracts.blobs import KIND, Blob, JsonWithBlobs, may_refer, source_of
from handfast.contracts.codec import BASE64
from handfast.contracts.exceptions import FieldProblem, InvalidEvent, TooLarge, UsageError
from handfast.contracts.schema import documents
from handfast.contracts.schema.json_schema import Schema
from handfast.contracts.schema.navigation import field_of, inlined, items_of, kinds

Path = tuple[str | int, ...]

_REFERENCE = SchemaValidator(blobs.reference())
_UPLOAD_KEYS = ("kind", "name", "content_type", BASE64)
_MOST_STEPS = 100
_has_an_escaped_letter = jsontext.searcher(r"\\u00(2[eE]|[67])")
_NOT_IN_A_FILE_NAME = re.compile(r'[\x00-\x1f\x7f-\x9f\u200b-\u200f\u2028-\u202e\u2066-\u2069<>:"|?*]')


class Reference(NamedTuple):
    path: Path
    blob: Blob


def references_in(data: bytes) -> list[Reference]:
    """Return the valid references in a document, in order."""
    try:
        value = pydantic_core.from_json(data) if may_refer(data) else None
    except ValueError:
        return []
    return references_among(value)


def references_among(value: Any) -> list[Reference]:
    """Do as `references_in` does, for JSON that is parsed."""
    found = []
    for path, marked in _marked(value, ()):
        with contextlib.suppress(ValidationError):
            found.append(Reference(path, Blob.from_reference(_REFERENCE.validate_python(marked))))
    return found


def _marked(value: Any, path: Path) -> Iterator[tuple[Path, dict[str, Any]]]:
    if isinstance(value, dict) and value.get("kind") == KIND:
        yield path, value
    elif isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if isinstance(item, dict | list):
                yield from _marked(item, (*path, key))


def refusal(path: Path, message: str, error: type[InvalidEvent] = InvalidEvent) -> InvalidEvent:
    """Return the error for a problem with the attachment in one field."""
    problem = FieldProblem(path=path, kind="attachment", message=message.removesuffix("."))
    return error(f"{problem}.", [problem])


def with_inline_files(data: bytes) -> bytes:
    """Return JSON from outside with a reference in the place of each file that it holds as base64.

    Raises InvalidEvent.
    """
    if not (may_refer(data) or _has_an_escaped_letter(data)):
        return data
    value, files = documents.parse(data, as_written=True), list[Blob]()
    marked = list(_marked(value, ()))
    for path, one in marked:
        if BASE64 in one:
            files.append(_inline_file(path, one))
            one.clear()
            one.update(files[-1].reference())
    return _rewritten(data, value, files) if marked else data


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


def with_fields(data: bytes, fields: Sequence[tuple[str, Blob | str]], schema: Schema) -> bytes:
    """Return JSON with further files and texts, each at a path such as `claim.pages.0`. Raises InvalidEvent.

    What is given for a field that the schema has as a list is added to that list.
    """
    if not isinstance(value := documents.parse(data, as_written=True), dict):
        raise InvalidEvent("the data must be a JSON object.")
    whole = inlined(schema)
    for field, item in fields:
        _place(value, whole, field, item.reference() if isinstance(item, Blob) else item)
    return _rewritten(data, value, [item for _, item in fields if isinstance(item, Blob)])


def _place(holder: Any, node: Schema, field: str, item: Any) -> None:
    path: Path = ()
    steps = field.split(".", _MOST_STEPS)
    for number, step in enumerate(steps, 1):
        key: Any = step
        if isinstance(holder, list):
            if not (step.isascii() and step.isdigit() and len(step) < 10 and (key := int(step)) <= len(holder)):
                raise refusal(path, f"is a list, so {step!r:.80} must be a number from 0 to {len(holder)}")
            holder.extend([None] * (key == len(holder)))
            node = items_of(node)
        elif isinstance(holder, dict) and holder.get("kind") != KIND:
            holder.setdefault(key, None)
            node = field_of(node, key) or {}
        else:
            raise refusal(path, "already has a value, so nothing can be put inside it")
        path, is_list = (*path, key), kinds(node) - {"null"} == {"array"}
        if holder[key] is None and (is_list or number < len(steps)):
            holder[key] = [] if is_list else {}
        if number < len(steps):
            holder = holder[key]
        elif isinstance(holder[key], list):
            holder[key].append(item)
        elif holder[key] is None:
            holder[key] = item
        else:
            raise refusal(path, "is given twice. Leave one of them out")


def _rewritten(original: bytes, value: Any, files: list[Blob]) -> bytes:
    earlier = original.source if isinstance(original, JsonWithBlobs) else None
    return JsonWithBlobs.of(jsontext.dumps(value), source_of(files, earlier))


def file_name(blob: Blob) -> str:
    """Return a name under which an attachment can be saved: no folder, no hidden file, and no control characters."""
    name = _NOT_IN_A_FILE_NAME.sub("_", re.split(r"[/\\]", blob.name)[-1]).lstrip(". -").rstrip(". ")
    return name.encode()[-200:].decode(errors="ignore").lstrip(". -") or "attachment"
