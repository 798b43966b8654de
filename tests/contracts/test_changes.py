"""Declared changes, on data and on schemas."""

import json
from decimal import Decimal
from typing import Literal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel

from handfast import Add, Compute, MapValues, Move, Remove, Rename, Retype
from handfast.contracts.contract import EventSpec
from handfast.contracts.schema import documents
from handfast.contracts.versions.changes import as_code, route
from handfast.contracts.versions.edits import CannotConvert, convert
from handfast.contracts.versions.reshape import reshape

from support.models import event

BOTH_WAYS = [
    (Rename("a", "b"), {"a": None, "c": 1}, {"b": None, "c": 1}),
    (Rename("l[].a", "l[].b"), {"l": [{"a": 1}, {}]}, {"l": [{"b": 1}, {}]}),
    (Rename("o.a", "o.b"), {"o": None}, {"o": None}),
    (Move("city", "address.city"), {"city": "X"}, {"address": {"city": "X"}}),
    (Move("a.x", "b.x"), {"a": {"x": 1, "y": 2}}, {"a": {"y": 2}, "b": {"x": 1}}),
    (Add("o.tags", default=[]), {"o": {}}, {"o": {"tags": []}}),
    (Remove("a", default=None), {"a": None}, {}),
    (Retype("a", int, str), {"a": 10**20}, {"a": "100000000000000000000"}),
    (Retype("a", float, Decimal), {"a": 0.1}, {"a": "0.1"}),
    (Retype("a", bool, int), {"a": True}, {"a": 1}),
    (Retype("a", str, list), {"a": "x"}, {"a": ["x"]}),
    (Retype("l[]", int, str), {"l": [1, None]}, {"l": ["1", None]}),
    (
        MapValues("l[]", {"lo": "hi", "hi": "lo", 1: 2}),
        {"l": ["lo", "hi", "mid", True]},
        {"l": ["hi", "lo", "mid", True]},
    ),
    (Compute("n", "n * 100", back={"n": "n / 100"}), {"n": 3}, {"n": 300}),
    (Compute("l[].total", "a + b"), {"l": [{"a": 1, "b": 2}]}, {"l": [{"a": 1, "b": 2, "total": 3}]}),
]


def converted(value, hops, sent, wanted):
    return json.loads(convert(json.dumps(value).encode(), route(hops, sent, wanted)))


@pytest.mark.parametrize(("change", "old", "new"), BOTH_WAYS, ids=[repr(case[0]) for case in BOTH_WAYS])
def test_each_change_runs_both_ways_from_its_stored_form_and_prints_as_code(change, old, new):
    spec = EventSpec.of(event("e", 2, {2: [change]}))
    hops = EventSpec.model_validate_json(spec.model_dump_json()).changes
    assert converted(old, hops, 1, 2) == new
    assert converted(new, hops, 2, 1) == old
    assert eval(as_code(hops).removeprefix("changes=")) == {2: [change]}


def test_changes_chain_across_versions():
    hops = {
        2: [Rename("risk", "level"), MapValues("level", {"lo": "low"}, back={"severe": "high"})],
        4: [Compute("cents", "euros * 100", back={"euros": "cents / 100"}), Remove("euros"), Move("level", "a.level")],
    }
    assert converted({"risk": "lo", "euros": 2}, hops, 1, 4) == {"a": {"level": "low"}, "cents": 200}
    assert converted({"a": {"level": "severe"}, "cents": 200}, hops, 4, 1) == {"risk": "high", "euros": 2}


@pytest.mark.parametrize(
    ("change", "value"),
    [
        (Retype("a", float, int), 1.5),
        (Retype("a", str, int), "1e999999999"),
        (Retype("a", str, float), "nan"),
        (Retype("a", Decimal, float), "12345678901234567.89"),
        (Retype("a", list, int), [1, 2]),
        (Retype("a", int, bool), 2),
        (Compute("a", "10 / a"), 0),
    ],
)
def test_a_value_that_has_no_counterpart_is_an_error_and_never_rounded(change, value):
    with pytest.raises(CannotConvert):
        converted({"a": value}, {2: [change]}, 1, 2)


class Inner(BaseModel):
    x: int
    y: Literal["p", "q"] | None


Model = event("e", a=int, b=str, c=Literal["p", "q"], o=Inner, n=Inner | None, items=list[Inner], d=dict[str, int])
inners = st.builds(Inner, x=st.integers(-9, 9))
messages = st.builds(
    Model,
    a=st.integers(-9, 9),
    b=st.text("1p", max_size=2),
    o=inners,
    n=st.none() | inners,
    items=st.lists(inners, max_size=2),
    d=st.dictionaries(st.sampled_from("xz"), st.integers(0, 9)),
)
plain = st.sampled_from(["a", "b", "c", "z", "o", "o.x", "o.y", "o.z", "n", "n.x", "n.y", "d.x", "z.x"])
paths = plain | st.sampled_from(["items[].x", "items[].y"])
changes = st.one_of(
    st.tuples(plain, plain).filter(lambda pair: pair[0] != pair[1]).map(lambda pair: Move(*pair)),
    st.just(Rename("items[].x", "items[].z")),
    st.builds(Add, paths, st.sampled_from([None, 1, "p"])),
    st.builds(Remove, paths, st.sampled_from([..., 0])),
    st.builds(lambda path, kinds: Retype(path, *kinds[:2]), paths, st.permutations([int, str, float, list])),
    st.builds(MapValues, paths, st.sampled_from([{"p": "r"}, {1: "one"}])),
    st.builds(Compute, st.just("z"), st.sampled_from(["a + 1", "c == 'p'", "a > 0 ? 'p' : 'q'", "b + c"])),
)


@settings(max_examples=400)
@given(st.lists(changes, min_size=1, max_size=3), st.booleans(), st.lists(messages, min_size=3, max_size=3))
def test_the_reshaped_schema_covers_whatever_the_conversion_makes(declared, backwards, sent):
    edits = route({2: declared}, *((2, 1) if backwards else (1, 2)))
    reshaped = reshape(EventSpec.of(Model).emits, edits)
    for message in sent if not reshaped.gaps else ():
        made = json.loads(convert(message.model_dump_json().encode(), edits))
        assert documents.problems(reshaped.schema, made) == []
