"""This module builds the OpenAPI document, which has the routes and a typed path for each registered event type."""

from __future__ import annotations

import copy
from typing import Any

from fastapi import Request, Response

from handfast.contracts.schema.json_schema import components_of
from handfast.core.catalog import Catalog
from handfast.engine.publisher import model_of
from handfast.gateway import forms, problems
from handfast.gateway.roles import PUBLISHER, VIEWER
from handfast.gateway.routing import TheMesh, guarded_router, reply, roles

router = guarded_router("")


@router.get("/openapi.json", include_in_schema=False, openapi_extra=roles(VIEWER, PUBLISHER))
async def openapi(request: Request, mesh: TheMesh) -> Response:
    return reply(document(copy.deepcopy(request.app.openapi()), await mesh.registry.refresh()))


def document(routes: dict[str, Any], catalog: Catalog) -> dict[str, Any]:
    paths, schemas = routes["paths"], routes["components"]["schemas"]
    routes["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
    routes["security"] = [{"token": []}]
    for name in ("HTTPValidationError", "ValidationError"):
        schemas.pop(name, None)
    schemas |= components_of("Problem", problems.Problem.model_json_schema())
    problem = {"description": "A problem", "content": {problems.MEDIA_TYPE: {"schema": _reference("Problem")}}}
    for operation in (operation for path in paths.values() for operation in path.values()):
        operation["responses"].pop("422", None)
        operation["responses"] |= {"4XX": problem, "5XX": problem}
    generic = paths["/api/events/{type}"]["post"]
    for name in catalog.lineages.names:
        spec = model_of(catalog, name)
        schemas |= components_of(key := f"{name}.v{spec.version}", spec.accepts)
        content: dict[str, Any] = {"application/json": {"schema": _reference(key)}}
        if "x-blob" in str(spec.accepts):
            content[forms.MEDIA_TYPE] = forms.described(spec.accepts)
        own = {
            "operationId": f"publish.{name}",
            "summary": f"Publish {spec.type}",
            "tags": ["events"],
            "parameters": [parameter for parameter in generic["parameters"] if parameter["in"] != "path"],
            "requestBody": {"required": True, "content": content},
        }
        paths[f"/api/events/{name}"] = {"post": generic | own}
    return routes


def _reference(name: str) -> dict[str, str]:
    return {"$ref": f"#/components/schemas/{name}"}
