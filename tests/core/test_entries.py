"""The codec between typed entries and attributes, and the next action of a step."""

import dataclasses
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from handfast.bus.wire import from_block, to_block
from handfast.contracts.exceptions import Refusal
from handfast.core import entries, transition
from handfast.core.bodies import Decision
from handfast.core.encoding import draft, stored
from handfast.core.entries import (
    ESCALATION,
    FALLBACK,
    RETRY,
    Call,
    Closed,
    Decided,
    Due,
    Failed,
    Malformed,
    Memo,
    Output,
    Progress,
    Redriven,
    Replied,
    Request,
    Started,
    Stopped,
    Wait,
)
from handfast.core.facts import DECISION_LABELS, Address, addressed
from handfast.core.step import Step, draft_decision
from handfast.core.transition import next_action

from support.simulation import contract

ROOT = draft(Address("r", "out", "_root", "root", "test.ask"), Output(type="test.ask", version=1), b"{}", {})
ROOT.seq = 1
KINDS = {Output: "reply", Failed: "out", Wait: "parked", Request: addressed("call", "b"), Stopped: "stop"}
KINDS |= dict.fromkeys((Call, Closed, Redriven, Due, Replied, Decided), "to")
KINDS |= dict.fromkeys((Started, Progress, Memo), "note")
VALUES = {
    "str": st.text(max_size=20),
    "int": st.integers(0, entries.MOST_EMITS),
    "bool": st.booleans(),
    "float": st.integers(0, 4 * 10**12).map(lambda milliseconds: milliseconds / 1000),
}
FIXED = {"type": st.just("a.b"), "version": st.integers(1, 9), "callee": st.just("b")}
FIXED |= {"reason": st.just(RETRY), "topic": st.just("turn")}


def of_class(kind):
    fields = {one.name: VALUES[one.type.split()[0]] for one in dataclasses.fields(kind)}
    return st.builds(kind, **fields | {name: FIXED[name] for name in fields.keys() & FIXED.keys()})


def through_the_wire(fact, **changed):
    attributes = from_block(to_block(fact.attributes | changed))
    return stored(Address.parse(fact.address.subject("ns.run")), attributes, fact.data, 2, 0)


@given(st.sampled_from(list(KINDS)).flatmap(of_class))
def test_every_entry_is_read_as_it_was_written(entry):
    assert through_the_wire(Step("a", ROOT).draft(KINDS[type(entry)], entry)).entry == entry


@given(st.sampled_from(list(KINDS)).flatmap(of_class), st.data())
def test_no_attribute_makes_the_codec_raise(entry, data):
    fact = Step("a", ROOT).draft(KINDS[type(entry)], entry)
    name = data.draw(st.sampled_from(sorted(fact.attributes)))
    junk = data.draw(st.sampled_from(["", "nan", "inf", "-1", "1e400", "9" * 40, "٣"]) | st.text(max_size=5))
    decoded = through_the_wire(fact, **{name: junk}).entry
    numbers = [value for value in dataclasses.astuple(decoded) if type(value) in (int, float)]
    assert all(math.isfinite(number) and number >= 0 for number in numbers)


def test_an_outcome_that_claims_more_events_than_a_step_can_emit_is_malformed():
    outcome = Step("a", ROOT).draft("out", Output(emit_count=entries.MOST_EMITS + 1))
    assert through_the_wire(outcome).entry == Malformed()


def step_with(*journal):
    """Each of the journal is an entry and the time at which it was stored."""
    step = Step("a", ROOT)
    for seq, (entry, at) in enumerate(journal, 2):
        fact = step.draft(KINDS[type(entry)], entry)
        fact.seq, fact.at = seq, at
        step.add(fact)
    return step


ASKED = (Wait(reason=ESCALATION, due=10.0), 0)


@pytest.mark.parametrize(
    ("journal", "now", "action"),
    [
        ([], 0, transition.Attempt),
        ([(Started(), 0)], 0, transition.CountCrash),
        ([(Started(), 0), (Progress(), 0)], 0, transition.Attempt),
        ([(Wait(reason=RETRY, due=10.0), 0)], 9, transition.KeepWaiting),
        ([(Wait(reason=RETRY, due=10.0), 0)], 10, transition.Expire),
        ([(Wait(reason=RETRY, due=10.0), 0), (Due(), 10)], 10, transition.Attempt),
        ([(Wait(reason=ESCALATION), 0)], 1e11, transition.KeepWaiting),
        ([ASKED, (Decided(), 9)], 1000, transition.ApplyDecision),
        ([ASKED, (Decided(), 11)], 11, transition.NextRung),
        ([ASKED, (Due(), 10)], 10, transition.NextRung),
        ([ASKED, (Replied(), 9)], 1000, transition.AskAgain),
        ([ASKED, (Replied(), 11)], 11, transition.NextRung),
        ([(Wait(reason=FALLBACK, due=10.0), 0), (Due(), 10)], 10, transition.CollectFallback),
        ([(Call(approval=True), 0)], 0, transition.AskApproval),
        ([ASKED, (Stopped(), 1), (Decided(), 2)], 2, transition.Finished),
    ],
)
def test_the_next_action_follows_from_the_journal_and_from_when_its_facts_were_stored(journal, now, action):
    assert type(next_action(step_with(*journal), contract("a", "test.ask"), now)) is action


def test_every_decision_has_a_label_that_teams_are_denied_and_the_last_is_kept_for_a_rejection():
    step, retry = step_with(), Decision(action="retry", by="a")

    def ask_and_answer(decision):
        if not step.wait:
            step.add(dataclasses.replace(step.draft("parked", ASKED[0]), seq=step.last_seq + 2))
        answer = through_the_wire(draft_decision(step, step.wait, decision))
        step.add(dataclasses.replace(answer, seq=step.last_seq + 1))

    for _ in range(len(DECISION_LABELS) - 1):
        ask_and_answer(retry)
    with pytest.raises(Refusal, match="99 decisions, and takes only a rejection"):
        ask_and_answer(retry)
    ask_and_answer(Decision(action="reject", by="a"))
    assert sorted(fact.address.label for fact in step.journal if fact.entry == Decided()) == sorted(DECISION_LABELS)
