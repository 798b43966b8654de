"""Random models, small changes to them, and messages for them, made without any help from the checker."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import date, datetime, timedelta
from decimal import Decimal
from enum import Enum
from random import Random
from typing import Annotated, Any, Literal
from uuid import UUID

import pydantic
from pydantic import AfterValidator, AliasChoices, BaseModel, BeforeValidator, ConfigDict, Field, StringConstraints


def even(number: int) -> int:
    if number % 2:
        raise ValueError("odd")
    return number


def limited(kind: Any, **limits: Any) -> Any:
    return Annotated[kind, Field(**limits)]


Level = Enum("Level", {"LOW": 1, "HIGH": 2})
Risk = Enum("Risk", {"A": "a", "B": "ab"})
FAMILIES: list[list[Any]] = [
    [
        *(int, float, bool, Level, Literal[1, 2], Literal[0, True], pydantic.StrictInt, pydantic.StrictFloat),
        *(limited(int, ge=0), limited(int, gt=0, le=2), limited(int, multiple_of=2), limited(float, gt=0, lt=3)),
        *(limited(float, multiple_of=1, ge=0, le=9), Annotated[int, AfterValidator(even)]),
        *(Annotated[int, Field(ge=0), AfterValidator(even)], Annotated[int, BeforeValidator(abs)]),
        *(Decimal, limited(Decimal, ge=0), limited(Decimal, max_digits=3), limited(Decimal, decimal_places=1)),
        limited(Decimal, max_digits=3, decimal_places=2),
    ],
    [
        *(str, bytes, Risk, Literal["a"], Literal["a", "ab", "1"], limited(str, min_length=1)),
        *(limited(str, max_length=2), limited(str, pattern="^[a-z]+$"), limited(str, pattern=r"^\w{1,2}$")),
        *(limited(str, pattern="a"), Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]),
    ],
    [
        *(str, datetime, pydantic.AwareDatetime, pydantic.NaiveDatetime, date, limited(date, gt=date(2000, 1, 1))),
        *(timedelta, UUID, pydantic.UUID4, pydantic.AnyUrl, pydantic.HttpUrl, Any),
    ],
]
SCALARS = [
    *(None, True, False, 0, 1, 2, 3, -1, -2, 12, 1000, 0.5, 2.25, -0.125, "", " ", "a", "ab", "abc", "A", "é", "1"),
    *("2030-01-01T10:00:00", "2030-01-01T10:00:00Z", "2030-01-01", "1990-01-01", "PT5S", "ftp://a.example/"),
    *("https://a.example/", "12345678-1234-4234-8234-123456789abc", "12345678-1234-1234-8234-123456789abc"),
]


@dataclass(frozen=True)
class Spec:
    kind: str
    leaf: tuple[int, int] = (0, 0)
    parts: tuple[Spec, ...] = ()
    name: str = ""
    option: str = ""


def random_spec(random: Random, depth: int = 2) -> Spec:
    kind = random.choice(["leaf"] * 6 + ["list", "set", "tuple", "dict", "optional", "union", "model"] * bool(depth))
    if kind == "model":
        return random_model(random, depth - 1)
    family = random.randrange(len(FAMILIES))
    count = {"leaf": 0, "tuple": 2, "union": 2}.get(kind, 1)
    parts = tuple(random_spec(random, 0 if kind == "set" else depth - 1) for _ in range(count))
    return Spec(kind, (family, random.randrange(len(FAMILIES[family]))), parts)


def random_model(random: Random, depth: int = 2) -> Spec:
    fields = tuple(_field(random, name, random_spec(random, depth)) for name in "abc"[: random.randint(1, 3)])
    return Spec("model", parts=fields, option=random.choice(["", "", "", "forbid", "allow", "strict"]))


def _field(random: Random, name: str, inner: Spec) -> Spec:
    return Spec("field", parts=(inner,), name=name, option=random.choice(["", "", "", "default", "alias", "choices"]))


def mutate(random: Random, spec: Spec) -> Spec:
    if spec.parts and random.random() < 0.8:
        at = random.randrange(len(spec.parts))
        return replace(spec, parts=(*spec.parts[:at], mutate(random, spec.parts[at]), *spec.parts[at + 1 :]))
    if spec.kind == "field":
        return _field(random, random.choice([spec.name, spec.name + "x"]), spec.parts[0])
    if spec.kind == "model":
        parts = random.choice([spec.parts, spec.parts[1:], (*spec.parts, _field(random, "z", random_spec(random, 0)))])
        return replace(spec, parts=parts, option=random.choice(["", "forbid", "allow", "strict"]))
    if spec.kind == "leaf" and random.random() < 0.8:
        return replace(spec, leaf=(spec.leaf[0], random.randrange(len(FAMILIES[spec.leaf[0]]))))
    wrapped = [Spec("optional", parts=(spec,)), Spec("union", parts=(spec, random_spec(random, 1)))]
    return random.choice([*wrapped, replace(spec, kind="list") if spec.parts else spec, random_spec(random, 1)])


def build(spec: Spec) -> Any:
    if spec.kind == "leaf":
        return FAMILIES[spec.leaf[0]][spec.leaf[1]]
    if spec.kind == "model":
        config = {"strict": True} if spec.option == "strict" else {"extra": spec.option or "ignore"}
        fields = {field.name: _declared(field) for field in spec.parts}
        return pydantic.create_model("Model", __config__=ConfigDict(**config), **fields)
    first, last = build(spec.parts[0]), build(spec.parts[-1])
    kinds = {"list": list[first], "set": set[first], "tuple": tuple[first, last], "dict": dict[str, first]}
    return kinds.get(spec.kind) or (first | None if spec.kind == "optional" else first | last)


def _declared(field: Spec) -> tuple[Any, Any]:
    kind = build(field.parts[0])
    if field.option == "default":
        return kind | None, None
    aliases = {"alias": {"alias": field.name.upper()}, "choices": {"validation_alias": AliasChoices(field.name, "a")}}
    return kind, Field(**aliases.get(field.option, {}))


def messages(random: Random, spec: Spec, model: type[BaseModel], count: int) -> Iterator[str]:
    """What the model really emits, and reads back."""
    for _ in range(count):
        try:
            text = model.model_validate_json(json.dumps(_value(random, spec))).model_dump_json(
                by_alias=True, warnings=False
            )
            model.model_validate_json(text)
        except (ValueError, TypeError):
            continue
        yield text


_TAKEN: dict[tuple[int, int], list[Any]] = {}


def _value(random: Random, spec: Spec) -> Any:
    if spec.kind == "leaf":
        if spec.leaf not in _TAKEN:
            _TAKEN[spec.leaf] = list(_taken(pydantic.TypeAdapter(build(spec))))
        return random.choice(_TAKEN[spec.leaf])
    if spec.kind == "model":
        sent = [field for field in spec.parts if field.option != "default" or random.random() < 0.7]
        extra = {random.choice("abcz"): random.choice(SCALARS)} if spec.option == "allow" else {}
        return extra | {f.name.upper() if f.option == "alias" else f.name: _value(random, f.parts[0]) for f in sent}
    if spec.kind in ("optional", "union"):
        return None if spec.kind == "optional" and random.random() < 0.3 else _value(random, random.choice(spec.parts))
    parts = spec.parts if spec.kind == "tuple" else spec.parts[:1] * random.randrange(3)
    items = [_value(random, part) for part in parts]
    return dict(zip("ak", items, strict=False)) if spec.kind == "dict" else items


def _taken(adapter: pydantic.TypeAdapter[Any]) -> Iterator[Any]:
    for value in SCALARS:
        try:
            adapter.validate_json(json.dumps(value))
        except (ValueError, TypeError):
            continue
        yield value


VALUES = [None, True, 0, 1, 2, 3, -1, 1.5, 6, "", "a", "b", "ab", "abc"]
VALUES += [[], [1], [1, 1], ["a"], [1, "a"], ["a", 1, 2], [[]], [None, 2], {}, {"ab": 1}, {"a": {"a": 1}}, {"c": "a"}]
VALUES += [{"a": one} for one in VALUES[:14]] + [{"b": 1}, {"b": "a"}, {"a": 1, "b": "a"}, {"a": "a", "b": 2, "c": 3}]


def random_schema(random: Random, depth: int = 2) -> Any:
    if random.random() < 0.08:
        return random.random() < 0.6

    def inner() -> Any:
        return random_schema(random, depth - 1)

    types = ["null", "boolean", "integer", "number", "string", "array", "object"]
    sizes = ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "minContains", "maxContains"]
    sizes += [end + noun for end in ("min", "max") for noun in ("Length", "Items", "Properties")]
    makers = [
        *[lambda: {"type": random.choice(types)}] * 3,
        *[lambda: {random.choice(sizes): random.randrange(3)}] * 3,
        lambda: {"type": random.sample(types, 2)},
        lambda: {"enum": random.sample(VALUES, 2)},
        lambda: random.choice([{"multipleOf": 2}, {"multipleOf": 1.5}, {"uniqueItems": True}]),
        lambda: {"pattern": random.choice(["^a", "b$", "^[ab]*$", "a|c"])},
        lambda: random.choice([{"required": ["a"]}, {"required": ["b"]}, {"dependentRequired": {"a": ["b"]}}]),
    ]
    nested = [
        *[lambda: {random.choice(["items", "contains", "not", "additionalProperties", "propertyNames"]): inner()}] * 4,
        *[lambda: {random.choice(["anyOf", "oneOf", "allOf", "prefixItems"]): [inner(), inner()]}] * 4,
        *[
            lambda: {
                random.choice(["properties", "patternProperties", "dependentSchemas"]): {random.choice("ab"): inner()}
            }
        ]
        * 4,
        lambda: {"if": inner(), random.choice(["then", "else"]): inner()},
        lambda: {"items": {"$ref": "#"}},
    ]
    chosen = random.choices(makers + nested * bool(depth), k=random.randint(1, 3))
    return {key: value for make in chosen for key, value in make().items()}
