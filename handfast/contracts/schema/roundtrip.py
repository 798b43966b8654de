"""Finds the fields of a model that do not survive being written as JSON and read back."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import BaseModel

from handfast.contracts.schema.sources import is_third_party

_HAVE_FIELDS = ("model-fields", "dataclass-args", "typed-dict")
_NOT_SCHEMAS = frozenset({"metadata", "serialization", "default", "config", "expected", "members"})


def losses(model: type[BaseModel]) -> list[str]:
    """One sentence, with its fix, for each field whose value would be masked or would not be found again."""
    return list(dict.fromkeys(_walk(model.__pydantic_core_schema__, model.__name__, {"home": model.__module__})))


def _walk(node: Any, place: str, config: Mapping[str, Any]) -> Iterator[str]:
    if isinstance(node, list | tuple):
        for item in node:
            yield from _walk(item, place, config)
    if not isinstance(node, dict):
        return
    if masks(node):
        yield f"{place} is a secret, which is sent as asterisks. Send a reference to the secret instead."
        return
    if node.get("type") in ("model", "dataclass", "typed-dict") and "cls" in node:
        is_foreign = is_third_party(node["cls"].__module__, config["home"])
        place, config = node["cls"].__name__, {**node.get("config", config), "home": config["home"]}
        config["is_foreign"] = is_foreign
    if (node.get("extra_behavior") or config.get("extra_fields_behavior")) == "forbid" and "type" in node:
        for field in node.get("computed_fields", ()):
            yield (
                f"{place}.{field['property_name']} is computed and written, and then refused as an unknown key. "
                'Drop extra="forbid", or make it a plain property.'
            )
    if loss := _always_lost(node, config):
        yield f"{place} {loss}"
    if str(node.get("type")).startswith("function-") or ("type" in node and "serialization" in node):
        config = {name: value for name, value in config.items() if not name.startswith("ser_json")}  # Code decides.
    for key, value in node.items():
        if key == "fields" and node.get("type") in _HAVE_FIELDS:
            fields = value.items() if isinstance(value, dict) else [(field["name"], field) for field in value]
            for name, field in fields:
                yield from _field(name, field, f"{place}.{name}", config)
        elif key not in _NOT_SCHEMAS or "type" not in node:
            yield from _walk(value, place, config)


def _always_lost(node: dict[str, Any], config: Mapping[str, Any]) -> str | None:
    """Say why one part of a schema cannot arrive as it was sent, whatever its value is."""
    kind = None if "serialization" in node else node.get("type")
    if kind == "bytes" and (form := config.get("ser_json_bytes", "utf8")) not in ("utf8", config.get("val_json_bytes")):
        return f'is written as {form} and not read as that. Drop ser_json_bytes, or add val_json_bytes="{form}".'
    if kind == "timedelta" and config.get("ser_json_temporal") == "milliseconds":
        return "is written in milliseconds and read in seconds. Drop ser_json_temporal."
    # Nobody can change an installed package's union. Sending its second twin is refused, and its other members work.
    if kind == "union" and not config.get("is_foreign") and (twins := _twins(node["choices"])):
        return (
            f"cannot tell {twins[0]} from {twins[1]}, so the second would arrive as the first. "
            "Give each a Literal field with a value of its own."
        )
    return None


def _twins(choices: list[Any]) -> tuple[str, str] | None:
    """Return the names of two models in a union that have the same fields, and no code to tell them apart."""
    seen: list[tuple[str, Any]] = []
    for choice in choices:
        member = choice[0] if isinstance(choice, tuple) else choice
        if member["type"] != "model" or member.get("custom_init") or member.get("post_init"):
            continue
        settings = {name: value for name, value in member.get("config", {}).items() if name != "title"}
        shape = member["schema"].get("fields"), settings
        if shape[0] is not None and (twin := next((name for name, other in seen if other == shape), None)):
            return twin, member["cls"].__name__
        seen.append((member["cls"].__name__, shape))
    return None


def _field(name: str, field: dict[str, Any], place: str, config: Mapping[str, Any]) -> Iterator[str]:
    if field.get("serialization_exclude") or field.get("init_only"):
        if field["schema"]["type"] != "default" and field.get("required", True):
            yield f"{place} is required but excluded from the JSON. Give it a default, or drop exclude=True."
        return
    written = field.get("serialization_alias") or name
    if [written] not in paths_read(name, field, config):
        yield f"{place} is written as {written!r} but not read from there. Use alias=, which works both ways."
    yield from _walk(field["schema"], place, config)


def paths_read(name: str, field: Mapping[str, Any], config: Mapping[str, Any]) -> list[list[str | int]]:
    """Where Pydantic looks for a field of a core schema, in order."""
    alias = field.get("validation_alias")
    if alias is None or not config.get("validate_by_alias", True):
        return [[name]]
    paths: Any = [[alias]] if isinstance(alias, str) else alias if isinstance(alias[0], list) else [alias]
    return [*paths, [name]] if config.get("validate_by_name") else list(paths)


def masks(node: Mapping[str, Any]) -> bool:
    serialization = node.get("serialization")
    function = serialization.get("function") if isinstance(serialization, dict) else None
    return getattr(function, "__name__", "") in ("_serialize_secret", "_serialize_secret_field")
