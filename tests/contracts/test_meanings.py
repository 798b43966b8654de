"""Values that arrive and mean something else, additions to open models, and examples that the writer can emit."""

import json
import re
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from enum import Enum, IntEnum
from typing import Annotated, Any, Literal, NamedTuple, NotRequired

import pytest
from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    PlainSerializer,
    StringConstraints,
    ValidationError,
    WrapValidator,
    create_model,
    model_serializer,
    model_validator,
)
from pydantic_core import MISSING
from typing_extensions import TypedDict

from handfast import Add, Compute, MapValues, Move, Remove, Rename, Retype, Scale
from handfast.contracts import compare
from handfast.contracts.contract import EventSpec
from handfast.contracts.schema.stored import without_meanings
from handfast.contracts.versions.changes import route
from handfast.contracts.versions.edits import convert
from handfast.registry.fit import has_field, misfits

from support.models import event
from support.mutations import even, limited


def problems(writer, reader, earlier=()):
    sent, wanted = EventSpec.of(writer), EventSpec.of(reader)
    return misfits(sent, wanted, sent.changes | wanted.changes, [EventSpec.of(one) for one in earlier])


def found(writer, reader, earlier=()):
    return [(one.verdict, one.kind, one.path) for one in problems(writer, reader, earlier)]


def sparse(kind, default):
    return kind, Field(default, exclude_if=lambda value: value == default)


def made(factory):
    return list[str], Field(default_factory=factory, exclude_if=lambda value: value == factory())


OMITTED = [("lossy", "omitted", "a")]


@pytest.mark.parametrize(
    ("written", "read", "expected"),
    [
        (sparse(int, 5), (int, 5), []),
        (sparse(int, 5), (int, 0), OMITTED),
        (sparse(bool, True), (bool, False), OMITTED),
        (sparse(int, 5), (int | None, None), OMITTED),
        (sparse(int, 5), (int | MISSING, MISSING), OMITTED),
        (sparse(int | None, None), (int | None, 3), OMITTED),
        (sparse(int | None, None), (int | MISSING | None, MISSING), []),
        (sparse(Decimal, Decimal("1.0")), (Decimal, Decimal(1)), []),
        (sparse(int, 1), (float, 1.0), []),
        ((int, 5), (int, 0), []),
        ((bool | MISSING, MISSING), (bool, False), OMITTED),
        ((bool | MISSING, MISSING), (bool | None, None), []),
        (made(list), (list[str], []), []),
        (made(list), (list[str], ["all"]), OMITTED),
        (made(list), (list[str], Field(default_factory=lambda: ["all"])), OMITTED),
        (made(lambda: ["all"]), (list[str], ["all"]), []),
        (made(lambda: ["all"]), made(list), OMITTED),
        (made(lambda: ["all"]), (list[str], Field(default_factory=lambda: ["none"])), OMITTED),
        (made(lambda: sorted("ab")), (list[str], ["c"]), [("unproven", "omitted", "a")]),
    ],
)
def test_a_value_that_is_left_out_must_mean_the_same_to_the_reader(written, read, expected):
    assert found(event(a=written, more=int), event(a=read)) == expected


class Partial(TypedDict):
    hit: NotRequired[bool]


class Sent(TypedDict):
    name: str


class Screened(BaseModel):
    name: str
    hit: bool = True

    @model_serializer
    def without_the_flag(self) -> Sent:
        return {"name": self.name}


@pytest.mark.parametrize("written", [Partial, Screened])
def test_a_typed_dict_or_a_serializer_may_leave_a_value_out(written):
    reader = event(items=list[create_model("Read", hit=(bool, False))])
    assert found(event(items=list[written]), reader) == [("lossy", "omitted", "items[].hit")]


@pytest.mark.parametrize(
    ("changes", "same", "other"),
    [
        ([Scale("a", 100)], {"a": (int, 500)}, {"a": (int, 5)}),
        ([Retype("a", int, str)], {"a": (str, "5")}, {"a": (str, "")}),
        ([Rename("a", "b")], {"b": (int, 5)}, {"b": (int, 6)}),
        ([MapValues("a", {5: 6})], {"a": (int, 6)}, {"a": (int, 5)}),
    ],
)
def test_the_writers_default_goes_through_the_declared_changes(changes, same, other):
    writer = event(a=sparse(int, 5))
    assert found(writer, event("review", 2, {2: changes}, **same)) == []
    assert [one[:2] for one in found(writer, event("review", 2, {2: changes}, **other))] == [("lossy", "omitted")]


def test_starting_to_leave_out_a_shared_default_loses_nothing():
    assert found(event(a=sparse(int, 5)), event(a=(int, 5), b=(str, "")), [event(a=(int, 5))]) == []


def test_json_that_someone_writes_for_a_model_takes_the_readers_default():
    assert misfits(EventSpec.of(event(a=(int, 5))).as_writer(), EventSpec.of(event(a=(int, 6))), {}) == []


def level(**members):
    return IntEnum("Level", members)


Level, Swapped = level(LOW=1, HIGH=2), level(HIGH=1, LOW=2)
AS_A_NUMBER, AS_IT_IS = PlainSerializer(int, return_type=int), WrapValidator(lambda value, rest: rest(value))


@pytest.mark.parametrize(
    ("written", "read", "moves"),
    [
        (Level, Swapped, True),
        (Level, level(LOW=1, MEDIUM=2, HIGH=3), True),
        (level(LOW=1, MEDIUM=2), level(TINY=1, LOW=2), True),
        (Level, level(high=1, low=2), True),
        (Enum("Side", {"BUY": "b", "SELL": "s"}), Enum("Side", {"BUY": "s", "SELL": "b"}), True),
        (list[Level | None], list[Swapped | None], True),
        (dict[Level, int], dict[Swapped, int], True),
        (Literal[Level.LOW], Swapped, True),
        (Annotated[Level, AS_A_NUMBER], Annotated[Swapped, AS_A_NUMBER], True),
        (Annotated[Level, AS_IT_IS], Annotated[Swapped, AS_IT_IS], True),
        (Annotated[Level, AS_A_NUMBER], Annotated[level(MINOR=1, MAJOR=2), AS_A_NUMBER], False),
        (NamedTuple("At", [("lat", int), ("lon", int)]), NamedTuple("At", [("lon", int), ("lat", int)]), True),
        (NamedTuple("At", [("lat", int), ("lon", int)]), NamedTuple("At", [("y", int), ("x", int)]), False),
        (Level, level(MINOR=1, MAJOR=2), False),
        (Level, level(HIGH=2, LOW=1, DIRE=3), False),
        (Level, level(MINOR=1, LOW=1, HIGH=2), False),
        (Level, int, False),
        (Literal[1, 2], Swapped, False),
    ],
)
def test_a_name_that_moves_is_a_loss_and_one_that_is_renamed_is_not(written, read, moves):
    writer, reader = event(a=written), event(a=read)
    assert {one.verdict for one in problems(writer, reader)} == ({"lossy"} if moves else set())
    assert compare(writer, reader).verdict == ("lossy" if moves else "compatible")


def test_fields_that_exchange_their_aliases_are_a_loss():
    writer = event(payer=(str, Field(alias="a")), payee=(str, Field(alias="b")))
    reader = event(payer=(str, Field(alias="b")), payee=(str, Field(alias="a")))
    assert found(writer, reader) == [("lossy", "moved", "a"), ("lossy", "moved", "b")]


@pytest.mark.parametrize(
    ("new", "changes", "verdicts"),
    [
        (Swapped, [MapValues("a", {1: 2, 2: 1})], set()),
        (Level, [MapValues("a", {1: 2, 2: 1})], {"lossy"}),
        (Swapped, [], {"lossy"}),
        (level(LOW=10, HIGH=20), [Scale("a", 10)], set()),
        (level(LOW=20, HIGH=10), [Scale("a", 10)], {"lossy"}),
        (Enum("Level", {"HIGH": "1", "LOW": "2"}), [Retype("a", int, str)], {"lossy"}),
    ],
)
def test_names_are_followed_through_declared_changes_both_ways(new, changes, verdicts):
    old, new = event(a=Level), event("review", 2, {2: changes}, a=new)
    assert {one.verdict for one in problems(old, new)} == {one.verdict for one in problems(new, old)} == verdicts


def test_a_schema_that_was_stored_without_names_raises_no_alarm():
    named, other = EventSpec.of(event(a=Level)), EventSpec.of(event(a=Swapped))
    bare = named.but(emits=without_meanings(named.emits), accepts=without_meanings(named.accepts))
    for schema in (bare.emits, bare.accepts):
        del schema["x-meanings"]
    assert misfits(bare, other, {}) == misfits(other, bare, {}) == []


def open_model(**fields):
    return create_model("Tool", __config__=ConfigDict(extra="allow"), name=str, **fields)


class Typed(BaseModel, extra="allow"):
    __pydantic_extra__: dict[str, int]
    name: str


TITLED = open_model(title=(str | None, None))


@pytest.mark.parametrize(
    ("written", "read", "verdicts"),
    [
        (open_model(), TITLED, set()),
        (open_model(), open_model(title=str), {"breaking"}),
        (open_model(), create_model("Strict", __config__=ConfigDict(extra="forbid"), name=str), {"breaking"}),
        (open_model(), dict[str, str], {"breaking"}),
        (open_model(titel=str), TITLED, {"lossy"}),
        (Typed, TITLED, {"breaking"}),
        (dict[str, Any], create_model("Loose", title=(str, "")), {"breaking"}),
        (dict[str, int], create_model("Loose", title=(str, "")), {"breaking"}),
    ],
)
def test_only_the_untyped_extras_of_a_model_are_disregarded(written, read, verdicts):
    assert {one.verdict for one in problems(event(tool=written), event(tool=read))} == verdicts


def test_an_open_model_has_only_the_fields_that_it_declares():
    spec = EventSpec.of(event(tools=list[open_model(any=Any) | None], counts=dict[str, int], typed=Typed))
    paths = ["tools[].name", "tools[].any", "counts.a", "typed.a", "tools[].title", "tools.name", "other"]
    assert [path for path in paths if has_field(spec, path)] == paths[:4]


def test_an_open_model_across_declared_changes():
    added = event("review", 2, {2: [Add("tool.rank", default=0)]}, tool=open_model(rank=int))
    assert found(event(tool=open_model()), added) == []
    mapping = event("review", 2, {2: [Add("tool.rank", default=0)]}, tool=create_model("Loose", title=(str, "")))
    assert {one.verdict for one in problems(event(tool=dict[str, Any]), mapping)} == {"breaking"}


def test_an_open_model_that_stops_declaring_a_field_loses_it():
    assert found(event(tool=open_model()), event(tool=TITLED), [event(tool=TITLED)]) == [
        ("lossy", "lost", "tool.title")
    ]


def test_a_field_is_lost_only_from_the_member_of_a_union_that_had_it():
    def pet(kind, **fields):
        return create_model(kind, kind=Literal[kind], **fields)

    reader = event(pet=pet("cat", age=(int, 0)) | pet("dog", age=(int, 0)))
    before = event(pet=pet("cat", age=int) | pet("dog"))
    assert found(event(pet=pet("cat", age=int) | pet("dog"), more=str), reader, [before]) == []
    assert found(event(pet=pet("cat") | pet("dog")), reader, [before]) == [("lossy", "lost", "pet.age")]


Checked = Annotated[int, AfterValidator(even)]


@pytest.mark.parametrize(
    ("written", "old", "new", "verdict"),
    [
        (limited(str, pattern="^[1-9][0-9]{4}$"), str, int, None),
        (limited(str, pattern=r"^\d{3}(0|5)$"), str, float, None),
        (limited(str, pattern=r"^-?\d+\.\d\d$"), str, Decimal, None),
        (limited(str, pattern="^(true|false)$"), str, bool, None),
        (limited(int, ge=0, le=1), int, bool, None),
        (limited(Decimal, decimal_places=0), Decimal, int, None),
        (limited(Decimal, max_digits=10, decimal_places=2), Decimal, float, None),
        (limited(float, multiple_of=5), float, int, None),
        (limited(str, pattern="^[0-9]{5}(-[0-9]{4})?$"), str, int, "breaking"),
        (limited(str, pattern="^[A-Z]{2}[0-9]$"), str, int, "breaking"),
        (limited(Decimal, ge=1000), Decimal, int, "breaking"),
        (limited(Decimal, gt=0), Decimal, float, "breaking"),
        (Annotated[str, StringConstraints(to_upper=True)], str, int, "breaking"),
        (limited(list[int], min_length=3), list, int, "breaking"),
        (Annotated[str, AfterValidator(lambda text: str(int(text)))], str, int, "unproven"),
        (Annotated[str | None, AfterValidator(lambda text: text and str(int(text)))], str, int, "unproven"),
        (limited(str, pattern=re.compile(r"^(?=\d)\d{40}$")), str, int, "unproven"),
    ],
)
def test_a_cast_is_breaking_only_for_a_value_that_the_writer_can_emit(written, old, new, verdict):
    writer = event(z=written)
    result = problems(writer, event("review", 2, {2: [Retype("z", old, new)]}, z=new | None))
    assert [one.verdict for one in result] == ([verdict] if verdict else [])
    if verdict == "breaking":
        value = eval(re.search("may be (.*?), and", result[0].message)[1])
        assert writer(z=value).model_dump(mode="json") == {"z": value}


@pytest.mark.parametrize(
    ("written", "expression", "verdicts"),
    [
        (limited(str, pattern="^[1-9][0-9]{4}$"), "int(z)", []),
        (limited(Decimal, gt=0), "int(decimal(1) / z)", []),
        (limited(int, ge=1), "10 / z", []),
        (int, "10 / z", ["breaking"]),
        (Annotated[int, AfterValidator(lambda number: number or 1)], "10 / z", ["unproven"]),
    ],
)
def test_an_expression_is_tried_only_on_values_that_the_writer_can_emit(written, expression, verdicts):
    reader = event("review", 2, {2: [Compute("n", expression)]}, n=int)
    assert [one.verdict for one in problems(event(z=written), reader)] == verdicts


@pytest.mark.parametrize(
    ("changes", "fields"),
    [
        ([Rename("n", "count"), Remove("code")], {"count": limited(int, le=10)}),
        ([Move("n", "box.n"), Retype("code", str, int)], {"box": create_model("Box", n=limited(int, le=10))}),
        ([Scale("n", 100), Add("unit", default="cent")], {"n": limited(int, le=1000)}),
        ([MapValues("side", {"b": "buy", "s": "sell"})], {"side": Literal["buy"]}),
        ([Compute("twice", "n * 2"), Remove("n")], {"twice": int, "owner": str}),
    ],
)
def test_the_example_is_what_the_writer_sends_before_the_conversion(changes, fields):
    writer = event(n=int, code=limited(str, pattern="^[1-9][0-9]{4}$"), side=Literal["b", "s"])
    reader = event("review", 2, {2: changes}, **fields)
    [problem] = problems(writer, reader)
    assert problem.verdict == "breaking"
    assert writer(**problem.example).model_dump(mode="json") == problem.example
    with pytest.raises(ValidationError):
        reader.model_validate_json(convert(json.dumps(problem.example).encode(), route({2: changes}, 1, 2)))


def test_a_mapped_value_that_the_writer_cannot_emit_breaks_nothing():
    letters = limited(str, pattern="^[a-z]+$")
    assert found(event(a=letters), event("review", 2, {2: [MapValues("a", {"N/A": "-"})]}, a=letters)) == []


class Ordered(BaseModel):
    low: int
    high: int

    @model_validator(mode="after")
    def is_small(self):
        assert 0 <= self.low <= self.high <= 9
        return self


def test_a_conversion_does_not_forget_that_the_writers_code_limits_a_value():
    inner = create_model("Read", least=limited(int, ge=0))
    reader = event("review", 2, {2: [Rename("a.low", "a.least")]}, a=inner)
    assert found(event(a=Ordered), reader) == [("unproven", "range", "a.least")]


def test_no_example_is_shown_that_the_writers_validators_might_refuse():
    [problem] = problems(event(n=Checked), event(name=str))
    assert (problem.verdict, problem.example) == ("breaking", None)
    [problem] = problems(event(n=int), event(name=str))
    assert (problem.verdict, problem.example) == ("breaking", {"n": 1})


def test_an_example_keeps_to_how_the_writer_changes_text():
    writer = event(a=Annotated[str, StringConstraints(to_upper=True, strip_whitespace=True)])
    [problem] = problems(writer, event(a=limited(str, pattern="^[0-9]*$")))
    assert writer(**problem.example).model_dump() == problem.example


def test_no_example_is_near_enough_to_today_to_depend_on_it():
    [problem] = problems(event(at=datetime), event(at=datetime, name=str))
    distance = datetime.fromisoformat(problem.example["at"]) - datetime.now(UTC)
    assert not timedelta(0) < distance < timedelta(days=36500)
