"""The manual's examples, examples/claims and the types that the library promises, pass `mypy --strict` and pyright.

Each checker runs once, over one folder that holds everything.
"""

import importlib.util
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support import ROOT, TESTS
from support.manual import PAGES, File, steps
from system.test_public_names import PUBLIC_NAMES

pytestmark = [pytest.mark.soak, pytest.mark.timeout(600)]


def write_examples(folder):
    """Write a package for each page, with a module for each state that one of its files goes through.

    A file that imports another gets that one's last state.
    """
    for page in PAGES:
        package = folder / "page_{}".format(page.stem.lower().replace("-", "_"))
        package.mkdir()
        (package / "__init__.py").touch()
        files = [step for step in steps(page.read_text()) if isinstance(step, File) and step.name.endswith(".py")]
        names = [file.name.removesuffix(".py").replace("/", ".") for file in files]
        modules = [f"{name.replace('.', '_')}_{number}" for number, name in enumerate(names, 1)]
        for file, own_module in zip(files, modules, strict=True):
            text = file.text
            for name, module in dict(zip(names, modules, strict=True)).items():
                text = re.sub(rf"^from {re.escape(name)} import", f"from .{module} import", text, flags=re.M)
                text = re.sub(rf"^import {re.escape(name)}$", f"from . import {module} as {name}", text, flags=re.M)
            (package / f"{own_module}.py").write_text(text)


def write_imports(folder):
    """Write a module for each public one, which imports all of its names."""
    for name, promised in PUBLIC_NAMES.items():
        names = {*promised.split(), *getattr(importlib.import_module(name), "__all__", ())}
        (folder / f"imports_{name.replace('.', '_')}.py").write_text(f"from {name} import {', '.join(sorted(names))}\n")


def run_mypy(folder, python):
    # Reading the dependencies takes most of the time, and `make lint` may have done that already.
    if (ROOT / ".mypy_cache").exists():
        shutil.copytree(ROOT / ".mypy_cache", folder / ".mypy_cache")
    options = ["--strict", "--config-file=", "--output=json", "--python-executable", python]
    command = [sys.executable, "-m", "mypy", *options, "."]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode in (0, 1), done.stdout + done.stderr
    found = [json.loads(line) for line in done.stdout.splitlines() if line]
    return [(one["file"], one["line"], one["message"]) for one in found if one["severity"] == "error"]


def run_pyright(folder, python):
    # The `pyright` command may look for a newer release, or fetch Node.js. The program that it wraps does neither.
    program = Path(importlib.util.find_spec("pyright").origin).parent / "dist/index.js"
    assert shutil.which("node"), "pyright needs Node.js"
    command = ["node", program, "--outputjson", "--pythonpath", python]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode in (0, 1), done.stdout + done.stderr
    report = json.loads(done.stdout)
    assert report["summary"]["filesAnalyzed"] >= len(list(folder.rglob("*.py")))
    return [
        (os.path.relpath(one["file"], folder), one["range"]["start"]["line"] + 1, one["message"])
        for one in report["generalDiagnostics"]
    ]


@pytest.fixture
def python(tmp_path):
    """An interpreter that has handfast in its site-packages, as a user's has.

    Only there do the checkers require `py.typed`, and tell exported names from those that a module merely imports.
    """
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv"], check=True)
    [packages] = tmp_path.glob("venv/lib/*/site-packages")
    shutil.copytree(ROOT / "handfast", packages / "handfast", ignore=shutil.ignore_patterns("__pycache__", "static"))
    (packages / "dependencies.pth").write_text("\n".join(path for path in sys.path if path.endswith("site-packages")))
    return tmp_path / "venv/bin/python"


@pytest.mark.parametrize(("checker", "run"), [("mypy", run_mypy), ("pyright", run_pyright)], ids=["mypy", "pyright"])
def test_a_checker_refuses_the_lines_that_are_marked_and_no_others(tmp_path, python, checker, run):
    folder = tmp_path / "examples"
    folder.mkdir()
    write_examples(folder)
    write_imports(folder)
    shutil.copytree(ROOT / "examples/claims", folder / "claims")
    promises = Path(shutil.copy(TESTS / "system/typed_usage.py", folder))
    marks = ("# refused", f"# refused by {checker}")
    lines = enumerate(promises.read_text().splitlines(), 1)
    marked = {(promises.name, number) for number, line in lines if line.endswith(marks)}

    errors = run(folder, python)

    unexpected = [f"{file}:{line}: {message}" for file, line, message in errors if (file, line) not in marked]
    assert not unexpected, "\n".join(unexpected)
    assert {error[:2] for error in errors} == marked
