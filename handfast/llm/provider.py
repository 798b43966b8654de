"""This module calls any OpenAI-compatible server through the openai package, and maps each failure to an error code."""

from __future__ import annotations

import asyncio
import contextlib
import json
import os
import re
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import aiohttp
import httpx2
import openai

from handfast.contracts import errors
from handfast.llm.wire import Completion, Request, ToolRequest, retry_after
from handfast.telemetry.secrets import redact

LONGEST_ANSWER = 8 * 1024 * 1024
_MOST_CONNECTIONS = 10_000
_TIMEOUT = {"timeout": httpx2.Timeout(None, connect=10).as_dict()}
_GATEWAY_GAVE_UP = (502, 504, 524)
"""After one of these statuses the model may still have run, so the request's tokens count as spent."""
_TOO_LONG = re.compile(r"context.(length|size|window)|maximum context|prompt is too long|too many tokens", re.I)


class OpenAIProvider:
    """This is the `Provider` that is used outside tests. OPENAI_API_KEY and OPENAI_BASE_URL configure it."""

    default_model: str | None = None

    def __init__(self) -> None:
        url, key = os.environ.get("OPENAI_BASE_URL") or None, os.environ.get("OPENAI_API_KEY", "").strip()
        if not (url or key):
            raise errors.LlmNotConfigured("set OPENAI_API_KEY, or OPENAI_BASE_URL for another compatible server")
        if url and not url.startswith(("http://", "https://")):
            raise errors.LlmNotConfigured("OPENAI_BASE_URL must begin with https:// or http://")
        # Use aiohttp, because the default transport scans all its connections for each request.
        self._http = openai.DefaultAioHttpClient(limits=httpx2.Limits(max_connections=_MOST_CONNECTIONS))
        self._client = openai.AsyncOpenAI(base_url=url, api_key=key or "none", http_client=self._http)
        headers = {**self._client.auth_headers, **self._client.default_headers}
        self._headers = httpx2.Headers({name: value for name, value in headers.items() if isinstance(value, str)})
        self._turnstile = asyncio.Lock()
        base = self._client.base_url
        self._url = base.copy_with(userinfo=b"", path=f"{base.path.rstrip('/')}/chat/completions")
        self._login = httpx2.BasicAuth(base.username, base.password) if base.userinfo else None
        self._limit_name = "max_completion_tokens" if base.host.endswith(("openai.com", "azure.com")) else "max_tokens"

    async def close(self) -> None:
        await self._client.close()

    async def complete(self, request: Request, on_text: Callable[[str], Awaitable[None]]) -> Completion:
        optional = {
            "tools": request.tools,
            "response_format": request.response_format,
            self._limit_name: request.max_tokens,
        }
        body = {**request.options, "model": request.model, "messages": request.messages}
        body |= {name: value for name, value in optional.items() if value}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        # Let one request start in each iteration of the event loop. Otherwise a burst of requests would advance in
        # lockstep, and none would be sent until all were ready.
        async with self._turnstile:
            await asyncio.sleep(0)
        try:
            return await self._exchange(body, on_text)
        except (httpx2.HTTPError, aiohttp.ClientError, openai.APIConnectionError) as error:
            cause: BaseException = error
            while cause.__cause__ and not isinstance(cause, aiohttp.ClientError):
                cause = cause.__cause__
            failure = errors.LlmUnavailable(f"the connection to the model's server failed: {type(cause).__name__}")
            # The package reports a broken connection as a failure to connect, so look at the underlying cause.
            unsent = isinstance(cause, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError)
            raise (_unspent(failure) if unsent else failure) from None
        except openai.APIError as error:
            raise _classify(200, error.body, {}) from None
        except (ValueError, TypeError, AttributeError, KeyError):
            raise errors.LlmUnavailable("the server's answer is not a chat completion. Check OPENAI_BASE_URL") from None

    async def _exchange(self, body: dict[str, Any], on_text: Callable[[str], Awaitable[None]]) -> Completion:
        """Send one request and assemble its response.

        This bypasses the client's `post`, whose retries duplicate the agent's Retry policy and which takes a third of a
        call's cost. Chunks are read as plain JSON, because the package's own classes accept any shape and are slow to
        build.
        """
        assembly, content = _Assembly(), json.dumps(body).encode()
        request = httpx2.Request("POST", self._url, headers=self._headers, content=content, extensions=_TIMEOUT)
        async with contextlib.aclosing(await self._http.send(request, stream=True, auth=self._login)) as response:
            if not response.is_success:
                refusal = _classify(response.status_code, _error_in(await response.aread()), response.headers)
                raise refusal if response.status_code in _GATEWAY_GAVE_UP else _unspent(refusal)
            if "text/event-stream" in response.headers.get("content-type", ""):
                async with openai.AsyncStream(cast_to=object, response=response, client=self._client) as stream:
                    async for chunk in stream:
                        await on_text(assembly.add(chunk, "delta"))
            elif (whole := json.loads(await response.aread())).get("error"):
                raise _unspent(_classify(200, whole["error"], response.headers))
            else:
                await on_text(assembly.add(whole, "message"))
        return assembly.completion()


def _error_in(content: bytes) -> Any:
    with contextlib.suppress(ValueError, AttributeError):
        return (whole := json.loads(content)).get("error", whole)
    return None


class _Assembly:
    """An assembly collects the chunks of a response into one `Completion`."""

    def __init__(self) -> None:
        self._text: list[str] = []
        self._refusal: list[str] = []
        self._calls: dict[int, tuple[ToolRequest, list[str]]] = {}
        self._finish: str | None = None
        self._usage: Mapping[str, Any] = {}
        self._length = 0

    def add(self, chunk: Any, part: str) -> str:
        self._usage = chunk.get("usage") or self._usage
        if not chunk.get("choices"):
            return ""
        choice = chunk["choices"][0]
        said, self._finish = choice.get(part) or {}, choice.get("finish_reason") or self._finish
        self._text.append(text := said.get("content") or "")
        self._refusal.append(said.get("refusal") or "")
        self._length += len(text) + len(self._refusal[-1]) + 1
        for piece in said.get("tool_calls") or ():
            # Without an index, a name begins the next call.
            begins = bool((piece.get("function") or {}).get("name"))
            index = piece.get("index", len(self._calls) - (not begins))
            call, arguments = self._calls.setdefault(index, (ToolRequest(), []))
            function = piece.get("function") or {}
            call.id, call.name = piece.get("id") or call.id, function.get("name") or call.name
            arguments.append(function.get("arguments") or "")
            self._length += len(arguments[-1]) + 100 * (len(arguments) == 1)
        if self._length > LONGEST_ANSWER:
            raise errors.LlmTruncated(f"the answer went past {LONGEST_ANSWER:,} characters")
        return text

    def completion(self) -> Completion:
        if self._finish is None:
            raise errors.LlmUnavailable("the server's answer broke off before its end")
        calls = [
            ToolRequest(id=call.id or f"call_{number}", name=call.name, arguments="".join(arguments))
            for number, (call, arguments) in self._calls.items()
        ]
        return Completion(
            text="".join(self._text).encode(errors="replace").decode(),
            tool_calls=calls,
            refusal="".join(self._refusal)
            or ("a content filter stopped it" if self._finish == "content_filter" else None),
            truncated=self._finish == "length",
            input_tokens=self._usage.get("prompt_tokens"),
            output_tokens=self._usage.get("completion_tokens"),
        )


def _classify(status: int, body: Any, headers: Mapping[str, str]) -> errors.AgentError:
    details = body if isinstance(body, dict) else {}
    labels, said = f"{details.get('code')} {details.get('type')}", redact(str(details.get("message", "")))[:300]
    status = details["code"] if status == 200 and isinstance(details.get("code"), int) else status
    reason = f"the model's server answered {status}" + (f": {said}" if said else "")
    if status in (401, 403) or "invalid_api_key" in labels:  # Its message may quote the key.
        return errors.LlmAuth(f"the model's server answered {status}. Check OPENAI_API_KEY")
    if status == 402 or "insufficient_quota" in labels:
        return errors.LlmQuota(reason)
    if status == 429 or "rate_limit" in labels:
        return errors.LlmRateLimit(reason, retry_after=retry_after(headers))
    if status == 413 or _TOO_LONG.search(f"{labels} {said}"):
        return errors.LlmContextTooLong(reason)
    if "content_filter" in labels or "content_policy" in labels:
        return errors.LlmRefused(reason)
    if status in (408, 504):
        return errors.LlmTimeout(reason)
    if 400 <= status < 500 and status != 409:
        return errors.LlmBadRequest(reason)
    return errors.LlmUnavailable(reason, retry_after=retry_after(headers))


def _unspent(error: errors.AgentError) -> errors.AgentError:
    vars(error)["unspent"] = True
    return error
