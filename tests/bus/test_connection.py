"""Servers that are old, guarded, small or gone."""

import asyncio
import re
import signal

import nkeys
import pytest
import trustme

from handfast import Mesh, agent
from handfast.bus.connection import Connection
from handfast.bus.server import binary
from handfast.bus.server.embedded import EmbeddedServer
from handfast.contracts.exceptions import BusError, BusUnavailable, UsageError
from handfast.core.encoding import draft
from handfast.core.entries import Output
from handfast.core.facts import OUT, Address
from handfast.settings import Settings

from support import Stack, free_port, restart, until
from support.accounts import jwt, key_pair
from support.events import Answer, Ask


@agent(owner="a")
async def echo(ask: Ask) -> Answer:
    return Answer(text=ask.text)


async def round_trip(folder, text="hello", **settings):
    async with Stack(folder, **settings) as stack:
        await stack.serve(echo)
        run = await stack.mesh.publish(
            Ask(text=text), run_id=f"{len(text)}{text[:1000]}", metadata={"text": text[:60_000]}
        )
        return (await run.result(Answer, timeout=30)).text == text


async def refusal(url, **settings):
    with pytest.raises(BusError) as raised:
        async with Mesh(url, **settings):
            pass
    return str(raised.value)


@pytest.mark.skipif(not binary._on_debian(), reason="takes an old nats-server from Debian")
async def test_a_server_that_ignores_the_write_guard_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(binary, "DEBIAN_SUITE", "trixie")
    old = await asyncio.to_thread(binary._from_debian, tmp_path)
    with EmbeddedServer(old, tmp_path / "data") as server:
        assert re.search(r"is nats-server 2\.10\.\d+\. Upgrade it to 2\.12\.2 or newer", await refusal(server.url))


async def test_of_racing_outcomes_of_different_types_one_is_stored(mesh):
    for step in map(str, range(30)):
        drafts = [
            draft(Address("r", OUT, "a", step, label), Output(), b"{}", {}) for label in ("one", "two", "_failed")
        ]
        written = await asyncio.gather(*map(mesh.bus.log.append, drafts))
        assert [result.ours for result in written].count(True) == 1
        assert len({result.fact.seq for result in written}) == 1
    assert await mesh.bus.log.count("r") == 30


async def test_no_server_is_said_at_once_and_without_the_password():
    message = await refusal(f"nats://me:hunter2@127.0.0.1:{free_port()}")
    assert "Start a server with `handfast dev`" in message
    assert "hunter2" not in message


@pytest.mark.parametrize(
    ("authorization", "right", "wrong"),
    [
        ({"token": "s3cret"}, {"nats_token": "s3cret"}, {"nats_token": "guess"}),
        ({"user": "u", "password": "s3cret"}, {"nats_user": "u", "nats_password": "s3cret"}, {}),
    ],
)
async def test_a_token_or_password_comes_from_settings(nats_program, tmp_path, authorization, right, wrong):
    with EmbeddedServer(nats_program, tmp_path, authorization=authorization) as server:
        assert await round_trip(tmp_path, url=server.url, **right)
        assert "Authorization Violation'. Check HANDFAST_NATS_USER" in await refusal(server.url, **wrong)


async def test_an_nkey_comes_from_settings(nats_program, tmp_path):
    user = key_pair(nkeys.PREFIX_BYTE_USER)
    (tmp_path / "user.nk").write_bytes(user.seed + b"\r\n")
    with EmbeddedServer(
        nats_program, tmp_path, authorization={"users": [{"nkey": user.public_key.decode()}]}
    ) as server:
        assert await round_trip(tmp_path, url=server.url, nats_nkey=tmp_path / "user.nk")


async def test_a_credentials_file_comes_from_settings_even_as_windows_saves_it(nats_program, tmp_path):
    operator, user = key_pair(nkeys.PREFIX_BYTE_OPERATOR), key_pair(nkeys.PREFIX_BYTE_USER)
    system, account = key_pair(nkeys.PREFIX_BYTE_ACCOUNT), key_pair(nkeys.PREFIX_BYTE_ACCOUNT)
    free = dict.fromkeys(["subs", "data", "payload"], -1)
    storage = dict.fromkeys(["conn", "mem_storage", "disk_storage", "streams", "consumer"], -1)
    config = {
        "operator": jwt(operator, operator, type="operator"),
        "system_account": system.public_key.decode(),
        "resolver": "MEMORY",
        "resolver_preload": {
            system.public_key.decode(): jwt(operator, system, type="account"),
            account.public_key.decode(): jwt(operator, account, type="account", limits=free | storage),
        },
    }
    lines = ["-----BEGIN NATS USER JWT-----", jwt(account, user, type="user", **free), "------END NATS USER JWT------"]
    lines += ["-----BEGIN USER NKEY SEED-----", user.seed.decode(), "------END USER NKEY SEED------", ""]
    (tmp_path / "user.creds").write_text("\r\n".join(lines), "utf-8-sig")
    with EmbeddedServer(nats_program, tmp_path, **config) as server:
        assert await round_trip(tmp_path, url=server.url, nats_creds=tmp_path / "user.creds")
        with pytest.raises(UsageError, match="does not hold a user's JWT"):
            await round_trip(tmp_path, url=server.url, nats_creds=server.log)


async def test_mutual_tls_comes_from_settings(nats_program, tmp_path):
    authority, ca, pem = trustme.CA(), str(tmp_path / "ca.pem"), str(tmp_path / "both.pem")
    authority.cert_pem.write_to_path(ca)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    tls = {"cert_file": pem, "key_file": pem, "ca_file": ca, "verify": True}
    with EmbeddedServer(nats_program, tmp_path, tls=tls) as server:
        assert await round_trip(tmp_path, url=server.url, tls_ca=ca, tls_cert=pem, tls_key=pem)
        assert "Check HANDFAST_TLS_CA" in await refusal(server.url)


async def test_tls_is_never_quietly_dropped(server):
    assert "Check HANDFAST_TLS_CA" in await refusal(server.url.replace("nats:", "tls:"))


async def test_a_refused_permission_is_reported_as_that(nats_program, tmp_path):
    user = {"user": "u", "password": "p", "permissions": {"publish": {"deny": ["handfast.run.>"]}}}
    with EmbeddedServer(nats_program, tmp_path, authorization={"users": [user]}) as server:
        async with Mesh(server.url, nats_user="u", nats_password="p") as mesh:
            with pytest.raises(BusError, match="no permission for publish to handfast.run."):
                await mesh.publish(Ask())


async def test_a_small_max_payload_does_not_close_the_connection(nats_program, tmp_path):
    with EmbeddedServer(nats_program, tmp_path, max_payload=16_384) as server:
        for size in (1000, 8000, 16_300, 100_000):
            assert await round_trip(tmp_path, "x" * size, url=server.url)


async def test_work_goes_on_after_more_failed_reconnects_than_nats_py_would_make(own_stack, server, monkeypatch):
    service = await own_stack.serve(echo)
    before = await own_stack.mesh.publish(Ask(text="before"))
    client = service._bus.connection.client
    client.options["reconnect_time_wait"] = 0.001
    server.process.kill()
    publishing = asyncio.create_task(own_stack.mesh.publish(Ask(text="during")))
    await until(lambda: client.server_pool[0].reconnects > 100)
    restart(server)
    assert (await before.result(Answer, timeout=30)).text == "before"
    assert (await (await publishing).result(Answer, timeout=30)).text == "during"
    await until(own_stack.mesh.replicas)


async def test_a_service_comes_back_after_the_server_has_thrown_it_out(nats_program, tmp_path):
    def set_token(old, new):
        config = server.folder / "nats.conf"
        config.write_text(config.read_text().replace(old, new))
        server.process.send_signal(signal.SIGHUP)

    with EmbeddedServer(nats_program, tmp_path, port=free_port(), authorization={"token": "one"}) as server:
        async with Stack(tmp_path, url=server.url, nats_token="one") as stack:
            client = (await stack.serve(echo))._bus.connection.client
            set_token('"one"', '"two"')
            await until(lambda: not client.is_connected)
            set_token('"two"', '"one"')
            assert await (await stack.mesh.publish(Ask())).result(Answer, timeout=30) == Answer()


async def test_a_publish_that_gets_no_answer_says_that_trying_again_is_safe(server):
    async with Mesh(server.url, bus_timeout=0.3) as mesh:
        await mesh.publish(Ask())
        server.stop()
        with pytest.raises(BusUnavailable, match="publishing it again as run 'r' is safe"):
            await mesh.publish(Ask(), run_id="r")


async def test_a_consumer_that_is_deleted_comes_back_and_repeats_nothing(stack, mesh):
    seen = []

    @agent(owner="a")
    async def count(ask: Ask) -> Answer:
        seen.append(ask.text)
        return Answer()

    await stack.serve(count)
    for text in "ab":
        await (await mesh.publish(Ask(text=text))).result(Answer, timeout=30)
        await stack.caught_up("count")
        await mesh.bus.connection.api(f"CONSUMER.DELETE.{mesh.bus.log.stream.name}.count~input~test~ask")
    assert seen == ["a", "b"]


async def test_a_stream_in_another_format_is_refused(stack, mesh):
    name = mesh.bus.log.stream.name
    config = (await mesh.bus.connection.api(f"STREAM.INFO.{name}"))["config"]
    await mesh.bus.connection.api(f"STREAM.UPDATE.{name}", config | {"metadata": {"format": "99"}})
    assert "is in format 99" in await refusal(**stack.settings)


@pytest.mark.parametrize(
    ("name", "value"), [("URL", "http://x"), ("URL", "nats://u:hunter2@x:port"), ("ACK_WAIT", "soon"), ("TLS_CA", "no")]
)
def test_a_wrong_setting_is_named(monkeypatch, name, value):
    monkeypatch.setenv(f"HANDFAST_{name}", value)
    with pytest.raises(UsageError, match=f"HANDFAST_{name}: ") as raised:
        Mesh()
    assert "hunter2" not in str(raised.value)


async def test_a_fact_that_a_stale_leader_lacks_is_not_taken_for_a_missing_one(stack, mesh, monkeypatch):
    run, log = await mesh.publish(Ask(text="stored")), mesh.bus.log
    root, ask, stale = (await run.root()).without_body(), mesh.bus.connection.api, iter(range(3))

    async def api(operation, request=None, check=None):
        if next(stale, None) is None:
            return await ask(operation, request)
        if operation.startswith("STREAM.MSG.GET"):
            return await ask(operation, {"seq": root.seq + 1})
        info = await ask(operation, request)
        return info | {"state": info["state"] | {"last_seq": root.seq - 1}}

    monkeypatch.setattr(mesh.bus.connection, "api", api)
    assert await log.data(root) == b'{"text":"stored"}'
    assert next(stale, None) is None


@pytest.mark.parametrize("is_encrypted", [True, False], ids=["tls", "plain"])
async def test_a_connection_leaves_a_server_that_has_stopped_answering(nats_program, tmp_path, is_encrypted):
    """Closing a link in good order waits for the server: to end a TLS session, or to take what is still unsent."""
    authority, ca, pem = trustme.CA(), tmp_path / "ca.pem", tmp_path / "server.pem"
    authority.cert_pem.write_to_path(ca)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    config = {"tls": {"cert_file": str(pem), "key_file": str(pem)}} if is_encrypted else {}
    with (
        EmbeddedServer(nats_program, tmp_path / "one", **config) as one,
        EmbeddedServer(nats_program, tmp_path / "other", **config) as other,
    ):
        connection = Connection(Settings(url=f"{one.url},{other.url}", tls_ca=ca if is_encrypted else None))
        await connection.open()
        frozen, left = (one, other) if connection.server["port"] == one.port else (other, one)
        frozen.process.send_signal(signal.SIGSTOP)
        try:
            for _ in range(32):
                connection.client.post("nowhere", "", "", bytes(2**19))
            await asyncio.sleep(0)
            await connection.client.force_reconnect()
            await until(lambda: connection.client.is_connected and connection.server["port"] == left.port, timeout=20)
        finally:
            frozen.process.send_signal(signal.SIGCONT)
            await connection.close()
