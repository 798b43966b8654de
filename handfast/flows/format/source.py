"""This module reads a flow's file into plain data, and records the line of every value for error messages."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from handfast.contracts import jsontext
from handfast.contracts.exceptions import UsageError
from handfast.flows.templates import Place

LARGEST_FILE = 1024 * 1024
MOST_VALUES = 100_000
DEEPEST = 50

# Plain scalars follow YAML 1.2: `on` and `no` are words, and neither 010 nor 12:30 is a number.
_WORDS: dict[str, Any] = {"": None, "~": None, "null": None, "true": True, "false": False}
_HOLD_EXPRESSIONS = frozenset({"value", "input", "body", "query", "over", "show", "set"})
_NUMBER = re.compile(r"[-+]?(?:(?:0|[1-9][0-9]{0,30})(\.[0-9]*)?|(\.[0-9]+))([eE][-+]?[12]?[0-9]{1,2})?")


class FlowInvalid(UsageError):
    """A flow is not valid. Each line of the message names a place in the flow, and says what is wrong there."""


class UnknownAgent(FlowInvalid):
    """A flow names an agent that is not known. The flow may become valid once that agent has registered."""


@dataclass
class Source:
    """A source holds a flow's data before validation, with the file and the line that each value came from."""

    name: str
    data: Any = None
    lines: dict[Place, int] = field(default_factory=dict)

    def at(self, place: Place) -> str:
        """Return the prefix of an error message: the file, the line, and the node if the place is in one."""
        line = next((self.lines[place[:end]] for end in range(len(place), -1, -1) if place[:end] in self.lines), None)
        node = self.data["nodes"][place[1]] if place[:1] == ("nodes",) and len(place) > 1 else None
        label = f" node {node['id']}:" if isinstance(node, dict) and "id" in node else ""
        return f"{self.name}:{line}:{label}" if line else f"{self.name}:{label}"


def read(path: Path) -> Source:
    source = Source(str(path))
    try:
        with path.open("rb") as file:
            data = file.read(LARGEST_FILE + 1)
        if len(data) > LARGEST_FILE:
            raise FlowInvalid(f"{path} is over the limit of {LARGEST_FILE:,} bytes. Split the flow in two.")
        text = data.decode(json.detect_encoding(data))
        # JSON is YAML, except that it may be laid out with tabs.
        _Builder(source).build(text.replace("\t", " ") if path.suffix.lower() == ".json" else text)
    except OSError as error:
        raise FlowInvalid(f"cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise FlowInvalid(f"{path} is not UTF-8. Save it as UTF-8.") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise FlowInvalid(f"{path}:{line}: {error.problem}.") from None
    except yaml.YAMLError as error:
        raise FlowInvalid(f"{path}: {str(error).partition(chr(10))[0]}.") from None
    return source


class _Builder:
    """This class fills a `Source` from YAML text, and limits the depth and the number of values."""

    def __init__(self, source: Source) -> None:
        self._source, self._values = source, 0

    def build(self, text: str) -> None:
        depth = 0
        for event in yaml.parse(text, yaml.BaseLoader):  # Composing recurses, so the depth is checked first.
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if getattr(event, "tag", None):
                raise self._problem(event, "tags are not read. To make a value text, put it in quotes")
            if depth > DEEPEST:
                raise self._problem(event, f"this is nested more than {DEEPEST} deep")
        root = yaml.compose(text, yaml.BaseLoader)
        self._source.data = root and self._value(root, ())

    def _value(self, node: yaml.Node, place: Place) -> Any:
        self._values += 1
        if self._values > MOST_VALUES or len(place) > DEEPEST:
            raise self._problem(node, "its aliases repeat this without end, or too often. Use fewer YAML aliases")
        self._source.lines.setdefault(place, node.start_mark.line + 1)
        if isinstance(node, yaml.SequenceNode):
            return [self._value(item, (*place, number)) for number, item in enumerate(node.value)]
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, place)
        # Join the surrogate pairs that JSON uses to escape some characters.
        text = node.value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        if getattr(node, "style", None):
            return text
        if number := _NUMBER.fullmatch(text):
            return self._fraction(node, place) if any(number.groups()) else int(text)
        return _WORDS.get(text.lower(), text)

    def _fraction(self, node: yaml.Node, place: Place) -> float | str:
        """A flow is stored as JSON, so a number that no float holds is kept as an expression, which has its digits.

        In a request, so is one such as 10.50, since a form or a query sends it as text.
        """
        is_in_a_request = place[:1] == ("nodes",) and not {"body", "query"}.isdisjoint(place[2:])
        if isinstance(
            number := (jsontext.number_as_written if is_in_a_request else jsontext.number)(node.value), float
        ):
            return number
        if place[:1] != ("nodes",) or _HOLD_EXPRESSIONS.isdisjoint(place[2:]):
            raise self._problem(node, f"{node.value:.40} has more digits than a float holds. Write fewer")
        return f"{{{{double(decimal('{number:f}'))}}}}"

    def _mapping(self, node: yaml.MappingNode, place: Place) -> dict[str, Any]:
        mapping: dict[str, Any] = {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise self._problem(key, 'a key must be text. Put a reference in quotes: "{{input.name}}"')
            if key.value in mapping:
                first = self._source.lines[*place, key.value]
                raise self._problem(key, f"the key {key.value!r} is already on line {first}. Remove one of them")
            if key.value == "<<":
                raise self._problem(key, "merge keys are not read. Use an alias for a whole value")
            self._source.lines[*place, key.value] = key.start_mark.line + 1
            mapping[key.value] = self._value(value, (*place, key.value))
        return mapping

    def _problem(self, where: yaml.Node | yaml.Event, message: str) -> FlowInvalid:
        line = where.start_mark.line + 1 if where.start_mark else 1
        return FlowInvalid(f"{self._source.name}:{line}: {message}.")
