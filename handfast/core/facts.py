"""Facts: the write-once entries of a run's log. This module names and describes them, and does no I/O.

A fact lives at `<namespace>.run.<run>.<kind>.<agent>.<step>.<label>`. All the facts of one step form its journal,
and each is written on condition that the one it answers is still the journal's last. So a step's history is one
line, whoever races, and it ends in one outcome.
"""

from __future__ import annotations

import hashlib
import re
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import NamedTuple

FORMAT = "1"

# Kinds.
OUT = "out"
"""A step's outcome, or an event that it emitted. The label is the event's type, NONE or FAILED."""
REPLY = "reply"
"""The outcome of a step that is taken as a fallback or for a call. Subscribers and joins never see it."""
ASK = "ask"
"""The event that an agent is called with, by `ctx.call` or from outside. Subscribers never see it."""
WAIT, PARKED = "wait", "parked"
"""A short and a long wait: for a retry, a fallback, a person, or a join's inputs."""
TO, ANSWER = "to", "answer"
"""What gives a step its next turn, with and without a call of the handler."""
NOTE = "note"
"""Changes nothing by itself: that an attempt has begun, a result of `ctx.once`, or a turn of a conversation."""
STOP = "stop"
"""Ends a step that has no outcome, or cancels a run."""

# Outcomes that are not events. Any other label that begins with "_" is `_<verb>-<position in the journal>`.
NONE = "_none"
FAILED = "_failed"

# Authors that are not agents.
ROOT = "_root"
LATER = "_later"

# Attributes that every fact of a run copies from its cause. The ones ending in "ref" name a blob.
INHERITED = ("correlationid", "correlationidref", "metadata", "metadataref", "tokenbudget", "traceparent", "tracestate")

_FINDS_ITS_CAUSE = frozenset(("causationid", "causationagent", "causationseq", "lineage"))
_ANCESTOR = re.compile(r"([^,=]+)=([A-Za-z0-9-]+)")
_STEP_TOKEN = re.compile(r"(\w+)(?:-g([0-9]{1,9}))?(?:-([eno])\w+)?")
_PLAIN_RUN_ID = re.compile(r"[A-Za-z0-9_-]{1,64}")


def digest(*parts: str) -> str:
    return hashlib.blake2b("\0".join(parts).encode(errors="surrogatepass"), digest_size=12).hexdigest()


def run_token(run_id: str) -> str:
    """A run's place in subjects, which cannot hold dots, spaces, wildcards or much text."""
    return run_id if _PLAIN_RUN_ID.fullmatch(run_id) else f"={digest(run_id)}"


def is_run_token(text: str) -> bool:
    return _PLAIN_RUN_ID.fullmatch(text.removeprefix("=")) is not None


def step_id(cause_id: str, agent: str) -> str:
    return digest(cause_id, agent)


def label_token(label: str) -> str:
    return label.replace(".", "~")


class Address(NamedTuple):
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
        return f"{prefix}.{self.run}.{self.kind}.{self.agent}.{self.step}.{label_token(self.label)}"

    @property
    def is_event(self) -> bool:
        return self.kind == OUT and not self.label.startswith("_")

    @property
    def holds_event(self) -> bool:
        """Also if it is for one agent only."""
        return self.kind in (OUT, REPLY, ASK) and not self.label.startswith("_")

    @property
    def is_root(self) -> bool:
        return self.agent == ROOT and self.kind in (OUT, ASK)

    @property
    def verb(self) -> str:
        return self.label[1:].partition("-")[0] if self.label.startswith("_") else ""

    @property
    def position(self) -> int:
        digits = self.label.rpartition("-")[2]
        return int(digits) if digits.isascii() and digits.isdigit() and len(digits) < 10 else 0

    @property
    def id(self) -> str:
        return self.step if self.kind == OUT else f"{self.step}.{self.label}"


class StepToken(NamedTuple):
    """The step's part of an address: `<id>[-g<generation>][-<aside><which>]`."""

    id: str
    generation: int
    """Each redrive opens the next."""
    aside: str
    """For a fact beside the journal: "e" for an emitted event, "n" for a notice, "o" for a result of `ctx.once`."""

    @classmethod
    def parse(cls, token: str) -> StepToken:
        if "-" not in token:
            return cls(token, 0, "")
        found = _STEP_TOKEN.fullmatch(token)
        return cls(found[1], int(found[2] or 0), found[3] or "") if found else cls(token, 0, "")

    def __str__(self) -> str:
        return f"{self.id}-g{self.generation}" if self.generation else self.id


def matching(run: str = "*", kind: str = "*", agent: str = "*", step: str = "*", label: str = "*") -> Address:
    """An address with wildcards."""
    return Address(run, kind, agent, step, label)


@dataclass(eq=False, slots=True)
class Fact:
    address: Address
    attributes: dict[str, str]
    """The CloudEvents attributes, decoded."""
    data: bytes | None = field(default=None, repr=False)
    """The message's body, or None if only its headers are at hand. `Log.data` always has the whole."""
    seq: int = 0
    at: float = 0.0
    """When the server stored it, by the server's clock."""

    def number(self, attribute: str) -> int:
        text = self.attributes.get(attribute, "")
        return int(text) if text.isascii() and text.isdigit() and len(text) < 19 else 0

    @property
    def cause(self) -> str | None:
        """The id of the event that this fact's step answers."""
        return self.attributes.get("causationid")

    @property
    def cause_type(self) -> str:
        return next((name for name, ancestor in self.lineage.items() if ancestor == self.cause), "")

    @property
    def lineage(self) -> dict[str, str]:
        """The id of the nearest ancestor of each event type."""
        return dict(_ANCESTOR.findall(self.attributes.get("lineage", "")))

    @property
    def is_foreign(self) -> bool:
        """Something else wrote it, or left out what its kind needs.

        Permissions cannot prevent that, since they do not cover reply addresses.
        """
        attributes, address = self.attributes, self.address
        if "format" not in attributes or attributes.get("specversion") != "1.0":
            return True
        if attributes["format"] != FORMAT or address.kind in (NOTE, STOP):
            return False
        if address.kind in (OUT, REPLY, ASK):
            return "dataversion" not in attributes and not address.label.startswith("_")
        return address.kind not in (WAIT, PARKED, TO, ANSWER) or not attributes.keys() >= _FINDS_ITS_CAUSE

    @property
    def ends_its_journal(self) -> bool:
        """Nothing can be added after a foreign message, since each write names the fact that it follows."""
        return self.address.kind in (OUT, REPLY, STOP) or self.is_foreign

    @property
    def defect(self) -> str | None:
        """Why this message, which sits where an event should, cannot be taken for one."""
        attributes = self.attributes
        if self.is_foreign:
            return "it is not a handfast CloudEvent, with a format and a dataversion"
        if attributes["format"] != FORMAT:
            return f"it is in format {attributes['format']!r}, and this release reads {FORMAT}: upgrade handfast"
        if attributes.get("type") != self.address.label:
            return f"its ce-type is {attributes.get('type')!r}"
        return None

    def siblings_heritage(self) -> dict[str, str]:
        """The attributes of any other fact in the same journal."""
        shared = (*INHERITED, "causationid", "causationagent", "causationseq", "lineage", "hops")
        return {name: self.attributes[name] for name in shared if name in self.attributes}

    def heritage(self) -> dict[str, str]:
        """The attributes of any fact that this event causes."""
        lineage = {**self.lineage, self.address.label: self.address.step}
        return {
            **{name: self.attributes[name] for name in INHERITED if name in self.attributes},
            "causationid": self.address.step,
            "lineage": ",".join(f"{name}={ancestor}" for name, ancestor in lineage.items()),
            "hops": str(self.number("hops") + 1),
        }


def draft(address: Address, data: bytes, attributes: dict[str, str]) -> Fact:
    """A fact that is yet to be stored."""
    envelope = {
        "specversion": "1.0",
        "id": address.id,
        "source": f"/agents/{address.agent}",
        "type": f"handfast.{address.verb}" if address.verb else address.label,
        "time": datetime.now(UTC).isoformat(),
        "datacontenttype": "application/json",
        "format": FORMAT,
        "datasha256": hashlib.sha256(data).hexdigest(),
    }
    return Fact(address, attributes | envelope, data)
