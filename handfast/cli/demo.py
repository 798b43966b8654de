"""`handfast demo`."""

from __future__ import annotations

import asyncio
import contextlib
import json
import os
import subprocess
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable
from importlib.resources import files
from pathlib import Path
from typing import Any

from handfast.bus.server import child
from handfast.cli.local import embedded_server, exit_on_signals, start_command, start_gateway, without_settings
from handfast.cli.output import print_json, show
from handfast.cli.run_tree import draw, live_view
from handfast.contracts.exceptions import HandfastError, UsageError
from handfast.coordinator.mesh import Mesh
from handfast.demo import traffic
from handfast.settings import Settings

TEAMS = ("sales", "finance", "legal", "support", "renewals")
_TOKEN_SETTINGS = ("HANDFAST_TOKEN", "HANDFAST_TOKENS_FILE")
_PATIENCE = 120
_MOST_WAITING = 5
_SECONDS_BETWEEN_RENEWALS = 3


def demo(*, data: Path | None = None, console: bool = False, port: int | None = None) -> None:
    """Run five teams' agents on a server of their own, renew one customer's contract, and exit.

    Args:
        data: Keep the server's data in this folder. By default it is thrown away.
        console: Then stay, with the web console open and more customers renewing, until Ctrl-C.
        port: The console's port. By default 8080, or any other if that is taken.
    """
    if port is not None and not console:
        raise UsageError("--port goes with --console.")
    exit_on_signals(143)
    with contextlib.ExitStack() as stack:
        folder = data or Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="handfast-demo-")))
        server = stack.enter_context(embedded_server(folder))
        services: dict[str, subprocess.Popen[bytes]] = {}
        stack.callback(lambda: child.stop(*services.values()))
        show(f"Five teams, one process each, on a NATS server at {server.url}:")
        environment = without_settings() | {"HANDFAST_URL": server.url}
        for team in TEAMS:
            log = stack.enter_context((folder / f"{team}.log").open("wb"))
            services[team] = start_command(
                ["serve", f"handfast.demo.{team}.agents"], environment, stdout=log, stderr=log
            )
            show(f"  {team:<9} process {services[team].pid}")
        log = stack.enter_context((folder / "crm.log").open("wb"))
        services["crm"] = start_command([], environment, "handfast.demo.crm", stdout=log, stderr=log)
        show(f"Their CRM is a FastStream service, process {services['crm'].pid}.")
        asyncio.run(_renew(Mesh(settings=Settings(url=server.url)), services, folder))
        if console:
            show("\nMore customers now ask to renew, and some wait for you in the inbox. Ctrl-C ends the demo.")
            tokens = {name: os.environ[name] for name in _TOKEN_SETTINGS if name in os.environ}
            services["gateway"] = start_gateway(port, environment | tokens)
            with contextlib.suppress(KeyboardInterrupt):
                asyncio.run(_keep_renewing(Mesh(settings=Settings(url=server.url)), services["gateway"]))


@contextlib.asynccontextmanager
async def _crm_client(mesh: Mesh) -> AsyncIterator[Callable[[dict[str, Any], dict[str, Any]], Awaitable[object]]]:
    """Asks on the CRM's own subject, as the rest of the company would, knowing nothing of the mesh."""
    from faststream.nats import NatsBroker

    async with NatsBroker(mesh.settings.url, logger=None) as broker:
        yield lambda request, outages: broker.publish(
            request, "crm.renewals.requested", stream="crm", headers={"outages": json.dumps(outages)}
        )


async def _keep_renewing(mesh: Mesh, gateway: subprocess.Popen[bytes]) -> None:
    async with mesh, _crm_client(mesh) as ask:
        for number, (request, outages) in enumerate(traffic.requests(), 1):
            if gateway.poll() is not None:
                raise HandfastError("the console has stopped.")
            if not traffic.needs_a_person(request) or await mesh.inbox_size() < _MOST_WAITING:
                await ask(request, outages)
            await asyncio.sleep(min(number / 4, _SECONDS_BETWEEN_RENEWALS))


async def _renew(mesh: Mesh, services: dict[str, subprocess.Popen[bytes]], folder: Path) -> None:
    async with mesh, _crm_client(mesh) as ask:
        await _until_serving(services, folder)
        request = json.loads((files("handfast.demo") / "request.json").read_bytes())
        run = mesh.run(request.setdefault("opportunity", traffic.opportunity()))
        show("\nAcme asks the CRM to renew. For this run, legal's clause store is down.")
        await ask(request, {"outage": "clause store"})
        async with asyncio.timeout(_PATIENCE):
            while not (waiting := await mesh.inbox(run_id=run.id)):
                await asyncio.sleep(0.05)
        show(f"Finance asks a person: {waiting[0].reason}")
        show("A person would answer with `handfast decide`. Here the answer is scripted: approve it.")
        await mesh.decide(waiting[0].id, result=waiting[0].detail, by="the demo script", reason="a two-year term")
        async with live_view(run):
            package = await run.result_json("renewal.packaged", _PATIENCE)
            async with asyncio.timeout(_PATIENCE):
                async for _ in run.watch():  # Until the CRM has filed it.
                    pass
        show("")
        show(draw(await run.show(data=False)))
        show("\nThe renewal package:")
        print_json(package)


async def _until_serving(services: dict[str, subprocess.Popen[bytes]], folder: Path) -> None:
    for team, process in services.items():
        log = folder / f"{team}.log"
        while "serving" not in log.read_text(errors="replace"):
            if process.poll() is not None:
                raise HandfastError(f"the {team} team's service stopped: {log.read_text(errors='replace')[-2000:]}")
            await asyncio.sleep(0.05)
