"""Schemas and declared changes that one release has stored, as the other release reads them."""

import json
import os
import subprocess
import sys

import pytest

from handfast import Scale
from handfast.contracts.contract import EventSpec
from handfast.contracts.schema.stored import of_one_model, without_meanings
from handfast.registry.fit import misfits

from support import ROOT
from support.models import event

MODELS = """
import logging, re, threading
from datetime import datetime, time
from enum import Enum, IntEnum
from typing import Annotated, Literal, NamedTuple
from uuid import UUID, uuid4
from pydantic import AfterValidator, BaseModel, Field, StringConstraints, model_validator
from handfast import Event

class Level(IntEnum):
    LOW = 1
    HIGH = 2
class Side(Enum):
    BUY = "b"
    SELL = "s"
class Point(NamedTuple):
    x: int
    y: int
class Rule:
    @classmethod
    def takes(cls, value):
        return bool(value)
KINDS = {"mail", "phone", "chat"}
SORTED = sorted(KINDS)
LIMITS = {"b": 2, "a": 1}
NUMBERS = list({3, 1, 2})
NOON = time(12)
RULES = {type(name, (Rule,), {}) for name in "ABC"}
PATTERN = re.compile("|".join(sorted(KINDS)))
CACHE = {}
LOCK = threading.Lock()

def known(value):
    assert value in KINDS or value in SORTED or value in LIMITS or value in NUMBERS or PATTERN.match(value) or NOON
    assert all(rule.takes(value) for rule in RULES)
    return CACHE.setdefault(value, value)
def locked(value):
    with LOCK:
        return value

class Asked(Event, name="asked"): ...
class Sure(Event, name="sure"):
    by: Annotated[str, AfterValidator(known)]
    level: Annotated[Level, AfterValidator(lambda level: level)] = Level.LOW
    side: Literal[Side.BUY, Side.SELL]
    at: Point
    opens: time = NOON
    id: UUID = Field(default_factory=uuid4)
    tags: list[str] = Field(default_factory=lambda: ["new"], exclude_if=lambda tags: tags == ["new"])
class Unsure(Sure, name="unsure"):
    guarded: Annotated[int, AfterValidator(locked)]
"""
AGENTS = {
    "writers.py": '@agent(owner="a")\ndef write_{0}(given: Asked) -> {0}: ...\n',
    "readers.py": '@agent(owner="b")\ndef read_{0}(given: {0}) -> None: ...\n',
}
READ_WITH_THE_OLD_RELEASE = """
import sys
from handfast.contracts.changes import route
from handfast.contracts.contract import EventSpec
from handfast.contracts.edits import CannotConvert, convert
spec = EventSpec.model_validate_json(sys.argv[1])
print(spec.digest)
for versions in ((1, 2), (2, 1)):
    try:
        print(convert(sys.argv[2].encode(), route(spec.changes, *versions)))
    except CannotConvert as error:
        print("refused:", error)
"""


def python(release, folder, *arguments):
    environment = os.environ | {"PYTHONPATH": str(release)}
    done = subprocess.run([sys.executable, *arguments], cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def project(tmp_path_factory, checkout):
    folder = tmp_path_factory.mktemp("project")
    (folder / "models.py").write_text(MODELS)
    for file, template in AGENTS.items():
        agents = template.format("Sure") + template.format("Unsure")
        (folder / file).write_text(f"from handfast import agent\nfrom models import *\n{agents}")
    for name, release in (("old", checkout), ("new", ROOT)):
        python(release, folder, "-m", "handfast", "export", *AGENTS, "--output", f"{name}.json")
    return folder


def specs(project, name):
    agents = json.loads((project / f"{name}.json").read_text())["agents"]
    return [EventSpec(**agent["input"]) for agent in agents if agent["name"].startswith("read_")]


def test_the_old_and_the_new_schema_of_a_model_differ_only_in_meanings(project):
    for old, new in zip(specs(project, "old"), specs(project, "new"), strict=True):
        assert "x-names" not in str(old.accepts)
        assert "x-names" in str(new.accepts)
        assert without_meanings(new.accepts) == old.accepts | {"x-meanings": new.accepts["x-meanings"]}
        assert of_one_model(old.emits, new.accepts)
        assert of_one_model(new.emits, old.accepts)
        assert misfits(old, new, {}) == misfits(new, old, {}, [old]) == []


def test_validators_are_recognised_across_releases_in_models_that_differ(project):
    old, new = specs(project, "old")[0], specs(project, "new")[0]
    for writer, reader in ((old, new), (new, old)):
        longer = writer.emits | {"properties": writer.emits["properties"] | {"more": {"type": "integer"}}}
        assert misfits(writer.but(emits=longer), reader, {}) == []


@pytest.mark.parametrize("side", AGENTS)
def test_unchanged_code_passes_whichever_side_upgrades_first(project, checkout, side):
    assert json.loads(python(ROOT, project, "-m", "handfast", "check", side, "--against", "old.json", "--json"))["ok"]
    old, new = (json.loads((project / f"{name}.json").read_text()) for name in ("old", "new"))
    upgraded = [
        mine if mine["name"][:4] == side[:4] else theirs
        for mine, theirs in zip(old["agents"], new["agents"], strict=True)
    ]
    (project / f"mixed_{side}.json").write_text(json.dumps(old | {"agents": upgraded}))
    for release in (checkout, ROOT):
        check = ["-m", "handfast", "check", side, "--against", f"mixed_{side}.json", "--json"]
        assert json.loads(python(release, project, *check))["ok"]


@pytest.mark.parametrize(
    ("path", "sent"),
    [("amount", {"amount": 5}), ("fees[]", {"fees": [5]}), ("lines[].fees[][]", {"lines": [{"fees": [[5]]}]})],
)
def test_the_old_release_keeps_a_contract_with_a_scale_and_refuses_to_convert(checkout, tmp_path, path, sent):
    spec = EventSpec.of(event("paid", 2, {2: [Scale(path, 100)]}))
    out = python(checkout, tmp_path, "-c", READ_WITH_THE_OLD_RELEASE, spec.model_dump_json(), json.dumps(sent))
    digest, *results = out.splitlines()
    assert digest == spec.digest
    assert [line.startswith("refused:") and "needs handfast 0.3" in line for line in results] == [True, True]
