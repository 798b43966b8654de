"""Finding or getting nats-server. The makers' release is served from a local folder."""

import functools
import hashlib
import http.server
import platform
import tarfile
import threading

import pytest

from handfast.bus.server import binary
from handfast.contracts.exceptions import UsageError

FOLDER = f"nats-server-{binary.RELEASE}-linux-arm64"


def program_that_says(path, version):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\necho 'nats-server: v{version}'\n")
    path.chmod(0o755)
    return path


@pytest.fixture
def release(tmp_path, monkeypatch):
    """A machine that is not Debian, with an old server on PATH, an empty cache, and a site with the release."""
    site = tmp_path / "site" / binary.RELEASE
    site.mkdir(parents=True)
    archive = site / f"{FOLDER}.tar.gz"
    with tarfile.open(archive, "w:gz") as tar:
        tar.add(program_that_says(tmp_path / "new", "2.15.1"), f"{FOLDER}/nats-server")
    (site / "SHA256SUMS").write_text(f"{hashlib.sha256(archive.read_bytes()).hexdigest()}  {archive.name}\n")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=site.parent)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as web:
        threading.Thread(target=web.serve_forever, args=[0.01]).start()
        monkeypatch.setattr(binary, "RELEASES", f"http://127.0.0.1:{web.server_port}")
        monkeypatch.setattr(platform, "freedesktop_os_release", lambda: {"ID": "fedora"})
        monkeypatch.setattr(platform, "system", lambda: "Linux")
        monkeypatch.setattr(platform, "machine", lambda: "aarch64")
        monkeypatch.setattr(binary.platformdirs, "user_cache_path", lambda name: tmp_path / "cache")
        monkeypatch.setenv("PATH", str(program_that_says(tmp_path / "bin/nats-server", "2.10.27").parent))
        yield archive
        web.shutdown()


def test_the_release_is_fetched_once_and_that_is_said(release, tmp_path):
    said = []
    assert binary.find_server(None, said.append) == tmp_path / "cache/nats-server"
    release.unlink()
    assert binary.is_new_enough(binary.find_server(None, said.append))
    assert len(said) == 1
    assert str(tmp_path / "cache") in said[0]


@pytest.mark.parametrize(
    ("damage", "cause"), [("change", "does not match the release's SHA256SUMS"), ("remove", "404")]
)
def test_a_bad_download_installs_nothing_and_says_what_to_install(release, tmp_path, damage, cause):
    release.unlink() if damage == "remove" else release.write_bytes(release.read_bytes() + b"x")
    with pytest.raises(UsageError, match=f"{cause}.*Install nats-server 2.12.2 or newer"):
        binary.find_server(None, print)
    assert not (tmp_path / "cache/nats-server").exists()


def test_a_new_enough_server_on_path_is_used(release, tmp_path):
    on_path = program_that_says(tmp_path / "bin/nats-server", "2.12.2")
    assert binary.find_server(None, pytest.fail) == on_path


def test_the_setting_comes_first_and_is_never_quietly_replaced(release, tmp_path):
    assert binary.find_server(str(tmp_path / "new"), pytest.fail) == tmp_path / "new"
    with pytest.raises(UsageError, match="HANDFAST_NATS_SERVER.*not nats-server 2.12.2 or newer"):
        binary.find_server("nats-server", pytest.fail)
