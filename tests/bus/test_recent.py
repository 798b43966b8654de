"""The cache of facts keeps within its size and its age."""

from handfast.bus import recent
from handfast.bus.recent import RecentFacts
from handfast.core.entries import Fact, Output
from handfast.core.facts import Address


def fact(number):
    return Fact(Address("r", "out", "a", str(number), "t"), Output(), {}, b"x" * 7000)


def test_the_newest_facts_are_kept_and_the_oldest_dropped():
    cache, facts = RecentFacts(1_000_000, 600), [fact(number) for number in range(1000)]
    for one in facts:
        cache.add(one)
    kept = [one for one in facts if cache.get(one.address)]
    assert 50 <= len(kept) <= 102
    assert kept == facts[-len(kept) :]


def test_no_fact_outlives_the_limit_however_seldom_the_cache_is_used(monkeypatch):
    for looks in ([41], [15, 30, 41], [21, 42], [39, 41]):
        now = [0]
        monkeypatch.setattr(recent.time, "monotonic", lambda now=now: now[0])
        cache = RecentFacts(1_000_000, 40)
        cache.add(one := fact(0))
        found = []
        for now[0] in looks:
            found.append(cache.get(one.address))
        assert found == [one] * (len(looks) - 1) + [None]
