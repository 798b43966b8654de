"""Checks the function that is given as `undo=`, and reads how to call it."""

from __future__ import annotations

import dataclasses
import inspect
import types
from collections.abc import Callable
from typing import Any

from handfast.agents.context import Context
from handfast.contracts.declarations import Site
from handfast.contracts.signature import Parameter, Signature, read_parameters, union_members


def read_undo(undo: Callable[..., Any], done: Signature, site: Site) -> Signature:
    """Return the signature of an undo, which takes the input of the step that it undoes and then its output."""
    if not (inspect.isfunction(undo) or inspect.ismethod(undo)):
        raise site.mistake(
            f"undo= takes a plain function, not {undo!r:.100}. To have an agent undo it, call that there."
        )
    signature, taken, returned = read_parameters(undo, Context, site)
    given = done.inputs[0]
    outputs: list[Any] = [*done.outputs, *([types.NoneType] if done.may_return_none else [])]
    wanted = [{given.model}, set(outputs)]
    if not taken or [set(union_members(hint)) for hint in taken.values()] != wanted[: len(taken)]:
        names = " | ".join("None" if model is types.NoneType else model.__name__ for model in outputs)
        result = f", result: {names}" if done.outputs else ""
        raise site.mistake(
            f"undo={undo.__name__} must take the step's input, and then its output if it needs that. "
            f"Write `def {undo.__name__}({given.name}: {given.model.__name__}{result}, ctx: Context) -> None`."
        )
    if returned not in (types.NoneType, None):
        raise site.mistake(f"undo={undo.__name__} returns nothing, since its run is cancelled. Write `-> None`.")
    inputs = tuple(Parameter(name, given.model, "required") for name in list(taken)[:1])
    return dataclasses.replace(signature, inputs=inputs, result=next(iter(list(taken)[1:]), None))
