"""The short form of the storm of lines and undos, and proof that each of its checks can fail."""

import json

import pytest

from system.chaos import checker, line_checker
from system.chaos.checker import Effect, Fault, Message
from system.chaos.line_checker import Plan
from system.chaos.line_storm import LineStorm


def kinds_of(complaints):
    return sorted({complaint.partition(":")[0] for complaint in complaints})


@pytest.mark.timeout(400)
@pytest.mark.soak
async def test_a_short_storm_keeps_every_order_and_undoes_each_step_once(own_stack, server):
    storm = LineStorm(own_stack, server, seed=3)
    assert await storm.run(120, runs_between_faults=24) == []
    assert storm.hits.keys() >= {(fault, "dispatcher") for fault in ("kill", "freeze", "drain")}
    assert storm.hits.keys() >= {("kill", "depot"), ("restart", "server")}
    messages = await checker.read_log(server.url)
    met = {name for name, count in line_checker.figures(messages).items() if count}
    assert met >= {"events that waited", "calls that waited", "flows that waited", "waits behind a failure"}
    assert met >= {"fair steps", "runs that reached Undo", "undos of agents", "undos of nodes"}
    assert met >= {"undos that were retried", "undos that asked a person"}

    def found_in(doctored):
        return kinds_of(line_checker.complaints(doctored, storm.plans, storm.effects(), storm.ends(), storm.faults))

    def with_one_account(message):
        is_a_root = "._root." in message.subject and b'"account"' in message.data
        data = json.dumps(json.loads(message.data) | {"account": "a"}).encode() if is_a_root else message.data
        return message._replace(data=data)

    assert "out of order" in found_in(map(with_one_account, messages))
    assert "missing undo" in found_in(one for one in messages if ".reply~book.book." not in one.subject)


def fact(place, at, data=None, **headers):
    headers = {f"ce-{name}": value for name, value in headers.items()}
    return Message(f"handfast.run.{place}", json.dumps(data or {}).encode(), at, headers)


def start(run, what, at, **changes):
    return Effect(run, f"key of {what} in {run}", what, at, pid=1)._replace(**changes)


def found_in(story, plans, faults=(), **changes):
    """A story holds facts and the handlers' records by name. `changes` replace some, add some or take some out."""
    parts = {name: part for name, part in (story | changes).items() if part}
    messages = sorted((part for part in parts.values() if isinstance(part, Message)), key=lambda message: message.at)
    records = {name: part for name, part in parts.items() if isinstance(part, Effect)}
    starts = [record for name, record in records.items() if not name.endswith("_ends")]
    ends = [record for name, record in records.items() if name.endswith("_ends")]
    return kinds_of(line_checker.complaints(messages, plans, starts, ends, faults))


A, POSTED = {"account": "a"}, {"what": "post"}
TWO_ENTRIES = {
    "first": fact("r.out._root.e.shop~entry", 1, A),
    "second": fact("s.out._root.e.shop~entry", 2, A),
    "first_goes": fact("r.go.post.p._dispatched-0", 3),
    "first_starts": start("r", "post", 4),
    "first_ends": start("r", "post", 5),
    "first_result": fact("r.out.post.p.shop~done", 10, POSTED),
    "second_goes": fact("s.go.post.q._dispatched-0", 11),
    "second_starts": start("s", "post", 12, pid=2),
    "second_result": fact("s.out.post.q.shop~done", 13, POSTED),
}
ENTRIES = {"r": Plan("entry", {}, True), "s": Plan("entry", {})}
FAILURE = {"first_starts": start("r", "post", 4, refused=True), "first_result": fact("r.out.post.p._failed", 6)}
REDRIVE = {"redrive": fact("r.to.post.p-g1._redrive-0", 7), "again": start("r", "post", 8)}
FIRST_IS_A_CALL = {
    "first": fact("r.ask._root.e.shop~entry", 1, A),
    "call": fact("r.to.post.p._call-0", 1.5),
    "first_result": fact("r.reply.post.p.shop~done", 10, POSTED),
}
FIRST_IS_A_REQUEST = {
    "first": fact("r.out._root.e.shop~deposit", 1, A),
    "call": fact("r.call~post.cashier.c-o1._request-0", 1.5, A, step="p"),
    "first_result": fact("r.reply~cashier.post.p.shop~done", 10, POSTED),
}
CALL_IS_REDRIVEN = FIRST_IS_A_CALL | FAILURE | {"first_result": fact("r.reply.post.p._failed", 6)}
CALL_IS_REDRIVEN |= {
    "redrive": fact("r.to.post.p-g1._redrive-0", 7),
    "goes_again": fact("r.go.post.p-g1._dispatched-1", 14),
    "again": start("r", "post", 15),
    "mended": fact("r.reply.post.p-g1.shop~done", 16, POSTED),
}
TOO_SOON = {"second_goes": fact("s.go.post.q._dispatched-0", 9)}
STILL_RUNNING = {"first_ends": start("r", "post", 12.5)}
CANCELLED_AT_WORK = {
    "note": fact("r.note.post.p._started-1", 3.5, mayfinish="1"),
    "cancel": fact("r.stop._root.c._cancelled", 6),
}


@pytest.mark.parametrize(
    ("doctored", "complaint"),
    [
        (TOO_SOON, "out of order"),
        (FIRST_IS_A_CALL | TOO_SOON, "out of order"),
        (FIRST_IS_A_REQUEST | TOO_SOON, "out of order"),
        (CANCELLED_AT_WORK | TOO_SOON, "out of order"),
        (TOO_SOON | {"faults": [Fault("freeze", 1, 4, 9)]}, "out of order"),
        (FAILURE | {"cancel": fact("r.stop._root.c._cancelled", 11.5)}, "out of order"),
        (FAILURE | REDRIVE | {"mended": fact("r.out.post.p-g1.shop~done", 11.5, POSTED)}, "out of order"),
        (CALL_IS_REDRIVEN | {"goes_again": fact("r.go.post.p-g1._dispatched-1", 12)}, "out of order"),
        ({"second_starts": start("s", "post", 9)}, "early handler"),
        (STILL_RUNNING, "overlap"),
        (STILL_RUNNING | {"faults": [Fault("freeze", 2, 4, 12)]}, "overlap"),
        (STILL_RUNNING | {"faults": [Fault("freeze", 1, 1, 2)]}, "overlap"),
        (STILL_RUNNING | {"faults": [Fault("restart", None, 4, 12)]}, "overlap"),
        ({"second_goes": None, "second_starts": start("s", "post", 9)}, "early handler"),
        ({"second_goes": None, "note": fact("s.note.post.q._started-0", 9)}, "out of order"),
        ({"twice": fact("s.go.post.q._dispatched-1", 11.5)}, "second dispatch"),
        ({"second_result": None}, "lost step"),
        (dict.fromkeys(["second", "second_goes", "second_starts", "second_result"]), "lost run"),
        ({"second_starts": None}, "missing effect"),
        ({"again": start("s", "post", 12.5)}, "repeat without a fault"),
        ({"cancel": fact("s.stop._root.c._cancelled", 12.5)}, "stray cancellation"),
    ],
)
def test_each_check_of_the_order_fails_on_doctored_input(doctored, complaint):
    assert found_in(TWO_ENTRIES, ENTRIES, **doctored) == [complaint]


@pytest.mark.parametrize(
    "allowed",
    [
        {},
        {"first_goes": None, "second_goes": None},
        FIRST_IS_A_CALL,
        FIRST_IS_A_REQUEST,
        CALL_IS_REDRIVEN,
        CANCELLED_AT_WORK,
        TOO_SOON | {"second": fact("s.out._root.e.shop~entry", 2, {"account": "b"})},
        FAILURE | {"cancel": fact("r.stop._root.c._cancelled", 7)},
        FAILURE | REDRIVE | {"mended": fact("r.out.post.p-g1.shop~done", 9, POSTED)},
        STILL_RUNNING | {"faults": [Fault("freeze", 1, 4, 12)]},
    ],
)
def test_the_checker_allows_a_step_to_go_once_the_one_before_it_has_let_go(allowed):
    assert found_in(TWO_ENTRIES, ENTRIES, **allowed) == []


def test_steps_that_run_one_at_a_time_but_against_the_order_of_the_log_are_found():
    swapped = {"second": fact("s.out._root.e.shop~entry", 0.5, A)}
    assert found_in(TWO_ENTRIES, ENTRIES, **swapped) == ["out of order", "overlap"]


def test_a_step_that_is_cancelled_in_the_line_lets_no_later_one_pass_the_holder():
    between = {
        "between": fact("t.out._root.e.shop~entry", 1.5, A),
        "cancel": fact("t.stop._root.c._cancelled", 4),
        "stop": fact("t.stop.post.u._stopped-0", 4.5),
    }
    assert found_in(TWO_ENTRIES | between, ENTRIES) == []
    assert found_in(TWO_ENTRIES | between, ENTRIES, **TOO_SOON) == ["out of order"]


def test_a_fair_step_is_neither_lost_nor_doubled():
    story = {
        "parcel": fact("r.out._root.e.shop~parcel", 1, A),
        "goes": fact("r.go.sort.p._dispatched-0", 2),
        "starts": start("r", "sort", 3),
        "result": fact("r.out.sort.p.shop~done", 5, {"what": "sort"}),
    }
    plans = {"r": Plan("parcel", {})}
    assert found_in(story, plans) == []
    assert found_in(story, plans, goes=None, starts=None, result=None) == ["lost step"]
    assert found_in(story, plans, twice=fact("r.go.sort.p._dispatched-1", 4)) == ["second dispatch"]
    assert found_in(story, plans, again=start("r", "sort", 4)) == ["repeat without a fault"]


def test_an_ordered_flow_holds_its_account_until_it_is_undone():
    story = {
        "first": fact("r.out._root.e.statement~requested", 1, A),
        "second": fact("s.out._root.e.statement~requested", 2, A),
        "first_goes": fact("r.go.statement.f._dispatched-0", 3),
        "node": fact("r.call~statement.statement.f._request-1", 4, {"what": "lock"}, step="n", flow="v"),
        "locks": start("r", "lock", 5),
        "locked": fact("r.reply.statement.n.shop~done", 6, {"what": "lock"}),
        "cancel": fact("r.stop._root.c._cancelled", 7),
        "undo": fact("r.call~statement.statement.k-oundo._request-0", 8, step="u", undoes="n", flow="v"),
        "unlocks": start("r", "undo lock", 9),
        "unlocked": fact("r.reply.statement.u.shop~done", 10, {"what": "undo lock"}),
        "second_goes": fact("s.go.statement.g._dispatched-0", 11),
    }
    plans, early = {"r": Plan("statement", {}, True)}, fact("s.go.statement.g._dispatched-0", 9.5)
    assert found_in(story, plans) == []
    assert found_in(story, plans, second_goes=early) == ["out of order"]
    assert found_in(story, plans, second_locks=start("s", "lock", 9.5)) == ["early handler"]


def test_a_flow_that_is_not_cancelled_has_an_output():
    story = {"root": fact("r.out._root.e.trip~requested", 1), "output": fact("r.out.trip.f.trip~made", 4)}
    for what in ("flight", "car", "charge"):
        story |= {what: start("r", what, 2), f"{what} done": fact(f"r.reply.work.{what}.shop~done", 3, {"what": what})}
    plans = {"r": Plan("trip", {"rooms": []})}
    assert found_in(story, plans) == []
    assert found_in(story, plans, output=None) == ["lost step"]


def unbooking(at, step="ub"):
    return fact(f"r.call~book.book.{step}k-oundo._request-0", at, step=step, undoes="b")


def releasing(at):
    return fact("r.call~reserve.reserve.k-oundo._request-0", at, step="ur", undoes="a")


SAGA = {
    "order": fact("r.out._root.e.shop~order", 1, A),
    "goes": fact("r.go.reserve.a._dispatched-0", 2),
    "reserves": start("r", "reserve", 3),
    "reserved": fact("r.out.reserve.a.shop~reserved", 4, {"what": "reserve"}),
    "note": fact("r.note.book.b._started-0", 4.5, mayfinish="1"),
    "books": start("r", "book", 5),
    "booked": fact("r.out.book.b.shop~booked", 6, {"what": "book"}),
    "cancel": fact("r.stop._root.c._cancelled", 7),
    "unbook": unbooking(8),
    "unbooks": start("r", "undo book", 9),
    "unbooked": fact("r.reply~book.book.ub._none", 10),
    "release": releasing(11),
    "release_goes": fact("r.go.reserve.ur._dispatched-0", 12),
    "releases": start("r", "undo reserve", 13),
    "released": fact("r.reply~reserve.reserve.ur._none", 14),
}
DECLINED = {"r": Plan("order", {"troubles": {"pay": "declined"}})}
NO_UNBOOKING = dict.fromkeys(["unbook", "unbooks", "unbooked"])
NO_RELEASE = dict.fromkeys(["release", "release_goes", "releases", "released"])
IN_DOUBT = {"booked": None, "unbooks": None, "case": fact("r.parked.book.ub._escalation-0", 9, code="CANNOT_UNDO")}
KILL = Fault("kill", 1, 5.5, 5.5)
UNBOOKS_AGAIN = start("r", "undo book", 9.5)


@pytest.mark.parametrize(
    ("doctored", "complaints"),
    [
        ({"cancel": None}, ["missing cancellation", "stray undo"]),
        ({"cancel": None} | NO_UNBOOKING | NO_RELEASE, ["missing cancellation"]),
        ({"cancel": fact("r.stop._root.c._cancelled", 8.5)}, ["stray undo"]),
        ({"unbook": None}, ["stray undo"]),
        ({"twice": unbooking(7.5, "other")}, ["second undo"]),
        ({"again": UNBOOKS_AGAIN}, ["repeat without a fault"]),
        ({"again": UNBOOKS_AGAIN._replace(key="new", refused=True)}, ["second key"]),
        ({"unbooks": start("r", "undo book", 9, key="key of book in r")}, ["shared key"]),
        (NO_UNBOOKING, ["missing undo"]),
        (NO_RELEASE, ["missing undo"]),
        ({"released": None}, ["missing undo"]),
        ({"released": fact("r.reply~reserve.reserve.ur._failed", 14)}, ["missing undo"]),
        ({"unbooks": None}, ["missing undo"]),
        ({"unbooks": start("r", "undo book", 9, refused=True)}, ["missing undo"]),
        (NO_UNBOOKING | {"booked": None, "faults": [KILL]}, ["missing undo"]),
        ({"booked": None, "faults": [KILL]}, ["undo without a result"]),
        ({"booked": None, "books": start("r", "book", 5, refused=True)}, ["undo without a result"]),
        ({"booked": fact("r.out.book.b.shop~booked", 8.5, {"what": "book"})}, ["undo before its step"]),
        ({"unbooks": start("r", "undo book", 5.5)}, ["undo before its step"]),
        ({"release": releasing(9.5)}, ["undo out of order"]),
        ({"releases": start("r", "undo reserve", 9.5)}, ["undo out of order"]),
        ({"reserved": fact("r.out.reserve.a.shop~reserved", 6.5, {"what": "reserve"})}, ["undo out of order"]),
        ({"again": start("r", "book", 9.5), "faults": [KILL]}, ["late start", "work after an undo"]),
        ({"pays": start("r", "pay", 9)}, ["late start"]),
        (IN_DOUBT, ["needless doubt"]),
        (IN_DOUBT | {"faults": [Fault("kill", 1, 20, 20)]}, ["needless doubt"]),
        (IN_DOUBT | {"booked": SAGA["booked"], "faults": [KILL]}, ["needless doubt"]),
        (
            {"other": fact("s.out._root.e.shop~order", 5, A), "holds": fact("s.go.reserve.z._dispatched-0", 6)},
            ["out of order"],
        ),
    ],
)
def test_each_check_of_an_undo_fails_on_doctored_input(doctored, complaints):
    assert found_in(SAGA, DECLINED, **doctored) == complaints


@pytest.mark.parametrize(
    "allowed",
    [
        {},
        {"cancel": fact("r.stop._root.c._cancelled", 5.5)},
        {"refusal": start("r", "undo book", 8.5, refused=True)},
        {"again": UNBOOKS_AGAIN, "faults": [Fault("kill", 1, 9.2, 9.2)]},
        {
            "unbooks": start("r", "undo book", 9, refused=True),
            "case": fact("r.parked.book.ub._escalation-0", 9.5, code="BUSY"),
        },
        NO_UNBOOKING | {"booked": None, "books": start("r", "book", 5, refused=True)},
        IN_DOUBT | {"faults": [KILL]},
        IN_DOUBT | {"faults": [KILL], "unbooked": fact("r.reply~book.book.ub._none", 20)},
        IN_DOUBT | {"answer": fact("r.answer.book.b._decision-2", 6)},
    ],
)
def test_the_checker_allows_an_undo_that_is_retried_and_a_step_that_is_put_to_a_person(allowed):
    assert found_in(SAGA, DECLINED, **allowed) == []
