"""Large models get a real verdict with little work, and whatever would take long ends as `unproven`."""

import sys
from enum import Enum
from functools import reduce
from operator import or_
from random import Random
from typing import Annotated, Literal

import pytest
from pydantic import ConfigDict, Field, create_model

from handfast import Compute, Rename, Retype
from handfast.contracts.compat import compare, compare_stored, comparison
from handfast.contracts.contract import EventSpec
from handfast.contracts.schema import allowance, budget
from handfast.registry.fit import misfits, one_type
from handfast.registry.gate.suggestions import guess_changes

from support.models import event

OPEN = ConfigDict(extra="allow")


def sdk(seed, additions=0, members=30):
    """Return an event like those of an SDK: three layers of tagged unions of open models, which share their parts."""
    random, layer = Random(seed), [str, int]
    for depth in range(3):
        models = []
        for number in range(members):
            kinds = [random.choice([str, int, bool, list[str], *random.sample(layer, 2)]) for _ in range(5)]
            fields = {f"field{at}": (kind | None, None) for at, kind in enumerate(kinds)}
            fields |= {f"added{at}": (float | None, None) for at in range(additions)}
            fields["items"] = list[reduce(or_, random.sample(layer, min(len(layer), 8)))]
            tag = Literal[f"kind{depth}.{number}"]
            models.append(create_model(f"M{depth}_{number}", __config__=OPEN, type=tag, **fields))
        layer = models
    return EventSpec.of(event(value=Annotated[reduce(or_, layer), Field(discriminator="type")]))


def counted(function, *arguments):
    with budget.limit(10**9) as used:
        return function(*arguments), used.spent


def plain(emits, accepts=None, **options):
    return EventSpec(name="review", version=1, emits=emits, accepts=accepts or emits).but(**options)


def record(**fields):
    return {"type": "object", "properties": fields, "required": list(fields)}


def tower(leaf, height, make):
    definitions = {"d0": leaf} | {f"d{n}": make({"$ref": f"#/$defs/d{n - 1}"}) for n in range(1, height + 1)}
    return {**record(top={"$ref": f"#/$defs/d{height}"}), "$defs": definitions}


@pytest.mark.parametrize("seed", range(2))
def test_an_additive_upgrade_of_a_large_model_is_proved_both_ways(seed):
    old, new = sdk(seed), sdk(seed, additions=2)
    for arguments in ((old, new, {}), (new, old, {}, [old])):
        found, steps = counted(misfits, *arguments)
        assert found == []
        assert steps < 300_000


def test_a_long_enum_takes_steps_in_proportion_to_its_length():
    old, new = (EventSpec.of(event(a=Enum("Code", {f"M{n}": f"v{n}" for n in range(size)}))) for size in (3000, 3001))
    found, steps = counted(misfits, old, new, {})
    assert found == []
    assert steps < 3000 * 40
    assert [one.example for one in misfits(new, old, {})] == [{"a": "v3000"}]


def test_an_ordinary_model_takes_few_steps():
    line = create_model("Line", item=str, count=int)
    old, new = (EventSpec.of(event(id=str, lines=list[line], note=(str, ""), **more)) for more in ({}, {"n": int}))
    found, steps = counted(misfits, new, old, {}, [old])
    assert found == []
    assert steps < allowance.STEPS_FOR_ANY_PAIR / 10


@pytest.mark.parametrize("steps", [0, 300, 3_000, 30_000])
def test_running_out_of_work_is_unproven_and_names_the_deepest_place(monkeypatch, steps):
    monkeypatch.setattr(comparison, "STEPS_TO_PROVE", steps)
    findings = compare_stored(sdk(0).emits, sdk(0, additions=1).accepts, ignore_extras=True).findings
    assert {(one.verdict, one.kind) for one in findings} == {("unproven", "gave-up")}
    assert len(findings) <= 2
    assert max(one.path.count(".") for one in findings) >= (1 if steps > 10_000 else 0)


def test_no_budget_turns_a_break_or_a_loss_into_compatible_or_a_fit_into_a_break():
    def model(kind, **more):
        cat, dog = (create_model(name, kind=Literal[name], size=kind, **more) for name in ("cat", "dog"))
        return EventSpec.of(event(pets=list[cat | dog]))

    narrow, wide, noted = model(int), model(float), model(int, note=(str, ""))
    cases = [(narrow, wide, [], "compatible"), (wide, narrow, [], "breaking"), (narrow, noted, [noted.emits], "lossy")]
    for writer, reader, earlier, right in cases:
        verdicts = set()
        for steps in range(0, 2500, 7):
            with budget.limit(steps):
                verdicts.add(compare_stored(writer.emits, reader.accepts, earlier=earlier).verdict)
        assert verdicts == {"unproven", right}


def test_the_depth_of_the_callers_stack_does_not_change_a_finding():
    writer, reader = (tower({"type": kind}, 80, lambda inner: record(a=inner)) for kind in ("integer", "number"))

    def at_depth(depth):
        return at_depth(depth - 1) if depth else compare_stored(writer, reader)

    assert sys.getrecursionlimit() >= 1000
    assert at_depth(0) == at_depth(150)
    assert at_depth(0).findings[0].path.startswith("top.a.a.a")


WIDE = [record(**{f"{stem}_{n}": {"type": "string"} for n in range(1500)}) for stem in ("customer", "client")]
HARD = {
    "an example that doubles at each level": [
        tower({"type": kind}, 30, lambda inner: record(a=inner, b=inner)) for kind in ("number", "integer")
    ],
    "unions of unions": [tower({"type": kind}, 40, lambda one: {"anyOf": [one, one]}) for kind in ("number", "null")],
    "members that share a deep field": [
        tower({"type": kind}, 18, lambda one: {"anyOf": [record(a=one, k={"type": k}) for k in ("integer", "string")]})
        for kind in ("number", "integer")
    ],
    "many renames": WIDE,
    "many hard patterns": [
        record(**{f"f{n}": {"type": "string", "pattern": f"^[ab]*{x}[ab]{{{20 + n}}}$"} for n in range(40)})
        for x in ("a", "(a|a)")
    ],
    "a pattern that backtracks": [
        record(a={"type": "string", "pattern": "^(a+)+b$"}),
        record(a={"format": "x", "not": {}}),
    ],
}


@pytest.mark.parametrize("case", HARD)
def test_a_hard_pair_ends_within_the_budget_and_does_not_pass(case, monkeypatch):
    monkeypatch.setattr(allowance, "STEPS_FOR_A_TYPE", 200_000)
    found, steps = counted(misfits, *map(plain, HARD[case]), {})
    assert {one.verdict for one in found} & {"breaking", "unproven"}
    assert steps <= 200_000 + allowance.STEPS_FOR_ANY_PAIR


def test_guessing_changes_gives_up_on_thousands_of_candidates():
    guessed, steps = counted(guess_changes, *map(plain, WIDE))
    assert guessed == []
    assert steps <= 250_000


@pytest.mark.parametrize(
    "change",
    [Rename("top" + ".a" * 25, "top" + ".a" * 24 + ".z"), Compute("n", "top"), Retype("top" + ".a" * 25, int, str)],
)
def test_a_conversion_that_is_too_large_to_follow_is_unproven(change):
    schema = tower({"type": "integer"}, 25, lambda one: {"anyOf": [record(a=one), record(a=one, b=one)]})
    found = misfits(plain(schema), plain(record(), version=2), {2: [change]})
    assert [(one.verdict, one.kind) for one in found] == [("unproven", "conversion")]


def test_the_pairs_of_one_type_share_a_budget_and_a_repeat_is_free(monkeypatch):
    monkeypatch.setattr(allowance, "STEPS_FOR_A_TYPE", 150_000)
    writer, readers = sdk(3, members=12), [sdk(3, additions, members=12) for additions in range(1, 6)]
    small = [EventSpec.of(event(a=kind)) for kind in (int, float)]

    def check():
        with one_type():
            results = [counted(misfits, writer, reader, {}) for reader in readers]
            assert counted(misfits, writer, readers[0], {}) == ([], 0)
            assert misfits(*small, {}) == []
        return results

    results = check()
    assert sum(steps for _, steps in results) <= 150_000 + len(readers) * allowance.STEPS_FOR_ANY_PAIR
    assert {one.verdict for one in results[-1][0]} == {"unproven"}
    assert misfits(writer, readers[-1], {}) == []
    assert check() == results


def test_the_cost_of_a_pattern_does_not_depend_on_a_cache():
    pair = [{"type": "string", "pattern": pattern} for pattern in ("^[x-z]{7}q$", "^[w-z]+q?$")]
    assert counted(compare, *pair) == counted(compare, *pair)
