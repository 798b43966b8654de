"""The fields that `ordered_by=` and `fair_by=` name. This module checks such a path, and reads its value."""

from __future__ import annotations

import contextlib
import hashlib
import json
from collections.abc import Collection, Mapping
from datetime import UTC, date, datetime, time
from decimal import MAX_EMAX, MAX_PREC, MIN_EMIN, Context, Decimal
from enum import Enum
from typing import Annotated, Any, get_args, get_origin

from pydantic import BaseModel, TypeAdapter

from handfast.contracts.declarations import Site
from handfast.contracts.exceptions import suggestion
from handfast.contracts.expressions import meaning_of
from handfast.contracts.signature import Signature, union_members

_LONGEST_KEY = 48
_ANY_DAY = date(2000, 1, 1)
_EXACT = Context(prec=MAX_PREC, Emax=MAX_EMAX, Emin=MIN_EMIN)


def line_field(path: object, option: str, signature: Signature, site: Site) -> str | None:
    """Check that an option names one plain value of a handler's input, such as `customer.id`."""
    if path is None:
        return None
    if len(signature.inputs) > 1:
        raise site.mistake(f"a join takes no {option}=. Put it on the agent that takes the join's output.")
    if not isinstance(path, str):
        raise site.mistake(
            f'{option}= takes the name of a field, like {option}="customer_id". '
            "To combine several fields, give the event a property that returns text, and name that."
        )
    kinds: list[Any] = [signature.inputs[0].model]
    for name in path.split("."):
        models = [kind for kind in kinds if isinstance(kind, type) and issubclass(kind, BaseModel)]
        if any(isinstance(getattr(model, name, None), property) for model in models):
            return path
        if not models or any(name not in model.model_fields for model in models):
            known = [
                field
                for one in models[:1]
                for field in one.model_fields
                if all(field in m.model_fields for m in models)
            ]
            hint = suggestion(name, known) or f" There are: {', '.join(known) or 'no fields'}."
            raise site.mistake(f"{option}={path!r} names {name!r}, which is not a field of the input there.{hint}")
        kinds = [_bare(kind) for model in models for kind in union_members(model.model_fields[name].annotation)]
    if any(_has_parts(get_origin(kind) or kind) for kind in kinds):
        raise site.mistake(f'{option}={path!r} names a value with parts. Name one plain value, like "customer.id".')
    return path


def _bare(kind: Any) -> Any:
    return get_args(kind)[0] if get_origin(kind) is Annotated else kind


def _has_parts(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, Collection | BaseModel) and not issubclass(kind, str | bytes)


def key_of(data: Any, path: str) -> str:
    """Return a short text that is the same for equal values at a path, in an event or in its JSON.

    What is missing counts as None, which is a value like any other.
    """
    for name in path.split("."):
        data = data.get(name) if isinstance(data, Mapping) else None if data is None else getattr(data, name)
    text = json.dumps(_plain(data), default=str, sort_keys=True)
    return text if len(text) <= _LONGEST_KEY else hashlib.blake2b(text.encode(), digest_size=16).hexdigest()


def as_far_as_valid(model: type[BaseModel], values: Any) -> BaseModel:
    """Return an instance for JSON that a model refuses. Each field that is valid by itself has its usual value."""
    event = model.model_construct()
    for name, field in model.model_fields.items():
        alias = field.validation_alias if isinstance(field.validation_alias, str) else field.alias
        if (wire_name := alias if alias in values else name) not in values:
            continue
        value = event.__dict__[name] = values[wire_name]
        inner = [
            kind for kind in union_members(field.annotation) if isinstance(kind, type) and issubclass(kind, BaseModel)
        ]
        if inner and isinstance(value, dict):
            event.__dict__[name] = as_far_as_valid(inner[0], value)
            continue
        with contextlib.suppress(Exception):
            event.__dict__[name] = TypeAdapter[Any](field.annotation or Any).validate_python(value)
            model.__pydantic_validator__.validate_assignment(event, name, value)  # This runs the field's validators.
    return event


def _plain(value: Any) -> Any:
    value = meaning_of(value.value if isinstance(value, Enum) else value)
    if isinstance(value, time) and value.utcoffset() is not None:
        value = datetime.combine(_ANY_DAY, value)
    if isinstance(value, datetime) and value.tzinfo:
        return value.astimezone(UTC)
    if isinstance(value, int | float | Decimal) and Decimal(value).is_finite():  # 1, 1.0 and 1.00 are one value.
        return [str(Decimal(value).normalize(_EXACT) or 0)]
    return value
