"""An HTTP request. Its output is `{"status": ..., "body": ...}`."""

from __future__ import annotations

import json
import re
from typing import Any, Literal
from urllib.parse import quote, quote_plus, urlsplit

from handfast.contracts.errors import FlowError, HttpRejected
from handfast.contracts.schema.json_schema import Schema
from handfast.flows.nodes.base import Node, NodeContext, Part, TypeChecker
from handfast.flows.shapes import inlined
from handfast.flows.templates import Lookup, as_text, expressions, fill, outside, pieces, render, whole
from handfast.telemetry.secrets import mask

_PRINTABLE = "".join(chr(code) for code in range(0x20, 0x7F) if chr(code) != "%")


class HttpParams(Part, frozen=True):
    url: str
    method: Literal["GET", "POST", "PUT", "PATCH", "DELETE"] = "GET"
    headers: dict[str, str] = {}
    body: Any = None
    """Sent as JSON."""
    response: dict[str, Any] = {}
    """The JSON Schema of the answer's body."""


class HttpNode(Node, frozen=True):
    type: Literal["http"]
    params: HttpParams
    may_use_secrets = True

    def templates(self) -> dict[str, Any]:
        return {"url": self.params.url, "headers": self.params.headers, "body": self.params.body}

    def typed(self, typing: TypeChecker) -> Schema:
        if self._data_may_choose_the_host and not typing.hosts:
            typing.problem(
                "event data could choose this host. Put it after a /, or list the flow's hosts:", ("params", "url")
            )
        if not self.params.url.lower().startswith(("http://", "https://", "{{")):
            typing.problem("a URL begins with https:// or http://", ("params", "url"))
        fields = {"status": {"type": "integer"}, "body": inlined(self.params.response)}
        return typing.declared({"properties": fields, "required": list(fields)}, ("params", "response"))

    @property
    def _data_may_choose_the_host(self) -> bool:
        parts = pieces(self.params.url)
        first = next((position for position in range(1, len(parts), 2) if not outside(parts[position])), None)
        before = "".join("x" if position % 2 else part for position, part in enumerate(parts[:first]))
        return first is not None and not re.match(r"(https?://|x)[^/?#]*[/?#]", before.replace("x://", "", 1) or " ")

    def url(self, lookup: Lookup, hosts: list[str]) -> str:
        entire = whole(self.params.url)
        url = as_text(lookup(entire)) if entire else fill(self.params.url, lookup, lambda text: quote(text, safe=""))
        import httpx

        try:
            parts, _ = urlsplit(url), httpx.URL(url)
        except (ValueError, httpx.InvalidURL):  # Its message may quote a secret.
            raise FlowError("the URL is not valid") from None
        if {".", ".."} & set(parts.path.split("/")):
            raise FlowError("the URL's path would have . or .. in it")
        if self._data_may_choose_the_host and parts.netloc.lower() not in map(str.lower, hosts):
            raise FlowError(f"the host {parts.hostname!r:.100} is not among the flow's hosts")
        return url

    async def perform(self, given: NodeContext) -> Any:
        params, lookup = self.params, given.lookup
        headers = {
            name: fill(text, lookup, lambda value: quote(value, _PRINTABLE)).strip()
            for name, text in params.headers.items()
        }
        url, body = self.url(lookup, given.hosts), render(params.body, lookup)
        try:
            response = await given.context.http.request(params.method, url, headers=headers, json=body)
        except UnicodeError:  # Its message may quote a secret.
            raise FlowError("a setting or a secret in a header must be ASCII") from None
        secrets = [lookup(one) for one, _ in expressions(self.templates()) if one.startswith("secrets.")]
        forms = {form for one in secrets for form in (one, quote(one), quote(one, safe=""), quote_plus(one))}
        try:
            is_json = response.text and "json" in response.headers.get("content-type", "")
            answer = _masked(json.loads(response.text) if is_json else response.text, sorted(forms, key=len)[::-1])
            return given.returns(status=response.status_code, body=answer)
        except (ValueError, RecursionError) as error:
            problem = error.errors()[0]["msg"] if hasattr(error, "errors") else "it is not JSON"
            raise HttpRejected(f"the answer does not fit: {problem}", status=response.status_code) from None


def _masked(value: Any, secrets: list[str]) -> Any:
    """An answer may echo what it was sent, and is stored."""
    if isinstance(value, dict):
        return {_masked(key, secrets): _masked(item, secrets) for key, item in value.items()}
    if isinstance(value, list):
        return [_masked(item, secrets) for item in value]
    return mask(value, secrets) if isinstance(value, str) else value
