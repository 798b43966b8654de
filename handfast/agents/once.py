"""The value that `ctx.once` stores, and the type that it is read back as."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any, get_type_hints

import pydantic_core
from pydantic import ConfigDict, PydanticUserError, TypeAdapter, ValidationError

from handfast.contracts.errors import InvalidOutput
from handfast.contracts.exceptions import explain

# Whatever a function returns, something is stored: its effect has happened, and must not happen again.
LOST = b'{"kept":"lost","value":null}'
_CONFIG = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64", ser_json_inf_nan="strings")


class Memo:
    def __init__(self, key: str, function: Callable[[], Any], returns: Any) -> None:
        self._call = f"ctx.once({key!r:.100})"
        self._untyped = (hint := _annotation(function) if returns is None else returns) is Any
        try:  # In a list, since a model by itself would take no config from here.
            self._adapter: TypeAdapter[Any] = TypeAdapter(list[hint], config=_CONFIG)  # type: ignore[valid-type]
        except PydanticUserError:
            raise InvalidOutput(f"{self._call} cannot store a {hint}. Return something that JSON can carry.") from None

    def dump(self, value: Any) -> bytes:
        try:
            data = self._adapter.dump_json([value], by_alias=True, warnings=False)
            plain = not self._untyped or pydantic_core.from_json(data) == [value]
        except ValueError:
            return LOST
        return b'{"kept":"%s","value":%s}' % (b"whole" if plain else b"untyped", data)

    def load(self, stored: bytes) -> Any:
        """The first caller too gets what was stored, so that a retry can see nothing different."""
        kept, _, data = stored[:-1].partition(b',"value":')
        if stored == LOST:
            raise InvalidOutput(
                f"the function of {self._call} has run, but its result was too big, or not something that JSON can "
                "carry. Return less. To run it again, use another key."
            )
        if self._untyped and kept.endswith(b'"untyped"'):
            raise InvalidOutput(f"the result of {self._call} is not plain JSON. Name its type with returns=.")
        try:
            return self._adapter.validate_json(data)[0]
        except ValidationError as error:
            raise InvalidOutput(f"the result of {self._call} does not fit its type: {explain(error)}") from None


def _annotation(function: Callable[[], Any]) -> Any:
    while isinstance(function, functools.partial):
        function = function.func
    with contextlib.suppress(NameError, TypeError):
        return get_type_hints(function, include_extras=True).get("return", Any)
    return Any
