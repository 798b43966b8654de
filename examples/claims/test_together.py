"""The three teams work together as real processes. This file imports none of their code, and speaks only JSON."""

import json
import os
import subprocess
import sys
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path

import pytest

HERE = Path(__file__).parent
TEAMS = {
    "finance": [HERE / "finance/payments.py"],
    "adjusting": [HERE / "adjusting/cover.py", HERE / "adjusting/settle.yaml"],
    "intake": [HERE / "intake/desk.py"],
}


def wait_for(text: str, read: Callable[[], str]) -> str:
    """Return what `read` gives as soon as that holds the text."""
    give_up = time.monotonic() + 60
    while text not in (found := read()):
        assert time.monotonic() < give_up, f"{text!r} never appeared in:\n{found}"
        time.sleep(0.1)
    return found


def handfast(*arguments: str | Path, data: object = None, status: int = 0) -> str:
    command = [sys.executable, "-m", "handfast", *arguments]
    done = subprocess.run(command, input=json.dumps(data), capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(autouse=True)
def own_folder(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith("HANDFAST_") and name != "HANDFAST_NATS_SERVER"]:
        monkeypatch.delenv(name)


@pytest.fixture
def insurer(handfast_server: str, monkeypatch: pytest.MonkeyPatch) -> Iterator[None]:
    """Start the outside world, and a `handfast serve` for each team."""
    with ExitStack() as processes:

        def start(name: str, *arguments: str | Path) -> str:
            log = Path(f"{name}.out")
            with log.open("w") as output:
                process = subprocess.Popen([sys.executable, *arguments], stdout=output, stderr=output)
            processes.callback(process.wait)
            processes.callback(process.terminate)
            return wait_for("serving", log.read_text)

        outside = start("outside", HERE / "outside.py", "0").split()[-1]
        monkeypatch.setenv("BANK_URL", f"{outside}/bank")
        monkeypatch.setenv("CHAT_URL", f"{outside}/chat")
        monkeypatch.setenv("HANDFAST_URL", handfast_server)
        monkeypatch.setenv("HANDFAST_NAMESPACE", f"claims{uuid.uuid4().hex[:8]}")
        monkeypatch.setenv("HANDFAST_PUBLIC_URL", "https://console.example")
        for team, paths in TEAMS.items():
            start(team, "-m", "handfast", "serve", *paths)
        yield


def file_claim(claim: str) -> None:
    filed = {"policy": "home-1", "broker": "acme", "account": "FR76", "estimate_cents": 90_000}
    handfast("publish", "claim.filed", "-", "--run-id", claim, "--wait", "reserve.booked", data=filed)


def send_invoice(claim: str, text: str, *, answer: str) -> str:
    Path("invoice.txt").write_text(text)
    options = ["--to-run", claim, "--key", text, "--attach", "invoice=invoice.txt", "--wait", answer]
    return handfast("publish", "documents.received", "-", *options, data={})


def books(night: str) -> object:
    return json.loads(handfast("tick", "close_books", "--at", night, "--wait", "books.closed"))


@pytest.mark.usefixtures("insurer")
def test_one_claim_is_declined_and_undone_and_the_next_is_paid() -> None:
    file_claim("large")
    file_claim("small")
    wait_for("complete waits for documents.received", lambda: handfast("show", "small"))
    assert books("2099-01-01T00:00") == {"reserved_cents": 180_000, "paid_cents": 0}

    # The large claim draws the policy's whole limit, so the small one can be paid only if that is given back.
    send_invoice("large", "Total: 12000.00", answer="claim.completed")
    send_invoice("small", "A smudge", answer="invoice.unreadable")
    send_invoice("small", "Total: 840.50", answer="claim.completed")
    wait_for("settle waits in line", lambda: handfast("show", "small"))

    [case] = json.loads(handfast("inbox", "--json"))
    handfast("decide", case["id"], "--reject", "The damage is older than the policy.")
    wait_for("run small  completed", lambda: handfast("show", "small"))
    wait_for("undo of reserve done", lambda: handfast("show", "large"))

    assert books("2099-01-02T00:00") == {"reserved_cents": 0, "paid_cents": 69_050}
    transfer, message = sorted(wait_for("/chat", Path("outside.log").read_text).splitlines())
    assert transfer == '/bank/transfers {"claim": "small", "account": "FR76", "cents": 69050}'
    assert "https://console.example/" in message


def test_each_team_passes_the_check_against_the_others_until_it_breaks_one() -> None:
    handfast("export", *(path for paths in TEAMS.values() for path in paths), "--output", "mesh.json")
    for paths in TEAMS.values():
        assert "The change is compatible" in handfast("check", *paths, "--against", "mesh.json")

    Path("desk.py").write_text((HERE / "intake/desk.py").read_text().replace("account", "iban"))
    assert "It would break settle (team adjusting)" in handfast("check", "desk.py", "--against", "mesh.json", status=1)
