"""Compare handfast with its peers on this machine.

This command installs what it needs, measures the systems back to back, prints each measurement as a line of JSON, and
ends with a table of medians and ratios. Handlers do nothing, payloads are 1 KB, and every system stores each step on
disk. Run it with nothing else running. PostgreSQL and Temporal come from conda-forge, so LangGraph, DBOS and Temporal
need micromamba on PATH. Set NATS_SERVER to choose a nats-server; otherwise handfast finds or fetches one.

workloads:
  R        Sales runs first, then finance, legal and support in parallel, and then a join.
  chain    Ten steps run in a row. handfast runs them as a flow.
  calls    handfast runs the same ten steps with ctx.call, and is compared with each peer's chain.
  map      One step runs for each of 100 items. handfast runs them as a flow's loop.
  scatter  handfast runs the same 100 steps with ctx.emit and a join, and is compared with each peer's map.

systems:
  handfast       Each team is a service of its own, with default settings except for concurrency.
  floor          Bare nats-py stores every message, and has no contracts and no recovery.
  floor-replies  The floor stores only replies, not calls. It runs only when named, and does not run R.
  langgraph      LangGraph runs in one process, and checkpoints every step in PostgreSQL.
  dbos           DBOS runs on PostgreSQL, with a process for each team in R and one process otherwise.
  temporal       Temporal's development server on SQLite, which is not its production set-up, runs only R.
"""

import argparse
import contextlib
import json
import math
import os
import signal
import subprocess
import sys
from pathlib import Path

from installation import HERE, Installation, InstallationError, default_cache
from plan import DEFAULT_SYSTEMS, SYSTEMS, WORKLOADS, Trial, plan_round
from report import format_table

SETUP_ALLOWANCE_SECONDS = 180
SHUTDOWN_SECONDS = 10


class TrialError(Exception):
    """A trial ended without a measurement."""


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "--systems",
        nargs="+",
        choices=SYSTEMS,
        default=DEFAULT_SYSTEMS,
        metavar="SYSTEM",
        help="the systems to measure (default: all but floor-replies)",
    )
    parser.add_argument(
        "--workloads",
        nargs="+",
        choices=WORKLOADS,
        default=list(WORKLOADS),
        metavar="WORKLOAD",
        help="the workloads to run (default: all)",
    )
    parser.add_argument("--repeat", type=int, default=1, metavar="N", help="the number of rounds (default: 1)")
    parser.add_argument("--seconds", type=float, metavar="S", help="the length of each measurement (default: 5 to 10)")
    parser.add_argument(
        "--cache",
        type=Path,
        default=default_cache(),
        metavar="DIR",
        help="the folder to install into (default: %(default)s)",
    )
    arguments = parser.parse_args()
    if arguments.repeat < 1:
        parser.error("--repeat must be at least 1.")
    if arguments.seconds is not None and not 0 < arguments.seconds < math.inf:
        parser.error("--seconds must be a number greater than 0.")
    return arguments


def run_trial(trial: Trial, installation: Installation) -> dict:
    """Run one trial in a process group of its own, and return the figures that it printed."""
    process = subprocess.Popen(
        [installation.python_for(trial.system), HERE / trial.script, *trial.arguments],
        env=installation.environment,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )
    limit = 2 * trial.seconds + SETUP_ALLOWANCE_SECONDS
    try:
        output, _ = process.communicate(timeout=limit)
    except subprocess.TimeoutExpired:
        raise TrialError(f"It did not finish within {limit:g} s.") from None
    finally:
        stop_trial(process)
    if process.returncode != 0:
        raise TrialError(f"It exited with status {process.returncode}.")
    return json.loads(output.splitlines()[-1])


def stop_trial(process: subprocess.Popen) -> None:
    """Ask an unfinished trial to clean up, and then kill whatever is left of its process group."""
    process.terminate()
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(SHUTDOWN_SECONDS)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def run_rounds(trials: list[Trial], rounds: int, installation: Installation) -> list[dict]:
    """Run every trial once in each round. A trial that fails is reported, and the others still run."""
    measurements = []
    for round_number in range(1, rounds + 1):
        for trial in trials:
            labels = {"system": trial.system, "workload": trial.workload, "concurrency": trial.concurrency}
            try:
                measurement = {"round": round_number, **labels, **run_trial(trial, installation)}
            except TrialError as error:
                print(f"The trial {json.dumps(labels)} failed. {error}", file=sys.stderr)
            else:
                print(json.dumps(measurement), flush=True)
                measurements.append(measurement)
    return measurements


def main() -> None:
    arguments = parse_arguments()
    trials = plan_round(arguments.systems, arguments.workloads, arguments.seconds)
    if not trials:
        sys.exit("None of those systems runs any of those workloads. See --help for what each system runs.")

    installation = Installation(arguments.cache)
    try:
        installation.prepare({trial.system for trial in trials})
    except InstallationError as error:
        sys.exit(str(error))

    measurements = run_rounds(trials, arguments.repeat, installation)
    if measurements:
        print(f"\n{format_table(measurements, arguments.workloads)}")
    expected = len(trials) * arguments.repeat
    if len(measurements) < expected:
        sys.exit(f"{expected - len(measurements)} of {expected} trials failed.")


if __name__ == "__main__":
    # SIGTERM takes the same path as Ctrl-C, which stops the current trial's servers.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        main()
    except KeyboardInterrupt:
        sys.exit("The comparison was interrupted.")
