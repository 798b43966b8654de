"""This module turns the `output=` type of `ctx.llm.ask` into a JSON Schema, and validates answers against the type."""

from __future__ import annotations

import functools
import json
import re
from typing import Any

from pydantic import BaseModel, RootModel, ValidationError, create_model

from handfast.contracts.codec import codec_of
from handfast.contracts.exceptions import explain
from handfast.llm.wire import Message

_FENCED = re.compile(r"\s*```(?:json)?(.*)```\s*", re.DOTALL)


class Output:
    """An output holds the response format that a language model is sent for one type, and parses its answers."""

    def __init__(self, kind: Any) -> None:
        self._is_text = kind is str
        self._wrapped = not (isinstance(kind, type) and issubclass(kind, BaseModel)) or issubclass(kind, RootModel)
        self._model: type[BaseModel] = create_model("Answer", value=(kind, ...)) if self._wrapped else kind
        self.format: Message | None = None
        self.instruction = ""
        if not self._is_text:
            schema = self._model.model_json_schema()
            self.instruction = f"Give your final answer as JSON alone, with this schema: {json.dumps(schema)}"
            strict = _can_be_strict(schema)
            name = re.sub(r"[^\w-]", "_", self._model.__name__, flags=re.ASCII)[:64]
            described = {"name": name, "schema": _closed(schema) if strict else schema, "strict": strict}
            self.format = {"type": "json_schema", "json_schema": described}

    @staticmethod
    @functools.lru_cache(maxsize=256)
    def of(kind: Any) -> Output:
        return Output(kind)

    def parse(self, text: str) -> Any:
        """Return the answer as the output type, or raise ValueError with a message that the model can act on."""
        if not text.strip():
            raise ValueError("the answer is empty")
        if self._is_text:
            return text
        fenced = _FENCED.fullmatch(text)
        try:
            value = codec_of(self._model).read((fenced[1] if fenced else text).encode())
        except ValidationError as error:
            raise ValueError(explain(error)) from None
        return vars(value)["value"] if self._wrapped else value


def _subschemas(node: dict[str, Any]) -> list[dict[str, Any]]:
    named = [*node.get("properties", {}).values(), *node.get("$defs", {}).values()]
    return [*named, *node.get("anyOf", ()), *([node["items"]] if "items" in node else [])]


def _can_be_strict(node: dict[str, Any]) -> bool:
    """Return whether strict mode accepts the schema. It refuses open dicts, tuples, sets and values of any type."""
    unsupported = {"prefixItems", "patternProperties", "oneOf", "allOf", "uniqueItems"} & node.keys()
    typed = {"type", "$ref", "anyOf", "enum", "const"} & node.keys()
    formatted = node.get("format") in (None, "date-time", "date", "time", "duration", "email", "uuid")
    closed = not node.get("additionalProperties")
    return bool(typed) and not unsupported and formatted and closed and all(map(_can_be_strict, _subschemas(node)))


def _closed(schema: dict[str, Any]) -> dict[str, Any]:
    copy: dict[str, Any] = json.loads(json.dumps(schema))
    todo = [copy]
    for node in todo:
        node.pop("default", None)
        for key in node.keys() - {"$ref", "$defs"} if "$ref" in node else ():
            del node[key]
        if "properties" in node:
            node |= {"required": list(node["properties"]), "additionalProperties": False}
        todo += _subschemas(node)
    return copy
