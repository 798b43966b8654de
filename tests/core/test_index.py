import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from handfast.contracts.exceptions import UsageError
from handfast.core import labels
from handfast.core.index import FACTS_IN_A_PAGE, Head, Outline, decode_page, encode_outline, encode_page
from handfast.core.summary import Search, State, Summary

TEXT = st.text("ab\n\0=é\ud800", max_size=7)
LABELS = st.dictionaries(st.sampled_from("kl"), TEXT, max_size=2)
STATES = st.builds(State, st.sampled_from("xy"), st.sampled_from(["waiting", "failed"]), st.sampled_from([(), ("a",)]))
TIMES = st.integers(0, 9).map(float)
PAGES = st.lists(st.tuples(TIMES, STATES, TEXT, LABELS), min_size=1, max_size=30).map(
    lambda runs: [Summary(seq, seq, at, at, 1, 2, 0, 0, 0, 0, *rest) for seq, (at, *rest) in enumerate(runs, 1)]
)


def summary(seq, run_id, labels=None, state=State("x", "completed"), sizes=(1, 2)):  # noqa: B008
    return Summary(seq, seq, 1.0, 1.0, *sizes, 0, 0, 0, 0, state, run_id, labels or {})


@given(PAGES)
def test_a_page_is_read_as_it_was_written(page):
    assert decode_page(encode_page(page, 10**6)) == page


@given(PAGES, st.sampled_from([10**6, 260, 0]), st.data())
def test_an_outline_never_hides_a_match(page, largest, data):
    one = data.draw(st.sampled_from(page))
    prefix = one.run_id[: data.draw(st.integers(0, 7))]
    search = Search(one.labels, one.state.status, one.state.type, since=one.at, until=one.at + 1, id_prefix=prefix)
    assert search.may_match(one)
    assert Outline(encode_outline(page, largest)).may_match(search)


def test_an_outline_rules_out_nearly_every_search_that_has_no_match():
    chance = random.Random(1)
    page = [summary(seq, f"order-{chance.randbytes(16).hex()}", {"customer": f"C-{seq}"}) for seq in range(700)]
    outline = Outline(row := encode_outline(page, 10**6))
    by_label = sum(outline.may_match(Search({"customer": f"D-{number}"})) for number in range(2000))
    by_id = sum(outline.may_match(Search(id_prefix=f"order-{chance.randbytes(8).hex()}")) for _ in range(2000))
    assert by_label <= 2
    assert by_id <= 10
    assert not outline.may_match(Search({"customer": "C-1"}, status="failed"))
    assert len(row) < 10 * len(page)


def test_a_page_that_would_be_too_large_leaves_out_the_longest_texts():
    chance = random.Random(1)
    page = [summary(seq, "r", {"k": chance.randbytes(100 * (seq % 2)).hex()}) for seq in range(FACTS_IN_A_PAGE)]
    read = decode_page(stored := encode_page(page, 100_000))
    assert len(stored) <= 100_000
    assert [one.seq for one in read if one.run_id] == list(range(0, FACTS_IN_A_PAGE, 2))


def test_open_runs_are_expected_to_grow_as_completed_ones_of_their_type_did():
    def waiting(event_type):
        return State(event_type, "waiting", is_at_rest=False)

    page = [summary(1, "a", sizes=(10, 30)), summary(2, "b", state=waiting("x"), sizes=(100, 120))]
    page.append(summary(3, "c", state=waiting("new"), sizes=(1, 1)))
    head = Head().with_sizes_of([Outline(encode_outline(page, 10**6))])
    assert head.needed["log"] == 180 + 7
    assert head.with_sizes_of([]).expected_size("log", "x", 5) == 5 + 20, "a smaller first event makes no step add less"


def test_a_first_event_that_is_unusually_large_is_not_expected_to_grow_in_proportion():
    assert Head(usual={"log x": (10, 10_000)}).expected_size("log", "x", 1010) == 10_000 + 8 * 1000


@pytest.mark.parametrize(
    ("pairs", "said"),
    [
        (["customer"], "NAME=VALUE"),
        (["=x"], "cannot be a label's name"),
        (["a b=x"], "cannot be a label's name"),
        (["a="], "must have 1 to 200"),
        (["a=" + "x" * 201], "must have 1 to 200"),
        (["a=1", "a=2"], "given twice"),
        ([f"a{number}=x" for number in range(17)], "can have 16"),
    ],
)
def test_a_label_that_is_not_allowed_is_refused_with_the_reason(pairs, said):
    with pytest.raises(UsageError, match=said):
        labels.from_pairs(pairs)


@given(st.dictionaries(st.sampled_from("kl"), st.text("a +%&=;\n\0é\ud800", min_size=1)))
def test_labels_are_read_as_they_were_written(given):
    assert labels.from_text(labels.to_text(given)) == given


@pytest.mark.parametrize("stored", ["[1]", "a=", '{"a": 1}', "a=%ff", "a=1&" * 100_000, None], ids=range(6))
def test_labels_that_another_program_wrote_wrongly_are_none(stored):
    assert labels.from_text(stored) == {}
