"""Reads the `errors=` option into the contract's error codes and ladders."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from handfast.contracts import cel
from handfast.contracts.contract import ErrorSpec
from handfast.contracts.declaring import Site
from handfast.contracts.errors import FINAL, AgentError, code_of
from handfast.contracts.exceptions import suggestion
from handfast.contracts.policies import Escalate, Fallback, Retry, Rung
from handfast.contracts.schemas import schema_of

Errors = Mapping[type[AgentError], Rung | Sequence[Rung]] | Iterable[type[AgentError]]


def read_errors(declared: Errors, agent: str, site: Site) -> tuple[ErrorSpec, ...]:
    if isinstance(declared, type | str) or not isinstance(declared, Iterable):
        raise site.mistake("errors= takes a list of errors, or a dict such as {MyError: Retry()}.")
    specs: dict[str, ErrorSpec] = {}
    for error in declared:
        code = code_of(error, "errors=")
        if code in specs:
            raise site.mistake(f"errors= holds the code {code} twice. Give each error a code of its own.")
        if code in FINAL:
            raise site.mistake(f"{code} always ends a step, and takes no policy. Remove it from errors=.")
        given = declared[error] if isinstance(declared, Mapping) else ()
        ladder = tuple(given) if isinstance(given, list | tuple) else (given,)
        _check_ladder(ladder, error, agent, site)
        specs[code] = ErrorSpec(code=code, detail=schema_of(error.__detail_model__, "serialization"), ladder=ladder)
    return tuple(specs[code] for code in sorted(specs))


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
