"""A bridge whose JetStream consumer is lost. The tests in edges/ do the same with Redis."""

import pytest
from faststream.nats import ConsumerConfig, DeliverPolicy, RetentionPolicy

from system.lost_consumer import GROUP, LostConsumer, NatsTopic, forwarded, prune
from teams.bridge import broker_at


@pytest.fixture
async def topic(stack):
    async with broker_at(url := stack.settings["url"]) as broker:
        await (topic := NatsTopic(url, stack.settings["namespace"] + "x", broker)).make()
        yield topic


class TestJetStream(LostConsumer):
    async def consume_as_before(self, topic):
        config = ConsumerConfig(durable_name=GROUP, filter_subject=topic.name, deliver_policy=DeliverPolicy.NEW)
        await topic.client.jetstream().add_consumer(topic.name, config)


@pytest.mark.parametrize(
    ("retention", "options"),
    [(RetentionPolicy.LIMITS, {}), (RetentionPolicy.LIMITS, {"pull_sub": False}), (RetentionPolicy.WORK_QUEUE, {})],
)
async def test_a_users_options_hold_and_their_policy_only_chooses_the_first_start(stack, topic, retention, options):
    def bridge():
        config = ConsumerConfig(description="ours", max_ack_pending=7)
        return topic.bridge(stack, deliver_policy=DeliverPolicy.ALL, config=config, **options)

    await topic.make_anew(retention=retention)
    await topic.send(1)
    async with bridge():
        await forwarded(stack, topic, 1)
        assert (await topic.consumer()).config.description == "ours"
    await prune(stack)
    await topic.lose_consumer()
    await topic.send(2)
    async with bridge():
        await forwarded(stack, topic, 2)
    config = (await topic.consumer()).config
    assert (config.description, config.max_ack_pending) == ("ours", 7)


async def test_the_checkpoint_stays_below_a_message_that_was_delivered_and_not_acknowledged(stack, topic):
    await topic.send(1)
    async with topic.bridge(stack):
        await topic.send(2)
        await forwarded(stack, topic, 2)
    await topic.send(3)
    other = await topic.client.jetstream().pull_subscribe_bind(GROUP, topic.name)
    await other.fetch()
    await other.unsubscribe()
    async with topic.bridge(stack):
        pass
    await topic.lose_consumer()
    async with topic.bridge(stack):
        await forwarded(stack, topic, 2, 3)
