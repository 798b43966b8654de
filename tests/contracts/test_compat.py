"""What the checker says of each kind of change, from models and from stored schemas."""

import dataclasses
import json
import re
import time
from datetime import date, datetime, timedelta
from decimal import Decimal
from enum import Enum, IntEnum
from ipaddress import IPv4Address
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple
from uuid import UUID

import pydantic
import pytest
from pydantic import AliasChoices, AliasPath, BaseModel, ConfigDict, Field, create_model
from typing_extensions import TypedDict

from handfast.contracts import compare
from handfast.contracts.compat import compare_stored
from handfast.contracts.exceptions import UsageError
from handfast.contracts.schema.json_schema import schema_of

from support.mutations import limited


def model(config=None, **fields):
    return create_model("Message", __config__=ConfigDict(**config or {}), **fields)


def stored(writer, reader):
    schemas = schema_of(writer, "serialization"), schema_of(reader, "validation")
    return compare_stored(*json.loads(json.dumps(schemas, sort_keys=True, allow_nan=False)))


class Colour(Enum):
    RED = "red"
    BLUE = "blue"


class Rank(IntEnum):
    ONE = 1
    TWO = 2


class Tree(BaseModel):
    size: int
    branches: list["Tree"] = []


class WideTree(BaseModel):
    size: float
    branches: list["WideTree"] = []


@dataclasses.dataclass
class Point:
    x: int
    y: int = 0


class Pair(NamedTuple):
    left: int
    right: str = ""


class Partial(TypedDict, total=False):
    x: int


Cat, Dog = model(kind=(Literal["cat"], "cat"), lives=int), model(kind=(Literal["dog"], "dog"))
Pet = limited(Cat | Dog, discriminator="kind")
Stripped = Annotated[str, pydantic.StringConstraints(strip_whitespace=True, min_length=1)]

NARROW_AND_WIDE = [
    (int, float),
    (int, int | None),
    (int, Decimal),
    (limited(int, gt=0), limited(int, ge=0)),
    (limited(int, multiple_of=10), limited(int, multiple_of=5)),
    (limited(float, lt=1), limited(float, le=1)),
    (Literal[1, 2], limited(int, ge=1, le=3)),
    (limited(int, ge=1, le=2), Literal[1, 2, 3]),
    (Rank, int),
    (Colour, Literal["red", "blue", "green"]),
    (limited(str, max_length=3), limited(str, max_length=4000)),
    (limited(str, pattern=r"^[a-c]{2}\d$"), limited(str, pattern=r"^\w+$")),
    (limited(str, pattern="^a{2,3}$"), limited(str, max_length=3)),
    (Stripped, limited(str, min_length=1)),
    (pydantic.AwareDatetime, datetime),
    (limited(date, ge=date(2020, 1, 2)), limited(date, gt=date(2020, 1, 1) - timedelta(1))),
    (limited(timedelta, ge=timedelta(0)), timedelta),
    (pydantic.UUID4, UUID),
    (UUID, limited(str, max_length=36)),
    (pydantic.HttpUrl, pydantic.AnyUrl),
    (IPv4Address, str),
    (limited(Decimal, max_digits=5, decimal_places=2), limited(Decimal, max_digits=7, decimal_places=3)),
    (limited(Decimal, gt=0), limited(Decimal, ge=0)),
    (tuple[int, str], list[int | str]),
    (limited(list[int], max_length=2), list[int]),
    (list[int] | list[str], list[int | str]),
    (dict[int, str], dict[str, str]),
    (dict[Colour, int], dict[str, int]),
    (dict[UUID, int], dict[str, int]),
    (dict[str, int], dict[str, Any]),
    (Point, Partial),
    (Tree, WideTree),
    (Cat, Pet),
    (Pet, model(kind=str)),
]


@pytest.mark.parametrize("check", [compare, stored])
@pytest.mark.parametrize(("narrow", "wide"), NARROW_AND_WIDE)
def test_widening_is_compatible_and_narrowing_breaks(check, narrow, wide):
    narrow, wide = model(value=narrow), model(value=wide)
    assert check(narrow, wide).findings == ()
    result = check(wide, narrow)
    if check is stored and narrow.model_fields["value"].annotation is IPv4Address:
        assert result.verdict == "unproven"
        return
    assert result.verdict == "breaking"
    example = json.dumps(next(finding.example for finding in result.findings if finding.verdict == "breaking"))
    wide.model_validate_json(example)
    with pytest.raises(pydantic.ValidationError):
        narrow.model_validate_json(example)


ORDINARY = [kind for pair in NARROW_AND_WIDE for kind in pair]
ORDINARY += [dict[Rank, int], dict[bool, int], limited(str, pattern=re.compile("^a$"))]
ORDINARY += [Annotated[int, pydantic.BeforeValidator(int, json_schema_input_type=str | int)]]
ORDINARY += [Any, bytes, Path, Pair, set[Colour], frozenset[tuple[int, int]], pydantic.JsonValue, pydantic.PastDate]
ORDINARY += [limited(str, pattern=r"(?i)\bx"), pydantic.Base64Str, limited(int | float, gt=0), pydantic.PostgresDsn]


@pytest.mark.parametrize(
    "config", [{}, {"strict": True}, {"ser_json_inf_nan": "strings", "ser_json_temporal": "seconds"}]
)
@pytest.mark.parametrize("kind", ORDINARY)
def test_a_reader_may_hold_a_subset_of_the_fields(kind, config):
    assert stored(model(config, value=kind, more=int), model(config, value=kind)).findings == ()


DIGITS = limited(str, pattern=r"^\d+$")
CHANGES = [
    (model(a=int), model(a=int, b=str), ("breaking", "missing", "b", None)),
    (model(client=str), model(customer=str), ("breaking", "missing", "customer", "client")),
    (model(level=str), model(risk=(str, "none")), ("lossy", "renamed", "risk", "level")),
    (model(fax=str), model(tries=(int, 0)), None),
    (model(risk=str), model(review=(model(risk=str) | None, None)), ("lossy", "renamed", "review.risk", "risk")),
    (model(review=model(risk=str)), model(risk=(str, "")), ("lossy", "renamed", "risk", "review.risk")),
    (model(a=int, b=model(c=str)), model(b=model(c=str, a=(int, 0))), ("lossy", "renamed", "b.a", "a")),
    (model(lines=list[model(n=float)]), model(lines=list[model(n=int)]), ("breaking", "type", "lines[].n", None)),
    (model(a=list[int]), model(a=set[int]), ("lossy", "duplicates", "a", None)),
    (model(a=pydantic.SecretStr), model(a=str), ("lossy", "secret", "a", None)),
    (model(a=(int, Field(exclude=True))), model(a=(int, 0)), ("lossy", "excluded", "a", None)),
    (model(a=(int, Field(exclude_if=lambda a: a == 0))), model(a=int), ("breaking", "missing", "a", None)),
    (model(a=(int, None)), model(a=int), ("breaking", "default", "a", None)),
    (model(a=int, b=int), model({"extra": "forbid"}, a=int), ("breaking", "extra", "b", None)),
    (model({"extra": "allow"}), model(a=(int | None, None)), ("breaking", "type", "a", None)),
    (model(old=int), model(new=limited(int, validation_alias=AliasChoices("new", "old"))), None),
    (model(a=model(b=int)), model(c=limited(int, validation_alias=AliasPath("a", "b"))), None),
    (model(a=tuple[int, str]), model(c=limited(str, validation_alias=AliasPath("a", 1))), None),
    (
        model(a=list[int]),
        model(c=limited(int, validation_alias=AliasPath("a", 0))),
        ("breaking", "missing", "a[]", None),
    ),
    (model(a=DIGITS), model(a=limited(str, pattern="^[0-9]+$")), ("breaking", "pattern", "a", None)),
    (model(a=dict[bool, int]), model(a=dict[int, int]), ("breaking", "key", "a", None)),
    (model(a=str), model(a=str | Annotated[int, pydantic.BeforeValidator(abs)]), ("breaking", "validator", "a", None)),
    (model(p=model(lives=int)), model(p=Pet), ("breaking", "missing", "p.kind", None)),
    (model(p=model(kind=Literal["cat", "dog"], lives=int)), model(p=Pet), None),
    (
        model(a=Annotated[str, pydantic.WithJsonSchema({"type": "integer"})]),
        model(a=int),
        ("breaking", "type", "a", None),
    ),
]


@pytest.mark.parametrize(("writer", "reader", "expected"), CHANGES)
def test_a_finding_says_what_changed_and_where(writer, reader, expected):
    first = [(f.verdict, f.kind, f.path, f.other) for f in compare(writer, reader).findings[:1]]
    assert first == ([expected] if expected else [])
    assert [(f.kind, f.path, f.other) for f in stored(writer, reader).findings[:1]] == [row[1:] for row in first]


def test_an_event_may_send_infinity():
    writer = model({"ser_json_inf_nan": "strings"}, a=float)
    assert compare(writer, model(a=pydantic.FiniteFloat)).findings[0].example == {"a": "Infinity"}


def test_shared_unions_take_no_exponential_time():
    def tower(leaf):
        for _ in range(12):
            leaf = model(left=leaf, right=leaf) | model(only=leaf) | None
        return model(top=leaf)

    narrow, wide = tower(int), tower(float)
    started = time.process_time()
    assert (stored(narrow, wide).verdict, stored(wide, narrow).verdict) == ("compatible", "breaking")
    assert time.process_time() - started < 10


DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}


@pytest.mark.parametrize(
    ("writer", "reader", "verdict"),
    [
        (False, {"type": "null"}, "compatible"),
        (True, False, "breaking"),
        ({"const": 1}, {"const": True}, "breaking"),
        ({"properties": {"a": True}}, {"properties": {"b": {"type": "string"}}}, "breaking"),
        ({"type": "string"}, {"format": "uuid"}, "compatible"),
        ({"type": "number"}, {"anyOf": [{"minimum": 0}, {"maximum": 0}]}, "compatible"),
        ({"type": "integer"}, {"oneOf": [{"minimum": 0}, {"maximum": 0}]}, "breaking"),
        (DRAFT_7 | {"items": [{"const": 1}], "additionalItems": False}, {"items": {"type": "integer"}}, "compatible"),
        ({"type": "object"}, {"$ref": "other.json"}, "unproven"),
        ({"type": "object"}, {"$ref": "#"}, "unproven"),
        ({"type": "object"}, {"unevaluatedProperties": False}, "breaking"),
    ],
)
def test_plain_schemas(writer, reader, verdict):
    assert compare(writer, reader).verdict == verdict


@pytest.mark.parametrize(
    "arguments", [(Tree, {}), (Tree(size=1), Tree), ("{}", {}), ({"type": "text"}, {}), (BaseModel, Tree)]
)
def test_wrong_arguments_are_refused(arguments):
    with pytest.raises(UsageError):
        compare(*arguments)
