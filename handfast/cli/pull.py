"""`handfast pull`: Pydantic models from the registry, so that teams need no shared package."""

from __future__ import annotations

import json
import re
import warnings
from collections.abc import Iterator
from typing import Any

from handfast.cli.files import File, write_text
from handfast.contracts.contract import EventSpec
from handfast.contracts.exceptions import UsageError, missing_extra
from handfast.contracts.schema.json_schema import Schema, is_blob, resolve
from handfast.contracts.versions.changes import Add, Compute, MapValues, Move, Remove, Rename, Retype, Scale, as_code
from handfast.coordinator.mesh import Mesh
from handfast.registry.losses import alters_values, between

_HEADER = "# Written by `handfast pull`. It is yours to edit: keep only the fields that you use."
# A reader gains nothing from refusing more than its types do, and each rule would hold the writer back.
_KEPT = {"type", "properties", "required", "items", "prefixItems", "anyOf", "oneOf", "enum", "const", "$ref"}
_KEPT |= {"format", "description", "additionalProperties"}
_TYPED_FORMATS = {"date-time", "date", "time", "duration", "uuid", "decimal", "binary"}


async def pull(*types: str, output: File = "-") -> None:
    """Write Pydantic models of event types, as their owners write them now.

    Args:
        types: Event types, each with @VERSION for another version than the newest.
        output: The Python file to write. By default, standard output.
    """
    if not types:
        raise UsageError("name the event types to pull. `handfast versions` lists them.")
    specs = []
    async with Mesh() as mesh:
        for name, _, version in (wanted.partition("@") for wanted in dict.fromkeys(types)):
            if version and not re.fullmatch("v?[0-9]{1,9}", version):
                raise UsageError(f"{version!r} is not a version. Write {name}@2.")
            spec = await mesh.model_of(name, int(version.lstrip("v")) if version else None)
            specs.append(spec.but(changes=mesh.registry.catalog.lineages[name].hops_up_to(spec.version)))
    write_text(output, source_of(specs), ours=_HEADER)


def source_of(specs: list[EventSpec]) -> str:
    try:
        import datamodel_code_generator as generator
    except ImportError:
        raise UsageError(missing_extra("`pull`", "pull")) from None

    definitions: Schema = {}
    events, encodings = {}, dict[str, str]()
    for spec in specs:
        top = resolve(spec.emits, spec.emits)
        names = {name: _free(name, definitions) for name in spec.emits.get("$defs", {})}
        definitions |= dict.fromkeys(names.values())
        own = names.get(spec.emits.get("$ref", "").rpartition("/")[2]) or _free(
            top.get("title") or spec.name, definitions
        )
        definitions |= {names[name]: _plain(node, names) for name, node in spec.emits.get("$defs", {}).items()}
        definitions[own], events[own] = _plain(top, names), spec
        for name, node in [(own, top), *((names[name], node) for name, node in spec.emits.get("$defs", {}).items())]:
            if (form := next(_encodings(node.get("properties", {})), "utf8")) != "utf8":
                encodings[name] = form
    if has_blobs := "#/$defs/Blob'" in str(definitions):  # The generator needs a class, which is then taken out.
        definitions["Blob"] = {"type": "object", "properties": {"name": {"type": "string"}}}
    warnings.filterwarnings("ignore", category=FutureWarning)  # About its choice of formatters, which is ours to make.
    source = generator.generate(
        json.dumps({"$defs": definitions}),
        input_file_type=generator.InputFileType.JsonSchema,
        output_model_type=generator.DataModelType.PydanticV2BaseModel,
        target_python_version=generator.PythonVersion.PY_311,
        enum_field_as_literal=generator.LiteralType.All,
        output_datetime_class=generator.DatetimeClassType.Datetime,
        custom_file_header=_HEADER,
        strict_nullable=True,
        allow_remote_refs=False,
        skip_root_model=True,
        collapse_root_models=True,
        use_schema_description=True,
        use_double_quotes=True,
        formatters=[generator.Formatter.BLACK, generator.Formatter.ISORT],
    )
    assert isinstance(source, str)
    source = re.sub(r"^class Blob\(BaseModel\):\n(    .*\n)*\n*", "", source, flags=re.MULTILINE)
    imported = {"Event", "Blob"} if has_blobs else {"Event"}
    for name, spec in events.items():
        bases = f'Event, name="{spec.name}", version={spec.version}'
        if alters_values(changes := between(spec.changes, 1, spec.version)):  # No schema shows what they mean.
            bases += f", {as_code(spec.changes)}"
            imported |= {type(change).__name__ for change in changes}
        head = f"class {name}({bases})".replace("\\", r"\\")
        source, count = re.subn(rf"^class {name}\(BaseModel\)", head, source, flags=re.MULTILINE)
        if count != 1:
            raise UsageError(f"{spec.type} cannot be written as a model. `handfast export` has its schema.")
    for name, form in encodings.items():
        settings = f'ser_json_bytes="{form}", val_json_bytes="{form}"'
        source = re.sub(rf"^(class {name}\(.*)\):", rf"\1, {settings}):", source, flags=re.MULTILINE)
    source = re.sub(
        r"^from pydantic import .*\n",
        rf"\g<0>\nfrom handfast import {', '.join(sorted(imported))}\n",
        source,
        flags=re.MULTILINE,
    )
    if 'Decimal("' in source and "from decimal import Decimal" not in source:
        source = source.replace("from pydantic import", "from decimal import Decimal\n\nfrom pydantic import", 1)
    if "(BaseModel" not in source:
        source = re.sub(
            r"^from pydantic import BaseModel\n\n?|(?<=from pydantic import )BaseModel, ",
            "",
            source,
            flags=re.MULTILINE,
        )
    return source.rstrip() + "\n"


def _encodings(node: Any) -> Iterator[str]:
    """Yield how the bytes in a part of a schema are written, which is a setting of the model that holds them."""
    if isinstance(node, dict) and node.get("format") == "binary":
        yield node.get("x-core", {}).get("encoding", "utf8")
    elif isinstance(node, dict | list):
        for part in node.values() if isinstance(node, dict) else node:
            yield from _encodings(part)


def _free(title: str, taken: Schema) -> str:
    """A class name that the generator will leave as it is."""
    words = re.findall(r"[A-Za-z][A-Za-z0-9]*", title)
    name = "".join(word[0].upper() + word[1:] for word in words) or "Model"
    while name in taken or name in (
        "Event",
        "Blob",
        *(change.__name__ for change in (Rename, Move, Add, Remove, Retype, MapValues, Compute, Scale)),
        "BaseModel",
        "Field",
        "Any",
        "Literal",
        "Decimal",
        "UUID",
        "None",
        "True",
        "False",
    ):
        name += "Model"
    return name


def _plain(node: Any, names: dict[str, str]) -> Any:
    if isinstance(node, list):
        return [_plain(item, names) for item in node]
    if not isinstance(node, dict):
        return node
    if is_blob(node):
        described = {"description": node["description"]} if "description" in node else {}
        return {"$ref": "#/$defs/Blob", **described}
    plain = {key: value for key, value in node.items() if key in _KEPT}
    for key in plain.keys() & {"items", "prefixItems", "anyOf", "oneOf", "additionalProperties"}:
        plain[key] = _plain(plain[key], names)
    if "properties" in plain:
        plain["properties"] = {name: _plain(value, names) for name, value in plain["properties"].items()}
        plain.pop("additionalProperties", None)
    if "prefixItems" in plain:
        plain["minItems"] = plain["maxItems"] = len(plain["prefixItems"])
    if "$ref" in plain:
        target = names.get(plain.pop("$ref").rpartition("/")[2])
        plain |= {"$ref": f"#/$defs/{target}"} if target else {}
    if plain.get("format") not in _TYPED_FORMATS:
        plain.pop("format", None)
    return plain
