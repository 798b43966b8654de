"""The mesh's spans, named as OpenTelemetry's conventions for messaging and GenAI have them."""

from __future__ import annotations

from typing import Any

from handfast.core.entries import Fact, Wait
from handfast.core.step import Step
from handfast.telemetry import traces
from handfast.telemetry.traces import NO_SPAN, Span

_CONVERSATION = "messaging.message.conversation_id"


def sending(run: str, event_type: str, run_id: str, root: Fact | None = None) -> Span:
    """Return the span for publishing a run's first event or, with `root`, a later one."""
    if not traces.is_on():
        return NO_SPAN
    attributes = _messaging("send", event_type, run_id)
    return traces.span(f"send {event_type}", "PRODUCER", attributes, run=run, parent=root.attributes if root else None)


def attempt_at(step: Step, agent: str) -> Span:
    """Each attempt is a child of what began its step, so that many retries make a wide trace and not a deep one."""
    if not traces.is_on():
        return NO_SPAN
    cause = step.cause
    attributes = _messaging("process", cause.event_type, cause.short_run_id) | {
        "messaging.message.id": cause.event_id,
        "messaging.consumer.group.name": step.agent,
        "gen_ai.operation.name": "invoke_agent",
        "gen_ai.agent.name": agent,
        "handfast.step.id": step.token,
        "handfast.attempts_before": step.attempts,
        "handfast.flow.node": step.call.node or None if step.call else None,
    }
    parent = (step.call_fact or cause).attributes
    return traces.span(f"invoke_agent {agent}", "CONSUMER", attributes, run=step.run, parent=parent)


def decision_on(wait: Fact, agent: str, action: str) -> Span:
    """The span lasts for as long as the step waited for the person."""
    attributes = {
        "gen_ai.agent.name": agent,
        "handfast.escalation.group": wait.entry.group if isinstance(wait.entry, Wait) else None,
        "handfast.decision": action,
        _CONVERSATION: _short(wait.short_run_id),
    }
    name = f"decide {agent}"
    return traces.span(name, "INTERNAL", attributes, run=wait.address.run, parent=wait.attributes, since=wait.at)


def _messaging(operation: str, event_type: str, run_id: str) -> dict[str, Any]:
    return {
        "messaging.system.name": "nats",
        "messaging.operation.name": operation,
        "messaging.operation.type": operation,
        "messaging.destination.name": event_type,
        _CONVERSATION: _short(run_id),
    }


def _short(run_id: str) -> str:
    return run_id[:200].encode(errors="replace").decode()
