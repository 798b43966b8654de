"""Whether the fallbacks among a set of contracts can work. No I/O."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from handfast.contracts.contract import Contract


def fallback_problems(contract: Contract, others: Mapping[str, Contract]) -> Iterator[tuple[Contract, str, str]]:
    """Yield the caller, the cause and the fix for each fallback that cannot work and that the contract has, or is.

    A fallback that is not registered yet is not a problem.
    """
    contracts = {**others, contract.name: contract}
    pairs = [(contract, contracts[name]) for name in contract.fallbacks if name in contracts]
    pairs += [(other, contract) for other in contracts.values() if contract.name in other.fallbacks]
    for caller, fallback in pairs:
        start = f"{fallback.name} cannot be the fallback of {caller.name}:"
        outputs = sorted(spec.name for spec in caller.outputs)
        if fallback.join:
            yield caller, f"{start} it is a join.", "Name an agent."
        elif fallback.input.name != caller.input.name:
            yield caller, f"{start} it takes {fallback.input.name}.", f"Make it take {caller.input.name}."
        elif not any(spec.name in outputs for spec in fallback.outputs) and not (
            fallback.may_return_none and caller.may_return_none
        ):
            yield (
                caller,
                f"{start} it returns nothing that {caller.name} may.",
                f"Make it return {' or '.join(outputs) or None}.",
            )
    if cycle := _way_back(contract.name, contracts):
        yield contract, f"the fallbacks {' → '.join(cycle)} form a cycle.", "Remove one of them."


def _way_back(start: str, contracts: Mapping[str, Contract]) -> list[str] | None:
    paths, seen = [[start]], set()
    while paths:
        path = paths.pop(0)
        for name in contracts[path[-1]].fallbacks if path[-1] in contracts else ():
            if name == start:
                return [*path, name]
            if name not in seen:
                seen.add(name)
                paths.append([*path, name])
    return None
