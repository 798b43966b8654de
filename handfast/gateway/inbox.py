"""These routes let people answer escalations. An approver sees only the escalations of their own groups."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from fastapi import Query, Request, Response
from pydantic import BaseModel

from handfast.contracts import jsontext
from handfast.contracts.exceptions import UsageError
from handfast.contracts.schema import documents
from handfast.coordinator.inbox import Escalation
from handfast.gateway.roles import APPROVER, VIEWER
from handfast.gateway.routing import Caller, Closed, Limit, TheMesh, guarded_router, page, reply, roles

router = guarded_router()


class Decision(Closed):
    action: Literal["result", "retry", "approve", "reject"]
    result: dict[str, Any] | None = None
    type: str | None = None
    """This names the result's event type, if the agent can return several."""
    reason: str = ""
    """A rejection must give a reason."""


class Decided(BaseModel):
    by: str
    taken_up: bool
    """If this is false, the decision is stored, and the agent acts on it once a replica is running."""


@router.get("/inbox", response_model=list[Escalation], openapi_extra=roles(VIEWER, APPROVER))
async def list_inbox(
    request: Request,
    mesh: TheMesh,
    caller: Caller,
    limit: Limit = 50,
    after: Annotated[int | None, Query(ge=0, lt=10**18)] = None,
    to: str | None = None,
    run_id: str | None = None,
    agent: str | None = None,
) -> Response:
    """List the open escalations, oldest first."""
    groups = to if caller.has(VIEWER) else [group for group in caller.groups if to in (None, group)]
    found = await mesh.inbox(limit + 1, to=groups, run_id=run_id, agent=agent, after=after)
    return page(request, found, limit, after=lambda escalation: escalation.position)


@router.get("/inbox/{id:text}", response_model=Escalation, openapi_extra=roles(VIEWER, APPROVER))
async def show_escalation(id: str, mesh: TheMesh, caller: Caller) -> Response:
    """Return an escalation, with the schemas of the results that it accepts."""
    if not caller.has(VIEWER):
        caller.need_group(await mesh.asked_group(id))
    return reply(await mesh.escalation(id))


@router.post("/inbox/{id:text}/decide", response_model=Decided, openapi_extra=roles(APPROVER))
async def decide(id: str, decision: Decision, request: Request, mesh: TheMesh, caller: Caller) -> Response:
    """Answer an escalation. The decision is recorded under the token's name."""
    caller.need_group(await mesh.asked_group(id))
    if ("result" in decision.model_fields_set) != (decision.action == "result"):
        raise UsageError('give "result" with the action "result", and with no other.')
    # FastAPI has read each fraction as a float, so the result is taken from the body again.
    result = documents.parse(documents.as_utf8(await request.body(), "the body"), as_written=True).get("result")
    answers: dict[str, dict[str, Any]] = {
        "result": {"result": jsontext.dumps(result), "event_type": decision.type, "reason": decision.reason},
        "retry": {"retry": True, "reason": decision.reason},
        "approve": {"approve": True, "reason": decision.reason},
        "reject": {"reject": decision.reason},
    }
    return reply(Decided(by=caller.name, taken_up=await mesh.decide(id, **answers[decision.action], by=caller.name)))
