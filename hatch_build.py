"""Builds the console into the package, if Node.js is there to do it.

HANDFAST_CONSOLE=required makes a build without the console fail, and HANDFAST_CONSOLE=skip does not try.
"""

import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

SOURCE = Path(__file__).with_name("console")
STAMP = SOURCE.with_name("handfast") / "gateway/static/source.sha256"


def source_hash() -> str:
    files = [*(path for path in SOURCE.iterdir() if path.is_file()), *(SOURCE / "src").rglob("*.*")]
    return hashlib.sha256(b"".join(path.name.encode() + path.read_bytes() for path in sorted(files))).hexdigest()


def build_console() -> str | None:
    """Why it could not be built, if so."""
    if STAMP.exists() and STAMP.read_text() == source_hash():
        return None
    shutil.rmtree(STAMP.parent, ignore_errors=True)
    if os.environ.get("HANDFAST_CONSOLE") == "skip" or not (npm := shutil.which("npm")):
        return "it was skipped" if shutil.which("npm") else "Node.js is not installed"
    for arguments in (["ci", "--include=dev", "--ignore-scripts", "--no-audit", "--no-fund"], ["run", "build"]):
        done = subprocess.run([npm, *arguments], cwd=SOURCE, capture_output=True, text=True)
        if done.returncode:
            return f"`npm {' '.join(arguments)}` failed:\n{done.stdout[-1000:]}{done.stderr[-2000:]}"
    STAMP.write_text(source_hash())
    return None


class ConsoleHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, object]) -> None:
        if (trouble := build_console()) and os.environ.get("HANDFAST_CONSOLE") == "required":
            raise RuntimeError(f"the console cannot be built: {trouble}")
        if trouble:
            self.app.display_warning(f"Building without the console, which needs Node.js 20.19 or newer: {trouble}")


if __name__ == "__main__":
    sys.exit(build_console())
