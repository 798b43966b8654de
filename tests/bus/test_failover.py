"""When a client leaves a node."""

from handfast.bus.failover import Failover


def moves(failover, seconds, *, is_write, reads_work=False):
    for now in range(2, seconds):
        if failover.failed(now - 1, now, is_write=is_write):
            yield now
        if reads_work:
            failover.answered(is_write=False)


def test_a_node_that_answers_reads_and_no_writes_is_left_and_in_the_end_slowly():
    assert list(moves(Failover(), 40, is_write=True, reads_work=True)) == [*range(4, 17), 26, 36]


def test_a_node_that_answers_some_reads_is_not_left_for_failing_others():
    assert list(moves(Failover(), 40, is_write=False, reads_work=True)) == []


def test_a_node_that_answers_writes_and_no_reads_is_left():
    failover, moved = Failover(), []
    for now in range(2, 7):
        moved += [now] * failover.failed(now - 1, now, is_write=False)
        failover.answered(is_write=True)
    assert moved == [4, 5, 6]


def test_reads_and_writes_that_both_fail_move_it_no_faster():
    failover = Failover()
    moved = [now for now in range(2, 40) for kind in (True, False) if failover.failed(now - 1, now, is_write=kind)]
    assert moved == [*range(4, 17), 26, 36]


def test_a_write_that_works_starts_it_afresh():
    failover = Failover()
    list(moves(failover, 40, is_write=True))
    failover.answered(is_write=True)
    assert [failover.failed(50, now, is_write=True) for now in (52, 53)] == [False, True]
