"""This module defines `@join`, which declares an agent that waits for several events of one run."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Unpack

from handfast.agents.agent import Agent, Options, P, R, check_options
from handfast.agents.context import Context
from handfast.contracts.contract import JoinInput, JoinSpec
from handfast.contracts.declarations import Duration, Site, seconds, whole_number
from handfast.contracts.events import Event, type_of, why_not_an_event
from handfast.contracts.signature import Parameter, read_signature, spec_of


def join(
    _: None = None,
    /,
    *,
    owner: str = "",
    deadline: Duration | None = None,
    quorum: int | Mapping[str, int] | None = None,
    external: Sequence[type[Event]] = (),
    **options: Unpack[Options],
) -> Callable[[Callable[P, R]], Agent[P, R]]:
    """Declare a function that runs once for each trigger event, with the events that other agents derived from it.

    The first parameter is the trigger. The others are matched by type among the trigger's descendants: `T` is
    required, `T | None` is optional and `list[T]` gathers every one. The function runs once each input has arrived, or
    can no longer come.

    Args:
        owner: The name of the team that runs the join.
        deadline: How long after its trigger the join stops waiting, in seconds or as a timedelta. It must be given.
        quorum: The number of events at which a list is complete. Give one number for all the lists, or a mapping from
            parameter names to numbers.
        external: The event types that a publisher adds to the run later, with `run.publish`. Each is an input, or an
            event from which agents derive one. The join waits for such an input until its deadline.
        **options: Any of `Options` except `schedule` and `subscribe`.

    Raises:
        DeclarationError: An option or an annotation is wrong. The message has the line of the declaration.
    """
    check_options(owner, options)
    if options.get("schedule") is not None:
        raise Site.here().mistake(
            "a join starts at its trigger, and takes no schedule. Give schedule= to an agent that returns the trigger."
        )
    late = _external_types(external, Site.here())
    if deadline is None:
        raise Site.here().mistake("a join needs a deadline, after which it stops waiting. Add deadline=, in seconds.")
    limit = seconds(deadline, "deadline")

    def declare(handler: Callable[P, R]) -> Agent[P, R]:
        site = Site.here()
        signature = read_signature(handler, Context, site)
        gathered = signature.inputs[1:]
        if not gathered:
            raise site.mistake(f"{handler.__name__} has a trigger but nothing to gather. Add inputs, or use @agent.")
        if not options.get("subscribe", True):
            raise site.mistake("a join gathers what follows from its trigger, so it must subscribe. Drop subscribe=.")
        quorums = _quorums(quorum, gathered, site)
        if type_of(trigger := signature.inputs[0].model).name in late:
            raise site.mistake(
                f"external= names {trigger.__name__}, which is the trigger. Name only what the join is to wait for."
            )
        inputs = []
        for one in gathered:
            spec = spec_of(one.model, site)
            inputs.append(
                JoinInput(event=spec, need=one.need, quorum=quorums.get(one.name), external=spec.name in late)
            )
        sources = tuple(sorted(late - {wanted.event.name for wanted in inputs}))
        gathering = JoinSpec(inputs=tuple(inputs), deadline=limit, external_sources=sources)
        return Agent(handler, signature, owner, options, gathering)

    return declare


def _external_types(external: Sequence[type[Event]], site: Site) -> set[str]:
    if isinstance(external, type | str) or not isinstance(external, Iterable):
        raise site.mistake(f"external= takes a list. Write external=[{getattr(external, '__name__', '...')}].")
    models = list(external)
    for problem in filter(None, map(why_not_an_event, models)):
        raise site.mistake(f"external=: {problem}")
    return {type_of(model).name for model in models}


def _quorums(quorum: int | Mapping[str, int] | None, inputs: tuple[Parameter, ...], site: Site) -> dict[str, int]:
    if quorum is None:
        return {}
    lists = [parameter.name for parameter in inputs if parameter.need == "list"]
    if not lists:
        raise site.mistake("quorum= counts the items of a list. Annotate an input as `list[T]`, or drop quorum=.")
    quorums = quorum if isinstance(quorum, Mapping) else dict.fromkeys(lists, quorum)
    for name in quorums.keys() - lists:
        raise site.mistake(f"quorum= names {name!r}, which is not a list parameter. Choose from {lists}.")
    return {name: whole_number(count, "quorum") for name, count in quorums.items()}
