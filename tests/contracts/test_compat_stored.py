"""Stored schemas: validators, edits, other languages and stability."""

import json
import os
import subprocess
import sys
from datetime import datetime
from decimal import Decimal
from typing import Annotated

import pytest
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    Field,
    WrapValidator,
    computed_field,
    create_model,
    field_serializer,
    field_validator,
    model_validator,
)

from handfast.contracts import compare
from handfast.contracts.compat import compare_stored
from handfast.contracts.schema import documents
from handfast.contracts.schema.fingerprints import fingerprint
from handfast.contracts.schema.json_schema import schema_of
from handfast.contracts.schema.roundtrip import losses

from support.mutations import even


def emits(model):
    return schema_of(model, "serialization")


def accepts(model):
    return schema_of(model, "validation")


def verdict(writer, reader):
    return compare_stored(emits(writer), accepts(reader)).verdict


def at_most(limit):
    def check(value):
        if value > limit:
            raise ValueError(f"over {limit}")
        return value

    return AfterValidator(check)


class Span(BaseModel):
    start: int
    end: int
    owner: str
    at: datetime
    tags: set[str] = {"a", "b", "c"}

    @field_validator("owner")
    @classmethod
    def is_an_address(cls, owner):
        if "@" not in owner or owner[-1] in {".", "@", " "}:
            raise ValueError(f"{owner!r:>5} has no {[part for part in owner if part == '@']}")
        return owner

    @model_validator(mode="after")
    def is_in_order(self):
        if self.start >= self.end:
            raise ValueError("backwards")
        return self

    @field_serializer("at")
    def as_text(self, at):
        return at.isoformat()


def test_a_model_reads_itself_whatever_code_it_has():
    assert compare(Span, Span).verdict == verdict(Span, Span) == "compatible"


def test_a_field_that_the_model_validator_ignores_may_come_and_go():
    longer = create_model("Longer", __base__=Span, size=(float, 0))
    assert verdict(Span, longer) == verdict(longer, Span) == "compatible"


def test_an_example_gets_past_the_writers_validators():
    [finding] = compare(Span, create_model("Reader", price=Decimal)).findings
    assert Span.model_validate(finding.example)


@pytest.mark.parametrize("check", [at_most(5), BeforeValidator(abs), WrapValidator(lambda value, rest: rest(value))])
def test_the_same_field_validator_is_compatible(check):
    writer = create_model("Writer", n=list[Annotated[int, check]], more=str)
    assert verdict(writer, create_model("Reader", n=list[Annotated[int, check]])) == "compatible"


@pytest.mark.parametrize("written", [int, Annotated[int, at_most(6)], Annotated[int, AfterValidator(even)]])
def test_another_validator_is_unproven_without_the_code_and_breaking_with_it(written):
    writer, reader = create_model("Writer", n=written), create_model("Reader", n=Annotated[int, at_most(0)])
    assert (verdict(writer, reader), compare(writer, reader).verdict) == ("unproven", "breaking")


def test_lambdas_on_one_line_are_told_apart():
    one, other = (lambda n: n < 1), (lambda n: n > 1)
    assert fingerprint(one) != fingerprint(other)


def test_a_validator_that_looks_at_other_fields_needs_them():
    after_start = Annotated[int, AfterValidator(lambda end, info: end - info.data["start"] * 0)]
    writer = create_model("Writer", start=int, end=after_start, more=str)
    assert verdict(writer, create_model("Reader", start=int, end=after_start)) == "compatible"
    assert verdict(writer, create_model("Reader", end=after_start)) == "unproven"


def test_an_edit_withdraws_trust_in_the_validators_that_it_touches():
    edited = emits(Span)
    edited["properties"]["end"] = {"const": 3}
    assert compare_stored(edited, accepts(Span)).verdict == "unproven"


def test_edits_can_bridge_two_models():
    schema = emits(create_model("Old", level=Annotated[int, at_most(5)], price=(Decimal, Field(alias="cost"))))
    reader = accepts(create_model("New", risk=Annotated[int, at_most(5)], total=Decimal, count=int))
    fields = schema["properties"]
    schema["properties"] = {"risk": fields["level"], "total": fields["cost"], "count": {"const": 3}}
    schema["required"] = ["risk", "total", "count"]
    assert compare_stored(schema, reader).findings == ()
    schema["properties"]["count"] = {}
    assert compare_stored(schema, reader).verdict == "breaking"


def test_contracts_from_other_languages():
    plain = {"type": "object", "properties": {"at": {"type": "string", "format": "date-time"}}, "required": ["at"]}
    ours = create_model("Ours", at=datetime, note=(int, 0))
    assert compare_stored(plain, accepts(ours)).findings == compare_stored(emits(ours), plain).findings == ()
    assert compare_stored(emits(ours), plain | {"additionalProperties": False}).verdict == "breaking"
    assert compare_stored(plain | {"required": []}, plain).findings[0].example == {}


def test_a_persons_json_is_checked_against_the_stored_form():
    schema = accepts(create_model("Order", total=(Decimal, Field(ge=0)), at=datetime))
    assert documents.problems(schema, {"total": "1.5", "at": "2030-01-01T00:00:00"}) == []
    assert len(documents.problems(schema, {"total": -1, "at": "soon"})) == 2


def test_the_stored_form_is_the_same_in_another_process():
    script = "import json, test_compat_stored as t; print(json.dumps(t.emits(t.Span)))"
    environment = os.environ | {
        "PYTHONHASHSEED": "7",
        "PYTHONPATH": os.pathsep.join([os.path.dirname(__file__), *sys.path]),
    }
    assert json.loads(subprocess.check_output([sys.executable, "-c", script], env=environment)) == emits(Span)


def test_a_fingerprint_is_the_same_on_every_python():
    assert fingerprint(Span.is_an_address) == "31d2138680b5ad9c"


def test_a_computed_field_that_its_own_model_forbids_is_a_loss():
    class Total(BaseModel, extra="forbid"):
        @computed_field
        def total(self) -> int:
            return 1

    assert "Total.total is computed" in losses(Total)[0]
    assert compare(Total, Total).verdict == "breaking"
