"""This module finds out where this copy of handfast came from, or packs it if no other machine can reach that."""

from __future__ import annotations

import base64
import hashlib
import re
import subprocess
import zipfile
from importlib import metadata
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit
from urllib.request import url2pathname

_THIS_MACHINE = re.compile(r"|localhost|.*\.localhost|127(\.[0-9]+){3}|::1|0\.0\.0\.0")
_WHEEL = "Wheel-Version: 1.0\nGenerator: handfast init\nRoot-Is-Purelib: true\nTag: py3-none-any\n"


class Origin(NamedTuple):
    """An origin is a URL from which pip can install this copy of handfast on another machine."""

    url: str
    notes: tuple[str, ...] = ()
    """These sentences say what the user must do before CI can install from the URL."""


def origin_of(record: dict[str, Any]) -> Origin | None:
    """Return the origin that a distribution's `direct_url.json` (PEP 610) names, or None if CI cannot reach it."""
    url, folder = record.get("url", ""), record.get("subdirectory", "")
    if vcs := record.get("vcs_info"):
        if url.startswith("file:") and vcs["vcs"] == "git":  # It was cloned from a checkout on this machine.
            return _of_checkout(_path_of(url), folder, vcs["commit_id"])
        return _of_repository(vcs["vcs"], url, vcs["commit_id"], folder)
    if "dir_info" in record:
        return _of_checkout(_path_of(url) / folder, "", None)
    # An archive's query may be a signature that is a secret, and without which the URL would not work.
    if "archive_info" not in record or urlsplit(url).query or not (origin := _without_credentials(url)):
        return None
    sha256 = record["archive_info"].get("hashes", {}).get("sha256")
    return origin._replace(url=origin.url + _fragment(sha256=sha256, subdirectory=folder))


def _of_checkout(path: Path, folder: str, commit: str | None) -> Origin | None:
    def git(*arguments: str) -> str:
        try:
            done = subprocess.run(["git", "-C", path, *arguments], capture_output=True, text=True, errors="replace")
        except OSError:
            return ""
        return done.stdout.strip() if done.returncode == 0 else ""

    remotes = git("remote").split()
    # A folder that only lies inside some other repository is not part of what that repository's remote has.
    if not remotes or not (commit or git("ls-files", "pyproject.toml")):
        return None
    is_modified = not commit and git("status", "--porcelain", "--untracked-files=no", ".")
    if not (commit := commit or git("rev-parse", "--verify", "HEAD")):
        return None
    holders = [name for name in remotes if git("branch", "--remotes", "--contains", commit, "--list", f"{name}/*")]
    remote = min(holders or remotes, key=lambda name: name != "origin")
    url = re.sub(r"^([^/:]{2,}):(?!//)/?", r"ssh://\1/", git("config", "--get", f"remote.{remote}.url"))
    if not (origin := _of_repository("git", url, commit, folder or git("rev-parse", "--show-prefix").rstrip("/"))):
        return None
    notes = list(origin.notes)
    if not holders:
        notes.append(f"That commit is not known to be on the remote, so push it from {path} first.")
    if is_modified:
        notes.append(f"CI will not have the changes in {path} that are not committed.")
    return Origin(origin.url, tuple(notes))


def _of_repository(vcs: str, url: str, commit: str, folder: str) -> Origin | None:
    origin = _without_credentials(url)
    return origin and origin._replace(url=f"{vcs}+{origin.url}@{commit}{_fragment(subdirectory=folder)}")


def _without_credentials(url: str) -> Origin | None:
    """Return a URL without its user, password and query, or None if it is of this machine or cannot be understood."""
    try:
        parts = urlsplit(url)
    except ValueError:
        return None
    is_remote = parts.scheme in ("https", "http", "ssh", "git") and not _THIS_MACHINE.fullmatch(parts.hostname or "")
    if not is_remote or "@" in parts.path + parts.query + parts.fragment:
        return None
    login, _, host = parts.netloc.rpartition("@")
    if parts.scheme == "ssh":  # Here the user is the name of an account, such as `git`, and the key is the secret.
        account = f"{parts.username}@" if parts.username else ""
        return Origin(f"ssh://{account}{host}{parts.path}", (f"CI needs an SSH key for {host}.",))
    notes = [f"The URL's credentials were left out, so give CI its own for {host}."] if login or parts.query else []
    return Origin(f"{parts.scheme}://{host}{parts.path}", tuple(notes))


def _fragment(**options: str | None) -> str:
    given = "&".join(f"{name}={value}" for name, value in options.items() if value)
    return f"#{given}" if given else ""


def _path_of(url: str) -> Path:
    return Path(url2pathname(urlsplit(url).path))


def pack(installed: metadata.Distribution, wheel: Path) -> None:
    """Write the running copy of handfast as a wheel. That needs no network and no build tools."""
    package, info = Path(str(files("handfast"))), f"handfast-{installed.version}.dist-info"
    paths = sorted(path for path in package.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    contents = {path.relative_to(package.parent).as_posix(): path.read_bytes() for path in paths}
    licences = [f"licenses/{name}" for name in installed.metadata.get_all("License-File") or ()]
    for name in ("METADATA", "entry_points.txt", *licences):
        contents[f"{info}/{name}"] = (installed.read_text(name) or "").encode()
    contents[f"{info}/WHEEL"] = _WHEEL.encode()
    rows = [f"{name},sha256={_sha256(data)},{len(data)}\n" for name, data in contents.items()]
    contents[f"{info}/RECORD"] = "".join([*rows, f"{info}/RECORD,,\n"]).encode()
    wheel.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(wheel, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in contents.items():
            archive.writestr(name, data)


def _sha256(data: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip("=")
