"""The address of a fact, which is one write-once message in a run's log.

A fact lives at `<namespace>.run.<run>.<kind>.<agent>.<step>.<label>`. The facts of one step form its journal, and each
is written on condition that the one before it is still the journal's last. So a step has one history, whoever races,
and that history ends in one outcome. The kind decides which consumer delivers a fact. `entries` says what it means.
"""

from __future__ import annotations

import hashlib
import re
from typing import NamedTuple

OUT = "out"
"""The kind of a step's outcome, and of an event that was published or emitted. Subscribers receive these."""
REPLY = "reply"
"""The kind of the outcome of a step that was called. Subscribers and joins never see it."""
CALL = "call"
"""The kind of a request, which calls one agent and holds its input."""
ASK = "ask"
"""The kind of a call's input where that is stored by itself, as the wire protocol has it."""
WAIT, PARKED = "wait", "parked"
"""The kinds of a short and of a long wait."""
TO, ANSWER = "to", "answer"
"""The kinds of a prompt that runs the handler, and of one that does not."""
DISPATCH = "go"
"""The kind of the fact that takes a step out of its agent's line."""
NOTE = "note"
"""The kind of a fact that no consumer delivers."""
STOP = "stop"
"""The kind of the fact that ends a step without an outcome, or that cancels a run."""

NONE, FAILED = "_none", "_failed"
"""The labels of the outcomes that are not events. Any other label that begins with "_" is `_<verb>-<position>`."""

DECISION_LABELS = tuple(f"_decision-{number}" for number in range(100))
"""Only these labels make a fact a person's decision. They are few, so that permissions can deny every one to a team."""

ROOT, LATER = "_root", "_later"
"""These stand in the agent's place for a run's first event, and for one that was published to the run later."""

_STEP_TOKEN = re.compile(r"(\w+)(?:-g([0-9]{1,9}))?(?:-([eno])\w+)?")
_PLAIN_RUN_ID = re.compile(r"[A-Za-z0-9_-]{1,64}")


def digest(*parts: str) -> str:
    return hashlib.blake2b("\0".join(parts).encode(errors="surrogatepass"), digest_size=12).hexdigest()


def run_token(run_id: str) -> str:
    """Return the token for a run in subjects, which cannot hold dots, spaces, wildcards or much text."""
    return run_id if _PLAIN_RUN_ID.fullmatch(run_id) else f"={digest(run_id)}"


def is_run_token(text: str) -> bool:
    return _PLAIN_RUN_ID.fullmatch(text.removeprefix("=")) is not None


def root_id(run: str, event_type: str, version: int, data: bytes) -> str:
    """Return the id of a run's first event, from which every id and key in the run comes.

    It depends on the event, so a run's id that is used again after pruning gives other keys for other data.
    """
    return digest(run, ROOT, event_type, str(version), hashlib.sha256(data).hexdigest())


def step_id(event_id: str, agent: str) -> str:
    """Return the id of the step that a subscriber owes for an event."""
    return digest(event_id, agent)


def label_token(label: str) -> str:
    return label.replace(".", "~")


def addressed(kind: str, recipient: str) -> str:
    """Return the kind token of a request or a reply that only this agent's consumer delivers."""
    return f"{kind}~{recipient}"


class Address(NamedTuple):
    """A fact's subject, without the namespace."""

    run: str
    kind: str
    agent: str
    step: str
    label: str

    @classmethod
    def parse(cls, subject: str) -> Address | None:
        tokens = subject.split(".")
        if len(tokens) != 7:
            return None
        return cls(tokens[2], tokens[3], tokens[4], tokens[5], tokens[6].replace("~", "."))

    def subject(self, prefix: str) -> str:
        return f"{prefix}.{self.run}.{self.kind}.{self.agent}.{self.step}.{self.label.replace('.', '~')}"

    @property
    def journal(self) -> Address:
        """The pattern that matches every fact in the same journal."""
        return Address(self.run, "*", self.agent, self.step, "*")

    @property
    def is_root(self) -> bool:
        return self.agent == ROOT and self.kind in (OUT, ASK)

    @property
    def is_outcome(self) -> bool:
        return self.kind == OUT or self.kind.partition("~")[0] == REPLY

    @property
    def verb(self) -> str:
        return self.label[1:].partition("-")[0] if self.label.startswith("_") else ""

    @property
    def position(self) -> int:
        """How many facts come before this one in its journal."""
        digits = self.label.rpartition("-")[2]
        return int(digits) if digits.isascii() and digits.isdigit() and len(digits) < 10 else 0


def matching(run: str = "*", kind: str = "*", agent: str = "*", step: str = "*", label: str = "*") -> Address:
    """Return an address with wildcards."""
    return Address(run, kind, agent, step, label)


EMITTED, ANNOUNCED, KEYED = "e", "n", "o"
"""A fact beside a journal is an emitted event, the event that announces an escalation, or something stored by key."""


def step_token(step: str, generation: int) -> str:
    """Return the step's part of an address. Each redrive begins a new journal, which is the step's next generation."""
    return f"{step}-g{generation}" if generation else step


def parse_token(token: str) -> tuple[str, int, str]:
    """Return the id, the generation and the aside of `<id>[-g<generation>][-<aside><which>]`.

    The aside is EMITTED, ANNOUNCED or KEYED for a fact that is stored beside the journal, and empty for one in it.
    """
    if "-" not in token or not (found := _STEP_TOKEN.fullmatch(token)):
        return token, 0, ""
    return found[1], int(found[2] or 0), found[3] or ""


def beside(token: str, aside: str, which: object) -> str:
    """Return the step token of a fact that is stored beside a journal."""
    return f"{token}-{aside}{which}"


def input_id(identity: str) -> str:
    """Return the id of the input of a call."""
    return f"{identity}-i"


def call_identity(caller: str, key: str) -> str:
    """Return the identity of a call, from that of the step that makes it. Its idempotency key comes from this."""
    return digest(caller, "call", key)


def call_step_id(identity: str, number: int) -> str:
    """Return the id of the step that answers a call. A call that failed is made again under the next number."""
    return digest(identity, str(number))


def fallback_step_id(wait: Address) -> str:
    """Return the id of the step in which a fallback answers this wait."""
    return digest(wait.step, wait.label)


def escalation_id(run: str, step: str, position: int) -> str:
    """Return an id that is short enough to type, and from which the step can be found."""
    return f"{digest(step, str(position))[:10]}@{run}"
