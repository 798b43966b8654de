"""This module checks a flow's references and values against the registry's contracts."""

from __future__ import annotations

import difflib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from handfast.contracts import expressions
from handfast.contracts.compat import compare_stored
from handfast.contracts.contract import CallSpec, Contract, EventSpec, undo_of
from handfast.contracts.events import EventType
from handfast.contracts.exceptions import suggestion
from handfast.contracts.schema import documents, navigation
from handfast.contracts.schema.json_schema import Schema
from handfast.core.lineage import Lineages
from handfast.core.snapshot import Party
from handfast.flows import shapes, templates
from handfast.flows.check.pins import Pins, in_version, newest_of, schema_of_version
from handfast.flows.check.structure import Problem, certain
from handfast.flows.format.graph import Graph
from handfast.flows.nodes.base import Node, type_in, version_in
from handfast.flows.shapes import plain_spec
from handfast.flows.templates import Place
from handfast.registry.losses import between

TICK = navigation.record({"tick": {"type": "string", "format": "date-time"}})
_TEXT: Schema = {"type": "string"}
_ERROR = navigation.record({"code": _TEXT, "reason": _TEXT, "detail": {}})


class Typing:
    """This class type-checks one flow when it is constructed, and records which data the flow relies on.

    It visits the nodes in order, and each node's `typed` method calls back into it. The errors are collected in
    `problems`. The other attributes are used to compile the flow's contract.
    """

    def __init__(self, graph: Graph, agents: Mapping[str, Contract], lineages: Lineages, pins: Pins) -> None:
        self.pins = pins
        self.graph, self.document, self._agents, self._lineages = graph, graph.document, agents, lineages
        self.problems: list[Problem] = []
        self.names_unknown_agent = False
        self.outputs: dict[str, Schema] = {}
        self.bodies: dict[str, Schema] = {}
        """This holds the output schema of each node's step. For a loop, that is the output of its body."""
        self.used: defaultdict[str, set[tuple[str, ...]]] = defaultdict(set)
        """These are the paths that the flow reads, in its input and in each node's output."""
        self.called: dict[str, CallSpec] = {}
        """For each node that calls an agent, this holds what it sends, and the whole models of the answers."""
        self.awaited: dict[str, EventSpec] = {}
        self.results: list[Schema] = []
        self._sure, self._local = certain(graph), dict[str, Schema]()
        self._node, self._ended = "", False
        self._step = ""
        """The name under which the node's step is known, which for an undo is not the node's own."""
        self._place: Place = ()
        self.input = self._event("input", self.document.input, ("input",))
        self._check()
        self.problems += [*(pins.explained() if self.problems else ()), *pins.doubts()]

    def _check(self) -> None:
        for name in (name for name in self.document.schemas if "@" in name):
            self.problem(
                f"a schema is for the version that the flow uses. Write {type_in(name)} here", ("schemas", name)
            )
        for code, steps in self.document.errors.items():
            for name in filter(None, (step.fallback for step in steps)):
                if name not in self._agents:
                    self.names_unknown_agent = True
                    self.problem(f"the fallback {name!r} is an unknown agent.", ("errors", code))
        self._check_the_order()
        positions = {node.id: position for position, node in enumerate(self.document.nodes)}
        for name in self.graph.order:
            self._node, self._place, self._ended = name, ("nodes", positions[name]), False
            self._step = name
            self.outputs[name] = self._typed(self.graph.nodes[name])
            self.bodies.setdefault(name, self.outputs[name])
            self._check_the_undo(self.graph.nodes[name])
            self._ended = True
            self._check_references(self.graph.nodes[name].set, ("set",))
            for number in self.graph.leaving[name]:
                if condition := self.graph.edges[number].condition:
                    self._place = ("edges", number)
                    self._check_references(f"{{{{{condition} }}}}", ("condition",))
                    self.test(condition, ("condition",))

    def _check_the_order(self) -> None:
        if (field := self.document.ordered_by) is None:
            return
        path, schema = ("input", *field.split(".")), self.input.emits
        if problem := self._why_not(path, (path,)):
            self.problem(problem, ("ordered_by",))
            return
        for key in path[1:]:
            schema = navigation.field_of(navigation.inlined(schema), key) or {}
        if navigation.kinds(schema) & {"array", "object"}:
            self.problem(f"{field} has parts. Name one plain value, such as customer.id", ("ordered_by",))

    def _check_the_undo(self, node: Node) -> None:
        """An undo sees what its node saw, and the node's output. In a loop, that is the output for its own item."""
        if (undo := node.undone_by()) is None:
            return
        name, outer = self._node, self._place
        self._step, self._place, self._ended = undo_of(name), (*outer, "undo"), True
        self.outputs[name] = self.bodies[name]
        if undo.set or "id" in undo.model_fields_set or any(rung.undo for one in undo.errors.values() for rung in one):
            self.problem("an undo has no id, no set and no undo rung, since its run is cancelled already")
        self.bodies[self._step] = self._typed(undo)
        self._step, self._place, self._ended = name, outer, False

    def _typed(self, node: Node) -> Schema:
        self._check_references(node.templates(), ("params",), secrets=node.may_use_secrets)
        for code, steps in node.errors.items():
            for name in filter(None, (step.fallback for step in steps)):
                main, other = (
                    self._agents.get(getattr(getattr(node, "params", None), "agent", "")),
                    self._agents.get(name),
                )
                if not (main and other and main.input.name == other.input.name):
                    self.problem(
                        f"the fallback {name} must be an agent with the same input type as this node's agent",
                        ("errors", code),
                    )
        return node.typed(self)

    @property
    def hosts(self) -> list[str]:
        return self.document.hosts

    def problem(self, message: str, place: Place = ()) -> None:
        self.problems.append(((*self._place, *place), message))

    def _event(self, key: str, named: str, place: Place) -> EventSpec:
        """Return the most complete schema known for an event version. An undeclared type may be any object."""
        name, document = type_in(named), self.document
        lineage, own = self._lineages[name], (document.id, *document.formerly)
        others = [party for party in lineage.current if party.name not in own]
        is_own = name in document.schemas or (key == "input" and document.schedule is not None)
        newest = 1 if is_own else (key == "output" and self.pins.used(name)) or newest_of(others)
        version = self.pins.choose(key, named, place, newest)
        if key == "input" and document.schedule is not None:
            return plain_spec(name, TICK, version)
        if name in document.schemas:
            return plain_spec(name, self._declared_at(document.schemas[name], place), version)
        flows = {agent for agent, contract in self._agents.items() if contract.flow}
        if schema := schema_of_version(lineage, version, own, flows, is_output=key == "output"):
            return plain_spec(name, schema, version)
        if others and key != "output" and (registered := self.pins.registered(EventType(name, version))):
            return registered
        if others and version_in(named) and (key != "output" or any(party.role == "writes" for party in others)):
            self.problems.append((place, self._no_such_version(name, version)))
        unused = set(self._lineages.names) - {type_in(document.input), type_in(document.output)}
        is_new = name not in self._lineages.names  # The registry may know it only from this flow's last start.
        if is_new and (nearest := difflib.get_close_matches(name, unused, n=1, cutoff=0.9)):
            message = f"no agent knows the event {name!r}. Did you mean {nearest[0]!r}? If not, add it to schemas:"
            self.problems.append((place, message))
        return plain_spec(name, {"type": "object"}, version)

    def _no_such_version(self, name: str, version: int) -> str:
        known = sorted({party.spec.version for party in self._lineages[name].history})
        return f"there is no model of {name} v{version}, and no declared changes lead to it. There are versions {known}"

    @cached_property
    def output(self) -> EventSpec:
        """This waits for the nodes before the first output, since a flow may pass on an answer of this type."""
        return self._event("output", self.document.output, ("output",))

    def declared(self, schema: Schema, place: Place) -> Schema:
        """Check that a schema written in the flow describes an object, and return it with its references inlined."""
        return self._declared_at(schema, (*self._place, *place))

    def _declared_at(self, schema: Schema, place: Place) -> Schema:
        try:
            documents.problems(schema, {})
        except ValueError as error:
            self.problems.append((place, f"this is not a JSON Schema: {str(error).partition(chr(10))[0]}"))
            return {"type": "object"}
        if schema.get("type", "object") != "object":
            self.problems.append((place, "this must be the schema of an object"))
        return {**navigation.inlined(schema), "type": "object"}

    def _check_references(self, value: Any, place: Place, *, secrets: bool = False) -> None:
        for inner in templates.unclosed(value, place):
            self.problem("a {{ is not closed. For the text itself, write {{'{{'}}", inner)
        for expression, inner in templates.expressions(value, place):
            try:
                paths = () if secrets and templates.outside(expression) else expressions.references(expression)
            except expressions.ExpressionError as error:
                self.problem(f"{expression!r:.80} is not an expression: {error}", inner)
                continue
            wrong = [problem for path in paths if (problem := self._why_not(path, paths))]
            for problem in wrong or self._type_problems(expression):
                self.problem(problem, inner)

    def _type_problems(self, expression: str) -> list[str]:
        try:
            expressions.schema_of(expression, lambda name: self._variable(name) or {})
        except expressions.TypeMismatch as error:
            return [f"{expression} has no value: {error}. Convert one with decimal(), double(), int() or string()"]
        except expressions.ExpressionError as error:
            return [f"{expression} has no value: {error}"]
        return []

    def _why_not(self, path: tuple[str, ...], paths: tuple[tuple[str, ...], ...]) -> str | None:
        root, graph, node = path[0], self.graph, self._node
        if root in ("secrets", "settings"):
            return f"{root} are never stored, so only an http node can use one, as a whole {{{{{root}.NAME}}}}"
        name = path[1] if root == "ran" and path[1:] else root
        if name in graph.rank and not (self._ended and name == node) and not self._sure[node] & graph.bit[name]:
            if not (graph.precedes(name, node) or graph.upstream[node] & graph.bit[name]):
                return f"{name} does not run before this node. Add an edge from it"
            if root != "ran" and ("ran", name) not in paths and path[1:2] != ("error",):
                return f"{name} may not have run by then. Write `ran.{name} ? {'.'.join(path)} : ...`"
        if (schema := self._variable(root)) is None:
            return f"there is no {root!r} to refer to.{suggestion(root, [*graph.rank, 'input', 'state'])}"
        for depth, key in enumerate(path[1:], 1):
            if (inner := navigation.field_of(schema, key)) is None:
                known = shapes.field_names(schema)
                hint = suggestion(key, known) or f" It has: {', '.join(known) or 'no fields'}."
                return f"{'.'.join(path[:depth])} has no field {key!r}.{hint}"
            schema = inner
        if root == "input" or path[1:2] in (("output",), ()):
            self.used[root].add(path[1:] if root == "input" else path[2:])
        return None

    def _variable(self, name: str) -> Schema | None:
        if name in self.graph.rank:
            return navigation.record({"output": self.outputs.get(name, {}), "type": _TEXT, "error": _ERROR})
        if name == "state":
            kinds: dict[str | None, Schema] = {"append": {"type": "array", "items": {}}, "merge": {"type": "object"}}
            return navigation.record({key: kinds.get(one.reducer, {}) for key, one in self.document.state.items()})
        if name == "ran":
            return navigation.record({other: {"type": "boolean"} for other in self.graph.rank})
        return {"input": self.input.emits, "metadata": {}, **self._local}.get(name)

    def of(self, value: Any) -> Schema:
        """Return the schema of a template's value."""
        if isinstance(value, dict):
            return navigation.record({key: self.of(item) for key, item in value.items()})
        if isinstance(value, list):
            return {
                "type": "array",
                "items": navigation.union(list(map(self.of, value))),
                "minItems": len(value),
                "maxItems": len(value),
            }
        if (expression := templates.whole(value)) is not None:
            return self._of_expression(expression)
        return {**_TEXT, shapes.GUESS: True} if any(templates.expressions(value)) else {"const": value}

    def _of_expression(self, expression: str) -> Schema:
        """Return the schema of an expression that `_check_references` has checked."""
        try:
            schema = expressions.schema_of(expression, lambda name: self._variable(name) or {})
        except expressions.ExpressionError:
            return {}
        return schema if expressions.plain_path(expression) else shapes.guessed(schema)

    def test(self, expression: str, place: Place) -> None:
        if (kinds := navigation.kinds(self._of_expression(expression.strip()))) and "boolean" not in kinds:
            self.problem(f"{expression} must be true or false, and is of type {' or '.join(sorted(kinds))}", place)

    def _fitting(self, value: Any, spec: EventSpec, whose: str, place: Place, *, is_a_flow: bool = False) -> Schema:
        """A flow's contract has only the fields that it reads, so it may be given any other field of its input type."""
        others = [party.spec.accepts for party in self._lineages[spec.name].history] if is_a_flow else []
        wanted = navigation.inlined(spec.emits)
        schema = shapes.trusting(self.of(value), wanted)
        for key, hint in (
            documents.unknown_keys(value, [spec.accepts, *others]) if whose and "properties" in wanted else ()
        ):
            self.problem(f"{whose} has no field {key!r}.{hint}", (*place, key))
        for finding in compare_stored(schema, spec.accepts).findings:
            if finding.verdict == "breaking":
                self.problem(
                    f"this does not fit {whose or spec.name}: {finding.message}", (*place, finding.path.split(".")[0])
                )
        return schema

    def calls(self, agent: str, value: Any, sends: str | None, returns: Sequence[str]) -> Schema:
        contract = self._agents.get(agent)
        if contract is None:
            self.names_unknown_agent = True
        if contract is None or contract.join:
            why = (
                "is a join, which cannot be called."
                if contract
                else f"is an unknown agent.{suggestion(agent, self._agents)}"
            )
            self.problem(f"{agent!r} {why}", ("params", "agent"))
            return {}
        for key, names, specs in (
            ("sends", [sends] if sends else [], [contract.input]),
            ("returns", returns, contract.outputs),
        ):
            for name in sorted(set(map(type_in, names)) - (known := {spec.name for spec in specs})):
                verb = "takes" if key == "sends" else "returns"
                self.problem(f"{agent} {verb} {' or '.join(sorted(known)) or 'nothing'}, not {name}", ("params", key))
        taken = self._of_an_agent(contract, contract.input, "sends", [sends] if sends else [], value)
        answers = tuple(self._of_an_agent(contract, spec, "returns", returns) for spec in contract.outputs)
        whose, is_a_flow = f"the input of {agent}", contract.flow is not None
        sent = plain_spec(
            taken.name, self._fitting(value, taken, whose, ("params", "input"), is_a_flow=is_a_flow), taken.version
        )
        self.called[self._step] = CallSpec(
            agent=agent, sends=sent, reads=answers, may_return_none=contract.may_return_none
        )
        returned = [navigation.inlined(spec.emits) for spec in answers]
        if contract.may_return_none:
            returned.append({"type": "null"})
        return navigation.union(returned)

    def _of_an_agent(
        self, contract: Contract, spec: EventSpec, key: str, names: Sequence[str], value: Any = None
    ) -> EventSpec:
        """Return an agent's input or one of its outputs, in the version that this node uses."""
        named, lineage = next((one for one in names if type_in(one) == spec.name), spec.name), self._lineages[spec.name]
        place, passed_on = (*self._place, "params", key), self._passed_on(value, spec.name)
        version = self.pins.choose(f"{self._step} {key}", named, place, spec.version, passed_on=passed_on)
        if passed_on and between(lineage.hops(), passed_on, version):
            self.problems.append((place, f"{value} is {spec.name} v{passed_on}, so it cannot be sent as v{version}"))
        party = Party(name=contract.name, owner=contract.owner, spec=spec, role="reads" if key == "sends" else "writes")
        if found := in_version(spec, version, party, lineage) or self.pins.registered(EventType(spec.name, version)):
            return found
        if not any(one.spec.version == version for one in lineage.history):
            self.problems.append((place, self._no_such_version(spec.name, version)))
        return spec.but(version=version)  # With no changes declared, one version is read as the other.

    def _passed_on(self, value: Any, event_type: str) -> int | None:
        """Return the event version of a value that is nothing but an event of this type, such as the flow's input."""
        try:
            path = expressions.plain_path(templates.whole(value) or "0") or ()
        except expressions.ExpressionError:
            return None
        specs: Sequence[EventSpec] = [self.input] if path == ("input",) else []
        if path[1:] == ("output",):
            specs = (
                self.called[path[0]].reads
                if path[0] in self.called
                else [one for node, one in self.awaited.items() if node == path[0]]
            )
        return next((spec.version for spec in specs if spec.name == event_type), None)

    def awaits(self, event_type: str) -> Schema:
        spec = self._event("wait", event_type, (*self._place, "params", "event"))
        for other in (one for one in self.awaited.values() if one.name == spec.name and one.version != spec.version):
            self.problem(
                f"another node waits for {other.type}, and a flow waits for one version of a type", ("params", "event")
            )
        self.awaited[self._node] = spec
        return spec.emits

    def for_each(self, over: Any, body: Node) -> Schema:
        items, outer = self.of(over), self._place
        if navigation.kinds(items) - {"array", *(["null"] if shapes.GUESS in items else ())}:
            self.problem("a loop goes over a list, and this may be something else", ("params", "over"))
        self._local = {"item": navigation.items_of(items), "index": {"type": "integer"}}
        self._place = (*outer, "params", "do")
        if body.set or (not body.is_step and (body.errors or body.timeout)):
            self.problem("set belongs on the loop itself, and a transform has no timeout or ladder")
        self.bodies[self._node] = self._typed(body)
        self._check_the_undo(body)
        self._local, self._place = {}, outer
        return self.bodies[self._node]

    def returns(self, value: Any) -> Schema:
        self.results.append(self._fitting(value, self.output, "", ("params", "value")))
        return self.results[-1]
