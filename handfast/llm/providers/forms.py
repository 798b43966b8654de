"""This module puts a request into the form that its provider takes.

Servers refuse parts of a request that a conversation can do without, and each says so in words of its own. So a request
that is refused as invalid is sent again in plainer forms. A refusal costs no tokens.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple, cast

import openai
from pydantic_ai.models import Model, ModelRequestParameters
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.output import OutputObjectDefinition
from pydantic_ai.settings import ModelSettings
from pydantic_ai.tools import ToolDefinition

from handfast.contracts.errors import LlmBadRequest
from handfast.llm.prompts import INSTRUCTING, instructed
from handfast.llm.providers.messages import has_foreign_calls
from handfast.llm.providers.routes import Route
from handfast.llm.wire import Message, Request

_PORTABLE = ModelSettings.__annotations__.keys() - {"max_retries", "timeout", "request_timeout", "first_event_timeout"}


class Form(NamedTuple):
    """A form says how a request differs from the one that is tried first."""

    no_schema: bool = False
    """The output's schema is only asked for in words."""
    plain_messages: bool = False
    no_usage: bool = False
    """`stream_options` is left out."""
    other_limit_name: bool = False
    other_api: bool = False
    """A request with tools goes to Responses and not Chat Completions, or the reverse."""
    no_reasoning: bool = False
    """Where a server has no Responses API, this is the only way to offer OpenAI's current models a tool."""


def forms_of(request: Request, route: Route) -> list[Form]:
    """Return the forms to try, in order: the usual one, each single change, and then the changes together."""
    is_compatible = route.responses is not None
    is_instructed = is_compatible and bool(request.schema_in_words or request.messages[0]["role"] in INSTRUCTING)
    origin = origin_of(route, model_for(request, route, Form()))
    plainest = Form(
        no_schema=request.response_format is not None,
        plain_messages=is_instructed or has_foreign_calls(request.messages, origin),
        no_usage=is_compatible,
    )
    has_two_limit_names = is_compatible and request.max_tokens is not None
    possible = plainest._replace(other_limit_name=has_two_limit_names, other_api=is_compatible and _has_tools(request))
    order = ("no_schema", "other_limit_name", "other_api", "no_usage", "plain_messages")
    singles = [Form(**{name: True}) for name in order if getattr(possible, name)]
    together = [plainest._replace(no_usage=False), plainest, plainest._replace(other_limit_name=has_two_limit_names)]
    may_stop_reasoning = possible.other_api and not request.options.keys() & {"reasoning_effort", "thinking"}
    last = [Form(no_reasoning=True, other_limit_name=other) for other in {False, has_two_limit_names}]
    return list(dict.fromkeys([Form(), *singles, *together, *last * may_stop_reasoning]))


def _has_tools(request: Request) -> bool:
    return bool(request.tools) or any(message.get("tool_calls") for message in request.messages)


def model_for(request: Request, route: Route, form: Form) -> Model:
    is_reasoning = request.options.get("reasoning_effort") != "none" and not form.no_reasoning
    needs_responses = route.needs_responses_for_tools and is_reasoning and _has_tools(request)
    return route.responses if route.responses and needs_responses != form.other_api else route.model


def origin_of(route: Route, model: Model) -> str:
    """Return the name under which a turn's provider state is kept. Only a request with the same origin gets it back."""
    return route.name if model is route.model else f"{route.name} responses"


def parameters_of(request: Request, model: Model, form: Form) -> ModelRequestParameters:
    tools = [
        ToolDefinition(
            name=tool["name"], description=tool["description"], parameters_json_schema=tool["parameters"], strict=False
        )
        for tool in (described["function"] for described in request.tools)
    ]
    if request.response_format is None or form.no_schema:
        return ModelRequestParameters(function_tools=tools)
    wanted = request.response_format["json_schema"]
    output = OutputObjectDefinition(wanted["schema"], wanted["name"], strict=wanted["strict"])
    # The other APIs close every schema, after which an open dict could only be answered with {}.
    can_be_sent = wanted["strict"] or isinstance(model, OpenAIChatModel | OpenAIResponsesModel)
    is_native = can_be_sent and model.profile.get("supports_json_schema_output", False)
    return ModelRequestParameters(
        output_mode="native" if is_native else "prompted", output_object=output, prompted_output_template=False
    )


def messages_for(request: Request, model: Model, parameters: ModelRequestParameters) -> list[Message]:
    """Return the messages with one instruction at most before them, since some chat templates take no more."""
    # A server of Chat Completions may ignore the schema, or enforce it without showing the model its descriptions.
    is_shown = parameters.output_mode == "native" and not isinstance(model, OpenAIChatModel)
    messages, texts = list(request.messages), []
    while len(messages) > 1 and messages[0] == {"role": "system", "content": str(messages[0]["content"])}:
        texts.append(messages.pop(0)["content"])
    return instructed(messages, *texts, None if is_shown else request.schema_in_words)


def settings_of(request: Request, route: Route, model: Model, form: Form) -> ModelSettings:
    if route.responses and model is route.model:
        return _fields_for_a_compatible_server(request, route, form)
    settings = _portable(request.options)
    own = {name for name in settings if name in _PORTABLE or name.startswith((f"{model.system}_", "openai_"))}
    if isinstance(settings.get("thinking"), dict):
        own.discard("thinking")
    if fields := {name: settings.pop(name) for name in settings.keys() - own}:
        if "extra_body" in model.unsupported_settings:
            raise LlmBadRequest(f"{route.name} has no option {min(fields)!r}")
        settings["extra_body"] = {**settings.get("extra_body", {}), **fields}
    if request.max_tokens:
        settings["max_tokens"] = request.max_tokens
    if isinstance(model, OpenAIResponsesModel):  # Unlike Chat Completions, it keeps each conversation by default.
        settings.setdefault("openai_store", False)
    return cast(ModelSettings, settings)


def _fields_for_a_compatible_server(request: Request, route: Route, form: Form) -> ModelSettings:
    """Send the options as they are, since the name of the model says nothing of what its server takes."""
    fields, settings = dict(request.options), ModelSettings()
    if isinstance(fields.get("thinking"), str | bool):
        settings["thinking"] = fields.pop("thinking")
    if request.max_tokens:
        fields[route.limit_names[form.other_limit_name]] = request.max_tokens
    if form.no_reasoning:
        fields["reasoning_effort"] = "none"
    if form.no_usage:
        fields["stream_options"] = openai.omit
    settings["extra_body"] = fields
    return settings


def _portable(options: Mapping[str, Any]) -> dict[str, Any]:
    """Give the fields of Chat Completions their names in pydantic-ai, so that one set of options fits every model."""
    settings = dict(options)
    if stop := settings.pop("stop", None):
        settings["stop_sequences"] = [stop] if isinstance(stop, str) else stop
    if effort := settings.pop("reasoning_effort", None):
        settings["thinking"] = effort != "none" and effort
    if isinstance(choice := settings.get("tool_choice"), dict):
        settings["tool_choice"] = [choice.get("function", choice).get("name")]
    return settings
