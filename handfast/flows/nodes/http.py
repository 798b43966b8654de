"""An HTTP request. Its output is `{"status": ..., "body": ...}`."""

from __future__ import annotations

import re
from typing import Any, Literal
from urllib.parse import quote, quote_plus, urlsplit

from handfast.contracts.errors import FlowError, HttpRejected
from handfast.contracts.exceptions import InvalidEvent, listed
from handfast.contracts.schema.json_schema import Schema
from handfast.contracts.schema.navigation import inlined
from handfast.flows.nodes.base import Node, NodeContext, Part, TypeChecker
from handfast.flows.nodes.http_content import (
    BLOB_AS_TEXT,
    FORM,
    JSON,
    MULTIPART,
    answer_of,
    body_of,
    holds_a_blob,
    why_unsendable,
    with_query,
)
from handfast.flows.templates import (
    Lookup,
    as_text,
    expressions,
    expressions_in_text,
    fill,
    outside,
    pieces,
    render,
    whole,
)
from handfast.telemetry.secrets import mask

_PRINTABLE = "".join(chr(code) for code in range(0x20, 0x7F) if chr(code) != "%")


class HttpParams(Part, frozen=True):
    url: str
    method: Literal["GET", "POST", "PUT", "PATCH", "DELETE"] = "GET"
    headers: dict[str, str] = {}
    query: dict[str, Any] = {}
    """Parameters to add to the URL. A list repeats its name, and null leaves it out."""
    body: Any = None
    """Sent as the Content-Type header says: as a form, as text, or by default as JSON. A Blob is sent as a file."""
    response: dict[str, Any] = {}
    """The JSON Schema of the answer's body."""


class HttpNode(Node, frozen=True):
    type: Literal["http"]
    params: HttpParams
    may_use_secrets = True

    def templates(self) -> dict[str, Any]:
        return {
            "url": self.params.url,
            "headers": self.params.headers,
            "query": self.params.query,
            "body": self.params.body,
        }

    def typed(self, typing: TypeChecker) -> Schema:
        if self._data_may_choose_the_host and not typing.hosts:
            typing.problem(
                "event data could choose this host. Put it after a /, or list the flow's hosts:", ("params", "url")
            )
        if not self.params.url.lower().startswith(("http://", "https://", "{{")):
            typing.problem("a URL begins with https:// or http://", ("params", "url"))
        content_type = next(
            (text for name, text in self.params.headers.items() if name.lower() == "content-type"), JSON
        )
        body = typing.of(self.params.body)
        # If data chooses the content type, the body need only suit one.
        candidates = [JSON, MULTIPART] if "{{" in content_type else [content_type]
        if all(problems := [why_unsendable(body, one) for one in candidates]) and (problem := problems[0]):
            typing.problem(problem, ("params", "body"))
        if problem := why_unsendable(typing.of(self.params.query), FORM):
            typing.problem(problem, ("params", "query"))
        as_texts = [
            *expressions({"url": self.params.url, "headers": self.params.headers}),
            *expressions_in_text({"query": self.params.query, "body": self.params.body}),
        ]
        for expression, place in as_texts:
            if holds_a_blob(typing.of(f"{{{{{expression} }}}}")):
                typing.problem(BLOB_AS_TEXT, ("params", *place))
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
            name.lower(): fill(text, lookup, lambda value: quote(value, _PRINTABLE)).strip()
            for name, text in params.headers.items()
        }
        # The node makes one request, so the step's key is that request's, even if a secret in it has been changed.
        headers.setdefault("idempotency-key", given.context.idempotency_key)
        url = with_query(self.url(lookup, given.hosts), render(params.query, lookup))
        content = None
        if body := await body_of(params.body, headers.get("content-type"), given):
            content, headers["content-type"] = body
        try:
            response = await given.context.http.request(params.method, url, headers=headers, content=content)
        except UnicodeError:  # Its message may quote a secret.
            raise FlowError("a setting or a secret in a header must be ASCII") from None
        secrets = [lookup(one) for one, _ in expressions(self.templates()) if one.startswith("secrets.")]
        forms = {form for one in secrets for form in (one, quote(one), quote(one, safe=""), quote_plus(one))}
        try:
            answer = _masked(answer_of(response), sorted(forms, key=len)[::-1])
            return given.output(status=response.status_code, body=answer)
        except (ValueError, RecursionError) as error:
            problem = listed(error.problems) if isinstance(error, InvalidEvent) and error.problems else "it is not JSON"
            raise HttpRejected(f"the answer does not fit: {problem}", status=response.status_code) from None


def _masked(value: Any, secrets: list[str]) -> Any:
    """An answer may echo what it was sent, and is stored."""
    if isinstance(value, dict):
        return {_masked(key, secrets): _masked(item, secrets) for key, item in value.items()}
    if isinstance(value, list):
        return [_masked(item, secrets) for item in value]
    return mask(value, secrets) if isinstance(value, str) else value
