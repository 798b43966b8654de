"""`handfast download`."""

from __future__ import annotations

import sys
from pathlib import Path

from handfast.cli.files import File
from handfast.cli.output import AsJson, print_json, print_table, printable
from handfast.contracts.blobs import Blob
from handfast.contracts.exceptions import NotFound, UsageError, suggestion
from handfast.contracts.references import file_name
from handfast.coordinator.mesh import Mesh

_FEWEST_DIGITS = 8


async def download(
    run: str, attachment: str | None = None, /, *, output: File | None = None, json: AsJson = False
) -> None:
    """Save one of a run's attachments as a file. With no attachment named, list them.

    Args:
        run: The run's id.
        attachment: Its name, or the first 8 or more digits of its SHA-256.
        output: The file to write, which must not exist. - is standard output. By default, the attachment's name.
    """
    if output is not None and attachment is None:
        raise UsageError("name the attachment to save. Without --output, this command lists them.")
    if output == "-" and (json or sys.stdout.isatty()):
        raise UsageError("--output - writes raw bytes, so it is for a pipe, and does not go with --json.")
    async with Mesh() as mesh:
        blobs = await mesh.attachments(run)
        if attachment is None:
            return _list(blobs, json)
        data = await (blob := _chosen(blobs, attachment, run)).read()
    if output == "-":
        sys.stdout.buffer.write(data)
        return None
    _write(path := Path(output or file_name(blob)), data)
    return print_json({"path": str(path), **blob.reference()}) if json else print(printable(str(path)))


def _list(blobs: list[Blob], as_json: bool) -> None:
    if as_json:
        return print_json([blob.reference() for blob in blobs])
    rows = [[blob.name, blob.content_type, blob.size, blob.sha256] for blob in blobs]
    return print_table(["name", "type", "bytes", "sha256"], rows, empty="The run has no attachments.")


def _chosen(blobs: list[Blob], wanted: str, run: str) -> Blob:
    by_hash = [blob for blob in blobs if len(wanted) >= _FEWEST_DIGITS and blob.sha256.startswith(wanted.lower())]
    found = by_hash or [blob for blob in blobs if blob.name == wanted]
    if not found:
        hint = suggestion(wanted, [blob.name for blob in blobs]) or " With no name, this command lists them."
        raise NotFound(f"run {run!r:.200} has no attachment {wanted!r:.200}.{hint}")
    if len(hashes := dict.fromkeys(blob.sha256 for blob in found)) > 1:
        choices = ", ".join(sha256[:16] for sha256 in hashes)
        raise UsageError(f"{len(hashes)} attachments match {wanted!r:.200}. Name one by its SHA-256: {choices}.")
    return found[0]


def _write(path: Path, data: bytes) -> None:
    """The sender chose the default name, so no file is ever replaced."""
    try:
        file = path.open("xb")
        try:
            with file:
                file.write(data)
        except BaseException:
            path.unlink()
            raise
    except FileExistsError:
        raise UsageError(f"{path} exists. Remove it, or choose another file with --output.") from None
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}.") from None
