"""`Scale` is exact in both directions, and the gate knows when it cannot be."""

import json
import re
from decimal import Decimal
from fractions import Fraction
from typing import Annotated, Literal

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel, Field, create_model

from handfast import Add, Compute, Rename, Retype, Scale
from handfast.contracts.contract import EventSpec
from handfast.contracts.errors import InvalidInput
from handfast.contracts.events import encode
from handfast.contracts.exceptions import DeclarationError
from handfast.contracts.schema import documents
from handfast.contracts.versions.changes import as_code, route
from handfast.contracts.versions.edits import convert
from handfast.contracts.versions.reshape import reshape
from handfast.contracts.versions.scaling import for_reader
from handfast.core.lineage import Lineages
from handfast.core.snapshot import Party
from handfast.registry.conversions import Conversions
from handfast.registry.fit import misfits

from support.models import event
from support.mutations import limited

CENTS = [Scale("amount", 100)]
LONG = "1234567890123456789012345678.91"


def versions(old, new, changes=CENTS):
    return event("paid", 1, amount=old), event("paid", 2, {2: changes}, amount=new)


def conversions_of(*models):
    specs = [EventSpec.model_validate_json(EventSpec.of(model).model_dump_json()) for model in models]
    parties = [Party(name=f"w{spec.version}", owner="a", spec=spec) for spec in specs]
    return Conversions(Lineages(parties, parties))


def read(sent, model):
    return conversions_of(type(sent), model).read(encode(sent), sent.__event__.version, model, "it")


def found(writer, reader):
    sent, wanted = EventSpec.of(writer), EventSpec.of(reader)
    return misfits(sent, wanted, sent.changes | wanted.changes)


@pytest.mark.parametrize(
    ("old", "new", "before", "after"),
    [
        (int, int, 50, 5000),
        (int, int, -(10**30) - 1, -(10**32) - 100),
        (float, int, 19.99, 1999),
        (float, int, 0.29, 29),
        (float, int, 1e30, 10**32),
        (float, float, 1.1, 110.0),
        (float, float, 1e-7, 1e-5),
        (float, float, float("inf"), float("inf")),
        (float, Decimal, 1e-7, Decimal("0.00001")),
        (Decimal, int, Decimal("19.99"), 1999),
        (Decimal, int, Decimal(LONG), int(LONG.replace(".", ""))),
        (Decimal, Decimal, Decimal("1e-7"), Decimal("0.00001")),
        (Decimal, Decimal, Decimal(LONG + "23"), Decimal(LONG.replace(".", "") + ".23")),
        (Decimal, float, Decimal("0.07"), 7.0),
        (limited(float, strict=True), limited(int, strict=True), 2.0, 200),
        (limited(Decimal, strict=True), limited(int, strict=True), Decimal(2), 200),
        (Decimal | None, int | None, None, None),
        (Decimal | None, int | None, Decimal("0.5"), 50),
        (int | float, int, 50.5, 5050),
    ],
)
def test_a_value_goes_up_and_comes_back_exactly(old, new, before, after):
    old, new = versions(old, new)
    up, down = read(old(amount=before), new).amount, read(new(amount=after), old).amount
    assert (up, type(up)) == (after, type(after))
    assert (down, type(down)) == (before, type(before))


@given(st.integers(-(10**40), 10**40), st.sampled_from([100, 3, 60, Decimal("0.001"), Decimal("2.54")]))
def test_any_decimal_is_multiplied_exactly(units, factor):
    old, new = versions(Decimal, Decimal, [Scale("amount", factor)])
    sent = old(amount=Decimal(f"{units}e-9"))
    arrived = read(sent, new)
    assert Fraction(arrived.amount) == Fraction(sent.amount) * Fraction(factor)
    assert read(arrived, old) == sent


def test_nested_paths_items_and_absent_fields():
    def model(version, kind, changes=None):
        line = create_model("Line", price=kind, tip=(kind | None, Field(None, exclude_if=lambda tip: tip is None)))
        return event("paid", version, changes, lines=list[line], fees=list[list[kind]], last=line | None)

    paths = ("lines[].price", "lines[].tip", "fees[][]", "last.price")
    old, new = model(1, float), model(2, int, {2: [Scale(path, 100) for path in paths]})
    before = old(lines=[{"price": 19.99}, {"price": 1, "tip": 0.1}], fees=[[0.07], []], last=None)
    after = new(lines=[{"price": 1999}, {"price": 100, "tip": 10}], fees=[[7], []], last=None)
    assert read(before, new) == after
    assert read(after, old) == before


@pytest.mark.parametrize(
    "changes",
    [
        [Rename("euros", "cents"), Scale("cents", 100)],
        [Scale("euros", 100), Rename("euros", "cents")],
        [Scale("euros", 10), Rename("euros", "cents"), Scale("cents", 10)],
        [Scale("euros", 100), Retype("euros", Decimal, int), Rename("euros", "cents")],
    ],
)
def test_it_combines_with_other_changes(changes):
    old, new = event("paid", euros=limited(Decimal, decimal_places=2)), event("paid", 2, {2: changes}, cents=int)
    assert read(old(euros="19.99"), new).cents == 1999
    assert read(new(cents=1999), old).euros == Decimal("19.99")
    assert found(old, new) == found(new, old) == []


def test_an_added_default_is_scaled_and_an_expression_sees_the_scaled_value():
    changes = [Add("fee", default=Decimal("0.5")), Scale("fee", 100), *CENTS, Compute("total", "amount + fee")]
    old, new = event("paid", amount=Decimal), event("paid", 2, {2: changes}, fee=int, total=Decimal)
    assert read(old(amount="1.25"), new) == new(fee=50, total=175)


@pytest.mark.parametrize(
    ("old", "new", "value", "factor"),
    [
        (int, int, 5050, 100),
        (int, int, 10**30 + 1, 100),
        (int, Decimal, Decimal("100.000000000000000000000000000001"), 100),
        (float, int, 10**30 + 1, 100),
        (float, Decimal, Decimal(LONG), 100),
        (float, float, 33.333333333333336, 100),
        (Decimal, int, 100, 60),
        (Decimal, Decimal, Decimal("1e999999"), 100),
        (int, float, float("inf"), 100),
        (int, str, "many", 100),
        (int, bool, True, 100),
    ],
)
def test_a_value_with_no_exact_counterpart_fails_the_step(old, new, value, factor):
    old, new = versions(old, new, [Scale("amount", factor)])
    with pytest.raises(InvalidInput, match="amount"):
        read(new(amount=value), old)


def test_a_reader_without_a_model_gets_its_own_type():
    old, new = versions(Decimal, int)
    money = {"type": "object", "properties": {"amount": {"type": "string", "format": "decimal"}}}
    conversions = conversions_of(old, new)
    assert conversions.problems(b'{"amount":1999}', 2, EventSpec.of(old).but(accepts=money)) == []
    assert [one.kind for one in conversions.problems(b'{"amount":"0.001"}', 1, EventSpec.of(new))] == ["conversion"]


MONEY = limited(Decimal, max_digits=8, decimal_places=2)


@pytest.mark.parametrize(
    ("old", "new", "up", "down"),
    [
        (int, int, [], ["breaking"]),
        (int, limited(int, multiple_of=100), [], []),
        (Decimal, Decimal, [], []),
        (Decimal, int, ["breaking"], []),
        (Decimal | None, int | None, ["breaking"], []),
        (float, int, ["breaking"], []),
        (float, float, ["breaking"], ["breaking"]),
        (limited(float, multiple_of=0.01), int, [], []),
        (limited(Decimal, decimal_places=2), int, [], []),
        (MONEY, limited(int, gt=-(10**8), lt=10**8), [], []),
        (MONEY, float, [], ["breaking"]),
        (MONEY, int, [], ["breaking"]),
        (limited(Decimal, ge=0, le=50, decimal_places=2), limited(int, ge=0, le=5000), [], []),
        (limited(Decimal, ge=0, le=50, decimal_places=2), limited(int, ge=0, le=4999), ["breaking"], []),
        (limited(int, ge=1, le=50), limited(int, ge=100, le=5000, multiple_of=100), [], []),
        (limited(int, ge=1, le=50), limited(int, ge=1, le=50, multiple_of=100), ["breaking"], []),
        (Literal[1, 2], Literal[100, 200], [], []),
    ],
)
def test_the_gate_reports_what_could_fail_with_a_value_that_does(old, new, up, down):
    old, new = versions(old, new)
    for writer, reader, verdicts in ((old, new, up), (new, old, down)):
        problems = found(writer, reader)
        assert sorted({one.verdict for one in problems}) == verdicts, problems
        for one in problems:
            sent = writer(**one.example or {"amount": eval(re.search("may be (.*?), and", one.message)[1])})
            with pytest.raises(InvalidInput):
                read(sent, reader)


def test_after_several_changes_the_value_that_is_shown_is_the_one_that_is_sent():
    old, new = versions(int, Literal["6000", "150"], [Scale("amount", 100), Retype("amount", int, str)])
    [problem] = found(new, old)
    assert (problem.verdict, problem.message.partition(",")[0]) == ("breaking", "amount may be '150'")


class Limited(BaseModel):
    whole: Annotated[int, Field(ge=-7, lt=9, multiple_of=2)]
    money: Annotated[Decimal, Field(gt=-1, le=3, decimal_places=1)]


@given(st.integers(-3, 4), st.integers(-9, 30), st.sampled_from([100, 7, Decimal("0.25"), Decimal("0.001")]))
def test_the_reshaped_schema_allows_each_scaled_value(half, tenths, factor):
    spec = EventSpec.of(model := event("e", both=Limited))
    edits = route({2: [Scale("both.whole", factor), Scale("both.money", factor)]}, 1, 2)
    sent = encode(model(both={"whole": 2 * half, "money": Decimal(tenths) / 10}))
    reshaped = reshape(spec.emits, for_reader(edits, {}))
    assert reshaped.gaps == []
    assert documents.refusals(reshaped.schema, convert(sent, edits)) == []


@pytest.mark.parametrize("change", [Scale('a"é.b[]', 100), Scale("a", Decimal("0.010")), Scale("a", Decimal("1E+3"))])
def test_it_survives_the_registry_and_prints_as_code(change):
    spec = EventSpec.of(event("e", 2, {2: [change]}))
    stored = EventSpec.model_validate_json(spec.model_dump_json())
    assert stored.changes == {2: (change,)}
    assert stored.digest == spec.digest
    assert json.loads(spec.model_dump_json())["changes"]["2"][0]["change"] == "compute"
    assert eval(as_code(stored.changes).removeprefix("changes=")) == {2: [change]}


@pytest.mark.parametrize("factor", [0, -100, 1, 0.01, True, "100", None, Decimal("NaN"), Decimal("inf"), 10**200])
def test_a_bad_factor_is_refused(factor):
    with pytest.raises(DeclarationError, match="the factor"):
        Scale("amount", factor)
