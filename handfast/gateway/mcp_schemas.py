"""This module builds the JSON Schemas of an exposed agent's MCP tool.

A client may check each result against the tool's output schema, and throw if it does not fit. The official TypeScript
client does so for error results too. So an output schema must admit everything that the tool can return.
"""

from __future__ import annotations

from handfast.contracts.contract import Contract
from handfast.contracts.schema.json_schema import NOT_FINITE, Schema, _rewritten, components_of, plain, resolve

_ERROR_FIELDS: Schema = {
    "code": {"type": "string"},
    "reason": {"type": "string"},
    "run_id": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "agent": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "detail": {"type": "object"},
}
_ERROR: Schema = {
    "description": "This is the form of a result that has isError set.",
    "properties": _ERROR_FIELDS,
    "required": ["code", "reason", "run_id"],
}
_OF_THE_WHOLE = ("type", "title", "description", "$defs")
_ONLY_DESCRIBED = ("format", "pattern", "multipleOf")


def has_one_shape(contract: Contract) -> bool:
    return len(contract.outputs) == 1 and not contract.may_return_none


def of_an_object(schema: Schema) -> Schema:
    """MCP wants the type at the top, where a model that contains itself has only a reference."""
    top = {key: value for key, value in (schema | resolve(schema, schema)).items() if key != "$ref"}
    return {**plain(top), "type": "object"}


def of_results(contract: Contract) -> Schema:
    """Return the schema of an agent's answers and errors."""
    outputs = {spec.name: _rewritten(spec.emits, _for_any_validator) for spec in contract.outputs}
    if has_one_shape(contract):
        return _or_an_error(of_an_object(*outputs.values()))
    definitions: Schema = {}
    for name, schema in outputs.items():
        definitions |= components_of(name, schema, "#/$defs/")
    answers = [({"const": name}, {"$ref": f"#/$defs/{name}"}) for name in outputs]
    answers += [({"type": "null"}, {"type": "null"})] * contract.may_return_none
    choices = [{"properties": {"type": kind, "data": data}, "required": ["type", "data"]} for kind, data in answers]
    return {"type": "object", "anyOf": [*choices, _ERROR], "$defs": definitions}


def _or_an_error(answer: Schema) -> Schema:
    """Admit an error beside an answer. The answer's fields stay at the top, where clients look for them."""
    fields = answer.get("properties", {})
    at_the_top = {
        name: {"anyOf": [field, _ERROR_FIELDS[name]]} if name in _ERROR_FIELDS else field
        for name, field in fields.items()
    }
    rest = {key: value for key, value in answer.items() if key not in _OF_THE_WHOLE}
    rest["properties"] = {name: field if name in _ERROR_FIELDS else {} for name, field in fields.items()}
    whole = {key: answer[key] for key in _OF_THE_WHOLE if key in answer}
    return whole | {"properties": at_the_top, "anyOf": [rest, _ERROR]}


def _for_any_validator(node: Schema) -> Schema:
    """Put into words the keywords on which validators disagree with Pydantic, which has checked the answer already.

    A datetime without a zone is no `date-time` to them, and JavaScript cannot compile every pattern that Python can.
    """
    kept = {key: value for key, value in node.items() if key not in (*_ONLY_DESCRIBED, "patternProperties")}
    if said := [f"({key}: {node[key]})" for key in _ONLY_DESCRIBED if key in node]:
        kept["description"] = " ".join([node.get("description", ""), *said]).strip()
    if "patternProperties" in node:
        kept.pop("additionalProperties", None)
    if "oneOf" in kept:  # With fewer keywords, a value may fit several members.
        kept["anyOf"] = kept.pop("oneOf")
    if node.get("x-non-finite") and "type" in kept:
        kept["anyOf"] = [{"type": kept.pop("type")}, {"enum": list(NOT_FINITE)}]
    return kept
