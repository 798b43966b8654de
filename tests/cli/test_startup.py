"""A command starts quickly because it imports little. benchmarks/startup.py measures the time itself."""

import ast
import importlib
import inspect
import subprocess
import sys
from pathlib import Path

import pytest
from cyclopts import App

from handfast.cli.commands import COMMANDS

LAZY_PACKAGES = ["handfast", "handfast.contracts", "handfast.contracts.compat", "handfast.llm"]
NOT_FOR_READING = {
    "handfast.agents",
    "handfast.cli.admin",
    "handfast.cli.check",
    "handfast.contracts.compat.prover",
    "handfast.coordinator.service",
    "handfast.engine.worker",
    "handfast.flows",
    "handfast.gateway",
    "handfast.llm.conversation",
    "handfast.llm.tools",
    "handfast.ops",
    "httpx",
    "markdown_it",
    "openai",
    "yaml",
}
LIST_MODULES = """
import sys
from handfast.cli.main import main
try:
    main()
finally:
    print(*sys.modules, file=sys.stderr)
"""


def python(code, *arguments):
    done = subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


def imported_by(*arguments):
    return set(python(LIST_MODULES, *arguments).stderr.splitlines()[-1].split())


@pytest.mark.parametrize("flag", ["--version", "--help"])
def test_the_version_and_the_help_import_no_command_and_nothing_heavy(flag):
    modules = imported_by(flag)

    ours = {name for name in modules if name.startswith("handfast.")}
    assert ours == {"handfast.lazy", "handfast.cli", "handfast.cli.main", "handfast.cli.commands"}
    assert modules & {"nats", "pydantic", "markdown_it"} == set()


@pytest.mark.parametrize("command", ["runs", "runs --json", "agents", "inbox"])
async def test_a_command_that_reads_does_not_import_what_runs_agents(stack, monkeypatch, command):
    monkeypatch.setenv("HANDFAST_URL", stack.mesh.settings.url)
    monkeypatch.setenv("HANDFAST_NAMESPACE", stack.mesh.settings.namespace)

    modules = imported_by(*command.split())

    assert "handfast.coordinator.mesh" in modules
    assert modules & NOT_FOR_READING == set()


@pytest.mark.parametrize("name", COMMANDS)
def test_a_summary_is_the_first_paragraph_of_the_commands_own_help(name):
    command = getattr(importlib.import_module(f"handfast.cli.{COMMANDS[name].module}"), name)
    text = command.help if isinstance(command, App) else inspect.getdoc(command)

    assert COMMANDS[name].summary == " ".join(text.partition("\n\n")[0].replace("`", "").split())


@pytest.mark.parametrize("name", LAZY_PACKAGES)
def test_a_lazy_package_exports_what_type_checkers_are_told(name):
    package = importlib.import_module(name)
    (for_type_checkers,) = [node for node in ast.parse(Path(package.__file__).read_text()).body if type(node) is ast.If]
    declared, exported = {}, {}
    exec(ast.unparse(for_type_checkers.body), {}, declared)
    exec(f"from {name} import *", {}, exported)

    assert exported == declared
    assert not hasattr(package, "missing")


def test_names_and_submodules_are_found_after_a_plain_import():
    python(
        "import handfast; assert set(handfast.__all__) <= set(dir(handfast));"
        "handfast.llm.Tool; handfast.contracts.errors.Timeout"
    )
