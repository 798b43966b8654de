"""This module manages the gateway's named tokens, which `handfast token` stores in a file as hashes only."""

from __future__ import annotations

import hashlib
import logging
import secrets
from pathlib import Path
from typing import Literal, Self

import filelock
from pydantic import BaseModel, Field, ValidationError

from handfast.contracts.exceptions import NotFound, UsageError, explain, suggestion
from handfast.gateway.roles import Principal, Role

logger = logging.getLogger("handfast")

ADMINISTRATOR = "administrator"


def new_token() -> str:
    return f"hf_{secrets.token_urlsafe(32)}"


def hashed(token: str) -> str:
    return hashlib.sha256(token.encode()).hexdigest()


class Grant(BaseModel, extra="forbid"):
    sha256: str = Field(pattern="^[0-9a-f]{64}$")
    roles: list[Role] = Field(min_length=1)


class Grants(BaseModel, extra="forbid"):
    """This is the content of the tokens file: the hash and the roles of each name's token."""

    format: Literal[1] = 1
    tokens: dict[str, Grant] = {}

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            return cls.model_validate_json(path.read_text("utf-8-sig").strip() or "{}")
        except FileNotFoundError:
            return cls()
        except ValidationError as error:
            raise UsageError(f"{path} is not in the format that `handfast token` writes. {explain(error)}") from None
        except (OSError, UnicodeError) as error:
            raise UsageError(f"cannot read {path}: {error}") from None


def change(path: Path, name: str, grant: Grant | None) -> None:
    """Set the token for `name`, replacing any that it has. If `grant` is None, revoke its token."""
    if name == ADMINISTRATOR or not (name.strip() and name.isprintable() and len(name) <= 200):
        raise UsageError(f"a token's name is up to 200 printable characters, and is not {ADMINISTRATOR}.")
    try:
        with filelock.FileLock(f"{path}.lock"):
            grants = Grants.load(path)
            if grant:
                grants.tokens[name] = grant
            elif not grants.tokens.pop(name, None):
                raise NotFound(f"{path} has no token named {name!r}.{suggestion(name, grants.tokens)}")
            (draft := Path(f"{path}.new")).write_text(grants.model_dump_json(indent=2) + "\n", "utf-8")
            draft.replace(path)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}. Set HANDFAST_TOKENS_FILE.") from None


class NamedTokens:
    """This class finds the caller for a named token, and reads the tokens file again whenever it changes."""

    def __init__(self, path: Path) -> None:
        self._path, self._mark = path, _mark(path)
        self._by_hash = _by_hash(Grants.load(path))

    def principal(self, token: str) -> Principal | None:
        if (mark := _mark(self._path)) != self._mark:
            # Forget the old tokens first, because an edit that broke the file may have been a revocation.
            self._mark, self._by_hash = mark, {}
            try:
                self._by_hash = _by_hash(Grants.load(self._path))
            except UsageError as error:
                logger.error("no named token works until the tokens file is fixed: %s", error)
        return self._by_hash.get(hashed(token))


def _by_hash(grants: Grants) -> dict[str, Principal]:
    return {grant.sha256: Principal(name=name, roles=tuple(grant.roles)) for name, grant in grants.tokens.items()}


def _mark(path: Path) -> tuple[int, int, int] | None:
    try:
        found = path.stat()
    except OSError:
        return None
    return found.st_ino, found.st_mtime_ns, found.st_size
