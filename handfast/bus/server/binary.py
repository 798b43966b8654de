"""This module finds a nats-server that is new enough, or downloads one into the user's cache."""

from __future__ import annotations

import getpass
import hashlib
import http.client
import io
import platform
import re
import shutil
import subprocess
import tarfile
import tempfile
import urllib.request
import zipfile
from collections.abc import Callable
from pathlib import Path

import filelock
import platformdirs

from handfast.bus.versions import OLDEST_SERVER, Version
from handfast.contracts.exceptions import UsageError

RELEASE = "v2.15.1"
RELEASES = "https://github.com/nats-io/nats-server/releases/download"
DEBIAN_SUITE = "forky"
_DEBIAN_KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"
_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64", "armv7l": "arm7", "i686": "386"}
_PROGRAM = "nats-server.exe" if platform.system() == "Windows" else "nats-server"


class _Failed(Exception):
    """One step of getting the server did not work."""


def find_server(chosen: str | None, say: Callable[[str], None]) -> Path:
    """Return the path of nats-server: `chosen`, or else the one on PATH, or else a cached one, installed if need be."""
    if chosen:
        path = shutil.which(chosen)
        if not path or not is_new_enough(path):
            raise UsageError(
                f"HANDFAST_NATS_SERVER is {chosen}, which is not nats-server {OLDEST_SERVER} or newer. "
                "Point it at one, or unset it."
            )
        return Path(path)
    if (path := shutil.which("nats-server")) and is_new_enough(path):
        return Path(path)
    cached = platformdirs.user_cache_path("handfast") / _PROGRAM
    if not is_new_enough(cached):
        install(cached, say)
    return cached


def is_new_enough(program: str | Path) -> bool:
    try:
        output = subprocess.run([program, "--version"], capture_output=True, timeout=20, check=False).stdout
    except (OSError, subprocess.TimeoutExpired):
        return False
    return b"nats-server: v" in output and Version.parse(output.decode(errors="replace")) >= OLDEST_SERVER


def install(target: Path, say: Callable[[str], None]) -> None:
    debian = _on_debian()
    source = f"Debian's signed build ({DEBIAN_SUITE})" if debian else f"the makers' release {RELEASE}"
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(f"{target}.lock"), tempfile.TemporaryDirectory(dir=target.parent) as work:
            if is_new_enough(target):
                return
            say(f"No nats-server {OLDEST_SERVER} or newer was found. Getting {source}, once, into {target.parent}")
            program = _from_debian(Path(work)) if debian else _from_release(Path(work))
            program.chmod(0o755)
            if not is_new_enough(program):
                raise _Failed("it does not run here, or is too old")
            program.replace(target)
    except (_Failed, OSError, http.client.HTTPException) as error:
        raise UsageError(
            f"could not get {source}: {error}. Install nats-server {OLDEST_SERVER} or newer "
            "(https://nats.io/download), and put it on PATH or name it in HANDFAST_NATS_SERVER."
        ) from None


def _on_debian() -> bool:
    try:
        return platform.freedesktop_os_release()["ID"] == "debian"
    except OSError:
        return False


def _from_debian(work: Path) -> Path:
    """Download Debian's package with private apt lists, which needs no root and leaves installed packages alone."""
    mirrors = _run(work, "apt-get", "indextargets", "--no-release-info", "--format", "$(REPO_URI)").split()
    mirror = next((uri for uri in mirrors if re.search(r"/debian(\.list)?/$", uri) and "docker" not in uri), None)
    if mirror is None:
        raise _Failed("apt has no Debian mirror among its sources")
    for folder in ("lists/partial", "cache", "empty"):
        (work / folder).mkdir(parents=True)
    (work / "sources.list").write_text(f"deb [signed-by={_DEBIAN_KEYRING}] {mirror} {DEBIAN_SUITE} main\n")
    options = {
        "Dir::Etc::SourceList": work / "sources.list",
        "Dir::Etc::SourceParts": work / "empty",
        "Dir::State::Lists": work / "lists",
        "Dir::Cache": work / "cache",
        "Acquire::Languages": "none",
        "APT::Update::Error-Mode": "any",
        "APT::Sandbox::User": getpass.getuser(),
    }
    apt = ["apt-get", "-qq", *(f"-o{name}={value}" for name, value in options.items())]
    _run(work, *apt, "update")
    _run(work, *apt, "download", "nats-server")
    _run(work, "dpkg-deb", "--extract", *map(str, work.glob("nats-server_*.deb")), "tree")
    for program in work.glob("tree/usr/*bin/nats-server"):
        return program
    raise _Failed("the package holds no nats-server")


def _run(work: Path, *command: str) -> str:
    done = subprocess.run(command, cwd=work, capture_output=True, text=True, check=False)
    if done.returncode:
        raise _Failed(f"{command[0]} said: {' '.join(done.stderr.split())[-300:]}")
    return done.stdout


def _from_release(work: Path) -> Path:
    system, machine = platform.system().lower(), platform.machine().lower()
    folder = f"nats-server-{RELEASE}-{system}-{_ARCHITECTURES.get(machine, machine)}"
    name = f"{folder}.zip" if system == "windows" else f"{folder}.tar.gz"
    sums = _download("SHA256SUMS").decode(errors="replace").splitlines()
    archive = _download(name)
    if [hashlib.sha256(archive).hexdigest(), name] not in map(str.split, sums):
        raise _Failed(f"{name} does not match the release's SHA256SUMS")
    try:
        (work / _PROGRAM).write_bytes(_member(archive, f"{folder}/{_PROGRAM}", zipped=system == "windows"))
    except (KeyError, tarfile.TarError, zipfile.BadZipFile) as error:
        raise _Failed(f"{name} holds no nats-server ({error})") from None
    return work / _PROGRAM


def _download(name: str) -> bytes:
    with urllib.request.urlopen(f"{RELEASES}/{RELEASE}/{name}", timeout=60) as response:
        data: bytes = response.read()
    return data


def _member(archive: bytes, name: str, *, zipped: bool) -> bytes:
    """Read the one file, and unpack nothing else."""
    if zipped:
        return zipfile.ZipFile(io.BytesIO(archive)).read(name)
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        member = tar.extractfile(name)
        return member.read() if member else b""
