"""A project's settings: the `[tool.handfast]` table of its pyproject.toml."""

from __future__ import annotations

import tomllib
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, StringConstraints, ValidationError

from handfast.contracts.exceptions import UsageError, explain

SNAPSHOT = "handfast.json"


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
