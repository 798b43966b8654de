"""This module turns the `output=` type of `ctx.llm.ask` into a JSON Schema, and validates answers against the type."""

from __future__ import annotations

import functools
import json
import re
from collections import Counter
from typing import Any

from pydantic import BaseModel, RootModel, ValidationError, create_model

from handfast.contracts.codec import codec_of
from handfast.contracts.exceptions import explain
from handfast.llm.wire import Message

_IN_TAGS = r"<(think|thinking|thought|reasoning)>.*?</\1>"
_THINKING = re.compile(r"\s*(<think>).*?</think>\s*|(?:(?!<think>).)*?(?:^|\n)</think>\s*\n", re.DOTALL)
"""Some chat templates open the tag themselves, so that the answer has only the closing one, on a line of its own."""
_NO_VALUE = re.compile(rf"""{_IN_TAGS}|\{{\s*[^{{}}":\s][^{{}}":]*\}}|\[[^\[\]{{}}]*\]""", re.DOTALL)
"""This matches thinking, and the brackets that a sentence may have."""
_OPENS_OR_CLOSES = re.compile(r"[\[{}]|<(?:think|thinking|thought|reasoning)>")


class Output:
    """An output holds the response format that a language model is sent for one type, and parses its answers."""

    def __init__(self, kind: Any) -> None:
        self._is_text = kind is str
        self._wrapped = not (isinstance(kind, type) and issubclass(kind, BaseModel)) or issubclass(kind, RootModel)
        self._model: type[BaseModel] = create_model("Answer", value=(kind, ...)) if self._wrapped else kind
        self.format: Message | None = None
        self.fingerprint: Message | None = None
        """A stored conversation is found by this, so it must stay the same from one release to the next."""
        self.instruction = ""
        if not self._is_text:
            schema = self._model.model_json_schema()
            self.instruction = f"Give your final answer as JSON alone, with this schema: {json.dumps(schema)}"
            strict = _can_be_strict(schema)
            name = re.sub(r"[^\w-]", "_", self._model.__name__, flags=re.ASCII)[:64]
            described = {"name": name, "schema": _with_an_object_at_its_root(schema), "strict": strict}
            self.format = {"type": "json_schema", "json_schema": described}
            self.fingerprint = self.format | {
                "json_schema": described | {"schema": _closed(schema) if strict else schema}
            }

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
        try:
            value = codec_of(self._model).read(_json_in(text).encode())
        except ValidationError as error:
            raise ValueError(explain(error)) from None
        return vars(value)["value"] if self._wrapped else value


def without_thinking(text: str) -> str:
    thinking = _THINKING.match(text) if "</think>" in text else None
    is_quoted = thinking is not None and not thinking[1] and thinking[0].count("```") % 2
    return text[thinking.end() :] if thinking and not is_quoted else text


def _json_in(text: str) -> str:
    """Return the one JSON value in an answer, which may stand beside a sentence or in a fence.

    A value is never taken from inside a broken one, or chosen from among several, since that would be a guess.
    """
    found, position = "", 0
    while mark := _OPENS_OR_CLOSES.search(text, position):
        if other := _NO_VALUE.match(text, mark.start()):
            position = other.end()
            continue
        try:
            _, position = _DECODER.raw_decode(text, mark.start())
        except (json.JSONDecodeError, RecursionError) as error:
            raise ValueError(f"it is not valid JSON: {error}") from None
        if found and found != text[mark.start() : position]:
            raise ValueError("it holds more than one JSON value")
        found = text[mark.start() : position]
    return found or text


def _with_each_key_once(pairs: list[tuple[str, Any]]) -> None:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ValueError(f"it has the key {key!r:.100} twice")


_DECODER = json.JSONDecoder(parse_float=str, parse_int=str, object_pairs_hook=_with_each_key_once)


def _with_an_object_at_its_root(schema: dict[str, Any]) -> dict[str, Any]:
    """A recursive model's schema is only a reference, which providers refuse."""
    if "$ref" not in schema:
        return schema
    return {"$defs": schema["$defs"], **schema["$defs"][schema["$ref"].rpartition("/")[2]]}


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
