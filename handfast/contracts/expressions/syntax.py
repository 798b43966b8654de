"""This module parses an expression into a syntax tree, and finds what the tree refers to."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from handfast.contracts import jsontext
from handfast.contracts.expressions.errors import ExpressionError
from handfast.contracts.expressions.values import TYPE_NAMES, TypeName, wrap

if TYPE_CHECKING:
    from lark import Lark

LONGEST_EXPRESSION = 1000
DEEPEST = 200

_GRAMMAR = r"""
?expression: either | either "?" either ":" expression -> conditional
?either: both | either OR both -> binary
?both: relation | both AND relation -> binary
?relation: sum | relation RELATION sum -> binary
?sum: product | sum (PLUS | MINUS) product -> binary
?product: unary | product TIMES unary -> binary
?unary: member | (NOT | MINUS) unary -> prefix
?member: primary
    | member "." (NAME | QUOTED_NAME) -> select
    | member "." NAME "(" [items] ")" -> method
    | member "[" expression "]" -> index
?primary: NAME -> name
    | NAME "(" [items] ")" -> function
    | "(" expression ")"
    | "[" [items ","?] "]" -> list
    | "{" [pairs ","?] "}" -> map
    | INTEGER -> integer
    | FRACTION -> fraction
    | TEXT -> text
items: expression | items "," expression
pairs: expression ":" expression -> items | pairs "," expression ":" expression -> items

OR: "||"
AND: "&&"
RELATION: /<=|>=|==|!=|<|>|in\b/
PLUS: "+"
MINUS: "-"
TIMES: /[*%]|\/(?!\/)/
NOT: "!"
NAME: /[_a-zA-Z][_a-zA-Z0-9]*/
QUOTED_NAME: /`[^`]+`/
INTEGER: /(0[xX][0-9a-fA-F]+|[0-9]+)[uU]?/
FRACTION.2: /[0-9]*\.[0-9]+([eE][-+]?[0-9]+)?|[0-9]+[eE][-+]?[0-9]+/
TEXT.2: /[bB]?[rR](\"{3}.*?\"{3}|'{3}.*?'{3}|"[^"\n\r]*"|'[^'\n\r]*')/s
    | /[bB]?(\"{3}(\\.|[^\\])*?\"{3}|'{3}(\\.|[^\\])*?'{3}|"(\\.|[^\\"\n\r])*"|'(\\.|[^\\'\n\r])*')/s
%ignore /[ \t\n\f\r]+/
%ignore /\/\/[^\n]*/
"""
_WORDS = {"true": True, "false": False, "null": None}
_MACROS = {"all": (2,), "exists": (2,), "exists_one": (2,), "existsOne": (2,), "filter": (2,), "map": (2, 3)}
_ESCAPE = re.compile(r"\\([xX][0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|[0-3][0-7]{2}|.)", re.DOTALL)
_ESCAPED = dict(zip("abfnrtv\\?\"'`", "\a\b\f\n\r\t\v\\?\"'`", strict=True))


class Node(NamedTuple):
    """A node of a syntax tree.

    `value` is a literal's value, or the name of a variable, field, function, operator or macro. A macro's arguments are
    its collection, the name of its variable, and its expressions. A map's are its keys and values by turns.
    """

    kind: Literal["literal", "name", "select", "has", "call", "macro", "list", "map"]
    value: Any
    arguments: tuple[Node, ...]
    depth: int
    size: int


def _node(kind: Any, value: Any = None, *arguments: Node) -> Node:
    depth = 1 + max((argument.depth for argument in arguments), default=0)
    if depth > DEEPEST:
        raise ExpressionError(f"it is nested more than {DEEPEST} deep")
    return Node(kind, value, arguments, depth, 1 + sum(argument.size for argument in arguments))


class _Builder:
    """The parser calls the method that is named after each rule, with the parts that the rule has matched."""

    def conditional(self, parts: Any) -> Node:
        return _node("call", "?:", *parts)

    def binary(self, parts: Any) -> Node:
        left, operator, right = parts
        return _node("call", str(operator), _as_a_type(left, right), _as_a_type(right, left))

    def prefix(self, parts: Any) -> Node:
        return _node("call", str(parts[0]), parts[1])

    def select(self, parts: Any) -> Node:
        return _node("select", parts[1].strip("`"), parts[0])

    def index(self, parts: Any) -> Node:
        return _node("call", "[]", *parts)

    def method(self, parts: Any) -> Node:
        target, name, arguments = parts[0], str(parts[1]), parts[2] or []
        if len(arguments) not in _MACROS.get(name, ()):
            return _node("call", name, target, *arguments)
        if arguments[0].kind != "name":
            raise ExpressionError(f"the first argument of {name} must be a name, as in items.{name}(item, ...)")
        return _node("macro", name.replace("existsOne", "exists_one"), target, *arguments)

    def function(self, parts: Any) -> Node:
        name, arguments = str(parts[0]), parts[1] or []
        if name != "has":
            return _node("call", name, *arguments)
        if len(arguments) != 1 or arguments[0].kind != "select":
            raise ExpressionError("has takes one field, as in has(input.note)")
        return _node("has", arguments[0].value, *arguments[0].arguments)

    def name(self, parts: Any) -> Node:
        return _node("literal", _WORDS[parts[0]]) if parts[0] in _WORDS else _node("name", str(parts[0]))

    def items(self, parts: Any) -> Any:
        return parts if isinstance(parts[0], Node) else [*parts[0], *parts[1:]]

    def list(self, parts: Any) -> Node:
        return _node("list", None, *parts[0] or ())

    def map(self, parts: Any) -> Node:
        return _node("map", None, *parts[0] or ())

    def integer(self, parts: Any) -> Node:
        digits = parts[0].lower().rstrip("u")
        return _node("literal", int(digits, 16 if "x" in digits else 10))

    def fraction(self, parts: Any) -> Node:
        return _node("literal", jsontext.number(str(parts[0])))

    def text(self, parts: Any) -> Node:
        quoted = parts[0].lstrip("bBrR")
        prefix, quotes = parts[0][: -len(quoted)].lower(), 3 if len(quoted) >= 6 and len(set(quoted[:3])) == 1 else 1
        body, is_bytes = quoted[quotes:-quotes], "b" in prefix
        if is_bytes:  # Each character then stands for one byte.
            body = body.encode().decode("latin-1")
        body = body if "r" in prefix else _ESCAPE.sub(_unescaped, body)
        return _node("literal", wrap(body.encode("latin-1")) if is_bytes else body.encode().decode())


def _unescaped(escape: re.Match[str]) -> str:
    code = escape[1]
    if len(code) > 1:
        return chr(int(code, 8) if code[0].isdigit() else int(code[1:], 16))
    if code not in _ESCAPED:
        raise ExpressionError(f"\\{code} is not an escape. For a pattern, write a raw string such as r'\\d'")
    return _ESCAPED[code]


def _as_a_type(node: Node, other: Node) -> Node:
    """Read a name such as `int` as a type where it is compared with `type(...)`. Elsewhere it may be a field."""
    is_type = node.kind == "name" and node.value in TYPE_NAMES and (other.kind, other.value) == ("call", "type")
    return _node("literal", TypeName(node.value)) if is_type else node


@functools.cache
def _parser() -> Lark:
    from lark import Lark  # Building the parser takes a tenth of a second, and most agents have no expression.

    builder: Any = _Builder()
    return Lark(_GRAMMAR, start="expression", parser="lalr", transformer=builder)


@functools.lru_cache(maxsize=10_000)
def parse(expression: str) -> Node:
    """Raises ExpressionError."""
    if len(expression) > LONGEST_EXPRESSION:
        raise ExpressionError(f"it is over the limit of {LONGEST_EXPRESSION} characters")
    parser = _parser()
    from lark import UnexpectedInput

    try:
        tree: Any = parser.parse(expression)
    except UnexpectedInput as error:
        if getattr(getattr(error, "token", None), "type", None) == "$END":
            raise ExpressionError("it ends too soon") from None
        position = error.pos_in_stream or 0
        raise ExpressionError(f"{expression[position:][:20]!r} is not expected at character {position + 1}") from None
    except ValueError as error:
        raise ExpressionError(str(error)) from None
    return tree  # type: ignore[no-any-return]


def path_of(node: Node) -> tuple[str, ...] | None:
    """Return the names in a plain reference such as `input.customer.name`, or None for any other node."""
    if node.kind == "select":
        return (*start, node.value) if (start := path_of(node.arguments[0])) else None
    return (node.value,) if node.kind == "name" else None


def paths_in(node: Node, bound: frozenset[str] = frozenset()) -> Iterator[tuple[str, ...]]:
    """Yield each reference to a variable, other than to those that macros bind."""
    if path := path_of(node._replace(kind="select") if node.kind == "has" else node):
        if path[0] not in bound:
            yield path
    elif node.kind == "macro":
        collection, variable, *expressions = node.arguments
        yield from paths_in(collection, bound)
        for expression in expressions:
            yield from paths_in(expression, bound | {variable.value})
    else:
        for argument in node.arguments:
            yield from paths_in(argument, bound)
