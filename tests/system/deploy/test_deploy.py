"""The files in deploy/, checked with their own tools. No container is started."""

import asyncio
import contextlib
import json
import os
import shutil
import subprocess
import sys
import sysconfig

import httpx
import pytest
import yaml

from handfast.bus.server import child

from support import ROOT, Stack, free_port, until
from system.deploy.tools import DEPLOY, listening, run


@pytest.mark.timeout(600)
def test_the_dockerfiles_script_builds_an_ordinary_project_and_leaves_its_secrets_out(tmp_path):
    source, app, venv = tmp_path / "source", tmp_path / "app", tmp_path / "venv"
    run(sys.executable, "-m", "handfast", "init", source)
    kept, secret = {"helpers.py", "prompts/a.txt", "flows/a.yaml"}, {".env", "legal.env", "a/b.nkey", "monday.zip"}
    for name in kept | secret:
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).touch()
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", source / "wheels", ROOT)
    script = (DEPLOY / "Dockerfile").read_text().partition("<<'END'\n")[2].partition("\nEND")[0]
    for inside, here in (("/opt/venv", venv), ("/source", source), ("/app", app)):
        script = script.replace(f" {inside}", f" {here}")
    path = os.pathsep.join([str(venv / "bin"), sysconfig.get_path("scripts"), os.environ["PATH"]])
    run("sh", "-c", script, env=os.environ | {"PATH": path, "EXTRAS": ""})
    copied = {str(file.relative_to(app)) for file in app.rglob("*") if file.is_file()}
    assert (kept <= copied, secret & copied) == (True, set())
    run(venv / "bin/handfast", "export", "app.py", cwd=app)


def test_jetstreams_limit_lies_below_its_volume_and_has_room_for_the_manuals_mesh(tmp_path, nats_program):
    """NATS's chart copies maxSize into the server's configuration as it is, so a real server reads it here."""
    store = yaml.safe_load((DEPLOY / "nats-values.yaml").read_text())["config"]["jetstream"]["fileStore"]
    volume = int(store["pvc"]["size"].removesuffix("Gi")) * 2**30
    client, monitor = f"127.0.0.1:{free_port()}", f"127.0.0.1:{free_port()}"
    jetstream = f'{{store_dir: "{tmp_path}", sync_interval: always, max_file_store: {store["maxSize"]}}}'
    (config := tmp_path / "nats.conf").write_text(f'listen: "{client}"\nhttp: "{monitor}"\njetstream: {jetstream}\n')
    server = child.spawn([nats_program, "-c", config])
    try:
        environment = os.environ | {"HANDFAST_URL": f"nats://{client}"}
        asyncio.run(until(lambda: listening(client)))
        run(sys.executable, "-m", "handfast", "admin", "streams", "--max-size", "20GB", env=environment)
        assert httpx.get(f"http://{monitor}/jsz").json()["config"]["max_storage"] <= volume * 0.8
    finally:
        child.stop(server)


def test_the_systemd_unit(tmp_path):
    unit = (
        (DEPLOY / "systemd/handfast@.service")
        .read_text()
        .replace("/opt/handfast/%i/.venv/bin", sysconfig.get_path("scripts"))
    )
    (path := tmp_path / "handfast@legal.service").write_text(unit)
    done = subprocess.run(["systemd-analyze", "verify", path], capture_output=True, text=True)
    assert (done.returncode, path.name in done.stderr) == (0, False), done.stderr


async def test_composes_own_settings_run_the_demo_as_local_processes(tmp_path, nats_program):
    """Its commands, variables and NATS configuration, with loopback ports in place of its hosts."""
    folder = shutil.copytree(
        DEPLOY / "compose", tmp_path / "compose", ignore=shutil.ignore_patterns(".env", "users.conf")
    )
    with pytest.raises(AssertionError, match="run prepare.py first"):
        run("docker-compose", "config", cwd=folder)
    run(sys.executable, folder / "prepare.py")
    text = run("docker-compose", "config", "--format", "json", cwd=folder)
    ports = {f"nats-{node}:{port}": free_port() for node in (1, 2, 3) for port in (4222, 6222, 8222)}
    for address, port in ports.items():
        text = text.replace(address, f"127.0.0.1:{port}")
    services = json.loads(text)["services"]

    def settings(name):
        given = services[name]["environment"].items()
        return {key.removeprefix("HANDFAST_").lower(): value for key, value in given if key.startswith("HANDFAST_")}

    stack = Stack(tmp_path)
    async with contextlib.AsyncExitStack() as cleanup:
        cleanup.push_async_exit(stack)
        for node in ("nats-1", "nats-2", "nats-3"):
            config = (folder / "nats.conf").read_text().replace("/data", f'"{tmp_path / node}"')
            client, route, monitor = (f"127.0.0.1:{ports[f'{node}:{port}']}" for port in (4222, 6222, 8222))
            config = config.replace("http: 8222", f'http: "{monitor}"').replace("port: 6222", f'listen: "{route}"')
            (path := folder / f"{node}.conf").write_text(f'{config}listen: "{client}"\n')
            cleanup.callback(
                child.stop, child.spawn([nats_program, "-c", path], env=os.environ | services[node]["environment"])
            )
        async with httpx.AsyncClient(timeout=60) as web:

            async def healthy():
                with contextlib.suppress(httpx.TransportError):
                    return all([(await web.get(f"{monitor}/healthz")).is_success for monitor in monitors])

            monitors = [f"http://127.0.0.1:{port}" for address, port in ports.items() if address.endswith("8222")]
            await until(healthy)
            assert "Check HANDFAST_NATS_USER" in (await stack.cli("runs", url=settings("streams")["url"])).err
            assert (await stack.cli(*services["streams"]["command"], **settings("streams"))).status == 0
            for monitor in monitors:
                store = (await web.get(f"{monitor}/jsz")).json()
                assert 0 < store["reserved_storage"] < store["config"]["max_storage"] == 4 * 2**30
            teams = ("sales", "finance", "legal", "support", "renewals")
            await asyncio.gather(
                *(stack.serving(stack.start(*services[team]["command"], **settings(team))) for team in teams)
            )
            gateway = stack.start("gateway", "--port", port := free_port(), **settings("gateway"))
            await until(lambda: "The gateway is at" in gateway.log.read_text())
            answer = await web.post(
                f"http://127.0.0.1:{port}/api/events/renewal.requested?wait=renewal.packaged",
                json={"customer": "Acme", "plan": "team", "seats": 1},
                headers={
                    "Authorization": f"Bearer {settings('gateway')['token']}",
                    "Handfast-Metadata": '{"outage": "clause store"}',
                },
            )
            assert answer.json()["result"]["data"]["price"] == 180
            doctor = await stack.cli(
                "doctor", *(f"--monitor={one}" for one in monitors), "--json", **settings("streams")
            )
            assert {check["verdict"] for check in doctor.json} == {"ok"}, doctor.out
