"""This module reports the error that ended a command, and chooses the exit status for it."""

from __future__ import annotations

from cyclopts import CycloptsError

from handfast.cli.output import complain
from handfast.contracts.errors import InvalidInput
from handfast.contracts.exceptions import HandfastError, Refusal, StoreFull

ANSWER_IS_NO = 1
WRONG_USE = 2


class Reported(Refusal):
    """The answer is no, and the reasons have been printed."""


def report(error: Exception) -> int | None:
    """Print an expected error and return its exit status. Return None for any other, which deserves a traceback."""
    if isinstance(error, CycloptsError):
        complain(f"{error} See `handfast {' '.join([*(error.command_chain or ()), '--help'])}`.")
        return WRONG_USE
    if isinstance(error, Reported):
        return ANSWER_IS_NO
    if isinstance(error, Refusal | StoreFull | TimeoutError):
        complain(str(error))
        return ANSWER_IS_NO
    if isinstance(error, HandfastError | InvalidInput):
        complain(str(error))
        return WRONG_USE
    return None
