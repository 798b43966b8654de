"""Says what is wrong with the order of steps and with undos, from the log and from the handlers' own records.

Like `checker`, it shares no code with handfast.
"""

import json
import math
from collections import Counter, defaultdict
from itertools import pairwise
from typing import NamedTuple

from system.chaos import checker

ORDERED = {"post": "shop~entry", "reserve": "shop~order", "statement": "statement~requested"}
"""These are the agents and flows that are ordered by account, each with the label of its input."""
IN_LINE = ORDERED | {"sort": "shop~parcel"}
FLOWS = ("statement", "trip")
WITH_AN_UNDO = ("reserve", "book", "pack", "lock", "flight", "car", "room")
"""An effect has an undo if the first word of its name is one of these. That undo's name is "undo" and the effect's."""


class Plan(NamedTuple):
    kind: str
    input: dict
    may_be_cancelled: bool = False


class Fact(NamedTuple):
    seq: float
    at: float
    run: str = ""
    kind: str = ""
    callee: str = ""
    agent: str = ""
    step: str = ""
    label: str = ""
    headers: dict | None = None
    data: object = None

    @property
    def verb(self):
        return self.label.partition("-")[0]

    @property
    def is_an_end(self):
        return self.kind in ("out", "reply", "stop")

    @property
    def is_a_success(self):
        return self.kind in ("out", "reply") and self.label != "_failed"

    @property
    def what(self):
        return self.data.get("what") if isinstance(self.data, dict) else None


NEVER = Fact(math.inf, math.inf)


class Undo(NamedTuple):
    what: str
    """This is the name of the effect that is undone."""
    request: Fact
    journal: list

    @property
    def end(self):
        return next((fact for fact in self.journal if fact.is_an_end), NEVER)

    @property
    def codes_put_to_a_person(self):
        return {fact.headers["ce-code"] for fact in self.journal if fact.verb == "_escalation"}


class Run:
    """The facts of one run."""

    def __init__(self, facts):
        self.id, self.facts, self.root = facts[0].run, facts, facts[0]
        self.cancellation = next((fact for fact in facts if fact.label == "_cancelled"), NEVER)
        self.requests = {fact.headers["ce-step"]: fact for fact in facts if fact.kind == "call"}
        self.journals = defaultdict(list)
        """This holds the facts of each step in all its generations, by the step's id."""
        self.results = {}
        """This holds the result of each effect. A node stores its agent's result again, and then that one counts."""
        for fact in facts:
            step, _, rest = fact.step.partition("-")
            if not rest or (rest[0] == "g" and "-" not in rest):
                self.journals[step].append(fact)
                if fact.is_a_success and fact.what:
                    self.results[fact.what] = fact
        self.undos = [
            Undo(self.what_of(request.headers["ce-undoes"]), request, self.journals.get(request.headers["ce-step"], []))
            for request in facts
            if request.kind == "call" and "ce-undoes" in request.headers
        ]

    def what_of(self, step):
        return self.requests[step].what if step in self.requests else self.journals[step][0].agent


def _runs(messages):
    facts = defaultdict(list)
    for seq, (subject, data, at, headers) in enumerate(messages):
        _, _, run, kind, agent, step, label = subject.split(".")
        kind, _, callee = kind.partition("~")
        facts[run].append(Fact(seq, at, run, kind, callee, agent, step, label, headers or {}, json.loads(data or "0")))
    return {run: Run(its_facts) for run, its_facts in facts.items()}


def complaints(messages, plans, starts, ends, faults):
    """Check the runs that `plans` holds by their ids. Handlers have recorded their `starts` and their `ends`."""
    runs, starts = _runs(messages), sorted(starts, key=lambda start: start.at)
    of_run = dict(checker.grouped(starts, "run"))
    found = [*checker.shared_keys(starts), *_order_complaints(runs, [*starts, *ends], faults)]
    for run_id, plan in plans.items():
        if run := runs.get(run_id):
            found += _work_complaints(run, plan, of_run.get(run_id, []), faults)
            found += _undo_complaints(run, of_run.get(run_id, []), faults)
        else:
            found.append(f"lost run: {run_id} is not in the log")
    return found


# Order.


class Turn(NamedTuple):
    """One place in an agent's line."""

    agent: str
    run: Run
    opening: Fact
    """This is the fact that gives the step its place: an event, a request, a call or the redrive of a call."""
    journal: list

    def __str__(self):
        return f"{'the undo of ' * self.is_an_undo}{self.agent} in {self.run.id}"

    @property
    def is_an_undo(self):
        return "ce-undoes" in self.opening.headers

    @property
    def beginning(self):
        """Return the first fact that shows the step to have left the line."""
        waiting = ("_call", "_lined", "_redrive", "_stopped")
        return next((fact for fact in self.journal if fact.verb not in waiting), NEVER)

    @property
    def own_end(self):
        """Return the end of the step. A subscriber's failure is none, since it waits to be redriven or cancelled."""
        ends = (fact for fact in self.journal if fact.is_an_end and (fact.kind, fact.label) != ("out", "_failed"))
        return next(ends, NEVER)

    @property
    def release(self):
        """Return the fact before which no later step for the same account may begin."""
        end, cancellation = self.own_end, self.run.cancellation
        if self.is_an_undo or end.seq < cancellation.seq or cancellation is NEVER:
            return end
        if self.agent in FLOWS and not end.is_a_success:
            return max([cancellation, *(undo.end for undo in self.run.undos)], key=lambda fact: fact.seq)
        before = [fact for fact in self.journal if fact.seq < cancellation.seq]
        if before and "ce-mayfinish" in before[-1].headers and before[-1].verb == "_started":
            return next((fact for fact in self.journal if fact.seq > cancellation.seq), NEVER)
        return cancellation

    def covers(self, record):
        """Return whether a handler's record in this run is of the kind of work that this step does."""
        if self.agent in FLOWS:  # A flow that has succeeded has let go, even if it is undone after all.
            return not (record.what.startswith("undo ") and self.own_end.is_a_success)
        return record.what == "undo " * self.is_an_undo + self.agent


def _turns(run):
    for agent, label in IN_LINE.items():
        journals = {step: journal for step, journal in run.journals.items() if journal[0].agent == agent}
        for step, request in run.requests.items():
            journal = journals.pop(step, [])
            if request.callee == agent and "ce-flow" not in request.headers:  # A flow's own nodes have no place.
                yield Turn(agent, run, request, journal)
        for step in [step for step, journal in journals.items() if journal[0].verb == "_call"]:
            for _, generation in checker.grouped(journals.pop(step), "step"):
                yield Turn(agent, run, generation[0], generation)
        if (run.root.kind, run.root.label) == ("out", label):
            yield Turn(agent, run, run.root, next(iter(journals.values()), []))


def _lines(runs):
    """Return the turns of each agent and account, in the log's order."""
    lines = defaultdict(list)
    for turn in sorted((turn for run in runs.values() for turn in _turns(run)), key=lambda turn: turn.opening.seq):
        lines[turn.agent, turn.run.root.data["account"]].append(turn)
    return lines


def _order_complaints(runs, records, faults):
    of_run = dict(checker.grouped(records, "run"))
    for (agent, _), turns in _lines(runs).items():
        for turn in turns:
            for _, generation in checker.grouped(turn.journal, "step"):  # A redrive is dispatched again.
                dispatches = [fact for fact in generation if fact.verb == "_dispatched"]
                # A step that runs under its input's delivery has none.
                if dispatches not in ([], [turn._replace(journal=generation).beginning]):
                    yield f"second dispatch: {turn} has {[fact.label for fact in turn.journal]}"
        if agent in ORDERED:
            work = _work_of(turns, of_run)
            yield from _early_beginnings(turns, work)
            yield from _overlaps(turns, work, faults)


def _work_of(turns, records):
    """Return the records of each turn's handlers. A call that is redriven has several turns in one run."""
    work = [[] for _ in turns]
    for run in {turn.run for turn in turns}:
        own = [(place, turn) for place, turn in enumerate(turns) if turn.run is run]
        for record in records.get(run.id, []):
            if places := [place for place, turn in own if turn.covers(record) and turn.opening.at <= record.at]:
                work[places[-1]].append(record)
    return work


def _early_beginnings(turns, work):
    """No fault excuses a step that begins before all the earlier ones have let go."""
    holder = None
    for turn, records in zip(turns, work, strict=True):
        if holder and turn.beginning.seq < holder.release.seq:
            yield f"out of order: {turn} left the line while {holder} held its account"
        elif holder and any(record.at < holder.release.at for record in records):
            yield f"early handler: {turn} ran while {holder} held its account"
        if holder is None or turn.release.seq > holder.release.seq:
            holder = turn


def _overlaps(turns, work, faults):
    following, since = None, math.inf
    for turn, records in reversed(list(zip(turns, work, strict=True))):
        for record in records:
            if record.at > since and not _has_just_thawed(record, faults):
                yield f"overlap: {turn} still ran {record.at - since:.2f} s after {following} had begun"
        if records and (first := min(record.at for record in records)) < since:
            following, since = turn, first


def _has_just_thawed(record, faults):
    freezes = (fault for fault in faults if (fault.kind, fault.pid) == ("freeze", record.pid))
    return any(fault.began <= record.at <= fault.ended + checker.AFTERMATH for fault in freezes)


# Nothing is lost or doubled.


def _implied(plan):
    """Return the effects of a run that nobody cancels."""
    if plan.kind == "trip":
        return {"flight", "car", "charge", *plan.input["rooms"]}
    effects = {"order": {"reserve", "book", "pack", "pay"}, "statement": {"lock", "total"}, "parcel": {"sort"}}
    is_given_up = (plan.kind, plan.input.get("trouble")) == ("deposit", "broken")
    return set() if is_given_up else effects.get(plan.kind, {"post"})


def _work_complaints(run, plan, starts, faults):
    done = [start for start in starts if not start.refused]
    is_declined = "declined" in plan.input.get("troubles", {}).values()
    if run.cancellation is not NEVER:
        if not (plan.may_be_cancelled or is_declined):
            yield f"stray cancellation: nobody cancelled {run.id}"
        work = [start for start in starts if not start.what.startswith("undo ")]
        yield from checker.late_starts(work, run.cancellation.at, faults)
    elif is_declined:
        yield f"missing cancellation: {run.id} was declined, and its ladder has not cancelled it"
    elif missing := _implied(plan) - run.results.keys():
        yield f"lost step: {run.id} has no result of {sorted(missing)}"
    elif plan.kind in FLOWS and not any(fact.label == f"{plan.kind}~made" for fact in run.facts):
        yield f"lost step: {run.id} has no output"
    by_hand = {fact.what for fact in run.facts if "ce-answeredby" in fact.headers and fact.agent == fact.what}
    if unfounded := run.results.keys() - by_hand - {start.what for start in done}:
        yield f"missing effect: {run.id} has results of {sorted(unfounded)}, which nobody did"
    yield from checker.second_keys(starts)
    yield from checker.repeats(done, faults, _reopened(run))


def _reopened(run):
    """A flow that fails stops its other branches. After a redrive, each may start once more until it has a result."""
    spans = defaultdict(list)
    if redrive := next((fact for fact in run.facts if fact.verb == "_redrive"), None):
        for step, request in run.requests.items():
            if request.callee == "work" and any(fact.kind == "stop" for fact in run.journals.get(step, [])):
                spans[run.id, request.what].append((redrive.at, run.results.get(request.what, NEVER).at))
    return spans


# Undos.


def _has_an_undo(what):
    return what.partition(" ")[0] in WITH_AN_UNDO


def _undo_complaints(run, starts, faults):
    of_effect = defaultdict(list, checker.grouped(starts, "what"))
    undone = {what[5:]: its_starts for what, its_starts in of_effect.items() if what.startswith("undo ")}
    undos = {undo.what: undo for undo in run.undos}
    if any(undo.request.seq < run.cancellation.seq for undo in run.undos) or undone.keys() - undos.keys():
        yield f"stray undo: {run.id} was not cancelled before {sorted(undos | undone)} were undone, or has no request"
        return
    if run.cancellation is NEVER:
        return
    for what, count in Counter(undo.what for undo in run.undos).items():
        if count > 1:
            yield f"second undo: {what!r} in {run.id} has {count}"
    for what in filter(_has_an_undo, sorted({*run.results, *of_effect, *undos})):
        undo, undo_starts = undos.get(what), undone.get(what, [])
        if what in run.results:
            yield from _of_a_success(run, what, undo, undo_starts)
        else:
            yield from _of_a_step_without_a_result(run, what, undo, of_effect[what], undo_starts, faults)
    newest_first = sorted(undos.keys() & run.results.keys(), key=lambda what: -run.results[what].seq)
    for newer, older in pairwise(newest_first):
        end = undos[newer].end
        if undos[older].request.seq < end.seq or any(start.at < end.at for start in undone.get(older, [])):
            yield f"undo out of order: {older!r} in {run.id} did not wait for the newer {newer!r}"
    if undone and (first := min(its_starts[0].at for its_starts in undone.values())):
        for start in starts:
            if start.at > first and _has_an_undo(start.what) and not _has_just_thawed(start, faults):
                yield f"work after an undo: {start.what!r} in {run.id} started when the run was being undone"


def _of_a_success(run, what, undo, undo_starts):
    if undo is None or not undo.end.is_a_success:
        yield f"missing undo: {what!r} in {run.id} succeeded, and no undo of it has"
    elif "CANNOT_UNDO" in undo.codes_put_to_a_person:
        yield f"needless doubt: a person was asked about {what!r} in {run.id}, which has a result"
    elif all(start.refused for start in undo_starts) and not undo.codes_put_to_a_person:
        yield f"missing undo: neither a handler nor a person has undone {what!r} in {run.id}"
    result = run.results[what]
    if undo and (undo.request.seq < result.seq or any(start.at < result.at for start in undo_starts)):
        yield f"undo before its step: {what!r} in {run.id} had no result yet"


def _of_a_step_without_a_result(run, what, undo, starts, undo_starts, faults):
    is_put_to_a_person = undo is not None and "CANNOT_UNDO" in undo.codes_put_to_a_person
    if undo_starts:
        yield f"undo without a result: {what!r} in {run.id} did not succeed"
    elif not is_put_to_a_person and not all(start.refused for start in starts):
        yield f"missing undo: {what!r} in {run.id} may have had its effect, and no person was asked"
    elif is_put_to_a_person and not _may_be_in_doubt(run, what, undo, faults):
        yield f"needless doubt: a person was asked about {what!r} in {run.id}, which nothing had cut off"


def _may_be_in_doubt(run, what, undo, faults):
    """Return whether a fault, a person's unread answer or the failure of its flow can have cut a step off."""
    if any(fault.began <= undo.request.at and run.root.at <= fault.ended + checker.AFTERMATH for fault in faults):
        return True
    was_answered = any((fact.agent, fact.verb) == (what, "_decision") for fact in run.facts if fact not in undo.journal)
    return was_answered or any(
        fact.agent in FLOWS and (fact.kind, fact.label) == ("out", "_failed") for fact in run.facts
    )


def figures(messages):
    """Count the situations that a storm has brought about, since a check that none of them met shows nothing."""
    runs, counts = _runs(messages), Counter()
    for (agent, _), turns in _lines(runs).items():
        counts["ordered steps" if agent in ORDERED else "fair steps"] += len(turns)
        for holder, turn in pairwise(turns if agent in ORDERED else []):
            if turn.opening.seq < holder.release.seq and turn.beginning is not NEVER:
                way = "undos" if turn.is_an_undo else "events" if turn.opening.kind == "out" else "calls"
                counts["flows that waited" if agent in FLOWS else f"{way} that waited"] += 1
                counts["waits behind a failure"] += any(fact.label == "_failed" for fact in holder.journal)
    for run in runs.values():
        counts["cancelled runs"] += run.cancellation is not NEVER
        counts["runs that reached Undo"] += any(fact.verb == "_undo" for fact in run.facts)
        for undo in run.undos:
            counts["undos of nodes" if undo.request.agent in FLOWS else "undos of agents"] += 1
            counts["undos that were retried"] += any(fact.verb == "_retry" for fact in undo.journal)
            counts["undos that asked a person"] += bool(undo.codes_put_to_a_person - {"CANNOT_UNDO"})
            counts["steps in doubt"] += "CANNOT_UNDO" in undo.codes_put_to_a_person
            if result := run.results.get(undo.what):
                counts["results after the cancellation"] += result.seq > run.cancellation.seq
    return dict(sorted(counts.items()))
