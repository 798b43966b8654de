"""What a bridge does when its broker loses the consumer. Each broker's tests inherit these, and give a `topic`."""

import json
import sys

import pytest

from handfast.bus.server.embedded import EmbeddedServer
from handfast.ops.permissions import Permissions

from support import Stack, free_port, until
from teams.bridge import bridge_from

GROUP = "bridge"


class Topic:
    """This is a stream of orders in a broker. A subclass has `add`, `lose_consumer`, `make_anew` and `is_read`."""

    def __init__(self, url, name, broker):
        self.url, self.name, self.client = url, name, broker._connection

    async def send(self, *numbers):
        for number in numbers:
            await self.add(number)

    def bridge(self, stack, **options):
        return bridge_from(self.url, self.name, stack.mesh, group=GROUP, **options)


class NatsTopic(Topic):
    async def make(self, **config):
        await self.client.jetstream().add_stream(name=self.name, subjects=[self.name], **config)

    async def add(self, number):
        await self.client.jetstream().publish(self.name, json.dumps({"number": number}).encode())

    async def consumer(self):
        [consumer] = await self.client.jetstream().consumers_info(self.name)
        return consumer

    async def lose_consumer(self):
        await self.client.jetstream().delete_consumer(self.name, (await self.consumer()).name)

    async def make_anew(self, **config):
        await self.client.jetstream().delete_stream(self.name)
        await self.make(**config)

    async def is_read(self):
        consumers = await self.client.jetstream().consumers_info(self.name)
        return consumers and not (consumers[0].num_pending or consumers[0].num_ack_pending)


async def forwarded(stack, topic, *numbers):
    """Wait until the bridge has read everything, and check that the mesh has exactly these orders."""

    async def stored():
        return sorted(json.loads(fact.data)["number"] for fact in await stack.facts(label="order.placed"))

    async def has_all():
        return set(await stored()) >= set(numbers) and await topic.is_read()

    await until(has_all, timeout=20)
    assert await stored() == sorted(numbers)


async def prune(stack):
    await stack.mesh.bus.log.stream.purge(seq=(await stack.mesh.bus.log.stream.bounds())[1] + 1)
    await stack.mesh.bus.log.announce_removal(0)


class LostConsumer:
    async def test_a_killed_bridge_that_had_forwarded_nothing_gets_the_backlog_and_no_history(self, stack, topic):
        def bridge():
            return stack.serving(stack.start("-m", "teams.bridge", topic.url, topic.name, program=[sys.executable]))

        await topic.send(1)
        process = await bridge()
        process.kill()
        process.wait()
        await topic.send(2)
        await topic.lose_consumer()
        await topic.send(3)
        await bridge()
        await forwarded(stack, topic, 2, 3)

    @pytest.mark.parametrize("loss", ["lose_consumer", "make_anew"])
    async def test_a_stopped_bridge_gets_the_backlog_and_repeats_no_pruned_run(self, stack, topic, loss):
        async with topic.bridge(stack):
            await topic.send(1, 2)
            await forwarded(stack, topic, 1, 2)
        await prune(stack)
        await getattr(topic, loss)()
        await topic.send(3, 4, 5)
        async with topic.bridge(stack):
            await forwarded(stack, topic, 3, 4, 5)

    async def test_running_replicas_outlive_the_consumer_and_the_stream(self, stack, topic):
        await topic.send(1)
        async with topic.bridge(stack), topic.bridge(stack):
            await topic.lose_consumer()
            await topic.send(2, 3)
            await forwarded(stack, topic, 2, 3)
            await topic.make_anew()
            await topic.send(4, 5, 6, 7)
            await forwarded(stack, topic, *range(2, 8))

    async def test_an_upgraded_bridge_goes_on_and_gains_a_checkpoint(self, stack, topic):
        await topic.send(1)
        await self.consume_as_before(topic)
        await topic.send(2)
        async with topic.bridge(stack):
            await forwarded(stack, topic, 2)
        await topic.lose_consumer()
        await topic.send(3)
        async with topic.bridge(stack):
            await forwarded(stack, topic, 2, 3)

    @pytest.mark.parametrize("has_run", [False, True])
    async def test_messages_wait_while_the_mesh_is_down_at_the_start(self, stack, topic, has_run, monkeypatch):
        if has_run:
            async with topic.bridge(stack):
                pass
            await topic.lose_consumer()
        await topic.send(1)
        monkeypatch.setenv("HANDFAST_URL", f"nats://127.0.0.1:{free_port()}")
        async with bridge_from(topic.url, topic.name, group=GROUP):
            await topic.send(2)
        async with topic.bridge(stack):
            await forwarded(stack, topic, *([1, 2] if has_run else [2]))

    async def test_a_bridge_begins_to_read_when_the_mesh_comes_back(self, own_stack, server, topic, monkeypatch):
        server.stop()
        monkeypatch.setenv("HANDFAST_URL", own_stack.settings["url"])
        await topic.send(1)
        async with bridge_from(topic.url, topic.name, group=GROUP):
            await topic.send(2)
            await topic.lose_consumer()
            server.start()
            await forwarded(own_stack, topic, 2)

    @pytest.mark.parametrize("are_current", [True, False])
    async def test_generated_permissions(self, topic, are_current, nats_program, tmp_path, caplog):
        shop = Permissions("handfast").of_team([], [], "shop", ["order.placed"])
        shop["publish"]["allow"] = [one for one in shop["publish"]["allow"] if are_current or ".bridge." not in one]
        users = [{"user": "admin", "password": "p"}, {"user": "shop", "password": "p", "permissions": shop}]
        with EmbeddedServer(nats_program, tmp_path / "mesh", authorization={"users": users}) as server:
            settings = {"url": server.url, "nats_password": "p", "publisher": "shop"}
            async with (
                Stack(tmp_path, nats_user="admin", **settings),
                Stack(tmp_path, nats_user="shop", **settings) as stack,
                topic.bridge(stack),
            ):
                await topic.lose_consumer()
                await topic.send(1)
                await forwarded(stack, topic, 1)
                assert await stack.mesh.bus.table.count("bridge.>") == are_current
        assert caplog.text.count("handfast admin permissions") == (not are_current)
