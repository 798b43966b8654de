"""This module ends a route of edits so that each number which was scaled on the way has the reader's own type.

`Scale` names no types. It computes exactly, and only the reader's schema says whether the result must be an int, a
float or a Decimal. Pydantic would round a number for a float field without a word, so the route converts it.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from handfast.contracts.schema.json_schema import Schema, resolve
from handfast.contracts.versions import edits
from handfast.contracts.versions.edits import EACH, Edit, Kind, Path

_NUMBERS: dict[str, Kind] = {"integer": "int", "number": "float", "decimal": "Decimal"}


def for_reader(route: Sequence[Edit], accepts: Schema) -> list[Edit]:
    scaled: list[Path] = []
    for edit in route:
        scaled = [moved for path in scaled if (moved := _after(edit, path))]
        if isinstance(edit, edits.Multiply) and edit.path not in scaled:
            scaled.append(edit.path)
    return [*route, *(edits.Settle(path, kinds) for path in scaled if (kinds := _kinds_at(accepts, path)))]


def _after(edit: Edit, path: Path) -> Path | None:
    """Return where a scaled number is after an edit, or None if it is gone or is no longer a number."""
    match edit:
        case edits.Relocate() if _is_under(path, edit.source):
            return edit.path + path[len(edit.source) :]
        case edits.Drop() if _is_under(path, edit.path):
            return None
        case edits.Evaluate() if any(_is_under(path, (*edit.path, name)) for name, _ in edit.fields):
            return None
        case edits.Cast(new="list") if _is_under(path, edit.path):
            return (*edit.path, EACH, *path[len(edit.path) :])
        case edits.Cast(old="list") if _is_under(path, (*edit.path, EACH)):
            return edit.path + path[len(edit.path) + 1 :]
        case edits.Cast(new="str" | "bool") if path == edit.path:
            return None
    return path


def _is_under(path: Path, outer: Path) -> bool:
    return path[: len(outer)] == outer


def _kinds_at(root: Schema, path: Path) -> tuple[Kind, ...]:
    nodes = list(_options([root], root))
    for key in path:
        nodes = list(_options([inner for node in nodes for inner in _inside(node, key)], root))
    names = {"decimal" if node.get("format") == "decimal" else str(node.get("type")) for node in nodes}
    return tuple(kind for name, kind in _NUMBERS.items() if name in names)


def _inside(node: Schema, key: str) -> list[Any]:
    if key == EACH:
        return [*node.get("prefixItems", ()), node.get("items")]
    fields = node.get("properties", {})
    aliased = [field for field in fields.values() if isinstance(field, dict) and [key] in field.get("x-reads", ())]
    return [fields[key]] if key in fields else aliased or [node.get("additionalProperties")]


def _options(nodes: list[Any], root: Schema) -> Iterator[Schema]:
    """Yield the members of unions, with their references followed. A Decimal is one member, though it has two forms."""
    seen = set()
    for node in nodes:
        if not isinstance(node, dict) or id(node := resolve(node, root)) in seen:
            continue
        seen.add(id(node))
        members = [*node.get("anyOf", ()), *node.get("oneOf", ()), *node.get("allOf", ())]
        if node.get("format") != "decimal" and members:
            nodes += members
        if isinstance(node.get("type"), list):
            yield from ({**node, "type": kind} for kind in node["type"])
        else:
            yield node
