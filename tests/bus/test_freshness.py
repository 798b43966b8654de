"""A node is behind if it lacks what the process knew of when it asked, but no process waits for that for ever."""

from handfast.bus.freshness import LONGEST_LAG, Freshness


def test_a_node_is_judged_by_what_was_known_when_it_was_asked():
    freshness = Freshness("log")
    for seq in (7, 9, 8):
        freshness.note_heard(seq)
    assert [freshness.is_behind(last, known, now=0) for last, known in [(8, 9), (8, 7), (12, 9)]] == [
        True,
        False,
        False,
    ]


def test_each_lag_is_waited_for_from_its_own_beginning():
    freshness = Freshness("log")
    freshness.note_heard(9)
    answers = [(8, 0), (9, 1), (8, 10 * LONGEST_LAG)]
    assert [freshness.is_behind(last, 9, now) for last, now in answers] == [True, False, True]


def test_a_stream_that_has_lost_messages_is_reported_once_and_read_again(caplog):
    freshness = Freshness("log")
    freshness.note_heard(9)
    times = (0, LONGEST_LAG - 1, LONGEST_LAG, LONGEST_LAG + 1)
    assert [freshness.is_behind(5, 9, now) for now in times] == [True, True, False, False]
    assert caplog.messages == ["the stream log has lost messages: it had 9, and ends at 5."]


def test_only_the_leaders_own_answer_on_this_connection_shows_what_it_has():
    freshness = Freshness("log")
    freshness.note_heard(9)
    freshness.note_shown(8, epoch=0)
    assert [freshness.has_shown(known, epoch=0) for known in (8, 9)] == [True, False]
    freshness.note_shown(9, epoch=0)
    assert [freshness.has_shown(9, epoch) for epoch in (0, 2)] == [True, False]
    assert freshness.is_behind(7, known=9, now=0)
    assert not freshness.has_shown(9, epoch=0)
