"""`check`, `export`, `versions` and `pull`, from a team's own repository."""

import asyncio
import itertools
import re
import runpy
import shlex
import shutil
import subprocess
from datetime import datetime
from decimal import Decimal
from typing import Any, Literal
from uuid import UUID
from xml.etree import ElementTree

import pytest
import yaml
from pydantic import BaseModel, Field

from handfast import Event
from handfast.cli.pull import source_of
from handfast.contracts import compare
from handfast.contracts.contract import EventSpec
from handfast.contracts.events import decode, encode

from support import ROOT, until
from support.models import event, writer

LEGAL = """
from handfast import *
from shapes import Proposal

class Review(Event, name="legal.reviewed", version=1):
    risk: str = "none"

@agent(owner="legal")
async def legal(proposal: Proposal) -> Review:
    return Review(risk=proposal.risk_expected)
"""
RENEWALS = """
from handfast import *
from shapes import Proposal, Review

class Package(Event, name="renewal.packaged"):
    risk: str

@join(owner="renewals", deadline=3600)
async def renewal(proposal: Proposal, review: Review) -> Package:
    return Package(risk=review.risk)
"""
SHAPES = 'from handfast import Event\nclass Proposal(Event, name="proposal"):\n    risk_expected: str\n'
THEIR_SHAPES = SHAPES + 'class Review(Event, name="legal.reviewed"):\n    risk: str = "none"\n'
RENAMED = re.sub(r"\brisk\b", "risk_level", LEGAL)
LINE = 'version=2, changes={2: [Rename("risk", "risk_level")]}'
FIXED = RENAMED.replace("version=1", LINE)
Proposal, Package = event("proposal", risk_expected=str), event("renewal.packaged", risk=str)


def write(folder, **files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        (folder / f"{name}.py").write_text(text)
    return folder


def git(folder, *arguments):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    subprocess.run(["git", *identity, *arguments], cwd=folder, check=True, capture_output=True)


@pytest.fixture
def teams(stack, monkeypatch):
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    write(stack.folder / "all/renewals", app=RENEWALS, shapes=THEIR_SHAPES)
    write(stack.folder / "all/legal", app=LEGAL, shapes=SHAPES)
    return write(stack.folder / "repository", app=LEGAL, shapes=SHAPES)


@pytest.mark.soak
async def test_the_rename_fails_in_legals_repository_against_every_baseline_and_passes_with_the_line(stack, teams):
    await asyncio.gather(*(stack.spawn(stack.folder / f"all/{team}/app.py") for team in ("legal", "renewals")))
    await stack.cli("export", cwd=teams)
    for arguments in (["init"], ["add", "."], ["commit", "-m", "Start"]):
        git(teams, *arguments)
    bases = [[], *(["--against", base] for base in ("handfast.json", "../all", "git:HEAD", "live"))]

    async def checks(code):
        write(teams, app=code)
        return await asyncio.gather(*(stack.cli("check", "app.py", *base, cwd=teams) for base in bases))

    for done in await checks(RENAMED):
        assert done.status == 1, done
        assert all(part in done.out for part in ("renewal (team renewals)", LINE, "needs a converter")), done
    for done in await checks(FIXED):
        assert (done.status, done.out) == (0, "The change is compatible (legal).\n"), done


@pytest.mark.soak
async def test_legal_deploys_and_rolls_back_under_load_while_the_old_join_runs(stack, mesh, teams):
    old, new = stack.folder / "all/legal/app.py", teams / "app.py"
    _, running = await asyncio.gather(stack.spawn(stack.folder / "all/renewals/app.py"), stack.spawn(old))
    packages, numbers = [], itertools.count()

    async def load():
        while True:
            risk = f"high {next(numbers)}"
            run = await mesh.publish(Proposal(risk_expected=risk))
            packages.append(((await run.result(Package, timeout=60)).risk, risk))
            await asyncio.sleep(0.01)

    async def more_packages():
        count = len(packages)
        await until(lambda: len(packages) > count + 30)

    lanes = [asyncio.create_task(load()) for _ in range(3)]
    write(teams, app=RENAMED)
    refused = await stack.cli("serve", new)
    assert (refused.status, LINE in refused.err) == (1, True)
    write(teams, app=FIXED)
    for target in (new, old):
        started = await stack.spawn(target)
        await more_packages()
        running.terminate()
        await until(lambda running=running: running.poll() is not None)
        await more_packages()
        running = started
    assert not any(lane.done() for lane in lanes)
    for lane in lanes:
        lane.cancel()
    assert all(got == wanted for got, wanted in packages)
    versions = [fact.attributes["dataversion"] for fact in await stack.facts(label="legal.reviewed")]
    assert (versions[-1], "2" in versions) == ("1", True)
    shown = (await stack.cli("versions", "legal.reviewed", "--json")).json
    assert [(one["version"], one["changes"]) for one in shown] == [(1, None), (2, ['Rename("risk", "risk_level")'])]
    assert (shown[0]["readers"], shown[1]["history"][0]["agent"]) == (
        [{"agent": "renewal", "team": "renewals"}],
        "legal",
    )


@pytest.mark.soak
async def test_each_format_and_an_accepted_finding(stack, teams):
    write(teams, app="print('noise')\n" + RENAMED)
    command = ["check", "app.py", "--against", "../all"]
    as_json, junit, github = await asyncio.gather(
        *(stack.cli(*command, *how, cwd=teams) for how in (["--json"], ["--format", "junit"], ["--format", "github"]))
    )
    [finding] = as_json.json["findings"]
    assert (as_json.status, as_json.json["ok"], finding["path"], finding["changes"]) == (1, False, "risk", LINE)
    assert ElementTree.fromstring(junit.out).find("testsuite/testcase/failure").get("type") == "lossy"
    assert github.out.startswith("::error file=app.py,line=9,title=lossy%3Alegal.reviewed%3Arisk%3Arenewal::lossy: ")
    settings = f'\ufeff[[tool.handfast.accept]]\r\nid = "{finding["id"]}"\r\n'
    (teams / "pyproject.toml").write_text(settings)
    assert "accept.0.reason: Field required" in (await stack.cli(*command, cwd=teams)).err
    (teams / "pyproject.toml").write_text(settings + 'reason = "agreed with renewals"\r\n')
    done = await stack.cli(*command, cwd=teams)
    assert (done.status, "accepted: agreed with renewals" in done.out) == (0, True)


async def test_a_package_is_taken_from_the_revision_and_not_from_the_checkout(stack, teams, monkeypatch):
    code = LEGAL.replace("from shapes", "from legal.shapes")
    package = write(teams / "src/legal", __init__="", app=code, shapes=SHAPES)
    for arguments in (["init"], ["add", "."], ["commit", "-m", "Start"]):
        git(teams, *arguments)
    write(package, shapes=SHAPES + "    amount: int\n")
    git(teams, "mv", "src/legal/app.py", "src/legal/moved.py")
    environment = stack.environment() | {"PYTHONPATH": str(teams / "src")}
    monkeypatch.setattr(stack, "environment", lambda: environment)
    done = await stack.cli("check", "legal.moved", "--against", "git:HEAD", "--json", cwd=teams)
    assert [finding["id"] for finding in done.json["findings"]] == ["breaking:proposal:amount:legal"]


@pytest.mark.soak
async def test_a_baseline_that_cannot_be_read_never_passes(stack, teams):
    git(teams, "init")
    await stack.cli("export", "app.py", "--output", "whole.json", cwd=teams)
    whole = (teams / "whole.json").read_text()
    (teams / "cut.json").write_text(whole[: len(whole) // 2])
    (teams / "newer.json").write_text(whole.replace('"format": 1', '"format": 2', 1))
    (teams / "other.json").write_text("{}")
    (teams / "windows.json").write_text(whole.replace("\n", "\r\n"), "utf-16")
    write(teams / "broken", app="import nothing\n" + LEGAL)
    bases = {
        "cut.json": "cannot read",
        "newer.json": "Upgrade handfast",
        "other.json": "not a handfast snapshot",
        "none.json": "there is no none.json",
        "broken": "No module named 'nothing'",
        "git:--output=x": "git knows no revision",
    }
    results = await asyncio.gather(*(stack.cli("check", "app.py", f"--against={base}", cwd=teams) for base in bases))
    assert [(done.status, cause in done.err) for done, cause in zip(results, bases.values(), strict=True)] == [
        (2, True)
    ] * 6
    assert (await stack.cli("check", "app.py", "--against", "windows.json", cwd=teams)).status == 0
    assert (await stack.cli("export", "app.py", "--output", "app.py", cwd=teams)).status == 2


class Part(BaseModel):
    """A part, with \"\"\" in its description."""

    kind: Literal["a", "b"]
    parts: list["Part"] = []


class Order(Event, name="order.placed", version=3):
    id: UUID
    at: datetime
    total: Decimal = Field(gt=0)
    note: str | None = None
    from_: str = Field(alias="from")
    part: Part | None
    pair: tuple[int, str]
    counts: dict[str, int]
    anything: Any


async def test_pull_writes_models_that_read_what_their_owners_write(stack):
    empty = event("nothing.happened")
    await stack.register(writer(Order | empty))
    assert (await stack.cli("pull", "order.placed", "nothing.happened@1", "--output", "models.py")).status == 0
    pulled = runpy.run_path(str(stack.folder / "models.py"))
    assert (pulled["Order"].__event__, pulled["Model"].__event__) == (("order.placed", 3), ("nothing.happened", 1))
    assert compare(Order, pulled["Order"]).verdict == "compatible"
    hints = {field.alias or name: field.annotation for name, field in pulled["Order"].model_fields.items()}
    assert [hints[name] for name in ("id", "at", "total", "note", "from")] == [UUID, datetime, Decimal, str | None, str]
    assert "Did you mean 'order.placed'" in (await stack.cli("pull", "order.plaed")).err


@pytest.mark.parametrize("form", ["utf8", "base64", "hex"])
def test_pull_keeps_bytes_and_decimals(form, tmp_path):
    class Page(BaseModel, ser_json_bytes=form, val_json_bytes=form):
        picture: bytes | None
        price: Decimal = Field(max_digits=20, ge=0)

    class Scan(Event, name="scan", ser_json_bytes=form, val_json_bytes=form):
        document: bytes
        pages: list[Page]
        fees: dict[str, Decimal | None]

    (tmp_path / "pulled.py").write_text(source_of([EventSpec.of(Scan)]))
    names = runpy.run_path(str(tmp_path / "pulled.py"))
    names["Scan"].model_rebuild(_types_namespace=names)
    page = Page(picture=b"abcd", price=Decimal("99999999999999.99"))
    sent = Scan(document=b"\xff\xd8", pages=[page], fees={"a": Decimal("0.10")})
    assert decode(names["Scan"], encode(sent)).model_dump() == sent.model_dump()


@pytest.mark.soak
async def test_the_ci_files_run_commands_that_work_on_a_new_project(stack):
    await stack.cli("init", "shop")
    project = stack.folder / "shop"
    for arguments in (["init"], ["add", "."], ["commit", "-m", "Start"], ["branch", "origin/main"]):
        git(project, *arguments)
    github = yaml.safe_load((project / ".github/workflows/contracts.yml").read_text())["jobs"]["check"]["steps"][-1][
        "run"
    ]
    gitlab = yaml.safe_load((ROOT / "examples/gitlab-ci.yml").read_text())["contracts"]["script"][-1].partition(" >")[0]
    [hook] = yaml.safe_load((ROOT / ".pre-commit-hooks.yaml").read_text())
    lines = [github.replace("$GITHUB_BASE_REF", "main"), gitlab.replace("$CI_MERGE_REQUEST_DIFF_BASE_SHA", "HEAD")]
    commands = [*map(shlex.split, lines), [*hook["entry"].split(), *hook["args"]]]

    async def statuses():
        return [
            done.status for done in await asyncio.gather(*(stack.cli(*words[1:], cwd=project) for words in commands))
        ]

    assert await statuses() == [0, 0, 0]
    (project / "app.py").write_text((project / "app.py").read_text().replace("total_cents", "cents"))
    assert await statuses() == [1, 1, 1]


@pytest.mark.soak
async def test_a_flow_file_in_a_folder_that_is_the_baseline_is_checked_too(stack, tmp_path):
    shutil.copytree(ROOT / "examples/claims", claims := tmp_path / "claims")
    command = ["check", "finance/payments.py", "--against", "."]
    assert (await stack.cli(*command, cwd=claims)).status == 0
    payments = claims / "finance/payments.py"
    payments.write_text(payments.read_text().replace("    transfer: str", "    reference: str"))
    done = await stack.cli(*command, cwd=claims)
    assert (done.status, "settle.yaml" in done.err, "has no field 'transfer'" in done.err) == (1, True, True), done.err
