"""Declared changes: what became of an event's fields from one version to the next.

Each is data, and turns into simple edits in either direction. A path is JSON keys joined by dots, where `[]` stands
for every item of a list: "lines[].count".
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from decimal import Decimal
from fractions import Fraction
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field

from handfast.contracts import expressions
from handfast.contracts.blobs import JsonWithBlobs
from handfast.contracts.codec import untyped_json
from handfast.contracts.declarations import Declared, Site
from handfast.contracts.versions import edits
from handfast.contracts.versions.edits import EACH, Edit, Kind, Path, parse_path

_KINDS: dict[Any, Kind] = {int: "int", float: "float", str: "str", bool: "bool", Decimal: "Decimal", list: "list"}
_STORED_SCALE = re.compile(r"""int\("Scale\((.+), ([0-9]+(?:\.[0-9]+)?)\) needs handfast 0\.3 or later"\)""", re.DOTALL)
_LONGEST_FACTOR = 100


class Move(Declared, frozen=True):
    """A field has moved into or out of a nested object: `Move("city", "address.city")`."""

    change: Literal["move"]
    old: str
    new: str

    def __init__(self, old: str, new: str) -> None:
        source, target = _path(old), _path(new)
        if source == target or _list_of(source) != _list_of(target):
            raise Site.here().mistake(
                f"{old!r} cannot move to {new!r}. Give two different paths in the same list item."
            )
        self._set(change=type(self).__name__.lower(), old=old, new=new)

    def up(self) -> list[Edit]:
        return [edits.Relocate(parse_path(self.old), parse_path(self.new))]

    def down(self) -> list[Edit]:
        return [edits.Relocate(parse_path(self.new), parse_path(self.old))]

    def __repr__(self) -> str:
        return f"{type(self).__name__}({_code(self.old)}, {_code(self.new)})"


class Rename(Move, frozen=True):
    """A field has a new name: `Rename("risk", "risk_level")`."""

    change: Literal["rename"]  # type: ignore[assignment]

    def __init__(self, old: str, new: str) -> None:
        super().__init__(old, new)


class Add(Declared, frozen=True):
    """There is a new field, and older events are read as if it were `default`."""

    change: Literal["add"]
    path: str
    default: Any

    def __init__(self, path: str, default: Any) -> None:
        _path(path)
        self._set(change="add", path=path, default=_json(default))

    def up(self) -> list[Edit]:
        return [edits.Fill(parse_path(self.path), self.default)]

    def down(self) -> list[Edit]:
        return [edits.Drop(parse_path(self.path))]

    def __repr__(self) -> str:
        return f"Add({_code(self.path)}, default={_code(self.default)})"


class Remove(Declared, frozen=True):
    """A field is gone. With `default`, readers of older versions get that in its place."""

    change: Literal["remove"]
    path: str
    defaults: tuple[Any, ...] = ()
    """The default, if there is one: None is a default too."""

    def __init__(self, path: str, default: Any = ...) -> None:
        _path(path)
        self._set(change="remove", path=path, defaults=() if default is ... else (_json(default),))

    def up(self) -> list[Edit]:
        return [edits.Drop(parse_path(self.path))]

    def down(self) -> list[Edit]:
        return [edits.Fill(parse_path(self.path), default) for default in self.defaults]

    def __repr__(self) -> str:
        return f"Remove({_code(self.path)}{''.join(f', default={_code(default)}' for default in self.defaults)})"


class Retype(Declared, frozen=True):
    """A field's type has changed among int, float, Decimal, str and bool, or between one value and a `list`."""

    change: Literal["retype"]
    path: str
    old: Kind
    new: Kind

    def __init__(self, path: str, old: type, new: type) -> None:
        _path(path, items=True)
        if old not in _KINDS or new not in _KINDS or old is new:
            raise Site.here().mistake(f"Retype takes two different types of {', '.join(_KINDS.values())}.")
        self._set(change="retype", path=path, old=_KINDS[old], new=_KINDS[new])

    def up(self) -> list[Edit]:
        return [edits.Cast(parse_path(self.path), self.old, self.new)]

    def down(self) -> list[Edit]:
        return [edits.Cast(parse_path(self.path), self.new, self.old)]

    def __repr__(self) -> str:
        return f"Retype({_code(self.path)}, {self.old}, {self.new})"


class MapValues(Declared, frozen=True):
    """Some of a field's values have new names. Any others stay as they are.

    `back` says what older readers get for a value that is new, or that several old ones became.
    """

    change: Literal["map"]
    path: str
    forward: tuple[tuple[Any, Any], ...]
    back: tuple[tuple[Any, Any], ...]

    def __init__(self, path: str, values: Mapping[Any, Any], *, back: Mapping[Any, Any] | None = None) -> None:
        _path(path, items=True)
        if not isinstance(values, Mapping) or not isinstance(back or {}, Mapping):
            raise Site.here().mistake('MapValues takes a dict from old values to new ones, like {"lo": "low"}.')
        forward, reverse = ([(_json(a), _json(b)) for a, b in pairs.items()] for pairs in (values, back or {}))
        for old, new in forward:
            if new not in [given for given, _ in reverse]:
                if [became for _, became in forward].count(new) > 1:
                    raise Site.here().mistake(f"several values become {new!r}. Say which it goes back to, with back=.")
                reverse.append((new, old))
        self._set(change="map", path=path, forward=forward, back=reverse)

    def up(self) -> list[Edit]:
        return [edits.Translate(parse_path(self.path), self.forward)]

    def down(self) -> list[Edit]:
        return [edits.Translate(parse_path(self.path), self.back)]

    def __repr__(self) -> str:
        back = [
            (new, old) for new, old in self.back if (old, new) not in self.forward or len(self.back) < len(self.forward)
        ]
        return f"MapValues({_code(self.path)}, {_pairs(self.forward)}{f', back={_pairs(back)}' if back else ''})"


class Compute(Declared, frozen=True):
    """A field is worked out in CEL from the fields beside it. `back` works out the old ones, for old readers."""

    change: Literal["compute"]
    path: str
    expression: str
    back: dict[str, str] = {}

    def __init__(self, path: str, expression: str, *, back: Mapping[str, str] | None = None) -> None:
        _path(path)
        if not isinstance(back or {}, Mapping):
            raise Site.here().mistake(
                'back= takes a dict from old fields to expressions, like {"euros": "cents / 100"}.'
            )
        for text in (expression, *(back or {}).values()):
            try:
                expressions.variables_of(text)
            except (expressions.ExpressionError, TypeError) as error:
                raise Site.here().mistake(f"{text!r:.80} is not a CEL expression: {error}") from None
        self._set(change="compute", path=path, expression=expression, back=dict(back or {}))

    def up(self) -> list[Edit]:
        path = parse_path(self.path)
        return [edits.Evaluate(path[:-1], ((path[-1], self.expression),))]

    def down(self) -> list[Edit]:
        path = parse_path(self.path)
        return [
            edits.Evaluate(path[:-1], tuple(self.back.items())),
            *([] if path[-1] in self.back else [edits.Drop(path)]),
        ]

    def __repr__(self) -> str:
        back = f", back={_pairs(self.back.items())}" if self.back else ""
        return f"Compute({_code(self.path)}, {_code(self.expression)}{back})"


class Scale(Compute, frozen=True):
    """A number has another unit, and the newer version's is the older one's times a factor: `Scale("amount", 100)`.

    Both directions are exact, and the result takes the reader's type, so the field may change among int, float and
    Decimal at the same time. A value that the reader's type cannot hold exactly is an error.

    It is stored as a `Compute` whose expressions always fail, and say why. Release 0.2 would ignore a whole contract
    with a kind of change that it does not know, and its readers would then take the number unscaled.
    """

    def __init__(self, path: str, factor: int | Decimal) -> None:
        field = _path(path, items=True)
        while field[-1] == EACH:
            field = field[:-1]
        stored = f"int({json.dumps(f'Scale({path}, {_factor(factor)}) needs handfast 0.3 or later')})"
        self._set(change="compute", path=edits.path_text(field), expression=stored, back={field[-1]: stored})

    @property
    def scaled(self) -> str:
        """This is the path of the numbers. It differs from `path` when they are the items of a list."""
        return self._arguments[0]

    @property
    def factor(self) -> Decimal:
        return Decimal(self._arguments[1])

    @property
    def _arguments(self) -> tuple[str, str]:
        found = _STORED_SCALE.fullmatch(self.expression)
        assert found
        return json.loads(f'"{found[1]}"'), found[2]

    def up(self) -> list[Edit]:
        return [edits.Multiply(parse_path(self.scaled), Fraction(self.factor))]

    def down(self) -> list[Edit]:
        return [edits.Multiply(parse_path(self.scaled), 1 / Fraction(self.factor))]

    def __repr__(self) -> str:
        factor = self._arguments[1]
        return f"Scale({_code(self.scaled)}, {f'Decimal({_code(factor)})' if '.' in factor else factor})"


def _recognised(change: Any) -> Any:
    """Turn the stored form of a `Scale` back into one."""
    found = _STORED_SCALE.fullmatch(change.expression) if type(change) is Compute else None
    return Scale.model_construct(**dict(change)) if found and Decimal(found[2]) else change


Change = Annotated[
    Rename | Move | Add | Remove | Retype | MapValues | Compute,
    Field(discriminator="change"),
    AfterValidator(_recognised),
]
Hops = Mapping[int, Sequence[Change]]
"""For each version, the changes since the one before it."""


def read_changes(declared: object, version: int, site: Site) -> dict[int, tuple[Change, ...]]:
    example = 'Write changes={2: [Rename("old", "new")]}, with a key for each version after the first.'
    if not isinstance(declared, Mapping):
        raise site.mistake(f"changes= is a dict. {example}")
    hops = {}
    for number, given in declared.items():
        if type(number) is not int or not 2 <= number <= version:
            raise site.mistake(f"changes= has the key {number!r}, and the event has version={version}. {example}")
        hops[number] = tuple(given) if isinstance(given, list | tuple) else (given,)
        for change in hops[number]:
            if not isinstance(change, Move | Add | Remove | Retype | MapValues | Compute):
                raise site.mistake(f"changes= holds {change!r}, which is not a change. {example}")
    return dict(sorted(hops.items()))


def route(hops: Hops, sent: int, wanted: int) -> list[Edit]:
    """The edits that turn one version into another. A version that declares nothing needs none."""
    between = [number for number in sorted(hops) if min(sent, wanted) < number <= max(sent, wanted)]
    if sent < wanted:
        return [edit for number in between for change in hops[number] for edit in change.up()]
    return [edit for number in reversed(between) for change in reversed(hops[number]) for edit in change.down()]


def is_declared(hops: Hops, sent: int, wanted: int) -> bool:
    return sum(min(sent, wanted) < number <= max(sent, wanted) for number in hops) == abs(sent - wanted)


def as_code(hops: Hops) -> str:
    return f"changes={{{', '.join(f'{number}: {list(hops[number])!r}' for number in sorted(hops))}}}"


def _path(text: str, *, items: bool = False) -> Path:
    if not isinstance(text, str) or not re.fullmatch(r"[^.\[\]]+(\[\])*(\.[^.\[\]]+(\[\])*)*", text):
        raise Site.here().mistake(f'{text!r} is not a path. Write JSON keys joined by dots, like "lines[].count".')
    if text.endswith(EACH) and not items:
        raise Site.here().mistake(f"{text!r} names a list's items, and this change needs a field. Drop the last [].")
    return parse_path(text)


def _factor(factor: object) -> str:
    """Check a factor, and return its one spelling."""
    if isinstance(factor, float):
        raise Site.here().mistake(f'the factor {factor!r} is a float, which is not exact. Write Decimal("{factor!r}").')
    if isinstance(factor, bool) or not isinstance(factor, int | Decimal):
        raise Site.here().mistake(f"the factor {factor!r} is not a number. Give an int or a Decimal, such as 100.")
    number = Decimal(factor)
    if not number.is_finite() or number <= 0 or number == 1:
        raise Site.here().mistake(f"the factor {factor} must be a finite number above zero, and other than 1.")
    if len(number.as_tuple().digits) > _LONGEST_FACTOR or abs(number.adjusted()) > _LONGEST_FACTOR:
        raise Site.here().mistake(f"the factor has more than {_LONGEST_FACTOR} digits. Give a shorter one.")
    return format(edits.as_decimal(Fraction(number)), "f")


def _list_of(path: Path) -> Path:
    return path[: len(path) - path[::-1].index(EACH)] if EACH in path else ()


def _json(value: Any) -> Any:
    try:
        data = untyped_json(value)
    except ValueError:
        raise Site.here().mistake(
            f"{value!r} is stored in the registry, so it must be a value that JSON can carry."
        ) from None
    if isinstance(data, JsonWithBlobs):
        raise Site.here().mistake(f"{value!r} is stored in the registry, which holds no attachments. Use a @converter.")
    return json.loads(data)


def _code(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False) if isinstance(value, str) else repr(value)


def _pairs(pairs: Iterable[tuple[Any, Any]]) -> str:
    return f"{{{', '.join(f'{_code(key)}: {_code(value)}' for key, value in pairs)}}}"
