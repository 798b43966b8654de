"""This module gives each failure of a request its error code, and keeps the provider's own words in the reason."""

from __future__ import annotations

import re
from typing import Any

import aiohttp
import httpx2
from pydantic_ai import exceptions

from handfast.contracts import errors
from handfast.llm.wire import retry_after
from handfast.telemetry.secrets import redact

_GATEWAY_GAVE_UP = (502, 504, 524)
"""After one of these statuses the model may still have run, so the request's tokens count as spent."""
_REFUSED_BY_THE_CLIENT = (exceptions.UserError, exceptions.ModelRequestRejectedError, NotImplementedError)
_LONGEST_REASON = 600
_TOO_LONG = re.compile(
    r"context.(length|size|window)|maximum context|prompt is too long|too many tokens|input token count", re.I
)
"""Many servers have no code for a prompt that does not fit, and pydantic-ai knows the words of only some."""


def as_failure(error: Exception, key_variable: str) -> errors.AgentError:
    """Return the error that a handler sees. It is marked `unspent` if the server did no work."""
    if isinstance(error, errors.AgentError):
        return error
    was_sent = isinstance(error, exceptions.ModelHTTPError) or getattr(error, "in_stream", False)
    if isinstance(error, _REFUSED_BY_THE_CLIENT) and not was_sent:
        return _marked(errors.LlmBadRequest(redact(str(error))[:_LONGEST_REASON]), is_about_the_form=True)
    if isinstance(error, exceptions.ContentFilterError):
        return errors.LlmRefused(redact(error.message)[:_LONGEST_REASON])
    if isinstance(error, exceptions.ModelConnectionError | httpx2.HTTPError | aiohttp.ClientError):
        return _broken_connection(error)
    if isinstance(error, exceptions.ModelAPIError) and not isinstance(error, exceptions.UnexpectedModelBehavior):
        failure, status = _refusal(error, key_variable), getattr(error, "status_code", 200)
        if error.in_stream or status in _GATEWAY_GAVE_UP:
            return failure
        return _marked(failure, is_about_the_form=isinstance(failure, errors.LlmBadRequest) and status in (400, 422))
    return errors.LlmUnavailable(
        f"the server's answer is not one that its API allows ({type(error).__name__}). Check the server's URL"
    )


def _broken_connection(error: BaseException) -> errors.AgentError:
    """Name only the type of the cause, since its message may quote a password in the URL."""
    while error.__cause__ and not isinstance(error, aiohttp.ClientError):
        error = error.__cause__
    failure = errors.LlmUnavailable(f"the connection to the model's server failed: {type(error).__name__}")
    # The HTTP client reports a broken connection as a failure to connect, so look at the underlying cause.
    is_unsent = isinstance(error, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError)
    return _marked(failure) if is_unsent else failure


def _refusal(error: exceptions.ModelAPIError, key_variable: str) -> errors.AgentError:
    status, details = getattr(error, "status_code", 200), _details(error.body)
    said = redact(_words(details) or ("" if isinstance(error, exceptions.ModelHTTPError) else error.message))
    reason = f"the model's server answered {status}" + (f": {said[:_LONGEST_REASON]}" if said else "")
    labels = f"{error.provider_error_code} {error.provider_error_type} {_reasons(details)}"
    wait = retry_after(getattr(error, "headers", None) or {})
    wait = error.retry_after if wait is None else wait
    if isinstance(error, exceptions.ModelAuthenticationError) or "API_KEY_INVALID" in labels:
        return errors.LlmAuth(f"{reason.rstrip('.')}. Check {key_variable}")
    if isinstance(error, exceptions.ModelNotFoundError) and status in (401, 403):
        return errors.LlmAuth(reason)
    if isinstance(error, exceptions.ModelQuotaExceededError):
        return errors.LlmQuota(reason)
    if isinstance(error, exceptions.ModelRateLimitError) or "rate_limit" in labels:
        return errors.LlmRateLimit(reason, retry_after=wait)
    is_rejected = isinstance(error, exceptions.ModelRequestRejectedError) or (400 <= status < 500 and status != 409)
    if isinstance(error, exceptions.ModelContextWindowExceededError) or status == 413:
        return errors.LlmContextTooLong(reason)
    if "content_filter" in labels or "content_policy" in labels or (is_rejected and status == 403):
        return errors.LlmRefused(reason)
    if status in (408, 504):
        return errors.LlmTimeout(reason)
    if _TOO_LONG.search(f"{labels} {said}"):
        return errors.LlmContextTooLong(reason)
    return errors.LlmBadRequest(reason) if is_rejected else errors.LlmUnavailable(reason, retry_after=wait)


def _details(body: Any) -> Any:
    """Return the error itself, which providers wrap in a list or under "error", or both."""
    body = body[0] if isinstance(body, list) and body else body
    return body.get("error") or body if isinstance(body, dict) else body


def _reasons(details: Any) -> list[Any]:
    """Return the codes in an error of one of Google's APIs, which answer a wrong key with the status 400."""
    more = details.get("details") if isinstance(details, dict) else None
    return [one.get("reason") for one in more if isinstance(one, dict)] if isinstance(more, list) else []


def _words(details: Any) -> str:
    if isinstance(details, dict):
        details = details.get("message") or details.get("detail") or details
    return " ".join(str(details or "").split())


def _marked(error: errors.AgentError, *, is_about_the_form: bool = False) -> errors.AgentError:
    vars(error).update(unspent=True, is_about_the_form=is_about_the_form)
    return error
