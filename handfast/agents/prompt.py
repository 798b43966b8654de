"""This module defines `@prompt`, which declares an agent from only a prompt template and an output type."""

from __future__ import annotations

import functools
import string
from collections.abc import Callable, Coroutine, Mapping, Sequence
from typing import Any, TypeVar, Unpack

from handfast.agents.agent import Agent, Options, check_options
from handfast.agents.context import Context
from handfast.contracts.blobs import Blob
from handfast.contracts.declarations import Site
from handfast.contracts.events import Event
from handfast.contracts.exceptions import suggestion
from handfast.contracts.signature import read_signature
from handfast.llm.ask import AskOptions, read_options
from handfast.llm.prompts import blobs_in, with_files

In = TypeVar("In", bound=Event)
Out = TypeVar("Out", bound=Event)


# With `Coroutine[Any, Any, Out]`, mypy could not choose among the overloads of `ctx.call`, and would infer Any.
def prompt(
    template: str, /, *, owner: str = "", ask: AskOptions | None = None, **options: Unpack[Options]
) -> Callable[[Callable[[In], Out]], Agent[[In, Context], Coroutine[object, None, Out]]]:
    """Declare an agent that fills in a template from its input event, and asks a language model for its output.

    Each `{field}` in the template names a field of the input. The function gives only the name and the types, and its
    body is never run. The model is also given the files in the fields that the template names. `ask` holds options for
    `ctx.llm.ask`, of which `thread` is a template too.

    Write the body as `raise NotImplementedError`. A body of `...` works too, but mypy reports it as `empty-body` under
    any decorator. The agent is an async function of the event and a context, which is how a test calls it.
    """
    check_options(owner, options)
    asking = ask or AskOptions()
    read_options(asking)

    def declare(stub: Callable[[In], Out]) -> Agent[[In, Context], Coroutine[object, None, Out]]:
        site = Site.here()
        signature = read_signature(stub, Context, site)
        if signature.resources:
            raise site.mistake(f"the body of {stub.__name__} is never run. Give the resource to one of its tools.")
        if len(signature.inputs) != 1 or len(signature.outputs) != 1 or signature.context or signature.may_return_none:
            raise site.mistake(f"{stub.__name__} must take one event and return one. For more, use @agent and ctx.llm.")
        given, output = signature.inputs[0], signature.outputs[0]
        thread = asking.get("thread")
        for text in (template, thread or ""):
            _check_template(text, given.model, site)

        async def handler(event: In, ctx: Context) -> Out:
            formatter = _FormatterOfFiles()
            text = formatter.vformat(template, (), dict(event))
            chosen = asking | AskOptions(thread=_thread_of(thread, event)) if thread else asking
            answer: Out = await ctx.llm._ask(with_files(text, formatter.files), output, chosen, template)
            return answer

        functools.update_wrapper(handler, stub, ("__module__", "__name__", "__qualname__", "__doc__"))
        del vars(handler)["__wrapped__"]
        handler.__annotations__ = {"event": given.model, "ctx": Context, "return": output}
        return Agent(handler, read_signature(handler, Context, site), owner, options)

    return declare


class _FormatterOfFiles(string.Formatter):
    """This formatter collects the Blobs in what a template names, and writes a Blob as its name."""

    def __init__(self) -> None:
        self.files: list[Blob] = []

    def get_field(self, field_name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        value, name = super().get_field(field_name, args, kwargs)
        self.files += blobs_in(value)
        return value.name if isinstance(value, Blob) else value, name


def _thread_of(template: str, event: Event) -> str | None:
    """An event that lacks a part of the name has no thread, since all such events would otherwise share one."""
    formatter, values = string.Formatter(), dict(event)
    parts = [formatter.get_field(place, (), values)[0] for _, place, _, _ in formatter.parse(template) if place]
    return None if any(part is None or part == "" for part in parts) else template.format_map(values)


def _check_template(template: str, model: type[Event], site: Site) -> None:
    try:
        places = [place for _, place, _, _ in string.Formatter().parse(template) if place is not None]
    except (ValueError, TypeError) as error:
        raise site.mistake(f"the template cannot be read: {error}. For a literal brace, write {{{{ or }}}}.") from None
    for name in (place.partition(".")[0].partition("[")[0] for place in places):
        if name not in model.model_fields:
            hint = suggestion(name, model.model_fields) or f" It has: {', '.join(model.model_fields)}."
            raise site.mistake(f"the template has {{{name}}}, which is not a field of {model.__name__}.{hint}")
