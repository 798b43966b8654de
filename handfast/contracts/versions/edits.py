"""The edits that declared changes come down to, and what each does to an event's JSON."""

from __future__ import annotations

import contextlib
import copy
import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from typing import Any, Literal

from handfast.contracts import expressions, jsontext
from handfast.contracts.exceptions import FieldProblem

EACH = "[]"
Path = tuple[str, ...]
Kind = Literal["int", "float", "Decimal", "str", "bool", "list"]
_MOST_DIGITS = 1000
_AS_DECIMAL = expressions.typing_for({"type": "string", "format": "decimal"})


class CannotConvert(ValueError):
    """An edit has no result for this value."""

    def __init__(self, problem: str, path: Path = ()) -> None:
        super().__init__(f"{path_text(path)}: {problem}" if path else problem)
        self.problem, self.path = problem, path

    def field_problem(self) -> FieldProblem:
        """Blame the edited field. An edit of a list's items blames the list, since it does not know the index."""
        if EACH in self.path:
            return FieldProblem(path=self.path[: self.path.index(EACH)], kind="conversion", message=str(self))
        return FieldProblem(path=self.path, kind="conversion", message=self.problem)


@dataclass(frozen=True)
class Relocate:
    source: Path
    path: Path

    @property
    def scope(self) -> Path:
        """The innermost object that holds both places."""
        shared = 0
        while shared < min(len(self.source), len(self.path)) - 1 and self.source[shared] == self.path[shared]:
            shared += 1
        return self.path[:shared]


@dataclass(frozen=True)
class Fill:
    """Sets a field unless it is there."""

    path: Path
    value: Any


@dataclass(frozen=True)
class Drop:
    path: Path


@dataclass(frozen=True)
class Cast:
    path: Path
    old: Kind
    new: Kind


@dataclass(frozen=True)
class Translate:
    path: Path
    pairs: tuple[tuple[Any, Any], ...]

    def __call__(self, value: Any) -> Any:
        return next(
            (new for old, new in self.pairs if old == value and isinstance(old, bool) == isinstance(value, bool)), value
        )


@dataclass(frozen=True)
class Evaluate:
    """Sets fields of the objects at `path`, all from their values before."""

    path: Path
    fields: tuple[tuple[str, str], ...]


@dataclass(frozen=True)
class Multiply:
    path: Path
    factor: Fraction


@dataclass(frozen=True)
class Settle:
    """Gives a scaled number the first of the reader's types that holds it exactly."""

    path: Path
    kinds: tuple[Kind, ...]


ValueEdit = Cast | Translate | Multiply | Settle
Edit = Relocate | Fill | Drop | Evaluate | ValueEdit


def parse_path(text: str) -> Path:
    return tuple(re.findall(r"\[\]|[^.\[\]]+", text))


def path_text(path: Path) -> str:
    return ".".join(path).replace(f".{EACH}", EACH)


def convert(data: bytes, edits: Sequence[Edit], with_types: Callable[[Any], Any] | None = None) -> bytes:
    """Raises CannotConvert. `with_types` gives the event the types of its version, for the edits that read values."""
    if not edits:
        return data
    try:
        value = jsontext.loads(data, as_written=True)
    except ValueError as error:
        raise CannotConvert(f"it is not JSON: {error}") from None
    if with_types and any(isinstance(edit, Cast | Translate | Evaluate | Multiply) for edit in edits):
        value = with_types(value)
    for edit in edits:
        try:
            apply(edit, value)
        except CannotConvert as error:
            raise CannotConvert(str(error), edit.path) from None
    return jsontext.dumps(value)


def apply(edit: Edit, event: Any) -> None:
    match edit:
        case Relocate():
            depth = len(edit.scope)
            for holder in _objects(event, edit.scope):
                for value in _take(holder, edit.source[depth:]):
                    _put(holder, edit.path[depth:], value)
        case Fill():
            for holder in _objects(event, edit.path[:-1]):
                holder.setdefault(edit.path[-1], copy.deepcopy(edit.value))
        case Drop():
            for holder in _objects(event, edit.path[:-1]):
                holder.pop(edit.path[-1], None)
        case Cast() | Translate() | Multiply() | Settle():
            _replace(event, edit.path, lambda value: edited_value(edit, value))
        case Evaluate():
            for holder in _objects(event, edit.path):
                holder.update({name: computed(expression, holder) for name, expression in edit.fields})


def edited_value(edit: ValueEdit, value: Any) -> Any:
    match edit:
        case Cast():
            return cast(value, edit.old, edit.new)
        case Translate():
            return copy.deepcopy(edit(value))
        case Multiply():
            return multiplied(value, edit.factor)
        case Settle():
            return settled(value, edit.kinds)


def cast(value: Any, old: Kind, new: Kind) -> Any:
    """Null stays null. Nothing is rounded: a value that the new type cannot hold is an error."""
    if value is None:
        return None
    if new == "list":
        return [value]
    if old == "list":
        if not isinstance(value, list) or len(value) != 1:
            raise CannotConvert("only a list of one item can become one value")
        return value[0]
    if new == "str":
        return str(value) if isinstance(value, str) else jsontext.dumps(value).decode()
    if new == "bool" and value in ("true", "false", 0, 1):
        return value in ("true", 1)
    try:
        number = Decimal(int(value) if isinstance(value, bool) else str(value))
        if new == "Decimal" and number.is_finite():
            return _AS_DECIMAL(str(number))
        if new == "float" and math.isfinite(number) and Decimal(str(float(number))) == number:
            return float(number)
        if new == "int" and number.adjusted() < _MOST_DIGITS and number == int(number):
            return int(number)
    except (ArithmeticError, ValueError):
        pass
    raise CannotConvert(f"a value that is no {new} cannot become one")


def multiplied(value: Any, factor: Fraction) -> Any:
    """Return the exact product. A float stands for the digits that it is written with, so 19.99 times 100 is 1999.

    Text, which is how a Decimal travels, stays text. Null stays null, and infinity stays infinity.
    """
    if value is None or not (number := _as_number(value)).is_finite():
        return value
    if len(number.as_tuple().digits) + abs(number.adjusted()) > _MOST_DIGITS:
        raise CannotConvert(f"a number with more than {_MOST_DIGITS:,} digits cannot be scaled")
    if (product := as_decimal(Fraction(number) * factor)) is None:
        raise CannotConvert(f"a value whose digits would never end cannot be scaled by {factor}")
    if isinstance(value, str):
        return _AS_DECIMAL(format(product, "f"))
    if type(value) is int and product == int(product):
        return int(product)
    return float(product) if Decimal(repr(float(product))) == product else product


def settled(value: Any, kinds: tuple[Kind, ...]) -> Any:
    if value is None or not _as_number(value).is_finite():
        return value
    for kind in kinds:
        with contextlib.suppress(CannotConvert):
            return cast(value, "Decimal", kind)
    raise CannotConvert(f"a value that is no exact {' or '.join(kinds)} once it is scaled is never rounded to one")


def _as_number(value: Any) -> Decimal:
    if isinstance(value, int | float | Decimal | str) and not isinstance(value, bool):
        with contextlib.suppress(ArithmeticError):
            return Decimal(str(value))
    raise CannotConvert("a value that is no number cannot be scaled")


def places_of(number: Fraction) -> int | None:
    """Return how many decimal places a number has, or None if they never end."""
    rest, counts = number.denominator, {2: 0, 5: 0}
    for prime in counts:
        while rest % prime == 0:
            rest //= prime
            counts[prime] += 1
    return max(counts.values()) if rest == 1 else None


def as_decimal(number: Fraction) -> Decimal | None:
    """Return a number with all of its digits, whatever the precision of the current context is."""
    places = places_of(number)
    return None if places is None else Decimal(f"{int(number * 10**places)}e-{places}")


def computed(expression: str, fields: dict[str, Any]) -> Any:
    """A field that is not there reads as null."""
    try:
        return expressions.evaluate(expression, fields.get)
    except expressions.ExpressionError as error:
        raise CannotConvert(f"{expression} has no value ({error})") from None


def _at(value: Any, path: Path) -> Iterator[Any]:
    if not path:
        yield value
    elif path[0] == EACH and isinstance(value, list):
        for item in value:
            yield from _at(item, path[1:])
    elif isinstance(value, dict) and path[0] in value:
        yield from _at(value[path[0]], path[1:])


def _objects(value: Any, path: Path) -> Iterator[dict[str, Any]]:
    return (found for found in _at(value, path) if isinstance(found, dict))


def _replace(event: Any, path: Path, new: Callable[[Any], Any]) -> None:
    for holder in _at(event, path[:-1]):
        if path[-1] == EACH and isinstance(holder, list):
            holder[:] = map(new, holder)
        elif isinstance(holder, dict) and path[-1] in holder:
            holder[path[-1]] = new(holder[path[-1]])


def _take(holder: Any, path: Path) -> list[Any]:
    """The value, if it is there. An object that this leaves empty goes with it."""
    if not isinstance(holder, dict) or path[0] not in holder:
        return []
    if len(path) == 1:
        return [holder.pop(path[0])]
    taken = _take(holder[path[0]], path[1:])
    if taken and not holder[path[0]]:
        del holder[path[0]]
    return taken


def _put(holder: dict[str, Any], path: Path, value: Any) -> None:
    for key in path[:-1]:
        if not isinstance(holder.get(key), dict):
            holder[key] = {}
        holder = holder[key]
    holder[path[-1]] = value
