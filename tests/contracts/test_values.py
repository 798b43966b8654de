"""A value arrives as it was sent, or the sender gets an error that names the field and the fix."""

import dataclasses
import random
from collections import Counter, OrderedDict, deque
from datetime import date, datetime, timedelta
from decimal import Decimal
from functools import cached_property
from ipaddress import IPv4Address
from pathlib import Path
from typing import Annotated, Any, Generic, Literal, NamedTuple, TypeVar
from zoneinfo import ZoneInfo

import pytest
from pydantic import (
    AfterValidator,
    AliasChoices,
    AwareDatetime,
    BaseModel,
    BeforeValidator,
    Field,
    HttpUrl,
    PlainSerializer,
    PlainValidator,
    PrivateAttr,
    SecretStr,
    StrictInt,
    ValidationError,
)

from handfast import AgentError, Event
from handfast.agents.results import StoredResult
from handfast.contracts import compare, jsontext
from handfast.contracts.codec import untyped_json
from handfast.contracts.contract import EventSpec
from handfast.contracts.errors import Failure, InvalidOutput
from handfast.contracts.events import decode, encode
from handfast.contracts.exceptions import DeclarationError, InvalidEvent
from handfast.contracts.schema import documents

from support.random_models import SETTINGS, Colour, Light, event_of, random_type, spelled_out

T = TypeVar("T")


class Payment(BaseModel):
    amount: int


class CardPayment(Payment):
    last4: str


class Refund(BaseModel):
    amount: int
    reason: str = ""


class Charge(BaseModel):
    amount: int
    reason: str | None = ""


class Limit(BaseModel):
    most: float | None


class Careless(BaseModel):
    cents: Annotated[int, AfterValidator(lambda euros: euros * 100)]

    def __eq__(self, other):
        return True


class Cached(BaseModel):
    token: str = Field(default="", exclude=True)
    _seen: int = PrivateAttr(default_factory=lambda: random.randrange(10**9))

    @cached_property
    def double(self):
        return 2


class Box(BaseModel, Generic[T]):
    item: T


class Point(NamedTuple):
    x: int


@dataclasses.dataclass
class Plain:
    when: datetime


class Money:
    def __init__(self, cents):
        self.cents = cents


def holding(kind, value=..., **settings):
    model = event_of("sent", kind, settings)
    return model if value is ... else model(the_value=value)


CHANGED = {
    "the_value: is a Charge, and would arrive as a Refund. Give each": (Refund | Charge, Charge(amount=5)),
    "the_value.0: is a CardPayment, and would arrive as a Payment": (list[Payment], [CardPayment(amount=5, last4="0")]),
    "the_value.cents: would arrive with another value, because a validator": (Careless, Careless(cents=5)),
    "the_value: would arrive with another value": (Annotated[Decimal, PlainSerializer(lambda v: int(v * 100))], 1),
    "the_value.iban: is a secret": (dict[str, Any], {"iban": SecretStr("DE89")}),
    "the_value.most: is not finite": (Limit, Limit(most=float("inf"))),
    "the_value: is a Decimal, and would arrive as a str": (str | Decimal, Decimal(5)),
    "the_value: is a Light, and would arrive as a Colour": (Colour | Light, Light.red),
    "the_value: would arrive with other keys": (Any, {1: "a", "1": "b"}),
}


@pytest.mark.parametrize(("message", "case"), CHANGED.items(), ids=CHANGED)
def test_a_value_that_would_change_is_refused_with_its_field_and_the_fix(message, case):
    with pytest.raises(InvalidEvent, match=message) as refusal:
        encode(holding(*case))
    assert refusal.value.problems[0].path[0] == "the_value"
    assert "DE89" not in str(refusal.value)


def test_what_can_never_arrive_is_refused_at_declaration():
    class Twin(BaseModel):
        amount: int

    for message, kind, settings in [
        ("cannot tell Payment from Twin", Payment | Twin, {}),
        ("written in milliseconds and read in seconds", timedelta, {"ser_json_temporal": "milliseconds"}),
        ("written as base64 and not read as that", list[bytes], {"ser_json_bytes": "base64"}),
    ]:
        with pytest.raises(DeclarationError, match=message):
            holding(kind, **settings)


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        (float, float("nan")),
        (datetime, datetime(2027, 10, 31, 2, 30, tzinfo=ZoneInfo("Europe/Paris"), fold=1)),
        (Plain, Plain(datetime(2027, 10, 31, 2, 30, tzinfo=ZoneInfo("Europe/Paris")))),
        (Cached, Cached(token="local")),
        (Box[int], Box(item=1)),
        (Point, Point(1)),
        (deque[Path], deque([Path("a")])),
        (tuple[HttpUrl, IPv4Address], ("https://example.com", "10.0.0.1")),
        (dict[str, Any], {"a": Colour.red, "b": OrderedDict(c=Counter("aab"))}),
        (
            Annotated[Any, PlainValidator(lambda v: Money(getattr(v, "cents", v))), PlainSerializer(lambda v: v.cents)],
            5,
        ),
    ],
)
def test_a_value_that_survives_is_sent_even_where_python_would_call_it_unequal(kind, value):
    event = holding(kind, value)
    getattr(event.the_value, "double", None)
    assert encode(decode(type(event), encode(event))) == encode(event)


def test_each_random_value_arrives_equal_or_is_refused():
    outcomes = Counter()
    for seed in range(700):
        chance = random.Random(seed)
        kind, make = random_type(chance)
        try:
            model = event_of("random", kind, chance.choice(SETTINGS))
            sent = model(the_value=make())
            data = encode(sent)
        except (DeclarationError, InvalidEvent, ValidationError) as error:
            outcomes[type(error)] += 1
            continue
        assert spelled_out(decode(model, data)) == spelled_out(sent), seed
        outcomes["arrived"] += 1
    assert outcomes["arrived"] > 400
    assert outcomes[InvalidEvent] > 50
    assert outcomes[DeclarationError] > 5


def test_bytes_carry_anything_and_text_is_stored_as_before():
    class Page(BaseModel, strict=True):
        parts: list[bytes | int]
        at: datetime

    event = holding(Page, Page(parts=[bytes(range(256)), "é".encode(), 1], at=datetime.fromisoformat("2027-01-01")))
    assert decode(type(event), encode(event)) == event
    assert encode(holding(bytes, b"abcd")) == b'{"the_value":"abcd"}'
    assert encode(holding(bytes, b"\xff\xd8\xff")) == b'{"the_value":{"base64":"/9j/"}}'


def test_the_gate_does_not_take_bytes_for_text():
    assert compare(holding(bytes), holding(str)).verdict != "compatible"
    assert compare(holding(str), holding(bytes)).verdict == "compatible"
    assert compare(holding(bytes), holding(bytes | None)).verdict == "compatible"


def read(kind, text, **settings):
    """Return what a model reads, after checking that a way in which has only its schema agrees."""
    model, data = holding(kind, **settings), b'{"the_value": %s}' % text.encode()
    problems = documents.refusals(EventSpec.of(model).accepts, data)
    try:
        value = decode(model, data).the_value
    except InvalidEvent:
        assert problems, "the way in would accept it"
        assert all(problem.path[0] == "the_value" for problem in problems)
        return "refused"
    assert not problems
    return value


MONEY = Annotated[Decimal, Field(max_digits=16, decimal_places=2, le=Decimal("99999999999999.98"))]
READ = [
    (Decimal, "99999999999999.99", Decimal("99999999999999.99")),
    (Decimal | str, "12.50", Decimal("12.50")),
    (
        list[Decimal | None],
        "[99999999999999.99, 99999999999999.98]",
        [Decimal("99999999999999.99"), Decimal("99999999999999.98")],
    ),
    (float | Decimal, "99999999999999.99", Decimal("99999999999999.99")),
    (Annotated[Decimal, BeforeValidator(lambda v: round(v, 2))], "99999999999999.991", Decimal("99999999999999.99")),
    (MONEY, "99999999999999.98", Decimal("99999999999999.98")),
    (MONEY, "99999999999999.99", "refused"),
    (MONEY | None, '"1.005"', "refused"),
    (MONEY | Literal["auto"], '"1.005"', "refused"),
    (Decimal, '"NaN"', "refused"),
    (int, "9007199254740993.0", 9007199254740993),
    (int, "1.0000000000000002e17", 100000000000000020),
    (int, "3.00000000000000000001", "refused"),
    (float, "9007199254740993", "refused"),
    (float, "9" * 400, "refused"),
    (float, '"1e400"', "refused"),
    (float, "3.14159265358979323846", 3.141592653589793),
    (Any, "[0.10000000000000001, 99999999999999.99]", [0.10000000000000001, Decimal("99999999999999.99")]),
    (Annotated[str, Field(coerce_numbers_to_str=True)], "1234567890123456.78", "1234567890123456.78"),
    (float | int, '"1e400"', "refused"),
    (int, '"3"', 3),
    (Annotated[int, Field(ge=5)], '"3"', "refused"),
    (StrictInt, '"3"', "refused"),
    (AwareDatetime, "1700000000", datetime.fromisoformat("2023-11-14T22:13:20Z")),
    (AwareDatetime, '"2027-01-01T00:00:00"', "refused"),
    (set[int], '[1, "1"]', {1}),
    (tuple[int, bool], '["1", "yes"]', (1, True)),
    (dict[int, int], '{"a": 1}', "refused"),
    (Annotated[list[str], BeforeValidator(lambda text: text.split(","))], '"a,b"', ["a", "b"]),
    (Payment | None, '{"amount": "x"}', "refused"),
]


@pytest.mark.parametrize(("kind", "text", "value"), READ)
def test_a_number_keeps_its_digits_and_a_way_in_agrees_with_the_model(kind, text, value):
    assert (got := read(kind, text)) == value
    assert not isinstance(value, Decimal) or str(got) == str(value)


def test_a_strict_model_with_aliases_keeps_digits_too():
    class Order(BaseModel, strict=True):
        total: Decimal = Field(validation_alias=AliasChoices("total", "sum"))
        at: datetime
        counts: dict[int, tuple[int, Colour]]

    order = read(Order, '{"sum": 0.10, "at": "2027-01-01T00:00:00Z", "counts": {"1": [2, "red"]}}')
    assert (str(order.total), order.counts) == ("0.10", {1: (2, Colour.red)})


@pytest.mark.parametrize("amount", ["10.5", "10.50"])
def test_how_one_number_is_written_changes_no_other_field(amount):
    class Order(BaseModel):
        amount: Decimal
        due: date | str
        fee: Decimal | str
        at: datetime | None = Field(default=None, strict=True)

    order = read(Order, f'{{"amount": {amount}, "due": "2026-01-01", "fee": "1.5"}}')
    assert dict(order) == dict(Order.model_validate_json('{"amount": 10.5, "due": "2026-01-01", "fee": "1.5"}'))
    assert read(Order, f'{{"amount": {amount}, "due": "", "fee": "", "at": 1700000000}}') == "refused"


def test_a_long_number_in_an_untyped_field_can_be_passed_on():
    data = b'{"the_value":{"rate":1.123456789012345678,"text":"1.5"}}'
    assert encode(decode(holding(dict[str, Any]), data)) == data


def test_json_without_a_model_keeps_its_digits():
    data = b'[99999999999999.99,12.50,0.1,10,9007199254740993,{"a":1.0}]'
    assert jsontext.dumps(jsontext.loads(data, as_written=True)) == data
    assert not documents.same_json(b"[99999999999999.99]", b"[99999999999999.98]")


def test_an_errors_detail_arrives_whole_or_fails_the_step():
    class Declined(AgentError, code="DECLINED"):
        what: Refund | Charge | None = None
        more: dict[str, Any] = {}

    assert Failure.of(Declined(more={"sum": Decimal("1.10")})).detail["more"] == {"sum": "1.10"}
    for field, error in [("what", Declined(what=Charge(amount=1))), ("more.a", Declined(more={"a": SecretStr("x")}))]:
        failure = Failure.of(error)
        assert failure.code == "INVALID_OUTPUT"
        assert f"DECLINED, whose detail cannot be sent: {field}: " in failure.reason


def test_a_result_for_a_reader_without_a_model_may_become_text_but_loses_nothing():
    assert untyped_json({"sum": Decimal("1.10"), "ids": (1, 2), 3: Point(1)}) == b'{"sum":"1.10","ids":[1,2],"3":[1]}'
    assert untyped_json([b"abcd", Box[bytes](item=b"\xff")]) == b'["abcd",{"item":{"base64":"/w=="}}]'
    for lossy in ([SecretStr("x")], {"a": Box[Payment](item=CardPayment(amount=1, last4="0"))}, {1: 1, "1": 2}):
        with pytest.raises(InvalidEvent):
            untyped_json(lossy)


def test_a_stored_result_is_equal_or_refused_and_a_better_type_reads_it():
    def stored(value, returns):
        return StoredResult("k", list, returns).dump(value)

    assert StoredResult("k", list, Payment).load(stored({"amount": 5}, Payment)) == Payment(amount=5)
    for returns, value in [(dict[int, float], {1: 1.5}), (dict[str, Decimal], {"1": Decimal("1.5")})]:
        assert StoredResult("k", list, returns).load(stored({"1": "1.5"}, returns)) == value
    loose = stored({"sum": Decimal("1.10")}, dict[str, Any])
    with pytest.raises(InvalidOutput, match="would be read back as another value"):
        StoredResult("k", list, dict[str, Any]).load(loose)
    assert StoredResult("k", list, dict[str, Decimal]).load(loose) == {"sum": Decimal("1.10")}
    for value, returns in [(Charge(amount=1), Refund | Charge), (Cached(token="t"), Cached), (SecretStr("x"), Any)]:
        with pytest.raises(InvalidOutput):
            (result := StoredResult("k", list, returns)).load(result.dump(value))


def test_a_default_may_be_of_a_narrower_type():
    class Priced(Event, name="priced"):
        fee: Decimal = 0
        rate: float = 1

    assert decode(Priced, encode(Priced())) == Priced()


def test_a_misspelt_field_is_found_at_any_depth():
    class Line(BaseModel):
        discount: int = 0

    class Bill(Event, name="test.bill"):
        lines: list[Line]
        by_shop: dict[str, Line | None]
        extra: Any = None

    value = {"lines": [{}, {"discont": 3}], "by_shop": {"a": {"x": 1}, "b": None}, "extra": {"free": {"form": 1}}}
    assert list(map(str, documents.unknown_fields(value, [EventSpec.of(Bill).accepts]))) == [
        "lines.1.discont: is not a field. Did you mean 'discount'?",
        "by_shop.a.x: is not a field.",
    ]
