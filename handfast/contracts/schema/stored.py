"""Writes a model's core schema down as JSON Schema, with `x-` keywords for what the standard cannot say.

Pydantic's own generator lets a model describe itself (`WithJsonSchema`, `json_schema_extra`), and a proof cannot rest
on a description. Here the core schema alone decides the constraints.
"""

from __future__ import annotations

import inspect
import math
import re
from collections.abc import Mapping
from enum import Enum, Flag
from typing import Any

from pydantic import BaseModel
from pydantic_core import SchemaValidator, to_jsonable_python

from handfast.contracts import blobs
from handfast.contracts.schema import leaves
from handfast.contracts.schema.defaults import described_default, examples_of, in_order
from handfast.contracts.schema.fingerprints import UNSURE, attributes_used, digest, fingerprint
from handfast.contracts.schema.leaves import Json
from handfast.contracts.schema.roundtrip import losses, masks, paths_read
from handfast.contracts.schema.sources import from_library

Core = Mapping[str, Any]

_NOTES = ("title", "description", "examples", "deprecated")
_MEANINGS = ("x-names", "x-positions", "x-factory")
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+|:str-\d+")
"""The name of a generic model spells out its arguments, some of them with their address in memory."""
_LISTS = ("list", "set", "frozenset", "deque", "generator")
_DICTS = ("dict", "frozendict", "ordered-dict", "counter")
_CLASSES = ("model", "dataclass", "typed-dict")
_FAITHFUL_SERIALIZERS = ("serialize_url", "serialize_sequence_via_list")
_TEXT_SERIALIZERS = ("ser_ip", "ser_path", "encode_str", "_serialize")
_NEVER_NONE = (*leaves.FORMATS, *_LISTS, *_DICTS, *_CLASSES, "bool", "enum", "tuple")


def schemas_of(model: type[BaseModel]) -> tuple[Json, Json]:
    """What a model emits and what it accepts."""
    pair = [_Describer().document(model, writing) for writing in (True, False)]
    if losses(model):
        return pair[0], pair[1]
    marks = {"x-model": digest(without_meanings(pair))}
    if (whole := digest(pair)) != marks["x-model"]:
        marks["x-meanings"] = whole
    return pair[0] | marks, pair[1] | marks


def of_one_model(emits: Json, accepts: Json) -> bool:
    """Whether both come from one model, and neither has been edited since."""
    meanings = {schema["x-meanings"] for schema in (emits, accepts) if "x-meanings" in schema}
    return len(meanings) < 2 and of_one_structure(emits, accepts)


def of_one_structure(emits: Json, accepts: Json) -> bool:
    """Whether both come from models that accept the same messages, though they may give them different meanings."""
    if "x-model" not in emits or emits["x-model"] != accepts.get("x-model"):
        return False
    marks = ("x-model", "x-meanings")
    pair = [{key: value for key, value in schema.items() if key not in marks} for schema in (emits, accepts)]
    return bool(emits["x-model"] == digest(without_meanings(pair)))


def without_meanings(node: Any) -> Any:
    """Return a schema as release 0.2 wrote it, without the keywords that say what its values mean.

    Every hash that is stored is taken of this form, so that the old and the new schema of one model have the same.
    """
    if not isinstance(node, dict):
        return [without_meanings(item) for item in node] if isinstance(node, list) else node
    kept = {}
    for key, value in node.items():
        if key in ("properties", "$defs", "x-withheld"):
            kept[key] = {name: without_meanings(inner) for name, inner in value.items()}
        elif key not in _MEANINGS:
            kept[key] = value if key in ("default", "const", "enum", "examples") else without_meanings(value)
    return kept


class _Describer:
    def __init__(self) -> None:
        self.cores: dict[str, Core] = {}
        self.names: dict[tuple[str, bool], str] = {}
        self.definitions: dict[str, Json] = {}
        self.uses: dict[str, int] = {}
        self.classes: list[type | None] = []
        """These are the classes whose fields are being described, with the innermost last."""

    def document(self, model: type[BaseModel], writing: bool) -> Json:
        root = self.node(model.__pydantic_core_schema__, {}, writing)
        name = root.get("$ref", "").rpartition("/")[2]
        if self.uses.get(name) == 1 and len(root) == 1:
            root = self.definitions.pop(name)
        definitions = {"$defs": dict(sorted(self.definitions.items()))} if self.definitions else {}
        return {**definitions, **root, "x-pydantic": 1}

    def node(self, core: Core, config: Core, writing: bool) -> Json:
        if "ref" not in core:
            return self._written(core, config, writing)
        key = (core["ref"] + _settings(core, config), writing)
        if key not in self.names:
            stem = name = re.sub(r"\W", "_", re.sub(r":\d+|[\w.<>]+\.", "", _ADDRESS.sub("", core["ref"])))
            while name in self.uses:
                name = f"{stem}_{len(self.uses)}" if name == stem else f"{name}_"
            self.names[key], self.uses[name] = name, 0
            self.definitions[name] = self._written(core, config, writing)
        self.uses[self.names[key]] += 1
        return {"$ref": f"#/$defs/{self.names[key]}"}

    def _written(self, core: Core, config: Core, writing: bool) -> Json:
        if blobs.is_core_of_a_blob(core):  # Its code is handfast's own, and so is no part of the contract.
            return {**self.node(blobs.reference(), {}, writing), "x-blob": True}
        if masks(core) or masks(core.get("lax_schema", {})):
            return self._secret(core, config, writing)
        serializer = core.get("serialization")
        function = serializer.get("function") if serializer else None
        built_in = getattr(function, "__name__", "") if from_library(function) else ""
        if not serializer or built_in in _FAITHFUL_SERIALIZERS or serializer["type"].startswith("include-exclude"):
            return self._typed(core, config, writing)
        mark = {"x-serializer": fingerprint(function or serializer["type"])}
        if not writing:
            return {**self._typed(core, config, writing), **mark}
        if built_in in _TEXT_SERIALIZERS or serializer["type"] in ("to-string", "format"):
            node: Json = {"type": "string"}
        else:
            node = self.node(serializer.get("return_schema", {"type": "any"}), config, writing)
        read_back = self._typed(core, config, False)
        if "unless-none" in serializer.get("when_used", "") and core["type"] in ("nullable", "any", "default", "union"):
            node = {"anyOf": [node, {"type": "null"}]}
        node = {"allOf": [node]} if "x-validators" in node else node
        return {**node, **mark, "x-revalidated": read_back}

    def _secret(self, core: Core, config: Core, writing: bool) -> Json:
        if writing:
            return {"type": "string", "format": "password", "enum": ["**********", ""], "x-secret": True}
        core = core.get("lax_schema", core)
        core = core.get("json_schema", core)
        return {"format": "password", **self.node(core.get("schema", {"type": "any"}), config, writing)}

    def _typed(self, core: Core, config: Core, writing: bool) -> Json:
        kind = core["type"]
        node = self._scalar(core, config, writing)
        if node is not None:
            return {**node, "x-strict": True} if core.get("strict", config.get("strict")) and node else node
        if kind in _CLASSES:
            return self._class(core, core.get("config", config), writing)
        if kind.startswith("function-"):
            return self._validated(core, config, writing)
        if kind in ("nullable", "union", "tagged-union"):
            return self._union(core, config, writing)
        if kind in _DICTS:
            return self._mapping(core, config, writing)
        if kind in (*_LISTS, "tuple", "named-tuple"):
            return self._array(core, config, writing)
        return self._wrapper(core, config, writing)

    def _scalar(self, core: Core, config: Core, writing: bool) -> Json | None:
        kind = core["type"]
        if kind in ("int", "float"):
            return leaves.number(core, config, writing)
        if kind == "str":
            return leaves.text(core, config)
        if kind in leaves.FORMATS:
            node = leaves.formatted(core, config, writing)
            return (
                {**node, "x-revalidated": self._typed(core, config, False)}
                if writing and "x-serializer" in node
                else node
            )
        if kind in ("literal", "enum"):
            return _choices(core)
        simple: dict[str, Json] = {"any": {}, "none": {"type": "null"}, "bool": {"type": "boolean"}}
        return simple.get(kind)

    def _wrapper(self, core: Core, config: Core, writing: bool) -> Json:
        kind = core["type"]
        if kind == "definitions":
            self.cores |= {definition["ref"]: definition for definition in core["definitions"]}
        if kind == "definition-ref":
            return self.node(self.cores[core["schema_ref"]], config, writing)
        if kind == "default" and core.get("on_error", "raise") != "raise":
            return {**self.node(core["schema"], config, writing), "x-open": True}
        if kind in ("definitions", "default", "custom-error", "missing-sentinel") and "schema" in core:
            return self.node(core["schema"], config, writing)
        if kind == "json-or-python":
            return self.node(core["json_schema"], config, writing)
        if kind == "lax-or-strict":
            strict = core.get("strict", config.get("strict"))
            return self.node(core["strict_schema" if strict else "lax_schema"], config, writing)
        if kind == "json" and writing:
            return self.node(core.get("schema", {"type": "any"}), config, writing)
        parts = [
            self.node(part, config, False) for part in core.get("steps", [core["schema"]] if "schema" in core else [])
        ]
        bare = without_meanings(parts)
        code = digest([kind, bare, fingerprint(core.get("cls"))])
        unsure = UNSURE if "$ref" in str(bare) or f"'{UNSURE}" in str(bare) else ""
        first = {"allOf": parts[:1]} if kind == "chain" and not writing else {}
        return {**first, "x-validators": [{"mode": "plain", "code": unsure + code}]}

    def _validated(self, core: Core, config: Core, writing: bool) -> Json:
        function, mode = core["function"]["function"], core["type"].removeprefix("function-")
        inner = core.get("schema", {"type": "any"})
        node = self.node(inner, config, writing)
        if from_library(function) and inner["type"] in ("url", "multi-host-url"):
            return node
        entry: Json = {"mode": mode, "code": fingerprint(function)}
        if core["function"]["type"] == "with-info" and _looks_around(function):
            entry["siblings"] = True
        if mode == "after" and "properties" in node and (used := attributes_used(function, 0)) is not None:
            keys = {field.get("x-field", key): key for key, field in node["properties"].items()}
            if used <= keys.keys() and not any(node["properties"][keys[name]].get("x-computed") for name in used):
                entry["fields"] = sorted(used)
        if core.get("json_schema_input_schema", {"type": "any"})["type"] == "any":
            return _with_validator(node, entry)
        # What the validator says it takes is what a person's JSON is checked against.
        declared = {
            **self.node(core["json_schema_input_schema"], config, False),
            "x-then": self.node(inner, config, False),
        }
        reading = _with_validator(declared, entry)
        return {**_with_validator(node, entry), "x-revalidated": reading} if writing else reading

    def _union(self, core: Core, config: Core, writing: bool) -> Json:
        if core["type"] == "nullable":
            inner = self.node(core["schema"], config, writing)
            return {"anyOf": [*(inner["anyOf"] if inner.keys() == {"anyOf"} else [inner]), {"type": "null"}]}
        choices = core["choices"].values() if isinstance(core["choices"], dict) else core["choices"]
        nodes = [self.node(choice[0] if isinstance(choice, tuple) else choice, config, writing) for choice in choices]
        bare = without_meanings(nodes)
        node: Json = {"anyOf": [member for index, member in enumerate(nodes) if bare[index] not in bare[:index]]}
        tag = core.get("discriminator")
        if callable(tag):
            code = fingerprint((tag, list(core["choices"])))
            return _with_validator(node, {"mode": "before", "code": code})
        if tag is not None:
            node["x-tag"] = [[tag]] if isinstance(tag, str) else tag if isinstance(tag[0], list) else [tag]
        return node

    def _array(self, core: Core, config: Core, writing: bool) -> Json:
        node: Json = {"type": "array"}
        if core["type"] in _LISTS:
            node["items"] = self.node(core.get("items_schema", {"type": "any"}), config, writing)
        else:
            parts = core.get("items_schema") or [field["schema"] for field in core.get("fields", ())]
            items = [self.node(part, config, writing) for part in parts]
            if (rest := core.get("variadic_item_index")) is None:
                node["maxItems"] = len(items)
            elif rest == len(items) - 1:
                node["items"] = items.pop()
            else:
                return _with_validator(node, {"mode": "after", "code": UNSURE})
            if items:
                node["prefixItems"] = items
                node["minItems"] = sum(writing or part["type"] != "default" for part in parts[: len(items)])
        if core["type"] == "named-tuple":
            node["x-positions"] = [field["name"] for field in core["fields"]]
        if core["type"] == "generator":
            node["x-open"] = True
        if core["type"] in ("set", "frozenset"):
            node |= {"uniqueItems": True, "x-set": True}
        if "min_length" in core:
            node["minItems"] = max(core["min_length"], node.get("minItems", 0))
        if "max_length" in core:
            node["maxItems"] = min(core["max_length"], node.get("maxItems", math.inf))
        return node

    def _mapping(self, core: Core, config: Core, writing: bool) -> Json:
        keys = self.node(core.get("keys_schema", {"type": "any"}), config, writing)
        values = self.node(core.get("values_schema", {"type": "any"}), config, writing)
        node: Json = {"type": "object", "additionalProperties": values or True}
        target = self.definitions.get(keys.get("$ref", "").rpartition("/")[2], keys)
        if keys and keys != {"type": "string"}:
            node["propertyNames" if target.get("type") == "string" or "x-core" in target else "x-keys"] = keys
        sizes = {"min_length": "minProperties", "max_length": "maxProperties"}
        return node | {keyword: core[name] for name, keyword in sizes.items() if name in core}

    def _class(self, core: Core, config: Core, writing: bool) -> Json:
        cls = core.get("cls")
        inner = core if core["type"] == "typed-dict" else core["schema"]
        befores = []
        while not core.get("root_model") and inner["type"].startswith("function-"):
            mode = inner["type"].removeprefix("function-")
            befores.append({"mode": mode, "code": fingerprint(inner["function"]["function"])})
            inner = inner["schema"]
        self.classes.append(cls)
        node = self.node(inner, config, writing) if core.get("root_model") else self._fields(inner, config, writing)
        self.classes.pop()
        for entry in reversed(befores):
            node = _with_validator(node, entry)
        hooks = {"__init__": core.get("custom_init"), "__post_init__": core.get("post_init") is True}
        for name in [name for name, present in hooks.items() if present] + [core.get("post_init")]:
            if (
                isinstance(name, str)
                and getattr(hook := getattr(cls, name), "__name__", "") != "init_private_attributes"
            ):
                mode = "before" if name == "__init__" else "after"
                node = _with_validator(node, {"mode": mode, "code": fingerprint(inspect.unwrap(hook))})
        doc = vars(cls).get("__doc__") if cls and core["type"] == "model" else None
        title = {"title": _ADDRESS.sub("", config.get("title") or cls.__name__)} if cls else {}
        return {**node, **title, **({"description": inspect.cleandoc(doc)} if doc else {})}

    def _fields(self, core: Core, config: Core, writing: bool) -> Json:
        fields = core["fields"] if isinstance(core["fields"], dict) else {item["name"]: item for item in core["fields"]}
        node: Json = {"type": "object", "properties": {}, "required": []}
        for name, field in fields.items():
            if not writing and field.get("init") is False:
                continue
            key, described = self._field(name, field, config, writing)
            if writing and (field.get("serialization_exclude") or field.get("init_only")):
                node.setdefault("x-withheld", {})[key] = described
                continue
            if key in node["properties"]:
                key, described = f"{key} ({name})", {**described, "x-reads": paths_read(name, field, config)}
            node["properties"][key] = described
            if _is_required(field, core.get("total", True), writing):
                node["required"].append(key)
        for field in core.get("computed_fields", ()) if writing else ():
            key = field.get("alias") or field["property_name"]
            node["properties"][key] = {**self.node(field["return_schema"], config, writing), "x-computed": True}
            node["required"] += [] if field.get("serialization_exclude_if") else [key]
        extra = core.get("extra_behavior") or config.get("extra_fields_behavior")
        if extra in ("allow", "forbid"):
            rest = self.node(core.get("extras_schema", {"type": "any"}), config, writing)
            node["additionalProperties"] = extra == "allow" and (rest or True)
        if (
            "extras_keys_schema" in core
            and not writing
            and self.node(core["extras_keys_schema"], {}, False) != {"type": "string"}
        ):
            node = _with_validator(node, {"mode": "after", "code": UNSURE})
        return {key: value for key, value in node.items() if value != []}

    def _field(self, name: str, field: Core, config: Core, writing: bool) -> tuple[str, Json]:
        paths, core = paths_read(name, field, config), field["schema"]
        first = next((str(path[0]) for path in paths if len(path) == 1), name)
        key = (field.get("serialization_alias") or name) if writing else first
        node = dict(self.node(core, config, writing))
        notes = field.get("metadata", {}).get("pydantic_js_updates", {})
        node |= {note: to_jsonable_python(notes[note]) for note in _NOTES if note in notes}
        node |= examples_of(self.classes[-1], name)
        marks = {
            "x-field": key != name and name,
            "x-reads": not writing and paths != [[key]] and paths,
            "x-excluded": not writing and field.get("serialization_exclude"),
            "x-one-way": writing and [key] not in paths,
        }
        if core["type"] == "default":
            node |= described_default(core, self.classes[-1], name, may_be_left_out=not _is_required(field, True, True))
            marks["x-stray-default"] = writing and "default" in core and "default" in node and _strays(core, config)
        return key, node | {mark: value for mark, value in marks.items() if value}


def _looks_around(function: Any) -> bool:
    used = set() if from_library(function) else attributes_used(function, -1)
    return used is None or not used.isdisjoint({"data", "field_name"})


def _settings(core: Core, config: Core) -> str:
    """The settings of the surrounding model that change what a shared definition means."""
    while core["type"].startswith("function-") and "schema" in core:
        core = core["schema"]
    if core["type"] in _CLASSES:
        return ""
    words = ("strict",) if core["type"] == "enum" else ("strict", "str_", "allow_", "regex_", "ser_", "val_", "coerce_")
    return str(sorted(item for item in config.items() if item[0].startswith(words)))


def _with_validator(node: Json, entry: Json) -> Json:
    return {**node, "x-validators": [*node.get("x-validators", ()), entry]}


def _choices(core: Core) -> Json:
    members = core["members"] if core["type"] == "enum" else core["expected"]
    values = [to_jsonable_python(in_order(one.value) if isinstance(one, Enum) else one) for one in members]
    node: Json = {"const": values[0]} if len(values) == 1 and core["type"] == "literal" else {"enum": values}
    names = {str: "string", int: "integer", float: "number", bool: "boolean"}
    if len(kinds := {type(value) for value in values}) == 1 and (name := names.get(kinds.pop())):
        node["type"] = name
    if any(isinstance(member, Enum) for member in members):
        node["x-names"] = _names_of(members)
    if core["type"] == "enum":
        node |= {"title": core["cls"].__name__, "x-enum": core.get("sub_type", "object")}
        if not from_library(core["cls"]._missing_):
            node["x-open"] = True
        if issubclass(core["cls"], Flag):
            return {"type": "integer", "x-validators": [{"mode": "after", "code": fingerprint(core["cls"])}]}
    return node


def _names_of(members: list[Any]) -> list[list[str]]:
    """Return the names of each value of an enum or a literal. A member has several if it has aliases."""
    names: dict[int, list[str]] = {}
    for cls in {type(member) for member in members if isinstance(member, Enum)}:
        for name, member in cls.__members__.items():
            names.setdefault(id(member), []).append(name)
    return [names.get(id(member), []) for member in members]


def _is_required(field: Core, total: bool, writing: bool) -> bool:
    has_default = field["schema"]["type"] == "default"
    declared = field.get("required", total) if field["type"] == "typed-dict-field" else True
    if not writing:
        return bool(declared) and not has_default
    inner = field["schema"]["schema"] if has_default else field["schema"]
    choices = [inner, *(inner["choices"] if inner["type"] == "union" else ()), inner.get("schema", inner)]
    may_be_missing = any(isinstance(choice, dict) and choice["type"] == "missing-sentinel" for choice in choices)
    return bool(declared or has_default) and not field.get("serialization_exclude_if") and not may_be_missing


def _strays(core: Core, config: Core) -> bool:
    """Whether a default is outside its own field's type, which Pydantic does not check."""
    inner, default = core["schema"], core["default"]
    if core.get("validate_default", config.get("validate_default")) or "serialization" in inner:
        return False
    if inner["type"] == "nullable" and default is not None:
        inner = inner["schema"]
    if inner["type"] in ("int", "float", "str", "literal"):
        return not SchemaValidator(inner).isinstance_python(default)
    too_short = isinstance(default, list | dict | set | tuple) and len(default) < inner.get("min_length", 0)
    return too_short or (default is None and inner["type"] in _NEVER_NONE)
