"""What a newcomer does first: the demo, then init, dev and publish."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import zipfile

import httpx
import psutil
import pytest

from handfast.bus.server.embedded import EmbeddedServer
from handfast.contracts.exceptions import UsageError
from handfast.gateway.app import has_console

from support import HANDFAST, ROOT, Stack, free_port, run_command, until


def gone(processes):
    return not any(process.is_running() and process.status() != psutil.STATUS_ZOMBIE for process in processes)


def check_demo(done):
    assert done.status == 0, done.err
    pids = set(map(int, re.findall(r"process (\d+)", done.out)))
    assert len(pids) == 6
    assert not any(map(psutil.pid_exists, pids))
    package = json.loads(done.out.rpartition("The renewal package:")[2])
    assert (package["price"], package["risk"], len(package["talking_points"])) == (158_400, "high", 2)
    for shown in (
        "→ retry",
        "answered by legal_basic",
        "the answer is scripted",
        "answered by the demo script",
        "✓ crm",
    ):
        assert shown in done.out


@pytest.mark.soak
async def test_the_demo_runs_from_a_built_wheel_outside_the_checkout(tmp_path, nats_program):
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, ROOT]
    subprocess.run(build, check=True, capture_output=True)
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path / "site")
    assert (tmp_path / "site/handfast/py.typed").exists()
    assert (tmp_path / "site/handfast/gateway/static/index.html").exists() == has_console()
    path = os.pathsep.join([str(tmp_path / "site"), sysconfig.get_path("purelib")])
    # Settings that point at another mesh must not be followed.
    environment = os.environ | {"PYTHONPATH": path, "HANDFAST_URL": "nats://127.0.0.1:1", "HANDFAST_NAMESPACE": "x"}
    check_demo(await run_command(sys.executable, "-S", "-m", "handfast", "demo", cwd=tmp_path, env=environment))
    assert (await run_command(sys.executable, "-S", "-m", "handfast", "init", "a", cwd=tmp_path, env=environment)).out


async def test_a_build_without_node_has_all_but_the_console_and_says_how_to_add_it(stack, tmp_path, monkeypatch):
    source, unwanted = tmp_path / "source", shutil.ignore_patterns(".*", "node_modules", "static", "tests", "docs")
    shutil.copytree(ROOT, source, ignore=unwanted)
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel"]
    assert subprocess.run(build, cwd=source, env={"HANDFAST_CONSOLE": "required", "PATH": ""}).returncode == 1
    subprocess.run(build, cwd=source, env={"PATH": ""}, check=True)
    zipfile.ZipFile(next(source.glob("dist/*.whl"))).extractall(tmp_path / "site")
    port, environment = free_port(), stack.environment(token="t" * 20) | {"PYTHONPATH": str(tmp_path / "site")}
    monkeypatch.setattr(stack, "environment", lambda: environment)
    gateway = stack.start("gateway", "--port", port, cwd=tmp_path)
    said = await until(lambda: text if "The gateway is at" in (text := gateway.log.read_text()) else None)
    assert ("install Node.js" in said, "t" * 20 in said) == (True, False)
    assert "install Node.js" in httpx.get(f"http://127.0.0.1:{port}/").text
    assert httpx.get(f"http://127.0.0.1:{port}/api/runs", headers={"Authorization": "Bearer " + "t" * 20}).json() == []
    gateway.terminate()
    assert gateway.wait() == 0


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux ends the children of a process that is killed")
@pytest.mark.parametrize("end", ["terminate", "kill"])
async def test_a_demo_that_is_interrupted_leaves_no_process_behind(tmp_path, nats_program, end):
    demo = psutil.Popen([*HANDFAST, "demo", "--data", tmp_path], stdout=subprocess.DEVNULL)
    children = await until(lambda: found if len(found := demo.children()) == 7 else None)
    getattr(demo, end)()
    demo.wait()
    assert await until(lambda: gone(children))


async def test_init_then_dev_then_publish(tmp_path, nats_program):
    stack, project = Stack(tmp_path, url=f"nats://127.0.0.1:{free_port()}"), tmp_path / "My shop"
    command = re.search(r"handfast (publish .*)", (await stack.cli("init", "My shop")).out)[1].split()

    async def start_dev():
        dev = stack.start("dev", cwd=project)
        await until(lambda: "serving" in dev.log.read_text())
        return dev

    async def edit(old, new, expect):
        seen = dev.log.read_text().count(expect)
        (project / "app.py").write_text((project / "app.py").read_text().replace(old, new))
        await until(lambda: dev.log.read_text().count(expect) > seen)

    try:
        dev = await start_dev()
        assert (await stack.cli(*command, cwd=project)).json == {"item": "kettle", "total_cents": 7800}
        url = (await until(lambda: re.search(r"(http\S+)\. To sign in", dev.log.read_text())))[1]
        token = (await stack.cli("token", "me", "--role", "admin", "--json", cwd=project)).json["token"]
        assert len(httpx.get(f"{url}/api/runs", headers={"Authorization": f"Bearer {token}"}).json()) == 1
        assert json.loads((project / ".handfast/nats.conf").read_text())["jetstream"]["sync_interval"] == "always"
        await edit("(order: OrderPlaced)", "(order)", "has no annotation")
        await edit("quote(order)", "price(order: OrderPlaced)", "serving price")
        await edit('owner="my-shop"', 'owner="other"', "serving price")
        await edit("3900", "4000", "serving price")
        assert (await stack.cli(*command, cwd=project)).json["total_cents"] == 8000
        children = psutil.Process(dev.pid).children()
        dev.terminate()
        assert dev.wait() == 0
        assert gone(children)
        dev = await start_dev()
        assert [run["status"] for run in (await stack.cli("runs", "--json")).json] == ["completed"] * 2
        assert [(one["name"], one["owner"]) for one in (await stack.cli("agents", "--json")).json] == [
            ("price", "other")
        ]
        await edit("@agent(", "# @agent(", "declares no agent")
        assert (await stack.cli("agents", "--json")).json == []
    finally:
        await stack.__aexit__()


async def test_init_overwrites_nothing(stack):
    (stack.folder / "app.py").write_text("mine")
    done = await stack.cli("init", ".")
    assert (done.status, (stack.folder / "app.py").read_text()) == (2, "mine")
    assert not (stack.folder / "order.json").exists()


async def test_dev_refuses_a_mesh_on_another_machine(stack):
    shutil.copy(ROOT / "handfast/demo/sales/agents.py", stack.folder)
    done = await stack.cli("dev", "agents.py", url="nats://nats.invalid:4222")
    assert (done.status, "use `handfast serve`" in done.err) == (2, True)


def test_two_servers_cannot_share_a_folder(server, nats_program):
    with pytest.raises(UsageError, match="another server is using"):
        EmbeddedServer(nats_program, server.folder).start()
