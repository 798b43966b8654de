"""Reads the log with nats-py alone, and says what is wrong with it and with the effects that handlers recorded.

It shares no code with handfast.
"""

import json
import math
import re
from collections import Counter, defaultdict
from itertools import chain, pairwise
from typing import NamedTuple

import nats

AGENTS = ("_root", "sales", "finance", "legal", "support", "renewal")
JOIN = "renewal"
BANK = {"teller": "", "clerk": " by hand"}
"""These are the bank's agents, each with what it adds to the name of a job."""
REDRIVEN = "settlement"
"""This flow fails when the bank refuses a job of a flow that it calls, and an operator then redrives it."""
TIME_TO_STOP = 1.0
"""Handlers may still start for this many seconds after their run is cancelled."""
AFTERMATH = 3.0
"""For this many seconds after a fault, a replica may still start work that the server has given to another."""


class Message(NamedTuple):
    subject: str
    data: bytes
    at: float
    headers: dict | None = None


class Effect(NamedTuple):
    """One start of a handler. If the handler refused, it raised an error instead of doing `what`."""

    run: str
    key: str
    what: str
    at: float
    pid: int
    refused: bool = False
    inputs: list | None = None
    """A join's handler records the marks of the inputs that it was given."""


class Fault(NamedTuple):
    kind: str
    pid: int | None
    """This is None for a restart of the server, which hits every process."""
    began: float
    ended: float


class FlowRun(NamedTuple):
    flow: str
    input: dict
    may_be_cancelled: bool = False


async def read_log(url, **options):
    """Return every message, in order."""
    async with await nats.connect(url, **options) as client:
        jetstream = client.jetstream(timeout=30)
        count = (await jetstream.stream_info("handfast_log")).state.messages
        subscription = await jetstream.subscribe("handfast.run.>", ordered_consumer=True)
        messages = [await subscription.next_msg(30) for _ in range(count)]
    return [Message(one.subject, one.data, one.metadata.timestamp.timestamp(), one.headers) for one in messages]


def read_effects(path):
    lines = path.read_text().splitlines(keepends=True) if path.exists() else []
    return [Effect(**json.loads(line)) for line in lines if line.endswith("\n")]


def complaints(messages, accepted, emitter="sales"):
    """Check that every journal ends in one outcome, and that each accepted run of the renewal mesh is whole."""
    journals, packages = defaultdict(list), {}
    for subject, data, *_ in messages:
        _, _, run, kind, agent, step, label = subject.split(".")
        if "-o" not in step:  # Calls and deadlines that are stored beside a journal have no outcome of their own.
            journals[run, agent, step].append((kind.partition("~")[0], label))
        if (kind, label) == ("out", "renewal~packaged"):
            packages[run] = json.loads(data)["marks"]
    found, steps = [], Counter()
    for (run, agent, step), journal in journals.items():
        ends = [entry for entry in journal if entry[0] in ("out", "reply", "ask", "stop")]
        steps[run, agent, "-e" in step] += "-n" not in step
        if len(ends) > 1:
            found.append(f"second outcome: {agent} in {run}: {journal}")
        elif not ends:
            found.append(f"stuck step: {agent} in {run}: {journal}")
        elif journal[-1] != ends[0]:
            found.append(f"a fact after the outcome: {agent} in {run}: {journal}")
        if redriven := re.fullmatch(r"(\w+)-g(\d+)", step):
            number = int(redriven[2]) - 1
            before = journals.get((run, agent, f"{redriven[1]}-g{number}" if number else redriven[1]), [])
            if journal[0] != ("to", "_redrive-0") or "_failed" not in (label for _, label in before):
                found.append(f"stray generation: {agent} in {run}: {journal} follows {before}")
    for run in accepted:
        if missing := [agent for agent in AGENTS if steps[run, agent, False] != 1]:
            found.append(f"lost run: {run} has not exactly one step of {missing}")
        elif steps[run, emitter, True] != 1:
            found.append(f"lost event: {run} has not exactly one emitted event")
        elif len(packages.get(run, [])) < 3 or set(packages[run]) != {run}:
            found.append(f"wrong package: {run} has {packages.get(run)}")
    return sorted(found, key=lambda complaint: not complaint.startswith("second outcome"))


def join_complaints(messages, accepted, effects, faults):
    """Check the starts of the join's handler in each accepted run of the renewal mesh."""
    retries = defaultdict(list)
    for subject, _, at, _ in messages:
        _, _, run, _, agent, _, label = subject.split(".")
        if agent == JOIN and label.startswith("_retry-"):
            retries[run].append(at)
    found, of_run = [], dict(grouped(sorted(effects, key=lambda effect: effect.at), "run"))
    for run in accepted:
        starts = of_run.get(run, [])
        if all(start.refused for start in starts):
            found.append(f"missing effect: {JOIN} in {run} made no package")
        if any(start.inputs != starts[0].inputs for start in starts):
            found.append(f"changed inputs: {JOIN} in {run} was given {[start.inputs for start in starts]}")
        found += second_keys(starts)
        for first, second in pairwise(starts):
            is_a_retry = first.refused and any(first.at <= at <= second.at for at in retries[run])
            if not (is_a_retry or _is_near_a_fault(first, second, faults)):
                found.append(f"repeat without a fault: {JOIN} in {run}, {second.at - first.at:.2f} s later")
    return found


def join_paths(messages):
    """Count the joins that ended, by the way in which they came by their inputs.

    A "direct" one ran under its trigger's delivery, and a "gathered" one gave that up and was closed later. One that is
    "closed at once" had its inputs in time, but lacked an optional one or could not start yet.
    """
    labels = defaultdict(set)
    for message in messages:
        _, _, run, _, agent, _, label = message.subject.split(".")
        if agent == JOIN:
            labels[run].add(label.partition("-")[0])
    return Counter(
        "direct" if "_closed" not in seen else "gathered" if "_gathering" in seen else "closed at once"
        for seen in labels.values()
        if "renewal~packaged" in seen
    )


def flow_complaints(messages, runs, effects, faults):
    """Check the outputs and the effects of the runs of flows, which `runs` holds by their ids."""
    outputs, cancelled, failures, of_run = {}, {}, defaultdict(list), defaultdict(list)
    for subject, data, at, _ in messages:
        _, _, run, kind, agent, _, label = subject.split(".")
        if label == "_cancelled":
            cancelled[run] = at
        elif (kind, agent, label) == ("out", REDRIVEN, "_failed"):
            failures[run].append(json.loads(data)["code"])
        elif kind == "out" and run in runs and agent == runs[run].flow and label != "handfast~escalated":
            outputs[run] = json.loads(data)
    for effect in sorted(effects, key=lambda effect: effect.at):
        of_run[effect.run].append(effect)
    receipts = _stored_receipts(messages)
    reopened = _reopened_jobs(messages, receipts)
    found = [*shared_keys(effects), *_wrong_requests(messages)]
    found += (f"second receipt: {job} succeeded {len(times)} times" for job, times in receipts.items() if times[1:])
    for run, (flow, given, may_be_cancelled) in runs.items():
        expected, output = IMPLIED[flow](run, **given)
        is_cut_short = run in cancelled and run not in outputs
        if run in cancelled and not may_be_cancelled:
            found.append(f"stray cancellation: nobody cancelled {run}")
        if not is_cut_short and _comparable(outputs.get(run)) != _comparable(output):
            found.append(f"wrong output: {flow} in {run} gave {outputs.get(run)}, and not {output}")
        done = [effect for effect in of_run[run] if not effect.refused]
        if not is_cut_short and (missing := set(expected) - {effect.what for effect in done}):
            found.append(f"missing effect: {flow} in {run} did not {sorted(missing)}")
        if unexpected := {effect.what for effect in done} - set(expected):
            found.append(f"unexpected effect: {flow} in {run} did {sorted(unexpected)}")
        if set(failures[run]) - {"DOWN"} or len(failures[run]) > (len(of_run[run]) - len(done)):
            found.append(f"stray failure: the bank's refusals do not explain {failures[run]} of {flow} in {run}")
        found += second_keys(of_run[run])
        found += repeats(done, faults, reopened)
        if run in cancelled:
            found += late_starts(of_run[run], cancelled[run], faults)
    return found


def _wrong_requests(messages):
    for subject, data, *_ in messages:
        _, _, run, kind, agent, _, _ = subject.split(".")
        if (callee := kind.removeprefix("call~")) in BANK and "what" not in json.loads(data):
            yield f"wrong request: {agent} in {run} sent {callee} {data.decode()}, which is no job"


def _stored_receipts(messages):
    """Return the times at which the bank's answers were stored, by their run and effect."""
    receipts = defaultdict(list)
    for subject, data, at, _ in messages:
        _, _, run, _, agent, _, label = subject.split(".")
        if agent in BANK and label == "bank~receipt":
            receipts[run, json.loads(data)["text"].removeprefix(f"{run}: ")].append(at)
    return receipts


def _reopened_jobs(messages, receipts):
    """Return the spans of time in which a job may start once more, by its run and effect.

    A flow that fails stops its other branches, and a job that is stopped has not succeeded, whatever it has done. So
    each stop allows one more start, after the run has been redriven and before the job has a receipt.
    """
    jobs, redriven, stops = {}, {}, []
    for subject, data, at, headers in messages:
        _, _, run, kind, agent, step, label = subject.split(".")
        if (callee := kind.removeprefix("call~")) in BANK:
            if what := json.loads(data).get("what"):
                jobs[run, headers["ce-step"]] = what + BANK[callee]
        elif kind == "stop":
            stops.append((run, step, at))
        elif (agent, label) == (REDRIVEN, "_redrive-0"):
            redriven.setdefault(run, at)
    spans = defaultdict(list)
    for run, step, at in stops:
        if run in redriven and (what := jobs.get((run, step))):
            spans[run, what].append((max(at, redriven[run]), min(receipts.get((run, what), [math.inf]))))
    return spans


def grouped(effects, field):
    groups = defaultdict(list)
    for effect in effects:
        groups[getattr(effect, field)].append(effect)
    return groups.items()


def shared_keys(effects):
    for key, group in grouped(effects, "key"):
        if len(uses := {(effect.run, effect.what) for effect in group}) > 1:
            yield f"shared key: {key} was used for {sorted(uses)}"


def second_keys(effects):
    for what, group in grouped(effects, "what"):
        if len(keys := {effect.key for effect in group}) > 1:
            yield f"second key: {what!r} in {group[0].run} ran under {sorted(keys)}"


def _is_near_a_fault(first, second, faults):
    """Return whether a fault, at about that time, hit the server or one of the two processes that did the work."""
    hits = (fault for fault in faults if fault.pid in (None, first.pid, second.pid))
    return any(fault.began <= second.at and first.at <= fault.ended + AFTERMATH for fault in hits)


def repeats(effects, faults, reopened):
    """A repeat needs a fault, or else it uses up one of the spans in which its job was reopened."""
    for what, group in grouped(effects, "what"):
        spans = list(reopened.get((group[0].run, what), []))
        for first, second in pairwise(group):
            if _is_near_a_fault(first, second, faults):
                continue
            if span := next(((began, ended) for began, ended in spans if began <= second.at <= ended), None):
                spans.remove(span)
            else:
                yield f"repeat without a fault: {what!r} in {first.run}, {second.at - first.at:.2f} s later"


def late_starts(effects, cancelled_at, faults):
    """A process that is frozen before its second is up has another second once it runs again."""
    for effect in effects:
        limit = cancelled_at + TIME_TO_STOP
        for fault in sorted(faults, key=lambda fault: fault.began):
            if (fault.kind, fault.pid) == ("freeze", effect.pid) and fault.began <= limit:
                limit = max(limit, fault.ended + TIME_TO_STOP)
        if effect.at > limit:
            yield f"late start: {effect.what!r} in {effect.run}, {effect.at - cancelled_at:.2f} s after the cancel"


def _comparable(output):
    """A loop over an object's keys may take them in any order. Every other list has one right order."""
    if not isinstance(output, dict):
        return output
    return {name: sorted(value) if name in ("paid", "confirmed") else value for name, value in output.items()}


# Each of these returns the effects and the output that a flow's input implies.


def _receipts(run, effects):
    return [f"{run}: {what}" for what in effects]


def _payout(run, amounts, seconds, trouble):
    how = " by hand" if trouble == "always" else ""
    paid = [f"pay {account} {amount}" for account, amount in amounts.items()]
    confirmed = [f"confirm {account}{how}" for account, amount in amounts.items() if amount > 70]
    others = ["audit", f"notify{how}", f"close {len(amounts)} by hand"]
    output = {"paid": _receipts(run, paid), "confirmed": _receipts(run, confirmed), "others": _receipts(run, others)}
    return ["open", *paid, *confirmed, *others], output


def _revision(run, rounds):
    numbers = range(1, rounds + 1)
    notes = [note for number in numbers for note in (f"check facts {number}", f"check style {number} by hand")]
    effects = [*(f"draft {number}" for number in numbers), *notes, f"file {len(notes)} notes"]
    return effects, {"rounds": rounds, "notes": _receipts(run, notes)}


def _loan(run, approved, signer, trouble):
    last, phoned = f"lend to {signer}" if approved else "release", trouble == "always"
    return ["reserve", "phone by hand" if phoned else "remind", last], {"text": f"{run}: {last}", "phoned": phoned}


def _transfer(name):
    return [f"debit {name}", f"credit {name}", f"book {name} by hand"]


def _settlement(run, transfers, move, seal, seconds):
    each, moved = [_transfer(transfer["name"]) for transfer in transfers], _transfer("rest")
    others = ["seal", "watch", f"end {len(transfers)} by hand"]
    output = {
        "transfers": [_receipts(run, effects) for effects in each],
        "moved": _receipts(run, moved),
        "others": _receipts(run, others),
    }
    return ["begin", *chain(*each), *moved, *others], output


IMPLIED = {"payout": _payout, "revision": _revision, "loan": _loan, "settlement": _settlement}
