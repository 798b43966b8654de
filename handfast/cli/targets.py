"""Finds the agents that a target names: a file or a module, with `:name` to pick one.

A project gives its default targets in the `[tool.handfast]` table of its pyproject.toml.
"""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import sys
import tomllib
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any, NamedTuple

from pydantic import BaseModel, StringConstraints, ValidationError

from handfast.agents.agent import Agent
from handfast.contracts.declarations import is_agent_name
from handfast.contracts.exceptions import HandfastError, UsageError, explain, suggestion
from handfast.coordinator import foreign
from handfast.core.catalog import Catalog
from handfast.core.snapshot import Snapshot
from handfast.flows.builder import Flow
from handfast.flows.check.compiling import as_served, flow_agents

SNAPSHOT = "handfast.json"
FLOW_FILES = (".yaml", ".yml", ".json")

Declared = Agent[..., Any] | Flow


class Acceptance(BaseModel, extra="forbid"):
    id: str
    reason: Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]


class Project(BaseModel, extra="forbid"):
    targets: list[str] = []
    accept: list[Acceptance] = []

    @classmethod
    def load(cls, folder: Path = Path()) -> Project:
        path = folder / "pyproject.toml"
        try:
            tools = tomllib.loads(path.read_text("utf-8-sig")).get("tool", {})
            return cls.model_validate(tools.get("handfast", {}) if isinstance(tools, dict) else {})
        except FileNotFoundError:
            return cls()
        except ValidationError as error:
            raise UsageError(
                f"{path}: [tool.handfast] must be a table with targets, and accept entries that each have an id and "
                f"a reason. {explain(error)}"
            ) from None
        except (OSError, ValueError) as error:
            raise UsageError(f"cannot read {path}: {error}") from None

    @property
    def accepted(self) -> dict[str, str]:
        return {entry.id: entry.reason for entry in self.accept}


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
        is_file = self.is_document or self.source.endswith(".py")
        is_module = all(part.isidentifier() for part in self.source.split(".")) and not is_file
        return None if is_module else Path(self.source).resolve()

    @property
    def is_document(self) -> bool:
        """A flow's file, or the contract of an agent in another language."""
        return self.source.lower().endswith(FLOW_FILES)


def or_default(targets: Sequence[str]) -> list[str]:
    if chosen := list(targets) or Project.load().targets:
        return chosen
    raise UsageError(
        'name a file or module that declares agents, or list them in pyproject.toml: targets = ["app.py"] '
        "under [tool.handfast]. `handfast init DIR` makes a project."
    )


def file_of(target: Target) -> Path | None:
    """Where a target's code is, without importing it. None if it is a module that cannot be found."""
    if target.path:
        return target.path / "__init__.py" if target.path.is_dir() else target.path
    for folder in (Path.cwd(), *map(Path, sys.path)):
        stem = folder.joinpath(*target.source.split("."))
        for file in (stem / "__init__.py", stem.with_suffix(".py")):
            if file.is_file():
                return file.resolve()
    return None


@contextlib.contextmanager
def prints_aside() -> Iterator[None]:
    """What a user's code prints must not get into a command's own output."""
    with contextlib.redirect_stdout(sys.stderr):
        yield


@prints_aside()
def load_apart(
    targets: Sequence[str], *, may_be_empty: bool = False, not_from: Path | None = None
) -> dict[str, list[Declared]]:
    """Agents by file name, for reading their contracts. Unlike `load`, each folder gets modules of its own.

    Importing anything from the folder `not_from` is an error.
    """
    sources: dict[str, list[Declared]] = {}
    by_root: dict[Path | None, list[str]] = {}
    for text in targets:
        target = Target.parse(text)
        by_root.setdefault(_package_of(file)[0] if target.path and (file := file_of(target)) else None, []).append(text)
    for root, texts in by_root.items():
        before, search_path = set(sys.modules), sys.path.copy()
        for text in texts:
            name = (file_of(Target.parse(text)) or Path(text)).name
            sources[name] = list(dict.fromkeys([*sources.get(name, ()), *load([text], may_be_empty=may_be_empty)]))
        for name in set(sys.modules) - before:
            origin = Path(getattr(sys.modules[name], "__file__", None) or "/")
            if origin.is_relative_to(sys.prefix) or name.partition(".")[0] == "handfast":
                continue
            if not_from and origin.is_relative_to(not_from):
                raise UsageError(f"{name} is imported from the checkout, not from the revision. Put it on PYTHONPATH.")
            if root and origin.is_relative_to(root) and len(by_root) > 1:
                del sys.modules[name]
        sys.path[:] = search_path if len(by_root) > 1 else sys.path
    return sources


def load(targets: Sequence[str], *, may_be_empty: bool = False) -> list[Declared]:
    modules: dict[Path | str, ModuleType] = {}
    folders: list[Path] = []
    agents: list[Declared] = []
    for target in map(Target.parse, targets):
        if target.is_document:
            is_contract = target.source.lower().endswith(foreign.SUFFIX)
            agents.append(foreign.load_foreign(Path(target.source)) if is_contract else Flow.load(target.source))
            continue
        key = target.path or target.source
        if key not in modules:
            modules[key] = _import(target, folders)
        agents += _pick(modules[key], target, may_be_empty)
    return list(dict.fromkeys(agents))


def _pick(module: ModuleType, target: Target, may_be_empty: bool) -> list[Declared]:
    found = {variable: value for variable, value in vars(module).items() if isinstance(value, Agent | Flow)}
    if not found and not may_be_empty:
        raise UsageError(f"{target.source} declares no agent. Put @agent(owner=...) on a function in it.")
    if target.name is None:
        return list(found.values())
    picked = [agent for variable, agent in found.items() if target.name in (variable, agent.name)]
    if not picked and not may_be_empty:
        names = sorted({agent.name for agent in found.values()})
        hint = suggestion(target.name, names) or f" It has: {', '.join(names)}."
        raise UsageError(f"{target.source} has no agent {target.name!r}.{hint}")
    for agent in picked:
        agent.siblings = frozenset(one.name for one in found.values())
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
    root, parts = _package_of(file)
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


def _package_of(file: Path) -> tuple[Path, list[str]]:
    """The folder that a file is imported from, and the parts of its module's name."""
    root, parts = file.parent, [] if file.stem == "__init__" else [file.stem]
    while (root / "__init__.py").exists():
        root, parts = root.parent, [root.name, *parts]
    return root, parts


def _refuse_clashes(root: Path, file: Path, folders: list[Path]) -> None:
    """Two teams may each have an events.py, and Python would silently give the second team the first one's."""
    for name, module in list(sys.modules.items()) if set(folders) - {root} else ():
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


def compiled(sources: dict[str, list[Declared]], base: Snapshot | Catalog) -> dict[str, list[Agent[..., Any]]]:
    """With each flow made an agent, against the baseline and the agents beside it."""
    declared = list(dict.fromkeys(one for found in sources.values() for one in found))
    flows = [one for one in declared if isinstance(one, Flow)]
    beside = [one.contract for one in declared if isinstance(one, Agent)]
    agents = as_served(flows, base, beside) if isinstance(base, Catalog) else flow_agents(flows, base, beside)
    made = dict(zip(flows, agents, strict=True))
    return {name: [made[one] if isinstance(one, Flow) else one for one in found] for name, found in sources.items()}
