"""`forward` with the records of both Kafka clients, given straight to its subscriber. There is no broker here."""

import aiokafka
import confluent_kafka
import pytest
from faststream import confluent, kafka

from handfast.faststream import forward

from teams.bridge import Order


def of_aiokafka(partition, value, headers):
    return aiokafka.ConsumerRecord("orders", partition, 5, 1000, 0, None, value, None, 0, len(value), headers or ())


def of_confluent(partition, value, headers):
    return confluent_kafka.Message("orders", partition, 5, value=value, headers=headers, timestamp=(1, 1000))


@pytest.mark.parametrize(("client", "record"), [(kafka, of_aiokafka), (confluent, of_confluent)])
async def test_each_record_starts_a_run_whatever_its_headers_and_partition(mesh, client, record):
    broker = client.KafkaBroker("127.0.0.1:1", logger=None)  # It never connects.
    forward(
        broker,
        "orders",
        Order,
        run_id=lambda _, message: message.message_id,
        metadata=lambda _, message: {"headers": message.headers},
        mesh=mesh,
    )
    [subscriber] = broker.subscribers
    broker._setup_logger()
    subscriber._build_fastdepends_model()
    cases = [(None, {}), ([("a", "é".encode()), ("b", b"\xff")], {"a": "é", "b": r"\xff"}), ([("a", None)], {})]
    for partition, (sent, read) in enumerate(cases):
        await subscriber.process_message(record(partition, b'{"number": 7}', sent))
        assert (await mesh.run(f"{partition}-5-1000").metadata())["headers"] == read
