"""A model has one stored schema, and a pair of models has one report, in every process."""

import json
import os
import subprocess
import sys

import pytest

from handfast.contracts.schema.fingerprints import fingerprint

CONSTANTS = """
KINDS = {"mail", "phone", "chat", "post", "fax"}
LISTED = list(KINDS)
"""
MODELS = """
import dataclasses, json, os, random, re, time, uuid
from collections import defaultdict
from datetime import datetime, timedelta
from typing import Annotated, Generic, Literal, TypeVar
from pydantic import AfterValidator, BaseModel, Field, create_model
from handfast.contracts import compare
from handfast.contracts.schema.stored import schemas_of
from constants import KINDS, LISTED

SEED, padding = int(os.environ["PYTHONHASHSEED"]), []
class Channel:
    @classmethod
    def takes(cls, name):
        return name == cls.__name__.lower()
def channel(name):
    padding.extend(type("Unrelated", (), {}) for _ in range(SEED))
    return type(name, (Channel,), {})
CHANNELS = {channel(name) for name in sorted(KINDS)}
PATTERN = re.compile("|".join(KINDS))
RANKS = {kind: len(kind) for kind in KINDS}
STARTED = datetime.now()
DEADLINE = STARTED + timedelta(days=1)
SEEN = set()
HITS = defaultdict(int)
MEMO = {}
TOTAL = 0

def remember(value):
    global TOTAL
    TOTAL += 1
    SEEN.add(value)
    HITS[value] += 1
    return MEMO.setdefault(value, value)
def counting():
    calls = []
    def check(value):
        calls.append(value)
        return value
    return check
counted = counting()
for number in range(SEED):
    remember(number), counted(number)

@dataclasses.dataclass(frozen=True)
class Options:
    kinds: frozenset[str]
class Stamp(BaseModel):
    id: uuid.UUID = Field(default_factory=uuid.uuid4)
class Clocked(BaseModel):
    at: datetime = datetime.now()
    until: datetime = Field(default=DEADLINE)
    seconds: float = time.time()
    token: str = str(uuid.uuid4())
    stamp: Stamp = Stamp()
class Unordered(BaseModel):
    kinds: list[str] = LISTED
    options: Options = Options(frozenset(KINDS))
    shown: set[str] = Field(examples=[KINDS])
T = TypeVar("T")
class Box(BaseModel, Generic[T]):
    item: T

def checked(function):
    return create_model("Checked", a=Annotated[str, AfterValidator(function)])
models = {
    "a set of classes": checked(lambda value: any(one.takes(value) and one.__name__ for one in CHANNELS)),
    "a list from a set": checked(lambda value: value in LISTED),
    "a pattern from a set": checked(lambda value: PATTERN.match(value)),
    "a dict from a set": checked(lambda value: RANKS[value]),
    "the clock": checked(lambda value: value < DEADLINE),
    "a cache": checked(remember),
    "a closure": checked(counted),
    "defaults from the clock": Clocked,
    "defaults from sets": Unordered,
    "a generic": create_model("Holder", box=Box[Annotated[int, AfterValidator(lambda value: value), "note"]]),
}
found = {name: schemas_of(model) for name, model in models.items()}
writer = create_model("Writer", tags=Annotated[set[str], Field(min_length=4)], n=int | str | None)
found["findings"] = repr(compare(writer, create_model("Reader", tags=Annotated[set[str], Field(max_length=3)], n=int)))
print(json.dumps(found))
"""


@pytest.fixture(scope="module")
def processes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("steady")
    (folder / "constants.py").write_text(CONSTANTS)
    (folder / "models.py").write_text(MODELS)
    command = [sys.executable, folder / "models.py"]
    return [
        json.loads(subprocess.check_output(command, env=os.environ | {"PYTHONHASHSEED": str(seed)}))
        for seed in range(4)
    ]


def test_schemas_and_findings_are_the_same_in_every_process(processes):
    first, *others = processes
    assert [name for name in first if any(other[name] != first[name] for other in others)] == []
    assert "breaking" in first["findings"]


def test_validators_that_differ_keep_different_fingerprints(processes):
    fields = [schemas[0]["properties"].get("a") for name, schemas in processes[0].items() if name != "findings"]
    codes = [field["x-validators"][0]["code"] for field in fields if field]
    assert len(set(codes)) == 7
    assert [code.startswith("?") for code in codes] == [False] * 4 + [True] + [False] * 2


def one_of(kinds):
    listed = list({*kinds})
    return lambda value: value in listed


def test_the_content_of_a_list_that_came_from_a_set_still_counts():
    kinds = [f"kind {number}" for number in range(200)]  # So many collide that the order of insertion shows.
    assert fingerprint(one_of(kinds)) == fingerprint(one_of(kinds[::-1]))
    assert fingerprint(one_of("abc")) != fingerprint(one_of("abd"))
