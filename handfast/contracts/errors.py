"""This module defines `AgentError`, the built-in error codes, and `Failure`, which is an error's stored form.

The first line of an error class's docstring is the message of an error that is raised without one.
"""

from __future__ import annotations

import math
import re
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar, cast, dataclass_transform, get_origin, get_type_hints

from pydantic import BaseModel, ConfigDict, PydanticUserError, ValidationError, create_model, field_validator

from handfast.contracts import jsontext
from handfast.contracts.blobs import JsonWithBlobs
from handfast.contracts.codec import AS_TEXT, codec_of
from handfast.contracts.declarations import Duration, Site, as_seconds
from handfast.contracts.exceptions import FieldProblem, InvalidEvent, RunFailed, explain
from handfast.contracts.schema.roundtrip import losses

LONGEST_REASON = 2000

# Releases up to 0.2.0 stored a failure's code and text only, and these patterns read what they stored. A gateway on
# such a release looks for the same phrases in what this release stores, so the phrases must stay in our messages.
_OLD_QUOTE_OF_AN_EXCEPTION = re.compile("UNHANDLED_EXCEPTION|a validator raised|the converter of")
_OLD_EXCEPTION_TYPE = re.compile(r"^[\w.<>]+(?=:| \(at |$)", re.MULTILINE)


AnyError = TypeVar("AnyError", bound="AgentError")


def _positional(*, default: Any, kw_only: bool) -> Any:
    """Tell type checkers that the message may be given without a keyword. This does nothing at run time."""


@dataclass_transform(kw_only_default=True, eq_default=False, field_specifiers=(_positional,))
class _TakesFields(Exception):
    """This base class makes type checkers derive each subclass's constructor from its annotations."""

    if TYPE_CHECKING:
        code: Any


class AgentError(_TakesFields):
    """A failure with a code: `class Declined(AgentError, code="DECLINED")`.

    Annotated attributes are its typed detail: `raise Declined("the bank said no", score=0.9)`.
    Any error also takes `retry_after`, the least time that a Retry is to wait.
    """

    if TYPE_CHECKING:
        _message: str = _positional(default="", kw_only=False)
        retry_after: Duration | None = None

    # These names are private, so that the detail may have fields called code, detail or message.
    __error_code__: ClassVar[str] = ""
    __detail_model__: ClassVar[type[BaseModel]] = create_model("AgentError")
    # `carry_over` and `Failure.as_call_failed` set these on the errors that handfast raises.
    __quotes_exception__ = False
    __problems__ = tuple[FieldProblem, ...]()
    __call_failure__ = cast("Failure | None", None)

    def __init_subclass__(cls, *, code: str | None = None) -> None:
        super().__init_subclass__()
        site = Site.here()
        if code is not None:
            if not isinstance(code, str) or not re.fullmatch(r"[A-Za-z][A-Za-z0-9_.-]{0,63}", code):
                raise site.mistake(
                    f'{cls.__name__} has code={code!r}. A code is up to 64 letters, digits and "_", like "DECLINED".'
                )
            if code in BUILT_IN:
                raise site.mistake(f"{code} is one of handfast's own codes. Give {cls.__name__} a different code.")
            cls.__error_code__ = code
        cls.__detail_model__ = _detail_model(cls, site)
        if lost := losses(cls.__detail_model__):
            raise site.mistake(
                f"the detail of {cls.__name__} would lose data when it is sent as JSON. {' '.join(lost)}"
            )
        if "code" not in cls.__detail_model__.model_fields:
            cls.code = cls.__error_code__

    def _build(self, message: object = "", /, **detail: Any) -> None:
        Exception.__init__(self, *([str(message)] if message else []))
        if "retry_after" not in self.__detail_model__.model_fields:
            self.retry_after = detail.pop("retry_after", None)
        try:
            self.__detail__ = self.__detail_model__.model_validate(detail, by_name=True)
        except ValidationError as error:
            raise TypeError(f"{type(self).__name__} was given a wrong detail: {explain(error)}") from None
        vars(self).update(self.__detail__)

    if not TYPE_CHECKING:
        __init__ = _build

    def __str__(self) -> str:
        given = [(name, value) for name, value in self.__detail__ if value is not None and value != {}]
        detail = ", ".join(f"{name}={value!r}" for name, value in given)
        message = _message_of(self)
        return f"{message} ({detail})" if message and detail else message or detail or self.__error_code__

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(type(self), **dict(self.__detail__)), self.args, {"retry_after": self.retry_after}


def _message_of(error: AgentError) -> str:
    """Return the error's text without its detail."""
    return str(error.args[0]) if error.args else (type(error).__doc__ or "").strip().partition("\n")[0]


def carry_over(cause: BaseException, error: AnyError) -> AnyError:
    """Give `error`, whose message repeats that of `cause`, the field problems and the exception mark of `cause`."""
    if isinstance(cause, InvalidEvent):
        error.__quotes_exception__, error.__problems__ = cause.quotes_exception, tuple(cause.problems)
    elif isinstance(cause, AgentError):
        error.__quotes_exception__, error.__problems__ = cause.__quotes_exception__, cause.__problems__
    return error


def quotes_exception(error: AgentError) -> bool:
    """Return whether the error's text may quote an exception that nobody meant to raise.

    A handler may copy the text of an error that it caught into an error of its own, and the copy counts too.
    """
    text = str(error)
    if error.__quotes_exception__ or UnhandledException.__error_code__ in f"{error.__error_code__} {text}":
        return True
    caught, seen = error.__cause__ or error.__context__, set[int]()
    while caught is not None and id(caught) not in seen:
        seen.add(id(caught))
        if isinstance(caught, InvalidEvent) and caught.quotes_exception and str(caught) in text:
            return True
        if isinstance(caught, AgentError) and caught.__quotes_exception__ and _message_of(caught) in text:
            return True
        caught = caught.__cause__ or caught.__context__
    return False


def _detail_model(error: type[AgentError], site: Site) -> type[BaseModel]:
    own = type("Own", (), {"__annotations__": error.__annotations__, "__module__": error.__module__})
    module_names = globals() if error.__module__ == __name__ else site.frame.f_globals
    try:
        hints = get_type_hints(own, module_names, site.frame.f_locals, include_extras=True)
        fields: dict[str, Any] = {
            name: (hint, vars(error).get(name, ...)) for name, hint in hints.items() if get_origin(hint) is not ClassVar
        }
        if "args" in fields:
            raise site.mistake(f"{error.__name__}.args would hide the exception's own args. Rename the field.")
        config = ConfigDict(extra="forbid", ser_json_inf_nan="strings")
        return create_model(error.__name__, __base__=error.__detail_model__, __cls_kwargs__=dict(config), **fields)
    except (NameError, PydanticUserError) as cause:
        problem = str(cause).partition("\n")[0]
        raise site.mistake(f"the detail of {error.__name__} needs types that JSON can carry: {problem}") from None


def storable(text: str, longest: int = LONGEST_REASON) -> str:
    """Return the text with invalid Unicode escaped so that JSON can carry it, and cut to `longest` characters."""
    text = text[: longest + 1].encode(errors="backslashreplace").decode()
    return text if len(text) <= longest else text[: longest - 1] + "…"


class Failure(BaseModel, frozen=True):
    """A failure records why a step failed, in the form that the log stores."""

    code: str
    reason: str
    detail: dict[str, Any] = {}
    retry_after: float | None = None
    reason_without_detail: str | None = None
    """This is set if the reason ends with a rendering of the detail."""
    exception_type: str | None = None
    """This names the class of the exception that the step's own handler did not handle."""
    quotes_exception: bool | None = None
    """This is None if an older release or another language wrote the failure, so read `may_quote_exception`."""
    _detail_with_blobs: list[bytes] = []

    @property
    def detail_with_blobs(self) -> list[bytes]:
        """If a handler has just raised this with Blobs in its detail, this lists the JSON that has their bytes."""
        return self._detail_with_blobs

    @property
    def may_quote_exception(self) -> bool:
        """Return whether the reason must be kept from those who cannot read the run."""
        if self.quotes_exception is None:
            return _OLD_QUOTE_OF_AN_EXCEPTION.search(f"{self.code} {self.reason} {self.detail}") is not None
        return self.quotes_exception

    @property
    def known_exception_type(self) -> str | None:
        """Return `exception_type`, or the type that an older release put at the start of the reason."""
        if self.quotes_exception is None and self.code == UnhandledException.__error_code__:
            found = _OLD_EXCEPTION_TYPE.search(self.reason)
            return found[0] if found else None
        return self.exception_type

    def prefixed(self, prefix: str) -> Failure:
        """Return a copy whose reason begins by saying where the failure happened."""
        short = self.reason_without_detail and storable(prefix + self.reason_without_detail)
        return self.model_copy(update={"reason": storable(prefix + self.reason), "reason_without_detail": short})

    @field_validator("reason", mode="before")
    @classmethod
    def _storable(cls, reason: object) -> str:
        return storable(str(reason))

    @classmethod
    def of(cls, error: AgentError) -> Failure:
        if isinstance(error, RemoteFailure):
            return error.failure
        try:
            detail = jsontext.loads(data := codec_of(error.__detail_model__).write(error.__detail__, AS_TEXT))
        except (ValidationError, InvalidEvent) as problem:
            why = explain(problem) if isinstance(problem, ValidationError) else problem
            return cls.of(
                InvalidOutput(f"the handler raised {error.__error_code__}, whose detail cannot be sent: {why}")
            )
        wait = None if error.retry_after is None else float(as_seconds(error.retry_after))
        usable = None if wait is None or not math.isfinite(wait) else max(wait, 0)
        reason, message = str(error), _message_of(error)
        failure = cls(
            code=error.__error_code__,
            reason=reason,
            detail=detail,
            retry_after=usable,
            reason_without_detail=storable(message)
            if message and reason.startswith(message) and message != reason
            else None,
            quotes_exception=quotes_exception(error),
        )
        if isinstance(data, JsonWithBlobs):
            failure._detail_with_blobs.append(data)
        return failure

    @classmethod
    def of_called_agent(cls, error: CallFailed) -> Failure:
        """Return the failure of the agent that was called, for a flow to fail with."""
        original = error.__call_failure__
        return cls(
            code=error.with_code,
            reason=_message_of(error),
            detail=error.with_detail,
            reason_without_detail=original.reason_without_detail if original else None,
            quotes_exception=quotes_exception(error),
        )

    def as_call_failed(self, agent: str) -> CallFailed:
        """Return the error that `ctx.call` raises when the agent that it called fails in this way."""
        error = CallFailed(self.reason, agent=agent, with_code=self.code, with_detail=self.detail)
        error.__quotes_exception__, error.__call_failure__ = self.may_quote_exception, self
        return error

    def as_run_failed(self, run_id: str, agent: str | None = None) -> RunFailed:
        """Return the error that is raised to somebody who waits for the run's result."""
        return RunFailed(run_id, self.code, self.reason, agent, self.detail, quotes_exception=self.may_quote_exception)


def code_of(error: object, option: str) -> str:
    """Check that an option names an error with a code."""
    if not (isinstance(error, type) and issubclass(error, AgentError) and error.__error_code__):
        label = getattr(error, "__name__", repr(error))
        raise Site.here().mistake(f'{option} holds {label}. Declare it as `class Mine(AgentError, code="MINE")`.')
    return error.__error_code__


BUILT_IN: dict[str, type[AgentError]] = {}


class Timeout(AgentError, code="TIMEOUT"):
    """The handler ran past the agent's timeout."""


class UnhandledException(AgentError, code="UNHANDLED_EXCEPTION"):
    """The handler raised something other than an AgentError."""


class UndeclaredError(AgentError, code="UNDECLARED_ERROR"):
    """The handler raised an AgentError that its contract does not declare."""


class InvalidInput(AgentError, code="INVALID_INPUT"):
    """An input is not valid for the model that the handler declares."""


class InvalidOutput(AgentError, code="INVALID_OUTPUT"):
    """The handler returned or emitted something that its contract does not allow."""


class NoConverter(AgentError, code="NO_CONVERTER"):
    """An input has a version that cannot be turned into the one that the handler declares."""


class ForeignMessage(AgentError, code="FOREIGN_MESSAGE"):
    """Something other than handfast wrote to one of this step's subjects. Redrive it."""


class HopLimit(AgentError, code="HOP_LIMIT"):
    """Agents kept triggering each other."""


class Retired(AgentError, code="RETIRED"):
    """The agent was retired and its backlog abandoned, or it no longer takes this type."""


class WorkerCrashed(AgentError, code="WORKER_CRASHED"):
    """The replica died, or lost touch with the server, while it ran this step."""


class CircuitOpen(AgentError, code="CIRCUIT_OPEN"):
    """The agent's breaker is open. If this has no ladder or the ladder is spent, the step waits."""


class Rejected(AgentError, code="REJECTED"):
    """A person rejected an escalation."""


class InputFailed(AgentError, code="INPUT_FAILED"):
    """A join's required input can no longer come."""


class DeadlineExceeded(AgentError, code="DEADLINE_EXCEEDED"):
    """A join's required input had not come by its deadline."""


class CallFailed(AgentError, code="CALL_FAILED"):
    """An agent that was called with `ctx.call` failed."""

    agent: str
    with_code: str
    with_detail: dict[str, Any] = {}


class EffectMismatch(AgentError, code="EFFECT_MISMATCH"):
    """It is not clear whether an effect is one that the step has already made."""


class CannotUndo(AgentError, code="CANNOT_UNDO"):
    """An undo cannot run, as when its step was cut off and has no result. A person is asked to do it."""


class ApprovalRequired(AgentError, code="APPROVAL_REQUIRED"):
    """A tool call waits for a person's approval."""

    tool: str
    arguments: dict[str, Any]


class BudgetExceeded(AgentError, code="BUDGET_EXCEEDED"):
    """A request to a model might take the run past its token budget."""

    budget: int
    spent: int


class LlmRateLimit(AgentError, code="LLM_RATE_LIMIT"):
    """The provider asks for fewer requests."""


class LlmUnavailable(AgentError, code="LLM_UNAVAILABLE"):
    """The provider cannot be reached, failed, or answered nonsense."""


class LlmTimeout(AgentError, code="LLM_TIMEOUT"):
    """One request to a model took too long."""


class LlmQuota(AgentError, code="LLM_QUOTA"):
    """The account has no credit left."""


class LlmAuth(AgentError, code="LLM_AUTH"):
    """The provider refused the key."""


class LlmRefused(AgentError, code="LLM_REFUSED"):
    """The model, or a content filter, refused."""


class LlmTruncated(AgentError, code="LLM_TRUNCATED"):
    """The answer was cut off at its limit."""


class LlmContextTooLong(AgentError, code="LLM_CONTEXT_TOO_LONG"):
    """The prompt does not fit the model's context."""


class LlmInvalidOutput(AgentError, code="LLM_INVALID_OUTPUT"):
    """The answer was still not valid after its repairs."""


class LlmBadRequest(AgentError, code="LLM_BAD_REQUEST"):
    """The request is wrong, as with an unknown model."""


class LlmNotConfigured(AgentError, code="LLM_NOT_CONFIGURED"):
    """A setting or a package that the call needs is missing."""


class LlmLimit(AgentError, code="LLM_LIMIT"):
    """A conversation ran out of turns or time."""


class ToolUnavailable(AgentError, code="TOOL_UNAVAILABLE"):
    """An MCP server cannot be reached, or failed."""


class HttpRateLimit(AgentError, code="HTTP_RATE_LIMIT"):
    """A server answered 429."""

    status: int | None = None


class HttpUnavailable(AgentError, code="HTTP_UNAVAILABLE"):
    """A server cannot be reached, or answered 5xx."""

    status: int | None = None


class HttpTimeout(AgentError, code="HTTP_TIMEOUT"):
    """A request took too long."""

    status: int | None = None


class HttpAuth(AgentError, code="HTTP_AUTH"):
    """A server answered 401 or 403."""

    status: int | None = None


class HttpRejected(AgentError, code="HTTP_REJECTED"):
    """A server answered with any other 4xx, or a redirect."""

    status: int | None = None


class FlowError(AgentError, code="FLOW_ERROR"):
    """An expression of a flow has no value for this run's data, or no output was reached."""


class StepLimit(AgentError, code="STEP_LIMIT"):
    """A flow has run as many nodes as it may."""


BUILT_IN.update({error.__error_code__: error for error in AgentError.__subclasses__()})


class RemoteFailure(AgentError):
    """This error carries a failure whose code no local class declares, as when a flow fails with an agent's code."""

    def __init__(self, failure: Failure) -> None:
        Exception.__init__(self, failure.reason)
        self.failure = failure


ANSWER_NEEDED = "ANSWER_NEEDED"
"""The code with which a flow's approval node asks its question."""
FINAL = frozenset(
    error.__error_code__ for error in (ForeignMessage, HopLimit, Retired, Rejected, ApprovalRequired, CannotUndo)
)
"""No error policy can be declared for these codes."""
FAULTS = frozenset(error.__error_code__ for error in (Timeout, UnhandledException, UndeclaredError, InvalidOutput))
"""These codes show that the handler itself is broken."""
BEFORE_THE_HANDLER = frozenset(error.__error_code__ for error in (InvalidInput, NoConverter, HopLimit, InputFailed))
