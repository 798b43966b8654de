"""These routes download attachments, for whoever may read the data that refers to them."""

from __future__ import annotations

import re
from typing import Any
from urllib.parse import quote

from fastapi import Response

from handfast.contracts.blobs import Blob, reading_from
from handfast.contracts.exceptions import NotFound
from handfast.contracts.references import file_name, header_type, references_among
from handfast.core.facts import run_token
from handfast.gateway.roles import APPROVER, PUBLISHER, VIEWER
from handfast.gateway.routing import Caller, TheMesh, guarded_router, roles

router = guarded_router()

_A_FILE: dict[int | str, dict[str, Any]] = {
    200: {
        "description": "The attachment, with its own content type, and its name in Content-Disposition.",
        "content": {"*/*": {"schema": {"type": "string", "format": "binary"}}},
    }
}


@router.get(
    "/runs/{run_id:text}/attachments/{sha256:text}",
    response_class=Response,
    responses=_A_FILE,
    openapi_extra=roles(VIEWER, PUBLISHER),
)
async def download(run_id: str, sha256: str, mesh: TheMesh, caller: Caller) -> Response:
    """Download one of a run's attachments. A publisher may do so for the runs that it started."""
    caller.need_run(await mesh.run(run_id).published_by(), VIEWER)
    if not (found := await mesh.attachments(run_id, sha256)):
        raise NotFound(f"run {run_id!r:.200} has no attachment with the SHA-256 {sha256!r:.80}.")
    return await _as_a_download(found[0])


@router.get(
    "/inbox/{id:text}/attachments/{sha256:text}",
    response_class=Response,
    responses=_A_FILE,
    openapi_extra=roles(VIEWER, APPROVER),
)
async def download_from_escalation(id: str, sha256: str, mesh: TheMesh, caller: Caller) -> Response:
    """Download an attachment that an open escalation shows. An approver reaches no other attachment of the run."""
    if not caller.has(VIEWER):
        caller.need_group(await mesh.asked_group(id))
    case = await mesh.escalation(id)
    with reading_from(mesh.bus.attachments.source(run_token(case.run_id))):
        shown = references_among([case.input, case.detail, case.gathered])
    if (blob := next((blob for _, blob in shown if blob.sha256 == sha256), None)) is None:
        raise NotFound(f"the escalation shows no attachment with the SHA-256 {sha256!r:.80}.")
    return await _as_a_download(blob)


async def _as_a_download(blob: Blob) -> Response:
    """The sender chose the name and the content type, so neither goes into a header unchecked."""
    name = file_name(blob)
    in_ascii = re.sub(r"[^A-Za-z0-9 ._()+,=@-]", "_", name)
    headers = {
        "Content-Type": header_type(blob),
        "Content-Disposition": f"attachment; filename=\"{in_ascii}\"; filename*=UTF-8''{quote(name, safe='')}",
    }
    return Response(await blob.read(), headers=headers)
