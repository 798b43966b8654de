"""The value that `ctx.once` stores, and the type that it is read back as."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any, get_type_hints

import pydantic_core
from pydantic import PydanticUserError, TypeAdapter, ValidationError

from handfast.contracts.errors import InvalidOutput
from handfast.contracts.exceptions import explain


class Memo:
    def __init__(self, key: str, function: Callable[[], Any], returns: Any) -> None:
        self._call = f"ctx.once({key!r:.100})"
        self._untyped = (hint := _annotation(function) if returns is None else returns) is Any
        try:
            self._adapter: TypeAdapter[Any] = TypeAdapter(hint)
        except PydanticUserError:
            raise InvalidOutput(f"{self._call} cannot store a {hint}. Return something that JSON can carry.") from None

    def dump(self, value: Any) -> bytes:
        """Whatever the value is, something is stored: the effect has happened, and must not happen again."""
        try:
            data = self._adapter.dump_json(value, by_alias=True, warnings=False)
            faithful = not self._untyped or pydantic_core.from_json(data) == value
        except ValueError:
            data, faithful = b"null", False
        return b'{"faithful":%s,"value":%s}' % (b"true" if faithful else b"false", data)

    def load(self, stored: bytes) -> Any:
        """The first caller too gets what was stored, so that a retry can see nothing different."""
        flag, _, data = stored[:-1].partition(b',"value":')
        if self._untyped and flag.endswith(b"false"):
            raise InvalidOutput(f"the result of {self._call} is not plain JSON. Name its type with returns=.")
        try:
            return self._adapter.validate_json(data)
        except ValidationError as error:
            raise InvalidOutput(f"the result of {self._call} does not fit its type: {explain(error)}") from None


def _annotation(function: Callable[[], Any]) -> Any:
    while isinstance(function, functools.partial):
        function = function.func
    with contextlib.suppress(NameError, TypeError):
        return get_type_hints(function, include_extras=True).get("return", Any)
    return Any
