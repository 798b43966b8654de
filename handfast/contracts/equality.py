"""This module compares a value with what its JSON is read back as, and says where and why they differ.

It is stricter than `==`, which takes a member of one enum for that of another, and which a model may override. It is
also more lenient, since NaN, a time in the hour that the clocks repeat and an object without `__eq__` all survive JSON.
"""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any, NamedTuple
from uuid import UUID

from pydantic import BaseModel, Secret, SecretBytes, SecretStr

_SIMPLE = frozenset({str, int, float, bool, type(None), bytes, Decimal, datetime, date, time, timedelta, UUID})
_JSON = (str, int, float, bool, type(None), list, dict)
_SEQUENCES = (list, tuple, deque)
_SECRETS = (Secret, SecretStr, SecretBytes)
_ABSENT = object()

_SECRET = "is a secret, which is sent as asterisks. Send a reference to the secret instead"
_NOT_FINITE = (
    'is not finite, and would arrive as {got}. Declare it as a float in a model with ser_json_inf_nan="strings"'
)
_OTHER_VALUE = (
    "would arrive with another value, because a validator, a serializer or a setting of its model changes it on the "
    "way. A validator must leave a valid value as it is, and must read what the serializer writes"
)
_OTHER_ITEMS = "would arrive with other keys or items. JSON has only text for keys, so declare the type of the keys"
_OTHER_TYPE = "is {sent}, and would arrive as {got}. "
_SUBCLASS = (
    _OTHER_TYPE + "Declare the field as a union that names the subclass, with a Literal field to tell them apart"
)
_OTHER_MEMBER = _OTHER_TYPE + "Give each member of the union a Literal field that tells them apart"
_UNDECLARED = _OTHER_TYPE + "Declare the field with that very type, or give it a value of the type that it declares"


class Change(NamedTuple):
    """A change names a place in a value, and says what would become of it. It quotes no value, which may be secret."""

    path: tuple[str | int, ...]
    message: str


class Comparison:
    """This comparison is for a reader that has the same model. A field with `exclude=True` is no part of the value."""

    def change(self, sent: Any, got: Any) -> Change | None:
        kind = type(sent)
        if isinstance(sent, BaseModel):
            if kind is type(got) or _origin(sent) is _origin(got):
                return self._in_model(sent, got)
        elif isinstance(sent, _SECRETS):
            return Change((), _SECRET) if sent != got else None
        elif kind is type(got) or _are_related(sent, got):
            return self._in_value(sent, got)
        return self._in_type(sent, got)

    def _in_model(self, sent: BaseModel, got: BaseModel) -> Change | None:
        theirs = got.__dict__
        for name, one in sent.__dict__.items():
            other = theirs.get(name, _ABSENT)
            if type(one) is type(other) and type(one) in _SIMPLE and one == other:
                continue
            if (
                (field := sent.__pydantic_fields__.get(name))
                and not field.exclude
                and (found := self.change(one, other))
            ):
                return Change((name, *found.path), found.message)
        extra = sent.__pydantic_extra__
        return self._in_value(extra, got.__pydantic_extra__ or {}) if extra else None

    def _in_value(self, sent: Any, got: Any) -> Change | None:
        if isinstance(sent, Mapping | set | frozenset | list | tuple | deque):
            return self._in_collection(sent, got) if len(sent) == len(got) else Change((), _OTHER_ITEMS)
        if dataclasses.is_dataclass(sent):
            names = (field.name for field in dataclasses.fields(sent))
            return self._first((name, getattr(sent, name, None), getattr(got, name, None)) for name in names)
        return None if _are_equal(sent, got) else Change((), _OTHER_VALUE)

    def _in_collection(self, sent: Any, got: Any) -> Change | None:
        if isinstance(sent, _SEQUENCES):
            return self._first(zip(range(len(sent)), sent, got, strict=True))
        keys = {key: key for key in got}
        for key in sent:
            if key not in keys or (type(key) is not type(keys[key]) and self.change(key, keys[key])):
                return Change((), _OTHER_ITEMS if isinstance(sent, Mapping) else _OTHER_VALUE)
        return self._first((key, item, got[key]) for key, item in sent.items()) if isinstance(sent, Mapping) else None

    def _first(self, pairs: Iterable[tuple[Any, Any, Any]]) -> Change | None:
        for key, one, other in pairs:
            if type(one) is type(other) and type(one) in _SIMPLE and one == other:
                continue
            if found := self.change(one, other):
                return Change((key if type(key) is int else str(key)[:80], *found.path), found.message)
        return None

    def _in_type(self, sent: Any, got: Any) -> Change | None:
        """Compare two values of unrelated types. A default such as 0 may stand for a float or a Decimal."""
        if type(sent) in (int, float) and isinstance(got, int | float | Decimal):
            is_equal = sent == got or (isinstance(got, Decimal) and Decimal(repr(sent)) == got)
            return None if is_equal else Change((), _OTHER_VALUE)
        if isinstance(sent, float) and not math.isfinite(sent):
            message = _NOT_FINITE
        elif isinstance(sent, type(got)):
            message = _SUBCLASS
        else:
            message = _OTHER_MEMBER if _has_fields(sent) and _has_fields(got) else _UNDECLARED
        return Change((), message.format(sent=_named(sent), got=_named(got)))


class ComparisonOfResults(Comparison):
    """This comparison is for a result of `ctx.once`, which may be plain JSON that `returns=` is to make a value of."""

    def _in_model(self, sent: BaseModel, got: BaseModel) -> Change | None:
        excluded = (name for name, field in sent.__pydantic_fields__.items() if field.exclude)
        lost = next((name for name in excluded if self.change(getattr(sent, name), getattr(got, name))), None)
        return Change((lost,), "is excluded from the JSON. Drop exclude=True") if lost else super()._in_model(sent, got)

    def _in_type(self, sent: Any, got: Any) -> Change | None:
        is_json = type(sent) in _JSON and (type(sent) is not float or math.isfinite(sent))
        return None if is_json else super()._in_type(sent, got)

    def _in_collection(self, sent: Any, got: Any) -> Change | None:
        if type(sent) is dict and all(type(key) is str for key in sent) and sent.keys() != got.keys():
            return self._first(zip(sent, sent.values(), got.values(), strict=True))
        return super()._in_collection(sent, got)


class ComparisonAsText(Comparison):
    """This comparison is for readers that get only JSON, where a Decimal may become text, and a tuple a list.

    `in_model` checks a model that stands where no type is declared, by its own class.
    """

    def __init__(self, in_model: Callable[[BaseModel], Change | None]) -> None:
        self._in_undeclared_model = in_model

    def _in_collection(self, sent: Any, got: Any) -> Change | None:
        if isinstance(sent, Mapping):
            return self._first(zip(sent, sent.values(), got.values(), strict=True))
        return super()._in_collection(sent, got)

    def _in_type(self, sent: Any, got: Any) -> Change | None:
        if type(got) not in _JSON:
            return None if type(sent) in _JSON else super()._in_type(sent, got)
        if isinstance(sent, BaseModel):
            return self._in_undeclared_model(sent)
        if isinstance(sent, (*_SEQUENCES, set, frozenset)) and isinstance(got, list):
            return self._in_value(list(sent), got)
        if dataclasses.is_dataclass(sent) and isinstance(got, dict):
            names = [field.name for field in dataclasses.fields(sent) if field.name in got]
            return self._first((name, getattr(sent, name), got[name]) for name in names)
        return super()._in_type(sent, got) if isinstance(sent, float) and got is None else None


def _origin(value: Any) -> type:
    """Return the class of a value. For a generic model, that is the class without its parameters."""
    return (isinstance(value, BaseModel) and value.__pydantic_generic_metadata__["origin"]) or type(value)


def _has_fields(value: Any) -> bool:
    return isinstance(value, BaseModel) or dataclasses.is_dataclass(value) or hasattr(value, "_fields")


def _are_related(sent: Any, got: Any) -> bool:
    """Return whether two types may stand for each other, as a str and a StrEnum do, or a dict and a Counter."""
    if isinstance(sent, Mapping) and isinstance(got, Mapping):
        return True
    if isinstance(sent, set | frozenset) and isinstance(got, set | frozenset):
        return True
    is_kin = isinstance(sent, type(got)) or isinstance(got, type(sent))
    return is_kin and not (_has_fields(got) or dataclasses.is_dataclass(sent))


def _are_equal(sent: Any, got: Any) -> bool:
    if isinstance(sent, datetime) and isinstance(got, datetime):
        return (sent.replace(tzinfo=None), sent.utcoffset()) == (got.replace(tzinfo=None), got.utcoffset())
    if isinstance(sent, float | Decimal) and isinstance(got, float | Decimal) and math.isnan(sent):
        return math.isnan(got)
    with contextlib.suppress(ValueError, TypeError):  # An array's comparison has no truth value.
        if sent == got:
            return True
    with contextlib.suppress(TypeError):  # The value cannot be pickled.
        if type(sent) is type(got) and type(sent) not in _SIMPLE:
            return not Comparison().change(sent.__reduce_ex__(4)[1:3], got.__reduce_ex__(4)[1:3])
    return False


def _named(value: Any) -> str:
    name = type(value).__name__
    return "None" if value is None else f"{'an' if name[0] in 'AEIOaeio' else 'a'} {name}"
