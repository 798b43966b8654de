"""This module reads the manual's pages as a reader follows them: files to save, edits to make and commands to run.

docs/contributing.md describes the conventions.
"""

import re
from typing import NamedTuple

from support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


class File(NamedTuple):
    """The whole text of a file, after the page has shown it or edited it."""

    name: str
    text: str


class Command(NamedTuple):
    line: str
    comment: str
    output: list[str]


def blocks(text):
    """Return the language and the text of each fenced block."""
    return re.findall(r"^```(\w+)\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def steps(text):
    """Yield each File and Command of a page, in order."""
    files = {}
    for language, block in blocks(text):
        named = re.match(r"# (\S+\.(py|yaml))\n", block)
        if language in ("python", "py", "diff"):
            assert named, f"this block must begin with a comment that names its file:\n{block}"
        if language == "console":
            yield from _commands(block)
        elif named:
            name = named[1]
            files[name] = edited(files[name], block[named.end() :]) if language == "diff" else block
            yield File(name, files[name])


def edited(text, diff):
    """Apply a diff whose hunks are separated by a line with `…`. Each hunk must fit exactly one place."""
    for hunk in re.split(r"^ *…\n", diff, flags=re.MULTILINE):
        lines = [line or " " for line in hunk.splitlines()]
        assert all(line[0] in " +-" for line in lines), f"each line must begin with a space, + or -:\n{hunk}"
        old = "".join(f"\n{line[1:]}" for line in lines if line[0] != "+") + "\n"
        new = "".join(f"\n{line[1:]}" for line in lines if line[0] != "-") + "\n"
        assert text.count(old) == 1, f"this hunk fits {text.count(old)} places:\n{hunk}"
        text = text.replace(old, new)
    return text


def _commands(block):
    for entry in re.split(r"^\$ ", block, flags=re.MULTILINE)[1:]:
        line, *output = entry.splitlines()
        line, _, comment = line.partition("  # ")
        yield Command(line.strip(), comment, output)
