"""The line gives out each place once, one at a time for each key, and by turns between tenants."""

from datetime import UTC, datetime, timedelta, timezone
from decimal import Decimal
from enum import Enum
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from handfast.contracts.line_fields import key_of
from handfast.core.line import Checkpoint, Line, Place

ARRIVALS = st.lists(st.tuples(st.sampled_from([None, "a", "b", "c"]), st.sampled_from("xyz")), max_size=40)


@given(ARRIVALS, st.randoms(use_true_random=False))
def test_each_key_is_served_in_order_and_one_at_a_time(arrivals, random):
    line, to_come, taken, done = Line(), [Place(n + 1, *one, True) for n, one in enumerate(arrivals)], [], []
    everybody = list(to_come)
    while to_come or line.places:
        move = random.choice(["join", "take", "leave", "put back"])
        if move == "join" and to_come:
            line.join(to_come.pop(0))
        elif move == "take" and line.has_one_ready:
            expected, place = line.next, line.take()
            assert place is expected
            assert place.key is None or place.key not in {other.key for other in taken}
            taken.append(place)
        elif move == "leave" and taken:
            line.leave(place := taken.pop(random.randrange(len(taken))))
            done.append(place)
        elif move == "put back" and taken:
            line.put_back(taken.pop())
    assert sorted(done, key=lambda place: place.seq) == everybody
    for key in "abc":
        assert [place for place in done if place.key == key] == [place for place in everybody if place.key == key]
    assert (line.first, line.ready_count) == ({}, 0)


@given(st.lists(st.sampled_from("xyz"), max_size=60))
def test_no_tenant_gets_a_second_turn_while_another_waits_for_its_first(tenants):
    line = Line()
    for seq, tenant in enumerate(tenants):
        line.join(Place(seq, None, tenant, True))
    served = [line.take().tenant for _ in tenants]
    rounds = [served[: position + 1].count(tenant) for position, tenant in enumerate(served)]
    assert rounds == sorted(rounds)


@given(ARRIVALS)
def test_a_checkpoint_says_which_place_each_is_behind(arrivals):
    line = Line()
    for seq, (key, tenant) in enumerate(arrivals, 1):
        line.join(Place(seq * 7, key, tenant, is_claimed=seq % 3 > 0))
    checkpoint = Checkpoint.parse(Checkpoint().of(line, 0).to_bytes())
    assert sorted(seq for group in checkpoint.groups() for seq in group) == list(line.places)
    assert checkpoint.heads() == {seq: line.first[one.key].seq for seq, one in line.places.items() if one.key}
    assert checkpoint.unclaimed == [seq for seq in line.places if seq % 3 == 0]


def test_a_checkpoint_takes_less_than_six_bytes_for_each_place_of_a_sparse_line():
    line, random = Line(), Random(1)
    for seq in sorted(random.sample(range(10**10, 10**10 + 10**9), 20_000)):
        line.join(Place(seq, random.randrange(10_000), "", True))
    assert len(Checkpoint().of(line, 0).to_bytes()) < 6 * 20_000


class Kind(Enum):
    CAR = "car"


NOON = datetime(2030, 1, 1, 12, tzinfo=UTC)


@pytest.mark.parametrize(
    ("one", "other", "are_equal"),
    [
        (Decimal("10.0"), Decimal("1E+1"), True),
        (10, 10.0, True),
        (Decimal("-0.0"), 0, True),
        (NOON, NOON.astimezone(timezone(timedelta(hours=2))), True),
        (NOON.timetz(), NOON.astimezone(timezone(timedelta(hours=2))).timetz(), True),
        (NOON.timetz(), NOON.time(), False),
        (Kind.CAR, "car", True),
        ("x" * 500, "x" * 500, True),
        ("x" * 500, "x" * 499 + "y", False),
        (10**40, 10**40 + 1, False),
        ("10", 10, False),
        (None, "null", False),
    ],
)
def test_two_values_have_one_key_only_if_they_are_equal(one, other, are_equal):
    assert (key_of({"a": {"b": one}}, "a.b") == key_of({"a": {"b": other}}, "a.b")) == are_equal
