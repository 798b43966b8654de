"""A backup of a whole mesh, taken while it runs, and its restoration.

The streams cannot be copied at one instant, so the order makes up for it. Consumers' places are read first: whatever
was acknowledged by then has its effects in the log that is copied later. The index comes before the log, and is brought
up to it on restoring. Blobs come last, since a fact is only written after its blob. Nothing is removed
meanwhile, because the backup holds the prune lock.
"""

from __future__ import annotations

import contextlib
import logging
import os
import uuid
import zipfile
import zlib
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from handfast.bus import copies, snapshots
from handfast.bus.account import read_account
from handfast.bus.client import Bus
from handfast.bus.consumer import create_consumer
from handfast.bus.creation import create_again
from handfast.bus.stream import Stream, has_been_used
from handfast.bus.versions import NEW_SNAPSHOTS, OLDEST_SERVER, Version
from handfast.contracts.exceptions import BusError, Refusal, UsageError
from handfast.coordinator.prune_lock import PruneLock
from handfast.core.entries import ESCALATION, Cancelled, Failed, Wait
from handfast.core.facts import matching
from handfast.engine.journal import add_cancelled_row, add_row

logger = logging.getLogger("handfast")

FORMAT = 1

_MANIFEST = "manifest.json"
_TRIES = 3
_OF_A_CONSUMER = (
    *("durable_name", "filter_subject", "filter_subjects", "deliver_policy", "opt_start_seq"),
    *("ack_policy", "ack_wait", "max_ack_pending", "max_deliver", "max_waiting"),
)
"""The rest of a consumer's configuration is what its server added, which another server may refuse."""


class Manifest(BaseModel):
    format: int = FORMAT
    namespace: str
    time: datetime
    server: str | None = None
    """This is the version of nats-server that the backup was taken on. Release 0.2.0 did not record it."""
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
                    async with PruneLock(bus):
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
        namespace=namespace,
        time=now,
        server=str(bus.log.stream.server_version),
        consumers=consumers,
        indexed_through=indexed_through,
        streams=streams,
    )
    archive.writestr(_MANIFEST, manifest.model_dump_json())
    return manifest


def oldest_server_for(path: Path) -> Version:
    """Return the oldest nats-server on which a backup can be restored."""
    with zipfile.ZipFile(path) as archive:
        for name in set(archive.namelist()) - {_MANIFEST}:
            with archive.open(name) as file:
                if snapshots.is_in_the_new_format(file):
                    return NEW_SNAPSHOTS
    return OLDEST_SERVER


async def restore(bus: Bus, path: Path) -> Manifest:
    """Restore into streams that are empty. If that fails, they are made empty again."""
    try:
        with zipfile.ZipFile(path) as archive:
            manifest = Manifest.model_validate_json(archive.read(_MANIFEST))
            _check(manifest, bus, damaged=archive.testzip())
            _check_server(manifest, bus, oldest_server_for(path))
            # The registry is last, so that nothing takes a part of a mesh for the whole.
            streams = [bus.blobs.stream, bus.table.stream, bus.log.stream, bus.ledger.stream]
            configs = {stream: await _config_here(stream, manifest) for stream in streams}
            await _check_room(manifest, bus, configs[bus.log.stream])
            await _replace(bus, configs, manifest, archive)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}.") from None
    except (zipfile.BadZipFile, zlib.error, KeyError, ValidationError):
        raise UsageError(f"{path} is not a backup that `handfast admin backup` wrote, or is damaged.") from None
    await _wait_for_the_copies(streams)
    return manifest


async def _wait_for_the_copies(streams: list[Stream]) -> None:
    """On a cluster, one node takes a stream's snapshot, and the others copy it some seconds later."""
    for stream in streams:
        if copies.is_replicated(info := await stream.info()):
            try:
                await copies.until_every_copy_has(stream, info["state"]["last_seq"])
            except (Refusal, BusError):
                logger.warning("cannot confirm that each node has %s. Stop no node until `doctor` passes.", stream.name)


def _check(manifest: Manifest, bus: Bus, damaged: str | None) -> None:
    if manifest.format > FORMAT:
        raise UsageError(
            f"the backup is in format {manifest.format}, and this release reads {FORMAT}. Upgrade handfast."
        )
    if manifest.namespace != bus.settings.namespace:
        raise UsageError(f"the backup is of the namespace {manifest.namespace!r}. Set HANDFAST_NAMESPACE to that.")
    if damaged:
        raise zipfile.BadZipFile


def _check_server(manifest: Manifest, bus: Bus, needed: Version) -> None:
    if (here := min(stream.server_version for stream in bus.lasting_streams)) < needed:
        raise Refusal(
            f"the backup was taken on nats-server {manifest.server or f'{needed} or newer'}, whose snapshots "
            f"nats-server {here} cannot read, and nothing was changed. Restore it on {needed} or newer."
        )


async def _config_here(stream: Stream, manifest: Manifest) -> dict[str, Any]:
    """Return the stream's configuration on this server, which may not accept that of the backup's."""
    info, needed = await stream.info(), manifest.streams[stream.name]["state"]["bytes"]
    if has_been_used(info["state"]):
        raise Refusal(f"{stream.name} is not empty, and nothing was changed. Restore to a fresh server.")
    if 0 < info["config"]["max_bytes"] < needed:
        raise Refusal(f"{stream.name} needs {needed:,} bytes. Raise its limit: `handfast admin streams --max-size`.")
    return dict(info["config"])


async def _check_room(manifest: Manifest, bus: Bus, log: dict[str, Any]) -> None:
    account = await read_account(bus.connection, log["num_replicas"])
    needed = sum(info["state"]["bytes"] for info in manifest.streams.values())
    if account.max_bytes is not None and needed > (room := max(account.max_bytes - account.stored, 0)):
        raise Refusal(
            f"the backup holds {needed:,} bytes, and the NATS account has room for {room:,}. Nothing was changed."
        )
    if 0 < log["max_consumers"] < len(manifest.consumers):
        raise Refusal(
            f"the backup's agents need {len(manifest.consumers):,} consumers, and the log has room for "
            f"{log['max_consumers']:,}. Raise the NATS account's max_consumers, and run `handfast admin upgrade`."
        )


async def _replace(
    bus: Bus, configs: dict[Stream, dict[str, Any]], manifest: Manifest, archive: zipfile.ZipFile
) -> None:
    replaced: list[Stream] = []
    try:
        for stream, config in configs.items():
            replaced.append(stream)
            await stream.delete()
            info = manifest.streams[stream.name]
            # With a new identity, a process that knew the old store stops instead of trusting what it remembers.
            metadata = {"format": info["config"]["metadata"]["format"], "identity": uuid.uuid4().hex}
            with archive.open(stream.name) as file:
                await snapshots.restore(bus.connection, info | {"config": config | {"metadata": metadata}}, file)
            await stream.ensure()
            if stream is bus.log.stream:
                await _catch_up(bus, manifest)
    except BaseException as error:
        for stream in replaced:
            with contextlib.suppress(BusError):
                await stream.delete()
        for stream in replaced:
            with contextlib.suppress(BusError):
                await create_again(bus.connection, f"STREAM.CREATE.{stream.name}", configs[stream])
                await stream.pass_over_sequence_1()
                await stream.ensure()
        if isinstance(error, BusError):
            raise BusError(f"cannot restore {replaced[-1].name}, so nothing was restored. {error}") from None
        raise


async def _catch_up(bus: Bus, manifest: Manifest) -> None:
    for config in manifest.consumers:
        await create_consumer(bus.log.stream, {name: config[name] for name in _OF_A_CONSUMER if name in config})
    async for fact in bus.log.walk(matching(), manifest.indexed_through + 1):
        if isinstance(entry := fact.entry, Failed) or (isinstance(entry, Wait) and entry.reason == ESCALATION):
            await add_row(bus.table, fact)
        elif isinstance(entry, Cancelled):
            await add_cancelled_row(bus.table, fact.address.run)
