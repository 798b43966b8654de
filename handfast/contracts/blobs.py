"""This module defines `Blob`, the field for an attachment, and how its bytes follow its JSON.

A Blob's JSON is a reference that holds none of its bytes. JSON that has such references is passed around as a
`JsonWithBlobs`, which knows where their bytes are. A codec returns one when it writes a value, so that the sender can
store the bytes before the fact. The log returns one when it reads a fact, so that each Blob reads from that fact's run.

Only a type makes a Blob. Data that merely looks like a reference, as in a `dict`, is neither stored nor refused.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import re
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from pathlib import Path
from typing import Any, Self

from pydantic_core import PydanticSerializationUnexpectedValue, SchemaSerializer, core_schema

from handfast.contracts.exceptions import NotFound, TooLarge, UsageError

KIND = "handfast.blob"
"""Every reference has this as its `kind`, by which it is found in JSON without a schema."""
MARK = f'"{KIND}"'.encode()
SHA256 = "^[0-9a-f]{64}$"
LONGEST_NAME = 255
LARGEST = 512 * 1024 * 1024
"""No setting allows a larger attachment, since its bytes are held in memory."""
UNKNOWN_TYPE = "application/octet-stream"

_CONTENT_TYPE = re.compile(r"[\w.+!#$&^-]+/[\w.+!#$&^-]+( *;[ -~]*)?", re.ASCII)
_OFFICE = "application/vnd.openxmlformats-officedocument"
# Python's table has these in only some of its releases, and a reference must be the same in every process.
_TYPES = {
    ".docx": f"{_OFFICE}.wordprocessingml.document",
    ".pptx": f"{_OFFICE}.presentationml.presentation",
    ".xlsx": f"{_OFFICE}.spreadsheetml.sheet",
    ".gz": "application/gzip",
    ".js": "text/javascript",
    ".md": "text/markdown",
    ".rtf": "application/rtf",
    ".wav": "audio/wav",
    ".webp": "image/webp",
    ".xml": "application/xml",
    ".yaml": "application/yaml",
    ".yml": "application/yaml",
}

Source = Callable[[str], Awaitable[bytes]]
"""A source returns the bytes that have a SHA-256, or raises NotFound."""

OWN_RUN: ContextVar[Source | None] = ContextVar("own_run", default=None)
"""In a handler, this is the source of its run. A Blob that was made from a bare reference reads from there."""
_READING: ContextVar[Source | None] = ContextVar("reading", default=None)
_WRITTEN: ContextVar[list[Blob] | None] = ContextVar("written", default=None)


class Blob:
    """An attachment: `class Upload(Event, name="upload"): document: Blob`.

    Its bytes are stored once for a run, and are fetched only by `read`. Blobs are immutable, and are equal if their
    names, content types and bytes are.
    """

    __slots__ = ("_data", "_source", "content_type", "name", "sha256", "size")

    name: str
    """This is the sender's own text, so it may not be safe to use as a path."""
    content_type: str
    """This is the media type that the sender gave, or that was guessed from the name."""
    size: int
    """This is the number of bytes."""
    sha256: str
    """This is the hash of the bytes, in hex."""
    _data: bytes | None
    _source: Source | None

    def __init__(self, data: bytes, name: str = "attachment", content_type: str | None = None) -> None:
        """Without a `content_type`, that is guessed from the name."""
        if not isinstance(data, bytes | bytearray | memoryview):
            raise UsageError(
                f"a Blob takes bytes, and this is a {type(data).__name__}. Encode text, or use Blob.from_path(path)."
            )
        if not (isinstance(name, str) and 0 < len(name) <= LONGEST_NAME and name == _as_unicode(name)):
            raise UsageError(f"the name {name!r:.80} of an attachment must be text of 1 to {LONGEST_NAME} characters.")
        if content_type is None:
            content_type = _known_types().get(os.path.splitext(name)[1].lower(), UNKNOWN_TYPE)
        if not is_content_type(content_type):
            raise UsageError(f'{content_type!r:.80} is not a content type. Write one like "application/pdf".')
        check_size(name, len(data := bytes(data)), LARGEST)
        self._set(name, content_type, len(data), hashlib.sha256(data).hexdigest(), data, None)

    @classmethod
    def from_path(
        cls, path: str | os.PathLike[str], *, name: str | None = None, content_type: str | None = None
    ) -> Self:
        """Read a file now, so that it may be changed or removed afterwards. By default the Blob has the file's name."""
        name = _as_unicode(Path(path).name) if name is None else name
        try:
            with open(path, "rb") as file:
                check_size(name, os.fstat(file.fileno()).st_size, LARGEST)
                data = file.read(LARGEST + 1)  # A pipe has no size.
        except OSError as error:
            raise UsageError(f"cannot read {path}: {error.strerror}.") from None
        return cls(data, name, content_type)

    @classmethod
    def from_reference(cls, reference: Mapping[str, Any]) -> Self:
        """Return the Blob that a valid reference stands for. A handler can read it if its own run has the bytes."""
        blob = object.__new__(cls)
        name, content_type, size, sha256 = (reference[key] for key in ("name", "content_type", "size", "sha256"))
        blob._set(name, content_type, size, sha256, None, _READING.get())
        return blob

    async def read(self) -> bytes:
        """Return the bytes. Each call fetches them anew. Raises NotFound if the run does not have them."""
        if self._data is not None:
            return self._data
        if (source := self._source or OWN_RUN.get()) is None:
            raise NotFound(
                f"the attachment {self.name!r} is only a reference here. Take it from an event that a run has given "
                "you, as `run.result` does."
            )
        if len(data := await source(self.sha256)) != self.size:
            raise NotFound(f"the attachment {self.name!r} has {len(data):,} bytes, and its reference says otherwise.")
        return data

    def reference(self) -> dict[str, Any]:
        """Return the JSON that stands for this Blob in an event."""
        fields = {"name": self.name, "content_type": self.content_type, "size": self.size, "sha256": self.sha256}
        return {"kind": KIND, **fields}

    def _set(self, *values: object) -> None:
        for slot, value in zip(("name", "content_type", "size", "sha256", "_data", "_source"), values, strict=True):
            object.__setattr__(self, slot, value)

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError("a Blob cannot be changed. Make another with Blob(await blob.read(), name=...).")

    def __getstate__(self) -> tuple[Any, ...]:
        return self.name, self.content_type, self.size, self.sha256, self._data

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self._set(*state, None)

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, _: object) -> Self:
        return self

    def __eq__(self, other: object) -> bool:
        return self.reference() == other.reference() if isinstance(other, Blob) else NotImplemented

    def __hash__(self) -> int:
        return hash(self.sha256)

    def __repr__(self) -> str:
        return f"Blob(name={self.name!r}, content_type={self.content_type!r}, size={self.size})"

    @classmethod
    def __get_pydantic_core_schema__(cls, *_: object) -> core_schema.CoreSchema:
        # Only JSON gets the reference, so `Other(**event.model_dump())` keeps the Blob and its bytes.
        written = core_schema.plain_serializer_function_ser_schema(_write, when_used="json", return_schema=reference())
        from_json = core_schema.no_info_after_validator_function(Blob.from_reference, reference())
        from_python = core_schema.union_schema(
            [core_schema.is_instance_schema(Blob), from_json],
            custom_error_type="blob_type",
            custom_error_message="Input should be a Blob. Make one with Blob(data, name=...) or Blob.from_path(path)",
        )
        return core_schema.json_or_python_schema(from_json, from_python, serialization=written)


def reference() -> core_schema.TypedDictSchema:
    """Return the core schema of a reference."""
    fields = {
        "kind": core_schema.literal_schema([KIND]),
        "name": core_schema.str_schema(min_length=1, max_length=LONGEST_NAME),
        "content_type": core_schema.str_schema(min_length=1, max_length=LONGEST_NAME),
        "size": core_schema.int_schema(ge=0),
        "sha256": core_schema.str_schema(min_length=64, max_length=64, pattern=SHA256),
    }
    # With a configuration of its own, it takes no settings from the model around it, such as `str_to_lower`.
    config = core_schema.CoreConfig(title="Blob")
    return core_schema.typed_dict_schema(
        {name: core_schema.typed_dict_field(schema) for name, schema in fields.items()}, config=config
    )


def _write(value: object) -> dict[str, Any]:
    if not isinstance(value, Blob):  # A union offers each of its members the value.
        raise PydanticSerializationUnexpectedValue("expected a Blob")
    if (written := _WRITTEN.get()) is not None:
        written.append(value)
    return value.reference()


# Pydantic uses this where no type is declared, as in a mapping that is given as a person's answer.
Blob.__pydantic_serializer__ = SchemaSerializer(Blob.__get_pydantic_core_schema__())  # type: ignore[attr-defined]


def is_core_of_a_blob(core: Mapping[str, Any]) -> bool:
    return core.get("serialization", {}).get("function") is _write


def is_content_type(text: object) -> bool:
    return isinstance(text, str) and len(text) <= LONGEST_NAME and _CONTENT_TYPE.fullmatch(text) is not None


def check_size(name: str, size: int, limit: int) -> None:
    if size > limit:
        fix = "Split it, or send its address instead" + (
            "" if size > LARGEST else ", or raise HANDFAST_MAX_EVENT_BYTES"
        )
        raise TooLarge(f"the attachment {name!r} has {size:,} bytes, which is over the limit of {limit:,}. {fix}.")


def _as_unicode(text: str) -> str:
    return text.encode(errors="replace").decode()


@functools.cache
def _known_types() -> dict[str, str]:
    """Return the content type of each suffix. The machine's own tables are left out, since they differ."""
    import mimetypes

    return mimetypes.MimeTypes().types_map[True] | _TYPES


class JsonWithBlobs(bytes):
    """This JSON may hold references, and `source` has their bytes."""

    source: Source
    blobs: frozenset[Blob]
    """These stand in places that are typed as Blob, so the run must have their bytes before it stores this JSON."""

    @classmethod
    def of(cls, data: bytes, source: Source, blobs: Iterable[Blob] = ()) -> Self:
        made = cls(data)
        made.source, made.blobs = source, frozenset(blobs)
        return made


def attached_size(data: bytes | None) -> int:
    """Return how many bytes the attachments of some JSON take in a run, which stores equal ones once."""
    return sum({blob.sha256: blob.size for blob in data.blobs}.values()) if type(data) is JsonWithBlobs else 0


def may_refer(data: bytes) -> bool:
    """Return whether JSON that handfast wrote may hold a reference. Every event is asked, so this must be quick."""
    return data.find(MARK) >= 0


def with_source_of(original: bytes, data: bytes) -> bytes:
    """Return JSON that was made from other JSON, with the source and the Blobs that the original has."""
    return JsonWithBlobs.of(data, original.source, original.blobs) if isinstance(original, JsonWithBlobs) else data


def source_of(blobs: Iterable[Blob], otherwise: Source | None = None) -> Source:
    """Return a source that reads from these Blobs."""
    by_hash: dict[str, list[Blob]] = {}
    for blob in blobs:
        by_hash.setdefault(blob.sha256, []).append(blob)

    async def read(sha256: str) -> bytes:
        for blob in by_hash.get(sha256, ()):
            with contextlib.suppress(NotFound):
                return await blob.read()
        if source := otherwise or OWN_RUN.get():
            return await source(sha256)
        raise NotFound(f"there is no attachment with the SHA-256 {sha256}.")

    return read


def with_written_blobs(data: bytes, write_again: Callable[[], object]) -> bytes:
    """Give JSON that `may_refer` the Blobs that it was written from, if there are any.

    They are found by writing it again, so that a value with no Blob pays nothing for the search.
    """
    if _WRITTEN.get() is not None:  # This is a part of a larger value, which is being written again.
        return data
    before = _WRITTEN.set(written := list[Blob]())
    try:
        write_again()
    finally:
        _WRITTEN.reset(before)
    return JsonWithBlobs.of(data, source_of(written), written) if written else data


@contextlib.contextmanager
def reading_from(source: Source) -> Iterator[None]:
    """Have each Blob that is made from a reference meanwhile read from this source."""
    before = _READING.set(source)
    try:
        yield
    finally:
        _READING.reset(before)
