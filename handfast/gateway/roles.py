"""This module defines the gateway's roles, and checks what a caller's roles allow."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Annotated

from pydantic import AfterValidator, BaseModel

from handfast.contracts.exceptions import HandfastError, RunFailed

ADMIN, OPERATOR, VIEWER, PUBLISHER, APPROVER = "admin", "operator", "viewer", "publisher", "approver"
ANYONE = "anyone"
"""In a route's list of roles, this admits anybody who has a valid token."""


class NotSignedIn(HandfastError):
    """The request has no valid token."""


class Forbidden(HandfastError):
    """The token is valid, and its roles do not allow this."""


def is_role(text: str) -> bool:
    kind, _, group = text.partition(":")
    return bool(group) if kind == APPROVER else text in (ADMIN, OPERATOR, VIEWER, PUBLISHER)


def checked_role(text: str) -> str:
    if not is_role(text):
        raise ValueError(f"{text!r:.80} is not a role. Use viewer, publisher, approver:GROUP, operator or admin")
    return text


Role = Annotated[str, AfterValidator(checked_role)]


class Principal(BaseModel, frozen=True):
    """A principal is an authenticated caller, with the name and the roles that its token grants."""

    name: str
    roles: tuple[str, ...]

    def has(self, *wanted: str) -> bool:
        held = {ANYONE, *(role.partition(":")[0] for role in self.roles)}
        return ADMIN in held or not held.isdisjoint(wanted) or (OPERATOR in held and VIEWER in wanted)

    def need(self, wanted: Iterable[str]) -> None:
        if not self.has(*wanted):
            raise Forbidden(f"this takes the role {' or '.join(wanted) or ADMIN}, which {self.name} does not have.")

    @property
    def groups(self) -> list[str]:
        return [role.partition(":")[2] for role in self.roles if role.startswith(f"{APPROVER}:")]

    def need_group(self, group: str) -> None:
        if group not in self.groups and not self.has(ADMIN):
            raise Forbidden(f"{self.name} is not an approver for the group that this escalation is assigned to.")

    def need_run(self, published_by: str | None, *roles: str) -> None:
        """Raise Forbidden unless the caller has one of `roles`, or is the publisher that started the run."""
        if not (self.has(*roles) or (self.has(PUBLISHER) and published_by == self.name)):
            raise Forbidden(f"{self.name} did not start this run, and does not have the role {' or '.join(roles)}.")

    def may_know(self, failure: RunFailed) -> RunFailed:
        """Return the failure, hiding the text of an unexpected exception from a caller who cannot read the run."""
        if self.has(VIEWER) or not failure.quotes_exception:
            return failure
        reason = "an agent met an error that it does not handle. A viewer of the run can read what it was."
        return RunFailed(failure.run_id, failure.code, reason, failure.agent, failure.detail)
