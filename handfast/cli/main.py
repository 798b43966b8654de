"""This module is the command's entry point. It imports only the command that is run, so that start-up is quick."""

from __future__ import annotations

import gc
import importlib
import logging
import os
import sys
from collections.abc import Sequence
from typing import Any

from cyclopts import App, Parameter

from handfast.cli.commands import COMMANDS

INTERRUPTED = 130


def main() -> None:
    sys.exit(_run(sys.argv[1:]))


def _run(arguments: Sequence[str]) -> int:
    logging.getLogger("handfast").addHandler(logging.NullHandler())
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
    try:
        _app(arguments)(arguments, exit_on_error=False, print_error=False)
        sys.stdout.flush()
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:  # The reader, such as `head`, has all that it wants.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except Exception as error:
        from handfast.cli.exit_status import report  # This imports Pydantic, which --help and --version do not need.

        if (status := report(error)) is None:
            raise
        return status
    return 0


def _app(arguments: Sequence[str]) -> App:
    """Build the parser. It holds the command that the arguments name, and only a summary of each other command."""
    chosen = next((word for word in arguments if word in COMMANDS), None)
    app = App(
        name="handfast",
        help="A mesh of agents on NATS. The server is HANDFAST_URL, by default nats://127.0.0.1:4222.",
        # The summaries have no markup, and the Markdown renderer is slow to import.
        help_format="markdown" if chosen else "plaintext",
        version=_version,
        version_flags=["--version"],
        default_parameter=Parameter(negative=()),
        result_action="return_value",
    )
    for position, (name, command) in enumerate(COMMANDS.items()):
        module = f"handfast.cli.{command.module}"
        if name != chosen:
            app.command(f"{module}:{name}", name=name, help=command.summary, sort_key=position)
        elif isinstance(target := _load(module, name), App):
            app.command(target)
        else:
            app.command(target, version_flags=[])
    return app


def _load(module: str, name: str) -> Any:
    """Import a command. What an import creates lives until exit, so the garbage collector is kept away from it."""
    gc.disable()
    try:
        return getattr(importlib.import_module(module), name)
    finally:
        gc.freeze()
        gc.enable()


def _version() -> str:
    from importlib.metadata import version  # This is slow to import, and --help does not need it.

    return version("handfast")
