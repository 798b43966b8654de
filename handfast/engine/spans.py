"""The mesh's spans, named as OpenTelemetry's conventions for messaging and GenAI have them."""

from __future__ import annotations

from typing import Any

from handfast.core.facts import Fact
from handfast.core.journal import Turn, attempts_made
from handfast.telemetry import traces
from handfast.telemetry.traces import NO_SPAN, Span

_CONVERSATION = "messaging.message.conversation_id"


def sending(run: str, event_type: str, run_id: str, root: Fact | None = None) -> Span:
    """Of a run's first event or, with `root`, of a later one."""
    if not traces.is_on():
        return NO_SPAN
    attributes = _messaging("send", event_type, run_id)
    return traces.span(f"send {event_type}", "PRODUCER", attributes, run=run, parent=root.attributes if root else None)


def turn_of(turn: Turn, run_id: str) -> Span:
    """Each turn is a child of what began its step, so that many retries make a wide trace, not a deep one."""
    if not traces.is_on():
        return NO_SPAN
    attributes = _messaging("process", turn.cause.address.label, run_id) | {
        "messaging.message.id": turn.cause.address.id,
        "messaging.consumer.group.name": turn.agent,
        "gen_ai.operation.name": "invoke_agent",
        "gen_ai.agent.name": turn.agent,
        "handfast.step.id": turn.step,
        "handfast.attempts_before": attempts_made(turn.journal),
        "handfast.flow.node": turn.call.attributes.get("node") if turn.call else None,
    }
    parent = (turn.call or turn.cause).attributes
    return traces.span(f"invoke_agent {turn.agent}", "CONSUMER", attributes, run=turn.run, parent=parent)


def decision_on(wait: Fact, action: str) -> Span:
    """It lasts for as long as the step waited for the person."""
    attributes = {
        "gen_ai.agent.name": wait.address.agent,
        "handfast.escalation.group": wait.attributes.get("group"),
        "handfast.decision": action,
        _CONVERSATION: _short(wait.attributes.get("correlationid", wait.address.run)),
    }
    name = f"decide {wait.address.agent}"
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
