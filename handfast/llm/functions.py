"""This module reads a Python callable as a tool: its name, its description and the arguments that a model gives it.

A callable is often several layers deep, such as a partial of a method under a decorator. `inspect.signature` is not
enough for that, since it shows a partial's keywords as parameters, and skips a partial that `update_wrapper` has named.
"""

from __future__ import annotations

import builtins
import contextlib
import dataclasses
import functools
import inspect
import sys
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping
from inspect import Parameter
from types import FunctionType, MethodType, SimpleNamespace
from typing import Annotated, Any, get_args, get_origin, get_type_hints

from pydantic import BaseModel, ConfigDict, Field, PydanticUserError, TypeAdapter, create_model
from pydantic.dataclasses import is_pydantic_dataclass
from pydantic.fields import FieldInfo
from pydantic_core import SchemaError, to_json

from handfast.contracts.codec import Codec, codec_of
from handfast.contracts.declarations import Site
from handfast.contracts.exceptions import DeclarationError
from handfast.contracts.resources import ResourceSpec, resource_of
from handfast.contracts.schema.json_schema import resolve
from handfast.contracts.signature import union_members

_MOST_LAYERS = 100
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
_NO_SCHEMA = (PydanticUserError, SchemaError, NameError, TypeError, ValueError)
_CONTEXT_MANAGERS = (contextlib.contextmanager(iter).__code__, contextlib.asynccontextmanager(aiter).__code__)
"""Every function that one of these two decorators returns has the same code."""


class Function:
    """This class describes a callable, and calls it with validated arguments. It raises DeclarationError at `site`."""

    def __init__(self, function: Callable[..., Any], name: str | None, site: Site) -> None:
        if not callable(function):
            raise site.mistake(f"{function!r:.100} cannot be a tool. Pass a function, and do not call it.")
        self.given, self._site, self._layers = function, site, _layers(function, site)
        self.name = name or _name(self._layers)
        if self.name == "<lambda>":
            raise site.mistake('a lambda has no name. Write a def, or Tool(function, name="...").')
        self.description = next(filter(None, map(_docstring, self._layers)), "")
        self.is_async = _is_async(function)
        """Calling it runs none of its code, so it cannot block."""
        self.wraps_async = any(map(_is_async, self._layers))
        """It is async, or a decorator of something that is. Such a decorator may still block."""
        self.is_a_model = _is_a_model(function)
        """It is a Pydantic class. Validating the arguments makes an instance of it, which leaves nothing to call."""
        self._refuse_if(next(filter(None, (_fault_of_a_layer(one, function) for one in self._layers)), None))
        self._parameters = [] if self.is_a_model else self._unbound_parameters()
        self.resources: dict[str, ResourceSpec] = {}
        """These parameters take resources. The model is not told of them, and cannot fill them."""
        declared = {}
        for one in self._parameters:
            hint = self._hint(one)
            if resource := resource_of(one, hint, f"the tool {self.name}", site):
                self.resources[one.name] = resource
            else:
                declared[one.name] = hint, _default(one, hint, self._layers[-1])
        self._fields = {name: _field_name(name) for name, (hint, _) in declared.items() if not _is_context(hint)}
        """This maps each parameter that the model fills to its field in the arguments."""
        self._describe_arguments({name: declared[name] for name in self._fields})
        self._refuse_if(next(_faults_of_fields(self.adapter.core_schema, ""), None))
        if any(map(_has_validate_call, self._layers)) and any(_converts(declared[name][0]) for name in self._fields):
            self._refuse_if(
                "has @validate_call, which would run its parameters' validators a second time and could change the "
                "arguments. Remove that decorator, or pass the function's `raw_function`"
            )
        if self.is_a_model:
            has_fields = "properties" in resolve(self.schema, self.schema)
            self._refuse_if(None if has_fields else "has no named fields. Make it the type of a def's parameter")
        else:
            self._rehearse_a_call()
        del self._site  # It holds the frame of the code that declared the tool.

    def call(self, arguments: Any, context: object, resources: Mapping[str, Any]) -> Any:
        if self.is_a_model:
            return self.codec.dump(arguments).decode()
        positional, named = self._arranged(
            lambda name: (
                getattr(arguments, self._fields[name]) if name in self._fields else resources.get(name, context)
            )
        )
        return self.given(*positional, **named)

    def explain(self, error: TypeError) -> None:
        """Add the fix to the error if a decorator has changed the arguments, which no declaration can foresee."""
        if len(self._layers) > 1 and str(error).startswith(f"{getattr(self._layers[-1], '__qualname__', '')}()"):
            error.add_note(
                f"If a decorator of the tool {self.name} supplies an argument, call the tool from a typed def that "
                "has only the parameters which the model gives."
            )

    def _refuse_if(self, fault: str | None) -> None:
        if fault:
            raise self._site.mistake(f"the tool {self.name} {fault}.")

    def _describe_arguments(self, declared: Mapping[str, tuple[Any, Any]]) -> None:
        try:
            model: Any = self.given if self.is_a_model else _model(self.name, declared)
            self.adapter: TypeAdapter[Any] = TypeAdapter(model)
            self.schema = self.adapter.json_schema()
        except _NO_SCHEMA as error:
            culprit = next((name for name, one in declared.items() if not _has_a_schema(name, one)), None)
            which = f"the parameter {culprit!r}" if culprit else "each parameter"
            cause = str(error).partition("\n")[0].partition(". ")[0]
            raise self._site.mistake(
                f"{which} of the tool {self.name} needs a type that JSON can carry: {cause}. "
                "If the model is not meant to give it, bind it with functools.partial, or make it a Resource."
            ) from None
        self.codec = codec_of(model) if issubclass(model, BaseModel) else Codec(self.adapter.core_schema)

    def _arranged(self, value_of: Callable[[str], Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Return the positional and the named arguments of a call."""
        positional, named = [], {}
        by_position = any(map(_needs_positions, self._layers))
        for one in self._parameters:
            if one.kind is one.POSITIONAL_ONLY or (by_position and one.kind is one.POSITIONAL_OR_KEYWORD):
                positional.append(value_of(one.name))
            else:
                named[one.name] = value_of(one.name)
        return tuple(positional), named

    def _rehearse_a_call(self) -> None:
        """Refuse a callable if one of its layers cannot take the arguments that the layers around it pass on."""
        for layer, positional, named in _passed_on(self._layers, *self._arranged(str)):
            if inspect.isfunction(layer):
                try:
                    inspect.signature(layer, follow_wrapped=False).bind(*positional, **named)
                except TypeError as error:
                    self._refuse_if(f"cannot be called through its wrappers: {error}. Call it from a typed def")

    def _unbound_parameters(self) -> list[Parameter]:
        """Return the parameters that no partial and no bound method has filled already."""
        *_, (layer, positional, named) = _passed_on(self._layers, (), {})
        try:
            signature = inspect.signature(layer, follow_wrapped=False)
            bound = signature.bind_partial(*positional, **named).arguments
        except (TypeError, ValueError) as error:
            raise self._site.mistake(
                f"the parameters of the tool {self.name} cannot be read: {error}. Call it from a typed def."
            ) from None
        if variadic := [str(one) for one in signature.parameters.values() if one.kind in _VARIADIC]:
            raise self._site.mistake(
                f"the tool {self.name} takes {' and '.join(variadic)}, which cannot be described to a model. "
                "Give each argument its own annotated parameter. If this is a decorator's wrapper, "
                "put @functools.wraps on it."
            )
        return [one for one in signature.parameters.values() if one.name not in bound]

    def _hint(self, parameter: Parameter) -> Any:
        name = parameter.name
        if parameter.annotation is parameter.empty and name in ("self", "cls"):
            self._refuse_if(
                f"is a method whose {name!r} is not bound, or is hidden by a decorator. "
                "Pass the method of an instance, or call it from a typed def"
            )
        if parameter.annotation is parameter.empty:
            raise self._site.mistake(
                f"the parameter {name!r} of the tool {self.name} has no annotation. "
                f"Use a def, and write a type such as `{name}: {'Context' if name in ('ctx', 'context') else 'str'}`."
            )
        # Each is evaluated alone, since the return type or a bound parameter's may exist only for a type checker.
        annotated = SimpleNamespace(__annotations__={name: parameter.annotation})
        names = ChainMap(*map(_globals, reversed(self._layers)), vars(builtins), dict(self._site.frame.f_locals))
        try:
            return get_type_hints(annotated, {}, names, include_extras=True)[name]
        except DeclarationError as mistake:
            raise self._site.mistake(mistake.problem) from None
        except (NameError, AttributeError, SyntaxError, TypeError) as error:
            raise self._site.mistake(
                f"the annotation of the parameter {name!r} of the tool {self.name} cannot be read: {error}. "
                "Define or import its type at the top of the module, outside any `if TYPE_CHECKING:`."
            ) from None


def _layers(function: Any, site: Site) -> list[Any]:
    """Return a callable and each callable that it passes the call on to, from the outside in."""
    layers = [function]
    while (inner := _inner(layers[-1])) is not None:
        layers.append(inner)
        if len(layers) > _MOST_LAYERS:
            raise site.mistake(f"{function!r:.100} wraps itself, so it has no parameters. Call it from a typed def.")
    return layers


def _inner(layer: Any) -> Any:
    if isinstance(layer, functools.partial):
        return layer.func
    if inspect.ismethod(layer):
        return layer.__func__
    if inspect.isclass(layer):
        return None
    if hasattr(layer, "__wrapped__"):
        return layer.__wrapped__
    return layer.__call__ if callable(layer) and isinstance(layer.__call__, MethodType | FunctionType) else None


def _passed_on(
    layers: list[Any], positional: tuple[Any, ...], named: dict[str, Any]
) -> Iterator[tuple[Any, tuple[Any, ...], dict[str, Any]]]:
    """Yield each layer with the arguments that it is given, up to the first one that says what it takes."""
    for layer in layers:
        yield layer, positional, named
        if isinstance(layer, functools.partial):
            positional, named = layer.args + positional, layer.keywords | named
        elif inspect.ismethod(layer):
            positional = (layer.__self__, *positional)
        elif _has_its_own_signature(layer):
            return


def _is_a_model(layer: Any) -> bool:
    return inspect.isclass(layer) and (issubclass(layer, BaseModel) or is_pydantic_dataclass(layer))


def _fault_of_a_layer(layer: Any, outermost: Any) -> str | None:
    """Say why a layer would not run, would run before its approval, or would change the approved arguments."""
    if getattr(layer, "__code__", None) in _CONTEXT_MANAGERS:
        return "is a context manager, which a call does not run. Use it in a `with` statement in a typed def"
    if not _is_a_model(layer):
        return None
    if layer is not outermost:
        return (
            "wraps a Pydantic class, which would validate its arguments a second time. Pass the class, or a typed def"
        )
    if hook := _initializer(layer):
        return f"has its own {hook}, which would run while a call is only being checked. Move that work to a typed def"
    return None


def _has_validate_call(layer: Any) -> bool:
    return "raw_function" in getattr(layer.__init__ if inspect.isclass(layer) else layer, "__dict__", ())


def _converts(hint: Any) -> bool:
    """Return whether an annotation brings a validator of its own. An instance of a model is not validated again."""
    if hasattr(type(hint), "__get_pydantic_core_schema__") or hasattr(hint, "__value__"):  # An alias may hide one.
        return True
    return any(map(_converts, get_args(hint)))


def _initializer(model: Any) -> str | None:
    """Return the name of a method of the class's own that Pydantic calls whenever it makes an instance."""
    if not issubclass(model, BaseModel):
        return "__post_init__" if hasattr(model, "__post_init__") else None
    hooks = ("__init__", "model_post_init")
    return next((one for one in hooks if not getattr(model, one).__module__.startswith("pydantic.")), None)


def _faults_of_fields(node: Any, field: str) -> Iterator[str]:
    """Say which fields of a core schema, at any depth, cannot be both shown to an approver and given to the tool."""
    if isinstance(node, list | tuple):
        for item in node:
            yield from _faults_of_fields(item, field)
    elif isinstance(node, dict) and not isinstance(node.get("type"), str):  # This maps names to fields.
        for name, item in node.items():
            yield from _faults_of_fields(item, str(name).removeprefix("parameter "))
    elif isinstance(node, dict):
        field = node.get("name", field)
        if node["type"] == "generator":
            yield f"takes {field!r} as an iterator, which can be read only once. Declare it as a list"
        if node.get("serialization_exclude"):
            yield f"takes {field!r}, which would be hidden from the approver and the log. Drop exclude=True"
        if type(node.get("default")) is object:
            yield f"takes {field!r} with a default that JSON cannot carry. Use None as its default"
        inner = [item for key, item in node.items() if key not in ("metadata", "serialization", "default", "config")]
        yield from _faults_of_fields(inner, field)


def _has_its_own_signature(layer: Any) -> bool:
    """Return whether a layer says what it takes. A wrapper of `*args` or `**kwargs` takes what it wraps does."""
    if isinstance(getattr(layer, "__signature__", None), inspect.Signature):
        return True
    return inspect.isfunction(layer) and not layer.__code__.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)


def _needs_positions(layer: Any) -> bool:
    """Return whether a wrapper takes no keywords, or is a `singledispatch`, which looks at its first argument."""
    flags = layer.__code__.co_flags if inspect.isfunction(layer) else 0
    return bool(flags & inspect.CO_VARARGS) and (not flags & inspect.CO_VARKEYWORDS or hasattr(layer, "dispatch"))


def _is_async(function: Any) -> bool:
    while isinstance(function, functools.partial):
        function = function.func
    calls = (function, type(function).__call__)
    return any(inspect.iscoroutinefunction(one) or inspect.isasyncgenfunction(one) for one in calls)


def _name(layers: list[Any]) -> str:
    """A partial has the name of its function, and a callable object that of its class."""
    named = next(one for one in layers if hasattr(one, "__name__") or not isinstance(one, functools.partial))
    return str(getattr(named, "__name__", type(named).__name__))


def _docstring(layer: Any) -> str | None:
    if isinstance(layer, functools.partial):  # Its class's docstring explains partials.
        return inspect.cleandoc(vars(layer).get("__doc__") or "")
    if inspect.isclass(layer) or getattr(layer, "__name__", "") == "__call__":  # These would inherit boilerplate.
        return inspect.cleandoc(layer.__doc__ or "")
    return inspect.getdoc(layer)


def _globals(layer: Any) -> dict[str, Any]:
    if not inspect.isclass(layer):
        return layer.__globals__ if inspect.isfunction(layer) else {}
    modules = [sys.modules[base.__module__] for base in reversed(layer.__mro__) if base.__module__ in sys.modules]
    return {name: value for module in modules for name, value in vars(module).items()}


def _default(parameter: Parameter, hint: Any, innermost: Any) -> Any:
    if inspect.isclass(innermost) and dataclasses.is_dataclass(innermost):
        for field in dataclasses.fields(innermost):
            if field.name == parameter.name and field.default_factory is not dataclasses.MISSING:
                return Field(default_factory=field.default_factory)
    default = ... if parameter.default is parameter.empty else parameter.default
    if _is_a_sentinel(default, hint):  # It stands for "not given", so the arguments that are shown leave it out.
        return Field(default_factory=lambda: default, exclude_if=lambda value: value is default)
    return default


def _is_a_sentinel(default: Any, hint: Any) -> bool:
    """Return whether a default has no JSON, either by itself or as a value of its parameter's type."""
    if default is ... or isinstance(default, FieldInfo | Iterator):
        return False
    with contextlib.suppress(ValueError):
        to_json(default, bytes_mode="base64")
        return False
    with contextlib.suppress(*_NO_SCHEMA):
        TypeAdapter(hint).dump_json(default, warnings=False)
        return False
    return True


def _is_context(hint: Any) -> bool:
    """`Context` is defined in a later layer, so it is known here by a method of its own."""
    return any(
        _is_context(get_args(member)[0]) if get_origin(member) is Annotated else hasattr(member, "_for_tool")
        for member in union_members(hint)
    )


def _field_name(parameter: str) -> str:
    """Pydantic keeps some names for itself. Such a parameter's field gets a name that no parameter can have."""
    is_reserved = parameter.startswith(("_", "model_")) or parameter == "Config" or hasattr(BaseModel, parameter)
    return f"parameter {parameter}" if is_reserved else parameter


def _model(name: str, declared: Mapping[str, tuple[Any, Any]]) -> type[BaseModel]:
    fields: dict[str, Any] = {_field_name(parameter): one for parameter, one in declared.items()}
    config = ConfigDict(extra="forbid", alias_generator=lambda field: field.removeprefix("parameter "))
    return create_model(name, __config__=config, **fields)


def _has_a_schema(name: str, declared: tuple[Any, Any]) -> bool:
    try:
        _model(name, {name: declared}).model_json_schema()
    except _NO_SCHEMA:
        return False
    return True
