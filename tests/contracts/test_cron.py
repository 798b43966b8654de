"""Cron expressions as people write them, and the times that they name."""

from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from handfast import Schedule
from handfast.contracts.exceptions import DeclarationError

TUESDAY = datetime(2030, 1, 1, 0, 30, tzinfo=UTC)


def times(cron, count=12, after=TUESDAY, timezone="UTC"):
    return Schedule(cron, timezone=timezone).next_times(after, count)


@pytest.mark.parametrize(
    ("written", "plain"),
    [
        ("@hourly", "0 * * * *"),
        ("@daily", "0 0 * * *"),
        (" @Midnight ", "0 0 * * *"),
        ("@weekly", "0 0 * * 0"),
        ("@monthly", "0 0 1 * *"),
        ("@yearly", "0 0 1 1 *"),
        ("@annually", "0 0 1 1 *"),
        ("0 9 * * FRI-MON", "0 9 * * 5,6,0,1"),
        ("0 9 * * fri-mon/2", "0 9 * * 5,0"),
        ("0 9 * * sat-sun", "0 9 * * 6,0"),
        ("0 9 * * MON-SUN", "0 9 * * *"),
        ("0 9 * * 7", "0 9 * * 0"),
        ("0 9 * * 7-2", "0 9 * * 0,1,2"),
        ("0 9 * * 5-7", "0 9 * * 5,6,0"),
        ("0 9 * * Monday,thurs", "0 9 * * 1,4"),
        ("0 22-2 * * *", "0 0,1,2,22,23 * * *"),
        ("0 21-4/3,12 * * *", "0 0,3,12,21 * * *"),
        ("50-10/7 * * * *", "4,50,57 * * * *"),
        ("0 0 30-2 * *", "0 0 1,2,30,31 * *"),
        ("0 0 1 nov-February *", "0 0 1 1,2,11,12 *"),
        ("0 9 ? * MON", "0 9 * * 1"),
        ("0 0 9 15 * ?", "0 9 15 * *"),
    ],
)
def test_an_expression_names_the_same_times_as_its_plain_form(written, plain):
    assert times(written) == times(plain)


@pytest.mark.parametrize(
    ("cron", "message"),
    [
        ("60 * * * *", "'60' for the minute, which takes 0 to 59"),
        ("0 24 * * *", "'24' for the hour"),
        ("0 25-2 * * *", "'25-2' for the hour"),
        ("0 22-2/0 * * *", "for the hour"),
        ("0 ? * * *", "'?' for the hour"),
        ("0 0 5-0 * *", "for the day of the month"),
        ("0 0 * MON *", "'MON' for the month"),
        ("0 0 * * funday", "'funday' for the day of the week"),
        ("0 0 * * 8", "for the day of the week"),
        ("61 0 0 * * *", "for the second"),
        ("9" * 5000 + " * * * *", "for the minute"),
        ("*/90 * * * *", "the step /90 for the minute, which has only 60 values"),
        ("0 0 1,2-31/45 * *", "the step /45 for the day of the month"),
        ("0 0 30 2 *", "never ticks"),
        ("0 2 * *", "needs five fields"),
        ("", "needs five fields"),
        ("@dayly", "Did you mean '@daily'?"),
        ("@reboot", "There are @hourly"),
    ],
    ids=lambda text: text[:30],
)
def test_a_mistake_names_its_field_and_the_users_line(cron, message):
    with pytest.raises(DeclarationError) as caught:
        Schedule(cron, timezone="UTC")
    assert message in str(caught.value)
    assert __file__ in str(caught.value)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"timezone": "Paris"}, "timezone must be a name"),
        ({"timezone": "Europe"}, "timezone must be a name"),
        ({"timezone": UTC}, "given as text"),
        ({"timezone": "UTC", "overlap": "wait"}, "one of 'skip', 'queue', 'allow'"),
        ({"timezone": "UTC", "missed": True}, "one of 'latest', 'all', 'none'"),
    ],
)
def test_a_wrong_option_is_refused(options, message):
    with pytest.raises(DeclarationError, match=message):
        Schedule("@daily", **options)


@pytest.mark.parametrize(
    ("cron", "after", "expected"),
    [
        ("30 2 * * *", "2030-03-30T12:00Z", ["03-31 03:00:00+0200", "04-01 02:30:00+0200"]),
        ("15 30 2 * * *", "2030-03-30T12:00Z", ["03-31 03:00:15+0200", "04-01 02:30:15+0200"]),
        ("0,30 2,3 * * *", "2030-03-30T12:00Z", ["03-31 03:00:00+0200", "03-31 03:30:00+0200"]),
        ("30 2 * * *", "2030-10-26T12:00Z", ["10-27 02:30:00+0200", "10-28 02:30:00+0100"]),
        ("15 30 2 * * *", "2030-10-26T12:00Z", ["10-27 02:30:15+0200", "10-28 02:30:15+0100"]),
        ("30 2 * * *", "2030-10-27T01:10Z", ["10-28 02:30:00+0100", "10-29 02:30:00+0100"]),
        ("30 * * * *", "2030-10-27T00:00Z", ["10-27 02:30:00+0200", "10-27 02:30:00+0100"]),
    ],
)
def test_a_fixed_time_comes_once_when_the_clocks_change(cron, after, expected):
    found = times(cron, 2, datetime.fromisoformat(after), "Europe/Paris")
    assert [f"{time:%m-%d %H:%M:%S%z}" for time in found] == expected


@settings(max_examples=150)
@given(
    st.sampled_from(["30 2 * * *", "*/20 * * * *", "0 22-3 * * *", "10,40 0,30 2 * * *", "@hourly", "@daily"]),
    st.sampled_from(
        [
            ("Europe/Paris", "2030-03-31"),
            ("Europe/Paris", "2030-10-27"),
            ("America/Santiago", "2030-04-07"),
            ("America/Santiago", "2030-09-08"),
        ]
    ),
    st.integers(0, 9 * 3600),
)
def test_the_times_do_not_depend_on_when_one_asks(cron, change, seconds):
    timezone, day = change
    start = datetime.fromisoformat(day).replace(tzinfo=ZoneInfo(timezone)).astimezone(UTC) - timedelta(hours=3)
    later = start + timedelta(seconds=seconds)
    every = [time.timestamp() for time in times(cron, 40, start, timezone)]
    from_later = [time.timestamp() for time in times(cron, 3, later, timezone)]
    assert from_later == [time for time in every if time > later.timestamp()][:3]


@pytest.mark.parametrize(
    ("timezone", "day"),
    [
        ("Australia/Lord_Howe", "2030-04-07"),  # Its clocks change by half an hour.
        ("Australia/Lord_Howe", "2030-10-06"),
        ("Antarctica/Troll", "2030-10-27"),  # Its clocks change by two hours.
        ("America/Santiago", "2030-04-07"),  # Its clocks change at midnight.
        ("America/Santiago", "2030-09-08"),
    ],
)
@pytest.mark.parametrize(
    ("cron", "matches"),
    [
        ("0 * * * *", lambda time: time.minute == 0),
        ("45 * * * *", lambda time: time.minute == 45),
        ("*/20 1-3 * * *", lambda time: time.minute % 20 == 0 and 1 <= time.hour <= 3),
        ("10 */2 * * SUN", lambda time: (time.minute, time.hour % 2, time.weekday()) == (10, 0, 6)),
    ],
)
def test_a_schedule_with_a_star_ticks_whenever_the_clock_on_the_wall_matches(timezone, day, cron, matches):
    zone = ZoneInfo(timezone)
    start = datetime.fromisoformat(day).replace(tzinfo=zone).astimezone(UTC) - timedelta(hours=3)
    minutes = [start + timedelta(minutes=number) for number in range(0, 12 * 60, 5)]
    for after in minutes[:96:3]:
        expected = [time for time in minutes if time > after and matches(time.astimezone(zone))][:8]
        found = times(cron, len(expected) + 1, after, timezone)[:-1]
        assert [time.astimezone(UTC) for time in found] == expected


def test_a_schedule_whose_every_time_is_skipped_by_a_change_of_the_clocks_is_refused():
    with pytest.raises(DeclarationError, match="never ticks"):
        Schedule("* 2 25-31 3 */7", timezone="Europe/Paris")
