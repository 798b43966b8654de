"""A large document is refused for its first few problems, and a valid one is read as a small one is."""

import dataclasses
import json
from collections import deque
from collections.abc import Sequence
from decimal import Decimal
from typing import Annotated, Literal

import pytest
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError, field_validator
from typing_extensions import TypedDict

from handfast import Event
from handfast.contracts.codec import codec_of
from handfast.contracts.events import decode
from handfast.contracts.exceptions import LARGE_DOCUMENT, MOST_PROBLEMS_KEPT, InvalidEvent
from handfast.contracts.schema import documents
from handfast.contracts.schema.json_schema import schema_of

MANY = 5000
EMPTY, KEYS = [{}] * MANY, {f"k{number}": "x" for number in range(MANY)}
PADDING = b" " * LARGE_DOCUMENT


class Line(BaseModel):
    sku: str
    cents: int


class Closed(BaseModel, extra="forbid"):
    count: int = Field(0, alias="n")


class Counts(BaseModel, extra="allow"):
    __pydantic_extra__: dict[str, int]


class ClosedDict(TypedDict):
    __pydantic_config__ = ConfigDict(extra="forbid")
    n: int


@dataclasses.dataclass
class ClosedRecord:
    __pydantic_config__ = ConfigDict(extra="forbid")
    n: int = 0


class Tree(BaseModel):
    n: int
    left: "Tree | None" = None
    right: "Tree | None" = None


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: list[int]


class Dog(BaseModel):
    kind: Literal["dog"]
    tricks: list[str]


def tree(depth):
    return {"n": 1, "left": tree(depth - 1), "right": tree(depth - 1)} if depth else {}


def event_with(kind):
    class Sample(Event, name="sample"):
        field: kind

    return Sample


@pytest.mark.parametrize(
    ("kind", "value", "first"),
    [
        (list[Line], EMPTY, (0, "sku")),
        (list[Line] | None, [{"sku": "a", "cents": 1}] * MANY + EMPTY, (MANY, "sku")),
        (list[list[Line]], [[{}] * 100] * 100, (0, 0, "sku")),
        *((kind, EMPTY, (0,)) for kind in (tuple[int, ...], Sequence[int], deque[int])),
        (list[Decimal], [1e300, *EMPTY], (1,)),
        (dict[str, Line], KEYS, ("k0",)),
        *((kind, KEYS | {"n": 1}, ("k0",)) for kind in (Closed, ClosedDict, ClosedRecord, Counts)),
        (dict[str, Closed], {"x" * 100_000: KEYS}, ("x" * 199 + "…", "k0")),
    ],
)
def test_each_reader_names_the_first_bad_item_and_few_others(kind, value, first):
    model, data = event_with(kind), json.dumps({"field": value}).encode()
    with pytest.raises(ValidationError) as collected:
        codec_of(model).read(data)
    assert collected.value.error_count() <= MOST_PROBLEMS_KEPT
    with pytest.raises(InvalidEvent) as refused:
        decode(model, data)
    schema = schema_of(model, "validation")
    for found in (
        refused.value.problems,
        documents.refusals(schema, data),
        documents.problems(schema, json.loads(data)),
    ):
        assert found[0].path == ("field", *first)
        assert len(found) <= MOST_PROBLEMS_KEPT


def test_a_tree_has_one_error_for_each_branch():
    model, data = event_with(Tree), json.dumps({"field": tree(10)}).encode()
    with pytest.raises(ValidationError) as collected:
        codec_of(model).read(data)
    assert [error["loc"] for error in collected.value.errors()] == [("field", "left"), ("field", "right")]
    assert documents.refusals(schema_of(model, "validation"), data)[0].path == ("field", *["left"] * 10, "n")


def test_no_item_after_the_first_bad_one_is_looked_at():
    seen = set()
    model = event_with(list[Annotated[int, AfterValidator(seen.add)]])
    with pytest.raises(InvalidEvent, match=r"field\.2"):
        decode(model, json.dumps({"field": [0, 1, "two", *range(3, MANY)]}).encode())
    assert seen == {0, 1}


def test_a_large_member_of_a_union_is_worded_as_a_small_one_is():
    schema = schema_of(event_with(Cat | Dog), "validation")
    small, large = (
        documents.refusals(schema, json.dumps({"field": {"kind": "dog", "tricks": [1, *["sit"] * count]}}).encode())
        for count in (1, MANY)
    )
    assert large == small
    assert [(one.path, one.expected) for one in large] == [(("field", "tricks", 0), "string")]


def test_a_schema_of_another_language_is_searched_through_its_references():
    schema = {
        "properties": {"a/b c": {"allOf": [{"$ref": "#/definitions/the%20list"}]}, "other": {"not": {"type": "array"}}},
        "definitions": {"the list": {"maxItems": 3, "prefixItems": [{"type": "object"}], "items": {"type": "null"}}},
    }
    found = documents.problems(schema, {"other": EMPTY, "a/b c": EMPTY})
    assert [(one.path, one.kind) for one in found[:3]] == [
        (("other",), "invalid"),
        (("a/b c",), "too_many_items"),
        (("a/b c", 1), "type"),
    ]


class Span(BaseModel):
    start: int
    end: int

    @field_validator("end")
    @classmethod
    def _in_order(cls, end, info):
        assert info.data.get("start", end) <= end
        return end


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        *((kind, {"n": 1}) for kind in (Closed, ClosedDict, ClosedRecord, Counts, Tree)),
        (Closed | Counts, {"n": 1, "other": 2}),
        (Closed | dict[str, int], {"count": 1}),
        (Span | Counts, {"end": 1}),
        (list[int] | list[str], ["1", "a"]),
    ],
)
def test_size_changes_no_value(kind, value):
    model, data = event_with(kind), json.dumps({"field": value}).encode()
    small, large = decode(model, data), decode(model, data + PADDING)
    assert large == small
    assert large.model_dump(exclude_unset=True) == small.model_dump(exclude_unset=True)


def test_large_text_that_is_not_json_is_refused():
    with pytest.raises(InvalidEvent, match="Invalid JSON"):
        decode(event_with(int), b'{"field": ' + PADDING)


def test_a_model_that_reads_json_in_its_own_way_does_so_at_any_size():
    class Own(Event, name="own"):
        text: str

        @classmethod
        def model_validate_json(cls, data):
            return cls(text="own")

    assert decode(Own, b"{}" + PADDING).text == "own"
