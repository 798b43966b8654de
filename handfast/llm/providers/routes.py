"""This module finds the provider that a model's name stands for, and builds pydantic-ai's model for it.

A name with a prefix, such as `anthropic:claude-sonnet-4-5`, selects that provider's own API. Any other name belongs to
the OpenAI-compatible server at OPENAI_BASE_URL, or to OpenAI.
"""

from __future__ import annotations

import inspect
import os
import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import genai_prices
import httpx2
import openai
from pydantic_ai.exceptions import UserError
from pydantic_ai.models import Model, infer_model
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers import Provider, infer_provider_class
from pydantic_ai.providers.openai import OpenAIProvider
from pydantic_ai.providers.openai_compatible import OpenAICompatibleProvider
from pydantic_ai.usage import RequestUsage

from handfast.contracts.errors import LlmNotConfigured
from handfast.contracts.exceptions import missing_extra
from handfast.llm.providers.chat import read_with_care
from handfast.telemetry import secrets

_MOST_CONNECTIONS = 10_000
_EXTRAS = {"anthropic": "anthropic", "google": "google", "google-cloud": "google"}
_OLLAMA_TAG = re.compile(r"(latest|instruct|text|v?\d)\b|\d")
"""Ollama's names have a colon too, and `mistral:7b` begins with the name of a provider."""


@dataclass
class Route:
    """A route is the way to one model."""

    name: str
    model: Model
    key_variable: str
    responses: Model | None = None
    """A name with no prefix does not say which of OpenAI's two APIs it needs. This is the model on the second."""

    @cached_property
    def needs_responses_for_tools(self) -> bool:
        return bool(self.responses and self.responses.profile.get("openai_chat_function_tools_require_reasoning_off"))

    @cached_property
    def thinks(self) -> bool:
        """Whether the model is known to think unless it is told not to."""
        profile = self.model.profile
        return bool(profile.get("thinking_always_enabled") or profile.get("thinking_enabled_by_default"))

    @cached_property
    def limit_names(self) -> tuple[str, str]:
        """These are the two names of the limit on an answer, the likelier first. A server may ignore the newer one."""
        is_at_openai = httpx2.URL(self.model.base_url or "").host.endswith(("openai.com", "azure.com"))
        is_new = is_at_openai or self.model.profile.get("openai_supports_reasoning")
        return ("max_completion_tokens", "max_tokens") if is_new else ("max_tokens", "max_completion_tokens")

    def cost(self, usage: RequestUsage, answered_by: str) -> float | None:
        """Return the price of a request in dollars, if the provider has reported it or genai-prices knows it."""
        if usage.cost is not None:
            return float(usage.cost)
        # A proxy has a URL of its own, and charges what the model's maker does.
        sellers: list[dict[str, Any]] = [{"provider_api_url": self.model.base_url}]
        sellers.append({} if self.responses else {"provider_id": self.model.system})
        for name in dict.fromkeys((answered_by, self.model.model_name)):
            for seller in sellers:
                try:
                    return float(genai_prices.calc_price(usage, name, **seller).total_price)
                except (LookupError, ValueError):
                    continue
        return None


class Routes:
    """This class builds routes. They share one pool of connections, and none retries by itself."""

    def __init__(self) -> None:
        # Use aiohttp, because the default transport scans all its connections for each request.
        limits, timeout = httpx2.Limits(max_connections=_MOST_CONNECTIONS), httpx2.Timeout(86_400, connect=10)
        self._http = openai.DefaultAioHttpClient(limits=limits, timeout=timeout)

    async def close(self) -> None:
        await self._http.aclose()

    def to(self, name: str) -> Route:
        """Build a route. This may import a provider's package, so call it in a thread."""
        prefix, _, rest = name.partition(":")
        if not rest or (os.environ.get("OPENAI_BASE_URL") and _OLLAMA_TAG.match(rest)):
            return self._compatible(name)
        try:
            try:
                kind = infer_provider_class(prefix)
            except ValueError:
                return self._compatible(name)
            variables = getattr(kind, "credential_env_vars", ())
            for variable in variables:
                secrets.declare_variable(variable)
            model = infer_model(name, lambda _: self._provider(kind))
        except ImportError as error:
            needs = missing_extra(f"the model {name}", _EXTRAS[prefix]) if prefix in _EXTRAS else str(error)
            raise LlmNotConfigured(needs) from None
        except (UserError, openai.OpenAIError) as error:
            advice = f"set {variables[0]}" if variables and not any(map(os.environ.get, variables)) else str(error)
            raise LlmNotConfigured(f"the model {name} cannot be used: {secrets.redact(advice)}") from None
        if isinstance(model, OpenAIChatModel):
            read_with_care(model.client)
        return Route(name, model, " or ".join(variables) or "the provider's credentials")

    def _provider(self, kind: Any) -> Provider[Any]:
        takes_a_pool = "http_client" in inspect.signature(kind).parameters
        provider: Provider[Any] = kind(http_client=self._http) if takes_a_pool else kind()
        if hasattr(provider.client, "max_retries"):
            provider.client.max_retries = 0
        return provider

    def _compatible(self, name: str) -> Route:
        client = self._compatible_client
        # Whether the server takes a schema is found by trying, since the model's name says nothing of the server.
        provider = OpenAICompatibleProvider(
            "openai", openai_client=client, profile={"supports_json_schema_output": True}
        )
        responses = OpenAIResponsesModel(name, provider=OpenAIProvider(openai_client=client))
        return Route(name, OpenAIChatModel(name, provider=provider), "OPENAI_API_KEY", responses)

    @cached_property
    def _compatible_client(self) -> openai.AsyncOpenAI:
        url, key = os.environ.get("OPENAI_BASE_URL"), os.environ.get("OPENAI_API_KEY", "").strip()
        if not (url or key):
            raise LlmNotConfigured(
                "set OPENAI_API_KEY, or OPENAI_BASE_URL for another compatible server. "
                "For another provider's own API, put its name before the model's, as in anthropic:claude-sonnet-4-5"
            )
        if url and not url.startswith(("http://", "https://")):
            raise LlmNotConfigured("OPENAI_BASE_URL must begin with https:// or http://")
        client = openai.AsyncOpenAI(
            base_url=url or "https://api.openai.com/v1", api_key=key or "none", http_client=self._http, max_retries=0
        )
        read_with_care(client, self._http)
        return client
