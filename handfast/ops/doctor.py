"""Looks for what would lose or hold up work, and says how to mend it."""

from __future__ import annotations

import contextlib
import math
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from typing import Any, Literal

from pydantic import BaseModel

from handfast.bus import durability
from handfast.bus.account import Account, probe_the_servers_limit, read_account
from handfast.bus.client import Bus
from handfast.bus.durability import Node
from handfast.bus.refusals import NotPermitted
from handfast.bus.server.binary import RELEASE
from handfast.bus.stream import Stream
from handfast.bus.versions import faults_of
from handfast.contracts.declarations import spoken
from handfast.coordinator.mesh import Mesh
from handfast.coordinator.roster import Roster
from handfast.coordinator.views.models import AgentView
from handfast.core.step import Step
from handfast.engine.admission import pace_of
from handfast.engine.room import SHARE_FOR_RUNS
from handfast.ops.erase import Erasure, erasures

_NEARLY_FULL, _FULL = 0.8, 0.95
_SOON_REFUSING, _MARGIN = 0.65, 0.05
_DEFAULT_CONSUMERS = 1000
_LONG_OPEN = 24 * 3600
_LONG_QUEUE = 60
"""A rate limit is also named if its agent's backlog would take so many seconds at that rate."""
_OLDEST_SHOWN = 5
_RUNS_FOR_EACH_QUEUE = 25


class Check(BaseModel):
    check: str
    verdict: Literal["ok", "unknown", "warning", "problem"]
    found: str
    fix: str | None = None


async def examine(mesh: Mesh, monitors: list[str], *, fsync: str = "required") -> list[Check]:
    """`monitors` are the URLs of the nodes' monitoring ports, and `fsync` is the setting of that name."""
    bus = mesh.bus
    nodes = await durability.read_nodes(bus.connection, monitors)
    streams = [await stream.info() for stream in bus.lasting_streams]
    account, of_the_server = Account(), math.inf
    with contextlib.suppress(NotPermitted):
        account = await read_account(bus.connection, streams[0]["config"]["num_replicas"])
        if not any(node.report for node in nodes):
            of_the_server = await probe_the_servers_limit(bus.connection, account)
    checks = [*_versions(bus), *_fsync(bus, nodes, streams, fsync), *_replicas(streams, bus.connection.is_clustered)]
    checks += _limits(bus.lasting_streams, streams)
    checks += _consumers(streams[0], account)
    checks += _streams(account)
    checks += _memory(bus.presence.stream)
    checks += _headroom(bus, streams, account, nodes, of_the_server)
    checks += _erasures(await erasures(bus))
    agents = await mesh.agents()
    checks += _agents(mesh, agents)
    return checks + [check async for check in _rate_limits(mesh, agents)] + await _open_steps(mesh)


def _versions(bus: Bus) -> Iterator[Check]:
    """The nodes that lead the streams may have other versions than the one that this client talks to."""
    for version in sorted({bus.connection.version, *(stream.server_version for stream in bus.streams)}):
        if not (faults := faults_of(version, is_clustered=bus.connection.is_clustered)):
            yield Check(check="version", verdict="ok", found=f"nats-server {version}")
        for fault in faults:
            found = f"nats-server {version} has a known fault: {fault}"
            fix = f"upgrade it to {RELEASE.removeprefix('v')} or newer."
            yield Check(check="version", verdict="warning", found=found, fix=fix)


def _fsync(bus: Bus, nodes: list[Node], streams: list[dict[str, Any]], setting: str) -> Iterator[Check]:
    loses: Any = "warning" if setting == "optional" else "problem"
    for config in (info["config"] for info in streams):
        if why := durability.why_not_synced(config):
            found, fix = f"{config['name']} {why}, and can lose writes", "back it up, and restore to a fresh server."
            yield Check(check="fsync", verdict=loses, found=found, fix=fix)
    for node in nodes:
        if node.problem:
            yield Check(check="fsync", verdict="problem", found=f"{node.name} {node.problem}", fix="check the URL.")
        elif node.syncs:
            yield Check(check="fsync", verdict="ok", found=f"{node.name} syncs every write")
        else:
            found = f"{node.name} loses writes if its power fails"
            yield Check(check="fsync", verdict=loses, found=found, fix=f"{durability.SYNC_FIX}.")
    if not nodes and durability.is_known_to_sync(bus.connection):
        yield Check(check="fsync", verdict="ok", found="the server is handfast's own, which syncs every write")
    elif not durability.are_all_seen(nodes) and not any(node.problem for node in nodes):
        found = "some nodes' monitoring ports are not named" if nodes else "a client cannot see it"
        fix = "give each node's monitoring port with --monitor http://HOST:8222."
        yield Check(check="fsync", verdict="unknown", found=found, fix=fix)


def _verdict(used: int, limit: int) -> Any:
    return "ok" if used < limit * _NEARLY_FULL else "warning" if used < limit * _FULL else "problem"


def _consumers(log: dict[str, Any], account: Account) -> Iterator[Check]:
    """Each agent needs four or five consumers of the log."""
    limits = [log["config"]["max_consumers"], account.max_consumers or 0]
    limit, used = min((one for one in limits if one > 0), default=_DEFAULT_CONSUMERS), log["state"]["consumer_count"]
    found, verdict = f"the log has {used:,} consumers, and room for {limit:,}", _verdict(used, limit)
    fix = "run `handfast admin upgrade`, raise max_consumers of the NATS account, or retire unused agents."
    yield Check(check="consumers", verdict=verdict, found=found, fix=None if verdict == "ok" else fix)


def _streams(account: Account) -> Iterator[Check]:
    """A restart of the server removes the stream of live replicas, and another may then take its place."""
    if account.max_streams and _verdict(account.streams, account.max_streams) != "ok":
        found = f"the account has {account.streams:,} streams, and room for {account.max_streams:,}"
        yield Check(check="streams", verdict="warning", found=found, fix="raise its max_streams before you add any.")


def _memory(presence: Stream) -> Iterator[Check]:
    if presence.stored_config["storage"] != "memory":
        found = "the list of live replicas is on disk, which costs a write for each replica every second"
        fix = f"give the server and the account 64MB in memory, delete {presence.name}, and restart the services."
        yield Check(check="memory", verdict="warning", found=found, fix=fix)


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


def _headroom(
    bus: Bus, streams: list[dict[str, Any]], account: Account, nodes: list[Node], of_the_server: float
) -> Iterator[Check]:
    """Name each store that is nearly full, or else the fullest."""
    stores = {info["config"]["name"]: (info["state"]["bytes"], info["config"]["max_bytes"]) for info in streams}
    for_runs = (bus.log.stream.name, bus.blobs.stream.name, "the account", "the server")
    stores["the account"] = account.stored, account.max_bytes or 0
    for node in (node for node in nodes if node.report):
        stores[node.name] = node.report["storage"], node.report["config"]["max_storage"]
    if math.isfinite(of_the_server):
        stores["the server"] = account.stored, of_the_server
    if not (shares := {name: used / limit for name, (used, limit) in stores.items() if limit > 0}):
        found = f"{sum(info['state']['bytes'] for info in streams) / 1e6:,.0f} MB used, and no limit is in sight"
        if bus.connection.is_clustered:
            found, fix = f"{found}. A node that fills up stops answering", "run `handfast admin streams --max-size`."
            yield Check(check="headroom", verdict="warning", found=found, fix=fix)
        else:
            fix = "give --monitor, to see the server's own."
            yield Check(check="headroom", verdict="unknown", found=found, fix=fix)
    fix = "run `handfast prune`, or raise `handfast admin streams --max-size`, the account's limit or max_file_store."
    for place, name in enumerate(sorted(shares, key=lambda name: -shares[name])):
        found, verdict = f"{name} is {shares[name]:.0%} full", _verdict(*stores[name])
        if name in for_runs and shares[name] >= _SOON_REFUSING:
            found += f", and new runs are refused at {SHARE_FOR_RUNS:.0%}"
            verdict = "problem" if shares[name] >= SHARE_FOR_RUNS - _MARGIN else "warning"
        if verdict != "ok" or place == 0:
            yield Check(check="headroom", verdict=verdict, found=found, fix=None if verdict == "ok" else fix)


def _erasures(records: list[Erasure]) -> Iterator[Check]:
    for record in (record for record in records if not record.is_finished):
        found = f"the erasure that {record.by} began on {record.time:%Y-%m-%d} has not finished"
        yield Check(check="erasures", verdict="warning", found=found, fix="if it has died, run that command again.")


async def _rate_limits(mesh: Mesh, agents: list[AgentView]) -> AsyncGenerator[Check]:
    catalog = mesh.registry.catalog
    for agent in (agent for agent in agents if agent.backlog):
        name = catalog.log_name(agent.name)
        if (contract := catalog.contract(name)) and (limit := contract.rate_limit):
            wait = (await pace_of(mesh.bus.table, name).read()).wait(limit, mesh.bus.log.now())
            if wait or (agent.replicas and agent.backlog > limit.burst + limit.calls / limit.per * _LONG_QUEUE):
                found = (
                    f"{agent.name} may start {limit.calls:,} in {spoken(limit.per)}, so its backlog of "
                    f"{agent.backlog:,} takes {spoken(wait + (agent.backlog - 1) * limit.per / limit.calls)} or so"
                )
                fix = f"if that is too slow, have team {agent.owner} raise its rate_limit."
                yield Check(check="rate limits", verdict="warning", found=found, fix=fix)


def _agents(mesh: Mesh, agents: list[AgentView]) -> Iterator[Check]:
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
        fix = "`handfast show RUN` says what it waits for." if age > _LONG_OPEN else None
        said = f"{step.agent} in run {run_id!r:.100}, for {spoken(age)}"
        checks.append(Check(check="open steps", verdict="warning" if fix else "ok", found=said, fix=fix))
    return checks or [Check(check="open steps", verdict="ok", found="none")]
