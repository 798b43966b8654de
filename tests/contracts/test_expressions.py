"""An expression has one meaning, computes exactly, is refused if its types cannot fit, and has a cost limit."""

import operator
import random
from datetime import date, datetime, timedelta
from decimal import Decimal
from fractions import Fraction

import pytest
from pydantic import BaseModel

from handfast import AgentError, Compute, Escalate, Event, agent
from handfast.contracts import expressions, jsontext
from handfast.contracts.contract import EventSpec
from handfast.contracts.errors import Failure
from handfast.contracts.events import encode
from handfast.contracts.exceptions import DeclarationError
from handfast.contracts.expressions import ExpressionError, TypeMismatch
from handfast.contracts.schema.navigation import inlined
from handfast.contracts.versions import edits
from handfast.core.transition import holds

from support.events import Ask


class Line(BaseModel):
    price: Decimal
    count: int


class Note(BaseModel):
    price: str
    text: str


class Claim(Event, name="claim"):
    amount: Decimal = Decimal("10000.00")
    limit: Decimal = Decimal("500.00")
    fee: Decimal | None = Decimal("2.50")
    rate: float = 0.07
    most: float = float("inf")
    count: int = 3
    wei: int = 20_000_000_000_000_001_234
    name: str = "Zo\u00eb 日本"
    nick: str | None = None
    filed: datetime = datetime.fromisoformat("2027-03-01T12:00:00Z")
    due: datetime = datetime.fromisoformat("2027-03-01T13:00:00+02:00")
    day: date = date(2027, 3, 1)
    grace: timedelta = timedelta(minutes=90)
    scan: bytes = b"\xff\xd8\xff"
    lines: list[Line] = [Line(price=Decimal("9.90"), count=3), Line(price=Decimal("10.10"), count=1)]
    either: list[Line | Note] = [Note(price="9", text=""), Line(price=Decimal(10), count=1)]
    fees: dict[str, Decimal] = {"z": Decimal(9), "a": Decimal(10), "m": Decimal(1)}
    by_day: dict[date, int] = {date(2027, 1, 1): 1}
    by_id: dict[int, str] = {7: "x"}


SCHEMA = EventSpec.of(Claim).emits
FIELDS = inlined(SCHEMA)["properties"]
VALUES = expressions.typing_for(SCHEMA)(jsontext.loads(encode(Claim())))
RESULTS = {
    "amount <= limit": "false",
    "limit + fee": '"502.50"',
    "limit == 500 && limit == 500.0 && limit in [1, 500]": "true",
    "amount > '5000' && day == '2027-03-01' && grace < 'PT2H'": "true",
    "amount * (1 - rate)": '"9300.0000"',
    "limit / 3": '"166.6666666666666666666666667"',
    "round(limit / 3, 2)": '"166.67"',
    "round(decimal('0.125'), 2)": '"0.13"',
    "-limit": '"-500.00"',
    "double(limit) - 100.5": "399.50",
    "99999999999999.99 + 0": "99999999999999.99",
    "int(19.99 * 100)": "1999",
    "count * 1.5 + 1": "5.5",
    "[7 / 2, -7 / 2, -7 % 2, 7 / 2.0]": "[3,-3,-1,3.5]",
    "[wei + 1, string(wei), wei > 20000000000000001233]": '[20000000000000001235,"20000000000000001234",true]',
    "int(double(wei))": "20000000000000001234",
    "most > 1.0": "true",
    "[size(name), size(scan)]": "[6,3]",
    "filed > due": "true",
    "filed == timestamp('2027-03-01T14:00:00+02:00')": "true",
    "filed - due": '"PT1H"',
    "filed + grace": '"2027-03-01T13:30:00Z"',
    "grace > duration('1h')": "true",
    "day + duration('48h')": '"2027-03-03"',
    "filed.getHours('Europe/Paris')": "13",
    "'Due ' + day + ': ' + limit": '"Due 2027-03-01: 500.00"',
    "string(count) + ' ' + limit + '_' + fee": '"3 500.00_2.50"',
    "filed >= '2027-03-01' && due > '2027-03-01T12:30:00'": "true",
    "[string(grace), string(due)]": '["PT1H30M","2027-03-01T13:00:00+02:00"]',
    "by_day.filter(one, one <= day)": '["2027-01-01"]',
    "by_day": '{"2027-01-01":1}',
    "lines.map(line, line.price * line.count)": '["29.70","10.10"]',
    "lines.filter(line, line.price > lines[0].price).size()": "1",
    "either.map(one, type(one.price) == decimal)": "[false,true]",
    "fees.map(key, key)": '["z","a","m"]',
    "{'b': 1, 'a': 2}.map(key, key)": '["b","a"]',
    "fees.z < fees['a']": "true",
    "nick != null ? nick : 'none'": '"none"',
    "name.matches(r'^Zo\\w')": "true",
    "'}}' + \"\\u00e9\"": '"}}é"',
    "scan": '{"base64":"/9j/"}',
}


@pytest.mark.parametrize(("expression", "result"), RESULTS.items(), ids=RESULTS)
def test_the_value_is_exact_and_its_types_pass_the_check(expression, result):
    value = expressions.evaluate(expression, VALUES.__getitem__)
    assert jsontext.dumps(value).decode() == result
    expressions.schema_of(expression, FIELDS.__getitem__)
    again = expressions.untagged(jsontext.loads(jsontext.dumps(expressions.tagged(value))))
    assert (repr(again), type(again)) == (repr(value), type(value))


@pytest.mark.parametrize(
    "expression",
    [
        "amount > name",
        "amount == name",
        "amount > 'much'",
        "amount + name",
        "amount + '5'",
        "count == '3'",
        "count > '3'",
        "name != 3",
        "filed < day",
        "filed < limit",
        "grace > 60",
        "count in ['3']",
        "count in by_id",
        "lines.exists(line, line.price == name)",
        "count && true",
        "fee == true",
        "size(count)",
    ],
)
def test_unlike_types_are_refused_by_the_check(expression):
    with pytest.raises(TypeMismatch):
        expressions.schema_of(expression, FIELDS.__getitem__)


@pytest.mark.parametrize(
    ("expression", "reason"),
    [
        ("1.0 / 0.0", "divides by zero"),
        ("1e308 * 10.0", "too large for a double"),
        ("1e999", "too large for a float"),
        ("lines[2]", "no item 2"),
        ("fees.b", "no field b"),
        ("filed > timestamp('2027-03-01T00:00:00')", "a time that has a zone"),
        ("day + grace", "whole days"),
        ("dyn('42') + amount", "whether \\+ is to add"),
        ("nope(1)", "no function nope"),
        ("1 +", "ends too soon"),
        ("1 ^ 2", "character 3"),
        ("!" * 300 + "true", "nested more than"),
        ("1" * 1001, "limit of 1000 characters"),
        ("[wei].map(n, n*n*n*n).map(n, n*n*n*n).map(n, n*n*n*n)", "more than 1,000 digits"),
    ],
)
def test_an_expression_without_a_value_says_why(expression, reason):
    with pytest.raises(ExpressionError, match=reason):
        expressions.evaluate(expression, VALUES.__getitem__)


@pytest.mark.parametrize(
    "expression",
    [
        "xs.all(a, xs.all(b, xs.all(c, true))) || true",
        "['ab']" + ".map(s, s + s + s + s)" * 30,
        "[[1]]" + ".map(s, [s, s, s, s])" * 30,
        "xs.map(a, xs + xs + xs).size()",
    ],
)
def test_work_and_size_are_limited(expression):
    with pytest.raises(ExpressionError, match="more than 2,000,000 steps"):
        expressions.evaluate(expression, {"xs": list(range(1000))}.__getitem__)


def test_sums_and_products_of_any_mix_of_numbers_equal_those_of_fractions():
    chance = random.Random(14)
    schema = {"properties": {"a": {"type": "string", "format": "decimal"}}}
    for _ in range(2000):
        one = Decimal(chance.randrange(-(10**30), 10**30)).scaleb(-chance.randrange(12))
        other = chance.choice([chance.randrange(-(10**25), 10**25), round(chance.uniform(-999, 999), 4)])
        sign, function = chance.choice(
            [("+", operator.add), ("-", operator.sub), ("*", operator.mul), ("<", operator.lt)]
        )
        value = expressions.evaluate(f"a {sign} b", expressions.typing_for(schema)({"a": str(one), "b": other}).get)
        assert Fraction(value) == function(Fraction(one), Fraction(str(other)))


def test_when_and_compute_mean_the_same():
    class Over(AgentError, code="OVER"):
        amount: Decimal
        limit: Decimal

    def declare(when):
        @agent(owner="a", errors={Over: Escalate("people", when=when)})
        def check(ask: Ask) -> None: ...

        return check.contract.error("OVER")

    detail = Failure.of(Over(amount=Decimal("99999999999999.99"), limit=Decimal("99999999999999.98"))).detail
    error = declare("amount > limit")
    assert holds("amount > limit && amount - limit == 0.01", error, detail)
    computed = edits.convert(
        jsontext.dumps(detail), Compute("gap", "amount - limit").up(), expressions.typing_for(error.detail)
    )
    assert jsontext.loads(computed)["gap"] == "0.01"
    with pytest.raises(DeclarationError, match="types do not fit in decimal == string"):
        declare("amount == 'high'")
