"""An event-driven mesh of agents on NATS, bound by typed contracts."""

from typing import TYPE_CHECKING

from handfast.lazy import lazy_exports

if TYPE_CHECKING:
    from handfast.agents.agent import Agent, agent
    from handfast.agents.context import Context
    from handfast.agents.join import join
    from handfast.agents.prompt import prompt
    from handfast.contracts.blobs import Blob
    from handfast.contracts.converters import converter
    from handfast.contracts.errors import AgentError
    from handfast.contracts.events import Escalated, Event
    from handfast.contracts.exceptions import HandfastError, RunConflict, RunFailed
    from handfast.contracts.policies import Breaker, Escalate, Fallback, RateLimit, Retry, Undo
    from handfast.contracts.resources import Resource
    from handfast.contracts.schedule import Schedule, Tick
    from handfast.contracts.versions.changes import Add, Compute, MapValues, Move, Remove, Rename, Retype, Scale
    from handfast.coordinator.mesh import Mesh
    from handfast.coordinator.run import Run
    from handfast.coordinator.service import Service
    from handfast.flows.builder import Flow
else:
    __getattr__, __dir__ = lazy_exports(
        __name__,
        {
            "handfast.agents.agent": ["Agent", "agent"],
            "handfast.agents.context": ["Context"],
            "handfast.agents.join": ["join"],
            "handfast.agents.prompt": ["prompt"],
            "handfast.contracts.blobs": ["Blob"],
            "handfast.contracts.converters": ["converter"],
            "handfast.contracts.errors": ["AgentError"],
            "handfast.contracts.events": ["Escalated", "Event"],
            "handfast.contracts.exceptions": ["HandfastError", "RunConflict", "RunFailed"],
            "handfast.contracts.policies": ["Breaker", "Escalate", "Fallback", "RateLimit", "Retry", "Undo"],
            "handfast.contracts.resources": ["Resource"],
            "handfast.contracts.schedule": ["Schedule", "Tick"],
            "handfast.contracts.versions.changes": [
                "Add",
                "Compute",
                "MapValues",
                "Move",
                "Remove",
                "Rename",
                "Retype",
                "Scale",
            ],
            "handfast.coordinator.mesh": ["Mesh"],
            "handfast.coordinator.run": ["Run"],
            "handfast.coordinator.service": ["Service"],
            "handfast.flows.builder": ["Flow"],
        },
    )

__all__ = [
    "Add",
    "Agent",
    "AgentError",
    "Blob",
    "Breaker",
    "Compute",
    "Context",
    "Escalate",
    "Escalated",
    "Event",
    "Fallback",
    "Flow",
    "HandfastError",
    "MapValues",
    "Mesh",
    "Move",
    "RateLimit",
    "Remove",
    "Rename",
    "Resource",
    "Retry",
    "Retype",
    "Run",
    "RunConflict",
    "RunFailed",
    "Scale",
    "Schedule",
    "Service",
    "Tick",
    "Undo",
    "agent",
    "converter",
    "join",
    "prompt",
]
