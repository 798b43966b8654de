"""Tries a doubt's suspects on the real writer and reader, to turn the doubt into a break."""

from __future__ import annotations

import copy
import json
from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import islice
from typing import Any

import jsonschema_rs
from pydantic import BaseModel, ValidationError

from handfast.contracts.compat.emission import Emission, emission
from handfast.contracts.compat.nodes import Document, Node
from handfast.contracts.compat.results import ANY_KEY, ITEM, Doubt
from handfast.contracts.compat.samples import NUMBERS, TEXTS, Message, Sampler
from handfast.contracts.compat.shapes import item_of
from handfast.contracts.compat.standin import stand_in
from handfast.contracts.schema.budget import TooLarge, spend
from handfast.contracts.schema.json_schema import in_one_order, schema_of

_MOST_SUSPECTS = 300
_MOST_REPAIRS = 60
_SHALLOW = 5
_LARGEST_SUSPECT = 120_000


class Judge:
    """Verifies against schemas."""

    _tried = 0
    _runs_code = False

    def __init__(self, writer: Document, reader: Document) -> None:
        self.writer, self.reader = writer, reader

    def examples(self, doubt: Doubt) -> Iterator[Any]:
        if doubt.guarded and not self._runs_code:
            return
        for suspect in islice(doubt.suspects(), _MOST_SUSPECTS if self._tried < 10 * _MOST_SUSPECTS else 5):
            self._tried += 1
            weigh(suspect)
            for text in self.sent(suspect, doubt):
                if self.rejects(text, doubt):
                    yield self._parsed(text)

    def _parsed(self, text: str) -> Any:
        return json.loads(text)

    def sent(self, suspect: Any, doubt: Doubt) -> Iterator[str]:
        if self.may_send(json.loads(text := json.dumps(suspect))):
            yield text

    def may_send(self, message: Any) -> bool:
        """Whether the writer's schema allows a message, with the limits that only our own keywords hold."""
        if self.writer.pydantic and emission(message, self.writer.root) is Emission.NEVER:
            return False
        spend(_visits(message, self.writer.root) // 50)
        return bool(self._writes and self._writes.is_valid(message))

    def rejects(self, text: str, doubt: Doubt) -> bool:
        if self.reader.pydantic:
            return _refused(self._stand_in, text, doubt)
        spend(_visits(json.loads(text), self.reader.root))
        errors = self._reads.iter_errors(json.loads(text)) if self._reads else ()
        return any(_concerns(doubt, (*error.instance_path, *_keys_in(error))) for error in errors)

    @cached_property
    def _writes(self) -> Any:
        return _validator(self.writer)

    @cached_property
    def _reads(self) -> Any:
        return _validator(self.reader)

    @cached_property
    def _stand_in(self) -> Callable[[str], Any]:
        assert isinstance(self.reader.schema, dict)
        return stand_in(self.reader.schema).validate_json


class ModelJudge(Judge):
    """Verifies against the models themselves."""

    _runs_code = True

    def __init__(self, writer: type[BaseModel], reader: type[BaseModel], sampler: Sampler) -> None:
        self.writing, self.reading, self.sampler = writer, reader, sampler
        self._repairs = 50 * _MOST_REPAIRS

    def sent(self, suspect: Any, doubt: Doubt) -> Iterator[str]:
        value, tried = self._by_name(suspect), dict[tuple[Any, ...], Iterator[Any]]()
        for _ in range(_MOST_REPAIRS):
            weigh(value)
            try:
                event = self.writing.model_validate_json(json.dumps(value), by_alias=False, by_name=True)
                text = event.model_dump_json(by_alias=True, warnings=False)
            except ValidationError as error:
                self._repairs -= 1
                if self._repairs < 0 or not _repair(value, error.errors()[0]["loc"], tried):
                    return
            except Exception:  # Pydantic lets through whatever else a user's code raises.
                return
            else:
                yield text
                return

    def rejects(self, text: str, doubt: Doubt) -> bool:
        return _refused(self.reading.model_validate_json, text, doubt)

    def _parsed(self, text: str) -> Any:
        return in_one_order(json.loads(text), self._emits, self._emits)

    @cached_property
    def _emits(self) -> dict[str, Any]:
        return schema_of(self.writing, "serialization")

    def _by_name(self, value: Any) -> Any:
        """The input from which the writer's model builds a message."""
        if isinstance(value, list):
            return [self._by_name(item) for item in value]
        if not isinstance(value, Message):
            return copy.deepcopy(value)
        fields = {key: node for part in value.shape.parts for key, node in part.named("x-withheld").items()}
        content = {
            key: item for key, node in fields.items() for item in islice(self.sampler.of_term((node,)), 1)
        } | value
        fields |= {
            key: node for part in value.shape.parts if part.document.pydantic for key, node in part.properties.items()
        }
        notes = {key: fields[key].keys if key in fields else {} for key in content}
        return {
            notes[key].get("x-field", key): self._by_name(item)
            for key, item in content.items()
            if not notes[key].get("x-computed")
            and not (notes[key].get("x-stray-default") and item == notes[key]["default"])
        }


def weigh(value: Any) -> None:
    """Count the work of writing a value and validating it. A sample shares its parts, so it may be vast as JSON."""
    spend(20)
    pending, size = [value], 0
    while pending:
        item = pending.pop()
        size += 1
        spend(1 + len(item) // 200 if isinstance(item, str) else 1)
        if size > _LARGEST_SUSPECT:
            raise TooLarge
        if isinstance(item, dict | list):
            pending += item.values() if isinstance(item, dict) else item


def _visits(message: Any, root: Node) -> int:
    """Estimate a JSON Schema validator's work on a deep message. It cannot be stopped, and unions multiply its work."""
    known: dict[tuple[int, Node], int] = {}

    def visits(value: Any, node: Node) -> int:
        if not isinstance(value, dict | list):
            return 1
        if (key := (id(value), node)) not in known:
            spend()
            known[key] = 1
            beside = [node.target, *map(node.child, ("not", "if", "then", "else"))]
            beside += [member for word in ("anyOf", "oneOf", "allOf") for member in node.children(word)]
            pairs = [(value, other) for other in beside]
            if isinstance(value, list):
                pairs += [(item, item_of(node, index)) for index, item in enumerate(value)]
            else:
                pairs += [(value[name], inner) for name, inner in node.properties.items() if name in value]
                pairs += [(value[name], node.child("additionalProperties")) for name in value.keys() - node.properties]
            known[key] += sum(visits(part, inner) for part, inner in pairs if inner)
        return known[key]

    return visits(message, root) if _depth(message) > _SHALLOW else 0


def _depth(value: Any) -> int:
    if not isinstance(value, dict | list):
        return 0
    return 1 + max(map(_depth, value.values() if isinstance(value, dict) else value), default=0)


def _repair(value: Any, place: tuple[Any, ...], tried: dict[tuple[Any, ...], Iterator[Any]]) -> bool:
    """Put another guess where the writer's own validator refused one."""
    holder: Any = None
    last: Any = None
    for step in place:
        if (isinstance(value, dict) and step in value) or (isinstance(value, list) and step in range(len(value))):
            holder, last, value = value, step, value[step]
    if isinstance(value, dict):
        # A model's validator names no field. It most often wants two numbers in order.
        keys = [key for key, item in value.items() if type(item) in (int, float)]
        guesses = ({key: 1 + sign * index + len(keys) for index, key in enumerate(keys)} for sign in (1, -1))
        change: dict[str, int] = next(tried.setdefault(place, guesses), {})
        value.update(change)
        return bool(change)
    guess = next(tried.setdefault(place, iter(TEXTS if isinstance(value, str) else NUMBERS)), None)
    if holder is None or guess is None:
        return False
    holder[last] = guess
    return True


def _refused(validate: Callable[[str], Any], text: str, doubt: Doubt) -> bool:
    try:
        validate(text)
    except ValidationError as error:
        spend(error.error_count())
        problems = error.errors(include_url=False, include_input=False, include_context=False)
        if doubt.kind == "validator":
            problems = [problem for problem in problems if problem["type"] not in ("missing", "extra_forbidden")]
        return any(_concerns(doubt, p["loc"]) or p["type"].startswith("union_tag") for p in problems)
    except TooLarge:
        raise
    except Exception:  # A validator that raises anything else fails the step just the same.
        return True
    return False


def _concerns(doubt: Doubt, place: tuple[Any, ...]) -> bool:
    """A message that is refused for some other field says nothing about this one."""
    steps = iter(place)
    return None in place or all(key in steps for key in doubt.path if key not in (ITEM, ANY_KEY))


def _keys_in(error: jsonschema_rs.ValidationError) -> list[Any]:
    """The keys that an error is about, or None where it does not say."""
    kind = error.kind
    if isinstance(kind, jsonschema_rs.ValidationErrorKind.Required):
        return [kind.property]
    return [None] if isinstance(error.instance, dict | list) or kind.name == "falseSchema" else []


def _validator(document: Document) -> Any:
    try:
        return jsonschema_rs.validator_for(document.schema, validate_formats=False, offline=True)
    except (ValueError, jsonschema_rs.ReferencingError):
        return None
