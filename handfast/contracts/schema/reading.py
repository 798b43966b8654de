"""This module derives the schema of a reader that has no model, such as a flow or a language model."""

from __future__ import annotations

from typing import Any

from handfast.contracts.schema.navigation import mapped

_OF_PYTHON = {"x-validators", "x-serializer", "x-revalidated", "x-then", "x-pydantic", "x-field", "default"}


def without_code(node: Any) -> Any:
    """Return a writer's schema without Python-only keywords and defaults, and allowing extra fields.

    Such a reader runs no Pydantic validators, and is not affected when a field is added.
    """
    if isinstance(node, list):
        return [without_code(item) for item in node]
    if not isinstance(node, dict):
        return node
    is_closed = node.get("additionalProperties") is False
    return mapped(node, without_code, _OF_PYTHON | {"additionalProperties"} if is_closed else _OF_PYTHON)
