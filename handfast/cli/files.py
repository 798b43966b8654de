"""Reads the JSON files and the attachments that people hand to commands."""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from handfast.contracts.blobs import Blob, check_size
from handfast.contracts.exceptions import UsageError
from handfast.contracts.schema.documents import as_utf8

File = Annotated[str, Parameter(allow_leading_hyphen=True)]
Attached = Annotated[
    list[str] | None,
    Parameter(
        name="--attach", help="FIELD=PATH puts a file into a `Blob` field, such as claim.scan. Repeat it for more."
    ),
]


def read_attachments(given: list[str] | None, limit: int) -> list[tuple[str, Blob]]:
    """Return the field and the file of each `--attach`."""
    found = []
    for field, _, path in (one.partition("=") for one in given or ()):
        if not (field and path):
            raise UsageError("--attach takes a field and a file, like --attach document=claim.pdf.")
        if os.path.isfile(path := os.path.expanduser(path)):
            check_size(path, os.path.getsize(path), limit)
        found.append((field, Blob.from_path(path)))
    return found


def read_json(path: str, limit: int) -> bytes:
    """A file's JSON, or with `-` standard input's, as UTF-8."""
    name = "standard input" if path == "-" else path
    try:
        with sys.stdin.buffer if path == "-" else open(path, "rb") as file:
            data = file.read(limit + 1)
        if len(data) > limit:
            raise UsageError(f"{name} is over the limit of {limit:,} bytes. Raise HANDFAST_MAX_EVENT_BYTES to send it.")
    except OSError as error:
        hint = " To give JSON itself, pipe it in and write - for the file." if path.lstrip().startswith("{") else ""
        raise UsageError(f"cannot read {name}: {error.strerror}.{hint}") from None
    if not (data := as_utf8(data, name)).strip():
        raise UsageError(f"{name} is empty. It must hold the data as a JSON object.")
    return data


def write_text(path: str, text: str, *, ours: str = '"whole_mesh"') -> None:
    """Write to a file, or with `-` to standard output. A file that lacks the mark `ours` is not overwritten."""
    if path == "-":
        sys.stdout.buffer.write(text.encode())
        return
    target = Path(path)
    try:
        if target.exists() and target.stat().st_size and ours.encode() not in target.read_bytes():
            raise UsageError(f"{path} exists, and this command did not write it. Choose another with --output.")
        target.write_bytes(text.encode())
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}.") from None
