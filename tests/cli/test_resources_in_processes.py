"""Resources under the real commands, with signals, crashes and reloads."""

import re
import shutil

import pytest

from support import TESTS, free_port, until
from support.events import Answer, Ask

pytestmark = pytest.mark.soak

TARGET = TESTS / "teams/pooled.py"
OPENED = ["open first", "open plain", "open pool"]
CLOSED = ["close pool", "close plain", "close first"]


def happened(stack):
    path = stack.folder / "happened"
    return path.read_text().splitlines() if path.exists() else []


async def ended(process):
    await until(lambda: process.poll() is not None)
    assert "Traceback" not in process.log.read_text()
    return process.returncode


async def test_sigterm_closes_resources_after_the_step_in_hand_and_newest_first(stack, mesh):
    service = await stack.spawn(TARGET)
    run = await mesh.publish(Ask())
    await until(lambda: "begin" in happened(stack))
    service.terminate()
    await until(lambda: "stopping" in service.log.read_text())
    (stack.folder / "go").touch()

    assert await run.result(Answer) == Answer(text="first plain pool")
    assert await ended(service) == 0
    assert happened(stack) == [*OPENED, "begin", "end", *CLOSED]


async def test_a_step_goes_on_with_new_resources_after_a_crash(stack, mesh):
    service = await stack.spawn(TARGET, ack_wait=1)
    run = await mesh.publish(Ask())
    await until(lambda: "begin" in happened(stack))
    service.kill()
    await ended(service)
    (stack.folder / "go").touch()
    await stack.spawn(TARGET, ack_wait=1)

    assert await run.result(Answer) == Answer(text="first plain pool")
    assert happened(stack) == [*OPENED, "begin", *OPENED, "begin", "end"]


async def test_a_failure_to_open_stops_the_start_at_the_users_line(stack, mesh, monkeypatch):
    monkeypatch.setenv("TEST_FAULT", "raise open pool")
    monkeypatch.setenv("DB_TOKEN", "token-0123456789")
    line = next(n for n, text in enumerate(TARGET.read_text().splitlines(), 1) if "raise ConnectionError" in text)

    done = await stack.cli("serve", TARGET)

    assert done.status == 2
    assert done.err.strip() == (
        f"error: {TARGET}:{line}: the resource pool could not be opened: "
        "ConnectionError: cannot reach postgres://[secret]@db with [secret]"
    )
    assert happened(stack) == [*OPENED, *CLOSED[1:]]
    assert await mesh.agents() == []


@pytest.mark.parametrize(("fault", "opened"), [("block open plain", 2), ("hang open pool", 3)])
async def test_sigterm_stops_a_service_whose_resource_never_opens(stack, mesh, monkeypatch, fault, opened):
    monkeypatch.setenv("TEST_FAULT", fault)
    service = stack.start("serve", TARGET)
    await until(lambda: happened(stack) == OPENED[:opened])
    service.terminate()

    assert await ended(service) == 0
    assert happened(stack) == [*OPENED[:opened], *CLOSED[4 - opened :]]
    assert await mesh.agents() == []


@pytest.mark.parametrize("fault", ["block close plain", "hang close pool"])
async def test_a_resource_that_hangs_while_closing_keeps_neither_the_others_nor_the_process(stack, monkeypatch, fault):
    monkeypatch.setenv("TEST_FAULT", fault)
    service = await stack.spawn(TARGET, drain_timeout=0)
    service.terminate()

    assert await ended(service) == 0
    assert happened(stack) == [*OPENED, *CLOSED]
    assert re.search(rf"pooled.py:\d+: the resource {fault.split()[-1]} has not closed", service.log.read_text())


async def test_a_second_signal_gives_up_the_resource_that_hangs_and_closes_the_others(stack, monkeypatch):
    monkeypatch.setenv("TEST_FAULT", "hang close pool")
    service = await stack.spawn(TARGET, drain_timeout=600)
    service.terminate()
    await until(lambda: "close pool" in happened(stack))
    service.terminate()

    assert await ended(service) == 0
    assert happened(stack) == [*OPENED, *CLOSED]


async def test_commands_that_read_contracts_open_nothing(stack):
    exported = await stack.cli("export", TARGET)
    checked = await stack.cli("check", TARGET)

    assert (exported.status, checked.status) == (0, 0), exported.err + checked.err
    assert happened(stack) == []


async def test_dev_closes_the_resources_before_it_opens_them_for_new_code(stack):
    (project := stack.folder / "project").mkdir()
    shutil.copy(TARGET, app := project / "app.py")
    dev = await stack.serving(stack.start("dev", "app.py", f"--port={free_port()}", cwd=project))
    app.write_text(app.read_text() + "\n")

    await until(lambda: dev.log.read_text().count("serving") == 2)
    assert happened(stack) == [*OPENED, *CLOSED, *OPENED]
