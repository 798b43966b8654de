"""Printing: tables and colour at a terminal, plain lines in a pipe. Whatever users wrote stays text in both."""

from __future__ import annotations

import re
import sys
from collections.abc import Sequence
from datetime import datetime
from typing import Annotated, Any

from cyclopts import Parameter
from rich.console import Console, RenderableType
from rich.highlighter import JSONHighlighter
from rich.table import Table
from rich.text import Text

from handfast.coordinator.views.models import to_json

AsJson = Annotated[bool, Parameter(name="--json", help="Print only JSON.")]

COLOURS = {"completed": "green", "waiting": "yellow", "failed": "red", "unhandled": "magenta", "cancelled": "blue"}

# Control codes, the marks that reorder text, and halves of surrogate pairs.
_UNPRINTABLE = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_PIPE_WIDTH = 100_000

out = Console(markup=False, emoji=False, highlight=False, width=None if sys.stdout.isatty() else _PIPE_WIDTH)
err = Console(markup=False, emoji=False, highlight=False, stderr=True)


def printable(text: str) -> str:
    return _UNPRINTABLE.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def one_line(text: object, style: str = "") -> Text:
    return Text(printable(str(text)).replace("\n", "\\n"), style=style)


def show(*things: RenderableType) -> None:
    """Rendered first and written by us, since Rich answers a closed pipe by exiting with status 1."""
    with out.capture() as captured:
        out.print(*things, soft_wrap=not isinstance(things[0], Table))
    sys.stdout.write(captured.get())
    sys.stdout.flush()


def say(message: str) -> None:
    """A remark for a person, kept out of what a pipe receives."""
    err.print(printable(message), soft_wrap=True)


def complain(message: str, label: str = "error") -> None:
    style = "bold red" if label == "error" else "bold yellow"
    err.print(Text.assemble((f"{label}: ", style), printable(message)), soft_wrap=True)


def print_json(value: Any) -> None:
    text = printable(to_json(value, indent=2, ensure_ascii=False))
    if out.is_terminal:
        out.print(JSONHighlighter()(text), soft_wrap=True)
    else:
        sys.stdout.flush()
        sys.stdout.buffer.write(f"{text}\n".encode())


def print_table(columns: Sequence[str], rows: Sequence[Sequence[object]], *, empty: str) -> None:
    cells = [[cell if isinstance(cell, Text) else one_line(cell) for cell in row] for row in rows]
    if not rows:
        say(empty)
    elif out.is_terminal:
        table = Table(box=None, header_style="bold", pad_edge=False)
        for column in columns:
            table.add_column(column.upper(), overflow="fold")
        for row in cells:
            table.add_row(*row)
        show(table)
    else:
        print("\t".join(columns).upper(), *("\t".join(cell.plain for cell in row) for row in cells), sep="\n")


def local_time(moment: datetime) -> str:
    return moment.astimezone().strftime("%Y-%m-%d %H:%M:%S")


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
