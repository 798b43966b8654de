"""Events are named, versioned Pydantic models. This module defines them, their JSON, and the built-in `Escalated`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from datetime import date, datetime
from typing import Any, ClassVar, NamedTuple, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from handfast.contracts.codec import codec_of
from handfast.contracts.declarations import LONGEST_EVENT_NAME, Site, is_event_name, whole_number
from handfast.contracts.exceptions import InvalidEvent, field_problems, listed
from handfast.contracts.schema.roundtrip import losses
from handfast.contracts.versions.changes import Change, read_changes

ESCALATED = "handfast.escalated"


class EventType(NamedTuple):
    name: str
    version: int

    def __str__(self) -> str:
        return f"{self.name} v{self.version}"


class Event(BaseModel):
    """A business event: `class Paid(Event, name="invoice.paid", version=1)`.

    A subclass without a name is a base for other events, and cannot itself be sent or received.
    """

    # Pydantic would otherwise send NaN and infinity as null.
    model_config = ConfigDict(ser_json_inf_nan="strings")

    # Kept off the fields, so that an event may have fields called name, version, id or type.
    __event__: ClassVar[EventType | None] = None

    __changes__: ClassVar[dict[int, tuple[Change, ...]]] = {}
    __sunsets__: ClassVar[dict[int, date]] = {}
    __converters__: ClassVar[dict[int, tuple[type[Event], Callable[[Any], Event]]]] = {}

    def __init_subclass__(
        cls,
        *,
        name: str | None = None,
        version: int | None = None,
        changes: Mapping[int, Change | Sequence[Change]] | None = None,
        deprecated: Mapping[int, date] | None = None,
        **options: Any,
    ) -> None:
        if options:
            known = "Use name=, version=, changes= and deprecated=."
            raise Site.here().mistake(f"{cls.__name__} has the unknown option {min(options)}=. {known}")
        super().__init_subclass__()
        cls.__event__, cls.__converters__ = None, {}
        if name is None and version is None and changes is None and deprecated is None:
            return
        if name is None or not is_event_name(name):
            raise Site.here().mistake(
                f"{cls.__name__} has name={name!r}. An event's name starts with a letter and is up to "
                f'{LONGEST_EVENT_NAME} letters, digits, "_" and "-", in parts joined by dots, like "invoice.paid".'
            )
        cls.__event__ = EventType(name, 1 if version is None else whole_number(version, "version"))
        cls.__changes__ = read_changes(changes or {}, cls.__event__.version, Site.here())
        cls.__sunsets__ = _sunsets(deprecated or {}, cls.__event__.version)

    @classmethod
    def __pydantic_on_complete__(cls) -> None:
        if cls.__event__ and (lost := losses(cls)):
            raise Site.here().mistake(f"{cls.__name__} would lose data when it is sent as JSON. {' '.join(lost)}")


def _sunsets(declared: object, version: int) -> dict[int, date]:
    if not isinstance(declared, Mapping) or not all(
        type(number) is int and 1 <= number <= version and type(day) is date for number, day in declared.items()
    ):
        raise Site.here().mistake(
            "deprecated= must map each deprecated version to its last day, like deprecated={1: date(2030, 6, 30)}."
        )
    return dict(sorted(declared.items()))


E = TypeVar("E", bound=Event)


def why_not_an_event(candidate: object) -> str | None:
    """Return a message that says why `candidate` is not an event type and how to fix that, or None if it is one."""
    if isinstance(candidate, type) and issubclass(candidate, Event) and candidate.__event__:
        return None
    if isinstance(candidate, type) and issubclass(candidate, BaseModel):
        label = candidate.__name__
        return f'{label} is not a named event. Declare it as `class {label}(Event, name="...", version=1)`.'
    label = candidate.__name__ if isinstance(candidate, type) else repr(candidate)
    return f'{label} is not an event type. Declare one with `class Mine(Event, name="...", version=1)` and use that.'


def type_of(model: type[Event]) -> EventType:
    declared = getattr(model, "__event__", None)
    if not isinstance(declared, EventType) or not isinstance(model, type):
        raise InvalidEvent(why_not_an_event(model))
    return declared


def decode(model: type[E], data: bytes) -> E:
    try:
        return (model.__dict__.get("__codec__") or codec_of(model)).read(data)  # type: ignore[no-any-return]
    except Exception as error:
        raise _invalid(model, error) from None


def encode(event: Event, model: type[Event] | None = None) -> bytes:
    """Return the event's JSON, once its own model has read that back as an equal event. Raises InvalidEvent.

    `model` is another model of the same event type, for which the JSON must be valid too.
    """
    own = type(event)
    try:
        data: bytes = (own.__dict__.get("__codec__") or codec_of(own)).write(event)
    except Exception as error:
        raise _invalid(own, error) from None
    if model not in (None, own):
        decode(model, data)
    elif own.__event__ is None:
        type_of(own)
    return data


def _invalid(model: type[Event], error: Exception) -> InvalidEvent:
    start = f"not a valid {type_of(model)}"
    if isinstance(error, ValidationError):
        return InvalidEvent(f"{start}: {listed(problems := field_problems(error))}", problems)
    if isinstance(error, InvalidEvent):
        return InvalidEvent(f"{start}: {error}", error.problems)
    # Pydantic lets through whatever else a user's validator raises.
    return InvalidEvent(f"{start}: a validator raised {error!r}", quotes_exception=True)


class Escalated(Event, name=ESCALATED, version=1):
    """A step is waiting for a person. Subscribe to it like any event, to tell them."""

    id: str
    """What `handfast decide` takes. A reminder has the same id as the first announcement."""
    run_id: str
    agent: str
    to: str
    code: str
    reason: str
    detail: dict[str, Any]
    expires: datetime | None
    url: str = ""
    """The link to the case in the console."""
    reminder: int = 0
    """0 for the first announcement. With `Escalate(remind=...)`, how many of those intervals the case has waited."""
