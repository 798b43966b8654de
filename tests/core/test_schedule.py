"""What becomes of each tick, as a pure function."""

import json
from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from handfast import Schedule
from handfast.contracts.contract import FlowSpec
from handfast.core.catalog import Catalog
from handfast.core.encoding import stored
from handfast.core.facts import FAILED, NONE, OUT, ROOT, TO, Address
from handfast.core.records import Deployed, Retirement
from handfast.core.schedule import MOST_QUEUED, Ticked, Work, adopted, carried_out, decided, due_ticks
from handfast.core.step import Step

from support.simulation import contract

START = datetime(2030, 1, 1, tzinfo=UTC)
ATTRIBUTES = dict.fromkeys(("causationid", "causationagent", "causationseq", "lineage", "dataversion", "format"), "1")


def at(minutes):
    return START + timedelta(minutes=minutes)


def fact(kind, agent, step, label, minutes):
    time = at(minutes).timestamp()
    return stored(Address("run", kind, agent, step, label), ATTRIBUTES | {"specversion": "1.0"}, b"", int(time), time)


def work(run_id, began, ended=None, redriven=None):
    step = Step("job", fact(OUT, ROOT, "root", "tick", began))
    if ended is not None:
        step.add(fact(OUT, "job", step.id, NONE if redriven is None else FAILED, ended))
    if redriven is not None:
        step.add(fact(TO, "job", f"{step.id}-g1", "_redrive-0", redriven))
    return Work(run_id, step)


def every_ten_minutes(**options):
    return Schedule("*/10 * * * *", timezone="UTC", **options)


def minutes_of(dues):
    return [(due.tick - START) // timedelta(minutes=1) for due in dues]


@pytest.mark.parametrize(
    ("cron", "missed", "after", "hours", "expected"),
    [
        ("0 * * * *", "latest", "2030-01-01T00:30Z", 3, ["03:00"]),
        ("0 * * * *", "all", "2030-01-01T00:30Z", 3, ["01:00", "02:00", "03:00"]),
        ("0 * * * *", "none", "2030-01-01T00:30Z", 3, []),
        ("0 * * * *", "none", "2030-01-01T00:00Z", 3, ["03:00"]),
        ("30 2 * * *", "all", "2030-03-30T20:00Z", 12, ["01:00"]),  # 02:30 does not exist, so it is 03:00.
        ("30 2 * * *", "all", "2030-10-26T20:00Z", 12, ["00:30"]),  # 02:30 comes twice.
        ("30 2 * * *", "latest", "2030-10-26T20:10Z", 5, ["00:30"]),  # It is 02:10 for the second time.
        ("30 * * * *", "all", "2030-10-27T00:00Z", 3, ["00:30", "01:30", "02:30"]),
    ],
)
def test_missed_ticks_and_clock_changes(cron, missed, after, hours, expected):
    schedule, start = Schedule(cron, timezone="Europe/Paris", missed=missed), datetime.fromisoformat(after)
    assert [f"{tick:%H:%M}" for tick in due_ticks(schedule, start, start + timedelta(hours=hours))] == expected


def test_a_missed_tick_from_before_a_cancellation_waits_for_the_undo_and_a_later_one_is_skipped():
    undoing = work("old", 0, ended=1)._replace(undoing_since=at(15).timestamp())
    state = decided(Ticked(through=at(0)), "job", every_ten_minutes(missed="all"), [undoing], at(25))
    assert (minutes_of(state.queued), minutes_of(state.skipping), state.starting) == ([10], [20], ())


def test_after_years_only_the_last_thousand_ticks_are_made_up_for():
    now = START + timedelta(days=3000)
    ticks = due_ticks(Schedule("* * * * * *", timezone="UTC", missed="all"), START, now)
    assert ticks == [now - timedelta(seconds=back) for back in reversed(range(1000))]


@pytest.mark.parametrize(
    ("earlier", "starting", "queued", "skipping"),
    [
        (work("a", 0), [], [], [10]),
        (work("a", 0, ended=9), [10], [], []),
        (work("a", 0, ended=11), [], [], [10]),
        (work("a", 0, ended=2, redriven=9), [], [], [10]),
        (work("a", 0, ended=2, redriven=11), [], [10], []),
    ],
)
def test_a_tick_is_skipped_for_what_was_unfinished_at_its_own_time(earlier, starting, queued, skipping):
    state = decided(Ticked(through=START), "job", every_ten_minutes(), [earlier], at(15))
    assert list(map(minutes_of, (state.starting, state.queued, state.skipping))) == [starting, queued, skipping]
    assert [skip.behind for skip in state.skipping] == ["a"] * len(skipping)


def test_a_full_queue_skips_the_newest_ticks():
    schedule, state = every_ten_minutes(overlap="queue", missed="all"), Ticked(through=START)
    for minutes in (10 * MOST_QUEUED, 10 * MOST_QUEUED + 10):
        state = decided(state, "job", schedule, [work("a", 0)], at(minutes))
    assert len(state.queued) == MOST_QUEUED
    assert minutes_of(state.skipping) == [10 * MOST_QUEUED + 10]


@settings(max_examples=80)
@given(
    st.sampled_from(["skip", "queue", "allow"]),
    st.lists(st.tuples(st.integers(1, 45), st.integers(1, 30), st.booleans()), min_size=1, max_size=25),
)
def test_each_tick_is_decided_once_and_in_order_however_long_jobs_and_outages_are(overlap, looks):
    schedule, state, now = every_ten_minutes(overlap=overlap, missed="all"), Ticked(through=START), 0
    jobs, started, skipped = {}, [], []
    for pause, duration, dies_before_it_acts in looks:
        now += pause
        if not (state.starting or state.skipping):
            known = [(run_id, *jobs[run_id]) for run_id in state.running]
            earlier = [work(run_id, began, ended if ended <= now else None) for run_id, began, ended in known]
            state = decided(state, "job", schedule, earlier, at(now))
            state = Ticked.model_validate_json(state.model_dump_json())
        if not dies_before_it_acts:
            for due in state.starting:
                assert overlap == "allow" or all(ended <= now for _, ended in jobs.values())
                jobs[due.run_id] = now, now + duration
            started, skipped = started + minutes_of(state.starting), skipped + minutes_of(state.skipping)
            state = carried_out(state)
    to_run = started + minutes_of((*state.starting, *state.queued))
    last = (state.through - START) // timedelta(minutes=1)
    assert to_run == sorted(to_run)
    assert sorted(to_run + skipped + minutes_of(state.skipping)) == list(range(10, last + 1, 10))
    assert overlap == "skip" or not skipped


def job(cron="@daily", **options):
    return contract("job", "handfast.tick", subscribes=False, schedule=Schedule(cron, timezone="UTC", **options))


def test_only_other_times_or_a_break_begin_a_schedule_afresh():
    catalog, unscheduled, seen = Catalog(), contract("job", "t"), []
    for one in (unscheduled, job(), job(overlap="queue"), job("@hourly"), None, job("@hourly"), unscheduled):
        catalog.apply(Deployed(at=0, contracts=[one]) if one else Retirement(at=0, agent="job"))
        seen.append(catalog.agents["job"].schedule_since)
    assert seen == [0, 2, 2, 4, 5, 6, 7]
    state = adopted(Ticked(), job(), 2, at(0))
    assert adopted(state, job(overlap="queue"), 2, at(5)).through == at(0)
    assert adopted(state, job(), 6, at(5)).through == at(5)


def flow(schedule):
    return contract("job", "due", flow=FlowSpec(document={"schedule": schedule}))


def test_a_flow_goes_on_from_the_row_of_release_0_2_0():
    schedule = {"timezone": "UTC", "cron": "0 2 * * *"}
    row = {"format": 1, "schedule": json.dumps(schedule, sort_keys=True), "through": "2030-01-01T00:00:00Z"}
    state = adopted(Ticked.model_validate(row), flow(schedule), 3, at(5000))
    assert state.model_dump(mode="json", include=set(row)) == row
    assert flow(schedule).any_schedule.overlap == "allow"


@pytest.mark.parametrize("schedule", [5, {"cron": "@daily", "timezone": "UTC", "overlap": "replace"}])
def test_a_flows_schedule_that_cannot_be_read_does_not_stop_the_registry(schedule):
    assert Catalog([Deployed(at=0, contracts=[flow(schedule)])]).agents["job"].schedule is None
