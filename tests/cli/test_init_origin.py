"""The project that `init` makes installs handfast from where the user got it, and never by its name alone."""

import json
import os
import subprocess
import sys
import tomllib
from importlib import metadata

import pytest
import yaml

from handfast.cli.init import init

from support import ROOT

COMMIT = "0123456789" * 4
INSTALLED = metadata.distribution("handfast")


@pytest.fixture
def make(tmp_path, monkeypatch, capsys):
    """Run `init` as if pip had recorded this origin, and return the project's dependencies and what was printed."""

    def made(record):
        (info := tmp_path / "site" / "handfast-0.3.0.dist-info").mkdir(parents=True)
        for name in ("METADATA", "entry_points.txt"):
            (info / name).write_text(INSTALLED.read_text(name))
        if record:
            (info / "direct_url.json").write_text(json.dumps(record))
        monkeypatch.syspath_prepend(info.parent)
        init(tmp_path / "shop")
        project = tomllib.loads((tmp_path / "shop/pyproject.toml").read_text())["project"]
        return project["dependencies"], capsys.readouterr().out

    return made


def git(folder, *arguments):
    command = ["git", "-C", folder, "-c", "user.name=a", "-c", "user.email=a@example.com", *arguments]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()


def checkout(folder, remote=None, inner=""):
    (folder / inner).mkdir(parents=True)
    (folder / inner / "pyproject.toml").write_text("")
    for arguments in (["init"], ["add", "."], ["commit", "-m", "Start"]):
        git(folder, *arguments)
    if remote:
        git(folder, "remote", "add", "origin", remote)
    return git(folder, "rev-parse", "HEAD")


def from_git(url, **more):
    return {"url": url, "vcs_info": {"vcs": "git", "commit_id": COMMIT, "requested_revision": "main"}, **more}


def from_archive(url):
    return {"url": url, "archive_info": {"hashes": {"sha256": "abc"}}}


@pytest.mark.parametrize(
    ("record", "url", "said"),
    [
        (from_git("https://example.com/h.git"), f"git+https://example.com/h.git@{COMMIT}", ""),
        (
            from_git("https://example.com/h", subdirectory="py"),
            f"git+https://example.com/h@{COMMIT}#subdirectory=py",
            "",
        ),
        (from_git("https://me:hunter2@example.com:8443/h"), f"git+https://example.com:8443/h@{COMMIT}", "credentials"),
        (from_git("https://hunter2@example.com/h?key=hunter2"), f"git+https://example.com/h@{COMMIT}", "credentials"),
        (from_git("ssh://git:hunter2@example.com/h.git"), f"git+ssh://git@example.com/h.git@{COMMIT}", "SSH key"),
        (from_archive("https://example.com/h.tar.gz"), "https://example.com/h.tar.gz#sha256=abc", ""),
        (from_archive("https://me:hunter2@example.com/h.zip"), "https://example.com/h.zip#sha256=abc", "credentials"),
    ],
)
def test_a_url_is_pinned_without_its_credentials(make, tmp_path, record, url, said):
    dependencies, out = make(record)
    assert dependencies == [f"handfast @ {url}"]
    assert url in out
    assert said in out
    assert "hunter2" not in out + "".join(one.read_text() for one in (tmp_path / "shop").rglob("*") if one.is_file())


@pytest.mark.parametrize("editable", [True, False])
@pytest.mark.parametrize(
    ("remote", "url"),
    [
        ("https://me:hunter2@example.com/h.git", "https://example.com/h.git"),
        ("git@example.com:a/h", "ssh://git@example.com/a/h"),
    ],
)
def test_a_checkout_gives_its_remote_and_commit(make, tmp_path, remote, url, editable):
    commit = checkout(tmp_path / "my clone", remote)
    dependencies, out = make({"url": (tmp_path / "my clone").as_uri(), "dir_info": {"editable": editable}})
    assert dependencies == [f"handfast @ git+{url}@{commit}"]
    assert "push it" in out
    assert "not committed" not in out


def test_a_folder_in_a_pushed_checkout_with_edits(make, tmp_path):
    commit = checkout(clone := tmp_path / "clone", "https://example.com/h", "libs/h")
    git(clone, "update-ref", "refs/remotes/origin/main", commit)
    (clone / "libs/h/pyproject.toml").write_text("# edited")
    dependencies, out = make({"url": (clone / "libs/h").as_uri(), "dir_info": {}})
    assert dependencies == [f"handfast @ git+https://example.com/h@{commit}#subdirectory=libs/h"]
    assert "push it" not in out
    assert "not committed" in out


UNREACHABLE = {
    "an index": lambda folder: None,
    "a local wheel": lambda folder: from_archive((folder / "handfast.whl").as_uri()),
    "a plain folder": lambda folder: {"url": folder.as_uri(), "dir_info": {}},
    "no remote": lambda folder: checkout(folder) and {"url": folder.as_uri(), "dir_info": {"editable": True}},
    "a local remote": lambda folder: checkout(folder, "/srv/h.git") and {"url": folder.as_uri(), "dir_info": {}},
    "a local clone": lambda folder: checkout(folder) and from_git(folder.as_uri()),
    "inside another repository": lambda folder: (
        checkout(folder, "https://example.com/other", "a") and {"url": folder.as_uri(), "dir_info": {}}
    ),
    "a signed URL": lambda folder: from_archive("https://example.com/h.whl?signature=hunter2"),
    "a slash in the password": lambda folder: from_git("https://me:hunter2/x@example.com/h"),
    "a server on this machine": lambda folder: from_archive("http://127.0.0.1:8000/h.whl"),
}


@pytest.mark.parametrize("origin", UNREACHABLE)
def test_an_origin_that_ci_cannot_reach_is_replaced_by_a_copy(make, tmp_path, origin):
    dependencies, out = make(UNREACHABLE[origin](tmp_path / "source"))
    [wheel] = (tmp_path / "shop/wheels").iterdir()
    assert dependencies == []
    assert "CI cannot reach" in out
    assert f"wheels/{wheel.name}" in out


def test_both_ci_files_install_the_copy_and_it_runs(make, tmp_path):
    make(None)
    steps = yaml.safe_load((tmp_path / "shop/.github/workflows/contracts.yml").read_text())["jobs"]["check"]["steps"]
    line = yaml.safe_load((ROOT / "examples/gitlab-ci.yml").read_text())["contracts"]["script"][0]
    assert steps[-2]["run"] == line
    target = tmp_path / "target"
    pip = f"{sys.executable} -m pip install --no-index --no-deps --target {target}"
    subprocess.run(line.replace("pip install .", pip), shell=True, cwd=tmp_path / "shop", check=True)
    script = "import handfast.cli.main as m, sys; print(m.__file__); sys.argv[1:] = ['check']; m.main()"
    environment = os.environ | {"PYTHONPATH": str(target)}
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path / "shop", env=environment, capture_output=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.decode().startswith(str(target))
    assert (target / "bin/handfast").exists()


def test_a_copy_that_is_not_installed_names_no_source_and_says_so(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(metadata, "distributions", lambda name: [])
    init(tmp_path)
    assert tomllib.loads((tmp_path / "pyproject.toml").read_text())["project"]["dependencies"] == []
    assert "CI fails until you add" in capsys.readouterr().out
