"""Draws a run as a tree."""

from __future__ import annotations

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator, Sequence

from rich.live import Live
from rich.text import Text

from handfast.cli.output import COLOURS, err, local_time, one_line, plural
from handfast.contracts import jsontext
from handfast.contracts.declarations import spoken
from handfast.contracts.exceptions import HandfastError
from handfast.coordinator.run import Run
from handfast.coordinator.views.models import EventView, Moment, RunView, StepView, Usage
from handfast.coordinator.views.models import Text as Spoken
from handfast.core.labels import as_pairs

_MARKS = {"completed": "✓", "waiting": "…", "failed": "✗", "cancelled": "-"}
_WAITS = {
    "": "waiting",
    "inputs": "waits for {}",
    "retry": "waits to retry",
    "fallback": "waits for its fallback {}",
    "escalation": "waits for a person in {}",
    "rate_limit": "waiting, and its agent is at its rate limit",
    "nodes": "waits for its node {}",
    "call": "waits for its call of {}",
    "approval": "waits for the approval of {}",
    "thread": "waits for its thread, which is with {}",
    "order": "waits in line behind {}",
    "turn": "waits for its turn",
    "undos": "waits for {} to be undone first",
    "breaker": "waits for its open breaker",
}
_DEEDS = {
    "result": "gave the result",
    "approve": "approved it",
    "retry": "asked for a retry",
    "reject": "rejected it",
    "redrive": "redrove it",
    "stopped": "stopped it",
}
_DEEPEST_INDENT = 60
_MOST_HISTORY = 12
_LATEST_TEXT = 300
_SECONDS_BETWEEN_FRAMES = 0.25


def draw(run: RunView) -> Text:
    heading = Text("  ").join(
        [
            Text.assemble("run ", one_line(run.run_id, "bold")),
            Text(run.status, COLOURS[run.status]),
            Text(f"{spoken(run.duration)}, started {local_time(run.started)}", "dim"),
        ]
    )
    lines = [heading, *[one_line(as_pairs(run.labels), "dim")] * bool(run.labels), *_tree(run)]
    if run.status == "unhandled":
        lines.append(one_line(f"No agent was subscribed to {run.type}."))
    if stop := run.cancellation:
        lines.append(
            one_line(f"{stop.by} cancelled the run at {local_time(stop.time)}" + f": {stop.reason}" * bool(stop.reason))
        )
    lines += _tree(run, undos=True)
    if run.usage:
        budget = "" if run.token_budget is None else f", of a budget of {run.token_budget:,}"
        lines.append(one_line(f"Models: {_usage(run.usage)}{budget}"))
        lines += [one_line(f"  {agent}: {_usage(usage)}", "dim") for agent, usage in run.usage_by_agent.items()]
    alive = {step.agent: step.replicas or 0 for step in run.steps if step.status == "waiting"}
    if run.waiting_on:
        whom = Text(", ").join(
            Text.assemble(one_line(name), " (", _life(alive.get(name)), ")") for name in run.waiting_on
        )
        lines.append(Text.assemble("Waiting on ", whom))
    return Text("\n").join(lines)


def _tree(run: RunView, *, undos: bool = False) -> Iterator[Text]:
    """Draw what follows from the events, or from the undos. A run can be too deep for recursion."""
    events = {event.id: event for event in run.events}
    steps_for = defaultdict(list)
    for step in run.steps:
        steps_for[None if step.undoes else step.input].append(step)
    made = {event_id for step in run.steps for event_id in step.events}
    roots: Sequence[EventView | StepView] = steps_for[None] if undos else [e for e in run.events if e.id not in made]
    todo = [(root, "", "") for root in reversed(roots)]
    while todo:
        node, branch, indent = todo.pop()
        children: list[EventView | StepView]
        if isinstance(node, EventView):
            label, children = one_line(node.type, "cyan"), [*steps_for[node.id]]
        else:
            returned, emitted = (node.events[:1], node.events[1:]) if node.output else ([], node.events)
            label, children = _step(node), [step for event_id in returned for step in steps_for[event_id]]
            children += [events[event_id] for event_id in emitted]
        yield Text.assemble((branch, "dim"), label)
        indent = indent[-_DEEPEST_INDENT:]
        for line in _details(node) if isinstance(node, StepView) else ():
            yield Text.assemble((indent + ("│ " if children else "  "), "dim"), one_line(line, "dim"))
        for position, child in enumerate(reversed(children)):
            todo.append((child, indent + ("├─ " if position else "└─ "), indent + ("│  " if position else "   ")))


def _step(step: StepView) -> Text:
    name = "".join(["undo of " if step.undoes else "", step.agent, f".{step.node}" if step.node else ""])
    line = Text.assemble((f"{_MARKS[step.status]} ", COLOURS[step.status]), one_line(name, "bold"), " ")
    if step.status == "completed":
        output = Text.assemble("→ ", one_line(step.output, "cyan") if step.output else "nothing")
        line += "done" if step.undoes else output
        line += one_line(f", answered by {step.answered_by}" if step.answered_by else "")
    elif step.status == "failed":
        line += Text.assemble(one_line(step.code, "red"), ": ", one_line(step.reason))
        line += " (a join did without it)" if step.absorbed else ""
    elif step.status == "cancelled":
        line += "cancelled"
    else:
        whom = ", ".join(step.waits_for)
        line += one_line(_WAITS[step.wait or ""].format(whom) if whom or step.wait != "inputs" else "waiting")
        line += f" until {local_time(step.deadline)}" if step.deadline else ""
        line += Text.assemble(", ", _life(step.replicas or 0))
    return line + one_line(f"  {spoken(step.duration)}" + (f", {_usage(step.usage)}" if step.usage else ""), "dim")


def _usage(usage: Usage) -> str:
    cost = "" if usage.cost is None else f", costing {'over ' * bool(usage.unpriced_requests)}{usage.cost:.4g}"
    return (
        f"{usage.input_tokens:,} tokens in and {usage.output_tokens:,} out{cost}"
        + f" ({', '.join(usage.models)})" * bool(usage.models)
    )


def _details(step: StepView) -> Iterator[str]:
    yield from _history(step.history)
    for call in step.calls[-_MOST_HISTORY:]:
        if not call.status == step.status == "cancelled":  # Otherwise it would repeat who stopped the step.
            yield from _history(call.history)
        if call.kind == "call" and not (call.node or step.path):
            yield f"called {call.agent}: {call.code or call.status}"
    for visit in step.path:
        name = visit.node if visit.round == 1 else f"{visit.node}, round {visit.round}"
        yield f"{_MARKS[visit.status]} {name}" + (f": {visit.code}" if visit.code else "")
        yield from (f"    {'to' if edge.taken else 'not to'} {edge.to}: {edge.why}" for edge in visit.edges)
    for used in step.tool_calls[-_MOST_HISTORY:]:
        arguments = jsontext.as_text(used.arguments, ensure_ascii=False)
        yield f"{used.tool}({arguments:.80}) → {f'error: {used.error}' if used.error else used.result:.80}"


def _history(moments: list[Moment]) -> Iterator[str]:
    if len(moments) > _MOST_HISTORY:
        yield f"({len(moments) - _MOST_HISTORY} earlier entries are in --json)"
    for moment in moments[-_MOST_HISTORY:]:
        why = moment.note or f"{moment.code}: {moment.reason}"
        match moment.what:
            case "retry":
                yield f"{why} → retry"
            case "fallback":
                yield f"{why} → fallback to {moment.to}"
            case "escalation":
                yield f"{why} → escalated to {moment.to} as {moment.escalation}"
            case "undo":
                yield f"{why} → undo the run"
            case "failed":
                yield f"{why} → failed"
            case "decision" | "redrive" | "stopped":
                did = _DEEDS[moment.action or moment.what]
                yield f"{moment.by} {did} at {local_time(moment.time)}" + (
                    f": {moment.reason}" if moment.reason else ""
                )


def _life(replicas: int | None) -> Text:
    if replicas is None:
        return Text("still finishing")
    return Text(f"{plural(replicas, 'replica')} alive") if replicas else Text("no replica alive", "red")


@contextlib.asynccontextmanager
async def live_view(run: Run) -> AsyncIterator[None]:
    """At a terminal, keep the run's tree on the screen while the block waits."""

    said: dict[str, str] = {}

    async def listen() -> None:
        with contextlib.suppress(HandfastError):
            async for item in run.watch():
                if isinstance(item, Spoken):
                    said[item.agent] = (said.get(item.agent, "") + item.text)[-_LATEST_TEXT:]

    async def refresh() -> None:
        listening = asyncio.create_task(listen())
        with Live(console=err, transient=True, auto_refresh=False) as live, contextlib.suppress(HandfastError):
            try:
                while True:
                    speech = [one_line(f"{agent}: {text}", "italic") for agent, text in list(said.items())[-5:]]
                    live.update(Text("\n").join([draw(await run.show(data=False)), *speech]), refresh=True)
                    await asyncio.sleep(_SECONDS_BETWEEN_FRAMES)
            finally:
                listening.cancel()

    task = asyncio.create_task(refresh()) if err.is_terminal else None
    try:
        yield
    finally:
        if task:
            task.cancel()
            await asyncio.wait([task])
