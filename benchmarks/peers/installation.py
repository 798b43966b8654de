"""This module installs what the trials need into a cache folder, which later comparisons reuse.

handfast and the peers each get a virtual environment, so that neither constrains the other's dependencies.
"""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from plan import SYSTEMS

HERE = Path(__file__).resolve().parent
REPOSITORY = HERE.parent.parent
CONDA_PACKAGES = {"postgres": "postgresql", "temporal": "temporalio-cli"}


class InstallationError(Exception):
    """Something that the trials need could not be installed."""


def default_cache() -> Path:
    """Return a folder for this user among the temporary files.

    It is not in the home folder because root runs PostgreSQL as `nobody`, who must be able to reach the programs.
    """
    return Path(tempfile.gettempdir()) / f"handfast-peers-{os.getuid()}"


class Installation:
    """An installation holds the interpreters and servers of the trials, and the environment that leads to them."""

    def __init__(self, cache: Path) -> None:
        self.cache = cache.absolute()
        # The user's own handfast settings are left out, so that the trials run with defaults on their own servers.
        self.environment = {name: value for name, value in os.environ.items() if not name.startswith("HANDFAST_")}
        self.environment.update(
            HANDFAST_FSYNC="assumed",
            LANGCHAIN_TRACING_V2="false",
            LANGSMITH_TRACING="false",
            TEMPORAL_VERSION_CHECK_DISABLED="1",
        )

    def python_for(self, system: str) -> Path:
        """Return the interpreter that runs this system's scripts."""
        return self._python("handfast" if system == "handfast" else "peers")

    def prepare(self, systems: set[str]) -> None:
        """Install whatever these systems need and the cache does not hold yet."""
        self._create_cache()
        servers = {SYSTEMS[system].server for system in systems}
        if "postgres" in servers:
            self.environment["PEER_POSTGRES_BIN"] = str(self._install_server("postgres"))
        if "temporal" in servers:
            self.environment["PEER_TEMPORAL_BIN"] = str(self._install_server("temporal"))

        chosen_nats = os.environ.get("NATS_SERVER")
        needs_finder = "nats" in servers and not chosen_nats
        if "nats" in servers and chosen_nats and not shutil.which(chosen_nats):
            raise InstallationError(f"NATS_SERVER is {chosen_nats}, which is not a program. Correct it or unset it.")
        if "handfast" in systems or needs_finder:
            # pip reinstalls a local project every time, so the trials always measure the current working tree.
            self._install_packages("handfast", "--constraint", "requirements-dev.txt", ".", "psutil")
        if needs_finder:
            self.environment["NATS_SERVER"] = _run(self._python("handfast"), HERE / "find_nats_server.py").strip()
        if systems - {"handfast"}:
            self._install_packages("peers", "--requirement", HERE / "requirements.txt")

    def _create_cache(self) -> None:
        """Create the cache. One that another user owns is refused, because the trials run the programs in it."""
        try:
            self.cache.mkdir(mode=0o755, parents=True, exist_ok=True)
        except OSError as error:
            raise InstallationError(f"The cache cannot be created ({error}). Choose another with --cache.") from None
        if self.cache.lstat().st_uid != os.getuid():
            raise InstallationError(f"{self.cache} belongs to another user. Choose another folder with --cache.")

    def _python(self, name: str) -> Path:
        return self.cache / name / "bin" / "python"

    def _install_packages(self, name: str, *pip_arguments: str | Path) -> None:
        """Run `pip install` in the named virtual environment, which is created first if necessary."""
        folder = self.cache / name
        print(f"Installing Python packages in {folder}.", file=sys.stderr)
        if not (folder / "bin" / "pip").exists():
            _run(sys.executable, "-m", "venv", folder)
        _run(self._python(name), "-m", "pip", "install", "--quiet", "--disable-pip-version-check", *pip_arguments)

    def _install_server(self, server: str) -> Path:
        """Install a server from conda-forge unless it is in the cache, and return the folder of its programs."""
        package = CONDA_PACKAGES[server]
        prefix = self.cache / package
        finished = prefix / "installed"
        if not finished.exists():
            if not shutil.which("micromamba"):
                raise InstallationError(
                    f"micromamba is needed to install {package}. Put it on PATH, or use `--systems handfast floor`."
                )
            print(f"Installing {package} from conda-forge in {prefix}.", file=sys.stderr)
            _run("micromamba", "create", "--quiet", "--yes", "--prefix", prefix, "--channel", "conda-forge", package)
            finished.touch()
        return prefix / "bin"


def _run(*command: str | Path) -> str:
    """Run a command in the repository's root and return its output. Its errors go to the terminal."""
    result = subprocess.run(command, cwd=REPOSITORY, stdout=subprocess.PIPE, text=True, check=False)
    if result.returncode != 0:
        raise InstallationError(f"{result.stdout}This command failed: {shlex.join(map(str, command))}")
    return result.stdout
