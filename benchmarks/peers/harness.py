"""This module gives each system's script its temporary servers, its worker processes and the load driver.

Every server listens on the loopback address only, and keeps its data in a temporary folder.
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import math
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Awaitable, Callable, Iterable
from pathlib import Path

import psutil
from workload import Request, check_result

HOST = "127.0.0.1"
SERVERS = ("nats", "postgres", "temporal")
READY = "The worker is ready."
STARTUP_SECONDS = 90

RunOne = Callable[[Request], Awaitable[object]]


def argument_parser() -> argparse.ArgumentParser:
    """Return a parser for the arguments that compare.py gives to every system's script."""
    parser = argparse.ArgumentParser(description="This script runs one trial. Start it through compare.py.")
    parser.add_argument("--workload", help="the workload to run")
    parser.add_argument("--concurrency", type=int, help="the number of runs in flight")
    parser.add_argument("--seconds", type=float, help="the time after which no new run starts")
    parser.add_argument("--warmup", type=int, help="the number of runs before the measurement")
    parser.add_argument("--worker", help="serve this role instead of driving the load")
    parser.add_argument("--url", help="the address of the server that a worker connects to")
    return parser


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind((HOST, 0))
        return probe.getsockname()[1]


class Rig:
    """A rig owns a temporary folder and the processes of one trial, and removes them all when the trial ends."""

    def __enter__(self) -> "Rig":
        self.folder = Path(tempfile.mkdtemp(prefix="handfast-trial-"))
        self.folder.chmod(0o755)  # PostgreSQL may run as another user.
        self.processes: dict[str, subprocess.Popen] = {}
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        return self

    def __exit__(self, error_type, error, error_traceback) -> None:
        for name, process in reversed(self.processes.items()):
            # SIGQUIT makes PostgreSQL stop its own children and release its shared memory.
            process.send_signal(signal.SIGQUIT if name == "postgres" else signal.SIGKILL)
            process.wait()
        if isinstance(error, Exception):
            for name in self.processes:
                print(f"--- The log of {name} ends:\n{self.log(name)[-1500:]}", file=sys.stderr)
            traceback.print_exception(error)
        shutil.rmtree(self.folder)
        if error is not None:
            # DBOS's threads would retry the stopped database for ever, and so block an ordinary exit.
            os._exit(1)

    def spawn(self, name: str, command: list, **options) -> None:
        """Start a process whose output goes to a log of the same name."""
        with (self.folder / f"{name}.log").open("w") as log:
            self.processes[name] = subprocess.Popen([str(part) for part in command], stdout=log, stderr=log, **options)

    def log(self, name: str) -> str:
        return (self.folder / f"{name}.log").read_text(errors="replace")

    def wait_until(self, condition: Callable[[], bool]) -> None:
        """Wait for a condition during start-up, and fail at once if any process exits."""
        deadline = time.monotonic() + STARTUP_SECONDS
        while not condition():
            for name, process in self.processes.items():
                if process.poll() is not None:
                    raise RuntimeError(f"The {name} process exited with status {process.returncode}.")
            if time.monotonic() > deadline:
                raise TimeoutError(f"The trial's processes were not ready within {STARTUP_SECONDS} s.")
            time.sleep(0.02)

    def start_nats(self) -> str:
        """Start a JetStream server that syncs each write before it acknowledges it, and return its URL."""
        port = free_port()
        config = self.folder / "nats.conf"
        config.write_text(f'jetstream {{ store_dir: "{self.folder}/nats", sync_interval: always }}\n')
        self.spawn("nats", [os.environ["NATS_SERVER"], "--addr", HOST, "--port", port, "--config", config])
        self.wait_until(lambda: "Server is ready" in self.log("nats"))
        return f"nats://{HOST}:{port}"

    def start_postgres(self) -> str:
        """Start PostgreSQL with its default of a sync for each commit, and return its URL."""
        programs = Path(os.environ["PEER_POSTGRES_BIN"])
        port = free_port()
        data = self.folder / "postgres"
        data.mkdir()
        user = None
        if os.getuid() == 0:  # PostgreSQL refuses to run as root.
            user = "nobody"
            shutil.chown(data, user)
        initdb = [programs / "initdb", "-D", data, "--username=bench", "--auth=trust", "--encoding=UTF8", "--no-sync"]
        subprocess.run(initdb, check=True, stdout=subprocess.DEVNULL, user=user, cwd=data)
        command = [programs / "postgres", "-D", data, "-h", HOST, "-p", port]
        command += ["--unix_socket_directories=", "--max_connections=300", "--lc_messages=C"]
        self.spawn("postgres", command, user=user, cwd=data)
        self.wait_until(lambda: "ready to accept" in self.log("postgres"))
        return f"postgresql://bench@{HOST}:{port}/postgres"

    def start_temporal(self, dynamic_config: dict[str, object]) -> str:
        """Start Temporal's development server on SQLite with a write-ahead log, and return its address."""
        port = free_port()
        command = [Path(os.environ["PEER_TEMPORAL_BIN"]) / "temporal", "server", "start-dev"]
        command += ["--ip", HOST, "--port", port, "--headless", "--disable-config-file"]
        command += ["--db-filename", self.folder / "temporal.db", "--sqlite-pragma", "journal_mode=WAL"]
        for name, value in {"frontend.enableServerVersionCheck": False, **dynamic_config}.items():
            command += ["--dynamic-config-value", f"{name}={json.dumps(value)}"]
        self.spawn("temporal", command)
        self.wait_until(lambda: "Server:" in self.log("temporal"))
        return f"{HOST}:{port}"

    def start_workers(self, roles: Iterable[str], url: str) -> None:
        """Run the current script again for each role, with the same arguments, and wait until each prints READY."""
        roles = list(roles)
        for role in roles:
            self.spawn(role, [sys.executable, "-u", *sys.argv, "--worker", role, "--url", url])
        self.wait_until(lambda: all(READY in self.log(role) for role in roles))

    def start_handfast_services(self, script: str, services: dict[str, list[str]], url: str) -> None:
        """Serve the script's agents with a process for each service, and wait until all of them are registered."""
        handfast = Path(sys.executable).with_name("handfast")
        options = {"env": os.environ | {"HANDFAST_URL": url}, "cwd": Path(script).parent}

        def count_registered() -> int:
            listing = subprocess.run([handfast, "agents", "--json"], capture_output=True, check=False, **options)
            return len(json.loads(listing.stdout or "[]"))

        expected = count_registered()
        for service, agents in services.items():
            self.spawn(service, [handfast, "serve", *(f"{script}:{agent}" for agent in agents)], **options)
            expected += len(agents)
        self.wait_until(lambda: count_registered() >= expected)

    def cpu_seconds(self) -> tuple[float, float]:
        """Return the CPU time that the server has used so far, and the time that the driver and workers have used."""
        server = 0.0
        python = _cpu_seconds_of([psutil.Process()])
        for name, process in self.processes.items():
            parent = psutil.Process(process.pid)
            used = _cpu_seconds_of([parent, *parent.children(recursive=True)])
            if name in SERVERS:
                server += used
            else:
                python += used
        return server, python


def _cpu_seconds_of(processes: list[psutil.Process]) -> float:
    total = 0.0
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            times = process.cpu_times()
            total += times.user + times.system + times.children_user + times.children_system
    return total


def _machine_cpu_seconds() -> float:
    times = psutil.cpu_times()
    return times.user + times.nice + times.system


async def _drive(run_one: RunOne, run_ids: Iterable[str], arguments: argparse.Namespace) -> list[float]:
    """Keep a fixed number of runs in flight until the ids or the time run out, and return each run's duration."""
    remaining = iter(run_ids)
    deadline = time.perf_counter() + arguments.seconds
    durations = []

    async def run_in_sequence() -> None:
        for run_id in remaining:
            started = time.perf_counter()
            request = Request(run_id=run_id)
            result = await run_one(request)
            finished = time.perf_counter()
            check_result(arguments.workload, request, result)
            durations.append(finished - started)
            if finished > deadline:
                return

    await asyncio.gather(*(run_in_sequence() for _ in range(arguments.concurrency)))
    return durations


def _percentile_ms(durations: list[float], fraction: float) -> float:
    rank = math.ceil(fraction * len(durations))
    return round(sorted(durations)[rank - 1] * 1000, 2)


async def measure(rig: Rig, arguments: argparse.Namespace, run_one: RunOne) -> None:
    """Warm the system up, drive it for the trial's time, and print the figures as one line of JSON."""
    await _drive(run_one, (f"warm-{number}" for number in range(arguments.warmup)), arguments)

    server_before, python_before = rig.cpu_seconds()
    machine_before = _machine_cpu_seconds()
    started = time.perf_counter()
    durations = await _drive(run_one, (f"run-{number}" for number in itertools.count()), arguments)
    elapsed = time.perf_counter() - started
    machine_cpu = _machine_cpu_seconds() - machine_before
    server_after, python_after = rig.cpu_seconds()

    runs = len(durations)
    server_cpu = server_after - server_before
    total_cpu = server_cpu + python_after - python_before
    figures = {
        "runs": runs,
        "seconds": round(elapsed, 1),
        "runs_per_s": round(runs / elapsed, 2),
        "p50_ms": _percentile_ms(durations, 0.5),
        "p99_ms": _percentile_ms(durations, 0.99),
        "cpu_ms_per_run": round(total_cpu * 1000 / runs, 1),
        "server_cpu_ms_per_run": round(server_cpu * 1000 / runs, 1),
        "cores_used_by_others": round(max(0, machine_cpu - total_cpu) / elapsed, 2),
    }
    print(json.dumps(figures), flush=True)
