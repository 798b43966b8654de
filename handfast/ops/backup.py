"""A backup of a whole mesh, taken while it runs, and its restoration.

The streams cannot be copied at one instant, so the order makes up for it. Consumers' places are read first: whatever
was acknowledged by then has its effects in the log that is copied later. The index comes before the log, and is brought
up to it on restoring. Blobs come last, since a fact is only written after its blob.
"""

from __future__ import annotations

import contextlib
import os
import uuid
import zipfile
import zlib
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from handfast.bus import snapshots
from handfast.bus.client import Bus
from handfast.bus.stream import Stream
from handfast.contracts.exceptions import BusError, Refusal, UsageError
from handfast.core.entries import ESCALATION, Cancelled, Failed, Wait
from handfast.core.facts import matching
from handfast.engine.journal import add_cancelled_row, add_row

FORMAT = 1

_MANIFEST = "manifest.json"
_TRIES = 3


class Manifest(BaseModel):
    format: int = FORMAT
    namespace: str
    time: datetime
    consumers: list[dict[str, Any]]
    """Each one's configuration, starting after what it had acknowledged."""
    indexed_through: int
    streams: dict[str, dict[str, Any]]

    @property
    def facts(self) -> int:
        return int(self.streams[f"{self.namespace}_log"]["state"]["messages"])


async def back_up(bus: Bus, path: Path) -> Manifest:
    """The file appears only once it is whole."""
    if path.exists():
        raise UsageError(f"{path} exists. Name a new file, so that a backup never replaces another.")
    draft = path.with_name(f"{path.name}.{uuid.uuid4().hex[:8]}.part")
    try:
        for _ in range(_TRIES):
            with open(draft, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
                with zipfile.ZipFile(file, "w") as archive:
                    manifest = await _copy(bus, archive)
                file.flush()
                os.fsync(file.fileno())
            if manifest:
                draft.rename(path)
                return manifest
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}.") from None
    finally:
        draft.unlink(missing_ok=True)
    raise Refusal("the registry changed during each of three tries. Back up when nothing is being deployed.")


async def _copy(bus: Bus, archive: zipfile.ZipFile) -> Manifest | None:
    """None if the registry changed meanwhile: a subscription names a place in the log, which the copy might lack."""
    revision = await bus.ledger.stream.bounds()
    consumers = [
        info["config"] | {"opt_start_seq": max(info["ack_floor"]["stream_seq"] + 1, info["config"]["opt_start_seq"])}
        for info in await bus.log.stream.consumers()
        if "~" in info["name"] and "opt_start_seq" in info["config"]
    ]
    # A row of the index is written just before its fact, so any fact that is stored by now has its row.
    _, indexed_through = await bus.log.stream.bounds()
    streams = {}
    for stream in (bus.table.stream, bus.log.stream, bus.ledger.stream, bus.blobs.stream):
        with archive.open(stream.name, "w", force_zip64=True) as file:
            streams[stream.name] = await snapshots.save(bus.connection, stream.name, file)
        if stream is bus.ledger.stream and await stream.bounds() != revision:
            return None
    namespace, now = bus.settings.namespace, datetime.now(UTC)
    manifest = Manifest(
        namespace=namespace, time=now, consumers=consumers, indexed_through=indexed_through, streams=streams
    )
    archive.writestr(_MANIFEST, manifest.model_dump_json())
    return manifest


async def restore(bus: Bus, path: Path) -> Manifest:
    """Into a server whose streams of this namespace are empty. If it fails, they are removed again."""
    try:
        with zipfile.ZipFile(path) as archive:
            manifest = Manifest.model_validate_json(archive.read(_MANIFEST))
            _check(manifest, bus, damaged=archive.testzip())
            # The registry is last, so that nothing takes a part of a mesh for the whole.
            streams = [bus.blobs.stream, bus.table.stream, bus.log.stream, bus.ledger.stream]
            sizes = {stream: await _size_here(stream, manifest) for stream in streams}
            await _replace(bus, sizes, manifest, archive)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}.") from None
    except (zipfile.BadZipFile, zlib.error, KeyError, ValidationError):
        raise UsageError(f"{path} is not a backup that `handfast admin backup` wrote, or is damaged.") from None
    return manifest


def _check(manifest: Manifest, bus: Bus, damaged: str | None) -> None:
    if manifest.format > FORMAT:
        raise UsageError(
            f"the backup is in format {manifest.format}, and this release reads {FORMAT}. Upgrade handfast."
        )
    if manifest.namespace != bus.settings.namespace:
        raise UsageError(f"the backup is of the namespace {manifest.namespace!r}. Set HANDFAST_NAMESPACE to that.")
    if damaged:
        raise zipfile.BadZipFile


async def _size_here(stream: Stream, manifest: Manifest) -> dict[str, int]:
    """The copies and the limit are this server's, not those of the one that the backup came from."""
    info, needed = await stream.info(), manifest.streams[stream.name]["state"]["bytes"]
    if info["state"]["last_seq"]:
        raise Refusal(f"{stream.name} is not empty, and nothing was changed. Restore to a fresh server.")
    if 0 < info["config"]["max_bytes"] < needed:
        raise Refusal(f"{stream.name} needs {needed:,} bytes. Raise its limit: `handfast admin streams --max-size`.")
    return {name: info["config"][name] for name in ("num_replicas", "max_bytes", "max_consumers")}


async def _replace(
    bus: Bus, streams: dict[Stream, dict[str, int]], manifest: Manifest, archive: zipfile.ZipFile
) -> None:
    try:
        for stream, size in streams.items():
            await stream.delete()
            info = manifest.streams[stream.name]
            # With a new identity, a process that knew the old store stops instead of trusting what it remembers.
            metadata = {"format": info["config"]["metadata"]["format"], "identity": uuid.uuid4().hex}
            config = info["config"] | size | {"metadata": metadata}
            with archive.open(stream.name) as file:
                await snapshots.restore(bus.connection, info | {"config": config}, file)
            await stream.ensure()
            if stream is bus.log.stream:
                await _catch_up(bus, manifest)
    except BaseException:
        for stream in streams:
            with contextlib.suppress(BusError):
                await stream.delete()
        raise


async def _catch_up(bus: Bus, manifest: Manifest) -> None:
    name = bus.log.stream.name
    for config in manifest.consumers:
        request = {"stream_name": name, "config": {key: value for key, value in config.items() if key != "metadata"}}
        await bus.connection.api(f"CONSUMER.CREATE.{name}.{config['durable_name']}", request)
    async for fact in bus.log.walk(matching(), manifest.indexed_through + 1):
        if isinstance(entry := fact.entry, Failed) or (isinstance(entry, Wait) and entry.reason == ESCALATION):
            await add_row(bus.table, fact)
        elif isinstance(entry, Cancelled):
            await add_cancelled_row(bus.table, fact.address.run)
