"""A codec turns the values of one type into JSON and back, and refuses a value that would not arrive equal.

Pydantic does the work. On its own it rounds each fractional number to a float before any field sees it, and it carries
only bytes that are valid UTF-8. So a codec gives the rare document that needs more to a copy of the type's schema,
which reads numbers from their digits, and other bytes from the object `{"base64": ...}`.

A large document goes to a copy of the schema that stops early, so that refusing it costs no more than reading it.
"""

from __future__ import annotations

import base64
import contextlib
import functools
import json
import math
import re
import uuid
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from decimal import Decimal
from typing import Any, Self

import pydantic_core
from pydantic import BaseModel, ConfigDict, TypeAdapter, ValidationError
from pydantic_core import PydanticSerializationUnexpectedValue, SchemaSerializer, SchemaValidator, core_schema

from handfast.contracts import jsontext
from handfast.contracts.blobs import JsonWithBlobs, may_refer, reading_from, with_source_of, with_written_blobs
from handfast.contracts.core_schemas import CONTAINERS, REFUSED, Core, failing_fast, rewritten, without_errors
from handfast.contracts.equality import Change, Comparison, ComparisonAsText
from handfast.contracts.exceptions import LARGE_DOCUMENT, FieldProblem, InvalidEvent
from handfast.contracts.jsontext import START_OF_A_NUMBER

BASE64 = "base64"
_STRICT_IN_JSON_TOO = frozenset({"str", "int", "float", "bool"})
_WRITTEN_AS_TEXT = frozenset({"date", "time", "datetime", "timedelta", "uuid", "url", "multi-host-url", "enum"})
_MAY_BE_STRICT = (
    _WRITTEN_AS_TEXT | CONTAINERS | {"bytes", "decimal", "fraction", "complex", "model", "dataclass", "typed-dict"}
)

# For each kind of field, these patterns match the JSON that Pydantic alone may misread.
_NEARLY_WHOLE = START_OF_A_NUMBER + r"([0-9]{9,}[.eE]|[0-9]+\.(0{7}|9{7})|[0-9.]+[eE]\+?[0-9])"
_SUSPECT = {
    **dict.fromkeys(("decimal", "function-before", "function-wrap", "function-plain"), jsontext.MAY_BE_RESPELLED),
    "any": jsontext.MAY_BE_ROUNDED,
    "int": _NEARLY_WHOLE,
}
_BEYOND_PYDANTIC = {
    "bytes": rf'\{{\s*"{BASE64}"',
    "float": START_OF_A_NUMBER + r'([0-9]{16,}\s*[,}\]]|"?[-+]?[0-9.]+[eE]\+?[0-9]{3}|"[-+]?[0-9]{300})',
}


class WouldChange(InvalidEvent):
    """A value would not arrive as it was sent."""

    def __init__(self, change: Change) -> None:
        problem = FieldProblem(path=change.path, kind="invalid", message=change.message)
        super().__init__(f"{problem}.", [problem])


class Codec:
    def __init__(self, schema: Any, config: Any = None, *, model: type[BaseModel] | None = None) -> None:
        """`schema` is a core schema. With `model`, that model's own validator and serializer are used."""
        self._schema, self._config, self._model = schema, config, model
        self._validate = model.model_validate_json if model else SchemaValidator(schema, config).validate_json
        self._kinds = kinds = set[str]()
        rewritten(schema, functools.partial(_note_kind, kinds))
        beyond = [pattern for kind, pattern in _BEYOND_PYDANTIC.items() if kind in kinds]
        suspect = sorted({pattern for kind, pattern in _SUSPECT.items() if kind in kinds})
        self._is_suspect, self._is_beyond = _searcher(*beyond, *suspect), _searcher(*beyond)

    @classmethod
    def of(cls, annotation: Any, config: ConfigDict) -> Self:
        """Return the codec of a list of one such value, since Pydantic takes no configuration for a bare model."""
        return cls(TypeAdapter(list[annotation], config=config).core_schema, dict(config))

    def read(self, data: bytes) -> Any:
        """Raises ValidationError, or InvalidEvent for a number that is out of range."""
        if type(data) is JsonWithBlobs:
            with reading_from(data.source):
                return self.read(bytes(data))
        is_large = len(data) > LARGE_DOCUMENT
        if self._is_suspect and self._is_suspect(data) and (parsed := self._parse_if_needed(data)):
            return (self._exact_validator_of_large if is_large else self._exact_validator).validate_python(parsed[0])
        return self._read_large(data) if is_large else self._validate(data)

    def _read_large(self, data: bytes) -> Any:
        """Take the errors from the parsed document, since each error in JSON gets its own copy of what it is about."""
        if (value := self._validate_large(data)) is not REFUSED:
            return value
        self._exact_validator_of_large.validate_python(pydantic_core.from_json(data))
        return self._validator_for(self._failing_fast).validate_json(data)  # Only its JSON form is refused.

    def _parse_if_needed(self, data: bytes) -> list[Any]:
        """Return a list of the parsed document, or an empty list if Pydantic reads it well by itself."""
        numbers = _Numbers()
        try:
            pydantic_core.from_json(data)
        except ValueError:
            return []
        value = json.loads(data, parse_float=numbers.parse)
        return [value] if numbers.need_care or (self._is_beyond and self._is_beyond(data)) else []

    def dump(self, value: Any, **options: Any) -> bytes:
        """Return a value's JSON, unchecked. Raises InvalidEvent."""
        data = self._dump(value, options)
        return with_written_blobs(data, functools.partial(self._dump, value, options)) if may_refer(data) else data

    def _dump(self, value: Any, options: dict[str, Any]) -> bytes:
        try:
            try:
                return self._serializer.to_json(value, by_alias=True, warnings=False, **options)
            except ValueError:
                if "bytes" not in self._kinds:
                    raise
                return self._binary_serializer.to_json(value, by_alias=True, warnings=False, **options)
        except ValueError as error:
            raise InvalidEvent(f"it cannot be written as JSON: {error}") from None

    def write(self, value: Any, comparison: Comparison = Comparison()) -> bytes:  # noqa: B008
        """Return a value's JSON, once that has been read back as an equal value.

        Raises InvalidEvent, or ValidationError, since assignment and `model_construct` skip validation.
        """
        data = self.dump(value)
        if change := comparison.change(value, self.read(data)):
            if (again := self._with_long_numbers(value)) != data:
                data, change = again, comparison.change(value, self.read(again))
            if change:
                raise WouldChange(change)
        return data

    def _with_long_numbers(self, value: Any) -> bytes:
        """Write each number that came in an untyped field with more digits than a float has as a number again."""
        before = _MARK.set(mark := uuid.uuid4().hex)
        try:
            marked = self.dump(value)
            return with_source_of(marked, re.sub(rf'"{mark}([^"]+)"'.encode(), rb"\1", marked))
        finally:
            _MARK.reset(before)

    @functools.cached_property
    def _serializer(self) -> SchemaSerializer:
        return self._model.__pydantic_serializer__ if self._model else SchemaSerializer(self._schema, self._config)

    @functools.cached_property
    def _exact_validator(self) -> SchemaValidator:
        return self._exact_validator_for(self._schema)

    @functools.cached_property
    def _exact_validator_of_large(self) -> SchemaValidator:
        return self._exact_validator_for(self._failing_fast)

    def _exact_validator_for(self, schema: Core) -> SchemaValidator:
        exact = functools.partial(_exact, schema.get("definitions", []))
        return self._validator_for(rewritten(schema, exact, self._config))

    def _validator_for(self, copy: Core) -> SchemaValidator:
        return SchemaValidator(copy, self._config, _use_prebuilt=False)

    @functools.cached_property
    def _failing_fast(self) -> Core:
        return failing_fast(self._schema, self._config)

    @functools.cached_property
    def _validate_large(self) -> Callable[[bytes], Any]:
        if self._model and _reads_in_its_own_way(self._model):
            return self._validate
        return self._validator_for(without_errors(self._failing_fast)).validate_json

    @functools.cached_property
    def _binary_serializer(self) -> SchemaSerializer:
        return SchemaSerializer(rewritten(self._schema, _binary, self._config), self._config, _use_prebuilt=False)

    @functools.cached_property
    def has_generated_defaults(self) -> bool:
        """Whether a field anywhere in the type has a default factory that may give another value each time."""
        return "generated" in self._kinds


def _reads_in_its_own_way(model: type[BaseModel]) -> bool:
    return any("model_validate_json" in vars(base) for base in model.__mro__ if base is not BaseModel)


def codec_of(model: type[BaseModel]) -> Codec:
    """Return a model's codec, which is kept on its class."""
    codec: Codec | None = model.__dict__.get("__codec__")
    if codec is None:
        model.model_rebuild(raise_errors=False)
        codec = model.__codec__ = Codec(model.__pydantic_core_schema__, model=model)  # type: ignore[attr-defined]
    return codec


def _change_in_model(value: BaseModel) -> Change | None:
    codec = codec_of(type(value))
    with contextlib.suppress(ValidationError):  # The model cannot read its own JSON, and nobody will ask it to.
        return AS_TEXT.change(value, codec.read(codec.dump(value)))
    return None


AS_TEXT = ComparisonAsText(_change_in_model)


def untyped_json(value: Any, fallback: Callable[[Any], Any] | None = None) -> bytes:
    """Return the JSON of a value for a reader that has no model of it. Raises InvalidEvent if any of it is lost."""

    def write() -> bytes:
        return pydantic_core.to_json(_with_binary_data(value), fallback=fallback, inf_nan_mode="strings")

    try:
        data = write()
    except ValueError as error:
        raise InvalidEvent(f"it cannot be written as JSON: {error}") from None
    if change := AS_TEXT.change(value, pydantic_core.from_json(data)):
        raise WouldChange(change)
    return with_written_blobs(data, write) if may_refer(data) else data


def _with_binary_data(value: Any) -> Any:
    """Put bytes, and models that may hold some, into the JSON form that they have in an event."""
    if isinstance(value, BaseModel):
        return pydantic_core.from_json(codec_of(type(value)).dump(value))
    if isinstance(value, dict):
        return {key: _with_binary_data(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_with_binary_data, value))
    return bytes_as_json(value) if isinstance(value, bytes) else value


def bytes_as_json(data: bytes) -> str | dict[str, str]:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return {BASE64: base64.b64encode(data).decode()}


def bytes_from_json(value: Any) -> Any:
    """Return the bytes that `{"base64": ...}` stands for, and any other value as it is. Raises ValueError."""
    if isinstance(value, dict) and value.keys() == {BASE64} and isinstance(value[BASE64], str):
        return base64.b64decode(value[BASE64], validate=True)
    return value


class _Spelled(float):
    """A float that remembers its digits. Pydantic makes a Decimal from a float's `str`."""

    text: str

    def __str__(self) -> str:
        return self.text


_MARK = ContextVar("mark", default="")


class _LongNumber(Decimal):
    """A JSON number that no float holds. Pydantic writes it as its `str` in quotes, which a mark lets us undo."""

    def __str__(self) -> str:
        return _MARK.get() + super().__str__()


class _Numbers:
    need_care = False

    def parse(self, text: str) -> float | Decimal:
        if type(jsontext.number_as_written(text)) is float and abs(plain := float(text)) < 2**53:
            return plain
        self.need_care = True
        if isinstance(read := jsontext.number(text), float):
            read = _Spelled(read)
            read.text = text
            return read
        return _LongNumber(read)


@functools.cache
def _searcher(*patterns: str) -> Callable[[bytes], bool] | None:
    return jsontext.json_searcher("|".join(patterns)) if patterns else None


def _note_kind(kinds: set[str], node: Core, _: Core, config: Mapping[str, Any]) -> Core:
    kinds.add(node["type"])
    if node.get("default_factory") not in (None, list, dict, set, frozenset, tuple):
        kinds.add("generated")
    if node.get("coerce_numbers_to_str", config.get("coerce_numbers_to_str")):
        kinds.add("decimal")
    if config.get("extra_fields_behavior") == "allow":
        kinds.add("any")
    return node


def _exact(definitions: list[Core], node: Core, original: Core, config: Any) -> Any:
    """Make one part of a schema read a parsed document as it would read the JSON."""
    kind = node["type"]
    if kind == "json-or-python":
        node["python_schema"] = node["json_schema"]
    if kind in _MAY_BE_STRICT:
        node["strict"] = False
    if keys := node.get("keys_schema"):  # A key is text in JSON, whatever its type.
        node["keys_schema"] = rewritten(keys, _lax)
    if before := _BEFORE.get(kind):
        return core_schema.no_info_before_validator_function(before, node, ref=node.pop("ref", None))
    if kind == "union" or (kind in _WRITTEN_AS_TEXT and original.get("strict", config.get("strict"))):
        as_in_json = _AsInJson(
            {"type": "definitions", "schema": _without_ref(original), "definitions": definitions}, config
        )
        return core_schema.no_info_wrap_validator_function(as_in_json, node, ref=node.pop("ref", None))
    return node


def _without_ref(node: Core) -> Core:
    return {key: item for key, item in node.items() if key != "ref"}


class _AsInJson:
    """This validator reads a plain value from JSON again, where Pydantic's rules for Python would give another result.

    In JSON, a union may take text for a date, and a strict date takes text but no number.
    """

    def __init__(self, schema: Core, config: Any) -> None:
        self._schema, self._config, self._is_union = schema, config, schema["schema"]["type"] == "union"

    @functools.cached_property
    def _validator(self) -> SchemaValidator:
        return SchemaValidator(self._schema, self._config)

    def __call__(self, value: Any, as_in_python: Callable[[Any], Any]) -> Any:
        if not isinstance(value, str if self._is_union else str | int | float):
            return as_in_python(Decimal(value) if isinstance(value, _LongNumber) else value)
        read = self._validator.validate_json(pydantic_core.to_json(value))
        if isinstance(read, float):
            _as_float(value)
        return read


def _lax(node: Core, *_: object) -> Core:
    return node | {"strict": False} if node["type"] in _STRICT_IN_JSON_TOO else node


def _as_int(value: Any) -> Any:
    return Decimal(value.text) if isinstance(value, _Spelled) else value


def _as_float(value: Any) -> Any:
    if type(value) is int and not jsontext.is_a_float(value):
        raise ValueError("this integer has more digits than a float holds. Declare the field as an int or a Decimal")
    if isinstance(value, str) and any(map(str.isdigit, value)):
        with contextlib.suppress(ValueError):
            value = math.inf if math.isinf(float(value)) else value
        if value == math.inf:
            raise ValueError("this number is too large for a float. Declare the field as a Decimal")
    return float(value) if isinstance(value, _Spelled) else value


_BEFORE: dict[str, Callable[[Any], Any]] = {"int": _as_int, "float": _as_float, "bytes": bytes_from_json}


def _binary(node: Core, _: Core, config: Mapping[str, Any]) -> Core:
    if node["type"] == "bytes" and "serialization" not in node and config.get("ser_json_bytes", "utf8") == "utf8":
        node["serialization"] = core_schema.plain_serializer_function_ser_schema(_write_bytes, when_used="json")
    return node


def _write_bytes(value: Any) -> str | dict[str, str]:
    if not isinstance(value, bytes):  # A union offers each of its members the value.
        raise PydanticSerializationUnexpectedValue("expected bytes")
    return bytes_as_json(value)
