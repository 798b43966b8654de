"""This module brings a store that an older release created up to date.

Release 0.2.0 created its log with `deny_delete`, which the server never takes back. So the log is made anew:

1. It is closed. It loses its subjects, so that nothing is written, and its format, so that no process starts.
2. Its snapshot, which has every consumer's state too, is stored in a second stream. That stream also takes a subject
   of the log's, so that nobody can create an empty log meanwhile.
3. It is deleted, restored from the snapshot while still closed, and compared with what it was.
4. The second stream is deleted, and the log is opened.

The two streams show how far an interrupted upgrade has come, and one of them is whole at every moment.
"""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import tempfile
import time
import zipfile
from collections.abc import AsyncIterator, Callable, Iterator
from typing import IO, Any

from pydantic import BaseModel

from handfast.bus import copies, snapshots
from handfast.bus.client import Bus
from handfast.bus.refusals import NotPermitted, Refused
from handfast.bus.stream import BEING_REBUILT, FORMAT, NO_STREAM, Stream
from handfast.contracts.exceptions import BusError, Refusal, StoreFull
from handfast.coordinator.prune_lock import PruneLock
from handfast.settings import MEGABYTE, Settings

_SNAPSHOT, _MANIFEST = "log", "manifest.json"
_SIZE_REQUIRED = 10113
_RESTORE_ABANDONED_WITHIN = 7
"""The server gives a restore up after five seconds without a chunk, and then deletes the stream of that name."""
_BETWEEN_LOOKS = 0.2
_MOST_NAMED = 5


async def upgrade_store(settings: Settings, say: Callable[[str], None]) -> None:
    """Make every change that is due, and say each. Raises Refusal if one has to wait until the services are stopped."""
    async with contextlib.AsyncExitStack() as cleanup:
        early, bus = Bus(settings), Bus(settings)
        cleanup.push_async_callback(early.close)
        await early.connection.open()  # A bus does not open while its log is closed or missing.
        has_rebuilt = await _Rebuild(early).resume()
        await bus.open()
        cleanup.push_async_callback(bus.close)
        for sentence in await bus.upgrade():
            say(sentence)
        if await _Rebuild(early).begin() or has_rebuilt:
            say("The log has been rebuilt, so runs can now be erased.")
    say("The store is up to date.")


class _Manifest(BaseModel):
    snapshot: dict[str, Any]
    """This is the log's `config` and `state`."""
    acknowledged: dict[str, int]
    """For each durable consumer, this is the sequence up to which it has acknowledged everything."""


class _Rebuild:
    def __init__(self, bus: Bus) -> None:
        namespace = bus.settings.namespace
        self._bus, self._connection, self._log = bus, bus.connection, bus.log.stream
        self._copy = Stream(bus.connection, f"{namespace}_upgrade")
        self._closed, self._parts = f"{namespace}.upgrade.closed", f"{namespace}.upgrade.part"

    async def begin(self) -> bool:
        """Rebuild the log if it denies deleting, and return whether it did."""
        if not (await self._log.info())["config"].get("deny_delete"):
            return False
        await self._refuse_if_served()
        async with self._locked() as lock:
            if not (await self._log.info())["config"].get("deny_delete"):
                return False
            if await self._find(self._copy):  # This also tells a user who lacks the permissions, before any change.
                raise Refusal(f"the upgrade needs the name {self._copy.name}, and a stream has it. Remove that stream.")
            with _temporary_file() as file:
                try:
                    await self._store_a_copy()
                    await self._fetch_the_copy(file)
                    await self._refuse_if_served()
                except BaseException:
                    with contextlib.suppress(BusError):
                        await self._open_the_log(lock)
                    raise
                await self._replace_the_log(file, lock)
            await self._open_the_log(lock)
        return True

    async def resume(self) -> bool:
        """Leave an open log behind an upgrade that was interrupted. Return whether that is a rebuilt one."""
        if not await self._is_half_done():
            return False
        async with self._locked() as lock:
            if not await self._is_half_done():
                return False
            log = await self._find(self._log)
            is_the_old_one = bool(log and log["config"].get("deny_delete"))
            if not is_the_old_one and await self._find(self._copy):
                await asyncio.sleep(_RESTORE_ABANDONED_WITHIN)
                with _temporary_file() as file:
                    await self._fetch_the_copy(file)
                    await self._replace_the_log(file, lock)
            await self._open_the_log(lock)
        return not is_the_old_one

    async def _is_half_done(self) -> bool:
        if log := await self._find(self._log):
            return bool(log["config"].get("metadata", {}).get("format") == BEING_REBUILT)
        with contextlib.suppress(NotPermitted):
            return await self._find(self._copy) is not None
        return False

    async def _refuse_if_served(self) -> None:
        if agents := sorted({replica.agent for replica in await self._bus.presence.alive()}):
            named = ", ".join(agents[:_MOST_NAMED]) + (" and others" if agents[_MOST_NAMED:] else "")
            raise Refusal(
                "the log has yet to be rebuilt, and until then no run can be erased. Everything else works. That "
                f"cannot be done while agents are served ({named}). Stop the services, and run this again."
            )

    @contextlib.asynccontextmanager
    async def _locked(self) -> AsyncIterator[PruneLock]:
        """Keep other upgrades away, and whatever else removes or copies facts."""
        await self._bus.presence.stream.ensure()
        async with PruneLock(self._bus) as lock:
            yield lock

    # The steps.

    async def _close_the_log(self) -> dict[str, Any]:
        """Return the log's `config` and `state` once the last write has been stored."""
        await self._set(subjects=[self._closed], format=BEING_REBUILT)
        # A refused write follows those that wait in the leader's queue, and a purge those that the nodes vote on.
        await self._log.check_permission(self._closed)
        await self._connection.api(f"STREAM.PURGE.{self._log.name}", {"filter": self._closed})
        return await self._log.info()

    async def _store_a_copy(self) -> None:
        log = await self._close_the_log()
        with _temporary_file() as file:
            with zipfile.ZipFile(file, "w") as archive:
                acknowledged = await self._acknowledged()
                with archive.open(_SNAPSHOT, "w", force_zip64=True) as member:
                    snapshot = await snapshots.save(self._connection, self._log.name, member, with_consumers=True)
                archive.writestr(_MANIFEST, _Manifest(snapshot=snapshot, acknowledged=acknowledged).model_dump_json())
            size = file.tell()
            file.seek(0)
            try:
                await self._create_the_copy(log["config"], size)
                for number in itertools.count():  # The last part is empty, and shows that the server is not full.
                    subject, part = f"{self._parts}.{number}", file.read(self._bus.blobs.largest_body)
                    await self._copy.write(subject, part, "", guard=subject, after=0)
                    if not part:
                        break
            except (StoreFull, Refused) as error:
                raise Refusal(
                    f"the log was not rebuilt, and works as before. That needs one more stream for a while, with room "
                    f"for {size:,} bytes. Make that room, or move to a fresh server with `handfast admin backup` and "
                    f"`handfast admin restore`. The cause was this: {error}"
                ) from None
        if _summary((await self._log.info())["state"]) != _summary(snapshot["state"]):
            raise Refusal("the log changed while it was copied, so it was not rebuilt. Run this again.")

    async def _create_the_copy(self, log: dict[str, Any], size: int) -> None:
        config: dict[str, Any] = {name: log[name] for name in ("storage", "num_replicas", "placement") if name in log}
        subjects = [f"{self._parts}.*", f"{self._bus.log.prefix}._upgrade"]
        config |= {"name": self._copy.name, "subjects": subjects, "discard": "new"}
        try:
            await self._connection.api(f"STREAM.CREATE.{self._copy.name}", config)
        except Refused as error:
            if error.code != _SIZE_REQUIRED:
                raise
            config["max_bytes"] = size + size // 20 + MEGABYTE // 16
            await self._connection.api(f"STREAM.CREATE.{self._copy.name}", config)

    async def _fetch_the_copy(self, file: IO[bytes]) -> None:
        async for part in self._copy.walk(f"{self._parts}.*"):
            file.write(part.data)
        with contextlib.suppress(zipfile.BadZipFile), zipfile.ZipFile(file) as archive:
            if archive.testzip() is None:
                return
        raise BusError(f"the copy of the log in {self._copy.name} is damaged. If the log is gone, restore a backup.")

    async def _replace_the_log(self, file: IO[bytes], lock: PruneLock) -> None:
        with zipfile.ZipFile(file) as archive, archive.open(_SNAPSHOT) as member:
            manifest = _Manifest.model_validate_json(archive.read(_MANIFEST))
            config = manifest.snapshot["config"] | {"deny_delete": False}
            try:
                await self._delete(self._log, lock)
                await snapshots.restore(self._connection, manifest.snapshot | {"config": config}, member)
                await self._compare(manifest)
            except BusError as error:
                raise BusError(
                    f"the log is not yet rebuilt, and its facts are safe in the stream {self._copy.name}. "
                    f"Run `handfast admin upgrade` again. The cause was this: {error}"
                ) from None

    async def _compare(self, manifest: _Manifest) -> None:
        """Wait until the log is as it was. A cluster adds its consumers and its other copies after the restore."""
        give_up, state = time.monotonic() + self._bus.settings.bus_timeout, manifest.snapshot["state"]
        while True:
            log, acknowledged = await self._log.info(), await self._acknowledged()
            has_consumers = all(acknowledged.get(name, -1) >= seq for name, seq in manifest.acknowledged.items())
            if has_consumers and _summary(log["state"]) == _summary(state):
                break
            if time.monotonic() > give_up:
                raise BusError("the restored log lacks some facts or consumers")
            await asyncio.sleep(_BETWEEN_LOOKS)
        if copies.is_replicated(log):
            await copies.until_every_copy_has(self._log, state["last_seq"])

    async def _open_the_log(self, lock: PruneLock) -> None:
        await self._delete(self._copy, lock)
        await self._set(subjects=[f"{self._bus.log.prefix}.>"], format=FORMAT)

    # Asking the server.

    async def _set(self, subjects: list[str], format: str) -> None:
        metadata = (await self._log.info())["config"]["metadata"]
        await self._log.change(subjects=subjects, metadata=metadata | {"format": format})

    async def _acknowledged(self) -> dict[str, int]:
        durable = (one for one in await self._log.consumers() if one["config"].get("durable_name"))
        return {one["name"]: one["ack_floor"]["stream_seq"] for one in durable}

    async def _find(self, stream: Stream) -> dict[str, Any] | None:
        with _unless_missing():
            return await self._connection.api(f"STREAM.INFO.{stream.name}")
        return None

    async def _delete(self, stream: Stream, lock: PruneLock) -> None:
        await lock.confirm()
        with _unless_missing():
            await stream.delete()


def _summary(state: dict[str, Any]) -> tuple[int, int, int]:
    """A stream that was never written to begins at 0, and may begin at 1 once it is restored."""
    return state["messages"], max(state["first_seq"], 1), state["last_seq"]


@contextlib.contextmanager
def _unless_missing() -> Iterator[None]:
    try:
        yield
    except Refused as error:
        if error.code != NO_STREAM:
            raise


@contextlib.contextmanager
def _temporary_file() -> Iterator[IO[bytes]]:
    try:
        with tempfile.TemporaryFile() as file:
            yield file
    except OSError as error:
        raise Refusal(
            f"cannot keep a snapshot of the log in a temporary file: {error.strerror}. "
            "Set TMPDIR to a folder that has the room, and run this again."
        ) from None
