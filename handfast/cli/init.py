"""`handfast init`."""

from __future__ import annotations

import re
import shlex
from importlib.resources import files
from pathlib import Path

from handfast.cli.output import printable
from handfast.contracts.exceptions import UsageError

# Each template, and where it goes.
_FILES = {
    "app.py.txt": "app.py",
    "order.json": "order.json",
    "pyproject.toml.txt": "pyproject.toml",
    "README.md": "README.md",
    "github.yml": ".github/workflows/contracts.yml",
    "gitignore": ".gitignore",
}
_KEPT_IF_PRESENT = {"README.md", ".gitignore", ".github/workflows/contracts.yml"}


def init(directory: Path, /) -> None:
    """Make a new project with one agent.

    Args:
        directory: Where to put it. Nothing there is overwritten.
    """
    present = {name for name in _FILES.values() if (directory / name).exists()}
    if taken := sorted(present - _KEPT_IF_PRESENT):
        raise UsageError(f"{directory} already has {', '.join(taken)}. Choose another folder.")
    team = "-".join(re.findall(r"[a-z0-9]+", directory.resolve().name.lower())) or "my-team"
    try:
        for template, name in _FILES.items():
            if name not in present:
                text = (files("handfast.cli") / "template" / template).read_text("utf-8")
                (directory / name).parent.mkdir(parents=True, exist_ok=True)
                (directory / name).write_text(text.replace("TEAM", team), "utf-8")
    except OSError as error:
        raise UsageError(f"cannot write to {directory}: {error.strerror}. Choose another folder.") from None
    print(
        printable(
            f"Made a project in {directory}. Run it:\n\n"
            f"  cd {shlex.quote(str(directory))}\n"
            "  handfast dev\n\n"
            "and in a second terminal, in the same folder:\n\n"
            "  handfast publish order.placed order.json --wait order.quoted"
        )
    )
