"""Reads the `errors=` option into the contract's error codes and ladders."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from handfast.agents.ladder import holds
from handfast.contracts import cel
from handfast.contracts.contract import ErrorSpec
from handfast.contracts.declaring import Site
from handfast.contracts.errors import BUILT_IN, FINAL, AgentError, code_of
from handfast.contracts.exceptions import suggestion
from handfast.contracts.policies import Escalate, Fallback, Retry, Rung
from handfast.contracts.samples import samples
from handfast.contracts.schemas import schema_of

_TRIALS = 8

Errors = Mapping[Any, Rung | Sequence[Rung]] | Iterable[type[AgentError] | str]
"""Each key is an AgentError class, or the text of a built-in code."""


def read_errors(declared: Errors, agent: str, site: Site) -> tuple[ErrorSpec, ...]:
    if isinstance(declared, type | str) or not isinstance(declared, Iterable):
        raise site.mistake("errors= takes a list of errors, or a dict such as {MyError: Retry()}.")
    specs: dict[str, ErrorSpec] = {}
    for key in declared:
        error = _built_in(key, site) if isinstance(key, str) else key
        code = code_of(error, "errors=")
        if code in specs:
            raise site.mistake(f"errors= holds the code {code} twice. Give each error a code of its own.")
        if code in FINAL:
            raise site.mistake(f"{code} always ends a step, and takes no policy. Remove it from errors=.")
        given = declared[key] if isinstance(declared, Mapping) else ()
        ladder = tuple(given) if isinstance(given, list | tuple) else (given,)
        _check_ladder(ladder, error, agent, site)
        specs[code] = ErrorSpec(code=code, detail=schema_of(error.__detail_model__, "serialization"), ladder=ladder)
        for condition in filter(None, (rung.when for rung in specs[code].ladder)):
            _try_condition(condition, specs[code], site)
    return tuple(specs[code] for code in sorted(specs))


def _built_in(code: str, site: Site) -> type[AgentError]:
    if code not in BUILT_IN:
        hint = suggestion(code, BUILT_IN) or " For an error of your own, give its class."
        raise site.mistake(f"errors= holds {code!r}, which is not a built-in code.{hint}")
    return BUILT_IN[code]


def _check_ladder(ladder: tuple[object, ...], error: type[AgentError], agent: str, site: Site) -> None:
    fields = schema_of(error.__detail_model__, "serialization").get("properties", {})
    for position, rung in enumerate(ladder, 1):
        place = f"rung {position} for {error.__name__}"
        if not isinstance(rung, Retry | Fallback | Escalate):
            raise site.mistake(f"{place} is {rung!r}. Use Retry(...), Fallback(...) or Escalate(...), or [] for none.")
        if isinstance(rung, Fallback) and rung.agent == agent:
            raise site.mistake(f"{place} makes {agent} its own fallback. Name another agent, or use Retry.")
        if isinstance(rung, Escalate) and rung.within is None and rung.when is None and position < len(ladder):
            raise site.mistake(f"{place} waits for ever, so the next rung is never reached. Give it within=.")
        for name in sorted(cel.variables(rung.when) - fields.keys()) if rung.when else ():
            hint = suggestion(name, fields) or f" Its detail has: {', '.join(fields) or 'nothing'}."
            raise site.mistake(f"{place} depends on {name!r}, which the error does not have.{hint}")


def _try_condition(condition: str, error: ErrorSpec, site: Site) -> None:
    """CEL finds a wrong type or an unknown function only when it runs, so it is run on some made-up details."""
    fields = {name: samples(node, error.detail) for name, node in error.detail.get("properties", {}).items()}
    filled = {name: [value for value in values if value is not None] or values for name, values in fields.items()}
    problems = []
    for turn in range(_TRIALS):
        try:
            holds(condition, error, {name: values[turn % len(values)] for name, values in filled.items()})
        except cel.ExpressionError as problem:
            problems.append(problem)
    # A key or an index that only these made-up details lack is no mistake.
    if len(problems) == _TRIALS and not isinstance(problems[0], cel.MissingItem):
        raise site.mistake(f"when={condition!r} cannot be worked out for {error.code}. {problems[0]}")
