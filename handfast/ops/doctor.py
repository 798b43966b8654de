"""Looks for what would lose or hold up work, and says how to mend it."""

from __future__ import annotations

import contextlib
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from typing import Any, Literal

from pydantic import BaseModel

from handfast.bus.connection import NotPermitted
from handfast.bus.stream import Stream
from handfast.contracts.declarations import spoken
from handfast.coordinator.mesh import Mesh
from handfast.coordinator.roster import Roster
from handfast.core.step import Step

_NEARLY_FULL, _FULL = 0.8, 0.95
_DEFAULT_CONSUMERS = 1000
_LONG_OPEN = 24 * 3600
_OLDEST_SHOWN = 5
_RUNS_FOR_EACH_QUEUE = 25
_FSYNC = "set `jetstream { sync_interval: always }` on every node, and restart each."


class Check(BaseModel):
    check: str
    verdict: Literal["ok", "unknown", "warning", "problem"]
    found: str
    fix: str | None = None


async def examine(mesh: Mesh, monitors: list[str]) -> list[Check]:
    """`monitors` are the URLs of the nodes' monitoring ports."""
    server = mesh.bus.connection.server
    checks = [Check(check="version", verdict="ok", found=f"nats-server {server['version']}")]
    nodes = {url: await _jetstream_of(url) for url in monitors}
    streams = [await stream.info() for stream in mesh.bus.lasting_streams]
    account = {}
    with contextlib.suppress(NotPermitted):
        account = await mesh.bus.connection.api("INFO")
    checks += [*_fsync(nodes), *_replicas(streams, mesh.bus.connection.is_clustered)]
    checks += _limits(mesh.bus.lasting_streams, streams)
    checks += _consumers(streams[0], account)
    checks += _memory(nodes)
    checks += _headroom(streams, account, nodes)
    return checks + [check async for check in _agents(mesh)] + await _open_steps(mesh)


async def _jetstream_of(url: str) -> dict[str, Any]:
    import httpx

    try:
        async with httpx.AsyncClient(timeout=5) as client:
            return dict((await client.get(f"{'' if '://' in url else 'http://'}{url.rstrip('/')}/jsz")).json())
    except (httpx.HTTPError, httpx.InvalidURL, ValueError, TypeError):
        return {}


def _fsync(nodes: dict[str, dict[str, Any]]) -> Iterator[Check]:
    if not nodes:
        fix = "give each node's monitoring port with --monitor http://HOST:8222."
        yield Check(check="fsync", verdict="unknown", found="a client cannot see it", fix=fix)
    for url, node in nodes.items():
        if "config" not in node:
            yield Check(check="fsync", verdict="problem", found=f"{url} does not answer", fix="check its `http` port.")
        elif node["config"].get("sync_always"):
            yield Check(check="fsync", verdict="ok", found=f"{url} syncs every write")
        else:
            yield Check(check="fsync", verdict="problem", found=f"{url} loses writes if its power fails", fix=_FSYNC)


def _consumers(log: dict[str, Any], account: dict[str, Any]) -> Iterator[Check]:
    """Each agent needs four or five consumers of the log."""
    limits = [log["config"]["max_consumers"], account.get("limits", {}).get("max_consumers", 0)]
    limit, used = min((one for one in limits if one > 0), default=_DEFAULT_CONSUMERS), log["state"]["consumer_count"]
    found = f"the log has {used:,} consumers, and room for {limit:,}"
    if used < limit * _NEARLY_FULL:
        yield Check(check="consumers", verdict="ok", found=found)
    else:
        fix = "run `handfast admin upgrade`, raise max_consumers of the NATS account, or retire unused agents."
        yield Check(check="consumers", verdict="problem" if used >= limit * _FULL else "warning", found=found, fix=fix)


def _memory(nodes: dict[str, dict[str, Any]]) -> Iterator[Check]:
    for url, node in nodes.items():
        if node.get("config", {}).get("max_memory") == 0:
            found, fix = f"{url} has no store in memory, for the list of replicas", "set its max_memory_store to 64MB."
            yield Check(check="memory", verdict="problem", found=found, fix=fix)


def _replicas(streams: list[dict[str, Any]], clustered: bool) -> Iterator[Check]:
    fewest = min(info["config"]["num_replicas"] for info in streams)
    peers = [peer for info in streams for peer in info.get("cluster", {}).get("replicas", ())]
    if gone := sorted({peer["name"] for peer in peers if peer.get("offline") or not peer["current"]}):
        found, fix = f"{', '.join(gone)} is down or behind", "start it, or let it catch up, before you stop another."
        yield Check(check="replicas", verdict="problem", found=found, fix=fix)
    elif fewest >= 3:
        yield Check(check="replicas", verdict="ok", found=f"{fewest} copies, all up to date")
    else:
        fix = "run `handfast admin streams --replicas 3`." if clustered else "use a cluster of three, or make backups."
        verdict: Any = "problem" if clustered else "warning"
        yield Check(check="replicas", verdict=verdict, found="losing one server stops the mesh", fix=fix)


def _limits(streams: list[Stream], infos: list[dict[str, Any]]) -> Iterator[Check]:
    for stream, info in zip(streams, infos, strict=True):
        if stream.drops_messages(info["config"]):
            found, fix = f"{stream.name} drops old messages, even of open runs", "run `handfast admin streams`."
            yield Check(check="retention", verdict="problem", found=found, fix=fix)


def _headroom(streams: list[dict[str, Any]], account: dict[str, Any], nodes: dict[str, dict[str, Any]]) -> list[Check]:
    stores = {info["config"]["name"]: (info["state"]["bytes"], info["config"]["max_bytes"]) for info in streams}
    stores["the account"] = account.get("storage", 0), account.get("limits", {}).get("max_storage", -1)
    stores |= {url: (node["storage"], node["config"]["max_storage"]) for url, node in nodes.items() if "config" in node}
    if not (shares := {name: used / limit for name, (used, limit) in stores.items() if limit > 0}):
        found = f"{sum(used for used, _ in list(stores.values())[:-1]) / 1e6:,.0f} MB used, and no limit is in sight"
        return [Check(check="headroom", verdict="unknown", found=found, fix="give --monitor, to see the server's own.")]
    name = max(shares, key=lambda name: shares[name])
    found = f"{name} is {shares[name]:.0%} full"
    if shares[name] < _NEARLY_FULL:
        return [Check(check="headroom", verdict="ok", found=found)]
    fix = "run `handfast prune`, or raise `handfast admin streams --max-size` or the server's max_file_store."
    return [Check(check="headroom", verdict="problem" if shares[name] >= _FULL else "warning", found=found, fix=fix)]


async def _agents(mesh: Mesh) -> AsyncGenerator[Check]:
    agents = await mesh.agents()
    for agent in (unwell := [agent for agent in agents if not agent.replicas or agent.breaker == "open"]):
        if agent.replicas:
            found, fix = (
                f"the breaker of {agent.name} is open",
                f"mend it, and see `handfast runs`. Team {agent.owner} owns it.",
            )
        else:
            found = f"{agent.name} has no replica alive, and a backlog of {agent.backlog:,}"
            fix = f"have team {agent.owner} start it, or run `handfast retire {agent.name} --abandon`."
        yield Check(check="agents", verdict="problem" if agent.backlog else "warning", found=found, fix=fix)
    if not agents:
        found = f"the namespace {mesh.settings.namespace} has none"
        yield Check(check="agents", verdict="warning", found=found, fix="check HANDFAST_NAMESPACE, or deploy one.")
    elif not unwell:
        yield Check(check="agents", verdict="ok", found=f"{len(agents)} registered, each with a replica alive")


async def _open_steps(mesh: Mesh) -> list[Check]:
    """The oldest are at the heads of the agents' queues."""
    log, catalog, steps = mesh.bus.log, mesh.registry.catalog, list[Step]()
    runs = set[str]()
    for agent in catalog.agents.values():
        async with aclosing(Roster(mesh.bus, catalog).runs_with_open_steps(agent, _RUNS_FOR_EACH_QUEUE)) as found:
            runs |= {run async for run in found}
    for run in runs:
        steps += [step for step in (await log.tree(run, catalog)).steps if step.is_open()]
    checks = []
    for step in sorted(steps, key=lambda step: step.cause.seq)[:_OLDEST_SHOWN]:
        run_id, age = await log.run_id(step.cause), log.now() - step.cause.at
        fix = "`handfast show RUN` says what it waits for. It also holds back `prune`." if age > _LONG_OPEN else None
        said = f"{step.agent} in run {run_id!r:.100}, for {spoken(age)}"
        checks.append(Check(check="open steps", verdict="warning" if fix else "ok", found=said, fix=fix))
    return checks or [Check(check="open steps", verdict="ok", found="none")]
