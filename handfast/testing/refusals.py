"""This module fails a test whose handler reaches for something that the test has not supplied.

A handler may catch any exception and go on, so raising one is not enough. While an agent runs, a refusal is remembered
and raised again when the agent ends. Other code has no such end, so the pytest plugin checks who caught the refusal.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from types import CodeType
from typing import NoReturn

from handfast.agents.context import Context
from handfast.contracts.exceptions import UsageError

_watchers: list[list[Exception]] = []


class NotSupplied(UsageError):
    """A handler under test has reached for a server, an agent or a resource that the test has not supplied."""


class _Abort(BaseException):
    """This ends a handler at once, since neither `except Exception` nor a retry loop catches it."""


class Refusals:
    """These are the refusals of one test context, or of one test mesh."""

    def __init__(self) -> None:
        self._guards = 0
        self._first: Exception | None = None
        self._raised: list[Exception] = []

    def refuse(self, message: str) -> NoReturn:
        self.fail(NotSupplied(message))

    def fail(self, error: Exception) -> NoReturn:
        """Fail the test with this error, whatever the handler does about it."""
        if self._guards:
            self._first = self._first or error
            raise _Abort(str(error))
        for watcher in (self._raised, *_watchers):
            watcher.append(error)
        raise error

    def has_raised(self, error: Exception) -> bool:
        return error in self._raised

    @contextlib.contextmanager
    def passing_on_assertions(self) -> Iterator[None]:
        """An `assert` in a function that the test has supplied speaks to the test, and not to the handler."""
        try:
            yield
        except AssertionError as error:
            self.fail(error)

    @contextlib.contextmanager
    def guarding(self) -> Iterator[None]:
        """Raise the first refusal in this block at its end, in place of whatever the block returns or raises."""
        self._guards += 1
        try:
            yield
        except (Exception, BaseExceptionGroup, _Abort):
            if self._first is None:
                raise
            self._raise_the_first()
        else:
            if self._first:
                self._raise_the_first()
        finally:
            self._guards -= 1
            if not self._guards:
                self._first = None

    def _raise_the_first(self) -> NoReturn:
        assert self._first
        if self._guards > 1:
            raise _Abort(str(self._first))
        self._raised.append(self._first)
        raise self._first


@contextlib.contextmanager
def failing_if_swallowed(test: CodeType) -> Iterator[None]:
    """Raise a refusal from this block that the code under test has caught. The test itself may catch one."""
    raised: list[Exception] = []
    _watchers.append(raised)
    try:
        yield
    finally:
        _watchers.pop()
    for error in raised:
        if not _has_reached(test, error):
            error.add_note("The code under test caught this error and went on, which does not make the test pass.")
            raise error


def _has_reached(test: CodeType, error: Exception) -> bool:
    """A traceback begins at the frame that caught the error. A function that takes a Context is under test."""
    if error.__traceback__ is None:  # `assertRaises` of unittest has caught it, and dropped its traceback.
        return True
    frame = error.__traceback__.tb_frame
    code = frame.f_code
    if code is test or frame.f_globals.get("__name__", "").startswith("_pytest."):
        return True
    parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    takes_a_context = any(isinstance(frame.f_locals.get(name), Context) for name in parameters)
    return code.co_filename == test.co_filename and not takes_a_context
