"""The command's entry point, and what its exit status means."""

from __future__ import annotations

import logging
import os
import sys
from collections.abc import Callable
from importlib.metadata import version

from cyclopts import App, CycloptsError, Parameter

from handfast.cli import admin, audit, check, decisions, demo, dev, flows, gateway, init, publish, pull, serve, status
from handfast.cli.output import complain
from handfast.contracts.errors import InvalidInput
from handfast.contracts.exceptions import HandfastError, Refusal, StoreFull

ANSWER_IS_NO = 1
WRONG_USE = 2
INTERRUPTED = 130

app = App(
    name="handfast",
    help="A mesh of agents on NATS. The server is HANDFAST_URL, by default nats://127.0.0.1:4222.",
    version=lambda: version("handfast"),
    version_flags=["--version"],
    default_parameter=Parameter(negative=()),
    result_action="return_value",
)
COMMANDS: tuple[Callable[..., object], ...] = (
    demo.demo,
    init.init,
    dev.dev,
    serve.serve,
    gateway.gateway,
    gateway.token,
    gateway.mcp,
    publish.publish,
    status.agents,
    status.retire,
    status.runs,
    status.show,
    status.watch,
    decisions.inbox,
    decisions.decide,
    decisions.redrive,
    decisions.cancel,
    decisions.budget,
    audit.audit,
    audit.replay,
    check.check,
    check.export,
    check.versions,
    pull.pull,
    gateway.asyncapi,
    flows.graph,
    flows.schema,
    flows.promote,
    admin.doctor,
    admin.prune,
)
for position, command in enumerate(COMMANDS):
    app.command(command, sort_key=position, version_flags=[])
app.command(admin.admin)


def main() -> None:
    sys.exit(_run())


def _run() -> int:
    logging.getLogger("handfast").addHandler(logging.NullHandler())
    try:
        app(exit_on_error=False, print_error=False)
        sys.stdout.flush()
    except CycloptsError as error:
        complain(f"{error} See `handfast {' '.join([*(error.command_chain or ()), '--help'])}`.")
        return WRONG_USE
    except check.Reported:
        return ANSWER_IS_NO
    except (Refusal, StoreFull, TimeoutError) as error:
        complain(str(error))
        return ANSWER_IS_NO
    except (HandfastError, InvalidInput) as error:
        complain(str(error))
        return WRONG_USE
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:  # The reader, such as `head`, has all that it wants.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 0
