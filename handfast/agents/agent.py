"""The `@agent` decorator, and the checks that turn its options into a contract."""

from __future__ import annotations

import copy
import functools
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from typing import Any, Generic, Literal, ParamSpec, TypedDict, TypeVar, Unpack

from handfast.agents.context import Context
from handfast.agents.undo import read_undo
from handfast.contracts import expressions
from handfast.contracts.call_models import CallModels
from handfast.contracts.contract import Contract, ErrorSpec, JoinSpec
from handfast.contracts.converters import spec_for_reading, ways_to
from handfast.contracts.declarations import Duration, Site, is_agent_name, seconds, whole_number
from handfast.contracts.errors import BUILT_IN, FINAL, AgentError, Rejected, code_of
from handfast.contracts.events import Event, why_not_an_event
from handfast.contracts.exceptions import suggestion
from handfast.contracts.line_fields import line_field
from handfast.contracts.policies import Breaker, Escalate, Fallback, RateLimit, Retry, Rung, Undo
from handfast.contracts.schedule import Schedule, Tick
from handfast.contracts.schema.json_schema import schema_of
from handfast.contracts.schema.navigation import inlined
from handfast.contracts.signature import Signature, distinct, read_signature, spec_of

P = ParamSpec("P")
R = TypeVar("R")
L = TypeVar("L", Breaker, RateLimit)

DEFAULT_CONCURRENCY = 16

Errors = Mapping[Any, Rung | Sequence[Rung]] | Sequence[type[AgentError] | str] | Set[type[AgentError] | str]
"""Each key is an AgentError class, or the text of a built-in code."""


Calls = Mapping[str, tuple[type[Event], Any]]
"""The answer is given as for `returns=`: a model, None, or a union of those."""


class Options(TypedDict, total=False):
    """The keyword options of `@agent`, `@join` and `@prompt`. Each may be left out."""

    name: str
    """The agent's name in the mesh. By default, the function's."""
    concurrency: int
    """How many steps one replica runs at once."""
    timeout: Duration | None
    """How long one attempt may take. By default there is no limit."""
    errors: Errors
    """The errors that the handler may raise, each with its policy: one rung, or a list that is climbed in order."""
    breaker: Breaker | None
    """Stops running the handler for a while after several failures in a row, on all replicas together."""
    rate_limit: RateLimit | None
    """How often the handler may start, on all replicas together."""
    emits: Sequence[type[Event]]
    """The events that the handler may send with `ctx.emit`."""
    reads: Sequence[type[Event]]
    """The events that the handler reads with `ctx.get` and `ctx.all`, so that the gate protects those reads too."""
    calls: Calls
    """For each agent that the handler calls, the model that it sends and what it reads the answer as."""
    formerly: str | Sequence[str]
    """The agent that this one takes over, under another name or from another team."""
    subscribe: bool
    """With False, events of the input type do not start the agent."""
    expose: bool
    """With True, the gateway offers it as an MCP tool and as an A2A agent."""
    ordered_by: str
    """A field of the input. The steps for one value of it run one at a time, in the order of the log."""
    fair_by: str
    """A field of the input. Its values take turns, so that one value's backlog does not delay the others."""
    undo: Callable[..., Any]
    """A function of the step's input and output, which runs if the run is cancelled and the step has succeeded."""
    schedule: Schedule
    """When the agent runs by itself. Its input is then a `Tick`, and subscribers receive what it returns."""


class Agent(Generic[P, R]):
    """An agent is a handler together with its contract. `@agent`, `@join` and `@prompt` return one.

    Give it to a `Service` to run it on the mesh. Calling it calls the handler, with no mesh involved.
    """

    runs_elsewhere = False
    """It only stands in, at the gate, for an agent in another language."""
    siblings: frozenset[str] = frozenset()
    """If a target has picked this agent by name, these are the names of all the agents in its file."""
    _has_given_contract = False

    def __init__(
        self, handler: Callable[P, R], signature: Signature, owner: str, options: Options, join: JoinSpec | None = None
    ) -> None:
        site = Site.here()
        functools.update_wrapper(self, handler)
        self.handler, self.signature, self.site = handler, signature, str(site)
        self.is_async = _is_async(handler)
        self.name = _name(options.get("name", handler.__name__), site)
        self.owner = owner
        self._declared_by = site.frame.f_code
        self._refuse_a_twin(site)
        self.concurrency = whole_number(options.get("concurrency", DEFAULT_CONCURRENCY), "concurrency")
        self.emits = distinct(_listed(options.get("emits", ()), "emits", site), f"emits= of {self.name}", site)
        reads = _listed(options.get("reads", ()), "reads", site)
        self.models = distinct([*(one.model for one in signature.inputs), *reads], f"reads= of {self.name}", site)
        """Every event model that it reads."""
        self.call_models = _calls(options.get("calls", {}), site)
        timeout = options.get("timeout")
        self.timeout = None if timeout is None else seconds(timeout, "timeout")
        schedule = _schedule(options, signature, self.name, site)
        self._converters: list[list[type[Event]]] | None = None
        self._contract = Contract(
            name=self.name,
            owner=owner,
            description=inspect.getdoc(handler) or "",
            input=spec_of(signature.inputs[0].model, site),
            subscribes=options.get("subscribe", schedule is None),
            exposed=options.get("expose", False),
            outputs=tuple(spec_of(model, site) for model in signature.outputs),
            may_return_none=signature.may_return_none,
            emits=tuple(spec_of(model, site) for model in self.emits),
            context=tuple(spec_of(model, site) for model in reads),
            errors=read_errors(options.get("errors", ()), self.name, site),
            breaker=_limit(options, "breaker", Breaker, site),
            rate_limit=_limit(options, "rate_limit", RateLimit, site),
            timeout=self.timeout,
            join=join,
            formerly=_former_names(options.get("formerly", ()), site),
            ordered_by=line_field(options.get("ordered_by"), "ordered_by", signature, site),
            fair_by=line_field(options.get("fair_by"), "fair_by", signature, site),
            has_undo=options.get("undo") is not None,
            schedule=schedule,
        )
        self.undo = None if (undo := options.get("undo")) is None else self._undone_by(undo, site)
        """The agent as which the engine runs this one's undo."""

    def _undone_by(self, undo: Callable[..., Any], site: Site) -> Agent[..., Any]:
        twin: Agent[..., Any] = copy.copy(self)
        twin.handler, twin.signature, twin.is_async = undo, read_undo(undo, self.signature, site), _is_async(undo)
        twin.undo = None
        twin.give_contract(self._contract.of_its_undo())
        return twin

    @property
    def contract(self) -> Contract:
        """The agent's contract, with the converters known by now, since one may be declared after the agent."""
        answers = (model for call in self.call_models for model in call.answers)
        converters = [[way.model for way in ways_to(model).values()] for model in (*self.models, *answers)]
        if converters != self._converters and not self._has_given_contract:
            reading = self._contract.reading([spec_for_reading(model) for model in self.models])
            self._contract = reading.but(calls=tuple(one.spec() for one in self.call_models))
            self._converters = converters
        return self._contract

    def give_contract(self, contract: Contract) -> None:
        """Use a contract that no signature describes, such as a flow's."""
        self._contract, self._has_given_contract = contract, True

    @property
    def formerly(self) -> tuple[str, ...]:
        """The names of the agent that this one takes over."""
        return self._contract.formerly

    @property
    def served_contract(self) -> Contract:
        """The contract as `contract` last gave it. The engine reads this for each step, so it looks for nothing new."""
        return self._contract

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        for argument in (*args, *kwargs.values()):
            if isinstance(argument, Context):
                return argument._called_directly(functools.partial(self.handler, *args, **kwargs), self)
        return self.handler(*args, **kwargs)

    def __repr__(self) -> str:
        return f"<agent {self.name} of {self.contract.owner}>"

    def _refuse_a_twin(self, site: Site) -> None:
        for variable, other in list(site.frame.f_globals.items()):
            # One left over from an earlier run of the module, as in a notebook, is not a twin.
            if type(other) is not Agent or other._declared_by is not self._declared_by or other.site == self.site:
                continue
            replaces_it = variable == self.handler.__name__ != "_" and other.handler is not self.handler
            if other.name == self.name or replaces_it:
                twice = self.name if other.name == self.name else self.handler.__name__
                raise site.mistake(
                    f"duplicate name {twice!r}: it is already declared at {other.site}. Rename one of the two."
                )


def agent(_: None = None, /, *, owner: str = "", **options: Unpack[Options]) -> Callable[[Callable[P, R]], Agent[P, R]]:
    """Declare a function from an event to an event as an agent.

    The function may be plain or async. It takes one event, and a `Context` if it needs one. Its annotations are its
    contract: it runs for each event of its parameter's type, and subscribers receive the event that it returns.

    Args:
        owner: The name of the team that runs the agent.
        **options: Any of `Options`, such as `errors`, `timeout` or `schedule`.

    Raises:
        DeclarationError: An option or an annotation is wrong. The message has the line of the declaration.
    """
    check_options(owner, options)

    def declare(handler: Callable[P, R]) -> Agent[P, R]:
        site = Site.here()
        signature = read_signature(handler, Context, site)
        if len(signature.inputs) > 1:
            raise site.mistake(
                f"{handler.__name__} takes more than one event. An agent takes one; to gather several, use @join."
            )
        return Agent(handler, signature, owner, options)

    return declare


def check_options(owner: object, options: Options) -> None:
    site = Site.here()
    if not isinstance(owner, str) or not owner.strip() or not owner.isprintable():
        raise site.mistake('the decorator needs the name of the team that runs this, like owner="legal".')
    known = Options.__annotations__.keys()
    for option in options.keys() - known:
        raise site.mistake(f"there is no option {option}=.{suggestion(option, known) or f' Use: {sorted(known)}.'}")
    for switch in ("subscribe", "expose"):
        if not isinstance(options.get(switch, True), bool):
            raise site.mistake(f"{switch}= must be True or False.")


def _is_async(handler: Callable[..., Any]) -> bool:
    return inspect.iscoroutinefunction(inspect.unwrap(handler)) or inspect.iscoroutinefunction(handler)


def _name(name: str, site: Site) -> str:
    if not is_agent_name(name):
        raise site.mistake(
            f'{name!r} cannot name an agent. Give name= up to 64 ASCII letters, digits, "_" and "-", a letter first.'
        )
    return name


def _schedule(options: Options, signature: Signature, name: str, site: Site) -> Schedule | None:
    schedule, takes = options.get("schedule"), signature.inputs[0].model
    example = 'schedule=Schedule("0 2 * * *", timezone="UTC")'
    if schedule is None:
        if takes is Tick and options.get("subscribe", True):
            fix = f"Add {example}, or subscribe=False if it is only called."
            raise site.mistake(
                f"{name} takes a Tick and has no schedule, so it would run at each tick of every team's schedules. "
                + ("Let an event that the scheduled agent returns be its trigger." if signature.inputs[1:] else fix)
            )
        return None
    if not isinstance(schedule, Schedule):
        raise site.mistake(f"schedule={schedule!r:.100} is not a Schedule. Write {example}.")
    if takes is not Tick:
        raise site.mistake(
            f"{name} has a schedule, so its input is a Tick and not a {takes.__name__}. Write `tick: Tick`."
        )
    if options.get("subscribe"):
        raise site.mistake(f"{name} is started by its schedule, and not by events. Drop subscribe=.")
    for option in sorted(options.keys() & {"ordered_by", "fair_by"}):
        raise site.mistake(f'{option}= has no use with a schedule. To run ticks in order, give it overlap="queue".')
    return schedule


def _former_names(given: object, site: Site) -> tuple[str, ...]:
    names: list[Any] = list(given) if isinstance(given, list | tuple) else [given]
    if not all(isinstance(name, str) and is_agent_name(name) for name in names):
        raise site.mistake(f'formerly={given!r:.100} must be an agent\'s name or a list of names, like formerly="pay".')
    return tuple(dict.fromkeys(names))


def _calls(given: object, site: Site) -> list[CallModels]:
    example = 'Write calls={"sanctions": (Screening, Verdict)}, with what is sent and what is read.'
    if not isinstance(given, Mapping):
        raise site.mistake(f"calls= takes a dict. {example}")
    calls = []
    for name, models in given.items():
        if not (
            isinstance(name, str) and is_agent_name(name) and isinstance(models, tuple | list) and len(models) == 2
        ):
            raise site.mistake(f"calls= holds {name!r:.80}: {models!r:.200}. {example}")
        calls.append(call := CallModels.of(name, *models))
        for model in (call.sends, *call.answers):
            if problem := why_not_an_event(model):
                raise site.mistake(f"calls= of {name}: {problem}")
            spec_of(model, site)
        distinct(call.answers, f"calls= of {name}", site)
    return calls


def _listed(value: Any, option: str, site: Site) -> list[Any]:
    if isinstance(value, type | str) or not isinstance(value, Iterable):
        raise site.mistake(f"{option}= takes a list. Write {option}=[{getattr(value, '__name__', '...')}].")
    return list(value)


def _limit(options: Options, option: Literal["breaker", "rate_limit"], kind: type[L], site: Site) -> L | None:
    limit = options.get(option)
    if limit is not None and not isinstance(limit, kind):
        raise site.mistake(f"{option}={limit!r} is not a {kind.__name__}. Write {option}={kind.__name__}(...).")
    return limit


def read_errors(declared: Errors, agent: str, site: Site) -> tuple[ErrorSpec, ...]:
    if isinstance(declared, type | str) or not isinstance(declared, Iterable):
        raise site.mistake("errors= takes a list of errors, or a dict such as {MyError: Retry()}.")
    specs: dict[str, ErrorSpec] = {}
    for key in declared:
        error = _built_in(key, site) if isinstance(key, str) else key
        code = code_of(error, "errors=")
        if code in specs:
            raise site.mistake(f"errors= holds the code {code} twice. Give each error a code of its own.")
        given = declared[key] if isinstance(declared, Mapping) else ()
        ladder = tuple(given) if isinstance(given, list | tuple) else (given,)
        if code == Rejected.__error_code__ and not (ladder and all(isinstance(rung, Undo) for rung in ladder)):
            raise site.mistake(f"{code} always ends a step, and takes no policy but Undo(). Use that, or remove it.")
        if code in FINAL - {Rejected.__error_code__}:
            raise site.mistake(f"{code} always ends a step, and takes no policy. Remove it from errors=.")
        _check_ladder(ladder, error, agent, site)
        specs[code] = ErrorSpec.of(code, ladder, schema_of(error.__detail_model__, "serialization"))
        for condition in filter(None, (rung.when for rung in specs[code].rungs)):
            _check_condition(condition, specs[code], site)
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
        if not isinstance(rung, Retry | Fallback | Escalate | Undo):
            raise site.mistake(
                f"{place} is {rung!r}. Use Retry(...), Fallback(...), Escalate(...) or Undo(), or [] for none."
            )
        if isinstance(rung, Undo) and rung.when is None and position < len(ladder):
            raise site.mistake(f"{place} cancels the run, so the next rung is never reached. Put Undo() last.")
        if isinstance(rung, Fallback) and rung.agent == agent:
            raise site.mistake(f"{place} makes {agent} its own fallback. Name another agent, or use Retry.")
        if isinstance(rung, Escalate) and rung.within is None and rung.when is None and position < len(ladder):
            raise site.mistake(f"{place} waits for ever, so the next rung is never reached. Give it within=.")
        for name in sorted(expressions.variables_of(rung.when) - fields.keys()) if rung.when else ():
            hint = suggestion(name, fields) or f" Its detail has: {', '.join(fields) or 'nothing'}."
            raise site.mistake(f"{place} depends on {name!r}, which the error does not have.{hint}")


def _check_condition(condition: str, error: ErrorSpec, site: Site) -> None:
    fields = inlined(error.detail).get("properties", {})
    try:
        kinds = expressions.kinds_of(expressions.schema_of(condition, fields.__getitem__))
    except expressions.ExpressionError as problem:
        raise site.mistake(f"when={condition!r} cannot be worked out for {error.code}: {problem}.") from None
    if "bool" not in kinds:
        raise site.mistake(f"when={condition!r} cannot be worked out for {error.code}: it is neither true nor false.")
