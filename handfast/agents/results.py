"""This module writes the result of a `ctx.once` function for storage, and reads it back as its declared type."""

from __future__ import annotations

import contextlib
import functools
import json
from collections.abc import Callable
from typing import Any, get_type_hints

from pydantic import ConfigDict, PydanticUserError, ValidationError

from handfast.contracts.blobs import with_source_of
from handfast.contracts.codec import AS_TEXT, Codec
from handfast.contracts.equality import Change, ComparisonOfResults
from handfast.contracts.errors import InvalidOutput
from handfast.contracts.exceptions import InvalidEvent, explain, field_path
from handfast.core.facts import digest

LOST = b'{"kept":"lost","value":null}'
"""This is stored in place of a result that is too big, so that the function's effect is not repeated."""
_REFUSED = b'{"kept":"refused","value":'
_NOT_JSON = "is not something that JSON can carry."
_CONFIG = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64", ser_json_inf_nan="strings")


def refused(why: str) -> bytes:
    """Return what is stored in place of a result that cannot be kept for another reason than its size."""
    return b"%s%s}" % (_REFUSED, json.dumps(why[:500]).encode())


class StoredResult:
    def __init__(self, key: str, function: Callable[[], Any], returns: Any) -> None:
        self.call = f"ctx.once({key!r:.100})"
        hint = _annotation(function) if returns is None else returns
        self._misfit = b"untyped" if hint is Any else b"not " + digest(repr(hint)).encode()
        """This marks JSON that holds the whole result, and that this type would read as another value."""
        self._problem = ""
        try:
            self._codec = Codec.of(hint, _CONFIG)
        except PydanticUserError:
            raise InvalidOutput(f"{self.call} cannot store a {hint}. Return something that JSON can carry.") from None

    def dump(self, value: Any) -> bytes:
        try:
            data = self._codec.dump([value])
        except InvalidEvent:
            return refused(_NOT_JSON)
        kept = b"whole"
        with contextlib.suppress(ValueError):  # `load` says why it does not fit its type.
            if change := ComparisonOfResults().change([value], read := self._codec.read(data)):
                lost = AS_TEXT.change([value], read)
                self._note(lost or change)
                if lost:
                    return refused(_NOT_JSON + self._problem)
                kept = self._misfit
        return with_source_of(data, b'{"kept":"%s","value":%s}' % (kept, data))

    def _note(self, change: Change) -> None:
        self._problem = f" {field_path(change.path[1:])}: {change.message}."

    def load(self, stored: bytes) -> Any:
        """Return the stored result. The first attempt reads it this way too, so that a retry sees the same value."""
        kept, _, data = stored[:-1].partition(b',"value":')
        if stored == LOST or stored.startswith(_REFUSED):
            # Earlier releases stored LOST for both reasons.
            why = f"was too big, or {_NOT_JSON} Return less." if stored == LOST else json.loads(data)
            raise InvalidOutput(
                f"the function of {self.call} has run, but its result {why} To run it again, use another key."
            )
        if kept.endswith(b'"%s"' % self._misfit):
            why = "is not plain JSON" if self._misfit == b"untyped" else "would be read back as another value"
            raise InvalidOutput(f"the result of {self.call} {why}. Name its type with returns=.{self._problem}")
        try:
            return self._codec.read(with_source_of(stored, data))[0]
        except (ValidationError, InvalidEvent) as error:
            why = explain(error) if isinstance(error, ValidationError) else str(error)
            raise InvalidOutput(f"the result of {self.call} does not fit its type: {why}") from None


def _annotation(function: Callable[[], Any]) -> Any:
    while isinstance(function, functools.partial):
        function = function.func
    with contextlib.suppress(NameError, TypeError):
        return get_type_hints(function, include_extras=True).get("return", Any)
    return Any
