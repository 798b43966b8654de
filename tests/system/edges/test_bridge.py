"""`forward` from real brokers, which these tests start."""

import asyncio
import contextlib
import json
import os
import shutil
import signal
import socket
import sys
from collections import Counter

import pytest
from faststream import FastStream

from handfast import agent
from handfast.bus.server import child
from handfast.bus.server.embedded import EmbeddedServer
from handfast.faststream import AppMesh, forward

from support import free_port, restart, until
from system.lost_consumer import GROUP, LostConsumer, Topic, forwarded, prune
from teams.bridge import Order, broker_at

COUNT = 900


def listening(port):
    with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
        return True


@contextlib.asynccontextmanager
async def running(command, port, folder, **environment):
    with (folder / "broker.log").open("ab") as log:
        process = child.spawn(command, env=os.environ | environment, cwd=folder, stdout=log, stderr=log)
    try:
        await until(lambda: listening(port) or process.poll() is not None, timeout=120)
        assert process.poll() is None, (folder / "broker.log").read_text()
        yield
    finally:
        os.killpg(process.pid, signal.SIGKILL)  # Its own session, and so only what it started.
        process.wait()


@pytest.fixture(params=["nats", "redis", "rabbit"])
async def source(request, tmp_path, nats_program):
    """A broker's URL."""
    port, mapper = free_port(), free_port()
    if request.param == "nats":
        with EmbeddedServer(nats_program, tmp_path / "source") as server:
            yield server.url
    elif request.param == "redis":
        async with running(["redis-server", "--bind", "127.0.0.1", "--port", str(port)], port, tmp_path):
            yield f"redis://127.0.0.1:{port}"
    else:
        settings = {"NODE_PORT": str(port), "NODE_IP_ADDRESS": "127.0.0.1", "DIST_PORT": str(free_port())}
        settings |= {name: str(tmp_path / name) for name in ("MNESIA_BASE", "LOG_BASE", "ENABLED_PLUGINS_FILE")}
        settings |= {
            "NODENAME": "test@localhost",
            "SERVER_ADDITIONAL_ERL_ARGS": "-kernel inet_dist_use_interface {127,0,0,1}",
        }
        environment = {f"RABBITMQ_{name}": value for name, value in settings.items()}
        # Debian's own command would switch to its rabbitmq user.
        program = shutil.which("rabbitmq-server", path=f"/usr/lib/rabbitmq/bin:{os.environ['PATH']}")
        async with (
            running(["epmd", "-address", "127.0.0.1", "-port", str(mapper)], mapper, tmp_path),
            running([program], port, tmp_path, HOME=str(tmp_path), ERL_EPMD_PORT=str(mapper), **environment),
        ):
            yield f"amqp://guest:guest@127.0.0.1:{port}"


@pytest.mark.timeout(400)
async def test_no_event_is_lost_and_no_run_starts_twice_though_the_bridge_is_killed(own_stack, server, source):
    stack, handled = own_stack, Counter()

    @agent(owner="shop")
    async def shop(order: Order) -> None:
        handled[order.number] += 1

    async def send(body):
        await broker.publish(body, **{"stream" if source.startswith("redis") else where: "orders"})

    async def roots(label):
        return await stack.facts(kind="out", agent="_root", label=label)

    def bridge():
        return stack.serving(stack.start("-m", "teams.bridge", source, "orders", program=[sys.executable]))

    where = "subject" if source.startswith("nats") else "queue"
    await stack.register(shop)
    async with broker_at(source) as broker:
        if source.startswith("nats"):
            await broker._connection.jetstream().add_stream(name="orders", subjects=["orders"], max_msgs=10**6)
        process = await bridge()
        for body in (b"\x80 not JSON", b'{"number": "seven"}', b'{"number": 0}', b'{"number": 0, "nonce": ""}'):
            await send(body)
        await until(lambda: roots("order.placed"))
        for batch in range(6):
            process.send_signal(signal.SIGSTOP)
            _, before = await stack.mesh.bus.log.stream.bounds()
            for number in range(batch * COUNT // 6, (batch + 1) * COUNT // 6):
                await send(b'{"number": %d}' % number)
            process.send_signal(signal.SIGCONT)
            while (await stack.mesh.bus.log.stream.bounds())[1] < before + 10:
                await asyncio.sleep(0)
            if batch == 3:
                restart(server)
            process.kill()
            process = await bridge()
        if source.startswith("nats"):
            assert (await broker._connection.jetstream().stream_info("orders")).config.max_msgs == 10**6
    await stack.serve(shop)
    await until(lambda: len(handled) == COUNT, timeout=120)
    await stack.caught_up("shop")
    assert (set(handled.values()), len(await roots("order.placed"))) == ({1}, COUNT)
    kept = [json.loads(fact.data) for fact in await roots("handfast.unforwarded")]
    assert sorted(one["reason"][:18] for one in kept) == [
        "it is not UTF-8 (b",
        "it is not a valid ",
        "the run id 'order-",
    ]
    assert {one["text"] or one["base64"] for one in kept} >= {'{"number": "seven"}', "gCBub3QgSlNPTg=="}


@pytest.mark.parametrize("source", ["redis"], indirect=True)
async def test_redis_entries_from_a_producer_that_is_not_faststream(stack, source):
    app = FastStream(broker := broker_at(source))
    AppMesh(app, max_event_bytes=4000, **stack.settings)
    forward(broker, "orders", Order, run_id=lambda _, message: message.message_id)

    async def none_pending():
        return len(await stack.facts()) == 3 and not (await broker._connection.xinfo_groups("orders"))[0]["pending"]

    async with app:
        entries = [{"number": 1}, {"number": 2, "picture": b"\xff\xfe"}, {"number": 3, "text": "x" * 5000}]
        ids = [(await broker._connection.xadd("orders", entry)).decode() for entry in entries]
        await until(none_pending)
    assert (await stack.mesh.run(ids[0]).result(Order)).number == 1
    binary, large = (json.loads(fact.data) for fact in await stack.facts(label="handfast.unforwarded"))
    assert (r"\xff\xfe" in binary["text"], ids[2] in large["reason"]) == (True, True)


class RedisTopic(Topic):
    """Its producer chooses the ids, so a stream that is made anew uses them again."""

    count = 0

    async def add(self, number):
        self.count += 1
        await self.client.xadd(self.name, {"number": number}, id=f"{self.count}-0")

    async def lose_consumer(self):
        [group] = await self.client.xinfo_groups(self.name)
        await self.client.xgroup_destroy(self.name, group["name"])

    async def make_anew(self):
        self.count = 0
        await self.client.delete(self.name)

    async def is_read(self):
        groups = await self.client.xinfo_groups(self.name)
        return groups and (groups[0]["pending"], groups[0]["last-delivered-id"]) == (0, b"%d-0" % self.count)


@pytest.mark.parametrize("source", ["redis"], indirect=True)
class TestRedis(LostConsumer):
    @pytest.fixture
    async def topic(self, source):
        async with broker_at(source) as broker:
            yield RedisTopic(source, "orders", broker)

    async def consume_as_before(self, topic):
        await topic.client.xgroup_create(topic.name, GROUP)

    async def test_a_trimmed_stream_is_not_taken_for_a_new_one_and_a_held_entry_comes_again(self, stack, topic):
        async with topic.bridge(stack):
            await topic.send(1, 2)
            await forwarded(stack, topic, 1, 2)
        await topic.send(3)
        await topic.client.xreadgroup(GROUP, "a dead replica", {topic.name: ">"})
        async with topic.bridge(stack):
            pass
        await prune(stack)
        await topic.lose_consumer()
        await topic.client.xtrim(topic.name, 2, approximate=False)
        async with topic.bridge(stack):
            await forwarded(stack, topic, 3)
