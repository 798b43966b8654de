"""A process refuses a server that it sees not to sync, and says once if it cannot see."""

import pytest

from handfast import Mesh, Service, agent
from handfast.bus import durability
from handfast.bus.server.embedded import EmbeddedServer
from handfast.contracts.exceptions import BusError
from handfast.ops.doctor import examine

from support import Stack, free_port
from support.accounts import three_nodes
from support.events import Answer, Ask

CARELESS = {"sync_interval": "2m"}
CANNOT_SEE = "cannot see whether NATS"


@agent(owner="a")
async def echo(ask: Ask) -> Answer:
    return Answer()


@pytest.fixture(autouse=True)
def _no_warning_yet(monkeypatch):
    """Another test's server may have had the same port."""
    monkeypatch.setattr(durability, "_warned_of", set())


async def start(url, **settings):
    async with Mesh(url, **settings) as mesh:
        await mesh.publish(Ask())


def exporting_reports():
    report = {"subject": durability.REPORTS, "account": "SYS"}
    ours = {"jetstream": True, "users": [{"user": "u", "password": "p"}], "imports": [{"service": report}]}
    system = {"exports": [{"service": durability.REPORTS, "response_type": "stream", "accounts": ["A"]}]}
    return {"accounts": {"A": ours, "SYS": system}, "system_account": "SYS", "no_auth_user": "u"}


async def test_a_server_that_its_monitoring_port_shows_not_to_sync_is_refused(nats_program, tmp_path, caplog):
    monitor = f"127.0.0.1:{free_port()}"
    with EmbeddedServer(nats_program, tmp_path / "nats", http=monitor, jetstream=CARELESS) as server:
        for process in (
            Mesh(server.url, monitor=monitor),
            Service(echo, url=server.url, monitor=monitor, fsync="assumed"),
        ):
            with pytest.raises(BusError, match=r"does not sync.*sync_interval: always.*HANDFAST_FSYNC=optional"):
                await process.__aenter__()
        assert not list(server.folder.glob("jetstream/*/streams/*"))
        async with Stack(tmp_path, url=server.url, monitor=monitor, fsync="optional") as stack:
            await stack.mesh.publish(Ask())
            assert (await stack.cli("admin", "backup", "mesh.zip", fsync="required")).status == 0
            doctor = await stack.cli("doctor", "--json", fsync="required")
            assert [check["check"] for check in doctor.json if check["verdict"] == "problem"] == ["fsync"]
            assert (await stack.cli("doctor")).status == 0
    assert CANNOT_SEE not in caplog.text


async def test_a_server_that_is_seen_to_sync_starts_in_silence(nats_program, tmp_path, server, caplog):
    monitor = f"127.0.0.1:{free_port()}"
    with EmbeddedServer(nats_program, tmp_path / "own", http=monitor, server_name="own") as own:
        await start(own.url, monitor=monitor)
    await start(server.url)
    assert CANNOT_SEE not in caplog.text


async def test_a_process_says_once_that_it_cannot_see(nats_program, tmp_path, caplog):
    with EmbeddedServer(nats_program, tmp_path / "nats", jetstream=CARELESS) as server:
        await start(server.url, fsync="assumed")
        assert CANNOT_SEE not in caplog.text
        async with Stack(tmp_path, url=server.url) as stack:
            await stack.serve(echo)
            assert caplog.text.count(CANNOT_SEE) == 1
            assert (await stack.spawn("teams.ordered")).log.read_text().count(CANNOT_SEE) == 1
            listed = await stack.cli("agents", "--json")
            assert (listed.err, bool(listed.json)) == ("", True)


async def test_a_monitoring_port_that_is_silent_or_anothers_proves_nothing(nats_program, tmp_path, caplog):
    monitor, silent = f"127.0.0.1:{free_port()}", f"127.0.0.1:{free_port()}"
    with (
        EmbeddedServer(nats_program, tmp_path / "other", http=monitor),
        EmbeddedServer(nats_program, tmp_path / "nats", jetstream=CARELESS) as server,
    ):
        await start(server.url, monitor=f"{monitor}, http://me:hunter2@{silent}")
    assert f"({monitor} belongs to another server) ({silent} does not answer" in caplog.text
    assert "hunter2" not in "".join(record.getMessage() for record in caplog.records if record.name == "handfast")


async def test_the_system_account_shows_it_where_that_exports_its_reports(nats_program, tmp_path, caplog):
    server = EmbeddedServer(nats_program, tmp_path, server_name="own", jetstream=CARELESS, **exporting_reports())
    with server, pytest.raises(BusError, match="does not sync its writes on own"):
        await start(server.url)
    with EmbeddedServer(nats_program, tmp_path, server_name="own", **exporting_reports()) as server:
        await start(server.url)
    assert CANNOT_SEE not in caplog.text


@pytest.mark.parametrize("setting", [{"persist_mode": "async"}, {"storage": "memory"}])
async def test_a_stream_that_is_not_synced_is_refused(stack, mesh, setting):
    log = mesh.bus.log.stream
    await log.delete()
    await mesh.bus.connection.api(f"STREAM.CREATE.{log.name}", log.stored_config | {"allow_atomic": False} | setting)
    with pytest.raises(BusError, match=f"the stream {log.name} .* can be lost"):
        await start(**stack.settings)
    async with Mesh(**stack.settings, fsync="optional") as accepting:
        assert ("fsync", "problem") in {(check.check, check.verdict) for check in await examine(accepting, [])}
        await accepting.bus.upgrade()
        assert (await accepting.bus.log.stream.update(None, 10**7))["config"]["max_bytes"] == 10**7


@pytest.mark.soak
async def test_every_node_of_a_cluster_counts(nats_program, tmp_path, caplog):
    monitors = [f"127.0.0.1:{free_port()}" for _ in range(3)]
    configs = [{"http": monitor, **exporting_reports()} for monitor in monitors]
    configs[2]["jetstream"] = CARELESS
    with three_nodes(nats_program, tmp_path, configs) as nodes:
        await start(nodes[0].url, fsync="optional")
        for named, culprit in (("", "n2"), (",".join(monitors), monitors[2])):
            with pytest.raises(BusError, match=f"does not sync its writes on {culprit},"):
                await start(nodes[0].url, monitor=named)
        await start(nodes[0].url, monitor=",".join(monitors[:2]))
        assert CANNOT_SEE in caplog.text
