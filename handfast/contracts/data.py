"""The base of the small declarations that a contract stores as data."""

from __future__ import annotations

from typing import Any

from pydantic import BaseModel


class Declared(BaseModel, frozen=True):
    """Each has a constructor that checks a declaration. What the registry holds is validated without it."""

    def _set(self, **fields: Any) -> None:
        BaseModel.__init__(self, **fields)

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: Any) -> Any:
        cls.__pydantic_custom_init__ = False
        return handler(source)
