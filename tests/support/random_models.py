"""Random event models with unions, subclasses, aliases, validators, serializers and settings, and values for them."""

import enum
import itertools
import types
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from typing import Annotated, Any, Literal
from uuid import UUID
from zoneinfo import ZoneInfo

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    Field,
    PlainSerializer,
    SecretStr,
    create_model,
)
from pydantic.alias_generators import to_camel

from handfast import Event

Colour = enum.StrEnum("Colour", "red green")
Light = enum.StrEnum("Light", "red off")
SETTINGS = [
    *[{}] * 8,
    {"strict": True},
    {"extra": "forbid"},
    {"alias_generator": to_camel, "validate_by_name": True},
    {"str_to_upper": True},
    {"ser_json_temporal": "milliseconds"},
    {"ser_json_temporal": "seconds"},
    {"ser_json_bytes": "base64"},
    {"ser_json_bytes": "hex", "val_json_bytes": "hex"},
    {"use_enum_values": True},
]
LEAVES = [
    (int, [0, 1250, -7, 2**53 + 1, 10**30]),
    (float, [0.1, 10.0, 1e22, 0.30000000000000004, float("inf")]),
    (Decimal, [Decimal("12.50"), Decimal("99999999999999.99"), Decimal(7)]),
    (str, ["", "7", "12.50", "日本", '{"base64":', ": 1.50, 1e400"]),
    (bool, [True, False]),
    (bytes, [b"", b"abcd", b"\xff\xd8\xff"]),
    (datetime, [datetime(2027, 3, 1, tzinfo=UTC), datetime(2027, 3, 1, 9, 30, 0, 5, ZoneInfo("Asia/Tokyo"))]),
    (date, [date(1970, 1, 2), date(2027, 3, 1)]),
    (timedelta, [timedelta(hours=1), timedelta(days=400, microseconds=1)]),
    (UUID, [UUID(int=7)]),
    (Colour, list(Colour)),
    (Light, list(Light)),
    (Any, [None, 1, "a", [1.5, {"a": True}], Decimal(1), (1,), SecretStr("s"), {1: 2}, b"a", float("inf")]),
    (Annotated[int, AfterValidator(lambda euros: euros * 100)], [0, 5]),
    (Annotated[str, BeforeValidator(lambda text: text.strip() if isinstance(text, str) else text)], [" a "]),
    (Annotated[Decimal, PlainSerializer(lambda euros: int(euros * 100))], [Decimal(0), Decimal("12.50")]),
    (Annotated[Decimal, PlainSerializer(float)], [Decimal("0.5"), Decimal("99999999999999.99")]),
]
_numbers = itertools.count()


def random_type(chance, depth=0):
    """Return a type, and a function that makes a value of it."""
    shape = chance.choice(
        ["leaf"] * (2 + 4 * depth) + ["list", "dict", "optional", "set", "union", "union", "model", "model"]
    )
    if shape == "leaf" or depth > 2:
        kind, values = chance.choice(LEAVES)
        return kind, lambda: chance.choice(values)
    if shape == "set":
        kind, values = chance.choice(LEAVES[:12])
        return set[kind], lambda: set(chance.sample(values, 1 + len(values) // 2))
    if shape == "model":
        return _model(chance, depth)
    kind, make = random_type(chance, depth + 1)
    if shape == "union":
        other, make_other = (
            _twin(chance, kind, make) if isinstance(kind, type(BaseModel)) else random_type(chance, depth + 1)
        )
        return kind | other, lambda: chance.choice([make, make_other])()
    if shape == "dict":
        key, keys = chance.choice([(str, ["a", "$"]), (int, [1, 2]), (int | str, [1, "1"]), (date, [date(2027, 1, 1)])])
        return dict[key, kind], lambda: {one: make() for one in keys}
    if shape == "optional":
        return kind | None, lambda: chance.choice([make, lambda: None])()
    return list[kind], lambda: [make() for _ in range(chance.randrange(3))]


def _model(chance, depth):
    parts = {f"field_{number}": random_type(chance, depth + 1) for number in range(chance.randint(1, 2))}
    fields = {name: (kind, Field(alias=chance.choice([None, name.upper()]))) for name, (kind, _) in parts.items()}
    model = create_model(f"Model{next(_numbers)}", __config__=chance.choice(SETTINGS), **fields)
    subclass = create_model(f"Sub{model.__name__}", __base__=model, more=(int, 1))

    def make():
        values = {name: make_one() for name, (_, make_one) in parts.items()}
        return (subclass if chance.random() < 0.1 else model).model_validate(values, by_name=True)

    return model, make


def _twin(chance, model, make):
    """Return another model with the same fields, which may have one more that tells it apart or does not."""
    more = chance.choice([{}, {"kind": (Literal["twin"], "twin")}, {"note": (str | None, None)}])
    fields = {name: (field.annotation, field) for name, field in model.model_fields.items()}
    twin = create_model(f"Twin{model.__name__}", __config__=model.model_config, **fields, **more)
    return twin, lambda: twin.model_construct(**{name: getattr(make(), name) for name in fields})


def event_of(name, kind, settings):
    namespace = {"__annotations__": {"the_value": kind}, "__module__": __name__, "model_config": settings}
    return types.new_class("Random", (Event,), {"name": name}, lambda body: body.update(namespace))


def spelled_out(value):
    """Return a form of a value in which `==` also tells classes, enums and kinds of number apart."""
    if isinstance(value, BaseModel):
        return type(value).__name__, spelled_out(dict(value))
    if isinstance(value, dict):
        return {spelled_out(key): spelled_out(item) for key, item in value.items()}
    if isinstance(value, list | set):
        return type(value)(map(spelled_out, value))
    return (str, value) if isinstance(value, str) else (type(value), value)
