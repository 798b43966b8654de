"""`handfast init` makes a project, whose CI installs handfast from where this copy of it came.

The name `handfast` on a public index is not ours, so no file that this module writes may ask an index for it.
"""

from __future__ import annotations

import json
import re
import shlex
from importlib import metadata
from importlib.resources import files
from pathlib import Path

from handfast.cli.origin import Origin, origin_of, pack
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
    installed = next(iter(metadata.distributions(name="handfast")), None)
    origin = origin_of(json.loads(installed.read_text("direct_url.json") or "{}")) if installed else None
    wheel = f"wheels/handfast-{installed.version}-py3-none-any.whl" if installed and not origin else None
    blanks = {
        "TEAM": team,
        "DEPENDENCIES": json.dumps([f"handfast @ {origin.url}"]) if origin else f"[]  # {_why_not_listed(wheel)}",
    }
    try:
        if installed and wheel and not (directory / wheel).exists():
            pack(installed, directory / wheel)
        for template, name in _FILES.items():
            if name not in present:
                text = (files("handfast.cli") / "template" / template).read_text("utf-8")
                (directory / name).parent.mkdir(parents=True, exist_ok=True)
                (directory / name).write_text(re.sub("|".join(blanks), lambda at: blanks[at[0]], text), "utf-8")
    except OSError as error:
        raise UsageError(f"cannot write to {directory}: {error.strerror}. Choose another folder.") from None
    print(
        printable(
            f"Made a project in {directory}. {_about_ci(origin, wheel)}\n\n"
            "Run it:\n\n"
            f"  cd {shlex.quote(str(directory))}\n"
            "  handfast dev\n\n"
            "and in a second terminal, in the same folder:\n\n"
            "  handfast publish order.placed order.json --wait order.quoted"
        )
    )


def _why_not_listed(wheel: str | None) -> str:
    return (
        f"CI installs handfast from {wheel}." if wheel else 'Add "handfast @ URL", with the URL that you got it from.'
    )


def _about_ci(origin: Origin | None, wheel: str | None) -> str:
    if origin:
        return " ".join([f"Its CI installs handfast from {origin.url}, as pyproject.toml says.", *origin.notes])
    if wheel:
        return (
            f"CI cannot reach the place that this handfast came from, so it installs a copy, {wheel}. Commit that too."
        )
    return (
        "This handfast is not an installed package, so its origin is not known. "
        'CI fails until you add "handfast @ URL" to the dependencies in pyproject.toml.'
    )
