"""A join's decision about the events that a publisher adds, as a pure function."""

import itertools

from hypothesis import given, settings
from hypothesis import strategies as st

from handfast.contracts.contract import JoinInput, JoinSpec
from handfast.core.catalog import Catalog
from handfast.core.encoding import stored
from handfast.core.facts import FAILED, LATER, OUT, ROOT, Address, step_id
from handfast.core.join import decide, due, gather, obstacles
from handfast.core.records import Deployed
from handfast.core.run import RunTree

from support.simulation import contract, spec


class Story:
    """A run in which `check` makes "checked" of "docs", and `split` makes triggers. A fact's time is its sequence."""

    def __init__(self, first="t", takes="docs", need="required", quorum=None, deadline=1000):
        wanted = JoinInput(event=spec(takes), need=need, quorum=quorum, external=takes == "docs")
        self.spec = JoinSpec(inputs=(wanted,), deadline=deadline, external_sources=() if wanted.external else ("docs",))
        agents = [contract("check", "docs", ["checked"]), contract("split", "batch", ["t"])]
        self.catalog = Catalog([Deployed(at=0, contracts=[*agents, contract("join", "t", ["t", "z"], self.spec)])])
        self.facts = []
        self.root = self._store(ROOT, "root", first, {})

    def _store(self, agent, step, label, attributes):
        seq, base = len(self.facts) + 1, {"specversion": "1.0", "format": "1", "dataversion": "1"}
        self.facts.append(stored(Address("run", OUT, agent, step, label), base | attributes, b"{}", seq, float(seq)))
        return self.facts[-1]

    def publish(self, label):
        return self._store(LATER, f"late{len(self.facts)}", label, self.root.child_attributes())

    def answer(self, agent, cause, label):
        return self._store(agent, step_id(cause.event_id, agent), label, cause.child_attributes())

    def decision(self, trigger, facts=None, now=0):
        tree = RunTree(self.facts if facts is None else facts, self.catalog)
        step = tree.step(trigger.event_id, "join")
        closing = decide(self.spec, gather(self.spec, step, tree), overdue=now >= due(self.spec, step))
        if closing is None or closing.failure:
            return closing and closing.failure.code
        return [seq for chosen in closing.inputs.values() for _, _, seq in chosen]


def test_each_round_of_a_loop_takes_the_next_event_even_if_that_came_early():
    story = Story()
    first, second = story.publish("docs"), story.publish("docs")
    again = story.answer("join", story.root, "t")
    once_more = story.answer("join", again, "t")
    assert [story.decision(one) for one in (story.root, again, once_more)] == [[first.seq], [second.seq], None]


def test_a_trigger_that_is_published_later_does_not_take_what_an_earlier_one_has():
    story = Story(takes="checked")
    triggers, checked = [story.root], []
    for _ in range(3):
        checked.append([story.answer("check", story.publish("docs"), "checked").seq])
        triggers.append(story.publish("t"))
    assert [story.decision(trigger) for trigger in triggers] == [*checked, None]


def test_triggers_that_wait_together_share_an_event():
    story = Story()
    second, docs = story.publish("t"), story.publish("docs")
    assert story.decision(story.root) == story.decision(second) == [docs.seq]


def test_a_trigger_that_follows_from_the_late_event_takes_it_once():
    story = Story(first="other", need="list")
    story.catalog.apply(Deployed(at=0, contracts=[contract("open", "docs", ["t"]), contract("more", "t", ["docs"])]))
    docs = story.publish("docs")
    trigger = story.answer("open", docs, "t")
    made = story.answer("more", trigger, "docs")
    assert story.decision(trigger, now=2000) == [docs.seq, made.seq]


@st.composite
def stories(draw):
    """Return a story with one trigger, and the events of the input's type in it."""
    need, quorum = draw(st.sampled_from([("required", None), ("optional", None), ("list", None), ("list", 2)]))
    takes, deadline = draw(st.sampled_from(["docs", "checked"])), draw(st.sampled_from([1.5, 3.5, 1000]))
    story = Story(draw(st.sampled_from(["t", "batch"])), takes, need, quorum, deadline)
    todo = [] if story.root.event_type == "t" else [("split", story.root, "t")]
    for _ in range(draw(st.integers(0, 8))):
        if todo and draw(st.booleans()):
            story.answer(*todo.pop(draw(st.integers(0, len(todo) - 1))))
        else:
            todo.append(("check", story.publish("docs"), draw(st.sampled_from(["checked", "checked", FAILED]))))
    for left in (one for one in todo if one[0] == "split"):
        story.answer(*left)
    return story, next(fact for fact in story.facts if fact.event_type == "t")


def expected(story, trigger, now):
    [wanted], deadline = story.spec.inputs, trigger.at + story.spec.deadline
    came = [fact.seq for fact in story.facts if fact.event_type == wanted.event.name and fact.at <= min(now, deadline)]
    most = (wanted.quorum or 99) if wanted.need == "list" else 1
    if len(came) < most and now < deadline:
        return None
    return "DEADLINE_EXCEEDED" if len(came) < (wanted.quorum or wanted.need == "required") else came[:most]


@settings(max_examples=80)
@given(stories(), st.data())
def test_the_decision_is_right_after_every_fact_and_the_same_however_late_it_is_made(told, data):
    story, trigger = told
    moments = [*range(trigger.seq, len(story.facts) + 1), 10_000]
    decisions = [story.decision(trigger, data.draw(st.permutations(story.facts[:now])), now) for now in moments]
    assert decisions == [expected(story, trigger, now) for now in moments]
    decided = list(itertools.dropwhile(lambda one: one is None, decisions))
    assert decided == [decisions[-1]] * len(decided)


@settings(max_examples=80)
@given(stories())
def test_no_view_is_certain_and_no_obstacle_outlasts_the_input(told):
    story, trigger = told
    tree, known = RunTree(story.facts[: trigger.seq], story.catalog), []
    for fact in story.facts[trigger.seq - 1 :]:
        tree.add(fact)
        [one] = gathered = gather(story.spec, tree.step(trigger.event_id, "join"), tree)
        assert not one.certain
        assert not (one.settled and any(obstacle.stands(tree) for obstacle in known))
        known = known or obstacles(gathered, tree)
