"""The join's decision, as a pure function, against a plain reading of what happened."""

import itertools

from hypothesis import given, settings
from hypothesis import strategies as st

from handfast.core.join import decide, due, gather
from handfast.core.run import RunTree

from support.simulation import TRIGGER, histories


def triggers(facts):
    return [fact for fact in facts if fact.address.label == TRIGGER]


def decision(history, facts, trigger, now):
    tree = RunTree(facts, history.catalog)
    step = tree.step(trigger.address.step, "join")
    closing = decide(history.join, gather(history.join, step, tree), overdue=now >= due(history.join, step))
    if closing is None or closing.failure:
        return closing and closing.failure.code
    return {name: [seq for _, _, seq in chosen] for name, chosen in closing.inputs.items()}


def expected(history, trigger, now):
    deadline = trigger.at + history.join.deadline
    moment = min(now, deadline)
    open_steps = [
        agent
        for agent, owner, began, ended in history.steps
        if owner is trigger and began <= moment and (ended is None or ended > moment)
    ]
    chosen, verdicts = {}, set()
    for wanted in history.join.inputs:
        name = wanted.event.name
        mine = [fact for fact in history.facts if history.nearest_trigger[fact] is trigger and fact.at <= moment]
        arrived = [fact.seq for fact in mine if fact.address.label == name]
        most = (wanted.quorum or 99) if wanted.need == "list" else 1
        least = 1 if wanted.need == "required" else wanted.quorum or 0
        chosen[name] = arrived[:most]
        hope = any(history.leads_to(agent, name) for agent in open_steps)
        if len(arrived) < least and not hope:
            verdicts.add("INPUT_FAILED")
        elif len(arrived) < most and hope and now < deadline:
            verdicts.add(None)
        elif len(arrived) < least:
            verdicts.add("DEADLINE_EXCEEDED")
    return next((verdict for verdict in ("INPUT_FAILED", None, "DEADLINE_EXCEEDED") if verdict in verdicts), chosen)


@settings(max_examples=400)
@given(histories())
def test_the_decision_is_right_after_every_fact(history):
    for count in range(1, len(history.facts) + 1):
        for trigger in triggers(history.facts[:count]):
            assert decision(history, history.facts[:count], trigger, count) == expected(history, trigger, count)


@settings(max_examples=300)
@given(histories())
def test_a_join_that_looks_late_decides_as_one_that_looked_at_once(history):
    for trigger in triggers(history.facts):
        counts = range(trigger.seq, len(history.facts) + 1)
        over_time = [decision(history, history.facts[:count], trigger, count) for count in counts]
        over_time.append(decision(history, history.facts, trigger, 10_000))
        decided = list(itertools.dropwhile(lambda one: one is None, over_time))
        assert decided
        assert all(one == decided[0] for one in decided)


@settings(max_examples=200)
@given(histories(), st.data())
def test_order_and_repeats_make_no_difference(history, data):
    repeats = data.draw(st.lists(st.sampled_from(history.facts), max_size=8))
    jumbled = data.draw(st.permutations(history.facts + repeats))
    now = len(history.facts)
    assert RunTree(jumbled, history.catalog).status == RunTree(history.facts, history.catalog).status
    for trigger in triggers(history.facts):
        assert decision(history, jumbled, trigger, now) == expected(history, trigger, now)


@settings(max_examples=40)
@given(histories())
def test_every_order_of_a_short_run_with_each_fact_repeated(history):
    facts = history.facts[:4]
    right = expected(history, facts[0], len(facts))
    for repeated in facts:
        for order in itertools.permutations([*facts, repeated]):
            assert decision(history, order, facts[0], len(facts)) == right


@settings(max_examples=400)
@given(histories(), st.data())
def test_a_replica_that_heard_only_some_facts_never_closes_wrongly(history, data):
    root = history.facts[0]
    heard = [root, *(fact for fact in history.facts[1:] if data.draw(st.integers(0, 5)))]
    tree = RunTree(heard, history.catalog)
    if all(one.certain for one in gather(history.join, tree.step("root", "join"), tree)):
        assert decision(history, heard, root, 0) == expected(history, root, len(history.facts))
