"""How long `handfast check` takes for the models of two releases of an SDK: python benchmarks/sdk_models.py [FOLDER]

Each release is installed, without its dependencies, in a folder of its own under FOLDER, which is temporary by default.
Each of an SDK's large models is the field of one event type, which one agent writes and another reads. Both agents are
exported with the older release. Then one check covers all of the SDK's types: of both agents with the same release, of
the writers with the newer one, and of the readers with the newer one. Each check runs under five hash seeds, and the
time is that of the whole command. The script fails if two seeds print different reports or a check takes 10 seconds.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

SEEDS = (1, 2, 3, 4, 5)
MOST_SECONDS = 10
MCP = "ClientRequest ServerRequest ClientResult ServerResult CallToolResult ServerNotification"
SDKS = {
    "openai": (
        ("3.60.0", "3.77.0"),
        {
            "openai.types.responses": "Response ResponseStreamEvent",
            "openai.types.chat": "ChatCompletion ChatCompletionChunk",
        },
    ),
    "mcp": (("2.0.0", "2.4.1"), {"mcp.types": MCP}),
    "a2a-sdk": (("0.2.16", "0.3.26"), {"a2a.types": "Task AgentCard A2ARequest SendStreamingMessageResponse"}),
}
COMPANIONS = {"mcp": ["mcp-types"]}
EVENT = """
from {module} import {model}
class Has{model}(Event, name="has.{model}"):
    value: {model}
"""
AGENTS = {
    "writers.py": '@agent(owner="a")\ndef write_{model}(given: Start) -> Has{model}: ...\n',
    "readers.py": '@agent(owner="b")\ndef read_{model}(given: Has{model}) -> None: ...\n',
}


def installed(name, release, folder):
    target = folder / f"{name}-{release}"
    if not target.exists():
        wanted = [f"{package}=={release}" for package in (name, *COMPANIONS.get(name, ()))]
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", target]
        subprocess.run([*pip, *wanted], check=True)
    return target


def write_project(project, modules):
    models = [(module, model) for module, names in modules.items() for model in names.split()]
    events = "".join(EVENT.format(module=module, model=model) for module, model in models)
    (project / "events.py").write_text(f'from handfast import Event\nclass Start(Event, name="start"): ...\n{events}')
    for file, template in AGENTS.items():
        agents = "".join(template.format(model=model) for _, model in models)
        (project / file).write_text(f"from handfast import agent\nfrom events import *\n{agents}")


def handfast(project, release, seed, *arguments):
    """Return what a command printed, and how many seconds it took."""
    environment = os.environ | {"PYTHONPATH": str(release), "PYTHONHASHSEED": str(seed)}
    began = time.perf_counter()
    command = [sys.executable, "-m", "handfast", *arguments]
    done = subprocess.run(command, cwd=project, env=environment, capture_output=True, text=True)
    if done.returncode not in (0, 1) or (arguments[0] == "check") != done.stdout.startswith("{"):
        sys.exit(done.stdout + done.stderr)
    return done.stdout, time.perf_counter() - began


def measure(name, folder, project):
    releases, modules = SDKS[name]
    old, new = (installed(name, release, folder) for release in releases)
    write_project(project, modules)
    handfast(project, old, 0, "export", *AGENTS)
    is_good = True
    for label, release, targets in (
        ("unchanged", old, list(AGENTS)),
        ("writer upgraded", new, ["writers.py"]),
        ("reader upgraded", new, ["readers.py"]),
    ):
        reports, seconds = zip(
            *(handfast(project, release, seed, "check", "--json", *targets) for seed in SEEDS), strict=True
        )
        verdicts = Counter(finding["verdict"] for finding in json.loads(reports[0])["findings"])
        print(
            f"{name} {' to '.join(releases)}, {label}: median {statistics.median(seconds):.1f} s,",
            f"slowest {max(seconds):.1f} s, {len(set(reports))} distinct report(s), findings {dict(verdicts)}",
        )
        is_good &= len(set(reports)) == 1 and max(seconds) < MOST_SECONDS
    return is_good


def main(arguments):
    results = []
    with tempfile.TemporaryDirectory() as scratch:
        for name in SDKS:
            (project := Path(scratch, f"project-{name}")).mkdir()
            results.append(measure(name, Path(arguments[0] if arguments else scratch).resolve(), project))
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
