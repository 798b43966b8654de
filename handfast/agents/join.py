"""This module defines `@join`, which declares an agent that waits for several events of one run."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Unpack

from handfast.agents.agent import Agent, Options, P, R, check_options
from handfast.agents.context import Context
from handfast.contracts.contract import JoinInput, JoinSpec
from handfast.contracts.declarations import Duration, Site, seconds, whole_number
from handfast.contracts.signature import Parameter, read_signature, spec_of


def join(
    _: None = None,
    /,
    *,
    owner: str = "",
    deadline: Duration | None = None,
    quorum: int | Mapping[str, int] | None = None,
    **options: Unpack[Options],
) -> Callable[[Callable[P, R]], Agent[P, R]]:
    """Declare a function that runs once for each trigger event, with the events that other agents derived from it.

    The first parameter is the trigger. The others are matched by type among the trigger's descendants: `T` is
    required, `T | None` is optional and `list[T]` gathers every one. `quorum` is the number of events at which a list
    is complete: give one number for all the lists, or a mapping from parameter names to numbers.
    """
    check_options(owner, options)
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
        inputs = [JoinInput(event=spec_of(p.model, site), need=p.need, quorum=quorums.get(p.name)) for p in gathered]
        return Agent(handler, signature, owner, options, JoinSpec(inputs=tuple(inputs), deadline=limit))

    return declare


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
