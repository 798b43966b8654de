"""Finds a text that matches some regular expressions and not another, or shows that there is none."""

from __future__ import annotations

import functools
import importlib
import re
import warnings
from collections import deque
from typing import Any, NamedTuple

from handfast.contracts.schema.budget import spend, spend_once

_parser: Any = importlib.import_module("re._parser")
_MOST_STATES = 12_000
_MOST_NODES = 3_000
_MOST_WORK = 1_000_000
_WORK_IN_A_STEP = 4
_SHORT = 12
# One character from each group that \d, \w, \s and . tell apart in any of the engines.
_LETTERS = "a0A-_ .\n\r\t\x0b\x0c\x1c!\u00e9\u0663\u2003\u2028\u20ac"
_FOREIGN = re.compile(r"\[[^\]]*(\[|&&|--|~~)|\\[<>pPZ]|\{,")


class Undecided(Exception):
    """The expression uses something that is not modelled, or is too large."""


class Pattern(NamedTuple):
    source: str
    unicode: bool = True


def find(matching: tuple[Pattern, ...], avoiding: Pattern | None, shortest: int, longest: float) -> str | None:
    """The shortest such text, or None if there is none."""
    question = (matching, avoiding, shortest, longest)
    search = _searched(*question)
    spend_once(question, search.work // _WORK_IN_A_STEP)
    if search.is_undecided:
        raise Undecided
    return search.text


@functools.lru_cache(maxsize=2048)
def _searched(matching: tuple[Pattern, ...], avoiding: Pattern | None, shortest: int, longest: float) -> _Search:
    search = _Search()
    try:
        search.text = search.run(matching, avoiding, shortest, longest)
    except Undecided:
        search.is_undecided = True
    return search


class _Search:
    """This is one breadth-first search for a text. Its work is the number of states that it visits."""

    text: str | None = None
    is_undecided = False
    work = 0

    def run(self, matching: tuple[Pattern, ...], avoiding: Pattern | None, shortest: int, longest: float) -> str | None:
        machines = [_machine(pattern) for pattern in (*matching, *([avoiding] if avoiding else []))]
        if shortest > longest:
            return None
        self.work += sum(len(machine.moves) * 10 + len(machine.tests) * 500 for machine in machines)
        letters = _alphabet(machines)
        start = tuple(machine.close(frozenset({0}), first=True) for machine in machines)
        queue, seen, wanted = deque([(start, "")]), {(start, 0)}, [True] * len(matching) + [False] * bool(avoiding)
        while queue:
            states, text = queue.popleft()
            if len(text) >= shortest and [m.ends(s, not text) for m, s in zip(machines, states, strict=True)] == wanted:
                return text
            for letter in letters if len(text) < longest else ():
                after = tuple(machine.step(state, letter) for machine, state in zip(machines, states, strict=True))
                key = (after, min(len(text) + 1, shortest))
                if key not in seen and all(m.alive(s) for m, s in zip(machines[: len(matching)], after, strict=False)):
                    seen.add(key)
                    queue.append((after, text + letter))
            self.work += len(letters) * (4 + sum(map(len, states)))
            if len(seen) > _MOST_STATES or self.work > _MOST_WORK:
                raise Undecided
        return None


def matches(source: str, text: str) -> bool | None:
    """None where the engines that a reader may use disagree, or cannot say."""
    spend(1 + len(text) // 50)
    if not text.isascii() or not text.isprintable() or _FOREIGN.search(source):
        return None
    try:
        if len(text) > _SHORT and may_backtrack(source):
            return _machine(Pattern(source)).finds(text)
        with warnings.catch_warnings(action="ignore"):
            return re.search(source, text) is not None
    except (re.error, Undecided):
        return None


@functools.lru_cache(maxsize=512)
def may_backtrack(source: str) -> bool:
    """Whether Python's engine may take very long, as it can with a repeat of repeats or with many in a row."""
    is_nested = re.search(r"[*+?}|].*\)[*+{]", source) is not None
    return is_nested or len(re.findall(r"[*+]|,\}", source)) > 3


def _alphabet(machines: list[_Machine]) -> list[str]:
    edges = {edge for machine in machines for edge in machine.edges}
    if any(machine.classes for machine in machines) and max(edges, default=0) > 0x80:
        raise Undecided
    points = sorted(edge for edge in edges if 0 <= edge <= 0x10FFFF and not 0xD800 <= edge <= 0xDFFF)
    groups: dict[tuple[bool, ...], str] = {}
    for letter in (*_LETTERS, *map(chr, [*range(33, 128), *points, 0xE000, *range(33)])):
        groups.setdefault(tuple(_fits(test, letter, m.unicode) for m in machines for test in m.tests), letter)
    return list(groups.values())


@functools.lru_cache(maxsize=512)
def _machine(pattern: Pattern) -> _Machine:
    try:
        with warnings.catch_warnings(action="ignore"):
            parsed = _parser.parse(pattern.source)
    except (re.error, OverflowError):
        raise Undecided from None
    if parsed.state.flags & ~re.UNICODE or _FOREIGN.search(pattern.source):
        raise Undecided
    return _Machine(parsed, pattern.unicode)


class _Machine:
    """A nondeterministic automaton that looks for the expression anywhere in a text."""

    def __init__(self, parsed: Any, unicode: bool) -> None:
        self.unicode, self.classes = unicode, False
        self.edges: set[int] = set()
        self.tests: list[Any] = []
        self.moves: list[list[tuple[Any, int]]] = [[("all", 0)]]
        self.final = self._link(self._sequence(parsed, self._link(0, "free")), "free")
        self.moves[self.final].append(("all", self.final))
        self.anchored = self.close(frozenset({0})) if self._only_at_start() else None
        self._steps: dict[tuple[frozenset[int], str], frozenset[int]] = {}

    def _only_at_start(self) -> bool:
        return all(
            test in ("free", "start") for state in self.close(frozenset({0})) - {0} for test, _ in self.moves[state]
        )

    def _link(self, state: int, test: Any) -> int:
        if len(self.moves) > _MOST_NODES:
            raise Undecided
        self.moves.append([])
        self.moves[state].append((test, len(self.moves) - 1))
        return len(self.moves) - 1

    def _sequence(self, items: Any, state: int) -> int:
        for operation, argument in items:
            state = self._item(str(operation), argument, state)
        return state

    def _item(self, name: str, argument: Any, state: int) -> int:
        if name in ("LITERAL", "NOT_LITERAL", "ANY", "IN"):
            return self._link(state, self._test(name, argument))
        if name == "AT" and "BOUNDARY" not in str(argument):
            return self._link(state, "start" if "BEGINNING" in str(argument) else "end")
        if name == "SUBPATTERN" and not argument[1] and not argument[2]:
            return self._sequence(argument[3], state)
        if name == "BRANCH":
            return self._join([self._sequence(branch, self._link(state, "free")) for branch in argument[1]])
        if name not in ("MAX_REPEAT", "MIN_REPEAT"):
            raise Undecided
        least, most, body = argument
        for _ in range(least):
            state = self._sequence(body, self._link(state, "free"))
        exits = [self._link(state, "free")]
        if most == _parser.MAXREPEAT:
            self.moves[self._sequence(body, self._link(exits[0], "free"))].append(("free", exits[0]))
        else:
            for _ in range(most - least):
                exits.append(self._sequence(body, self._link(exits[-1], "free")))
        return self._join(exits)

    def _join(self, states: list[int]) -> int:
        joined = self._link(states[0], "free")
        for state in states[1:]:
            self.moves[state].append(("free", joined))
        return joined

    def _test(self, name: str, argument: Any) -> Any:
        items = [(str(kind), value) for kind, value in argument] if name == "IN" else []
        if name != "IN":
            breaks = (10,) if self.unicode else (10, 13, 0x2028, 0x2029)
            items = [("LITERAL", point) for point in (breaks if name == "ANY" else [argument])]
        ranges = [
            (value, value) if kind == "LITERAL" else value for kind, value in items if kind in ("LITERAL", "RANGE")
        ]
        classes = [str(value) for kind, value in items if kind == "CATEGORY"]
        self.classes |= bool(classes)
        self.edges |= {edge for low, high in ranges for edge in (low, high + 1) if name != "ANY"}
        test = (name in ("ANY", "NOT_LITERAL") or items[0][0] == "NEGATE", ranges, classes)
        if test not in self.tests:
            self.tests.append(test)
        return test

    def close(self, states: frozenset[int], first: bool = False, last: bool = False) -> frozenset[int]:
        free = ("free", "start" if first else "free", "end" if last else "free")
        found, pending = set(states), list(states)
        while pending:
            for test, target in self.moves[pending.pop()]:
                if test in free and target not in found:
                    found.add(target)
                    pending.append(target)
        return frozenset(found)

    def step(self, states: frozenset[int], letter: str) -> frozenset[int]:
        if (states, letter) not in self._steps:
            moves = (move for state in states for move in self.moves[state])
            after = self.close(frozenset(target for test, target in moves if _fits(test, letter, self.unicode)))
            self._steps[states, letter] = frozenset({self.final}) if self.final in after else after
        return self._steps[states, letter]

    def finds(self, text: str) -> bool:
        states = self.close(frozenset({0}), first=True)
        for letter in text:
            spend(1 + len(states) // _WORK_IN_A_STEP)
            states = self.step(states, letter)
        return self.ends(states, not text)

    def alive(self, states: frozenset[int]) -> bool:
        return states != self.anchored

    def ends(self, states: frozenset[int], empty: bool) -> bool:
        return self.final in self.close(states, first=empty, last=True)


def _fits(test: Any, letter: str, unicode: bool) -> bool:
    if isinstance(test, str):
        return test == "all"
    negated, ranges, classes = test
    inside = any(low <= ord(letter) <= high for low, high in ranges)
    return bool(negated) != (inside or any(_in_class(name, letter, unicode) for name in classes))


def _in_class(name: str, letter: str, unicode: bool) -> bool:
    if "SPACE" in name:
        inside = letter.isspace() and not "\x1c" <= letter <= "\x1f"
    else:
        inside = (unicode or letter.isascii()) and (
            letter.isdecimal() if "DIGIT" in name else letter.isalnum() or letter == "_"
        )
    return inside != ("NOT" in name)
