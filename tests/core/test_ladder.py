"""The ladder, the breaker and the rate limit, as pure functions."""

from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from handfast import AgentError, Breaker, Escalate, Fallback, RateLimit, Retry, agent
from handfast.contracts.contract import Contract, ErrorSpec
from handfast.contracts.errors import Failure, InvalidOutput
from handfast.core.encoding import label_of
from handfast.core.entries import Decided, Due, Fact, Output, Wait
from handfast.core.facts import Address
from handfast.core.limits import Circuit, Pace
from handfast.core.step import Step
from handfast.core.transition import climb

from support.events import Ask

VERBS = {"retry": "retry", "fallback": "fallback", "escalate": "escalation"}


def add(journal, kind, entry):
    address = Address("r", kind, "a", "s", label_of(entry, len(journal)))
    journal.append(Fact(address, entry, {}, seq=len(journal) + 1))


def step_with(journal, token="s"):
    return Step("a", Fact(Address("r", "out", "_root", "root", "test.ask"), Output(), {}), token, journal)


def fail(ladder, journal, code="A", ending="due", step="s", **failure):
    """Meet one failure, and end the wait that it leads to."""
    error = ErrorSpec(code=code, ladder=ladder)
    climbed = climb(error, Failure(code=code, reason="", **failure), step_with(journal, step))
    if climbed:
        add(journal, "wait", Wait(reason=VERBS[climbed.rung.rung], code=code, rung=climbed.key))
        add(journal, "to", Due() if ending == "due" else Decided())
    return climbed


rungs = st.builds(Retry, st.integers(1, 4)) | st.just(Fallback("b")) | st.just(Escalate("g", within=5))
ladders = st.lists(rungs, max_size=5).map(tuple)


@given(ladders, ladders, st.randoms(use_true_random=False))
def test_each_code_climbs_its_own_ladder_in_order_however_they_interleave(first, second, chance):
    ladder_of, climbed, journal = {"A": first, "B": second}, {"A": [], "B": []}, []
    for code in chance.sample("AB" * 20, 40):
        climbed[code].append(found.rung if (found := fail(ladder_of[code], journal, code)) else None)
    for code, ladder in ladder_of.items():
        spelt_out = [rung for rung in ladder for _ in range(rung.attempts - 1 if isinstance(rung, Retry) else 1)]
        assert climbed[code] == spelt_out + [None] * (20 - len(spelt_out))


def test_a_person_who_says_retry_is_asked_again_and_only_silence_moves_on():
    ladder, journal = (Escalate("team", within=5), Escalate("boss")), []
    asked = [fail(ladder, journal, ending=ending).rung.to for ending in ("decision", "decision", "due", "decision")]
    assert asked == ["team", "team", "team", "boss"]


@given(st.floats(0.01, 50), st.floats(1, 10), st.floats(0, 1), st.text("abc", min_size=1))
def test_waits_grow_within_their_jitter_and_never_pass_the_cap(delay, backoff, jitter, step):
    rung, journal = Retry(12, delay=delay, backoff=backoff, max_delay=200, jitter=jitter), []
    for retry in range(11):
        wait, plain = fail((rung,), journal, step=step).wait, delay * backoff**retry
        assert min(plain, 200 / (1 + jitter)) <= wait * 1.000001
        assert wait <= min(plain * (1 + jitter), 200) * 1.000001


def test_steps_that_fail_together_are_spread_out_even_at_the_cap():
    def last_wait(step):
        journal = []
        return [fail((Retry(20, max_delay=10),), journal, step=step).wait for _ in range(10)][-1]

    waits = [last_wait(str(number)) for number in range(50)]
    assert max(waits) - min(waits) > 1.5


def test_an_errors_own_retry_after_is_never_cut_short():
    assert 900 <= fail((Retry(max_delay=10),), [], retry_after=900).wait <= 1125


class Risky(AgentError, code="RISKY"):
    score: float | None
    amount: Decimal = Decimal(0)


@agent(
    owner="a",
    breaker=Breaker(),
    rate_limit=RateLimit(5),
    errors={
        Risky: [Escalate("risk", when="score > 0.9"), Escalate("money", when="amount >= 1000"), Fallback("b")],
        InvalidOutput: Retry(),
    },
)
def judged(ask: Ask) -> None: ...


def test_a_rung_can_depend_on_the_detail():
    def target(**detail):
        rung = climb(judged.contract.error("RISKY"), Failure.of(Risky(**detail)), step_with([])).rung
        return getattr(rung, "to", "fallback")

    assert target(score=0.95) == "risk"
    assert target(score=0.5, amount=Decimal("1000.00")) == "money"
    assert target(score=0.5, amount=Decimal("999.99")) == "fallback"
    assert target(score=None) == "risk"


def test_policies_are_data_in_the_contract():
    stored = Contract.model_validate_json(judged.contract.model_dump_json())
    assert (stored, stored.digest) == (judged.contract, judged.contract.digest)
    assert [bool(stored.error(code).ladder) for code in ("TIMEOUT", "WORKER_CRASHED", "INVALID_INPUT")] == [1, 1, 0]
    assert [stored.trips_breaker(code) for code in ("TIMEOUT", "RISKY", "WORKER_CRASHED")] == [True, False, False]


@given(st.lists(st.tuples(st.floats(0, 6), st.booleans()), max_size=60))
def test_the_breaker_against_a_plain_count(calls):
    breaker, circuit, now, in_a_row, opened = Breaker(3, reset=10), Circuit(), 0, 0, None
    for number, (pause, fails) in enumerate(calls):
        now += pause
        assert circuit.admits(str(number), now) == (opened is None or now >= opened + 10)
        if circuit.admits(str(number), now):
            circuit = circuit.entered(str(number), now, 10)
            assert circuit.admits("another", now) == (opened is None)
            circuit = circuit.left(breaker, now, "X" if fails else None, was_trial=opened is not None)
            in_a_row = in_a_row + 1 if fails else 0
            opened = now if in_a_row >= 3 else None


def test_only_the_trial_closes_the_breaker_and_a_lost_trial_is_replaced():
    breaker = Breaker(1, reset=10)
    opened = Circuit().left(breaker, 0, "X", was_trial=False)
    assert opened.left(breaker, 1, None, was_trial=False) == opened
    assert opened.under(Breaker(1, reset=2)).admits("after a deploy", 2)
    trying = opened.entered("trial", 10, 30)
    assert [trying.admits(*asking) for asking in [("trial", 11), ("other", 39), ("other", 40)]] == [True, False, True]
    assert trying.withdrawn("trial", 12).admits("other", 12)


@given(st.integers(1, 5), st.lists(st.floats(0, 2), max_size=60))
def test_no_period_holds_more_starts_than_the_limit_and_its_burst(burst, pauses):
    limit, pace, now, starts = RateLimit(4, per=2, burst=burst), Pace(), 0, []
    for pause in pauses:
        now += pause
        starts.append(now + pace.wait(limit, now))
        pace = pace.booked(limit, now)
    assert all(sum(start <= other < start + 1.999 for other in starts) <= 4 + burst - 1 for start in starts)


def test_raising_a_rate_limit_shortens_the_wait_under_the_old_one():
    assert Pace().booked(RateLimit(1, per=3600), 0).wait(RateLimit(10), 0) == pytest.approx(0.1)
