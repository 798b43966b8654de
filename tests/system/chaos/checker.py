"""Reads the log with nats-py alone and says what is wrong with it. It shares no code with handfast."""

import json
from collections import Counter, defaultdict

import nats

AGENTS = ("_root", "sales", "finance", "legal", "support", "renewal")


async def read_log(url, **options):
    """Every message as (subject, data), in order."""
    async with await nats.connect(url, **options) as client:
        jetstream = client.jetstream(timeout=30)
        last = (await jetstream.stream_info("handfast_log")).state.last_seq
        subscription = await jetstream.subscribe("handfast.run.>", ordered_consumer=True)
        messages = [await subscription.next_msg(30) for _ in range(last)]
    return [(message.subject, message.data) for message in messages]


def complaints(messages, accepted, emitter="sales"):
    journals, packages = defaultdict(list), {}
    for subject, data in messages:
        _, _, run, kind, agent, step, label = subject.split(".")
        journals[run, agent, step].append((kind, label))
        if (kind, label) == ("out", "renewal~packaged"):
            packages[run] = json.loads(data)["marks"]
    found, steps = [], Counter()
    for (run, agent, step), journal in journals.items():
        ends = [entry for entry in journal if entry[0] in ("out", "reply", "stop")]
        steps[run, agent, "-e" in step] += "-n" not in step
        if len(ends) > 1:
            found.append(f"second outcome: {agent} in {run}: {journal}")
        elif not ends:
            found.append(f"stuck step: {agent} in {run}: {journal}")
        elif journal[-1] != ends[0]:
            found.append(f"a fact after the outcome: {agent} in {run}: {journal}")
    for run in accepted:
        if missing := [agent for agent in AGENTS if steps[run, agent, False] != 1]:
            found.append(f"lost run: {run} has not exactly one step of {missing}")
        elif steps[run, emitter, True] != 1:
            found.append(f"lost event: {run} has not exactly one emitted event")
        elif len(packages.get(run, [])) < 3 or set(packages[run]) != {run}:
            found.append(f"wrong package: {run} has {packages.get(run)}")
    return sorted(found, key=lambda complaint: not complaint.startswith("second outcome"))
