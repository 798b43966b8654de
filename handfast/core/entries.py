"""What a fact says: its typed entry, and the fact that holds it.

The rest of handfast reads `fact.entry`, and never a header or a label. `encoding` turns entries into CloudEvents
attributes and back. The larger data of some entries is the message's body, for which `bodies` has the models.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import ClassVar

from handfast.core.facts import ASK, OUT, Address, input_id

FORMAT = 2
"""The highest format of fact that this release reads. A fact is written in the lowest format that can express it."""
FORMATS = ("1", "2")
MOST_EMITS = 10_000
LATEST_TIME = 2.5e11
"""A POSIX time in the year 9892. A later due time is read as this, so that `datetime` can hold it."""

Attributes = dict[str, str]


@dataclass(slots=True, kw_only=True)
class Entry:
    verb: ClassVar[str] = ""
    """Names the entry in its label."""
    ends_journal: ClassVar[bool] = False
    is_note: ClassVar[bool] = False
    """A note records something, and leaves the step in the state that it was in."""


@dataclass(slots=True, kw_only=True)
class Malformed(Entry):
    """A message that handfast did not write, or that lacks what its kind needs. It fails the step that it lands on.

    Permissions cannot prevent such a message, since they do not cover reply addresses.
    """

    ends_journal = True


@dataclass(slots=True, kw_only=True)
class Outcome(Entry):
    ends_journal = True
    contract: str = ""
    attempt: int = 0
    duration_ms: int = 0
    answered_by: str = ""
    """The fallback or the person whose answer the step adopted."""
    as_of: float | None = None
    """When the fact that decided the step was stored, if the step only had to take note of that."""
    for_step: str = ""
    """In a reply to a flow, the id of the flow's step."""


@dataclass(slots=True, kw_only=True)
class Output(Outcome):
    """An event that was published, returned, emitted or given to a call. With no `type`, a step returned None."""

    type: str = ""
    version: int = 0
    emit_count: int = 0
    """How many emitted events are stored with this outcome, and are then relayed as facts of their own."""
    record: str = ""
    """For a flow, its last move."""
    awaited_seq: int = 0
    """For a flow's wait node, the sequence of the event that it took."""
    called: str = ""
    published_by: str = ""
    publisher: str = ""


@dataclass(slots=True, kw_only=True)
class Failed(Outcome):
    code: str = ""
    left_effects: bool = False
    """The attempt began an effect through its context, which was not certainly refused. A call does not count."""


RETRY, FALLBACK, ESCALATION, GATHER = "retry", "fallback", "escalation", "gather"
SLEEP, EVENT, DEADLINE = "sleep", "event", "deadline"
UNDO = "undo"
"""The reason of a step whose ladder has reached `Undo`. It waits only until it has cancelled its run."""


@dataclass(slots=True, kw_only=True)
class Wait(Entry):
    """The step does nothing until one prompt answers this fact, so a race between people or timers has one winner."""

    reason: str
    """One of the constants above, and the verb in the label."""
    due: float | None = None
    code: str = ""
    rung: str = ""
    attempt: int = 0
    group: str = ""
    escalation: str = ""
    remind: float | None = None
    """How many seconds pass between the announcements of an escalation."""
    fallback: str = ""
    unusable: str = ""
    """Why the fallback was not called."""
    event: str = ""
    times_out: bool = False
    refused: str = ""
    """For a join that gathers afresh, the sequences of the late events that it passes over, with commas between."""
    has_waited: bool = False
    """The join has once waited for publishers until its deadline, so it waits again only for what it must have."""
    has_open_calls: bool = False
    """The attempt ended while calls that it had made were open."""
    left_effects: bool = False
    """As in `Failed`."""
    for_step: str = ""
    """For a flow's deadline, which is stored beside the journal, the id of the flow's step."""

    @property
    def hands_over(self) -> bool:
        """Whether a fallback or a person is asked to do the step's work. The step's own calls are stopped first."""
        return bool(self.fallback) or self.reason == ESCALATION


@dataclass(slots=True, kw_only=True)
class Prompt(Entry):
    """A fact that asks the step's agent to act."""


@dataclass(slots=True, kw_only=True)
class Call(Prompt):
    """Begins a step that is taken for another step: a fallback, a call, a flow's node or an approval."""

    verb = "call"
    identity: str = ""
    caller: str = ""
    attempt_id: str = ""
    content: str = ""
    key: str = ""
    scope: str = ""
    """With `content` and `key`, this is what a handler's next attempt finds the call by. `Effect` describes them."""
    approval: bool = False
    callers: str = ""
    """The agents in the chain of calls and fallbacks that led here, with commas between."""
    may_finish: bool = False
    """The caller's attempt may finish after its run is cancelled, and so may one of this step."""
    node: str = ""
    flow: str = ""
    """If the flow runs this node itself, the digest of the flow version."""
    visit: int = 0
    """For a wait node, which of the events after `after_seq` it takes."""
    after_seq: int = 0
    since: float | None = None
    """For a wait node, when the nodes before it had ended."""


@dataclass(slots=True, kw_only=True)
class Request(Call):
    """A call and its input in one fact, which is stored under the caller's name. It is the cause of the called step."""

    verb = "request"
    is_note = True
    callee: str = ""
    step: str = ""
    """The id of the called step."""
    type: str = ""
    version: int = 0
    number: int = 0
    """How many times this call was made before."""
    series: str = ""
    """What the ids of the steps that answered it then come from, if that is not `identity`."""
    record: str = ""
    """For a flow, the move that made this call."""
    undoes: str = ""
    """If the request begins an undo, the id of the step that is undone."""
    result_seq: int = 0
    """The sequence of that step's result."""
    obstacle: str = ""
    """Why the undo cannot run, so that a person has to do it."""
    flow_input_seq: int = 0
    """If a node's undo needs its flow's place in a line, the sequence of the flow's input, which has the key."""


@dataclass(slots=True, kw_only=True)
class Closed(Prompt):
    """A join has chosen its inputs."""

    verb = "closed"


@dataclass(slots=True, kw_only=True)
class Redriven(Prompt):
    verb = "redrive"


@dataclass(slots=True, kw_only=True)
class Resumed(Prompt):
    verb = "resume"


@dataclass(slots=True, kw_only=True)
class Due(Prompt):
    """A wait has reached its due time."""

    verb = "due"
    for_step: str = ""


@dataclass(slots=True, kw_only=True)
class Replied(Prompt):
    """A fallback has stored its outcome."""

    verb = "reply"


@dataclass(slots=True, kw_only=True)
class Decided(Prompt):
    """A person has answered an escalation."""

    verb = "decision"


@dataclass(slots=True, kw_only=True)
class Unverified(Prompt):
    """It reads as a decision, but under a label that a team may write too. So no agent acts on it."""

    verb = "decision"


@dataclass(slots=True, kw_only=True)
class Note(Entry):
    is_note = True


@dataclass(slots=True, kw_only=True)
class Started(Note):
    """An attempt has begun. If no fact follows, the attempt crashed."""

    verb = "started"
    nonce: str = ""
    may_finish: bool = False
    """A cancellation does not stop this attempt, because an undo needs its result."""


@dataclass(slots=True, kw_only=True)
class Released(Note):
    """A replica that was stopping has handed its attempt back."""

    verb = "released"
    is_unused: bool = False
    """The handler had not been called."""


@dataclass(slots=True, kw_only=True)
class InLine(Note):
    """A replica has left a step that began with a prompt to its agent's line."""

    verb = "lined"


@dataclass(slots=True, kw_only=True)
class Dispatched(Note):
    """The step has reached the head of its agent's line. Whichever replica receives this responds to its input."""

    verb = "dispatched"
    is_first: bool = False
    """No replica has been given the step's input before."""


@dataclass(slots=True, kw_only=True)
class Chosen(Note):
    """Carries a join's choice of inputs while the handler is at work, where no `Closed` holds it."""

    verb = "chosen"


@dataclass(slots=True, kw_only=True)
class Progress(Note):
    """Holds a flow's move in its body, where no request or outcome carries it."""

    verb = "progress"


TURN, TOOL = "turn", "tool"
"""The topics of a conversation's memos."""
EXCHANGE, QUEUED = "exchange", "queued"
"""The topics of what a conversation adds to a thread, and of the note that it had to wait for its turn there."""
GATHERING = "gathering"
"""The topic of the note by which a replica releases a join's trigger."""
EFFECT = "effect"
"""The topic of the notes in a step's journal of effects."""
INPUT = "input"
"""The topic of a step's input as its handler got it, where a default factory may have added to it."""
NO_EFFECTS = frozenset((TURN, EXCHANGE, QUEUED, GATHERING, INPUT))
"""A memo with one of these topics records nothing that a later attempt could do twice."""


@dataclass(slots=True, kw_only=True)
class Memo(Note):
    """A value that a handler stored by key: a result of `ctx.once`, a model's turn or a tool's result."""

    topic: str = "once"
    """The verb in the label."""
    for_step: str = ""
    flow: str = ""
    input_tokens: int = 0
    output_tokens: int = 0
    nano_cost: int | None = None
    model: str = ""
    """For a turn, the language model that answered."""
    team: str = ""
    """For a turn, the team that owned the agent then."""
    summarises_a_thread: bool = False
    """The turn holds what other runs have said in a thread, so it goes when one of them is erased."""
    thread: str = ""
    """For an exchange, the key of its thread."""


@dataclass(slots=True, kw_only=True)
class Stopped(Entry):
    verb = "stopped"
    ends_journal = True


@dataclass(slots=True, kw_only=True)
class Cancelled(Stopped):
    """The whole run is cancelled."""

    verb = "cancelled"


# Every fact of a run copies these from its cause. The ones that end in "ref" name a blob.
_INHERITED = (
    "correlationid",
    "correlationidref",
    "metadata",
    "metadataref",
    "tokenbudget",
    "traceparent",
    "tracestate",
    "undoing",
)
_OF_A_JOURNAL = (*_INHERITED, "causationid", "causationagent", "causationseq", "lineage", "hops")
_REFERENCES = ("dataref", "correlationidref", "metadataref", "labelsref", "emitsref")
FOLLOWS = "follows"
"""A draft moves this from the attributes that it inherits to its own field, so it is never stored."""
_ANCESTOR = re.compile(r"([^,=]+)=([A-Za-z0-9-]+)")


@dataclass(eq=False, slots=True)
class Fact:
    """One message of the log, or the draft of one."""

    address: Address
    entry: Entry
    attributes: Attributes = field(repr=False)
    """The CloudEvents attributes, which only this module, `encoding`, the log and tracing read."""
    data: bytes | None = field(default=None, repr=False)
    """The message's body, or None if only its headers are at hand. `Log.data` always has the whole."""
    seq: int = 0
    at: float = 0.0
    """When the server stored the fact, by the server's clock."""
    follows: int = 0
    """For a draft, this is the sequence of a fact of its run. If that has been removed, the draft is not stored."""
    # These follow from the fields above. They are read many times for each fact, so they are worked out once.
    is_malformed: bool = field(init=False, repr=False)
    is_event: bool = field(init=False, repr=False)
    """Whether this is in the place of an event that subscribers receive, even if it is malformed."""
    event_type: str = field(init=False, repr=False)
    """The type of the event that this fact holds or should hold, and otherwise empty."""
    event_version: int = field(init=False, repr=False)
    event_id: str = field(init=False, repr=False)
    """The id by which the facts that this event causes name it."""

    def __post_init__(self) -> None:
        entry, (_, kind, _, self.event_id, label) = self.entry, self.address
        self.is_malformed, self.is_event = type(entry) is Malformed, kind == OUT and label[0] != "_"
        if type(entry) is Output:
            self.event_type, self.event_version = entry.type, entry.version
        elif type(entry) is Request:
            self.event_type, self.event_version, self.event_id = entry.type, entry.version, input_id(entry.identity)
        else:
            self.event_type, self.event_version = "" if label[0] == "_" else label, 0

    def without_body(self) -> Fact:
        return Fact(self.address, self.entry, self.attributes, None, self.seq, self.at)

    @property
    def output(self) -> Output:
        """The entry of an event. For anything else, an entry with every field empty."""
        return self.entry if isinstance(self.entry, Output) else Output()

    @property
    def defect(self) -> str | None:
        """Why this message, which is in the place of an event, cannot be taken for one."""
        if self.is_malformed:
            return "it is not a handfast CloudEvent, with a format and a dataversion"
        if (found := self.attributes["format"]) not in FORMATS:
            return f"it is in format {found!r}, and this release reads up to {FORMAT}: upgrade handfast"
        if self.attributes.get("type") != self.event_type:
            return f"its ce-type is {self.attributes.get('type')!r}"
        return None

    @property
    def cause_id(self) -> str:
        """The id of the event that this fact's step answers."""
        return self.attributes.get("causationid", "")

    @property
    def cause_seq(self) -> int:
        return self._number("causationseq")

    @property
    def cause_address(self) -> Address | None:
        """Where the cause is, unless it is a request."""
        for name, ancestor in self.lineage.items():
            if ancestor == self.cause_id:
                kind = ASK if ancestor.endswith(input_id("")) else OUT
                return Address(self.address.run, kind, self.attributes.get("causationagent", ""), ancestor, name)
        return None

    @property
    def lineage(self) -> dict[str, str]:
        """The id of the nearest ancestor of each event type."""
        return dict(_ANCESTOR.findall(self.attributes.get("lineage", "")))

    def ancestor(self, event_type: str) -> str | None:
        """Return the id of the nearest ancestor of one event type."""
        return self.lineage.get(event_type) if event_type in self.attributes.get("lineage", "") else None

    @property
    def repeats_an_ancestor(self) -> bool:
        """Whether an earlier event of the same type led to this one, or a call has come back to one of its callers."""
        if isinstance(self.entry, Request):
            return not self.entry.flow and self.entry.callee in self.entry.callers.split(",")
        return self.is_event and self.ancestor(self.address.label) is not None

    @property
    def choice(self) -> str:
        """In the first fact of a join's step that has no `Closed`, the inputs that were chosen."""
        return self.attributes.get("choice", "")

    @property
    def is_undoing(self) -> bool:
        """Whether the fact follows from an undo, and so goes on although its run is cancelled."""
        return "undoing" in self.attributes

    @property
    def hops(self) -> int:
        return self._number("hops")

    @property
    def token_budget(self) -> int | None:
        return self._number("tokenbudget") if "tokenbudget" in self.attributes else None

    @property
    def short_run_id(self) -> str:
        """The run's id, or its token if the id is too long for a header. `Log.run_id` always has the id."""
        return self.attributes.get("correlationid", self.address.run)

    @property
    def sha256(self) -> str:
        return self.attributes.get("datasha256", "")

    @property
    def is_large(self) -> bool:
        """Whether the data is in the object store."""
        return "dataref" in self.attributes

    @property
    def objects(self) -> list[str]:
        """These objects hold the fact's large data and its long attributes."""
        return [name for attribute in _REFERENCES if (name := self.attributes.get(attribute))]

    @property
    def has_attachments_in_large_data(self) -> bool:
        """This spares the index from reading other large data."""
        return self.is_large and "hasattachments" in self.attributes

    def _number(self, attribute: str) -> int:
        text = self.attributes.get(attribute, "")
        return int(text) if text.isascii() and text.isdigit() and len(text) < 19 else 0

    def sibling_attributes(self) -> Attributes:
        """Return the attributes that every fact in the same journal has."""
        own = self.attributes
        return {name: own[name] for name in _OF_A_JOURNAL if name in own} | {FOLLOWS: str(self.seq)}

    def child_attributes(self, *, locating: bool = False, undoing: bool = False) -> Attributes:
        """Return the attributes of a fact that this event causes. With `locating`, they also say where this one is."""
        own = self.attributes
        attributes = {name: own[name] for name in _INHERITED if name in own}
        attributes["causationid"], attributes["hops"] = self.event_id, str(self.hops + 1)
        attributes[FOLLOWS] = str(self.seq)
        if isinstance(self.entry, Request):  # The input of a call is no ancestor: joins and `ctx.get` never see it.
            attributes["lineage"] = own.get("lineage", "")
        else:
            lineage = {**self.lineage, self.address.label: self.address.step}
            attributes["lineage"] = ",".join(map("=".join, lineage.items()))
        if locating:
            attributes["causationagent"], attributes["causationseq"] = self.address.agent, str(self.seq)
        if undoing:
            attributes["undoing"] = "1"
        return attributes


def run_attributes(token_budget: int | None) -> Attributes:
    """Return what a run's first fact has besides its id and metadata, which `Log.stash` stores."""
    return {} if token_budget is None else {"tokenbudget": str(token_budget)}
