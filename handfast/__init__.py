"""An event-driven mesh of agents on NATS, bound by typed contracts."""

from handfast.agents.agent import Agent, agent
from handfast.agents.context import Context
from handfast.contracts.errors import AgentError
from handfast.contracts.events import Event
from handfast.contracts.exceptions import HandfastError, RunConflict, RunFailed
from handfast.coordinator.join import join
from handfast.coordinator.mesh import Mesh
from handfast.coordinator.run import Run
from handfast.coordinator.service import Service

__all__ = [
    "Agent",
    "AgentError",
    "Context",
    "Event",
    "HandfastError",
    "Mesh",
    "Run",
    "RunConflict",
    "RunFailed",
    "Service",
    "agent",
    "join",
]
