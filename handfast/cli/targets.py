"""Finds the agents that a target names: a file or a module, with `:name` to pick one."""

from __future__ import annotations

import importlib
import importlib.util
import sys
import tomllib
import traceback
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from handfast.agents.agent import Agent
from handfast.contracts.declaring import is_agent_name
from handfast.contracts.exceptions import HandfastError, UsageError, suggestion


class Target(NamedTuple):
    source: str
    name: str | None

    @classmethod
    def parse(cls, text: str) -> Target:
        source, _, name = text.rpartition(":")
        return cls(source, name) if source and (is_agent_name(name) or name.isidentifier()) else cls(text, None)

    @property
    def path(self) -> Path | None:
        """None if it is the name of a module."""
        is_module = all(part.isidentifier() for part in self.source.split(".")) and not self.source.endswith(".py")
        return None if is_module else Path(self.source).resolve()


def project_settings() -> dict[str, Any]:
    """The `[tool.handfast]` table of the project in the current folder."""
    path = Path("pyproject.toml")
    try:
        tools = tomllib.loads(path.read_text("utf-8-sig")).get("tool", {})
    except FileNotFoundError:
        return {}
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot read {path}: {error}") from None
    settings = tools.get("handfast", {}) if isinstance(tools, dict) else {}
    if not isinstance(settings, dict):
        raise UsageError(f"{path}: tool.handfast must be a table. Write [tool.handfast] on a line of its own.")
    return settings


def or_default(targets: Sequence[str]) -> list[str]:
    chosen = list(targets) or project_settings().get("targets")
    if not chosen or not isinstance(chosen, list) or not all(isinstance(target, str) for target in chosen):
        raise UsageError(
            'name a file or module that declares agents, or list them in pyproject.toml: targets = ["app.py"] '
            "under [tool.handfast]. `handfast init DIR` makes a project."
        )
    return chosen


def load(targets: Sequence[str], *, may_be_empty: bool = False) -> list[Agent[..., Any]]:
    modules: dict[Path | str, ModuleType] = {}
    folders: list[Path] = []
    agents: list[Agent[..., Any]] = []
    for target in map(Target.parse, targets):
        key = target.path or target.source
        if key not in modules:
            modules[key] = _import(target, folders)
        agents += _pick(modules[key], target, may_be_empty)
    return list(dict.fromkeys(agents))


def _pick(module: ModuleType, target: Target, may_be_empty: bool) -> list[Agent[..., Any]]:
    found = {variable: value for variable, value in vars(module).items() if isinstance(value, Agent)}
    if not found and not may_be_empty:
        raise UsageError(f"{target.source} declares no agent. Put @agent(owner=...) on a function in it.")
    if target.name is None:
        return list(found.values())
    picked = [agent for variable, agent in found.items() if target.name in (variable, agent.name)]
    if not picked and not may_be_empty:
        names = sorted({agent.name for agent in found.values()})
        hint = suggestion(target.name, names) or f" It has: {', '.join(names)}."
        raise UsageError(f"{target.source} has no agent {target.name!r}.{hint}")
    return picked


def _import(target: Target, folders: list[Path]) -> ModuleType:
    try:
        if target.path:
            return _import_file(target.path, folders)
        _search_first(Path.cwd())
        return importlib.import_module(target.source)
    except HandfastError:
        raise
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{target.source}.".startswith(f"{error.name}."):
            raise UsageError(f"there is no module {target.source!r} here. Name a .py file or a module.") from None
        raise UsageError(f"cannot import {target.source}: {_where(error)}") from None


def _import_file(path: Path, folders: list[Path]) -> ModuleType:
    file = path / "__init__.py" if path.is_dir() else path
    if not file.is_file() or file.suffix != ".py":
        hint = suggestion(path.name, (sibling.name for sibling in path.parent.glob("*.py")))
        raise UsageError(f"{path} is not a Python file or package.{hint or ' Name the .py file with the agents.'}")
    root, parts = file.parent, [] if file.stem == "__init__" else [file.stem]
    while (root / "__init__.py").exists():
        root, parts = root.parent, [root.name, *parts]
    _refuse_clashes(root, file, folders)
    _search_first(root)
    name = ".".join(parts)
    if root != file.parent:
        return importlib.import_module(name)
    if (loaded := sys.modules.get(name)) and getattr(loaded, "__file__", None) == str(file):
        return loaded
    name = name if name.isidentifier() and not loaded else f"_target_{len(sys.modules)}"
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec
    assert spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _refuse_clashes(root: Path, file: Path, folders: list[Path]) -> None:
    """Two teams may each have an events.py, and Python would silently give the second team the first one's."""
    for name, module in list(sys.modules.items()):
        origin = Path(getattr(module, "__file__", None) or "/")
        home = origin.parent.parent if origin.stem == "__init__" else origin.parent
        twin = root / origin.relative_to(home)
        if "." not in name and home != root and home in folders and twin != file and twin.is_file():
            raise UsageError(f"{origin} and {twin} are both the module {name!r}. Run each in a process of its own.")
    folders.append(root)


def _search_first(folder: Path) -> None:
    if str(folder) not in sys.path[:1]:
        sys.path.insert(0, str(folder))


def _where(error: BaseException) -> str:
    """The error, and the last line of the user's own code that led to it."""
    if isinstance(error, SyntaxError):
        return f"{error.filename}:{error.lineno}: SyntaxError: {error.msg}"
    ours = str(Path(__file__).parents[1])
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not frame.filename.startswith(("<", ours, sys.base_prefix + "/lib"))
        and "site-packages" not in frame.filename
    ]
    return "".join(f"{frame.filename}:{frame.lineno}: " for frame in frames[-1:]) + f"{type(error).__name__}: {error}"
