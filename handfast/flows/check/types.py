"""This module checks a flow's references and values against the registry's contracts."""

from __future__ import annotations

import difflib
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from handfast.contracts import expressions
from handfast.contracts.compat import compare_stored
from handfast.contracts.contract import Contract, EventSpec
from handfast.contracts.exceptions import suggestion
from handfast.contracts.schema import documents, navigation
from handfast.contracts.schema.json_schema import Schema
from handfast.core.lineage import Lineages
from handfast.flows import shapes, templates
from handfast.flows.check.structure import Problem, certain
from handfast.flows.format.graph import Graph
from handfast.flows.nodes.base import Node
from handfast.flows.shapes import plain_spec
from handfast.flows.templates import Place

TICK = navigation.record({"tick": {"type": "string", "format": "date-time"}})
_TEXT: Schema = {"type": "string"}
_ERROR = navigation.record({"code": _TEXT, "reason": _TEXT, "detail": {}})


class Typing:
    """This class type-checks one flow when it is constructed, and records which data the flow relies on.

    It visits the nodes in order, and each node's `typed` method calls back into it. The errors are collected in
    `problems`. The other attributes are used to compile the flow's contract.
    """

    def __init__(self, graph: Graph, agents: Mapping[str, Contract], lineages: Lineages) -> None:
        self.graph, self.document, self._agents, self._lineages = graph, graph.document, agents, lineages
        self.problems: list[Problem] = []
        self.names_unknown_agent = False
        self.outputs: dict[str, Schema] = {}
        self.bodies: dict[str, Schema] = {}
        """This holds the output schema of each node's step. For a loop, that is the output of its body."""
        self.used: defaultdict[str, set[tuple[str, ...]]] = defaultdict(set)
        """These are the paths that the flow reads, in its input and in each node's output."""
        self.called: dict[str, tuple[Contract, Schema]] = {}
        """For each node that calls an agent, this holds the agent's contract and the schema of what it is sent."""
        self.awaited: dict[str, EventSpec] = {}
        self.results: list[Schema] = []
        self._sure, self._local = certain(graph), dict[str, Schema]()
        self._node, self._ended = "", False
        self._place: Place = ()
        self.input = self._event(self.document.input, ("input",), scheduled=self.document.schedule is not None)
        self.output = self._event(self.document.output, ("output",), is_output=True)
        self._check()

    def _check(self) -> None:
        for code, steps in self.document.errors.items():
            for name in filter(None, (step.fallback for step in steps)):
                if name not in self._agents:
                    self.names_unknown_agent = True
                    self.problem(f"the fallback {name!r} is an unknown agent.", ("errors", code))
        positions = {node.id: position for position, node in enumerate(self.document.nodes)}
        for name in self.graph.order:
            self._node, self._place, self._ended = name, ("nodes", positions[name]), False
            self.outputs[name] = self._typed(self.graph.nodes[name])
            self.bodies.setdefault(name, self.outputs[name])
            self._ended = True
            self._check_references(self.graph.nodes[name].set, ("set",))
            for number in self.graph.leaving[name]:
                if condition := self.graph.edges[number].condition:
                    self._place = ("edges", number)
                    self._check_references(f"{{{{{condition} }}}}", ("condition",))
                    self.test(condition, ("condition",))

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

    def _event(self, name: str, place: Place, *, scheduled: bool = False, is_output: bool = False) -> EventSpec:
        """Return the most complete schema known for an event type. An undeclared type may be any object."""
        if scheduled:
            return plain_spec(name, TICK)
        if name in self.document.schemas:
            return plain_spec(name, self.declared(self.document.schemas[name], place))
        others = [party for party in self._lineages[name].current if party.name != self.document.id]
        if writers := [party for party in others if party.role == "writes"]:
            version = max(party.spec.version for party in writers)
            latest = [party for party in writers if party.spec.version == version]
            # A flow's schema is only what it happens to send, such as a literal, and so is no model for other writers.
            flows = {agent for agent, contract in self._agents.items() if contract.flow}
            if model := next((party.spec for party in latest if party.name not in flows), None):
                return plain_spec(name, navigation.inlined(model.emits), version)
            sent = [navigation.inlined(party.spec.emits) for party in latest]
            return plain_spec(name, {"type": "object"} if is_output else navigation.union(sent), version)
        if others:
            version = max(party.spec.version for party in others)
            read = [
                navigation.inlined(party.spec.as_writer().emits) for party in others if party.spec.version == version
            ]
            fields = {key: value for one in read for key, value in one.get("properties", {}).items()}
            required = [key for key in fields if any(key in one.get("required", ()) for one in read)]
            return plain_spec(name, {"type": "object", "properties": fields, "required": required}, version)
        unused = set(self._lineages.names) - {self.document.input, self.document.output}
        is_new = name not in self._lineages.names  # The registry may know it only from this flow's last start.
        if is_new and (nearest := difflib.get_close_matches(name, unused, n=1, cutoff=0.9)):
            self.problem(
                f"no agent knows the event {name!r}. Did you mean {nearest[0]!r}? If not, add it to schemas:", place
            )
        return plain_spec(name, {"type": "object"})

    def declared(self, schema: Schema, place: Place) -> Schema:
        """Check that a schema written in the flow describes an object, and return it with its references inlined."""
        try:
            documents.problems(schema, {})
        except ValueError as error:
            self.problem(f"this is not a JSON Schema: {str(error).partition(chr(10))[0]}", place)
            return {"type": "object"}
        if schema.get("type", "object") != "object":
            self.problem("this must be the schema of an object", place)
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

    def calls(self, agent: str, value: Any) -> Schema:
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
        whose, is_a_flow = f"the input of {agent}", contract.flow is not None
        sent = self._fitting(value, contract.input, whose, ("params", "input"), is_a_flow=is_a_flow)
        self.called[self._node] = contract, sent
        returned = [navigation.inlined(spec.emits) for spec in contract.outputs]
        if contract.may_return_none:
            returned.append({"type": "null"})
        return navigation.union(returned)

    def awaits(self, event_type: str) -> Schema:
        self.awaited[self._node] = self._event(event_type, ("params", "event"))
        return self.awaited[self._node].emits

    def for_each(self, over: Any, body: Node) -> Schema:
        items, outer = self.of(over), self._place
        if navigation.kinds(items) - {"array", *(["null"] if shapes.GUESS in items else ())}:
            self.problem("a loop goes over a list, and this may be something else", ("params", "over"))
        self._local = {"item": navigation.items_of(items), "index": {"type": "integer"}}
        self._place = (*outer, "params", "do")
        if body.set or (not body.is_step and (body.errors or body.timeout)):
            self.problem("set belongs on the loop itself, and a transform has no timeout or ladder")
        self.bodies[self._node] = self._typed(body)
        self._local, self._place = {}, outer
        return self.bodies[self._node]

    def returns(self, value: Any) -> Schema:
        self.results.append(self._fitting(value, self.output, "", ("params", "value")))
        return self.results[-1]
