"""A thread's row: the exchanges that it is made of, and the conversations that are in line for it.

The first in line has the thread to itself. No clock is involved: a conversation keeps its place through a crash, and
loses it once the log shows that its attempt has ended. Every change here may be applied twice.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable

from pydantic import BaseModel

from handfast.contracts.errors import WorkerCrashed
from handfast.core.entries import RETRY, Fact, Wait
from handfast.core.facts import Address, digest, is_run_token, run_token

THREADS = "thread"
"""The section of the table that holds the threads."""


def thread_key(team: str, name: str) -> str:
    return f"{THREADS}.{run_token(team)}.{digest(name)}"


def is_a_thread_key(text: str) -> bool:
    section, *tokens = text.split(".")
    return section == THREADS and len(tokens) == 2 and all(map(is_run_token, tokens))


class Author(BaseModel, frozen=True):
    """An author is one attempt at one step."""

    step: str
    """This comes from the step's identity and from the effect that encloses the conversation, if one does."""
    attempt: str

    def replaces(self, other: Author | None) -> bool:
        return other is not None and other.step == self.step and other.attempt != self.attempt


class Place(BaseModel, frozen=True):
    """A place is one conversation's in the line."""

    conversation: str
    author: Author
    identity: str
    run: str
    agent: str
    token: str
    """With `run` and `agent`, this says where the step's journal is. Its memos are stored under `identity`."""
    since: int
    """This is the sequence of the step's latest fact when the attempt took its place."""

    def is_given_up(self, journal: Iterable[Fact]) -> bool:
        """Return whether the step's journal shows that the attempt has ended, in any other way than by a crash."""
        for entry in (fact.entry for fact in journal if fact.seq > self.since):
            is_a_wait = isinstance(entry, Wait) and (entry.reason, entry.code) != (RETRY, WorkerCrashed.__error_code__)
            if is_a_wait or entry.ends_journal:
                return True
        return False


class Link(BaseModel, frozen=True):
    """A link says where in the log one exchange is. A summary has no author."""

    address: Address
    seq: int
    author: Author | None = None


class Thread(BaseModel, frozen=True):
    format: int = 1
    links: tuple[Link, ...] = ()
    summarised_through: int = 0
    """This is the sequence of the latest exchange that a summary has replaced."""
    summaries: tuple[tuple[str, int], ...] = ()
    """This has the run and the sequence of every summary that is still stored, so that erasing can find them."""
    line: tuple[Place, ...] = ()

    @property
    def runs(self) -> set[str]:
        """Return the tokens of the runs that the row names."""
        linked = (link.address.run for link in self.links)
        return {*linked, *(run for run, _ in self.summaries), *(place.run for place in self.line)}

    def without_runs(self, runs: Collection[str]) -> Thread:
        return self.model_copy(
            update={
                "links": tuple(link for link in self.links if link.address.run not in runs),
                "summaries": tuple((run, seq) for run, seq in self.summaries if run not in runs),
                "line": tuple(place for place in self.line if place.run not in runs),
            }
        )

    def position_of(self, place: Place) -> int | None:
        return next((position for position, one in enumerate(self.line) if one == place), None)

    def joined_by(self, place: Place) -> Thread:
        """Put a conversation at the end of the line, or where an earlier attempt at its step stood.

        That attempt's other conversations keep their places, since this one has yet to come to them.
        """
        if self.position_of(place) is not None:
            return self
        line = list(self.line)
        earlier = [one for one in line if place.author.replaces(one.author)]
        line.insert(line.index(earlier[0]) if earlier else len(line), place)
        line = [one for one in line if not (one in earlier and one.conversation == place.conversation)]
        return self.model_copy(update={"line": tuple(line)})

    def left_by(self, place: Place) -> Thread:
        return self.model_copy(update={"line": tuple(one for one in self.line if one != place)})

    def seen_by(self, author: Author) -> list[Link]:
        """Return the links, without those that earlier attempts have added and this one has not come to again."""
        return [link for link in self.links if not author.replaces(link.author)]

    def with_exchange(self, new: Link) -> Thread:
        """Add an exchange once. If it is new, the step has taken another course, and its earlier ones are withdrawn."""
        assert new.author
        if any(link.seq == new.seq for link in self.links):
            return self.model_copy(update={"links": tuple(new if one.seq == new.seq else one for one in self.links)})
        if new.seq <= self.summarised_through:
            return self
        line = tuple(place for place in self.line if not new.author.replaces(place.author))
        return self.model_copy(update={"links": (*self.seen_by(new.author), new), "line": line})

    def with_summary(self, summary: Link, replaced: Collection[int]) -> Thread:
        gone = [link.seq for link in self.links if link.seq in replaced and link.author]
        links = (summary, *(link for link in self.links if link.seq not in replaced and link != summary))
        summaries = tuple(dict.fromkeys((*self.summaries, (summary.address.run, summary.seq))))
        through = max([*gone, self.summarised_through])
        return self.model_copy(update={"links": links, "summarised_through": through, "summaries": summaries})

    def without(self, lost: Collection[int]) -> Thread:
        links = tuple(link for link in self.links if link.seq not in lost)
        return self.model_copy(
            update={"links": links, "summaries": tuple(s for s in self.summaries if s[1] not in lost)}
        )
