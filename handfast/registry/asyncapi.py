"""This module describes the whole mesh as one AsyncAPI 3 document. It does no I/O."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any
from urllib.parse import urlsplit

from handfast.bus.stream import FORMAT
from handfast.contracts.schema.json_schema import components_of, draft_7
from handfast.core.catalog import Catalog
from handfast.core.facts import label_token
from handfast.core.snapshot import Party
from handfast.settings import Settings

_PARAMETERS = {
    "run": "The run's id, or a hash of it if it is not fit for a subject.",
    "agent": "Who wrote the event: an agent, or _root or _later for one from outside.",
    "step": "The event's id.",
}


def document(catalog: Catalog, settings: Settings, revision: int) -> dict[str, Any]:
    """Return a document with a channel for each event type, and an operation for each current reader and writer."""
    channels, operations, messages, schemas = (dict[str, Any]() for _ in range(4))
    for name in catalog.lineages.names:
        parties, owner = catalog.lineages[name].current, catalog.lineages[name].owner
        versions = sorted({party.spec.version for party in parties})
        for version in versions:
            spec = _fullest([party for party in parties if party.spec.version == version], owner).spec
            messages[key := f"{name}.v{version}"] = _message(name, version)
            schemas |= components_of(key, draft_7(spec.accepts), uploads=False)
        if versions:
            channels[name] = {
                "address": f"{settings.namespace}.run.{{run}}.out.{{agent}}.{{step}}.{label_token(name)}",
                "parameters": {parameter: {"description": text} for parameter, text in _PARAMETERS.items()},
                "messages": {
                    f"v{version}": {"$ref": f"#/components/messages/{name}.v{version}"} for version in versions
                },
            } | ({"x-owner": owner} if owner else {})
        for party in parties:
            action, known = "send" if party.role == "writes" else "receive", catalog.find(party.name)
            if action == "send" or (
                known and (known.contract.publishes_outputs or party.spec.name != known.contract.input.name)
            ):
                operations[f"{party.name}.{action}.{name}"] = {
                    "action": action,
                    "channel": {"$ref": f"#/channels/{name}"},
                    "messages": [{"$ref": f"#/channels/{name}/messages/v{party.spec.version}"}],
                    "description": known.contract.description if known else "A publisher.",
                    "tags": [{"name": party.owner}] if party.owner else [],
                }
    hosts = [urlsplit(server).netloc for server in settings.address.split(",")]
    return {
        "asyncapi": "3.0.0",
        "info": {
            "title": f"The mesh {settings.namespace}",
            "version": str(revision),
            "description": "Events are CloudEvents in binary mode, in a JetStream stream. Each is written once.",
        },
        "defaultContentType": "application/json",
        "servers": {f"nats-{number}": {"host": host, "protocol": "nats"} for number, host in enumerate(hosts, 1)},
        "channels": channels,
        "operations": operations,
        "components": {"messages": messages, "schemas": schemas},
    }


def _fullest(parties: Sequence[Party], owner: str | None) -> Party:
    return max(parties, key=lambda party: (party.role == "writes", party.owner == owner))


def _message(name: str, version: int) -> dict[str, Any]:
    fixed = {"specversion": "1.0", "type": name, "dataversion": str(version), "format": FORMAT}
    headers = {f"ce-{attribute}": {"type": "string", "const": value} for attribute, value in fixed.items()}
    headers |= {f"ce-{attribute}": {"type": "string"} for attribute in ("id", "source", "time", "correlationid")}
    return {
        "name": name,
        "title": f"{name} v{version}",
        "headers": {"type": "object", "properties": headers, "required": list(headers)[:-1]},
        "correlationId": {"location": "$message.header#/ce-correlationid"},
        "payload": {"$ref": f"#/components/schemas/{name}.v{version}"},
    }
