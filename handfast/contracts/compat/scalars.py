"""Whether a reader takes every number or text of a shape."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator
from fractions import Fraction
from itertools import chain
from typing import Any

from handfast.contracts.compat import patterns
from handfast.contracts.compat.nodes import Node
from handfast.contracts.compat.results import Doubt
from handfast.contracts.compat.samples import Sampler, text_matching
from handfast.contracts.compat.shapes import Bound, Shape, exact, kind_of, listed
from handfast.contracts.schema import leaves
from handfast.contracts.schema.budget import spend
from handfast.contracts.schema.leaves import Json

_WORDS = {"minimum": "at least", "exclusiveMinimum": "above", "maximum": "at most", "exclusiveMaximum": "below"}
_NOUNS = {"string": "text", "number": "a number", "boolean": "true or false", "object": "an object", "array": "a list"}
_UNPADDED = patterns.Pattern(r"^\s|\s$")


def noun(shape: Shape) -> str:
    return json.dumps(shape.only[0])[:60] if shape.only else _NOUNS[shape.kind]


def fits(value: Any, keys: Json) -> bool | None:
    """Whether a scalar meets one node's own keywords. None if that cannot be told."""
    kind = kind_of(value)
    types = listed(keys.get("type", kind))
    if kind not in types and not (kind == "number" and "integer" in types and value == int(value)):
        return False
    for values in ([keys["const"]] if "const" in keys else None, keys.get("enum")):
        if values is not None and not any(value == other and kind_of(other) == kind for other in values):
            return False
    if kind == "number":
        point = (exact(value), False)
        return not any(_exceeded(point, point, exact(value), keys))
    if kind != "string":
        return True
    if not keys.get("minLength", 0) <= len(value) <= keys.get("maxLength", math.inf):
        return False
    return patterns.matches(keys["pattern"], value) if "pattern" in keys else True


def fits_node(value: Any, node: Node) -> bool | None:
    """Do as `fits` does, and quickly for a value that a long `enum` lists."""
    if (type(value), value) in node.scalars:
        return fits(value, {word: limit for word, limit in node.keys.items() if word != "enum"})
    spend(len(node.scalars) // 10)
    return fits(value, node.keys)


def reads(value: Any, reader: Node) -> bool:
    """Whether a reader's node is sure to take a scalar, by its own keywords."""
    if not (reader.document.pydantic and leaves.is_leaf(reader.keys)):
        return bool(fits_node(value, reader))
    if (type(value), value) in reader.scalars and type(value) in (str, int):
        return True
    spend(5 + len(reader.scalars) // 4)
    return leaves.reads(reader.keys, value)


def _exceeded(low: Bound, high: Bound, step: Fraction | None, keys: Json) -> Iterator[str]:
    for keyword, words in _WORDS.items():
        if keyword in keys:
            sign, (limit, outside) = (1, low) if "inimum" in keyword else (-1, high)
            margin = sign * (limit - exact(keys[keyword]))
            if margin < 0 or (margin == 0 and keyword.startswith("exclusive") and not outside):
                yield f"{words} {keys[keyword]}"
    if "multipleOf" in keys and (step is None or step % exact(keys["multipleOf"])):
        yield f"a multiple of {keys['multipleOf']}"


def number_doubts(shape: Shape, reader: Node, sampler: Sampler, keys: Json | None = None) -> Iterator[Doubt]:
    keys = reader.keys if keys is None else keys
    near = [keys[keyword] for keyword in _WORDS if keyword in keys]
    step = shape.low[0] if shape.low == shape.high else shape.step
    needs = list(_exceeded(shape.low, shape.high, step, keys))
    if "number" not in listed(keys.get("type", "number")) and not shape.is_integer:
        # A float is written as 1.0, which Pydantic takes for an int only when it is lax and the number is small.
        small = shape.low[0] > -(2**62) and shape.high[0] < 2**62
        if step is None or step % 1 or (reader.document.pydantic and (keys.get("x-strict") or not small)):
            needs.append("a whole number")
    for need in needs:
        problem = f"must be {need} for the reader, which the writer does not promise"
        kind = "type" if need == "a whole number" else "range"
        yield Doubt(kind, problem, lambda: chain(sampler.of(shape, near=near), [1e30] * (not near)))
    unbounded = math.inf in (-shape.low[0], shape.high[0])
    finite = keys.get("x-finite") or keys.get("x-strict")
    if unbounded and finite and reader.document.pydantic and shape.all("x-non-finite"):
        yield Doubt("range", "may be infinite, which the reader refuses", lambda: ("Infinity", "-Infinity"))


def text_doubts(shape: Shape, reader: Node, sampler: Sampler) -> Iterator[Doubt]:
    keys, own, (least, most) = reader.keys, shape.patterns(), shape.size("Length")
    most = min(most, shape.core.get("max_length", most)) if shape.core.get("type") == "url" else most

    def doubt(kind: str, need: str, avoid: patterns.Pattern | None, shortest: int, longest: float) -> Doubt:
        problem = f"must {need} for the reader, which the writer does not promise"
        return Doubt(kind, problem, lambda: chain(text_matching(own, avoid, shortest, longest), sampler.of(shape)))

    takes_only_text = "type" in keys and "x-core" not in keys and keys.get("format") != "binary"
    if shape.core.get("encoding") == "utf8" and takes_only_text:
        yield Doubt("type", "may be bytes that are not text, and the reader takes only text", lambda: ())
    if least < (limit := int(keys.get("minLength", 0))) and text_exists(own, None, least, min(most, limit - 1)):
        yield doubt("length", f"have a length of at least {limit}", None, least, min(most, limit - 1))
    if most > keys.get("maxLength", math.inf) and text_exists(
        own, None, max(least, limit := int(keys["maxLength"]) + 1), most
    ):
        yield doubt("length", f"have a length of at most {limit - 1}", None, max(least, limit), most)
    if (source := keys.get("pattern")) is not None and source not in shape.all("pattern"):
        wanted = [patterns.Pattern(source, unicode or reader.document.pydantic) for unicode in (True, False)]
        if text_exists(own, wanted[0], least, most) or text_exists(shape.patterns(False), wanted[1], least, most):
            yield doubt("pattern", f"match {source}", wanted[0], least, most)
    if not reader.document.pydantic:
        return
    if (source := keys.get("x-python-pattern")) is not None and source not in shape.all("x-python-pattern"):
        yield doubt("pattern", f"match {source}", patterns.Pattern(source), least, most)
    cares = keys.get("minLength") or "pattern" in keys or "x-python-pattern" in keys
    if cares and keys.get("x-strip") and not shape.all("x-strip") and text_exists((*own, _UNPADDED), None, least, most):
        yield Doubt("length", "is stripped of spaces by the reader, and may then not fit", lambda: sampler.of(shape))


def text_exists(own: tuple[patterns.Pattern, ...], avoid: patterns.Pattern | None, least: int, most: float) -> bool:
    """False only when there is surely no such text."""
    try:
        return patterns.find(own, avoid, least, most) is not None if own or avoid else least <= most
    except patterns.Undecided:
        return True


def format_doubts(shape: Shape, reader: Node, sampler: Sampler) -> Iterator[Doubt]:
    """For a reader's type that travels as text: a date, a UUID, a Decimal and the like."""
    theirs, ours = reader.keys["x-core"], shape.core if shape.kind == "string" else {}
    kind = theirs["type"]
    if kind == "decimal" and shape.kind == "number":
        keys = {keyword: theirs[name] for name, keyword in leaves.NUMBER_KEYWORDS.items() if name in theirs}
        yield from number_doubts(shape, reader, sampler, keys | {"x-finite": not theirs.get("allow_inf_nan")})
        unmet = list(_unmet_digits(_digits_of_numbers(shape), theirs))
    elif ours.get("type") == kind:
        unmet = [name for name in theirs if name not in _DIGITS and not _implied(name, ours, theirs)]
        unmet += [
            *_unmet_digits(ours, theirs),
            *["allow_inf_nan"] * (ours.get("allow_inf_nan", 0) > theirs.get("allow_inf_nan", 0)),
        ]
    else:
        unmet = [] if shape.kind == "string" and theirs == {"type": "bytes", "encoding": "utf8"} else ["type"]
    near = [leaves.limit_of(theirs, name) for name in leaves.BOUNDS if name in theirs and ours.get("type") == kind]
    for name in unmet:
        need = f"be a valid {kind}" if name == "type" else f"be a {kind} with {name}={theirs.get(name, False)}"
        problem = f"must {need} for the reader, which the writer does not promise"
        yield Doubt("format", problem, lambda: chain(sampler.of(shape, near=near), ["NaN"] * ("allow_inf_nan" in ours)))


_DIGITS = ("max_digits", "decimal_places", "allow_inf_nan")


def _digits_of_numbers(shape: Shape) -> Json:
    largest = max(abs(shape.low[0]), abs(shape.high[0]))
    size = {} if largest == math.inf else {"max_digits": len(str(int(largest)))}
    return {"decimal_places": 0, **size} if shape.is_integer else {}


def _unmet_digits(ours: Json, theirs: Json) -> Iterator[str]:
    digits = ours.get("max_digits", math.inf)
    if min(digits, ours.get("decimal_places", math.inf)) > theirs.get("decimal_places", math.inf):
        yield "decimal_places"
    if "max_digits" in theirs:
        whole = digits - ours.get("decimal_places", 0)
        if digits > theirs["max_digits"] or whole > theirs["max_digits"] - theirs.get("decimal_places", 0):
            yield "max_digits"


def _implied(name: str, ours: Json, theirs: Json) -> bool:
    wanted, given = theirs[name], ours.get(name)
    if wanted == given or name.startswith("default_") or name == "preserve_empty_path":
        # A date that was in the future when it was sent need not be when it is read, but that is no change.
        return True
    if name in leaves.BOUNDS:
        return any(_tighter(own, name, ours, theirs) for own in leaves.BOUNDS if own in ours and own[0] == name[0])
    if name == "host_required":
        return not wanted or set(ours.get("allowed_schemes", "?")) <= {"http", "https", "ws", "wss", "ftp"}
    if given is None:
        return False
    if name == "multiple_of":
        return exact(given) % exact(wanted) == 0
    if name in leaves.LENGTHS:
        return bool(given >= wanted if name == "min_length" else given <= wanted)
    if name == "allowed_schemes":
        return set(given) <= set(wanted)
    return name == "tz_constraint" and wanted == "aware" and isinstance(given, int)


def _tighter(own: str, name: str, ours: Json, theirs: Json) -> bool:
    given, wanted = leaves.limit_of(ours, own), leaves.limit_of(theirs, name)
    try:
        if given == wanted:
            return own[1] == "t" or name[1] == "e"
        return bool(given > wanted if name[0] == "g" else given < wanted)
    except TypeError:
        return False
