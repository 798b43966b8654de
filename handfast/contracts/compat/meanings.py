"""This module finds the values that a reader accepts, and takes to mean something else than the writer did.

That happens when the writer leaves a value out and the two have different defaults, and when a name has moved: an
enum's member to another value, a named tuple's field to another position, or a model's field to another key.
"""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from handfast.contracts.compat.nodes import Node
from handfast.contracts.compat.results import MOVED, OMITTED, Doubt
from handfast.contracts.compat.shapes import Shape
from handfast.contracts.schema import leaves
from handfast.contracts.schema.budget import spend

_BLANK: tuple[Any, ...] = (None, [], {})
"""These defaults say no more than that there is no value."""


class _Default(NamedTuple):
    value: Any
    is_known: bool = True
    """If not, the value is a name for the function that makes the default."""
    is_made: bool = False
    """It comes from a default factory, of which a schema from before release 0.3 has no record."""

    def __str__(self) -> str:
        return json.dumps(self.value, ensure_ascii=False)[:60] if self.is_known else "what its default factory makes"


def omitted_value(shape: Shape, paths: list[list[Any]], field: Node) -> Iterator[Doubt]:
    """Check an optional field of the reader's that the writer has too, and does not always send."""
    if not (sent := _counterpart(shape, paths)):
        return
    key, own = sent
    meant, taken = _default_of(own), _default_of(field)
    if meant and taken:
        if not _are_equal(meant, taken, field):
            problem = f"may be left out by the writer to mean {meant}, and the reader then takes {taken}"
            yield Doubt(OMITTED, problem, path=(key,), lossy=meant.is_known and taken.is_known)
    elif meant and _says_something(meant) and field.document.pydantic:
        problem = f"may be left out by the writer to mean {meant}, and the reader does not have that default"
        yield Doubt(OMITTED, problem, path=(key,), lossy=True)
    elif taken and _says_something(taken) and own.document.pydantic:
        problem = f"may be left out by the writer to mean that it has no value, and the reader then takes {taken}"
        yield Doubt(OMITTED, problem, path=(key,), lossy=True)


def keeps_its_meaning(shape: Shape, paths: list[list[Any]], field: Node) -> bool:
    """Whether the writer leaves this field out only when it has the default that the reader has too."""
    sent = _counterpart(shape, paths)
    meant, taken = _default_of(sent[1]) if sent else None, _default_of(field)
    return bool(meant and taken and _are_equal(meant, taken, field))


def _counterpart(shape: Shape, paths: list[list[Any]]) -> tuple[str, Node] | None:
    """Return the key and the writer's own field for a value that the reader looks for at these paths."""
    holders = [part for part in shape.parts if part.document.closed]
    if shape.is_closed:  # A model serializer has declared the keys that it sends, and the model has the defaults.
        read_back = [model for part in holders if (model := part.child("x-revalidated"))]
        holders = [*(model.target or model for model in read_back), *holders]
    keys = [path[0] for path in paths if len(path) == 1]
    return next(((key, one.properties[key]) for key in keys for one in holders if key in one.properties), None)


def _default_of(field: Node) -> _Default | None:
    if "default" in field.keys:
        return _Default(field.keys["default"])
    if (made := field.keys.get("x-factory")) is None:
        return None
    return _Default(made[0], is_made=True) if isinstance(made, list) else _Default(made, is_known=False, is_made=True)


def _says_something(default: _Default) -> bool:
    return not default.is_made and default.value not in _BLANK


def _are_equal(meant: _Default, taken: _Default, field: Node) -> bool:
    if meant.is_known != taken.is_known:
        return False
    if _is_same(meant.value, taken.value):
        return True
    for node in (field, *field.children("anyOf")):  # One Decimal or time has several spellings.
        if "x-core" in node.keys and all(leaves.reads(node.keys, one.value) for one in (meant, taken)):
            return bool(leaves.read(node.keys, meant.value) == leaves.read(node.keys, taken.value))
    return False


def _is_same(one: Any, other: Any) -> bool:
    return bool(one == other) and isinstance(one, bool) == isinstance(other, bool)


def moved_members(shape: Shape, reader: Node) -> Iterator[Doubt]:
    """Check that the enum member which the writer sends as this shape's one value is read as the same member."""
    value = shape.only[0]
    key = (isinstance(value, bool), value)
    for part in shape.parts if (read_as := reader.names.get(key, [])) else ():
        if not (sent_as := part.names.get(key)) or sent_as == read_as:
            continue
        spend((len(part.names) + len(reader.names)) // 40)
        ours, theirs = ([name for names in node.names.values() for name in names] for node in (part, reader))
        if _has_moved(sent_as, read_as, ours, theirs):
            problem = f"is {json.dumps(value)} for the writer's {sent_as[0]}, which the reader takes for {read_as[0]}"
            yield Doubt(MOVED, problem, lossy=True)


def _has_moved(sent_as: list[str], read_as: list[str], ours: list[str], theirs: list[str]) -> bool:
    """Whether two sides name one thing differently, and one of the names means something else to the other side.

    If neither name is known to the other side, the thing has only been renamed.
    """
    sent, read, known_to_writer, known_to_reader = (
        {name.casefold() for name in names} for names in (sent_as, read_as, ours, theirs)
    )
    return bool(sent and read and not sent & read and (sent & known_to_reader or read & known_to_writer))


def moved_positions(shape: Shape, reader: Node) -> Iterator[Doubt]:
    """Check that the fields of a named tuple, which travels as a list, are read from where they are written."""
    theirs = reader.keys.get("x-positions", [])
    for ours in shape.all("x-positions"):
        for sent_as, read_as in zip(ours, theirs, strict=False):
            if _has_moved([sent_as], [read_as], ours, theirs):
                yield Doubt(MOVED, f"has the writer's {sent_as} where the reader looks for {read_as}", lossy=True)


def moved_fields(shape: Shape, reader: Node) -> Iterator[Doubt]:
    """Check that two fields have not exchanged their aliases."""
    theirs = {key: field.keys.get("x-field", key) for key, field in reader.properties.items()}
    for part in shape.parts if reader.document.pydantic else ():
        ours = {key: field.keys.get("x-field", key) for key, field in part.properties.items()}
        for key in ours if part.document.pydantic else ():
            sent_as, read_as = ours[key], theirs.get(key, ours[key])
            if sent_as != read_as and sent_as in theirs.values() and read_as in ours.values():
                problem = f"holds the writer's field {sent_as}, and the reader takes it for its field {read_as}"
                yield Doubt(MOVED, problem, path=(key,), lossy=True)
