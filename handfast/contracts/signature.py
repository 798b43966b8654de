"""This module reads a handler's inputs and outputs from its annotations, and reports mistakes in them."""

from __future__ import annotations

import inspect
import types
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from pydantic import PydanticUndefinedAnnotation, PydanticUserError

from handfast.contracts.contract import EventSpec
from handfast.contracts.declarations import Site
from handfast.contracts.events import Event, type_of, why_not_an_event
from handfast.contracts.exceptions import DeclarationError
from handfast.contracts.resources import ResourceSpec, resource_of


@dataclass(frozen=True)
class Parameter:
    name: str
    model: type[Event]
    need: Literal["required", "optional", "list"]


@dataclass(frozen=True)
class Signature:
    """A signature lists the events that a handler takes and returns. The decorators build a contract from it."""

    inputs: tuple[Parameter, ...]
    context: str | None
    """This is the name of the parameter that takes the Context, if there is one."""
    positional: tuple[str, ...]
    """These parameters may be passed by position, in this order."""
    outputs: tuple[type[Event], ...]
    may_return_none: bool
    result: str | None = None
    """For an undo, this is the name of the parameter that takes the step's output, if there is one."""
    resources: Mapping[str, ResourceSpec] = field(default_factory=dict, compare=False)
    """These parameters take resources, which are no part of the contract."""


def read_parameters(
    handler: Callable[..., Any], context_type: type, site: Site
) -> tuple[Signature, dict[str, Any], Any]:
    """Return a signature that has no events yet, the annotations of the other parameters, and that of the return."""
    label = getattr(handler, "__name__", repr(handler))
    if not (inspect.isfunction(handler) or inspect.ismethod(handler)):
        raise site.mistake(f"{label} is not a function. Put the decorator directly on a def or an async def.")
    if inspect.isgeneratorfunction(handler) or inspect.isasyncgenfunction(handler):
        raise site.mistake(f"{label} yields. Return one event, and send any others with ctx.emit.")
    hints, annotated = _hints(handler, label, site, with_extras=False), _hints(handler, label, site, with_extras=True)
    parameters = inspect.signature(handler).parameters.values()
    others, resources, context = {}, {}, None
    for parameter in parameters:
        name = parameter.name
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            raise site.mistake(f"{label} takes {parameter}. Give each input its own annotated parameter.")
        if resource := resource_of(parameter, annotated.get(name), label, site):
            resources[name] = resource
        elif name not in hints:
            example = "Context" if name in ("ctx", "context") else "MyEvent"
            raise site.mistake(f"parameter {name!r} of {label} has no annotation. Write `{name}: {example}`.")
        elif hints[name] is not context_type:
            others[name] = hints[name]
        elif context is None:
            context = name
        else:
            raise site.mistake(f"{label} takes a Context twice. Remove {name!r}.")
    positional = tuple(parameter.name for parameter in parameters if parameter.kind is not parameter.KEYWORD_ONLY)
    signature = Signature((), context, positional, (), may_return_none=True, resources=resources)
    return signature, others, hints.get("return")


def read_signature(handler: Callable[..., Any], context_type: type, site: Site) -> Signature:
    signature, others, annotation = read_parameters(handler, context_type, site)
    label = handler.__name__
    inputs = [_input(name, hint, f"parameter {name!r} of {label}", site) for name, hint in others.items()]
    if not inputs:
        raise site.mistake(f"{label} takes no event. Add a parameter such as `event: MyEvent`.")
    if inputs[0].need != "required":
        first = inputs[0]
        raise site.mistake(f"{label} starts from exactly one event. Write `{first.name}: {first.model.__name__}`.")
    distinct([parameter.model for parameter in inputs], f"the parameters of {label}", site)
    if annotation is None:
        raise site.mistake(f"{label} has no return annotation. Write `-> MyEvent`, or `-> None`.")
    returned = union_members(annotation)
    place = f"the return annotation of {label}"
    outputs = distinct([member for member in returned if member is not types.NoneType], place, site)
    return replace(signature, inputs=tuple(inputs), outputs=outputs, may_return_none=types.NoneType in returned)


def distinct(models: Iterable[Any], place: str, site: Site) -> tuple[type[Event], ...]:
    """Check that these are event types, no two of which share a name."""
    by_name: dict[str, type[Event]] = {}
    for model in models:
        name = type_of(_event(model, place, site)).name
        if name in by_name:
            raise site.mistake(f"{place}: {name} appears twice. Events are told apart by name, so name each once.")
        by_name[name] = model
    return tuple(by_name.values())


def spec_of(model: type[Event], site: Site) -> EventSpec:
    try:
        return EventSpec.of(model)
    except (PydanticUserError, PydanticUndefinedAnnotation) as cause:
        problem = cause.message.partition("\n")[0]
        raise site.mistake(f"{model.__name__} needs fields whose types are defined and fit JSON: {problem}") from None


def _hints(handler: Callable[..., Any], label: str, site: Site, *, with_extras: bool) -> dict[str, Any]:
    try:
        return get_type_hints(handler, localns=dict(site.frame.f_locals), include_extras=with_extras)
    except DeclarationError as mistake:  # It was raised while an annotation's text was evaluated, which has no line.
        raise site.mistake(mistake.problem) from None
    except NameError as error:
        raise site.mistake(
            f"{label} is annotated with {error.name!r}, which is not defined here. "
            "Define or import it above this line, outside any `if TYPE_CHECKING:`."
        ) from None


def union_members(hint: Any) -> tuple[Any, ...]:
    hint = getattr(hint, "__value__", hint)  # Unwrap an alias made by the `type` statement.
    if get_origin(hint) in (Union, types.UnionType):
        return tuple(member for part in get_args(hint) for member in union_members(part))
    return (hint,)


def _input(name: str, hint: Any, place: str, site: Site) -> Parameter:
    members = union_members(hint)
    events = [member for member in members if member is not types.NoneType]
    if len(events) > 1:
        raise site.mistake(f"{place} is a union. A parameter takes one event type: write an agent for each.")
    if len(members) == 1 and get_origin(members[0]) is list and get_args(members[0]):
        return Parameter(name, _event(get_args(members[0])[0], place, site), "list")
    model = _event(events[0] if events else None, place, site)
    return Parameter(name, model, "optional" if len(members) > 1 else "required")


def _event(candidate: Any, place: str, site: Site) -> type[Event]:
    if problem := why_not_an_event(candidate):
        raise site.mistake(f"{place}: {problem}")
    model: type[Event] = candidate
    return model
