"""The gate, as a pure function of a baseline and some contracts."""

import datetime
import queue
from typing import Literal

import pytest
from pydantic import AliasChoices, BaseModel, Field, field_validator

import handfast
from handfast import Add, AgentError, Compute, Escalate, Event, Fallback, MapValues, Remove, Rename, Retry, Retype
from handfast.cli.check import summary
from handfast.coordinator import progress
from handfast.core.catalog import Catalog
from handfast.core.records import Deployed
from handfast.core.snapshot import Snapshot
from handfast.registry.gate import review
from handfast.registry.gate.proposal import Proposal, removed_agents

from support.models import End, event, joiner, reader, writer


def mesh_of(*agents):
    """As a registry would have it after these deploys, by way of the file."""
    now = datetime.datetime.now(datetime.UTC)
    snapshot = Catalog(Deployed(at=0, time=now, contracts=[agent.contract]) for agent in agents).snapshot()
    return Snapshot.model_validate_json(snapshot.text())


def code_of(*agents, source="app.py"):
    return Snapshot.of({source: [agent.contract for agent in agents]})


def check(base, *agents, removed=()):
    return review(Proposal(base, [agent.contract for agent in agents], removed=frozenset(removed)))


def blocking(report):
    return [finding.id for finding in report.findings if finding.blocks]


def keywords(line):
    return eval(f"dict({line})", {name: getattr(handfast, name) for name in handfast.__all__})


class Address(BaseModel):
    city: str


class Line(BaseModel):
    qty: int


class NewLine(BaseModel):
    quantity: int


BRIDGEABLE = {
    'Rename("risk", "risk_level")': ({"risk": (str, "none"), "a": str}, {"risk_level": (str, "none"), "a": str}),
    'Rename("risk", "verdict")': ({"risk": str}, {"verdict": str}),
    'Rename("lines[].qty", "lines[].quantity")': ({"lines": list[Line]}, {"lines": list[NewLine]}),
    'Move("city", "address.city")': ({"city": str}, {"address": Address}),
    'Move("address.city", "city")': ({"address": Address}, {"city": str}),
    'MapValues("r", {"lo": "low", "hi": "high"})': ({"r": Literal["lo", "hi"]}, {"r": Literal["high", "low"]}),
    'Retype("id", str, int)': ({"id": str}, {"id": int}),
}


@pytest.mark.parametrize("line", BRIDGEABLE)
@pytest.mark.parametrize("version", [1, 2])
def test_a_change_that_a_converter_can_bridge_fails_with_the_line_that_then_passes(line, version):
    old, new = BRIDGEABLE[line]
    base = mesh_of(writer(event(**old)), joiner(event(**old)))
    report = check(base, writer(event("review", version, **new)))
    assert (report.ok, report.change) == (False, "needs a converter")
    assert {str(one) for finding in report.findings for one in finding.affects} == {"renewal (team renewals)"}
    [suggested] = {finding.changes for finding in report.findings}
    assert suggested == f"version=2, changes={{2: [{line}]}}"
    fixed = check(base, writer(event("review", *keywords(suggested).values(), **new)))
    assert (fixed.findings, fixed.change) == ([], "compatible")


V1 = event(risk=(str, "none"), score=int, notes=str)
BASE = mesh_of(writer(V1), reader(event(risk=(str, "none"), score=int)))


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (event(risk=(str, "none"), score=int, notes=str, more=int), []),
        (event("review", 2, risk=(str, "none"), score=int, notes=str, more=int), []),
        (event(risk=(str, "none"), score=int), []),
        (event(risk=(str, "none"), notes=str), ["breaking:review:score:archive"]),
        (event(risk=(str, "none"), score=int | None, notes=str), ["breaking:review:score:archive"]),
        (event(score=int), ["lossy:review:risk:archive"]),
        (event("review", 2, {2: [Remove("risk")]}, score=int), ["lossy:review:risk:archive"]),
        (event("review", 2, {2: [Remove("risk", default="unknown")]}, score=int), []),
        (event("review", 2, {2: [Remove("score", default="x")]}, risk=str), ["breaking:review:score:archive"]),
        (event("review", 2, {2: [Retype("score", int, str)]}, risk=str, score=str), ["breaking:review:score:archive"]),
        (event("review", 2, {2: [Retype("score", int, str)]}, risk=str, score=(str, Field(pattern="^[0-9]+$"))), []),
        (event("review", 2, {2: [Compute("c", "score * 100", back={"score": "c / 100"})]}, risk=str, c=int), []),
        (
            event("review", 2, {2: [Compute("c", "score * 100", back={"score": "100 / c"})]}, risk=str, c=int),
            ["breaking:review:score:archive"],
        ),
        (
            event("review", 2, {2: [Rename("nots", "comment")]}, risk=str, score=int, comment=str),
            ["changes:review:nots"],
        ),
        (event("review", 2, {2: [Add("more", default="x")]}, risk=str, score=int, more=int), ["changes:review:more"]),
    ],
)
def test_a_writers_change_against_a_reader_that_holds_only_what_it_needs(model, expected):
    assert blocking(check(BASE, writer(model))) == expected


def test_a_break_has_an_example_and_no_converter_is_offered_for_it():
    report = check(BASE, writer(event(risk=str, score=int | None)))
    assert (report.change, report.findings[0].example["score"], report.findings[0].changes) == ("breaking", None, None)
    assert report.accepting({"breaking:review:score:archive": "archive is being shut down"}).ok


def test_a_reader_that_knows_both_names_needs_no_converter():
    both = event(risk=(str, Field("none", validation_alias=AliasChoices("risk", "level"))))
    assert check(mesh_of(writer(event(risk=str)), reader(both)), writer(event(level=str))).findings == []


def test_a_new_value_needs_a_way_back():
    base, new = mesh_of(writer(event(r=Literal["a"])), reader(event(r=Literal["a"]))), Literal["a", "b"]
    assert blocking(check(base, writer(event("review", 2, {2: []}, r=new)))) == ["breaking:review:r:archive"]
    assert check(base, writer(event("review", 2, {2: [MapValues("r", {}, back={"b": "a"})]}, r=new))).ok


def test_a_readers_change_is_checked_against_its_writers():
    assert blocking(check(BASE, reader(event(score=int, more=int)))) == ["breaking:review:more:archive"]
    assert check(BASE, reader(event("review", 2, {2: [Rename("score", "points")]}, points=int))).ok


def test_a_field_with_a_default_that_nobody_sends_is_a_rename_only_if_there_is_a_sign_of_one():
    assert check(BASE, reader(event(risk=str, comment=(str, "")))).findings == []
    assert blocking(check(BASE, reader(event(note=(str, "")), "new"))) == ["lossy:review:note:new"]
    assert [one.verdict for one in check(BASE, reader(event(risk=str, note=(str, "")))).findings] == ["warning"]
    assert blocking(check(BASE, reader(event(verdict=(str, ""), notes=str)))) == ["lossy:review:verdict:archive"]
    assert blocking(check(BASE, writer(event(verdict=str, score=int, notes=str)))) == ["lossy:review:risk:archive"]


def test_a_suggestion_guesses_no_meanings_and_keeps_what_is_declared():
    old = event(verdict=Literal["approved", "rejected"])
    assert (
        check(mesh_of(writer(old), reader(old)), writer(event(verdict=Literal["ok", "declined"]))).change == "breaking"
    )
    old, computed = (
        event(closed=bool, risk=str),
        [Compute("open", "!closed", back={"closed": "!open"}), Remove("closed")],
    )
    new = event("review", 2, {2: computed}, open=bool, risk_level=str)
    [finding] = check(mesh_of(writer(old), reader(old)), writer(new)).findings
    assert keywords(finding.changes)["changes"] == {2: [*computed, Rename("risk", "risk_level")]}


def test_redefining_a_version_is_checked_against_the_events_that_were_written_in_it():
    first, second = (event("review", 2, {2: [Rename("risk", name)]}, **{name: str, "score": int}) for name in "ab")
    base = mesh_of(writer(V1), reader(event(risk=(str, "none"))), writer(first))
    assert blocking(check(base, writer(second))) == ["version:review:2:legal", "lossy:review:risk:archive"]


def test_a_value_that_others_are_merged_into_must_go_back_to_itself():
    old = event(r=Literal["medium", "high"])
    merged = [
        event("review", 2, {2: [MapValues("r", {"medium": "high"}, back=back)]}, r=Literal["high"])
        for back in ({}, {"high": "high"})
    ]
    assert [blocking(check(mesh_of(writer(old), reader(old)), writer(new))) for new in merged] == [
        ["changes:review:r"],
        [],
    ]


def test_a_validator_is_unproven_once_and_does_not_hold_up_later_changes():
    class Picky(Event, name="review"):
        score: int

        @field_validator("score")
        @classmethod
        def positive(cls, score):
            return score

    assert blocking(check(BASE, reader(Picky))) == ["unproven:review:score:archive"]
    assert check(mesh_of(writer(V1), reader(Picky)), writer(event(score=int, more=int))).ok


def test_a_python_converter_serves_only_the_reader_that_has_it():
    new, mine = event("review", 2, points=list[int]), event("review", 1, score=int)
    archive = reader(mine)
    assert "no-converter:review:archive" in blocking(check(mesh_of(writer(new)), archive))

    @handfast.converter
    def down(review: new) -> mine:
        return mine(score=sum(review.points))

    report = check(mesh_of(writer(new)), archive, reader(event(score=int), "other"))
    assert {finding.agent for finding in report.findings} == {"other"}


def test_a_rollback_is_safe_unless_a_reader_has_come_to_need_the_new_model():
    v2 = event("review", 2, {2: [Rename("risk", "level")]}, level=str, score=int, more=int)
    lenient, needy = (event("review", 2, level=(str, "none"), more=more) for more in [(int, 0), int])
    assert check(mesh_of(writer(V1), writer(v2), reader(lenient)), writer(V1)).ok
    assert blocking(check(mesh_of(writer(V1), writer(v2), reader(needy)), writer(V1))) == [
        "breaking:review:more:archive"
    ]


def test_agents_that_change_together_get_an_order_or_a_finding():
    old, wider, other = event(a=int), event(a=int, b=int), event(c=str)
    assert check(code_of(writer(old), reader(old)), writer(wider), reader(wider)).order == ["legal", "archive"]
    assert check(code_of(writer(wider), reader(wider)), writer(old), reader(old)).order == ["archive", "legal"]
    assert not check(code_of(writer(old), reader(old)), writer(other), reader(other)).ok


def test_a_baseline_of_one_teams_code_stands_in_for_the_others():
    assert blocking(check(code_of(writer(V1)), writer(event(risk=str, score=int)))) == ["breaking:review:notes:others"]
    assert blocking(check(code_of(reader(V1)), reader(event(risk=str)))) == ["breaking:review:risk:archive"]
    assert check(mesh_of(writer(V1)), writer(event(other=int))).ok


def test_only_the_first_team_to_produce_a_type_adds_versions():
    assert check(BASE, writer(V1, "sales")).ok
    assert "owner:review:sales" in blocking(
        check(BASE, writer(event("review", 2, {2: []}, risk=str, score=int), "sales"))
    )


class Down(AgentError, code="DOWN"):
    since: int


def test_error_codes_and_their_details_are_part_of_the_contract():
    class Changed(AgentError, code="DOWN"):
        since: str

    class Wider(Down):
        more: int

    base = mesh_of(writer(V1, errors=[Down]))
    assert [blocking(check(base, writer(V1, errors=errors))) for errors in ([], [Changed], [Wider])] == [
        ["error:legal:DOWN"],
        ["error:legal:DOWN:since"],
        [],
    ]


def test_fallback_targets_must_exist_and_fit():
    calling, basic = writer(V1, errors={Down: Fallback("basic")}), writer(V1, "basic", subscribe=False)
    assert blocking(check(BASE, calling)) == ["fallback:legal:basic"]
    assert check(BASE, calling, basic).ok
    assert check(Snapshot(whole_mesh=True), calling).ok
    base = mesh_of(calling, basic)
    assert blocking(check(base, writer(event(notes=str), "basic", subscribe=False)))[0] == "breaking:review:score:legal"
    assert blocking(check(base, removed=["basic"])) == ["removed:basic"]


def test_a_joins_inputs_need_exactly_one_producer():
    other = writer(event("other"), "finance")
    assert check(Snapshot(whole_mesh=True), joiner(V1)).ok
    assert blocking(check(mesh_of(other), joiner(V1))) == ["no-producer:review:renewal"]
    assert check(mesh_of(other), joiner(V1 | None)).ok
    base = mesh_of(writer(V1), joiner(V1 | None))
    assert "no-producer:review:renewal" in blocking(check(base, writer(End)))
    assert "no-producer:review:renewal" in blocking(check(base, removed=["legal"]))
    assert blocking(check(base, writer(V1, "second"))) == ["two-producers:review:renewal"]
    assert check(mesh_of(writer(V1), joiner(list[V1])), writer(V1, "second")).ok


@pytest.mark.parametrize(
    ("ladder", "fits"),
    [(Escalate("a", within=1000), True), (Escalate("a"), False), (Retry(6, delay=100), False), (Retry(3), True)],
)
def test_ladders_on_the_way_to_a_join_must_fit_its_deadline(ladder, fits):
    middle = event("middle")
    base = mesh_of(
        writer(middle, "first", errors={Down: Escalate("a", within=2500)}), writer(V1, takes=middle), joiner(V1)
    )
    expected = [] if fits else ["deadline:review:renewal"]
    assert blocking(check(base, writer(V1, takes=middle, errors={Down: ladder}))) == expected


@pytest.mark.parametrize(("days", "verdict"), [(2, "warning"), (-2, "breaking")])
def test_a_deprecated_version_warns_and_after_its_sunset_fails(days, verdict):
    sunset = datetime.datetime.now(datetime.UTC).date() + datetime.timedelta(days)
    base = mesh_of(writer(event("review", 2, {2: []}, {1: sunset}, score=int)), reader(event(score=int)))
    [finding] = check(base, reader(event(score=int))).findings
    assert (finding.id, finding.verdict, str(sunset) in finding.message) == ("sunset:review:archive", verdict, True)


def test_an_agent_is_removed_only_if_it_lived_in_the_checked_code():
    legal, basic, finance = writer(V1), writer(End, "basic", owner="legal"), writer(event("other"), "finance")
    apart = (
        code_of(legal, source="a.py").overlaid(code_of(basic, source="b.py")).overlaid(code_of(finance, source="c.py"))
    )
    assert removed_agents(apart, code_of(legal)) == set()
    assert removed_agents(code_of(legal, basic, finance), code_of(legal)) == {"basic"}
    assert removed_agents(code_of(legal, basic), code_of(basic, writer(V1, "law", formerly="legal"))) == set()


def test_what_is_only_unproven_is_not_called_breaking_and_each_type_is_reported_as_it_is_reached():
    class Picky(Event, name="review"):
        score: int

        @field_validator("score")
        @classmethod
        def positive(cls, score):
            return score

    reached = []
    report = review(Proposal(BASE, [reader(Picky, reads=[End]).contract]), progress=reached.append)
    assert summary(report) == ["The change is unproven: 1 finding.", "It might break archive (team archive)."]
    assert reached == ["end (1 of 2)", "review (2 of 2)"]


def test_a_check_that_takes_long_says_where_it_is(monkeypatch):
    monkeypatch.setattr(progress, "_BETWEEN_REPORTS", 0.001)
    said = queue.SimpleQueue()
    with progress.reporting(said.put) as reach:
        reach("review (1 of 2)")
        assert "Checking review (1 of 2)" in iter(lambda: said.get(timeout=20), None)


@pytest.mark.parametrize("base", [mesh_of, code_of])
def test_a_replacement_is_found_against_any_baseline_and_formerly_makes_it_the_same_agent(base):
    old, archive = writer(V1), reader(V1)
    assert blocking(check(base(old, archive), writer(V1, "law", owner="legal")))[0] == "replaces:law"
    assert check(base(old, archive), old, writer(V1, "law", owner="legal")).ok
    assert check(base(old, archive), writer(V1, "law", owner="legal", formerly="legal")).findings == []
    dropping = writer(event(score=int, notes=str), "law", formerly="legal")
    assert blocking(check(base(old, archive), dropping)) == ["lossy:review:risk:archive"]
