"""The commands that talk to a mesh."""

import asyncio
import os
import pty
import re
import subprocess
from datetime import datetime

import pytest
from pydantic import BaseModel, Field

from handfast import AgentError, Escalate, Event, agent

from support import HANDFAST, settled, until
from support.events import Answer, Ask, Left


class Line(BaseModel):
    count: int = Field(gt=0)


class Order(Event, name="order.placed"):
    customer: str
    lines: list[Line] = []
    gift: Line | None = None
    due: datetime | None = None


class Sour(AgentError, code="SOUR"): ...


@agent(owner="shop", errors=[Sour])
async def take(order: Order) -> Answer:
    if "sour" in order.customer:
        raise Sour(order.customer)
    return Answer(text=order.customer)


@agent(owner="shop")
async def absent(ask: Ask) -> Left: ...


@pytest.fixture
async def shop(stack):
    await stack.register(absent)
    await stack.serve(take)
    return stack


async def test_publish_waits_and_prints_only_the_data(shop):
    data = '{"customer": "Zoë", "due": "2026-01-01T09:00"}'.encode()
    done = await shop.cli("publish", "order.placed", "-", "--wait", "test.answer", "--run-id", "a.1", stdin=data)
    assert (done.status, done.json, done.err) == (0, {"text": "Zoë"}, "")
    shown = (await shop.cli("show", "a.1", "--json")).json
    assert (shown["status"], shown["waiting_on"], shown["steps"][0]["agent"]) == ("completed", [], "take")
    assert [event["type"] for event in shown["events"]] == ["order.placed", "test.answer"]
    assert shown["events"][1]["data"] == {"text": "Zoë"}
    conflict = await shop.cli("publish", "order.placed", "-", "--run-id", "a.1", stdin=b'{"customer": "B"}')
    assert (conflict.status, "already used" in conflict.err) == (1, True)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
async def test_a_file_as_windows_saves_it_reads_like_a_clean_one(shop, encoding):
    (shop.folder / "o.json").write_bytes('\r\n{\r\n\r\n "customer": "Zoë"\r\n}\r\n\r\n'.encode(encoding))
    assert (await shop.cli("publish", "order.placed", "o.json", "--wait", "test.answer")).json == {"text": "Zoë"}


BAD_INPUT = [
    (
        ["order.placed", "-"],
        b'{"lines": [{"count": 0}], "gift": {"count": "x"}, "due": "soon"}',
        ["customer: is required", "lines.0.count: 0 is less", "gift.count: ", "due: "],
    ),
    (["order.plcaed", "-"], b"{}", ["Did you mean 'order.placed'"]),
    (["order.placed", "-", "--wait", "test.anser"], b'{"customer": "A"}', ["Did you mean 'test.answer'"]),
    (["order.placed", "-", "--version", "3"], b'{"customer": "A"}', ["versions [1]"]),
    (["order.placed", "-"], b'{\n"customer": "A",\n}', ["not valid JSON", "line 3"]),
    (["order.placed", "-"], b'{"customer": "A", "customer": "B"}', ["'customer' appears twice"]),
    (["order.placed", "-"], b"[" * 100_000, ["recursion limit"]),
    (["order.placed", "-"], b'{"customer": "\xe9"}', ["Save it as UTF-8"]),
    (["order.placed", "-"], b'{"customer": 1e400}', ["too large"]),
    (["order.placed", "-"], b"\n", ["is empty"]),
    (["order.placed", "none.json"], b"", ["cannot read none.json"]),
    (["order.placed", "-", "--timeout", "5"], b"{}", ["goes with --wait"]),
    (["order.placed"], b"", ["handfast publish --help"]),
]


@pytest.mark.soak
async def test_bad_input_is_named_and_nothing_is_stored(shop):
    results = await asyncio.gather(*(shop.cli("publish", *arguments, stdin=data) for arguments, data, _ in BAD_INPUT))
    for done, (_, _, expected) in zip(results, BAD_INPUT, strict=True):
        assert (done.status, done.out) == (2, ""), done
        assert all(part in done.err for part in expected), done.err
    assert (await shop.cli("runs", "--json")).json == []


async def test_a_field_that_nobody_reads_draws_a_warning(shop):
    done = await shop.cli("publish", "order.placed", "-", "--run-id", "r", stdin=b'{"customer": "A", "line": []}')
    assert (done.status, done.out) == (0, "r\n")
    assert "no agent reads the field 'line'. Did you mean 'lines'?" in done.err


async def test_the_answer_is_no_for_a_failure_a_timeout_and_an_unhandled_event(shop):
    failed, late, unhandled = await asyncio.gather(
        shop.cli("publish", "order.placed", "-", "--wait", "test.answer", stdin=b'{"customer": "sour"}'),
        shop.cli("publish", "test.ask", "-", "--wait", "test.left", "--timeout", "0.2", stdin=b"{}"),
        shop.cli("publish", "test.left", "-", "--wait", "test.answer", stdin=b"{}"),
    )
    assert [(done.status, done.out) for done in (failed, late, unhandled)] == [(1, "")] * 3
    assert "failed in take with SOUR" in failed.err
    assert "Waiting on absent (no replica alive)" in late.err
    assert "UNHANDLED" in unhandled.err


async def test_listings_are_plain_in_a_pipe_and_users_text_stays_text(shop):
    nasty = "sour [red]\x1b[2J\x9b\t\n:smile:"
    await settled(await shop.mesh.publish(Order(customer=nasty), run_id=nasty))
    await shop.mesh.publish(Ask(), run_id="waits")
    agents, runs, shown, as_json = await asyncio.gather(
        shop.cli("agents"), shop.cli("runs"), shop.cli("show", nasty), shop.cli("runs", "--json")
    )
    assert [line.split("\t")[:4] for line in agents.out.splitlines()] == [
        ["NAME", "OWNER", "REPLICAS", "BACKLOG"],
        ["absent", "shop", "0", "1"],
        ["take", "shop", "1", "0"],
    ]
    escaped = r"sour [red]\u001b[2J\u009b\u0009\n:smile:"
    assert [line.split("\t")[::2] for line in runs.out.splitlines()[1:]][1][:2] == [escaped, "failed"]
    assert re.search(rf"└─ ✗ take SOUR: {re.escape(escaped)}  [\d.]+ m?s\n", shown.out)
    assert [run["run_id"] for run in as_json.json] == ["waits", nasty]
    assert not re.search("[\x1b\x9b]", runs.out + shown.out + as_json.out)


async def test_a_terminal_gets_colour_and_a_live_view(shop):
    (shop.folder / "ask.json").write_text("{}")
    ours, theirs = pty.openpty()
    command = [*HANDFAST, "publish", "test.ask", "ask.json", "--wait", "test.left"]
    environment = {name: value for name, value in shop.environment().items() if name != "NO_COLOR"} | {"TERM": "xterm"}
    process = subprocess.Popen(command, stdout=theirs, stderr=theirs, env=environment, cwd=shop.folder)
    os.close(theirs)
    screen = b""
    try:
        while b"no replica alive" not in screen:
            screen += await asyncio.to_thread(os.read, ours, 4096)
        assert process.poll() is None
    finally:
        process.kill()
        process.wait()
        os.close(ours)
    assert b"\x1b[31mno replica alive" in screen


async def test_retire_says_what_is_still_owed(shop):
    await shop.mesh.publish(Ask(), run_id="r")
    assert "still owes 1 step" in (await shop.cli("retire", "absent")).out
    assert "1 step that it owed failed with RETIRED" in (await shop.cli("retire", "absent", "--abandon")).out
    assert [agent["name"] for agent in (await shop.cli("agents", "--json")).json] == ["take"]
    assert [(await shop.cli(*command)).status for command in (["retire", "nobody"], ["show", "nothing"])] == [2, 2]


AGENT = 'from handfast import agent\nfrom support.events import *\n@agent(owner="a")\ndef {}(ask{}) -> None: ...\n'


@pytest.mark.soak
@pytest.mark.parametrize(
    ("files", "targets", "expected"),
    [
        ({"a.py": AGENT.format("one", "")}, ["a.py"], r"a.py:3: parameter 'ask' of one has no annotation"),
        ({"a.py": "\nimport nothing_here"}, ["a"], r"a.py:2: ModuleNotFoundError"),
        ({"a.py": "def ("}, ["a.py"], r"a.py:1: SyntaxError"),
        ({"a.py": ""}, ["a.py"], "declares no agent"),
        ({"app.py": ""}, ["ap.py"], "Did you mean 'app.py'"),
        ({}, ["no.such"], "there is no module"),
        ({"pyproject.toml": "[tool]\nhandfast = 3"}, [], "must be a table"),
        ({}, [], "name a file or module"),
        ({"a.py": AGENT.format("legal", ": Ask")}, ["a.py:lgal"], "Did you mean 'legal'"),
        (dict.fromkeys(["x/a.py", "y/a.py"], AGENT.format("one", ": Ask")), ["x/a.py", "y/a.py"], "duplicate name"),
        (
            {
                "x/a.py": AGENT.format("one", ": Ask") + "import shapes",
                "x/shapes.py": "",
                "y/shapes.py": "",
                "y/b.py": "",
            },
            ["x/a.py", "y/b.py"],
            "both the module 'shapes'",
        ),
    ],
)
async def test_serve_says_what_is_wrong_with_a_target(stack, files, targets, expected):
    for name, text in files.items():
        (stack.folder / name).parent.mkdir(exist_ok=True)
        (stack.folder / name).write_text(text)
    done = await stack.cli("serve", *targets)
    assert done.status == 2
    assert re.search(expected, done.err), done.err
    assert await stack.mesh.agents() == []


@agent(owner="shop", errors={Sour: Escalate("staff", within=3600)})
async def doubt(left: Left) -> Order:
    raise Sour("is \x1b[31mthis fine?")


@pytest.mark.soak
async def test_a_person_finds_and_answers_an_escalation(shop):
    await shop.serve(doubt)
    runs = [await shop.mesh.publish(Left(text="case"), run_id=name) for name in ("-a b", "second", "third")]
    await until(lambda: shop.mesh.inbox(run_id="third"))
    cases = {case["run_id"]: case for case in (await shop.cli("inbox", "--json")).json}
    case = cases["-a b"]
    assert (case["agent"], case["code"], case["input"]) == ("doubt", "SOUR", {"text": "case"})
    listed, one, shown = await asyncio.gather(
        shop.cli("inbox", "--limit", "2"), shop.cli("inbox", case["id"]), shop.cli("show", "second")
    )
    assert (len(listed.out.splitlines()), "oldest 2 of 3" in listed.err) == (3, True)
    assert all(part in one.out for part in ['"text": "case"', "\\u001b[31mthis fine?", "(order.placed)"])
    assert "doubt waits for a person in staff until" in shown.out
    wrong = await shop.cli("decide", case["id"], "--result", "-", stdin=b'{"customer": 5}')
    assert (wrong.status, "customer: 5 is not of type" in wrong.err) == (2, True)
    assert (await shop.cli("decide", case["id"], "--retry", "--reject", "no")).status == 2
    answer = '\ufeff{"customer": "A"}\r\n'.encode()
    assert (await shop.cli("decide", case["id"], "--result", "-", "--by", "reviewer", stdin=answer)).status == 0
    assert (await runs[0].result(Answer, timeout=20)).text == "A"
    late = await shop.cli("decide", case["id"], "--retry")
    assert (late.status, "already decided by reviewer" in late.err) == (1, True)

    await shop.cli("decide", cases["second"]["id"], "--reject", "not ours")
    assert [run["codes"] for run in (await shop.cli("runs", "--failed", "--json")).json] == [["REJECTED"]]
    assert (await shop.cli("redrive", "second")).out == "Reopened 1 step in 1 run.\n"
    assert [(await shop.cli(*command)).status for command in (["redrive", "third"], ["redrive"])] == [1, 2]
    assert "1 open step stopped" in (await shop.cli("cancel", "third")).out
    assert [case["run_id"] for case in (await shop.cli("inbox", "--json")).json] == ["second"]
