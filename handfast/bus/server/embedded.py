"""This module runs a real nats-server as a child process, for local development and tests."""

from __future__ import annotations

import json
import re
import subprocess
import time
from pathlib import Path
from typing import Any, Self

import filelock

from handfast.bus.durability import SYNCING_SERVER
from handfast.bus.server import child
from handfast.contracts.exceptions import BusError, UsageError

_LONGEST_START = 120


class EmbeddedServer:
    """An embedded server keeps its data in one folder, syncs every write, and listens on loopback by default.

    Port 0 takes any free port. `config` is added to the server's configuration.
    """

    def __init__(self, program: Path, folder: Path, *, host: str = "127.0.0.1", port: int = 0, **config: Any) -> None:
        self.program, self.folder, self.host, self.port, self.config = program, folder.resolve(), host, port, config
        self.process: subprocess.Popen[bytes] | None = None
        self.log = self.folder / "nats.log"
        self._lock = filelock.FileLock(self.folder / "lock", blocking=False, thread_local=False)

    @property
    def url(self) -> str:
        return f"nats://[{self.host}]:{self.port}" if ":" in self.host else f"nats://{self.host}:{self.port}"

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def start(self) -> None:
        try:
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._lock.acquire()  # Two servers on one store would damage it.
        except filelock.Timeout:
            raise UsageError(
                f"another server is using {self.folder}. Stop it, or choose a folder with --data."
            ) from None
        except OSError as error:
            raise UsageError(
                f"cannot keep data in {self.folder}: {error.strerror}. Choose another with --data."
            ) from None
        try:
            self._launch()
        except BaseException:
            self.stop()
            raise

    def stop(self) -> None:
        if self.process:
            child.stop(self.process)
        self._lock.release()

    def _launch(self) -> None:
        # The server's own default syncs every two minutes, and loses acknowledged writes if the power fails.
        jetstream = {"store_dir": ".", "sync_interval": "always", **self.config.get("jetstream", {})}
        config = {"host": self.host, "port": self.port or -1, **self.config, "jetstream": jetstream}
        if jetstream["sync_interval"] == "always" and "cluster" not in config:
            config.setdefault("server_name", SYNCING_SERVER)
        (self.folder / "nats.conf").write_text(json.dumps(config, indent=2))
        with self.log.open("wb") as log:
            self.process = child.spawn([self.program, "-c", "nats.conf"], cwd=self.folder, stdout=log, stderr=log)
        give_up = time.monotonic() + _LONGEST_START
        while True:
            exited, said = self.process.poll() is not None, self.log.read_text(errors="replace")
            port = re.search(r"client connections on \S+:(\d+)", said)
            if port and "Server is ready" in said and not exited:
                self.port = int(port[1])
                return
            if exited or time.monotonic() > give_up:
                last = said.strip().rpartition("\n")[2]
                raise BusError(f"nats-server did not start. The last line of {self.log} is: {last}")
            time.sleep(0.01)
