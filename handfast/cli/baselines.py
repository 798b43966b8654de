"""What `check` compares with: a snapshot, a file or folder of code, or a git revision.

Old code has the same module names as the new, so it is imported by another process: this module, run as a program.
"""

from __future__ import annotations

import contextlib
import io
import json
import os
import re
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from pydantic import ValidationError

from handfast.cli.targets import FLOW_FILES, SNAPSHOT, Declared, Project, Target, compiled, file_of, load_apart
from handfast.contracts.contract import Contract
from handfast.contracts.exceptions import HandfastError, Refusal, UsageError, explain
from handfast.core.snapshot import FORMAT, Snapshot
from handfast.flows.builder import Flow
from handfast.flows.check.compiling import flow_agents
from handfast.flows.format.source import FlowInvalid, UnknownAgent

_DECLARES_AN_AGENT = re.compile(rb"\b(agent|join)\s*\([^)]*\bowner\s*=|^\s*@(\w+\.)?(agent|join)\b", re.MULTILINE)
_KEYS_OF_A_FLOW = [re.compile(rb"\b%s[\"']?\s*:" % key) for key in (b"owner", b"input", b"output", b"nodes")]
_NOT_AGENTS = re.compile(r"\..*|tests?|test_.*|.*_test\.py|conftest\.py|node_modules|__pycache__|build|dist")


def baseline(against: str | None, targets: Sequence[str]) -> Snapshot:
    if against is not None and not against.strip():
        raise UsageError("--against is empty. Give it a file, a folder, git:REF or live.")
    committed = Snapshot() if _is_path(against) else committed_snapshot()
    if against is None:
        return committed
    if against.startswith("git:"):
        return committed.overlaid(_revision(against.removeprefix("git:"), targets))
    path = Path(against)
    if path.is_dir():
        return _folder(path.resolve(), targets)
    if not path.exists():
        raise UsageError(f"there is no {path}. --against takes a file, a folder, git:REF or live.")
    return _code([str(path.resolve())], path.resolve().parent) if path.suffix == ".py" else read_snapshot(path)


def committed_snapshot(path: Path = Path(SNAPSHOT)) -> Snapshot:
    return read_snapshot(path) if path.exists() else Snapshot()


def _is_path(against: str | None) -> bool:
    return against is not None and not against.startswith("git:")


def read_snapshot(path: Path) -> Snapshot:
    advice = "Write it again with `handfast export`."
    try:
        stored = json.loads(path.read_bytes())
        if not isinstance(stored, dict) or "agents" not in stored or not isinstance(stored.get("format"), int):
            raise UsageError(f"{path} is not a handfast snapshot. {advice}")
        if stored["format"] > FORMAT:
            raise UsageError(
                f"{path} is in format {stored['format']}, and this release reads {FORMAT}. Upgrade handfast."
            )
        return Snapshot.model_validate(stored)
    except HandfastError:
        raise
    except ValidationError as error:
        raise UsageError(f"{path} is damaged: {explain(error)}. {advice}") from None
    except (OSError, ValueError, RecursionError) as error:
        raise UsageError(f"cannot read {path}: {error}. {advice}") from None


def _files_in(folder: Path) -> Iterator[Path]:
    for parent, folders, names in os.walk(folder):
        here = Path(parent)
        folders[:] = sorted(
            n for n in folders if not _NOT_AGENTS.fullmatch(n) and not (here / n / "pyvenv.cfg").exists()
        )
        yield from (here / name for name in sorted(names) if not _NOT_AGENTS.fullmatch(name))


def _folder(folder: Path, targets: Sequence[str]) -> Snapshot:
    """Every snapshot in it, and every Python file that declares agents, except the ones being checked."""
    checked = {file_of(Target.parse(target)) for target in targets}
    base, code = Snapshot(), []
    for path in _files_in(folder):
        if path.suffix == ".json" and b'"whole_mesh"' in path.read_bytes()[:400].replace(b"\0", b""):
            base = base.overlaid(read_snapshot(path))
        elif path.suffix == ".py" and path not in checked and _DECLARES_AN_AGENT.search(path.read_bytes()):
            code.append(str(path))
    return base.overlaid(_code(code, folder))


def check_the_flows_in(against: str | None, base: Snapshot, proposed: Sequence[Contract]) -> None:
    """Raise Refusal if a flow's file in a folder that is the baseline does not fit the proposed contracts.

    Such a flow has no contract until it is compiled, and that needs the agents which are being checked.
    """
    if not (against and _is_path(against) and Path(against).is_dir()):
        return
    documents = (path for path in _files_in(Path(against)) if path.suffix.lower() in FLOW_FILES)
    flows = [Flow.load(path) for path in documents if _is_a_flow(path.read_bytes())]
    contracts = list(proposed)
    known = {*base.by_any_name, *(name for contract in contracts for name in contract.names)}
    left = list({flow.name: flow for flow in flows if flow.name not in known}.values())
    while left:
        unknown: dict[Flow, UnknownAgent] = {}
        for flow in left:
            try:
                contracts += [agent.contract for agent in flow_agents([flow], base, contracts)]
            except UnknownAgent as error:  # It may call a flow that comes later.
                unknown[flow] = error
            except FlowInvalid as error:
                raise Refusal(f"these contracts would break the flow {flow.name} of {flow.owner}. {error}") from None
        if len(unknown) == len(left):
            raise unknown[left[0]]
        left = list(unknown)


def _is_a_flow(text: bytes) -> bool:
    return b'"whole_mesh"' not in text[:400] and all(key.search(text) for key in _KEYS_OF_A_FLOW)


def _revision(ref: str, targets: Sequence[str]) -> Snapshot:
    """The same targets, and the project's, as they were at a revision."""
    root = Path(os.fsdecode(_git("rev-parse", "--show-toplevel").strip())).resolve()
    commit = _git("rev-parse", "--verify", "--end-of-options", f"{ref}^{{commit}}", about=ref).decode().strip()
    with tempfile.TemporaryDirectory(prefix="handfast-") as work:
        then = Path(work).resolve()
        with tarfile.open(fileobj=io.BytesIO(_git("-C", str(root), "archive", commit))) as archive:
            archive.extractall(then, filter=_inside_only)
        here = then / Path.cwd().resolve().relative_to(root)
        here.mkdir(parents=True, exist_ok=True)
        whole_project = list(targets) == Project.load().targets
        listing = _git("-C", str(root), "diff", "-z", "-M30%", "--name-status", "--diff-filter=R", commit, "--")
        moves = os.fsdecode(listing).split("\0")
        renamed, old_targets = dict(zip(moves[2::3], moves[1::3], strict=False)), []
        for target in map(Target.parse, [*targets, *(Project.load(here).targets if whole_project else ())]):
            file = file_of(target)
            if file and file.is_relative_to(root):
                was = then / renamed.get(path := file.relative_to(root).as_posix(), path)
                old_targets += [f"{was}{f':{target.name}' if target.name else ''}"] * was.exists()
        snapshot = _code(list(dict.fromkeys(old_targets)), here, moved=(root, then))
    return snapshot.model_copy(update={"sources": dict.fromkeys(snapshot.sources, "git")})


def _inside_only(member: tarfile.TarInfo, destination: str) -> tarfile.TarInfo | None:
    with contextlib.suppress(tarfile.FilterError):
        return tarfile.data_filter(member, destination)
    return None


def _git(*arguments: str, about: str | None = None) -> bytes:
    try:
        done = subprocess.run(["git", *arguments], capture_output=True, check=False)
    except OSError:
        raise UsageError("--against git:REF needs git. Install it.") from None
    if done.returncode and about is not None:
        raise UsageError(f"git knows no revision {about!r}. In CI, fetch it first: a shallow clone has only one.")
    if done.returncode:
        raise UsageError(f"--against git:REF failed: {done.stderr.decode(errors='replace').strip()}")
    return done.stdout


def _code(targets: list[str], folder: Path, moved: tuple[Path, Path] | None = None) -> Snapshot:
    if not targets:
        return Snapshot()
    with tempfile.TemporaryDirectory(prefix="handfast-") as work:
        result = Path(work, "snapshot.json")
        paths = {"result": str(result), "snapshot": str(Path(SNAPSHOT).resolve())}
        request = json.dumps({"targets": targets, "moved": moved and list(map(str, moved)), **paths})
        command = [sys.executable, "-P", "-B", "-m", __name__]
        done = subprocess.run(command, input=request, text=True, cwd=folder, capture_output=True, check=False)
        if done.returncode or not result.exists():
            raise UsageError(f"the baseline cannot be loaded: {done.stderr.strip().rpartition(chr(10))[2]}")
        return read_snapshot(result)


def _with_the_flows_that_compile(
    declared: dict[str, list[Declared]], latest: Path
) -> tuple[dict[str, list[Declared]], Snapshot]:
    """A flow's file need not say which event versions it was registered with, and then only a snapshot knows them."""
    flows = [one for found in declared.values() for one in found if isinstance(one, Flow)]
    base = committed_snapshot().overlaid(committed_snapshot(latest)) if flows else Snapshot()
    beside = [one.contract for found in declared.values() for one in found if not isinstance(one, Flow)]
    unusable = set[Declared]()
    for flow in flows:
        try:
            beside += [agent.contract for agent in flow_agents([flow], base, beside)]
        except FlowInvalid:
            unusable.add(flow)
    return {source: [one for one in found if one not in unusable] for source, found in declared.items()}, base


def _main() -> None:
    request = json.load(sys.stdin)
    now, then = map(Path, request["moved"]) if request["moved"] else (None, None)
    if now and then:  # A package that is installed from the checkout must be taken from the revision instead.
        inside = [Path(entry) for entry in sys.path if entry and Path(entry).is_relative_to(now)]
        sys.path[:0] = [str(then / entry.relative_to(now)) for entry in inside if not entry.is_relative_to(sys.prefix)]
    try:
        declared = load_apart(request["targets"], may_be_empty=True, not_from=now)
        sources = compiled(*_with_the_flows_that_compile(declared, Path(request["snapshot"])))
    except HandfastError as error:
        sys.exit(str(error).replace("\n", " "))
    snapshot = Snapshot.of({source: [agent.contract for agent in agents] for source, agents in sources.items()})
    Path(request["result"]).write_text(snapshot.text(), "utf-8")


if __name__ == "__main__":
    _main()
